//! What a replay has done, and why it ended early.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::streams::entry::{Gap, StreamId};
use crate::streams::sink::{Outages, Totals};
use crate::streams::summary::summary_api;
use crate::verdict::Error;

/// A replay's report: what it delivered and left out, how far it came, and the gaps that it met.
///
/// A replay returns one, and [`on_progress`](super::Replay::on_progress) gets one as it goes.
/// The counts are those of this run, not of the whole job.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub(super) totals: Totals,
    pub(super) job_total: u64,
    pub(super) gaps: Vec<Gap>,
    pub(super) gap_count: u64,
    /// The streams' keys, by their index in the job.
    pub(super) keys: Arc<[Vec<u8>]>,
    pub(super) waiting: Option<u64>,
    pub(super) first_waiting: Option<StreamId>,
    pub(super) is_following: bool,
    pub(super) outages: Outages,
    pub(super) origin: StreamId,
    pub(super) position: StreamId,
    pub(super) through: StreamId,
    pub(super) is_resumed: bool,
    pub(super) is_finished: bool,
    pub(super) is_unprovable: bool,
    pub(super) applied_ahead: u64,
    pub(super) details: ReplayDetails,
}

summary_api!();

impl Summary {
    /// Entries that the job has finished in all its runs, whether delivered, left out or failed.
    #[must_use]
    pub fn job_total(&self) -> u64 {
        self.job_total
    }

    /// Entries whose event time is missing or is no time. They count as [filtered](Self::filtered) too.
    #[must_use]
    pub fn unreadable(&self) -> u64 {
        self.totals.unreadable
    }

    /// The first of the [`unreadable`](Self::unreadable) entries.
    #[must_use]
    pub fn first_unreadable(&self) -> Option<StreamId> {
        self.totals.first_unreadable
    }

    /// At least so many entries after the [position](Self::position) have applied too, in other slots of
    /// a Cluster. Only the same job can go on without repeating them, and it then counts them as delivered.
    #[must_use]
    pub fn applied_ahead(&self) -> u64 {
        self.applied_ahead
    }

    /// The first 100 entries of the job, in any of its runs, of which only some Redis commands applied.
    /// They never run again.
    #[must_use]
    pub fn partly_failed(&self) -> &[StreamId] {
        &self.totals.partly_failed
    }

    /// The last entry that was delivered.
    #[must_use]
    pub fn last_id(&self) -> Option<StreamId> {
        self.totals.last_id
    }

    /// The longest time from an event to its entry, among those read.
    #[must_use]
    pub fn greatest_lateness(&self) -> Option<Duration> {
        self.totals.greatest_lateness.map(Duration::from_millis)
    }

    /// The gaps that this run met, by stream and in order. Past 100 in one stream, the last one takes
    /// in the rest.
    #[must_use]
    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
    }

    /// How many entries are known to wait. `None` if the server's counters cannot tell, as before
    /// Redis 7.0 and in a window that starts or ends in mid-stream.
    #[must_use]
    pub fn waiting(&self) -> Option<u64> {
        self.waiting
    }

    /// How far the first waiting entry lies before the window's end, or when following, before now.
    #[must_use]
    pub fn lag(&self) -> Duration {
        let Some(first) = self.first_waiting else { return Duration::ZERO };
        match first.time().filter(|_| self.is_following && first.is_a_time()) {
            // Zero would say that nothing waits, and the server's clock can be ahead of this one.
            Some(time) => time.elapsed().unwrap_or_default().max(Duration::from_millis(1)),
            None => Duration::from_millis(self.through.millis().saturating_sub(first.millis())),
        }
    }

    /// Whether every missing entry would have shown as a gap. If so, a finished replay without gaps has
    /// seen its whole window.
    ///
    /// It is false before Redis 7.0, where `XTRIM ... ACKED` may have run, and where an archive does not
    /// hold all that the stream has lost.
    #[must_use]
    pub fn is_provable(&self) -> bool {
        !self.is_unprovable
    }

    /// The ids that the job reads: the window, widened by any lateness and capped at the stream's
    /// last id when it started. It can be empty.
    #[must_use]
    pub fn ids(&self) -> RangeInclusive<StreamId> {
        self.origin.next()..=self.through
    }

    /// Every entry up to this id is finished.
    #[must_use]
    pub fn position(&self) -> StreamId {
        self.position
    }

    /// How much of the window is finished, from 0 to 1: by its entries if their number is
    /// [known](Self::waiting), and otherwise by its time.
    #[must_use]
    pub fn progress(&self) -> f64 {
        let first = self.details.stream_ids.map_or(StreamId::MIN, |ids| ids.0);
        let start = self.origin.next().max(first.min(self.position));
        let since_start = |id: StreamId| id.millis().saturating_sub(start.millis()) as f64;
        match self.waiting {
            _ if self.is_finished => 1.0,
            Some(0) if self.is_following => 1.0,
            Some(waiting @ 1..) => self.job_total as f64 / (self.job_total as f64 + waiting as f64),
            _ => since_start(self.position) / (since_start(self.through) + 1.0),
        }
    }

    /// Whether an earlier run had started the job.
    #[must_use]
    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    /// Whether the window's end was reached. A limit or a stop ends a replay sooner, without an error.
    #[must_use]
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Whether the effects were as safe as the sink's [`Durability`](crate::Durability) asked.
    /// `None` if none was asked.
    #[must_use]
    pub fn is_durable(&self) -> Option<bool> {
        self.totals.is_durable
    }
}

/// What a [`Summary`] knows beside its public figures, for the wording of Verdis's front ends.
#[derive(Clone, Debug, Default)]
pub struct ReplayDetails {
    /// The window's lowest id as it was asked for, when the job started.
    pub window_start: Option<StreamId>,
    /// The window's highest id as it was asked for.
    pub window_end: Option<StreamId>,
    /// The first and last entry of the streams when this run started.
    pub stream_ids: Option<(StreamId, StreamId)>,
    /// The first failure of an entry.
    pub first_failure: Option<Error>,
    /// The dead-letter streams that match the pattern, and are left out.
    pub left_out: Vec<Vec<u8>>,
    /// This run has at some time been at the end of its streams.
    pub has_caught_up: bool,
    /// The keys that held no stream when this run started.
    pub missing_streams: Vec<Vec<u8>>,
    /// Some idempotency keys start with the file's name, because its lines name no stream.
    pub lacks_stream: bool,
    /// How far the job had come, if the target has lost pages since and this run delivers them again.
    pub went_back_from: Option<StreamId>,
    /// How many entries a Cluster's slots had lost, and were given again.
    pub restored: u64,
    /// It stopped at an entry that a dead letter could have taken.
    pub is_stuck_on_an_entry: bool,
    /// It stopped because of [`Replay::outage_after`](super::Replay::outage_after).
    pub is_outage_suspected: bool,
}

impl ReplayDetails {
    /// Those of `summary`.
    #[must_use]
    pub fn of(summary: &Summary) -> &Self {
        &summary.details
    }
}
