//! What entries are called: which stream they are of, and what their idempotency keys are made of.

use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

pub(super) const ESCAPED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'%').add(b'/').add(b'\\').add(b',');

/// The caller's settings for idempotency keys.
#[derive(Clone, Debug, Default)]
pub(super) struct KeyRule {
    /// `None` stands for the stream's key.
    pub(super) source: Option<Vec<u8>>,
    pub(super) fields: Vec<Vec<u8>>,
}

/// Where in its job an entry was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(dead_code)]
pub(super) enum Position {
    #[default]
    OnlyStream,
    /// The stream's index in the checkpoint.
    Stream(usize),
    /// The number of a file's line.
    Line(u64),
}

/// What the entries of one stream, or the one entry of a file's line, have in common.
#[derive(Clone, Debug, Default)]
pub(super) struct Naming {
    pub(super) stream: Vec<u8>,
    /// Whether the entry's line of JSON names the stream.
    pub(super) shows_stream: bool,
    pub(super) position: Position,
    /// What idempotency keys start with, percent-encoded.
    pub(super) prefix: String,
    pub(super) key_fields: Vec<Vec<u8>>,
    /// The idempotency key that a dead letter had when it failed.
    pub(super) original_key: Option<String>,
}

impl Naming {
    pub(super) fn only(rule: &KeyRule, stream: &[u8]) -> Arc<Self> {
        Arc::new(Self::new(rule, stream, false, Position::OnlyStream))
    }

    #[allow(dead_code)]
    pub(super) fn one_of_many(rule: &KeyRule, stream: &[u8], index: usize) -> Arc<Self> {
        Arc::new(Self::new(rule, stream, true, Position::Stream(index)))
    }

    pub(super) fn new(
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
        }
    }
}
