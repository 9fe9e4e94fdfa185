//! A file that can be read more than once.

use std::cell::RefCell;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::unchanged::Unchanged;
use super::{Format, InputError, LONG_LINE, MAX_COMMAND_BYTES, Reader, aof, kind, workbook};
use crate::Error;

/// Enough of a file's start to tell its kind.
const HEAD_BYTES: u64 = 64 << 10;

pub struct Source {
    pub name: String,
    pub format: Option<Format>,
    /// It came through a pipe, so a repeated command would not find it again.
    pub is_spooled: bool,
    /// The user has named the format, so the contents are not asked.
    is_format_given: bool,
    /// One file, or those of an append-only folder.
    parts: Vec<SourceFile>,
    digests: RefCell<Vec<blake3::Hash>>,
    /// If `parts` has a sheet as CSV, the SHA-256 of its workbook.
    workbook_sha256: Option<String>,
}

struct SourceFile {
    file: File,
    start: u64,
    /// Lines that are appended later were not checked, so they are not read.
    len: u64,
}

/// What a file's first command, AUTH, says.
pub struct Login {
    pub line: u64,
    pub user: Option<String>,
    pub password: String,
}

impl SourceFile {
    fn open(path: &Path) -> io::Result<Self> {
        let spool = |input: &mut dyn Read| {
            let mut file = tempfile::tempfile()?;
            io::copy(input, &mut file).map(|_| file)
        };
        let mut file = if path == "-" { spool(&mut io::stdin())? } else { File::open(path)? };
        if !file.metadata()?.is_file() {
            file = spool(&mut file)?;
        }
        let len = file.metadata()?.len();
        let mut head = Vec::new();
        file.rewind()?;
        (&file).take(len.min(HEAD_BYTES)).read_to_end(&mut head)?;
        let start = aof::start_of_commands(&head).ok_or(io::Error::other(kind::SNAPSHOT))? as u64;
        Ok(Self { file, start, len: len - start })
    }
}

impl Source {
    /// Standard input and pipes are spooled to a temporary file. An append-only folder, or its manifest,
    /// reads as one file.
    pub fn open(path: &Path, format: Option<Format>) -> Result<Self, Error> {
        let name =
            |path: &Path| if path == "-" { "stdin".to_owned() } else { path.display().to_string() };
        let cannot =
            |path, error| Error::refused(format_args!("cannot read {}: {error}", name(path)));
        let listed = aof::files(path).map_err(|error| cannot(path, error))?;
        let by_name = listed.as_ref().map(|_| Format::Resp).or_else(|| Format::of_extension(path));
        let paths = listed.unwrap_or_else(|| vec![path.to_owned()]);
        let parts =
            paths.iter().map(|path| SourceFile::open(path).map_err(|error| cannot(path, error)));
        Ok(Self {
            name: name(path),
            is_spooled: path == "-" || !(path.is_file() || path.is_dir()),
            format: format.or(by_name),
            is_format_given: format.is_some(),
            parts: parts.collect::<Result<_, _>>()?,
            digests: RefCell::default(),
            workbook_sha256: None,
        })
    }

    /// If the file is a workbook, reads one of its sheets from now on.
    pub fn open_sheet(&mut self, sheet: Option<&str>) -> Result<(), Error> {
        let is_workbook = self.head()?.starts_with(b"PK\x03\x04");
        let ([part], true) = (&self.parts[..], is_workbook) else {
            return match sheet {
                Some(_) => Err(Error::refused(format_args!(
                    "--sheet needs an .xlsx workbook, and {} is none",
                    self.name
                ))),
                None => Ok(()),
            };
        };
        let sha256 = self.sha256()?;
        let file = workbook::to_csv(&part.file, sheet).map_err(|error| self.unreadable(&error))?;
        // Another reading fails if the workbook has changed meanwhile.
        self.digest()?;
        let len = file.metadata().map_err(|error| self.unreadable(&error))?.len();
        self.parts = vec![SourceFile { file, start: 0, len }];
        self.digests = RefCell::default();
        self.format = Some(Format::Xlsx);
        self.workbook_sha256 = Some(sha256);
        Ok(())
    }

    /// Starts again from the top. Only the newest reader may be used.
    pub(crate) fn reader(&self) -> Result<Reader<impl BufRead>, Error> {
        Ok(Reader::new(self.rewound()?, self.format))
    }

    /// The login, if the first command is AUTH, as in a script for redis-cli.
    pub fn login(&self) -> Option<Login> {
        let head = self.head().ok()?;
        let mut reader = Reader::new(head.as_slice(), self.format);
        let record = reader.next().ok()?.filter(|record| record.is("AUTH"))?;
        let words = record.arguments().skip(1).map(|word| String::from_utf8(word.to_vec()).ok());
        let mut words = words.collect::<Option<Vec<_>>>().filter(|words| words.len() <= 2)?;
        Some(Login { line: record.line, password: words.pop()?, user: words.pop() })
    }

    /// Refuses a file that holds no commands, and says what it is.
    pub(crate) fn check_kind(&self) -> Result<(), Error> {
        let head = self.head()?;
        let is_named_table =
            [".csv", ".tsv"].iter().any(|end| self.name.to_lowercase().ends_with(end));
        let other_text =
            || kind::other_text(&head, is_named_table).filter(|_| !self.is_format_given);
        let complaint = kind::binary(&head).or_else(other_text);
        complaint.map_or(Ok(()), |message| Err(self.refuse(1, message)))
    }

    /// Refuses a line that is past the limit, without first holding that much of it in memory.
    pub(crate) fn check_line_lengths(&self) -> Result<(), Error> {
        if self.len() < MAX_COMMAND_BYTES as u64 {
            return Ok(());
        }
        let mut input = self.rewound()?;
        let mut line = 1;
        loop {
            match input.skip_until(b'\n').map_err(|error| self.unreadable(&error))? {
                0 => return Ok(()),
                MAX_COMMAND_BYTES.. => return Err(self.refuse(line, LONG_LINE)),
                _ => line += 1,
            }
        }
    }

    /// What a job knows the file by. Of a workbook only the sheet's cells count, as saving changes the rest.
    pub fn digest(&self) -> Result<String, Error> {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(self.rewound()?).map_err(|error| self.unreadable(&error))?;
        Ok(hasher.finalize().to_string())
    }

    /// The digest that anyone can check, with `sha256sum`.
    pub fn sha256(&self) -> Result<String, Error> {
        if let Some(sha256) = &self.workbook_sha256 {
            return Ok(sha256.clone());
        }
        let mut input = self.rewound()?;
        let mut hasher = Sha256::new();
        while let block @ [_, ..] = input.fill_buf().map_err(|error| self.unreadable(&error))? {
            let len = block.len();
            hasher.update(block);
            input.consume(len);
        }
        Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }

    pub fn explain(&self, error: &InputError) -> Error {
        self.refuse(error.line, &error.message)
    }

    pub(crate) fn refuse(&self, line: u64, message: impl Display) -> Error {
        Error::refused(format_args!("{}:{line}: {message}", self.name))
    }

    pub(crate) fn rewound(&self) -> Result<impl BufRead, Error> {
        let mut all: Box<dyn Read> = Box::new(io::empty());
        for SourceFile { file, start, len } in &self.parts {
            let mut file = file;
            file.seek(SeekFrom::Start(*start)).map_err(|error| self.unreadable(&error))?;
            all = Box::new(all.chain(file.take(*len)));
        }
        Ok(Unchanged::new(all, self.len(), &self.digests))
    }

    pub(crate) fn head(&self) -> Result<Vec<u8>, Error> {
        let mut head = Vec::new();
        let read = self.rewound()?.take(HEAD_BYTES).read_to_end(&mut head);
        read.map(|_| head).map_err(|error| self.unreadable(&error))
    }

    fn len(&self) -> u64 {
        self.parts.iter().map(|part| part.len).sum()
    }

    fn unreadable(&self, error: &dyn Display) -> Error {
        Error::refused(format_args!("cannot read {}: {error}", self.name))
    }
}
