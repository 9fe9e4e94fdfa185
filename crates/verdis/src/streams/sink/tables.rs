//! How a database keeps checkpoints and tallies: the tables, and what each page writes to them. No I/O.
//!
//! The SQLite and PostgreSQL sinks and Python's `db=` only run these statements. `$1`, `$2` and so on
//! first appear in that order, since SQLite numbers parameters by their first use.

use super::page::Page;
use super::taken_over;
use crate::streams::entry::SinkError;

const JOBS: &str = "CREATE TABLE IF NOT EXISTS verdis_replay_jobs (job TEXT PRIMARY KEY, owner TEXT NOT NULL, checkpoint TEXT)";
const KEYS: &str = "CREATE TABLE IF NOT EXISTS verdis_replay_keys (job TEXT NOT NULL, key TEXT NOT NULL, PRIMARY KEY (job, key))";
/// `verdis_tally_keys` says when each of a group's keys in `verdis_replay_keys` was added.
const TALLIES: [&str; 3] = [
    "CREATE TABLE IF NOT EXISTS verdis_tallies (name TEXT PRIMARY KEY, tally TEXT NOT NULL)",
    "CREATE TABLE IF NOT EXISTS verdis_tally_keys (job TEXT NOT NULL, key TEXT NOT NULL, millis BIGINT NOT NULL, PRIMARY KEY (job, key))",
    "CREATE INDEX IF NOT EXISTS verdis_tally_keys_by_age ON verdis_tally_keys (job, millis)",
];

/// Makes `$2` the owner of the job `$1`, so that an earlier run's pages can no longer commit.
pub const TAKE_OVER: &str = "INSERT INTO verdis_replay_jobs (job, owner) VALUES ($1, $2)
    ON CONFLICT (job) DO UPDATE SET owner = excluded.owner";
/// Reads the checkpoint of the job `$1`.
pub const LOAD_CHECKPOINT: &str = "SELECT checkpoint FROM verdis_replay_jobs WHERE job = $1";
/// Notes that the job `$1` has seen the event `$2`. It changes no row if that was so before.
pub const ADD_KEY: &str =
    "INSERT INTO verdis_replay_keys (job, key) VALUES ($1, $2) ON CONFLICT DO NOTHING";
/// Locks the row of the tally `$1`, which it makes if need be.
pub const LOCK_TALLY: &str = "INSERT INTO verdis_tallies (name, tally) VALUES ($1, '')
    ON CONFLICT (name) DO UPDATE SET tally = verdis_tallies.tally";
/// Reads the tally `$1`.
pub const LOAD_TALLY: &str = "SELECT tally FROM verdis_tallies WHERE name = $1";
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(super) const FORGET_JOB: [&str; 2] = [
    "DELETE FROM verdis_replay_keys WHERE job = $1",
    "DELETE FROM verdis_replay_jobs WHERE job = $1",
];
const FORGET_OLD_KEYS: [&str; 2] = [
    "DELETE FROM verdis_replay_keys WHERE job = $1
        AND key IN (SELECT key FROM verdis_tally_keys WHERE job = $1 AND millis < $2)",
    "DELETE FROM verdis_tally_keys WHERE job = $1 AND millis < $2",
];

/// A kind of database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Database {
    /// SQLite.
    Sqlite,
    /// PostgreSQL.
    Postgres,
}

/// The tables that a job or a consumer group needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tables {
    /// A replay's.
    Checkpoints,
    /// A consumer group's.
    Tallies,
}

impl Tables {
    /// A query that gives a row of text if they exist. Asking first spares the lock, and serves a user
    /// who may not create tables.
    #[must_use]
    pub fn exist(self, database: Database) -> String {
        let [one, other] = match self {
            Self::Checkpoints => ["verdis_replay_jobs", "verdis_replay_keys"],
            Self::Tallies => ["verdis_tallies", "verdis_tally_keys"],
        };
        let exists = |table| match database {
            Database::Sqlite => {
                format!("EXISTS (SELECT 1 FROM sqlite_master WHERE name = '{table}')")
            }
            Database::Postgres => format!("to_regclass('{table}') IS NOT NULL"),
        };
        format!("SELECT CAST('yes' AS TEXT) WHERE {} AND {}", exists(one), exists(other))
    }

    /// The statements that create them, in one transaction.
    #[must_use]
    pub fn create(self, database: Database) -> Vec<String> {
        let mut statements = match database {
            Database::Sqlite => vec![format!("{KEYS} WITHOUT ROWID")],
            // Without the lock, one of two processes that start together would fail.
            Database::Postgres => vec![
                "SELECT pg_advisory_xact_lock(hashtext('verdis_replay_jobs'))".to_owned(),
                KEYS.to_owned(),
            ],
        };
        match self {
            Self::Checkpoints => statements.push(JOBS.to_owned()),
            Self::Tallies => statements.extend(TALLIES.map(str::to_owned)),
        }
        statements
    }
}

/// A statement's parameter.
#[derive(Clone, Debug)]
pub enum Parameter {
    /// A `TEXT`.
    Text(String),
    /// A `BIGINT`.
    Integer(i64),
    /// A `TEXT[]`. Only PostgreSQL is given one.
    Texts(Vec<String>),
}

/// A statement that records progress.
#[derive(Clone, Debug)]
pub struct Write {
    /// Its text.
    pub sql: &'static str,
    /// The values for `$1`, `$2` and so on.
    pub values: Vec<Parameter>,
    /// If it changes no row, the transaction must be rolled back with this error.
    pub if_unchanged: Option<SinkError>,
}

impl Write {
    fn new(sql: &'static str, values: impl Into<Vec<Parameter>>) -> Self {
        Self { sql, values: values.into(), if_unchanged: None }
    }

    /// Stores a checkpoint, unless another run has taken the job over.
    pub(super) fn checkpoint(job: &str, owner: &str, checkpoint: &impl ToString) -> Self {
        let sql = "UPDATE verdis_replay_jobs SET checkpoint = $1 WHERE job = $2 AND owner = $3";
        let values = [Parameter::Text(checkpoint.to_string()), text(job), text(owner)];
        Self { if_unchanged: Some(taken_over()), ..Self::new(sql, values) }
    }

    /// Stores a tally that was read under a lock.
    #[must_use]
    pub fn tally(name: &str, tally: &super::tally::Tally) -> Self {
        let sql = "INSERT INTO verdis_tallies (name, tally) VALUES ($1, $2)
            ON CONFLICT (name) DO UPDATE SET tally = excluded.tally";
        Self::new(sql, [text(name), Parameter::Text(tally.to_string())])
    }
}

fn text(value: &str) -> Parameter {
    Parameter::Text(value.to_owned())
}

/// The tally that must be locked and read before [`Recorder::writes`], if the page commits one.
#[must_use]
pub fn tally_of<'a>(page: &'a Page<'_>) -> Option<&'a str> {
    Some(&page.group()?.tally_name)
}

/// A run that records its pages in a database.
#[derive(Clone, Debug)]
pub struct Recorder {
    /// The name under which its checkpoint and keys are kept.
    pub job: String,
    /// A random name for this run.
    pub owner: String,
    database: Database,
}

impl Recorder {
    /// A run that has no job yet.
    #[must_use]
    pub fn new(database: Database) -> Self {
        Self { job: String::new(), owner: String::new(), database }
    }

    /// Begins a run of `job`, under a new owner's name.
    ///
    /// # Errors
    /// If the system gives no random numbers.
    pub fn begin(&mut self, job: &str) -> Result<(), SinkError> {
        job.clone_into(&mut self.job);
        self.owner = super::contract::new_owner()?;
        Ok(())
    }

    /// What ends a page's transaction: its checkpoint or tally, after the entries reported so far and all
    /// before the index `end`, if there is one. `stored` is the text of the [page's tally](tally_of).
    ///
    /// # Errors
    /// The page must be rolled back, and the error returned.
    pub fn writes(
        &self,
        page: &mut Page<'_>,
        stored: Option<&str>,
        end: Option<usize>,
    ) -> Result<Vec<Write>, SinkError> {
        let job = self.job.as_str();
        if page.group().is_none() {
            let checkpoint = match end {
                Some(end) => page.checkpoint_before(end),
                None => page.checkpoint(),
            };
            return Ok(vec![Write::checkpoint(job, &self.owner, &checkpoint)]);
        }
        let has_key_fields = page.has_key_fields();
        let (tally, keys) = page.tally_before(stored, end.unwrap_or(0))?;
        let (group, _) = page.group_mut()?;
        let mut writes = vec![Write::tally(&group.tally_name, &tally)];
        if has_key_fields {
            let date = |sql, keys| {
                Write::new(sql, [text(job), keys, Parameter::Integer(group.now_millis)])
            };
            match self.database {
                Database::Sqlite => {
                    let sql =
                        "INSERT INTO verdis_tally_keys VALUES ($1, $2, $3) ON CONFLICT DO NOTHING";
                    writes.extend(keys.into_iter().map(|key| date(sql, Parameter::Text(key))));
                }
                Database::Postgres => {
                    let sql = "INSERT INTO verdis_tally_keys SELECT $1, unnest(CAST($2 AS TEXT[])), $3 ON CONFLICT DO NOTHING";
                    writes.push(date(sql, Parameter::Texts(keys)));
                }
            }
            let oldest = Parameter::Integer(group.forget_before_millis);
            writes.extend(FORGET_OLD_KEYS.map(|sql| Write::new(sql, [text(job), oldest.clone()])));
        }
        Ok(writes)
    }
}
