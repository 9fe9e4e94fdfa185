//! Hands failed entries to the dead letter, and holds back those that may have failed in an outage.
//!
//! A failure of unclear cause makes its entry a *suspect*. The replay goes on, but the saved
//! checkpoint stays before the first suspect. Once the sink delivers another entry it is known to
//! work, and the suspects go to the dead letter. If too many fail in a row, the replay goes back to
//! the first and stops.

use super::job_state::JobState;
use super::progress::JobProgress;
use crate::streams::entry::{Entry, SinkError};
use crate::streams::sink::{RunState, entry_failed};
use crate::verdict::{Cause, Error};

/// The entries that have failed for an unclear cause since the last delivery.
pub(crate) struct Suspects {
    entries: Vec<(Entry, SinkError)>,
    /// The job's state and the run's count of failures before the first of them.
    pub(crate) state_before: JobState,
    failed_before: u64,
}

impl JobProgress {
    pub(crate) fn send_to_dead_letter(
        &mut self,
        entry: &Entry,
        error: &SinkError,
    ) -> Result<(), Error> {
        let Some(keep) = &mut self.dead_letter else {
            self.is_stuck_on_an_entry = true;
            return Err(entry_failed(entry, error));
        };
        keep(entry, error).map_err(|why| {
            let id = entry.label();
            Error::new(
                Cause::Sink,
                format_args!("entry {id} failed, and so did the dead letter: {why}"),
            )
        })
    }

    /// Holds the entry back. Fails once there are `limit` suspects.
    pub(crate) fn add_suspect(
        &mut self,
        entry: &Entry,
        error: &SinkError,
        limit: usize,
        run: &RunState,
    ) -> Result<(), Error> {
        let limit = run.options.outage_threshold().or(limit);
        let suspects = self.suspects.get_or_insert_with(|| Suspects {
            entries: Vec::new(),
            state_before: self.state.clone(),
            failed_before: run.totals.failed,
        });
        suspects.entries.push((entry.detached(), error.clone()));
        if suspects.entries.len() < limit {
            return Ok(());
        }
        self.is_outage_suspected = true;
        self.is_outage |= self.failure.is_none();
        let first = suspects.entries[0].0.label();
        Err(Error::new(
            Cause::Sink,
            format_args!(
                "{limit} entries failed in a row from {first} on, which looks like an outage, so none of them went to the dead letter; the last error: {error}"
            ),
        ))
    }

    pub(crate) fn suspect_count(&self) -> u64 {
        self.suspects.as_ref().map_or(0, |suspects| suspects.entries.len() as u64)
    }

    /// The failure of the first suspect, if there is one.
    pub(crate) fn first_suspicion(&self) -> Option<Error> {
        let (entry, error) = self.suspects.as_ref()?.entries.first()?;
        Some(entry_failed(entry, error))
    }

    /// Sends the suspects to the dead letter, unless the replay is already stopping on a failure.
    pub(crate) fn give_up_suspects(&mut self) {
        let Some(suspects) = self.suspects.take_if(|_| self.failure.is_none()) else { return };
        let mut entries = suspects.entries.iter();
        self.failure =
            entries.try_for_each(|(entry, error)| self.send_to_dead_letter(entry, error)).err();
        if self.failure.is_some() {
            self.suspects = Some(suspects);
        }
    }

    /// Goes back to before the suspects, so that the next run tries them again.
    pub(crate) fn rewind_to_suspects(&mut self, run: &mut RunState) {
        if let Some(Suspects { state_before, failed_before, .. }) = self.suspects.take() {
            self.state = state_before;
            run.totals.failed = failed_before;
        }
    }
}
