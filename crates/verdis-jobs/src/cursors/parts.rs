//! Divides a job's chunks into the parts that each cursor takes, and releases old receipts. No I/O.

use verdis::internal::{JobHeader, JobPart, Release};

use super::cursor::{Cursor, Unit};
use super::notes::NoteWriter;
use crate::report::Row;

/// What one pass over the file knows of each slot.
pub(crate) struct Parts(Vec<SlotProgress>);

struct SlotProgress {
    /// The cursor as it was before the pass.
    existed: bool,
    position: u64,
    /// The position up to which the journal has every verdict.
    settled: u64,
    /// The position up to which the server may drop its receipts.
    released: u64,
    notes: NoteWriter,
    /// The place of its latest part among those of its chunk.
    latest: usize,
}

impl Parts {
    pub(crate) fn new(cursors: &[Cursor]) -> Self {
        let slot = |cursor: &Cursor| SlotProgress {
            existed: cursor.exists,
            position: cursor.position,
            settled: cursor.released,
            released: cursor.released,
            notes: cursor.note_writer(cursors.len()),
            latest: 0,
        };
        Self(cursors.iter().map(slot).collect())
    }

    /// The parts of a batch that consists of `units`.
    pub(crate) fn divide<'a>(&mut self, units: impl Iterator<Item = &'a Unit>) -> Vec<JobPart> {
        let mut parts = Vec::<JobPart>::new();
        let mut indexes = 0..;
        for Unit { slot: number, counts, .. } in units {
            let slot = &mut self.0[usize::from(*number)];
            let follows = parts.get(slot.latest).is_some_and(|part| {
                part.slot == *number && part.previous + part.operations.len() as u64 == counts.start
            });
            // One call either recalls lines that have applied or runs new ones.
            if !follows || counts.start == slot.position {
                slot.latest = parts.len();
                let previous = counts.start;
                let header = slot.header(previous);
                parts.push(JobPart { slot: *number, previous, operations: Vec::new(), header });
            }
            let own = indexes.by_ref().take((counts.end - counts.start) as usize);
            parts[slot.latest].operations.extend(own);
        }
        parts
    }

    /// Takes the rows that the journal has for the file's next chunk.
    pub(crate) fn settle(&mut self, units: &[Unit], rows: &[Row]) {
        for unit in units {
            let slot = &mut self.0[usize::from(unit.slot)];
            let rows = &rows[unit.lines.clone()];
            if unit.counts.start == slot.settled && rows.iter().all(Row::is_settled) {
                (unit.first_index..).zip(rows).for_each(|(index, row)| slot.notes.add(index, row));
                slot.settled = unit.counts.end;
            }
        }
    }

    /// Releases all of a slot's receipts, and returns the notes that `cursor` must get in their place.
    /// `None` if it is not where this pass has put it.
    pub(crate) fn notes_up_to(&mut self, slot: u16, cursor: &Cursor) -> Option<String> {
        let slot = &mut self.0[usize::from(slot)];
        let is_lost = slot.existed && !cursor.exists;
        if is_lost || slot.settled != cursor.position || cursor.released < slot.released {
            return None;
        }
        slot.released = slot.settled;
        slot.existed = true;
        Some(slot.notes.take())
    }

    /// Takes the rows of a unit that has run without a script, and returns the notes on them.
    pub(crate) fn pass_alone(&mut self, unit: &Unit, rows: &[Row]) -> String {
        let slot = &mut self.0[usize::from(unit.slot)];
        (unit.first_index..).zip(rows).for_each(|(index, row)| slot.notes.add(index, row));
        slot.settled = unit.counts.end;
        slot.released = unit.counts.end;
        slot.notes.take()
    }

    /// The slots that have had lines, each with the least position that its cursor should have.
    pub(crate) fn expected(&self) -> impl Iterator<Item = (u16, u64)> {
        let counts = self.0.iter().map(|slot| slot.settled.max(slot.position));
        (0..).zip(counts).filter(|(_, count)| *count > 0)
    }
}

impl SlotProgress {
    fn header(&mut self, previous: u64) -> JobHeader {
        let mut header = JobHeader { opens: previous == 0 && !self.existed, release: None };
        if self.released < self.settled {
            let notes = self.notes.take();
            header.release = Some(Release { after: self.released, through: self.settled, notes });
            self.released = self.settled;
        }
        header
    }
}
