//! What a job stores between runs. See `docs/formats.md`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::gap::GapSpan;
use super::gap_tracker::GapTracker;
use super::id::StoredId;
use super::{SinkError, StreamId};
use crate::verdict::{Cause, Error};

const VERSION: u32 = 1;

/// What a job needs to resume: its window, and how far it has come.
///
/// Only those who write a [`Store`] or an exactly-once [`Sink`](super::Sink) handle one. They keep it
/// as text, with `to_string` and `parse`.
///
/// It holds ids and digests, and no keys or values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint(pub(super) Box<JobState>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct JobState {
    v: u32,
    pub(super) identity: Identity,
    /// The window as it was asked for, resolved when the job started.
    pub(super) after: Option<StoredId>,
    pub(super) last: Option<StoredId>,
    /// Where reading began.
    pub(super) origin: StoredId,
    #[serde(rename = "watch")]
    pub(super) tracker: GapTracker,
    /// What the sink's `flush` returned.
    pub(super) mark: Option<String>,
    /// The last run was not killed and met no error, so it had no effects past this checkpoint.
    #[serde(default)]
    pub(super) is_closed: bool,
    /// The gaps that the job has passed, in any of its runs.
    #[serde(default)]
    pub(super) gaps: Vec<GapSpan>,
    /// How many entries it has finished.
    #[serde(default)]
    pub(super) total: u64,
}

/// What must not change while a job lives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Identity {
    pub(super) key: String,
    pub(super) window: [String; 2],
    pub(super) filter: String,
    pub(super) keys: String,
    #[serde(default)]
    pub(super) target: String,
}

impl Identity {
    /// A run that catches up may leave out the window's end, since it moves that end anyway.
    pub(super) fn check(&self, now: &Self, catches_up: bool) -> Result<(), Error> {
        let differences = [
            (self.key != now.key, "another stream key"),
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
                "the job was started with {what}; resume it as it was, choose another name, or forget it"
            )))
        })
    }
}

impl JobState {
    pub(super) fn new(
        identity: Identity,
        bounds: [Option<StreamId>; 2],
        tracker: GapTracker,
    ) -> Self {
        let [after, last] = bounds.map(|bound| bound.map(StoredId));
        let (origin, gaps) = (StoredId(tracker.cursor), Vec::new());
        Self {
            v: VERSION,
            identity,
            after,
            last,
            origin,
            tracker,
            mark: None,
            is_closed: false,
            gaps,
            total: 0,
        }
    }
}

impl Checkpoint {
    /// Every entry up to this id is finished.
    #[must_use]
    pub fn position(&self) -> StreamId {
        self.0.tracker.cursor
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(&self.0).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Checkpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            v: u32,
        }
        let message = match (serde_json::from_str(text), serde_json::from_str(text)) {
            (Ok(Versioned { v: VERSION }), Ok(state)) => return Ok(Self(state)),
            (Ok(Versioned { v }), _) if v > VERSION => {
                format!(
                    "the job's checkpoint has format version {v}, and this Verdis reads version {VERSION}; upgrade Verdis"
                )
            }
            _ => "the job's checkpoint is damaged".to_owned(),
        };
        Err(Error::new(Cause::Unsupported, message))
    }
}

/// Keeps checkpoints, and the idempotency keys seen, for sinks that do not keep their own.
///
/// `SqliteStore` (feature `sqlite`) is a ready-made one. The calls block the replay's task. `save` comes about ten times a second.
pub trait Store: Send {
    /// Reads the job's checkpoint, and changes nothing. See [`Sink::peek`](super::Sink::peek).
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
