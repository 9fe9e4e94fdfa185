//! Sets of stream ids, kept as spans. No I/O.

use serde::{Deserialize, Serialize};

use crate::streams::entry::StreamId;
use crate::streams::entry::id::text;

/// The ids above `after`, up to and including `through`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Span {
    #[serde(with = "text")]
    pub(crate) after: StreamId,
    #[serde(with = "text")]
    pub(crate) through: StreamId,
}

impl Span {
    /// The place of one entry.
    pub(crate) fn of_entry(id: StreamId) -> Self {
        Self { after: id.previous(), through: id }
    }
}

/// Spans in order, none of which touches the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Span>")]
pub struct Spans(Vec<Span>);

impl Spans {
    /// Whether it holds no id.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Span> {
        self.0.iter().copied()
    }

    /// The highest id of the set that is not above `id`.
    pub(crate) fn highest_up_to(&self, id: StreamId) -> Option<StreamId> {
        self.0[..self.0.partition_point(|span| span.after < id)]
            .last()
            .map(|span| span.through.min(id))
    }

    pub(crate) fn contains(&self, id: StreamId) -> bool {
        self.highest_up_to(id) == Some(id)
    }

    pub(crate) fn overlaps(&self, span: Span) -> bool {
        self.highest_up_to(span.through) > Some(span.after)
    }

    /// What lies between one span and the next.
    pub(crate) fn holes(&self) -> impl Iterator<Item = Span> {
        self.0.windows(2).map(|pair| Span { after: pair[0].through, through: pair[1].after })
    }

    pub(crate) fn add(&mut self, other: &Self) {
        *self = self.iter().chain(other.iter()).collect();
    }
}

impl From<Vec<Span>> for Spans {
    fn from(mut spans: Vec<Span>) -> Self {
        spans.retain(|span| span.after < span.through);
        spans.sort_unstable();
        spans.dedup_by(|later, earlier| {
            let touches = later.after <= earlier.through;
            if touches {
                earlier.through = earlier.through.max(later.through);
            }
            touches
        });
        Self(spans)
    }
}

impl FromIterator<Span> for Spans {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        Vec::from_iter(spans).into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn span((after, through): (u64, u64)) -> Span {
        Span { after: StreamId::new(1, after), through: StreamId::new(1, through) }
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        #[test]
        fn spans_hold_the_ids_that_were_added_and_no_others(
            added in prop::collection::vec((0..40_u64, 0..40_u64), 0..6),
            (after, len) in (0..40_u64, 1..6_u64),
        ) {
            let spans: Spans = added.iter().copied().map(span).collect();
            let was_added = |id| added.iter().any(|&(after, through)| after < id && id <= through);
            for id in 0..42 {
                prop_assert_eq!(spans.contains(StreamId::new(1, id)), was_added(id));
            }
            let overlaps = (after + 1..=after + len).any(was_added);
            prop_assert_eq!(spans.overlaps(span((after, after + len))), overlaps);
            prop_assert!(spans.holes().all(|hole| hole.after < hole.through && !spans.overlaps(hole)));
        }
    }
}
