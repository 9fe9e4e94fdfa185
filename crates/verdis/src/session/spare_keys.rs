//! The session keys that no connection is using. Others borrow them, so that the number of keys follows
//! the connections that are open at once. On a Cluster, it follows those that write to a slot at once.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::Session;
use super::key::SessionKey;
use crate::connection::lock;
use crate::process::PerProcess;

/// Between pipelines, a connection to a whole Cluster lends its keys once it has more than this.
const KEPT_KEYS: usize = 16;

/// `None` for a connection that has not logged in by itself. Users can have different rights to a key.
pub(super) type User = Option<Arc<[u8]>>;

/// By user, database and slot, with the key that was returned last at the end.
type Keys = HashMap<(User, (i64, u16)), Vec<SessionKey>>;

/// A forked child starts with none, or it would give out the same call numbers as its parent.
pub(crate) struct SpareKeys(PerProcess<Mutex<Keys>>);

impl SpareKeys {
    fn keys(&self) -> &Mutex<Keys> {
        self.0.get(&Mutex::default)
    }

    /// No call of `key` may be on its way.
    pub(super) fn give(&self, user: &User, key: SessionKey) {
        if key.is_of_this_process() {
            lock(self.keys()).entry((user.clone(), key.place())).or_default().push(key);
        }
    }

    pub(super) fn take(&self, user: &User, place: (i64, u16), now: Instant) -> Option<SessionKey> {
        let mut all = lock(self.keys());
        let keys = all.get_mut(&(user.clone(), place))?;
        keys.retain(|key| !key.is_old(now));
        keys.pop()
    }

    /// One key has turned out to be gone, so the others most likely are too.
    pub(super) fn clear(&self) {
        lock(self.keys()).clear();
    }
}

impl<T> Session<T> {
    /// Lets other sessions have the keys that no call is using.
    pub(super) fn release_keys(&mut self) {
        for (_, mut key) in self.keys.extract_if(|_, key| !key.has_calls_on_their_way()) {
            // A borrowed key that was never checked has none of this caller's writes.
            if key.is_checked {
                self.wait.add(key.last_applied());
            }
            key.is_checked = false;
            self.rules.spare_keys.give(&self.user, key);
        }
    }

    /// A key that is lent needs no check, any more than one that its connection has kept.
    pub(super) fn lend_keys(&mut self) {
        if !self.rules.hides_cluster || self.keys.len() <= KEPT_KEYS || !self.is_idle() {
            return;
        }
        self.wait.keys_lent();
        for (_, key) in std::mem::take(&mut self.keys) {
            self.rules.spare_keys.give(&self.user, key);
        }
    }
}

impl Default for SpareKeys {
    fn default() -> Self {
        Self(PerProcess::new(Mutex::default()))
    }
}

impl fmt::Debug for SpareKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SpareKeys")
    }
}
