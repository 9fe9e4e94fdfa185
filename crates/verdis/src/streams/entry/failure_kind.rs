//! Tells an entry's own fault from an outage of the sink. No I/O.

use std::error::Error as StdError;
use std::io::{self, ErrorKind};

use crate::verdict::{Cause, Error, ErrorClass, Verdict};

/// Whether the entry or the sink is at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    Entry,
    /// The entry's if the sink goes on to deliver another, and the sink's after `limit` in a row.
    Unclear {
        limit: usize,
    },
    /// The sink's, as the error's type or code shows. The message names the entry that met it.
    Outage,
    /// The sink's, by its own word. The replay ends with the error as it is.
    Sink,
}

impl FailureKind {
    /// A handler may well reject many entries in a row, and trying them is cheap.
    const UNKNOWN_ERROR: Self = Self::Unclear { limit: 100 };

    /// Judges by the first error in the chain of sources whose type is known.
    pub(crate) fn of(error: &(dyn StdError + 'static)) -> Self {
        let mut chain = std::iter::successors(Some(error), |&error| error.source());
        chain.find_map(Self::of_known_type).unwrap_or(Self::UNKNOWN_ERROR)
    }

    fn of_known_type(error: &(dyn StdError + 'static)) -> Option<Self> {
        if let Some(error) = error.downcast_ref::<io::Error>() {
            return match error.kind() {
                ErrorKind::InvalidData | ErrorKind::InvalidInput => Some(Self::Entry),
                // These can be about a file that the entry names.
                ErrorKind::Other
                | ErrorKind::NotFound
                | ErrorKind::AlreadyExists
                | ErrorKind::InvalidFilename => error.get_ref().map(|inner| Self::of(inner)),
                _ => Some(Self::Outage),
            };
        }
        if let Some(error) = error.downcast_ref::<Error>() {
            return Some(match error.cause() {
                _ if error.verdict() == Some(Verdict::Unknown) => Self::Outage,
                Cause::Failed | Cause::Aborted => {
                    Self::of_redis_code(error.code().unwrap_or("ERR"))
                }
                Cause::Invalid | Cause::Unmet | Cause::Voided | Cause::AlreadyCommitted => {
                    Self::Entry
                }
                Cause::Conflict | Cause::ReplyNotKept | Cause::Sink => Self::UNKNOWN_ERROR,
                _ => Self::Outage,
            });
        }
        if let Some(error) = error.downcast_ref::<redis::RedisError>() {
            let by_code = error.code().map(Self::of_redis_code);
            return error.is_io_error().then_some(Self::Outage).or(by_code);
        }
        #[cfg(feature = "sqlite")]
        if let Some(error) = error.downcast_ref::<rusqlite::Error>() {
            return Self::of_sqlite(error);
        }
        #[cfg(feature = "postgres")]
        if let Some(error) = error.downcast_ref::<tokio_postgres::Error>() {
            let by_code = error.code().map(|state| Self::of_sqlstate(state.code()));
            return error.is_closed().then_some(Self::Outage).or(by_code);
        }
        #[cfg(feature = "http")]
        if let Some(error) = error.downcast_ref::<reqwest::Error>() {
            let by_status = error.status().map(|status| Self::of_http_status(status.as_u16()));
            return (error.is_connect() || error.is_timeout())
                .then_some(Self::Outage)
                .or(by_status);
        }
        let is_about_a_value = error.is::<std::num::ParseIntError>()
            || error.is::<std::num::ParseFloatError>()
            || error.is::<std::str::Utf8Error>()
            || error.is::<std::string::FromUtf8Error>()
            || error.downcast_ref::<serde_json::Error>().is_some_and(|error| !error.is_io());
        let is_late = error.is::<tokio::time::error::Elapsed>();
        is_about_a_value.then_some(Self::Entry).or(is_late.then_some(Self::Outage))
    }

    pub(crate) fn of_redis_code(code: &str) -> Self {
        if ErrorClass::of(code).is_outage() { Self::Outage } else { Self::Entry }
    }

    #[cfg(feature = "sqlite")]
    fn of_sqlite(error: &rusqlite::Error) -> Option<Self> {
        use rusqlite::Error::{SqlInputError, SqliteFailure};
        use rusqlite::ErrorCode::{ConstraintViolation, TooBig, TypeMismatch, Unknown};
        let (code, message) = match error {
            SqliteFailure(failure, message) => {
                (failure.code, message.as_deref().unwrap_or_default())
            }
            SqlInputError { .. } => return Some(Self::Outage),
            _ => return None,
        };
        // SQLite has one code for a missing table and for a function that was given a bad value.
        let is_bad_value =
            ["malformed JSON", "bad JSON path", "JSON cannot hold", "integer overflow"]
                .iter()
                .any(|words| message.starts_with(words));
        Some(match code {
            ConstraintViolation | TooBig | TypeMismatch => Self::Entry,
            Unknown if is_bad_value => Self::Entry,
            _ => Self::Outage,
        })
    }

    /// The listed classes are about the connection, the server, rights or the schema. The others are
    /// about data, or are raised by the user's own functions.
    #[cfg(feature = "postgres")]
    pub(crate) fn of_sqlstate(code: &str) -> Self {
        match code.get(..2).unwrap_or_default() {
            "08" | "0A" | "25" | "26" | "28" | "2D" | "39" | "3B" | "3D" | "3F" | "40" | "42"
            | "53" | "55" | "57" | "58" | "72" | "F0" | "HV" | "XX" => Self::Outage,
            _ => Self::Entry,
        }
    }

    #[cfg(feature = "http")]
    pub(crate) fn of_http_status(status: u16) -> Self {
        match status {
            // A wrong URL or an expired token gives these, and so can one entry's contents.
            300..=399 | 403 | 404 | 410 | 500 => Self::Unclear { limit: 5 },
            401 | 402 | 405..=408 | 411 | 414 | 415 | 421 | 425 | 426 | 429 | 501.. => Self::Outage,
            _ => Self::Entry,
        }
    }
}
