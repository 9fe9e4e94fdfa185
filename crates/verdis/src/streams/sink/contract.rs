//! What a replay or a consumer asks of its sink.

use super::tally::Tallies;
use super::{Checkpoint, JobState, Page};
use crate::streams::entry::{Entry, SinkError};

/// Where a replay's entries go.
///
/// A sink that only implements [`deliver`](Self::deliver) gets each entry at least once. For exactly
/// once, it [keeps the checkpoint](Self::keeps_checkpoint) in the same transaction as its effects.
///
/// ```
/// use verdis::replay::{Page, Sink, SinkError};
///
/// struct Total(u64);
///
/// impl Sink for Total {
///     async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
///         for (index, entry) in page.entries() {
///             match entry.text("cents").unwrap_or("0").parse::<u64>() {
///                 Ok(cents) => {
///                     self.0 += cents;
///                     page.delivered(index);
///                 }
///                 Err(error) if page.failed(index, &error.clone().into()) => {}
///                 Err(_) => break,
///             }
///         }
///         Ok(())
///     }
/// }
/// ```
pub trait Sink: Send {
    /// Applies the page's entries in order, and tells the page what became of each.
    ///
    /// # Errors
    /// End the replay. One entry's failure goes to [`Page::failed`] instead. If the sink keeps the
    /// checkpoint, nothing of the page counts as delivered after an error; use
    /// [`SinkError::in_doubt`] if it may have been committed.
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

    /// Reads the checkpoint that it keeps for `job`, and changes nothing. With this, a replay that
    /// reuses a job's name by mistake is refused before it takes the job from a running process, and a
    /// [dry run](crate::replay::Replay::dry_run_for) counts only what is left.
    ///
    /// # Errors
    /// End the replay before any effect.
    fn peek(
        &mut self,
        job: &str,
    ) -> impl Future<Output = Result<Option<Checkpoint>, SinkError>> + Send {
        _ = job;
        async { Ok(None) }
    }

    /// Returns those of `keys` that it has delivered for `job`, and changes nothing. Only a dry run
    /// with key fields asks, after [`peek`](Self::peek).
    ///
    /// # Errors
    /// End the dry run.
    fn peek_keys(
        &mut self,
        job: &str,
        keys: &[String],
    ) -> impl Future<Output = Result<Vec<String>, SinkError>> + Send {
        _ = (job, keys);
        async { Ok(Vec::new()) }
    }

    /// Says whether the entry has what the sink needs, and changes nothing. Only a dry run asks.
    ///
    /// # Errors
    /// Count the entry as one that would fail.
    fn preview(&self, entry: &Entry) -> Result<(), SinkError> {
        _ = entry;
        Ok(())
    }

    /// Comes before the first page. A sink that keeps the checkpoint takes the job over here, so that a
    /// page from an earlier process can no longer commit, and returns the checkpoint. It is opened again
    /// after it has lost pages, or when a follower has waited out an outage.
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

    /// A sink that keeps the checkpoint serves a consumer group only if it can keep tallies instead.
    /// Only Verdis's own Redis and SQL sinks can, so a sink that wraps one of them forwards this call.
    fn tallies(&mut self) -> Option<&mut dyn Tallies> {
        None
    }
}

/// Tells [`Sink::open`] which job is starting or resuming.
#[derive(Clone, Copy, Debug)]
pub struct Opening<'a> {
    pub(crate) job: &'a str,
    pub(crate) is_resumable: bool,
    pub(crate) mark: Option<&'a str>,
    /// The job's last run was killed or ended on an error, so it may have had effects past its checkpoint.
    pub(crate) was_interrupted: bool,
    /// The entries cannot be read again once they are delivered, so the sink must keep what it has.
    pub(crate) is_read_once: bool,
    /// The job as the store or this process knows it, for a target that has lost the checkpoint.
    pub(crate) known: Option<&'a JobState>,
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

/// A random name for this run. The target stores the latest, and refuses pages from any other.
pub(crate) fn new_owner() -> Result<String, SinkError> {
    Ok(format!("{:016x}", crate::process::Ids::new()?.next()))
}

pub(crate) fn taken_over() -> SinkError {
    SinkError::new("another process has taken this job over, or its checkpoint was removed")
}
