//! Writing to the terminal and to output files. A closed pipe is never a panic.

mod guard;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub(crate) use self::guard::{check_distinct, check_output, check_program, check_replaceable};
use crate::exit::{Exit, Failure};
pub(crate) use crate::terminal::{printable, say};

/// One line on stdout. A reader that has left is no error.
pub(crate) fn print(line: impl Display) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::new(Exit::Failed, format_args!("cannot write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// A key, for a terminal.
pub(crate) fn printable_bytes(bytes: &[u8]) -> String {
    bytes
        .utf8_chunks()
        .map(|chunk| format!("{}{}", printable(chunk.valid()), chunk.invalid().escape_ascii()))
        .collect()
}

pub(crate) fn plural(count: u64, noun: &str) -> String {
    match (count, noun.strip_suffix('y').filter(|_| noun != "key")) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{count} {stem}ies"),
        (_, None) => format!("{count} {noun}s"),
    }
}

/// An output file, or stdout for `-`. It is opened before any work, so that a bad path costs nothing.
/// A file that cannot be written to its end keeps only whole lines.
pub(crate) struct Output {
    path: PathBuf,
    /// `None` for stdout.
    file: Option<File>,
    /// Whole lines that are not written yet, and the bytes that are.
    buffer: Vec<u8>,
    written: u64,
    error: Option<io::Error>,
}

impl Output {
    pub(crate) fn create(path: &Path) -> Result<Self, Failure> {
        check_output(path)?;
        let file = (path != Path::new("-")).then(|| File::create(path)).transpose();
        let file = file.map_err(|error| {
            Failure::usage(format_args!("cannot write {}: {error}", path.display()))
        })?;
        Ok(Self { path: path.to_owned(), file, buffer: Vec::new(), written: 0, error: None })
    }

    pub(crate) fn optional(path: Option<&Path>) -> Result<Option<Self>, Failure> {
        path.map(Self::create).transpose()
    }

    /// The first error is kept for [`finish`](Self::finish), so that the work in flight can end.
    pub(crate) fn line(&mut self, write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) {
        if self.error.is_none() {
            self.error = write(&mut self.buffer).err();
            self.buffer.push(b'\n');
        }
        if self.buffer.len() >= 64 << 10 {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if self.error.is_none() {
            let result = match &mut self.file {
                Some(file) => {
                    file.write_all(&self.buffer).inspect_err(|_| _ = file.set_len(self.written))
                }
                None => io::stdout().write_all(&self.buffer),
            };
            self.error = result.err();
            self.written += self.buffer.len() as u64;
        }
        self.buffer.clear();
    }

    pub(crate) fn json(&mut self, value: &impl serde::Serialize) {
        self.line(|writer| Ok(serde_json::to_writer(writer, value)?));
    }

    /// Whether lines are being lost that someone still wants.
    pub(crate) fn has_failed(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.kind() != io::ErrorKind::BrokenPipe)
    }

    pub(crate) fn finish(mut self) -> Result<(), Failure> {
        self.flush();
        match &self.error {
            Some(error) if self.has_failed() => Err(Failure::new(
                Exit::Failed,
                format_args!("cannot write {}: {error}", self.path.display()),
            )),
            _ => Ok(()),
        }
    }
}

pub(crate) fn write_summary(
    file: Option<Output>,
    summary: &serde_json::Value,
) -> Result<(), Failure> {
    file.map_or(Ok(()), |mut file| {
        file.json(summary);
        file.finish()
    })
}
