//! What a consumer has done, and why it ended with an error.

use std::fmt;
use std::time::Duration;

use crate::streams::entry::Gap;
use crate::verdict::Error;

const MAX_LISTED_GAPS: usize = 100;

/// A consumer's report. The counts are those of this run, and not of the whole group.
#[derive(Clone, Default)]
pub struct Summary {
    pub(super) consumer: String,
    pub(super) delivered: u64,
    pub(super) duplicates: u64,
    pub(super) filtered: u64,
    pub(super) failed: u64,
    pub(super) left_pending: u64,
    pub(super) claimed: u64,
    pub(super) outages: u64,
    pub(super) gap_count: u64,
    gaps: Vec<Gap>,
    keys: Vec<Vec<u8>>,
    pub(super) outage: Option<Error>,
    pub(super) failure: Option<Error>,
    pub(super) waiting: Option<u64>,
    pub(super) lag: Duration,
    pub(super) is_drained: bool,
    pub(super) absent_fields: Vec<Vec<u8>>,
}

impl Summary {
    pub(super) fn new(consumer: String, keys: &[Vec<u8>]) -> Self {
        Self { consumer, keys: keys.to_vec(), ..Self::default() }
    }

    pub(super) fn add_gap(&mut self, gap: Gap) {
        self.gap_count += 1;
        if self.gaps.len() < MAX_LISTED_GAPS {
            self.gaps.push(gap);
        }
    }

    pub(super) fn widen_gap(&mut self, gap: Gap, wider: Gap) {
        if let Some(listed) = self.gaps.iter_mut().rfind(|listed| **listed == gap) {
            *listed = wider;
        }
    }

    /// This consumer's name in the group.
    #[must_use]
    pub fn consumer(&self) -> &str {
        &self.consumer
    }

    /// Entries that the sink took.
    #[must_use]
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Entries that were skipped because the group had finished them before, or their key fields had
    /// been seen. Finished ones have applied, were filtered out or went to the dead letter.
    #[must_use]
    pub fn duplicates(&self) -> u64 {
        self.duplicates
    }

    /// Entries that a filter left out. They are acknowledged.
    #[must_use]
    pub fn filtered(&self) -> u64 {
        self.filtered
    }

    /// Entries that used up their deliveries, or applied in part.
    #[must_use]
    pub fn failed(&self) -> u64 {
        self.failed
    }

    /// Those of the [`failed`](Self::failed) entries that stay pending, for lack of a dead letter.
    #[must_use]
    pub fn left_pending(&self) -> u64 {
        self.left_pending
    }

    /// Entries that were taken from the pending list, its own included.
    #[must_use]
    pub fn claimed(&self) -> u64 {
        self.claimed
    }

    /// The fields and paths that a filter, key field or order names, and that no entry of this run had,
    /// as with a misspelt one.
    pub fn absent_fields(&self) -> impl Iterator<Item = &[u8]> {
        self.absent_fields.iter().map(Vec::as_slice)
    }

    /// Why the last entry failed that stays pending, or the first that a dry run expects to fail.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// The outage of the server or the sink that it is waiting out.
    #[must_use]
    pub fn outage(&self) -> Option<&Error> {
        self.outage.as_ref()
    }

    /// How often the server or the sink went down.
    #[must_use]
    pub fn outages(&self) -> u64 {
        self.outages
    }

    /// How many gaps it met.
    #[must_use]
    pub fn gap_count(&self) -> u64 {
        self.gap_count
    }

    /// The first 100 gaps.
    #[must_use]
    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
    }

    /// The key of the stream that has this gap.
    #[must_use]
    pub fn stream_of(&self, gap: &Gap) -> &[u8] {
        self.keys.get(gap.1).map_or(&[], Vec::as_slice)
    }

    /// The keys of the streams that it reads.
    pub fn streams(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.keys.iter().map(Vec::as_slice)
    }

    /// Entries that the group had not delivered yet, or that an order held back, at the last read.
    /// `None` if the server cannot tell, as before Redis 7.0.
    #[must_use]
    pub fn waiting(&self) -> Option<u64> {
        self.waiting
    }

    /// About the age of the oldest entry that this consumer holds, or that waits.
    #[must_use]
    pub fn lag(&self) -> Duration {
        self.lag
    }

    /// Whether a [drain](super::Consume::drain) reached its end. A limit or a stop ends it sooner.
    #[must_use]
    pub fn is_drained(&self) -> bool {
        self.is_drained
    }
}

impl fmt::Debug for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut summary = f.debug_struct("Summary");
        summary.field("delivered", &self.delivered).field("duplicates", &self.duplicates);
        summary.field("failed", &self.failed).field("gaps", &self.gap_count).finish_non_exhaustive()
    }
}

/// The error of a consumer, together with the [`Summary`] of what it had done.
#[derive(Clone, Debug)]
pub struct Incomplete {
    pub(super) error: Error,
    pub(super) summary: Option<Box<Summary>>,
}

impl Incomplete {
    /// The reason. Its cause is [`Gap`](crate::Cause::Gap) if entries were lost,
    /// [`Sink`](crate::Cause::Sink) if one failed and no dead letter took it, and
    /// [`RolledBack`](crate::Cause::RolledBack) if the target has lost effects.
    #[must_use]
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// What was done. `None` if the consumer never started.
    #[must_use]
    pub fn summary(&self) -> Option<&Summary> {
        self.summary.as_deref()
    }
}

impl From<Error> for Incomplete {
    fn from(error: Error) -> Self {
        Self { error, summary: None }
    }
}

impl From<Incomplete> for Error {
    fn from(incomplete: Incomplete) -> Self {
        incomplete.error
    }
}

impl fmt::Display for Incomplete {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Incomplete {}
