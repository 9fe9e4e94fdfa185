//! The session keys of connections that have ended. New connections borrow them, so that the number of keys
//! follows the connections that are open at once.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::key::SessionKey;
use crate::connection::lock;
use crate::process::PerProcess;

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
    pub(super) fn give(&self, user: &User, mut key: SessionKey) {
        if key.is_of_this_process() {
            key.is_checked = false;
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
