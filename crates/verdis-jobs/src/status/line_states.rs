//! The state of a file's lines, by their receipts and the file's record.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::SystemTime;

use verdis::internal::{JobBatch, MissingReason};
use verdis::{Receipt, ReceiptState, Verdict};

use crate::Result;
use crate::file::{Chunk, Line, Role, Run};
use crate::input::LineSet;
use crate::report::Row;
use crate::server::{CheckedUnit, Damage, ReceiptCheck, StoredRecord};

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
pub struct FileStatus {
    /// Their number and their lines. A record that has only totals gives no lines.
    pub states: BTreeMap<LineState, (u64, LineSet)>,
    /// When the file finished, if the server has a record of that.
    pub applied_at: Option<SystemTime>,
    index: u64,
}

impl Run {
    /// For a file of which only the record is left.
    pub(crate) fn status_by_record(&self, found: &StoredRecord) -> Result<FileStatus> {
        let mut status = FileStatus::new(Some(found));
        let state = match (found.intact_totals(), found.damage) {
            (Some(counts), _) if counts.unapplied() > 0 => {
                for (state, count) in [
                    (LineState::Applied, counts.confirmed + counts.unmet),
                    (LineState::Failed, counts.failed + counts.not_run),
                    (LineState::Unknown, counts.unknown),
                ] {
                    status.states.entry(state).or_default().0 = count;
                }
                return Ok(status);
            }
            (Some(_), _) => LineState::Applied,
            (None, _) => LineState::Unknown,
        };
        let mut chunker = self.chunker()?;
        while let Some(chunk) = chunker.read()? {
            let database = chunk.database.unwrap_or(self.options.database);
            let is_lost =
                found.damage == Damage::DataFlushed(database) && found.record.finished.is_some();
            for lines in chunk.units().filter(|_| !chunk.is_select()) {
                status.add(&chunk, lines, |_| if is_lost { LineState::Lost } else { state });
            }
        }
        Ok(status)
    }
}

impl FileStatus {
    pub(crate) fn new(found: Option<&StoredRecord>) -> Self {
        let finished = found.filter(|found| found.record.finished.is_some());
        Self { applied_at: finished.map(|found| found.record.time()), ..Self::default() }
    }

    pub fn count(&self, state: LineState) -> u64 {
        self.states.get(&state).map_or(0, |(count, _)| *count)
    }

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

/// The status of a file with ids. Each chunk comes with its rows in the journal, if there is one.
///
/// If the `journal_knows_all`, no other process has sent lines, so one that it has as unsent is new.
pub(crate) async fn status_of_ids(
    check: ReceiptCheck<'_>,
    found: Option<&StoredRecord>,
    chunks: impl Iterator<Item = Result<(Chunk, Vec<Row>)>>,
    journal_knows_all: bool,
) -> Result<FileStatus> {
    let ReceiptCheck { run, damage, .. } = check;
    if let Some(found) = found.filter(|found| matches!(found.damage, Damage::DataFlushed(_))) {
        return run.status_by_record(found);
    }
    let finished = found.and_then(|found| found.record.finished);
    let mut status = FileStatus::new(found);
    let mut may_have_expired = false;
    // The ids without a receipt of which no journal knows.
    let mut missing = 0;
    for next in chunks {
        let (chunk, rows) = next?;
        let units = check.find(&chunk, chunk.identified_units(), &rows).await?;
        if let Some(found) = found
            && !may_have_expired
            && units.iter().any(|unit| unit.receipt.is_none())
        {
            may_have_expired = found.may_have_expired(&run.client).await?;
        }
        for CheckedUnit { lines, receipt, reason } in units {
            let by_journal = |place: usize| match rows.get(place).filter(|row| !row.open) {
                Some(row) => Some(state_without_receipt(row, reason, damage)),
                None => journal_knows_all.then_some(LineState::New),
            };
            if let Some(receipt) = receipt {
                let own = rows.get(lines.clone()).unwrap_or_default();
                let index = chunk.lines[lines.start].index;
                let mut states = states_by_receipt(&chunk, &lines, &receipt);
                if own.iter().any(Row::is_under_a_used_id)
                    || chunk.batch.conflicts_with(index, run.options.database, &receipt)
                {
                    states.fill(LineState::Failed);
                }
                status.add(&chunk, lines.clone(), |place| states[place - lines.start]);
            } else if let Some(state) = by_journal(lines.start) {
                status.add(&chunk, lines, |place| by_journal(place).unwrap_or(state));
            } else {
                missing += 1;
                let state = match found {
                    Some(found) if may_have_expired && found.intact_totals().is_some() => {
                        return run.status_by_record(found);
                    }
                    _ if may_have_expired => LineState::Unknown,
                    _ if finished.is_some_and(|counts| counts.unapplied() == 0) => LineState::Lost,
                    _ => LineState::New,
                };
                status.add(&chunk, lines, |_| state);
            }
        }
    }
    // A line that was refused has no receipt either. But if more are missing than that, some were lost.
    if finished.is_some_and(|counts| missing > counts.unapplied())
        && !status.states.contains_key(&LineState::Lost)
        && let Some(new) = status.states.remove(&LineState::New)
    {
        status.states.insert(LineState::Lost, new);
    }
    Ok(status)
}

/// The state of each of a unit's `lines`.
pub(crate) fn states_by_receipt(
    chunk: &Chunk,
    lines: &Range<usize>,
    receipt: &Receipt,
) -> Vec<LineState> {
    let first = chunk.lines[lines.start].index;
    let verdicts = Vec::from_iter(receipt.verdicts());
    let state = |line: &Line| match (receipt.state(), verdicts.get(line.index - first)) {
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

/// The journal's view of a line. One in flight counts as new, unless its cursor or receipt shows that it ran.
pub(crate) fn state_of(row: &Row, damage: Damage) -> LineState {
    match row.verdict {
        _ if row.open => LineState::New,
        Verdict::Confirmed | Verdict::Unmet => LineState::Applied,
        Verdict::Failed | Verdict::NotRun => LineState::Failed,
        Verdict::Unknown if row.is_lost() && (damage.shows_loss() || !row.is_risky_to_resend()) => {
            LineState::Lost
        }
        Verdict::Unknown if row.skipped || row.is_beyond_proof() => LineState::Unknown,
        Verdict::Unknown => LineState::New,
    }
}

/// The state of a line that was sent, and whose receipt is missing for this `reason`.
pub(crate) fn state_without_receipt(row: &Row, reason: MissingReason, damage: Damage) -> LineState {
    let is_lost = reason == MissingReason::Lost;
    match state_of(row, damage) {
        LineState::Applied if reason.spares_data() => LineState::Applied,
        LineState::Applied if is_lost || damage.shows_loss() => LineState::Lost,
        LineState::Applied | LineState::New if !is_lost => LineState::Unknown,
        state => state,
    }
}
