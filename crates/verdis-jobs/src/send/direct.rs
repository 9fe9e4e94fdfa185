//! Sends a file without a journal.

use std::time::SystemTime;

use verdis::internal::JobBatch;

use super::recheck::Recheck;
use super::window::{Answered, Window};
use crate::file::{Chunk, MAX_CHUNK_BYTES, Reached, Run};
use crate::report::{Caller, Halt, Loss, Lost, Notice, Outcome, Row, Rows, RunEvent, Totals};
use crate::server::{EarlierRun, Masters, RecordUpdate};
use crate::{Error, Result};

/// If only a part of a chunk was sent: the whole, and the places of that part's lines in it.
type Whole = Option<(Chunk, Vec<usize>)>;

impl Run {
    /// Sends the file, and gives each chunk's verdicts as they come in.
    pub async fn send(&self, mut reached: Reached, caller: Caller<'_>) -> Result<Outcome> {
        let servers = if reached.is_ok() { Some(Masters::ask(self).await) } else { None };
        let has_receipts = reached.is_ok() && self.options.uses_receipts();
        let mut recheck = if has_receipts { Some(Recheck::begin(self).await) } else { None };
        let update = RecordUpdate {
            ticket: recheck.as_ref().and_then(Recheck::ticket),
            ..RecordUpdate::default()
        };
        let mut applied_at = None;
        if has_receipts {
            match unless_stopped(caller, self.start_with_ids(&update)).await {
                Ok(Ok(time)) => applied_at = time,
                Ok(Err(earlier_run)) => return self.report_earlier_run(&earlier_run, caller),
                Err(error) if error.is_own_refusal() => return Err(error),
                Err(error) => reached = Err(error),
            }
        }
        let mut window = Window::new(self, caller, matches!(reached, Ok(true)));
        window.halt = reached.err().map(Halt::Error);
        let mut totals = Totals::default();
        let mut report = |answered: Answered<Whole>| {
            let (chunk, rows) = make_whole(answered);
            rows.rows.iter().for_each(|row| totals.add(row));
            if let Some(recheck) = &mut recheck {
                rows.rows.iter().for_each(|row| recheck.add(row));
            }
            (caller.on_event)(RunEvent::Lines(&chunk, &rows));
            (caller.on_event)(RunEvent::Progress(totals.lines()));
        };
        let mut chunker = self.chunker()?;
        while let Ok(Some(chunk)) = chunker.next(self.options.chunk_size(), MAX_CHUNK_BYTES) {
            let is_large = chunk.is_large();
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
        // After other trouble the run must be repeated anyway, and the server would most likely not answer.
        let recheck = recheck.filter(|_| matches!(window.halt, None | Some(Halt::MaxErrors)));
        let mut outcome = Outcome { totals, halt: window.halt, ..Outcome::default() };
        let is_rechecked = recheck.is_some();
        let has_checked = match servers {
            Some(before) => self.find_losses(&before, recheck, &mut outcome, caller).await,
            None => false,
        };
        let totals = outcome.totals;
        // A retry leaves out the ids that it does not know, and they may be new.
        let is_finished = totals.settled() == self.file.lines
            && !(self.options.retries_failed && totals.not_run > 0);
        if outcome.lost.is_some() {
            self.record_doubt(&update).await;
        } else if is_rechecked
            && has_checked
            && is_finished
            && let Err(flush) = self.record_finish(&update, &totals, totals.new > 0, caller).await
        {
            outcome.totals.lose_all();
            outcome.advice = Some(format!("{flush}; {}", self.advice_after_flush()));
        }
        outcome.remembered_until = self.remembered_until.get();
        outcome.applied_at = applied_at.filter(|_| is_finished && totals.new == 0);
        Ok(outcome)
    }

    /// Records that the file is under way, and returns when it has finished before, if it has. The inner
    /// error is why the record keeps it from being sent.
    async fn start_with_ids(
        &self,
        update: &RecordUpdate,
    ) -> Result<Result<Option<SystemTime>, EarlierRun>> {
        // A retry sends only the ids whose receipts say that they have failed.
        if self.options.retries_failed {
            return Ok(Ok(None));
        }
        let found = self.own_record().await?;
        if let Some(earlier_run) = self.earlier_run_of_ids(found.as_ref()).await? {
            return Ok(Err(earlier_run));
        }
        self.record_start(update).await?;
        Ok(Ok(found.and_then(|found| found.applied_at())))
    }

    /// Warns of what the servers may have lost. Lines with receipts are looked up instead, and the result
    /// is false if that has not settled it.
    async fn find_losses(
        &self,
        before: &Masters,
        recheck: Option<Recheck>,
        outcome: &mut Outcome,
        caller: Caller<'_>,
    ) -> bool {
        let now = Masters::ask(self).await;
        let losses = before.losses(&now);
        let was_flushed = losses.contains(&Loss::Flushed);
        let has_lost_data = was_flushed && self.file.identity.databases.contains(&0);
        let recheck = recheck.filter(|_| has_lost_data || !before.is_undisturbed(&now));
        self.warn_of(&losses, recheck.is_some(), caller);
        let Some(recheck) = recheck else { return true };
        match unless_stopped(caller, recheck.find(self, &mut outcome.totals)).await {
            // A flush of database 0 removes receipts whose data may be intact elsewhere, so it proves no loss.
            Ok(lost) => {
                outcome.lost =
                    lost.map(|lost| Lost { is_proven: lost.is_proven && !was_flushed, ..lost });
                return true;
            }
            Err(error) if has_lost_data || losses.contains(&Loss::Replaced) => {
                outcome.totals.lose_all();
                outcome.advice = Some(format!(
                    "the server has restarted, failed over or been flushed, and it could not be checked that it still holds the lines: {error}; --check lists those that have receipts"
                ));
            }
            Err(error) => caller.notify(Notice::NotRechecked(error)),
        }
        false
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
