//! `--retry-failed` in a job: opens the lines that failed without effect, and sends only those.
//!
//! A cursor has passed such a line, so under cursors its retry goes under a receipt. All machines name that
//! receipt alike, and each run looks for it, so the line applies once between them.

use verdis::ReceiptState;
use verdis::internal::{CursorFields, CursorStore, Expected};

use super::guard::Guard;
use super::open::RunJob;
use crate::Result;
use crate::file::Chunk;
use crate::input::LineSet;
use crate::journal::retries_name;
use crate::report::{Caller, Halt, Notice, Row, failed_without_effect};

impl RunJob<'_> {
    /// Opens the lines that are to be retried, and those that turn out to have been retried elsewhere.
    pub(crate) async fn reopen_failed(&self, guard: Guard<'_>, caller: Caller<'_>) -> Result<()> {
        let is_asked = self.run.options.retries_failed;
        let is_of_rows = guard == Guard::RowIds;
        let mut reopened = 0;
        let mut unscriptable = LineSet::default();
        let reopen = async |chunk: &Chunk, rows: &mut [Row], is_journaled: bool| {
            let mut unsure = Vec::new();
            for lines in chunk.units() {
                let has_failed = failed_without_effect(chunk, &lines, rows);
                let number = chunk.lines[lines.start].number;
                if self.run.file.unscriptable.contains(number) {
                    if has_failed {
                        unscriptable.push(chunk.index_of(lines.start), number);
                    }
                } else if has_failed && is_asked {
                    reopened += lines.len() as u64;
                    for row in &mut rows[lines] {
                        *row = Row { retried: true, attempts: row.attempts, ..Row::unsent() };
                    }
                } else if has_failed || (is_of_rows && rows[lines.start].open) {
                    unsure.extend(guard.id(chunk, &lines).map(|id| (lines, id)));
                }
            }
            for ((lines, _), receipt) in
                unsure.iter().zip(self.run.renew_receipts(chunk, &unsure).await?)
            {
                let Some(state) = receipt.map(|receipt| receipt.state()) else { continue };
                for row in &mut rows[lines.clone()] {
                    if state != ReceiptState::Failed {
                        // Sending it fetches the verdict from the receipt, and runs nothing.
                        *row =
                            Row { retried: true, duplicate: true, ..Row::in_flight(row.attempts) };
                    } else if is_asked {
                        row.retried = true;
                        reopened += 1;
                    }
                }
            }
            Ok(is_journaled || is_of_rows)
        };
        self.revise(reopen).await?;
        if is_asked && (reopened > 0 || unscriptable.is_empty()) {
            caller.notify(Notice::Retrying(reopened));
        }
        if is_asked && !unscriptable.is_empty() {
            caller.notify(Notice::CannotRetry(unscriptable));
        }
        Ok(())
    }

    /// Sends what is left of a job under cursors, and then its retries.
    pub(crate) async fn apply_with_retries(&self, caller: Caller<'_>) -> Result<Option<Halt>> {
        let is_asked = self.run.options.retries_failed;
        let mut sends_lines = !is_asked;
        if is_asked || self.has_row(Row::is_open_retry)? {
            let applied = self.compare_cursors(None, caller).await?.applied;
            // The cursors cannot settle a retry that an earlier run has left open, so that goes first.
            if self.has_row(Row::is_open_retry)?
                && let Some(name) = self.agree_on_retry_name(&self.cursor_name(), true).await?
            {
                let halt = self.apply(Guard::RetryIds(&name), caller).await?;
                if halt.is_some() || self.has_row(Row::is_open_retry)? {
                    return Ok(halt);
                }
            }
            // Once all lines have applied, sending only fetches the verdicts that the journal lacks.
            sends_lines |= applied == self.run.file.operations && !self.is_finished()?;
        }
        if sends_lines && let Some(halt) = self.apply(Guard::Cursors, caller).await? {
            return Ok(Some(halt));
        }
        // Even if this run is not asked to retry, another process may have retried the failed lines.
        if (is_asked || self.has_failed_lines()?)
            && let Some(name) = self.agree_on_retry_name(&self.cursor_name(), is_asked).await?
        {
            self.reopen_failed(Guard::RetryIds(&name), caller).await?;
            return self.apply(Guard::RetryIds(&name), caller).await;
        }
        Ok(None)
    }

    pub(crate) fn sends_only_retries(&self, guard: Guard<'_>) -> bool {
        match guard {
            Guard::Cursors => false,
            Guard::RetryIds(_) => true,
            Guard::RowIds | Guard::Journal => self.run.options.retries_failed,
        }
    }

    /// What the ids of the job's retries start with. The first to retry chooses it at random, so that a
    /// job which was forgotten and started again does not find the receipts of the old one.
    pub(crate) async fn agree_on_retry_name(
        &self,
        cursor_name: &str,
        creates: bool,
    ) -> Result<Option<String>> {
        let mut progress = self.progress()?;
        let record = CursorStore::begin(&self.run.client, &retries_name(cursor_name)).await?;
        let position = || CursorFields { position: Some(0), ..CursorFields::default() };
        let own = progress
            .retry_name
            .take()
            .or_else(|| creates.then(|| format!("retry-{:032x}", fastrand::u128(..))));
        if own.is_some() {
            let fields = CursorFields { retry_name: own.clone(), ..position() };
            record.update([(0, Expected::Missing, fields)]).await?;
        }
        progress.retry_name = record.read(0).await?.retry_name.or(own);
        if progress.retry_name.is_some() {
            // This gives it a full lifetime again, as the cursors have got.
            record.update([(0, Expected::Present, position())]).await?;
            progress.save(&self.job)?;
        }
        Ok(progress.retry_name)
    }
}
