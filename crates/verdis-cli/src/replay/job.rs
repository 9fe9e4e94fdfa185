//! A replay's row in the state file. The checkpoint itself is the library's, in the same file.

use std::time::{Duration, Instant};

use same_file::is_same_file;
use serde::{Deserialize, Serialize};
use verdis::Client;
use verdis::replay::{Incomplete, SqliteStore, Summary};

use super::Args;
use super::sink::{Destination, SinkSpec};
use crate::exit::{Exit, Failure};
use crate::output::{printable_bytes, say};
use crate::server::ServerArgs;
use verdis_tools::Target;
use verdis_tools::state::{Job, JobKind, State};

const LISTING_EVERY: Duration = Duration::from_millis(500);

/// What must not change while a job lives, beyond what its checkpoint holds.
#[derive(Serialize, Deserialize)]
struct Spec {
    target: Target,
    sink: SinkSpec,
}

pub(super) struct ReplayJob {
    job: Job,
    is_new: bool,
    listed_at: Option<Instant>,
}

impl ReplayJob {
    pub(super) async fn open(
        name: &str,
        args: &Args,
        client: &Client,
        destination: &mut Destination,
    ) -> Result<Self, Failure> {
        let mut job = State::open(&args.state.path()?)?.take(name, JobKind::Replay)?;
        let old = job.spec::<Spec>()?;
        if old.is_none() {
            client.is_cluster().await?;
            destination.connect().await?;
        }
        let new = Spec { target: args.server.target(client)?, sink: destination.spec(args)? };
        match &old {
            Some(old) if !old.target.is_same(&new.target) => {
                return Err(job.changed(format_args!("another server, {}", old.target)).into());
            }
            Some(old) if !old.sink.is_same(&new.sink) => {
                return Err(job.changed(format_args!("another target, {}", old.sink)).into());
            }
            Some(_) => {}
            None => {
                clear_leftovers(&job, &new.sink, destination).await?;
                job.create(&printable_bytes(args.key.as_encoded_bytes()), &new)?;
            }
        }
        Ok(Self { job, is_new: old.is_none(), listed_at: None })
    }

    pub(super) fn name(&self) -> &str {
        &self.job.name
    }

    pub(super) fn store(&self) -> Result<SqliteStore, Failure> {
        Ok(SqliteStore::open(self.job.path())?)
    }

    /// Only `verdis jobs` reads this, so a failure to write it stops nothing.
    pub(super) fn progress(&mut self, summary: &Summary) {
        self.is_new = false;
        if self.listed_at.is_none_or(|time| time.elapsed() >= LISTING_EVERY) {
            self.listed_at = Some(Instant::now());
            _ = self.list(summary);
        }
    }

    pub(super) fn end(
        &mut self,
        result: &Result<Summary, Incomplete>,
        exit: Exit,
    ) -> Result<(), Failure> {
        let Some(summary) = result.as_ref().map_or_else(Incomplete::summary, Some) else {
            return Ok(());
        };
        self.list(summary)?;
        self.job.set_status(match exit {
            Exit::Unknown => "in_doubt",
            _ if summary.is_finished() => "finished",
            _ => "stopped",
        })?;
        Ok(())
    }

    fn list(&self, summary: &Summary) -> Result<(), Failure> {
        Ok(self.job.set_progress(summary.job_total(), summary.progress())?)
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
pub(super) fn spare_archives(args: &Args) -> Result<(), Failure> {
    // A replay without a job does not depend on the state file.
    let state = args.state.path().ok().filter(|path| path.exists());
    let jobs = state.and_then(|path| State::open(&path).ok()?.specs::<Spec>(JobKind::Replay).ok());
    let outputs = [&args.sink.out, &args.summary, &args.delivery.dead_letter];
    for (name, spec) in jobs.into_iter().flatten() {
        if let SinkSpec::File { path } = spec.sink
            && args.job.as_ref() != Some(&name)
            && outputs.into_iter().flatten().any(|out| is_same_file(out, &path).unwrap_or(false))
        {
            return Err(Failure::usage(format_args!(
                "{path} belongs to the job {name}; go on with --job {name}, or name another file"
            )));
        }
    }
    Ok(())
}

/// Removes a job, with its checkpoint and keys wherever they are.
pub(crate) async fn forget(job: Job, flags: &ServerArgs) -> Result<(), Failure> {
    let sink = job.spec::<Spec>()?.map(|spec| spec.sink).filter(SinkSpec::keeps_checkpoint);
    if let Some(sink) = sink
        && let Err(failure) = sink.forget(&job.name, flags).await
    {
        say(format_args!(
            "warning: the job's checkpoint stays on its target ({}); the next job of this name there removes it",
            failure.message
        ));
        job.database().execute(
            "INSERT INTO leftovers VALUES (?, ?)",
            [&job.name, &serde_json::to_string(&sink)?],
        )?;
    }
    SqliteStore::open(job.path())?.forget(&job.name)?;
    Ok(job.remove()?)
}

/// A forgotten job's checkpoint that stayed on the target would make this one resume from it.
async fn clear_leftovers(
    job: &Job,
    sink: &SinkSpec,
    destination: &mut Destination,
) -> Result<(), Failure> {
    let leftovers: Vec<String> = {
        let mut query = job.database().prepare("SELECT sink FROM leftovers WHERE name = ?")?;
        query.query_map([&job.name], |row| row.get(0))?.collect::<Result<_, _>>()?
    };
    for text in leftovers {
        if serde_json::from_str::<SinkSpec>(&text)?.is_same_place(sink) {
            destination
                .forget(&job.name)
                .await
                .map_err(|error| Failure::new(Exit::Stopped, error))?;
            job.database()
                .execute("DELETE FROM leftovers WHERE name = ? AND sink = ?", [&job.name, &text])?;
        }
    }
    Ok(())
}
