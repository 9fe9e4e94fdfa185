//! Finds the header of a CSV or TSV file or of a sheet, and with it the separator.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use csv::ByteRecord;

use super::spreadsheet::MARKS_COLUMN;
use super::{Name, Table, is_same_name};
use crate::input::{BOM, Format, InputError, workbook};

/// The header must start within this many lines.
const MAX_TITLE_LINES: usize = 100;
const SAMPLE_ROWS: usize = 20;
const NO_HEADER: &str = "add --no-header, and write its columns as {{1}}, {{2}}";

#[derive(Default)]
pub(super) struct Header {
    pub(super) separator: u8,
    /// Where it starts in the file.
    pub(super) offset: usize,
    pub(super) line: u64,
    pub(super) names: Vec<String>,
    /// For each name of the templates, its column and the path inside that. `{{*}}` has none.
    pub(super) columns: Vec<Option<(usize, Option<String>)>>,
    /// The column which says that apostrophes mark text, in a file that `--failed-out` wrote.
    pub(super) marks_column: Option<usize>,
    /// A space follows every separator, so it is not meant as part of the cells.
    pub(super) is_padded: bool,
    /// The fewest cells that any of the first rows has.
    pub(super) row_width: usize,
    /// The file has no header, so the names are the columns' numbers.
    pub(super) is_numbered: bool,
    /// The rows come from a workbook, where no cell can slip into another column.
    pub(super) is_sheet: bool,
}

impl Header {
    /// The first row of `head` that holds every column of the templates.
    pub(super) fn find(
        table: &Table,
        head: &[u8],
        format: Option<Format>,
    ) -> Result<Self, InputError> {
        let mut offset = if head.starts_with(BOM) { BOM.len() } else { 0 };
        let mut nearest = None::<Self>;
        let separators = separators(table, format);
        for line in (1..).take(MAX_TITLE_LINES) {
            let rest = &head[offset..];
            let end = memchr::memchr2(b'\r', b'\n', rest).unwrap_or(rest.len());
            let candidates = separators.iter().filter(|_| end > 0).map(|&separator| Self {
                offset,
                line,
                ..Self::read(table, rest, separator, format == Some(Format::Xlsx))
            });
            if let Some(mut header) =
                candidates.max_by_key(|header| (header.used().count(), header.names.len()))
            {
                if header.missing(table).next().is_none() && !header.is_title(rest, &separators) {
                    header.row_width = row_width(rest, header.separator);
                    return header.checked(table);
                } else if nearest
                    .as_ref()
                    .is_none_or(|other| header.used().count() > other.used().count())
                {
                    nearest = Some(header);
                }
            }
            offset += (end + if rest[end..].starts_with(b"\r\n") { 2 } else { 1 }).min(rest.len());
        }
        Err(nearest.map_or_else(
            || InputError::of_file(1, "the file is empty, and a table needs a header"),
            |header| header.incomplete(table, head),
        ))
    }

    /// Stands in for the header of a file that has none.
    pub(super) fn numbered(
        table: &Table,
        head: &[u8],
        format: Option<Format>,
    ) -> Result<Self, InputError> {
        let mut offset = if head.starts_with(BOM) { BOM.len() } else { 0 };
        let mut line = 1;
        let mut separators = separators(table, format);
        // Excel takes the separator from such a line.
        if let [b's', b'e', b'p', b'=', separator, end @ (b'\r' | b'\n'), rest @ ..] =
            &head[offset..]
        {
            offset =
                head.len() - rest.len() + usize::from(*end == b'\r' && rest.starts_with(b"\n"));
            line = 2;
            separators = vec![*separator];
        }
        let text = &head[offset..];
        let is_sheet = format == Some(Format::Xlsx);
        let (separator, mut width) = usual_shape(text, &separators)?;
        if is_sheet {
            // A sheet leaves out the empty cells at the end of a row.
            width = filled_rows(text, separator).map(|cells| cells.len()).max().unwrap_or(0);
        }
        if width == 0 {
            width = table.names.iter().filter_map(Name::position).max().unwrap_or(0);
        }
        let names = Vec::from_iter((1..=width).map(|number| number.to_string()));
        let rows = Vec::from_iter(filled_rows(text, separator).take(SAMPLE_ROWS));
        let is_padded = |cells: &&ByteRecord| {
            let mut filled = cells.iter().skip(1).filter(|cell| !cell.is_empty()).peekable();
            filled.peek().is_some() && filled.all(|cell| cell.starts_with(b" "))
        };
        let padded = rows.iter().filter(is_padded).count();
        let header = Self {
            columns: table.names.iter().map(|name| column(&names, name)).collect(),
            is_padded: !is_sheet && padded * 2 > rows.len(),
            line,
            is_numbered: true,
            separator,
            offset,
            names,
            is_sheet,
            ..Self::default()
        };
        if let Some(name) = header.missing(table).next() {
            let message = format_args!("there is no column `{}`; the rows have {width}", name.text);
            return Err(InputError::of_file(1, message));
        }
        Ok(header)
    }

    fn read(table: &Table, text: &[u8], separator: u8, is_sheet: bool) -> Self {
        let mut cells = ByteRecord::new();
        // Reading from memory cannot fail.
        _ = super::delimited::parser(separator).from_reader(text).read_byte_record(&mut cells);
        if is_sheet {
            workbook::restore_cells(&mut cells);
        }
        let marks_column = cells.iter().position(|cell| cell == MARKS_COLUMN.as_bytes());
        let name = |cell: &[u8]| {
            String::from_utf8_lossy(
                cell.strip_prefix(b"'").filter(|_| marks_column.is_some()).unwrap_or(cell),
            )
            .into_owned()
        };
        let names: Vec<_> = cells.iter().map(name).collect();
        Self {
            columns: table.names.iter().map(|name| column(&names, name)).collect(),
            is_padded: !is_sheet
                && names.len() > 1
                && names[1..].iter().all(|name| name.starts_with(' ')),
            separator,
            names,
            marks_column,
            is_sheet,
            ..Self::default()
        }
    }

    /// The columns that the templates name.
    pub(super) fn used(&self) -> impl Iterator<Item = usize> {
        self.columns.iter().flatten().map(|(column, _)| *column)
    }

    fn missing<'a>(&self, table: &'a Table) -> impl Iterator<Item = &'a Name> {
        let names = table.names.iter().zip(&self.columns);
        names
            .filter(|(name, column)| column.is_none() && !name.is_whole_row())
            .map(|(name, _)| name)
    }

    /// Whether this row is a title above the header. If the templates name no column, only its shape
    /// shows that.
    fn is_title(&self, text: &[u8], separators: &[u8]) -> bool {
        let named = self.names.iter().filter(|name| !name.trim().is_empty()).count();
        self.used().next().is_none()
            && (named == 0
                || text.starts_with(b"sep=")
                || usual_shape(text, separators).is_ok_and(|(separator, width)| {
                    width > 1 && (named == 1 || separator != self.separator)
                }))
    }

    fn checked(self, table: &Table) -> Result<Self, InputError> {
        let takes_all = self.columns.contains(&None);
        let repetition = if takes_all {
            self.first_repeated().and_then(|column| self.repetition(column))
        } else {
            self.used().find_map(|column| self.repetition(column))
        };
        let message = if self.is_data(table) && !table.has_earlier_rules {
            format!(
                "this row looks like data, and would be dropped as the header; if the file has none, {NO_HEADER}. If it is one, add `--lines {}-` too",
                self.line + 1
            )
        } else if let Some(repetition) = repetition {
            repetition + "; rename or remove one"
        } else if takes_all && self.names.iter().any(|name| name.contains('\u{fffd}')) {
            "the header is not UTF-8; save the file as CSV UTF-8".to_owned()
        } else {
            return Ok(self);
        };
        Err(InputError::of_file(self.line, message))
    }

    /// Whether this row may be data, because the templates could mean columns by number. `{{2026}}` is
    /// too large for that, and so is a name.
    fn is_data(&self, table: &Table) -> bool {
        let mut named = table.names.iter().filter(|name| !name.is_whole_row()).peekable();
        if named.peek().is_none() {
            let is_number = |name: &String| name.trim().parse().is_ok_and(f64::is_finite);
            return self.names.iter().any(is_number);
        }
        named.all(|name| name.position().is_some_and(|number| number <= self.names.len()))
    }

    fn first_repeated(&self) -> Option<usize> {
        let mut seen = BTreeMap::new();
        let mut named = self.names.iter().enumerate().filter(|(_, name)| !name.trim().is_empty());
        named.find_map(|(column, name)| seen.insert(name.trim().to_lowercase(), column))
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
        let missing: Vec<_> = self.missing(table).map(|name| format!("`{}`", name.text)).collect();
        let missing = missing.join(", ");
        let is_numbered = self.missing(table).all(|name| name.position().is_some());
        // A row that has none of the names may be data, which messages leave out.
        let found = if self.used().next().is_none() || is_numbered {
            format!("if the file has no row that names its columns, {NO_HEADER}")
        } else {
            let names: Vec<_> =
                self.names.iter().take(30).map(|name| format!("{:.40}", name.trim())).collect();
            format!("this row has {}", names.join(", "))
        };
        let is_utf8 = self.is_sheet || head.utf8_chunks().count() == 1;
        let hint = if missing.is_ascii() || is_utf8 {
            ""
        } else {
            "; the file is not UTF-8, so save it as CSV UTF-8"
        };
        let what = if missing.is_empty() {
            "no row reads as a header".to_owned()
        } else {
            format!("no header has the column {missing}")
        };
        InputError::of_file(self.line, format_args!("{what}; {found}{hint}"))
    }
}

/// The separators to try. The last one wins a tie.
fn separators(table: &Table, format: Option<Format>) -> Vec<u8> {
    match (format, table.layout.separator) {
        (Some(Format::Xlsx), _) => vec![b','],
        (_, Some(separator)) => vec![separator],
        (Some(Format::Tsv), _) => vec![b'|', b';', b',', b'\t'],
        _ => vec![b'|', b'\t', b';', b','],
    }
}

fn filled_rows(text: &[u8], separator: u8) -> impl Iterator<Item = ByteRecord> {
    let rows = super::delimited::parser(separator).from_reader(text).into_byte_records().flatten();
    rows.filter(|cells| !cells.as_slice().trim_ascii().is_empty())
}

/// The separator that cuts the most rows alike, and the number of their cells. The first row alone cannot
/// say, since it may be the one with a stray separator.
fn usual_shape(text: &[u8], separators: &[u8]) -> Result<(u8, usize), InputError> {
    let shape = |&separator: &u8| {
        let mut counts = BTreeMap::<usize, usize>::new();
        for cells in filled_rows(text, separator).take(MAX_TITLE_LINES) {
            *counts.entry(cells.len()).or_default() += 1;
        }
        // Of two widths that are as common, the smaller is safer: wider rows are then refused, and not misread.
        let usual = counts.into_iter().max_by_key(|&(width, rows)| (rows, Reverse(width)));
        let (width, rows) = usual.unwrap_or_default();
        // Values seldom hold tabs, so a tab needs no further proof.
        ((if width > 1 { rows } else { 0 }, width > 1 && separator == b'\t'), separator, width)
    };
    let mut shapes = Vec::from_iter(separators.iter().map(shape));
    shapes.sort_by_key(|(score, ..)| *score);
    match shapes[..] {
        [.., (second, other, _), (best, separator, _)] if best == second && best.0 > 0 => {
            let [one, other] = [separator, other].map(char::from);
            let message = format_args!(
                "both {one:?} and {other:?} could separate the cells; choose one, as in --separator '{other}'"
            );
            Err(InputError::of_file(1, message))
        }
        [.., (_, separator, width)] => Ok((separator, width)),
        [] => Ok((b',', 0)),
    }
}

/// `text` starts at the header.
fn row_width(text: &[u8], separator: u8) -> usize {
    let rows = filled_rows(text, separator).skip(1);
    rows.take(SAMPLE_ROWS).map(|cells| cells.len()).min().unwrap_or(0)
}

fn column(names: &[String], name: &Name) -> Option<(usize, Option<String>)> {
    name.readings().find_map(|(column, path)| {
        Some((names.iter().position(|name| is_same_name(name, column))?, path.map(str::to_owned)))
    })
}
