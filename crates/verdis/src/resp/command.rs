//! Encodes commands, and reads their arguments back.

use std::fmt;

use super::{split_header, split_string};

/// The name and arguments of one command, in order, as [`Batch::arguments`](crate::Batch::arguments)
/// gives them.
///
/// `Debug` shows their number only, so that values stay out of logs.
#[derive(Clone)]
pub struct Arguments<'a> {
    remaining: usize,
    rest: &'a [u8],
}

impl<'a> Arguments<'a> {
    /// `command` must be an array of bulk strings.
    #[inline]
    pub(crate) fn new(command: &'a [u8]) -> Self {
        let (remaining, rest) = split_header(command);
        Self { remaining, rest }
    }

    pub(crate) fn get(&self, index: usize) -> Option<&'a [u8]> {
        self.clone().nth(index)
    }

    /// The arguments not yet taken, still encoded.
    pub(crate) fn encoded(&self) -> &'a [u8] {
        self.rest
    }
}

impl<'a> Iterator for Arguments<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        self.remaining = self.remaining.checked_sub(1)?;
        let (argument, rest) = split_string(self.rest);
        self.rest = rest;
        Some(argument)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining, Some(self.remaining))
    }
}

impl ExactSizeIterator for Arguments<'_> {}

impl fmt::Debug for Arguments<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arguments({})", self.remaining)
    }
}

#[inline]
pub(crate) fn encode(
    wire: &mut Vec<u8>,
    arguments: impl IntoIterator<Item: AsRef<[u8]>, IntoIter: ExactSizeIterator>,
) {
    let arguments = arguments.into_iter();
    encode_header(wire, b'*', arguments.len());
    for argument in arguments {
        encode_string(wire, argument.as_ref());
    }
}

#[inline]
pub(crate) fn encode_string(wire: &mut Vec<u8>, text: &[u8]) {
    encode_header(wire, b'$', text.len());
    wire.extend_from_slice(text);
    wire.extend_from_slice(b"\r\n");
}

#[inline]
pub(crate) fn encode_header(wire: &mut Vec<u8>, kind: u8, len: usize) {
    // Fixed-size writes for the usual lengths compile to single stores.
    match u8::try_from(len) {
        Ok(len @ 0..10) => wire.extend_from_slice(&[kind, b'0' + len, b'\r', b'\n']),
        Ok(len @ 10..100) => {
            wire.extend_from_slice(&[kind, b'0' + len / 10, b'0' + len % 10, b'\r', b'\n']);
        }
        _ => encode_long_header(wire, kind, len),
    }
}

/// Apart, so that the rest is small enough to inline.
#[inline(never)]
fn encode_long_header(wire: &mut Vec<u8>, kind: u8, len: usize) {
    wire.push(kind);
    wire.extend_from_slice(itoa::Buffer::new().format(len).as_bytes());
    wire.extend_from_slice(b"\r\n");
}

/// Upper-cases a command name or keyword on the stack. One too long to be either becomes empty.
#[inline]
pub(crate) fn uppercase<'a>(word: &[u8], buffer: &'a mut [u8; 48]) -> &'a [u8] {
    let Some(target) = buffer.get_mut(..word.len()) else { return &[] };
    for (to, from) in target.iter_mut().zip(word) {
        *to = from.to_ascii_uppercase();
    }
    target
}
