//! Writes some rows of a table as a table of the same kind, which a spreadsheet leaves as it is.

use std::io::{self, BufRead, Read};

use super::delimited::Delimited;
use super::objects::Objects;
use super::reader::RowSource;
use super::spreadsheet::{MARKS_COLUMN, is_amount, is_formula, would_change};
use super::values::key_fault;
use super::{Table, TableReader};
use crate::Error;
use crate::input::{BOM, BadLines, InputError, LineMask, Reach, Source, unreadable, workbook};

/// Without it, rows whose extra cells are all empty would read as a file that ends each row with a separator.
const TOO_MANY_CELLS: &[u8] = b"verdis: too many cells";

type Wanted<'a> = &'a dyn Fn(u64) -> bool;
type Write<'a> = &'a mut dyn FnMut(&[u8]);

impl Table {
    /// Gives `write` the table's header, its bad rows and the `failed` ones, each without its last line
    /// feed. Returns whether it had to mark cells as text.
    pub fn write_excerpt(
        &self,
        source: &Source,
        bad: &BadLines,
        failed: &LineMask,
        write: Write<'_>,
    ) -> Result<bool, Error> {
        let explain = |error| source.explain(&error);
        let open = || {
            let reader = TableReader::new(self, source.rewound()?, source.format);
            Ok::<_, Error>(reader.map_err(explain)?.rows)
        };
        let wanted =
            &|line| failed.contains(line) || (bad.skipped.contains(line) && bad.is_selected(line));
        let head = source.head()?;
        let mut style = Style {
            has_marks: false,
            has_bom: head.starts_with(BOM),
            has_crlf: memchr::memchr(b'\n', &head).is_some_and(|end| head[..end].ends_with(b"\r")),
        };
        if let RowSource::Delimited(mut rows) = open()? {
            style.suit(self, &mut rows, wanted).map_err(explain)?;
        }
        let (rest, is_sheet) = match open()? {
            RowSource::Objects(mut rows) => (write_objects(&mut rows, wanted, write), false),
            RowSource::Delimited(mut rows) => {
                (style.write_all(self, &mut rows, wanted, write), rows.header.is_sheet)
            }
        };
        if let Some(offset) = rest.map_err(explain)? {
            copy_rest(source.rewound()?, offset, is_sheet, write)
                .map_err(|error| Error::refused(unreadable(error)))?;
        }
        Ok(style.has_marks)
    }
}

/// After some errors the rest of the file cannot be cut into rows. None of it was sent, so it is copied whole.
fn copy_rest(
    mut input: impl BufRead,
    offset: u64,
    is_sheet: bool,
    write: Write<'_>,
) -> io::Result<()> {
    io::copy(&mut input.by_ref().take(offset), &mut io::sink())?;
    for line in input.split(b'\n') {
        write(&if is_sheet { workbook::restore(&line?) } else { line? });
    }
    Ok(())
}

/// Returns where the part of the file starts that cannot be cut into rows.
fn write_objects(
    rows: &mut Objects<impl BufRead>,
    wanted: Wanted<'_>,
    write: Write<'_>,
) -> Result<Option<u64>, InputError> {
    let is_array = rows.is_array();
    // An element is held back until it is known whether a comma must follow it.
    let mut held = is_array.then(|| b"[".to_vec());
    let mut comma: &[u8] = b"";
    let rest = loop {
        match rows.next() {
            Ok(Some((line, _))) if !wanted(line) => {}
            Ok(Some((_, text))) => match &mut held {
                Some(held) => {
                    write(&[&std::mem::replace(held, text.to_vec()), comma].concat());
                    comma = b",";
                }
                None => write(text),
            },
            Ok(None) => break None,
            Err(error) if error.reach == Reach::File => return Err(error),
            Err(error) => break wanted(error.line).then_some(rows.row_offset),
        }
    };
    match (held, rest) {
        (Some(held), Some(_)) => write(&[&held, comma].concat()),
        (Some(held), None) => write(&[&held[..], b"\n]"].concat()),
        (None, _) => {}
    }
    Ok(rest)
}

struct Style {
    has_marks: bool,
    has_bom: bool,
    has_crlf: bool,
}

/// A cell's text, and whether it needs a mark to stay that.
type Cell<'a> = (&'a [u8], bool);

enum ExcerptRow<'a> {
    Cells(Vec<Cell<'a>>),
    /// Its quotes are broken, so only its author can tell its cells.
    AsWritten(&'a [u8]),
}

impl Style {
    fn suit<R: Read>(
        &mut self,
        table: &Table,
        rows: &mut Delimited<R>,
        wanted: Wanted<'_>,
    ) -> Result<(), InputError> {
        let mut look = |cells: &[Cell<'_>]| {
            self.has_marks |= cells.iter().any(|(_, needs_mark)| *needs_mark);
            // Without a BOM, Excel reads the file in the system's old encoding.
            self.has_bom |=
                cells.iter().any(|(text, _)| !text.is_ascii() && str::from_utf8(text).is_ok());
        };
        look(&header(rows));
        let visited = visit(table, rows, wanted, |row| {
            if let ExcerptRow::Cells(cells) = row {
                look(&cells);
            }
        });
        visited.map(drop)
    }

    fn write_all<R: Read>(
        &self,
        table: &Table,
        rows: &mut Delimited<R>,
        wanted: Wanted<'_>,
        write: Write<'_>,
    ) -> Result<Option<u64>, InputError> {
        let separator = rows.header.separator;
        let mut names = header(rows);
        let width = names.len();
        let mut start = if self.has_bom { BOM } else { b"" };
        let mut write = |row: &[u8]| write(&[std::mem::take(&mut start), row].concat());
        if !rows.header.is_numbered {
            names.extend(self.has_marks.then_some((MARKS_COLUMN.as_bytes(), false)));
            write(&self.row(&names, separator).unwrap_or_default());
        }
        visit(table, rows, wanted, |row| match row {
            ExcerptRow::AsWritten(text) => {
                write(&[text, if self.has_crlf { b"\r" } else { b"" }].concat())
            }
            ExcerptRow::Cells(mut cells) => {
                if self.has_marks && cells.len() == width {
                    cells.push((b"", false));
                }
                write(&self.row(&cells, separator).unwrap_or_default());
            }
        })
    }

    /// Writing to memory cannot fail.
    fn row(&self, cells: &[Cell<'_>], separator: u8) -> io::Result<Vec<u8>> {
        // A spreadsheet that expects another separator would split such a cell, and could find a formula.
        let hides_formula = |(text, _): &Cell<'_>| {
            text.split(|byte| b",;\t".contains(byte)).skip(1).any(is_formula)
        };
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
        writer.write_record(cells.iter().map(|(text, needs_mark)| {
            [if *needs_mark { &b"'"[..] } else { b"" }, text].concat()
        }))?;
        let mut row = writer.into_inner().map_err(csv::IntoInnerError::into_error)?;
        row.truncate(row.len() - if self.has_crlf { 1 } else { 2 });
        Ok(row)
    }
}

fn header<R>(rows: &Delimited<R>) -> Vec<Cell<'_>> {
    let names = &rows.header.names;
    let own = (0..names.len()).filter(|column| Some(*column) != rows.header.marks_column);
    own.map(|column| names[column].as_bytes()).map(|name| (name, is_formula(name))).collect()
}

/// The present row's cells. One that has too few or too many keeps them, so that it stays bad until
/// someone corrects it.
fn cells<'a, R: Read>(table: &Table, rows: &'a Delimited<R>) -> Vec<Cell<'a>> {
    let header = &rows.header;
    let is_too_wide = rows.is_too_wide();
    let width = match header.names.len() {
        _ if is_too_wide => rows.cells.len(),
        columns if header.is_sheet => columns,
        columns => columns.min(rows.cells.len()),
    };
    let own = (0..width).filter(|column| is_too_wide || Some(*column) != header.marks_column);
    let mut cells = Vec::from_iter(own.map(|column| {
        let (text, was_marked) = rows.cell(column).unwrap_or_default();
        let text = workbook::without_fault(text, header.is_sheet);
        let is_kept = |(name, own): (&super::Name, &Option<(usize, _)>)| match own {
            Some((own, _)) if *own != column => false,
            // A mark would make a key pass as sound that a spreadsheet has already changed.
            Some(_) if name.identifies => {
                was_marked || str::from_utf8(text).is_ok_and(|key| key_fault(key).is_none())
            }
            _ => !is_amount(text),
        };
        let must_stay = table.names.iter().zip(&header.columns).any(is_kept);
        // Only a header can say that apostrophes are marks.
        (text, !header.is_numbered && (is_formula(text) || (must_stay && would_change(text))))
    }));
    if is_too_wide && cells.last().is_some_and(|(text, _)| text.trim_ascii().is_empty()) {
        cells.push((TOO_MANY_CELLS, false));
    }
    cells
}

/// Returns where the part of the file starts that cannot be cut into rows.
fn visit<R: Read>(
    table: &Table,
    rows: &mut Delimited<R>,
    wanted: Wanted<'_>,
    mut visit: impl FnMut(ExcerptRow<'_>),
) -> Result<Option<u64>, InputError> {
    loop {
        let line = match rows.next() {
            Ok(None) => return Ok(None),
            Ok(Some(line)) => line,
            Err(error) => match error.reach {
                Reach::Line => error.line,
                Reach::Rest => return Ok(wanted(error.line).then(|| rows.row_offset())),
                Reach::File => return Err(error),
            },
        };
        if wanted(line) {
            visit(match rows.broken_row() {
                Some(text) => ExcerptRow::AsWritten(text),
                None => ExcerptRow::Cells(cells(table, rows)),
            });
        }
    }
}
