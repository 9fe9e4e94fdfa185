//! What the SQL sinks share: their two tables, and how `:name` is bound.

#[cfg(feature = "sqlite")]
pub(super) mod comparisons;
mod statements;

use std::borrow::Cow;
use std::ops::Range;

pub(super) use self::statements::Dialect;
use crate::replay::{Entry, SinkError};

pub(super) const JOBS: &str = "CREATE TABLE IF NOT EXISTS verdis_replay_jobs (job TEXT PRIMARY KEY, owner TEXT NOT NULL, checkpoint TEXT)";
pub(super) const KEYS: &str = "CREATE TABLE IF NOT EXISTS verdis_replay_keys (job TEXT NOT NULL, key TEXT NOT NULL, PRIMARY KEY (job, key))";
pub(super) const TAKE_OVER: &str = "INSERT INTO verdis_replay_jobs (job, owner) VALUES ($1, $2)
    ON CONFLICT (job) DO UPDATE SET owner = excluded.owner RETURNING checkpoint";
pub(super) const PEEK: &str = "SELECT checkpoint FROM verdis_replay_jobs WHERE job = $1";
pub(super) const SAVE: &str =
    "UPDATE verdis_replay_jobs SET checkpoint = $1 WHERE job = $2 AND owner = $3";
pub(super) const FORGET: [&str; 2] = [
    "DELETE FROM verdis_replay_keys WHERE job = $1",
    "DELETE FROM verdis_replay_jobs WHERE job = $1",
];

/// A COMMIT would separate a page's effects from its checkpoint.
pub(super) const TRANSACTION_VERBS: [&str; 7] =
    ["begin", "start", "commit", "end", "rollback", "savepoint", "release"];
pub(super) const IN_A_TRANSACTION: &str =
    "an entry's statements are in a transaction already, so leave out BEGIN, COMMIT and the like";

/// How a message names one of `count` statements.
pub(super) fn which(index: usize, count: usize) -> String {
    if count == 1 { "the statement".to_owned() } else { format!("statement {}", index + 1) }
}

/// The statements that run for each entry.
#[derive(Clone, Debug, Default)]
pub(super) struct Statements {
    /// Each one's text as the database takes it, and which of `names` are its parameters.
    pub(super) list: Vec<(String, Range<usize>)>,
    pub(super) names: Vec<String>,
    /// The names that an entry may lack.
    pub(super) optional: Vec<String>,
    ever_bound: Vec<bool>,
}

/// A value for each parameter. `None` is NULL.
pub(super) type Values<'a> = Vec<Option<Cow<'a, [u8]>>>;

impl Statements {
    pub(super) fn push(&mut self, text: String, names: Vec<String>) {
        let start = self.names.len();
        self.names.extend(names);
        self.list.push((text, start..self.names.len()));
    }

    /// A missing value fails the entry, since a misspelt name would otherwise write NULL everywhere.
    pub(super) fn value<'a>(
        &self,
        entry: &'a Entry,
        name: &String,
    ) -> Result<Option<Cow<'a, [u8]>>, SinkError> {
        match entry.parameter(name)? {
            None if !self.optional.contains(name) => Err(SinkError::new(format_args!(
                "it has no value for {}, which is not declared optional",
                name.escape_debug()
            ))),
            value => Ok(value),
        }
    }

    pub(super) fn values<'a>(&mut self, entry: &'a Entry) -> Result<Values<'a>, SinkError> {
        let values: Values<'a> =
            self.names.iter().map(|name| self.value(entry, name)).collect::<Result<_, _>>()?;
        self.ever_bound.resize(values.len(), false);
        self.ever_bound.iter_mut().zip(&values).for_each(|(ever, value)| *ever |= value.is_some());
        Ok(values)
    }

    #[cfg(feature = "postgres")]
    pub(super) fn preview(&self, entry: &Entry) -> Result<(), SinkError> {
        self.names.iter().try_for_each(|name| self.value(entry, name).map(drop))
    }

    pub(super) fn never_bound(&self) -> impl Iterator<Item = &str> {
        let unbound = self.names.iter().zip(&self.ever_bound).filter(|(_, ever)| !**ever);
        std::collections::BTreeSet::from_iter(unbound.map(|(name, _)| name.as_str())).into_iter()
    }
}
