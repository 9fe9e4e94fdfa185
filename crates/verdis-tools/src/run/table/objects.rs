//! The rows of a table in JSON Lines: one object on each line.

use std::borrow::Cow;
use std::fmt;
use std::io::{BufRead, Read};

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::error::Category;
use serde_json::value::RawValue;

use super::{MAX_ROW_BYTES, is_same_name};
use crate::run::input::{BOM, InputError, Reach, unreadable};

const SHAPE: &str = "write one JSON object per line, which `jq -c '.[]'` makes of an array and `jq -c .` of indented JSON";

pub(super) struct Objects<R> {
    input: R,
    buffer: Vec<u8>,
    line: u64,
}

impl<R: BufRead> Objects<R> {
    pub(super) fn new(input: R) -> Self {
        Self { input, buffer: Vec::new(), line: 0 }
    }

    /// The next line that is neither empty nor a comment, and its number.
    pub(super) fn next(&mut self) -> Result<Option<(u64, &[u8])>, InputError> {
        loop {
            self.buffer.clear();
            self.line += 1;
            let read =
                self.input.by_ref().take(MAX_ROW_BYTES as u64).read_until(b'\n', &mut self.buffer);
            match read.map_err(|error| InputError::new(self.line, unreadable(error)))? {
                0 => return Ok(None),
                MAX_ROW_BYTES.. => {
                    let message = format_args!("the line is longer than 16 MiB; {SHAPE}");
                    return Err(InputError::reaching(Reach::Rest, self.line, message));
                }
                _ if matches!(self.text(), [] | [0x1a] | [b'#', ..]) => {}
                _ => return Ok(Some((self.line, self.text()))),
            }
        }
    }

    fn text(&self) -> &[u8] {
        self.buffer.strip_prefix(BOM).unwrap_or(&self.buffer).trim_ascii()
    }
}

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object's members in their order, with any that are repeated.
pub(super) struct Members<'a>(Vec<(Key<'a>, &'a RawValue)>);

impl<'a> Members<'a> {
    pub(super) fn parse(line: u64, text: &'a [u8]) -> Result<Self, InputError> {
        let refuse = |reach, what: &str| InputError::reaching(reach, line, what);
        let text = str::from_utf8(text)
            .map_err(|_| refuse(Reach::Line, "the line is not UTF-8; save the file as UTF-8"))?;
        // serde's own message can quote a value.
        serde_json::from_str(text).map_err(|error| match error.classify() {
            // The next lines may be objects inside this one.
            _ if text.ends_with(['[', '{', ':']) => {
                refuse(Reach::Rest, &format!("the JSON goes on in the next line; {SHAPE}"))
            }
            _ if text.contains('\r') => refuse(Reach::Line, crate::run::input::LONE_CR),
            Category::Data => refuse(Reach::Line, &format!("the line is no JSON object; {SHAPE}")),
            Category::Eof => {
                refuse(Reach::Line, &format!("the JSON is not complete on this line; {SHAPE}"))
            }
            _ => refuse(
                Reach::Line,
                &format!("the JSON is malformed at column {}; {SHAPE}", error.column()),
            ),
        })
    }

    /// The text of a member, where a number keeps its digits and null is empty. The exact name comes
    /// before one in another letter case.
    pub(super) fn get(&self, name: &str) -> Result<Option<Cow<'a, str>>, &'static str> {
        let is_exact = self.0.iter().any(|(key, _)| key.0 == name);
        let mut found = self
            .0
            .iter()
            .filter(|(key, _)| if is_exact { key.0 == name } else { is_same_name(&key.0, name) });
        let Some((_, value)) = found.next() else { return Ok(None) };
        if found.next().is_some() {
            return Err("is repeated; remove one");
        }
        Ok(Some(match value.get() {
            "null" => "".into(),
            text if text.starts_with('"') => {
                serde_json::from_str::<Key<'_>>(text).map_err(|_| "is not valid Unicode")?.0
            }
            text => text.into(),
        }))
    }
}

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::with_capacity(8)))
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}
