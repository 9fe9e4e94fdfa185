//! What the receipts of a run's ids say beyond their replies: when each applied, and how long it lasts.

use std::ops::Range;
use std::time::{SystemTime, UNIX_EPOCH};

use verdis::internal::renew_receipts;
use verdis::{Receipt, ReceiptState, Report, Verdict};

use crate::Result;
use crate::file::{Chunk, Identified, Pick, Run};
use crate::report::{Detail, Row};

impl Run {
    /// The receipts of these units, each of which now lasts at least as long as a new one would.
    pub(crate) async fn renew_receipts(
        &self,
        chunk: &Chunk,
        units: &[Identified],
    ) -> Result<Vec<Option<Receipt>>> {
        if units.is_empty() {
            return Ok(Vec::new());
        }
        let ids: Vec<_> =
            units.iter().map(|(lines, id)| (chunk.lines[lines.start].index, id.as_str())).collect();
        let asked = SystemTime::now();
        let receipts = renew_receipts(&self.client, &chunk.batch, &ids).await?;
        let shortest = receipts.iter().flatten().filter_map(Receipt::expires_in).min();
        self.note_expiry(shortest.and_then(|left| asked.checked_add(left)));
        Ok(receipts)
    }

    /// Takes a time at which a receipt of this run may expire.
    pub(crate) fn note_expiry(&self, time: Option<SystemTime>) {
        self.remembered_until.set(self.remembered_until.get().into_iter().chain(time).min());
    }

    /// Adds to the rows of a chunk that was sent what its receipts say, where that can be news.
    pub(crate) async fn consult_receipts(
        &self,
        chunk: &Chunk,
        report: &Report,
        rows: &mut [Row],
    ) -> Result<()> {
        let renews = self.options.job.is_some() || !self.has_renewed.get();
        let is_news = |row: &Row| match row.verdict {
            Verdict::Failed => !row.is_turned_away,
            Verdict::Confirmed | Verdict::Unmet => {
                (row.duplicate && renews) || self.options.keeps_values
            }
            Verdict::NotRun => !row.open,
            Verdict::Unknown => false,
        };
        let identify = |lines: Range<usize>| {
            let id = report.get(chunk.lines[lines.start].index)?.op_id()?;
            rows[lines.clone()].iter().any(is_news).then(|| (lines, id.to_owned()))
        };
        let units: Vec<_> = chunk.units().filter_map(identify).collect();
        for ((lines, _), receipt) in units.iter().zip(self.renew_receipts(chunk, &units).await?) {
            for row in &mut rows[lines.clone()] {
                let Some(receipt) = &receipt else {
                    // An earlier attempt that had applied would have left one.
                    row.is_from_receipt = !row.may_have_had_effect();
                    continue;
                };
                // NOPERM can also mean that the script was refused, and never saw the receipt.
                row.is_from_receipt =
                    row.error() != Some("NOPERM") || receipt.state() == ReceiptState::Failed;
                if row.verdict == Verdict::Failed && receipt.state() == ReceiptState::Failed {
                    row.detail.get_or_insert_default().id_has_failed = true;
                }
                if row.error() == Some("IDCONFLICT") {
                    self.advise(row, receipt);
                } else if self.options.keeps_values {
                    row.set_applied(receipt.written_at());
                }
            }
        }
        Ok(())
    }

    fn advise(&self, row: &mut Row, receipt: &Receipt) {
        let text = match receipt.state() {
            _ if self.options.uses_cursors() => {
                "IDCONFLICT another run has retried this line, with other commands"
            }
            ReceiptState::Failed => {
                "IDCONFLICT this id failed before with other commands, without effect; add --retry-failed to run the corrected ones"
            }
            _ => {
                "IDCONFLICT this id has already run with other values or in another database, and that stays applied; see `verdis receipt ID`, and send any difference under a new id"
            }
        };
        let detail = row.detail.get_or_insert_default();
        text.clone_into(&mut detail.text);
        if let Some(message) = &mut detail.message {
            text.clone_into(message);
        }
    }

    /// For `--retry-failed`: the units of a chunk whose ids the server knows, and the places of their
    /// lines. An id without a receipt may have applied so long ago that its receipt has expired.
    pub(crate) async fn known_part(&self, chunk: &Chunk) -> Result<(Chunk, Vec<usize>)> {
        let units = chunk.identified_units();
        let receipts = self.renew_receipts(chunk, &units).await?;
        let known = units.into_iter().zip(receipts).filter(|(_, receipt)| receipt.is_some());
        chunk.pick(&self.source, known.map(|((lines, id), _)| (lines, Pick::Retry(id))))
    }
}

impl Row {
    /// A line that `--retry-failed` leaves out, since nothing shows that it has failed.
    pub(crate) fn without_receipt() -> Self {
        let text = "its id has no receipt, so it is new, was turned away, or applied so long ago that the receipt is gone; without --retry-failed it is sent as new";
        let detail = Detail { text: text.to_owned(), ..Detail::default() };
        Self { open: false, ..Self::new(Verdict::NotRun, 0, Some(detail)) }
    }

    /// Notes when it applied, if it did.
    pub(crate) fn set_applied(&mut self, time: Option<SystemTime>) {
        if matches!(self.verdict, Verdict::Confirmed | Verdict::Unmet) {
            let millis = time
                .and_then(|time| time.duration_since(UNIX_EPOCH).ok()?.as_millis().try_into().ok());
            self.detail.get_or_insert_default().applied = millis;
        }
    }
}
