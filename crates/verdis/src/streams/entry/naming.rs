//! What entries are called: which stream they are of, and what their idempotency keys are made of.

use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::StreamId;

pub(crate) const ESCAPED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'%').add(b'/').add(b'\\').add(b',');

/// The caller's settings for idempotency keys.
#[derive(Clone, Debug, Default)]
pub(crate) struct KeyRule {
    /// `None` stands for the stream's key.
    pub(crate) source: Option<Vec<u8>>,
    pub(crate) fields: Vec<Vec<u8>>,
}

/// Where in its job an entry was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Position {
    #[default]
    OnlyStream,
    /// The stream's index in the checkpoint.
    Stream(usize),
    /// Its number among a file's entries, and a digest of the lines up to it.
    Line { number: u64, digest: u64 },
}

impl Position {
    #[inline]
    pub(crate) fn stream_index(self) -> usize {
        if let Self::Stream(index) = self { index } else { 0 }
    }

    /// Names the entry with this id, for a sink that must store how far it came within a page.
    pub(crate) fn bookmark(self, id: StreamId) -> String {
        match self {
            Self::OnlyStream => id.to_string(),
            Self::Stream(index) => format!("{id}@{index}"),
            Self::Line { number, digest } => format!("{id}#{number}:{digest}"),
        }
    }

    pub(crate) fn parse_bookmark(text: &str) -> Option<(StreamId, Self)> {
        let (id, position) = if let Some((id, index)) = text.split_once('@') {
            (id, Self::Stream(index.parse().ok()?))
        } else if let Some((id, line)) = text.split_once('#') {
            let (number, digest) = line.split_once(':')?;
            (id, Self::Line { number: number.parse().ok()?, digest: digest.parse().ok()? })
        } else {
            (text, Self::OnlyStream)
        };
        Some((id.parse().ok()?, position))
    }
}

/// What the entries of one stream, or the one entry of a file's line, have in common.
#[derive(Clone, Debug, Default)]
pub(crate) struct Naming {
    pub(crate) stream: Vec<u8>,
    /// Whether the entry's line of JSON names the stream.
    pub(crate) shows_stream: bool,
    pub(crate) position: Position,
    /// What idempotency keys start with, percent-encoded.
    pub(crate) prefix: String,
    pub(crate) key_fields: Vec<Vec<u8>>,
    /// The idempotency key that a dead letter had when it failed.
    pub(crate) original_key: Option<String>,
    /// An earlier line of its file holds the same entry or event.
    pub(crate) is_repeat: bool,
    /// Its line is the dead letter of an entry that applied in part.
    pub(crate) effects_possible: bool,
}

impl Naming {
    pub(crate) fn only(rule: &KeyRule, stream: &[u8]) -> Arc<Self> {
        Arc::new(Self::new(rule, stream, false, Position::OnlyStream))
    }

    pub(crate) fn one_of_many(rule: &KeyRule, stream: &[u8], index: usize) -> Arc<Self> {
        Arc::new(Self::new(rule, stream, true, Position::Stream(index)))
    }

    pub(crate) fn new(
        rule: &KeyRule,
        stream: &[u8],
        is_one_of_many: bool,
        position: Position,
    ) -> Self {
        let encode = |part| percent_encode(part, ESCAPED);
        let prefix = match &rule.source {
            // Two streams can hold the same id, so a source alone would not tell their entries apart.
            Some(source) if is_one_of_many && rule.fields.is_empty() => {
                format!("{}/{}", encode(source), encode(stream))
            }
            source => encode(source.as_deref().unwrap_or(stream)).to_string(),
        };
        Self {
            stream: stream.to_vec(),
            shows_stream: is_one_of_many,
            position,
            prefix,
            key_fields: rule.fields.clone(),
            original_key: None,
            is_repeat: false,
            effects_possible: false,
        }
    }
}

/// A stream's key in stored JSON, percent-encoded since it can be any bytes.
pub(crate) mod key_text {
    use percent_encoding::{percent_decode_str, percent_encode};
    use serde::{Deserialize, Deserializer, Serializer};

    pub(crate) fn serialize<S: Serializer>(
        key: &Option<Vec<u8>>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_str(&percent_encode(key.as_deref().unwrap_or_default(), super::ESCAPED))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<Vec<u8>>, D::Error> {
        Ok(Some(percent_decode_str(&String::deserialize(from)?).collect()))
    }
}

/// A stream's key, for a message.
pub(crate) fn shown(key: &[u8]) -> String {
    String::from_utf8_lossy(key).escape_debug().to_string()
}
