//! Drives the machine through seeded faults, and holds its reports against what the model servers ran.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::{Action, Connected, Machine, Need, Policy, ScriptTerms, SlotMap, Survey, Wanted};
use crate::batch::{Batch, Report};
use crate::connection::{Delivery, Window};
use crate::receipt::{Baseline, Receipts};
use crate::simulation::{
    Claim, Fate, KEYS, Layout, Seen, WRITES, World, command_table, for_each_seed,
};
use crate::topology::{KeyMap, slot_of};
use crate::{Audit, Cause, Verdict};

#[test]
fn every_verdict_is_true_whatever_the_faults() {
    let expected = [
        ["cut", "late delivery", "unreachable", "failover", "stop"].as_slice(),
        &["MOVED", "ASK", "TRYAGAIN", "READONLY", "OOM", "BUSY", "NOSCRIPT", "found", "absent"],
        &["confirmed", "failed", "unknown", "not_run"],
    ];
    for_each_seed(1500, &expected.concat(), |world| Stream::new(world).run());
}

#[derive(Clone, PartialEq)]
struct Map {
    layout: Layout,
    slots: [u16; 2],
    owners: [usize; 2],
}

impl Map {
    fn of(world: &World) -> Self {
        static SLOTS: LazyLock<[u16; 2]> =
            LazyLock::new(|| KEYS.map(|keys| slot_of(keys[0].as_bytes())));
        Self { layout: world.servers.layout, slots: *SLOTS, owners: world.servers.owners }
    }
}

impl SlotMap for Map {
    type Node = usize;

    fn owner(&self, slot: u16) -> &usize {
        match slot {
            _ if slot == self.slots[1] => &self.owners[1],
            _ if slot == self.slots[0] || slot == 0 => &self.owners[0],
            // A node that is never used, so that closing off another one stays cheap.
            _ => &usize::MAX,
        }
    }

    fn named(&self, _: &usize, address: &str) -> Option<usize> {
        address.strip_prefix("node:")?.parse().ok()
    }

    fn is_cluster(&self) -> bool {
        self.layout == Layout::Cluster
    }

    fn fails_over(&self) -> bool {
        self.layout != Layout::Single
    }

    fn may_find_master(&self) -> bool {
        self.fails_over()
    }
}

struct Flight {
    connection: usize,
    commands: usize,
    sent: usize,
    weight: usize,
}

/// Stands where the Tokio driver does.
struct Stream {
    world: World,
    machine: Machine<Map>,
    keys: KeyMap,
    /// The client's map, which is renewed only after the machine has cast doubt on it.
    map: Option<Map>,
    channels: Vec<Option<usize>>,
    flights: VecDeque<Flight>,
    has_script: bool,
    claims: Vec<Claim>,
    reported: usize,
    has_only_ids: bool,
    /// There are retries enough, and nobody has stopped it.
    can_persist: bool,
}

impl Stream {
    fn new(mut world: World) -> Self {
        let (retry, can_persist) = world.choose_retry();
        let window = Window { commands: world.random.usize(3..30), bytes: 1 << 20 };
        let policy = Policy {
            window,
            retry: Some(retry),
            default_database: 0,
            receipts: Receipts::new(),
            audit: Audit::new(),
            is_exactly_once: false,
            actor: None,
        };
        Self {
            machine: Machine::new(policy),
            keys: KeyMap::new(command_table()),
            map: None,
            channels: Vec::new(),
            flights: VecDeque::new(),
            has_script: false,
            claims: Vec::new(),
            reported: 0,
            has_only_ids: world.one_in(4),
            can_persist,
            world,
        }
    }

    fn run(mut self) -> Seen {
        let mut batches = self.world.random.u64(1..6);
        loop {
            self.world.step();
            if batches > 0 && !self.machine.is_full() && self.world.one_in(2) {
                batches -= 1;
                let batch = self.new_batch();
                self.machine.push(batch, batches);
            }
            if self.world.one_in(200) {
                self.world.happen("stop");
                self.machine.stop();
                self.can_persist = false;
            }
            let need = self.machine.poll(self.world.now);
            self.carry_out();
            while let Some(report) = self.machine.take_report() {
                self.take(&report);
            }
            if need == Need::Nothing && batches == 0 {
                break;
            }
            self.meet(need);
        }
        self.world.drain();
        for (token, claim) in self.claims.iter_mut().enumerate() {
            // A server can refuse an operation and run a later one. The first still runs if that
            // refusal is lost and it is resent, or if an earlier copy of it arrives late.
            let can_arrive_late =
                claim.fate == Some(Fate::Unknown) && self.world.refused.contains(&token);
            claim.may_be_overtaken &= can_arrive_late || self.world.was_refused_unseen(token);
        }
        self.world.check(&self.claims)
    }

    fn new_batch(&mut self) -> Batch {
        let (mut batch, random) = (Batch::new(), &mut self.world.random);
        let is_cluster = self.world.servers.layout == Layout::Cluster;
        let database = i64::from(!is_cluster && random.usize(..6) == 0);
        batch.database(database);
        // Some batches are of one kind, since mixed ones take other paths.
        let kinds = match random.usize(..6) {
            _ if self.has_only_ids => 2..3,
            kind @ 0..3 => kind..kind + 1,
            _ => 0..3,
        };
        for _ in 0..random.usize(..9) {
            let (kind, keys) = (random.usize(kinds.clone()), KEYS[random.usize(..2)]);
            let (is_group, first) = (random.usize(..4) == 0, self.claims.len());
            let mut group = Batch::new();
            for place in 0..if is_group { random.usize(1..4) } else { 1 } {
                let claim = Claim {
                    name: WRITES[0],
                    key: keys[random.usize(..2)],
                    database,
                    joins_previous: place > 0,
                    may_repeat: kind == 1,
                    may_be_overtaken: kind > 0,
                    ..Claim::default()
                };
                group.push_arguments(claim.words(first + place));
                self.claims.push(claim);
            }
            let queued = match is_group {
                true => batch.push_group(group),
                false => batch.push_arguments(group.command(0)),
            };
            match kind {
                1 => _ = queued.safe_to_resend(),
                2 => _ = queued.once(format!("id{first}")),
                _ => {}
            }
        }
        batch
    }

    fn take(&mut self, report: &Report) {
        for op in report {
            self.world.trace(format_args!("#{} is {op:?}", self.reported));
            self.world.servers.seen.insert(op.verdict().as_str());
            let is_settled = op.verdict() != Verdict::Unknown;
            assert!(is_settled || !(self.has_only_ids && self.can_persist) || self.was_refused());
            let fate = match op.verdict() {
                Verdict::Confirmed => Fate::of(op.reply().unwrap()),
                _ if op.effects_possible() => Fate::Unknown,
                _ => Fate::NotRun,
            };
            self.claims[self.reported].fate = Some(fate);
            self.reported += 1;
        }
    }

    /// After a refusal, a resend can be given up for the sake of order.
    fn was_refused(&self) -> bool {
        let faults = ["OOM", "BUSY", "LOADING", "NOREPLICAS", "NOSCRIPT", "READONLY", "MOVED"];
        faults.iter().chain(&["migration"]).any(|fault| self.world.servers.seen.contains(fault))
    }

    fn carry_out(&mut self) {
        while let Some(action) = self.machine.next_action() {
            match action {
                Action::Send(channel, segment) => {
                    let connection = self.channels[channel].unwrap();
                    let sent = self.world.send(connection, &segment.wire);
                    let (commands, weight) = (segment.commands, segment.weight);
                    self.flights.push_back(Flight { connection, commands, sent, weight });
                    let own = self.flights.iter().filter(|flight| flight.connection == connection);
                    let in_flight: usize = own.map(|flight| flight.weight).sum();
                    assert!(in_flight <= self.machine.policy.window.commands, "past the window");
                }
                Action::ApplyRefusal(..) | Action::DistrustMap => self.map = None,
                Action::NoteScript { is_loaded, .. } => self.has_script = is_loaded,
                Action::CloseChannels => {
                    assert!(self.flights.is_empty(), "channels close under a flight");
                    self.channels.clear();
                }
                Action::ForgetServerState(_) => {}
                Action::Retire(_) | Action::Submit { .. } => {
                    panic!("nothing in the model calls for this action")
                }
            }
        }
    }

    fn meet(&mut self, need: Need<usize>) {
        if !matches!(need, Need::Delivery | Need::Nothing) && self.world.one_in(2) {
            self.machine.flush();
            self.carry_out();
        }
        match need {
            Need::Survey(number) => {
                let map = self.map();
                let keys = (map.is_cluster() || self.machine.batch(number).has_ids())
                    .then(|| self.keys.clone());
                self.machine.surveyed(number, Ok(Survey { map, keys }));
            }
            Need::Keys(number) => {
                let keys = (!self.world.one_in(8)).then(|| self.keys.clone());
                self.machine.keys_found(number, keys);
            }
            Need::Connection(wanted) => {
                let connected = self.connect(&wanted);
                self.machine.connected(wanted.channel, connected);
            }
            Need::Delivery => {
                let Flight { connection, commands, sent, .. } = self.flights.pop_front().unwrap();
                let replies: Vec<_> =
                    (0..sent).map_while(|_| self.world.receive(connection)).collect();
                let error = (replies.len() < commands).then(|| Cause::Closed.into());
                let bytes = replies.concat().into();
                self.machine.delivered(&Delivery { bytes, sent, pushes: Vec::new(), error });
            }
            Need::Time(moment) => self.world.wait_until(moment),
            Need::Round(moment) => {
                self.world.wait_until(moment);
                let map = Some(self.map()).filter(|_| !self.world.one_in(8));
                self.machine.start_round(map);
            }
            Need::Results => panic!("nothing is with a session"),
            Need::Nothing => {}
        }
    }

    fn map(&mut self) -> Map {
        self.map.get_or_insert_with(|| Map::of(&self.world)).clone()
    }

    fn connect(&mut self, wanted: &Wanted<usize>) -> Result<Connected, crate::Error> {
        self.channels.resize(self.channels.len().max(wanted.channel + 1), None);
        let held = &mut self.channels[wanted.channel];
        if held.is_none_or(|connection| wanted.may_replace && self.world.is_cut(connection)) {
            *held = Some(self.world.connect(wanted.node, wanted.kind.database)?);
        }
        let terms = || ScriptTerms {
            baseline: Arc::new(Baseline::new(&Receipts::new(), std::iter::empty())),
            expires: self.world.now + Duration::from_millis(5),
            receipts_last: Duration::from_secs(60),
            has_all_keys: true,
            min_replicas: None,
        };
        Ok(Connected {
            multi: wanted.multi.then_some(Ok(())),
            script_terms: wanted.script_terms.then(terms),
            is_script_loaded: self.has_script,
        })
    }
}
