//! redis-cli's text syntax.

use super::Record;

pub(super) const LONE_CR: &str =
    "a carriage return stands inside the line; save the file with LF or CRLF line ends";

/// Bytes at which an unquoted argument needs a closer look.
const SPECIAL: [bool; 256] = {
    let (mut table, mut index) = ([false; 256], 0);
    let bytes = b" \t\r\n\0\"'";
    while index < bytes.len() {
        table[bytes[index] as usize] = true;
        index += 1;
    }
    table
};

/// Splits the line in the record's data, from `at` on. Unquoting only shortens, so it works in place.
pub(super) fn split(record: &mut Record, mut at: usize) -> Result<(), String> {
    let len = record.data.trim_ascii_end().len();
    while at < len {
        let start = at;
        at += record.data[at..len]
            .iter()
            .position(|&byte| SPECIAL[usize::from(byte)])
            .unwrap_or(len - at);
        let mut end = at;
        match record.data[..len].get(at) {
            Some(&quote @ (b'"' | b'\'')) => {
                (end, at) = unquote(&mut record.data[..len], at, quote)?
            }
            Some(b'\r') => return Err(LONE_CR.to_owned()),
            Some(0) => return Err(r#"the line holds a NUL byte; write it as "\x00""#.to_owned()),
            _ if start == end => {
                at += 1;
                continue;
            }
            _ if record.data[start..end] == *b"#" => {
                return Err(r##"a lone # is an argument here and starts no comment; put the comment on a line of its own, or write "#""##.to_owned());
            }
            _ => {}
        }
        record.push(start..end)?;
        at += 1;
    }
    Ok(())
}

/// Moves the text of the quote that opens at `open` to that place. Returns where it ends now, and
/// where the rest of the line starts.
fn unquote(line: &mut [u8], open: usize, quote: u8) -> Result<(usize, usize), String> {
    let (mut to, mut at) = (open, open + 1);
    loop {
        let hex =
            |digit: &u8| char::from(*digit).to_digit(16).and_then(|value| u8::try_from(value).ok());
        let (byte, width) = match (&line[at..], quote) {
            ([], b'"') => return Err(r#"a double quote is never closed; close it on this line, and write \" for one inside and \n for a line break"#.to_owned()),
            ([], _) => return Err(r#"a single quote is never closed; put a value with an apostrophe in double quotes, as in "O'Brien""#.to_owned()),
            ([b'\\', b'x', high, low, ..], b'"') if let (Some(high), Some(low)) = (hex(high), hex(low)) => (high * 16 + low, 4),
            ([b'\\', escaped, ..], b'"') => (unescape(*escaped), 2),
            ([b'\\', b'\'', ..], b'\'') => (b'\'', 2),
            ([byte] | [byte, b' ' | b'\t', ..], _) if *byte == quote => return Ok((to, at + 1)),
            ([byte, b'\r', ..], _) if *byte == quote => return Err(LONE_CR.to_owned()),
            ([byte, ..], _) if *byte == quote => {
                return Err(r#"a closing quote must be followed by a space; quote the whole value, as in '{"a":1}' or "it's""#.to_owned());
            }
            ([byte, ..], _) => (*byte, 1),
        };
        line[to] = byte;
        (to, at) = (to + 1, at + width);
    }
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

/// A command as a line that reads back as the same bytes.
pub(crate) fn quote<'a>(arguments: impl Iterator<Item = &'a [u8]>) -> String {
    let word = |(index, argument): (usize, &[u8])| {
        let starts_well = index > 0 || argument.first().is_some_and(u8::is_ascii_alphanumeric);
        let is_plain = |text: &&str| {
            starts_well
                && !matches!(*text, "" | "#")
                && !text.contains(|c: char| c.is_control() || " \"'".contains(c))
        };
        str::from_utf8(argument)
            .ok()
            .filter(is_plain)
            .map_or_else(|| format!("\"{}\"", argument.escape_ascii()), str::to_owned)
    };
    arguments.enumerate().map(word).collect::<Vec<_>>().join(" ")
}
