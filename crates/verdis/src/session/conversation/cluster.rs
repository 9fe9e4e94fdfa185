//! The rules for a client that is not to know that its server is a Cluster.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;

use super::Conversation;
use super::outbox::Recipient;
use super::units::Unit;
use crate::connection::Request;
use crate::resp::Arguments;
use crate::session::item::{Item, SendMode};
use crate::session::{Pop, Rules, shape};
use crate::topology::{Scope, slot_of, stored_key};
use crate::verdict::Refusal;

const CROSS_SLOT: &[u8] = b"CROSSSLOT Keys in request don't hash to the same slot";
const ONE_NODE: &[u8] = b"ERR this command is about one node of the Cluster; send it to that node";
const ALL_NODES: &[u8] = b"CROSSSLOT this block has a command for all nodes, or for the connection";

impl Conversation {
    /// Its server has turned out to be of another kind. No command for data may have been sent.
    pub fn set_rules(&mut self, rules: Arc<Rules>) {
        self.session.rules = rules;
        self.session.sharing.is_possible = false;
        self.held = Default::default();
        self.unread_bytes = 0;
        for unit in std::mem::take(&mut self.unread) {
            match unit {
                Unit::Command(command) => self.add_lone_command(command),
                unit => self.add_unit(unit),
            }
        }
    }

    /// The rules that it follows.
    #[must_use]
    pub fn rules(&self) -> &Arc<Rules> {
        &self.session.rules
    }

    /// Gives an item without keys its slot, and refuses one that no single node could run.
    pub(super) fn fit_to_cluster(&mut self, item: &mut Item<Recipient>) {
        let scope_of = |command: Arguments<'_>| Scope::of(&command);
        let scope = item.commands().next().map_or(Scope::Slot, scope_of);
        let watched = self.watched_keys.first().map(|key| slot_of(key));
        if item.block.is_some() || item.unwatches || scope == Scope::Unwatch {
            item.watched_keys = std::mem::take(&mut self.watched_keys).into_iter().collect();
        }
        if matches!(item.way, SendMode::Answered(_)) {
            return;
        }
        if !item.has_slot && (item.way == SendMode::Guarded || item.is_watched) {
            let watched = watched.filter(|_| item.is_watched);
            item.slot = watched.unwrap_or(self.session.rules.home_slot.load(Relaxed));
        }
        let fits_block =
            |scope| matches!(scope, Scope::Slot | Scope::Watch | Scope::Unwatch | Scope::Wait);
        let leaves_watch = item.is_watched && watched.is_some_and(|slot| slot != item.slot);
        let replies = match (item.block, scope) {
            (Some(_), _) if !item.commands().map(scope_of).all(fits_block) => {
                shape::refused(item.block, ALL_NODES)
            }
            (Some(commands), _) if item.spans_slots || leaves_watch => {
                let mut replies = Vec::new();
                shape::queued(commands, &mut replies);
                shape::error(CROSS_SLOT, &mut replies);
                replies
            }
            (Some(_), _) => return,
            (None, Scope::Node) => shape::refused(None, ONE_NODE),
            (None, Scope::Watch) if !self.watch_slot(item) => shape::refused(None, CROSS_SLOT),
            // In a call, it would see only one master.
            (None, Scope::Masters(_) | Scope::Scan) if !item.may_write() => {
                return item.way = SendMode::Read { fits_script: false };
            }
            _ if item.spans_slots && !Pop::parse(&item.wire).is_some_and(|pop| pop.can_split()) => {
                shape::refused(None, CROSS_SLOT)
            }
            _ => return,
        };
        item.answer_with(replies.into());
    }

    /// False if its keys, with those that are watched already, are in several slots.
    fn watch_slot(&mut self, item: &mut Item<Recipient>) -> bool {
        let keys = Arguments::new(&item.wire).skip(1);
        let first = self.watched_keys.first().map(|key| &key[..]).or(keys.clone().next());
        let Some(slot) = first.map(slot_of) else { return true };
        let is_one = keys.clone().all(|key| slot_of(key) == slot);
        if is_one {
            self.watched_keys.extend(keys.map(Bytes::copy_from_slice));
            item.slot = slot;
            item.has_slot = true;
        }
        is_one
    }

    /// The slot whose owner must get the session's own commands without keys, if that matters.
    pub(crate) fn pinned_slot(&self) -> Option<u16> {
        let item = self.session.items.front()?;
        (item.is_pop_step || item.in_multi).then_some(item.slot)
    }

    /// Why the first command must go elsewhere, and its slot if it has one. The connections stay.
    pub(crate) fn take_detour(&mut self) -> Option<(Refusal, Option<u16>)> {
        let refusal = self.session.detour()?.clone();
        // Each step of the command needs ASKING.
        if !matches!(refusal, Refusal::Ask(_)) {
            self.session.detour = None;
        }
        let item = self.session.items.front()?;
        let has_slot = item.has_slot || item.settles || item.way == SendMode::Guarded;
        Some((refusal, has_slot.then_some(item.slot)))
    }

    /// Some slots have another connection from now on. That of a WATCH stays.
    pub(crate) fn nodes_changed(&mut self, now: Instant) {
        self.session.change_nodes(now);
    }

    /// Adds writes that change nothing. The session then opens new keys, and that closes the keys of
    /// the calls that were given up in doubt.
    pub fn block_loose_writes(&mut self) {
        let (rules, database) = (self.session.rules.clone(), self.database());
        let slots: Vec<_> = match rules.is_cluster {
            true => {
                let places = self.session.given_up.keys();
                places.filter(|place| place.0 == database).map(|place| Some(place.1)).collect()
            }
            false => vec![None],
        };
        for slot in slots {
            let key = stored_key(&[&rules.prefix, "session:"].concat(), slot, b"none");
            self.push(Request::of([b"HDEL", &key[..], b"none"]).wire.into());
        }
    }
}
