//! Messages on stderr, safe to show on a terminal.

use std::fmt::Display;
use std::io::{self, Write};

/// One line on stderr. Control characters are escaped, since names come from users and servers.
pub(crate) fn say(line: impl Display) {
    let line = line.to_string();
    if !crate::log::say_as_json(&line) {
        _ = io::stderr().write_all(format!("{}\n", printable(&line)).as_bytes());
    }
}

pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default())
        } else {
            shown.push(character)
        }
    }
    shown
}
