//! Reads command files: redis-cli's text syntax, raw RESP and JSON Lines.

mod aof;
mod bad_lines;
mod jsonl;
pub(super) mod kind;
mod line_mask;
mod line_set;
mod resp;
mod source;
#[cfg(test)]
mod tests;
mod text;
mod unchanged;
pub(super) mod workbook;

use std::fmt::Display;
use std::io::BufRead;
use std::ops::Range;
use std::path::Path;

pub use bad_lines::BadLines;
pub use line_mask::LineMask;
pub use line_set::LineSet;
pub use source::{Login, Source};
pub(super) use text::LONE_CR;
pub use text::quote;

/// The server's own limit for one argument.
const MAX_ARGUMENT_BYTES: usize = 512 << 20;
const MAX_COMMAND_BYTES: usize = MAX_ARGUMENT_BYTES + (1 << 20);
const MAX_ARGUMENTS: usize = 1 << 22;
/// From this size on, memory is asked for in a way that can be refused, and is given back early.
pub(super) const LARGE_BYTES: usize = 4 << 20;
const LONG_LINE: &str = "the line is longer than 513 MiB; split the command";
pub(super) const BOM: &[u8] = b"\xef\xbb\xbf";

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// One command per line, quoted as for redis-cli.
    Text,
    /// The wire format, as `redis-cli --pipe` takes it.
    Resp,
    /// One JSON array or `{"op": ..., "command": [...]}` per line.
    Jsonl,
    /// A table whose cells a comma or the like separates.
    Csv,
    /// The same, with tabs where the header does not show the separator.
    Tsv,
    /// A sheet of a workbook.
    Xlsx,
}

impl Format {
    /// `.txt` says nothing: RESP files are often called that.
    pub fn of_extension(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "resp" | "aof" => Some(Self::Resp),
            "jsonl" | "ndjson" | "json" => Some(Self::Jsonl),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InputError {
    pub line: u64,
    pub message: String,
    pub reach: Reach,
}

/// How much of the file an error makes unusable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Reading can go on with the next line.
    Line,
    /// Nothing tells where the next command or row starts.
    Rest,
    File,
}

impl InputError {
    pub(crate) fn of_line(line: u64, message: impl Display) -> Self {
        Self { line, message: message.to_string(), reach: Reach::Line }
    }

    pub(crate) fn of_rest(line: u64, message: impl Display) -> Self {
        Self { line, message: message.to_string(), reach: Reach::Rest }
    }

    pub(crate) fn of_file(line: u64, message: impl Display) -> Self {
        Self { line, message: message.to_string(), reach: Reach::File }
    }
}

/// One command. Its buffers are reused for the next.
#[derive(Debug, Default)]
pub struct ParsedCommand {
    /// In a RESP file, the command's number.
    pub line: u64,
    pub op: Option<String>,
    data: Vec<u8>,
    spans: Vec<Range<usize>>,
    /// A lack of memory is no fault of the line, so the line must not be skipped as bad.
    is_out_of_memory: bool,
}

impl ParsedCommand {
    pub fn arguments(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.spans.iter().map(|span| &self.data[span.clone()])
    }

    pub(crate) fn is(&self, name: &str) -> bool {
        self.arguments().next().is_some_and(|first| first.eq_ignore_ascii_case(name.as_bytes()))
    }

    /// Makes room for `bytes` more, with little to spare if that is much.
    fn reserve(&mut self, bytes: usize) -> Result<(), String> {
        let needed = self.data.len() + bytes;
        let data = &mut self.data;
        if needed >= LARGE_BYTES && needed > data.capacity() {
            data.try_reserve_exact(bytes + LARGE_BYTES).map_err(|_| self.lack_memory(needed))?;
        }
        Ok(())
    }

    fn lack_memory(&mut self, bytes: usize) -> String {
        self.is_out_of_memory = true;
        out_of_memory(bytes)
    }

    fn push(&mut self, span: Range<usize>) -> Result<(), String> {
        if span.len() > MAX_ARGUMENT_BYTES || self.spans.len() >= MAX_ARGUMENTS {
            return Err("a command may have 4,194,304 arguments and 512 MiB; split it".to_owned());
        }
        self.spans.push(span);
        Ok(())
    }
}

pub struct Reader<R> {
    input: R,
    /// Until the first command, `None` if nothing has named it.
    pub format: Option<Format>,
    lines: u64,
    /// The lines that the last command took after its first.
    further_lines: u64,
    commands: u64,
    offset: u64,
    record: ParsedCommand,
    /// How much of the file an error would make unusable, if it happened now.
    reach: Reach,
    /// If set, the last command's first line as it was written.
    pub(super) written: Option<Vec<u8>>,
    /// The quote of a value that an earlier line left open. A comment that ends with it is an error, since
    /// it may be the end of that value.
    pub(super) awaited_quote: Option<u8>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R, format: Option<Format>) -> Self {
        Self {
            input,
            format,
            lines: 0,
            further_lines: 0,
            commands: 0,
            offset: 0,
            record: ParsedCommand::default(),
            reach: Reach::File,
            written: None,
            awaited_quote: None,
        }
    }

    #[expect(clippy::should_implement_trait, reason = "the record borrows from the reader")]
    pub fn next(&mut self) -> Result<Option<&ParsedCommand>, InputError> {
        let result = self.read();
        let line = if self.format == Some(Format::Resp) { self.commands + 1 } else { self.lines };
        self.lines += std::mem::take(&mut self.further_lines);
        self.commands += 1;
        self.record.line = line;
        let reach = if self.record.is_out_of_memory { Reach::File } else { self.reach };
        let has_command = result.map_err(|message| InputError { line, message, reach })?;
        Ok(has_command.then_some(&self.record))
    }

    pub(super) fn free_large_buffer(&mut self) {
        if self.record.data.capacity() >= LARGE_BYTES {
            self.record = ParsedCommand::default();
        }
    }

    fn read(&mut self) -> Result<bool, String> {
        self.record.op = None;
        self.record.spans.clear();
        self.free_large_buffer();
        loop {
            self.record.data.clear();
            if self.format == Some(Format::Resp) && self.read_buffered_array() {
                return Ok(true);
            }
            let start = self.offset;
            self.lines += 1;
            self.reach = Reach::File;
            if self.read_line()? == 0 {
                return Ok(false);
            }
            let line = self.record.data.as_slice();
            if start == 0
                && matches!(line, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..])
            {
                return Err(kind::UTF_16.to_owned());
            }
            // Files that were joined end to end have a BOM in the middle.
            let content = line.strip_prefix(BOM).unwrap_or(line).trim_ascii_start();
            let from = line.len() - content.len();
            self.reach = Reach::Line;
            if let Some(written) = &mut self.written {
                keep_ends(content.trim_ascii_end(), written);
            }
            let first = match content.trim_ascii_end() {
                // DOS tools end a file with Ctrl-Z.
                [] | [0x1a] => continue,
                comment @ [b'#', ..] if comment.contains(&b'\r') => {
                    return Err(text::LONE_CR.to_owned());
                }
                comment @ [b'#', ..] => {
                    if self.awaited_quote.is_some_and(|quote| comment.ends_with(&[quote])) {
                        return Err("a comment ends with a quote".to_owned());
                    }
                    continue;
                }
                [first, ..] => *first,
            };
            let by_first_byte = match first {
                b'*' => Format::Resp,
                b'[' | b'{' => Format::Jsonl,
                _ => Format::Text,
            };
            match (*self.format.get_or_insert(by_first_byte), first) {
                (Format::Jsonl, _) => jsonl::parse(&mut self.record, from)?,
                (Format::Resp, b'*' | b'$') => self.read_array(from, start)?,
                // The server takes RESP after a line of text too. Read as text, its values would run.
                (Format::Text, b'*' | b'$') => {
                    self.read_array(from, start)?;
                    self.further_lines =
                        memchr::memchr_iter(b'\n', &self.record.data).count() as u64 - 1;
                }
                _ => text::split(&mut self.record, from)?,
            }
            return Ok(true);
        }
    }

    /// Appends a line to the record's data, and returns its length.
    fn read_line(&mut self) -> Result<usize, String> {
        let mut bytes = 0;
        loop {
            let buffer = self.input.fill_buf().map_err(unreadable)?;
            let end = memchr::memchr(b'\n', buffer);
            let piece = &buffer[..end.map_or(buffer.len(), |end| end + 1)];
            let len = piece.len();
            bytes += len;
            if bytes >= MAX_COMMAND_BYTES {
                return Err(LONG_LINE.to_owned());
            }
            self.record.reserve(len)?;
            self.record.data.extend_from_slice(piece);
            self.input.consume(len);
            if end.is_some() || len == 0 {
                self.offset += bytes as u64;
                return Ok(bytes);
            }
        }
    }
}

/// Copies a line, without its middle if it is large.
fn keep_ends(line: &[u8], kept: &mut Vec<u8>) {
    let (head, rest) = line.split_at(line.len().min(LARGE_BYTES / 2));
    head.clone_into(kept);
    kept.extend_from_slice(&rest[rest.len().saturating_sub(LARGE_BYTES / 2)..]);
}

/// Whether this much more memory can be had.
pub(super) fn has_room(bytes: usize) -> bool {
    let mut probe = Vec::<u8>::new();
    std::hint::black_box(&mut probe).try_reserve_exact(bytes).is_ok()
}

pub(super) fn out_of_memory(bytes: usize) -> String {
    format!(
        "this process has too little memory for {} MiB or more in one command or block, which takes twice that; raise its memory limit, or split the command",
        bytes >> 20
    )
}

pub(super) fn unreadable(error: std::io::Error) -> String {
    format!("cannot read the file: {error}")
}
