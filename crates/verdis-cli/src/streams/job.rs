//! A replay's row in the state file. The checkpoint itself is the library's, in the same file.

use std::path::Path;
use std::time::{Duration, Instant};

use same_file::is_same_file;
use serde::{Deserialize, Serialize};
use verdis::ClientBuilder;
use verdis::replay::{Sink, SqliteStore, Summary};

use super::destination::Destination;
use super::sink_record::SinkRecord;
use super::{Ending, JobOptions, Options, Streams};
use verdis_jobs::state::{Job, JobKind, State};
use verdis_jobs::{Error, ErrorKind, Target};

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
        options: &JobOptions,
        run: &Options,
        own_streams: Vec<Vec<u8>>,
        destination: &mut Destination,
    ) -> Result<Self, Error> {
        let mut job = State::open(&options.state_file)?.take(&options.name, JobKind::Replay)?;
        let old = job.spec::<Spec>()?;
        let new = Spec {
            target: match run.file {
                Some(_) => Target { addresses: Vec::new(), database: 0 },
                None => run.source.describe(old.is_none()).await?,
            },
            sink: SinkRecord::of(&run.sink.choice, old.is_none()).await?,
            streams: run.file.is_none().then(|| run.streams.clone()),
            own_streams,
            keeps_up: run.catches_up || run.follows,
            has_end: false,
        };
        match &old {
            Some(old) if old.target.addresses.is_empty() != run.file.is_some() => {
                return Err(job.changed(if run.file.is_some() { "a stream" } else { "a file" }));
            }
            Some(old) if run.file.is_none() && !old.target.is_same(&new.target) => {
                return Err(job.changed(format_args!("another server, {}", old.target)));
            }
            Some(old) if !old.sink.is_same(&new.sink) => {
                return Err(job.changed(format_args!("another target, {}", old.sink)));
            }
            Some(_) => {}
            None => {
                clear_leftovers(&mut job, &new.sink, destination).await?;
                job.create(&options.subject, &new)?;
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
            _ = self.store(&Spec { has_end: summary.window_end().is_some(), ..spec });
        }
        if self.listed_at.is_none_or(|time| time.elapsed() >= LISTING_EVERY) {
            self.listed_at = Some(Instant::now());
            _ = self.list(summary);
        }
    }

    pub(super) fn end(&self, summary: &Summary, ending: Ending) -> Result<(), Error> {
        self.list(summary)?;
        self.job.set_status(match ending {
            Ending::Early(ErrorKind::InDoubt) => "in_doubt",
            _ if summary.is_finished() => "finished",
            _ => "stopped",
        })
    }

    fn store(&self, spec: &Spec) -> Result<(), Error> {
        let values = rusqlite::params![serde_json::to_string(spec)?, self.job.id()];
        Ok(self
            .job
            .database()
            .execute("UPDATE jobs SET spec = ? WHERE id = ?", values)
            .map(drop)?)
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
pub(crate) fn spare_archives(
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

/// Removes a job, with its checkpoint and keys wherever they are. `reach` gives the settings for a
/// Redis server that holds them.
///
/// If they cannot be removed from the target, the job is forgotten all the same, and the reason is
/// returned. The next job of this name on that target removes them.
pub(crate) async fn forget(
    job: Job,
    reach: impl FnOnce(&Target) -> Result<ClientBuilder, Error>,
) -> Result<Option<Error>, Error> {
    let mut left_over = None;
    if let Some(Spec { sink, .. }) = job.spec()?
        && let Err(error) = sink.forget(&job.name, reach).await
    {
        job.database().execute(
            "INSERT INTO leftovers VALUES (?, ?)",
            [&job.name, &serde_json::to_string(&sink)?],
        )?;
        left_over = Some(error);
    }
    SqliteStore::open(job.path())?.forget(&job.name)?;
    job.remove()?;
    Ok(left_over)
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
            destination
                .sink()
                .forget(&job.name)
                .await
                .map_err(|error| Error::new(ErrorKind::Stopped, error))?;
            job.database()
                .execute("DELETE FROM leftovers WHERE name = ? AND sink = ?", [&job.name, &text])?;
        }
    }
    Ok(())
}
