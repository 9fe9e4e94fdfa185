//! A part of the window in which entries are, or may be, missing.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{StreamId, Zone};

const MAX_GAPS: usize = 100;

/// A part of the window where entries are, or may be, missing, because the stream was trimmed, had
/// entries deleted, or was replaced.
///
/// A replay stops at one unless it [allows gaps](crate::replay::Replay::allow_gap), and lists them in
/// [`Summary::gaps`](crate::replay::Summary::gaps). [`Summary::stream_of`](crate::replay::Summary::stream_of) names its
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
    pub(crate) replaced: bool,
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
            let id = after.next();
            let time = clock(id).map(|time| format!(" ({time})")).unwrap_or_default();
            return write!(f, "a certain gap at {id}{time}: that entry was trimmed or deleted");
        }
        let why = match (replaced, certain) {
            (true, _) => "the stream was deleted or replaced",
            (false, true) => "entries were trimmed or deleted there",
            (false, false) => "entries may have been trimmed or deleted there",
        };
        // Such an id is only the place before a millisecond, and would puzzle a reader.
        let start = if after.sequence() == u64::MAX { after.next() } else { after };
        match (start == after, before == StreamId::MAX) {
            (true, false) => write!(f, "a {certainty} gap between {after} and {before}")?,
            (true, true) => write!(f, "a {certainty} gap after {after}")?,
            (false, false) => write!(f, "a {certainty} gap from {start} until {before}")?,
            (false, true) => write!(f, "a {certainty} gap from {start} on")?,
        }
        match (clock(start), clock(before)) {
            (Some(start), Some(end)) => write!(f, " ({start} to {end})")?,
            (Some(start), None) => write!(f, " (from {start})")?,
            (None, Some(end)) => write!(f, " (until {end})")?,
            (None, None) => {}
        }
        write!(f, ": {why}")
    }
}

/// The id's time in UTC, if a clock gave it.
fn clock(id: StreamId) -> Option<String> {
    Zone::utc().format(id.time().filter(|_| id.is_a_time())?)
}

impl GapSpan {
    pub(crate) fn new(after: StreamId, before: StreamId, certain: bool) -> Self {
        Self { after, before, certain, replaced: false }
    }

    /// The place of one entry that is known to be gone.
    pub(crate) fn of_entry(id: StreamId) -> Self {
        Self::new(id.previous(), id.next(), true)
    }

    /// The span that covers both.
    pub(crate) fn joined(self, other: Self) -> Self {
        Self {
            after: self.after.min(other.after),
            before: self.before.max(other.before),
            certain: self.certain || other.certain,
            replaced: self.replaced || other.replaced,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.after.next() >= self.before
    }

    /// Adds it to a sorted list. Spans that overlap become one, and so do those past the limit.
    pub(crate) fn add_to(self, spans: &mut Vec<Self>) {
        spans.insert(spans.partition_point(|span| span.after <= self.after), self);
        let mut kept = 1;
        spans.dedup_by(|later, earlier| {
            let joins = later.after < earlier.before || kept == MAX_GAPS;
            if joins {
                *earlier = earlier.joined(*later);
            }
            kept += usize::from(!joins);
            joins
        });
    }
}
