//! Splits SQL text into statements, and finds the `:name` in each.

/// The databases differ in how they quote.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(all(feature = "sqlite", feature = "postgres")), allow(dead_code))]
pub(crate) enum Dialect {
    Sqlite,
    Postgres,
}

impl Dialect {
    /// The statements between the semicolons, without those that are empty or only a comment.
    pub(crate) fn split(self, text: &str) -> Vec<&str> {
        let text = text.trim_start_matches('\u{feff}');
        let (mut statements, mut start, mut at) = (Vec::new(), 0, 0);
        for token in self.tokens(text) {
            at += token.len();
            if token == ";" {
                statements.push(&text[start..at - 1]);
                start = at;
            }
        }
        statements.push(&text[start..]);
        statements.retain(|statement| !self.tokens(statement).all(is_blank));
        statements
    }

    /// Puts what `replace` gives for a name in place of each `:name` and `:path.to.value`.
    #[cfg(any(feature = "postgres", test))]
    pub(crate) fn rename(self, statement: &str, mut replace: impl FnMut(&str) -> String) -> String {
        let mut text = String::new();
        for token in self.tokens(statement) {
            match token.strip_prefix(':').filter(|name| name.starts_with(is_word_start)) {
                Some(name) => text += &replace(name),
                None => text += token,
            }
        }
        text
    }

    /// Whether the statement's first word is one of `verbs`.
    pub(crate) fn starts_with_any(self, statement: &str, verbs: &[&str]) -> bool {
        let word = self.tokens(statement).find(|token| token.starts_with(is_word_start));
        word.is_some_and(|word| verbs.iter().any(|verb| verb.eq_ignore_ascii_case(word)))
    }

    pub(super) fn tokens(self, mut rest: &str) -> impl Iterator<Item = &str> {
        std::iter::from_fn(move || {
            let token;
            (token, rest) = rest.split_at(self.token_len(rest));
            Some(token).filter(|token| !token.is_empty())
        })
    }

    /// The length of the quote, comment, word, parameter or single character at the start.
    fn token_len(self, text: &str) -> usize {
        let through = |from: usize, end: &str| {
            text[from..].find(end).map_or(text.len(), |at| from + at + end.len())
        };
        match (text.as_bytes(), self) {
            ([b'\'', ..], _) => through(1, "'"),
            ([b'"', ..], _) => through(1, "\""),
            ([b'-', b'-', ..], _) => through(2, "\n"),
            ([b'/', b'*', ..], _) => through(2, "*/"),
            ([b'`', ..], Self::Sqlite) => through(1, "`"),
            ([b'[', ..], Self::Sqlite) => through(1, "]"),
            ([b'e' | b'E', b'\'', rest @ ..], Self::Postgres) => {
                let mut is_escaped = false;
                let end = rest.iter().position(|&byte| {
                    let ends = byte == b'\'' && !is_escaped;
                    is_escaped = byte == b'\\' && !is_escaped;
                    ends
                });
                end.map_or(text.len(), |end| end + 3)
            }
            ([b'$', ..], Self::Postgres) if text[1 + word_len(&text[1..])..].starts_with('$') => {
                let tag = &text[..word_len(&text[1..]) + 2];
                through(tag.len(), tag)
            }
            ([b':', b':', ..], _) => 2,
            ([b'@', ..], Self::Sqlite) => 1 + word_len(&text[1..]),
            ([b':', ..], _) => 1 + path_len(&text[1..]),
            _ => word_len(text).max(text.chars().next().map_or(0, char::len_utf8)),
        }
    }
}

/// Whether the token is white space or a comment.
pub(super) fn is_blank(token: &str) -> bool {
    token.trim().is_empty() || token.starts_with("--") || token.starts_with("/*")
}

pub(super) fn is_word_start(character: char) -> bool {
    character.is_alphabetic() || character == '_'
}

fn word_len(text: &str) -> usize {
    text.find(|character: char| !character.is_alphanumeric() && character != '_')
        .unwrap_or(text.len())
}

/// The length of the words at the start that dots join.
fn path_len(text: &str) -> usize {
    let mut len = word_len(text);
    while let Some(word @ 1..) = text[len..].strip_prefix('.').map(word_len) {
        len += 1 + word;
    }
    len
}

#[cfg(test)]
mod tests {
    use super::Dialect::{Postgres, Sqlite};

    #[test]
    fn only_parameters_are_renamed() {
        let kept = r#"':a' "b:c" E'\':d' $$:e$$ $f$:g$f$ /* :h */ x[1:2] y::int -- :i"#;
        let text = Postgres
            .rename(&format!("(:id, :金额::int, :a.0.b.) {kept}"), |name| format!("<{name}>"));
        assert_eq!(text, format!("(<id>, <金额>::int, <a.0.b>.) {kept}"));
        let inserts = |statement| Postgres.starts_with_any(statement, &["insert"]);
        assert_eq!(["-- why\n Insert", "COMMIT", ""].map(inserts), [true, false, false]);
    }

    #[test]
    fn only_a_bare_semicolon_ends_a_statement() {
        assert_eq!(Postgres.split("a ';' $$;$$;b -- ;\n; ;/* c */"), ["a ';' $$;$$", "b -- ;\n"]);
        assert_eq!(Sqlite.split(r"a [;] `;` e'\';b"), [r"a [;] `;` e'\'", "b"]);
    }
}
