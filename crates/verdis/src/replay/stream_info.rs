//! The facts about a stream and its archive from which gaps are found. No I/O.

use serde::{Deserialize, Serialize};

use super::gap::GapSpan;
use super::id::{StoredId, text};
use super::{Entry, StreamId};

/// An entry that was seen, so that another with its id can be told from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct EntryDigest {
    #[serde(with = "text")]
    pub(super) id: StreamId,
    pub(super) digest: String,
}

impl EntryDigest {
    pub(super) fn of(entry: &Entry) -> Self {
        Self { id: entry.id(), digest: entry.digest() }
    }
}

/// What XINFO STREAM reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct StreamInfo {
    pub(super) length: u64,
    pub(super) first: Option<EntryDigest>,
    pub(super) newest: Option<StoredId>,
    #[serde(with = "text")]
    pub(super) last_generated: StreamId,
    /// From Redis 7.0.
    pub(super) counters: Option<Counters>,
    /// `XTRIM ... ACKED` may have run. It can remove entries from the middle without changing the first
    /// entry or `max_deleted`.
    pub(super) may_trim_the_middle: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub(crate) added: u64,
    #[serde(with = "text")]
    pub(crate) max_deleted: StreamId,
}

impl StreamInfo {
    /// No entry lies before this id.
    pub(super) fn head(&self) -> StreamId {
        self.first.as_ref().map_or(self.last_generated.next(), |first| first.id)
    }

    pub(super) fn removed(&self) -> Option<u64> {
        self.counters.map(|counters| counters.added.saturating_sub(self.length))
    }

    /// The most entries that can have gone from before the head.
    pub(super) fn removed_before_head(&self) -> Option<u64> {
        Some(self.removed()?.saturating_sub(u64::from(self.max_deleted() > self.head())))
    }

    pub(super) fn max_deleted(&self) -> StreamId {
        self.counters.map_or(StreamId::MIN, |counters| counters.max_deleted)
    }
}

/// What an archive holds.
#[derive(Clone, Debug)]
pub(super) struct ArchiveContents {
    pub(super) first: StreamId,
    pub(super) last: EntryDigest,
    /// How many of its entries are older than the live stream's first.
    pub(super) removed: u64,
    /// The gaps that its job passed.
    pub(super) gaps: Vec<GapSpan>,
}
