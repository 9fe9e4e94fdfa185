//! Without a job: after a restart or a failover, finds the confirmed lines that are gone, or may be.
//!
//! There is no journal, so the file is read again. With ids, the receipt of every line that ran is looked up.
//! Only the lines that were not plainly confirmed take memory, a few bits each.

use verdis::Verdict;
use verdis::internal::{CursorStore, MissingReason};

use crate::file::{Role, Run};
use crate::input::LineMask;
use crate::report::{Evidence, Outcome, Row};
use crate::server::{AtRisk, CheckedUnit, ReceiptCheck, shows_a_run};
use crate::time::briefly;
use crate::{Error, Result};

/// The masks hold indexes in the file.
#[derive(Default)]
pub(crate) struct Recheck {
    /// The servers' clocks and eviction counts from before the first line.
    baseline: Option<CursorStore>,
    lines: u64,
    /// Neither confirmed nor unmet.
    others: LineMask,
    unmet: LineMask,
    duplicates: LineMask,
    not_durable: LineMask,
}

impl Recheck {
    pub(crate) async fn begin(run: &Run) -> Self {
        let baseline = briefly(CursorStore::begin(&run.client, "")).await;
        Self { baseline: baseline.ok().and_then(Result::ok), ..Self::default() }
    }

    /// Says how long the receipts of this run last.
    pub(crate) fn ticket(&self) -> Option<String> {
        self.baseline.as_ref().map(CursorStore::ticket)
    }

    /// Takes the row of the file's next line.
    #[inline]
    pub(crate) fn add(&mut self, row: &Row) {
        match row.verdict {
            Verdict::Confirmed => {}
            Verdict::Unmet => self.unmet.insert(self.lines),
            _ => self.others.insert(self.lines),
        }
        if row.duplicate {
            self.duplicates.insert(self.lines);
        }
        if row.durable == Some(false) {
            self.not_durable.insert(self.lines);
        }
        self.lines += 1;
    }

    /// As much of a line's row as is kept.
    fn row(&self, index: u64) -> Row {
        let verdict = match self.unmet.contains(index) {
            _ if index >= self.lines || self.others.contains(index) => Verdict::Unknown,
            true => Verdict::Unmet,
            false => Verdict::Confirmed,
        };
        let durable = Some(!self.not_durable.contains(index));
        Row { duplicate: self.duplicates.contains(index), durable, ..Row::new(verdict, 1, None) }
    }

    /// Makes unknown the lines that have run, and are `at_risk`.
    pub(crate) async fn doubt(
        &self,
        run: &Run,
        at_risk: &AtRisk,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let mut chunker = run.chunker()?;
        while let Some(chunk) = chunker.read()? {
            for place in at_risk.places(run, &chunk).await {
                let line = (chunk.index_of(place), chunk.lines[place].number);
                let row = self.row(line.0);
                if row.may_be_unreplicated(run.options.wait_replicas) {
                    outcome.revoke(line, &row, Evidence::Unreplicated);
                }
            }
        }
        Ok(())
    }

    /// Makes unknown the lines whose receipts are lost. An error means that nothing shows whether any are.
    ///
    /// A flush of database 0 removes receipts whose data may be intact elsewhere, so it proves no loss.
    pub(crate) async fn find(
        &mut self,
        run: &Run,
        outcome: &mut Outcome,
        was_flushed: bool,
    ) -> Result<()> {
        let check = ReceiptCheck { baseline: self.baseline.take(), ..ReceiptCheck::new(run, true) };
        let mut after = outcome.clone();
        let mut is_proven = !was_flushed;
        let mut has_expired = false;
        let mut chunker = run.chunker()?;
        while let Some(chunk) = chunker.read()? {
            let has_run = |place: &usize| !self.others.contains(chunk.index_of(*place));
            let is_command = |place: usize| chunk.lines[place].role == Role::Command;
            let mut units = chunk.identified_units();
            units.retain(|(lines, _)| lines.clone().filter(has_run).any(is_command));
            for CheckedUnit { lines, receipt, reason } in check.find(&chunk, units, &[]).await? {
                if shows_a_run(&receipt) {
                    continue;
                }
                // A rerun is safe only if every missing receipt was lost. It would repeat a line whose
                // receipt has expired.
                is_proven &= reason == MissingReason::Lost;
                has_expired |= reason.spares_data();
                for place in lines.filter(has_run).filter(|_| !reason.spares_data()) {
                    let line = (chunk.index_of(place), chunk.lines[place].number);
                    after.revoke(line, &self.row(line.0), Evidence::ReceiptsMissing);
                }
            }
        }
        self.baseline = check.baseline;
        if has_expired && after.lost.is_none() {
            let message = "some of their receipts have expired or been evicted";
            return Err(Error::stopped(message));
        }
        if let Some(lost) = after.lost.as_mut().filter(|_| is_proven) {
            lost.evidence = Evidence::ReceiptsLost;
        }
        *outcome = after;
        Ok(())
    }
}
