//! What the SQL sinks share: their two tables, and how `:name` is bound.

use std::borrow::Cow;

use crate::replay::Entry;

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

/// The parameter for the entry's time. It is the only one that is a number.
pub(super) const MILLIS: &str = "_ms";

/// A statement's parameters, in order.
#[derive(Debug, Default)]
pub(super) struct Parameters {
    pub(super) names: Vec<String>,
    ever_bound: Vec<bool>,
}

impl Parameters {
    pub(super) fn new(names: Vec<String>) -> Self {
        Self { ever_bound: Vec::new(), names }
    }

    /// A field that the entry lacks is NULL.
    pub(super) fn values<'a>(&mut self, entry: &'a Entry) -> Vec<Option<Cow<'a, [u8]>>> {
        let own = |text: String| Some(Cow::Owned(text.into_bytes()));
        let value = |name: &String| match name.as_str() {
            "_id" => own(entry.id().to_string()),
            MILLIS => own(entry.id().millis().to_string()),
            "_key" => own(entry.idempotency_key()),
            "_json" => own(entry.to_json()),
            field => entry.get(field).map(Cow::Borrowed),
        };
        let values: Vec<_> = self.names.iter().map(value).collect();
        self.ever_bound.resize(values.len(), false);
        self.ever_bound.iter_mut().zip(&values).for_each(|(ever, value)| *ever |= value.is_some());
        values
    }

    pub(super) fn never_bound(&self) -> impl Iterator<Item = &str> {
        self.names
            .iter()
            .zip(&self.ever_bound)
            .filter(|(_, ever)| !**ever)
            .map(|(name, _)| name.as_str())
    }
}
