//! What the callers and the faults of an epoch know of each other.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

use crate::history::Effect;

#[derive(Default)]
pub(crate) struct Progress {
    effects: AtomicI64,
    /// Restarts from an older log count too.
    pub(crate) failovers: Occurrences,
    /// Faults at whose end a server can refuse one command of a pipeline and run the next.
    pub(crate) refusals: Occurrences,
    /// Some server has run out of memory.
    pub(crate) has_lacked_memory: AtomicBool,
    /// No more faults will come.
    pub(crate) is_over: AtomicBool,
}

/// Counts beginnings and ends, so it is odd while one is going on.
#[derive(Default)]
pub(crate) struct Occurrences(AtomicU64);

/// A moment, for asking later what has happened since.
#[derive(Clone, Copy, Default)]
pub(crate) struct Moment {
    failovers: u64,
    refusals: u64,
}

impl Occurrences {
    pub(crate) fn during<T>(&self, fault: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, SeqCst);
        let result = fault();
        self.0.fetch_add(1, SeqCst);
        result
    }

    fn any_since(&self, count: u64) -> bool {
        count % 2 == 1 || self.0.load(SeqCst) != count
    }
}

impl Progress {
    pub(crate) fn effects(&self) -> i64 {
        self.effects.load(SeqCst)
    }

    /// Effects that nobody has used, from 1 up.
    pub(crate) fn take(&self, count: i64) -> Range<Effect> {
        let first = self.effects.fetch_add(count, SeqCst) + 1;
        first..first + count
    }

    pub(crate) fn is_over(&self) -> bool {
        self.is_over.load(SeqCst)
    }

    pub(crate) fn now(&self) -> Moment {
        Moment { failovers: self.failovers.0.load(SeqCst), refusals: self.refusals.0.load(SeqCst) }
    }

    pub(crate) fn has_failed_over_since(&self, moment: Moment) -> bool {
        self.failovers.any_since(moment.failovers)
    }

    pub(crate) fn has_refused_since(&self, moment: Moment) -> bool {
        self.refusals.any_since(moment.refusals)
    }
}
