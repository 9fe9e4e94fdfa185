//! What a consumer has to tell while it runs.

use std::fmt;

use crate::replay::{Entry, Gap, SinkError};
use crate::verdict::Error;

/// Something that an operator should hear of, for [`Consume::on_notice`](super::Consume::on_notice).
///
/// Its text holds no keys or values, so it leaves out the [stream](Self::stream).
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Notice<'a> {
    /// This stream had no such group, so it was made, before the first entry.
    GroupCreated(&'a [u8]),
    /// This stream lost entries before they were handled.
    Gap(&'a [u8], Gap),
    /// The entry went to the dead letter.
    DeadLetter(&'a Entry, &'a SinkError),
    /// The entry has used up its deliveries and stays pending, since there is no dead letter.
    LeftPending(&'a Entry, &'a SinkError),
    /// The entry applied in part and was acknowledged, and there is no dead letter to keep it.
    AppliedInPart(&'a Entry, &'a SinkError),
    /// A filter, key field or order names this field, and no entry has had it so far. It is told
    /// once, after the first page.
    AbsentField(&'a [u8]),
    /// The server or the sink is down. The consumer keeps trying.
    Outage(&'a Error),
    /// The outage is over.
    Recovered,
}

impl<'a> Notice<'a> {
    /// The key of the stream that it is about.
    #[must_use]
    pub fn stream(&self) -> Option<&'a [u8]> {
        match *self {
            Self::GroupCreated(stream) | Self::Gap(stream, _) => Some(stream),
            Self::DeadLetter(entry, _)
            | Self::LeftPending(entry, _)
            | Self::AppliedInPart(entry, _) => Some(entry.stream()),
            Self::AbsentField(_) | Self::Outage(_) | Self::Recovered => None,
        }
    }
}

impl fmt::Display for Notice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GroupCreated(_) => {
                f.write_str("created the group, which starts at the first entry")
            }
            Self::Gap(_, gap) => gap.fmt(f),
            Self::DeadLetter(entry, error) => {
                write!(f, "entry {} went to the dead letter: {error}", entry.id())
            }
            Self::LeftPending(entry, error) => {
                write!(f, "entry {} keeps failing, and stays pending: {error}", entry.id())
            }
            Self::AppliedInPart(entry, error) => write!(f, "entry {} failed: {error}", entry.id()),
            Self::Outage(error) => write!(f, "{error}; trying again, which uses up no deliveries"),
            Self::AbsentField(name) => {
                let name = String::from_utf8_lossy(name);
                write!(f, "no entry had a field {} so far; is it misspelt?", name.escape_debug())
            }
            Self::Recovered => f.write_str("the outage is over"),
        }
    }
}

impl fmt::Debug for Notice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
