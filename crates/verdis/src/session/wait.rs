//! Keeps WAIT and WAITAOF from vouching for writes that the server no longer has.
//!
//! The server counts only what the same connection wrote. So after a reconnect, each session key that
//! earlier connections wrote with is checked before a WAIT. If writes are gone, the count is 0.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use super::key::{Mark, SessionKey};
use crate::resp::Reply;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Loss {
    #[default]
    None,
    /// Confirmed writes are gone, or may be.
    Untold,
    /// A WAIT has answered 0 for them. It counts again once the caller has written anew.
    Told,
}

#[derive(Debug, Default)]
pub(super) struct WaitGuard {
    /// By key, the last call that another connection applied, and whether this one has found it since.
    earlier_calls: HashMap<Arc<[u8]>, (Mark, bool)>,
    /// Since the connection was made, a call has applied.
    has_calls: bool,
    /// Since the last WAIT, a write has run outside a call. Nothing can tell whether another server has it.
    has_unguarded_writes: bool,
    /// A check for the WAIT that is on its way was refused.
    has_refused_check: bool,
    loss: Loss,
    /// The caller has sent a WAIT. Writes on another connection would each need a check before it.
    pub(super) is_used: bool,
}

impl WaitGuard {
    /// The connection is gone. `marks` are the last calls of the session's keys.
    pub(super) fn connection_lost(&mut self, marks: impl Iterator<Item = Mark>, now: Instant) {
        self.has_refused_check = false;
        if std::mem::take(&mut self.has_unguarded_writes) {
            self.writes_lost();
        }
        self.earlier_calls.values_mut().for_each(|(_, is_checked)| *is_checked = false);
        if std::mem::take(&mut self.has_calls) {
            marks.for_each(|mark| self.add(mark));
            self.forget_expired(now);
        }
    }

    /// The next WAIT must cover this call too.
    pub(super) fn add(&mut self, mark: Mark) {
        if mark.number > 0 {
            let replaced = self.earlier_calls.insert(mark.key().clone(), (mark, false));
            self.note_if_lost(replaced);
        }
    }

    /// A call has applied on the connection of the shared calls.
    pub(super) fn add_shared(&mut self, mark: Mark) {
        let opened = mark.opened();
        self.add(mark);
        if self.earlier_calls.len() > 16 {
            self.forget_expired(opened);
        }
    }

    /// Another user of the key may have seen the loss, and written on.
    fn note_if_lost(&mut self, earlier: Option<(Mark, bool)>) {
        if earlier.is_some_and(|(mark, _)| mark.is_lost()) {
            self.writes_lost();
        }
    }

    /// The last calls that other connections have applied for this caller.
    pub(super) fn earlier_calls(&self) -> impl Iterator<Item = &Mark> {
        self.earlier_calls.values().map(|(mark, _)| mark)
    }

    pub(super) fn forget_expired(&mut self, now: Instant) {
        self.earlier_calls.retain(|_, (mark, _)| now < mark.expires);
    }

    /// A call with this key has applied. Unless that was `earlier`, this connection wrote it.
    pub(super) fn call_applied(&mut self, key: &SessionKey, is_earlier: bool) {
        self.has_calls = true;
        if is_earlier {
            self.add(key.last_applied());
        } else if !self.earlier_calls.is_empty() {
            let earlier = self.earlier_calls.remove(key.name());
            self.note_if_lost(earlier);
        }
    }

    pub(super) fn caller_wrote(&mut self, is_guarded: bool) {
        self.has_unguarded_writes |= !is_guarded;
        if self.loss == Loss::Told {
            self.loss = Loss::None;
        }
    }

    /// The keys are with other sessions, so their calls cannot be checked after a cut.
    pub(super) fn keys_lent(&mut self) {
        self.has_unguarded_writes |= self.has_calls;
    }

    pub(super) fn writes_lost(&mut self) {
        self.loss = Loss::Untold;
    }

    /// A key is gone. That shows a change of master only if this connection has not used it.
    pub(super) fn key_gone(&mut self, key: &[u8]) {
        if self.earlier_calls.remove(key).is_some_and(|(_, is_checked)| !is_checked) {
            self.writes_lost();
        }
    }

    /// The caller has flushed the keys itself.
    pub(super) fn forget_keys(&mut self) {
        self.earlier_calls.clear();
    }

    pub(super) fn to_check(&self, now: Instant) -> Vec<Mark> {
        let unchecked = self
            .earlier_calls
            .values()
            .filter(|(mark, is_checked)| !is_checked && now < mark.expires);
        unchecked.map(|(mark, _)| mark.clone()).collect()
    }

    /// The server has the call. The next server must be asked again.
    pub(super) fn found(&mut self, key: &[u8]) {
        if let Some((_, is_checked)) = self.earlier_calls.get_mut(key) {
            *is_checked = true;
        }
    }

    /// No later WAIT is about this call.
    pub(super) fn forget(&mut self, key: &[u8]) {
        self.earlier_calls.remove(key);
        // What is left of its key must be checked after the next cut.
        self.has_calls = true;
    }

    pub(super) fn check_refused(&mut self) {
        self.has_refused_check = true;
    }

    /// The reply to give for the server's reply to WAIT or WAITAOF.
    pub(super) fn judge<'a>(&mut self, reply: Reply<'a>) -> &'a [u8] {
        let has_refused_check = std::mem::take(&mut self.has_refused_check);
        if reply.as_error().is_some() {
            return reply.raw();
        }
        if self.loss == Loss::None && !has_refused_check {
            self.has_unguarded_writes &= reply.as_int().unwrap_or(0) == 0;
            return reply.raw();
        }
        if self.loss == Loss::Untold {
            self.loss = Loss::Told;
        }
        if reply.is_array() { b"*2\r\n:0\r\n:0\r\n" } else { b":0\r\n" }
    }
}
