//! One run's state: its checkpoint, its counts, and the keys that it has seen.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::Instant;

use super::checkpoint::JobState;
use super::dead_letter::Suspects;
use super::{Checkpoint, Gap, Replay, SinkError, Summary};
use crate::verdict::Error;

/// Bounds both the cost of syncing and what an at-least-once sink gets again after a crash.
const SAVE_EVERY: Duration = Duration::from_millis(100);
const MAX_UNSAVED_KEYS: usize = 50_000;

pub(super) struct Progress {
    pub(super) replay: Replay,
    pub(super) job: String,
    pub(super) state: JobState,
    pub(super) summary: Summary,
    pub(super) sink_keeps_checkpoint: bool,
    /// Keys of finished entries that the store does not have yet; without a store, all of them.
    pub(super) keys: HashSet<String>,
    /// Why the replay must stop at an entry.
    pub(super) failure: Option<Error>,
    /// The checkpoint could not be stored at the end, so the job is not finished whatever it says.
    pub(super) is_unsaved: bool,
    pub(super) suspects: Option<Suspects>,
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
        let gaps = state.gaps.iter().filter(|_| !replay.catches_up).copied().map(Gap).collect();
        Self {
            replay,
            job,
            state,
            summary: Summary { is_resumed, gaps, ..Summary::default() },
            sink_keeps_checkpoint,
            keys: HashSet::new(),
            failure: None,
            is_unsaved: false,
            suspects: None,
            saved_at: Instant::now(),
        }
    }

    /// Whether repeated events are found here, and not by the sink.
    pub(super) fn deduplicates(&self) -> bool {
        !self.replay.rule.fields.is_empty() && !self.sink_keeps_checkpoint
    }

    pub(super) fn has_seen(&mut self, key: &str) -> Result<bool, SinkError> {
        match &mut self.replay.store {
            _ if self.keys.contains(key) => Ok(true),
            Some(store) => store.has_seen(&self.job, key),
            None => Ok(false),
        }
    }

    pub(super) fn is_save_due(&self) -> bool {
        let is_full = self.replay.store.is_some() && self.keys.len() >= MAX_UNSAVED_KEYS;
        is_full || self.saved_at.elapsed() >= SAVE_EVERY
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
        let JobState { after, last, origin, tracker, total, .. } = &self.state;
        let summary = &mut self.summary;
        summary.bounds = [after, last].map(|bound| bound.map(|id| id.0));
        (summary.origin, summary.position, summary.through) =
            (origin.0, tracker.cursor, tracker.through);
        summary.job_total = *total;
        summary.is_finished = tracker.is_finished() && !self.is_unsaved;
        summary.is_unprovable = tracker.is_unprovable;
        (self.replay.on_progress)(summary);
    }
}
