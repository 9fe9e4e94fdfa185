//! What a replay has done, and why it ended early.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::streams::entry::{Gap, StreamId};
use crate::streams::sink::run_state::Totals;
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
    pub(super) missing: Arc<[Vec<u8>]>,
    pub(super) lacks_stream: bool,
    pub(super) waiting: Option<u64>,
    pub(super) first_waiting: Option<StreamId>,
    pub(super) is_following: bool,
    pub(super) has_caught_up: bool,
    pub(super) outage: Option<Error>,
    pub(super) outages: u64,
    pub(super) bounds: [Option<StreamId>; 2],
    pub(super) origin: StreamId,
    pub(super) position: StreamId,
    pub(super) through: StreamId,
    pub(super) stream: Option<(StreamId, StreamId)>,
    pub(super) is_resumed: bool,
    pub(super) is_finished: bool,
    pub(super) is_unprovable: bool,
    pub(super) went_back_from: Option<StreamId>,
    pub(super) is_stuck_on_an_entry: bool,
    pub(super) is_outage_suspected: bool,
    pub(super) applied_ahead: u64,
}

impl Summary {
    /// Entries that the job has finished in all its runs, whether delivered, left out or failed.
    #[must_use]
    pub fn job_total(&self) -> u64 {
        self.job_total
    }

    /// Entries that the sink took.
    #[must_use]
    pub fn delivered(&self) -> u64 {
        self.totals.delivered
    }

    /// Entries that were skipped because their key fields had been seen.
    #[must_use]
    pub fn duplicates(&self) -> u64 {
        self.totals.duplicates
    }

    /// Entries that a filter left out, the [unreadable](Self::unreadable) ones among them.
    #[must_use]
    pub fn filtered(&self) -> u64 {
        self.totals.filtered
    }

    /// Entries whose event time is missing or is no time. They count as filtered too.
    #[must_use]
    pub fn unreadable(&self) -> u64 {
        self.totals.unreadable
    }

    /// The first of the [`unreadable`](Self::unreadable) entries.
    #[must_use]
    pub fn first_unreadable(&self) -> Option<StreamId> {
        self.totals.first_unreadable
    }

    /// The fields and paths that a filter, key field or order names, and that no entry of this run had,
    /// as with a misspelt one. There are none if the run read no entry.
    pub fn absent_fields(&self) -> impl Iterator<Item = &[u8]> {
        self.totals.absent_fields()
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

    /// Entries that failed and that the job has passed: they went to the dead letter, or applied in part.
    #[must_use]
    pub fn failed(&self) -> u64 {
        self.totals.failed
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

    /// The key of the stream that has this gap.
    #[must_use]
    pub fn stream_of(&self, gap: &Gap) -> &[u8] {
        self.keys.get(gap.1).map_or(&[], Vec::as_slice)
    }

    /// The keys of the streams that the job reads, in the order in which equal ids are delivered.
    pub fn streams(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.keys.iter().map(Vec::as_slice)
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
            Some(time) => SystemTime::now()
                .duration_since(time)
                .unwrap_or_default()
                .max(Duration::from_millis(1)),
            None => Duration::from_millis(self.through.millis().saturating_sub(first.millis())),
        }
    }

    /// The outage of the server or the sink that a [follower](super::Replay::follow) is waiting out.
    #[must_use]
    pub fn outage(&self) -> Option<&Error> {
        self.outage.as_ref()
    }

    /// How many outages this run has met.
    #[must_use]
    pub fn outages(&self) -> u64 {
        self.outages
    }

    /// How many gaps this run has met, before those that touch were joined.
    #[must_use]
    pub fn gap_count(&self) -> u64 {
        self.gap_count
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

    /// How much of the window is finished, from 0 to 1: by its entries if their number is
    /// [known](Self::waiting), and otherwise by its time.
    #[must_use]
    pub fn progress(&self) -> f64 {
        let start = self
            .origin
            .next()
            .max(self.stream.map_or(StreamId::MIN, |ids| ids.0).min(self.position));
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
#[derive(Clone, Copy, Debug)]
pub struct ReplayDetails<'a> {
    /// Why the first entry failed that did.
    pub first_failure: Option<&'a Error>,
    /// The dead-letter streams that match the pattern, and are left out.
    pub left_out: &'a [Vec<u8>],
    /// This run has at some time been at the end of its streams.
    pub has_caught_up: bool,
    /// The keys that held no stream when this run started.
    pub missing_streams: &'a [Vec<u8>],
    /// Some idempotency keys start with the file's name, because its lines name no stream.
    pub lacks_stream: bool,
    /// How far the job had come, if the target has lost pages since and this run delivers them again.
    pub went_back_from: Option<StreamId>,
    /// It stopped at an entry that a dead letter could have taken.
    pub is_stuck_on_an_entry: bool,
    /// It stopped because of [`Replay::outage_after`](super::Replay::outage_after).
    pub is_outage_suspected: bool,
}

impl<'a> ReplayDetails<'a> {
    /// Those of `summary`.
    #[must_use]
    pub fn of(summary: &'a Summary) -> Self {
        Self {
            first_failure: summary.totals.first_failure.as_ref(),
            left_out: &summary.totals.left_out,
            has_caught_up: summary.has_caught_up,
            missing_streams: &summary.missing,
            lacks_stream: summary.lacks_stream,
            went_back_from: summary.went_back_from,
            is_stuck_on_an_entry: summary.is_stuck_on_an_entry,
            is_outage_suspected: summary.is_outage_suspected,
        }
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
