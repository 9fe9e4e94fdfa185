//! How a transaction ended, and the history of its attempts.

use std::time::Duration;

use super::Conflict;
use crate::batch::Report;
use crate::receipt::Receipt;
use crate::verdict::{Cause, Error, Verdict};

/// How a transaction ended. Like [`Verdict`], the list is closed, so a `match` must handle `Unknown`.
#[derive(Debug)]
#[must_use = "the transaction may not have committed"]
pub enum Outcome<T, E = redis::RedisError> {
    /// EXEC ran the writes. One that failed, say with WRONGTYPE, leaves the others applied.
    #[non_exhaustive]
    Committed {
        /// What the closure returned in the attempt that committed.
        value: T,
        /// A verdict per queued command.
        report: Report,
        /// The history.
        attempts: Vec<Attempt>,
    },
    /// Another call had committed the same `once` id. This one wrote nothing.
    #[non_exhaustive]
    AlreadyCommitted {
        /// That call's replies and verdicts. Some of its commands may have failed.
        receipt: Receipt,
        /// Whether that commit is as durable as this call asked, if it asked.
        is_durable: Option<bool>,
        /// The history.
        attempts: Vec<Attempt>,
    },
    /// Watched keys kept changing until the budget was used up. Nothing was written.
    #[non_exhaustive]
    Conflict {
        /// The history, with [`Attempt::conflict`] for each conflict.
        attempts: Vec<Attempt>,
    },
    /// The server refused the writes as a whole (EXECABORT). Nothing was written.
    #[non_exhaustive]
    Rejected {
        /// The reason. [`Error::index`] names the command at fault.
        error: Error,
        /// The history.
        attempts: Vec<Attempt>,
    },
    /// The closure gave up. Nothing was written.
    #[non_exhaustive]
    Abandoned {
        /// What the closure returned.
        error: E,
        /// The history.
        attempts: Vec<Attempt>,
    },
    /// It may have committed, and may still.
    #[non_exhaustive]
    Unknown {
        /// Why there is no answer.
        error: Error,
        /// What is known of each command of the attempt in doubt.
        report: Report,
        /// The history.
        attempts: Vec<Attempt>,
    },
    /// It never committed and never will.
    #[non_exhaustive]
    NotRun {
        /// What stopped it.
        error: Error,
        /// The history.
        attempts: Vec<Attempt>,
    },
}

impl<T, E> Outcome<T, E> {
    /// Every attempt, in order.
    #[must_use]
    pub fn attempts(&self) -> &[Attempt] {
        match self {
            Self::Committed { attempts, .. }
            | Self::AlreadyCommitted { attempts, .. }
            | Self::Conflict { attempts }
            | Self::Rejected { attempts, .. }
            | Self::Abandoned { attempts, .. }
            | Self::Unknown { attempts, .. }
            | Self::NotRun { attempts, .. } => attempts,
        }
    }

    /// The name used in logs: `committed`, `already_committed`, `conflict`, `rejected`, `abandoned`,
    /// `unknown` or `not_run`.
    #[must_use]
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Committed { .. } => "committed",
            Self::AlreadyCommitted { .. } => "already_committed",
            Self::Conflict { .. } => "conflict",
            Self::Rejected { .. } => "rejected",
            Self::Abandoned { .. } => "abandoned",
            Self::Unknown { .. } => "unknown",
            Self::NotRun { .. } => "not_run",
        }
    }

    /// The closure's value, if this call committed and every command is `Confirmed`.
    ///
    /// # Errors
    /// For all else. [`Error::verdict`] is `Unknown` if it may have committed. If another call had
    /// committed the id, it is that call's verdict. The closure's own error is left out, since it may
    /// hold values.
    pub fn into_result(self) -> Result<T, Error> {
        let (error, verdict) = match self {
            Self::Committed { value, report, .. } => return report.to_result().map(|()| value),
            Self::AlreadyCommitted { receipt, .. } => match receipt.to_result() {
                Ok(()) => (Cause::AlreadyCommitted.into(), Verdict::Confirmed),
                Err(error) => return Err(error),
            },
            Self::Conflict { .. } => (Cause::Conflict.into(), Verdict::NotRun),
            Self::Abandoned { .. } => {
                (Error::new(Cause::Cancelled, "the closure gave up"), Verdict::NotRun)
            }
            Self::Rejected { error, .. } | Self::NotRun { error, .. } => (error, Verdict::NotRun),
            Self::Unknown { error, .. } => (error, Verdict::Unknown),
        };
        Err(error.with_verdict(verdict))
    }
}

/// How one attempt ended, as far as could be told at the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AttemptResult {
    /// EXEC ran its writes.
    Committed,
    /// It found the receipt of an earlier attempt or of another call.
    FoundReceipt,
    /// EXEC answered nil.
    Conflict,
    /// The writes were refused as a whole.
    Rejected,
    /// The closure gave up.
    Abandoned,
    /// EXEC may have left, and no reply came.
    Unknown(Cause),
    /// It ended before EXEC could run.
    NotRun(Cause),
}

impl AttemptResult {
    /// The name used in logs, without the cause.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Committed => "committed",
            Self::FoundReceipt => "found_receipt",
            Self::Conflict => "conflict",
            Self::Rejected => "rejected",
            Self::Abandoned => "abandoned",
            Self::Unknown(_) => "unknown",
            Self::NotRun(_) => "not_run",
        }
    }
}

/// One round of watching, reading and committing. An [`Outcome`] lists them, to show why a transaction
/// had to try again. `Debug` shows no keys.
#[derive(Clone)]
pub struct Attempt {
    pub(super) watched: Vec<Vec<u8>>,
    pub(super) read_digest: String,
    pub(super) result: AttemptResult,
    pub(super) elapsed: Duration,
    pub(super) conflict: Option<Conflict>,
}

impl Attempt {
    /// The keys that it watched, declared or read.
    pub fn watched_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.watched.iter().map(Vec::as_slice)
    }

    /// A salted digest of the replies that the closure saw. Equal digests mean equal reads.
    #[must_use]
    pub fn read_digest(&self) -> &str {
        &self.read_digest
    }

    /// How it ended.
    #[must_use]
    pub fn result(&self) -> AttemptResult {
        self.result
    }

    /// How long it took, the closure included.
    #[must_use]
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// What is known of the interruption, if it ended in a conflict.
    #[must_use]
    pub fn conflict(&self) -> Option<&Conflict> {
        self.conflict.as_ref()
    }
}

redacted_debug!(Attempt, result, elapsed, conflict);
