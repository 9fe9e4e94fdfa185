//! Compares a job's journal with its cursors, line by line. No I/O.
//!
//! Either can be behind. The journal is after a crash or a lost disk, and then learns from the cursor.
//! A cursor is after a failover, and the lines that it lost become unknown. Only a cursor that may have
//! expired or been evicted is set from the journal without asking the user. Even then, lines that an
//! earlier run has revoked become unknown.

use verdis::internal::{CursorFields, CursorUpdate, MissingReason};

use super::cursor::{Cursor, CursorUnit};
use super::notes::NoteWriter;
use crate::file::Unknown;
use crate::report::{Row, StoredCause};

pub(crate) struct Comparison<'a> {
    slots: Vec<SlotComparison<'a>>,
    choice: Option<Unknown>,
    /// The operations that have applied, and that the comparison has not come to yet.
    pub(crate) ahead: u64,
    /// The lines that the journal has learnt of from the cursors.
    pub(crate) learnt: u64,
    /// Whether a cursor has expired or been evicted, so that only the journal knows its lines.
    pub(crate) has_expired_cursor: bool,
}

struct SlotComparison<'a> {
    cursor: &'a Cursor,
    /// Why the cursor is missing. One that exists and is behind has lost data.
    reason: MissingReason,
    /// The count after the last settled line, which is where the cursor belongs.
    settled: u64,
    notes: NoteWriter,
    /// The first line since then that is not settled.
    first_unsettled: Option<u64>,
    has_open_line: bool,
    has_line_in_doubt: bool,
    has_revoked_line: bool,
}

impl<'a> Comparison<'a> {
    pub(crate) fn new(
        cursors: &'a [Cursor],
        reasons: &[MissingReason],
        choice: Option<Unknown>,
    ) -> Self {
        let slot = |(cursor, reason): (&'a Cursor, &MissingReason)| SlotComparison {
            cursor,
            reason: if cursor.exists { MissingReason::Lost } else { *reason },
            settled: 0,
            notes: cursor.note_writer(cursors.len()),
            first_unsettled: None,
            has_open_line: false,
            has_line_in_doubt: false,
            has_revoked_line: false,
        };
        Self {
            slots: cursors.iter().zip(reasons).map(slot).collect(),
            choice,
            ahead: cursors.iter().map(|cursor| cursor.position).sum(),
            learnt: 0,
            has_expired_cursor: false,
        }
    }

    /// Corrects the rows of the file's next unit.
    pub(crate) fn unit(&mut self, unit: &CursorUnit, rows: &mut [Row]) {
        let slot = &mut self.slots[usize::from(unit.slot)];
        // A line is retried only after the cursor has passed it, and the cursor knows nothing of that.
        let was_settled = rows.iter().all(|row| row.is_settled() || row.retried);
        let has_passed = unit.counts.end <= slot.cursor.position;
        for row in rows.iter_mut().filter(|row| !row.retried) {
            row.revoked &= !has_passed;
            slot.has_revoked_line |= row.revoked;
        }
        if has_passed {
            self.ahead -= unit.counts.end - unit.counts.start;
            self.learnt += if was_settled { 0 } else { rows.len() as u64 };
            slot.applied(unit, rows, self.choice);
        } else if !was_settled {
            slot.not_applied(rows);
        } else if slot.reason.spares_data() && !slot.may_have_lost(rows) {
            self.has_expired_cursor = true;
        } else {
            rows.iter_mut()
                .for_each(|row| *row = Row::lost(row.attempts, slot.reason == MissingReason::Lost));
        }
        if self.choice == Some(Unknown::Skip) {
            rows.iter_mut().for_each(|row| row.skipped |= row.is_beyond_proof());
        }
        if unit.counts.end > slot.cursor.released {
            slot.remember(unit, rows);
        }
    }

    /// The changes that put each cursor where the journal has it.
    pub(crate) fn repairs(self) -> Vec<CursorUpdate> {
        let mut repairs = Vec::new();
        for (number, mut slot) in (0..).zip(self.slots) {
            let cursor = slot.cursor;
            // A line in doubt needs a cursor before it is resent, so that a later loss of that cursor shows.
            if slot.settled > cursor.position || (slot.has_line_in_doubt && !cursor.exists) {
                let notes = cursor.notes_text.clone() + &slot.notes.take();
                let fields = CursorFields::released_at(slot.settled, notes);
                repairs.push((number, cursor.unmoved(), fields));
            }
        }
        repairs
    }
}

impl SlotComparison<'_> {
    /// For a unit that the cursor has passed. Its verdict comes from the cursor's notes, or else from
    /// the receipt when the unit is sent again.
    fn applied(&self, unit: &CursorUnit, rows: &mut [Row], choice: Option<Unknown>) {
        let rows = (unit.first_index..).zip(rows);
        for (index, row) in rows.filter(|(_, row)| !row.is_settled() && !row.retried) {
            if unit.counts.end <= self.cursor.released {
                *row = Row { attempts: row.attempts.max(1), ..self.cursor.notes.row(index) };
            } else if row.cause() == Some(&StoredCause::ReplyNotKept) {
                // It has run, so not even a resend runs it again.
                row.skipped = choice.is_some();
            } else {
                *row = Row::in_flight(row.attempts);
            }
        }
    }

    /// A failed line after a revoked one counts too, or the cursor would pass both and prevent a resend.
    fn may_have_lost(&self, rows: &[Row]) -> bool {
        let is_vouched_for = |row: &Row| row.may_be_unreplicated(None) && !row.revoked;
        self.has_revoked_line && !rows.iter().any(is_vouched_for)
    }

    fn not_applied(&mut self, rows: &mut [Row]) {
        for row in rows {
            // A line cannot have applied if one before it in its slot did not.
            let may_have_applied =
                row.is_in_doubt() && !row.is_beyond_proof() && !self.has_open_line;
            if let Some(cause) = self.reason.cause().filter(|_| may_have_applied) {
                let text =
                    "the job's cursor may have expired or been evicted, so the server cannot tell";
                *row = Row::unknown(row.attempts, cause, text);
            }
            self.has_open_line |= row.open;
            self.has_line_in_doubt |= row.is_in_doubt();
        }
    }

    /// Keeps what the cursor would have to hold if it were moved past this unit.
    fn remember(&mut self, unit: &CursorUnit, rows: &[Row]) {
        let is_settled = rows.iter().all(Row::is_settled);
        if !is_settled && !rows.iter().any(|row| row.retried) {
            self.first_unsettled.get_or_insert(unit.first_index);
            return;
        }
        if let Some(first) = self.first_unsettled.take() {
            self.notes.add_unknown(first, unit.first_index - 1);
        }
        if is_settled {
            (unit.first_index..).zip(rows).for_each(|(index, row)| self.notes.add(index, row));
        } else {
            self.notes.add_unknown(unit.first_index, unit.first_index + rows.len() as u64 - 1);
        }
        self.settled = unit.counts.end;
    }
}

#[cfg(test)]
mod tests {
    use MissingReason::{Evicted, Expired, Lost, Unverifiable};

    use super::*;
    use crate::journal::letters::{letters, rows};

    /// The journal afterwards, with `?` for lines that need a choice, and where the cursor is set to.
    fn compare(
        journal: &str,
        cursor: Option<(u64, u64)>,
        reason: MissingReason,
        choice: Option<Unknown>,
    ) -> String {
        let fields = cursor.map_or_else(Default::default, |(position, released)| {
            let notes = r#"[1,1,{"verdict":"failed","attempts":1}]"#;
            let fields = CursorFields::released_at(released, notes.to_owned());
            CursorFields { position: Some(position), ..fields }
        });
        let (cursors, mut rows) = ([Cursor::parse(fields).unwrap()], rows(journal));
        let mut comparison = Comparison::new(&cursors, &[reason], choice);
        for (index, row) in (0..).zip(rows.rows.chunks_mut(1)) {
            comparison.unit(
                &CursorUnit { slot: 0, counts: index..index + 1, lines: 0..1, first_index: index },
                row,
            );
        }
        let moved = comparison
            .repairs()
            .pop()
            .map(|(_, _, fields)| format!(" -> {}", fields.position.unwrap()));
        letters(&rows) + &moved.unwrap_or_default()
    }

    #[test]
    fn a_journal_that_is_behind_learns_from_the_cursor() {
        assert_eq!(compare("NNNNNN", Some((5, 3)), Lost, None), "CFCUUN");
        assert_eq!(compare("C??UUN", Some((4, 2)), Lost, None), "CFUUUN");
    }

    #[test]
    fn lines_that_the_server_lost_wait_for_a_choice() {
        assert_eq!(compare("CFCCUN", Some((2, 0)), Lost, None), "CF??UN");
        assert_eq!(compare("CF??UN", Some((2, 0)), Lost, Some(Unknown::Resend)), "CF??UN");
        assert_eq!(compare("CF??UN", Some((2, 0)), Lost, Some(Unknown::Skip)), "CFSSUN -> 4");
        assert_eq!(compare("CF", None, Lost, None), "??");
    }

    #[test]
    fn the_journal_replaces_only_a_cursor_that_has_expired_or_was_evicted() {
        assert_eq!(compare("CFN", None, Evicted, None), "CFN -> 2");
        assert_eq!(compare("CFN", None, Unverifiable, None), "??N");
        assert_eq!(compare("CFN", Some((1, 0)), Expired, None), "C?N");
    }

    #[test]
    fn a_revoked_line_is_unknown_unless_the_cursor_has_passed_it() {
        assert_eq!(compare("CRRN", Some((3, 0)), Lost, None), "CCCN");
        assert_eq!(compare("CRRN", Some((2, 0)), Lost, None), "CC?N");
        assert_eq!(compare("CRFN", None, Expired, None), "C??N -> 1");
        assert_eq!(compare("RCCN", None, Expired, Some(Unknown::Resend)), "?CCN -> 3");
        assert_eq!(compare("CRFN", None, Evicted, Some(Unknown::Skip)), "CSSN -> 3");
    }

    #[test]
    fn a_line_in_flight_is_resent_only_if_a_missing_cursor_is_proof() {
        assert_eq!(compare("UN", None, Lost, None), "UN -> 0");
        assert_eq!(compare("CUNU", None, Expired, None), "C?NU -> 1");
        assert_eq!(compare("CUNU", None, Expired, Some(Unknown::Skip)), "CSNU -> 2");
    }
}
