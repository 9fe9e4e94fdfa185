//! An entry as a line of JSON, and back. See `docs/internals/formats.md`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use jiff::fmt::temporal::DateTimePrinter;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Entry, SinkError, StreamId};
use crate::resp::{encode_header, encode_string};

const TIME: DateTimePrinter = DateTimePrinter::new().precision(Some(3));

impl Entry {
    /// The entry as `verdis replay` prints it, without the line end.
    #[must_use]
    pub fn to_json(&self) -> String {
        let mut line = Vec::new();
        self.write_json(&mut line);
        String::from_utf8(line).unwrap_or_default()
    }

    /// The line for a file of dead letters: [`to_json`](Self::to_json), with the error, the stream and
    /// the idempotency key added. If the entry [applied in part](SinkError::effects_possible), the line
    /// says so, and a Redis sink will refuse it.
    #[must_use]
    pub fn to_dead_letter(&self, error: &SinkError) -> String {
        let (naming, mut line) = (self.naming(), Vec::new());
        self.write_json(&mut line);
        line.pop();
        let mut add = |name: &str, value: &[u8]| {
            line.extend_from_slice(format!(",\"{name}\":").as_bytes());
            write_bytes(&mut line, value);
        };
        add("error", error.to_string().as_bytes());
        // Under another name than `stream`, so that a second delivery has the same body as the first.
        if !naming.shows_stream && !naming.stream.is_empty() {
            add("origin", &naming.stream);
        }
        if let Some(key) = self.own_key() {
            add("key", key.as_bytes());
        }
        if error.effects_possible() || self.effects_possible() {
            line.extend_from_slice(b",\"effects_possible\":true");
        }
        line.push(b'}');
        String::from_utf8(line).unwrap_or_default()
    }

    pub(crate) fn write_json(&self, line: &mut Vec<u8>) {
        let mut number = itoa::Buffer::new();
        line.extend_from_slice(b"{\"id\":\"");
        line.extend_from_slice(number.format(self.id().millis()).as_bytes());
        line.push(b'-');
        line.extend_from_slice(number.format(self.id().sequence()).as_bytes());
        match i64::try_from(self.id().millis()).map(Timestamp::from_millisecond) {
            Ok(Ok(time)) => {
                line.extend_from_slice(b"\",\"time\":\"");
                _ = TIME.print_timestamp(&time, &mut *line);
                line.push(b'"');
            }
            _ => line.extend_from_slice(b"\",\"time\":null"),
        }
        if self.naming().shows_stream {
            line.extend_from_slice(b",\"stream\":");
            write_bytes(line, self.stream());
        }
        line.extend_from_slice(b",\"fields\":{");
        let start = line.len();
        if !self.write_plain_fields(line) {
            line.truncate(start);
            self.write_fields_and_pairs(line);
        }
        line.push(b'}');
    }

    /// False if a name repeats or is not UTF-8, or if there are too many to compare each with each.
    fn write_plain_fields(&self, line: &mut Vec<u8>) -> bool {
        let mut names: [&[u8]; 32] = [&[]; 32];
        for (index, (name, value)) in self.pairs().enumerate() {
            if index == names.len() || names[..index].contains(&name) {
                return false;
            }
            names[index] = name;
            if index > 0 {
                line.push(b',');
            }
            if !write_bytes(line, name) {
                return false;
            }
            line.push(b':');
            write_bytes(line, value);
        }
        line.push(b'}');
        true
    }

    fn write_fields_and_pairs(&self, line: &mut Vec<u8>) {
        let named = || self.pairs().enumerate().filter(|(_, pair)| str::from_utf8(pair.0).is_ok());
        let last: HashMap<_, _> = named().map(|(index, pair)| (pair.0, index)).collect();
        let fields = named().filter(|(index, pair)| last.get(pair.0) == Some(index));
        write_list(line, fields.map(|(_, pair)| pair), ["", ":", ""]);
        line.push(b'}');
        if last.len() < self.pairs().count() {
            line.extend_from_slice(b",\"pairs\":[");
            write_list(line, self.pairs(), ["[", ",", "]"]);
            line.push(b']');
        }
    }
}

fn write_list<'a>(
    line: &mut Vec<u8>,
    pairs: impl Iterator<Item = (&'a [u8], &'a [u8])>,
    marks: [&str; 3],
) {
    for (index, (name, value)) in pairs.enumerate() {
        line.extend((index > 0).then_some(b',').into_iter().chain(marks[0].bytes()));
        write_bytes(line, name);
        line.extend(marks[1].bytes());
        write_bytes(line, value);
        line.extend(marks[2].bytes());
    }
}

/// Returns whether the bytes were UTF-8.
#[inline]
fn write_bytes(line: &mut Vec<u8>, bytes: &[u8]) -> bool {
    if bytes.iter().all(|&byte| matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\') {
        line.push(b'"');
        line.extend_from_slice(bytes);
        line.push(b'"');
        return true;
    }
    let text = str::from_utf8(bytes);
    // Writing to a vector cannot fail.
    _ = match text {
        Ok(text) => serde_json::to_writer(line, text),
        Err(_) => {
            serde_json::to_writer(line, &HashMap::from([("base64", BASE64_STANDARD.encode(bytes))]))
        }
    };
    text.is_ok()
}

/// A line of an export or of a file of dead letters.
#[derive(Deserialize)]
pub(crate) struct EntryLine<'a> {
    #[serde(with = "super::id::text")]
    pub(crate) id: StreamId,
    #[serde(borrow)]
    stream: Option<Text<'a>>,
    #[serde(borrow)]
    fields: Option<Fields<'a>>,
    #[serde(borrow)]
    pairs: Option<Vec<(Text<'a>, Text<'a>)>>,
    error: Option<de::IgnoredAny>,
    #[serde(borrow)]
    origin: Option<Text<'a>>,
    #[serde(borrow)]
    key: Option<Text<'a>>,
    effects_possible: Option<bool>,
}

impl<'a> EntryLine<'a> {
    pub(crate) fn stream(&self) -> Option<&[u8]> {
        self.stream.as_ref().map(|text| &*text.0)
    }

    pub(crate) fn is_dead_letter(&self) -> bool {
        self.error.is_some()
    }

    /// The stream of a dead letter whose entry was delivered without it.
    pub(crate) fn origin(&self) -> Option<&[u8]> {
        self.origin.as_ref().filter(|_| self.is_dead_letter()).map(|text| &*text.0)
    }

    /// A dead letter's idempotency key. Other tools' exports may mean something else by `key`.
    pub(crate) fn original_key(&self) -> Option<&str> {
        let key = self.key.as_ref().filter(|_| self.is_dead_letter())?;
        Some(str::from_utf8(&key.0).unwrap_or_default())
    }

    pub(crate) fn effects_possible(&self) -> bool {
        self.effects_possible == Some(true)
    }

    pub(crate) fn has_fields(&self) -> bool {
        !self.pairs().is_empty()
    }

    /// Appends the entry as XRANGE would give it.
    pub(crate) fn encode(&self, wire: &mut Vec<u8>) {
        encode_header(wire, b'*', 2);
        encode_string(wire, self.id.to_string().as_bytes());
        encode_header(wire, b'*', self.pairs().len() * 2);
        for (name, value) in self.pairs() {
            encode_string(wire, &name.0);
            encode_string(wire, &value.0);
        }
    }

    fn pairs(&self) -> &[(Text<'a>, Text<'a>)] {
        self.pairs.as_deref().or(self.fields.as_ref().map(|fields| &*fields.0)).unwrap_or_default()
    }
}

struct Fields<'a>(Vec<(Text<'a>, Text<'a>)>);

impl<'de: 'a, 'a> Deserialize<'de> for Fields<'a> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct InOrder;
        impl<'de> Visitor<'de> for InOrder {
            type Value = Fields<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose())
                    .collect::<Result<_, _>>()
                    .map(Fields)
            }
        }
        from.deserialize_map(InOrder)
    }
}

struct Text<'a>(Cow<'a, [u8]>);

impl<'de: 'a, 'a> Deserialize<'de> for Text<'a> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct StringOrBase64;
        impl<'de> Visitor<'de> for StringOrBase64 {
            type Value = Text<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
                Ok(Text(text.as_bytes().into()))
            }

            fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
                Ok(Text(text.as_bytes().to_vec().into()))
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let pair = map.next_entry::<String, String>()?.filter(|pair| pair.0 == "base64");
                let bytes = pair.and_then(|pair| BASE64_STANDARD.decode(pair.1).ok());
                bytes.map(|bytes| Text(bytes.into())).ok_or_else(|| de::Error::custom("not base64"))
            }
        }
        from.deserialize_any(StringOrBase64)
    }
}
