//! Cuts a JSON array into its elements, and holds only one of them in memory.

use std::io::BufRead;

use super::MAX_ROW_BYTES;
use crate::input::{BOM, InputError, unreadable};

/// Whether a text that starts with `first` is an array of rows, and not a row of JSON Lines.
pub(super) fn starts(first: &[u8], rows_are_arrays: bool) -> bool {
    match first.strip_prefix(b"[").map(<[u8]>::trim_ascii_start) {
        Some([b'{' | b']', ..]) => true,
        Some([b'[', ..]) => rows_are_arrays,
        _ => false,
    }
}

#[derive(Default)]
pub(super) struct Elements {
    /// The brackets that are open, with that of the array itself.
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Elements {
    /// Reads the next element into `element`, and returns false at the end. `offset` counts what is read.
    /// One array may follow another, as when the pages of an export are joined.
    pub(super) fn next(
        &mut self,
        number: u64,
        input: &mut impl BufRead,
        element: &mut Vec<u8>,
        offset: &mut u64,
    ) -> Result<bool, InputError> {
        let broken = |message| Err(InputError::of_rest(number, message));
        loop {
            let bytes =
                input.fill_buf().map_err(|error| InputError::of_file(number, unreadable(error)))?;
            if bytes.is_empty() && self.depth == 0 {
                return Ok(false);
            } else if bytes.is_empty() {
                return broken("the array is never closed; the file may be cut short");
            }
            let (used, has_ended) = match bytes[0] {
                _ if self.depth > 0 => {
                    let end = self.find_end(bytes);
                    element.extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
                    (end.map_or(bytes.len(), |end| end + 1), end.is_some())
                }
                b'[' => {
                    self.depth = 1;
                    (1, false)
                }
                byte if byte.is_ascii_whitespace() || BOM.contains(&byte) || byte == 0x1a => {
                    (1, false)
                }
                _ => return broken("there is more text after the end of the array"),
            };
            input.consume(used);
            *offset += used as u64;
            if element.len() > MAX_ROW_BYTES {
                // The caller counts back from here to where the element starts.
                *offset -= u64::from(has_ended);
                return broken(
                    "the element is longer than 16 MiB; a quote or bracket in it may never be closed",
                );
            } else if has_ended && !element.trim_ascii().is_empty() {
                return Ok(true);
            }
        }
    }

    /// The place of the comma or bracket that ends the element.
    fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        bytes.iter().position(|byte| {
            if self.is_in_string {
                self.is_in_string = *byte != b'"' || self.is_escaped;
                self.is_escaped = *byte == b'\\' && !self.is_escaped;
                return false;
            }
            match byte {
                b'"' => self.is_in_string = true,
                b'[' | b'{' => self.depth += 1,
                // A stray brace belongs to its element, which is then malformed.
                b'}' if self.depth == 1 => {}
                b']' | b'}' => self.depth -= 1,
                _ => {}
            }
            self.depth == 0 || (self.depth == 1 && *byte == b',')
        })
    }
}
