//! Reads a JSON Lines file of entries, and says what is wrong with one that was saved badly.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::streams::entry::EntryLine;
use crate::verdict::Error;

/// The server's own limit for an entry is 1 GiB.
const MAX_LINE_BYTES: u64 = 2 << 30;

pub(super) struct EntryLines {
    path: PathBuf,
    reader: BufReader<File>,
    line: Vec<u8>,
    number: u64,
}

impl EntryLines {
    pub(super) fn open(path: &Path) -> Result<Self, Error> {
        let cannot =
            |error| Error::invalid(format_args!("cannot read {}: {error}", path.display()));
        if !path.metadata().map_err(cannot)?.is_file() {
            return Err(cannot(std::io::Error::other(
                "it is read twice, so it must be a regular file",
            )));
        }
        let reader = BufReader::with_capacity(64 << 10, File::open(path).map_err(cannot)?);
        Ok(Self { path: path.to_owned(), reader, line: Vec::new(), number: 0 })
    }

    /// Moves to the next line that is not blank. False at the file's end.
    pub(super) fn advance(&mut self) -> Result<bool, Error> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = self.reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line);
            if read.map_err(|error| self.refusal(error))? == 0 {
                return Ok(false);
            }
            if self.line.starts_with(&[0x1f, 0x8b]) {
                return Err(self.refusal("the file is compressed; unpack it first"));
            }
            if matches!(self.line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..]) {
                return Err(self.refusal("the file is UTF-16 or binary; save it as UTF-8"));
            }
            if !self.text().is_empty() {
                return Ok(true);
            }
        }
    }

    /// The line without what an editor may have put around it.
    pub(super) fn text(&self) -> &[u8] {
        self.line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&self.line).trim_ascii()
    }

    pub(super) fn parse(&self) -> Result<EntryLine<'_>, Error> {
        let text = self.text();
        if text == b"{" || text.starts_with(b"[") {
            return Err(self
                .refusal("each entry must be an object on a line of its own, as jq -c writes it"));
        }
        // The parser's own words can quote a value.
        let line: EntryLine<'_> = serde_json::from_slice(text).map_err(|error| {
            self.refusal(match error.is_eof() && !self.line.ends_with(b"\n") {
                true => "the last line is cut off; resume the job that writes this file".to_owned(),
                false if str::from_utf8(text).is_err() => "the line is not UTF-8; save the file as UTF-8".to_owned(),
                false if text.contains(&b'\r') => "lines end in CR alone; save the file with LF or CRLF".to_owned(),
                false => format!(
                    r#"column {}: the file must have one {{"id":"1-0","fields":{{"name":"text"}}}} per line, with every value in quotes"#,
                    error.column()
                ),
            })
        })?;
        if line.has_fields() { Ok(line) } else { Err(self.refusal("the entry has no fields")) }
    }

    pub(super) fn refusal(&self, why: impl std::fmt::Display) -> Error {
        Error::invalid(format_args!("{}:{}: {why}", self.path.display(), self.number))
    }
}
