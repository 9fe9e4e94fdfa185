//! Writes the next request, and what must come before it.

use std::time::Instant;

use super::item::{Item, SendMode, each_key};
use super::key::SessionKey;
use super::multi::KeyWatch;
use super::queue::Session;
use super::queued::{ExpectedReply, RequestForm, Sent, WatchState, Wrapping};
use crate::connection::Request;
use crate::resp::Arguments;
use crate::verdict::Refusal;

/// How many items are looked at for the keys that they will need.
const MAX_KEYS_AT_ONCE: usize = 1024;

impl<T> Session<T> {
    /// Gives the next request its number, if it is a call. False if that must wait, as for its key.
    pub(super) fn identify(&mut self, now: Instant, request: &mut Request) -> bool {
        let queued = &mut self.requests[self.sent.requests];
        let RequestForm::Call(call) = &mut queued.form else { return true };
        let item = &self.items[self.sent.items];
        let needs_watch = item.in_multi && !queued.is_in_doubt;
        if needs_watch && !self.has_own_connection {
            return false;
        }
        let key = self.keys.get_mut(&(self.dialect.database, item.slot));
        let Some(key) = key.filter(|key| call.is_some() || (key.is_checked && !key.is_old(now)))
        else {
            let was_waiting = self.is_waiting();
            self.open_keys(now, request);
            // All keys may have been lent by others, so that nothing needs to be asked.
            return !was_waiting && !self.is_waiting() && self.identify(now, request);
        };
        if needs_watch && !matches!(&self.key_watch, KeyWatch::On(name) if name == key.name()) {
            self.watch_key(request);
            return false;
        }
        if call.is_none() {
            let items = self.items.range(self.sent.items..).take(queued.items);
            *call = key.new_call(items.filter(|item| !item.is_read_in_call).count() as u64);
        }
        call.is_some()
    }

    /// Borrows or opens the keys that the next items lack. A call waits for that: were it to make its own key, a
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
            if !self.keys.contains_key(&place) && !self.given_up.contains_key(&place) {
                let spare = self.rules.spare_keys.take(&self.user, place, now);
                self.keys.extend(spare.map(|key| (place, key)));
            }
            match self.keys.get(&place) {
                Some(key) if key.is_checked => {}
                Some(_) => self.look(slot, is_asking, request),
                None => {
                    self.ask_if(is_asking, request);
                    self.next_id = self.next_id.wrapping_add(1);
                    let key = SessionKey::new(&self.rules, self.next_id, place, now);
                    let sends_script = std::mem::take(&mut self.dialect.sends_script);
                    key.open(self.given_up.get(&place), sends_script, request);
                    self.due.push_back(ExpectedReply::Open(slot, Box::new(key)));
                }
            }
        }
    }

    /// Asks whether the key of `slot` stands where it should.
    pub(super) fn look(&mut self, slot: u16, is_asking: bool, request: &mut Request) {
        self.ask_if(is_asking, request);
        if let Some(key) = self.keys.get(&(self.dialect.database, slot)) {
            key.look(std::mem::take(&mut self.dialect.sends_script), request);
            self.due.push_back(ExpectedReply::Look(slot));
        }
    }

    pub(super) fn unwatch(&mut self, request: &mut Request) {
        // An empty block ends the session's own WATCH also where the ACL denies UNWATCH.
        let is_own = std::mem::take(&mut self.key_watch) != KeyWatch::None;
        for word in if is_own { &["MULTI", "EXEC", "UNWATCH"][..] } else { &["UNWATCH"] } {
            request.push([word]);
            self.due.push_back(ExpectedReply::Aside);
        }
    }

    pub(super) fn is_asking(&self, item: usize) -> bool {
        self.items[item].is_asking || matches!(self.detour, Some(Refusal::Ask(_)))
    }

    pub(super) fn ask_if(&mut self, is_asking: bool, request: &mut Request) {
        // The driver has already acted on the redirect, so forget it. Keep an ASK until its request has
        // ended, since each request for that request needs ASKING.
        self.detour.take_if(|refusal| !matches!(refusal, Refusal::Ask(_)));
        if is_asking {
            request.push(["ASKING"]);
            self.due.push_back(ExpectedReply::Aside);
        }
    }

    /// Writes the commands that prepare the server for the next request.
    fn prepare(&mut self, wrapping: Wrapping, now: Instant, request: &mut Request) {
        let item = &self.items[self.sent.items];
        let is_plain_read =
            item.way == SendMode::Read { fits_script: true } && item.block.is_none();
        if self.key_watch != KeyWatch::None && wrapping != Wrapping::Multi && !is_plain_read {
            self.unwatch(request);
        }
        let (item, is_asking) = (&self.items[self.sent.items], self.is_asking(self.sent.items));
        if item.is_wait {
            for mark in self.wait.to_check(now) {
                mark.check(self.dialect, request);
                self.due.push_back(ExpectedReply::Check(Box::new(mark)));
            }
        }
        if item.is_simple && self.sharing.wants_run_id() {
            request.push(["INFO", "server"]);
            self.due.push_back(ExpectedReply::RunId);
        }
        let before = request.commands;
        self.cache_scripts(request);
        let is_call = matches!(self.requests[self.sent.requests].form, RequestForm::Call(_));
        let key = self.keys.get(&(self.dialect.database, item.slot));
        if let Some(gate) = key.and_then(SessionKey::gate)
            && is_call
            && wrapping != Wrapping::Multi
        {
            if is_asking {
                request.push(["ASKING"]);
            }
            request.push(gate);
        }
        self.due.extend((before..request.commands).map(|_| ExpectedReply::Aside));
        let caching = item.caching;
        if !is_call && self.hides_redirects() && item.is_script() {
            self.probe(is_asking, request);
        }
        if let Some(is_cached) = caching {
            request.push(["CLIENT", "CACHING", if is_cached { "YES" } else { "NO" }]);
            self.due.push_back(ExpectedReply::Aside);
        }
        self.ask_if(is_asking, request);
    }

    /// A script can return MOVED with any address. So a plain command with its keys goes before it.
    fn probe(&mut self, is_asking: bool, request: &mut Request) {
        self.ask_if(is_asking, request);
        let mut words = vec![&b"EXISTS"[..]];
        let script = Arguments::new(&self.items[self.sent.items].wire);
        each_key(&script, &self.rules, |key| words.push(key));
        request.push(if words.len() > 1 { words } else { vec![&b"PING"[..]] });
        self.due.push_back(ExpectedReply::Probe);
    }

    pub(super) fn encode(&mut self, now: Instant, request: &mut Request) {
        let Sent { requests: place, items: first } = self.sent;
        let (queued, item) = (&self.requests[place], &self.items[first]);
        // What has lost its WATCH may only be looked up or blocked, and must not run.
        let is_fence = (item.is_watched && self.watch != WatchState::Held)
            || (item.in_multi && queued.is_in_doubt);
        let wrapping = match queued.form {
            RequestForm::Call(_) if item.in_multi && !is_fence => Wrapping::Multi,
            RequestForm::Call(_) if item.is_watched && !is_fence => Wrapping::Commit,
            _ => Wrapping::None,
        };
        self.prepare(wrapping, now, request);
        let (queued, commands) = (&mut self.requests[place], request.commands);
        let range = first..first + queued.items;
        self.items.range_mut(range.clone()).for_each(|item| item.attempts += 1);
        let (item, items) = (&self.items[first], self.items.range(range.clone()));
        self.counts.resent +=
            u64::from(item.attempts > 1 && queued.is_in_doubt) * queued.items as u64;
        let is_wrapped = wrapping != Wrapping::None
            || (matches!(queued.form, RequestForm::Bare) && item.block.is_some());
        if is_wrapped {
            request.push(["MULTI"]);
        }
        let key = self.keys.get_mut(&(self.dialect.database, item.slot));
        match (&mut queued.form, key, &self.sharing.in_doubt) {
            (RequestForm::Call(Some(call)), Some(key), _) if wrapping == Wrapping::Multi => {
                items.for_each(|item| item.push_bare(true, request));
                key.encode_record(call, now, request);
            }
            (RequestForm::Call(Some(call)), Some(key), _) => {
                // A commit cannot be sent again after NOSCRIPT.
                self.dialect.sends_script |= is_wrapped && self.shows_lost_watch;
                let is_empty = is_fence || call.looks;
                let items = items.filter(|_| !is_empty);
                key.encode(call, items, (&self.rules, self.dialect), now, request);
                self.dialect.sends_script = false;
            }
            (RequestForm::Shared, _, Some(shared)) => shared.call.settle(self.dialect, request),
            (form, ..) => {
                debug_assert!(matches!(form, RequestForm::Bare), "a call's key outlives it");
                item.push_bare(self.rules.guards_writes && !self.is_unguarded, request);
                request.block_time = request.block_time.saturating_add(item.block_time);
            }
        }
        // While its slot migrates, a watched key can be made on the other node, where no WATCH sees it.
        if wrapping == Wrapping::Commit && !item.watched_keys.is_empty() {
            let keys = item.watched_keys.iter().map(|key| &key[..]);
            request.push([&b"EXISTS"[..]].into_iter().chain(keys).collect::<Vec<_>>());
        }
        if is_wrapped {
            request.push(["EXEC"]);
        }
        self.due
            .push_back(ExpectedReply::Request { frames: request.commands - commands, wrapping });
        self.sent = Sent { requests: place + 1, items: range.end };
        // EXEC ends the WATCH. Setting it again at once saves the next such write a round trip.
        if wrapping == Wrapping::Multi
            && let KeyWatch::On(key) = std::mem::take(&mut self.key_watch)
            && self.keeps_connection
        {
            self.send_watch(key.clone(), request);
            // Nothing could break the WATCH of a key that is gone.
            request.push([b"HGET", &key[..], b"position"]);
            self.due.push_back(ExpectedReply::WatchedKey);
        }
    }
}

impl<T> Item<T> {
    /// A script that has run only inside calls may not be in the server's cache.
    fn push_bare(&self, uses_calls: bool, request: &mut Request) {
        let needs_sources = uses_calls && (self.may_write() || self.block.is_some());
        let wire = self.with_sources.as_ref().filter(|_| needs_sources).unwrap_or(&self.wire);
        // The spare room is for the commands that follow, which would otherwise double the buffer.
        request.wire.reserve(wire.len() + 512);
        request.push_encoded(wire, self.block.unwrap_or(1));
    }
}
