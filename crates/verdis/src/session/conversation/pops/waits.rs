//! How a pop waits, and what the end of a wait means.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{ActivePop, Polling, Round, Step};
use crate::resp::Reply;
use crate::session::Conversation;
use crate::session::conversation::outbox::Recipient;
use crate::session::item::{Item, SendMode};
use crate::session::pop::{Held, Pop, Waiter, Watcher};
use crate::verdict::{Failure, Refusal};

/// A wait ends after this, so that a dead link shows, and a missed wake costs little.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// A caller that polls would see each end. It must be shorter than the time for which a held list stays closed.
const LONGEST_POLLED_WAIT: Duration = Duration::from_secs(240);
/// While the watcher is still connecting, and for a read that claims idle entries.
const UNSURE_WAIT: Duration = Duration::from_secs(1);
/// Where nothing would end a wait. The server's timer is no finer.
const POLL: Duration = Duration::from_millis(100);
/// A wait that ends empty this much before its time has been unblocked.
const EARLY: Duration = Duration::from_millis(20);
/// After so many refusals in a row, a pop stops holding, and then stops waiting.
const REFUSALS_OF_HOLDING: u8 = 2;
const REFUSALS_OF_WAITING: u8 = 4;
/// An element wakes all who peek. One that keeps coming too late rests for a moment.
const LOST_RACES_BEFORE_REST: u8 = 3;

impl Conversation {
    /// Whether a pop could use a [watcher](Self::set_watcher) for the present connection.
    #[must_use]
    pub fn lacks_watcher(&self) -> bool {
        let is_wanted = self.pops.active.as_ref().is_some_and(|one| self.needs_watcher(one));
        is_wanted
            && self.pops.watcher.as_ref().is_none_or(|(cuts, _)| *cuts != self.session.counts.cuts)
    }

    /// It must have this connection's server, login and database. With `None`, pops poll.
    pub fn set_watcher(&mut self, watcher: Option<Arc<Watcher>>) {
        self.pops.watcher = Some((self.session.counts.cuts, watcher));
    }

    fn watcher(&self) -> Option<&Arc<Watcher>> {
        self.pops.watcher.as_ref().filter(|(cuts, _)| *cuts == self.session.counts.cuts)?.1.as_ref()
    }

    /// `None` until the server has been asked.
    fn waiter(&self) -> Option<Option<&Waiter>> {
        let (_, waiter) =
            self.pops.waiter.as_ref().filter(|(cuts, _)| *cuts == self.session.counts.cuts)?;
        Some(waiter.as_ref())
    }

    fn may_hold(&self, active: &ActivePop) -> bool {
        self.pops.rights.as_ref().is_none_or(|rights| rights.may_hold)
            && active.pop.may_hold()
            && active.refused_waits < REFUSALS_OF_HOLDING
    }

    fn needs_watcher(&self, active: &ActivePop) -> bool {
        active.round.is_none()
            && !active.pop.can_peek()
            && (active.pop.sources().len() > 1 || !self.may_hold(active))
    }

    pub(super) fn can_wait_first(&self, active: &ActivePop) -> bool {
        let is_watched = self.watcher().is_some_and(|watcher| watcher.is_connected())
            && self.waiter().flatten().is_some();
        self.pops.rights.is_some()
            && !active.pop.is_on_streams()
            && (is_watched || !self.needs_watcher(active))
    }

    pub(super) fn wait(&mut self, mut active: ActivePop, now: Instant) {
        let needs_watcher = self.needs_watcher(&active);
        if needs_watcher && self.watcher().is_some() && self.waiter().is_none() {
            let ask = Bytes::from_static(b"*2\r\n$6\r\nCLIENT\r\n$4\r\nINFO\r\n");
            let item =
                Item::with_way(Recipient::Step, 0, ask, SendMode::Read { fits_script: false });
            return self.push_step(active, Step::Introduce, item);
        }
        if let Some(Round { keys, .. }) = &active.round {
            let last = self.pops.last_source.as_ref().filter(|(last, _)| keys.contains(last));
            active.turn_to(last.map_or(&keys[0], |(last, _)| last).clone());
        }
        let sources = active.pop.sources();
        let last = self
            .pops
            .last_source
            .as_ref()
            .and_then(|(last, _)| sources.iter().position(|key| key == last));
        let origin = self.may_hold(&active).then(|| last.unwrap_or(0));
        // A restore can bring an element back into the held list, where it must not pass for another key's.
        let from = origin.map(|origin| sources[origin].clone());
        if std::mem::replace(&mut self.pops.held_from, from) != self.pops.held_from {
            self.pops.held_id = None;
        }
        let watcher = self.watcher().filter(|_| needs_watcher);
        active.ticket = watcher.zip(self.waiter().flatten()).and_then(|(watcher, waiter)| {
            let others =
                sources.iter().filter(|&key| origin.is_none_or(|origin| sources[origin] != key));
            let names = others.map(|key| (key.clone(), active.pop.length_command()));
            watcher.watch(waiter, names.collect(), !active.has_taken)
        });
        let peeks = active.pop.can_peek()
            && (!active.pop.is_on_streams() || !active.last_ids.is_empty())
            && active.refused_waits == 0
            && active.lost_races < LOST_RACES_BEFORE_REST;
        let is_blind = match active.pop.can_peek() {
            true => !peeks,
            false => active.round.is_some() || (needs_watcher && active.ticket.is_none()),
        };
        let longest = match self.pops.polling {
            _ if is_blind => POLL,
            Polling::Soon => LONGEST_POLLED_WAIT,
            _ if active.pop.claims() || watcher.is_some_and(|one| !one.is_connected()) => {
                UNSURE_WAIT
            }
            _ => LONGEST_WAIT,
        };
        let until = active.ends_at.map_or(now + longest, |end| end.min(now + longest));
        let (time, held_key) =
            (until.saturating_duration_since(now), self.held_key(active.item.slot));
        let wire = match origin {
            Some(origin) => active.pop.hold(origin, &held_key, time),
            None if peeks => active.pop.peek(&active.last_ids, time),
            None => Pop::sleep(&held_key, time),
        };
        active.held = origin.map(|origin| Held { origin, is_open: true });
        active.has_waited = true;
        active.lost_races *= u8::from(peeks);
        let mut item = Item::with_way(Recipient::Step, 0, wire, SendMode::Unguarded);
        item.block_time = time.max(Duration::from_millis(1));
        item.has_slot = active.item.has_slot;
        item.may_use_multi = false;
        self.push_step(active, Step::Wait { until, is_blind }, item);
    }

    pub(super) fn wait_replied(
        &mut self,
        mut active: ActivePop,
        reply: Reply<'_>,
        (until, is_blind): (Instant, bool),
        now: Instant,
    ) {
        let has_element = !reply.is_nil() && reply.as_error().is_none();
        active.held =
            active.held.filter(|_| has_element).map(|held| Held { is_open: false, ..held });
        match reply.as_error() {
            // CLIENT UNBLOCK with ERROR. The other UNBLOCKED errors are about the server.
            Some(line) if line.starts_with(b"UNBLOCKED client unblocked") => {
                return self.answer(active, reply.raw(), None, now);
            }
            Some(line) if leads_elsewhere(line) => {}
            Some(_) if active.refused_waits + 1 == REFUSALS_OF_WAITING => {
                return self.session.push(active.item);
            }
            // The take shows whether it is about the key or the server, or only about this way of waiting.
            Some(_) => active.refused_waits += 1,
            None if has_element => active.lost_races = active.lost_races.saturating_add(1),
            None => {
                let (waiter, is_unblocked) = (self.waiter().flatten(), now + EARLY < until);
                let was_woken = waiter.is_some_and(if is_unblocked {
                    Waiter::was_woken
                } else {
                    Waiter::is_being_woken
                });
                // Only a take shows that a stream's group is gone.
                let has_seen_all = (active.has_taken || !self.needs_watcher(&active))
                    && !active.pop.is_on_streams();
                let is_over = active.ends_at.is_some_and(|end| end <= until);
                if !was_woken && (is_unblocked || (is_over && has_seen_all)) {
                    return self.answer_nil(active, now);
                }
                let is_quiet =
                    !is_blind && !active.pop.is_on_streams() && !self.needs_watcher(&active);
                if is_quiet && !is_over && self.pops.polling != Polling::Woken {
                    return self.wait(active, now);
                }
                active.turn_to_next_key();
            }
        }
        self.take(active);
    }
}

/// The take will meet the same, and knows what to do about it.
fn leads_elsewhere(line: &[u8]) -> bool {
    let refusal = Failure::of_own_step(line).refusal();
    line.starts_with(b"UNBLOCKED") || refusal.is_some_and(|refusal| refusal != Refusal::NotReady)
}
