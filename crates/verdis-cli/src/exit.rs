//! Exit codes, and errors that end the program.

use std::fmt::Display;
use std::process::ExitCode;

use verdis::{Cause, Error};

use crate::output::say;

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
        match error.cause() {
            Cause::Invalid | Cause::Credentials | Cause::Denied | Cause::Unsupported => Self::Usage,
            Cause::Sink | Cause::Failed | Cause::Voided => Self::Failed,
            Cause::Gap => Self::Gap,
            _ => Self::Stopped,
        }
    }

    /// Trouble after the work, such as a summary that cannot be written, must not hide a worse exit.
    pub(crate) fn and(self, afterwards: Result<(), Failure>) -> Self {
        match afterwards.map_err(Failure::report) {
            Err(_) if self == Self::Done => Self::Failed,
            _ => self,
        }
    }
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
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
