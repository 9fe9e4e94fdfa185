//! Whether a server still holds the jobs that a state file has as finished. It needs none of their files.

use std::collections::HashMap;
use std::path::Path;

use verdis::internal::{CursorStore, MissingReason};
use verdis::{Client, ClientBuilder, Receipts};

use crate::journal::{JobProgress, Recorded, RunSpec};
use crate::server::{Damage, RecordStore, can_evict_any_key, missing_reasons};
use crate::state::{JobKind, State};
use crate::time::briefly;
use crate::{Error, Result, Target};

/// For each of the finished `jobs`: whether its server has lost any of it, or why that cannot be told.
/// `reach` gives the settings for a job's server.
pub async fn find_lost(
    state_file: &Path,
    jobs: &[&str],
    reach: impl Fn(&Target) -> Result<ClientBuilder>,
) -> Result<HashMap<String, Result<bool>>> {
    let mut servers = HashMap::<_, Vec<_>>::new();
    for &name in jobs {
        let job = State::peek(state_file, name, JobKind::Run)?;
        if let Some(spec) = job.spec::<RunSpec>()? {
            let progress = JobProgress::load(&job, spec.once.is_some())?;
            let server = (spec.target.to_string(), spec.receipt_prefix().cloned());
            servers.entry(server).or_default().push((name, spec, progress));
        }
    }
    let ask = async |jobs: Vec<(&str, RunSpec, JobProgress)>| {
        let prefix = jobs[0].1.receipt_prefix();
        let mut answers = Vec::new();
        let receipts = prefix.map_or_else(Receipts::new, |prefix| Receipts::new().prefix(prefix));
        let connect = async { Ok(reach(&jobs[0].1.target)?.receipts(receipts).connect().await?) };
        let mut client = briefly(connect).await.flatten();
        for (name, spec, progress) in &jobs {
            let answer = match &client {
                Ok(client) => briefly(is_lost(client, name, spec, progress)).await,
                Err(error) => Err(error.clone()),
            };
            // A server that is silent must not hold the list up for each of its jobs.
            if let Err(error) = &answer {
                client = Err(error.clone());
            }
            answers.push(((*name).to_owned(), answer.flatten()));
        }
        answers
    };
    let answers = futures_util::future::join_all(servers.into_values().map(ask)).await;
    Ok(answers.into_iter().flatten().collect())
}

async fn is_lost(
    client: &Client,
    name: &str,
    spec: &RunSpec,
    progress: &JobProgress,
) -> Result<bool> {
    let database = spec.target.database;
    let named = RecordStore::new(client, name, database).read(&[database].into()).await?;
    let found = named.as_ref().filter(|it| spec.commands.as_ref() == Some(&it.record.commands));
    let is_intact = found.is_some_and(|found| found.intact_totals().is_some());
    let is_cluster = client.is_cluster().await?;
    match found.map(|found| found.damage) {
        Some(Damage::DataFlushed(_)) => return Ok(true),
        Some(Damage::CursorsFlushed) if is_intact => return Ok(false),
        // Each master has a copy, which is quicker to read than its cursors.
        _ if is_intact && is_cluster => return Ok(false),
        _ => {}
    }
    if let Some(ticket) = progress.ticket.as_ref().filter(|_| !spec.has_ids) {
        let store = CursorStore::named(client, &spec.cursor_name(name));
        let applied = store.total_position().await?.unwrap_or(0);
        // An earlier release did not store the number of commands, so only a total loss shows.
        let is_behind = match spec.commands {
            Some(_) if applied == spec.operations => return Ok(false),
            Some(_) => true,
            None => applied == 0 && progress.reached > 0,
        };
        if is_behind
            && missing_reasons(client, Some(ticket))
                .await?
                .iter()
                .all(|it| *it == MissingReason::Lost)
        {
            return Ok(true);
        }
    }
    let cannot_tell = |why| Err(Error::stopped(why));
    match (found, &named) {
        _ if is_intact => Ok(false),
        _ if progress.recorded != Recorded::Finish => cannot_tell("it has no record on the server"),
        (None, Some(_)) => cannot_tell("the server has other commands under its name"),
        (None, None) if can_evict_any_key(client).await => {
            cannot_tell("the server may have evicted its record")
        }
        _ => Ok(true),
    }
}
