//! Checkpoints and keys in an SQLite file, for the SQLite sink and for sinks that keep none themselves.

use std::path::Path;
use std::time::Duration;

use rusqlite::TransactionBehavior::Immediate;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OptionalExtension};

use crate::streams::brief_debug;
use crate::streams::entry::SinkError;
use crate::streams::sink::tables::{self, Database, Parameter, Recorder, Tables, Write};
use crate::streams::sink::{Checkpoint, Store};
use crate::verdict::Error;

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

/// A [`Store`] in an SQLite file, which makes a job resumable if its sink keeps no checkpoint.
///
/// It uses the tables `verdis_replay_jobs` and `verdis_replay_keys`.
pub struct SqliteStore {
    pub(super) database: Connection,
    pub(super) recorder: Recorder,
}

impl SqliteStore {
    /// Opens the file, or creates it.
    ///
    /// # Errors
    /// If it cannot be opened.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        // An absolute path is never taken for one of SQLite's special names.
        let full = std::path::absolute(path).map_err(Error::invalid)?;
        Self::of(Connection::open(full))
            .map_err(|error| Error::invalid(format_args!("cannot use {}: {error}", path.display())))
    }

    /// A store on disk that vanishes with the process. It keeps the keys of a replay that is no job
    /// out of memory.
    ///
    /// # Errors
    /// If it cannot be made.
    pub fn temporary() -> Result<Self, Error> {
        Self::of(Connection::open("")).map_err(Error::invalid)
    }

    /// Removes a job's checkpoint and keys.
    ///
    /// # Errors
    /// If the database cannot be written.
    pub fn forget(&mut self, job: &str) -> Result<(), Error> {
        let mut forget = || {
            let transaction = self.database.transaction_with_behavior(Immediate)?;
            create_tables(&transaction, Tables::Checkpoints)?;
            for delete in tables::FORGET_JOB {
                transaction.execute(delete, [job])?;
            }
            transaction.commit()
        };
        forget().map_err(|error| SinkError::from(error).to_error())
    }

    fn of(database: rusqlite::Result<Connection>) -> rusqlite::Result<Self> {
        let database = database?;
        database.busy_timeout(BUSY_TIMEOUT)?;
        database.execute_batch(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON",
        )?;
        Ok(Self { database, recorder: Recorder::new(Database::Sqlite) })
    }
}

pub(super) fn create_tables(database: &Connection, tables: Tables) -> rusqlite::Result<()> {
    database.execute_batch(&tables.create(Database::Sqlite).join("; "))
}

/// The text in the query's first row, if there is one.
pub(super) fn load(
    database: &Connection,
    query: &str,
    name: &str,
) -> rusqlite::Result<Option<String>> {
    Ok(database.prepare_cached(query)?.query_row([name], |row| row.get(0)).optional()?.flatten())
}

pub(super) fn has_seen(database: &Connection, job: &str, key: &str) -> rusqlite::Result<bool> {
    database
        .prepare_cached("SELECT 1 FROM verdis_replay_keys WHERE job = ? AND key = ?")?
        .exists([job, key])
}

pub(super) fn add_key(database: &Connection, job: &str, key: &str) -> rusqlite::Result<()> {
    database.prepare_cached(tables::ADD_KEY)?.execute([job, key]).map(drop)
}

pub(super) fn write(database: &Connection, write: Write) -> Result<(), SinkError> {
    let mut statement = database.prepare_cached(write.sql)?;
    for (index, value) in write.values.iter().enumerate() {
        let value = match value {
            Parameter::Text(text) => ValueRef::Text(text.as_bytes()),
            Parameter::Integer(number) => ValueRef::Integer(*number),
            Parameter::Texts(_) => return Err(SinkError::new("SQLite has no arrays").fatal()),
        };
        statement.raw_bind_parameter(index + 1, value)?;
    }
    match statement.raw_execute()? {
        0 => write.if_unchanged.map_or(Ok(()), Err),
        _ => Ok(()),
    }
}

impl Store for SqliteStore {
    fn peek(&mut self, job: &str) -> Result<Option<Checkpoint>, SinkError> {
        if !self.database.table_exists(None, "verdis_replay_jobs")? {
            return Ok(None);
        }
        let text = load(&self.database, tables::LOAD_CHECKPOINT, job)?;
        Ok(text.map(|text| text.parse()).transpose()?)
    }

    fn open(&mut self, job: &str) -> Result<Option<Checkpoint>, SinkError> {
        self.recorder.begin(job)?;
        let transaction = self.database.transaction_with_behavior(Immediate)?;
        create_tables(&transaction, Tables::Checkpoints)?;
        transaction.execute(tables::TAKE_OVER, [job, &self.recorder.owner])?;
        let text = load(&transaction, tables::LOAD_CHECKPOINT, job)?;
        let checkpoint = text.map(|text| text.parse()).transpose()?;
        transaction.commit()?;
        Ok(checkpoint)
    }

    fn save(&mut self, job: &str, checkpoint: &Checkpoint, keys: &[&str]) -> Result<(), SinkError> {
        let transaction = self.database.transaction_with_behavior(Immediate)?;
        write(&transaction, Write::checkpoint(job, &self.recorder.owner, checkpoint))?;
        keys.iter().try_for_each(|key| add_key(&transaction, job, key))?;
        Ok(transaction.commit()?)
    }

    fn has_seen(&mut self, job: &str, key: &str) -> Result<bool, SinkError> {
        Ok(has_seen(&self.database, job, key)?)
    }
}

brief_debug!(SqliteStore, this => path: this.database.path());
