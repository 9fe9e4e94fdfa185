//! Parsers for the values of flags.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// `500ms`, `2s`, `1h30m`, `7d`, or ISO 8601.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let span =
        text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    span.ok()
        .and_then(|span| span.try_into().ok())
        .ok_or_else(|| "write a duration with its unit, such as 500ms, 2s, 15m or 1d".to_owned())
}

pub(crate) fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "it must be above zero".to_owned())
}

pub(crate) fn positive(text: &str) -> Result<u64, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|&number| number > 0)
        .ok_or_else(|| "write a whole number above zero".to_owned())
}

pub(crate) fn size(number: u64) -> usize {
    usize::try_from(number).unwrap_or(usize::MAX)
}
