//! Redis values and times as JSON.

use std::time::SystemTime;

pub(crate) use verdis_jobs::json::{bytes, reply};

/// RFC 3339 in UTC, with three decimals.
pub(crate) fn time(time: SystemTime) -> Option<String> {
    jiff::Timestamp::try_from(time).ok().map(|time| format!("{time:.3}"))
}
