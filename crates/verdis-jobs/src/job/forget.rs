//! Frees a job's name on the server.

use std::collections::BTreeSet;

use verdis::internal::CursorStore;
use verdis::redis::aio::ConnectionLike;
use verdis::{Cause, Client};

use crate::journal::{
    RunSpec, cursor_prefix, database_of_cursors, old_record_name, old_record_prefix, retries_name,
};
use crate::server::{RecordStore, StoredRecord, forget_ids};
use crate::state::Job;
use crate::{Result, Target};

/// Where a job has its record and cursors.
pub struct Trace {
    pub target: Target,
    pub receipt_prefix: String,
    job: String,
    spec: RunSpec,
}

impl Trace {
    /// `None` for a job that an earlier release ran at most once, of which the server knows nothing.
    pub fn of(job: &Job) -> Result<Option<Self>> {
        let Some(spec) = job.spec::<RunSpec>()? else { return Ok(None) };
        let Some(receipt_prefix) = spec.receipt_prefix().cloned() else { return Ok(None) };
        Ok(Some(Self { target: spec.target.clone(), receipt_prefix, job: job.name.clone(), spec }))
    }

    /// `client` must have the job's target and prefix.
    pub async fn remove(&self, client: &Client) -> Result<()> {
        let Self { job, spec, .. } = self;
        let mut names = [&spec.earlier_cursors[..], &[spec.cursor_name(job)]].concat();
        names.retain(|_| spec.once.is_some());
        for name in &names {
            CursorStore::named(client, name).remove().await?;
            CursorStore::named(client, &retries_name(name)).remove().await?;
        }
        // Another job of this name may have the records.
        let record = old_record_name(job, self.target.database);
        let previous = CursorStore::named(client, &record).previous_job().await?;
        if previous.is_some_and(|previous| names.contains(&previous.cursor_name)) {
            CursorStore::named(client, &record).remove().await?;
        }
        let is_own =
            |commands: &str| spec.corrects.iter().chain(&spec.commands).any(|own| own == commands);
        remove_records(client, job, is_own).await.map(drop)
    }

    /// Removes the record of this name, and the cursors of every job that has had it, but for those of
    /// other databases. Returns whether there were any.
    pub async fn remove_all(client: &Client, job: &str) -> Result<bool> {
        let mut names = match CursorStore::named(client, &cursor_prefix(job)).scan_names().await {
            // The record names the cursors that count.
            Err(error) if error.cause() == Cause::Denied => BTreeSet::new(),
            names => names?,
        };
        let own_record = old_record_name(job, client.get_db());
        let is_other_record =
            |name: &String| name.starts_with(&old_record_prefix(job)) && *name != own_record;
        for record in Vec::from_iter(names.extract_if(.., is_other_record)) {
            if let Some(other) = CursorStore::named(client, &record).previous_job().await? {
                names.retain(|name| !name.starts_with(&other.cursor_name));
            }
        }
        let database = client.get_db();
        names.retain(|name| database_of_cursors(name).is_none_or(|other| other == database));
        let found = RecordStore::new(client, job, database).read(&[database].into()).await;
        if let Some(cursors) = found.ok().flatten().and_then(|found| found.record.cursors) {
            names.extend([retries_name(&cursors), cursors]);
        }
        for name in &names {
            CursorStore::named(client, name).remove().await?;
        }
        Ok(remove_records(client, job, |_| true).await? || !names.is_empty())
    }
}

/// Removes the record of this name if its commands are wanted, and those of the same file under other names.
async fn remove_records(
    client: &Client,
    name: &str,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<bool> {
    let database = client.get_db();
    let databases = BTreeSet::from([database]);
    let store = RecordStore::new(client, name, database);
    let record = match store.read(&databases).await {
        Ok(Some(StoredRecord { record, .. })) => record,
        Ok(None) => return Ok(false),
        // It is damaged or newer, so it does not say where its copies are.
        Err(error) if error.is_own_refusal() => {
            let places = RecordStore::places(client, &databases).await?;
            return store.remove(&places).await.map(|()| true);
        }
        Err(error) => return Err(error),
    };
    if !is_wanted(&record.commands) {
        return Ok(false);
    }
    for other in record.names.iter().filter(|other| *other != name) {
        let store = RecordStore::new(client, other, database);
        if let Some(found) = store.read(&databases).await?
            && found.record.commands == record.commands
        {
            store.remove(&found.record.copies).await?;
        }
    }
    if let Some(name) = record.names.iter().find(|name| name.ends_with(&record.commands)) {
        forget_ids(client, name, database).await?;
    }
    store.remove(&record.copies).await.map(|()| true)
}
