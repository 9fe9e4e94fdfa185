//! What may have been taken for a caller who has gone.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Held, Pop, Take, Taken};
use crate::resp::Reply;
use crate::session::key::Mark;
use crate::session::queued::PlaceInCall;
use crate::session::script_answer::SessionAnswer;
use crate::session::shape;

/// An element to return to the end that it came from. Any connection with the same login and database can
/// [do that](crate::session::Conversation::put_back), as often as it takes.
#[derive(Clone, Debug)]
pub struct PutBack {
    pub(in crate::session) pop: Pop,
    pub(in crate::session) database: i64,
    pub(in crate::session) slot: u16,
    pub(in crate::session) held_key: Bytes,
    pub(in crate::session) held: Option<Held>,
    /// A take that had no reply. It must be settled first.
    pub(in crate::session) call: Option<PlaceInCall>,
    pub(in crate::session) taken: Option<Taken>,
    /// The server has shown that it still has that take, on the connection that followed this many cuts.
    pub(in crate::session) checked_on: Option<u64>,
    /// A name that nothing else uses, under which the server notes that `taken` is back.
    pub(in crate::session) note_key: Bytes,
    /// From then on, the server may have forgotten the take.
    pub(in crate::session) expires: Instant,
}

impl PutBack {
    /// The database that it must be done in.
    #[must_use]
    pub fn database(&self) -> i64 {
        self.database
    }

    /// Takes the server's word on the take. False if it cannot tell what that has done.
    pub(in crate::session) fn settle(&mut self, answer: &[u8]) -> bool {
        let Some(PlaceInCall { call, offset }) = self.call.take() else { return false };
        match SessionAnswer::parse(Reply::new(answer)) {
            SessionAnswer::Applied { mut replies, .. } => {
                let Some(reply) = replies.nth(offset).and_then(shape::script_result) else {
                    return false;
                };
                if let Some(take) = Take::parse(&Bytes::copy_from_slice(reply), &self.pop) {
                    self.taken = take.taken.map(|taken| Taken { call: Some(call), ..taken });
                    self.held = None;
                }
                true
            }
            SessionAnswer::Gap(_) => true,
            _ => false,
        }
    }

    /// The take to ask the server about first. If a failover or restart has undone it, its element is
    /// back already.
    pub(in crate::session) fn take_to_check(&self) -> Option<&Mark> {
        self.taken.as_ref().filter(|_| self.checked_on.is_none())?.call.as_ref()
    }

    pub(in crate::session) fn checked(&mut self, answer: &[u8], cuts: u64, now: Instant) {
        let reply = Reply::new(answer);
        let is_undone = match SessionAnswer::parse(reply) {
            SessionAnswer::Gap(_) => true,
            // A server that started empty lacks the element too, so that goes back.
            SessionAnswer::Gone(Some(server)) if server.started_empty => false,
            // Unless the key was evicted or has expired, the server has gone back to before it was made.
            SessionAnswer::Gone(_) => {
                SessionAnswer::rules_out_eviction(reply)
                    && self.take_to_check().is_some_and(|call| now < call.expires)
            }
            _ => false,
        };
        if is_undone || self.take_to_check().is_some_and(Mark::is_lost) {
            self.taken = None;
        }
        self.checked_on = Some(cuts);
    }

    /// The command that does it, if anything is left to do.
    pub(in crate::session) fn command(&self, lifetime: Duration) -> Option<Bytes> {
        let key = if self.taken.is_some() { &self.note_key } else { &self.held_key };
        let is_needed = (self.taken.is_some() || self.held.is_some()) && !self.pop.is_on_streams();
        is_needed
            .then(|| self.pop.put_back((key, self.held.as_ref()), self.taken.as_ref(), lifetime))
    }
}
