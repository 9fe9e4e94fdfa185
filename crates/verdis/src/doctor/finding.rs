//! What the doctor reports.

use std::fmt;

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Check {
    /// Given only for a master of a Cluster that could not be asked.
    Connection,
    /// Whether the server takes writes now.
    Writes,
    /// Whether Lua scripts can run.
    Scripts,
    /// Whether this user may send the commands that Verdis needs.
    Acl,
    /// Whether Verdis's records outlast a shortage of memory.
    Eviction,
    /// Whether confirmed writes outlast a crash.
    Persistence,
    /// Whether confirmed writes outlast a failover.
    Replicas,
    /// Whether the server is new enough.
    Version,
}

impl Check {
    pub(super) fn is(self, status: Status, message: impl Into<String>) -> Finding {
        let (server, message) = (String::new(), message.into());
        Finding { server, check: self, status, affects: Feature::ALL, message, fix: None }
    }

    /// The name used in JSON, in lower case.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Connection => "connection",
            Self::Writes => "writes",
            Self::Scripts => "scripts",
            Self::Acl => "acl",
            Self::Eviction => "eviction",
            Self::Persistence => "persistence",
            Self::Replicas => "replicas",
            Self::Version => "version",
        }
    }
}

/// The result of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    /// All is well.
    Holds,
    /// Verdis keeps its guarantees, but the setup has a risk or a limit that you should know of.
    Advice,
    /// The server would not tell.
    Unknown,
    /// A guarantee does not hold: what depends on it is refused, or is left in doubt.
    Fails,
}

impl Status {
    /// The name used in JSON: `holds`, `advice`, `unknown` or `fails`.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Holds => "holds",
            Self::Advice => "advice",
            Self::Unknown => "unknown",
            Self::Fails => "fails",
        }
    }
}

/// A way of using Verdis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// Plain batches and command files.
    Batches,
    /// Groups and transactions.
    Transactions,
    /// Sessions, also in Python and the proxy.
    Sessions,
    /// Ids and jobs.
    Ids,
    /// Replays and consumers.
    Streams,
}

impl Feature {
    pub(super) const ALL: &[Self] =
        &[Self::Batches, Self::Transactions, Self::Sessions, Self::Ids, Self::Streams];

    /// The name used in JSON, in lower case.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Batches => "batches",
            Self::Transactions => "transactions",
            Self::Sessions => "sessions",
            Self::Ids => "ids",
            Self::Streams => "streams",
        }
    }
}

/// The result of one check on one server. `Display` gives it whole, on one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub(super) server: String,
    check: Check,
    status: Status,
    affects: &'static [Feature],
    message: String,
    fix: Option<String>,
}

impl Finding {
    pub(super) fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub(super) fn affecting(self, affects: &'static [Feature]) -> Self {
        Self { affects, ..self }
    }

    /// The server's `host:port`, or the path of its socket.
    #[must_use]
    pub fn server(&self) -> &str {
        &self.server
    }

    /// What was checked. [`Check::Acl`] can come several times for one server.
    #[must_use]
    pub fn check(&self) -> Check {
        self.check
    }

    /// The result.
    #[must_use]
    pub fn status(&self) -> Status {
        self.status
    }

    /// The ways of using Verdis that it matters to.
    #[must_use]
    pub fn affects(&self) -> &[Feature] {
        self.affects
    }

    /// What was found, for a person to read.
    #[must_use]
    pub fn message(&self) -> &str {
        &self.message
    }

    /// What to change, for a person to read.
    #[must_use]
    pub fn fix(&self) -> Option<&str> {
        self.fix.as_deref()
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.server, self.message)?;
        self.fix.as_ref().map_or(Ok(()), |fix| write!(f, "; {fix}"))
    }
}
