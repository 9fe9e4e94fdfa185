//! The library's one error type.

use std::fmt;
use std::sync::Arc;

use super::{Cause, Failure, Verdict};
use crate::resp::Reply;

/// Why a call could not do its work. Its text holds no values or passwords.
///
/// The wording may change between releases; [`cause`](Self::cause) does not.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    cause: Cause,
    message: String,
    code: Option<String>,
    server_message: Option<String>,
    index: Option<usize>,
    verdict: Option<Verdict>,
    /// Other operations of its batch have run, or may have.
    is_beside_effects: bool,
    /// The host has answered, and nothing listens on the port.
    is_connection_refused: bool,
}

impl Error {
    pub(crate) fn new(cause: Cause, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self(Arc::new(Details {
            cause,
            message,
            code: None,
            server_message: None,
            index: None,
            verdict: None,
            is_beside_effects: false,
            is_connection_refused: false,
        }))
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(Cause::Invalid, message)
    }

    pub(crate) fn unexpected(command: &str) -> Self {
        Self::new(Cause::Protocol, format_args!("the reply to {command} has an unexpected form"))
    }

    /// The server answered one of Verdis's own steps with the error `line`.
    pub(crate) fn refused(step: &str, line: &[u8]) -> Self {
        let failure = Failure::of_own_step(line);
        let cause = match failure.code() {
            "NOAUTH" | "WRONGPASS" => Cause::Credentials,
            _ if failure.refusal().is_some() => Cause::Unreachable,
            _ => Cause::Denied,
        };
        Self::new(cause, format_args!("the server refused {step}: {failure}"))
            .with_code(failure.code())
    }

    /// Passes on the reply to one of Verdis's own steps, unless it is an error.
    pub(crate) fn check<'a>(step: &str, reply: Option<Reply<'a>>) -> Result<Reply<'a>, Self> {
        let reply = reply.ok_or_else(|| Self::unexpected(step))?;
        reply.as_error().map_or(Ok(reply), |line| Err(Self::refused(step, line)))
    }

    pub(crate) fn after_dialing(mut self, error: &std::io::Error) -> Self {
        let is_refused = error.kind() == std::io::ErrorKind::ConnectionRefused;
        Arc::make_mut(&mut self.0).is_connection_refused = is_refused;
        self
    }

    pub(crate) fn is_connection_refused(&self) -> bool {
        self.0.is_connection_refused
    }

    pub(crate) fn with_code(mut self, code: &str) -> Self {
        Arc::make_mut(&mut self.0).code = Some(code.to_owned());
        self
    }

    pub(crate) fn with_server_message(mut self, line: &[u8]) -> Self {
        Arc::make_mut(&mut self.0).server_message = Some(String::from_utf8_lossy(line).into());
        self
    }

    pub(crate) fn with_cause(mut self, cause: Cause) -> Self {
        Arc::make_mut(&mut self.0).cause = cause;
        self
    }

    pub(crate) fn at(mut self, index: usize) -> Self {
        Arc::make_mut(&mut self.0).index = Some(index);
        self
    }

    pub(crate) fn with_verdict(mut self, verdict: Verdict) -> Self {
        Arc::make_mut(&mut self.0).verdict = Some(verdict);
        self
    }

    pub(crate) fn beside_effects(mut self, is_beside_effects: bool) -> Self {
        Arc::make_mut(&mut self.0).is_beside_effects = is_beside_effects;
        self
    }

    pub(crate) fn is_beside_effects(&self) -> bool {
        self.0.is_beside_effects
    }

    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    /// The kind of error.
    #[must_use]
    pub fn cause(&self) -> Cause {
        self.0.cause
    }

    /// The server's error code, such as `NOPERM`, if the server gave one.
    #[must_use]
    pub fn code(&self) -> Option<&str> {
        self.0.code.as_deref()
    }

    /// The server's whole error line, if an operation failed. A script's own code, such as the `POOR`
    /// of `redis.error_reply('POOR ...')`, is only here.
    ///
    /// It can hold keys and values, so keep it out of logs. `Display` and `Debug` leave it out.
    #[must_use]
    pub fn server_message(&self) -> Option<&str> {
        self.0.server_message.as_deref()
    }

    /// The index of the operation at fault, if the error is about one operation of a batch.
    #[must_use]
    pub fn index(&self) -> Option<usize> {
        self.0.index
    }

    /// The verdict that this error stands for, if it was made from a report or an outcome.
    /// Check for [`Verdict::Unknown`] before trying a write again.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// if let Err(error) = client.run(verdis::redis::Cmd::incr("visits", 1)).await.to_result() {
    ///     let may_send_again = error.verdict() == Some(verdis::Verdict::NotRun);
    /// }
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn verdict(&self) -> Option<Verdict> {
        self.0.verdict
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self::new(cause, cause)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { cause, message, code, index, verdict, .. } = &*self.0;
        let mut error = f.debug_struct("Error");
        error.field("cause", cause).field("message", message).field("code", code);
        error.field("index", index).field("verdict", verdict).finish_non_exhaustive()
    }
}

impl std::error::Error for Error {}
