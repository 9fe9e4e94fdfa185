//! One job's row in the state file, held by one process at a time.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, Transaction, TransactionBehavior, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{State, WITNESS, cannot_use};
use crate::time::{from_millis, now_millis};
use crate::{Error, Result, json};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JobKind {
    Run,
    Replay,
}

impl JobKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Run => "run",
            Self::Replay => "replay",
        }
    }
}

pub struct Job {
    state: State,
    pub name: String,
    kind: JobKind,
    /// `None` until the job is created.
    id: Option<i64>,
    /// `None` if the job is only read.
    _lock: Option<File>,
}

/// A job as `verdis jobs` shows it.
#[derive(Serialize)]
pub struct Listing {
    pub name: String,
    pub kind: String,
    pub subject: String,
    pub state: String,
    pub done: i64,
    pub progress: f64,
    pub updated: Option<String>,
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let is_io = error.sqlite_error_code() == Some(rusqlite::ErrorCode::SystemIoFailure);
        let hint = if is_io { "; the disk may be full, or the file at its size limit" } else { "" };
        Self::stopped(format_args!("cannot use the state file: {error}{hint}"))
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::refused(format_args!("the job's record in the state file is damaged: {error}"))
    }
}

impl State {
    /// Takes the job of this name, which need not exist yet.
    pub fn take(self, name: &str, kind: JobKind) -> Result<Job> {
        // `verdis jobs` holds a lock for a moment, to see whether its job is running.
        for _ in 0..5 {
            if let Some(lock) = self.lock(name)? {
                return self.find(name, kind, Some(lock));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(Error::refused(format_args!("the job {name} is running in another process")))
    }

    /// The job as the state file has it now, to be read only. It leaves a missing file missing.
    pub fn peek(path: &Path, name: &str, kind: JobKind) -> Result<Job> {
        Self::open_to_read(path).map_err(|error| cannot_use(path, error))?.find(name, kind, None)
    }

    fn find(self, name: &str, kind: JobKind, lock: Option<File>) -> Result<Job> {
        let sql = "SELECT id, kind FROM jobs WHERE name = ?";
        let found = self.database.query_row(sql, [name], |row| <(i64, String)>::try_from(row));
        let (id, found_kind) = found.optional()?.unzip();
        if let Some(other) = found_kind.filter(|other| other != kind.as_str()) {
            return Err(Error::refused(format_args!(
                "the job {name} belongs to `verdis {other}`; choose another name"
            )));
        }
        Ok(Job { state: self, name: name.to_owned(), kind, id, _lock: lock })
    }

    /// The names of this kind's jobs, with what each was started with.
    pub fn specs<T: DeserializeOwned>(&self, kind: JobKind) -> Result<Vec<(String, T)>> {
        let mut query = self.database.prepare("SELECT name, spec FROM jobs WHERE kind = ?")?;
        let rows = query.query_map([kind.as_str()], |row| Ok((row.get(0)?, row.get(1)?)))?;
        rows.map(|row| {
            let (name, spec): (String, String) = row?;
            Ok((name, serde_json::from_str(&spec)?))
        })
        .collect()
    }

    pub fn list(&self) -> Result<Vec<Listing>> {
        let mut query = self.database.prepare(
            "SELECT name, kind, subject, status, done, progress, updated FROM jobs ORDER BY name",
        )?;
        let rows = query.query_map([], |row| {
            let updated = json::time(from_millis(row.get::<_, i64>(6)?.cast_unsigned()));
            Ok(Listing {
                name: row.get(0)?,
                kind: row.get(1)?,
                subject: row.get(2)?,
                state: row.get(3)?,
                done: row.get(4)?,
                progress: row.get(5)?,
                updated,
            })
        })?;
        let mut jobs = rows.collect::<Result<Vec<_>, _>>()?;
        for job in &mut jobs {
            if self.lock(&job.name)?.is_none() {
                "running".clone_into(&mut job.state);
            } else if job.state == "running" {
                "interrupted".clone_into(&mut job.state);
            }
        }
        Ok(jobs)
    }
}

impl Job {
    pub fn database(&self) -> &Connection {
        &self.state.database
    }

    pub fn id(&self) -> Option<i64> {
        self.id
    }

    /// What the job was started with, if it exists.
    pub fn spec<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Ok(self.column("spec")?.map(|text| serde_json::from_str(&text)).transpose()?)
    }

    pub fn create(&mut self, subject: &str, spec: &impl Serialize) -> Result<()> {
        let values = params![
            self.name,
            self.kind.as_str(),
            subject,
            serde_json::to_string(spec)?,
            now_millis().cast_signed()
        ];
        self.database().execute(
            "INSERT INTO jobs (name, kind, subject, spec, updated) VALUES (?, ?, ?, ?, ?)",
            values,
        )?;
        self.id = Some(self.database().last_insert_rowid());
        Ok(())
    }

    pub(crate) fn set_spec(&self, spec: &impl Serialize) -> Result<()> {
        self.set_column("spec", &serde_json::to_string(spec)?)
    }

    pub fn remove(&self) -> Result<()> {
        _ = fs::remove_file(self.witness_path());
        self.database().execute("DELETE FROM jobs WHERE id = ?", [self.id])?;
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.state.path
    }

    /// The refusal of a job whose `what` has changed.
    pub fn changed(&self, what: impl std::fmt::Display) -> Error {
        let name = shlex::try_quote(&self.name).unwrap_or_default();
        let again = match self.kind {
            JobKind::Run => "applies everything again, except ids that still have receipts",
            JobKind::Replay => "delivers everything again",
        };
        Error::refused(format_args!(
            "the job {name} was started with {what}; resume it as it was. Under another name, or after `verdis jobs {name} --forget`, it starts from the top and {again}"
        ))
    }

    /// The text that [`set_witness`](Self::set_witness) last stored.
    pub(crate) fn witness(&self) -> Option<String> {
        fs::read_to_string(self.witness_path()).ok()
    }

    /// Stores a text of constant length outside the state file. SQLite drops the damaged end of its log
    /// without a word, and only such a second record can show that.
    pub(crate) fn set_witness(&self, text: &str) -> Result<()> {
        let path = self.witness_path();
        let file = File::options().write(true).create(true).truncate(false).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes())).map_err(|error| {
            Error::stopped(format_args!("cannot write {}: {error}", path.display()))
        })
    }

    fn witness_path(&self) -> std::path::PathBuf {
        self.state.lock_path(&self.name).with_extension(WITNESS)
    }

    /// What a run keeps beside its journal.
    pub fn position(&self) -> Result<Option<String>> {
        self.column("position")
    }

    pub fn set_position(&self, position: &str) -> Result<()> {
        self.set_column("position", position)
    }

    pub fn set_progress(&self, done: u64, progress: f64) -> Result<()> {
        let mut update = self.database().prepare_cached(
            "UPDATE jobs SET status = 'running', done = ?, progress = ?, updated = ? WHERE id = ?",
        )?;
        update.execute(params![
            done.cast_signed(),
            progress,
            now_millis().cast_signed(),
            self.id
        ])?;
        Ok(())
    }

    /// Whether its last run left nothing to send or decide.
    pub fn is_finished(&self) -> bool {
        self.column("status").is_ok_and(|status| status.as_deref() == Some("finished"))
    }

    /// Whether its last run ended with lines that were unknown or lost.
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.column("status").is_ok_and(|status| status.as_deref() == Some("in_doubt"))
    }

    pub fn set_status(&self, status: &str) -> Result<()> {
        self.set_column("status", status)
    }

    /// Makes `changes` durable together.
    pub(crate) fn atomically(&self, changes: impl FnOnce() -> Result<()>) -> Result<()> {
        let transaction =
            Transaction::new_unchecked(self.database(), TransactionBehavior::Immediate)?;
        changes()?;
        Ok(transaction.commit()?)
    }

    /// `None` if it is null, or if the job does not exist.
    fn column(&self, name: &'static str) -> Result<Option<String>> {
        let sql = format!("SELECT {name} FROM jobs WHERE id = ?");
        Ok(self.database().query_row(&sql, [self.id], |row| row.get(0)).optional()?.flatten())
    }

    fn set_column(&self, name: &'static str, text: &str) -> Result<()> {
        let sql = format!("UPDATE jobs SET {name} = ? WHERE id = ?");
        self.database().prepare_cached(&sql)?.execute(params![text, self.id])?;
        Ok(())
    }
}
