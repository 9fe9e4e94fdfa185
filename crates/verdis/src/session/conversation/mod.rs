//! Follows the commands of another client's connection, and carries them through a [`Session`].
//!
//! The driver owns the socket. It calls [`push`](Conversation::push) for each of the client's commands,
//! writes what [`output`](Conversation::output) gives, passes each of the server's replies to
//! [`reply`](Conversation::reply), and gives the client [`take_replies`](Conversation::take_replies).

mod commands;
mod outbox;
mod setup;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::commands::{Block, is_foreign};
use self::outbox::{Outbox, Recipient};
use super::parcel::WatchState;
use super::{Rules, Session};
use crate::connection::{Delivery, Request};
use crate::resp::{Arguments, Reply};
use crate::verdict::{Error, Refusal};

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

/// One client connection's commands, each applied once.
#[derive(Debug)]
pub struct Conversation {
    session: Session<Recipient>,
    outbox: Outbox,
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
        let (outbox, unread, block, setup) = Default::default();
        Ok(Self {
            session,
            outbox,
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
            .send(now, request, &mut |recipient, _, outcome| self.outbox.add(recipient, outcome))
        {
        }
    }

    /// Takes the server's next reply, which must be one whole frame and no push.
    pub fn reply(&mut self, frame: &[u8], now: Instant) {
        self.session.reply(Reply::new(frame), now, &mut |recipient, _, outcome| {
            self.outbox.add(recipient, outcome)
        });
        self.take_in();
    }

    /// The connection has ended, or a new one could not be made. A transient `error` is ridden out: wait
    /// for [`resume_at`](Self::resume_at), connect, send [`setup`](Self::setup), and go on.
    pub fn lost(&mut self, error: &Error, now: Instant) {
        self.lost_after(Delivery::ALL_SENT, error, now);
    }

    pub(crate) fn lost_after(&mut self, left: usize, error: &Error, now: Instant) {
        self.session.lost(left, error, now, &mut |recipient, _, outcome| {
            self.outbox.add(recipient, outcome)
        });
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
                .give_up(error, &mut |recipient, _, outcome| self.outbox.add(recipient, outcome));
            self.take_in();
        }
    }

    /// The replies for the client so far, in order.
    pub fn take_replies(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.outbox.replies)
    }

    /// Why replies since the last call of this were `-UNKNOWN` or `-NOTRUN`.
    pub fn take_failure(&mut self) -> Option<Failure> {
        self.outbox.failure.take()
    }

    /// Whether a write has or may have applied since the last call of this. Until then, the client must
    /// get nothing that would make it send its pipeline again, such as a closed connection.
    pub fn take_may_have_written(&mut self) -> bool {
        std::mem::take(&mut self.outbox.may_have_written)
    }

    /// Whether every command has its reply, and none of the server's is due.
    #[must_use]
    pub fn is_idle(&self) -> bool {
        self.unread.is_empty() && self.session.is_idle()
    }

    /// Whether a command that has no reply yet may write.
    #[must_use]
    pub fn has_writes(&self) -> bool {
        !self.unread.is_empty() || self.session.items.iter().any(super::Item::may_write)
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
        if self.session.watch == WatchState::Held {
            self.session.watch = WatchState::Lost;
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
        (self.is_watching, self.session.watch) = (true, WatchState::Held);
    }
}
