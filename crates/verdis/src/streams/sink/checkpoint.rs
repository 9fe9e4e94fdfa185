//! What a job stores between runs. See `docs/internals/formats.md`.

pub(crate) mod gap_file;
pub(crate) mod gap_tracker;
#[cfg(test)]
mod gap_tracker_tests;
pub(crate) mod job_state;
pub(crate) mod progress;
mod suspects;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::job_state::JobState;
use crate::streams::entry::{SinkError, StreamId};
use crate::verdict::{Cause, Error};

const VERSION: u64 = 2;

/// What a job needs to resume: its window, and how far it has come.
///
/// Only those who write a [`Store`] or an exactly-once [`Sink`](crate::replay::Sink) handle one. They keep it
/// as text, with `to_string` and `parse`.
///
/// It holds ids and digests, and no values. For several streams it holds their keys too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint(pub(crate) Box<JobState>);

/// A [`JobState`] as JSON.
#[derive(Serialize)]
struct Stored<'a> {
    v: u64,
    #[serde(flatten)]
    state: &'a JobState,
}

/// What must not change while a job lives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) key: String,
    pub(crate) window: [String; 2],
    pub(crate) filter: String,
    pub(crate) keys: String,
    #[serde(default)]
    pub(crate) target: String,
}

impl Identity {
    /// A run that catches up may leave out the window's end, since it moves that end anyway.
    pub(crate) fn check(&self, now: &Self, catches_up: bool) -> Result<(), Error> {
        let differences = [
            (self.key != now.key, "another stream key, pattern or file"),
            (self.window[0] != now.window[0], "another window"),
            (
                self.window[1] != now.window[1] && !(catches_up && now.window[1].is_empty()),
                "another window",
            ),
            (self.filter != now.filter, "another filter"),
            (self.keys != now.keys, "another source or other key fields"),
            (self.target != now.target, "another target"),
        ];
        differences.into_iter().find(|difference| difference.0).map_or(Ok(()), |(_, what)| {
            Err(Error::invalid(format_args!(
                "the job was started with {what}; resume it as it was, since under another name or after forgetting it all entries apply again"
            )))
        })
    }
}

impl Checkpoint {
    /// Its state, unless it is that of another replay than `identity` describes.
    pub(crate) fn accept(self, identity: &Identity, catches_up: bool) -> Result<JobState, Error> {
        self.0.identity.check(identity, catches_up)?;
        Ok(*self.0)
    }

    /// Every entry up to this id is finished. In a file, it is the id of the last finished entry.
    #[must_use]
    pub fn position(&self) -> StreamId {
        self.0.position()
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stored = Stored { v: VERSION, state: &self.0 };
        f.write_str(&serde_json::to_string(&stored).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Checkpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut json: Value = serde_json::from_str(text).unwrap_or_default();
        let version = json["v"].as_u64();
        if version == Some(1) {
            // It has the fields of its one stream at the top.
            json["streams"] = vec![json.clone()].into();
        }
        let message = match (version, serde_json::from_value(json)) {
            (Some(1..=VERSION), Ok(state)) => return Ok(Self(state)),
            (Some(v), _) if v > VERSION => format!(
                "the job's checkpoint has format version {v}, and this Verdis reads up to version {VERSION}; upgrade Verdis"
            ),
            (Some(v), _) => format!("the job's checkpoint, of format version {v}, is damaged"),
            (None, _) => "the job's checkpoint is damaged".to_owned(),
        };
        Err(Error::new(Cause::Unsupported, message))
    }
}

/// Keeps checkpoints, and the idempotency keys seen, for sinks that do not keep their own.
///
/// `SqliteStore` (feature `sqlite`) is a ready-made one. The calls block the replay's task. `save` comes about ten times a second.
pub trait Store: Send {
    /// Reads the job's checkpoint, and changes nothing. See [`Sink::peek`](crate::replay::Sink::peek).
    ///
    /// # Errors
    /// End the replay before any effect.
    fn peek(&mut self, job: &str) -> Result<Option<Checkpoint>, SinkError> {
        _ = job;
        Ok(None)
    }

    /// Takes the job over, and returns its checkpoint if it has one.
    ///
    /// # Errors
    /// End the replay before any effect.
    fn open(&mut self, job: &str) -> Result<Option<Checkpoint>, SinkError>;

    /// Stores the checkpoint and adds the keys, durably and in one step. It should fail if another
    /// process has opened the job since.
    ///
    /// # Errors
    /// End the replay.
    fn save(&mut self, job: &str, checkpoint: &Checkpoint, keys: &[&str]) -> Result<(), SinkError>;

    /// Whether `save` was given this key. It is asked only if there are key fields.
    ///
    /// # Errors
    /// End the replay.
    fn has_seen(&mut self, job: &str, key: &str) -> Result<bool, SinkError>;
}
