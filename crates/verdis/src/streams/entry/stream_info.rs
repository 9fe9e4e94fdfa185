//! The facts about a stream and its archive from which gaps are found. No I/O.

use serde::{Deserialize, Serialize};

use super::gap::GapSpan;
use super::id::{StoredId, text};
use super::{Entry, StreamId};
use crate::resp::Reply;
use crate::verdict::Error;

/// An entry that was seen, so that another with its id can be told from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EntryDigest {
    #[serde(with = "text")]
    pub(crate) id: StreamId,
    pub(crate) digest: String,
}

impl EntryDigest {
    pub(crate) fn of(entry: &Entry) -> Self {
        Self { id: entry.id(), digest: entry.digest() }
    }
}

/// What XINFO STREAM reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StreamInfo {
    pub(crate) length: u64,
    pub(crate) first: Option<EntryDigest>,
    pub(crate) newest: Option<StoredId>,
    #[serde(with = "text")]
    pub(crate) last_generated: StreamId,
    /// From Redis 7.0.
    pub(crate) counters: Option<Counters>,
    /// `XTRIM ... ACKED` may have run. It can remove entries from the middle without changing the first
    /// entry or `max_deleted`.
    pub(crate) may_trim_the_middle: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub(crate) added: u64,
    #[serde(with = "text")]
    pub(crate) max_deleted: StreamId,
}

impl StreamInfo {
    /// Reads a reply to XINFO STREAM. The first entry's digest is left empty, since only a replay
    /// needs it, and a consumer asks before each read.
    pub(crate) fn parse(reply: Reply<'_>) -> Result<Self, Error> {
        let number = |name| u64::try_from(reply.field(name)?.as_int()?).ok();
        let id = |name| StreamId::in_reply(reply.field(name));
        let id_of = |entry| StreamId::in_reply(reply.field(entry)?.elements().next());
        let parse = || {
            let counters = number("entries-added").zip(id("max-deleted-entry-id"));
            Some(Self {
                length: number("length")?,
                first: id_of("first-entry").map(|id| EntryDigest { id, digest: String::new() }),
                newest: id_of("last-entry").map(StoredId),
                last_generated: id("last-generated-id")?,
                counters: counters.map(|(added, max_deleted)| Counters { added, max_deleted }),
                may_trim_the_middle: number("groups") != Some(0),
            })
        };
        parse().ok_or_else(|| Error::unexpected("XINFO STREAM"))
    }

    /// No entry lies before this id.
    pub(crate) fn head(&self) -> StreamId {
        self.first.as_ref().map_or(self.last_generated.next(), |first| first.id)
    }

    pub(crate) fn removed(&self) -> Option<u64> {
        self.counters.map(|counters| counters.added.saturating_sub(self.length))
    }

    /// The most entries that can have gone from before the head.
    pub(crate) fn removed_before_head(&self) -> Option<u64> {
        Some(self.removed()?.saturating_sub(u64::from(self.max_deleted() > self.head())))
    }

    /// How many entries were added before the head, if that can be told exactly.
    pub(crate) fn added_before_head(&self) -> Option<u64> {
        self.removed().filter(|_| self.max_deleted() < self.head())
    }

    pub(crate) fn max_deleted(&self) -> StreamId {
        self.counters.map_or(StreamId::MIN, |counters| counters.max_deleted)
    }
}

/// What an archive holds.
#[derive(Clone, Debug)]
pub(crate) struct ArchiveContents {
    pub(crate) first: StreamId,
    pub(crate) last: EntryDigest,
    /// How many of its entries are older than the live stream's first.
    pub(crate) removed: u64,
    /// The gaps that its job passed.
    pub(crate) gaps: Vec<GapSpan>,
}
