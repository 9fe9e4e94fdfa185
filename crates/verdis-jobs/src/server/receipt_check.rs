//! The check for lost receipts, for runs with and without a job and for `--check`.
//!
//! A server loses a line together with its receipt. So a missing receipt means lost data, unless it may
//! have expired or been evicted.

use std::ops::Range;

use verdis::internal::{CursorStore, MissingReason, operation_keys, operation_slots};
use verdis::{Receipt, ReceiptId, ReceiptState};

use super::record::Damage;
use crate::Result;
use crate::file::{Chunk, Identified, Run};
use crate::report::Row;

pub(crate) struct ReceiptCheck<'a> {
    pub(crate) run: &'a Run,
    /// From before the receipts were written. Without it, nothing tells why one is missing.
    pub(crate) baseline: Option<CursorStore>,
    pub(crate) damage: Damage,
    /// Whether it may write, and gives the receipts that it finds a full lifetime.
    pub(crate) renews: bool,
}

pub(crate) struct CheckedUnit {
    pub(crate) lines: Range<usize>,
    pub(crate) receipt: Option<Receipt>,
    /// What it means if no receipt shows that the unit has run.
    pub(crate) reason: MissingReason,
}

impl<'a> ReceiptCheck<'a> {
    /// A check that tells which receipts are missing, but not why.
    pub(crate) fn new(run: &'a Run, renews: bool) -> Self {
        Self { run, baseline: None, damage: Damage::None, renews }
    }

    /// How many of the chunk's ids have no receipt.
    pub(crate) async fn count_missing(&self, chunk: &Chunk) -> Result<u64> {
        let units = self.find(chunk, chunk.identified_units(), &[]).await?;
        Ok(units.iter().filter(|unit| unit.receipt.is_none()).count() as u64)
    }

    /// Looks for the receipts of `units`. `rows` are the chunk's rows in the journal, if there is one.
    pub(crate) async fn find(
        &self,
        chunk: &Chunk,
        units: Vec<Identified>,
        rows: &[Row],
    ) -> Result<Vec<CheckedUnit>> {
        let receipts = match self.renews {
            true => self.run.renew_receipts(chunk, &units).await?,
            false => self.look_up(chunk, &units).await?,
        };
        let mut reasons = Vec::new();
        let mut slots = Vec::new();
        // Asked after the receipts, so that one which has only just expired does not count as lost.
        if let Some(baseline) = &self.baseline
            && !receipts.iter().all(shows_a_run)
        {
            reasons = baseline.missing_reasons().await?;
            slots = operation_slots(&self.run.client, &chunk.batch).await?;
        }
        let checked = |((lines, _), receipt): (Identified, _)| {
            let slot = slots.get(chunk.lines[lines.start].index).copied().unwrap_or(0);
            let reason = match rows.get(lines.start) {
                Some(row) if row.receipt_expired => MissingReason::Expired,
                _ => reasons.get(usize::from(slot)).copied().unwrap_or(MissingReason::Unverifiable),
            };
            let mut reason = self.damage.correct(reason);
            let own = rows.get(lines.clone()).unwrap_or_default();
            if reason.spares_data() && own.iter().any(|row| row.revoked) {
                reason = MissingReason::Unverifiable;
            }
            CheckedUnit { lines, receipt, reason }
        };
        Ok(units.into_iter().zip(receipts).map(checked).collect())
    }

    async fn look_up(&self, chunk: &Chunk, units: &[Identified]) -> Result<Vec<Option<Receipt>>> {
        let keys = match self.run.client.is_cluster().await? {
            true => operation_keys(&self.run.client, &chunk.batch).await?,
            false => Vec::new(),
        };
        let name = |(lines, id): &Identified| {
            let key = keys.get(chunk.operations(lines)).into_iter().flatten().flatten().next();
            key.map_or_else(|| ReceiptId::new(id), |key| ReceiptId::new(id).for_key(key))
        };
        Ok(self.run.client.receipts(units.iter().map(name)).await?)
    }
}

pub(crate) fn shows_a_run(receipt: &Option<Receipt>) -> bool {
    let state = receipt.as_ref().map(Receipt::state);
    matches!(state, Some(ReceiptState::Applied | ReceiptState::Interrupted))
}
