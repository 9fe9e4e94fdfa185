//! Sends a file without a journal.

use std::time::SystemTime;

use verdis::internal::JobBatch;

use super::recheck::Recheck;
use super::window::{Answered, Window};
use crate::file::{Chunk, MAX_CHUNK_BYTES, Reached, Run};
use crate::report::{Caller, Halt, Loss, Notice, Outcome, Row, Rows, RunEvent, Totals};
use crate::server::{EarlierRun, Masters, RecordUpdate, ReplicationWatch};
use crate::{Error, Result};

/// If only a part of a chunk was sent: the whole, and the places of that part's lines in it.
type Whole = Option<(Chunk, Vec<usize>)>;

impl Run {
    /// Sends the file, and gives each chunk's verdicts as they come in.
    pub async fn send(&self, mut reached: Reached, caller: Caller<'_>) -> Result<Outcome> {
        let servers = if reached.is_ok() { Some(Masters::ask(self).await) } else { None };
        let has_receipts = reached.is_ok() && self.options.uses_receipts();
        let mut recheck =
            if has_receipts { Recheck::begin(self).await } else { Recheck::default() };
        let update = RecordUpdate { ticket: recheck.ticket(), ..RecordUpdate::default() };
        let mut applied_at = None;
        if has_receipts {
            match unless_stopped(caller, self.start_with_ids(&update)).await {
                Ok(Ok(time)) => applied_at = time,
                Ok(Err(earlier_run)) => return self.report_earlier_run(&earlier_run, caller),
                Err(error) if error.is_own_refusal() => return Err(error),
                Err(error) => reached = Err(error),
            }
        }
        let watch = ReplicationWatch::default();
        if let Some(servers) = &servers {
            watch.begin(self, servers).await;
        }
        let kept = (has_receipts || watch.is_active()).then_some(&mut recheck);
        let mut outcome =
            watch.during(self, self.send_lines(reached, kept, &watch, caller)).await?;
        // After other trouble the run must be repeated anyway, and the server would most likely not answer.
        let is_rechecked = has_receipts && matches!(outcome.halt, None | Some(Halt::MaxErrors));
        let (mut has_checked, mut losses) = match &servers {
            Some(before) => {
                let recheck = is_rechecked.then_some(&mut recheck);
                self.find_losses(before, recheck, &mut outcome, caller).await
            }
            None => (false, Vec::new()),
        };
        let totals = outcome.totals;
        // A retry leaves out the ids that it does not know, and they may be new.
        let is_finished = totals.settled() == self.file.lines
            && !(self.options.retries_failed && totals.not_run > 0);
        if let Some(before) =
            servers.as_ref().filter(|_| has_checked && is_finished && outcome.lost.is_none())
        {
            let holds_lines = async || {
                (has_checked, losses) =
                    self.find_losses(before, Some(&mut recheck), &mut outcome, caller).await;
                has_checked && outcome.lost.is_none()
            };
            if let Err(flush) =
                self.record_finish(&update, &totals, totals.new > 0, holds_lines, caller).await
            {
                outcome.revoke_all(format!("{flush}; {}", self.advice_after_flush()));
            }
        }
        if outcome.lost.is_some() {
            self.record_doubt(&update).await;
        } else if !has_checked
            && outcome.revoked.is_empty()
            && let Some(at_risk) = watch.end(self).await
            && let Err(error) = recheck.doubt(self, &at_risk, &mut outcome).await
        {
            outcome
                .revoke_all(format!("a master has failed over, and may have lost lines: {error}"));
        }
        self.warn_of(&losses, is_rechecked || outcome.lost.is_some(), caller);
        outcome.remembered_until = self.remembered_until.get();
        outcome.applied_at = applied_at.filter(|_| is_finished && totals.new == 0);
        Ok(outcome)
    }

    /// With `recheck`, it keeps there what became of each line.
    async fn send_lines(
        &self,
        reached: Reached,
        mut recheck: Option<&mut Recheck>,
        watch: &ReplicationWatch,
        caller: Caller<'_>,
    ) -> Result<Outcome> {
        let mut window = Window::new(self, caller, matches!(reached, Ok(true)));
        window.halt = reached.err().map(Halt::Error);
        let mut totals = Totals::default();
        let mut report = |answered: Answered<Whole>| {
            let (chunk, rows) = make_whole(answered);
            rows.rows.iter().for_each(|row| totals.add(row));
            if let Some(recheck) = &mut recheck {
                rows.rows.iter().for_each(|row| recheck.add(row));
            }
            self.note_failed_ids(&chunk, &rows.rows);
            watch.note_answered(totals.lines());
            (caller.on_event)(RunEvent::Lines(&chunk, &rows));
            (caller.on_event)(RunEvent::Progress(totals.lines()));
        };
        let mut chunker = self.chunker()?;
        while let Ok(Some(chunk)) = chunker.next(self.options.chunk_size(), MAX_CHUNK_BYTES) {
            let is_large = chunk.is_large();
            watch.note_sent(chunk.index_of(0)..chunk.index_of(chunk.lines.len()));
            let unsent = self.send_chunk(&mut window, chunk).await;
            if is_large || unsent.is_some() {
                window.finish().await;
            }
            window.take_answered().for_each(&mut report);
            if let Some(chunk) = unsent {
                report(Answered { rows: Rows::unsent(&chunk), chunk, tag: None });
            }
        }
        window.finish().await;
        window.take_answered().for_each(report);
        if let unread @ 1.. = totals.fill_up(self.file.lines) {
            caller.notify(Notice::FileChanged(unread));
        }
        window.tell_of_receipts();
        Ok(Outcome { totals, halt: window.halt, ..Outcome::default() })
    }

    /// Records that the file is under way, and returns when it has finished before, if it has. The inner
    /// error is why the record keeps it from being sent.
    async fn start_with_ids(
        &self,
        update: &RecordUpdate,
    ) -> Result<Result<Option<SystemTime>, EarlierRun>> {
        let found = self.own_record().await?;
        // A retry sends only the ids whose receipts say that they have failed.
        if self.options.retries_failed {
            if found.is_none() {
                self.record_start(update).await?;
            }
            return Ok(Ok(None));
        }
        if let Some(earlier_run) = self.earlier_run_of_ids(found.as_ref()).await? {
            return Ok(Err(earlier_run));
        }
        if !self.has_renewed.get() {
            self.refuse_used_ids(true).await?;
        }
        self.record_start(update).await?;
        Ok(Ok(found.and_then(|found| found.applied_at())))
    }

    /// Returns whether receipts have settled that the lines are there or not, and the signs of a loss.
    async fn find_losses(
        &self,
        before: &Masters,
        recheck: Option<&mut Recheck>,
        outcome: &mut Outcome,
        caller: Caller<'_>,
    ) -> (bool, Vec<Loss>) {
        let now = Masters::ask(self).await;
        let losses = before.losses(&now);
        let Some(recheck) = recheck else { return (false, losses) };
        let was_flushed = losses.contains(&Loss::Flushed);
        let has_lost_data = was_flushed && self.file.identity.databases.contains(&0);
        if !has_lost_data && before.is_undisturbed(&now) {
            return (true, losses);
        }
        match unless_stopped(caller, recheck.find(self, outcome, was_flushed)).await {
            Ok(()) => return (true, losses),
            Err(error) if has_lost_data || losses.contains(&Loss::Replaced) => {
                outcome.revoke_all(format!(
                    "the server has restarted, failed over or been flushed, and it could not be checked that it still holds the lines: {error}; --check lists those that have receipts"
                ));
            }
            Err(error) => caller.notify(Notice::NotRechecked(error)),
        }
        (false, losses)
    }

    /// Gives the chunk back if it must not go.
    async fn send_chunk(&self, window: &mut Window<'_, Whole>, mut chunk: Chunk) -> Option<Chunk> {
        if !window.admit(&chunk).await {
            return Some(chunk);
        }
        let mut whole = None;
        if self.options.retries_failed && !chunk.is_select() {
            match self.known_part(&chunk).await {
                Ok((part, places)) => whole = Some((std::mem::replace(&mut chunk, part), places)),
                Err(error) => {
                    window.halt = Some(Halt::Error(error));
                    return Some(chunk);
                }
            }
        }
        let batch = if self.options.reports_commands || chunk.uses_receipts {
            chunk.batch.share()
        } else {
            std::mem::take(&mut chunk.batch)
        };
        window.send(chunk, batch, whole).await;
        None
    }
}

async fn unless_stopped<T>(caller: Caller<'_>, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        result = work => result,
        () = caller.stop.requested() => Err(Error::stopped("stopped by a signal")),
    }
}

fn make_whole(Answered { chunk, rows, tag }: Answered<Whole>) -> (Chunk, Rows) {
    let Some((whole, places)) = tag else { return (chunk, rows) };
    let mut all = vec![Row::without_receipt(); whole.lines.len()];
    places.into_iter().zip(rows.rows).for_each(|(place, row)| all[place] = row);
    (whole, Rows { batch: rows.batch, rows: all })
}
