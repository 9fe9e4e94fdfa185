//! Lines that the server confirmed and may have lost, in a run that ends before it can check them.
//!
//! They are reported as unknown. The journal keeps their verdicts and marks them as revoked, so that a later
//! run can ask their cursors or receipts, and does not trust the journal if those have expired.

use super::open::{JobChunk, RunJob};
use crate::Result;
use crate::file::Chunk;
use crate::report::{Evidence, Outcome, Row};
use crate::server::AtRisk;

impl RunJob<'_> {
    /// Revokes the lines that are `at_risk`, or else all that have applied.
    pub(super) async fn revoke(&self, at_risk: Option<&AtRisk>) -> Result<()> {
        let options = &self.run.options;
        let revoke = async |chunk: &Chunk, rows: &mut [Row], is_journaled| {
            match at_risk {
                Some(at_risk) => {
                    for place in at_risk.places(self.run, chunk).await {
                        let row = &mut rows[place];
                        let was_sent = row.retried || !options.retries_failed;
                        row.revoked |= was_sent && row.may_be_unreplicated(options.wait_replicas);
                    }
                }
                None if chunk.is_select() => {}
                None => rows.iter_mut().for_each(|row| row.revoked = row.may_be_unreplicated(None)),
            }
            Ok(is_journaled)
        };
        self.revise(revoke).await
    }

    /// A finished record proves that the server has the file's lines. It says nothing of later retries.
    pub(super) async fn restore_if_recorded(&self) -> Result<()> {
        if self.applied_at.is_none() || !self.has_row(|row| row.revoked)? {
            return Ok(());
        }
        let restore = async |_: &Chunk, rows: &mut [Row], is_journaled| {
            rows.iter_mut().for_each(|row| row.revoked &= row.retried);
            Ok(is_journaled)
        };
        self.revise(restore).await
    }

    /// Counts as unknown the lines that this run or an earlier one has revoked.
    pub(super) fn report_revoked(&self, outcome: &mut Outcome) -> Result<()> {
        if !self.has_row(|row| row.revoked)? {
            return Ok(());
        }
        for next in self.chunks(None)? {
            let JobChunk { chunk, rows, .. } = next?;
            for (place, row) in rows.rows.iter().enumerate().filter(|(_, row)| row.revoked) {
                let line = (chunk.index_of(place), chunk.lines[place].number);
                outcome.revoke(line, row, Evidence::Unreplicated);
            }
        }
        Ok(())
    }
}
