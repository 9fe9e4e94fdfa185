//! Reads a table row by row, checks the cells that the templates need, and fills the templates.

use std::borrow::Cow;
use std::convert::Infallible;
use std::io::{BufRead, Chain, Cursor, Read};
use std::ops::Range;

use super::delimited::Delimited;
use super::header::Header;
use super::objects::{Members, Objects};
use super::{Name, RepeatedIds, Table, spreadsheet};
use crate::run::input::{BOM, Format, InputError, Reach, kind, unreadable};
use crate::run::line_mask::LineMask;
use verdis::internal::json_path;

/// The header must lie within this much of the file.
const HEAD_BYTES: u64 = 256 << 10;
/// Fewer long numbers than this can all end in zeros by chance.
const TELLING_NUMBERS: u64 = 5;

type Rewound<R> = Chain<Cursor<Vec<u8>>, R>;

pub(super) enum Rows<R> {
    Delimited(Box<Delimited<Rewound<R>>>),
    Objects(Objects<Rewound<R>>),
}

pub struct TableReader<'a, R> {
    table: &'a Table,
    pub(super) rows: Rows<R>,
    values: Pieces,
    row: FilledRow,
    /// These two are kept only while the file is checked.
    ids: Option<RepeatedIds>,
    long_numbers: Vec<LongNumbers>,
}

/// A row's commands and id. Its buffers are reused for the next.
#[derive(Debug, Default)]
pub struct FilledRow {
    pub line: u64,
    arguments: Pieces,
    /// Which of the arguments each command has.
    commands: Vec<Range<usize>>,
    id: Vec<u8>,
}

/// Byte strings in one buffer.
#[derive(Debug, Default)]
struct Pieces {
    bytes: Vec<u8>,
    spans: Vec<Range<usize>>,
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
        input
            .by_ref()
            .take(HEAD_BYTES)
            .read_to_end(&mut head)
            .map_err(|error| InputError::new(1, unreadable(error)))?;
        if let Some(kind) = kind::binary(&head) {
            return Err(InputError::new(1, kind));
        }
        let first = head.strip_prefix(BOM).unwrap_or(&head).trim_ascii_start();
        let separator = if format == Some(Format::Tsv) { b'\t' } else { b',' };
        let header = match (format, first) {
            (Some(Format::Text | Format::Resp), _) => {
                return Err(InputError::new(
                    1,
                    "--command needs a table: CSV, TSV or JSON Lines of objects",
                ));
            }
            (Some(Format::Jsonl), _) | (None, [b'{', ..]) => None,
            (None, [b'[', ..]) => {
                Header::find(table, &head, separator).ok().filter(|header| header.names.len() > 1)
            }
            _ => Some(Header::find(table, &head, separator)?),
        };
        let mut head = Cursor::new(head);
        head.set_position(header.as_ref().map_or(0, |header| header.offset as u64));
        let rows = match header {
            Some(header) => Rows::Delimited(Box::new(Delimited::new(header, head.chain(input))?)),
            None => Rows::Objects(Objects::new(head.chain(input))),
        };
        let mut row = FilledRow::default();
        for (template, _) in &table.commands {
            let start = row.commands.last().map_or(0, |command| command.end);
            row.commands.push(start..start + template.arguments().len());
        }
        Ok(Self {
            table,
            rows,
            values: Pieces::default(),
            row,
            ids: None,
            long_numbers: Vec::new(),
        })
    }

    /// The same whether the user has named the format or not.
    pub fn format(&self) -> Format {
        match &self.rows {
            Rows::Delimited(rows) if rows.header.separator == b'\t' => Format::Tsv,
            Rows::Delimited(_) => Format::Csv,
            Rows::Objects(_) => Format::Jsonl,
        }
    }

    #[expect(clippy::should_implement_trait, reason = "the row borrows from the reader")]
    pub fn next(&mut self) -> Result<Option<&FilledRow>, InputError> {
        self.next_except(&LineMask::default())
    }

    /// As [`next`](Self::next). The ids of the `skipped` rows are not compared with the others.
    pub(in crate::run) fn next_except(
        &mut self,
        skipped: &LineMask,
    ) -> Result<Option<&FilledRow>, InputError> {
        let (table, values) = (self.table, &mut self.values);
        values.clear();
        let ids = self.ids.as_mut();
        let (line, digest) = match &mut self.rows {
            Rows::Delimited(rows) => {
                let Some(line) = rows.next()? else { return Ok(None) };
                for (name, (column, path)) in table.names.iter().zip(&rows.header.columns) {
                    let taken = take_cell(rows, name, *column, path.as_deref(), values);
                    taken.map_err(|complaint| name.refuse(line, &complaint))?;
                }
                (line, ids.map(|ids| ids.digest(rows.cells.iter())))
            }
            Rows::Objects(rows) => {
                let Some((line, text)) = rows.next()? else { return Ok(None) };
                let members = Members::parse(line, text)?;
                for name in &table.names {
                    take_member(&members, name, values)
                        .map_err(|complaint| name.refuse(line, &complaint))?;
                }
                (line, ids.map(|ids| ids.digest([text].into_iter())))
            }
        };
        self.row.fill(line, table, values);
        if let Some((ids, digest)) =
            self.ids.as_mut().zip(digest).filter(|_| !skipped.contains(line))
        {
            ids.add(&self.row.id, line, digest);
        }
        for (place, numbers) in self.long_numbers.iter_mut().enumerate() {
            if table.names[place].identifies {
                numbers.add(line, values.get(place));
            }
        }
        Ok(Some(&self.row))
    }

    /// Starts to gather what only all rows together can show.
    pub(in crate::run) fn begin_check(&mut self) {
        self.ids = self.table.has_ids().then(RepeatedIds::new);
        self.long_numbers = vec![LongNumbers::default(); self.table.names.len()];
    }

    /// The ids that were read, and warnings.
    pub(in crate::run) fn end_check(self) -> (Option<RepeatedIds>, Vec<InputError>) {
        let mut warnings = Vec::new();
        if let Rows::Delimited(rows) = &self.rows {
            let repetition = (0..rows.header.names.len().min(1000))
                .find_map(|column| rows.header.repetition(column));
            warnings.extend(
                repetition
                    .map(|text| InputError::new(rows.header.line, text + "; no template uses it")),
            );
        }
        for (name, numbers) in self.table.names.iter().zip(self.long_numbers) {
            if numbers.with_zeros >= TELLING_NUMBERS && numbers.others == 0 {
                let complaint = "has only zeros after its 15th digit, here and in every row; a spreadsheet may have rounded it";
                warnings.push(name.refuse(numbers.first_line, complaint));
            }
        }
        (self.ids, warnings)
    }
}

#[inline]
fn take_cell<R: Read>(
    rows: &Delimited<R>,
    name: &Name,
    column: usize,
    path: Option<&str>,
    values: &mut Pieces,
) -> Result<(), Cow<'static, str>> {
    let (cell, is_marked) = rows.cell(column).ok_or("is missing, as the row is too short")?;
    let text = str::from_utf8(cell).map_err(|_| "is not UTF-8; save the file as CSV UTF-8")?;
    if rows.header.is_padded && text.starts_with(' ') && !text.trim().is_empty() {
        return Err(
            "starts with a space, which would be sent; remove the spaces after the separators"
                .into(),
        );
    }
    take(text, path, name.identifies && !is_marked, values)
}

fn take_member(
    members: &Members<'_>,
    name: &Name,
    values: &mut Pieces,
) -> Result<(), Cow<'static, str>> {
    for (member, path) in name.readings() {
        if let Some(text) = members.get(member)? {
            return take(&text, path, name.identifies, values);
        }
    }
    Err("is missing".into())
}

/// Adds the value in `text` to `values`, or says what is wrong with it.
#[inline]
fn take(
    text: &str,
    path: Option<&str>,
    identifies: bool,
    values: &mut Pieces,
) -> Result<(), Cow<'static, str>> {
    let value = match path.filter(|_| !text.is_empty()) {
        None => text.into(),
        Some(path) => json_path(text, path.as_bytes())
            .map_err(|_| "is a path into a cell that holds no JSON")?
            .ok_or("is missing")?,
    };
    let trimmed = value.trim();
    if trimmed.is_empty() {
        return Err("is empty".into());
    } else if identifies && trimmed.len() < value.len() {
        return Err("has a space before or after it, which would make it another key or id".into());
    } else if identifies && (value.starts_with(is_invisible) || value.ends_with(is_invisible)) {
        return Err(
            "starts or ends with an invisible character, which would make it another key or id"
                .into(),
        );
    } else if identifies && let Some(look) = spreadsheet::rewritten(&value) {
        return Err(format!(
            "is {value:.40}, which looks like {look}; export the column again as text"
        )
        .into());
    }
    values.push(|bytes| bytes.extend_from_slice(value.as_bytes()));
    Ok(())
}

/// A control character, a BOM or a space without width, as exports and pasted text can leave.
fn is_invisible(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{feff}' | '\u{200b}')
}

impl Name {
    fn refuse(&self, line: u64, complaint: &str) -> InputError {
        InputError::reaching(Reach::Line, line, format_args!("`{}` {complaint}", self.text))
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

impl FilledRow {
    /// The arguments of each command.
    pub fn commands(&self) -> impl ExactSizeIterator<Item = impl ExactSizeIterator<Item = &[u8]>> {
        self.commands.iter().map(|places| places.clone().map(|place| self.arguments.get(place)))
    }

    pub fn id(&self) -> Option<&str> {
        str::from_utf8(&self.id).ok().filter(|id| !id.is_empty())
    }

    /// The bytes of all its arguments.
    pub(in crate::run) fn len(&self) -> usize {
        self.arguments.bytes.len()
    }

    #[inline]
    fn fill(&mut self, line: u64, table: &Table, values: &Pieces) {
        let value = |places: &[usize], name: usize| Ok::<_, Infallible>(values.get(places[name]));
        self.line = line;
        self.arguments.clear();
        self.id.clear();
        for (template, places) in &table.commands {
            for argument in template.arguments() {
                self.arguments.push(|bytes| _ = argument.fill(bytes, |name| value(places, name)));
            }
        }
        if let Some((template, places)) = &table.id {
            let Ok(()) = template.fill(&mut self.id, |name| value(places, name));
        }
    }
}

impl Pieces {
    fn clear(&mut self) {
        self.bytes.clear();
        self.spans.clear();
    }

    #[inline]
    fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        write(&mut self.bytes);
        self.spans.push(start..self.bytes.len());
    }

    #[inline]
    fn get(&self, place: usize) -> &[u8] {
        &self.bytes[self.spans[place].clone()]
    }
}
