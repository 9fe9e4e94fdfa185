//! Ids without a job: after a restart or a failover, finds the confirmed lines that are gone.
//!
//! There is no journal, so the file is read again, and the receipt of every line that ran is looked up.
//! Only the lines that were not plainly confirmed take memory, a few bits each.

use verdis::Verdict;
use verdis::internal::{CursorStore, MissingReason};

use crate::file::{Role, Run};
use crate::input::{LineMask, LineSet};
use crate::report::{Lost, Row, Totals};
use crate::server::{CheckedUnit, ReceiptCheck, shows_a_run};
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
        self.lines += 1;
    }

    /// Counts the lost lines as unknown in `totals`. An error means that nothing shows whether any are.
    pub(crate) async fn find(self, run: &Run, totals: &mut Totals) -> Result<Option<Lost>> {
        let check = ReceiptCheck { baseline: self.baseline, ..ReceiptCheck::new(run, true) };
        let mut lost = Lost { lines: LineSet::default(), is_proven: true };
        let mut after = *totals;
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
                lost.is_proven &= reason == MissingReason::Lost;
                has_expired |= reason.spares_data();
                for place in lines.filter(has_run).filter(|_| !reason.spares_data()) {
                    let index = chunk.index_of(place);
                    lost.lines.push(index, chunk.lines[place].number);
                    after.lose(self.unmet.contains(index), self.duplicates.contains(index));
                }
            }
        }
        *totals = after;
        if has_expired && lost.lines.is_empty() {
            let message = "some of their receipts have expired or been evicted";
            return Err(Error::stopped(message));
        }
        Ok((!lost.lines.is_empty()).then_some(lost))
    }
}
