//! A replay's row in the state file. The checkpoint itself is the library's, in the same file.

use std::path::Path;
use std::time::{Duration, Instant};

use same_file::is_same_file;
use serde::{Deserialize, Serialize};
use verdis::internal::ReplayDetails;
use verdis::replay::{Sink, SqliteStore, Summary};
use verdis_jobs::state::{Job, JobKind, State};
use verdis_jobs::{Error, ErrorKind, Target};

use super::Args;
use super::sink_record::SinkRecord;
use super::source::Streams;
use crate::exit::Exit;
use crate::output::say;
use crate::server::ServerArgs;
use crate::streams::{Destination, Server};

const LISTING_EVERY: Duration = Duration::from_millis(500);

/// What must not change while a job lives, beyond what its checkpoint holds.
#[derive(Serialize, Deserialize)]
pub(super) struct Spec {
    pub(super) target: Target,
    sink: SinkRecord,
    /// The rest is of its last run, and serves only to tell its lag. A replay of a file has no streams.
    #[serde(default)]
    pub(super) streams: Option<Streams>,
    #[serde(default)]
    pub(super) own_streams: Vec<Vec<u8>>,
    #[serde(default)]
    pub(super) keeps_up: bool,
    #[serde(default)]
    has_end: bool,
}

impl Spec {
    pub(super) fn may_lag(&self, state: &str) -> bool {
        self.streams.is_some() && (self.keeps_up || !self.has_end || state != "finished")
    }
}

pub(super) struct ReplayJob {
    job: Job,
    is_new: bool,
    /// It is stored once the run has started, and so is known to be the same job.
    spec: Option<Spec>,
    listed_at: Option<Instant>,
}

impl ReplayJob {
    pub(super) async fn open(
        name: &str,
        args: &Args,
        [source, target]: [&Server; 2],
        own_streams: Vec<Vec<u8>>,
        destination: &mut Destination,
    ) -> Result<Self, Error> {
        let mut job = State::open(&args.state.path()?)?.take(name, JobKind::Replay)?;
        let old = job.spec::<Spec>()?;
        let new = Spec {
            target: match args.from {
                Some(_) => Target { addresses: Vec::new(), database: 0 },
                None => source.describe(old.is_none()).await?,
            },
            sink: SinkRecord::of(args, target, old.is_none()).await?,
            streams: args.from.is_none().then(|| args.streams()),
            own_streams,
            keeps_up: args.catch_up || args.follow,
            has_end: false,
        };
        match &old {
            Some(old) if old.target.addresses.is_empty() != args.from.is_some() => {
                return Err(job.changed(if args.from.is_some() { "a stream" } else { "a file" }));
            }
            Some(old) if args.from.is_none() && !old.target.is_same(&new.target) => {
                return Err(job.changed(format_args!("another server, {}", old.target)));
            }
            Some(old) if !old.sink.is_same(&new.sink) => {
                return Err(job.changed(format_args!("another target, {}", old.sink)));
            }
            Some(_) => {}
            None => {
                clear_leftovers(&mut job, &new.sink, destination).await?;
                job.create(&args.subject(), &new)?;
            }
        }
        let is_new = old.is_none();
        // The first run's record of the servers is the full one, with all the nodes of a Cluster.
        let spec = match old {
            Some(Spec { target, sink, .. }) => Spec { target, sink, ..new },
            None => new,
        };
        Ok(Self { job, is_new, spec: Some(spec), listed_at: None })
    }

    /// Only `verdis jobs` reads this, so a failure to write it stops nothing.
    pub(super) fn progress(&mut self, summary: &Summary) {
        self.is_new = false;
        if let Some(spec) = self.spec.take() {
            _ = self
                .store(&Spec { has_end: ReplayDetails::of(summary).window_end.is_some(), ..spec });
        }
        if self.listed_at.is_none_or(|time| time.elapsed() >= LISTING_EVERY) {
            self.listed_at = Some(Instant::now());
            _ = self.list(summary);
        }
    }

    pub(super) fn end(&self, summary: &Summary, exit: Exit) -> Result<(), Error> {
        self.list(summary)?;
        self.job.set_status(match exit {
            Exit::Unknown => "in_doubt",
            _ if summary.is_finished() => "finished",
            _ => "stopped",
        })
    }

    fn store(&self, spec: &Spec) -> Result<(), Error> {
        let values = rusqlite::params![serde_json::to_string(spec)?, self.job.id()];
        self.job.database().execute("UPDATE jobs SET spec = ? WHERE id = ?", values)?;
        Ok(())
    }

    fn list(&self, summary: &Summary) -> Result<(), Error> {
        self.job.set_progress(summary.job_total(), summary.progress())
    }
}

impl Drop for ReplayJob {
    /// A job that was refused at its first start must not bind its name to the mistake.
    fn drop(&mut self) {
        if self.is_new {
            _ = self.job.remove();
        }
    }
}

/// Refuses to write to another job's file, which may be the only copy of what was trimmed.
pub(super) fn spare_archives(
    state_file: &Path,
    own_job: Option<&str>,
    outputs: &[&Path],
) -> Result<(), Error> {
    // A replay without a job must work even if the state file is missing or damaged.
    let state = Some(state_file).filter(|path| path.exists());
    let jobs = state.and_then(|path| State::open(path).ok()?.specs::<Spec>(JobKind::Replay).ok());
    for (name, spec) in jobs.into_iter().flatten() {
        if let SinkRecord::File { path } = spec.sink
            && own_job != Some(&name)
            && outputs.iter().any(|out| is_same_file(out, &path).unwrap_or(false))
        {
            return Err(Error::refused(format_args!(
                "{path} belongs to the job {name}; go on with --job {name}, or name another file"
            )));
        }
    }
    Ok(())
}

/// Removes a job, with its checkpoint and keys wherever they are.
///
/// If they cannot be removed from the target, the job is forgotten all the same. The next job of this
/// name on that target removes them.
pub(crate) async fn forget(job: Job, flags: &ServerArgs) -> Result<(), Error> {
    if let Some(Spec { sink, .. }) = job.spec()?
        && let Err(error) = sink.forget(&job.name, flags).await
    {
        let values = [&job.name, &serde_json::to_string(&sink)?];
        job.database().execute("INSERT INTO leftovers VALUES (?, ?)", values)?;
        say(format_args!(
            "warning: the job's checkpoint stays on its target ({error}); the next job of this name there removes it"
        ));
    }
    SqliteStore::open(job.path())?.forget(&job.name)?;
    job.remove()
}

/// A forgotten job's checkpoint that stayed on the target would make this one resume from it.
async fn clear_leftovers(
    job: &mut Job,
    sink: &SinkRecord,
    destination: &mut Destination,
) -> Result<(), Error> {
    let leftovers: Vec<String> = {
        let mut query = job.database().prepare("SELECT sink FROM leftovers WHERE name = ?")?;
        query.query_map([&job.name], |row| row.get(0))?.collect::<Result<_, _>>()?
    };
    for text in leftovers {
        if serde_json::from_str::<SinkRecord>(&text)?.is_same_place(sink) {
            let forgotten = destination.sink().forget(&job.name).await;
            forgotten.map_err(|error| Error::new(ErrorKind::Stopped, error))?;
            job.database()
                .execute("DELETE FROM leftovers WHERE name = ? AND sink = ?", [&job.name, &text])?;
        }
    }
    Ok(())
}
