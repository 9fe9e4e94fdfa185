//! Cuts a client's bytes into commands, as the server does. No I/O.

use bytes::{Buf, Bytes, BytesMut};
use verdis::internal::{arguments, command, reserve_for_string, take_front, unquote};

/// The server's own limit for an inline command.
const MAX_INLINE_BYTES: usize = 64 << 10;
/// A sign, 18 digits and a carriage return.
const MAX_LENGTH_BYTES: usize = 20;
pub(crate) const TOO_LARGE: &str = "the request is over the proxy's size limit";
const NO_MEMORY: &str = "the proxy has not enough memory for the request";

/// Collects what a client sends, and hands out each command as an array of strings.
#[derive(Debug)]
pub struct Requests {
    buffer: BytesMut,
    max_bytes: usize,
    /// How far the first command has been checked.
    position: usize,
    /// How many strings it lacks from there on, if it is an array whose header has been read.
    missing: usize,
}

impl Requests {
    pub fn new(max_bytes: usize) -> Self {
        Self { buffer: BytesMut::new(), max_bytes, position: 0, missing: 0 }
    }

    /// The bytes that are not yet handed out. Append to it, and change nothing else.
    pub fn buffer(&mut self) -> &mut BytesMut {
        &mut self.buffer
    }

    pub(crate) fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// The next whole command, which is never empty. After an error, nothing more can be read.
    pub fn next_command(&mut self) -> Result<Option<Bytes>, &'static str> {
        loop {
            let found = match self.buffer.first() {
                None => None,
                Some(b'*') => self.array()?,
                Some(_) => self.inline()?,
            };
            match found {
                Some(command) if command.is_empty() => {}
                found => return Ok(found),
            }
        }
    }

    fn array(&mut self) -> Result<Option<Bytes>, &'static str> {
        if self.missing == 0 {
            const INVALID: &str = "invalid multibulk length";
            let Some((count, end)) = length(&self.buffer, 1).map_err(|()| INVALID)? else {
                return Ok(None);
            };
            if count <= 0 {
                self.buffer.advance(end);
                return Ok(Some(Bytes::new()));
            }
            self.missing = i32::try_from(count).map_err(|_| INVALID)?.unsigned_abs() as usize;
            self.position = end;
        }
        while self.missing > 0 {
            const INVALID: &str = "invalid bulk length";
            match self.buffer.get(self.position) {
                None => return Ok(None),
                Some(b'$') => {}
                Some(_) => return Err("expected '$'"),
            }
            let Some((len, start)) =
                length(&self.buffer, self.position + 1).map_err(|()| INVALID)?
            else {
                return Ok(None);
            };
            let end = usize::try_from(len).map_err(|_| INVALID)?.saturating_add(start + 2);
            if end > self.max_bytes {
                return Err(TOO_LARGE);
            }
            match self.buffer.get(end - 2..end) {
                None => {
                    // It is copied for the server, and a script once more with its source.
                    let head = &self.buffer[..start.min(24)];
                    let is_script = head.windows(4).any(|word| word.eq_ignore_ascii_case(b"EVAL"));
                    let has_room =
                        reserve_for_string(&mut self.buffer, end, 2 + usize::from(is_script));
                    return if has_room { Ok(None) } else { Err(NO_MEMORY) };
                }
                Some(b"\r\n") => (self.position, self.missing) = (end, self.missing - 1),
                Some(_) => return Err(INVALID),
            }
        }
        Ok(Some(take_front(&mut self.buffer, std::mem::take(&mut self.position))))
    }

    fn inline(&mut self) -> Result<Option<Bytes>, &'static str> {
        let end =
            memchr::memchr(b'\n', &self.buffer[self.position..]).map(|end| self.position + end);
        self.position = end.unwrap_or(self.buffer.len());
        if self.position > MAX_INLINE_BYTES.min(self.max_bytes) {
            return Err("too big inline request");
        }
        if end.is_none() {
            return Ok(None);
        }
        let mut line = self.buffer.split_to(std::mem::take(&mut self.position) + 1);
        let words = split_words(&mut line).ok_or("unbalanced quotes in request")?;
        if words.is_empty() {
            return Ok(Some(Bytes::new()));
        }
        let command = command(&words);
        // A web page can make a browser post to a local port. The body must not run as commands.
        let is_http =
            |name: &[u8]| name.eq_ignore_ascii_case(b"POST") || name.eq_ignore_ascii_case(b"Host:");
        if arguments(&command).next().is_some_and(is_http) {
            Err("this is HTTP")
        } else {
            Ok(Some(command))
        }
    }
}

/// The number that starts at `start`, and where its line ends. The server takes only its shortest form.
#[inline]
fn length(bytes: &[u8], start: usize) -> Result<Option<(i64, usize)>, ()> {
    let rest = &bytes[start..];
    let Some(end) = rest.iter().take(MAX_LENGTH_BYTES + 1).position(|&byte| byte == b'\n') else {
        return if rest.len() > MAX_LENGTH_BYTES { Err(()) } else { Ok(None) };
    };
    let (sign, digits) = match &rest[..end] {
        b"0\r" => (0, &b"0"[..]),
        [b'-', digits @ .., b'\r'] => (-1, digits),
        [digits @ .., b'\r'] => (1, digits),
        _ => return Err(()),
    };
    if digits.is_empty() || digits.len() > 18 || (digits[0] == b'0' && sign != 0) {
        return Err(());
    }
    let add =
        |sum: i64, digit: &u8| digit.is_ascii_digit().then(|| sum * 10 + i64::from(digit - b'0'));
    Ok(Some((sign * digits.iter().try_fold(0, add).ok_or(())?, start + end + 1)))
}

/// A quote can open in the middle of a word, and must close at its end.
fn split_words(line: &mut [u8]) -> Option<Vec<Vec<u8>>> {
    let (mut words, mut at) = (Vec::new(), 0);
    while let Some(gap) = line[at..].iter().position(|byte| !byte.is_ascii_whitespace()) {
        let start = at + gap;
        let is_end = |byte: &u8| byte.is_ascii_whitespace() || b"\"'".contains(byte);
        let mut end = start + line[start..].iter().position(is_end)?;
        at = end;
        if !line[end].is_ascii_whitespace() {
            (end, at) = unquote(line, end)?;
            line.get(at).filter(|byte| byte.is_ascii_whitespace())?;
        }
        words.push(line[start..end].to_vec());
    }
    Some(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The commands with their words joined by `|`, and then the error, if bytes come one by one.
    fn read(wire: &str) -> Vec<String> {
        let (mut requests, mut found) = (Requests::new(100), Vec::new());
        for byte in wire.bytes() {
            requests.buffer().extend([byte]);
            match requests.next_command() {
                Ok(None) => {}
                Ok(Some(command)) => {
                    found.push(
                        arguments(&command)
                            .map(String::from_utf8_lossy)
                            .collect::<Vec<_>>()
                            .join("|"),
                    );
                }
                Err(why) => return [found, vec![why.to_owned()]].concat(),
            }
        }
        found
    }

    #[test]
    fn arrays_and_inline_commands_are_read_and_empty_ones_skipped() {
        let wire = "*0\r\n*-1\r\n\r\n*2\r\n$1\r\na\r\n$0\r\n\r\n SET k\"a \\x41\" 'b\\'' \"\"\n*1\r\n$2\r\n\r\n\r\n";
        assert_eq!(read(wire), ["a|", "SET|ka A|b'|", "\r\n"]);
    }

    #[test]
    fn a_value_that_memory_cannot_hold_is_refused_before_it_comes() {
        let mut requests = Requests::new(usize::MAX);
        requests.buffer().extend_from_slice(b"*2\r\n$4\r\nECHO\r\n$999999999999999999\r\n");
        assert_eq!(requests.next_command(), Err(NO_MEMORY));
    }

    #[test]
    fn malformed_and_large_requests_are_refused_before_their_bodies_come() {
        for (wire, why) in [
            ("*01\r\n", "invalid multibulk length"),
            ("*9999999999\r\n", "invalid multibulk length"),
            ("*1\r\n:1\r\n", "expected '$'"),
            ("*1\r\n$-1\r\n", "invalid bulk length"),
            ("*1\r\n$1\r\nabc", "invalid bulk length"),
            ("*1\r\n$999999999999999999\r\n", TOO_LARGE),
            ("GET \"a\"b\n", "unbalanced quotes in request"),
            ("POST / HTTP/1.1\r\n", "this is HTTP"),
            (&"x".repeat(101), "too big inline request"),
        ] {
            assert_eq!(read(wire), [why]);
        }
    }
}
