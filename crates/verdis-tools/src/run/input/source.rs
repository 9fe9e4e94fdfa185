//! A command file that can be read more than once.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufRead, Read, Seek};
use std::path::Path;

use super::unchanged::Unchanged;
use super::{Format, InputError, LONG_LINE, MAX_COMMAND_BYTES, Reader};
use crate::Error;

pub struct Source {
    pub name: String,
    pub format: Option<Format>,
    /// It came through a pipe, so a repeated command would not find it again.
    pub is_spooled: bool,
    file: File,
    /// Lines that are appended later were not checked, so they are not read.
    len: u64,
    digests: RefCell<Vec<blake3::Hash>>,
}

impl Source {
    /// Standard input and pipes are spooled to a temporary file.
    pub fn open(path: &Path, format: Option<Format>) -> Result<Self, Error> {
        let is_stdin = path == Path::new("-");
        let spool = |input: &mut dyn Read| {
            let mut file = tempfile::tempfile()?;
            io::copy(input, &mut file).map(|_| file)
        };
        let open = || {
            let mut file = if is_stdin { spool(&mut io::stdin())? } else { File::open(path)? };
            if !file.metadata()?.is_file() {
                file = spool(&mut file)?;
            }
            io::Result::Ok((file.metadata()?.len(), file))
        };
        let name = if is_stdin { "stdin".to_owned() } else { path.display().to_string() };
        let (len, file) =
            open().map_err(|error| Error::refused(format_args!("cannot read {name}: {error}")))?;
        Ok(Self {
            name,
            is_spooled: is_stdin || !path.is_file(),
            format: format.or_else(|| Format::of_extension(path)),
            file,
            len,
            digests: RefCell::default(),
        })
    }

    /// Starts again from the top. Only the newest reader may be used.
    pub fn reader(&self) -> Result<Reader<impl BufRead>, Error> {
        Ok(Reader::new(self.rewound()?, self.format))
    }

    /// Refuses a line that is past the limit, without first holding that much of it in memory.
    pub fn check_line_lengths(&self) -> Result<(), Error> {
        if self.len < MAX_COMMAND_BYTES as u64 {
            return Ok(());
        }
        let (mut input, mut line) = (self.rewound()?, 1);
        loop {
            match input.skip_until(b'\n').map_err(|error| self.unreadable(&error))? {
                0 => return Ok(()),
                MAX_COMMAND_BYTES.. => return Err(self.explain(&InputError::new(line, LONG_LINE))),
                _ => line += 1,
            }
        }
    }

    pub fn digest(&self) -> Result<String, Error> {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(self.rewound()?).map_err(|error| self.unreadable(&error))?;
        Ok(hasher.finalize().to_string())
    }

    pub fn explain(&self, error: &InputError) -> Error {
        Error::refused(format_args!("{}:{}: {}", self.name, error.line, error.message))
    }

    fn rewound(&self) -> Result<impl BufRead, Error> {
        (&self.file).rewind().map_err(|error| self.unreadable(&error))?;
        Ok(Unchanged::new(&self.file, self.len, &self.digests))
    }

    fn unreadable(&self, error: &io::Error) -> Error {
        Error::refused(format_args!("cannot read {}: {error}", self.name))
    }
}
