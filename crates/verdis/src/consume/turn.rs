//! What a page of a consumer group carries to the sink and back, beside its entries. No I/O.

use std::sync::Arc;

use super::keeper::Claims;
use super::spans::{Span, Spans};
use super::tally::{Place, Sample, Tally, rolled_back};
use crate::replay::sink::culprit::Culprit;
use crate::replay::{Entry, SinkError, StreamId};

/// What became of one entry of a page.
#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    /// The sink did not come to it.
    Untried,
    Delivered,
    Duplicate,
    Filtered,
    Failed(SinkError),
}

/// A tally that had part of the page already, so that none of the entries at `indexes` applied now.
pub(crate) struct Overlap {
    pub(crate) tally: Tally,
    pub(crate) indexes: Vec<usize>,
    /// An earlier copy of this very page did that, and its answer was lost.
    pub(crate) is_own: bool,
}

pub(crate) struct Turn {
    pub(crate) tally_name: String,
    pub(crate) group: String,
    /// For each entry: its id, and the ids before it among which the group has nothing unfinished.
    pub(crate) spans: Vec<Span>,
    /// How many pages the tally had when this consumer last saw it.
    pub(crate) known_pages: u64,
    pub(crate) now_millis: i64,
    /// Keys of events that applied before this time are forgotten.
    pub(crate) forget_before_millis: i64,
    #[cfg(feature = "postgres")]
    pub(crate) claim_after: std::time::Duration,
    pub(crate) claims: Arc<Claims>,
    pub(crate) answer: Answer,
}

/// What the sink adds to a [`Turn`].
#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) failures: Vec<(usize, SinkError)>,
    pub(crate) overlaps: Vec<Overlap>,
    /// The tallies that were written, and how many spans each has now.
    pub(crate) written: Vec<(Place, usize)>,
    pub(crate) pages: Option<u64>,
    /// Entries that the sink has acknowledged together with their effects.
    pub(crate) acknowledged: Vec<usize>,
    /// So many of the first entries are known to the keeper as finished or failed.
    pub(crate) published: usize,
}

/// What a database stores in a page's transaction.
#[derive(Debug)]
pub struct TallyUpdate {
    /// The tally's new text.
    pub text: String,
    /// With key fields, the keys of the page's events. They are remembered from `now_millis` on.
    pub keys: Vec<String>,
    /// The time, since 1970.
    pub now_millis: i64,
    /// Keys from before this time are to be removed.
    pub forget_before_millis: i64,
}

impl Turn {
    /// Notes a failure. Returns whether the sink should go on with the page.
    pub(crate) fn failed(&mut self, index: usize, error: &SinkError) -> bool {
        self.answer.failures.push((index, error.clone()));
        error.culprit == Culprit::Entry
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
            self.answer.overlaps.push(Overlap { tally, indexes, is_own: false });
            return Err(SinkError::new("another consumer has applied part of the page"));
        }
        let tally = tally.with_page(&self.spans_of(finished), samples(entries, finished));
        (self.answer.written, self.answer.pages) =
            (vec![(None, tally.done.len())], Some(tally.pages));
        Ok(tally)
    }

    /// Lets the keeper acknowledge an entry while the sink is busy with later ones.
    pub(crate) fn publish(&self, id: StreamId) {
        self.claims.finish(id);
    }
}

pub(crate) fn samples(entries: &[Entry], indexes: &[usize]) -> Vec<Sample> {
    let last = indexes.last().filter(|_| indexes.len() > 1);
    indexes.first().into_iter().chain(last).map(|&index| Sample::of(&entries[index])).collect()
}
