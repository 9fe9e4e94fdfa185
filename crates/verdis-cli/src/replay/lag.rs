//! The list of jobs, with how far each replay is behind its streams now.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use verdis::internal::{except_stream, job_backlog};
use verdis::replay::{SqliteStore, Store, Summary, Window};
use verdis_jobs::state::{JobKind, Listing, State};
use verdis_jobs::{Error, ErrorKind};

use super::job::Spec;
use crate::server::ServerArgs;
use crate::streams::reach;

/// A server that is gone must not hold the list up.
const LAG_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize)]
pub(crate) struct Standing {
    #[serde(flatten)]
    pub(crate) listing: Listing,
    /// The entries that the job would read if it caught up now, where their number can be told.
    pub(crate) lag: Option<u64>,
    /// The time from the first of them to the last.
    pub(crate) lag_ms: Option<u64>,
    /// Why the job's server could not be asked.
    #[serde(skip)]
    pub(crate) trouble: Option<Error>,
}

/// `flags` give the login for the jobs' servers.
pub(crate) async fn standings(
    state_file: &Path,
    jobs: Vec<Listing>,
    flags: &ServerArgs,
) -> Result<Vec<Standing>, Error> {
    let specs = State::open(state_file)?.specs::<Spec>(JobKind::Replay)?;
    let specs: HashMap<_, _> = specs.into_iter().collect();
    let standing = async |listing: Listing| {
        let spec = specs.get(&listing.name).filter(|spec| spec.may_lag(&listing.state));
        let mut standing = Standing { listing, lag: None, lag_ms: None, trouble: None };
        let Some(spec) = spec else { return standing };
        let asked = backlog(state_file, &standing.listing.name, spec, flags);
        let late = |_| Err(Error::new(ErrorKind::Stopped, "the server did not answer in time"));
        match tokio::time::timeout(LAG_TIMEOUT, asked).await.unwrap_or_else(late) {
            Ok(Some(backlog)) => standing.take_in(&backlog, spec.keeps_up),
            Ok(None) => {}
            Err(error) => standing.trouble = Some(error),
        }
        standing
    };
    Ok(futures_util::future::join_all(jobs.into_iter().map(standing)).await)
}

async fn backlog(
    state_file: &Path,
    job: &str,
    spec: &Spec,
    flags: &ServerArgs,
) -> Result<Option<Summary>, Error> {
    let checkpoint = SqliteStore::open(state_file)?.peek(job).map_err(Error::refused)?;
    let Some((checkpoint, streams)) = checkpoint.zip(spec.streams.as_ref()) else {
        return Ok(None);
    };
    let client = reach(flags, &spec.target)?.connect().await?;
    let replay =
        spec.own_streams.iter().fold(streams.replay(&client, Window::all()), except_stream);
    Ok(Some(job_backlog(replay, checkpoint).await?))
}

impl Standing {
    fn take_in(&mut self, backlog: &Summary, keeps_up: bool) {
        self.lag = backlog.waiting();
        self.lag_ms = backlog.lag().as_millis().try_into().ok();
        // The window of any other job is frozen, so what came later is not its work.
        if keeps_up {
            self.listing.progress = backlog.progress();
            if self.listing.state == "finished" && !backlog.is_finished() {
                "behind".clone_into(&mut self.listing.state);
            }
        }
    }
}
