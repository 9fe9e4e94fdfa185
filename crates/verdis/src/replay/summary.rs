//! What a replay has done, and why it ended early.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Gap, StreamId};
use crate::verdict::Error;

/// A replay's report: what it delivered and left out, how far it came, and the gaps that it met.
///
/// A replay returns one, and [`on_progress`](super::Replay::on_progress) gets one as it goes.
/// The counts are those of this run, not of the whole job.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub(super) delivered: u64,
    pub(super) duplicates: u64,
    pub(super) filtered: u64,
    pub(super) unreadable: u64,
    pub(super) failed: u64,
    pub(super) job_total: u64,
    pub(super) last_id: Option<StreamId>,
    pub(super) first_unreadable: Option<StreamId>,
    pub(super) greatest_lateness: Option<u64>,
    pub(super) gaps: Vec<Gap>,
    pub(super) bounds: [Option<StreamId>; 2],
    pub(super) origin: StreamId,
    pub(super) position: StreamId,
    pub(super) through: StreamId,
    pub(super) stream: Option<(StreamId, StreamId)>,
    pub(super) is_resumed: bool,
    pub(super) is_finished: bool,
    pub(super) is_unprovable: bool,
    pub(super) is_durable: Option<bool>,
    pub(super) went_back_from: Option<StreamId>,
    pub(super) is_stuck_on_an_entry: bool,
    pub(super) is_outage_suspected: bool,
}

impl Summary {
    pub(super) fn tried(&self) -> u64 {
        self.delivered + self.failed
    }

    /// Entries that the job has finished in all its runs, whether delivered, left out or failed.
    #[must_use]
    pub fn job_total(&self) -> u64 {
        self.job_total
    }

    /// Entries that the sink took.
    #[must_use]
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Entries that were skipped because their key fields had been seen.
    #[must_use]
    pub fn duplicates(&self) -> u64 {
        self.duplicates
    }

    /// Entries that a filter left out, the [unreadable](Self::unreadable) ones among them.
    #[must_use]
    pub fn filtered(&self) -> u64 {
        self.filtered
    }

    /// Entries whose event time is missing or is no time. They count as filtered too.
    #[must_use]
    pub fn unreadable(&self) -> u64 {
        self.unreadable
    }

    /// The first of the [`unreadable`](Self::unreadable) entries.
    #[must_use]
    pub fn first_unreadable(&self) -> Option<StreamId> {
        self.first_unreadable
    }

    /// Entries that failed and that the job has passed: they went to the dead letter, or applied in part.
    #[must_use]
    pub fn failed(&self) -> u64 {
        self.failed
    }

    /// The last entry that was delivered.
    #[must_use]
    pub fn last_id(&self) -> Option<StreamId> {
        self.last_id
    }

    /// The longest time from an event to its entry, among those read.
    #[must_use]
    pub fn greatest_lateness(&self) -> Option<Duration> {
        self.greatest_lateness.map(Duration::from_millis)
    }

    /// The gaps that this run met, in order. Past 100, the last one takes in the rest.
    #[must_use]
    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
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

    /// The window's lowest id as it was asked for, when the job started. `None` if it has no start.
    #[must_use]
    pub fn window_start(&self) -> Option<StreamId> {
        self.bounds[0].map(StreamId::next)
    }

    /// The window's highest id as it was asked for. `None` if it has no end.
    #[must_use]
    pub fn window_end(&self) -> Option<StreamId> {
        self.bounds[1]
    }

    /// The ids that the job reads: the window, widened by any lateness and capped at the stream's
    /// last id when it started. It can be empty.
    #[must_use]
    pub fn ids(&self) -> RangeInclusive<StreamId> {
        self.origin.next()..=self.through
    }

    /// The stream's first and last entry when this run started. `None` if it had none or was not asked.
    #[must_use]
    pub fn stream_ids(&self) -> Option<RangeInclusive<StreamId>> {
        self.stream.map(|(first, last)| first..=last)
    }

    /// Every entry up to this id is finished.
    #[must_use]
    pub fn position(&self) -> StreamId {
        self.position
    }

    /// The position within the window's time, from 0 to 1.
    #[must_use]
    pub fn progress(&self) -> f64 {
        let start = self
            .origin
            .next()
            .max(self.stream.map_or(StreamId::MIN, |ids| ids.0).min(self.position));
        let since_start = |id: StreamId| id.millis().saturating_sub(start.millis()) as f64;
        if self.is_finished {
            1.0
        } else {
            since_start(self.position) / (since_start(self.through) + 1.0)
        }
    }

    /// Whether an earlier run had started the job.
    #[must_use]
    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    /// How far the job's last run had come, if the target's checkpoint was found before that. The
    /// target has then lost what it confirmed, as in a failover, and this run delivers it again.
    /// It takes a [`store`](super::Replay::store) to notice this.
    #[must_use]
    pub fn went_back_from(&self) -> Option<StreamId> {
        self.went_back_from
    }

    /// Whether it stopped at an entry that a dead letter could have taken.
    #[doc(hidden)]
    #[must_use]
    pub fn is_stuck_on_an_entry(&self) -> bool {
        self.is_stuck_on_an_entry
    }

    /// Whether it stopped because of [`Replay::outage_after`](super::Replay::outage_after).
    #[doc(hidden)]
    #[must_use]
    pub fn is_outage_suspected(&self) -> bool {
        self.is_outage_suspected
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
        self.is_durable
    }
}

/// The error of a replay: why it ended early, together with the [`Summary`] of what it had done.
#[derive(Clone, Debug)]
pub struct Incomplete {
    pub(super) error: Error,
    pub(super) summary: Option<Box<Summary>>,
}

impl Incomplete {
    /// The reason. Its cause is [`Gap`](crate::Cause::Gap) at a gap and [`Sink`](crate::Cause::Sink)
    /// for an entry that failed. Its verdict is `Unknown` if a page may have been committed; resuming
    /// the job settles that.
    #[must_use]
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// What was done. `None` if the replay never started.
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
