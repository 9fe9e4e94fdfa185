//! Writes the next request, and what must come before it.

use std::time::Instant;

use super::item::SendMode;
use super::key::SessionKey;
use super::queue::Session;
use super::queued::{ExpectedReply, RequestForm, Sent, WatchState};
use crate::connection::Request;
use crate::verdict::Refusal;

/// How many items are looked at for the keys that they will need.
const MAX_KEYS_AT_ONCE: usize = 1024;

impl<T> Session<T> {
    /// Gives the next request its number, if it is a call. False if that must wait, as for its key.
    pub(super) fn identify(&mut self, now: Instant, request: &mut Request) -> bool {
        let queued = &mut self.requests[self.sent.requests];
        let RequestForm::Call(call @ None) = &mut queued.form else { return true };
        let place = (self.dialect.database, self.items[self.sent.items].slot);
        if let Some(key) = self.keys.get_mut(&place).filter(|key| !key.is_old(now)) {
            let items = self.items.range(self.sent.items..).take(queued.items);
            *call = key.new_call(items.filter(|item| !item.is_read_in_call).count() as u64);
            return call.is_some();
        }
        self.open_keys(now, request);
        false
    }

    /// Opens the keys that the next items lack. A call waits for that: were it to make its own key, a
    /// resend could not tell a key that was lost from one that was never made.
    fn open_keys(&mut self, now: Instant, request: &mut Request) {
        if !self.due.is_empty() {
            return;
        }
        let is_asking = self.is_asking(0);
        let next = self.items.iter().take(if is_asking { 1 } else { MAX_KEYS_AT_ONCE });
        let mut slots: Vec<_> = next
            .take_while(|item| item.way != SendMode::State)
            .filter(|item| item.way == SendMode::Guarded)
            .map(|item| item.slot)
            .collect();
        // The first slot's answer comes first, since a refusal of it concerns the first item.
        let first = slots[0];
        slots.sort_unstable_by_key(|&slot| (slot != first, slot));
        slots.dedup();
        self.keys.retain(|_, key| !key.is_old(now));
        for slot in slots {
            let place = (self.dialect.database, slot);
            if !self.keys.contains_key(&place) {
                self.ask_if(is_asking, request);
                self.next_id = self.next_id.wrapping_add(1);
                let given_up = self.given_up.get(&place);
                let key =
                    SessionKey::open(&self.rules, self.next_id, place, given_up, now, request);
                self.due.push_back(ExpectedReply::Open(slot, Box::new(key)));
            }
        }
    }

    fn is_asking(&self, item: usize) -> bool {
        self.items[item].is_asking || matches!(self.detour, Some(Refusal::Ask(_)))
    }

    fn ask_if(&mut self, is_asking: bool, request: &mut Request) {
        // The driver has already acted on the redirect, so forget it. Keep an ASK until its request has
        // ended, since each request for that request needs ASKING.
        self.detour.take_if(|refusal| !matches!(refusal, Refusal::Ask(_)));
        if is_asking {
            request.push(["ASKING"]);
            self.due.push_back(ExpectedReply::Aside);
        }
    }

    /// Writes the commands that prepare the server for the next request.
    fn prepare(&mut self, now: Instant, request: &mut Request) {
        let (item, is_asking) = (&self.items[self.sent.items], self.is_asking(self.sent.items));
        if item.is_wait {
            for mark in self.wait.to_check(now) {
                mark.check(self.dialect, request);
                self.due.push_back(ExpectedReply::Check(Box::new(mark)));
            }
        }
        let before = request.commands;
        let is_call = matches!(self.requests[self.sent.requests].form, RequestForm::Call(_));
        let key = self.keys.get(&(self.dialect.database, item.slot)).filter(|_| is_call);
        if let Some(gate) = key.and_then(SessionKey::gate) {
            if is_asking {
                request.push(["ASKING"]);
            }
            request.push(gate);
        }
        if let Some(is_cached) = item.caching {
            request.push(["CLIENT", "CACHING", if is_cached { "YES" } else { "NO" }]);
        }
        self.due.extend((before..request.commands).map(|_| ExpectedReply::Aside));
        self.ask_if(is_asking, request);
    }

    pub(super) fn encode(&mut self, now: Instant, request: &mut Request) {
        self.prepare(now, request);
        let Sent { requests: place, items: first } = self.sent;
        let (queued, commands) = (&mut self.requests[place], request.commands);
        let range = first..first + queued.items;
        self.items.range_mut(range.clone()).for_each(|item| item.attempts += 1);
        let item = &self.items[first];
        self.counts.resent +=
            u64::from(item.attempts > 1 && queued.is_in_doubt) * queued.items as u64;
        // A commit whose WATCH is lost may only be looked up or blocked, and must not run.
        let is_fence = item.is_watched && self.watch != WatchState::Held;
        let is_wrapped = match queued.form {
            RequestForm::Bare => item.block.is_some(),
            RequestForm::Call(_) => item.is_watched && !is_fence,
        };
        if is_wrapped {
            request.push(["MULTI"]);
        }
        match (&mut queued.form, self.keys.get_mut(&(self.dialect.database, item.slot))) {
            (RequestForm::Call(Some(call)), Some(key)) => {
                // A commit cannot be sent again after NOSCRIPT.
                self.dialect.is_script_loaded &= !(is_wrapped && self.shows_lost_watch);
                let is_empty = is_fence || call.looks;
                let items = self.items.range(range.clone()).filter(|_| !is_empty);
                key.encode(call, items, (&self.rules, self.dialect), now, request);
                self.dialect.is_script_loaded = true;
            }
            _ => {
                debug_assert!(matches!(queued.form, RequestForm::Bare), "a call's key outlives it");
                // A script that has run only inside calls is not in the server's cache.
                let uses_calls = self.rules.guards_writes && !self.is_unguarded;
                let needs_sources = uses_calls && (item.may_write() || item.block.is_some());
                let wire = item.with_sources.as_ref().filter(|_| needs_sources);
                request.push_encoded(wire.unwrap_or(&item.wire), item.block.unwrap_or(1));
                request.block_time = request.block_time.saturating_add(item.block_time);
            }
        }
        if is_wrapped {
            request.push(["EXEC"]);
        }
        let is_commit = is_wrapped && matches!(queued.form, RequestForm::Call(_));
        self.due
            .push_back(ExpectedReply::Request { frames: request.commands - commands, is_commit });
        self.sent = Sent { requests: place + 1, items: range.end };
    }
}
