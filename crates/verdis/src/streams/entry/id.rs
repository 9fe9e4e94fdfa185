//! Stream ids.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use crate::resp::Reply;
use crate::verdict::Error;

/// The id of a stream entry, written `<milliseconds>-<sequence>`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub struct StreamId(u128);

impl StreamId {
    /// `0-0`, which lies before every entry.
    pub const MIN: Self = Self(0);
    /// The highest id that an entry can have.
    pub const MAX: Self = Self(u128::MAX);

    /// The id `millis-sequence`.
    #[must_use]
    pub const fn new(millis: u64, sequence: u64) -> Self {
        Self((millis as u128) << 64 | sequence as u128)
    }

    /// The part before the dash.
    #[must_use]
    pub const fn millis(self) -> u64 {
        (self.0 >> 64) as u64
    }

    /// The part after the dash.
    #[must_use]
    pub const fn sequence(self) -> u64 {
        self.0 as u64
    }

    /// The milliseconds as a time, if the system's clock reaches that far.
    #[must_use]
    pub fn time(self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(self.millis()))
    }

    /// False for an id such as `5-0`, which a producer chose and which no clock gave.
    pub(crate) fn is_a_time(self) -> bool {
        self.millis() >= 100_000_000_000
    }

    /// The id that follows, or [`MAX`](Self::MAX) itself.
    pub(crate) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    /// The id that precedes, or [`MIN`](Self::MIN) itself.
    pub(crate) fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    pub(crate) fn in_reply(reply: Option<Reply<'_>>) -> Option<Self> {
        Self::parse(reply?.as_bytes()?)
    }

    #[inline]
    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        let number = |digits: &[u8]| {
            digits.first()?;
            digits.iter().try_fold(0_u64, |value, &byte| {
                let digit = byte.checked_sub(b'0').filter(|&digit| digit < 10)?;
                value.checked_mul(10)?.checked_add(u64::from(digit))
            })
        };
        let dash = text.iter().rposition(|&byte| byte == b'-')?;
        Some(Self::new(number(&text[..dash])?, number(&text[dash + 1..])?))
    }
}

impl FromStr for StreamId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text.as_bytes())
            .ok_or_else(|| Error::invalid("a stream id is two numbers, as in 1766566800000-0"))
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.millis(), self.sequence())
    }
}

impl fmt::Debug for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A [`StreamId`] in stored JSON. It keeps serde out of the public API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct StoredId(#[serde(with = "text")] pub(crate) StreamId);

pub(crate) mod text {
    use serde::{Deserialize, Deserializer, Serializer, de};

    use super::StreamId;

    pub(crate) fn serialize<S: Serializer>(id: &StreamId, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(id)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<StreamId, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}
