//! Which of a client's connections each command goes to.

use super::ClusterLink;
use super::lane::{EVENT_CHANNELS, Lane};
use super::link::{Due, Fetch};
use super::merge::Page;
use crate::connection::ReplicaWait;
use crate::internal::{Conversation, Rules};
use crate::resp::{Arguments, Frames};
use crate::session::{each_key, write_error, writes_data};
use crate::topology::{Merge, Scope, slot_of};
use crate::verdict::block_time;

const PING: &[u8] = b"*1\r\n$4\r\nPING\r\n";
const SUBSCRIBERS_ONLY: &[u8] =
    b"': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";

/// A command or a MULTI block, with the commands before it that hold only for it.
struct Unit<'a> {
    wire: &'a [u8],
    commands: usize,
    last: &'a [u8],
    scope: Scope,
    slot: Option<u16>,
    is_block: bool,
    is_asking: bool,
    writes: bool,
}

impl<'a> Unit<'a> {
    fn read(wire: &'a [u8], rules: &Rules) -> Option<Self> {
        let mut unit = None::<Self>;
        for frame in Frames::new(wire) {
            let last = Arguments::new(frame.raw());
            let unit = unit.get_or_insert(Self {
                wire,
                commands: 0,
                last: wire,
                scope: Scope::Slot,
                slot: None,
                is_block: false,
                is_asking: false,
                writes: false,
            });
            let is = |name: &[u8]| {
                last.len() == 1 && last.get(0).is_some_and(|own| own.eq_ignore_ascii_case(name))
            };
            unit.wire = &wire[..frame.offset_in(wire) + frame.raw().len()];
            unit.commands += 1;
            unit.is_block |= is(b"MULTI");
            unit.is_asking |= is(b"ASKING");
            unit.scope = if unit.is_block { Scope::Slot } else { Scope::of(&last) };
            // A pop's wait takes nothing for good.
            unit.writes |= writes_data(&last, rules) && block_time(last.clone()).is_zero();
            each_key(&last, rules, |key| _ = unit.slot.get_or_insert_with(|| slot_of(key)));
            let is_whole = if unit.is_block { is(b"EXEC") } else { unit.scope != Scope::Prefix };
            unit.last = frame.raw();
            if is_whole {
                break;
            }
        }
        unit
    }

    fn words(&self) -> Arguments<'a> {
        Arguments::new(self.last)
    }

    fn has_word(&self, is_wanted: impl Fn(&[u8]) -> bool) -> bool {
        self.words().skip(1).any(is_wanted)
    }
}

impl ClusterLink {
    pub(super) fn route(&mut self, conversation: &Conversation) {
        let mut wire = std::mem::take(&mut self.outgoing);
        let mut rest = &wire[..];
        while let Some(unit) = Unit::read(rest, conversation.rules()) {
            if self.needs_new_map(&unit) && !self.has_new_map() {
                break;
            }
            rest = &rest[unit.wire.len()..];
            if unit.scope == Scope::Subscription {
                // The PING that marks its end. Each lane sends one of its own.
                rest = &rest[Frames::new(rest).next().map_or(0, |ping| ping.raw().len())..];
                self.subscribe(&unit);
            } else {
                self.send(&unit, conversation.pinned_slot());
            }
        }
        self.detour = None;
        if rest.is_empty() {
            self.fetch = Fetch::None;
        }
        wire.drain(..wire.len() - rest.len());
        wire.shrink_to(1 << 20);
        self.outgoing = wire;
    }

    /// No redirect would show that these have missed a master or a slot.
    fn needs_new_map(&self, unit: &Unit<'_>) -> bool {
        let is_last = |(page, _): (Page, _)| page.master + 1 == self.routes.masters().len();
        match unit.scope {
            Scope::Scan => Page::of(&unit.words(), &self.routes).is_some_and(is_last),
            scope => matches!(scope, Scope::Masters(Merge::Change | Merge::Sum | Merge::Union)),
        }
    }

    /// If not, it has one fetched. A new map can be taken in only while no reply is due.
    fn has_new_map(&mut self) -> bool {
        match self.fetch {
            Fetch::Done => return true,
            Fetch::None if self.due.is_empty() => self.fetch = Fetch::Running(self.nodes.refresh()),
            _ => {}
        }
        false
    }

    fn lane_for(&mut self, unit: &Unit<'_>, pinned_slot: Option<u16>) -> usize {
        // A commit on any other connection would run without its WATCH.
        let needs_watch = unit.is_block || matches!(unit.scope, Scope::Watch | Scope::Unwatch);
        if let Some(lane) = self.watcher.filter(|_| needs_watch) {
            return lane;
        }
        let node = match (&self.detour, unit.slot) {
            (Some(node), _) if unit.is_asking || unit.slot.is_none() => node,
            (_, slot) => slot.or(pinned_slot).map_or(self.home(), |slot| self.owner(slot)),
        };
        self.lane_to(&node.clone())
    }

    fn masters(&mut self) -> Vec<usize> {
        self.routes.clone().masters().iter().map(|master| self.lane_to(master)).collect()
    }

    fn lanes_where(&self, is_wanted: impl Fn(&Lane) -> bool) -> Vec<usize> {
        (0..self.lanes.len()).filter(|&place| is_wanted(&self.lanes[place])).collect()
    }

    fn send(&mut self, unit: &Unit<'_>, pinned_slot: Option<u16>) {
        // In RESP2, a subscriber may run next to nothing. Only a node that it has subscribed on says so.
        let is_reset = unit.last.eq_ignore_ascii_case(b"*1\r\n$5\r\nRESET\r\n");
        let confined = self.lanes.iter().position(|lane| lane.subscriptions.any());
        if let Some(lane) = confined.filter(|_| !self.is_resp3 && !is_reset) {
            return self.send_as_subscriber(lane, unit);
        }
        let lane = self.lane_for(unit, pinned_slot);
        let (lanes, merge) = match unit.scope {
            Scope::Connections => (self.lanes_for_setting(unit, lane, is_reset), Merge::Setting),
            Scope::Wait => (self.lanes_where(|lane| lane.has_written), Merge::Least),
            Scope::Masters(merge) => (self.lanes_for_all(merge), merge),
            _ => return self.send_to(lane, unit),
        };
        let lanes = if lanes.is_empty() { vec![lane] } else { lanes };
        // No single node could use what comes before the command.
        let (command, prefixes) = (unit.last, unit.commands - 1);
        if prefixes > 0 {
            self.lanes[lanes[0]].send(
                &unit.wire[..unit.wire.len() - command.len()],
                prefixes,
                false,
            );
            self.due.push_back(Due::Replies { lane: lanes[0], count: prefixes });
        }
        lanes.iter().for_each(|&lane| self.lanes[lane].send(command, 1, unit.writes));
        self.due.push_back(Due::Merged { lanes, merge, replies: Vec::new() });
    }

    fn send_as_subscriber(&mut self, lane: usize, unit: &Unit<'_>) {
        if unit.slot.is_none() {
            self.lanes[lane].send(unit.wire, unit.commands, false);
            return self.due.push_back(Due::Replies { lane, count: unit.commands });
        }
        // The node would redirect it before it refuses it.
        let (name, mut reply) = (unit.words().get(0).unwrap_or_default(), Vec::new());
        let line = [b"ERR Can't execute '", &name.to_ascii_lowercase()[..], SUBSCRIBERS_ONLY];
        write_error(&line.concat(), &mut reply);
        self.lanes[lane].send(PING, 1, false);
        self.due.push_back(Due::Replaced { lane, reply: reply.into() });
    }

    fn send_to(&mut self, lane: usize, unit: &Unit<'_>) {
        let mut count = unit.commands;
        if let Some((page, command)) = (unit.scope == Scope::Scan && count == 1)
            .then(|| Page::of(&unit.words(), &self.routes))
            .flatten()
        {
            let lane = self.masters()[page.master];
            self.lanes[lane].send(&command, 1, false);
            return self.due.push_back(Due::Page { lane, page });
        }
        self.lanes[lane].send(unit.wire, count, unit.writes);
        let last = match unit.scope {
            Scope::Watch => {
                Some(Due::Watch { lane, is_first: self.watcher.replace(lane).is_none() })
            }
            // The session sends it again with its command, so it must not hold for another.
            Scope::Prefix => {
                self.lanes[lane].send(PING, 1, false);
                let lanes = vec![lane, lane];
                Some(Due::Merged { lanes, merge: Merge::First, replies: Vec::new() })
            }
            _ => None,
        };
        if unit.is_block || unit.scope == Scope::Unwatch {
            self.watcher = None;
        }
        count -= last.iter().len();
        match self.due.back_mut() {
            Some(Due::Replies { lane: earlier, count: more }) if *earlier == lane => *more += count,
            _ if count > 0 => self.due.push_back(Due::Replies { lane, count }),
            _ => {}
        }
        self.due.extend(last);
    }

    /// The open connections, after `first`. Those that open later are set up by the conversation's record.
    fn lanes_for_setting(&mut self, unit: &Unit<'_>, first: usize, is_reset: bool) -> Vec<usize> {
        let mut lanes = self.lanes_where(Lane::is_open);
        let is_tracking =
            unit.words().get(1).is_some_and(|word| word.eq_ignore_ascii_case(b"TRACKING"));
        if is_tracking && unit.has_word(|word| word.eq_ignore_ascii_case(b"BCAST")) {
            self.listen_to_all();
            lanes.extend(self.masters());
        }
        for lane in &mut self.lanes {
            lane.held.wait.iter_mut().for_each(ReplicaWait::login_changed);
            lane.shard_channels *= i64::from(!is_reset);
        }
        self.watcher.take_if(|_| is_reset);
        with_first(first, lanes)
    }

    fn lanes_for_all(&mut self, merge: Merge) -> Vec<usize> {
        let (down, up): (Vec<_>, Vec<_>) = self
            .masters()
            .into_iter()
            .partition(|&lane| self.nodes.is_down(&self.lanes[lane].node));
        let is_closed = |lane: &usize| !self.lanes[*lane].is_open();
        match merge {
            Merge::Cache | Merge::Exists if !up.is_empty() => up,
            // That lane refuses it, so it runs nowhere.
            Merge::Change if down.iter().any(is_closed) => {
                down.into_iter().filter(is_closed).collect()
            }
            _ => [up, down].concat(),
        }
    }

    /// The Cluster passes a message to all its nodes, so one node has the client's channels. But shard
    /// channels are on their slot's owner, and each master has keyspace events of its own.
    fn subscribe(&mut self, unit: &Unit<'_>) {
        let name = unit.words().get(0).unwrap_or_default().to_ascii_uppercase();
        let is_about_shards = matches!(&name[..], b"SSUBSCRIBE" | b"SUNSUBSCRIBE");
        let kept = self.listener.filter(|&lane| self.lanes[lane].subscriptions.any());
        let listener = kept.unwrap_or_else(|| self.lane_to(&self.home().clone()));
        self.listener = Some(listener);
        let may_match_events = |word: &[u8]| {
            let literal = word.split(|byte| b"*?[\\".contains(byte)).next().unwrap_or_default();
            EVENT_CHANNELS.iter().any(|start| {
                word.starts_with(start) || (name == b"PSUBSCRIBE" && start.starts_with(literal))
            })
        };
        if !is_about_shards && unit.has_word(may_match_events) {
            self.listen_to_all();
        }
        let mut lanes = match unit.words().get(1) {
            Some(channel) if is_about_shards => {
                vec![self.lane_to(&self.owner(slot_of(channel)).clone())]
            }
            None if is_about_shards => self.lanes_where(|lane| lane.shard_channels > 0),
            _ if self.listens_to_all() => with_first(listener, self.masters()),
            _ => Vec::new(),
        };
        if lanes.is_empty() {
            lanes.push(listener);
        }
        for &place in &lanes {
            let lane = &mut self.lanes[place];
            lane.is_echo = place != listener;
            lane.is_about_shards = is_about_shards;
            lane.subscribe(unit.last);
        }
        self.due.push_back(Due::Merged { lanes, merge: Merge::First, replies: Vec::new() });
    }
}

fn with_first(first: usize, mut lanes: Vec<usize>) -> Vec<usize> {
    lanes.push(first);
    lanes.sort_unstable_by_key(|&lane| (lane != first, lane));
    lanes.dedup();
    lanes
}
