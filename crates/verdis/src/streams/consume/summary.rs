//! What a consumer has done, and why it ended with an error.

use std::time::Duration;

use crate::streams::brief_debug;
use crate::streams::entry::{Gap, GapSpan};
use crate::streams::sink::{Outages, Totals};
use crate::streams::summary::summary_api;
use crate::verdict::Error;

const MAX_LISTED_GAPS: usize = 100;

/// A consumer's report. The counts are those of this run, and not of the whole group.
#[derive(Clone, Default)]
pub struct Summary {
    pub(super) consumer: String,
    pub(super) totals: Totals,
    pub(super) left_pending: u64,
    pub(super) claimed: u64,
    pub(super) outages: Outages,
    pub(super) gap_count: u64,
    gaps: Vec<Gap>,
    keys: Vec<Vec<u8>>,
    pub(super) failure: Option<Error>,
    pub(super) waiting: Option<u64>,
    pub(super) lag: Duration,
    pub(super) is_drained: bool,
}

summary_api!();

impl Summary {
    pub(super) fn new(consumer: String, keys: &[Vec<u8>]) -> Self {
        Self { consumer, keys: keys.to_vec(), ..Self::default() }
    }

    /// Lists a gap. If it widens an `earlier` one, it takes that one's place.
    pub(super) fn note_gap(&mut self, stream: usize, span: GapSpan, earlier: Option<GapSpan>) {
        let Some(earlier) = earlier else {
            self.gap_count += 1;
            if self.gaps.len() < MAX_LISTED_GAPS {
                self.gaps.push(Gap(span, stream));
            }
            return;
        };
        if let Some(listed) = self.gaps.iter_mut().rfind(|gap| **gap == Gap(earlier, stream)) {
            listed.0 = span;
        }
    }

    /// This consumer's name in the group.
    #[must_use]
    pub fn consumer(&self) -> &str {
        &self.consumer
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

    /// The first 100 gaps.
    #[must_use]
    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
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

brief_debug!(Summary, this => delivered: this.delivered(), failed: this.failed(), gaps: this.gap_count);

/// Why the last entry that was left pending failed, or in a dry run, why the first would.
#[must_use]
pub fn consumer_failure(summary: &Summary) -> Option<&Error> {
    summary.failure.as_ref()
}
