//! What can be done about a command, row or block that has failed.

use std::ops::Range;

use verdis::Verdict;

use super::row::Row;
use crate::file::{Chunk, Line, Role, Run};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    /// It had no effect, and `--retry-failed` sends it again.
    Retry,
    /// It was refused before its id got a receipt, so the same run sends it again.
    Rerun,
    /// It had no effect, but no script can run it, so the job cannot guard a retry.
    Alone,
    /// A part of it may have applied, so nothing sends it again.
    ByHand,
}

impl Run {
    /// For a run with ids or a job. `None` if the unit has not failed, or if its id is used up.
    pub fn remedy(&self, chunk: &Chunk, lines: &Range<usize>, rows: &[Row]) -> Option<Remedy> {
        let own = &rows[lines.clone()];
        if !has_failed(own) || own.iter().any(Row::is_under_a_used_id) {
            None
        } else if !failed_without_effect(chunk, lines, rows) {
            Some(Remedy::ByHand)
        } else if self.file.unscriptable.contains(chunk.lines[lines.start].number) {
            Some(Remedy::Alone)
        } else if self.options.job.is_some() || own.iter().any(Row::id_has_failed) {
            Some(Remedy::Retry)
        } else {
            Some(Remedy::Rerun)
        }
    }
}

/// Whether a unit has failed, and it is certain that none of it changed anything.
pub(crate) fn failed_without_effect(chunk: &Chunk, lines: &Range<usize>, rows: &[Row]) -> bool {
    let rows = &rows[lines.clone()];
    let has_run = |(line, row): (&Line, &Row)| line.role == Role::Command && row.may_have_run();
    has_failed(rows) && !chunk.lines[lines.clone()].iter().zip(rows).any(has_run)
}

fn has_failed(unit: &[Row]) -> bool {
    unit.iter().any(|row| row.verdict == Verdict::Failed)
        && unit.iter().all(|row| row.is_settled() && !row.skipped)
}
