//! Raw RESP, as `redis-cli --pipe` takes it.

use std::io::{BufRead, Read};

use super::{MAX_ARGUMENT_BYTES, MAX_ARGUMENTS, MAX_COMMAND_BYTES, Reach, Reader, unreadable};

impl<R: BufRead> Reader<R> {
    /// Takes the next command if it lies whole and well formed in the buffer, as nearly all do.
    pub(super) fn read_buffered_array(&mut self) -> bool {
        let Ok(buffer) = self.input.fill_buf() else { return false };
        let spans = &mut self.record.spans;
        let end =
            header(buffer, b'*').filter(|(count, _)| *count > 0).and_then(|(count, first)| {
                (0..count).try_fold(first, |at, _| {
                    let (len, skip) = header(&buffer[at..], b'$')?;
                    let span = at + skip..at + skip + len;
                    spans.push(span.clone());
                    (buffer.get(span.end..span.end + 2)? == b"\r\n").then_some(span.end + 2)
                })
            });
        let Some(end) = end else {
            spans.clear();
            return false;
        };
        self.record.data.extend_from_slice(&buffer[..end]);
        self.input.consume(end);
        self.offset += end as u64;
        true
    }

    /// Reads the command whose first line is in the record's data at `from`, and in the file at `start`.
    pub(super) fn read_array(&mut self, from: usize, start: u64) -> Result<(), String> {
        self.reach = Reach::Rest;
        let count = self.length(from, b'*', start)?;
        if count == 0 || count > MAX_ARGUMENTS {
            return Err(format!(
                "the command at byte offset {start} must have 1 to 4,194,304 arguments"
            ));
        }
        for _ in 0..count {
            let from = self.record.data.len();
            let offset = self.offset;
            self.read_line()?;
            let len = self.length(from, b'$', offset)?;
            let value = self.record.data.len();
            if len > MAX_ARGUMENT_BYTES || value + len > MAX_COMMAND_BYTES {
                return Err(format!(
                    "the argument at byte offset {offset} takes the command past 512 MiB; split it"
                ));
            }
            self.record.reserve(len + 2)?;
            let read = self
                .input
                .by_ref()
                .take(len as u64 + 2)
                .read_to_end(&mut self.record.data)
                .map_err(unreadable)?;
            self.offset += read as u64;
            if read < len + 2 {
                return Err(format!(
                    "the file ends at byte offset {}, {read} bytes into the {len}-byte value announced at offset {offset}; it is truncated, so get it again",
                    self.offset
                ));
            }
            if !self.record.data.ends_with(b"\r\n") {
                return Err(format!(
                    "the value at byte offset {offset} is not {len} bytes long; lengths count bytes, not characters, and CRLF follows the value"
                ));
            }
            self.record.push(value..value + len)?;
        }
        Ok(())
    }

    fn length(&self, from: usize, kind: u8, offset: u64) -> Result<usize, String> {
        let line = &self.record.data[from..];
        header(line, kind).map(|(length, _)| length).ok_or_else(|| match line {
            [.., b'\r', b'\n'] => format!("expected `{}` and a length at byte offset {offset}; the count or a length before it is wrong", char::from(kind)),
            [.., b'\n'] => format!("the line at byte offset {offset} ends with LF, and RESP needs CRLF; an editor or git may have converted the file"),
            _ => format!("the file ends at byte offset {}, inside a command; it is truncated, so get it again", self.offset),
        })
    }
}

/// Reads `<kind><digits>\r\n`, and returns the number and the line's length.
#[inline]
fn header(bytes: &[u8], kind: u8) -> Option<(usize, usize)> {
    let digits = bytes.strip_prefix(&[kind])?;
    let mut value = 0_usize;
    for (count, &byte) in digits.iter().enumerate().take(19) {
        match byte {
            b'0'..=b'9' => value = value.checked_mul(10)?.checked_add(usize::from(byte - b'0'))?,
            b'\r' if count > 0 && digits.get(count + 1) == Some(&b'\n') => {
                return Some((value.min(MAX_COMMAND_BYTES), count + 3));
            }
            _ => return None,
        }
    }
    None
}
