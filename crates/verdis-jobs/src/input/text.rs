//! redis-cli's text syntax.

use super::ParsedCommand;

pub(crate) const LONE_CR: &str =
    "a carriage return stands inside the line; save the file with LF or CRLF line ends";

/// Splits the line in the record's data, from `at` on. Unquoting only shortens, so it works in place.
pub(super) fn split(record: &mut ParsedCommand, mut at: usize) -> Result<(), String> {
    let len = record.data.trim_ascii_end().len();
    while at < len {
        let start = at;
        at += record.data[at..len].iter().position(ends_plain_text).unwrap_or(len - at);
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

fn ends_plain_text(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n' | 0 | b'"' | b'\'')
}

/// Decodes in place the quoted text at `open`. Returns its new end, and the start of the rest of the line.
fn unquote(line: &mut [u8], open: usize, quote: u8) -> Result<(usize, usize), String> {
    let (end, rest) = verdis::internal::unquote(line, open).ok_or(match quote {
        b'"' => r#"a double quote is never closed; close it on this line, and write \" for one inside and \n for a line break"#,
        _ => r#"a single quote is never closed; put a value with an apostrophe in double quotes, as in "O'Brien""#,
    })?;
    match line.get(rest) {
        None | Some(b' ' | b'\t') => Ok((end, rest)),
        Some(b'\r') => Err(LONE_CR.to_owned()),
        Some(_) => Err(r#"a closing quote must be followed by a space; quote the whole value, as in '{"a":1}' or "it's""#.to_owned()),
    }
}

/// A command as a line that reads back as the same bytes.
pub fn quote<'a>(arguments: impl Iterator<Item = &'a [u8]>) -> String {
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
            .map_or_else(|| in_quotes(argument), str::to_owned)
    };
    arguments.enumerate().map(word).collect::<Vec<_>>().join(" ")
}

/// Letters of any alphabet stay readable.
fn in_quotes(argument: &[u8]) -> String {
    let mut text = String::from('"');
    let escape =
        |text: &mut String, bytes: &[u8]| text.extend(bytes.escape_ascii().map(char::from));
    for chunk in argument.utf8_chunks() {
        for letter in chunk.valid().chars() {
            if letter.is_alphanumeric() {
                text.push(letter);
            } else {
                escape(&mut text, letter.encode_utf8(&mut [0; 4]).as_bytes());
            }
        }
        escape(&mut text, chunk.invalid());
    }
    text + "\""
}
