//! Reads one stream's entries from an archive, as pages.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::entry_lines::EntryLines;
use crate::streams::entry::{ArchiveContents, Entry, EntryDigest, Naming, StreamId};
use crate::streams::sink::checkpoint::gap_file;
use crate::verdict::{Cause, Error};

/// A clone starts at the top of the file again.
pub(super) struct Archive {
    pub(super) contents: ArchiveContents,
    lines: StreamLines,
    /// Entries that were read, and lie beyond the stream's last page.
    pub(super) unmerged: Vec<Entry>,
}

/// The lines of a file that are of one stream.
struct StreamLines {
    path: PathBuf,
    key: Vec<u8>,
    /// The replay has no other stream, so lines that name none are of this one.
    is_only: bool,
    file: Option<EntryLines>,
    previous: StreamId,
    has_other_streams: bool,
}

impl Archive {
    /// Checks the whole file, so that a bad line is found before any effect. `None` if it has no entry
    /// of the stream.
    pub(super) fn check(
        path: &Path,
        key: &[u8],
        is_only: bool,
        live_first: StreamId,
    ) -> Result<Option<Self>, Error> {
        let mut lines = StreamLines::new(path, key, is_only);
        let (mut first, mut removed, mut wire, mut start) = (None, 0, Vec::new(), 0);
        loop {
            let len = wire.len();
            let Some(id) = lines.read(&mut wire)? else { break };
            first.get_or_insert(id);
            removed += u64::from(id < live_first);
            start = len;
            if len > 64 << 10 {
                wire.drain(..std::mem::take(&mut start));
            }
        }
        if first.is_none() && is_only && lines.has_other_streams {
            let path = path.display();
            return Err(Error::invalid(format_args!("{path} is an archive of other streams")));
        }
        let gaps = gap_file::read(path, key).map_err(|error| {
            let path = gap_file::path_for(path);
            Error::invalid(format_args!("cannot read {}: {error}", path.display()))
        })?;
        let last = Entry::at(wire.into(), start, &Arc::default());
        Ok(first.zip(last).map(|(first, last)| Self {
            contents: ArchiveContents { first, last: EntryDigest::of(&last), removed, gaps },
            lines: StreamLines::new(path, key, is_only),
            unmerged: Vec::new(),
        }))
    }

    /// Reads the next entries in `after < id <= through` into `unmerged`. There are none only at the end.
    pub(super) fn read_page(
        &mut self,
        (after, through): (StreamId, StreamId),
        (max_count, max_bytes): (usize, usize),
        naming: &Arc<Naming>,
    ) -> Result<(), Error> {
        let (mut wire, mut count) = (Vec::new(), 0);
        while count < max_count && wire.len() < max_bytes.max(1) && self.lines.previous < through {
            let len = wire.len();
            match self.lines.read(&mut wire)? {
                Some(id) if id > after && id <= through => count += 1,
                Some(_) => wire.truncate(len),
                None => {
                    let path = self.lines.path.display();
                    let message = format_args!("{path} became shorter while it was read");
                    return Err(Error::invalid(message));
                }
            }
        }
        self.unmerged = Entry::index(wire.into(), 0, count, naming).unwrap_or_default();
        Ok(())
    }
}

impl Clone for Archive {
    fn clone(&self) -> Self {
        let StreamLines { path, key, is_only, .. } = &self.lines;
        let lines = StreamLines::new(path, key, *is_only);
        Self { contents: self.contents.clone(), lines, unmerged: Vec::new() }
    }
}

impl StreamLines {
    fn new(path: &Path, key: &[u8], is_only: bool) -> Self {
        let (path, key) = (path.to_owned(), key.to_vec());
        Self { path, key, is_only, file: None, previous: StreamId::MIN, has_other_streams: false }
    }

    /// Appends the next entry to `wire`.
    fn read(&mut self, wire: &mut Vec<u8>) -> Result<Option<StreamId>, Error> {
        let file = match &mut self.file {
            Some(file) => file,
            closed => closed.insert(EntryLines::open(&self.path)?),
        };
        while file.advance()? {
            let (line, previous) = (file.parse()?, self.previous);
            let refusal = match line.stream() {
                _ if line.is_dead_letter() => {
                    "these are dead letters, and as an archive they would be delivered together with the whole stream; to deliver only them, use --from (in a program, replay_file)".to_owned()
                }
                Some(stream) if stream != self.key => {
                    self.has_other_streams = true;
                    continue;
                }
                None if !self.is_only => {
                    "the line does not name its stream, so the archive can be read beside one stream only".to_owned()
                }
                _ if line.id <= previous => {
                    format!("{} does not come after {previous}; ids must rise", line.id)
                }
                _ => {
                    line.encode(wire);
                    self.previous = line.id;
                    return Ok(Some(line.id));
                }
            };
            return Err(file.refusal(refusal));
        }
        Ok(None)
    }
}

/// Runs file work where it holds up no connection.
pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(Cause::Cancelled.into()))
}
