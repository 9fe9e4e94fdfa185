//! Drives sessions through seeded faults, and holds their replies against what the model servers ran.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::{Conversation, Item, ItemEnd, Rules, Session};
use crate::connection::Request;
use crate::resp::{Frames, Reply, encode};
use crate::simulation::{
    Claim, Fate, KEYS, Layout, READS, Seen, WRITES, World, command_table, for_each_seed,
};
use crate::verdict::{Cause, Error, Refusal};

const FAULTS: &[&str] = &[
    "cut",
    "late delivery",
    "unreachable",
    "failover",
    "eviction",
    "MOVED",
    "ASK",
    "TRYAGAIN",
    "OOM",
    "NOREPLICAS",
    "NOSCRIPT",
    "found",
    "absent",
    "gap",
    "gone",
    "unusual",
    "MULTI",
    "blocked MULTI",
];

#[test]
fn the_writes_of_many_callers_apply_once_and_in_order() {
    let expected = [FAULTS, &["withdrawal", "unknown"]].concat();
    for_each_seed(1000, &expected, |world| Callers::new(world).run());
}

#[test]
fn a_conversation_gives_each_command_its_own_reply() {
    let expected = [FAULTS, &["void", "conflict", "commit", "unknown"]].concat();
    for_each_seed(1000, &expected, |world| Client::new(world).run());
}

/// What both tests need: the operations so far, and one connection at a time.
struct Bench {
    world: World,
    rules: Arc<Rules>,
    claims: Vec<Claim>,
    /// There are retries enough to outlast the faults.
    can_persist: bool,
    /// Its node and its number.
    connection: Option<(usize, usize)>,
    /// Commands that have left and have no reply yet.
    left: usize,
    units_to_come: usize,
}

impl Bench {
    fn new(mut world: World) -> Self {
        world.evicts = true;
        let ((retry, can_persist), layout) = (world.choose_retry(), world.servers.layout);
        let rules = Arc::new(Rules {
            retry,
            is_cluster: layout == Layout::Cluster,
            fails_over: layout != Layout::Single,
            table: command_table().into(),
            ..Rules::default()
        });
        let (claims, units_to_come) = (Vec::new(), world.random.usize(1..40));
        Self { world, rules, claims, can_persist, connection: None, left: 0, units_to_come }
    }

    /// Makes a command or a block. Returns its tokens, and whether it is a block.
    fn new_unit(&mut self, like: &Claim, keys: [&'static str; 2]) -> (Range<usize>, bool) {
        self.units_to_come -= 1;
        let (first, is_block) = (self.claims.len(), like.needs_watch || self.world.one_in(5));
        for place in 0..if is_block { self.world.random.usize(1..4) } else { 1 } {
            let names = if self.world.one_in(3) { READS } else { WRITES };
            let name = names[usize::from(self.world.one_in(10))];
            let key = keys[self.world.random.usize(..2)];
            self.claims.push(Claim { name, key, joins_previous: place > 0, ..like.clone() });
        }
        (first..self.claims.len(), is_block)
    }

    /// Judges a unit by its replies: one, or those from MULTI to EXEC.
    fn replied(&mut self, tokens: Range<usize>, is_block: bool, frames: &[Reply<'_>]) {
        assert_eq!(frames.len(), if is_block { tokens.len() + 2 } else { 1 }, "for {tokens:?}");
        let last = frames[frames.len() - 1];
        if is_block {
            assert!(frames[0].is_status("OK"), "MULTI of {tokens:?} got another's reply");
            assert!(!last.is_nil() || self.claims[tokens.start].needs_watch, "a false conflict");
            self.world.servers.seen.insert(if last.is_nil() { "conflict" } else { "commit" });
        }
        let fates: Vec<_> = match last.is_array() {
            true => last.elements().map(Fate::of).collect(),
            false if last.is_nil() => vec![Fate::NotRun; tokens.len()],
            false => vec![Fate::of(last); tokens.len()],
        };
        let says = |text| last.raw().escape_ascii().to_string().contains(text);
        self.settle(tokens, &fates, says("key is gone"));
    }

    fn settle(&mut self, tokens: Range<usize>, fates: &[Fate], is_key_lost: bool) {
        self.world.trace(format_args!("{tokens:?} are {fates:?}"));
        assert_eq!(fates.len(), tokens.len());
        let unit = &mut self.claims[tokens.clone()];
        if fates.contains(&Fate::Unknown) {
            let seen = &mut self.world.servers.seen;
            let is_unguarded = unit.iter().any(|claim| [WRITES[1], READS[1]].contains(&claim.name));
            let was_lost = is_key_lost && (seen.contains("eviction") || seen.contains("failover"));
            assert!(!self.can_persist || is_unguarded || was_lost, "{tokens:?} stay in doubt");
            seen.insert("unknown");
        }
        for (claim, &fate) in unit.iter_mut().zip(fates) {
            assert!(claim.fate.replace(fate).is_none(), "{tokens:?} end twice");
            claim.may_be_overtaken = fate == Fate::Unknown;
        }
    }

    /// Makes sure of a connection to `node`. One that is cut is found out only by using it.
    fn connect(&mut self, node: usize, database: i64) -> Result<(), Error> {
        if self.connection.is_none_or(|(old, _)| old != node) {
            self.connection = None;
            self.connection = Some((node, self.world.connect(node, database)?));
        }
        Ok(())
    }

    fn send(&mut self, request: &Request) {
        self.left += self.world.send(self.connection.unwrap().1, &request.wire);
    }

    /// The next reply, or after a cut the number of unanswered commands that had left.
    fn receive(&mut self) -> Result<Vec<u8>, usize> {
        let Some(reply) = self.world.receive(self.connection.unwrap().1) else {
            self.connection = None;
            return Err(std::mem::take(&mut self.left));
        };
        self.left -= 1;
        Ok(reply)
    }

    /// Now and then, lets more time pass than a retry budget or a session's key lasts.
    fn rest(&mut self) {
        if self.world.one_in(4) {
            let seconds = [70, 400][self.world.random.usize(..2)];
            self.world.trace(format_args!("{seconds} s pass"));
            self.world.now += Duration::from_secs(seconds);
        }
    }

    fn finish(mut self) -> Seen {
        self.world.drain();
        self.world.check(&self.claims)
    }
}

fn node_at(address: &str) -> usize {
    address.strip_prefix("node:").unwrap().parse().unwrap()
}

/// A unit's tokens, and whether it is a block.
type Unit = (Range<usize>, bool);

/// Stands where the driver does, with the session of one slot.
struct Callers {
    bench: Bench,
    session: Session<Unit>,
    /// The slot's master, as last heard.
    master: usize,
}

impl Callers {
    fn new(world: World) -> Self {
        let bench = Bench::new(world);
        let mut session = Session::new(bench.rules.clone(), 0, 0, false);
        session.use_connection(true);
        Self { session, bench, master: 0 }
    }

    fn run(mut self) -> Seen {
        while self.bench.units_to_come > 0 || !self.session.is_idle() {
            self.bench.world.step();
            if self.session.is_idle() {
                self.bench.rest();
            }
            let mut ended = Vec::new();
            let done = &mut |unit, _, outcome: ItemEnd<'_>| {
                ended.push(match outcome {
                    ItemEnd::Replied(frames) => (unit, Ok(frames.to_vec())),
                    ItemEnd::Unknown(error, _) => (unit, Err((Fate::Unknown, error.cause()))),
                    ItemEnd::NotRun(error) => (unit, Err((Fate::NotRun, error.cause()))),
                });
            };
            match self.bench.world.random.usize(..60) {
                0 => {
                    self.bench.world.happen("withdrawal");
                    let caller = self.bench.world.random.u64(..3);
                    self.session.withdraw(caller, &Cause::Cancelled.into(), done);
                }
                1..20 if self.bench.units_to_come > 0 => self.push(),
                20..40 if self.session.is_waiting() => self.receive(done),
                40.. if self.session.has_more() => self.send(done),
                _ => {}
            }
            for ((tokens, is_block), outcome) in ended {
                match outcome {
                    Ok(frames) => {
                        let frames: Vec<_> = Frames::new(&frames).collect();
                        self.bench.replied(tokens, is_block, &frames);
                    }
                    Err((fate, cause)) => {
                        let fates = vec![fate; tokens.len()];
                        self.bench.settle(tokens, &fates, cause == Cause::SessionLost);
                    }
                }
            }
        }
        self.bench.finish()
    }

    fn push(&mut self) {
        let caller = self.bench.world.random.u64(..3);
        let (tokens, is_block) =
            self.bench.new_unit(&Claim { caller, ..Claim::default() }, KEYS[0]);
        let mut wire = Vec::new();
        tokens.clone().for_each(|token| self.bench.claims[token].encode(token, &mut wire));
        let (block, rules) = (is_block.then_some(tokens.len()), &self.bench.rules);
        self.session.push(Item::new((tokens, is_block), caller, wire.into(), block, rules));
    }

    fn send(&mut self, done: &mut impl FnMut(Unit, u32, ItemEnd<'_>)) {
        let bench = &mut self.bench;
        self.session.resume_at().into_iter().for_each(|moment| bench.world.wait_until(moment));
        if !self.session.is_waiting() {
            if self.session.detour().is_some() || bench.connection.is_none() {
                self.master = bench.world.servers.owners[0];
            }
            let node = match self.session.detour() {
                Some(Refusal::Moved(address) | Refusal::Ask(address)) => node_at(address),
                _ => self.master,
            };
            if bench.connection.is_some_and(|(old, _)| old != node) {
                self.session.use_connection(true);
            }
            if let Err(error) = bench.connect(node, 0) {
                return self.session.lost(0, &error, bench.world.now, done);
            }
        }
        let mut request = Request::default();
        while self.session.send(bench.world.now, &mut request, done) {}
        bench.send(&request);
    }

    fn receive(&mut self, done: &mut impl FnMut(Unit, u32, ItemEnd<'_>)) {
        let (reply, now) = (self.bench.receive(), self.bench.world.now);
        match reply {
            Ok(reply) => self.session.reply(Reply::new(&reply), now, done),
            Err(left) => self.session.lost(left, &Cause::Closed.into(), now, done),
        }
    }
}

/// What the client expects replies to.
enum Expected {
    Unit(Unit),
    Select(i64),
    /// This many replies that say OK or QUEUED.
    Plain(usize),
}

/// Another client's connection, and the proxy that carries it.
struct Client {
    bench: Bench,
    conversation: Conversation,
    /// Commands that the client has written and the proxy has not read yet.
    unread: VecDeque<Vec<u8>>,
    expected: Vec<Expected>,
    replies: Vec<u8>,
    next_node: Option<usize>,
}

impl Client {
    fn new(world: World) -> Self {
        let bench = Bench::new(world);
        let mut conversation = Conversation::new(bench.rules.clone(), 0, false).unwrap();
        conversation.keep_connection();
        let (unread, expected, replies, next_node) = Default::default();
        Self { bench, conversation, unread, expected, replies, next_node }
    }

    fn run(mut self) -> Seen {
        while self.bench.units_to_come > 0
            || !self.unread.is_empty()
            || !self.conversation.is_idle()
        {
            self.bench.world.step();
            if self.conversation.is_idle() {
                self.bench.rest();
            }
            match self.bench.world.random.usize(..4) {
                0 | 1 => self.push(),
                2 if self.conversation.is_waiting() => self.receive(),
                _ => self.send(),
            }
            self.replies.extend(self.conversation.take_replies());
        }
        self.judge()
    }

    fn write(&mut self, words: &[&str]) {
        let mut command = Vec::new();
        encode(&mut command, words);
        self.unread.push_back(command);
    }

    fn push(&mut self) {
        if self.unread.is_empty() && self.bench.units_to_come > 0 {
            self.write_more();
        }
        self.unread.pop_front().map(|command| self.conversation.push(command.into()));
    }

    fn write_more(&mut self) {
        let is_cluster = self.bench.rules.is_cluster;
        let keys = KEYS[usize::from(self.bench.world.one_in(4))];
        let kind = self.bench.world.random.usize(..12);
        if kind == 0 && !is_cluster {
            let database = self.bench.world.random.i64(0..2);
            self.write(&["SELECT", &database.to_string()]);
            return self.expected.push(Expected::Select(database));
        }
        let needs_watch = kind < 4;
        if needs_watch {
            self.write(&["WATCH", keys[0]]);
            self.expected.push(Expected::Plain(1));
        }
        if kind == 1 {
            self.write(&["MULTI"]);
            self.write(&[WRITES[0], keys[0], "discarded"]);
            self.write(&["DISCARD"]);
            return self.expected.push(Expected::Plain(3));
        }
        let (tokens, is_block) =
            self.bench.new_unit(&Claim { needs_watch, ..Claim::default() }, keys);
        if is_block {
            self.write(&["MULTI"]);
        }
        for token in tokens.clone() {
            self.write(&self.bench.claims[token].words(token).each_ref().map(String::as_str));
        }
        if is_block {
            self.write(&["EXEC"]);
        }
        self.expected.push(Expected::Unit((tokens, is_block)));
    }

    fn send(&mut self) {
        let (bench, conversation) = (&mut self.bench, &mut self.conversation);
        conversation.resume_at().into_iter().for_each(|moment| bench.world.wait_until(moment));
        if let (Some(address), Some(_)) = (conversation.wanted_elsewhere(), bench.connection) {
            self.next_node = address.map(node_at);
            bench.connection = None;
            conversation.leave(bench.world.now);
        }
        if bench.connection.is_none() {
            let node = self.next_node.take().unwrap_or(bench.world.servers.owners[0]);
            if let Err(error) = bench.connect(node, conversation.database()) {
                return conversation.lost(&error, bench.world.now);
            }
        }
        let mut request = Request::default();
        conversation.fill(bench.world.now, &mut request);
        bench.send(&request);
    }

    fn receive(&mut self) {
        let (reply, now) = (self.bench.receive(), self.bench.world.now);
        match reply {
            Ok(reply) => self.conversation.reply(&reply, now),
            // Not every driver can tell how much has left.
            Err(_) if self.bench.world.one_in(2) => {
                self.conversation.lost(&Cause::Closed.into(), now);
            }
            Err(left) => self.conversation.lost_after(left, &Cause::Closed.into(), now),
        }
    }

    fn judge(mut self) -> Seen {
        let (mut frames, mut database) = (Frames::new(&self.replies), 0);
        self.bench.world.trace(format_args!("the client read {}", self.replies.escape_ascii()));
        for expected in self.expected {
            let mut next = || frames.next().expect("a command has no reply");
            match expected {
                Expected::Select(number) if next().is_status("OK") => database = number,
                Expected::Select(_) => assert!(!self.bench.can_persist, "a SELECT did not run"),
                Expected::Plain(count) => (0..count).for_each(|_| {
                    let reply = next();
                    let is_plain = reply.is_status("OK") || reply.is_status("QUEUED");
                    assert!(is_plain || reply.raw().starts_with(b"-"), "it is another's reply");
                }),
                Expected::Unit((tokens, is_block)) => {
                    let own: Vec<_> =
                        (0..tokens.len() + 2 * usize::from(is_block)).map(|_| next()).collect();
                    tokens.clone().for_each(|token| self.bench.claims[token].database = database);
                    self.bench.replied(tokens, is_block, &own);
                }
            }
        }
        assert!(frames.next().is_none(), "a reply is left over");
        self.bench.finish()
    }
}
