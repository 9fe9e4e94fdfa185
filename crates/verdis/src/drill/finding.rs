//! What a drill reports.

use std::fmt;
use std::time::Duration;

/// A way in which a client doubles or loses data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum FindingKind {
    /// A write that had run came again on another connection, and ran again.
    Resent,
    /// A transaction went on without its WATCH after a reconnect.
    LostWatch,
    /// Commands that belonged in a MULTI ran outside one.
    SplitTransaction,
    /// The server ran a write more often than without faults. Only `verdis drill --baseline` finds it.
    ExtraWrites,
    /// A write was cut before it reached the server, and was not sent again.
    LostWrite,
    /// The reply to a pop, or to another command that takes data away, was cut, so nobody got that data.
    LostPop,
    /// The server ran a write less often than without faults. Only `verdis drill --baseline` finds it.
    MissingWrites,
}

impl FindingKind {
    /// The name used in JSON, such as `resent` or `lost_write`.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Resent => "resent",
            Self::LostWatch => "lost_watch",
            Self::SplitTransaction => "split_transaction",
            Self::ExtraWrites => "extra_writes",
            Self::LostWrite => "lost_write",
            Self::LostPop => "lost_pop",
            Self::MissingWrites => "missing_writes",
        }
    }

    /// Whether data was lost. The other kinds are unsafe retries.
    #[must_use]
    pub fn is_loss(self) -> bool {
        matches!(self, Self::LostWrite | Self::LostPop | Self::MissingWrites)
    }

    /// Advice on how this is usually fixed, as one sentence for a person to read.
    #[must_use]
    pub fn cure(self) -> &'static str {
        match self {
            Self::Resent | Self::ExtraWrites => {
                "turn off automatic retries for writes (redis-py: retry=Retry(NoBackoff(), 0); ioredis: autoResendUnfulfilledCommands: false), do not rerun a transaction whose EXEC got no reply, or give each write an idempotency id"
            }
            Self::LostWrite | Self::MissingWrites => {
                "do not swallow connection errors: report them, or send the write again in a way that cannot double it"
            }
            Self::LostPop => {
                "take work in a way that keeps it on the server (LMOVE to a working list, or XREADGROUP), and after a connection error read that list or the pending entries again"
            }
            Self::LostWatch => {
                "run WATCH to EXEC on a connection of its own that never reconnects, and start again from WATCH when it breaks"
            }
            Self::SplitTransaction => {
                "send MULTI to EXEC as one pipeline, on a connection that does not reconnect or resend"
            }
        }
    }
}

/// How sure a finding is. A proxy sees bytes and not intentions, so none is certain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Certainty {
    /// Nothing but the fault explains it.
    Likely,
    /// The same bytes also repeat without a fault, or they are a script that may guard itself.
    Inconclusive,
}

impl Certainty {
    pub(super) fn of(is_likely: bool) -> Self {
        if is_likely { Self::Likely } else { Self::Inconclusive }
    }

    /// The name used in JSON: `likely` or `inconclusive`.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Likely => "likely",
            Self::Inconclusive => "inconclusive",
        }
    }
}

/// An unsafe retry or a loss that a [`Drill`](super::Drill) saw, with the number of times that it happened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub(super) kind: FindingKind,
    pub(super) certainty: Certainty,
    pub(super) command: String,
    pub(super) count: u64,
}

impl Finding {
    /// What went wrong.
    #[must_use]
    pub fn kind(&self) -> FindingKind {
        self.kind
    }

    /// How sure that is.
    #[must_use]
    pub fn certainty(&self) -> Certainty {
        self.certainty
    }

    /// The name of the write, in upper case.
    #[must_use]
    pub fn command(&self) -> &str {
        &self.command
    }

    /// How many writes it happened to.
    #[must_use]
    pub fn count(&self) -> u64 {
        self.count
    }
}

/// One line of a drill's timeline. `Display` gives it whole; it holds no keys or values.
#[derive(Clone, Debug)]
pub struct Event {
    pub(super) at: Duration,
    pub(super) connection: u64,
    pub(super) text: String,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:8.3}s  connection {}: {}", self.at.as_secs_f64(), self.connection, self.text)
    }
}
