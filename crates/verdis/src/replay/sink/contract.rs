//! What a replay asks of its sink.

use std::any::Any;
use std::fmt;

use crate::replay::{Checkpoint, Page};
use crate::verdict::{Cause, Error, Verdict};

/// Where a replay's entries go.
///
/// A sink that only implements [`deliver`](Self::deliver) gets each entry at least once. For exactly
/// once, it [keeps the checkpoint](Self::keeps_checkpoint) in the same transaction as its effects.
pub trait Sink: Send {
    /// Applies the page's entries in order, and tells the page what became of each.
    ///
    /// # Errors
    /// End the replay. One entry's failure goes to [`Page::failed`] instead. If the sink keeps the
    /// checkpoint, nothing of the page counts as delivered after an error.
    fn deliver(
        &mut self,
        page: &mut Page<'_>,
    ) -> impl Future<Output = Result<(), SinkError>> + Send;

    /// Whether it stores [`Page::checkpoint`] atomically with every page, empty ones included, and
    /// returns it from [`open`](Self::open).
    fn keeps_checkpoint(&self) -> bool {
        false
    }

    /// What must not change about the sink while a job lives, such as its key or statement. The
    /// checkpoint holds a digest of it.
    fn target(&self) -> Option<&[u8]> {
        None
    }

    /// Comes once, before the first page. A sink that keeps the checkpoint takes the job over here,
    /// so that a page from an earlier process can no longer commit, and returns the checkpoint.
    ///
    /// # Errors
    /// End the replay before any effect.
    fn open(
        &mut self,
        opening: &Opening<'_>,
    ) -> impl Future<Output = Result<Option<Checkpoint>, SinkError>> + Send {
        _ = opening;
        async { Ok(None) }
    }

    /// Makes the effects so far durable, before a [`Store`](crate::replay::Store) saves the
    /// checkpoint. The text that it returns is saved with it, and comes back as [`Opening::mark`].
    ///
    /// # Errors
    /// End the replay.
    fn flush(&mut self) -> Result<Option<String>, SinkError> {
        Ok(None)
    }

    /// Removes the checkpoint and the keys that it keeps for `job`, so that the name starts afresh.
    ///
    /// # Errors
    /// If they cannot be removed.
    fn forget(&mut self, job: &str) -> impl Future<Output = Result<(), SinkError>> + Send {
        _ = job;
        async { Ok(()) }
    }
}

impl<S: Sink> Sink for &mut S {
    fn deliver(
        &mut self,
        page: &mut Page<'_>,
    ) -> impl Future<Output = Result<(), SinkError>> + Send {
        S::deliver(self, page)
    }

    fn keeps_checkpoint(&self) -> bool {
        S::keeps_checkpoint(self)
    }

    fn target(&self) -> Option<&[u8]> {
        S::target(self)
    }

    fn open(
        &mut self,
        opening: &Opening<'_>,
    ) -> impl Future<Output = Result<Option<Checkpoint>, SinkError>> + Send {
        S::open(self, opening)
    }

    fn flush(&mut self) -> Result<Option<String>, SinkError> {
        S::flush(self)
    }

    fn forget(&mut self, job: &str) -> impl Future<Output = Result<(), SinkError>> + Send {
        S::forget(self, job)
    }
}

/// The run that a [`Sink`] is opened for.
#[derive(Clone, Copy, Debug)]
pub struct Opening<'a> {
    pub(in crate::replay) job: &'a str,
    pub(in crate::replay) is_resumable: bool,
    pub(in crate::replay) mark: Option<&'a str>,
    pub(in crate::replay) was_closed: bool,
}

impl<'a> Opening<'a> {
    /// The job's name. A replay without a job gets a random one, which is forgotten at its end.
    #[must_use]
    pub fn job(&self) -> &'a str {
        self.job
    }

    /// Whether the replay is a job.
    #[must_use]
    pub fn is_resumable(&self) -> bool {
        self.is_resumable
    }

    /// What [`Sink::flush`] returned for the checkpoint that the job resumes from.
    #[must_use]
    pub fn mark(&self) -> Option<&'a str> {
        self.mark
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reach {
    Entry,
    /// The entry had some of its effects, so it must not run again.
    PartOfEntry,
    Sink,
}

/// Why a sink, a store or one entry failed. Any error converts into it with `?`.
#[derive(Clone, Debug)]
pub struct SinkError {
    error: Error,
    reach: Reach,
}

impl SinkError {
    /// A failure of one entry, which a dead letter can take.
    pub fn new(message: impl fmt::Display) -> Self {
        Self { error: Error::new(Cause::Sink, message), reach: Reach::Entry }
    }

    /// Makes it end the replay even with a dead letter: the next entry would fare no better.
    #[must_use]
    pub fn fatal(self) -> Self {
        Self { reach: Reach::Sink, ..self }
    }

    pub(super) fn in_part(self) -> Self {
        Self { reach: Reach::PartOfEntry, ..self }
    }

    /// The page may have been committed.
    pub(super) fn in_doubt(self) -> Self {
        Self { error: self.error.with_verdict(Verdict::Unknown), ..self }
    }

    pub(in crate::replay) fn is_fatal(&self) -> bool {
        self.reach == Reach::Sink
    }

    pub(in crate::replay) fn has_applied_in_part(&self) -> bool {
        self.reach == Reach::PartOfEntry
    }

    /// Once entries may have had effects, nothing counts as bad input any more.
    pub(in crate::replay) fn to_error(&self) -> Error {
        match self.error.cause() {
            Cause::Invalid | Cause::Denied | Cause::Credentials | Cause::Unsupported => {
                self.error.clone().with_cause(Cause::Sink)
            }
            _ => self.error.clone(),
        }
    }

    pub(in crate::replay) fn at_start(self) -> Error {
        match self.error.cause() {
            Cause::Sink => self.error.with_cause(Cause::Invalid),
            _ => self.error,
        }
    }
}

impl<E: std::error::Error + 'static> From<E> for SinkError {
    fn from(error: E) -> Self {
        match (&error as &dyn Any).downcast_ref::<Error>() {
            Some(own) => Self { error: own.clone(), reach: Reach::Entry },
            None => Self::new(error),
        }
    }
}

impl From<SinkError> for Box<dyn std::error::Error> {
    fn from(error: SinkError) -> Self {
        error.error.into()
    }
}

impl From<SinkError> for Box<dyn std::error::Error + Send + Sync> {
    fn from(error: SinkError) -> Self {
        error.error.into()
    }
}

impl fmt::Display for SinkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

/// Names this opening of a job among all others, so that a later one can fence it out.
pub(super) fn new_owner() -> Result<String, SinkError> {
    Ok(format!("{:016x}", crate::context::Ids::new()?.next()))
}

pub(super) fn taken_over() -> SinkError {
    SinkError::new("another process has taken this job over, or its checkpoint was removed")
}
