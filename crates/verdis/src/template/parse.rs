//! Splits a template into arguments, and an argument into text and names.

use memchr::memmem::find;

use super::CommandTemplate;
use super::parts::{Argument, Piece, TemplateParts};
use crate::resp::unquote;
use crate::verdict::Error;

fn unclosed_name() -> Error {
    Error::invalid("a {{ is never closed; write each name as {{name}}")
}

/// Adds to `names` those that it lacks.
pub(super) fn pieces(mut text: &[u8], names: &mut Vec<String>) -> Result<Vec<Piece>, Error> {
    let mut pieces = Vec::new();
    let plain = |text: &[u8]| (!text.is_empty()).then(|| Piece::Text(text.to_vec()));
    while let Some(first) = find(text, b"{{") {
        // Of a run of braces the last two open the name, so that `{{{user}}}` is a hash tag.
        let start = first + text[first..].iter().take_while(|&&byte| byte == b'{').count();
        let end = start + find(&text[start..], b"}}").ok_or_else(unclosed_name)?;
        let name = str::from_utf8(&text[start..end]).unwrap_or_default().trim();
        if name.contains(['{', '}']) {
            return Err(unclosed_name());
        }
        if name.is_empty() {
            return Err(Error::invalid("there is no name between {{ and }}"));
        }
        pieces.extend(plain(&text[..start - 2]));
        let index = names.iter().position(|known| known == name).unwrap_or(names.len());
        if index == names.len() {
            names.push(name.to_owned());
        }
        pieces.push(Piece::Name(index));
        text = &text[end + 2..];
    }
    pieces.extend(plain(text));
    Ok(pieces)
}

/// Splits as redis-cli does, except that a name may hold spaces and quotes.
pub(super) fn words(text: &str) -> Result<Vec<Vec<u8>>, Error> {
    let mut line = text.trim_start_matches('\u{feff}').trim_ascii().as_bytes().to_vec();
    let (mut words, mut at) = (Vec::new(), 0);
    while at < line.len() {
        let start = at;
        at = end_of_unquoted(&line, at)?;
        let mut end = at;
        match line.get(at) {
            Some(b'"' | b'\'') => (end, at) = read_quoted(&mut line, at)?,
            Some(b'\r' | b'\n') => return Err(several_commands("a line break")),
            _ if line[start..end].ends_with(b";") => return Err(several_commands("a ;")),
            _ if start == end => {
                at += 1;
                continue;
            }
            _ => {}
        }
        words.push(line[start..end].to_vec());
    }
    Ok(words)
}

fn end_of_unquoted(line: &[u8], mut at: usize) -> Result<usize, Error> {
    loop {
        match &line[at..] {
            [] | [b' ' | b'\t' | b'\r' | b'\n' | b'"' | b'\'', ..] => return Ok(at),
            rest @ [b'{', b'{', ..] => at += find(rest, b"}}").ok_or_else(unclosed_name)?,
            _ => at += 1,
        }
    }
}

fn read_quoted(line: &mut [u8], open: usize) -> Result<(usize, usize), Error> {
    let (end, rest) =
        unquote(line, open).ok_or_else(|| Error::invalid("a quote is never closed"))?;
    if line.get(rest).is_some_and(|next| !next.is_ascii_whitespace()) {
        return Err(Error::invalid(
            r#"a closing quote must be followed by a space; quote the whole argument, as in '{"a":{{n}}}'"#,
        ));
    }
    Ok((end, rest))
}

fn several_commands(mark: &str) -> Error {
    Error::invalid(format_args!(
        "{mark} does not start another command; give each command as a template of its own, or quote the argument"
    ))
}

/// Refuses a name where its value would choose what runs.
pub(super) fn check_code(template: &CommandTemplate) -> Result<(), Error> {
    let mut literals = template.arguments().map(Argument::literal);
    let problem = match (literals.next(), literals.next()) {
        (None | Some(Some([])), _) => "there is no command in it",
        (Some(None), _) => "the command's name must be written out, so that no value can choose it",
        (Some(Some(name)), Some(None))
            if name.eq_ignore_ascii_case(b"EVAL") || name.eq_ignore_ascii_case(b"EVAL_RO") =>
        {
            "a value inside a script would run as Lua; pass it as an argument, and read it from ARGV"
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(problem))
}
