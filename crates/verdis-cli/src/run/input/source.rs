//! A command file that can be read more than once.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, BufRead, Read, Seek};
use std::path::Path;

use super::unchanged::Unchanged;
use super::{Format, InputError, Reader};
use crate::exit::Failure;

pub(crate) struct Source {
    pub(crate) name: String,
    pub(crate) format: Option<Format>,
    /// It came through a pipe, so a repeated command would not find it again.
    pub(crate) is_spooled: bool,
    file: File,
    /// Lines that are appended later were not checked, so they are not read.
    len: u64,
    digests: RefCell<Vec<blake3::Hash>>,
}

impl Source {
    /// Standard input and pipes are spooled to a temporary file.
    pub(crate) fn open(path: &Path, format: Option<Format>) -> Result<Self, Failure> {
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
            open().map_err(|error| Failure::usage(format_args!("cannot read {name}: {error}")))?;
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
    pub(crate) fn reader(&self) -> Result<Reader<impl BufRead>, Failure> {
        Ok(Reader::new(self.rewound()?, self.format))
    }

    pub(crate) fn digest(&self) -> Result<String, Failure> {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(self.rewound()?).map_err(|error| self.unreadable(&error))?;
        Ok(hasher.finalize().to_string())
    }

    pub(crate) fn explain(&self, error: &InputError) -> Failure {
        Failure::usage(format_args!("{}:{}: {}", self.name, error.line, error.message))
    }

    fn rewound(&self) -> Result<impl BufRead, Failure> {
        (&self.file).rewind().map_err(|error| self.unreadable(&error))?;
        Ok(Unchanged::new(&self.file, self.len, &self.digests))
    }

    fn unreadable(&self, error: &io::Error) -> Failure {
        Failure::usage(format_args!("cannot read {}: {error}", self.name))
    }
}
