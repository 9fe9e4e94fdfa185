//! What a job stores between runs. See `docs/formats.md`.

pub(crate) mod gap_file;
pub(crate) mod gap_tracker;
#[cfg(test)]
mod gap_tracker_tests;
pub(crate) mod job_state;
pub(crate) mod progress;
mod suspects;

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::job_state::{FileState, JobState, SentLines, StreamState};
use crate::streams::entry::id::StoredId;
use crate::streams::entry::{SinkError, StreamId};
use crate::verdict::{Cause, Error};

const VERSION: u32 = 2;

/// What a job needs to resume: its window, and how far it has come.
///
/// Only those who write a [`Store`] or an exactly-once [`Sink`](crate::replay::Sink) handle one. They keep it
/// as text, with `to_string` and `parse`.
///
/// It holds ids and digests, and no values. For several streams it holds their keys too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint(pub(crate) Box<JobState>);

/// A [`JobState`] as JSON.
#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    v: u32,
    identity: Cow<'a, Identity>,
    after: Option<StoredId>,
    last: Option<StoredId>,
    /// Version 1, which is no longer written, has its one stream's fields here.
    #[serde(flatten)]
    only: Option<Cow<'a, StreamState>>,
    streams: Option<Vec<Cow<'a, StreamState>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<FileState>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sent: Option<SentLines>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ahead: Option<u64>,
    mark: Option<Cow<'a, str>>,
    #[serde(default)]
    is_closed: bool,
    #[serde(default)]
    total: u64,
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

impl<'a> Stored<'a> {
    fn of(state: &'a JobState) -> Self {
        Self {
            v: VERSION,
            identity: Cow::Borrowed(&state.identity),
            after: state.after,
            last: state.last,
            only: None,
            streams: Some(state.streams.iter().map(|stream| Cow::Borrowed(&**stream)).collect()),
            file: state.file,
            sent: state.sent,
            ahead: Some(state.ahead).filter(|&ahead| ahead > 0),
            mark: state.mark.as_deref().map(Cow::Borrowed),
            is_closed: state.is_closed,
            total: state.total,
        }
    }

    /// `None` if it lacks what its version must have.
    fn into_state(self) -> Option<JobState> {
        let streams = match self.v {
            1 => vec![self.only?],
            VERSION => self.streams?,
            _ => return None,
        };
        Some(JobState {
            identity: self.identity.into_owned(),
            after: self.after,
            last: self.last,
            streams: streams.into_iter().map(|stream| Arc::new(stream.into_owned())).collect(),
            file: self.file,
            sent: self.sent,
            ahead: self.ahead.unwrap_or(0),
            mark: self.mark.map(Cow::into_owned),
            is_closed: self.is_closed,
            total: self.total,
        })
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(&Stored::of(&self.0)).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Checkpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            v: u32,
        }
        if let Some(state) = serde_json::from_str(text).ok().and_then(Stored::into_state) {
            return Ok(Self(Box::new(state)));
        }
        let message = match serde_json::from_str(text) {
            Ok(Versioned { v }) if v > VERSION => format!(
                "the job's checkpoint has format version {v}, and this Verdis reads up to version {VERSION}; upgrade Verdis"
            ),
            Ok(Versioned { v }) => {
                format!("the job's checkpoint, of format version {v}, is damaged")
            }
            Err(_) => "the job's checkpoint is damaged".to_owned(),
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
