//! Hands failed entries to the dead letter, and holds back those that may be an outage's victims.
//!
//! A failure of unclear cause makes its entry a *suspect*. The replay goes on, but the saved
//! checkpoint stays before the first suspect. Once the sink delivers another entry it is known to
//! work, and the suspects go to the dead letter. If too many fail in a row, the replay goes back to
//! the first and stops.

use super::job_state::JobState;
use super::progress::Progress;
use super::{Entry, SinkError};
use crate::verdict::{Cause, Error};

/// Fewer dead letters at the end of a run can well be bad entries.
const TOO_MANY_IN_A_ROW: u64 = 5;

/// The entries that have failed for an unclear cause since the last delivery.
pub(super) struct Suspects {
    entries: Vec<(Entry, SinkError)>,
    /// The job's state and the run's count of failures before the first of them.
    pub(super) state_before: JobState,
    failed_before: u64,
}

impl Progress {
    pub(super) fn send_to_dead_letter(
        &mut self,
        entry: &Entry,
        error: &SinkError,
    ) -> Result<(), Error> {
        let Some(keep) = &mut self.replay.dead_letter else {
            self.summary.is_stuck_on_an_entry = true;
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
    pub(super) fn add_suspect(
        &mut self,
        entry: &Entry,
        error: &SinkError,
        limit: usize,
    ) -> Result<(), Error> {
        // Under concurrency, failures can end one after another that did not start so.
        let by_default = limit.saturating_add((self.replay.concurrency - 1).saturating_mul(2));
        let limit = self.replay.outage_after.unwrap_or(by_default);
        let suspects = self.suspects.get_or_insert_with(|| Suspects {
            entries: Vec::new(),
            state_before: self.state.clone(),
            failed_before: self.summary.failed,
        });
        suspects.entries.push((entry.detached(), error.clone()));
        if suspects.entries.len() < limit {
            return Ok(());
        }
        self.summary.is_outage_suspected = true;
        self.is_outage |= self.failure.is_none();
        let first = suspects.entries[0].0.label();
        Err(Error::new(
            Cause::Sink,
            format_args!(
                "{limit} entries failed in a row from {first} on, which looks like an outage, so none of them went to the dead letter; the last error: {error}"
            ),
        ))
    }

    pub(super) fn suspect_count(&self) -> u64 {
        self.suspects.as_ref().map_or(0, |suspects| suspects.entries.len() as u64)
    }

    /// The failure of the first suspect, if there is one.
    pub(super) fn first_suspicion(&self) -> Option<Error> {
        let (entry, error) = self.suspects.as_ref()?.entries.first()?;
        Some(entry_failed(entry, error))
    }

    /// Sends the suspects to the dead letter, unless the replay is already stopping on a failure.
    pub(super) fn give_up_suspects(&mut self) {
        let Some(suspects) = self.suspects.take_if(|_| self.failure.is_none()) else { return };
        let mut entries = suspects.entries.iter();
        self.failure =
            entries.try_for_each(|(entry, error)| self.send_to_dead_letter(entry, error)).err();
        self.suspects = self.failure.is_some().then_some(suspects);
    }

    /// Goes back to before the suspects, so that the next run tries them again.
    pub(super) fn rewind_to_suspects(&mut self) {
        if let Some(Suspects { state_before, failed_before, .. }) = self.suspects.take() {
            (self.state, self.summary.failed) = (state_before, failed_before);
        }
    }
}

pub(crate) fn entry_failed(entry: &Entry, error: &SinkError) -> Error {
    Error::new(Cause::Sink, format_args!("entry {} failed: {error}", entry.label()))
}

/// The error of a run whose dead letters are unlikely to be at fault themselves. `suspects` are the
/// last of the `failed`: their cause is unclear, and the sink has delivered nothing since.
pub(crate) fn mass_failure(handled: u64, failed: u64, suspects: u64) -> Option<Error> {
    let what = if handled == 0 && failed > 0 && (failed >= TOO_MANY_IN_A_ROW || suspects > 0) {
        format!("no entry was delivered, and {failed} went to the dead letter")
    } else if suspects >= TOO_MANY_IN_A_ROW {
        format!("the last {suspects} entries failed in a row, and went to the dead letter")
    } else {
        return None;
    };
    Some(Error::new(
        Cause::Sink,
        format_args!(
            "{what}, which looks like an outage or a mistake in the sink; once that is mended, deliver the dead letters with a replay"
        ),
    ))
}
