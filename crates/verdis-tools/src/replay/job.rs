//! A replay's row in the state file. The checkpoint itself is the library's, in the same file.

use std::path::Path;
use std::time::{Duration, Instant};

use same_file::is_same_file;
use serde::{Deserialize, Serialize};
use verdis::ClientBuilder;
use verdis::replay::{Sink, SqliteStore, Summary};

use super::destination::{Destination, Server, SinkChoice};
use super::sink_record::SinkRecord;
use super::{Ending, JobOptions};
use crate::state::{Job, JobKind, State};
use crate::{Error, ErrorKind, Target};

const LISTING_EVERY: Duration = Duration::from_millis(500);

/// What must not change while a job lives, beyond what its checkpoint holds.
#[derive(Serialize, Deserialize)]
struct Spec {
    target: Target,
    sink: SinkRecord,
}

pub(super) struct ReplayJob {
    job: Job,
    is_new: bool,
    listed_at: Option<Instant>,
}

impl ReplayJob {
    pub(super) async fn open(
        options: &JobOptions,
        source: &Server,
        sink: &SinkChoice,
        destination: &mut Destination,
    ) -> Result<Self, Error> {
        let mut job = State::open(&options.state_file)?.take(&options.name, JobKind::Replay)?;
        let old = job.spec::<Spec>()?;
        let new = Spec {
            target: source.describe(old.is_none()).await?,
            sink: SinkRecord::of(sink, old.is_none()).await?,
        };
        match &old {
            Some(old) if !old.target.is_same(&new.target) => {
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
        Ok(Self { job, is_new: old.is_none(), listed_at: None })
    }

    /// Only `verdis jobs` reads this, so a failure to write it stops nothing.
    pub(super) fn progress(&mut self, summary: &Summary) {
        self.is_new = false;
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
pub fn spare_archives(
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
pub async fn forget(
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
