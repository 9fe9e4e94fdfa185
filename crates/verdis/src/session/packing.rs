//! Which items leave together, and which must wait for the replies that are due.

use std::time::Instant;

use super::item::{Item, SendMode};
use super::key::FIELDS;
use super::queue::Session;
use super::queued::{ExpectedReply, QueuedRequest, RequestForm};
use crate::connection::Request;
use crate::verdict::Refusal;

/// One call holds up every other client, so it is kept short. A larger block or command goes alone.
pub(super) const MAX_CALL_COMMANDS: usize = 250;
/// While more is waiting than such calls carry in one round trip, they are longer.
const MAX_BULK_CALL_COMMANDS: usize = 1000;
const MAX_CALL_BYTES: usize = 256 << 10;

impl<T> Session<T> {
    pub(super) fn is_before_first_item(&self) -> bool {
        self.requests.is_empty() && self.due.is_empty() && !self.items.is_empty()
    }

    /// Looks for a better way for the first items than their commands alone would give. False if they
    /// cannot be sent here now.
    pub(super) fn choose_way(&mut self, now: Instant, request: &mut Request) -> bool {
        let first = &self.items[0];
        let has_key = first.has_slot || !self.rules.is_cluster;
        if !self.rules.guards_writes || self.is_unguarded || !has_key || !first.may_use_multi {
            return true;
        }
        if !first.in_multi && first.may_write() && !self.follows_redirect(first) {
            if !self.find_source(request) {
                return false;
            }
            self.choose_multi(MAX_CALL_COMMANDS);
        }
        !self.share(now)
    }

    pub(super) fn follows_redirect(&self, item: &Item<T>) -> bool {
        let needs_server =
            matches!(item.way, SendMode::Guarded | SendMode::Unguarded | SendMode::Read { .. });
        self.redirected_slots.contains(&item.slot) && item.has_slot && needs_server
    }

    /// Whether `item` may leave while replies are due.
    pub(super) fn may_follow(&self, item: &Item<T>) -> bool {
        // After a fault one request goes alone, so that a server that drops long bursts lets something through.
        if self.budget.is_some() && self.sent.requests > 0 {
            return false;
        }
        // A PUBLISH that tells of a write must not overtake it on the way to another node.
        if self.rules.hides_cluster && !item.has_slot && item.way == SendMode::Guarded {
            let mut sent = self.items.range(..self.sent.items);
            if sent.any(|earlier| earlier.slot != item.slot) {
                return false;
            }
        }
        if self.requests.front().is_some_and(|queued| matches!(queued.form, RequestForm::Shared)) {
            return false;
        }
        let is_bare = |item: &Item<T>| {
            item.way == SendMode::Unguarded || (self.is_unguarded && item.way == SendMode::Guarded)
        };
        // Without the script and without failovers, these writes are never resent. So they can be
        // pipelined, and need not wait for each other's replies.
        let is_bare_run = |item: &Item<T>| {
            (self.is_unguarded || !self.rules.guards_writes)
                && !self.rules.fails_over
                && is_bare(item)
                && item.block_time.is_zero()
        };
        let goes_alone = |item: &Item<T>| {
            is_bare(item)
                || item.in_multi
                || (self.hides_own_writes && item.may_write())
                || item.is_watched
                || item.is_asking
                || item.caching.is_some()
                || item.settles
                || item.early_answer.is_some()
                || !item.block_time.is_zero()
                || self.follows_redirect(item)
                || matches!(
                    item.way,
                    SendMode::State
                        | SendMode::Answered(_)
                        | SendMode::Lost(_)
                        | SendMode::Withdrawn(_)
                )
        };
        let Some(last) = self.sent.items.checked_sub(1).map(|last| &self.items[last]) else {
            return matches!(self.due.back(), Some(ExpectedReply::Aside)) && !goes_alone(item);
        };
        if last.prepares_watch {
            return true;
        }
        if is_bare_run(item) && is_bare_run(last) && !item.is_watched && !last.is_watched {
            return true;
        }
        let next_items = self.requests.get(self.sent.requests).map_or(1, |queued| queued.items);
        let is_asking = matches!(self.detour, Some(Refusal::Ask(_)));
        let overtakes_read =
            |item: &Item<T>| item.way == SendMode::Guarded && self.has_read_on_wire(item.caller);
        let mut next = self.items.range(self.sent.items..).take(next_items);
        !(goes_alone(item) || goes_alone(last) || is_asking || next.any(overtakes_read))
    }

    /// Makes the next request.
    pub(super) fn pack(&mut self) {
        let first = &self.items[self.packed];
        let (mut items, mut form) = (1, RequestForm::Bare);
        if first.in_multi {
            items = self.items.iter().take_while(|item| item.in_multi).count();
            form = RequestForm::Call(None);
        } else if first.way == SendMode::Guarded && !self.is_unguarded {
            let (mut commands, mut bytes, mut is_closed) = (0, 0, false);
            let is_bulk = self.is_foreign && self.items.len() > FIELDS * MAX_CALL_COMMANDS;
            let max_commands = if is_bulk { MAX_BULK_CALL_COMMANDS } else { MAX_CALL_COMMANDS };
            let joins = |item: &&Item<T>| {
                commands += item.block.unwrap_or(1);
                bytes += item.wire.len();
                // A script has a call to itself, so that SCRIPT KILL finds nothing written before it.
                let is_special = item.is_watched
                    || item.is_asking
                    || item.caching.is_some()
                    || item.is_lone_script();
                let fits = !is_closed
                    && !is_special
                    && commands <= max_commands
                    && bytes <= MAX_CALL_BYTES;
                is_closed = item.ends_call;
                fits && item.way == SendMode::Guarded
                    && item.slot == first.slot
                    && (item.caller == first.caller || !self.has_read_on_wire(item.caller))
            };
            items = self.items.range(self.packed..).take_while(joins).count().max(1);
            form = RequestForm::Call(None);
        }
        self.requests.push_back(QueuedRequest { items, form, is_in_doubt: false });
        self.packed += items;
    }

    fn has_read_on_wire(&self, caller: u64) -> bool {
        let mut requests = self.requests.range(..self.sent.requests);
        requests.any(|queued| matches!(queued.form, RequestForm::Bare))
            && self
                .items
                .range(..self.sent.items)
                .any(|sent| sent.caller == caller && matches!(sent.way, SendMode::Read { .. }))
    }
}
