//! Finds the header of a CSV or TSV file, and with it the separator.

use csv::ByteRecord;

use super::spreadsheet::MARKS_COLUMN;
use super::{Name, Table, is_same_name};
use crate::run::input::{BOM, InputError};

/// The header must start within this many lines.
const MAX_TITLE_LINES: usize = 100;
const SAMPLE_ROWS: usize = 20;

pub(super) struct Header {
    pub(super) separator: u8,
    /// Where it starts in the file.
    pub(super) offset: usize,
    pub(super) line: u64,
    pub(super) names: Vec<String>,
    /// For each name of the templates, its column and the path inside that.
    pub(super) columns: Vec<(usize, Option<String>)>,
    /// The column which says that apostrophes mark text, in a file that `--failed-out` wrote.
    pub(super) marks_column: Option<usize>,
    /// A space follows every separator, so it is not meant as part of the cells.
    pub(super) is_padded: bool,
    /// The fewest cells that any of the first rows has.
    pub(super) row_width: usize,
}

impl Header {
    /// The first row of `head` that holds every column of the templates. `preferred` is the separator
    /// if that row has only one cell.
    pub(super) fn find(table: &Table, head: &[u8], preferred: u8) -> Result<Self, InputError> {
        let mut offset = if head.starts_with(BOM) { BOM.len() } else { 0 };
        let mut nearest: Option<Self> = None;
        for line in (1..).take(MAX_TITLE_LINES) {
            let rest = &head[offset..];
            let end = memchr::memchr2(b'\r', b'\n', rest).unwrap_or(rest.len());
            if end > 0 {
                let separators = [b'|', b'\t', b';', b',', preferred];
                let candidates =
                    separators.map(|separator| Self::read(table, rest, separator, offset, line));
                let best = candidates
                    .into_iter()
                    .max_by_key(|header| (header.columns.len(), header.names.len()));
                match best {
                    Some(header) if header.columns.len() == table.names.len() => {
                        return Self { row_width: row_width(rest, header.separator), ..header }
                            .checked();
                    }
                    Some(header)
                        if nearest
                            .as_ref()
                            .is_none_or(|other| header.columns.len() > other.columns.len()) =>
                    {
                        nearest = Some(header);
                    }
                    _ => {}
                }
            }
            offset += (end + if rest[end..].starts_with(b"\r\n") { 2 } else { 1 }).min(rest.len());
        }
        Err(nearest.map_or_else(
            || InputError::new(1, "the file is empty, and a table needs a header"),
            |header| header.incomplete(table, head),
        ))
    }

    fn read(table: &Table, text: &[u8], separator: u8, offset: usize, line: u64) -> Self {
        let mut cells = ByteRecord::new();
        // Reading from memory cannot fail.
        _ = super::delimited::parser(separator).from_reader(text).read_byte_record(&mut cells);
        let marks_column = cells.iter().position(|cell| cell == MARKS_COLUMN.as_bytes());
        let name = |cell: &[u8]| {
            String::from_utf8_lossy(
                cell.strip_prefix(b"'").filter(|_| marks_column.is_some()).unwrap_or(cell),
            )
            .into_owned()
        };
        let names: Vec<_> = cells.iter().map(name).collect();
        Self {
            columns: table.names.iter().filter_map(|name| column(&names, name)).collect(),
            is_padded: names.len() > 1 && names[1..].iter().all(|name| name.starts_with(' ')),
            row_width: 0,
            separator,
            offset,
            line,
            names,
            marks_column,
        }
    }

    fn checked(self) -> Result<Self, InputError> {
        match self.columns.iter().find_map(|(column, _)| self.repetition(*column)) {
            Some(repetition) => {
                Err(InputError::new(self.line, repetition + "; rename or remove one"))
            }
            None => Ok(self),
        }
    }

    /// Says so if another column has this one's name.
    pub(super) fn repetition(&self, column: usize) -> Option<String> {
        let name = self.names[column].trim();
        let other =
            (column + 1..self.names.len()).find(|&other| is_same_name(&self.names[other], name))?;
        Some(format!(
            "the column `{name}` is repeated, as columns {} and {}",
            column + 1,
            other + 1
        ))
        .filter(|_| !name.is_empty())
    }

    fn incomplete(&self, table: &Table, head: &[u8]) -> InputError {
        let missing = table.names.iter().filter(|name| column(&self.names, name).is_none());
        let missing: Vec<_> = missing.map(|name| format!("`{}`", name.text)).collect();
        let missing = missing.join(", ");
        // A row that has none of the names may be data, which messages leave out.
        let found = if self.columns.is_empty() {
            "the file needs a header row that names its columns".to_owned()
        } else {
            let names: Vec<_> =
                self.names.iter().take(30).map(|name| format!("{:.40}", name.trim())).collect();
            format!("this row has {}", names.join(", "))
        };
        let is_utf8 = head.utf8_chunks().count() == 1;
        let hint = if missing.is_ascii() || is_utf8 {
            ""
        } else {
            "; the file is not UTF-8, so save it as CSV UTF-8"
        };
        InputError::new(
            self.line,
            format_args!("no header has the column {missing}; {found}{hint}"),
        )
    }
}

/// `text` starts at the header.
fn row_width(text: &[u8], separator: u8) -> usize {
    let rows = super::delimited::parser(separator).from_reader(text).into_byte_records().flatten();
    let filled = rows.skip(1).filter(|cells| !cells.as_slice().trim_ascii().is_empty());
    filled.take(SAMPLE_ROWS).map(|cells| cells.len()).min().unwrap_or(0)
}

fn column(names: &[String], name: &Name) -> Option<(usize, Option<String>)> {
    name.readings().find_map(|(column, path)| {
        Some((names.iter().position(|name| is_same_name(name, column))?, path.map(str::to_owned)))
    })
}
