//! A choice of a batch's operations.

use std::ops::Range;
use std::sync::Arc;

/// Indexes of operations, ascending. Those of one slot need not be neighbours.
#[derive(Clone, Debug)]
pub(crate) enum Ops {
    Run(Range<usize>),
    List(Arc<[usize]>),
}

impl Ops {
    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> + Clone + '_ {
        let (run, list) = match self {
            Self::Run(run) => (run.clone(), &[][..]),
            Self::List(list) => (0..0, &list[..]),
        };
        run.chain(list.iter().copied())
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Run(run) => run.len(),
            Self::List(list) => list.len(),
        }
    }

    /// From the first to just after the last.
    pub(crate) fn span(&self) -> Range<usize> {
        match self {
            Self::Run(run) => run.clone(),
            Self::List(list) => {
                list.first().map_or(0, |first| *first)..list.last().map_or(0, |last| last + 1)
            }
        }
    }
}
