//! A job's cursors on the server, and where the file's lines stand under them.
//!
//! A cursor counts the operations of its slot that have applied; a single server has only slot 0.
//! The count follows from the file alone, so it means the same to every process, whatever its flags.

use std::ops::Range;

use verdis::Client;
use verdis::internal::{CursorFields, Expected, operation_slots};

use super::notes::{NoteWriter, Notes};
use crate::file::Chunk;
use crate::{Error, Result};

/// The bytes of notes that a single server's cursor may hold, and each of a Cluster's.
const NOTE_BYTES: usize = 64 << 10;
const NOTE_BYTES_PER_SLOT: usize = 2 << 10;

#[derive(Clone, Debug, Default)]
pub(crate) struct Cursor {
    pub(crate) exists: bool,
    /// This many operations have applied.
    pub(crate) position: u64,
    /// Of this many, notes have replaced the receipts.
    pub(crate) released: u64,
    pub(crate) notes: Notes,
    pub(crate) notes_text: String,
}

impl Cursor {
    pub(crate) fn parse(fields: CursorFields) -> Result<Self> {
        if fields.format.is_some_and(|format| format != CursorFields::JOB_FORMAT) {
            return Err(Error::refused("a newer Verdis wrote the job's cursor; upgrade Verdis"));
        }
        let notes_text = fields.notes.unwrap_or_default();
        Ok(Self {
            exists: fields.format.is_some(),
            position: fields.position.unwrap_or(0),
            released: fields.released.unwrap_or(0),
            notes: Notes::parse(&notes_text)?,
            notes_text,
        })
    }

    /// The condition of an update that must fail if the cursor has moved since it was read.
    pub(crate) fn unmoved(&self) -> Expected {
        if self.exists { Expected::At(self.position) } else { Expected::Missing }
    }

    /// `slots` is the number of cursors that the job can have.
    pub(crate) fn note_writer(&self, slots: usize) -> NoteWriter {
        let limit = if slots == 1 { NOTE_BYTES } else { NOTE_BYTES_PER_SLOT };
        NoteWriter::new(&self.notes, limit.saturating_sub(self.notes_text.len()))
    }
}

/// A command, or a MULTI block, under its cursor.
#[derive(Clone, Debug)]
pub(crate) struct CursorUnit {
    pub(crate) slot: u16,
    /// The cursor's position before and after it applies.
    pub(crate) counts: Range<u64>,
    /// Its lines in the chunk, and the index in the file of the first.
    pub(crate) lines: Range<usize>,
    pub(crate) first_index: u64,
}

/// Counts the operations of each slot while the file is read.
pub(crate) struct UnitCounter {
    counts: Vec<u64>,
}

impl UnitCounter {
    pub(crate) fn new(slots: usize) -> Self {
        Self { counts: vec![0; slots] }
    }

    /// Takes the file's next chunk.
    pub(crate) async fn units(
        &mut self,
        client: &Client,
        chunk: &Chunk,
    ) -> Result<Vec<CursorUnit>> {
        let slots = operation_slots(client, &chunk.batch).await?;
        if chunk.is_select() {
            return Ok(Vec::new());
        }
        let unit = |lines: Range<usize>| {
            let ops = chunk.operations(&lines);
            let slot = slots.get(ops.start).copied().unwrap_or(0);
            let count = &mut self.counts[usize::from(slot)];
            let before = *count;
            *count += ops.len() as u64;
            CursorUnit {
                slot,
                counts: before..*count,
                first_index: chunk.index_of(lines.start),
                lines,
            }
        };
        Ok(chunk.units().map(unit).collect())
    }
}
