//! What each of the server's error codes proves, and whether it may pass. Every path reads this table.

use super::Verdict;

/// What an error is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorClass {
    /// The command or its data. The command may have started.
    Command,
    /// The command's keys. Nothing ran.
    Keys,
    /// The login or its rights. Nothing ran, and nothing will until someone changes them.
    Access,
    /// The connection lacks a script. Nothing ran.
    NoScript,
    /// The server's state. Nothing ran, and the same command may work later or on another node.
    /// Each sender decides whether to try that.
    State(State),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Moved,
    Ask,
    /// The slot is between nodes, or the Cluster is between masters.
    Unsettled,
    NotMaster,
    Loading,
    Busy,
    OutOfMemory,
    NoReplicas,
    /// It cannot write to its disk. That lasts for too long to retry.
    DiskFailed,
}

/// Any other first word may be a value that a script echoes.
const CODES: &[(&str, ErrorClass)] = {
    use ErrorClass::{Access, Command, Keys, NoScript};
    &[
        ("ERR", Command),
        ("WRONGTYPE", Command),
        ("BUSYGROUP", Command),
        ("BUSYKEY", Command),
        ("EXECABORT", Command),
        ("IDCONFLICT", Command),
        ("INVALIDOBJ", Command),
        ("IOERR", Command),
        ("NOGROUP", Command),
        ("NOPROTO", Command),
        ("NOTBUSY", Command),
        ("UNBLOCKED", Command),
        ("CROSSSLOT", Keys),
        ("DENIED", Access),
        ("NOAUTH", Access),
        ("NOPERM", Access),
        ("WRONGPASS", Access),
        ("NOSCRIPT", NoScript),
        ("MOVED", ErrorClass::State(State::Moved)),
        ("ASK", ErrorClass::State(State::Ask)),
        ("TRYAGAIN", ErrorClass::State(State::Unsettled)),
        ("CLUSTERDOWN", ErrorClass::State(State::Unsettled)),
        ("READONLY", ErrorClass::State(State::NotMaster)),
        ("MASTERDOWN", ErrorClass::State(State::NotMaster)),
        ("REDIRECT", ErrorClass::State(State::NotMaster)),
        ("LOADING", ErrorClass::State(State::Loading)),
        ("BUSY", ErrorClass::State(State::Busy)),
        ("OOM", ErrorClass::State(State::OutOfMemory)),
        ("NOREPLICAS", ErrorClass::State(State::NoReplicas)),
        ("MISCONF", ErrorClass::State(State::DiskFailed)),
    ]
};

/// Every code that is known to come from the server itself.
pub fn server_error_codes() -> impl Iterator<Item = &'static str> {
    CODES.iter().map(|(code, _)| *code)
}

/// The table's row for an error line, or for a code alone.
pub(super) fn known(line: &[u8]) -> Option<(&'static str, ErrorClass)> {
    let word = line.split(|&byte| byte == b' ').next()?;
    CODES.iter().copied().find(|(code, _)| code.as_bytes() == word)
}

impl ErrorClass {
    /// Of an error line, or of a code alone.
    pub(crate) fn of(line: impl AsRef<[u8]>) -> Self {
        known(line.as_ref()).map_or(Self::Command, |(_, class)| class)
    }

    /// Whether any other command would have failed too.
    pub(crate) fn is_outage(self) -> bool {
        !matches!(self, Self::Command | Self::Keys)
    }
}

impl State {
    pub(crate) fn of(line: impl AsRef<[u8]>) -> Option<Self> {
        if let ErrorClass::State(state) = ErrorClass::of(line) { Some(state) } else { None }
    }
}

/// An error that a session writes in place of a reply, as behind Verdis's proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionError {
    /// The command may have run.
    Unknown,
    /// It did not run.
    NotRun,
    /// It ran, and its reply is gone.
    ReplyNotKept,
    /// It ran, and a cut took its reply, which may have been an error.
    ReplyLost,
}

impl SessionError {
    /// How its line starts.
    #[must_use]
    pub fn opening(self) -> &'static str {
        match self {
            Self::Unknown => "UNKNOWN it may have run",
            Self::NotRun => "NOTRUN it did not run",
            Self::ReplyNotKept => "UNKNOWN it ran,",
            Self::ReplyLost => "UNKNOWN it ran once,",
        }
    }

    /// `None` for any other error line.
    #[must_use]
    pub fn of(line: &[u8]) -> Option<Self> {
        let all = [Self::Unknown, Self::NotRun, Self::ReplyNotKept, Self::ReplyLost];
        all.into_iter().find(|one| line.starts_with(one.opening().as_bytes()))
    }

    pub(crate) fn verdict(self) -> Verdict {
        if self == Self::NotRun { Verdict::NotRun } else { Verdict::Unknown }
    }
}
