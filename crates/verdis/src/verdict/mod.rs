//! Verdicts, their causes, and the rules that turn a reply into one. No I/O.

mod cause;
mod command_class;
mod condition;
mod error;
mod error_codes;
mod failure;
mod redactor;
mod redis_error;
mod scripts;
mod table;

use std::fmt;

pub use cause::Cause;
pub(crate) use command_class::{
    Class, Nature, block_time, has_two_replies, refusal, script_refusal,
};
pub use condition::Condition;
pub(crate) use condition::Rule;
pub use error::Error;
pub(crate) use error_codes::{ErrorClass, State};
pub use error_codes::{SessionError, server_error_codes};
pub use failure::Failure;
pub(crate) use failure::{Author, Refusal, command_name};
pub use redactor::Redactor;
pub(crate) use scripts::is_read_only;
pub(crate) use table::{CommandTable, Keys, Traits, Written};

/// What became of one operation.
///
/// The five are closed for good, so a `match` on them must handle [`Unknown`](Self::Unknown).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// It ran and met its success condition.
    Confirmed,
    /// It got a normal reply that says no, such as nil from `SET NX`.
    Unmet,
    /// The server answered with an error. [`Failure::effects_possible`] says whether it can have
    /// changed data all the same.
    Failed,
    /// It may have run, and may still run.
    Unknown,
    /// It never ran and never will.
    NotRun,
}

impl Verdict {
    /// The name used in JSON and logs: `confirmed`, `unmet`, `failed`, `unknown` or `not_run`.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Confirmed => "confirmed",
            Self::Unmet => "unmet",
            Self::Failed => "failed",
            Self::Unknown => "unknown",
            Self::NotRun => "not_run",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Whether a new attempt's verdict replaces `Unknown`.
///
/// Once an attempt is `Unknown`, a later failure cannot change that: the first attempt may still have
/// run. Only a success can, or a receipt, which speaks for every attempt.
#[must_use]
pub fn ends_doubt(latest: Verdict, has_receipt: bool) -> bool {
    has_receipt || matches!(latest, Verdict::Confirmed | Verdict::Unknown)
}
