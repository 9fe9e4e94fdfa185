//! Frees a job's name on the server.

use verdis::redis::aio::ConnectionLike;
use verdis::{Client, Sequence};

use super::namesake::{record_name, record_prefix};
use super::open::{Spec, cursor_prefix};
use super::retry::RETRIES_SUFFIX;
use crate::state::Job;
use crate::{Error, Target};

/// Where a job with `--once` has its cursors.
pub struct Trace {
    pub target: Target,
    pub receipt_prefix: String,
    /// Of the cursors for its file, and for any that the file has corrected.
    names: Vec<String>,
    /// Of the record of its name.
    record: String,
}

impl Trace {
    /// `None` for a job without `--once`, of which the server knows nothing.
    pub fn of(job: &Job) -> Result<Option<Self>, Error> {
        Ok(job.spec::<Spec>()?.and_then(|spec| {
            let names = [&spec.earlier_cursors[..], &[spec.cursor_name(&job.name)]].concat();
            let record = record_name(&job.name, spec.target.database);
            Some(Self { names, record, target: spec.target, receipt_prefix: spec.once? })
        }))
    }

    /// `client` must have the job's target and prefix.
    pub async fn remove(&self, client: &Client) -> Result<(), Error> {
        for name in &self.names {
            Sequence::remove_cursors(client, name).await?;
            Sequence::remove_cursors(client, &format!("{name}{RETRIES_SUFFIX}")).await?;
        }
        // A later job of this name may have taken the record over.
        let record = Sequence::unsurveyed(client, &self.record).read_cursors(&[0], ["job"]).await?;
        if record.iter().any(|(_, [job])| job.as_ref().is_some_and(|job| self.names.contains(job)))
        {
            Sequence::remove_cursors(client, &self.record).await?;
        }
        Ok(())
    }

    /// Removes the cursors of every job of this name, whatever its file, but for the latest job of each
    /// other database. Returns whether there were any.
    pub async fn remove_all(client: &Client, job: &str) -> Result<bool, Error> {
        let mut names = Sequence::find_cursors(client, &cursor_prefix(job)).await?;
        let own_record = record_name(job, client.get_db());
        let is_other_record =
            |name: &String| name.starts_with(&record_prefix(job)) && *name != own_record;
        for record in Vec::from_iter(names.extract_if(.., is_other_record)) {
            let found = Sequence::unsurveyed(client, &record).read_cursors(&[0], ["job"]).await?;
            for other in found.iter().filter_map(|(_, [job])| job.as_ref()) {
                names.retain(|name| !name.starts_with(other));
            }
        }
        for name in &names {
            Sequence::remove_cursors(client, name).await?;
        }
        Ok(!names.is_empty())
    }
}
