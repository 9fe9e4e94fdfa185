//! JSON Lines: an array of arguments, or an object with `op` and `command`.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::error::Category;
use serde_json::value::RawValue;

use super::{LARGE_BYTES, ParsedCommand, has_room};

const SHAPE: &str = r#"write one command per line, as ["SET", "k", "v"] or {"op": "id", "command": ["SET", "k", "v"]}"#;

#[derive(Deserialize)]
struct JsonLine<'a> {
    #[serde(borrow, alias = "Op", alias = "OP")]
    op: Option<&'a RawValue>,
    #[serde(borrow, alias = "Command", alias = "COMMAND")]
    command: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Binary {
    base64: String,
}

/// Replaces the line in the record's data, from `from` on, with its arguments.
pub(super) fn parse(record: &mut ParsedCommand, from: usize) -> Result<(), String> {
    let data = std::mem::take(&mut record.data);
    let text = str::from_utf8(&data[from..]).map_err(|_| r#"the line is not UTF-8; save the file as UTF-8, and write other bytes as {"base64": "..."}"#)?;
    let line = match text.starts_with('[') {
        true => serde_json::from_str(text).map(|command| JsonLine { op: None, command }),
        false => serde_json::from_str(text),
    };
    // serde's own message can quote a value.
    let line = line.map_err(|error| match error.classify() {
        _ if text.trim_end().contains('\r') => super::text::LONE_CR.to_owned(),
        Category::Data => SHAPE.to_owned(),
        Category::Eof => format!("the JSON is not complete on this line; {SHAPE}"),
        _ => format!("the JSON is malformed at column {}; {SHAPE}", error.column()),
    })?;
    if line.command.is_empty() {
        return Err(format!("the command is empty; {SHAPE}"));
    }
    if let Some(op) = line.op {
        record.op = Some(
            bytes(op)
                .and_then(|op| String::from_utf8(op.into_owned()).ok())
                .ok_or("op must be a string or a number")?,
        );
    }
    record.reserve(data.len())?;
    record.data.reserve(data.len());
    // Decoding an argument copies it twice more, and would abort if there were no room.
    if data.len() >= LARGE_BYTES
        && line
            .command
            .iter()
            .any(|value| plain(value).is_none() && !has_room(2 * value.get().len()))
    {
        return Err(record.lack_memory(data.len()));
    }
    for (number, argument) in (1..).zip(line.command) {
        let start = record.data.len();
        let bytes = bytes(argument).ok_or_else(|| format!(r#"argument {number} must be a string, a number or {{"base64": "..."}}; to store JSON, put it in a string"#))?;
        record.data.extend_from_slice(&bytes);
        record.push(start..record.data.len())?;
    }
    Ok(())
}

/// The bytes of a string without escapes, or of a number, which keeps its digits as they were written.
fn plain(value: &RawValue) -> Option<&[u8]> {
    match value.get().as_bytes() {
        [b'"', text @ .., b'"'] if memchr::memchr(b'\\', text).is_none() => Some(text),
        number @ [b'-' | b'0'..=b'9', ..] => Some(number),
        _ => None,
    }
}

fn bytes(value: &RawValue) -> Option<Cow<'_, [u8]>> {
    let text = value.get();
    let decode = || match text.as_bytes().first()? {
        b'"' => serde_json::from_str::<String>(text).ok().map(String::into_bytes),
        b'{' => BASE64_STANDARD.decode(serde_json::from_str::<Binary>(text).ok()?.base64).ok(),
        _ => None,
    };
    plain(value).map(Cow::Borrowed).or_else(|| decode().map(Cow::Owned))
}
