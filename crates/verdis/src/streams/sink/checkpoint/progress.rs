//! A replay's job while it runs: how far it has come, and when that is saved.

use std::time::Duration;

use tokio::time::Instant;

use super::job_state::JobState;
use super::suspects::Suspects;
use super::{Checkpoint, Store};
use crate::streams::entry::SinkError;
use crate::streams::sink::{DeadLetterFn, RunState};
use crate::verdict::Error;

/// Bounds both the cost of syncing and what an at-least-once sink gets again after a crash.
const SAVE_EVERY: Duration = Duration::from_millis(100);
const MAX_UNSAVED_KEYS: usize = 50_000;

/// Hears of progress, also in the middle of a long page.
pub(crate) trait ProgressObserver: Send {
    fn report(&mut self, run: &RunState, job: &JobProgress);
}

/// Entries that the job has passed come again, for the slots of a Cluster that have lost some.
#[derive(Clone, Copy, Default)]
pub(crate) struct Repair {
    /// Set for the last page, which is empty: how many entries the slots may still lack.
    pub(crate) may_lack: Option<u64>,
    /// The sink's answers: how many entries the slots have regained, and whether they still lack some.
    pub(crate) restored: u64,
    pub(crate) is_short: bool,
}

#[derive(Default)]
pub(crate) struct JobProgress {
    pub(crate) name: String,
    pub(crate) state: JobState,
    pub(crate) store: Option<Box<dyn Store>>,
    pub(crate) dead_letter: Option<DeadLetterFn>,
    pub(crate) follows: bool,
    pub(crate) is_resumed: bool,
    /// Its streams match a pattern, which is not meant to take in dead-letter streams.
    pub(crate) skips_dead_letters: bool,
    /// Why the replay must stop at an entry.
    pub(crate) failure: Option<Error>,
    /// The failure is one that a follower waits out.
    pub(crate) is_outage: bool,
    pub(crate) is_stuck_on_an_entry: bool,
    pub(crate) is_outage_suspected: bool,
    pub(crate) suspects: Option<Suspects>,
    pub(crate) repair: Option<Repair>,
    /// An exactly-once sink has not said whether its last page of entries was committed.
    pub(crate) is_page_in_doubt: bool,
    /// What was last saved shows that the job may have effects.
    has_saved_effects: bool,
    saved_at: Option<Instant>,
}

impl JobProgress {
    pub(crate) fn new(name: String, state: JobState, is_resumed: bool) -> Self {
        Self { name, state, is_resumed, saved_at: Some(Instant::now()), ..Self::default() }
    }

    pub(crate) fn may_have_effects(&self) -> bool {
        self.is_page_in_doubt || self.state.may_have_effects()
    }

    /// Whether the store would let a later run start from the beginning, and repeat this run's effects.
    pub(crate) fn has_unsaved_first_effects(&self) -> bool {
        self.store.is_some() && !self.has_saved_effects && self.may_have_effects()
    }

    pub(crate) fn is_save_due(&self, run: &RunState) -> bool {
        let is_full = self.store.is_some() && run.keys.len() >= MAX_UNSAVED_KEYS;
        is_full || self.save_due_at() <= Instant::now()
    }

    pub(crate) fn save_due_at(&self) -> Instant {
        self.saved_at.map_or_else(Instant::now, |time| time + SAVE_EVERY)
    }

    /// The replay's error for a failure of the sink as a whole.
    pub(crate) fn note_failure(&mut self, error: &SinkError) -> Error {
        self.is_outage = error.may_pass();
        error.to_error()
    }

    /// The effects up to the checkpoint must be durable by now.
    pub(crate) fn save(&mut self, run: &mut RunState) -> Result<(), SinkError> {
        if let Some(store) = &mut self.store {
            let mut keys: Vec<_> = run.keys.iter().map(String::as_str).collect();
            // In order, they touch fewer pages of an index.
            keys.sort_unstable();
            let mut state =
                self.suspects.as_ref().map_or(&self.state, |held| &held.state_before).clone();
            state.mark.clone_from(&self.state.mark);
            state.in_doubt = self.is_page_in_doubt;
            let checkpoint = Checkpoint(Box::new(state));
            store.save(&self.name, &checkpoint, &keys)?;
            self.has_saved_effects = checkpoint.0.may_have_effects();
            run.keys.clear();
        }
        self.saved_at = Some(Instant::now());
        Ok(())
    }
}
