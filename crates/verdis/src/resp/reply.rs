//! Views of frames that the scanner has accepted. Nothing is copied until a value is asked for.

use std::fmt;

use redis::{FromRedisValue, RedisResult, Value};

use super::scanner::MAX_DEPTH;

/// One whole reply, as a slice of the buffer it was read into.
///
/// `Debug` shows its size only, so that values stay out of logs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Reply<'a> {
    bytes: &'a [u8],
}

impl<'a> Reply<'a> {
    /// `bytes` must be one frame that the scanner accepted.
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes }
    }

    /// Converts the reply as redis-rs would.
    ///
    /// # Errors
    /// If the reply is or holds a server error, or does not fit `T`.
    pub fn decode<T: FromRedisValue>(self) -> RedisResult<T> {
        Ok(T::from_redis_value(self.to_value().extract_error()?)?)
    }

    /// The reply as a redis-rs value, with errors inside it kept in place.
    #[must_use]
    pub fn to_value(self) -> Value {
        self.value_at(0)
    }

    fn value_at(self, depth: usize) -> Value {
        let inner = |reply: Self| reply.value_at(depth + 1);
        let items = || self.elements().map(inner);
        match self.kind() {
            // A script's reply comes through a session as one string, so the scanner has not seen its depth.
            _ if depth > MAX_DEPTH => parse(b"-ERR the reply is nested too deeply\r\n", b""),
            _ if self.is_nil() => Value::Nil,
            b':' => self.as_int().map_or(Value::Nil, Value::Int),
            b'$' => Value::BulkString(self.text().to_vec()),
            b'*' => Value::Array(items().collect()),
            b'~' => Value::Set(items().collect()),
            b'%' => Value::Map(self.pairs().map(|(k, v)| (inner(k), inner(v))).collect()),
            b'+' if self.text() == b"OK" => Value::Okay,
            // redis-rs takes only UTF-8 in lines, but an error may echo a binary argument.
            b'+' | b'-' => parse(String::from_utf8_lossy(self.bytes).as_bytes(), self.text()),
            _ => parse(self.bytes, self.text()),
        }
    }

    /// Whether this is nil, in either protocol.
    #[must_use]
    pub fn is_nil(self) -> bool {
        matches!(self.bytes, [b'_', ..] | [b'$' | b'*', b'-', ..])
    }

    /// The number, if this is an integer reply.
    #[must_use]
    pub fn as_int(self) -> Option<i64> {
        if self.kind() == b':' { integer(self.text()) } else { None }
    }

    /// The bytes, if this is a string or a status.
    #[must_use]
    pub fn as_bytes(self) -> Option<&'a [u8]> {
        match self.kind() {
            b'+' | b'$' if !self.is_nil() => Some(self.text()),
            b'=' => self.text().get(4..),
            _ => None,
        }
    }

    pub(crate) fn as_str(self) -> Option<&'a str> {
        str::from_utf8(self.as_bytes()?).ok()
    }

    /// The whole error line, if this is an error.
    pub(crate) fn as_error(self) -> Option<&'a [u8]> {
        matches!(self.kind(), b'-' | b'!').then(|| self.text())
    }

    pub(crate) fn is_status(self, status: &str) -> bool {
        self.kind() == b'+' && self.text() == status.as_bytes()
    }

    pub(crate) fn is_aggregate(self) -> bool {
        matches!(self.kind(), b'*' | b'~' | b'%' | b'>')
    }

    pub(crate) fn is_array(self) -> bool {
        self.kind() == b'*' && !self.is_nil()
    }

    /// Where this reply starts in `buffer`, which must hold it.
    pub(crate) fn offset_in(self, buffer: &[u8]) -> usize {
        self.bytes.as_ptr().addr().saturating_sub(buffer.as_ptr().addr())
    }

    pub(crate) fn raw(self) -> &'a [u8] {
        self.bytes
    }

    /// The elements of an array, set or push; for a map, its keys and values in turn.
    pub(crate) fn elements(self) -> Frames<'a> {
        Frames::new(if self.is_aggregate() { split_header(self.bytes).1 } else { &[] })
    }

    /// The entries of a map, or of the flat array that stands for one in RESP2.
    pub(crate) fn pairs(self) -> impl Iterator<Item = (Reply<'a>, Reply<'a>)> {
        let mut elements = self.elements();
        std::iter::from_fn(move || Some((elements.next()?, elements.next()?)))
    }

    pub(crate) fn field(self, name: &str) -> Option<Reply<'a>> {
        self.pairs().find(|(key, _)| key.as_bytes() == Some(name.as_bytes())).map(|pair| pair.1)
    }

    /// Every push in or before this reply; Redis 6.2 puts some inside arrays.
    pub(crate) fn pushes_in(mut bytes: &'a [u8]) -> Vec<Reply<'a>> {
        let mut pushes = Vec::new();
        while let Some(&kind) = bytes.first() {
            if kind == b'>' {
                pushes.push(Reply::new(&bytes[..bytes.len() - skip(bytes).len()]));
            }
            bytes = step(bytes).1;
        }
        pushes
    }

    fn kind(self) -> u8 {
        self.bytes.first().copied().unwrap_or(b'_')
    }

    fn text(self) -> &'a [u8] {
        match self.kind() {
            b'$' | b'=' | b'!' => split_string(self.bytes).0,
            _ => self.bytes.get(1..self.bytes.len().saturating_sub(2)).unwrap_or_default(),
        }
    }
}

impl fmt::Debug for Reply<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reply({} bytes)", self.bytes.len())
    }
}

fn parse(frame: &[u8], text: &[u8]) -> Value {
    redis::parse_redis_value(frame).unwrap_or_else(|_| Value::BulkString(text.to_vec()))
}

/// The frames that lie side by side in a buffer, without pushes and attributes.
#[derive(Clone, Debug)]
pub(crate) struct Frames<'a> {
    rest: &'a [u8],
}

impl<'a> Frames<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    pub(crate) fn remaining_bytes(&self) -> usize {
        self.rest.len()
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = Reply<'a>;

    #[inline]
    fn next(&mut self) -> Option<Reply<'a>> {
        loop {
            let start = self.rest;
            let kind = *start.first()?;
            self.rest = skip(start);
            if !matches!(kind, b'>' | b'|') {
                return Some(Reply::new(&start[..start.len() - self.rest.len()]));
            }
        }
    }
}

/// What follows the frame at the start of `bytes`.
#[inline]
fn skip(bytes: &[u8]) -> &[u8] {
    let (mut remaining, mut rest) = step(bytes);
    while let (1.., Some(&kind)) = (remaining, rest.first()) {
        let (children, next) = step(rest);
        remaining = remaining.saturating_add(children) - usize::from(!matches!(kind, b'>' | b'|'));
        rest = next;
    }
    rest
}

/// Passes one scalar or header, and says how many children it announced.
#[inline]
fn step(bytes: &[u8]) -> (usize, &[u8]) {
    match bytes.first() {
        Some(b'$' | b'=' | b'!') => (0, split_string(bytes).1),
        Some(b'*' | b'~' | b'>') => split_header(bytes),
        Some(b'%' | b'|') => {
            let (pairs, rest) = split_header(bytes);
            (pairs.saturating_mul(2), rest)
        }
        _ => (0, find_newline(bytes).map_or(&[], |newline| &bytes[newline + 1..])),
    }
}

/// Splits off a `*3\r\n` or `$3\r\n` line. A nil header counts as zero.
#[inline]
pub(crate) fn split_header(bytes: &[u8]) -> (usize, &[u8]) {
    if let [_, digit @ b'0'..=b'9', b'\r', _, rest @ ..] = bytes {
        return (usize::from(digit - b'0'), rest);
    }
    let mut value = 0_usize;
    let mut at = 1;
    while let Some(&byte @ b'0'..=b'9') = bytes.get(at) {
        value = value.wrapping_mul(10).wrapping_add(usize::from(byte - b'0'));
        at += 1;
    }
    let end = if at == 1 { b"$-1\r\n".len() } else { at + 2 };
    (value, bytes.get(end..).unwrap_or_default())
}

/// Splits off a bulk string and returns its contents. Nil counts as empty.
#[inline]
pub(crate) fn split_string(bytes: &[u8]) -> (&[u8], &[u8]) {
    let (len, rest) = split_header(bytes);
    if len == 0 && bytes.get(1) == Some(&b'-') {
        return (&[], rest);
    }
    let (text, rest) = rest.split_at_checked(len).unwrap_or_default();
    (text, rest.get(2..).unwrap_or_default())
}

/// Most lines are a few bytes long, where setting up a vector search costs more than it saves.
#[inline]
pub(super) fn find_newline(bytes: &[u8]) -> Option<usize> {
    let (head, tail) = bytes.split_at(bytes.len().min(16));
    let near = head.iter().position(|&byte| byte == b'\n');
    near.or_else(|| Some(head.len() + memchr::memchr(b'\n', tail)?))
}

#[inline]
pub(crate) fn integer(text: &[u8]) -> Option<i64> {
    if (1..=18).contains(&text.len()) && text.iter().all(u8::is_ascii_digit) {
        return Some(text.iter().fold(0, |value, digit| value * 10 + i64::from(digit - b'0')));
    }
    signed_or_long_integer(text)
}

#[inline(never)]
fn signed_or_long_integer(text: &[u8]) -> Option<i64> {
    str::from_utf8(text).ok()?.parse().ok()
}
