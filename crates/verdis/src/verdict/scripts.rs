//! Which of a user's scripts can run inside Verdis's own.

use crate::resp::{Arguments, integer, uppercase};

/// The flags in a script's first line, if that is a shebang.
fn flags(source: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
    let line = source.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let words = line.split(|byte| byte.is_ascii_whitespace() || b",=".contains(byte));
    Some(words.filter(|word| !word.is_empty()))
}

/// Whether the server itself keeps this script or function from writing.
pub(crate) fn is_read_only(arguments: &Arguments<'_>) -> bool {
    match uppercase(arguments.get(0).unwrap_or_default(), &mut [0; 48]) {
        b"EVAL" => (arguments.get(1).and_then(flags))
            .is_some_and(|mut flags| flags.any(|flag| flag == b"no-writes")),
        name => name.ends_with(b"_RO"),
    }
}

/// Why this script or function cannot run inside one of Verdis's scripts.
pub(super) fn refusal(arguments: &Arguments<'_>) -> Option<&'static str> {
    if is_read_only(arguments) {
        return Some("a read-only script needs no receipt; send it as it is");
    }
    let keys = arguments.get(2).and_then(integer).and_then(|count| usize::try_from(count).ok());
    if keys.is_none_or(|keys| keys > arguments.len().saturating_sub(3)) {
        return Some("its number of keys does not fit its arguments");
    }
    let source = match uppercase(arguments.get(0)?, &mut [0; 48]) {
        b"EVAL" => arguments.get(1)?,
        b"EVALSHA" => return None,
        _ => return Some("a script cannot call a function"),
    };
    if source.starts_with(b"#!") && !source.contains(&b'\n') {
        return Some("its shebang has no line end");
    }
    let is_harmless = |flag: &[u8]| {
        matches!(flag, b"flags" | b"allow-oom" | b"allow-stale" | b"allow-cross-slot-keys")
    };
    if flags(source)
        .is_some_and(|mut flags| flags.next() != Some(b"lua") || !flags.all(is_harmless))
    {
        return Some("its shebang has a flag that only the server can enforce");
    }
    let uses = |word: &[u8]| memchr::memmem::find(source, word).is_some();
    (uses(b".setresp") || uses(b".set_repl"))
        .then_some("it changes the protocol or the replication of the script around it")
}
