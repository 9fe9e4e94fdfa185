//! Turns `:name` into PostgreSQL's `$1`.

/// Returns the statement and the name of each parameter. Every use gets its own number, so that one
/// field can go to columns of different types.
pub(super) fn number(statement: &str) -> (String, Vec<String>) {
    let (mut text, mut names, mut rest) = (String::new(), Vec::new(), statement);
    while !rest.is_empty() {
        let (token, after) = rest.split_at(token_len(rest));
        match token.strip_prefix(':').filter(|name| name.starts_with(is_word_start)) {
            Some(name) => {
                names.push(name.to_owned());
                text += &format!("${}", names.len());
            }
            None => text += token,
        }
        rest = after;
    }
    (text, names)
}

/// Other statements are refused: a COMMIT, for one, would separate a page's effects from its checkpoint.
pub(super) fn is_data_change(mut statement: &str) -> bool {
    while !statement.is_empty() && !statement.starts_with(is_word_start) {
        statement = &statement[token_len(statement)..];
    }
    let word = &statement[..word_len(statement)];
    ["insert", "update", "delete", "merge", "call", "select", "with"]
        .iter()
        .any(|verb| verb.eq_ignore_ascii_case(word))
}

fn is_word_start(character: char) -> bool {
    character.is_alphabetic() || character == '_'
}

fn word_len(text: &str) -> usize {
    text.find(|character: char| !character.is_alphanumeric() && character != '_')
        .unwrap_or(text.len())
}

/// The length of the quote, comment, word, parameter or single character at the start.
fn token_len(text: &str) -> usize {
    let through = |from: usize, end: &str| {
        text[from..].find(end).map_or(text.len(), |at| from + at + end.len())
    };
    match text.as_bytes() {
        [b'\'', ..] => through(1, "'"),
        [b'"', ..] => through(1, "\""),
        [b'-', b'-', ..] => through(2, "\n"),
        [b'/', b'*', ..] => through(2, "*/"),
        [b'e' | b'E', b'\'', rest @ ..] => {
            let mut is_escaped = false;
            let end = rest.iter().position(|&byte| {
                let ends = byte == b'\'' && !is_escaped;
                is_escaped = byte == b'\\' && !is_escaped;
                ends
            });
            end.map_or(text.len(), |end| end + 3)
        }
        [b'$', ..] if text[1 + word_len(&text[1..])..].starts_with('$') => {
            let tag = &text[..word_len(&text[1..]) + 2];
            through(tag.len(), tag)
        }
        [b':', b':', ..] => 2,
        [b':', ..] => 1 + word_len(&text[1..]),
        _ => word_len(text).max(text.chars().next().map_or(0, char::len_utf8)),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_parameters_are_numbered() {
        let kept = r#"':a' "b:c" E'\':d' $$:e$$ $f$:g$f$ /* :h */ x[1:2] y::int -- :i"#;
        let (text, names) = super::number(&format!("(:id, :金额::int, :id) {kept}"));
        assert_eq!(
            (text, names.join(" ")),
            (format!("($1, $2::int, $3) {kept}"), "id 金额 id".to_owned())
        );
        assert_eq!(
            ["-- why\n Insert", "COMMIT", ""].map(super::is_data_change),
            [true, false, false]
        );
    }
}
