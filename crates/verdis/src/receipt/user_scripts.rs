//! The users' scripts that a client has seen. A script cannot call another, so Verdis needs their sources.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use foldhash::{HashMap, HashSet};

use super::Script;
use crate::resp::{Arguments, encode_header, encode_string, uppercase};

/// Past this, the oldest sources are forgotten.
const MAX_SOURCE_BYTES: usize = 16 << 20;
/// What a source costs besides its text.
const ENTRY_BYTES: usize = 256;
/// A program that makes up new scripts all the time must not fill the server's script cache through Verdis.
const MAX_CACHED_SCRIPTS: usize = 200;
const MAX_MISSING_DIGESTS: usize = 10_000;

/// One of Verdis's scripts that can run a user's.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Host {
    Session,
    Receipts,
}

#[derive(Debug)]
pub(crate) struct UserScript {
    pub(crate) digest: String,
    pub(crate) source: Arc<str>,
    /// It names PUBLISH, or calls a command that it does not name. The server does not count that as a write.
    pub(crate) may_publish: bool,
    /// By [`Host`].
    wrappers: [OnceLock<Script>; 2],
}

impl UserScript {
    /// `host` with this script pasted in, so that the server compiles it only once.
    pub(crate) fn wrapper(&self, kind: Host, host: &Script) -> &Script {
        self.wrappers[kind as usize].get_or_init(|| host.around(self))
    }

    /// If not, no server can have that wrapper from this client.
    pub(crate) fn has_wrapper(&self, kind: Host) -> bool {
        self.wrappers[kind as usize].get().is_some()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Scripts {
    by_digest: HashMap<Vec<u8>, Arc<UserScript>>,
    by_source: HashMap<Arc<[u8]>, Arc<UserScript>>,
    oldest_first: VecDeque<Arc<UserScript>>,
    bytes: usize,
    /// The digests of those that a server has compiled.
    compiled: HashSet<String>,
    /// Digests whose source has been asked for.
    missing: HashSet<Vec<u8>>,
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
            b"EVALSHA" => self.named(word)?.source.as_bytes(),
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
        let script = self.named(arguments.next()?)?;
        Some(with_source(b"EVAL_RO", script.source.as_bytes(), &arguments))
    }

    pub(crate) fn named(&self, digest: &[u8]) -> Option<&Arc<UserScript>> {
        self.by_digest.get(&digest.to_ascii_lowercase())
    }

    /// The script that an `EVAL` runs.
    pub(crate) fn of(&self, eval: &Arguments<'_>) -> Option<&Arc<UserScript>> {
        eval.get(0).filter(|name| *name == b"EVAL")?;
        self.by_source.get(eval.get(1)?)
    }

    /// Whether it may be pasted into another script. A text that does not compile by itself could break
    /// out of its place there.
    pub(crate) fn can_paste(&self, script: &UserScript) -> bool {
        self.compiled.contains(&script.digest)
    }

    /// Whether the server may be made to keep one more script for good.
    pub(crate) fn has_room(&self) -> bool {
        self.compiled.len() < MAX_CACHED_SCRIPTS
    }

    /// This `EVAL` has run inside one of Verdis's scripts, and given no error.
    pub(crate) fn note_success(&mut self, eval: &Arguments<'_>) {
        let new = self.of(eval).filter(|script| self.has_room() && !self.can_paste(script));
        self.compiled.extend(new.map(|script| script.digest.clone()));
    }

    pub(crate) fn is_missing(&self, digest: &[u8]) -> bool {
        self.missing.contains(&digest.to_ascii_lowercase())
    }

    /// True only the first time that a digest is given.
    pub(crate) fn note_missing(&mut self, digest: &[u8]) -> bool {
        self.missing.len() < MAX_MISSING_DIGESTS && self.missing.insert(digest.to_ascii_lowercase())
    }

    pub(crate) fn learn(&mut self, source: &[u8]) {
        if self.by_source.contains_key(source) {
            return;
        }
        let Ok(text) = str::from_utf8(source) else { return };
        let script = Arc::new(UserScript {
            digest: redis::Script::new(text).get_hash().to_owned(),
            source: text.into(),
            may_publish: may_publish(&text.to_ascii_lowercase()),
            wrappers: Default::default(),
        });
        self.by_digest.insert(script.digest.clone().into(), script.clone());
        self.by_source.insert(script.source.clone().into(), script.clone());
        self.missing.remove(script.digest.as_bytes());
        self.oldest_first.push_back(script);
        self.bytes += source.len() + ENTRY_BYTES;
        while self.bytes > MAX_SOURCE_BYTES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_digest.remove(oldest.digest.as_bytes());
            self.by_source.remove(oldest.source.as_bytes());
            self.compiled.remove(&oldest.digest);
            self.bytes -= oldest.source.len() + ENTRY_BYTES;
        }
    }
}

fn may_publish(source: &str) -> bool {
    let is_unnamed = |(start, word): (usize, &str)| {
        let before = &source[..start];
        let is_luas_own = before.ends_with('p') && !before.ends_with(".p");
        !is_luas_own && !source[start + word.len()..].trim_start().starts_with(['\'', '"'])
    };
    source.contains("publish") || source.match_indices("call(").any(is_unnamed)
}

fn with_source(name: &[u8], source: &[u8], rest: &Arguments<'_>) -> Vec<u8> {
    let mut command = Vec::with_capacity(source.len() + rest.encoded().len() + 64);
    encode_header(&mut command, b'*', rest.len() + 2);
    encode_string(&mut command, name);
    encode_string(&mut command, source);
    command.extend_from_slice(rest.encoded());
    command
}
