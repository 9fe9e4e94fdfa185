//! Corrects the journal from the receipts of a table's rows with ids, or of retried lines.

use verdis::internal::{CursorStore, MissingReason};
use verdis::{Receipt, Verdict};

use super::guard::Guard;
use super::open::RunJob;
use crate::Result;
use crate::file::{Chunk, Role, Unknown};
use crate::journal::JobProgress;
use crate::report::{Row, StoredCause};
use crate::server::{CheckedUnit, Damage, ReceiptCheck, shows_a_run};

impl RunJob<'_> {
    /// `renews` is false where nothing may be written.
    pub(crate) async fn receipt_check(
        &self,
        progress: &JobProgress,
        renews: bool,
    ) -> Result<ReceiptCheck<'_>> {
        let resume = |ticket| CursorStore::resume(&self.run.client, ticket);
        let baseline = progress.receipts_ticket.as_deref().map(resume).transpose()?;
        let damage = self.damage(self.run.own_record().await?.as_ref()).await?;
        Ok(ReceiptCheck { run: self.run, baseline, damage, renews })
    }

    /// Renews the receipts of the lines that were sent, and corrects the rows of those that have none.
    pub(crate) async fn compare_receipts(
        &self,
        guard: Guard<'_>,
        choice: Option<Unknown>,
    ) -> Result<()> {
        let mut progress = self.progress()?;
        // Every receipt that is renewed after this outlasts the new ticket.
        let fresh = CursorStore::begin(&self.run.client, &self.cursor_name()).await?;
        let check = self.receipt_check(&progress, true).await?;
        let doubts_expiry = check.damage.shows_loss() || check.damage == Damage::PartlyFlushed;
        let needs_check = |row: &Row| {
            let has_id = guard == Guard::RowIds || row.retried;
            let is_over = row.receipt_expired && !doubts_expiry && !row.revoked;
            has_id && !row.open && !row.skipped && !is_over
        };
        let compare = async |chunk: &Chunk, rows: &mut [Row], is_journaled: bool| {
            let units = chunk.units().filter(|lines| rows[lines.clone()].iter().any(needs_check));
            let units = units.filter_map(|lines| Some((lines.clone(), guard.id(chunk, &lines)?)));
            for CheckedUnit { lines, receipt, reason } in
                check.find(chunk, units.collect(), rows).await?
            {
                let rows = &mut rows[lines.clone()];
                // A receipt that says "failed without effect" does not show that these never applied: it may
                // have replaced a lost receipt, or be older than a retry that the server has lost.
                let needs_proof = chunk.lines[lines].iter().zip(&*rows).any(|(line, row)| {
                    row.is_beyond_proof()
                        || (row.is_in_doubt() && reason != MissingReason::Lost)
                        || (line.role == Role::Command
                            && matches!(row.verdict, Verdict::Confirmed | Verdict::Unmet))
                });
                let is_telling = shows_a_run(&receipt) || !needs_proof;
                match receipt.filter(|_| is_telling) {
                    Some(receipt) => {
                        with_receipt(rows, &receipt, self.run.options.keeps_values, choice)
                    }
                    None => without_receipt(rows, reason),
                }
                if choice == Some(Unknown::Skip) {
                    rows.iter_mut().for_each(|row| row.skipped |= row.is_beyond_proof());
                }
            }
            Ok(is_journaled)
        };
        self.revise(compare).await?;
        progress.receipts_ticket = Some(fresh.ticket());
        progress.save(&self.job)
    }
}

/// A line in doubt gets its verdict from the receipt when it is sent again.
fn with_receipt(rows: &mut [Row], receipt: &Receipt, keeps_values: bool, choice: Option<Unknown>) {
    for row in rows {
        row.revoked = false;
        if row.cause() == Some(&StoredCause::ReplyNotKept) {
            // It has run, so not even a resend runs it again.
            row.skipped |= choice.is_some() && row.is_in_doubt();
        } else if row.is_beyond_proof() {
            row.replace(Row::in_flight(row.attempts));
        } else if keeps_values {
            row.set_applied(receipt.written_at());
        }
    }
}

/// A unit that has applied keeps its verdicts if its receipt is gone for a reason that spares its data.
fn without_receipt(rows: &mut [Row], reason: MissingReason) {
    let has_applied = rows.iter().all(Row::is_settled) && rows.iter().any(Row::may_have_run);
    let has_expired = has_applied && reason.spares_data();
    for row in rows {
        if has_expired {
            row.receipt_expired = true;
        } else if has_applied {
            row.replace(Row::lost(row.attempts, reason == MissingReason::Lost));
        } else if let Some(cause) =
            reason.cause().filter(|_| row.is_in_doubt() && !row.is_beyond_proof())
        {
            let text = "their receipts may have expired or been evicted, so the server cannot tell";
            row.replace(Row::unknown(row.attempts, cause, text));
        }
    }
}
