//! A stretch of the window in which entries are, or may be, missing.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::StreamId;

const MAX_GAPS: usize = 100;

/// A part of the window where entries are, or may be, missing, because the stream was trimmed, had
/// entries deleted, or was replaced.
///
/// A replay stops at one unless it [allows gaps](super::Replay::allow_gap), and lists them in
/// [`Summary::gaps`](super::Summary::gaps). [`Summary::stream_of`](super::Summary::stream_of) names its
/// stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap(pub(crate) GapSpan, pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GapSpan {
    #[serde(with = "super::id::text")]
    pub(crate) after: StreamId,
    #[serde(with = "super::id::text")]
    pub(crate) before: StreamId,
    pub(crate) certain: bool,
    pub(super) replaced: bool,
}

impl Gap {
    /// The gap starts after this id.
    #[must_use]
    pub fn after(&self) -> StreamId {
        self.0.after
    }

    /// The gap ends before this id. Other entries between the two may still be there.
    #[must_use]
    pub fn before(&self) -> StreamId {
        self.0.before
    }

    /// Whether at least one entry is known to be missing. If not, the server cannot rule it out.
    #[must_use]
    pub fn is_certain(&self) -> bool {
        self.0.certain
    }

    /// Whether the stream was deleted, or another took its name.
    #[must_use]
    pub fn is_replaced(&self) -> bool {
        self.0.replaced
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GapSpan { after, before, certain, replaced } = self.0;
        let certainty = if certain { "certain" } else { "possible" };
        if certain && !replaced && after.next() == before.previous() {
            return write!(
                f,
                "a certain gap at {}: that entry was trimmed or deleted",
                after.next()
            );
        }
        let why = match (replaced, certain) {
            (true, _) => "the stream was deleted or replaced",
            (false, true) => "entries were trimmed or deleted there",
            (false, false) => "entries may have been trimmed or deleted there",
        };
        write!(f, "a {certainty} gap between {after} and {before}: {why}")
    }
}

impl GapSpan {
    pub(crate) fn new(after: StreamId, before: StreamId, certain: bool) -> Self {
        Self { after, before, certain, replaced: false }
    }

    /// The place of one entry that is known to be gone.
    pub(super) fn of_entry(id: StreamId) -> Self {
        Self::new(id.previous(), id.next(), true)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.after.next() >= self.before
    }

    /// Adds it to a sorted list. Spans that overlap become one, and so do those past the limit.
    pub(super) fn add_to(self, spans: &mut Vec<Self>) {
        spans.insert(spans.partition_point(|span| span.after <= self.after), self);
        let mut kept = 1;
        spans.dedup_by(|later, earlier| {
            let joins = later.after < earlier.before || kept == MAX_GAPS;
            if joins {
                earlier.before = earlier.before.max(later.before);
                earlier.certain |= later.certain;
                earlier.replaced |= later.replaced;
            }
            kept += usize::from(!joins);
            joins
        });
    }
}
