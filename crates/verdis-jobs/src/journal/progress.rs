//! What a job keeps beside its journal, and the check that the journal is whole.

use serde::{Deserialize, Serialize};

use crate::server::Masters;
use crate::state::Job;
use crate::{Error, Result};

const VERSION: u32 = 3;

/// The last thing that this journal's process has seen the server's record say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Recorded {
    #[default]
    Nothing,
    Start,
    Finish,
}

/// The `position` column of a run's job, as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct JobProgress {
    v: u32,
    /// How often the journal was written before lines were sent.
    pub(crate) commits: u64,
    /// No line from this index on has been sent.
    pub(crate) reached: u64,
    /// The same, as the server was last told it. It is told a good way ahead.
    pub(crate) announced: u64,
    /// The server's clock and eviction counts when the cursors were last seen.
    pub(crate) ticket: Option<String>,
    /// The job began under cursors of format 1, or with another file, so the journal alone knows its
    /// first lines.
    pub(crate) is_migrating: bool,
    /// As `ticket`, for the lines that go under receipts.
    pub(crate) receipts_ticket: Option<String>,
    /// Under cursors: what the ids of retried lines start with.
    pub(crate) retry_name: Option<String>,
    /// The last of the `commits` that came before a retry.
    pub(crate) last_retry: u64,
    /// What a corrected file must still have: a digest of all but the lines that failed without effect.
    pub(crate) fixed_part: Option<String>,
    /// What the server's record calls this journal.
    pub(crate) journal: Option<String>,
    pub(crate) recorded: Recorded,
    /// Without scripts: the masters at the end of the last run, and whether they have ever hinted at a loss.
    pub(crate) servers: Masters,
    pub(crate) may_have_lost: bool,
    /// The ticket of a job that is still under cursors of format 1.
    #[serde(skip)]
    pub(crate) old_ticket: Option<String>,
}

impl JobProgress {
    pub(crate) fn load(job: &Job, is_once: bool) -> Result<Self> {
        let Some(text) = job.position()? else { return Ok(Self::default()) };
        match serde_json::from_str::<Self>(&text) {
            Ok(progress) if matches!(progress.v, 2 | VERSION) => Ok(progress),
            Ok(Self { v: 4.., .. }) => {
                Err(Error::refused("a newer Verdis has run this job; upgrade Verdis"))
            }
            // Version 1 was a sequence's ticket, or else the server's run id.
            _ if is_once => Ok(Self { old_ticket: Some(text), ..Self::default() }),
            _ => Ok(Self { servers: Masters::of_run_id(text), ..Self::default() }),
        }
    }

    pub(crate) fn save(&self, job: &Job) -> Result<()> {
        job.set_position(&serde_json::to_string(&Self { v: VERSION, ..self.clone() })?)
    }

    /// Writes the witness, a file beside the state file that says how far the job is.
    /// Call it between saving and sending.
    pub(crate) fn witness(&self, job: &Job, digest: &str) -> Result<()> {
        let Self { commits, reached, last_retry, .. } = self;
        let journal = self.journal.as_deref().unwrap_or_default();
        job.set_witness(&format!(
            "{digest} {commits:020} {reached:020} {last_retry:020} {journal:32}"
        ))
    }

    /// If the journal lacks commits, as when SQLite has dropped a damaged log, takes the witness's
    /// figures and returns true. The count of commits never falls, so that a second loss shows too.
    pub(crate) fn restore_from_witness(&mut self, job: &Job, digests: &[&str]) -> bool {
        let witness = job.witness().unwrap_or_default();
        let words = Vec::from_iter(witness.split_whitespace());
        let [file, commits, reached, last_retry, ref journal @ ..] = words[..] else {
            return false;
        };
        let [Ok(commits), Ok(reached), Ok(last_retry)] =
            [commits, reached, last_retry].map(str::parse::<u64>)
        else {
            return false;
        };
        let is_behind = digests.contains(&file) && commits > self.commits;
        if is_behind {
            self.commits = commits;
            self.reached = reached;
            self.last_retry = last_retry;
            self.journal = journal.first().map(|&journal| journal.to_owned());
        }
        is_behind
    }
}
