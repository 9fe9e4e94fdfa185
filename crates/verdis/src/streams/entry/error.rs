//! A sink's error, and whether the entry or the sink is at fault.

use std::any::Any;
use std::fmt;

use super::FailureKind;
use crate::verdict::{Cause, Error, Verdict};

/// Why a sink, a store or one entry failed.
///
/// A [dead letter](crate::replay::Replay::dead_letter) takes only what is an entry's own fault, so the
/// error says whose fault it is:
///
/// | Made with | Whose fault | With a dead letter |
/// |---|---|---|
/// | [`new`](Self::new), or `?` on a parse error or a broken constraint | the entry's | it takes the entry |
/// | [`fatal`](Self::fatal), or `?` on a lost connection, a timeout, a full disk or a refused login | the sink's | the replay stops |
/// | `?` on any other error | unclear | see [`Replay::outage_after`](crate::replay::Replay::outage_after) |
///
/// ```
/// use verdis::replay::{Entry, SinkError};
///
/// fn cents(entry: &Entry) -> Result<u64, SinkError> {
///     Ok(entry.text("cents").ok_or_else(|| SinkError::new("it has no amount"))?.parse()?)
/// }
/// ```
#[derive(Clone, Debug)]
pub struct SinkError {
    error: Error,
    pub(crate) kind: FailureKind,
    /// The entry had some of its effects, so it must not run again.
    pub(crate) has_applied_in_part: bool,
    /// It was an outage that left the effects in doubt.
    was_outage: bool,
}

impl SinkError {
    /// A failure of one entry, which a dead letter can take.
    pub fn new(message: impl fmt::Display) -> Self {
        let error = Error::new(Cause::Sink, message);
        Self { error, kind: FailureKind::Entry, has_applied_in_part: false, was_outage: false }
    }

    /// Makes it end the replay even with a dead letter, because the next entry would fail too.
    #[must_use]
    pub fn fatal(self) -> Self {
        self.with_kind(FailureKind::Sink)
    }

    /// Says that the sink is down for now. It ends a replay as [`fatal`](Self::fatal) does, but one that
    /// [follows](crate::replay::Replay::follow) waits and tries again.
    #[must_use]
    pub fn outage(self) -> Self {
        self.with_kind(FailureKind::Outage)
    }

    /// Says that the effects may have been committed all the same, as when the answer to a COMMIT is
    /// lost. The replay ends, and its error has the verdict [`Verdict::Unknown`].
    #[must_use]
    pub fn in_doubt(self) -> Self {
        let was_outage = self.may_pass();
        Self { error: self.error.with_verdict(Verdict::Unknown), was_outage, ..self }.fatal()
    }

    /// Whether some of the entry's Redis commands applied, so that running it again would double them.
    #[must_use]
    pub fn effects_possible(&self) -> bool {
        self.has_applied_in_part
    }

    pub(crate) fn with_kind(self, kind: FailureKind) -> Self {
        Self { kind, ..self }
    }

    /// Whether waiting and trying again could help.
    pub(crate) fn may_pass(&self) -> bool {
        match self.error.cause() {
            _ if self.has_applied_in_part => false,
            Cause::Cancelled | Cause::Invalid | Cause::Credentials | Cause::Unsupported => false,
            Cause::Timeout | Cause::Closed | Cause::Unreachable | Cause::RolledBack => true,
            _ => self.kind == FailureKind::Outage || self.was_outage,
        }
    }

    /// The error of an entry whose commands failed with `code`, after some had applied.
    pub(crate) fn applied_in_part(code: &str) -> Self {
        let message = format!(
            "some of its commands applied, but the target answered {code}; the entry will not run again, and the rest must be done by hand"
        );
        Self { has_applied_in_part: true, ..Self::new(message) }
    }

    pub(crate) fn cause(&self) -> Cause {
        self.error.cause()
    }

    /// The replay's error once entries may have had effects. It must not read as "bad input, nothing
    /// was written".
    pub(crate) fn to_error(&self) -> Error {
        match self.error.cause() {
            Cause::Invalid | Cause::Denied | Cause::Credentials | Cause::Unsupported => {
                self.error.clone().with_cause(Cause::Sink)
            }
            _ => self.error.clone(),
        }
    }

    /// The replay's error before any entry was handed over.
    pub(crate) fn at_start(self) -> Error {
        match self.error.cause() {
            Cause::Sink => self.error.with_cause(Cause::Invalid),
            _ => self.error,
        }
    }
}

/// The same failure in other words.
pub fn reworded(error: &SinkError, message: impl fmt::Display) -> SinkError {
    SinkError { error: Error::new(Cause::Sink, message), ..error.clone() }
}

/// Says that either the entry or the sink may be at fault, and that `limit` such failures in a row are
/// an outage.
#[must_use]
pub fn unclear(error: SinkError, limit: usize) -> SinkError {
    error.with_kind(FailureKind::Unclear { limit })
}

impl<E: std::error::Error + 'static> From<E> for SinkError {
    fn from(error: E) -> Self {
        let own = (&error as &dyn Any).downcast_ref::<Error>().cloned();
        Self {
            kind: FailureKind::of(&error),
            error: own.unwrap_or_else(|| Error::new(Cause::Sink, error)),
            has_applied_in_part: false,
            was_outage: false,
        }
    }
}

impl From<SinkError> for Box<dyn std::error::Error> {
    fn from(error: SinkError) -> Self {
        error.error.into()
    }
}

impl From<SinkError> for Box<dyn std::error::Error + Send + Sync> {
    fn from(error: SinkError) -> Self {
        error.error.into()
    }
}

impl fmt::Display for SinkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}
