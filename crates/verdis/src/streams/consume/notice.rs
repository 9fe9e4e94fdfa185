//! What a consumer has to tell while it runs.

use std::fmt;

use crate::streams::entry::{Entry, Gap, SinkError};
use crate::verdict::Error;

/// Something that an operator should hear of, for [`Consume::on_notice`](super::Consume::on_notice).
///
/// Its text holds no keys or values, so it leaves out the [stream](Self::stream).
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Notice<'a> {
    /// The stream had no such group, so it was made, before the first entry.
    #[non_exhaustive]
    GroupCreated {
        /// The stream's key.
        stream: &'a [u8],
    },
    /// The stream lost entries before they were handled.
    #[non_exhaustive]
    Gap {
        /// The stream's key.
        stream: &'a [u8],
        /// Where they were.
        gap: Gap,
    },
    /// The entry went to the dead letter.
    #[non_exhaustive]
    DeadLetter {
        /// The entry.
        entry: &'a Entry,
        /// Why it failed.
        error: &'a SinkError,
    },
    /// The entry has used up its deliveries and stays pending, since there is no dead letter.
    #[non_exhaustive]
    LeftPending {
        /// The entry.
        entry: &'a Entry,
        /// Why it failed.
        error: &'a SinkError,
    },
    /// The entry applied in part and was acknowledged, and there is no dead letter to keep it.
    #[non_exhaustive]
    AppliedInPart {
        /// The entry.
        entry: &'a Entry,
        /// Why it failed.
        error: &'a SinkError,
    },
    /// A filter, key field or order names this field, and no entry has had it so far. It is told
    /// once, after the first page.
    #[non_exhaustive]
    AbsentField {
        /// Its name or path.
        field: &'a [u8],
    },
    /// Another member of the group has read entries of a stream that this consumer keeps in order. It
    /// is told once.
    #[non_exhaustive]
    OtherReader {
        /// The stream's key.
        stream: &'a [u8],
    },
    /// The server or the sink is down. The consumer keeps trying.
    #[non_exhaustive]
    Outage {
        /// What failed.
        error: &'a Error,
    },
    /// The outage is over.
    #[non_exhaustive]
    Recovered {},
}

impl<'a> Notice<'a> {
    /// The key of the stream that it is about.
    #[must_use]
    pub fn stream(&self) -> Option<&'a [u8]> {
        match *self {
            Self::GroupCreated { stream }
            | Self::Gap { stream, .. }
            | Self::OtherReader { stream } => Some(stream),
            Self::DeadLetter { entry, .. }
            | Self::LeftPending { entry, .. }
            | Self::AppliedInPart { entry, .. } => Some(entry.stream()),
            Self::AbsentField { .. } | Self::Outage { .. } | Self::Recovered {} => None,
        }
    }
}

impl fmt::Display for Notice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GroupCreated { .. } => {
                f.write_str("created the group, which starts at the first entry")
            }
            Self::Gap { gap, .. } => gap.fmt(f),
            Self::DeadLetter { entry, error } => {
                write!(f, "entry {} went to the dead letter: {error}", entry.id())
            }
            Self::LeftPending { entry, error } => {
                write!(f, "entry {} keeps failing, and stays pending: {error}", entry.id())
            }
            Self::AppliedInPart { entry, error } => {
                write!(f, "entry {} failed: {error}", entry.id())
            }
            Self::Outage { error } => {
                write!(f, "{error}; trying again, which uses up no deliveries")
            }
            Self::AbsentField { field } => {
                let name = String::from_utf8_lossy(field);
                write!(f, "no entry had a field {} so far; is it misspelt?", name.escape_debug())
            }
            Self::OtherReader { .. } => f.write_str(
                "another member of the group has read entries out of order; this consumer waits for them, but cannot keep that member in order",
            ),
            Self::Recovered {} => f.write_str("the outage is over"),
        }
    }
}

impl fmt::Debug for Notice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
