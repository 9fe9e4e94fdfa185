//! Keeps a session's keys out of what its caller lists and is told about.

use super::Rules;
use crate::resp::{Arguments, Reply, encode_header};

impl Rules {
    fn is_own_key(&self, key: Reply<'_>) -> bool {
        key.as_bytes().is_some_and(|name| self.is_own_name(name))
    }

    fn is_own_name(&self, name: &[u8]) -> bool {
        // Under a prefix such as `app:`, they could not be told from the application's own session keys.
        if !self.prefix.contains("verdis") {
            return false;
        }
        let rest = name.strip_prefix(self.prefix.as_bytes()).unwrap_or_default();
        match (rest.strip_prefix(b"session:"), rest.strip_prefix(b"expiry:")) {
            (Some(tagged), _) => {
                let id = without_slot_tag(tagged);
                let id = id.strip_prefix(b"held:").unwrap_or(id);
                id.len() == 32 && id.iter().all(u8::is_ascii_hexdigit)
            }
            (_, Some(tagged)) => without_slot_tag(tagged).is_empty(),
            _ => false,
        }
    }

    /// `reply` without them, if it is an aggregate whose last element lists some.
    fn without_last_keys(&self, reply: Reply<'_>) -> Option<Vec<u8>> {
        let keys = reply.elements().last()?;
        let rest = self.without_keys(keys)?;
        Some([&reply.raw()[..keys.offset_in(reply.raw())], &rest].concat())
    }

    fn without_keys(&self, keys: Reply<'_>) -> Option<Vec<u8>> {
        keys.elements().find(|&key| self.is_own_key(key))?;
        let others = keys.elements().filter(|&key| !self.is_own_key(key));
        let mut out = Vec::new();
        encode_header(&mut out, b'*', others.clone().count());
        others.for_each(|key| out.extend_from_slice(key.raw()));
        Some(out)
    }

    /// The reply to KEYS or SCAN without them, if it has any. A pattern that starts with their prefix shows them.
    pub(super) fn hide_in_listing(&self, command: Arguments<'_>, reply: &[u8]) -> Option<Vec<u8>> {
        let is_asked_for = |word: &[u8]| word.starts_with(self.prefix.as_bytes());
        if !lists_keys(&command) || command.clone().any(is_asked_for) {
            return None;
        }
        let reply = Reply::new(reply);
        match command.get(0)?.eq_ignore_ascii_case(b"KEYS") {
            true => self.without_keys(reply),
            false => self.without_last_keys(reply),
        }
    }

    /// An invalidation or a keyspace event without them, if it has any. It is empty if nothing else is left.
    #[must_use]
    pub fn hide_in_push(&self, push: &[u8]) -> Option<Vec<u8>> {
        let push = Reply::new(push);
        let mut parts = push.elements();
        let channel = match parts.next()?.as_bytes()? {
            b"invalidate" => b"__redis__:invalidate",
            b"message" => parts.next()?.as_bytes()?,
            b"pmessage" => parts.nth(1)?.as_bytes()?,
            _ => return None,
        };
        let subject = parts.next()?;
        if channel == b"__redis__:invalidate" {
            let rest = self.without_last_keys(push)?;
            let is_empty = subject.elements().all(|key| self.is_own_key(key));
            return Some(if is_empty { Vec::new() } else { rest });
        }
        let is_own = match channel.strip_prefix(b"__keyspace@") {
            Some(rest) => self.is_own_name(rest.splitn(2, |&byte| byte == b':').nth(1)?),
            None => channel.starts_with(b"__keyevent@") && self.is_own_key(subject),
        };
        is_own.then(Vec::new)
    }
}

fn without_slot_tag(name: &[u8]) -> &[u8] {
    let end = memchr::memmem::find(name, b"}:").filter(|_| name.starts_with(b"{"));
    end.map_or(name, |end| &name[end + 2..])
}

pub(super) fn lists_keys(command: &Arguments<'_>) -> bool {
    let name = command.get(0).unwrap_or_default();
    name.eq_ignore_ascii_case(b"KEYS") || name.eq_ignore_ascii_case(b"SCAN")
}
