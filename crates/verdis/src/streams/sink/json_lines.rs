//! Entries as JSON Lines, to any writer or exactly once to a file.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use super::checkpoint::gap_file::{self, PassedGap};
use super::{Checkpoint, Opening, Page, Sink};
use crate::streams::brief_debug;
use crate::streams::entry::{SinkError, digest};
use crate::verdict::{Cause, Error};

/// So much of a file's end is compared when its job resumes.
const TAIL_BYTES: u64 = 4096;

/// Writes each entry as a line of JSON, at least once. Writing blocks the replay's task.
pub struct JsonLines<W> {
    writer: W,
    buffer: Vec<u8>,
}

impl<W: Write + Send> JsonLines<W> {
    /// Writes to `writer`, a page at a time. If that is a closed pipe, the replay ends with
    /// [`Cause::Cancelled`].
    pub fn new(writer: W) -> Self {
        Self { writer, buffer: Vec::new() }
    }
}

impl<W: Write + Send> Sink for JsonLines<W> {
    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        write(page, &mut self.buffer, &mut self.writer).map_err(|error| cannot_write_output(&error))
    }
}

brief_debug!(JsonLines<W>);

/// [`JsonLines`] on stdout, written from another thread, so that a replay can be stopped while the
/// pipe is full.
#[derive(Debug, Default)]
pub struct Stdout(Vec<u8>);

impl Sink for Stdout {
    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let mut buffer = std::mem::take(&mut self.0);
        encode(page, &mut buffer);
        let write = move || io::stdout().write_all(&buffer).map(|()| buffer);
        self.0 = tokio::task::spawn_blocking(write)
            .await?
            .map_err(|error| cannot_write_output(&error))?;
        page.entries().for_each(|(index, _)| page.delivered(index));
        Ok(())
    }
}

fn cannot_write_output(error: &io::Error) -> SinkError {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Error::new(
            Cause::Cancelled,
            "the output's reader has left; entries that it had not yet taken from the pipe count as delivered",
        )
        .into(),
        _ => SinkError::new(format_args!("cannot write the output: {error}")),
    }
}

fn encode(page: &Page<'_>, buffer: &mut Vec<u8>) {
    buffer.clear();
    for (_, entry) in page.entries() {
        entry.write_json(buffer);
        buffer.push(b'\n');
    }
}

fn write(page: &mut Page<'_>, buffer: &mut Vec<u8>, writer: &mut impl Write) -> io::Result<()> {
    encode(page, buffer);
    writer.write_all(buffer)?;
    writer.flush()?;
    page.entries().for_each(|(index, _)| page.delivered(index));
    Ok(())
}

/// Writes a file of JSON Lines that is the same, byte for byte, however often its job is interrupted.
///
/// A resumed job cuts off what was written after its checkpoint, and refuses a file that was changed. Any
/// other replay refuses a file that is not empty, unless it may [overwrite](Self::overwrite) it. Gaps
/// that the job
/// passes are noted in `FILE.gaps`, for replays from this [archive](crate::replay::Replay::archive).
pub struct JsonFile {
    path: PathBuf,
    file: Option<File>,
    /// The file's length up to the end of the last whole page.
    len: u64,
    is_resumable: bool,
    overwrites: bool,
    /// What was last written to `FILE.gaps`.
    gaps: Option<Vec<PassedGap>>,
    buffer: Vec<u8>,
}

impl JsonFile {
    /// The file is opened when the replay starts.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            file: None,
            len: 0,
            is_resumable: false,
            overwrites: false,
            gaps: None,
            buffer: Vec::new(),
        }
    }

    /// Replaces what the file holds. A job that resumes still goes on from its checkpoint.
    #[must_use]
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrites = overwrite;
        self
    }

    fn open_at(&mut self, opening: &Opening<'_>) -> io::Result<File> {
        let mark = opening.mark();
        if !self.is_resumable && self.path.exists() && !self.path.is_file() {
            return File::create(&self.path);
        }
        self.len = mark.and_then(|mark| mark.split(' ').next()?.parse().ok()).unwrap_or(0);
        let mut file = File::options()
            .read(true)
            .write(true)
            .create(self.len == 0)
            .truncate(false)
            .open(&self.path)?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another job is writing it"),
            TryLockError::Error(error) => error,
        })?;
        let found = file.metadata()?.len();
        let mut excess = Vec::new();
        let refusal = match mark {
            _ if !self.is_resumable && found > 0 && !self.overwrites => {
                "it is not empty; name another file, or replace it with --overwrite (`overwrite` in a program)"
            }
            _ if !self.is_resumable => return file.set_len(0).map(|()| file),
            Some(_) if !opening.was_interrupted && self.len == 0 && found > 0 => {
                "the job left it empty, and something else has written it since"
            }
            None if found > 0 && !self.overwrites => {
                "it is not empty, and this job has no checkpoint, so it would start at the top; if its state was lost, restore that, or else move the file away"
            }
            Some(mark) if found < self.len || mark_at(&mut file, self.len)? != mark => {
                "it was changed since the job wrote it; put it back, or forget the job"
            }
            // A crash leaves lines of ours there, or zeros after a power cut.
            Some(_)
                if Read::by_ref(&mut file).take(7).read_to_end(&mut excess)? > 0
                    && !b"{\"id\":\"".starts_with(&excess)
                    && excess[0] != 0 =>
            {
                "something else has appended to it; remove those lines"
            }
            _ => {
                file.set_len(self.len)?;
                file.seek(SeekFrom::End(0))?;
                // Not every system can sync a folder.
                _ = std::path::absolute(&self.path)?
                    .parent()
                    .map(|folder| File::open(folder)?.sync_all());
                return Ok(file);
            }
        };
        Err(io::Error::other(refusal))
    }

    fn cannot_write(&self, error: &io::Error) -> SinkError {
        SinkError::new(format_args!("cannot write {}: {error}", self.path.display()))
    }
}

/// The length, and a digest of the bytes before it. It leaves the file's position at `len`.
fn mark_at(file: &mut File, len: u64) -> io::Result<String> {
    let mut tail = Vec::new();
    file.seek(SeekFrom::Start(len.saturating_sub(TAIL_BYTES)))?;
    Read::by_ref(file).take(len.min(TAIL_BYTES)).read_to_end(&mut tail)?;
    Ok(format!("{len} {}", digest([tail.as_slice()])))
}

impl Sink for JsonFile {
    async fn open(&mut self, opening: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        if opening.is_read_once {
            let problem = "a JsonFile starts afresh, which would lose entries that the group has acknowledged; use JsonLines on a file that is open for appending";
            return Err(SinkError::new(problem));
        }
        self.file = None;
        self.gaps = None;
        self.is_resumable = opening.is_resumable();
        self.file = Some(self.open_at(opening).map_err(|error| self.cannot_write(&error))?);
        Ok(None)
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let gaps = &page.job()?.state.passed_gaps();
        if self.gaps.as_ref() != Some(gaps) && self.path.is_file() {
            gap_file::write(&self.path, gaps).map_err(|error| self.cannot_write(&error))?;
            self.gaps = Some(gaps.clone());
        }
        let file = self.file.as_mut().ok_or_else(|| SinkError::new("the file is not open"))?;
        if let Err(error) = write(page, &mut self.buffer, file) {
            // A full disk takes part of the page. If it cannot be cut off now, resuming does that.
            _ = file.set_len(self.len);
            return Err(self.cannot_write(&error));
        }
        self.len += self.buffer.len() as u64;
        Ok(())
    }

    fn flush(&mut self) -> Result<Option<String>, SinkError> {
        let Some(file) = self.file.as_mut().filter(|_| self.is_resumable) else { return Ok(None) };
        let mark = file.sync_data().and_then(|()| mark_at(file, self.len));
        mark.map(Some).map_err(|error| self.cannot_write(&error))
    }
}

brief_debug!(JsonFile, this => path: this.path);
