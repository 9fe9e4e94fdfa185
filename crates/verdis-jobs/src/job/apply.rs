//! The loop of a job: compare the journal with the server, send what is left, and verify it.

use super::guard::Guard;
use super::open::RunJob;
use super::pass::Pass;
use crate::Result;
use crate::cursors::CursorPass;
use crate::file::{Chunk, Unknown};
use crate::report::{Caller, Halt, Notice, Row};

/// After this many passes in a row that change nothing, the job stops.
const IDLE_PASSES: u32 = 3;

impl RunJob<'_> {
    /// Sends what is left. Returns why it stopped early, if it did.
    pub(crate) async fn apply(&self, guard: Guard<'_>, caller: Caller<'_>) -> Result<Option<Halt>> {
        let mut choice = self.options.unknown;
        let mut last_halt = None;
        let mut last_progress = None;
        let mut idle_passes = 0;
        loop {
            let cursors = self.compare(guard, choice, caller).await?;
            let totals = self.totals()?;
            // The user's choice is about the lines that were in doubt when they made it.
            if choice.take().is_none() && totals.in_doubt > 0 && self.awaits_choice()? {
                return Ok(Some(Halt::AwaitsChoice));
            } else if self.sends_only_retries(guard) && !self.has_row(Row::is_open_retry)? {
                return Ok(None);
            } else if totals.settled() == self.run.file.lines && guard != Guard::Journal {
                // A job without scripts goes on, so that an empty pass counts the lines it has just skipped.
                if last_progress.is_none() {
                    caller.notify(Notice::AlreadyFinished);
                }
                return Ok(None);
            }
            // Another process that moves the cursors is progress too.
            let progress = (totals.settled(), cursors.as_ref().map(|cursors| cursors.applied));
            idle_passes = if last_progress == Some(progress) { idle_passes + 1 } else { 0 };
            let is_stopped = matches!(last_halt, Some(Halt::Requested | Halt::MaxErrors));
            if is_stopped || idle_passes == IDLE_PASSES {
                return Ok(last_halt);
            }

            let mut pass = Pass::start(self, guard, cursors, caller).await?;
            last_halt = pass.send().await?;
            if self.verify(&pass, last_halt.as_ref()).await? {
                return Ok(last_halt);
            }
            last_progress = Some(progress);
        }
    }

    /// Corrects the journal from the server, and follows the user's `choice` for unknown lines.
    async fn compare(
        &self,
        guard: Guard<'_>,
        choice: Option<Unknown>,
        caller: Caller<'_>,
    ) -> Result<Option<CursorPass>> {
        match guard {
            Guard::Cursors => return self.compare_cursors(choice, caller).await.map(Some),
            Guard::RowIds | Guard::RetryIds(_) => self.compare_receipts(guard, choice).await?,
            Guard::Journal if choice == Some(Unknown::Skip) => {
                let skip = async |_: &Chunk, rows: &mut [Row], is_journaled| {
                    rows.iter_mut().for_each(|row| row.skipped |= row.is_in_doubt());
                    Ok(is_journaled)
                };
                self.revise(skip).await?;
            }
            Guard::Journal => {}
        }
        Ok(None)
    }

    /// Checks that the server still holds what was sent. False if the job must compare again.
    async fn verify(&self, pass: &Pass<'_>, halt: Option<&Halt>) -> Result<bool> {
        // After any other halt, the server would most likely not answer.
        let may_ask = matches!(halt, None | Some(Halt::MaxErrors));
        if let Some(cursors) = &pass.cursors {
            let is_sound = !pass.has_cursor_mismatch && (!may_ask || cursors.verify().await?);
            self.has_seen_loss.update(|has_seen| has_seen || !is_sound);
            return Ok(is_sound);
        }
        if may_ask && pass.guard.uses_receipts() {
            // This marks lost lines as unknown, and those wait for the user.
            self.compare_receipts(pass.guard, None).await?;
        }
        Ok(true)
    }
}
