//! The rows of a table in JSON: one object on each line, or an array of objects.

use std::borrow::Cow;
use std::fmt;
use std::io::{BufRead, Read};

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::error::Category;
use serde_json::value::RawValue;

use super::array::Elements;
use super::{MAX_ROW_BYTES, is_same_name};
use crate::input::{BOM, InputError, unreadable};

const SHAPE: &str = "write an array of objects, or one object per line; `jq -c .` makes that of indented JSON, and `jq .NAME` takes an array out of an object";

pub(super) struct Objects<R> {
    input: R,
    buffer: Vec<u8>,
    /// In an array, the element's number, since one line can hold them all.
    line: u64,
    elements: Option<Elements>,
    /// Where the present row starts in the file, and how much of the file is read.
    pub(super) row_offset: u64,
    offset: u64,
}

impl<R: BufRead> Objects<R> {
    pub(super) fn new(input: R, is_array: bool) -> Self {
        let elements = is_array.then(Elements::default);
        Self { input, buffer: Vec::new(), line: 0, elements, row_offset: 0, offset: 0 }
    }

    pub(super) fn is_array(&self) -> bool {
        self.elements.is_some()
    }

    /// The next element, or the next line that is neither empty nor a comment, and its number.
    pub(super) fn next(&mut self) -> Result<Option<(u64, &[u8])>, InputError> {
        loop {
            self.buffer.clear();
            self.line += 1;
            self.row_offset = self.offset;
            if let Some(elements) = &mut self.elements {
                let read =
                    elements.next(self.line, &mut self.input, &mut self.buffer, &mut self.offset);
                // The element starts after any bracket that opens its array.
                if !self.buffer.is_empty() {
                    self.row_offset = self.offset.saturating_sub(self.buffer.len() as u64);
                }
                return Ok(read?.then(|| (self.line, self.text())));
            }
            let read =
                self.input.by_ref().take(MAX_ROW_BYTES as u64).read_until(b'\n', &mut self.buffer);
            self.offset += self.buffer.len() as u64;
            match read.map_err(|error| InputError::of_file(self.line, unreadable(error)))? {
                0 => return Ok(None),
                MAX_ROW_BYTES.. => {
                    let message = format_args!("the line is longer than 16 MiB; {SHAPE}");
                    return Err(InputError::of_rest(self.line, message));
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
        let refuse = |what: &str| InputError::of_line(line, format_args!("{what}; {SHAPE}"));
        let text = str::from_utf8(text).map_err(|_| {
            InputError::of_line(line, "the line is not UTF-8; save the file as UTF-8")
        })?;
        // serde's own message can quote a value.
        serde_json::from_str(text).map_err(|error| match error.classify() {
            // The next lines may be objects inside this one.
            _ if text.ends_with(['[', '{', ':']) => InputError::of_rest(
                line,
                format_args!("the JSON goes on in the next line; {SHAPE}"),
            ),
            _ if text.contains('\r') => InputError::of_line(line, crate::input::LONE_CR),
            Category::Data => refuse("the line is no JSON object"),
            Category::Eof => refuse("the JSON is not complete on this line"),
            _ => refuse(&format!("the JSON is malformed at column {}", error.column())),
        })
    }

    pub(super) fn parse_element(number: u64, text: &'a [u8]) -> Result<Self, InputError> {
        let refuse =
            |what| InputError::of_line(number, format_args!("this element of the array {what}"));
        let text =
            str::from_utf8(text).map_err(|_| refuse("is not UTF-8; save the file as UTF-8"))?;
        serde_json::from_str(text).map_err(|error| match error.classify() {
            Category::Data => refuse("is no JSON object"),
            _ => refuse("is malformed JSON, or lacks its comma"),
        })
    }

    /// In a table without a header a row can be an array, whose members are known by their numbers.
    pub(super) fn numbered(text: &'a [u8], has_no_header: bool) -> Option<Self> {
        let text = has_no_header.then_some(text)?;
        let values: Vec<&RawValue> = serde_json::from_slice(text).ok()?;
        Some(Self((1_usize..).map(|number| Key(number.to_string().into())).zip(values).collect()))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &'a RawValue)> {
        self.0.iter().map(|(key, value)| (key.0.as_ref(), *value))
    }

    /// A name that two members have.
    pub(super) fn repeated(&self) -> Option<&str> {
        let mut names = Vec::from_iter(self.iter().map(|(name, _)| name));
        names.sort_unstable();
        names.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0])
    }

    /// The text of a member. The exact name comes before one in another letter case.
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
        text_of(value).map(Some)
    }
}

/// A number keeps its digits, and null is empty.
pub(super) fn text_of(value: &RawValue) -> Result<Cow<'_, str>, &'static str> {
    Ok(match value.get() {
        "null" => "".into(),
        text if text.starts_with('"') => {
            serde_json::from_str::<Key<'_>>(text).map_err(|_| "is not valid Unicode")?.0
        }
        text => text.into(),
    })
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
