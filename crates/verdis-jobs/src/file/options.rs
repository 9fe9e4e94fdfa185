//! How a file is to be sent.

use std::path::PathBuf;
use std::time::Duration;

use verdis::Durability;

use crate::Target;
use crate::input::LineSet;
use crate::table::Table;

/// The most lines in flight, unless the user says otherwise.
pub const DEFAULT_WINDOW: usize = 4096;

pub struct Options {
    /// The file is a table, and this says what to send for each row.
    pub table: Option<Table>,
    /// Send the good lines of a file that has bad ones.
    pub skips_bad_lines: bool,
    /// Send only what has failed without effect.
    pub retries_failed: bool,
    /// The client's database and its receipts' lifetime.
    pub database: i64,
    pub receipt_ttl: Duration,
    /// Send only these lines.
    pub lines: Option<LineSet>,
    /// The most lines in flight.
    pub window: usize,
    /// The most lines per second.
    pub rate: Option<u64>,
    /// Send nothing new after this many failures.
    pub max_errors: Option<u64>,
    /// A job applies its file exactly once. Without a job, or with a table's ids, each id applies once.
    /// The check switches it off for a job that runs at most once.
    pub once: bool,
    /// A new job may do without scripts if they are denied.
    pub allows_at_most_once: bool,
    pub job: Option<JobOptions>,
    /// How many replicas a write waits for, if not for all.
    pub wait_replicas: Option<u32>,
    pub durability: Option<Durability>,
    /// The client has an actor, so every write must be one that a script can run.
    pub is_audited: bool,
    /// Keep replies and whole error messages in the rows.
    pub keeps_values: bool,
    /// Without this, a job whose lines are all confirmed gives only its totals.
    pub reports_every_line: bool,
    /// Without this, the chunks of a run without a job may come back without their commands.
    pub reports_commands: bool,
}

#[derive(Clone, Debug)]
pub struct JobOptions {
    pub name: String,
    pub state: PathBuf,
    pub target: Target,
    pub receipt_prefix: String,
    pub unknown: Option<Unknown>,
}

/// What a job does with lines that may or may not have applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unknown {
    Skip,
    Resend,
}

impl Options {
    /// Whether each line's id applies once, under a receipt of its own.
    pub fn uses_receipts(&self) -> bool {
        self.once && (self.job.is_none() || self.table.as_ref().is_some_and(Table::has_ids))
    }

    /// Whether the file applies once as a whole, under a job's cursors.
    pub fn uses_cursors(&self) -> bool {
        self.once && !self.uses_receipts()
    }

    pub(crate) fn uses_scripts(&self) -> bool {
        self.once || self.is_audited
    }

    /// Lines per chunk. Several chunks fit the window, and 20 or more fit a second of the rate.
    pub(crate) fn chunk_size(&self) -> usize {
        let by_rate = self.rate.and_then(|rate| usize::try_from(rate / 20).ok());
        (self.window / 4).min(by_rate.unwrap_or(usize::MAX)).clamp(1, 1024)
    }
}
