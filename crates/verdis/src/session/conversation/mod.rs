//! Follows the commands of another client's connection, and carries them through a [`Session`].
//!
//! The driver owns the socket. It calls [`push`](Conversation::push) for each of the client's commands,
//! writes what [`output`](Conversation::output) gives, passes each of the server's replies to
//! [`reply`](Conversation::reply), and gives the client [`take_replies`](Conversation::take_replies).

mod cluster;
mod commands;
mod outbox;
mod parts;
mod pops;
mod replicas;
mod retries;
mod setup;
mod units;

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::outbox::{Outbox, Recipient};
pub use self::pops::Polling;
use self::pops::Pops;
pub use self::retries::Abandoned;
use self::retries::Retries;
use self::units::{Block, Unit, is_foreign};
use super::item::{Item, SendMode};
use super::multi::KeyWatch;
use super::queued::WatchState;
use super::{ItemEnd, Rules, Session, SharedCalls};
use crate::connection::{Delivery, HeldReplies, Release, Request};
use crate::resp::{Arguments, Frames, Reply};
use crate::stats::Event;
use crate::topology::Scope;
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
    /// A blocking pop was cut.
    pub is_pop_in_doubt: bool,
    /// That pop was unguarded, so nothing puts back what it may have taken.
    pub may_have_lost_element: bool,
    /// A command such as SELECT or WATCH did not run. What the client has sent after it must not run
    /// either, so its connection must be closed.
    pub is_state_lost: bool,
    /// The client's WATCH is gone, and a closed connection is how it must learn that.
    pub is_watch_lost: bool,
    /// The server has restarted without the write in doubt, so no late copy of it can apply.
    pub is_wiped: bool,
}

/// What has happened since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Connections that ended or could not be made.
    pub cuts: u64,
    /// Commands and blocks that were sent again while in doubt.
    pub resent: u64,
    /// Commands and blocks that stayed in doubt.
    pub unknown: u64,
    /// Commands and blocks that applied in a call which other conversations shared.
    pub shared: u64,
}

/// One client connection's commands, each applied once.
#[derive(Debug)]
pub struct Conversation {
    session: Session<Recipient>,
    outbox: Outbox,
    held: HeldReplies,
    pops: Pops,
    /// Units that are no items yet. They wait for the command table, a change of the connection, or the
    /// search for a pipeline that they repeat.
    unread: VecDeque<Unit>,
    unread_bytes: usize,
    awaits_change: bool,
    is_table_asked_for: bool,
    is_table_denied: bool,
    /// A block that has no EXEC yet.
    block: Option<Block>,
    is_watching: bool,
    /// These two are for a client that is not to know of the Cluster.
    watched_keys: BTreeSet<Bytes>,
    address: Option<SocketAddr>,
    /// The client never repeats a command that has had its reply.
    resends_only_unanswered: bool,
    /// These two hold for the next command.
    is_asking: bool,
    caching: Option<bool>,
    /// The client has asked whether scripts exist, so it does not expect a NOSCRIPT.
    checks_for_scripts: bool,
    retries: Option<Retries>,
    /// The last successful command of each kind that sets up a connection, oldest first.
    setup: Vec<(Vec<u8>, Bytes)>,
}

impl Conversation {
    /// For a connection that is in this database and protocol.
    ///
    /// # Errors
    /// If the system gives no randomness for the session's id.
    pub fn new(rules: Arc<Rules>, database: i64, is_resp3: bool) -> Result<Self, Error> {
        let mut session = Session::new(rules, super::random_id()?, database, is_resp3);
        session.is_foreign = true;
        session.has_own_connection = true;
        Ok(Self {
            session,
            outbox: Outbox::default(),
            held: HeldReplies::default(),
            pops: Pops::default(),
            unread: VecDeque::new(),
            unread_bytes: 0,
            awaits_change: false,
            is_table_asked_for: false,
            is_table_denied: false,
            block: None,
            is_watching: false,
            watched_keys: BTreeSet::new(),
            address: None,
            resends_only_unanswered: false,
            is_asking: false,
            caching: None,
            checks_for_scripts: false,
            retries: None,
            setup: Vec::new(),
        })
    }

    /// Says that the client reports a cut under a WATCH to its caller, and never commits without it.
    pub fn show_lost_watch_as_cut(&mut self) {
        self.session.shows_lost_watch = true;
    }

    /// Says that its connection never goes back to a pool, so that the session may leave a WATCH on it.
    pub fn keep_connection(&mut self) {
        self.session.keeps_connection = true;
    }

    /// The client starts anew in this database and protocol, without its settings, WATCH or MULTI.
    /// Call it only while idle and without a connection.
    pub fn start_anew(&mut self, database: i64, is_resp3: bool) {
        self.reset(database, is_resp3);
        self.block = None;
        self.is_watching = false;
        self.session.watch = WatchState::None;
    }

    /// Takes the client's next command, which must be a whole, non-empty RESP array of strings.
    pub fn push(&mut self, command: Bytes) -> Acceptance {
        let arguments = Arguments::new(&command);
        let is_refused =
            || self.session.rules.hides_cluster && Scope::of(&arguments) == Scope::Node;
        if is_foreign(&arguments) && self.block.is_none() && !is_refused() {
            return Acceptance::Foreign;
        }
        if let Some(retries) = &mut self.retries {
            retries.has_pipeline_ended = false;
        }
        self.add_command(command);
        Acceptance::Taken
    }

    /// Appends what can be sent now to `wire`.
    ///
    /// Call it once all of the client's commands so far are pushed, and again after replies.
    pub fn output(&mut self, now: Instant, wire: &mut Vec<u8>) {
        let mut request = Request { wire: std::mem::take(wire), ..Request::default() };
        self.fill(now, &mut request);
        *wire = request.wire;
    }

    /// As [`output`](Self::output), while there is no connection to send on.
    pub fn prepare(&mut self, now: Instant) {
        self.answer_open_block();
        self.advance(now);
    }

    pub(crate) fn fill(&mut self, now: Instant, request: &mut Request) {
        if self.held.is_waiting() {
            self.prepare(now);
            return self.held.send(request);
        }
        let (before, start) =
            (request.commands, Some(request.wire.len()).filter(|_| !self.is_waiting()));
        self.send_items(now, request);
        if request.commands > before {
            self.wait_for_replicas(start, now, request);
        }
    }

    fn send_items(&mut self, now: Instant, request: &mut Request) {
        self.answer_open_block();
        loop {
            self.advance(now);
            let done =
                &mut |recipient, _, outcome: ItemEnd<'_>| self.outbox.add(recipient, outcome);
            let had_items = !self.session.is_idle();
            while self.session.send(now, request, done) {}
            // Items that need no server have ended, so units that waited for them can go on.
            if self.outbox.step_end.is_none() && (!had_items || !self.session.is_idle()) {
                return;
            }
        }
    }

    /// Takes the server's next reply, which must be one whole frame and no push.
    pub fn reply(&mut self, frame: &[u8], now: Instant) {
        match self.held.take(frame, now) {
            Release::This => self.take_reply(Reply::new(frame), now),
            Release::Held(frames) => Frames::new(&frames).for_each(|one| self.take_reply(one, now)),
            Release::Nothing => {}
        }
    }

    fn take_reply(&mut self, reply: Reply<'_>, now: Instant) {
        self.session
            .reply(reply, now, &mut |recipient, _, outcome| self.outbox.add(recipient, outcome));
        self.advance(now);
    }

    /// The connection has ended, or a new one could not be made. A transient `error` is ridden out: wait
    /// for [`resume_at`](Self::resume_at), connect, send [`setup`](Self::setup), and go on.
    pub fn lost(&mut self, error: &Error, now: Instant) {
        self.lost_after(Delivery::ALL_SENT, error, now);
    }

    pub(crate) fn lost_after(&mut self, left: usize, error: &Error, now: Instant) {
        self.held.clear();
        // Units that are items by now share the retry budget and its pauses.
        self.advance(now);
        self.session.lost(left, error, now, &mut |recipient, _, outcome| {
            self.outbox.add(recipient, outcome)
        });
        self.advance(now);
        // The client will start over, so nothing behind a pop is worth a new connection.
        let is_pop_cut =
            self.outbox.failure.as_ref().is_some_and(|failure| failure.is_pop_in_doubt);
        if is_pop_cut {
            self.give_up(error, now);
        }
    }

    /// Ends every command now, as `-UNKNOWN` or `-NOTRUN`. The connection must then be closed, unless
    /// no reply [is due](Self::is_waiting).
    pub fn give_up(&mut self, error: &Error, now: Instant) {
        if self.is_idle() {
            return;
        }
        if self.session.is_waiting() {
            self.held.clear();
            self.session.lost(Delivery::ALL_SENT, error, now, &mut |recipient, _, outcome| {
                self.outbox.add(recipient, outcome)
            });
        }
        self.end_session_items(error, now);
        self.end_unread(error, now);
    }

    fn end_session_items(&mut self, error: &Error, now: Instant) {
        self.session
            .give_up(error, &mut |recipient, _, outcome| self.outbox.add(recipient, outcome));
        self.give_up_pop(error, now);
        self.outbox.stop = None;
        self.session.setbacks.has_given_up = false;
        self.awaits_change = false;
        self.is_table_asked_for = false;
    }

    /// What has happened to writes since the last call of this.
    pub fn take_events(&mut self) -> Vec<Event> {
        let mut events = self.session.take_events();
        events.extend(self.held.take_events());
        events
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
        !self.unread.is_empty() || self.session.items.iter().any(Item::may_write)
    }

    /// Whether a write without a reply may have reached the server.
    #[must_use]
    pub fn has_writes_in_doubt(&self) -> bool {
        let mut items = self.session.items.iter();
        self.is_settling_retry()
            || items.any(|item| item.attempts > 0 && item.may_write() && item.block_time.is_zero())
    }

    /// Whether all that is due is in calls, so that a new connection would cost nothing.
    #[must_use]
    pub fn can_settle_elsewhere(&self) -> bool {
        let mut sent = self.session.items.range(..self.session.sent.items);
        !self.session.is_unguarded
            && self.session.watch != WatchState::Held
            && sent.all(|item| item.way == SendMode::Guarded || item.settles)
    }

    /// Whether the server may still be at work on a command that is due, though it answers others.
    #[must_use]
    pub fn may_be_running(&self) -> bool {
        let mut sent = self.session.items.range(..self.session.sent.items);
        sent.any(|item| {
            item.runs_in_background && item.way != SendMode::Guarded && item.block_time.is_zero()
        })
    }

    /// How long the command that is due may block, where `Duration::MAX` is for ever.
    #[must_use]
    pub fn block_time(&self) -> Duration {
        self.session.block_time()
    }

    /// How many commands and blocks have no reply yet, and their bytes.
    #[must_use]
    pub fn backlog(&self) -> (usize, usize) {
        (
            self.unread.len() + self.session.items.len(),
            self.unread_bytes + self.session.queued_bytes,
        )
    }

    /// Whether replies of the server are due.
    #[must_use]
    pub fn is_waiting(&self) -> bool {
        self.session.is_waiting()
    }

    /// The fault that is being ridden out, until a command gets its reply.
    #[must_use]
    pub fn fault(&self) -> Option<&Error> {
        self.session.budget.as_ref().and(self.session.setbacks.last_fault.as_ref())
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
            // It has followed the ASK, and its next step needs the same connection.
            Refusal::Ask(_) if matches!(self.session.key_watch, KeyWatch::On(_)) => None,
            Refusal::Moved(address) | Refusal::Ask(address) => Some(Some(address)),
            Refusal::NotMaster => Some(None),
            _ => None,
        }
    }

    /// The driver moves to another connection while no reply is due.
    pub fn leave(&mut self, now: Instant) {
        self.held.clear();
        self.session.change_connection(now);
        self.session.detour.take_if(|refusal| !matches!(refusal, Refusal::Ask(_)));
    }

    /// The commands that make a new connection like the last: AUTH, HELLO, SELECT, its name and so on.
    pub fn setup(&self) -> impl Iterator<Item = &[u8]> {
        self.setup.iter().map(|(_, command)| &command[..])
    }

    /// Whether the connection has state that a new one could not be given: client tracking.
    #[must_use]
    pub fn is_tracking(&self) -> bool {
        self.session.is_tracking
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

    /// Lets other conversations have its session keys. Call it when the client's connection has ended.
    pub fn release_keys(&mut self) {
        self.session.release_keys();
    }

    /// Ends the session's own WATCH, before the driver takes the connection over.
    pub fn end_own_watch(&mut self) {
        if self.session.key_watch != KeyWatch::None && self.is_idle() {
            let unwatch = Request::of(["UNWATCH"]).wire.into();
            self.session.push(Item::with_way(Recipient::Nobody, 0, unwatch, SendMode::State));
        }
    }

    /// Says that the driver can give it [shared calls](Self::share_calls).
    pub fn allow_sharing(&mut self) {
        self.session.sharing.is_possible = true;
    }

    /// If it is ready to share calls: the run of its server, and the commands that set up a connection for them.
    #[must_use]
    pub fn setup_for_shared_calls(&self) -> Option<(Bytes, Vec<Bytes>)> {
        let run_id = self.session.sharing.run_id.clone()?;
        let matters = |(kind, _): &&(Vec<u8>, Bytes)| {
            matches!(&kind[..], b"AUTH" | b"HELLO" | b"CLIENT NO-TOUCH" | b"CLIENT IMPORT-SOURCE")
        };
        let commands = self.setup.iter().filter(matters).map(|(_, command)| command.clone());
        self.session.sharing.is_possible.then(|| (run_id, commands.collect()))
    }

    /// From now on its simple writes may join these calls, until its connection or its settings change.
    pub fn share_calls(&mut self, calls: Option<Arc<SharedCalls>>) {
        self.session.sharing.run_id = None;
        self.session.sharing.calls = calls;
    }

    /// Ready when writes have come back from a shared call. Then ask for [`output`](Self::output).
    pub fn poll_shared_call(&self, context: &mut Context<'_>) -> Poll<()> {
        self.session.sharing.poll(context)
    }

    /// The driver itself has set a WATCH on the connection, for the next block.
    pub(crate) fn assume_watch(&mut self) {
        self.is_watching = true;
        self.session.watch = WatchState::Held;
    }
}

impl Drop for Conversation {
    fn drop(&mut self) {
        self.release_keys();
    }
}
