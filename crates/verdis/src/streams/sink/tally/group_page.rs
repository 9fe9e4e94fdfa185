//! What a page of a consumer group carries to the sink and back, beside its entries. No I/O.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Place, Span, Spans, Tally, rolled_back};
use crate::streams::entry::{Entry, EntryDigest, FailureKind, SinkError, StreamId};

/// A tally that had part of the page already, so that none of the entries at `indexes` applied now.
pub(crate) struct Overlap {
    pub(crate) tally: Tally,
    pub(crate) indexes: Vec<usize>,
    /// An earlier copy of this very page did that, and its answer was lost.
    pub(crate) is_own: bool,
}

/// A digest of an entry's `order_by` value. Two values with one digest merely share an order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct OrderKey(pub(crate) u64);

impl OrderKey {
    /// An entry whose value cannot be read will never apply, so it shares its key with no other.
    pub(crate) fn of(entry: &Entry, field: &[u8]) -> Self {
        let mut hasher = DefaultHasher::new();
        entry.lookup(field).map_err(|_| entry.id()).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// What a page needs to keep the order per key.
pub(crate) struct PageOrder {
    has_lease: Box<dyn Fn() -> bool + Send + Sync>,
    has_lost_lease: AtomicBool,
    /// For each entry.
    pub(crate) keys: Vec<OrderKey>,
    is_last_of_key: Vec<bool>,
}

impl PageOrder {
    pub(crate) fn new(
        has_lease: impl Fn() -> bool + Send + Sync + 'static,
        keys: Vec<OrderKey>,
    ) -> Self {
        let mut later = HashSet::new();
        let mut is_last_of_key: Vec<_> = keys.iter().rev().map(|key| later.insert(*key)).collect();
        is_last_of_key.reverse();
        Self { has_lease: Box::new(has_lease), has_lost_lease: false.into(), keys, is_last_of_key }
    }

    /// Whether another consumer may own the stream. Once true, it stays so for this page.
    pub(crate) fn has_lost_lease(&self) -> bool {
        let is_lost = !(self.has_lease)();
        self.has_lost_lease.fetch_or(is_lost, Ordering::Relaxed) || is_lost
    }
}

/// A tally that a page has written.
pub(crate) struct WrittenTally {
    pub(crate) place: Place,
    pub(crate) spans: usize,
    /// Its pages, and the last id that this one finished. `None` if there is none, or if the entries
    /// were acknowledged in the same step, so that no restore can part them from their effects.
    pub(crate) count: Option<(u64, StreamId)>,
}

pub(crate) struct GroupPage {
    pub(crate) tally_name: String,
    pub(crate) group: String,
    /// For each entry: its id, and the ids before it among which the group has nothing unfinished.
    pub(crate) spans: Vec<Span>,
    pub(crate) order: Option<Arc<PageOrder>>,
    /// How many pages the tally had when this consumer last saw it.
    pub(crate) known_pages: u64,
    pub(crate) now_millis: i64,
    /// Keys of events that applied before this time are forgotten.
    pub(crate) forget_before_millis: i64,
    #[cfg(feature = "postgres")]
    pub(crate) claim_after: std::time::Duration,
    /// Has an entry acknowledged while the sink is busy with later ones.
    pub(crate) acknowledge_early: Box<dyn Fn(StreamId) + Send>,
    pub(crate) report: PageReport,
}

/// What the sink adds to a [`GroupPage`].
#[derive(Default)]
pub(crate) struct PageReport {
    /// By the entry's index.
    pub(crate) failures: HashMap<usize, SinkError>,
    pub(crate) overlaps: Vec<Overlap>,
    pub(crate) written: Vec<WrittenTally>,
    /// A failover has undone earlier pages together with their acknowledgements.
    pub(crate) is_set_back: bool,
    pub(crate) pages: Option<u64>,
    /// Entries that the sink has acknowledged together with their effects.
    pub(crate) acknowledged: Vec<usize>,
    /// So many of the first entries have failed, or were given to `acknowledge_early`.
    pub(crate) published: usize,
}

impl GroupPage {
    /// Notes a failure. Returns whether the sink should go on with the page.
    pub(crate) fn failed(&mut self, index: usize, error: &SinkError) -> bool {
        self.report.failures.entry(index).or_insert_with(|| error.clone());
        error.kind == FailureKind::Entry && self.rest_may_apply(index)
    }

    /// Whether the rest of the page may apply although this entry has failed.
    pub(crate) fn rest_may_apply(&self, index: usize) -> bool {
        self.order.as_ref().is_none_or(|order| order.is_last_of_key.get(index) == Some(&true))
    }

    pub(crate) fn spans_of(&self, indexes: &[usize]) -> Spans {
        indexes.iter().map(|&index| self.spans[index]).collect()
    }

    /// The tally once the entries at `finished` have applied. An error means that the page must be
    /// rolled back.
    pub(crate) fn add_to(
        &mut self,
        stored: Option<&str>,
        entries: &[Entry],
        finished: &[usize],
    ) -> Result<Tally, SinkError> {
        let tally = Tally::parse(stored)?;
        if tally.pages < self.known_pages {
            return Err(rolled_back().into());
        }
        // An entry that failed counts too: it may have failed only because it had applied before.
        if self.spans.iter().any(|&span| tally.done.overlaps(span)) {
            let indexes = (0..self.spans.len()).collect();
            self.report.overlaps.push(Overlap { tally, indexes, is_own: false });
            return Err(SinkError::new("another consumer has applied part of the page"));
        }
        let tally = tally.with_page(&self.spans_of(finished), samples(entries, finished));
        let count = finished.last().map(|&index| (tally.pages, entries[index].id()));
        self.report.written = vec![WrittenTally { place: None, spans: tally.done.len(), count }];
        self.report.pages = Some(tally.pages);
        Ok(tally)
    }
}

pub(crate) fn samples(entries: &[Entry], indexes: &[usize]) -> Vec<EntryDigest> {
    let last = indexes.last().filter(|_| indexes.len() > 1);
    indexes.first().into_iter().chain(last).map(|&index| EntryDigest::of(&entries[index])).collect()
}
