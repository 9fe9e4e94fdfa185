//! Reads a table row by row, checks the cells that the templates need, and fills the templates.

use std::io::{BufRead, Chain, Cursor, Read};

use super::delimited::Delimited;
use super::doubtful::DoubtfulRows;
use super::filled::FilledRow;
use super::header::Header;
use super::objects::{Members, Objects};
use super::values::Values;
use super::{RepeatedIds, Table, array, spreadsheet};
use crate::input::{BOM, BadLines, Format, InputError, LineMask, LineSet, kind, unreadable};

/// The header must lie within this much of the file.
const HEAD_BYTES: u64 = 256 << 10;
/// Fewer long numbers than this can all end in zeros by chance.
const TELLING_NUMBERS: u64 = 5;

type Rewound<R> = Chain<Cursor<Vec<u8>>, R>;

pub(super) enum RowSource<R> {
    Delimited(Box<Delimited<Rewound<R>>>),
    Objects(Objects<Rewound<R>>),
}

pub struct TableReader<'a, R> {
    table: &'a Table,
    pub(super) rows: RowSource<R>,
    values: Values,
    row: FilledRow,
    /// It is kept only while the file is checked, so that sending pays for none of it.
    findings: Option<Findings>,
}

/// What a check gathers from the rows that can be read.
#[derive(Default)]
pub struct Findings {
    pub(crate) ids: Option<RepeatedIds>,
    /// The rows of which the server would refuse a command.
    pub(crate) refused: BadLines,
    /// The id and the first key of the first of them.
    pub(crate) first_refused: Option<(String, Vec<u8>)>,
    /// The values that are sent as empty.
    pub empty_values: u64,
    /// The commands that an empty array leaves with nothing to do.
    pub idle_commands: u64,
    /// What is odd about the table, and does not keep it from being sent.
    pub warnings: Vec<InputError>,
    long_numbers: Vec<LongNumbers>,
    doubtful: Option<DoubtfulRows>,
}

/// The numbers in one column that are too long for a spreadsheet.
#[derive(Clone, Default)]
struct LongNumbers {
    first_line: u64,
    with_zeros: u64,
    others: u64,
}

impl<'a, R: BufRead> TableReader<'a, R> {
    /// Reads as far as the header. Without a `format`, a first `{` or `[` means JSON.
    pub fn new(table: &'a Table, mut input: R, format: Option<Format>) -> Result<Self, InputError> {
        let mut head = Vec::new();
        let read = input.by_ref().take(HEAD_BYTES).read_to_end(&mut head);
        read.map_err(|error| InputError::of_file(1, unreadable(error)))?;
        if let Some(kind) = kind::binary(&head).filter(|_| format != Some(Format::Xlsx)) {
            return Err(InputError::of_file(1, kind));
        }
        let first = head.strip_prefix(BOM).unwrap_or(&head).trim_ascii_start();
        let is_array = array::starts(first, table.layout.has_no_header);
        let header = match (format, first) {
            (Some(Format::Text | Format::Resp), _) => {
                let message = "--command needs a table: CSV, TSV, XLSX, or JSON objects";
                return Err(InputError::of_file(1, message));
            }
            (Some(Format::Jsonl), _) => None,
            (None, _) if is_array => None,
            _ if table.layout.has_no_header => Some(Header::numbered(table, &head, format)?),
            (None, [b'{', ..]) => None,
            (None, [b'[', ..]) => {
                Header::find(table, &head, format).ok().filter(|header| header.names.len() > 1)
            }
            _ => Some(Header::find(table, &head, format)?),
        };
        let mut head = Cursor::new(head);
        head.set_position(header.as_ref().map_or(0, |header| header.offset as u64));
        let rows = match header {
            Some(header) => {
                RowSource::Delimited(Box::new(Delimited::new(header, head.chain(input))?))
            }
            None => RowSource::Objects(Objects::new(head.chain(input), is_array)),
        };
        Ok(Self {
            table,
            rows,
            values: Values::new(table),
            row: FilledRow::default(),
            findings: None,
        })
    }

    /// The same whether the user has named the format or not.
    pub fn format(&self) -> Format {
        match &self.rows {
            RowSource::Delimited(rows) if rows.header.is_sheet => Format::Xlsx,
            RowSource::Delimited(rows) if rows.header.separator == b'\t' => Format::Tsv,
            RowSource::Delimited(_) => Format::Csv,
            RowSource::Objects(_) => Format::Jsonl,
        }
    }

    #[expect(clippy::should_implement_trait, reason = "the row borrows from the reader")]
    pub fn next(&mut self) -> Result<Option<&FilledRow>, InputError> {
        self.read(&LineMask::default(), false)
    }

    /// As [`next`](Self::next), for a caller that leaves out the `skipped` rows. After the check the cells
    /// are not validated again, so `skipped` must then hold every bad row.
    pub(crate) fn next_except(
        &mut self,
        skipped: &LineMask,
    ) -> Result<Option<&FilledRow>, InputError> {
        self.read(skipped, self.findings.is_none())
    }

    fn read(
        &mut self,
        skipped: &LineMask,
        is_checked: bool,
    ) -> Result<Option<&FilledRow>, InputError> {
        let table = self.table;
        let values = &mut self.values;
        let (ids, doubtful) = match &mut self.findings {
            Some(findings) => (findings.ids.as_ref(), findings.doubtful.as_mut()),
            None => (None, None),
        };
        let (line, digest) = match &mut self.rows {
            RowSource::Delimited(rows) => {
                let Some(line) = rows.next()? else { return Ok(None) };
                if let Some(doubtful) = doubtful {
                    doubtful.see(table, rows, line);
                    if skipped.contains(line) {
                        doubtful.pass();
                    }
                }
                values.read_cells(table, rows, line, is_checked)?;
                (line, ids.map(|ids| ids.digest(rows.cells.iter())))
            }
            RowSource::Objects(rows) => {
                let is_array = rows.is_array();
                let Some((line, text)) = rows.next()? else { return Ok(None) };
                let members = match Members::numbered(text, table.layout.has_no_header) {
                    Some(members) => members,
                    None if is_array => Members::parse_element(line, text)?,
                    None => Members::parse(line, text)?,
                };
                values.read_members(table, &members, line)?;
                (line, ids.map(|ids| ids.digest([text].into_iter())))
            }
        };
        self.row.fill(line, table, values);
        if let Some(findings) = self.findings.as_mut().filter(|_| !skipped.contains(line)) {
            findings.add(table, &self.row, values, digest);
            if let (Some(doubtful), RowSource::Delimited(rows)) =
                (&mut findings.doubtful, &self.rows)
                && !findings.refused.skipped.contains(line)
                && let Some(fault) = doubtful.add(table, rows, &self.row)
            {
                findings.refused.add(line, fault);
            }
        }
        Ok(Some(&self.row))
    }

    /// Starts to gather what only a check needs. Only the lines of `selection` are to be sent.
    pub(crate) fn begin_check(&mut self, selection: Option<&LineSet>) {
        let bad_lines = || BadLines::new(selection.cloned());
        let doubtful = match &self.rows {
            RowSource::Delimited(rows) if !self.table.has_earlier_rules => {
                Some(DoubtfulRows::new(rows.header.separator, bad_lines()))
            }
            _ => None,
        };
        self.findings = Some(Findings {
            ids: self.table.has_ids().then(RepeatedIds::new),
            long_numbers: vec![LongNumbers::default(); self.table.names.len()],
            refused: bad_lines(),
            doubtful,
            ..Findings::default()
        });
    }

    pub(crate) fn end_check(self) -> Findings {
        let mut findings = self.findings.unwrap_or_default();
        if let Some(doubtful) = findings.doubtful.take() {
            doubtful.finish(&mut findings.refused);
        }
        if let RowSource::Delimited(rows) = &self.rows
            && let header = &rows.header
            && let Some(text) =
                (0..header.names.len().min(1000)).find_map(|at| header.repetition(at))
        {
            findings
                .warnings
                .push(InputError::of_line(header.line, text + "; no template uses it"));
        }
        for (name, numbers) in self.table.names.iter().zip(&findings.long_numbers) {
            if numbers.with_zeros >= TELLING_NUMBERS && numbers.others == 0 {
                let complaint = "has only zeros after its 15th digit, here and in every row; a spreadsheet may have rounded it";
                findings.warnings.push(name.refuse(numbers.first_line, complaint));
            }
        }
        findings
    }
}

impl Findings {
    #[inline]
    fn add(&mut self, table: &Table, row: &FilledRow, values: &Values, digest: Option<u64>) {
        if let Some((ids, digest)) = self.ids.as_mut().zip(digest) {
            ids.add(&row.id, row.line, digest);
        }
        for (place, numbers) in self.long_numbers.iter_mut().enumerate() {
            if table.names[place].identifies {
                numbers.add(row.line, values.get(place));
            }
        }
        if !table.has_earlier_rules
            && let Some(fault) = row.fault(table, values)
        {
            self.refused.add(row.line, fault);
            if self.first_refused.is_none() {
                let key = row.commands().flatten().nth(1).unwrap_or_default();
                self.first_refused = row.id().map(|id| (id.to_owned(), key.to_vec()));
            }
        } else if self.refused.is_selected(row.line) {
            self.empty_values += values.empty;
            self.idle_commands += (table.commands.len() - row.commands().len()) as u64;
        }
    }
}

impl LongNumbers {
    #[inline]
    fn add(&mut self, line: u64, value: &[u8]) {
        match spreadsheet::ends_in_zeros(value) {
            Some(true) if self.with_zeros == 0 => (self.first_line, self.with_zeros) = (line, 1),
            Some(true) => self.with_zeros += 1,
            Some(false) => self.others += 1,
            None => {}
        }
    }
}
