//! Why a piece of work could not be done.

use std::fmt;

use verdis::Cause;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The options, the input or the credentials are wrong. Trying again would not help.
    Refused,
    /// A command, a sink or a file failed.
    Failed,
    /// The work could not go on for now. Nothing is in doubt.
    Stopped,
    /// Something may have been written, and it cannot be told what.
    InDoubt,
    /// Entries may be missing from a stream.
    Gap,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The server has answered, and will not do what was asked.
    pub(crate) is_denial: bool,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), is_denial: false }
    }

    /// Whether Verdis itself refuses the work, and not the server.
    pub fn is_own_refusal(&self) -> bool {
        self.kind == ErrorKind::Refused && !self.is_denial
    }

    pub fn refused(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    pub(crate) fn stopped(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Stopped, message)
    }
}

impl From<&verdis::Error> for ErrorKind {
    /// For an error that leaves nothing in doubt.
    fn from(error: &verdis::Error) -> Self {
        match error.cause() {
            Cause::Invalid | Cause::Credentials | Cause::Denied | Cause::Unsupported => {
                Self::Refused
            }
            Cause::Sink | Cause::Failed | Cause::Voided => Self::Failed,
            Cause::Gap => Self::Gap,
            _ => Self::Stopped,
        }
    }
}

impl From<verdis::Error> for Error {
    fn from(error: verdis::Error) -> Self {
        let is_denial = matches!(error.cause(), Cause::Denied | Cause::Unsupported)
            || error.code() == Some("OOM");
        Self { is_denial, ..Self::new((&error).into(), error) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
