//! Writes some rows of a table as a table of the same kind, which a spreadsheet leaves as it is.

use std::io::{self, Read};

use super::delimited::Delimited;
use super::reader::Rows;
use super::spreadsheet::{MARKS_COLUMN, is_amount, is_formula, would_change};
use super::{Table, TableReader};
use crate::Error;
use crate::run::input::{BOM, InputError, Reach, Source};
use crate::run::line_mask::LineMask;

/// Gives `write` the header and the rows at these lines, each without its last line feed. Returns
/// whether it had to mark cells as text.
pub fn write_excerpt(
    table: &Table,
    source: &Source,
    lines: &LineMask,
    write: &mut dyn FnMut(&[u8]),
) -> Result<bool, Error> {
    let explain = |error| source.explain(&error);
    let open = || {
        Ok::<_, Error>(
            TableReader::new(table, source.rewound()?, source.format).map_err(explain)?.rows,
        )
    };
    let mut style = Style::default();
    match open()? {
        Rows::Objects(mut rows) => {
            while let Some((line, text)) = rows.next().or_else(end_at_bad_rest).map_err(explain)? {
                lines.contains(line).then(|| write(text));
            }
            return Ok(false);
        }
        Rows::Delimited(mut rows) => {
            let used = used_columns(table, &rows);
            let mut look = |cells: &[&[u8]], used: &[Used]| {
                style.has_marks |=
                    cells.iter().enumerate().any(|(column, cell)| needs_mark(cell, column, used));
                // Without a BOM, Excel reads the file in the system's old encoding.
                style.has_bom |= !cells.iter().all(|cell| cell.is_ascii());
            };
            look(&header(&rows), &[]);
            visit(&mut rows, lines, |cells| look(cells, &used)).map_err(explain)?;
        }
    }
    let head = source.head()?;
    style.has_bom |= head.starts_with(BOM);
    style.has_crlf = memchr::memchr(b'\n', &head).is_some_and(|end| head[..end].ends_with(b"\r"));
    if let Rows::Delimited(mut rows) = open()? {
        style.write_all(table, &mut rows, lines, write).map_err(explain)?;
    }
    Ok(style.has_marks)
}

#[derive(Default)]
struct Style {
    has_marks: bool,
    has_bom: bool,
    has_crlf: bool,
}

impl Style {
    fn write_all<R: Read>(
        &self,
        table: &Table,
        rows: &mut Delimited<R>,
        lines: &LineMask,
        write: &mut dyn FnMut(&[u8]),
    ) -> Result<(), InputError> {
        let (separator, used) = (rows.header.separator, used_columns(table, rows));
        let mut names = header(rows);
        names.extend(self.has_marks.then_some(MARKS_COLUMN.as_bytes()));
        let (width, start) = (names.len(), if self.has_bom { BOM } else { b"" });
        write(&[start, &self.row(&names, &[], separator).unwrap_or_default()].concat());
        visit(rows, lines, |cells| {
            let mut cells = cells.to_vec();
            cells.resize(width, b"");
            write(&self.row(&cells, &used, separator).unwrap_or_default());
        })
    }

    /// Writing to memory cannot fail.
    fn row(&self, cells: &[&[u8]], used: &[Used], separator: u8) -> io::Result<Vec<u8>> {
        // A spreadsheet that expects another separator would split such a cell, and could find a formula.
        let hides_formula =
            |cell: &&[u8]| cell.split(|byte| b",;\t".contains(byte)).skip(1).any(is_formula);
        let quotes = if cells.iter().any(hides_formula) {
            csv::QuoteStyle::Always
        } else {
            csv::QuoteStyle::Necessary
        };
        let mut writer = csv::WriterBuilder::new()
            .delimiter(separator)
            .quote_style(quotes)
            .terminator(csv::Terminator::CRLF)
            .buffer_capacity(256)
            .from_writer(Vec::new());
        writer.write_record(cells.iter().enumerate().map(|(column, cell)| {
            [if needs_mark(cell, column, used) { &b"'"[..] } else { b"" }, cell].concat()
        }))?;
        let mut row = writer.into_inner().map_err(csv::IntoInnerError::into_error)?;
        row.truncate(row.len() - if self.has_crlf { 1 } else { 2 });
        Ok(row)
    }
}

/// A column that a template uses, and whether it is part of a key or of the id.
type Used = (usize, bool);

fn used_columns<R>(table: &Table, rows: &Delimited<R>) -> Vec<Used> {
    let pairs = rows.header.columns.iter().zip(&table.names);
    // The excerpt has the column of marks last, wherever it is now.
    let place = |column: usize| {
        column - usize::from(rows.header.marks_column.is_some_and(|marks| marks < column))
    };
    pairs.map(|((column, _), name)| (place(*column), name.identifies)).collect()
}

fn needs_mark(cell: &[u8], column: usize, used: &[Used]) -> bool {
    let must_stay =
        |&(other, identifies): &Used| other == column && (identifies || !is_amount(cell));
    is_formula(cell) || (used.iter().any(must_stay) && would_change(cell))
}

fn header<R>(rows: &Delimited<R>) -> Vec<&[u8]> {
    let names = &rows.header.names;
    let own = (0..names.len()).filter(|column| Some(*column) != rows.header.marks_column);
    own.map(|column| names[column].as_bytes()).collect()
}

fn visit<R: Read>(
    rows: &mut Delimited<R>,
    lines: &LineMask,
    mut visit: impl FnMut(&[&[u8]]),
) -> Result<(), InputError> {
    loop {
        match rows.next() {
            Err(error) if error.reach == Reach::Line => {}
            next => match next.or_else(end_at_bad_rest)? {
                None => return Ok(()),
                Some(line) if lines.contains(line) => {
                    let own = (0..rows.header.names.len())
                        .filter(|column| Some(*column) != rows.header.marks_column);
                    visit(&Vec::from_iter(
                        own.map(|column| rows.cell(column).unwrap_or_default().0),
                    ));
                }
                Some(_) => {}
            },
        }
    }
}

/// Nothing after such an error was sent.
fn end_at_bad_rest<T>(error: InputError) -> Result<Option<T>, InputError> {
    if error.reach == Reach::Rest { Ok(None) } else { Err(error) }
}
