//! What the server's [record](super::record) means for a run that has no journal to go by.

use super::receipt_check::ReceiptCheck;
use super::record::{Damage, FileRecord, FinalCounts, StoredRecord};
use crate::file::{Digester, Run};
use crate::report::{Caller, Notice, Outcome, Row, Rows, RunEvent, Totals};
use crate::{Error, Result};

/// Why a run sends nothing.
pub(crate) enum EarlierRun {
    /// The file has been applied, and only the record says so.
    Applied(Box<FileRecord>, FinalCounts),
    /// The file was sent, and the server cannot tell which lines it holds.
    Unclear(String),
    /// The data is gone, and the cursors or receipts still say that it is there.
    Flushed(String),
}

impl Run {
    /// For a file with ids. `None` if its receipts keep every row that has applied from applying again.
    /// Those receipts then have a full lifetime, so that none expires before the run has come to it.
    pub(crate) async fn earlier_run_of_ids(
        &self,
        found: Option<&StoredRecord>,
    ) -> Result<Option<EarlierRun>> {
        let Some(found) = found else { return Ok(None) };
        if let Damage::DataFlushed(database) = found.damage {
            return Ok(Some(EarlierRun::Flushed(self.flushed(database))));
        }
        let check = ReceiptCheck::new(self, true);
        let mut chunker = self.chunker()?;
        let mut missing = 0;
        while let Some(chunk) = chunker.read()? {
            let was_whole = missing == 0;
            missing += check.count_missing(&chunk).await?;
            if was_whole && missing > 0 && found.may_have_expired(&self.client).await? {
                break;
            }
        }
        if missing == 0 {
            self.has_renewed.set(true);
            return Ok(None);
        }
        // Asked after the receipts, so that one which has only just expired does not count as lost.
        Ok(match (found.intact_totals(), found.may_have_expired(&self.client).await?) {
            (Some(counts), true) => {
                Some(EarlierRun::Applied(Box::new(found.record.clone()), counts))
            }
            (Some(counts), false) if missing <= counts.unapplied() => None,
            (None, false) => None,
            _ => Some(EarlierRun::Unclear(found.why_unknown())),
        })
    }

    /// The outcome of a run that sends nothing.
    pub(crate) fn report_earlier_run(
        &self,
        earlier_run: &EarlierRun,
        caller: Caller<'_>,
    ) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let row = match earlier_run {
            EarlierRun::Applied(record, counts) => {
                caller.notify(Notice::Recorded(self.forget_command()));
                outcome.totals = counts.totals();
                outcome.applied_at = Some(record.time());
                if !self.options.reports_every_line {
                    return Ok(outcome);
                }
                Row::recorded(counts.confirmed == self.file.lines)
            }
            EarlierRun::Unclear(text) | EarlierRun::Flushed(text) => {
                outcome.totals = Totals {
                    unknown: self.file.lines,
                    in_doubt: self.file.lines,
                    ..Totals::default()
                };
                outcome.advice = Some(match earlier_run {
                    EarlierRun::Flushed(_) => self.advice_after_flush(),
                    _ => format!(
                        "nothing was sent; --check lists the lines that still have receipts. Look at the data, and send only the missing lines with --lines. After {}, every line without a receipt applies",
                        self.forget_command()
                    ),
                });
                Row::unknown(0, verdis::Cause::ReceiptUnverifiable, text)
            }
        };
        let mut chunker = self.chunker()?;
        while let Some(chunk) = chunker.read()? {
            (caller.on_event)(RunEvent::Lines(&chunk, &Rows::all(chunk.lines.len(), row.clone())));
        }
        Ok(outcome)
    }

    fn forget_command(&self) -> String {
        forget(&self.record_name())
    }

    pub(crate) fn advice_after_flush(&self) -> String {
        let again = self.forget_command();
        match self.options.uses_receipts() {
            true => format!(
                "the receipts in database 0 would turn every row away; to apply the file again, give it other ids or another --receipt-prefix, or once the receipts have expired, run {again}"
            ),
            false => format!("to apply the file again, first run {again}"),
        }
    }

    pub(crate) fn flushed(&self, database: i64) -> String {
        format!("database {database} has been emptied since {} was sent", self.source.name)
    }

    pub(crate) fn refuse_other_record(&self, name: &str, record: &FileRecord) -> Error {
        let grown = self.line_after_commands(&record.commands, record.lines);
        self.refuse_other_commands(name, record.finished.is_some(), grown)
    }

    /// The refusal of a file that does not have the commands of its job. If it has only `grown`, that
    /// is its first new line.
    pub(crate) fn refuse_other_commands(
        &self,
        job: &str,
        is_finished: bool,
        grown: Option<u64>,
    ) -> Error {
        let file = &self.source.name;
        let quoted = shlex::try_quote(job).unwrap_or_default();
        let state = if is_finished { "has finished" } else { "is unfinished, and was started" };
        let advice = match (grown, is_finished) {
            (Some(line), true) => format!(
                "The file has only gained lines; unless another job has sent some, send those under another name, with --lines {line}-"
            ),
            (Some(line), false) => format!(
                "The file has only gained lines; finish the job with --lines 1-{}, and send the rest under another name, with --lines {line}-",
                line - 1
            ),
            (None, true) => "If only failed lines were corrected, add --retry-failed, with the job's state file. Send new or changed lines under another name, with --lines or from a file of their own".to_owned(),
            (None, false) => "Finish it with the file, --command and --id that it had; if only failed lines were corrected, add --retry-failed".to_owned(),
        };
        let except =
            if self.options.uses_receipts() { ", except ids that still have receipts" } else { "" };
        Error::refused(format_args!(
            "the job {quoted} {state} with other commands than {file} gives now, so nothing was sent. {advice}. The whole file under another name, or after {}, applies everything again{except}",
            forget(job)
        ))
    }

    /// If the file starts with these `commands`, which take `lines` lines, the number of the next line.
    pub(crate) fn line_after_commands(&self, commands: &str, lines: u64) -> Option<u64> {
        let mut chunker = self.chunker().ok()?;
        let mut digester = Digester::default();
        let mut left = usize::try_from(lines).ok().filter(|_| lines < self.file.lines)?;
        loop {
            let chunk = chunker.read().ok()??;
            digester.add(&chunk, left.min(chunk.lines.len()), self.options.database);
            if let Some(next) = chunk.lines.get(left) {
                let is_boundary = chunk.units().any(|unit| unit.start == left);
                return (is_boundary && digester.finish().commands == commands)
                    .then_some(next.number);
            }
            left -= chunk.lines.len();
        }
    }
}

impl Row {
    /// The record keeps only totals, so a line's verdict is known only if all were confirmed.
    fn recorded(is_confirmed: bool) -> Self {
        if is_confirmed {
            return Self { duplicate: true, ..Self::new(verdis::Verdict::Confirmed, 0, None) };
        }
        let text = "they were sent, but the server has kept only the totals";
        Self { skipped: true, ..Self::unknown(0, verdis::Cause::ReplyNotKept, text) }
    }
}

pub(super) fn forget(name: &str) -> String {
    let name = shlex::try_quote(name).unwrap_or_default();
    format!("`verdis jobs {name} --forget` with the server's flags")
}
