//! Follows a job's cursors through one pass over the file: what each takes next, and which receipts it
//! may drop.

use std::collections::HashMap;

use verdis::internal::{CursorStore, JobHeader, JobPart, Release};

use super::cursor::{Cursor, CursorUnit, UnitCounter};
use super::notes::NoteWriter;
use crate::Result;
use crate::report::Row;

pub(crate) struct CursorPass {
    pub(crate) store: CursorStore,
    pub(crate) counter: UnitCounter,
    /// The operations that had applied before the pass.
    pub(crate) applied: u64,
    slots: Vec<SlotProgress>,
}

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

impl CursorPass {
    pub(crate) fn new(store: CursorStore, cursors: &[Cursor]) -> Self {
        let slot = |cursor: &Cursor| SlotProgress {
            existed: cursor.exists,
            position: cursor.position,
            settled: cursor.released,
            released: cursor.released,
            notes: cursor.note_writer(cursors.len()),
            latest: 0,
        };
        let slots = cursors.iter().map(slot).collect();
        let applied = cursors.iter().map(|cursor| cursor.position).sum();
        Self { store, counter: UnitCounter::new(cursors.len()), applied, slots }
    }

    /// Divides a batch that consists of `units` among the slots' cursors.
    pub(crate) fn divide<'a>(
        &mut self,
        units: impl Iterator<Item = &'a CursorUnit>,
    ) -> Vec<JobPart> {
        let mut parts = Vec::<JobPart>::new();
        let mut indexes = 0..;
        for CursorUnit { slot: number, counts, .. } in units {
            let slot = &mut self.slots[usize::from(*number)];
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
    pub(crate) fn settle(&mut self, units: &[CursorUnit], rows: &[Row]) {
        for unit in units {
            let slot = &mut self.slots[usize::from(unit.slot)];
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
        let slot = &mut self.slots[usize::from(slot)];
        let is_lost = slot.existed && !cursor.exists;
        if is_lost || slot.settled != cursor.position || cursor.released < slot.released {
            return None;
        }
        slot.released = slot.settled;
        slot.existed = true;
        Some(slot.notes.take())
    }

    /// Takes the rows of a unit that has run without a script, and returns the notes on them.
    pub(crate) fn pass_alone(&mut self, unit: &CursorUnit, rows: &[Row]) -> String {
        let slot = &mut self.slots[usize::from(unit.slot)];
        (unit.first_index..).zip(rows).for_each(|(index, row)| slot.notes.add(index, row));
        slot.settled = unit.counts.end;
        slot.released = unit.counts.end;
        slot.notes.take()
    }

    /// Whether every cursor is at least where the lines of this pass have put it.
    pub(crate) async fn verify(&self) -> Result<bool> {
        let counts = self.slots.iter().map(|slot| slot.settled.max(slot.position));
        let expected: HashMap<_, _> = (0..).zip(counts).filter(|(_, count)| *count > 0).collect();
        let positions = self.store.positions(&Vec::from_iter(expected.keys().copied())).await?;
        Ok(positions.iter().all(|(slot, position)| position.as_ref() >= expected.get(slot)))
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
