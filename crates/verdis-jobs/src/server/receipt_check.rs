//! The check for lost receipts, which runs with and without a job and `--check` share.
//!
//! A server loses a line together with its receipt. So a missing receipt means lost data, unless it may
//! have expired or been evicted.

use std::ops::Range;

use verdis::Receipt;
use verdis::internal::{CursorStore, MissingReason, operation_slots};

use super::receipts::shows_a_run;
use crate::Result;
use crate::file::{Chunk, Identified, Run};
use crate::report::Row;

pub(crate) struct ReceiptCheck<'a> {
    pub(crate) run: &'a Run,
    /// From before the receipts were written. Without it, nothing tells why one is missing.
    pub(crate) baseline: Option<CursorStore>,
    pub(crate) evidence: Evidence,
    /// Whether it may write, and gives the receipts that it finds a full lifetime.
    pub(crate) renews: bool,
}

pub(crate) struct CheckedUnit {
    pub(crate) lines: Range<usize>,
    pub(crate) receipt: Option<Receipt>,
    /// What it means if no receipt shows that the unit has run.
    pub(crate) reason: MissingReason,
}

impl ReceiptCheck<'_> {
    /// Looks for the receipts of `units`. `rows` are the chunk's rows in the journal, if there is one.
    pub(crate) async fn find(
        &self,
        chunk: &Chunk,
        units: Vec<Identified>,
        rows: &[Row],
    ) -> Result<Vec<CheckedUnit>> {
        let receipts = match self.renews {
            true => self.run.renew_receipts(chunk, &units).await?,
            false => self.run.look_up_receipts(chunk, &units).await?,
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
            CheckedUnit { lines, receipt, reason: self.evidence.weigh(reason) }
        };
        Ok(units.into_iter().zip(receipts).map(checked).collect())
    }
}

/// What the file's record adds to the reasons why a cursor or receipt may be missing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Evidence {
    None,
    /// Database 0 was emptied, and the data is elsewhere.
    CursorsFlushed,
    /// The same, but a part of the data was in database 0.
    PartlyFlushed,
    /// The server has gone back, or a part of it has. So expiry is not all that can have happened.
    Behind,
    /// The whole record is gone, and eviction cannot have taken it.
    Gone,
}

impl Evidence {
    /// Corrects a reason that rests only on clocks and eviction counts.
    pub(crate) fn weigh(self, reason: MissingReason) -> MissingReason {
        match self {
            Self::CursorsFlushed => MissingReason::Evicted,
            Self::PartlyFlushed => MissingReason::Unverifiable,
            Self::Behind if reason == MissingReason::Expired => MissingReason::Unverifiable,
            Self::Gone if reason.spares_data() => MissingReason::Unverifiable,
            _ => reason,
        }
    }

    pub(crate) fn shows_loss(self) -> bool {
        matches!(self, Self::Behind | Self::Gone)
    }
}
