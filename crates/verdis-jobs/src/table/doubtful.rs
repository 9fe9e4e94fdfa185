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
    /// The latest row, if it has the label of a total and is not the first.
    last_total: Option<u64>,
    has_rows: bool,
}

impl DoubtfulRows {
    /// `bad` is empty, and knows which lines are to be sent.
    pub(super) fn new(separator: u8, bad: BadLines) -> Self {
        // Spreadsheets write semicolons where the comma marks decimals.
        Self { thousands: (separator == b';').then_some(bad), last_total: None, has_rows: false }
    }

    /// Takes a row that has no other fault. Returns why it is bad, if that is clear already.
    pub(super) fn add<R: Read>(
        &mut self,
        table: &Table,
        rows: &Delimited<R>,
        row: &FilledRow,
    ) -> Option<&'static str> {
        let is_label = |column: usize| {
            rows.cell(column)
                .is_some_and(|(text, is_marked)| !is_marked && spreadsheet::is_total(text))
        };
        let is_empty = |column: usize| rows.cell(column).is_none_or(|(text, _)| text.is_empty());
        let columns = || rows.header.columns.iter().map(|it| it.as_ref().map(|(at, _)| *at));
        let is_key_label = table
            .names
            .iter()
            .zip(columns())
            .any(|(name, column)| name.identifies && column.is_some_and(is_label));
        let all =
            || (0..rows.header.names.len()).filter(|at| Some(*at) != rows.header.marks_column);
        if is_key_label && all().any(is_empty) {
            return Some(TOTAL);
        }
        // A label that a template sends as a value is most likely data.
        let has_unused_label = all().find(|at| !is_empty(*at)).is_some_and(|first| {
            is_label(first) && columns().all(|column| column.is_some_and(|at| at != first))
        });
        self.last_total = (self.has_rows && (is_key_label || has_unused_label)).then_some(row.line);
        self.has_rows = true;
        self.add_numbers(table, row);
        None
    }

    fn add_numbers(&mut self, table: &Table, row: &FilledRow) {
        let Some(thousands) = &mut self.thousands else { return };
        let mut dotted = row.amounts(table).filter(|number| number.contains(&b'.')).peekable();
        let Some(&first) = dotted.peek() else { return };
        if !dotted.all(spreadsheet::may_have_thousands) {
            self.thousands = None;
        } else if self.last_total.is_none() {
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
        if let Some(line) = self.last_total {
            bad.add(line, TOTAL);
        }
    }
}
