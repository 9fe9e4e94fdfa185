//! Compares a job's journal with its cursors, line by line. No I/O.
//!
//! Either can be behind. The journal is after a crash or a lost disk, and then learns from the cursor.
//! A cursor is after a failover, and the lines that it lost become unknown. Only a cursor that may have
//! expired or been evicted is set from the journal without asking the user.

use verdis::{Cause, Verdict};

use super::cursor::{Cursor, FORMAT, Unit};
use super::notes::NoteWriter;
use crate::options::Unknown;
use crate::row::{Row, StoredCause};

/// A slot, what its cursor must still be, and the fields to set, as `Sequence::set_cursors` takes them.
pub(super) type Repair = (u16, String, Vec<(&'static str, String)>);

pub(super) struct Comparison<'a> {
    slots: Vec<Slot<'a>>,
    choice: Option<Unknown>,
    /// The operations that have applied, and that the comparison has not come to yet.
    pub(super) ahead: u64,
    /// The lines that the journal has learnt of from the cursors.
    pub(super) learnt: u64,
    /// Whether the journal had to stand in for a cursor that is gone.
    pub(super) has_lapsed: bool,
}

struct Slot<'a> {
    cursor: &'a Cursor,
    /// Why the cursor may be missing, if it is.
    excuse: Option<Cause>,
    /// The count after the last settled line, which is where the cursor belongs.
    settled: u64,
    notes: NoteWriter,
    /// The first line since then that is not settled.
    first_unsettled: Option<u64>,
    has_open_line: bool,
    has_line_in_doubt: bool,
}

impl<'a> Comparison<'a> {
    pub(super) fn new(
        cursors: &'a [Cursor],
        excuses: &[Option<Cause>],
        choice: Option<Unknown>,
    ) -> Self {
        let slot = |(cursor, excuse): (&'a Cursor, &Option<Cause>)| Slot {
            cursor,
            excuse: excuse.filter(|_| !cursor.exists),
            settled: 0,
            notes: cursor.note_writer(cursors.len()),
            first_unsettled: None,
            has_open_line: false,
            has_line_in_doubt: false,
        };
        Self {
            slots: cursors.iter().zip(excuses).map(slot).collect(),
            choice,
            ahead: cursors.iter().map(|cursor| cursor.position).sum(),
            learnt: 0,
            has_lapsed: false,
        }
    }

    /// Corrects the rows of the file's next unit.
    pub(super) fn unit(&mut self, unit: &Unit, rows: &mut [Row]) {
        let slot = &mut self.slots[usize::from(unit.slot)];
        // A line is retried only after the cursor has passed it, and the cursor knows nothing of that.
        let was_settled = rows.iter().all(|row| row.is_settled() || row.retried);
        if unit.counts.end <= slot.cursor.position {
            self.ahead -= unit.counts.end - unit.counts.start;
            self.learnt += if was_settled { 0 } else { rows.len() as u64 };
            slot.applied(unit, rows, self.choice);
        } else if !was_settled {
            slot.not_applied(rows);
        } else if matches!(slot.excuse, Some(Cause::ReceiptExpired | Cause::ReceiptEvicted)) {
            self.has_lapsed = true;
        } else {
            rows.iter_mut().for_each(|row| *row = Row::lost(row.attempts, slot.excuse.is_none()));
        }
        if self.choice == Some(Unknown::Skip) {
            rows.iter_mut().for_each(|row| row.skipped |= row.is_beyond_proof());
        }
        if unit.counts.end > slot.cursor.released {
            slot.remember(unit, rows);
        }
    }

    /// The changes that put each cursor where the journal has it.
    pub(super) fn repairs(mut self) -> Vec<Repair> {
        let repair = |(number, slot): (u16, &mut Slot<'_>)| {
            let Cursor { exists, position, notes_text, .. } = slot.cursor;
            // Once a cursor exists, its absence shows that it was lost, so a line in doubt can be resent.
            let is_needed = slot.settled > *position || (slot.has_line_in_doubt && !exists);
            is_needed.then(|| {
                let fields = vec![
                    ("format", FORMAT.to_owned()),
                    ("position", slot.settled.to_string()),
                    ("released", slot.settled.to_string()),
                    ("notes", notes_text.clone() + &slot.notes.take()),
                ];
                (number, if *exists { position.to_string() } else { "missing".to_owned() }, fields)
            })
        };
        (0..).zip(&mut self.slots).filter_map(repair).collect()
    }
}

impl Slot<'_> {
    /// The verdict follows from the notes, or else from the receipt when the line is sent again.
    fn applied(&self, unit: &Unit, rows: &mut [Row], choice: Option<Unknown>) {
        let rows = (unit.first_index..).zip(rows);
        for (index, row) in rows.filter(|(_, row)| !row.is_settled() && !row.retried) {
            if unit.counts.end <= self.cursor.released {
                *row = Row { attempts: row.attempts.max(1), ..self.cursor.notes.row(index) };
            } else if row.cause() == Some(&StoredCause::ReplyNotKept) {
                // It has run, so not even a resend runs it again.
                row.skipped = choice.is_some();
            } else {
                *row = Row::new(Verdict::Unknown, row.attempts, None);
            }
        }
    }

    fn not_applied(&mut self, rows: &mut [Row]) {
        for row in rows {
            // A line cannot have applied if one before it in its slot did not.
            let may_have_applied =
                row.is_in_doubt() && !row.is_beyond_proof() && !self.has_open_line;
            if let Some(cause) = self.excuse.filter(|_| may_have_applied) {
                let text =
                    "the job's cursor may have expired or been evicted, so the server cannot tell";
                *row = Row::unknown(row.attempts, cause, text);
            }
            self.has_open_line |= row.open;
            self.has_line_in_doubt |= row.is_in_doubt();
        }
    }

    /// Keeps what the cursor would have to hold if it were moved past this unit.
    fn remember(&mut self, unit: &Unit, rows: &[Row]) {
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
    use super::super::merge::letters::{letters, rows};
    use super::*;

    /// The journal afterwards, with `?` for lines that need a choice, and where the cursor is set to.
    fn compare(
        journal: &str,
        cursor: Option<(u64, u64)>,
        excuse: Option<Cause>,
        choice: Option<Unknown>,
    ) -> String {
        let fields = cursor.map_or_else(Default::default, |(position, released)| {
            let notes = r#"[1,1,{"verdict":"failed","attempts":1}]"#;
            [FORMAT, &position.to_string(), &released.to_string(), notes]
                .map(|text| Some(text.to_owned()))
        });
        let (cursors, mut rows) = ([Cursor::parse(fields).unwrap()], rows(journal));
        let mut comparison = Comparison::new(&cursors, &[excuse], choice);
        for (index, row) in (0..).zip(rows.rows.chunks_mut(1)) {
            comparison.unit(
                &Unit { slot: 0, counts: index..index + 1, lines: 0..1, first_index: index },
                row,
            );
        }
        let moved = comparison.repairs().pop().map(|(_, _, fields)| format!(" -> {}", fields[1].1));
        letters(&rows) + &moved.unwrap_or_default()
    }

    #[test]
    fn a_journal_that_is_behind_learns_from_the_cursor() {
        assert_eq!(compare("NNNNNN", Some((5, 3)), None, None), "CFCUUN");
        assert_eq!(compare("C??UUN", Some((4, 2)), None, None), "CFUUUN");
    }

    #[test]
    fn lines_that_the_server_lost_wait_for_a_choice() {
        assert_eq!(compare("CFCCUN", Some((2, 0)), None, None), "CF??UN");
        assert_eq!(compare("CF??UN", Some((2, 0)), None, Some(Unknown::Resend)), "CF??UN");
        assert_eq!(compare("CF??UN", Some((2, 0)), None, Some(Unknown::Skip)), "CFSSUN -> 4");
        assert_eq!(compare("CF", None, None, None), "??");
    }

    #[test]
    fn only_expiry_or_eviction_excuses_a_cursor_and_only_a_missing_one() {
        assert_eq!(compare("CFN", None, Some(Cause::ReceiptEvicted), None), "CFN -> 2");
        assert_eq!(compare("CFN", None, Some(Cause::ReceiptUnverifiable), None), "??N");
        assert_eq!(compare("CFN", Some((1, 0)), Some(Cause::ReceiptExpired), None), "C?N");
    }

    #[test]
    fn a_line_in_flight_is_resent_only_if_a_missing_cursor_is_proof() {
        assert_eq!(compare("UN", None, None, None), "UN -> 0");
        assert_eq!(compare("CUNU", None, Some(Cause::ReceiptExpired), None), "C?NU -> 1");
        assert_eq!(
            compare("CUNU", None, Some(Cause::ReceiptExpired), Some(Unknown::Skip)),
            "CSNU -> 2"
        );
    }
}
