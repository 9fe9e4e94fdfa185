//! Runs a client's blocking pop as takes and waits. `session/pop` has the idea, and the commands.
//!
//! A pop has one step in the session at a time, and the client's later commands wait for its end.

mod put_backs;
mod waits;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::Conversation;
use super::outbox::{Effect, Recipient};
use crate::resp::Reply;
use crate::session::item::{Item, SendMode, Slots};
use crate::session::key::SessionKey;
use crate::session::pop::{Held, Pop, PutBack, Stage, Take, Taken, Ticket, Waiter, Watcher};
use crate::session::queued::{ItemEnd, PlaceInCall};
use crate::topology::{slot_of, stored_key};
use crate::verdict::{Cause, Error, Failure, SessionError};

/// For a caller that watches the socket by itself, and reads only when that has something.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Polling {
    /// The caller waits for the reply.
    #[default]
    No,
    /// It will watch the socket once the pop [is parked](Conversation::is_pop_parked).
    Soon,
    /// The socket had something, and the caller must not wait. So the pop ends, if need be with nil.
    Woken,
}

/// What became of a step.
#[derive(Debug)]
pub(super) enum StepEnd {
    Replied(Bytes),
    Unknown(Error, Option<PlaceInCall>),
    NotRun(Error),
}

/// What a conversation knows about its pops.
#[derive(Debug, Default)]
pub(super) struct Pops {
    is_on: bool,
    has_many_workers: bool,
    active: Option<ActivePop>,
    polling: Polling,
    /// `None` until a take has shown them.
    rights: Option<Rights>,
    /// The id in the name of the held list. It changes when that list is closed.
    held_id: Option<u128>,
    /// The key whose elements that list has had.
    held_from: Option<Bytes>,
    /// The key that the last element came from, and whether that had more.
    last_source: Option<(Bytes, bool)>,
    /// The slot of the last pop.
    slot: u16,
    /// These two hold for that slot, and the connection that followed this many cuts.
    waiter: Option<(u64, Option<Waiter>)>,
    watcher: Option<(u64, Option<Arc<Watcher>>)>,
    /// For the driver to do elsewhere.
    put_backs: Vec<PutBack>,
    /// For this conversation to do.
    returning: VecDeque<PutBack>,
}

/// What the login may do.
#[derive(Debug)]
struct Rights {
    /// The pop that it may run.
    name: Vec<u8>,
    may_hold: bool,
}

#[derive(Debug)]
struct ActivePop {
    pop: Pop,
    /// The pop as the client sent it.
    item: Item<Recipient>,
    ends_at: Option<Instant>,
    step: Step,
    has_taken: bool,
    has_waited: bool,
    held: Option<Held>,
    ticket: Option<Ticket>,
    /// For a stream, the ids after which the next entries come.
    last_ids: Vec<Bytes>,
    /// How many waits in a row the server has refused, and how many have led to an empty take.
    refused_waits: u8,
    lost_races: u8,
    round: Option<Round>,
}

/// The keys of a pop that spans slots. It takes from each in turn, and then waits briefly for one.
#[derive(Debug)]
struct Round {
    keys: Vec<Bytes>,
    /// The place of the key to take from next.
    next: usize,
}

impl ActivePop {
    fn turn_to(&mut self, key: Bytes) {
        self.item.slot = slot_of(&key);
        self.pop.narrow_to(key);
    }

    /// False at the end of a round, or if it has none.
    fn turn_to_next_key(&mut self) -> bool {
        let Some(round) = &mut self.round else { return false };
        let key = round.keys.get(round.next).cloned();
        round.next = if key.is_some() { round.next + 1 } else { 0 };
        key.map(|key| self.turn_to(key)).is_some()
    }
}

#[derive(Debug)]
enum Step {
    Take,
    /// It asks the server which client it is.
    Introduce,
    Wait {
        until: Instant,
        is_blind: bool,
    },
    /// It has its reply, and makes the socket readable for a caller that polls.
    Ring(Vec<u8>, Option<Taken>),
}

impl Conversation {
    /// Turns the guard on blocking pops on or off. With it, the driver must see to
    /// [`take_put_backs`](Self::take_put_backs), and should see to [`lacks_watcher`](Self::lacks_watcher).
    pub fn guard_pops(&mut self, is_on: bool) {
        self.pops.is_on = is_on;
    }

    /// As [`guard_pops`](Self::guard_pops), for a caller that cannot follow a Cluster's redirects.
    pub(crate) fn guard_own_pops(&mut self, is_on: bool) {
        self.guard_pops(is_on);
        self.session.follows_redirects = is_on;
    }

    /// Says that what looks like its client's retry can come from another worker, which must not get an
    /// element that this client may have read.
    pub fn expect_many_workers(&mut self) {
        self.pops.has_many_workers = true;
    }

    /// Whether a guarded pop has begun, and has no reply yet.
    #[must_use]
    pub fn is_popping(&self) -> bool {
        self.pops.active.is_some()
    }

    /// Set it before a pop, and when its caller comes for the reply.
    pub fn set_polling(&mut self, polling: Polling) {
        self.pops.polling = polling;
    }

    /// Whether the server's next bytes are worth waking a caller that polls.
    #[must_use]
    pub fn is_pop_parked(&self) -> bool {
        let is_ringing =
            self.pops.active.as_ref().is_some_and(|one| matches!(one.step, Step::Ring(..)));
        self.is_waiting() && (is_ringing || !self.block_time().is_zero())
    }

    pub(super) fn forget_pop_rights(&mut self) {
        self.pops.rights = None;
    }

    pub(super) fn forget_watcher(&mut self) {
        self.pops.watcher = None;
    }

    /// Begins `item` if it is a pop that can be guarded, and else gives it back.
    pub(super) fn begin_pop(
        &mut self,
        item: Item<Recipient>,
        now: Instant,
    ) -> Option<Item<Recipient>> {
        let (session, rules) = (&self.session, &self.session.rules);
        if !self.pops.is_on || item.way != SendMode::Unguarded || item.block_time.is_zero() {
            return Some(item);
        }
        let is_known = item
            .commands()
            .all(|one| rules.traits(&one).is_some_and(|traits| traits.has_right_arity));
        let is_in_one_slot = |pop: &Pop| {
            !rules.is_cluster
                || (rules.hides_cluster && item.spans_slots && pop.can_split())
                || (item.has_slot && pop.keys().iter().all(|key| slot_of(key) == item.slot))
        };
        let can_guard =
            is_known && rules.guards_writes && !session.is_unguarded && item.caching.is_none();
        let Some(pop) = can_guard.then(|| Pop::parse(&item.wire)).flatten().filter(is_in_one_slot)
        else {
            return Some(item);
        };
        self.pops.rights.take_if(|rights| rights.name != pop.name());
        let is_drained = self.pops.last_source.as_ref().is_some_and(|(_, has_more)| !has_more);
        if std::mem::replace(&mut self.pops.slot, item.slot) != item.slot {
            self.pops.waiter = None;
            self.forget_watcher();
        }
        if item.spans_slots {
            self.session.slots = Slots::Several(item.slot);
        }
        let mut active = ActivePop {
            round: item.spans_slots.then(|| Round { keys: pop.keys().to_vec(), next: 0 }),
            ends_at: pop.timeout.and_then(|time| now.checked_add(time)),
            pop,
            item,
            step: Step::Take,
            has_taken: false,
            has_waited: false,
            held: None,
            ticket: None,
            last_ids: Vec::new(),
            refused_waits: 0,
            lost_races: 0,
        };
        // A take would most likely find nothing, and a wait finds what there is just as well.
        let waits_first = !active.turn_to_next_key() && is_drained && self.session.is_idle();
        match waits_first && self.can_wait_first(&active) {
            true => self.wait(active, now),
            false => self.take(active),
        }
        None
    }

    /// Goes on with the pop, if its step has ended.
    pub(super) fn advance_pop(&mut self, now: Instant) {
        let Some(end) = self.outbox.step_end.take() else { return };
        let Some(mut active) = self.pops.active.take() else {
            return self.advance_put_back(Some(end), now);
        };
        let has_given_up = self.session.setbacks.has_given_up;
        match (std::mem::replace(&mut active.step, Step::Take), end) {
            (Step::Take, StepEnd::Replied(frame)) => self.take_replied(active, &frame, now),
            (Step::Introduce, StepEnd::Replied(frame)) => {
                self.pops.waiter =
                    Some((self.session.counts.cuts, Waiter::parse(Reply::new(&frame))));
                self.wait(active, now);
            }
            (Step::Wait { until, is_blind }, StepEnd::Replied(frame)) => {
                self.wait_replied(active, Reply::new(&frame), (until, is_blind), now);
            }
            (Step::Ring(reply, taken), StepEnd::Replied(_)) => {
                self.answer(active, &reply, taken, now)
            }
            (Step::Wait { .. }, StepEnd::Unknown(..)) if !has_given_up => self.take(active),
            // The session has counted it as unknown. The worker is better off with the next element.
            (Step::Take, StepEnd::Unknown(error, _))
                if error.cause() == Cause::SessionLost && !has_given_up =>
            {
                active.held.iter_mut().for_each(|held| held.is_open = true);
                self.take(active);
            }
            (step, end) => self.fail(ActivePop { step, ..active }, end, now),
        }
    }

    /// Ends the pop after the session has ended its step.
    pub(super) fn give_up_pop(&mut self, error: &Error, now: Instant) {
        let end = match self.outbox.step_end.take() {
            Some(end @ (StepEnd::Unknown(..) | StepEnd::NotRun(_))) => end,
            _ => StepEnd::NotRun(error.clone()),
        };
        match self.pops.active.take() {
            Some(active) => self.fail(active, end, now),
            None => self.pops.put_backs.extend(self.pops.returning.drain(..)),
        }
    }

    fn push_step(&mut self, mut active: ActivePop, step: Step, mut item: Item<Recipient>) {
        item.is_pop_step = true;
        item.is_asking = active.item.is_asking;
        item.slot = active.item.slot;
        active.step = step;
        self.session.push(item);
        self.pops.active = Some(active);
    }

    fn new_key(&mut self, id: u128, slot: u16) -> Bytes {
        let rules = &self.session.rules;
        let (prefix, name) = ([&rules.prefix, "session:"].concat(), format!("held:{id:032x}"));
        stored_key(&prefix, rules.is_cluster.then_some(slot), name.as_bytes()).into()
    }

    fn new_id(&mut self) -> u128 {
        self.session.next_id = self.session.next_id.wrapping_add(1);
        self.session.next_id
    }

    fn held_key(&mut self, slot: u16) -> Bytes {
        let id = self.pops.held_id.unwrap_or_else(|| self.new_id());
        self.pops.held_id = Some(id);
        self.new_key(id, slot)
    }

    fn take(&mut self, active: ActivePop) {
        let stage = match self.pops.rights {
            None => Stage::New,
            Some(_) if active.has_taken => Stage::Waited,
            Some(_) => Stage::First,
        };
        let (key, lifetime) = (self.held_key(active.item.slot), self.session.rules.key_lifetime());
        let wire = active.pop.take((&key, active.held.as_ref()), lifetime, stage);
        let item = Item::new(Recipient::Step, 0, wire, None, &self.session.rules);
        self.push_step(active, Step::Take, item);
    }

    fn take_replied(&mut self, mut active: ActivePop, frame: &Bytes, now: Instant) {
        active.ticket = None;
        let Some(take) = Take::parse(frame, &active.pop) else {
            return self.take_refused(active, frame, now);
        };
        if active.held.take().is_some_and(|held| held.is_open) {
            self.pops.held_id = None;
        }
        let (name, may_hold) = (active.pop.name(), take.may_hold);
        self.pops.rights.get_or_insert_with(|| Rights { name: name.into(), may_hold });
        if take.taken.is_none() && active.turn_to_next_key() {
            return self.take(active);
        }
        active.has_taken = true;
        if let Some(mut taken) = take.taken {
            let key = self.session.keys.get(&(self.database(), active.item.slot));
            taken.call = key.map(SessionKey::last_applied);
            let source = Bytes::copy_from_slice(
                &active.pop.sources()[taken.source.min(active.pop.sources().len() - 1)],
            );
            self.pops.last_source = Some((source, taken.has_more));
            let reply = active.pop.reply(Some(&taken), self.is_resp3());
            return self.answer(active, &reply, Some(taken), now);
        }
        self.pops.last_source.get_or_insert_default().1 = false;
        let ids = take.last_ids.into_iter().flat_map(Reply::elements).filter_map(Reply::as_bytes);
        active.last_ids = ids.map(|id| frame.slice_ref(id)).collect();
        let is_over = active.ends_at.is_some_and(|end| end <= now);
        if is_over || (active.has_waited && self.pops.polling == Polling::Woken) {
            return self.answer_nil(active, now);
        }
        self.wait(active, now);
    }

    fn take_refused(&mut self, mut active: ActivePop, frame: &[u8], now: Instant) {
        let line = Reply::new(frame).as_error().unwrap_or_default();
        if let Some(job) = self.put_back_of(&mut active, None, None, now) {
            self.pops.put_backs.push(job);
        }
        let is_about_pop = line.starts_with(b"WRONGTYPE")
            || line.starts_with(b"NOGROUP")
            || SessionError::of(line).is_some()
            || Failure::of_own_step(line).refusal().is_some();
        if is_about_pop {
            return self.answer(active, frame, None, now);
        }
        // The script or one of its commands is denied, or an argument is bad. The server will say which.
        self.pops.rights = None;
        self.session.push(active.item);
    }

    fn answer_nil(&mut self, active: ActivePop, now: Instant) {
        let reply = active.pop.reply(None, self.is_resp3());
        self.answer(active, &reply, None, now);
    }

    fn answer(&mut self, mut active: ActivePop, reply: &[u8], taken: Option<Taken>, now: Instant) {
        if self.pops.polling == Polling::Soon {
            self.pops.polling = Polling::No;
            let ping = Bytes::from_static(b"*1\r\n$4\r\nPING\r\n");
            let item =
                Item::with_way(Recipient::Step, 0, ping, SendMode::Read { fits_script: false });
            return self.push_step(active, Step::Ring(reply.to_vec(), taken), item);
        }
        // Entries stay pending for their consumer, so only a retry can get those.
        let taken = taken.filter(|_| !active.pop.is_on_streams());
        let is_taken = taken.is_some();
        if let Some(job) = self.put_back_of(&mut active, None, taken, now) {
            self.outbox.pipeline.expect_taken(job);
        }
        self.outbox.add(active.item.tag, ItemEnd::Replied(reply));
        if is_taken && self.pops.has_many_workers {
            self.outbox.pipeline.forget_last_outcome();
        }
    }

    /// The server could not be reached in time, or the caller has given up.
    fn fail(&mut self, mut active: ActivePop, end: StepEnd, now: Instant) {
        let (error, call, is_unsettled) = match end {
            StepEnd::Unknown(error, call) => {
                let is_unsettled = call.is_none() && matches!(active.step, Step::Take);
                (error, call, is_unsettled)
            }
            StepEnd::NotRun(error) => (error, None, false),
            StepEnd::Replied(_) => (Cause::Cancelled.into(), None, false),
        };
        let taken = match &mut active.step {
            Step::Ring(_, taken) => taken.take(),
            _ => None,
        };
        let job = self.put_back_of(&mut active, call, taken, now);
        let has_begun = job.is_some() || is_unsettled || active.has_waited;
        self.pops.put_backs.extend(job);
        if let Recipient::Client(item) = &mut active.item.tag
            && !is_unsettled
        {
            item.effect = Effect::GuardedPop;
        }
        let end = if has_begun { ItemEnd::Unknown(error, None) } else { ItemEnd::NotRun(error) };
        self.outbox.add(active.item.tag, end);
    }
}
