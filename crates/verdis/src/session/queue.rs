//! The items that wait for one connection, and what is sent next.
//!
//! Items leave in requests, and end in order. When a reply is not the hoped-for one, the replies after it
//! are passed over and everything from there is sent again. That is safe because a call applies once,
//! a read can be repeated, and all else travels alone.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::CallEncoding;
use super::item::{ComparableError, Item, SendMode, Slots};
use super::key::{Mark, SessionKey};
use super::multi::KeyWatch;
use super::queued::{
    ExpectedReply, ItemEnd, PlaceInCall, QueuedRequest, RequestForm, RewindReason, Sent, WatchState,
};
use super::refusals::Setbacks;
use super::shared::Sharing;
use super::spare_keys::User;
use super::wait::WaitGuard;
use super::{Rules, shape};
use crate::connection::{Budget, Request};
use crate::stats::{Event, EventKind};
use crate::verdict::{Error, Refusal};

/// The most replies that are due at once.
const MAX_DUE: usize = 16_384;
const FOLLOWS_REDIRECT: &[u8] = b"TRYAGAIN an earlier command for this slot was redirected";

/// Items of any number of callers, on their way through one connection at a time.
#[derive(Debug)]
pub(crate) struct Session<T> {
    pub(super) rules: Arc<Rules>,
    pub(super) dialect: CallEncoding,
    /// Oldest first. The first `packed` items are in `requests`.
    pub(super) items: VecDeque<Item<T>>,
    pub(super) requests: VecDeque<QueuedRequest>,
    pub(super) packed: usize,
    pub(super) sent: Sent,
    pub(super) due: VecDeque<ExpectedReply>,
    /// The replies so far to a request that gets several.
    pub(super) partial_bytes: Vec<u8>,
    pub(super) partial_frames: usize,
    /// While replies are passed over, the place of the request that the next one answers, and the reason.
    pub(super) passing_over: Option<(usize, RewindReason)>,
    /// By database and slot.
    pub(super) keys: HashMap<(i64, u16), SessionKey>,
    /// Keys with a call that may still arrive. The next key of their place closes them.
    pub(super) given_up: HashMap<(i64, u16), Mark>,
    pub(super) user: User,
    pub(super) sharing: Sharing,
    pub(super) key_watch: KeyWatch,
    /// No one else sends on the connection. If it `keeps_connection`, no one else will later.
    pub(super) has_own_connection: bool,
    pub(super) keeps_connection: bool,
    /// The server has answered NOSCRIPT, and no call has been answered since.
    pub(super) lacks_script: bool,
    pub(super) next_id: u128,
    pub(super) watch: WatchState,
    /// Its client reports a cut under a WATCH, and that client's callers may take a conflict to mean
    /// that another has done their work. So they get none that the server would not have given.
    pub(super) shows_lost_watch: bool,
    pub(super) budget: Option<Budget>,
    pub(super) resume_at: Option<Instant>,
    /// Why the next requests must go to another node or connection.
    pub(super) detour: Option<Refusal>,
    /// Set when it carries another client's connection, as in the proxy. Redirects are then passed on to
    /// that client, unless a call is in doubt, and items must end in the order in which they came.
    pub(super) is_foreign: bool,
    /// That client is Verdis itself, which wants no redirects.
    pub(super) follows_redirects: bool,
    /// The slots for which that client has had a redirect. It will send that command again, so those that
    /// follow it here must not run first.
    pub(super) redirected_slots: Vec<u16>,
    /// The slots of all items so far.
    pub(super) slots: Slots,
    /// Scripts are denied, and the rules allow writes without them.
    pub(super) is_unguarded: bool,
    /// The connection has client tracking, so its reads must reach the server as they are.
    pub(super) is_tracking: bool,
    /// That tracking has NOLOOP.
    pub(super) hides_own_writes: bool,
    pub(super) setbacks: Setbacks,
    pub(super) wait: WaitGuard,
    /// The bytes of all items.
    pub(super) queued_bytes: usize,
    pub(super) counts: super::Counts,
    pub(super) events: Vec<Event>,
    pub(super) scratch: Vec<u8>,
}

impl<T> Session<T> {
    /// `id` must differ, by a wide margin, from that of every other session anywhere.
    pub(crate) fn new(rules: Arc<Rules>, id: u128, database: i64, is_resp3: bool) -> Self {
        Self {
            rules,
            dialect: CallEncoding { database, is_resp3, declares_keys: true, sends_script: false },
            items: VecDeque::new(),
            requests: VecDeque::new(),
            packed: 0,
            sent: Sent::default(),
            due: VecDeque::new(),
            partial_bytes: Vec::new(),
            partial_frames: 0,
            passing_over: None,
            keys: HashMap::new(),
            given_up: HashMap::new(),
            user: None,
            sharing: Sharing::default(),
            key_watch: KeyWatch::None,
            has_own_connection: false,
            keeps_connection: false,
            lacks_script: false,
            next_id: id,
            watch: WatchState::None,
            shows_lost_watch: false,
            budget: None,
            resume_at: None,
            detour: None,
            is_foreign: false,
            follows_redirects: false,
            redirected_slots: Vec::new(),
            slots: Slots::None,
            is_unguarded: false,
            is_tracking: false,
            hides_own_writes: false,
            setbacks: Setbacks::default(),
            wait: WaitGuard::default(),
            queued_bytes: 0,
            counts: super::Counts::default(),
            events: Vec::new(),
            scratch: Vec::new(),
        }
    }

    pub(crate) fn push(&mut self, item: Item<T>) {
        if self.items.is_empty() {
            self.budget = None;
            self.resume_at = None;
            self.detour = None;
            self.redirected_slots.clear();
            self.setbacks.refused_since = None;
        }
        if item.way == SendMode::Guarded && !self.is_tracking {
            // The reads that it follows must not be repeated after it, so they join its call.
            let (caller, slot) = (item.caller, item.slot);
            let before = self.items.range_mut(self.packed..).rev();
            let reads = before.take_while(|read| {
                (read.caller, read.slot, &read.way)
                    == (caller, slot, &SendMode::Read { fits_script: true })
                    && !read.is_watched
                    && !read.is_asking
            });
            reads.for_each(|read| (read.way, read.is_read_in_call) = (SendMode::Guarded, true));
        }
        if item.has_slot {
            self.slots = self.slots.and(item.slot);
        }
        self.wait.is_used |= item.is_wait;
        self.queued_bytes += item.wire.len();
        self.items.push_back(item);
    }

    /// What has happened to writes since the last call of this.
    pub(crate) fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub(super) fn report(&mut self, kind: EventKind, writes: u64, cause: impl ToString) {
        if writes == 0 {
            return;
        }
        match self.events.last_mut() {
            Some(last) if last.kind == kind && kind != EventKind::Unguarded => {
                last.writes += writes
            }
            _ => self.events.push(Event { kind, writes, cause: cause.to_string() }),
        }
    }

    pub(super) fn report_unknown(&mut self, item: &Item<T>, why: &Error) {
        // A take in a call is settled later, and a wait takes nothing.
        if item.is_pop_wait() || (item.is_pop_step && item.way != SendMode::Unguarded) {
            return;
        }
        self.counts.unknown += 1;
        // Most blocking pops that are cut were only waiting.
        let is_write = item.block_time.is_zero() && item.writes_data(&self.rules);
        self.report(EventKind::Unknown, is_write.into(), why);
    }

    /// How long the commands that are due may block on the server.
    pub(super) fn block_time(&self) -> Duration {
        let last = self.items.range(..self.sent.items).next_back();
        last.map_or(Duration::ZERO, |item| item.block_time)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.items.is_empty() && self.due.is_empty()
    }

    /// Whether replies are due, so that the connection must stay the same.
    pub(crate) fn is_waiting(&self) -> bool {
        !self.due.is_empty()
    }

    /// Whether it has items that are not on the wire.
    pub(crate) fn has_more(&self) -> bool {
        self.sent.items < self.items.len()
    }

    /// The end of the pause after a fault, before which nothing is sent.
    pub(crate) fn resume_at(&self) -> Option<Instant> {
        self.resume_at
    }

    /// The refusal that the driver must act on before it chooses the next connection.
    pub(crate) fn detour(&self) -> Option<&Refusal> {
        self.detour.as_ref().filter(|_| self.due.is_empty())
    }

    /// Ends those of a caller's items that have not been packed into requests, as `NotRun`.
    pub(crate) fn withdraw(
        &mut self,
        caller: u64,
        why: &Error,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) {
        for item in self.items.split_off(self.packed) {
            // What sets up the connection must hold for the commands that the caller sends next.
            if item.caller != caller || matches!(item.way, SendMode::State | SendMode::Answered(_))
            {
                self.items.push_back(item);
            } else if item.is_watched || (self.is_foreign && !self.items.is_empty()) {
                // A connection's replies must stay in order, so it ends when its turn comes.
                let (way, unwatches) =
                    (SendMode::Withdrawn(ComparableError(why.clone())), item.is_watched);
                self.items.push_back(Item { way, unwatches, is_watched: false, ..item });
            } else {
                self.queued_bytes -= item.wire.len();
                done(item.tag, item.attempts, ItemEnd::NotRun(why.clone()));
            }
        }
    }

    /// Appends the next call, or a run of bare commands, to `request`. False if nothing can go now.
    pub(crate) fn send(
        &mut self,
        now: Instant,
        request: &mut Request,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> bool {
        self.assert_invariants();
        if self.passing_over.is_some() || self.resume_at.is_some_and(|moment| now < moment) {
            return false;
        }
        self.resume_at = None;
        let commands = request.commands;
        while self.due.len() < MAX_DUE && self.send_one(now, request, done) {
            let last = self.requests.range(..self.sent.requests).next_back();
            if last.is_some_and(|queued| matches!(queued.form, RequestForm::Call(_))) {
                break;
            }
        }
        self.assert_invariants();
        request.commands > commands
    }

    fn assert_invariants(&self) {
        let items_in =
            |requests| self.requests.range(..requests).map(|one| one.items).sum::<usize>();
        debug_assert!(self.sent.requests <= self.requests.len() && self.packed <= self.items.len());
        debug_assert_eq!(self.packed, items_in(self.requests.len()));
        debug_assert_eq!(self.sent.items, items_in(self.sent.requests));
        let is_for_request =
            |reply: &&ExpectedReply| matches!(reply, ExpectedReply::Request { .. });
        debug_assert!(self.due.iter().filter(is_for_request).count() <= self.sent.requests);
        debug_assert!(!self.items.is_empty() || self.queued_bytes == 0);
    }

    fn send_one(
        &mut self,
        now: Instant,
        request: &mut Request,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> bool {
        let Sent { requests: place, items: first } = self.sent;
        self.skip_call_if_it_would_fail(now);
        if self.sharing.is_away() || (self.is_before_first_item() && !self.choose_way(now, request))
        {
            return false;
        }
        let Some(item) = self.items.get(first) else { return false };
        if !self.due.is_empty() && !self.may_follow(item) {
            return false;
        }
        if item.early_answer.is_some() && self.due.is_empty() {
            self.take_early_answer(now, done);
            return true;
        }
        let is_in_doubt = self.requests.get(place).is_some_and(|queued| queued.is_in_doubt);
        if self.follows_redirect(item) && !is_in_doubt {
            self.refuse_first(FOLLOWS_REDIRECT, now);
            return true;
        }
        let has_lost_watch =
            item.is_watched && self.watch != WatchState::Held && !(is_in_doubt && item.may_write());
        let unwatches = item.unwatches || has_lost_watch;
        let own_replies;
        let outcome = match item.way.clone() {
            SendMode::Lost(why) => ItemEnd::Unknown(why.0, None),
            SendMode::Withdrawn(why) => ItemEnd::NotRun(why.0),
            SendMode::Answered(replies) => {
                own_replies = replies;
                ItemEnd::Replied(&own_replies)
            }
            _ if has_lost_watch => {
                own_replies =
                    shape::conflict(item.block.unwrap_or(0), self.dialect.is_resp3).into();
                ItemEnd::Replied(&own_replies)
            }
            _ => {
                if place == self.requests.len() {
                    self.pack();
                }
                return self.identify(now, request) && {
                    self.encode(now, request);
                    true
                };
            }
        };
        self.end_first(outcome, done);
        self.detour = None;
        if unwatches {
            self.watch = WatchState::None;
            self.unwatch(request);
        }
        true
    }

    /// Ends the first item, which is alone in its request and not on the wire.
    fn end_first(&mut self, outcome: ItemEnd<'_>, done: &mut impl FnMut(T, u32, ItemEnd<'_>)) {
        if self.requests.is_empty() {
            self.requests.push_back(QueuedRequest {
                items: 1,
                form: RequestForm::Bare,
                is_in_doubt: false,
            });
            self.packed += 1;
        }
        self.end_request(None, |item| done(item.tag, item.attempts, outcome.clone()));
    }

    /// Takes the first request out, and hands over its items. See [`SessionKey::end_call`].
    pub(super) fn end_request(&mut self, reply_bytes: Option<usize>, mut end: impl FnMut(Item<T>)) {
        let Some(queued) = self.requests.pop_front() else { return };
        let first = &self.items[0];
        if let (RequestForm::Call(Some(call)), Some(key)) =
            (queued.form, self.keys.get_mut(&(self.dialect.database, first.slot)))
        {
            key.end_call(call, reply_bytes);
        }
        if first.is_watched {
            self.watch = WatchState::None;
        }
        self.sharing.in_doubt = None;
        self.packed -= queued.items;
        if self.sent.requests > 0 {
            self.sent.requests -= 1;
            self.sent.items -= queued.items;
        }
        for item in self.items.drain(..queued.items) {
            self.queued_bytes -= item.wire.len();
            end(item);
        }
    }

    /// Ends every item. Nothing may be due.
    pub(crate) fn give_up(&mut self, why: &Error, done: &mut impl FnMut(T, u32, ItemEnd<'_>)) {
        self.take_share_back(true, done);
        // Per packed item: nothing if it has not run, or else where its replies would be.
        let mut doubts = Vec::new();
        let mut used_keys = Vec::new();
        for queued in std::mem::take(&mut self.requests) {
            let place = (self.dialect.database, self.items[doubts.len()].slot);
            let (mut call, mut offset) = (None, 0);
            match (queued.form, self.sharing.in_doubt.take()) {
                (RequestForm::Call(Some(id)), _) => {
                    call = self.keys.get(&place).map(|key| key.mark_of(id));
                    used_keys.push(place);
                }
                (RequestForm::Shared, Some(shared)) => {
                    // Only the opening of a new key closes the shared one.
                    self.release_keys();
                    self.given_up.insert(place, shared.call.clone());
                    call = Some(shared.call);
                    offset = shared.offset;
                }
                _ => {}
            }
            let items = self.items.range(doubts.len()..).take(queued.items);
            for item in items {
                let place = call.clone().map(|call| PlaceInCall { call, offset });
                doubts.push(queued.is_in_doubt.then_some(place));
                offset += item.block.unwrap_or(1);
            }
        }
        // A call with such a key may still reach the server, so later calls must use a new key.
        for place in used_keys {
            if let Some(key) = self.keys.remove(&place) {
                self.wait.add(key.last_applied());
                self.given_up.insert(place, key.last_applied());
            }
        }
        let mut doubts = doubts.into_iter();
        for item in std::mem::take(&mut self.items) {
            if item.is_watched || item.unwatches {
                // The connection may still have the WATCH, which can only cause a conflict.
                self.watch = WatchState::None;
            }
            let outcome = match (&item.way, doubts.next().flatten()) {
                (SendMode::Answered(replies), _) => ItemEnd::Replied(replies),
                (SendMode::Lost(why), _) => ItemEnd::Unknown(why.0.clone(), None),
                (_, Some(place)) => {
                    self.report_unknown(&item, why);
                    ItemEnd::Unknown(why.clone(), place)
                }
                (_, None) => ItemEnd::NotRun(why.clone()),
            };
            done(item.tag, item.attempts, outcome);
        }
        self.queued_bytes = 0;
        self.setbacks.has_given_up = true;
        self.packed = 0;
        self.sent = Sent::default();
        self.budget = None;
        self.resume_at = None;
        self.detour = None;
    }
}
