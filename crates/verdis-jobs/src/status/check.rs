//! `--check`: what the server holds of a file, by the journal, the cursors or receipts, and the record.

use std::collections::BTreeSet;

use verdis::internal::CursorStore;

use super::line_states::{
    FileStatus, LineState, state_of, state_without_receipt, states_by_receipt, status_of_ids,
};
use crate::cursors::{Comparison, CursorUnit, UnitCounter};
use crate::file::{Chunk, JobOptions, Role, Run};
use crate::job::{CursorSurvey, Guard, JobChunk, RunJob};
use crate::journal::{JobProgress, retries_name};
use crate::report::{Row, mark_unverifiable};
use crate::server::{CheckedUnit, Damage, EarlierRun, ReceiptCheck, StoredRecord, shows_a_run};
use crate::state::{JobKind, State};
use crate::{Error, Result};

impl Run {
    /// `None` for a file without a job or ids, of which the server keeps nothing.
    pub async fn status(&self) -> Result<Option<FileStatus>> {
        if let Some(job) = &self.options.job {
            return RunJob::status(self, job).await.map(Some);
        } else if !self.options.uses_receipts() {
            return Ok(None);
        }
        let found = self.own_record().await?;
        if !is_finished(found.as_ref()) && !self.options.retries_failed {
            self.refuse_used_ids(false).await?;
        }
        let mut chunker = self.chunker()?;
        let chunks = std::iter::from_fn(|| chunker.read().transpose());
        let chunks = chunks.map(|chunk| Ok((chunk?, Vec::new())));
        status_of_ids(ReceiptCheck::new(self, false), found.as_ref(), chunks, false).await.map(Some)
    }
}

impl<'a> RunJob<'a> {
    /// It refuses the commands that a run would refuse. It needs no scripts.
    async fn status(run: &'a Run, options: &'a JobOptions) -> Result<FileStatus> {
        let stored = State::peek(&options.state, &options.name, JobKind::Run)?;
        let mut job = Self::of(run, options, stored)?;
        job.is_cluster = run.client.is_cluster().await?;
        let found = job.consult_name().await?;
        let mut progress = job.progress()?;
        progress.restore_from_witness(&job.job, &job.spec.witness_digests());
        if progress.old_ticket.is_some() {
            let message = "release 0.1 began the job, so only its next run can tell";
            return Err(Error::stopped(message));
        } else if run.options.uses_receipts() {
            if !is_finished(found.as_ref()) {
                job.refuse_used_ids(false).await?;
            }
            let check = job.receipt_check(&progress, false).await?;
            let chunks = job.chunks(None)?.map(|next| next.map(|it| (it.chunk, it.rows.rows)));
            return status_of_ids(check, found.as_ref(), chunks, job.others.is_none()).await;
        }
        job.earlier_run = job.earlier_run(found.as_ref()).await?;
        match (&job.earlier_run, &found) {
            (Some(EarlierRun::Applied(..) | EarlierRun::Flushed(_)), Some(found)) => {
                run.status_by_record(found)
            }
            _ if run.options.once && job.uncorrected.is_none() => {
                job.refuse_if_moved().await?;
                job.status_of_cursors(found.as_ref(), &progress).await
            }
            _ => job.status_of_journal(found.as_ref(), &progress).await,
        }
    }

    async fn status_of_cursors(
        &self,
        found: Option<&StoredRecord>,
        progress: &JobProgress,
    ) -> Result<FileStatus> {
        let CursorSurvey { store, cursors, reasons, reached, damage, .. } =
            self.survey(progress).await?;
        let reached = progress.reached.max(if reached > progress.announced { reached } else { 0 });
        let is_unclear = self.others.is_some() && !cursors[0].exists;
        // A finish is on record, and the cursors cannot have expired, so what they lack was lost.
        let was_applied = match found.filter(|found| found.record.finished.is_some()) {
            Some(found) => !found.may_have_expired(&self.run.client).await?,
            None => false,
        };
        let unreleased = (0..).zip(&cursors).filter(|(_, it)| it.position > it.released);
        let slots = Vec::from_iter(unreleased.map(|(slot, _)| slot));
        let failures = match self.is_finished()? {
            true => BTreeSet::new(),
            false => store.kept_failures(&slots).await?,
        };
        let retries = CursorStore::named(&self.run.client, &retries_name(&self.cursor_name()));
        let retries = retries.read(0).await?.retry_name.or_else(|| progress.retry_name.clone());

        let mut comparison = Comparison::new(&cursors, &reasons, None);
        let mut counter = UnitCounter::new(cursors.len());
        let mut status = FileStatus::new(found);
        for next in self.chunks(None)? {
            let JobChunk { chunk, rows, .. } = next?;
            let mut rows = rows.rows;
            let units = counter.units(&self.run.client, &chunk).await?;
            let mut states = vec![LineState::New; rows.len()];
            for unit in &units {
                let cursor = &cursors[usize::from(unit.slot)];
                let own = &mut rows[unit.lines.clone()];
                if self.earlier_run.is_some() || (is_unclear && !cursor.exists) {
                    mark_unverifiable(own, "");
                } else if unit.first_index < reached {
                    for row in own.iter_mut().filter(|row| row.open) {
                        row.replace(Row::in_flight(1));
                    }
                }
                comparison.unit(unit, own);
                let has_run = unit.counts.end <= cursor.position;
                let first = chunk.lines[unit.lines.start].index;
                for place in unit.lines.clone() {
                    let row = &rows[place];
                    let line = &chunk.lines[place];
                    let operation = (unit.slot, unit.counts.start + (line.index - first) as u64);
                    let has_failed = line.role == Role::Command && failures.contains(&operation);
                    states[place] = match (state_of(row, damage), has_run) {
                        (LineState::New, true) if has_failed => LineState::Failed,
                        (LineState::New, true) if !row.retried => LineState::Applied,
                        (LineState::New | LineState::Unknown, false) if was_applied => {
                            LineState::Lost
                        }
                        (state, _) => state,
                    };
                }
            }
            if let Some(name) = &retries {
                self.add_retries(name, &chunk, &units, &rows, &mut states).await?;
            }
            if !chunk.is_select() {
                status.add(&chunk, 0..states.len(), |place| states[place]);
            }
        }
        Ok(status)
    }

    /// A cursor knows nothing of a retry, which has a receipt under this `name`.
    async fn add_retries(
        &self,
        name: &str,
        chunk: &Chunk,
        units: &[CursorUnit],
        rows: &[Row],
        states: &mut [LineState],
    ) -> Result<()> {
        let identify = |CursorUnit { lines, .. }: &CursorUnit| {
            let has_failed = states[lines.clone()].contains(&LineState::Failed);
            let id = Guard::RetryIds(name).id(chunk, lines)?;
            (has_failed || rows[lines.start].retried).then(|| (lines.clone(), id))
        };
        let retried = Vec::from_iter(units.iter().filter_map(identify));
        if retried.is_empty() {
            return Ok(());
        }
        let check = self.receipt_check(&self.progress()?, false).await?;
        for CheckedUnit { lines, receipt, reason } in check.find(chunk, retried, rows).await? {
            if let Some(found) = receipt.as_ref().filter(|_| shows_a_run(&receipt)) {
                states[lines.clone()].copy_from_slice(&states_by_receipt(chunk, &lines, found));
            } else if rows[lines.start].retried {
                for place in lines {
                    states[place] = state_without_receipt(&rows[place], reason, check.damage);
                }
            }
        }
        Ok(())
    }

    /// For a job without scripts, and for a corrected file, whose cursors do not exist yet.
    async fn status_of_journal(
        &self,
        found: Option<&StoredRecord>,
        progress: &JobProgress,
    ) -> Result<FileStatus> {
        let may_have_lost = progress.may_have_lost
            || (self.unrecorded.is_none() && self.damage(found).await?.shows_loss());
        let mut status = FileStatus::new(found);
        for next in self.chunks(None)? {
            let JobChunk { chunk, rows, .. } = next?;
            let rows = rows.rows;
            let state = |place: usize| match state_of(&rows[place], Damage::None) {
                LineState::New if !rows[place].open || self.earlier_run.is_some() => {
                    LineState::Unknown
                }
                // A journal that has lost its last commits has such lines as unsent.
                LineState::New
                    if rows[place].attempts == 0 && chunk.index_of(place) < progress.reached =>
                {
                    LineState::Unknown
                }
                LineState::Applied if may_have_lost => LineState::Unknown,
                state => state,
            };
            if !chunk.is_select() {
                status.add(&chunk, 0..rows.len(), state);
            }
        }
        Ok(status)
    }
}

/// A file that has finished is reported, even if later files have had its ids.
fn is_finished(found: Option<&StoredRecord>) -> bool {
    found.is_some_and(|found| found.record.finished.is_some())
}
