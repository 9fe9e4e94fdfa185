//! Follows the commands of another client's connection, and carries them through a [`Session`].
//!
//! The driver owns the socket. It calls [`push`](Conversation::push) for each of the client's commands,
//! writes what [`output`](Conversation::output) gives, passes each of the server's replies to
//! [`reply`](Conversation::reply), and gives the client [`take_replies`](Conversation::take_replies).

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::item::{Item, Way};
use super::queue::Watch;
use super::{Outcome, Rules, Session, shape};
use crate::connection::Request;
use crate::resp::{Arguments, Frames, Reply, integer, uppercase};
use crate::verdict::{Class, CommandTable, Error, Refusal, Rule, has_two_replies};

/// What [`Conversation::push`] did with a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acceptance {
    /// It will get exactly one reply.
    Taken,
    /// It was not taken, because replies would no longer pair with commands: a subscription, MONITOR,
    /// CLIENT REPLY or QUIT. Once the conversation is idle, the driver can send it and relay by itself.
    Foreign,
}

/// Why some commands got `-UNKNOWN` or `-NOTRUN` in place of their replies.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The first reason.
    pub error: Error,
    /// A write may have applied, and nothing settled it.
    pub is_write_in_doubt: bool,
    /// A blocking command was cut, and may have taken an element.
    pub is_pop_in_doubt: bool,
    /// A command such as SELECT or WATCH did not run. What the client has sent after it must not run
    /// either, so its connection must be closed.
    pub is_state_lost: bool,
}

/// What has happened since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Connections that ended or could not be made.
    pub cuts: u64,
    /// Commands and blocks that were sent again while in doubt.
    pub resent: u64,
    /// Writes among them that had already applied, and so would have doubled.
    pub saved: u64,
    /// Commands and blocks that stayed in doubt.
    pub unknown: u64,
}

/// What to do with an item's replies.
#[derive(Debug)]
enum Purpose {
    /// They are the client's. It has had the first `skip` of them, from when it queued its block.
    Client {
        skip: usize,
        block: Option<usize>,
        effect: Effect,
        change: Option<Bytes>,
    },
    Table,
    Discard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Effect {
    None,
    Write,
    Pop,
}

/// A MULTI block that has no EXEC yet.
#[derive(Debug, Default)]
struct Block {
    commands: Vec<Bytes>,
    /// How many replies the client has had for it.
    answered: usize,
}

/// What the client has been told, and what it has changed about its connection.
#[derive(Debug, Default)]
struct Record {
    replies: Vec<u8>,
    failure: Option<Failure>,
    may_have_written: bool,
    /// Commands that changed the connection and succeeded, not yet taken in.
    changes: Vec<Bytes>,
    /// The answer to COMMAND: the table, none if that is denied, or an error that may pass.
    table: Option<Result<Option<Arc<CommandTable>>, Vec<u8>>>,
}

/// One client connection's commands, each applied once.
#[derive(Debug)]
pub struct Conversation {
    session: Session<Purpose>,
    record: Record,
    /// Commands that wait for the server's command table.
    unread: VecDeque<Bytes>,
    is_table_asked_for: bool,
    block: Option<Block>,
    is_watching: bool,
    is_asking: bool,
    /// The last successful command of each kind that sets up a connection, oldest first.
    setup: Vec<(Vec<u8>, Bytes)>,
}

impl Conversation {
    /// For a connection that is in this database and protocol.
    ///
    /// # Errors
    /// If the system gives no randomness for the session's id.
    pub fn new(rules: Arc<Rules>, database: i64, is_resp3: bool) -> Result<Self, Error> {
        let half = || crate::context::Ids::new().map(|ids| u128::from(ids.next()));
        let mut session = Session::new(rules, half()? << 64 | half()?, database, is_resp3);
        session.is_foreign = true;
        let (record, unread, block, setup) = Default::default();
        Ok(Self {
            session,
            record,
            unread,
            is_table_asked_for: false,
            block,
            is_watching: false,
            is_asking: false,
            setup,
        })
    }

    /// Takes the client's next command, which must be a whole, non-empty RESP array of strings.
    pub fn push(&mut self, command: Bytes) -> Acceptance {
        if is_foreign(&Arguments::new(&command)) && self.block.is_none() {
            return Acceptance::Foreign;
        }
        self.unread.push_back(command);
        self.read_commands();
        Acceptance::Taken
    }

    /// Appends what can be sent now to `wire`. Returns how long the server may rightly stay silent beyond
    /// the usual timeout, where `Duration::MAX` is for ever.
    ///
    /// Call it once all of the client's commands so far are pushed, and again after replies.
    pub fn output(&mut self, now: Instant, wire: &mut Vec<u8>) -> Duration {
        let mut request = Request { wire: std::mem::take(wire), ..Request::default() };
        self.fill(now, &mut request);
        *wire = request.wire;
        request.patience
    }

    pub(crate) fn fill(&mut self, now: Instant, request: &mut Request) {
        self.answer_open_block();
        while self
            .session
            .send(now, request, &mut |purpose, _, outcome| self.record.add(purpose, outcome))
        {
        }
    }

    /// Takes the server's next reply, which must be one whole frame and no push.
    pub fn reply(&mut self, frame: &[u8], now: Instant) {
        self.session.reply(Reply::new(frame), now, &mut |purpose, _, outcome| {
            self.record.add(purpose, outcome)
        });
        self.take_in();
    }

    /// The connection has ended, or a new one could not be made. A transient `error` is ridden out: wait
    /// for [`resume_at`](Self::resume_at), connect, send [`setup`](Self::setup), and go on.
    pub fn lost(&mut self, error: &Error, now: Instant) {
        self.lost_after(usize::MAX, error, now);
    }

    pub(crate) fn lost_after(&mut self, left: usize, error: &Error, now: Instant) {
        self.session
            .lost(left, error, now, &mut |purpose, _, outcome| self.record.add(purpose, outcome));
        self.take_in();
    }

    /// Ends every command now, as `-UNKNOWN` or `-NOTRUN`. The connection must then be closed, unless
    /// no reply [is due](Self::is_waiting).
    pub fn give_up(&mut self, error: &Error, now: Instant) {
        while !self.is_idle() {
            if self.session.is_waiting() {
                self.lost(error, now);
            }
            self.session
                .give_up(error, &mut |purpose, _, outcome| self.record.add(purpose, outcome));
            self.take_in();
        }
    }

    /// The replies for the client so far, in order.
    pub fn take_replies(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.record.replies)
    }

    /// Why replies since the last call of this were `-UNKNOWN` or `-NOTRUN`.
    pub fn take_failure(&mut self) -> Option<Failure> {
        self.record.failure.take()
    }

    /// Whether a write has or may have applied since the last call of this. Until then, the client must
    /// get nothing that would make it send its pipeline again, such as a closed connection.
    pub fn take_may_have_written(&mut self) -> bool {
        std::mem::take(&mut self.record.may_have_written)
    }

    /// Whether every command has its reply, and none of the server's is due.
    #[must_use]
    pub fn is_idle(&self) -> bool {
        self.unread.is_empty() && self.session.is_idle()
    }

    /// Whether replies of the server are due.
    #[must_use]
    pub fn is_waiting(&self) -> bool {
        self.session.is_waiting()
    }

    /// The end of the pause after a fault.
    #[must_use]
    pub fn resume_at(&self) -> Option<Instant> {
        self.session.resume_at()
    }

    /// Set when the server is no longer the one to talk to. Report the connection as
    /// [left](Self::leave), and connect to the `host:port` inside, or without one, to the new master.
    #[must_use]
    pub fn wanted_elsewhere(&self) -> Option<Option<&str>> {
        match self.session.detour()? {
            Refusal::Moved(address) | Refusal::Ask(address) => Some(Some(address)),
            Refusal::NotMaster => Some(None),
            _ => None,
        }
    }

    /// The driver moves to another connection while no reply is due.
    pub fn leave(&mut self) {
        if self.session.watch == Watch::Held {
            self.session.watch = Watch::Lost;
        }
        self.session.counts.cuts += 1;
        self.session.detour.take_if(|refusal| !matches!(refusal, Refusal::Ask(_)));
    }

    /// The commands that make a new connection like the last: AUTH, HELLO, SELECT, its name and so on.
    pub fn setup(&self) -> impl Iterator<Item = &[u8]> {
        self.setup.iter().map(|(_, command)| &command[..])
    }

    /// Whether the connection has state that a new one could not be given: client tracking.
    #[must_use]
    pub fn is_tracking(&self) -> bool {
        let is_on = |command: &[u8]| {
            Arguments::new(command).get(2).is_some_and(|word| word.eq_ignore_ascii_case(b"ON"))
        };
        self.setup.iter().any(|(kind, command)| kind == b"CLIENT TRACKING" && is_on(command))
    }

    /// Whether it is inside WATCH or MULTI.
    #[must_use]
    pub fn is_in_transaction(&self) -> bool {
        self.is_watching || self.block.is_some()
    }

    /// The connection's database.
    #[must_use]
    pub fn database(&self) -> i64 {
        self.session.dialect.database
    }

    /// Whether the connection speaks RESP3.
    #[must_use]
    pub fn is_resp3(&self) -> bool {
        self.session.dialect.is_resp3
    }

    /// What has happened since the start.
    #[must_use]
    pub fn counts(&self) -> Counts {
        self.session.counts
    }

    /// The driver itself has set a WATCH on the connection, for the next block.
    pub(crate) fn assume_watch(&mut self) {
        (self.is_watching, self.session.watch) = (true, Watch::Held);
    }

    fn read_commands(&mut self) {
        while let Some(command) = self.unread.front() {
            let is_known = self.session.rules.table.get().is_some();
            if !is_known && change_kind(&Arguments::new(command)).is_none() {
                if !std::mem::replace(&mut self.is_table_asked_for, true) {
                    let ask = Bytes::from_static(b"*1\r\n$7\r\nCOMMAND\r\n");
                    self.session.push(Item::with_way(Purpose::Table, 0, ask, Way::State));
                }
                return;
            }
            if let Some(command) = self.unread.pop_front() {
                self.read_command(command);
            }
        }
    }

    fn read_command(&mut self, command: Bytes) {
        let mut buffer = [0; 48];
        let arguments = Arguments::new(&command);
        let name = uppercase(arguments.get(0).unwrap_or_default(), &mut buffer);
        let is_alone = arguments.len() == 1;
        match (name, &mut self.block) {
            (b"MULTI", None) if is_alone => self.block = Some(Block::default()),
            (b"EXEC", Some(_)) if is_alone => self.commit(),
            (b"DISCARD" | b"RESET", Some(_)) if is_alone => {
                self.answer_open_block();
                self.block = None;
                if name == b"RESET" {
                    return self.read_command(command);
                }
                let unwatches = std::mem::take(&mut self.is_watching);
                self.session.push(Item { unwatches, ..answered(b"+OK\r\n".to_vec()) });
            }
            (_, Some(block)) => block.commands.push(command),
            (b"ASKING", None) if is_alone && self.session.rules.is_cluster => {
                self.is_asking = true;
                self.session.push(answered(b"+OK\r\n".to_vec()));
            }
            _ if has_two_replies(&arguments) => {
                self.session.push(answered(shape::refused(None, BAD_DIGEST)))
            }
            _ if change_kind(&arguments).is_some() => {
                self.is_watching = name == b"WATCH"
                    || (self.is_watching && !matches!(name, b"UNWATCH" | b"RESET"));
                let purpose = Purpose::Client {
                    skip: 0,
                    block: None,
                    effect: Effect::None,
                    change: Some(command.clone()),
                };
                let is_asking = std::mem::take(&mut self.is_asking);
                self.session
                    .push(Item { is_asking, ..Item::with_way(purpose, 0, command, Way::State) });
            }
            _ => {
                // WAIT counts only what its own connection wrote, so after a reconnect it follows a call.
                if self.session.counts.cuts > 0
                    && Class::of(arguments).rule == Rule::Acknowledged
                    && self.session.rules.guards_writes
                {
                    let ping = Bytes::from_static(b"*1\r\n$4\r\nPING\r\n");
                    let mut touch = Item::with_way(Purpose::Discard, 0, ping, Way::Guarded);
                    self.place(&mut touch);
                    self.session.push(touch);
                }
                let item = self.item(command, None, 0, None);
                self.session.push(item);
            }
        }
    }

    fn item(
        &mut self,
        wire: Bytes,
        block: Option<usize>,
        skip: usize,
        change: Option<Bytes>,
    ) -> Item<Purpose> {
        let mut item = Item::new(Purpose::Discard, 0, wire, block, &self.session.rules);
        self.place(&mut item);
        let effect = match () {
            () if !item.patience.is_zero() => Effect::Pop,
            () if item.may_write() => Effect::Write,
            () => Effect::None,
        };
        (item.tag, item.is_asking) =
            (Purpose::Client { skip, block, effect, change }, std::mem::take(&mut self.is_asking));
        item
    }

    /// On a Cluster, a write without keys must use a session key that this node has.
    fn place(&self, item: &mut Item<Purpose>) {
        if self.session.rules.is_cluster && !item.has_slot && item.way == Way::Guarded {
            match self.session.keys.keys().next() {
                Some(&(_, slot)) => item.slot = slot,
                None => item.way = Way::Unguarded,
            }
        }
    }

    fn commit(&mut self) {
        let Block { commands, answered: skip } = self.block.take().unwrap_or_default();
        let is_watched = std::mem::take(&mut self.is_watching);
        let arguments = || commands.iter().map(|command| Arguments::new(command));
        let select = arguments()
            .rposition(|command| change_kind(&command).is_some_and(|kind| kind == b"SELECT"));
        let mut item = self.item(
            commands.concat().into(),
            Some(commands.len()),
            skip,
            select.map(|place| commands[place].clone()),
        );
        item.is_watched = is_watched;
        if arguments().any(|command| has_two_replies(&command) || is_foreign(&command)) {
            let replies = shape::refused(
                Some(commands.len()),
                b"ERR a command of this block would break the order of replies",
            );
            (item.way, item.is_watched, item.unwatches) =
                (Way::Answered(replies.into()), false, is_watched);
        }
        self.session.push(item);
    }

    /// A client that has stopped inside a block waits for these replies before it goes on. The server
    /// sees the block only at its EXEC, so an error that only the server can find comes then.
    fn answer_open_block(&mut self) {
        let Some(block) =
            self.block.as_mut().filter(|block| block.answered <= block.commands.len())
        else {
            return;
        };
        let mut replies = Vec::new();
        if block.answered == 0 {
            shape::queued(0, &mut replies);
        }
        for command in &block.commands[block.answered.max(1) - 1..] {
            let arguments = Arguments::new(command);
            let table_error =
                self.session.rules.table().and_then(|table| table.queue_error(&arguments));
            match uppercase(arguments.get(0).unwrap_or_default(), &mut [0; 48]) {
                _ if let Some(line) = table_error => shape::error(line.as_bytes(), &mut replies),
                b"MULTI" => shape::error(b"ERR MULTI calls can not be nested", &mut replies),
                b"WATCH" => shape::error(b"ERR WATCH inside MULTI is not allowed", &mut replies),
                _ => replies.extend_from_slice(b"+QUEUED\r\n"),
            }
        }
        block.answered = block.commands.len() + 1;
        self.session.push(answered(replies));
    }

    /// Acts on the replies that are not only the client's business.
    fn take_in(&mut self) {
        for command in std::mem::take(&mut self.record.changes) {
            self.change(command);
        }
        let Some(table) = self.record.table.take() else { return };
        self.is_table_asked_for = false;
        match table {
            Ok(table) => _ = self.session.rules.table.set(table),
            // The client has not logged in, or the server is busy or away. Its commands would hear the same.
            Err(line) => {
                while self
                    .unread
                    .pop_front_if(|command| change_kind(&Arguments::new(command)).is_none())
                    .is_some()
                {
                    self.session.push(answered(shape::refused(None, &line)));
                }
            }
        }
        self.read_commands();
    }

    fn change(&mut self, command: Bytes) {
        let arguments = Arguments::new(&command);
        let (Some(kind), dialect) = (change_kind(&arguments), &mut self.session.dialect) else {
            return;
        };
        let number = arguments.get(1).and_then(integer);
        match &kind[..] {
            b"WATCH" | b"UNWATCH" | b"CLIENT CACHING" => return,
            b"RESET" => {
                (dialect.database, dialect.is_resp3) = (0, false);
                return self.setup.clear();
            }
            b"SELECT" => dialect.database = number.unwrap_or(0),
            b"HELLO" | b"HELLO AUTH" if number.is_none() => return,
            b"HELLO" | b"HELLO AUTH" => dialect.is_resp3 = number == Some(3),
            _ => {}
        }
        // Another user has other rights, and perhaps none to the old keys.
        if kind.ends_with(b"AUTH") {
            (dialect.declares_keys, self.session.is_unguarded) = (true, false);
        }
        self.setup.retain(|(old, _)| *old != kind);
        // A login must come before all that needs one. It stays after other logins, which it replaces.
        let logins = self.setup.iter().take_while(|(old, _)| old.ends_with(b"AUTH")).count();
        if kind == b"HELLO AUTH" {
            self.setup.retain(|(old, _)| old != b"HELLO");
        }
        self.setup.insert(
            if kind.ends_with(b"AUTH") { logins } else { self.setup.len() },
            (kind, command),
        );
    }
}

const BAD_DIGEST: &[u8] = b"ERR must be exactly 16 hexadecimal characters";

fn answered(replies: Vec<u8>) -> Item<Purpose> {
    let purpose = Purpose::Client { skip: 0, block: None, effect: Effect::None, change: None };
    Item::with_way(purpose, 0, Bytes::new(), Way::Answered(replies.into()))
}

impl Record {
    fn add(&mut self, purpose: Purpose, outcome: Outcome<'_>) {
        let (code, error) = match (&purpose, outcome) {
            (Purpose::Discard, _) => return,
            (Purpose::Table, Outcome::Replied(frame)) => {
                let reply = Reply::new(frame);
                return self.table = Some(match reply.as_error() {
                    None => Ok(Some(Arc::new(CommandTable::parse(reply)))),
                    Some(line)
                        if line.starts_with(b"NOPERM")
                            || line.starts_with(b"ERR unknown command") =>
                    {
                        Ok(None)
                    }
                    Some(line) => Err(line.to_vec()),
                });
            }
            (Purpose::Client { skip, effect, change, .. }, Outcome::Replied(frames)) => {
                let start = Frames::new(frames)
                    .nth(*skip)
                    .map_or(frames.len(), |frame| frame.offset_in(frames));
                self.replies.extend_from_slice(&frames[if *skip == 0 { 0 } else { start }..]);
                self.may_have_written |= *effect != Effect::None;
                let has_succeeded = |_: &Bytes| {
                    let is_fine = |reply: Reply<'_>| reply.as_error().is_none() && !reply.is_nil();
                    // In a block, the only error that SELECT gives is about the index.
                    let is_bad_select = |reply: Reply<'_>| {
                        reply.as_error().is_some_and(|line| {
                            line.starts_with(b"ERR DB index") || line.starts_with(b"ERR invalid DB")
                        })
                    };
                    Frames::new(frames)
                        .last()
                        .is_some_and(|last| is_fine(last) && !last.elements().any(is_bad_select))
                };
                return self.changes.extend(change.clone().filter(has_succeeded));
            }
            (_, Outcome::Unknown(error)) => ("UNKNOWN", error),
            (_, Outcome::NotRun(error)) => ("NOTRUN", error),
        };
        let failure = self.failure.get_or_insert_with(|| Failure {
            error: error.clone(),
            is_write_in_doubt: false,
            is_pop_in_doubt: false,
            is_state_lost: false,
        });
        let Purpose::Client { skip, block, effect, change } = purpose else {
            return self.table = Some(Err(format!("NOTRUN it did not run: {error}").into_bytes()));
        };
        let doubt = if code == "UNKNOWN" { effect } else { Effect::None };
        failure.is_state_lost |= change.is_some();
        failure.is_write_in_doubt |= doubt == Effect::Write;
        failure.is_pop_in_doubt |= doubt == Effect::Pop;
        self.may_have_written |= doubt == Effect::Write;
        let mut before = Vec::new();
        block.inspect(|&commands| shape::queued(commands, &mut before));
        Frames::new(&before)
            .skip(skip)
            .for_each(|frame| self.replies.extend_from_slice(frame.raw()));
        let what = if code == "UNKNOWN" { "it may have run" } else { "it did not run" };
        shape::error(format!("{code} {what}: {error}").as_bytes(), &mut self.replies);
    }
}

fn is_foreign(arguments: &Arguments<'_>) -> bool {
    let mut buffer = [0; 48];
    match uppercase(arguments.get(0).unwrap_or_default(), &mut buffer) {
        b"MONITOR" | b"SYNC" | b"PSYNC" | b"REPLCONF" | b"QUIT" => true,
        b"CLIENT" => arguments.get(1).is_some_and(|word| word.eq_ignore_ascii_case(b"REPLY")),
        b"SCRIPT" => arguments.get(1).is_some_and(|word| word.eq_ignore_ascii_case(b"DEBUG")),
        name => name.ends_with(b"SUBSCRIBE"),
    }
}

/// Which part of the connection's state the command sets, if any. A later one of its kind replaces it.
fn change_kind(arguments: &Arguments<'_>) -> Option<Vec<u8>> {
    let word = |index| arguments.get(index).unwrap_or_default().to_ascii_uppercase();
    Some(match uppercase(arguments.get(0)?, &mut [0; 48]) {
        b"HELLO" if word(2) == b"AUTH" || word(4) == b"AUTH" => b"HELLO AUTH".to_vec(),
        name @ (b"AUTH" | b"HELLO" | b"SELECT" | b"RESET" | b"WATCH" | b"UNWATCH") => name.to_vec(),
        b"READONLY" | b"READWRITE" => b"READONLY".to_vec(),
        b"CLIENT" => match &word(1)[..] {
            b"SETINFO" | b"CAPA" => [b"CLIENT ".to_vec(), word(1), word(2)].concat(),
            b"SETNAME"
            | b"TRACKING"
            | b"CACHING"
            | b"NO-EVICT"
            | b"NO-TOUCH"
            | b"IMPORT-SOURCE"
            | b"MAINT_NOTIFICATIONS" => [b"CLIENT ".to_vec(), word(1)].concat(),
            _ => return None,
        },
        _ => return None,
    })
}
