//! A small, seeded model of servers and of the network to them, for tests of the code without I/O.
//!
//! Every command has the form `NAME key #token`, where the token names one operation. Its reply is its
//! place in the history of all that ran, so a reply shows exactly which run it came from.
//!
//! `VERDIS_SEEDS=7..8` repeats one seed and prints its traffic. A wider range searches for longer.

mod claims;
mod server;

use std::collections::{BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

pub(crate) use claims::{Claim, Fate};
use fastrand::Rng;
pub(crate) use server::{KEYS, Layout, READS, WRITES, command_table};
use server::{Peer, Servers};

use crate::connection::Retry;
use crate::resp::{Arguments, Frames};
use crate::verdict::{Cause, Error};

/// The names of what happened in a run. A test checks them, so that it cannot pass by trying nothing.
pub(crate) type Seen = BTreeSet<&'static str>;

/// Runs `test` with each seed, and checks that all of `expected` happened in some run.
pub(crate) fn for_each_seed(count: u64, expected: &[&str], test: impl Fn(World) -> Seen) {
    let chosen = std::env::var("VERDIS_SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("VERDIS_SEEDS is FIRST..END");
        first.parse::<u64>().unwrap()..end.parse().unwrap()
    });
    let (seeds, mut seen) = (chosen.clone().unwrap_or(0..count), Seen::new());
    for seed in seeds.clone() {
        // The jitter of retries comes from this thread's generator.
        fastrand::seed(seed);
        let world = World::new(seed, seeds.end - seeds.start == 1);
        let result = catch_unwind(AssertUnwindSafe(|| test(world)));
        seen.extend(result.unwrap_or_else(|_| panic!("VERDIS_SEEDS={seed}..{} fails", seed + 1)));
    }
    let missing: Vec<_> = expected.iter().filter(|name| !seen.contains(**name)).collect();
    assert!(chosen.is_some() || missing.is_empty(), "no seed brought about {missing:?}");
}

struct Connection {
    peer: Peer,
    /// Commands that have left and not yet run. After a cut they can still run, however late.
    commands: VecDeque<Vec<u8>>,
    /// Replies that the client has not read, each with the tokens that it refuses.
    replies: VecDeque<(Vec<u8>, Vec<usize>)>,
    /// After a cut, how many more replies get through.
    last_replies: Option<usize>,
}

pub(crate) struct World {
    pub(crate) random: Rng,
    pub(crate) now: Instant,
    pub(crate) servers: Servers,
    /// Whether a fault may remove the keys that Verdis stores.
    pub(crate) evicts: bool,
    connections: Vec<Connection>,
    /// The tokens of the operations that a server has ever refused.
    pub(crate) refused: BTreeSet<usize>,
    faults_left: usize,
    /// One step in this many has a fault.
    calm: usize,
    steps: usize,
    is_traced: bool,
}

impl World {
    fn new(seed: u64, is_traced: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let layouts = [Layout::Single, Layout::Sentinel, Layout::Cluster, Layout::Cluster];
        Self {
            servers: Servers::new(layouts[random.usize(..4)]),
            now: Instant::now(),
            evicts: false,
            connections: Vec::new(),
            refused: BTreeSet::new(),
            faults_left: random.usize(..12),
            calm: random.usize(3..25),
            steps: 0,
            is_traced,
            random,
        }
    }

    pub(crate) fn one_in(&mut self, count: usize) -> bool {
        self.random.usize(..count) == 0
    }

    /// A budget that outlasts all the faults of a run, and `true`; or one that soon runs out.
    pub(crate) fn choose_retry(&mut self) -> (Retry, bool) {
        match self.one_in(4) {
            true => (Retry::new().attempts(self.random.u32(1..4)), false),
            false => (Retry::new().attempts(1000).deadline(Duration::from_secs(60)), true),
        }
    }

    pub(crate) fn trace(&self, event: std::fmt::Arguments<'_>) {
        if self.is_traced {
            eprintln!("{event}");
        }
    }

    pub(crate) fn wait_until(&mut self, moment: Instant) {
        self.now = self.now.max(moment);
        self.step();
    }

    pub(crate) fn connect(&mut self, node: usize, database: i64) -> Result<usize, Error> {
        if self.has_fault() {
            self.happen("unreachable");
            return Err(Cause::Unreachable.into());
        }
        let (commands, replies, last_replies) = Default::default();
        let peer = Peer::new(node, database);
        self.connections.push(Connection { peer, commands, replies, last_replies });
        Ok(self.connections.len() - 1)
    }

    pub(crate) fn is_cut(&self, connection: usize) -> bool {
        self.connections[connection].last_replies.is_some()
    }

    /// Returns how many of the commands left.
    pub(crate) fn send(&mut self, connection: usize, wire: &[u8]) -> usize {
        let mut left = 0;
        for command in Frames::new(wire) {
            self.step();
            if self.is_cut(connection) {
                break;
            }
            self.connections[connection].commands.push_back(command.raw().to_vec());
            left += 1;
        }
        left
    }

    /// Waits for the next reply. `None` if the connection was cut before it.
    pub(crate) fn receive(&mut self, number: usize) -> Option<Vec<u8>> {
        while !self.is_cut(number) && self.connections[number].replies.is_empty() {
            assert!(!self.connections[number].commands.is_empty(), "it waits for no command");
            self.run_next(number);
            self.step();
        }
        let connection = &mut self.connections[number];
        if let Some(count) = &mut connection.last_replies {
            *count = count.checked_sub(1)?;
        }
        connection.replies.pop_front().map(|(reply, _)| reply)
    }

    /// Lets a moment pass, in which a command may run and a fault may strike.
    pub(crate) fn step(&mut self) {
        self.steps += 1;
        assert!(self.steps < 50_000, "it does not end");
        self.now += Duration::from_micros(100);
        self.servers.step(&mut self.random);
        if self.connections.is_empty() {
            return;
        }
        let number = self.random.usize(..self.connections.len());
        if !self.is_cut(number) || self.one_in(4) {
            self.run_next(number);
        }
        if self.has_fault() {
            self.strike();
        }
    }

    fn has_fault(&mut self) -> bool {
        let has_fault = self.faults_left > 0 && self.one_in(self.calm);
        self.faults_left -= usize::from(has_fault);
        has_fault
    }

    fn strike(&mut self) {
        let name = match self.random.usize(..8) {
            0..4 => {
                // The newest connections are those in use.
                let count = self.connections.len();
                let number = self.random.usize(count.saturating_sub(2)..count);
                self.cut(number);
                "cut"
            }
            4 if self.one_in(2) => {
                for number in 0..self.connections.len() {
                    self.cut(number);
                    self.connections[number].commands.clear();
                }
                self.servers.fail_over()
            }
            4 if self.evicts => self.servers.evict(),
            5 if self.one_in(4) => {
                self.connections.iter_mut().for_each(|connection| connection.peer.break_watch());
                "rival"
            }
            _ => self.servers.disturb(&mut self.random),
        };
        self.happen(name);
    }

    fn cut(&mut self, number: usize) {
        let connection = &mut self.connections[number];
        if connection.last_replies.is_none() {
            connection.last_replies = Some(self.random.usize(..=connection.replies.len()));
            if self.random.bool() {
                connection.commands.truncate(self.random.usize(..=connection.commands.len()));
            }
        }
    }

    fn run_next(&mut self, number: usize) {
        let connection = &mut self.connections[number];
        let Some(command) = connection.commands.pop_front() else { return };
        let words: Vec<_> =
            Arguments::new(&command).map(|word| str::from_utf8(word).unwrap_or("")).collect();
        let (reply, refused) = self.servers.answer(&mut connection.peer, &words);
        if self.is_traced {
            let words: Vec<_> = words.iter().filter(|word| word.len() < 1000).copied().collect();
            let (node, is_late) = (connection.peer.node, connection.last_replies.is_some());
            let late = if is_late { " late" } else { "" };
            eprintln!("  c{number} n{node}{late}: {} -> {reply:.200?}", words.join(" "));
        }
        self.refused.extend(&refused);
        connection.replies.push_back((reply.into(), refused));
        if self.is_cut(number) {
            self.servers.seen.insert("late delivery");
        }
    }

    pub(crate) fn happen(&mut self, name: &'static str) {
        self.trace(format_args!("* {name}"));
        self.servers.seen.insert(name);
    }

    /// Runs all that is still on its way.
    pub(crate) fn drain(&mut self) {
        for number in 0..self.connections.len() {
            while !self.connections[number].commands.is_empty() {
                self.run_next(number);
            }
        }
    }

    /// Whether a server refused this operation in a reply that the client never read.
    pub(crate) fn was_refused_unseen(&self, token: usize) -> bool {
        let mut unread = self.connections.iter().flat_map(|connection| &connection.replies);
        unread.any(|(_, refused)| refused.contains(&token))
    }
}
