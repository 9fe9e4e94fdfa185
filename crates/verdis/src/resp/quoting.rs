//! Reads the quoted strings of MONITOR's output and of redis-cli's input, which share one syntax.

/// Decodes, in place, the string whose opening quote (`"` or `'`) is at `line[open]`.
///
/// Returns `(end, rest)`: the decoded text is `line[open..end]`, and what followed the closing quote
/// is still at `line[rest..]`. Returns `None` if the quote is never closed.
pub fn unquote(line: &mut [u8], open: usize) -> Option<(usize, usize)> {
    let quote = *line.get(open)?;
    let (mut end, mut at) = (open, open + 1);
    loop {
        let plain = memchr::memchr2(quote, b'\\', &line[at..])?;
        line.copy_within(at..at + plain, end);
        end += plain;
        at += plain;
        let (byte, width) = match (&line[at..], quote) {
            ([b'\\', b'x', high, low, ..], b'"') if let Some(byte) = hex(*high, *low) => (byte, 4),
            ([b'\\', letter, ..], b'"') => (unescape(*letter), 2),
            ([b'\\', b'\'', ..], b'\'') => (b'\'', 2),
            ([b'\\', ..], _) => (b'\\', 1),
            _ => return Some((end, at + 1)),
        };
        line[end] = byte;
        end += 1;
        at += width;
    }
}

fn hex(high: u8, low: u8) -> Option<u8> {
    u8::try_from(char::from(high).to_digit(16)? * 16 + char::from(low).to_digit(16)?).ok()
}

fn unescape(letter: u8) -> u8 {
    match letter {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'a' => 0x07,
        other => other,
    }
}

#[cfg(test)]
mod tests {
    fn unquote(line: &str) -> Option<(Vec<u8>, Vec<u8>)> {
        let mut line = line.as_bytes().to_vec();
        let (end, rest) = super::unquote(&mut line, 0)?;
        Some((line[..end].to_vec(), line[rest..].to_vec()))
    }

    #[test]
    fn double_quotes_know_all_escapes_and_single_quotes_only_their_own() {
        assert_eq!(unquote(r#""a\x41\xZ\n\"" b"#), Some((b"aAxZ\n\"".to_vec(), b" b".to_vec())));
        assert_eq!(unquote(r#"'a\n"\''x"#), Some((br#"a\n"'"#.to_vec(), b"x".to_vec())));
        assert_eq!([r#""a"#, r#""a\"#, r#""a\""#, "'", ""].map(unquote), [const { None }; 5]);
    }
}
