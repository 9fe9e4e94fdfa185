//! One run's state: its checkpoint, its counts, and the keys that it has seen.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::Instant;

use super::dead_letter::Suspects;
use super::gap::GapSpan;
use super::gap_tracker::GapTracker;
use super::job_state::JobState;
use super::{Checkpoint, Gap, Replay, SinkError, StreamId, Summary};
use crate::verdict::Error;

/// Bounds both the cost of syncing and what an at-least-once sink gets again after a crash.
const SAVE_EVERY: Duration = Duration::from_millis(100);
/// A follower of busy streams is never quite at their end.
const CLOSE_BEHIND: Duration = Duration::from_secs(1);
const MAX_UNSAVED_KEYS: usize = 50_000;
/// A run without an end or a store remembers at least so many keys, and about twice as many at most.
const RECENT_KEYS: usize = 100_000;

pub(super) struct Progress {
    pub(super) replay: Replay,
    pub(super) job: String,
    pub(super) state: JobState,
    pub(super) summary: Summary,
    pub(super) sink_keeps_checkpoint: bool,
    /// Keys of finished entries that the store does not have yet; without a store, the latest.
    pub(super) keys: HashSet<String>,
    /// What `keys` held when it was last full.
    older_keys: HashSet<String>,
    /// Why the replay must stop at an entry.
    pub(super) failure: Option<Error>,
    /// The checkpoint could not be stored at the end, so the job is not finished whatever it says.
    pub(super) is_unsaved: bool,
    /// The failure is one that a follower waits out.
    pub(super) is_outage: bool,
    /// A follower's window has reached its end.
    pub(super) has_followed_to_the_end: bool,
    pub(super) suspects: Option<Suspects>,
    /// While a page of a consumer group is with the sink.
    pub(super) turn: Option<crate::consume::turn::Turn>,
    saved_at: Instant,
}

impl Progress {
    pub(super) fn new(
        replay: Replay,
        job: String,
        state: JobState,
        is_resumed: bool,
        sink_keeps_checkpoint: bool,
    ) -> Self {
        // A run that catches up lists only the gaps that it meets itself.
        let streams = state.streams.iter().enumerate().filter(|_| !replay.moves_its_end());
        let gaps = streams
            .flat_map(|(index, stream)| stream.gaps.iter().map(move |&span| Gap(span, index)))
            .collect();
        let is_following = replay.follows;
        Self {
            replay,
            job,
            state,
            summary: Summary { is_resumed, is_following, gaps, ..Summary::default() },
            sink_keeps_checkpoint,
            keys: HashSet::new(),
            older_keys: HashSet::new(),
            failure: None,
            is_unsaved: false,
            is_outage: false,
            has_followed_to_the_end: false,
            suspects: None,
            turn: None,
            saved_at: Instant::now(),
        }
    }

    /// Whether repeated events are found here, and not by the sink.
    pub(super) fn deduplicates(&self) -> bool {
        !self.replay.rule.fields.is_empty() && !self.sink_keeps_checkpoint
    }

    pub(super) fn has_seen(&mut self, key: &str) -> Result<bool, SinkError> {
        match &mut self.replay.store {
            _ if self.keys.contains(key) || self.older_keys.contains(key) => Ok(true),
            Some(store) => store.has_seen(&self.job, key),
            None => Ok(false),
        }
    }

    /// For a run that has no end, and so cannot keep every key in memory.
    pub(super) fn forget_old_keys(&mut self) {
        if self.replay.store.is_none() && self.keys.len() >= RECENT_KEYS {
            self.older_keys = std::mem::take(&mut self.keys);
        }
    }

    pub(super) fn is_save_due(&self) -> bool {
        let is_full = self.replay.store.is_some() && self.keys.len() >= MAX_UNSAVED_KEYS;
        is_full || self.saved_at.elapsed() >= SAVE_EVERY
    }

    pub(super) fn save_due_at(&self) -> Instant {
        self.saved_at + SAVE_EVERY
    }

    /// The replay's error for a failure of the sink as a whole.
    pub(super) fn note_failure(&mut self, error: &SinkError) -> Error {
        self.is_outage = error.may_pass();
        error.to_error()
    }

    /// Adds a gap of the stream with this index to the summary.
    pub(super) fn note_gap(&mut self, index: usize, span: GapSpan) {
        let gaps = &mut self.summary.gaps;
        let own =
            gaps.partition_point(|gap| gap.1 < index)..gaps.partition_point(|gap| gap.1 <= index);
        let mut spans: Vec<_> = gaps[own.clone()].iter().map(|gap| gap.0).collect();
        span.add_to(&mut spans);
        gaps.splice(own, spans.into_iter().map(|span| Gap(span, index)));
        self.summary.gap_count += 1;
    }

    /// Whether the window is finished, and will not grow.
    pub(super) fn is_at_the_end(&self) -> bool {
        self.state.is_finished() && (!self.replay.follows || self.has_followed_to_the_end)
    }

    /// The effects up to the cursor must be durable by now.
    pub(super) fn save(&mut self) -> Result<(), SinkError> {
        if let Some(store) = &mut self.replay.store {
            let mut keys: Vec<_> = self.keys.iter().map(String::as_str).collect();
            // In order, they touch fewer pages of an index.
            keys.sort_unstable();
            let mut state =
                self.suspects.as_ref().map_or(&self.state, |held| &held.state_before).clone();
            state.mark.clone_from(&self.state.mark);
            store.save(&self.job, &Checkpoint(Box::new(state)), &keys)?;
            self.keys.clear();
        }
        self.saved_at = Instant::now();
        Ok(())
    }

    pub(super) fn report_progress(&mut self) {
        let is_finished = self.is_at_the_end() && !self.is_unsaved;
        let Self { state, summary, replay, .. } = self;
        if summary.keys.len() != state.streams.len() {
            let keys = state.streams.iter().map(|stream| stream.key.as_deref());
            let keys = keys.map(|key| key.or(replay.selection.only()).unwrap_or_default());
            summary.keys = keys.map(<[u8]>::to_vec).collect();
        }
        summary.bounds = [state.after, state.last].map(|bound| bound.map(|id| id.0));
        summary.origin =
            state.streams.iter().map(|stream| stream.origin.0).min().unwrap_or_default();
        let through = state.trackers().map(|tracker| tracker.through).max();
        summary.through = through.or(summary.stream.map(|ids| ids.1)).unwrap_or_default();
        (summary.position, summary.job_total) = (state.position(), state.total);
        summary.waiting = match state.file {
            Some(file) => Some(file.len.saturating_sub(file.passed)),
            None => state.trackers().map(GapTracker::waiting).sum(),
        };
        summary.first_waiting = state.trackers().filter_map(GapTracker::first_waiting).min();
        summary.has_caught_up |=
            summary.lag() < CLOSE_BEHIND && summary.first_waiting.is_none_or(StreamId::is_a_time);
        summary.is_finished = is_finished;
        summary.applied_ahead = state.ahead;
        summary.is_unprovable = state.trackers().any(|tracker| tracker.is_unprovable);
        (self.replay.on_progress)(summary);
    }
}
