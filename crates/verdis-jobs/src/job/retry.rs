//! `--retry-failed` in a job: opens the lines that failed without effect, and sends only those.
//!
//! A cursor has passed such a line, so under cursors its retry goes under a receipt. All machines name that
//! receipt alike, and each run looks for it, so the line applies once between them.

use verdis::internal::{CursorFields, CursorStore, Expected};
use verdis::{ReceiptState, Verdict};

use super::open::RunJob;
use super::receipts::Ids;
use crate::Error;
use crate::chunk::Chunk;
use crate::line_set::LineSet;
use crate::outcome::{Event, Halt, Notice, OnEvent};
use crate::remedy::failed_without_effect;
use crate::row::Row;
use verdis::internal::Stop;

/// What follows a job's cursor name in the key that holds the name of its retries.
pub(super) const RETRIES_SUFFIX: &str = "-retries";

impl RunJob<'_> {
    /// Opens the lines that are to be retried, and those that turn out to have been retried elsewhere.
    pub(super) async fn reopen_failed(
        &self,
        ids: Option<Ids<'_>>,
        on_event: OnEvent<'_>,
    ) -> Result<(), Error> {
        let (is_asked, is_of_rows) =
            (self.run.options.retries_failed, matches!(ids, Some(Ids::OfRows)));
        let (mut next, mut reopened, mut unscriptable) = (0, 0, LineSet::default());
        let reopen = async |chunk: &Chunk, rows: &mut [Row], is_journaled: bool| {
            let start = next;
            next += rows.len() as u64;
            let mut unsure = Vec::new();
            for lines in chunk.units() {
                let has_failed = failed_without_effect(chunk, &lines, rows);
                let number = chunk.lines[lines.start].number;
                if self.run.unscriptable.contains(number) {
                    has_failed.then(|| unscriptable.push(start + lines.start as u64, number));
                } else if has_failed && is_asked {
                    reopened += lines.len() as u64;
                    rows[lines].iter_mut().for_each(|row| {
                        *row = Row { retried: true, attempts: row.attempts, ..Row::unsent() }
                    });
                } else if has_failed || (is_of_rows && rows[lines.start].open) {
                    unsure.extend(
                        ids.and_then(|ids| ids.of(chunk, start, &lines)).map(|id| (lines, id)),
                    );
                }
            }
            for ((lines, _), receipt) in unsure.iter().zip(self.run.receipts(chunk, &unsure).await?)
            {
                let Some(state) = receipt.map(|receipt| receipt.state()) else { continue };
                for row in &mut rows[lines.clone()] {
                    if state != ReceiptState::Failed {
                        // Sending it fetches the verdict from the receipt, and runs nothing.
                        *row = Row {
                            retried: true,
                            duplicate: true,
                            ..Row::new(Verdict::Unknown, row.attempts, None)
                        };
                    } else if is_asked {
                        (row.retried, reopened) = (true, reopened + 1);
                    }
                }
            }
            Ok(is_journaled || is_of_rows)
        };
        self.revise(reopen).await?;
        if is_asked && (reopened > 0 || unscriptable.is_empty()) {
            on_event(Event::Notice(Notice::Retrying(reopened)));
        }
        if is_asked && !unscriptable.is_empty() {
            on_event(Event::Notice(Notice::CannotRetry(unscriptable)));
        }
        Ok(())
    }

    /// A job under cursors: sends what is left, or else the retries that were asked for.
    pub(super) async fn send_with_cursors(
        &self,
        stop: &Stop,
        on_event: OnEvent<'_>,
    ) -> Result<Option<Halt>, Error> {
        let is_asked = self.run.options.retries_failed;
        let has_open_retry = || self.has_row(|row| row.retried && !row.is_settled());
        let mut is_all_sent = false;
        if is_asked || has_open_retry()? {
            let (_, cursors) = self.reconcile(None, on_event).await?;
            is_all_sent =
                cursors.iter().map(|cursor| cursor.position).sum::<u64>() == self.run.operations;
        }
        // The cursors cannot settle a retry that an earlier run has left, so that goes first.
        if has_open_retry()?
            && let Some(name) = self.retry_name(true).await?
        {
            let halt = self.send_with_receipts(Ids::OfRetries(&name), stop, on_event).await?;
            if halt.is_some() || has_open_retry()? {
                return Ok(halt);
            }
        }
        // Once all is sent, this only fetches the verdicts that the journal lacks.
        if (!is_asked || (is_all_sent && !self.is_finished()?))
            && let Some(halt) = self.send_once(stop, on_event).await?
        {
            return Ok(Some(halt));
        }
        if (is_asked || self.has_row(|row| row.retried || row.verdict == Verdict::Failed)?)
            && let Some(name) = self.retry_name(is_asked).await?
        {
            let ids = Ids::OfRetries(&name);
            self.reopen_failed(Some(ids), on_event).await?;
            return self.send_with_receipts(ids, stop, on_event).await;
        }
        Ok(None)
    }

    async fn retry_name(&self, creates: bool) -> Result<Option<String>, Error> {
        self.agree_on_retry_name(&self.cursor_name(), creates).await
    }

    /// What the ids of the job's retries start with. The first to retry chooses it at random, so that a
    /// job which was forgotten and started again does not find the receipts of the old one.
    pub(super) async fn agree_on_retry_name(
        &self,
        cursor_name: &str,
        creates: bool,
    ) -> Result<Option<String>, Error> {
        let mut progress = self.progress()?;
        let record =
            CursorStore::begin(&self.run.client, &format!("{cursor_name}{RETRIES_SUFFIX}")).await?;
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
