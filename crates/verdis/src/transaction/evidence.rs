//! What can be shown about a conflict. EXEC's nil names nobody, so each claim has its evidence.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use crate::connection::Delivery;
use crate::receipt::AuditRecord;
use crate::resp::Reply;

/// What shows that a key was touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Touch {
    /// The server invalidated it between WATCH and EXEC, through client tracking. That ignores
    /// databases, so a write to the same name in another one looks the same.
    Invalidated,
    /// Its time to live ran out between WATCH and EXEC, it was not invalidated before, and it is gone.
    Expired,
    /// A database was flushed, and the key existed.
    Flushed,
    /// It was the only watched key.
    OnlyKey,
}

/// A watched key that broke the transaction. `Debug` does not show its name.
#[derive(Clone, PartialEq, Eq)]
pub struct TouchedKey {
    key: Vec<u8>,
    touch: Touch,
}

impl TouchedKey {
    /// The key's name.
    #[must_use]
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// What shows that it was touched.
    #[must_use]
    pub fn touch(&self) -> Touch {
        self.touch
    }
}

redacted_debug!(TouchedKey, touch);

/// What is known of one conflict. Most of it needs [`Transaction::explain`].
///
/// `Display` says who may have caused it, and names no keys.
///
/// [`Transaction::explain`]: crate::Transaction::explain
#[derive(Clone, Debug, Default)]
pub struct Conflict {
    keys: Vec<TouchedKey>,
    writers: Vec<AuditRecord>,
}

impl Conflict {
    /// The watched keys that are known to have been touched. Empty if that cannot be shown, as after
    /// SWAPDB or where client tracking is denied.
    #[must_use]
    pub fn keys(&self) -> &[TouchedKey] {
        &self.keys
    }

    /// The audit records of watched keys from between WATCH and EXEC, up to 100 per key. They are
    /// candidates: a write that changed nothing leaves one too, and an unaudited writer leaves none.
    #[must_use]
    pub fn writers(&self) -> &[AuditRecord] {
        &self.writers
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.writers.is_empty() {
            return f.write_str("unattributed: an unaudited writer, expiry or eviction");
        }
        f.write_str("candidates from the audit trail:")?;
        for (index, writer) in self.writers.iter().enumerate() {
            let separator = if index == 0 { "" } else { "," };
            write!(f, "{separator} {} by {:?}", writer.command().escape_debug(), writer.actor())?;
            writer.op_id().map_or(Ok(()), |id| write!(f, " (op {id:?})"))?;
        }
        Ok(())
    }
}

/// What was seen of one watched key.
#[derive(Debug, Default)]
struct WatchedKey {
    existed: bool,
    /// It cannot have expired before this.
    expires: Option<Instant>,
    invalidated: Option<Instant>,
    is_gone: bool,
    /// The last audit record before the window. `None` if the trail cannot be read.
    trail_end: Option<Vec<u8>>,
    records: Vec<AuditRecord>,
}

#[derive(Debug, Default)]
pub(super) struct Evidence {
    keys: HashMap<Vec<u8>, WatchedKey>,
    saw_flush: bool,
}

impl Evidence {
    /// Takes the replies to `PTTL key` and `XREVRANGE trail`, which followed a WATCH sent at `sent`.
    pub(super) fn watch(
        &mut self,
        key: &[u8],
        sent: Instant,
        ttl: Option<Reply<'_>>,
        trail: Option<Reply<'_>>,
    ) {
        let ttl = ttl.and_then(Reply::as_int);
        let last = |trail: Reply<'_>| {
            trail.elements().next().and_then(entry_id).unwrap_or(b"0-0").to_vec()
        };
        let seen = WatchedKey {
            existed: ttl.is_some_and(|ttl| ttl != -2),
            // The server counts in whole milliseconds.
            expires: ttl.and_then(|ttl| {
                sent.checked_add(Duration::from_millis(u64::try_from(ttl).ok()?.saturating_sub(1)))
            }),
            trail_end: trail.filter(|trail| trail.is_array()).map(last),
            ..WatchedKey::default()
        };
        self.keys.insert(key.to_vec(), seen);
    }

    pub(super) fn trail_end(&self, key: &[u8]) -> Option<&[u8]> {
        self.keys.get(key)?.trail_end.as_deref()
    }

    /// Takes the pushes in `range` of the delivery's bytes, for the keys that are watched by then.
    pub(super) fn listen(&mut self, delivery: &Delivery, range: std::ops::Range<usize>) {
        for push in Reply::pushes_in(delivery.bytes.get(range).unwrap_or_default()) {
            let offset = push.offset_in(&delivery.bytes);
            let arrival = delivery
                .pushes
                .binary_search_by_key(&offset, |push| push.0)
                .map_or_else(|_| Instant::now(), |found| delivery.pushes[found].1);
            let mut parts = push.elements();
            let (Some(b"invalidate"), Some(keys)) =
                (parts.next().and_then(Reply::as_bytes), parts.next())
            else {
                continue;
            };
            self.saw_flush |= keys.is_nil();
            for key in keys.elements().filter_map(Reply::as_bytes) {
                if let Some(seen) = self.keys.get_mut(key) {
                    seen.invalidated.get_or_insert(arrival);
                }
            }
        }
    }

    /// Takes the reply to `PTTL key` from just before EXEC.
    pub(super) fn check(&mut self, key: &[u8], ttl: Option<Reply<'_>>) {
        if let Some(seen) = self.keys.get_mut(key) {
            seen.is_gone = ttl.and_then(Reply::as_int) == Some(-2);
        }
    }

    /// Takes the key's audit trail from its `trail_end` on, as read just behind EXEC.
    pub(super) fn read_trail(&mut self, key: &[u8], entries: Option<Reply<'_>>) {
        let (Some(seen), Some(entries)) = (self.keys.get_mut(key), entries) else { return };
        let new = entries.elements().filter(|entry| entry_id(*entry) != seen.trail_end.as_deref());
        let records = new.filter_map(|entry| AuditRecord::parse(key, entry).ok());
        seen.records = records.take(100).collect();
    }

    pub(super) fn conclude(mut self, watched: &[Vec<u8>]) -> Conflict {
        let mut conflict = Conflict::default();
        for key in watched {
            let seen = self.keys.remove(key).unwrap_or_default();
            let ran_out = seen.expires.is_some_and(|expires| seen.invalidated >= Some(expires));
            let touch = match seen.invalidated {
                Some(_) if ran_out && seen.is_gone && seen.records.is_empty() => {
                    Some(Touch::Expired)
                }
                Some(_) => Some(Touch::Invalidated),
                None if self.saw_flush && seen.existed && seen.is_gone => Some(Touch::Flushed),
                None => (watched.len() == 1).then_some(Touch::OnlyKey),
            };
            conflict.keys.extend(touch.map(|touch| TouchedKey { key: key.clone(), touch }));
            conflict.writers.extend(seen.records);
        }
        conflict
    }
}

fn entry_id(entry: Reply<'_>) -> Option<&[u8]> {
    entry.elements().next()?.as_bytes()
}
