//! An entry as jq values.

use jaq_json::Val;
use serde::de::IgnoredAny;

use crate::streams::entry::path::{json_text, member, not_json};
use crate::streams::entry::{Entry, SinkError};

/// jaq reads, compares and drops values by recursion.
pub(super) const MAX_NESTING: usize = 128;
/// The time to read a number grows with the square of its length.
pub(super) const MAX_DIGITS: usize = 4096;

/// What an entry's line of JSON has beside `fields`.
const LINE_KEYS: [&str; 3] = ["id", "time", "stream"];

/// The name that a path has elsewhere, if it is one of a field.
pub(super) fn name_of(keys: &[String]) -> Option<String> {
    match keys {
        [key] if key == "fields" || LINE_KEYS.contains(&key.as_str()) => None,
        [key, inner @ ..] if key == "fields" => Some(inner.join(".")),
        _ => Some(keys.join(".")),
    }
}

pub(super) fn whole(entry: &Entry) -> Result<Val, SinkError> {
    let pairs = entry.pairs().map(|(name, value)| Ok((text(name), field(name, value)?)));
    pairs.collect::<Result<_, _>>().map(Val::obj)
}

/// What `.key.key` gives on the entry. So that an expression which was tried on the entries' lines
/// works too, `.id`, `.time`, `.stream` and `.fields` are as there, unless a field has the name.
pub(super) fn at(entry: &Entry, keys: &[String]) -> Result<Val, SinkError> {
    let Some((name, inner)) = keys.split_first() else { return whole(entry) };
    let Some(value) = entry.get(name) else {
        return Ok(match (name.as_str(), inner) {
            ("fields", [name, ..]) if entry.get(name).is_none() => Val::Null,
            ("fields", _) => at(entry, inner)?,
            ("id", []) => entry.id().to_string().into(),
            ("time", []) => time(entry).map_or(Val::Null, Val::from),
            ("stream", []) => text(entry.stream()),
            _ => Val::Null,
        });
    };
    let name = name.as_bytes();
    if inner.is_empty() {
        return field(name, value);
    }
    let mut json = json_text(name, value)?;
    for key in inner {
        match member(json, key.as_bytes()).map_err(|error| not_json(name, error))? {
            Some(found) => json = found,
            None => return Ok(Val::Null),
        }
    }
    read(json).map_err(|why| unreadable(name, why))
}

fn time(entry: &Entry) -> Option<String> {
    let time = jiff::Timestamp::from_millisecond(entry.id().millis().try_into().ok()?).ok()?;
    Some(format!("{time:.3}"))
}

fn text(bytes: &[u8]) -> Val {
    Val::utf8_str(bytes.to_vec())
}

/// A field is text, unless it holds a JSON object or array.
fn field(name: &[u8], value: &[u8]) -> Result<Val, SinkError> {
    let json = json_text(name, value).ok().filter(|json| json.trim_start().starts_with(['{', '[']));
    match json.filter(|json| is_valid(json)) {
        Some(json) => read(json).map_err(|why| unreadable(name, why)),
        None => Ok(text(value)),
    }
}

fn unreadable(name: &[u8], why: &str) -> SinkError {
    SinkError::new(format_args!("the filter cannot read its field {}: {why}", name.escape_ascii()))
}

pub(super) fn is_valid(json: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(json).is_ok()
}

/// Reads [valid](is_valid) JSON. Integers stay exact at any size, and decimals keep their spelling.
pub(super) fn read(json: &str) -> Result<Val, &'static str> {
    if json.len() > MAX_NESTING {
        check_limits(json)?;
    }
    jaq_json::read::parse_single(json.as_bytes()).map_err(|_| "a string has a broken escape")
}

fn check_limits(json: &str) -> Result<(), &'static str> {
    let (mut depth, mut digits, mut is_in_string) = (0, 0, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        digits = if byte.is_ascii_digit() && !is_in_string { digits + 1 } else { 0 };
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' if !is_in_string => depth += 1,
            b']' | b'}' if !is_in_string => depth -= 1,
            _ => {}
        }
        if depth > MAX_NESTING {
            return Err("it is nested more than 128 deep");
        }
        if digits > MAX_DIGITS {
            return Err("a number has more than 4,096 digits");
        }
    }
    Ok(())
}
