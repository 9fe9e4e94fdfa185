//! The SQLite file in which jobs live. See `docs/internals/formats.md`.

mod job;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use etcetera::BaseStrategy;
pub use job::{Job, JobKind, Listing};
use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use crate::Error;

const VERSION: i32 = 1;
/// "VRDS", which tells a state file from any other database.
const APPLICATION_ID: i32 = 0x5652_4453;

/// The extension of the file beside a job's lock that repeats how far the job has come.
const WITNESS: &str = "witness";

const SCHEMA: &str = "
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    subject TEXT NOT NULL,
    spec TEXT NOT NULL,
    position TEXT,
    status TEXT NOT NULL DEFAULT 'stopped',
    done INTEGER NOT NULL DEFAULT 0,
    progress REAL NOT NULL DEFAULT 0,
    updated INTEGER NOT NULL
);
CREATE TABLE chunks (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    rows TEXT NOT NULL,
    PRIMARY KEY (job, number)
);
CREATE TABLE leftovers (
    name TEXT NOT NULL,
    sink TEXT NOT NULL
);";

/// Where the state file is unless the user names one.
pub fn default_path() -> Result<PathBuf, Error> {
    let folders = etcetera::base_strategy::choose_native_strategy()
        .map_err(|_| Error::refused("there is no home folder; name a state file with --state"))?;
    Ok(folders.state_dir().unwrap_or_else(|| folders.data_dir()).join("verdis").join("state.db"))
}

type OpenError = Box<dyn std::error::Error>;

pub struct State {
    path: PathBuf,
    pub database: Connection,
}

impl State {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::open_to_write(path).map_err(|error| cannot_use(path, error))
    }

    fn open_to_write(path: &Path) -> Result<Self, OpenError> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        // An absolute path is never taken for one of SQLite's special names.
        let mut database = Connection::open(std::path::absolute(path)?)?;
        // Witnesses of a state file that someone has deleted would make the new one look damaged.
        if fs::metadata(path).is_ok_and(|file| file.len() == 0) {
            let folder = fs::canonicalize(path)?.with_added_extension("locks");
            for file in fs::read_dir(folder).into_iter().flatten().flatten() {
                if file.path().extension() == Some(WITNESS.as_ref()) {
                    _ = fs::remove_file(file.path());
                }
            }
        }
        let identity = prepare(&mut database)?;
        Self::accept(path, database, identity)
    }

    fn open_to_read(path: &Path) -> Result<Self, OpenError> {
        if let Ok(absolute) = fs::canonicalize(path) {
            let database = Connection::open_with_flags(absolute, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            let identity = identity(&database)?;
            // A kill can leave the file without its tables.
            if identity != (0, 0) {
                return Self::accept(path, database, identity);
            }
        }
        let database = Connection::open_in_memory()?;
        database.execute_batch(SCHEMA)?;
        Ok(Self { path: PathBuf::new(), database })
    }

    fn accept(path: &Path, database: Connection, identity: (i32, i32)) -> Result<Self, OpenError> {
        match identity {
            (APPLICATION_ID, VERSION) => Ok(Self { path: fs::canonicalize(path)?, database }),
            (APPLICATION_ID, newer) => Err(format!(
                "it has format version {newer}, and this Verdis reads version {VERSION}; upgrade Verdis"
            ).into()),
            _ => Err("it is another program's database".into()),
        }
    }

    fn lock_path(&self, name: &str) -> PathBuf {
        self.path.with_added_extension("locks").join(&blake3::hash(name.as_bytes()).to_hex()[..32])
    }

    /// Holds the job for this process. The system frees the lock however the process ends.
    fn lock(&self, name: &str) -> Result<Option<File>, Error> {
        let folder = self.path.with_added_extension("locks");
        let cannot = |error| {
            Error::refused(format_args!("cannot lock the job in {}: {error}", folder.display()))
        };
        fs::create_dir_all(&folder).map_err(cannot)?;
        let file = File::create(self.lock_path(name)).map_err(cannot)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(cannot(error)),
        }
    }
}

fn cannot_use(path: &Path, error: OpenError) -> Error {
    Error::refused(format_args!("cannot use the state file {}: {error}", path.display()))
}

/// The file's application id and version.
fn identity(database: &Connection) -> rusqlite::Result<(i32, i32)> {
    let read = |name| database.pragma_query_value(None, name, |row| row.get(0));
    Ok((read("application_id")?, read("user_version")?))
}

/// Creates the tables in an empty file, and returns its [`identity`].
fn prepare(database: &mut Connection) -> rusqlite::Result<(i32, i32)> {
    database.busy_timeout(Duration::from_secs(30))?;
    let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let has_tables = transaction.prepare("SELECT 1 FROM sqlite_schema")?.exists([])?;
    if !has_tables && identity(&transaction)?.1 == 0 {
        transaction.execute_batch(SCHEMA)?;
        transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
        transaction.pragma_update(None, "user_version", VERSION)?;
    }
    let identity = identity(&transaction)?;
    transaction.commit()?;
    if identity == (APPLICATION_ID, VERSION) {
        // Switching to WAL ignores the busy timeout. If another process is in the way, the next open does it.
        _ = database.pragma_update(None, "journal_mode", "WAL");
        database.execute_batch(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON",
        )?;
    }
    Ok(identity)
}
