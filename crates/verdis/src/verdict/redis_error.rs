//! Verdis's errors as redis-rs's, in such a way that a retry layer repeats only what is safe to repeat.

use std::io;

use redis::{ErrorKind, RedisError, Value, make_extension_error};

use super::{Cause, Error, Verdict};

impl Error {
    /// The value that redis-rs makes of this error line.
    pub(crate) fn server_value(line: &str) -> Value {
        let frame = format!("-{}\r\n", line.replace(['\r', '\n'], " "));
        redis::parse_redis_value(frame.as_bytes()).unwrap_or(Value::Nil)
    }

    pub(crate) fn server_error(line: &str) -> RedisError {
        let error = Self::server_value(line).extract_error().err();
        error.unwrap_or_else(|| make_extension_error("ERR".to_owned(), Some(line.to_owned())))
    }
}

/// | The operation | Becomes |
/// |---|---|
/// | is `Unknown` | the code `UNKNOWN`, for which redis-rs advises no retry |
/// | did not run, but others of its batch did or may have | the code `NOTRUN`, likewise |
/// | is a commit that did not run, and has lost its WATCH | the same |
/// | ran, and lacks its reply | the code `NOTKEPT`, likewise |
/// | failed | the server's error, with its whole text |
/// | did not run, nor did any other | an I/O error, if the server could not be reached |
impl From<Error> for RedisError {
    fn from(error: Error) -> Self {
        let coded = |code: &str| make_extension_error(code.to_owned(), Some(error.to_string()));
        let described = |kind, what| (kind, what, error.to_string()).into();
        let of_io = |kind| io::Error::new(kind, error.clone()).into();
        match (error.verdict(), error.cause(), error.server_message()) {
            (Some(Verdict::Unknown), ..) => coded("UNKNOWN"),
            (_, Cause::ReplyNotKept, _) => coded("NOTKEPT"),
            (_, Cause::Failed, Some(line)) => {
                let failure = Error::server_error(line);
                let is_retried = !matches!(failure.retry_method(), redis::RetryMethod::NoRetry);
                if is_retried && error.is_beside_effects() { coded("NOTRUN") } else { failure }
            }
            _ if error.is_beside_effects() && error.verdict() == Some(Verdict::NotRun) => {
                coded("NOTRUN")
            }
            (_, Cause::Timeout | Cause::PoolExhausted, _) => of_io(io::ErrorKind::TimedOut),
            (_, Cause::Closed | Cause::Protocol, _) => of_io(io::ErrorKind::ConnectionAborted),
            (_, Cause::Unreachable, _) => of_io(io::ErrorKind::ConnectionRefused),
            (_, Cause::Credentials, _) => {
                described(ErrorKind::AuthenticationFailed, "the login was refused")
            }
            _ => error.code().map_or_else(|| described(ErrorKind::Client, "Verdis"), coded),
        }
    }
}
