//! What a second run of a user's script would do, as far as its source shows.

use super::repeat::{Repeat, sets_lifetime};
use crate::connection::{Request, lock};
use crate::resp::Arguments;
use crate::session::Rules;
use crate::session::item::writes_data;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ScriptKind {
    /// It only reads and renews lifetimes, as a lock's heartbeat does, or overwrites without reading.
    Harmless,
    /// It tests for a key and sets a lifetime, so its reply may grant a lock.
    MayLock,
    Other,
}

impl ScriptKind {
    /// `command` is an EVAL, EVALSHA or FCALL.
    pub(super) fn of(command: &Arguments<'_>, rules: &Rules) -> Self {
        let Some(eval) = lock(&rules.scripts).resolve(command.clone()) else { return Self::Other };
        let source = Arguments::new(&eval).get(1).unwrap_or_default().to_ascii_uppercase();
        let has = |word: &[u8]| memchr::memmem::find(&source, word).is_some();
        let has_lifetime =
            has(b"EXPIRE") || has(b"'PX'") || has(b"\"PX\"") || has(b"'EX'") || has(b"\"EX\"");
        let tests_key = has(b"EXISTS") || has(b"NX'") || has(b"NX\"");
        match called_names(&source) {
            Some(names) if is_harmless(&names, rules) => Self::Harmless,
            _ if has_lifetime && tests_key => Self::MayLock,
            _ => Self::Other,
        }
    }
}

fn is_harmless(names: &[&[u8]], rules: &Rules) -> bool {
    let (mut reads, mut overwrites) = (false, false);
    for &name in names {
        let wire = Request::of([name]).wire;
        let command = Arguments::new(&wire);
        match Repeat::of_command(&command, rules) {
            _ if sets_lifetime(&command) => {}
            _ if !writes_data(&command, rules) => reads = true,
            // Without their arguments, these cannot be told from an increment or a read.
            _ if matches!(name, b"ZADD" | b"GETSET") => return false,
            Repeat::Overwrites | Repeat::Locks => overwrites = true,
            _ => return false,
        }
    }
    // What it reads can go into what it writes, as in a counter made of GET and SET.
    !(reads && overwrites)
}

/// The commands that an upper-case source calls. `None` unless each call spells out its command.
fn called_names(source: &[u8]) -> Option<Vec<&[u8]>> {
    let mut names = Vec::new();
    for start in memchr::memmem::find_iter(source, b"CALL") {
        let rest = source[start + 4..].trim_ascii_start().strip_prefix(b"(")?.trim_ascii_start();
        let (quote, rest) = rest.split_first().filter(|(quote, _)| b"'\"".contains(quote))?;
        let (name, rest) = rest.split_at(memchr::memchr(*quote, rest)?);
        rest[1..].trim_ascii_start().first().filter(|next| b",)".contains(next))?;
        names.push(name);
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_script_that_plainly_does_no_harm_runs_again() {
        for (source, kind) in [
            ("return redis.call('get', KEYS[1])", ScriptKind::Harmless),
            (
                "if redis.call('get', k) == t then redis.pcall( \"pexpire\", k, 5) end",
                ScriptKind::Harmless,
            ),
            ("redis.call('SET', k, v) redis.call('SADD', s, v)", ScriptKind::Harmless),
            ("redis.call('SET', k, redis.call('GET', k) + 1)", ScriptKind::Other),
            ("redis.call('INCR', k) redis.call('EXPIRE', k, 5)", ScriptKind::Other),
            ("local run = redis.call run('INCR', k)", ScriptKind::Other),
            ("redis.call(ARGV[1], k)", ScriptKind::Other),
            ("redis.call('GET' .. 'DEL', k)", ScriptKind::Other),
            ("redis.call('", ScriptKind::Other),
            (
                "if redis.call('set', k, 1, 'nx', 'px', 5) then redis.call('incr', f) end",
                ScriptKind::MayLock,
            ),
        ] {
            let eval = Request::of(["EVAL", source, "0"]).wire;
            assert_eq!(ScriptKind::of(&Arguments::new(&eval), &Rules::default()), kind, "{source}");
        }
    }
}
