//! Reads a JSON Lines file of entries as pages.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::json::ArchiveLine;
use super::naming::Naming;
use super::stream_info::{ArchiveContents, EntryDigest};
use super::{Entry, StreamId, gap_file};
use crate::verdict::{Cause, Error};

/// The server's own limit for an entry is 1 GiB.
const MAX_LINE_BYTES: u64 = 2 << 30;

pub(super) struct Archive {
    path: PathBuf,
    reader: BufReader<File>,
    line: Vec<u8>,
    number: u64,
    previous: StreamId,
}

impl Archive {
    /// Checks the whole file, so that a bad line is found before any effect. `None` if it is empty.
    pub(super) fn open(
        path: &Path,
        live_first: StreamId,
    ) -> Result<Option<(Self, ArchiveContents)>, Error> {
        let cannot =
            |error| Error::invalid(format_args!("cannot read {}: {error}", path.display()));
        if !path.metadata().map_err(cannot)?.is_file() {
            return Err(cannot(std::io::Error::other(
                "an archive is read twice, so it must be a regular file",
            )));
        }
        let gaps = gap_file::read(path).map_err(|error| {
            Error::invalid(format_args!(
                "cannot read {}: {error}",
                gap_file::path_for(path).display()
            ))
        })?;
        let reader = BufReader::with_capacity(256 << 10, File::open(path).map_err(cannot)?);
        let mut archive = Self {
            path: path.to_owned(),
            reader,
            line: Vec::new(),
            number: 0,
            previous: StreamId::MIN,
        };
        let (mut first, mut removed, mut wire, mut start) = (None, 0, Vec::new(), 0);
        loop {
            let len = wire.len();
            let Some(id) = archive.read(&mut wire)? else { break };
            first.get_or_insert(id);
            removed += u64::from(id < live_first);
            start = len;
            if len > 64 << 10 {
                wire.drain(..std::mem::take(&mut start));
            }
        }
        let last =
            Entry::index(wire.into(), start, 1, &Arc::default()).and_then(|mut last| last.pop());
        archive.reader.rewind().map_err(cannot)?;
        (archive.number, archive.previous) = (0, StreamId::MIN);
        let contents =
            |(first, last)| ArchiveContents { first, last: EntryDigest::of(&last), removed, gaps };
        Ok(first.zip(last).map(|ends| (archive, contents(ends))))
    }

    /// The next entries in `after < id <= through`. There are none only at the end.
    pub(super) fn page(
        &mut self,
        (after, through): (StreamId, StreamId),
        (max_count, max_bytes): (usize, usize),
        naming: &Arc<Naming>,
    ) -> Result<Vec<Entry>, Error> {
        let (mut wire, mut count) = (Vec::new(), 0);
        while count < max_count && wire.len() < max_bytes && self.previous < through {
            let len = wire.len();
            match self.read(&mut wire)? {
                Some(id) if id > after && id <= through => count += 1,
                Some(_) => wire.truncate(len),
                None => return Err(self.refusal("the archive became shorter while it was read")),
            }
        }
        Ok(Entry::index(wire.into(), 0, count, naming).unwrap_or_default())
    }

    /// Appends the next entry to `wire`.
    fn read(&mut self, wire: &mut Vec<u8>) -> Result<Option<StreamId>, Error> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = self.reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line);
            if read.map_err(|error| self.refusal(error))? == 0 {
                return Ok(None);
            }
            if self.line.starts_with(&[0x1f, 0x8b]) {
                return Err(self.refusal("the file is compressed; unpack it first"));
            }
            if matches!(self.line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..]) {
                return Err(self.refusal("the file is UTF-16 or binary; save it as UTF-8"));
            }
            let text = self.line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&self.line).trim_ascii();
            if text.is_empty() {
                continue;
            }
            // The parser's own words can quote a value.
            let line: ArchiveLine<'_> = serde_json::from_slice(text).map_err(|error| {
                self.refusal(match error.is_eof() && !self.line.ends_with(b"\n") {
                    true => "the last line is cut off; resume the job that writes this archive".to_owned(),
                    false if str::from_utf8(text).is_err() => "the line is not UTF-8; save the file as UTF-8".to_owned(),
                    false if text.contains(&b'\r') => "lines end in CR alone; save the file with LF or CRLF".to_owned(),
                    false => format!(
                        r#"column {}: an archive has one {{"id":"1-0","fields":{{"name":"text"}}}} per line, with every value in quotes"#,
                        error.column()
                    ),
                })
            })?;
            let id = line.id;
            if id <= self.previous {
                return Err(self.refusal(format_args!(
                    "{id} does not come after {}; ids must rise",
                    self.previous
                )));
            }
            line.encode(wire).ok_or_else(|| self.refusal("the entry has no fields"))?;
            self.previous = id;
            return Ok(Some(id));
        }
    }

    fn refusal(&self, why: impl std::fmt::Display) -> Error {
        Error::invalid(format_args!("{}:{}: {why}", self.path.display(), self.number))
    }
}

/// Runs file work where it holds up no connection.
pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(Cause::Cancelled.into()))
}
