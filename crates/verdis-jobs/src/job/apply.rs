//! The loop of a job: compare the journal with the server, send what is left, and verify it.

use super::compare_receipts::Ids;
use super::open::RunJob;
use super::sender::{Pass, Sent};
use crate::Result;
use crate::file::Unknown;
use crate::report::{Caller, Halt, Notice, Row};

/// After this many passes in a row that change nothing, the job stops.
const IDLE_PASSES: u32 = 3;

/// What keeps a job's lines from applying twice.
#[derive(Clone, Copy)]
pub(crate) enum Guard<'a> {
    Cursors,
    Receipts(Ids<'a>),
}

impl RunJob<'_> {
    /// Sends what is left. Returns why it stopped early, if it did.
    pub(crate) async fn apply(&self, guard: Guard<'_>, caller: Caller<'_>) -> Result<Option<Halt>> {
        let mut choice = self.options.unknown;
        let mut last_halt = None;
        let mut last_progress = None;
        let mut idle_passes = 0;
        loop {
            let pass = self.compare(guard, choice, caller).await?;
            let totals = self.totals()?;
            // The user's choice is about the lines that were in doubt when they made it.
            if choice.take().is_none() && totals.in_doubt > 0 && self.awaits_choice()? {
                return Ok(Some(Halt::AwaitsChoice));
            } else if pass.only_retries && !self.has_row(Row::is_open_retry)? {
                return Ok(None);
            } else if totals.settled() == self.run.lines {
                if last_progress.is_none() {
                    caller.notify(Notice::AlreadyFinished);
                }
                return Ok(None);
            }
            // Another process that moves the cursors is progress too.
            let progress = (totals.settled(), pass.cursors.as_ref().map(|pass| pass.applied));
            idle_passes = if last_progress == Some(progress) { idle_passes + 1 } else { 0 };
            let is_stopped = matches!(last_halt, Some(Halt::Requested | Halt::MaxErrors));
            if is_stopped || idle_passes == IDLE_PASSES {
                return Ok(last_halt);
            }

            let sent = self.send_pass(pass, caller).await?;
            if self.verify(guard, &sent).await? {
                return Ok(sent.halt);
            }
            last_halt = sent.halt;
            last_progress = Some(progress);
        }
    }

    /// Corrects the journal from the server, and plans the next pass over the file.
    async fn compare<'a>(
        &self,
        guard: Guard<'a>,
        choice: Option<Unknown>,
        caller: Caller<'_>,
    ) -> Result<Pass<'a>> {
        let Guard::Receipts(ids) = guard else {
            let cursors = Some(self.compare_cursors(choice, caller).await?);
            return Ok(Pass { cursors, ids: None, only_retries: false });
        };
        self.compare_receipts(ids, choice).await?;
        let only_retries = self.run.options.retries_failed || matches!(ids, Ids::OfRetries(_));
        Ok(Pass { cursors: None, ids: Some(ids), only_retries })
    }

    /// Checks that the server still holds what was sent. False if the job must compare again.
    async fn verify(&self, guard: Guard<'_>, sent: &Sent) -> Result<bool> {
        // After any other halt, the server would most likely not answer.
        let may_ask = matches!(sent.halt, None | Some(Halt::MaxErrors));
        match (guard, &sent.cursors) {
            (_, Some(_)) if sent.has_cursor_mismatch => Ok(false),
            (_, Some(cursors)) if may_ask => cursors.verify().await,
            // It marks lost lines as unknown, and those wait for the user.
            (Guard::Receipts(ids), _) if may_ask => {
                self.compare_receipts(ids, None).await.map(|()| true)
            }
            _ => Ok(true),
        }
    }
}
