//! What the server holds of a job, by its journal, its cursors or receipts, and its record. It writes nothing.

use std::collections::BTreeSet;

use verdis::Verdict;
use verdis::internal::{CursorStore, MissingReason, operation_slots};

use super::compare::Comparison;
use super::cursor::{Counter, Unit};
use super::entry::{Evidence, doubt};
use super::open::{RunJob, Step};
use super::progress::Progress;
use super::receipts::Ids;
use super::reconcile::Survey;
use super::retry::RETRIES_SUFFIX;
use crate::check::Run;
use crate::chunk::{Chunk, Role};
use crate::options::JobOptions;
use crate::past::Past;
use crate::receipts::shows_a_run;
use crate::record::Found;
use crate::row::{Row, Rows};
use crate::standing::{IdStates, LineState, Standing, states_by_receipt};
use crate::state::{JobKind, State};
use crate::{Error, ErrorKind};

impl<'a> RunJob<'a> {
    /// It refuses the commands that a run would refuse. It needs no scripts.
    pub(crate) async fn standing(run: &'a Run, options: &'a JobOptions) -> Result<Standing, Error> {
        let stored = State::peek(&options.state, &options.name, JobKind::Run)?;
        let mut job = Self::of(run, options, stored)?;
        job.is_cluster = run.client.is_cluster().await?;
        let found = job.consult_name().await?;
        let mut progress = job.progress()?;
        progress.catch_up(&job.job, &job.spec.witness_digests());
        if progress.old_ticket.is_some() {
            let message = "release 0.1 began the job, so only its next run can tell";
            return Err(Error::new(ErrorKind::Stopped, message));
        } else if run.options.uses_receipts() {
            return job.standing_of_ids(found.as_ref(), &progress).await;
        }
        job.past = job.past(found.as_ref()).await?;
        match (&job.past, &found) {
            (Some(Past::Applied(..) | Past::Flushed(_)), Some(found)) => {
                run.standing_by_record(found)
            }
            _ if run.options.once && job.uncorrected.is_none() => {
                job.refuse_if_moved(job.is_cluster).await?;
                job.standing_of_cursors(found.as_ref(), &progress).await
            }
            _ => job.standing_of_journal(found.as_ref(), &progress).await,
        }
    }

    async fn standing_of_ids(
        &self,
        found: Option<&Found>,
        progress: &Progress,
    ) -> Result<Standing, Error> {
        if found.is_none() {
            self.past(None).await?;
        }
        let (evidence, _) = self.evidence().await?;
        let ticket = progress.receipts_ticket.as_ref();
        let earlier =
            ticket.map(|ticket| CursorStore::resume(&self.run.client, ticket)).transpose()?;
        let mut ids = IdStates::new(self.run, found);
        for step in self.steps(None)? {
            let Step { chunk, rows, .. } = step?;
            let (reasons, slots) = match earlier.as_ref().filter(|_| rows.is_some()) {
                Some(earlier) => (
                    earlier.missing_reasons().await?,
                    operation_slots(&self.run.client, &chunk.batch).await?,
                ),
                None => Default::default(),
            };
            let by_journal = |place: usize| {
                let row = rows.as_ref().map(|rows| &rows.rows[place]).filter(|row| !row.open);
                let Some(row) = row else { return self.others.is_none().then_some(LineState::New) };
                let slot = slots.get(chunk.lines[place].index).map_or(0, |slot| usize::from(*slot));
                let reason = match row.lapsed {
                    true => MissingReason::Expired,
                    false => reasons.get(slot).copied().unwrap_or(MissingReason::Unverifiable),
                };
                Some(without_receipt(row, evidence.weigh(reason), evidence))
            };
            ids.add(&chunk, rows.as_ref().map_or(&[], |rows| &rows.rows), by_journal).await?;
            if ids.is_all_in_record {
                break;
            }
        }
        ids.finish()
    }

    async fn standing_of_cursors(
        &self,
        found: Option<&Found>,
        progress: &Progress,
    ) -> Result<Standing, Error> {
        let Survey { store, cursors, reasons, reached, .. } = self.survey(progress).await?;
        let (evidence, _) = self.evidence().await?;
        let reached = progress.reached.max(if reached > progress.announced { reached } else { 0 });
        let is_unclear = self.others.is_some() && !cursors[0].exists;
        // A finish is on record, and the cursors cannot have lapsed, so what they lack was lost.
        let was_applied = match found.filter(|found| found.record.finished.is_some()) {
            Some(found) => !found.has_lapsed(&self.run.client).await?,
            None => false,
        };
        let unreleased = (0..).zip(&cursors).filter(|(_, it)| it.position > it.released);
        let slots = Vec::from_iter(unreleased.map(|(slot, _)| slot));
        let failures = match self.is_finished()? {
            true => BTreeSet::new(),
            false => store.kept_failures(&slots).await?,
        };
        let retries = self.stored_retry_name(progress).await?;

        let mut comparison = Comparison::new(&cursors, &reasons, None);
        let (mut counter, mut standing) = (Counter::new(cursors.len()), Standing::new(found));
        for step in self.steps(None)? {
            let Step { chunk, rows, .. } = step?;
            let mut rows = rows.unwrap_or_else(|| Rows::unsent(&chunk)).rows;
            let units =
                counter.units(&chunk, &operation_slots(&self.run.client, &chunk.batch).await?);
            let mut states = vec![LineState::New; rows.len()];
            for unit in &units {
                let (cursor, own) =
                    (&cursors[usize::from(unit.slot)], &mut rows[unit.lines.clone()]);
                if self.past.is_some() || (is_unclear && !cursor.exists) {
                    doubt(own, "");
                } else if unit.first_index < reached {
                    own.iter_mut().filter(|row| row.open).for_each(|row| row.replace(in_flight()));
                }
                comparison.unit(unit, own);
                let has_run = unit.counts.end <= cursor.position;
                let first = chunk.lines[unit.lines.start].index;
                for place in unit.lines.clone() {
                    let (row, line) = (&rows[place], &chunk.lines[place]);
                    let operation = (unit.slot, unit.counts.start + (line.index - first) as u64);
                    let has_failed = line.role == Role::Command && failures.contains(&operation);
                    states[place] = match (state_of(row, evidence), has_run) {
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
                standing.add(&chunk, 0..states.len(), |place| states[place]);
            }
        }
        Ok(standing)
    }

    /// A cursor knows nothing of a retry, which has a receipt under this `name`.
    async fn add_retries(
        &self,
        name: &str,
        chunk: &Chunk,
        units: &[Unit],
        rows: &[Row],
        states: &mut [LineState],
    ) -> Result<(), Error> {
        let identify = |Unit { lines, first_index, .. }: &Unit| {
            let has_failed = states[lines.clone()].contains(&LineState::Failed);
            let id = Ids::OfRetries(name).of(chunk, first_index - lines.start as u64, lines)?;
            (has_failed || rows[lines.start].retried).then(|| (lines.clone(), id))
        };
        let retried = Vec::from_iter(units.iter().filter_map(identify));
        let receipts = self.run.look_up_receipts(chunk, &retried).await?;
        let (mut reasons, mut evidence) = (Vec::new(), Evidence::None);
        if let Some(ticket) = &self.progress()?.receipts_ticket
            && !receipts.iter().all(shows_a_run)
        {
            reasons = CursorStore::resume(&self.run.client, ticket)?.missing_reasons().await?;
            evidence = self.evidence().await?.0;
        }
        let reason = evidence.weigh(
            reasons
                .into_iter()
                .find(|it| *it != MissingReason::Lost)
                .unwrap_or(MissingReason::Lost),
        );
        for ((lines, _), receipt) in retried.into_iter().zip(receipts) {
            if let Some(found) = receipt.as_ref().filter(|_| shows_a_run(&receipt)) {
                states[lines.clone()].copy_from_slice(&states_by_receipt(chunk, &lines, found));
            } else if rows[lines.start].retried {
                for place in lines {
                    let row = &rows[place];
                    let reason =
                        if row.lapsed { evidence.weigh(MissingReason::Expired) } else { reason };
                    states[place] = without_receipt(row, reason, evidence);
                }
            }
        }
        Ok(())
    }

    /// For a job without scripts, and for a corrected file, whose cursors do not exist yet.
    async fn standing_of_journal(
        &self,
        found: Option<&Found>,
        progress: &Progress,
    ) -> Result<Standing, Error> {
        let may_have_lost = progress.may_have_lost
            || (self.unrecorded.is_none() && self.evidence().await?.0.shows_loss());
        let (mut standing, mut start) = (Standing::new(found), 0);
        for step in self.steps(None)? {
            let Step { chunk, rows, .. } = step?;
            let rows = rows.unwrap_or_else(|| Rows::unsent(&chunk)).rows;
            let state = |place: usize| match state_of(&rows[place], Evidence::None) {
                LineState::New if !rows[place].open || self.past.is_some() => LineState::Unknown,
                // A journal that has lost its last commits has such lines as unsent.
                LineState::New
                    if rows[place].attempts == 0 && start + (place as u64) < progress.reached =>
                {
                    LineState::Unknown
                }
                LineState::Applied if may_have_lost => LineState::Unknown,
                state => state,
            };
            if !chunk.is_select() {
                standing.add(&chunk, 0..rows.len(), state);
            }
            start += rows.len() as u64;
        }
        Ok(standing)
    }

    async fn stored_retry_name(&self, progress: &Progress) -> Result<Option<String>, Error> {
        let name = format!("{}{RETRIES_SUFFIX}", self.cursor_name());
        let name = CursorStore::named(&self.run.client, &name).read(0).await?.retry_name;
        Ok(name.or_else(|| progress.retry_name.clone()))
    }
}

fn in_flight() -> Row {
    Row::new(Verdict::Unknown, 1, None)
}

/// A line whose doubt the cursor or receipt settles counts as new, until that says otherwise.
fn state_of(row: &Row, evidence: Evidence) -> LineState {
    match row.verdict {
        _ if row.open => LineState::New,
        Verdict::Confirmed | Verdict::Unmet => LineState::Applied,
        Verdict::Failed | Verdict::NotRun => LineState::Failed,
        Verdict::Unknown
            if row.is_lost() && (evidence.shows_loss() || !row.is_risky_to_resend()) =>
        {
            LineState::Lost
        }
        Verdict::Unknown if row.skipped || row.is_beyond_proof() => LineState::Unknown,
        Verdict::Unknown => LineState::New,
    }
}

/// `reason` says why the receipt may be missing.
fn without_receipt(row: &Row, reason: MissingReason, evidence: Evidence) -> LineState {
    let is_lost = reason == MissingReason::Lost;
    match state_of(row, evidence) {
        LineState::Applied if reason.spares_data() => LineState::Applied,
        LineState::Applied if is_lost || evidence.shows_loss() => LineState::Lost,
        LineState::Applied | LineState::New if !is_lost => LineState::Unknown,
        state => state,
    }
}
