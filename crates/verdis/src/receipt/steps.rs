//! Lays out commands as the arguments of one of Verdis's scripts. `commands.lua` reads them.

use std::borrow::Cow;

use serde::Serialize;

use super::UserScript;
use crate::connection::Request;
use crate::resp::{Arguments, encode_header, encode_string};

/// The commands of one script call. Flatten it into the call's header.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Steps<'a> {
    #[serde(rename = "steps")]
    pub(crate) sizes: Vec<i64>,
    /// A user's script is among them, or a reply needs that encoder.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) scripts: bool,
    /// A command can remove a key that a later one needs, which fails while the slot migrates.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) removes_keys: bool,
    /// `min-replicas-to-write`, on a server whose scripts would ignore it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) min_replicas: Option<u32>,
    /// The user's script that is pasted into the called one, so that steps need not carry its source.
    #[serde(skip)]
    pub(crate) pasted: Option<&'a UserScript>,
    #[serde(skip)]
    arguments: usize,
    /// Encoded arguments. They are borrowed, so that a large value is copied only into the request.
    #[serde(skip)]
    pieces: Vec<Cow<'a, [u8]>>,
}

impl<'a> Steps<'a> {
    pub(crate) fn command(&mut self, arguments: &Arguments<'a>) {
        let is_script = arguments.encoded().starts_with(b"$4\r\nEVAL\r\n");
        let is_own = |script: &UserScript| arguments.get(1) == Some(script.source.as_bytes());
        let mut rest = arguments.clone();
        if is_script && self.pasted.is_some_and(is_own) {
            let mut start = b"$4\r\nEVAL\r\n$0\r\n\r\n".to_vec();
            encode_string(&mut start, &[b"#", rest.nth(2).unwrap_or_default()].concat());
            self.pieces.push(start.into());
        }
        self.scripts |= is_script;
        self.sizes.push(i64::try_from(arguments.len()).unwrap_or(i64::MAX));
        self.arguments += arguments.len();
        self.pieces.push(rest.encoded().into());
    }

    /// Announces that the next `len` commands are one group.
    pub(crate) fn group(&mut self, len: usize) {
        self.sizes.push(-i64::try_from(len).unwrap_or(i64::MAX));
    }

    /// Stands in for a command of a refused group: the one at fault, or with `None` a neighbour.
    pub(crate) fn rejected(&mut self, error: Option<&str>) {
        let reply = error
            .map_or_else(|| "_\r\n".to_owned(), |error| format!("!{}\r\n{error}\r\n", error.len()));
        self.text(reply.as_bytes());
        self.sizes.push(0);
    }

    /// An argument that is no step.
    pub(crate) fn text(&mut self, text: &[u8]) {
        let mut encoded = Vec::new();
        encode_string(&mut encoded, text);
        self.arguments += 1;
        self.pieces.push(encoded.into());
    }

    /// Appends `EVAL[SHA] script numkeys keys... header arguments...` to `request`.
    pub(crate) fn encode(
        &self,
        invocation: [&str; 2],
        keys: &[impl AsRef<[u8]>],
        header: &impl Serialize,
        request: &mut Request,
    ) {
        let wire = &mut request.wire;
        encode_header(wire, b'*', 4 + keys.len() + self.arguments);
        invocation.iter().for_each(|word| encode_string(wire, word.as_bytes()));
        encode_string(wire, itoa::Buffer::new().format(keys.len()).as_bytes());
        keys.iter().for_each(|key| encode_string(wire, key.as_ref()));
        // Headers hold only strings, numbers and maps with string keys, which cannot fail.
        encode_string(wire, &serde_json::to_vec(header).unwrap_or_default());
        // The spare room is for a command that follows, which would otherwise double the buffer.
        wire.reserve(self.pieces.iter().map(|piece| piece.len()).sum::<usize>() + 128);
        self.pieces.iter().for_each(|piece| wire.extend_from_slice(piece));
        request.commands += 1;
    }
}
