//! Exit codes, and errors that end the program.

use std::fmt::Display;

use verdis::Error;
use verdis_jobs::ErrorKind;

use crate::terminal::say;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    Unknown = 3,
    Stopped = 4,
    Gap = 5,
    Conflict = 6,
    NotDurable = 7,
}

impl Exit {
    /// The exit for an error that leaves nothing in doubt.
    pub(crate) fn of(error: &Error) -> Self {
        ErrorKind::from(error).into()
    }

    /// Trouble after the work, such as a summary that cannot be written, must not hide a worse exit.
    pub(crate) fn and(self, afterwards: Result<(), Failure>) -> Self {
        match afterwards.map_err(Failure::report) {
            Err(_) if self == Self::Done => Self::Failed,
            _ => self,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) exit: Exit,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn new(exit: Exit, message: impl Display) -> Self {
        Self { exit, message: message.to_string() }
    }

    pub(crate) fn usage(message: impl Display) -> Self {
        Self::new(Exit::Usage, message)
    }

    pub(crate) fn report(self) -> Exit {
        say(format_args!("verdis: {}", self.message));
        self.exit
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(Exit::of(&error), error)
    }
}

impl From<ErrorKind> for Exit {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Refused => Self::Usage,
            ErrorKind::Failed => Self::Failed,
            ErrorKind::Stopped => Self::Stopped,
            ErrorKind::InDoubt => Self::Unknown,
            ErrorKind::Gap => Self::Gap,
        }
    }
}

impl From<verdis_jobs::Error> for Failure {
    fn from(error: verdis_jobs::Error) -> Self {
        Self::new(error.kind.into(), error)
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        verdis_jobs::Error::from(error).into()
    }
}
