//! Takes over a job that began under cursors of format 1, which count batches.
//!
//! Its lines in flight are settled under those cursors, in the same batches. After that the journal
//! knows all that they did, and cursors of format 2 are set from it.

use verdis::Cause;
use verdis::internal::JobBatch;

use super::open::{JobChunk, RunJob};
use crate::Result;
use crate::file::Pick;
use crate::journal::{JobProgress, merge};
use crate::report::{Caller, Halt, Notice, Row, Rows};

impl RunJob<'_> {
    /// Returns why the job cannot be taken over yet, if so.
    pub(crate) async fn migrate(&self, ticket: &str, caller: Caller<'_>) -> Result<Option<Halt>> {
        let client = &self.run.client;
        let options = &self.run.options;
        let mut sequence = client.resume_sequence(ticket)?;
        let mut is_broken = false;
        for next in self.chunks(None)? {
            let JobChunk { number, chunk, mut rows, is_journaled: true } = next? else { break };
            let units = chunk.units().filter(|lines| !rows.rows[lines.start].retired);
            let units = units.map(|lines| (lines, Pick::AsItIs));
            let (mut members, places) = chunk.pick(&self.run.source, units)?;
            if places.is_empty() || chunk.is_select() {
                continue;
            }
            let before = rows.rows.clone();
            let own = || places.iter().map(|&place| &before[place]);
            is_broken |= own().any(Row::is_beyond_proof);
            if is_broken || own().all(Row::is_settled) {
                let missing = sequence.skip(&members.batch).await?;
                is_broken |= !missing.is_empty() || sequence.has_lapsed();
                let cause =
                    if sequence.has_lapsed() { Cause::ReceiptExpired } else { Cause::RolledBack };
                for (line, &place) in members.lines.iter().zip(&places) {
                    let row = &mut rows.rows[place];
                    if row.is_settled() && missing.binary_search(&line.index).is_ok() {
                        *row = Row::lost(row.attempts, false);
                    } else if row.is_in_doubt() && !row.is_beyond_proof() {
                        let text = "the job's cursor is gone or behind, so the server cannot tell";
                        *row = Row::unknown(row.attempts, cause, text);
                    }
                }
            } else {
                let mut batch = members.batch.share();
                if let Some(durability) = options.durability {
                    batch.durability(durability);
                }
                if own().any(Row::is_in_doubt) {
                    sequence.append_again(&mut batch).await?;
                } else {
                    sequence.append(&mut batch).await?;
                }
                let attempt =
                    Rows::of_report(&members, &client.run(batch).await, options.keeps_values);
                rows = merge(rows, &places, attempt, members.units(), true);
                is_broken |= rows.rows.iter().any(Row::is_beyond_proof);
            }
            if rows.rows != before {
                self.job.atomically(|| self.journal().write(number, &rows))?;
            }
            if let Some(row) = rows.rows.iter().find(|row| !row.is_settled()).filter(|_| !is_broken)
            {
                return Ok(Some(Halt::Line(row.text().to_owned())));
            }
        }
        if sequence.has_lapsed() {
            let notice =
                if self.is_finished()? { Notice::Unchecked(None) } else { Notice::CursorExpired };
            caller.notify(notice);
        }
        let mut progress = JobProgress::default();
        self.journal().for_each(|_| progress.reached += 1)?;
        progress.announced = progress.reached;
        progress.is_migrating = true;
        progress.save(&self.job).map(|()| None)
    }
}
