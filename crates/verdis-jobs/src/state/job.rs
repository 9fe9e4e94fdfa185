//! One job's row in the state file, held by one process at a time.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{State, WITNESS};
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
        let lock = self.lock_patiently(name)?;
        self.find(name, kind, Some(lock))
    }

    /// The job as the state file has it now, to be read only. It leaves a missing file missing.
    pub fn peek(path: &Path, name: &str, kind: JobKind) -> Result<Job> {
        Self::open_to_read(path)?.find(name, kind, None)
    }

    fn find(self, name: &str, kind: JobKind, lock: Option<File>) -> Result<Job> {
        let found =
            self.database.query_row("SELECT id, kind FROM jobs WHERE name = ?", [name], |row| {
                Ok((row.get(0)?, row.get::<_, String>(1)?))
            });
        match found.optional()? {
            Some((_, other)) if other != kind.as_str() => Err(Error::refused(format_args!(
                "the job {name} belongs to `verdis {other}`; choose another name"
            ))),
            found => Ok(Job {
                state: self,
                name: name.to_owned(),
                kind,
                id: found.map(|found| found.0),
                _lock: lock,
            }),
        }
    }

    /// `verdis jobs` holds a lock for a moment, to see whether its job is running.
    fn lock_patiently(&self, name: &str) -> Result<File> {
        for _ in 0..5 {
            if let Some(lock) = self.lock(name)? {
                return Ok(lock);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(Error::refused(format_args!("the job {name} is running in another process")))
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
        Ok(self.column::<String>("spec")?.map(|text| serde_json::from_str(&text)).transpose()?)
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

    pub fn set_spec(&self, spec: &impl Serialize) -> Result<()> {
        let values = params![serde_json::to_string(spec)?, self.id];
        self.database().execute("UPDATE jobs SET spec = ? WHERE id = ?", values)?;
        Ok(())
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
    pub fn witness(&self) -> Option<String> {
        fs::read_to_string(self.witness_path()).ok()
    }

    /// Stores a text of constant length outside the state file. SQLite drops the damaged end of its log
    /// without a word, and only such a second record can show that.
    pub fn set_witness(&self, text: &str) -> Result<()> {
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
        Ok(self.column::<Option<String>>("position")?.flatten())
    }

    pub fn set_position(&self, position: &str) -> Result<()> {
        self.database()
            .prepare_cached("UPDATE jobs SET position = ? WHERE id = ?")?
            .execute(params![position, self.id])?;
        Ok(())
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
        self.column::<String>("status").is_ok_and(|status| status.as_deref() == Some("finished"))
    }

    pub fn set_status(&self, status: &str) -> Result<()> {
        self.database()
            .execute("UPDATE jobs SET status = ? WHERE id = ?", params![status, self.id])?;
        Ok(())
    }

    /// Makes `changes` durable together.
    pub fn atomically(&self, changes: impl FnOnce() -> Result<()>) -> Result<()> {
        let transaction = rusqlite::Transaction::new_unchecked(
            self.database(),
            rusqlite::TransactionBehavior::Immediate,
        )?;
        changes()?;
        Ok(transaction.commit()?)
    }

    fn column<T: rusqlite::types::FromSql>(&self, name: &'static str) -> Result<Option<T>> {
        Ok(self
            .database()
            .query_row(&format!("SELECT {name} FROM jobs WHERE id = ?"), [self.id], |row| {
                row.get(0)
            })
            .optional()?)
    }
}
