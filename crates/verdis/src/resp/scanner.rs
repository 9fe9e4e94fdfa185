//! Finds where frames end, without building values and without looking at a byte twice.

use std::fmt;

/// Deepest nesting of aggregates, as in redis-rs. `COMMAND`, the deepest stock reply, needs about ten.
pub(super) const MAX_DEPTH: usize = 100;
/// More than a script can return.
const MAX_RELAYED_DEPTH: usize = 10_000;
/// Longest status, error or number line.
const MAX_LINE_BYTES: usize = 1 << 20;

/// A whole frame at the start of the scanned bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub(crate) len: usize,
    /// Pushes answer no command.
    pub(crate) is_push: bool,
}

/// Why the bytes cannot be a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Malformed {
    Syntax,
    TooDeep,
    TooLarge,
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Syntax => "a frame is not valid RESP",
            Self::TooDeep => "a frame is nested too deeply",
            Self::TooLarge => "a frame is over the size limit",
        })
    }
}

#[derive(Debug)]
struct OpenAggregate {
    remaining: u64,
    /// Attributes, and the pushes that Redis 6.2 puts inside arrays, are not elements of their parent.
    counts: bool,
}

/// A resumable scanner. Call it with the same frame start and more bytes until it finds the end.
#[derive(Debug)]
pub(crate) struct Scanner {
    max_frame_bytes: usize,
    max_line_bytes: usize,
    is_relaying: bool,
    position: usize,
    /// How far the unfinished line at `position` is known to hold no line end.
    searched: usize,
    /// Where the last string that was not whole will end.
    pub(crate) string_end: usize,
    open: Vec<OpenAggregate>,
}

impl Scanner {
    pub(crate) fn new(max_frame_bytes: usize) -> Self {
        Self {
            max_frame_bytes,
            max_line_bytes: MAX_LINE_BYTES,
            is_relaying: false,
            position: 0,
            searched: 0,
            string_end: 0,
            open: Vec::new(),
        }
    }

    /// For frames that are passed on to another client, which has limits of its own.
    pub(crate) fn relaying(max_frame_bytes: usize) -> Self {
        Self { is_relaying: true, ..Self::new(max_frame_bytes) }
    }

    /// MONITOR puts a whole command into one line.
    pub(crate) fn allow_long_lines(&mut self) {
        self.max_line_bytes = self.max_frame_bytes;
    }

    /// Returns the frame that starts at `bytes[0]`, or `None` if more bytes are needed.
    pub(crate) fn scan(&mut self, bytes: &[u8]) -> Result<Option<Frame>, Malformed> {
        let mut at = self.position;
        let max_depth = if self.is_relaying { MAX_RELAYED_DEPTH } else { MAX_DEPTH };
        loop {
            // Most of a large reply is runs of short strings, which need none of the steps below.
            if let Some(parent) = self.open.last_mut() {
                let allowed = &bytes[..bytes.len().min(self.max_frame_bytes)];
                while parent.remaining > 1
                    && let Some(len) = allowed.get(at..).and_then(short_string)
                {
                    at += len;
                    parent.remaining -= 1;
                }
            }
            let Some((next, token)) = self.token(bytes, at)? else {
                self.position = at;
                return Ok(None);
            };
            at = next;
            let mut counts = match token {
                None => true,
                Some(open) if open.remaining == 0 => open.counts,
                Some(_) if self.open.len() >= max_depth => return Err(Malformed::TooDeep),
                Some(open) => {
                    self.open.push(open);
                    continue;
                }
            };
            while let Some(parent) = self.open.last_mut() {
                parent.remaining -= u64::from(counts);
                if parent.remaining > 0 {
                    break;
                }
                counts = parent.counts;
                self.open.pop();
            }
            let is_push = bytes.first() == Some(&b'>');
            if self.open.is_empty() && (counts || is_push) {
                self.position = 0;
                return Ok(Some(Frame { len: at, is_push }));
            }
        }
    }

    /// Passes one scalar, or the header of one aggregate.
    #[inline]
    fn token(
        &mut self,
        bytes: &[u8],
        at: usize,
    ) -> Result<Option<(usize, Option<OpenAggregate>)>, Malformed> {
        let Some(&kind) = bytes.get(at) else { return Ok(None) };
        let (next, open) = match kind {
            b'$' | b'=' | b'!' => {
                let Some((len, body)) = length(bytes, at + 1)? else { return Ok(None) };
                let Some(len) = len else {
                    return match kind {
                        b'$' if body > self.max_frame_bytes => Err(Malformed::TooLarge),
                        b'$' => Ok(Some((body, None))),
                        _ => Err(Malformed::Syntax),
                    };
                };
                let end = body.saturating_add(usize::try_from(len).unwrap_or(usize::MAX));
                if end >= self.max_frame_bytes {
                    return Err(Malformed::TooLarge);
                }
                match bytes.get(end..end.saturating_add(2)) {
                    None => {
                        self.string_end = end + 2;
                        return Ok(None);
                    }
                    Some(b"\r\n") => (end + 2, None),
                    Some(_) => return Err(Malformed::Syntax),
                }
            }
            b'*' | b'~' | b'>' | b'%' | b'|' => {
                let Some((len, body)) = length(bytes, at + 1)? else { return Ok(None) };
                let len = len.or((kind == b'*').then_some(0)).ok_or(Malformed::Syntax)?;
                let remaining = if matches!(kind, b'%' | b'|') { len * 2 } else { len };
                if remaining > self.max_frame_bytes as u64 {
                    return Err(Malformed::TooLarge);
                }
                let mut counts = !matches!(kind, b'>' | b'|');
                if self.is_relaying && kind == b'>' && remaining == 3 && !self.open.is_empty() {
                    // An UNSUBSCRIBE in a MULTI is answered with a push, which is an element of EXEC's reply.
                    let Some(start) = bytes.get(body..body + 17) else { return Ok(None) };
                    counts = memchr::memmem::find(start, b"unsubscribe").is_some();
                }
                (body, Some(OpenAggregate { remaining, counts }))
            }
            b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => {
                let Some(end) = self.line_end(bytes, at)? else { return Ok(None) };
                if !is_valid_line(kind, &bytes[at + 1..end]) {
                    return Err(Malformed::Syntax);
                }
                (end + 2, None)
            }
            _ => return Err(Malformed::Syntax),
        };
        if next > self.max_frame_bytes {
            return Err(Malformed::TooLarge);
        }
        Ok(Some((next, open)))
    }

    #[inline]
    fn line_end(&mut self, bytes: &[u8], at: usize) -> Result<Option<usize>, Malformed> {
        let from = at + self.searched;
        let found = super::reply::find_newline(&bytes[from..]).map(|offset| from + offset);
        let len = found.unwrap_or(bytes.len()) - at;
        if len > self.max_line_bytes {
            return Err(Malformed::TooLarge);
        }
        self.searched = if found.is_some() { 0 } else { len };
        match found {
            None => Ok(None),
            Some(newline) if len >= 2 && bytes[newline - 1] == b'\r' => Ok(Some(newline - 1)),
            Some(_) => Err(Malformed::Syntax),
        }
    }
}

/// The length of the frame, if it is a whole string of under 100 bytes.
#[inline]
fn short_string(bytes: &[u8]) -> Option<usize> {
    let end = match *bytes {
        [b'$', ones @ b'0'..=b'9', b'\r', b'\n', ..] => 4 + usize::from(ones - b'0'),
        [b'$', tens @ b'0'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', ..] => {
            5 + usize::from((tens - b'0') * 10 + (ones - b'0'))
        }
        _ => return None,
    };
    (bytes.get(end..end + 2)? == b"\r\n").then_some(end + 2)
}

#[inline]
fn is_valid_line(kind: u8, text: &[u8]) -> bool {
    match kind {
        b':' => super::integer(text).is_some(),
        b'_' => text.is_empty(),
        b'#' => matches!(text, b"t" | b"f"),
        _ => true,
    }
}

/// Reads a length line: the length (`None` for `-1`) and the offset behind the line.
#[inline]
fn length(bytes: &[u8], start: usize) -> Result<Option<(Option<u64>, usize)>, Malformed> {
    let rest = &bytes[start..];
    let mut value = 0;
    for (digits, &byte) in rest.iter().enumerate() {
        match byte {
            b'0'..=b'9' if digits < 18 => value = value * 10 + u64::from(byte - b'0'),
            b'0'..=b'9' => return Err(Malformed::TooLarge),
            b'\r' if digits > 0 => {
                return match rest.get(digits + 1) {
                    None => Ok(None),
                    Some(b'\n') => Ok(Some((Some(value), start + digits + 2))),
                    Some(_) => Err(Malformed::Syntax),
                };
            }
            b'-' if rest.starts_with(b"-1\r\n") => return Ok(Some((None, start + 4))),
            b'-' if b"-1\r\n".starts_with(rest) => return Ok(None),
            _ => return Err(Malformed::Syntax),
        }
    }
    Ok(None)
}
