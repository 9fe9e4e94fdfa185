//! Rows that could be sent, but that the table as a whole shows to be doubtful.

use std::io::Read;

use super::delimited::Delimited;
use super::filled::FilledRow;
use super::{Table, spreadsheet};
use crate::input::BadLines;

const TOTAL: &str = "reads as a row of totals; remove it. If it is data, fill its empty cells, and do not leave it as the last row";

pub(super) struct DoubtfulRows {
    /// The rows with a number such as `1.250`. They are fine if another shows that a dot marks decimals.
    thousands: Option<BadLines>,
    /// The latest row, if it has the label of a total.
    last_total: Option<u64>,
    /// The first row's line, and whether it has such a label. If so, the labels are ordinary data.
    first: Option<(u64, bool)>,
}

impl DoubtfulRows {
    /// `bad` is empty, and knows which lines are to be sent.
    pub(super) fn new(separator: u8, bad: BadLines) -> Self {
        // Spreadsheets write semicolons where the comma marks decimals.
        Self { thousands: (separator == b';').then_some(bad), last_total: None, first: None }
    }

    /// Takes every row, also those that are left out.
    pub(super) fn see<R: Read>(&mut self, table: &Table, rows: &Delimited<R>, line: u64) {
        let start = columns(rows).find(|at| !is_empty(rows, *at));
        let has_label = has_key_label(table, rows) || start.is_some_and(|at| is_label(rows, at));
        self.first.get_or_insert((line, has_label));
        self.last_total = has_label.then_some(line);
    }

    /// Takes a row that has no other fault. Returns why it is bad, if that is clear already.
    pub(super) fn add<R: Read>(
        &mut self,
        table: &Table,
        rows: &Delimited<R>,
        row: &FilledRow,
    ) -> Option<&'static str> {
        if self.last_total.is_some()
            && has_key_label(table, rows)
            && columns(rows).any(|at| is_empty(rows, at))
        {
            return Some(TOTAL);
        }
        self.add_numbers(table, row);
        None
    }

    /// The latest row is left out already, so it is not listed again.
    pub(super) fn pass(&mut self) {
        self.last_total = None;
    }

    fn add_numbers(&mut self, table: &Table, row: &FilledRow) {
        let Some(thousands) = &mut self.thousands else { return };
        let mut dotted = row.amounts(table).filter(|number| number.contains(&b'.')).peekable();
        let Some(&first) = dotted.peek() else { return };
        if !dotted.all(spreadsheet::may_have_thousands) {
            self.thousands = None;
        } else {
            let number = String::from_utf8_lossy(first);
            let whole = number.replace('.', "");
            thousands.add(
                row.line,
                format_args!("in a file with semicolons, {number} may mean {whole}; write {whole} or {number}0"),
            );
        }
    }

    pub(super) fn finish(self, bad: &mut BadLines) {
        if let Some(thousands) = self.thousands {
            bad.take_over(thousands);
        }
        if let Some(line) = self.last_total
            && self.first.is_some_and(|(first, has_label)| first == line || !has_label)
            && !bad.skipped.contains(line)
        {
            bad.add(line, TOTAL);
        }
    }
}

fn columns<R: Read>(rows: &Delimited<R>) -> impl Iterator<Item = usize> {
    (0..rows.header.names.len()).filter(|at| Some(*at) != rows.header.marks_column)
}

fn is_empty<R: Read>(rows: &Delimited<R>, column: usize) -> bool {
    rows.cell(column).is_none_or(|(text, _)| text.is_empty())
}

fn is_label<R: Read>(rows: &Delimited<R>, column: usize) -> bool {
    rows.cell(column).is_some_and(|(text, is_marked)| !is_marked && spreadsheet::is_total(text))
}

fn has_key_label<R: Read>(table: &Table, rows: &Delimited<R>) -> bool {
    table.names.iter().zip(&rows.header.columns).any(|(name, column)| {
        name.identifies && column.as_ref().is_some_and(|(at, _)| is_label(rows, *at))
    })
}
