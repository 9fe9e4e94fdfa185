//! Runs a unit that no script can hold, such as FLUSHDB or FUNCTION LOAD, at most once under a cursor.
//!
//! The cursor is moved past the unit first, with a note that its verdict is unknown. Only the process that
//! has moved it sends the unit, and then replaces the note. Any other process stops at that note.

use verdis::internal::{CursorFields, CursorStore, Expected, JobBatch};
use verdis::{Batch, Cause};

use super::cursor::{Cursor, CursorUnit};
use super::pass::CursorPass;
use crate::Result;
use crate::file::Chunk;
use crate::report::Row;

pub(crate) const UNSETTLED: &str =
    "no script can run it, so it was sent alone, and it is not known whether it ran";

/// The right to send one unit.
pub(crate) struct Claim {
    unit: CursorUnit,
    /// The cursor's notes on the lines before the unit.
    notes: String,
    /// All that the cursor holds now, without old receipts.
    fields: CursorFields,
}

impl Claim {
    /// `None` if the cursor does not stand right before the unit. If the user has chosen to resend the
    /// unit, it can also stand right after it.
    pub(crate) async fn take(
        cursors: &mut CursorPass,
        unit: &CursorUnit,
        is_resend: bool,
    ) -> Result<Option<Self>> {
        let slot = unit.slot;
        let cursor = Cursor::parse(cursors.store.read(slot).await?)?;
        let is_in_place = cursor.position == unit.counts.start
            || (is_resend && cursor.position == unit.counts.end);
        let Some(new_notes) = cursors.notes_up_to(slot, &cursor).filter(|_| is_in_place) else {
            return Ok(None);
        };
        let own_note = format!("[{},", unit.first_index);
        let others =
            cursor.notes_text.split_inclusive('\n').filter(|note| !note.starts_with(&own_note));
        let notes = others.collect::<String>() + &new_notes;
        let last = unit.first_index + unit.lines.len() as u64 - 1;
        let unknown = Row::unknown(1, Cause::ReplyNotKept, UNSETTLED);
        let note = serde_json::to_string(&(unit.first_index, last, unknown))?;

        let mut fields = CursorFields::released_at(unit.counts.end, format!("{notes}{note}\n"));
        fields.claim = Some(format!("{:016x}", fastrand::u64(..)));
        cursors.store.update([(slot, cursor.unmoved(), fields.clone())]).await?;
        // The token tells whose claim it is, also if the update was sent twice.
        let CursorFields { claim, ticket, reached, .. } = cursors.store.read(slot).await?;
        if claim != fields.claim {
            return Ok(None);
        }
        Ok(Some(Self {
            unit: unit.clone(),
            notes,
            fields: CursorFields { ticket, reached, ..fields },
        }))
    }

    /// The batch to send. A command that can remove the cursor gets one that puts it back, in the same step.
    pub(crate) fn batch(
        &self,
        chunk: &mut Chunk,
        store: &CursorStore,
        default_database: i64,
    ) -> Batch {
        if !removes_keys(chunk) {
            return chunk.batch.share();
        }
        let mut batch = Batch::new();
        let mut group = Batch::new();
        let database = chunk.database.unwrap_or(default_database);
        commands(chunk).for_each(|arguments| _ = group.push_arguments(arguments));
        if database != 0 {
            group.push_arguments(["SELECT", "0"]);
        }
        for expected in [Expected::Missing, Expected::Present] {
            group.push_arguments(store.update_command(None, expected, self.fields.clone()));
        }
        if database != 0 {
            group.push_arguments(["SELECT", &database.to_string()]);
        }
        batch.push_group(group);
        batch.database(database).permit_selects();
        batch
    }

    /// Tells the cursor what became of the unit, once the journal and `cursors` have its `rows`.
    pub(crate) async fn settle(self, cursors: &mut CursorPass, rows: &[Row]) -> Result<()> {
        let Self { unit, mut notes, .. } = self;
        let position = if rows.iter().all(|row| row.open) {
            unit.counts.start
        } else if rows.iter().all(Row::is_settled) {
            notes += &cursors.pass_alone(&unit, rows);
            unit.counts.end
        } else {
            return Ok(());
        };
        let fields = CursorFields::released_at(position, notes);
        cursors.store.update([(unit.slot, Expected::At(unit.counts.end), fields)]).await?;
        Ok(())
    }
}

/// Whether the chunk can take Verdis's own keys away.
pub(crate) fn removes_keys(chunk: &Chunk) -> bool {
    let mut names = commands(chunk).filter_map(|mut arguments| arguments.next());
    let removers = [b"FLUSHDB".as_slice(), b"FLUSHALL", b"SWAPDB"];
    names.any(|name| removers.iter().any(|other| name.eq_ignore_ascii_case(other)))
}

fn commands(chunk: &Chunk) -> impl Iterator<Item = verdis::Arguments<'_>> {
    (0..chunk.batch.len()).filter_map(|index| chunk.batch.arguments(index))
}
