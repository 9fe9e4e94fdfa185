//! A file as the dead letter.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use serde::de::IgnoredAny;
use verdis::replay::{Entry, SinkError};

use verdis_jobs::Error;

/// Appends each entry's line, and syncs it before the checkpoint can pass it.
pub(crate) fn open(
    path: &Path,
) -> Result<impl FnMut(&Entry, &SinkError) -> Result<(), SinkError> + use<>, Error> {
    let mut file = SharedFile::open(path)?;
    Ok(move |entry: &Entry, error: &SinkError| {
        Ok(file.write_all((entry.to_dead_letter(error) + "\n").as_bytes())?)
    })
}

/// A file of lines that several processes can append to. Each write is synced, or taken back.
pub(crate) struct SharedFile {
    file: File,
    is_regular: bool,
}

impl SharedFile {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let cannot =
            |error| Error::refused(format_args!("cannot write {}: {error}", path.display()));
        let is_regular = path.metadata().map_or(true, |found| found.is_file());
        let mut file = File::options()
            .read(is_regular)
            .append(true)
            .create(true)
            .open(path)
            .map_err(cannot)?;
        if is_regular {
            while_locked(&mut file, end_last_line).map_err(cannot)?;
        }
        Ok(Self { file, is_regular })
    }
}

impl Write for SharedFile {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        if !self.is_regular {
            return self.file.write(lines);
        }
        while_locked(&mut self.file, |file| {
            let len = file.metadata()?.len();
            // A full disk takes part of a line.
            file.write_all(lines).inspect_err(|_| _ = file.set_len(len))?;
            file.sync_data()
        })?;
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Several replays can share one file, and none may cut off another's line.
fn while_locked(file: &mut File, work: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    // Not every file system has locks.
    _ = file.lock();
    let result = work(file);
    _ = file.unlock();
    result
}

/// Removes a record that a crash cut short; its entry was not passed, and will come again. Any other
/// last line only gets its line end.
fn end_last_line(file: &mut File) -> io::Result<()> {
    let len = file.metadata()?.len();
    let (mut start, mut block) = (len, Vec::new());
    while start > 0 {
        let from = start.saturating_sub(64 << 10);
        block.resize((start - from) as usize, 0);
        file.seek(SeekFrom::Start(from))?;
        file.read_exact(&mut block)?;
        start = from;
        if let Some(at) = memchr::memrchr(b'\n', &block) {
            start += at as u64 + 1;
            block.drain(..=at);
            break;
        }
    }
    if start == len {
        return Ok(());
    }
    file.seek(SeekFrom::Start(start))?;
    let is_ours = block.iter().zip(br#"{"id":""#).all(|(found, own)| found == own);
    match serde_json::from_reader::<_, IgnoredAny>(BufReader::new(&*file)) {
        Err(error) if is_ours && error.is_eof() => file.set_len(start),
        _ => file.write_all(b"\n"),
    }
}
