//! Users' scripts: which ones can run inside Verdis's own, and the sources that a client has seen.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::resp::{Arguments, encode_header, encode_string, integer, uppercase};

/// Past this, the oldest sources are forgotten.
const MAX_SOURCE_BYTES: usize = 16 << 20;
/// What a source costs besides its text.
const ENTRY_BYTES: usize = 256;

/// The sources of scripts, by their SHA-1.
#[derive(Debug, Default)]
pub(crate) struct Scripts {
    sources: HashMap<Vec<u8>, Arc<[u8]>>,
    oldest_first: VecDeque<Vec<u8>>,
    bytes: usize,
}

impl Scripts {
    /// Learns from a command. If it runs a known script, returns it encoded as `EVAL` with the source.
    pub(crate) fn resolve(&mut self, mut arguments: Arguments<'_>) -> Option<Vec<u8>> {
        let (name, word) = (arguments.next()?, arguments.next()?);
        let source = match uppercase(name, &mut [0; 48]) {
            b"EVAL" => {
                self.learn(word);
                word
            }
            b"EVALSHA" => self.sources.get(&word.to_ascii_lowercase())?,
            b"SCRIPT" if word.eq_ignore_ascii_case(b"LOAD") => {
                self.learn(arguments.next()?);
                return None;
            }
            b"SCRIPT" if word.eq_ignore_ascii_case(b"FLUSH") => {
                *self = Self::default();
                return None;
            }
            _ => return None,
        };
        Some(with_source(b"EVAL", source, &arguments))
    }

    /// An EVALSHA_RO of a known script, encoded as `EVAL_RO` with the source.
    pub(crate) fn resolve_read_only(&self, mut arguments: Arguments<'_>) -> Option<Vec<u8>> {
        arguments.next().filter(|name| name.eq_ignore_ascii_case(b"EVALSHA_RO"))?;
        let source = self.sources.get(&arguments.next()?.to_ascii_lowercase())?;
        Some(with_source(b"EVAL_RO", source, &arguments))
    }

    pub(crate) fn learn(&mut self, source: &[u8]) {
        let Ok(text) = str::from_utf8(source) else { return };
        let sha = redis::Script::new(text).get_hash().as_bytes().to_vec();
        if self.sources.contains_key(&sha) {
            return;
        }
        self.sources.insert(sha.clone(), source.into());
        self.oldest_first.push_back(sha);
        self.bytes += source.len() + ENTRY_BYTES;
        while self.bytes > MAX_SOURCE_BYTES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.bytes -= self.sources.remove(&oldest).map_or(0, |old| old.len() + ENTRY_BYTES);
        }
    }
}

fn with_source(name: &[u8], source: &[u8], rest: &Arguments<'_>) -> Vec<u8> {
    let mut command = Vec::new();
    encode_header(&mut command, b'*', rest.len() + 2);
    encode_string(&mut command, name);
    encode_string(&mut command, source);
    command.extend_from_slice(rest.encoded());
    command
}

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
