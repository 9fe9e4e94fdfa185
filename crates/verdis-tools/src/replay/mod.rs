//! Replays as jobs in the state file, with their sinks and dead letters.
//!
//! [`Prepared::open`] checks the options and takes the job, and [`Prepared::run`] delivers.

mod dead_letter;
mod destination;
mod exec;
mod job;
mod sink_record;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

pub use destination::{SecretUrl, Server, SinkChoice, SinkOptions};
pub use job::{forget, spare_archives};
use verdis::replay::{Incomplete, Replay, SqliteStore, Summary};
use verdis::{Cause, Verdict};

use self::destination::Destination;
use self::job::ReplayJob;
use crate::{Error, ErrorKind, Stop};

pub struct Options {
    /// The stream, the window and the filters, and any other setting that is not named below.
    pub replay: Replay,
    /// The server that `replay` reads from.
    pub source: Server,
    pub sink: SinkOptions,
    pub job: Option<JobOptions>,
    pub key_fields: Vec<String>,
    pub dead_letter: Option<PathBuf>,
    pub limit: Option<u64>,
    pub allows_gaps: bool,
    pub is_dry_run: bool,
}

pub struct JobOptions {
    pub name: String,
    pub state_file: PathBuf,
    /// What the list of jobs shows that this one replays.
    pub subject: String,
}

/// How a replay that was started has ended.
pub struct Outcome {
    pub ending: Ending,
    /// `None` if it was refused before its window was known.
    pub summary: Option<Summary>,
    pub error: Option<verdis::Error>,
    /// The SQL parameters that were NULL in every entry, as a misspelt one is.
    pub never_bound: Vec<String>,
    /// Whether the job's row in the list of jobs could be brought up to date.
    pub listed: Result<(), Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The window's end or the limit was reached.
    Done,
    /// The same, but the writes are not as durable as was asked.
    NotDurable,
    Early(ErrorKind),
}

/// A replay that holds its job, and has delivered nothing yet.
pub struct Prepared {
    replay: Replay,
    destination: Destination,
    job: Option<ReplayJob>,
    goal: Goal,
}

impl Prepared {
    pub async fn open(options: Options, stop: Stop) -> Result<Self, Error> {
        let Options {
            replay,
            source,
            sink,
            job,
            key_fields,
            dead_letter,
            limit,
            allows_gaps,
            is_dry_run,
        } = options;
        let mut destination = Destination::new(&sink, stop.clone())?;
        let mut replay = key_fields
            .iter()
            .fold(replay, Replay::key_field)
            .allow_gap(allows_gaps)
            .limit(limit.unwrap_or(u64::MAX))
            .stop_on(async move { stop.requested().await });
        if matches!(sink.choice, SinkChoice::Exec(_)) {
            // Killing a user's program halfway is worse than waiting for its timeout.
            replay = replay.stop_grace(Duration::MAX);
        }
        let (is_job, mut row) = (job.is_some(), None);
        if let Some(job) = job {
            if !is_dry_run {
                row = Some(ReplayJob::open(&job, &source, &sink.choice, &mut destination).await?);
            }
            if job.state_file.exists() {
                replay = replay.store(SqliteStore::open(job.state_file)?);
            }
            replay = replay.job(job.name);
        } else if !key_fields.is_empty() {
            replay = replay.store(SqliteStore::temporary()?);
        }
        if let Some(path) = dead_letter.filter(|_| !is_dry_run) {
            replay = replay.dead_letter(dead_letter::open(&path)?);
        }
        Ok(Self {
            replay,
            destination,
            job: row,
            goal: Goal { is_job, limit, allows_gaps, is_dry_run },
        })
    }

    /// Calls `on_progress` once the window is known, before any delivery, and then as it moves on.
    pub async fn run(self, mut on_progress: impl FnMut(&Summary) + Send + 'static) -> Outcome {
        let Self { replay, mut destination, job, goal } = self;
        let job = Arc::new(Mutex::new(job));
        let shared = job.clone();
        let replay = replay.on_progress(move |summary| {
            on_progress(summary);
            shared
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .iter_mut()
                .for_each(|job| job.progress(summary));
        });
        let sink = destination.sink();
        let result =
            if goal.is_dry_run { replay.dry_run_for(sink).await } else { replay.run(sink).await };
        let ending = goal.judge(&result);
        let (summary, error) = match result {
            Ok(summary) => (Some(summary), None),
            Err(incomplete) => (incomplete.summary().cloned(), Some(incomplete.into())),
        };
        let job = job.lock().unwrap_or_else(PoisonError::into_inner).take();
        let listed =
            job.zip(summary.as_ref()).map_or(Ok(()), |(job, summary)| job.end(summary, ending));
        Outcome { ending, summary, error, never_bound: destination.never_bound(), listed }
    }
}

/// The options that decide whether a replay has done what was asked.
struct Goal {
    is_job: bool,
    limit: Option<u64>,
    allows_gaps: bool,
    is_dry_run: bool,
}

impl Goal {
    fn judge(&self, result: &Result<Summary, Incomplete>) -> Ending {
        let summary = match result {
            Ok(summary) => summary,
            Err(incomplete) => {
                let (error, delivered) =
                    (incomplete.error(), incomplete.summary().map_or(0, Summary::delivered));
                return Ending::Early(match ErrorKind::from(error) {
                    _ if error.verdict() == Some(Verdict::Unknown) => ErrorKind::InDoubt,
                    // Only a job's checkpoint on the target can tell which pages are lost.
                    _ if error.cause() == Cause::RolledBack && !self.is_job => ErrorKind::InDoubt,
                    // A refusal would say that nothing was written.
                    ErrorKind::Refused if delivered > 0 => ErrorKind::Stopped,
                    kind => kind,
                });
            }
        };
        let is_at_limit =
            self.limit.is_some_and(|limit| summary.delivered() + summary.failed() >= limit);
        if !summary.is_finished() && !is_at_limit {
            Ending::Early(ErrorKind::Stopped)
        } else if self.is_dry_run && !summary.gaps().is_empty() && !self.allows_gaps {
            Ending::Early(ErrorKind::Gap)
        } else if summary.is_durable() == Some(false) {
            Ending::NotDurable
        } else {
            Ending::Done
        }
    }
}
