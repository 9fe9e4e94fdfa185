//! Asks what the server has already applied of a file. It writes nothing, there or in the state file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::SystemTime;

use verdis::internal::JobBatch;
use verdis::{Receipt, ReceiptState, Verdict};

use crate::Error;
use crate::check::{READ_LINES, Run};
use crate::chunk::{Chunk, Role};
use crate::job::RunJob;
use crate::line_set::LineSet;
use crate::record::{Damage, Found};
use crate::row::Row;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LineState {
    /// It has run, and was confirmed or unmet.
    Applied,
    Failed,
    /// The server does not hold it, and nothing shows that it ever did.
    New,
    /// The server had confirmed it, and no longer holds it.
    Lost,
    Unknown,
}

/// The commands of a file, by what the server holds of them. A SELECT of its own is not counted.
#[derive(Default)]
pub struct Standing {
    /// Their number and their lines. A record that has only totals gives no lines.
    pub states: BTreeMap<LineState, (u64, LineSet)>,
    /// When the file finished, if the server has a record of that.
    pub applied_at: Option<SystemTime>,
    index: u64,
}

impl Run {
    /// `None` for a file without a job or ids, of which the server keeps nothing.
    pub async fn standing(&self) -> Result<Option<Standing>, Error> {
        if let Some(job) = &self.options.job {
            return RunJob::standing(self, job).await.map(Some);
        } else if !self.options.uses_receipts() {
            return Ok(None);
        }
        let found = self.own_record().await?;
        if found.is_none() && !self.options.retries_failed {
            self.refuse_if_first_row_ran().await?;
        }
        let mut ids = IdStates::new(self, found.as_ref());
        let mut chunker = self.chunker()?;
        while !ids.is_all_in_record
            && let Some(chunk) =
                chunker.next(READ_LINES).map_err(|error| self.source.explain(&error))?
        {
            ids.add(&chunk, &[], |_| None).await?;
        }
        ids.finish().map(Some)
    }

    /// For a file of which only the record is left.
    pub(crate) fn standing_by_record(&self, found: &Found) -> Result<Standing, Error> {
        let mut standing = Standing::new(Some(found));
        let state = match (found.vouched(), found.damage) {
            (Some(counts), _) if counts.unapplied() > 0 => {
                for (state, count) in [
                    (LineState::Applied, counts.confirmed + counts.unmet),
                    (LineState::Failed, counts.failed + counts.not_run),
                    (LineState::Unknown, counts.unknown),
                ] {
                    standing.states.entry(state).or_default().0 = count;
                }
                return Ok(standing);
            }
            (Some(_), _) => LineState::Applied,
            (None, _) => LineState::Unknown,
        };
        let mut chunker = self.chunker()?;
        while let Some(chunk) =
            chunker.next(READ_LINES).map_err(|error| self.source.explain(&error))?
        {
            let database = chunk.database.unwrap_or(self.options.database);
            let is_lost =
                found.damage == Damage::DataFlushed(database) && found.record.finished.is_some();
            for lines in chunk.units().filter(|_| !chunk.is_select()) {
                standing.add(&chunk, lines, |_| if is_lost { LineState::Lost } else { state });
            }
        }
        Ok(standing)
    }
}

impl Standing {
    pub(crate) fn new(found: Option<&Found>) -> Self {
        let finished = found.filter(|found| found.record.finished.is_some());
        Self { applied_at: finished.map(|found| found.record.time()), ..Self::default() }
    }

    #[must_use]
    pub fn count(&self, state: LineState) -> u64 {
        self.states.get(&state).map_or(0, |(count, _)| *count)
    }

    #[must_use]
    pub fn is_all_new(&self) -> bool {
        self.states.keys().all(|state| *state == LineState::New)
    }

    /// Takes the file's next lines. `state` gets each one's place in the chunk.
    pub(crate) fn add(
        &mut self,
        chunk: &Chunk,
        places: Range<usize>,
        state: impl Fn(usize) -> LineState,
    ) {
        for place in places {
            let (count, lines) = self.states.entry(state(place)).or_default();
            *count += 1;
            lines.push(self.index, chunk.lines[place].number);
            self.index += 1;
        }
    }
}

/// Goes through the receipts of a file's ids.
pub(crate) struct IdStates<'a> {
    run: &'a Run,
    found: Option<&'a Found>,
    standing: Standing,
    has_lapsed: bool,
    /// The receipts have nothing to add to the record.
    pub(crate) is_all_in_record: bool,
    /// The ids without a receipt of which no journal knows.
    missing: u64,
}

impl<'a> IdStates<'a> {
    pub(crate) fn new(run: &'a Run, found: Option<&'a Found>) -> Self {
        let is_all_in_record = found.is_some_and(|it| matches!(it.damage, Damage::DataFlushed(_)));
        let standing = Standing::new(found);
        Self { run, found, standing, has_lapsed: false, is_all_in_record, missing: 0 }
    }

    /// `rows` are those of a journal, if it has any. `by_journal` gives the state of a line without a receipt.
    pub(crate) async fn add(
        &mut self,
        chunk: &Chunk,
        rows: &[Row],
        by_journal: impl Fn(usize) -> Option<LineState>,
    ) -> Result<(), Error> {
        let units = chunk.identified_units();
        let receipts = self.run.look_up_receipts(chunk, &units).await?;
        if let Some(found) = self.found
            && !self.has_lapsed
            && receipts.iter().any(Option::is_none)
        {
            self.has_lapsed = found.has_lapsed(&self.run.client).await?;
        }
        for ((lines, _), receipt) in units.into_iter().zip(receipts) {
            let own = rows.get(lines.clone()).unwrap_or_default();
            let (index, database) = (chunk.lines[lines.start].index, self.run.options.database);
            let is_in_conflict = receipt.as_ref().is_some_and(|receipt| {
                own.iter().any(Row::is_under_a_used_id)
                    || chunk.batch.conflicts_with(index, database, receipt)
            });
            if is_in_conflict {
                self.standing.add(chunk, lines, |_| LineState::Failed);
            } else if let Some(receipt) = receipt {
                let states = states_by_receipt(chunk, &lines, &receipt);
                self.standing.add(chunk, lines.clone(), |place| states[place - lines.start]);
            } else if let Some(state) = by_journal(lines.start) {
                self.standing.add(chunk, lines, |place| by_journal(place).unwrap_or(state));
            } else {
                let state = self.state_by_record();
                self.standing.add(chunk, lines, |_| state);
            }
        }
        Ok(())
    }

    fn state_by_record(&mut self) -> LineState {
        let Some(found) = self.found else { return LineState::New };
        self.missing += 1;
        match (found.record.finished, self.has_lapsed) {
            (_, true) => {
                self.is_all_in_record = found.vouched().is_some();
                LineState::Unknown
            }
            (Some(counts), false) if counts.unapplied() == 0 => LineState::Lost,
            _ => LineState::New,
        }
    }

    pub(crate) fn finish(mut self) -> Result<Standing, Error> {
        let Some(found) = self.found else { return Ok(self.standing) };
        if self.is_all_in_record {
            return self.run.standing_by_record(found);
        }
        // Some lines were refused without a receipt, and more than those have none now.
        if found.record.finished.is_some_and(|counts| self.missing > counts.unapplied())
            && !self.standing.states.contains_key(&LineState::Lost)
            && let Some(missing) = self.standing.states.remove(&LineState::New)
        {
            self.standing.states.insert(LineState::Lost, missing);
        }
        Ok(self.standing)
    }
}

/// The state of each of a unit's `lines`.
pub(crate) fn states_by_receipt(
    chunk: &Chunk,
    lines: &Range<usize>,
    receipt: &Receipt,
) -> Vec<LineState> {
    let (first, verdicts) = (chunk.lines[lines.start].index, Vec::from_iter(receipt.verdicts()));
    let state =
        |line: &super::chunk::Line| match (receipt.state(), verdicts.get(line.index - first)) {
            (ReceiptState::Applied, Some(Some(Verdict::Failed | Verdict::NotRun)))
                if line.role == Role::Command =>
            {
                LineState::Failed
            }
            (ReceiptState::Applied, _) => LineState::Applied,
            (ReceiptState::Failed | ReceiptState::Voided, _) => LineState::Failed,
            _ => LineState::Unknown,
        };
    chunk.lines[lines.clone()].iter().map(state).collect()
}
