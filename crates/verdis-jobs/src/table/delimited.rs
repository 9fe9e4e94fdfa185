//! The rows of a CSV or TSV file, each with the line that it starts on.

use std::borrow::Cow;
use std::io::{self, Read};

use csv::ByteRecord;

use super::header::Header;
use super::{MAX_ROW_BYTES, is_same_name};
use crate::input::{BOM, InputError, Reach, unreadable, workbook};

const QUOTES: &str =
    "a quoted cell must end with a quote before its separator, and a quote inside it is doubled";

pub(super) fn parser(separator: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true);
    builder
}

pub(super) struct Delimited<R> {
    pub(super) header: Header,
    parser: csv::Reader<Recorder<R>>,
    pub(super) cells: ByteRecord,
    lines: LineCounter,
    /// Where the present row starts, counted from the header.
    row_start: u64,
    has_broken_quotes: bool,
}

impl<R: Read> Delimited<R> {
    /// `input` starts at the header.
    pub(super) fn new(header: Header, input: R) -> Result<Self, InputError> {
        let recorder = Recorder { input, kept: Vec::new(), kept_from: 0, row_start: 0 };
        let mut rows = Self {
            parser: parser(header.separator).buffer_capacity(64 << 10).from_reader(recorder),
            cells: ByteRecord::new(),
            lines: LineCounter { next: header.line, is_after_cr: false },
            header,
            row_start: 0,
            has_broken_quotes: false,
        };
        if !rows.header.is_numbered {
            rows.read().map_err(|error| InputError { reach: Reach::File, ..error })?;
        }
        Ok(rows)
    }

    /// Reads the next row that is not empty into `cells`, and returns its line.
    #[inline]
    pub(super) fn next(&mut self) -> Result<Option<u64>, InputError> {
        while let Some(line) = self.read()? {
            if !self.cells.as_slice().trim_ascii_start().is_empty()
                && !self.is_header_again(line)?
            {
                return self.check_width(line).map(|()| Some(line));
            }
        }
        Ok(None)
    }

    /// The cell of the present row, without the mark that `--failed-out` may have put before it.
    #[inline]
    pub(super) fn cell(&self, column: usize) -> Option<(&[u8], bool)> {
        let cell = self.cells.get(column)?;
        match cell {
            [b'\'', text @ ..] if self.header.marks_column.is_some() => Some((text, true)),
            _ => Some((cell, false)),
        }
    }

    /// As [`cell`](Self::cell), if it can be sent.
    #[inline]
    pub(super) fn text(&self, column: usize) -> Result<(&str, bool), Cow<'static, str>> {
        let (cell, is_marked) = match self.cell(column) {
            Some(cell) => cell,
            None if self.header.is_sheet => return Ok(("", false)),
            None => return Err("is missing, as the row is too short".into()),
        };
        let text = str::from_utf8(cell).map_err(|_| {
            let fault = workbook::fault(cell).filter(|_| self.header.is_sheet);
            fault.unwrap_or("is not UTF-8; save the file as CSV UTF-8")
        })?;
        if self.header.is_padded && text.starts_with(' ') && !text.trim().is_empty() {
            return Err(
                "starts with a space, which would be sent; remove the spaces after the separators"
                    .into(),
            );
        }
        Ok((text, is_marked))
    }

    /// Where the present row starts in the file.
    pub(super) fn row_offset(&self) -> u64 {
        self.header.offset as u64 + self.row_start
    }

    /// The present row as it was written, if its quotes are broken.
    pub(super) fn broken_row(&self) -> Option<&[u8]> {
        let Recorder { kept, kept_from, row_start: end, .. } = self.parser.get_ref();
        let start = self.row_start.checked_sub(*kept_from).filter(|_| self.has_broken_quotes)?;
        Some(kept.get(start as usize..(end - kept_from) as usize)?.trim_ascii_end())
    }

    fn read(&mut self) -> Result<Option<u64>, InputError> {
        let result = self.parser.read_byte_record(&mut self.cells);
        let end = self.parser.position().byte();
        let written = self.parser.get_mut().take_row(end);
        let blank = written.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        let (blank, written) = written.split_at(blank);
        let line = self.lines.pass(blank);
        self.row_start = end - written.len() as u64;
        self.has_broken_quotes = false;
        match result.map_err(csv::Error::into_kind) {
            Ok(true) => {}
            Ok(false) => return Ok(None),
            Err(csv::ErrorKind::Io(error)) if error.kind() != io::ErrorKind::FileTooLarge => {
                return Err(InputError::of_file(line, unreadable(error)));
            }
            Err(_) => {
                let message = "the row is longer than 16 MiB; a quote in it may never be closed";
                return Err(InputError::of_rest(line, message));
            }
        }
        if !written.contains(&b'"') {
            self.lines.pass(&written[written.len().saturating_sub(2)..]);
            return Ok(Some(line));
        }
        let last = self.lines.pass(written.trim_ascii_end());
        self.lines.pass(&written[written.trim_ascii_end().len()..]);
        if self.header.is_sheet {
            workbook::restore_cells(&mut self.cells);
        }
        if has_sound_quotes(written, self.header.separator) {
            return Ok(Some(line));
        }
        self.has_broken_quotes = true;
        // If it has swallowed later lines, the next row may start in the middle of a value.
        let reach = if last > line { Reach::Rest } else { Reach::Line };
        Err(InputError { line, message: QUOTES.to_owned(), reach })
    }

    /// Files that were joined end to end have their header more than once.
    #[inline]
    fn is_header_again(&self, line: u64) -> Result<bool, InputError> {
        let Header { names, is_numbered: false, .. } = &self.header else { return Ok(false) };
        let first_column = self.header.used().next().unwrap_or(0);
        let is_name = |cell: &[u8], name: &String| {
            let cell = cell.strip_prefix(BOM).unwrap_or(cell).trim_ascii();
            let name = name.trim_ascii();
            !cell.is_empty() && cell.eq_ignore_ascii_case(name.as_bytes())
        };
        let first = self.cells.get(first_column).unwrap_or_default();
        if !names.iter().any(|name| is_name(first, name))
            || !self
                .header
                .used()
                .all(|column| self.cells.iter().any(|cell| is_name(cell, &names[column])))
        {
            return Ok(false);
        }
        let texts = self
            .cells
            .iter()
            .map(|cell| String::from_utf8_lossy(cell.strip_prefix(BOM).unwrap_or(cell)));
        let is_same = self.cells.len() == names.len()
            && texts.zip(names).all(|(text, name)| is_same_name(&text, name));
        let has_one_name = names.iter().filter(|name| !name.trim().is_empty()).count() == 1;
        let message = format_args!(
            "this row reads as a header, and so does line {}; remove one, or send each part as a file of its own",
            self.header.line
        );
        match (is_same, has_one_name) {
            (true, false) => Ok(true),
            (true, true) => Err(InputError::of_line(line, message)),
            // One name alone can well be a value.
            (false, false)
                if self.header.used().count() <= 1 && is_name(first, &names[first_column]) =>
            {
                Ok(false)
            }
            (false, _) => Err(InputError::of_rest(line, message)),
        }
    }

    /// A separator inside a value moves the later cells into the wrong columns.
    #[inline]
    pub(super) fn is_too_wide(&self) -> bool {
        let cells = self.cells.len();
        let columns = self.header.names.len();
        let mut surplus = (columns..cells)
            .chain(self.header.marks_column)
            .filter_map(|column| self.cells.get(column));
        // Some programs end every row with a separator.
        let fits = (cells <= columns || cells == self.header.row_width)
            && surplus.all(|cell| cell.trim_ascii().is_empty());
        !fits && !self.header.is_sheet
    }

    fn check_width(&self, line: u64) -> Result<(), InputError> {
        if !self.is_too_wide() {
            return Ok(());
        }
        let usual =
            if self.header.is_numbered { "most rows have" } else { "the header has columns" };
        let message = format_args!(
            "the row has more cells than {usual}; put quotes around a value that holds {:?}",
            char::from(self.header.separator)
        );
        Err(InputError::of_line(line, message))
    }
}

/// The parser takes any quotes, and would drop or misplace those that break the rules.
fn has_sound_quotes(mut row: &[u8], separator: u8) -> bool {
    loop {
        if let [b'"', rest @ ..] = row {
            row = rest;
            loop {
                let Some(quote) = memchr::memchr(b'"', row) else { return false };
                row = &row[quote + 1..];
                match row {
                    [b'"', rest @ ..] => row = rest,
                    [] | [b'\r' | b'\n', ..] => return true,
                    [next, ..] if *next == separator => break,
                    _ => return false,
                }
            }
        }
        let Some(end) = memchr::memchr(separator, row) else { return true };
        row = &row[end + 1..];
    }
}

/// Counts lines as an editor does. The parser's own count leaves out empty lines before a row, and CR.
struct LineCounter {
    next: u64,
    is_after_cr: bool,
}

impl LineCounter {
    /// Returns the line that follows `text`.
    #[inline]
    fn pass(&mut self, text: &[u8]) -> u64 {
        for &byte in text {
            self.next += u64::from(byte == b'\r' || (byte == b'\n' && !self.is_after_cr));
            self.is_after_cr = byte == b'\r';
        }
        self.next
    }
}

/// Keeps what the parser has read of the present row, as it was written.
struct Recorder<R> {
    input: R,
    kept: Vec<u8>,
    /// Where `kept` and the present row start in the input.
    kept_from: u64,
    row_start: u64,
}

impl<R> Recorder<R> {
    #[inline]
    fn take_row(&mut self, end: u64) -> &[u8] {
        let start = std::mem::replace(&mut self.row_start, end);
        &self.kept[(start - self.kept_from) as usize..(end - self.kept_from) as usize]
    }
}

impl<R: Read> Read for Recorder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.kept.drain(..(self.row_start - self.kept_from) as usize);
        self.kept_from = self.row_start;
        if self.kept.len() > MAX_ROW_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let len = self.input.read(buffer)?;
        self.kept.extend_from_slice(&buffer[..len]);
        Ok(len)
    }
}
