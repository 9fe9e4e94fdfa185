//! What `replay` and `consume` do with their options: the sink, the dead letter and a replay's job.
//!
//! [`Prepared::open`] checks the options and takes the job, and [`Prepared::run`] delivers.

pub(crate) mod consumer;
mod dead_letter;
mod destination;
mod exec;
mod job;
mod lag;
mod sink_record;
mod source;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

pub(crate) use destination::{SecretUrl, Server, SinkChoice, SinkOptions};
pub(crate) use job::{forget, spare_archives};
pub(crate) use lag::{Standing, standings};
pub(crate) use source::Streams;
use verdis::internal::OWN_STREAM;
use verdis::replay::{Incomplete, Replay, SqliteStore, Summary};
use verdis::{Cause, Verdict};

use self::destination::Destination;
use self::job::ReplayJob;
use self::source::Rereadable;
use crate::metrics::Delivery;
use verdis::internal::ReplayDetails;
use verdis::internal::Stop;
use verdis::internal::{except_stream, reading_file};
use verdis_jobs::{Error, ErrorKind};

pub(crate) struct Options {
    pub(crate) streams: Streams,
    /// The server that holds them.
    pub(crate) source: Server,
    /// If there is one, only its entries are delivered.
    pub(crate) file: Option<PathBuf>,
    pub(crate) sink: SinkOptions,
    pub(crate) job: Option<JobOptions>,
    pub(crate) key_fields: Vec<String>,
    pub(crate) dead_letter: Option<PathBuf>,
    pub(crate) limit: Option<u64>,
    pub(crate) allows_gaps: bool,
    pub(crate) catches_up: bool,
    pub(crate) follows: bool,
    pub(crate) is_dry_run: bool,
    pub(crate) metrics: Arc<Delivery>,
}

pub(crate) struct JobOptions {
    pub(crate) name: String,
    pub(crate) state_file: PathBuf,
    /// What the list of jobs shows that this one replays.
    pub(crate) subject: String,
}

/// How a replay that was started has ended.
pub(crate) struct Outcome {
    pub(crate) ending: Ending,
    /// `None` if it was refused before its window was known.
    pub(crate) summary: Option<Summary>,
    pub(crate) error: Option<verdis::Error>,
    /// The SQL parameters that were NULL in every entry, as a misspelt one is.
    pub(crate) never_bound: Vec<String>,
    /// Whether the job's row in the list of jobs could be brought up to date.
    pub(crate) listed: Result<(), Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The window's end or the limit was reached, or a follower without an end was told to stop.
    Done,
    /// The same, but the writes are not as durable as was asked.
    NotDurable,
    Early(ErrorKind),
}

/// A replay that holds its job, and has delivered nothing yet.
pub(crate) struct Prepared {
    replay: Replay,
    destination: Destination,
    job: Option<ReplayJob>,
    goal: Goal,
    metrics: Arc<Delivery>,
    file: Option<Rereadable>,
}

impl Prepared {
    /// `replay` is of the options' streams, with the window, the filters and any setting that the
    /// options do not have.
    pub(crate) async fn open(replay: Replay, options: Options, stop: Stop) -> Result<Self, Error> {
        let Options { limit, allows_gaps, follows, is_dry_run, .. } = options;
        let mut destination = Destination::new(&options.sink, stop.clone())?;
        let own_streams = own_streams(&options).await?;
        let mut replay = (options.key_fields.iter().fold(replay, Replay::key_field))
            .allow_gap(allows_gaps)
            .catch_up(options.catches_up)
            .follow(follows)
            .limit(limit.unwrap_or(u64::MAX));
        replay = own_streams.iter().fold(replay, except_stream);
        let file = match options.file.clone() {
            Some(path) => tokio::select! {
                file = Rereadable::open(path) => Some(file?),
                () = stop.requested() => return Err(Error::new(ErrorKind::Stopped, "stopped")),
            },
            None => None,
        };
        replay = file.iter().map(|file| &file.path).fold(replay, reading_file);
        replay = replay.stop_on(async move { stop.requested().await });
        if matches!(options.sink.choice, SinkChoice::Exec(_)) {
            // Killing a user's program halfway is worse than waiting for its timeout.
            replay = replay.stop_grace(Duration::MAX);
        }
        let mut row = None;
        if let Some(job) = &options.job {
            if !is_dry_run {
                row = Some(ReplayJob::open(job, &options, own_streams, &mut destination).await?);
            }
            if job.state_file.exists() {
                replay = replay.store(SqliteStore::open(&job.state_file)?);
            }
            replay = replay.job(&job.name);
        } else if !options.key_fields.is_empty() {
            replay = replay.store(SqliteStore::temporary()?);
        }
        if let Some(path) = options.dead_letter.as_ref().filter(|_| !is_dry_run) {
            replay = replay.dead_letter(dead_letter::open(path)?);
        }
        let (is_job, follows) = (options.job.is_some(), follows && !is_dry_run);
        let goal = Goal { is_job, limit, allows_gaps, follows, is_dry_run };
        Ok(Self { replay, destination, job: row, goal, metrics: options.metrics, file })
    }

    /// Calls `on_progress` once the window is known, before any delivery, and then as it moves on.
    pub(crate) async fn run(
        self,
        mut on_progress: impl FnMut(&Summary) + Send + 'static,
    ) -> Outcome {
        let Self { replay, mut destination, job, goal, metrics, file: _file } = self;
        let follows = goal.follows;
        let job = Arc::new(Mutex::new(job));
        let shared = job.clone();
        let replay = replay.on_progress(move |summary| {
            count(&metrics, summary, follows);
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

/// The streams that the sink writes, if they are on the server that is read. Reading them too would never end.
async fn own_streams(options: &Options) -> Result<Vec<Vec<u8>>, Error> {
    let Some((keys, server)) = options.sink.choice.streams_written() else { return Ok(Vec::new()) };
    let is_followed =
        options.follows && keys.iter().any(|key| options.streams.lists(key) || key == OWN_STREAM);
    let may_match = !keys.is_empty() && matches!(options.streams, Streams::Matching(_));
    if !(is_followed || may_match) || !server.is_same(&options.source).await? {
        return Ok(Vec::new());
    }
    if is_followed {
        return Err(Error::refused(
            "the target is a stream that is followed, so its copies would be copied without end",
        ));
    }
    Ok(keys)
}

fn count(metrics: &Delivery, summary: &Summary, follows: bool) {
    metrics.delivered.set(summary.delivered());
    metrics.failed.set(summary.failed());
    metrics.duplicates.set(summary.duplicates());
    metrics.filtered.set(summary.filtered());
    metrics.gaps.set(summary.gap_count());
    metrics.outages.set(summary.outages());
    if follows {
        metrics.set_lag(summary.waiting(), summary.lag());
        if summary.outage().is_some() {
            metrics.doubt_lag();
        }
    } else {
        metrics.set_remainder(summary.waiting(), summary.lag());
    }
}

/// The options that decide whether a replay has done what was asked.
struct Goal {
    is_job: bool,
    limit: Option<u64>,
    allows_gaps: bool,
    follows: bool,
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
        // A stop is how a follower ends. But without a job, nothing would deliver what it left.
        let has_left_nothing =
            ReplayDetails::of(summary).has_caught_up && summary.outage().is_none();
        let has_followed =
            self.follows && summary.window_end().is_none() && (self.is_job || has_left_nothing);
        if !summary.is_finished() && !is_at_limit && !has_followed {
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
