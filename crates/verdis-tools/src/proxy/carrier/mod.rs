//! One client's state: what is read, sent, answered and closed, and when. No I/O.
//!
//! The session makes each write apply once. This keeps the client from sending it again: the client gets an
//! answer before its own timeout, and loses its connection only when a resend would be harmless.

mod faults;
mod intake;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use verdis::Error;
use verdis::internal::{Conversation, Counts};
use verdis::upstream::Setup;

use self::intake::Intake;
use super::resend_risk::ResendRisk;
use super::subscriptions::{Addressee, Subscriptions};
use super::{Limits, Requests, Shared};

/// With this many bytes of replies unread, the client's further commands wait.
const UNREAD_BYTES: usize = 256 << 10;

/// How a client's connection ends.
#[derive(Debug)]
pub(super) enum End {
    Close,
    /// From this command on, its bytes pass unread.
    Relay(Bytes),
}

pub(super) struct Carrier {
    shared: Arc<Shared>,
    limits: Limits,
    pub(super) conversation: Conversation,
    pub(super) requests: Requests,
    pub(super) replies: BytesMut,
    pipeline: ResendRisk,
    subscriptions: Subscriptions,
    intake: Intake,
    /// A command that the session does not take. It waits until the session is idle.
    foreign: Option<Bytes>,
    /// The commands and bytes that the session has taken since it was last idle.
    taken_commands: usize,
    taken_bytes: usize,
    block_bytes: usize,
    /// Whole commands may be waiting in `requests`.
    has_backlog: bool,
    /// Since when the client has been waiting for its next reply.
    waiting_since: Option<Instant>,
    /// When bytes last went to the server or came from it.
    exchanged_at: Instant,
    /// How long the command on the server may block.
    patience: Duration,
    /// When the client last read, or had nothing to read.
    read_at: Instant,
    was_held: bool,
    /// Set when the client's connection should close as soon as that is safe. From this moment on it
    /// takes no more commands, except for the rest of a pipeline that is still arriving.
    leaves_by: Option<Instant>,
    has_hung_up: bool,
    is_linked: bool,
    /// A write was given up while in doubt, and could still arrive.
    pub(super) has_loose_write: bool,
    counted: Counts,
    end: Option<End>,
}

impl Carrier {
    pub(super) fn new(shared: Arc<Shared>, now: Instant) -> Result<Self, Error> {
        Ok(Self {
            conversation: Conversation::new(shared.rules.clone(), 0, false)?,
            requests: Requests::new(shared.limits.request_bytes),
            limits: shared.limits,
            shared,
            replies: BytesMut::new(),
            pipeline: ResendRisk::new(now),
            subscriptions: Subscriptions::default(),
            intake: Intake::Open,
            foreign: None,
            taken_commands: 0,
            taken_bytes: 0,
            block_bytes: 0,
            has_backlog: false,
            waiting_since: None,
            exchanged_at: now,
            patience: Duration::ZERO,
            read_at: now,
            was_held: false,
            leaves_by: None,
            has_hung_up: false,
            is_linked: false,
            has_loose_write: false,
            counted: Counts::default(),
            end: None,
        })
    }

    /// Does all that can be done now. `wire` takes the bytes for the server, if any can be sent.
    pub(super) fn advance(&mut self, now: Instant, mut wire: Option<&mut Vec<u8>>) -> Option<End> {
        if self.was_held {
            // The delay was the client's own.
            (self.exchanged_at, self.waiting_since) = (now, self.waiting_since.map(|_| now));
        }
        if !self.wants_requests() {
            self.pipeline.held_back(now);
        }
        if self.replies.is_empty() {
            self.read_at = now;
        }
        while self.end.is_none() {
            self.take_commands(now);
            if let Some(error) = self.pipeline.failure.as_ref().filter(|_| !self.is_linked) {
                self.conversation.give_up(error, now);
            }
            self.send(now, wire.as_deref_mut());
            self.collect(now);
            if !self.can_take_more() {
                break;
            }
        }
        self.was_held = !self.wants_frames();
        self.end.take().or_else(|| self.is_finished(now).then_some(End::Close))
    }

    fn send(&mut self, now: Instant, wire: Option<&mut Vec<u8>>) {
        let (was_waiting, mut nowhere) = (self.conversation.is_waiting(), Vec::new());
        let can_send = wire.is_some();
        // An idle session sends nothing, but it answers the commands of an open MULTI.
        let Some(wire) = wire.or(self.conversation.is_idle().then_some(&mut nowhere)) else {
            return;
        };
        let before = wire.len();
        self.patience = self.patience.max(self.conversation.output(now, wire));
        if self.conversation.is_idle() && !self.subscriptions.is_waiting() {
            self.send_foreign(Some(&mut *wire).filter(|_| can_send));
        }
        if wire.len() > before {
            self.block_bytes = 0;
            if !was_waiting {
                self.exchanged_at = now;
            }
        }
    }

    /// Passes the session's replies on, unless it is better to close the connection.
    fn collect(&mut self, now: Instant) {
        let was_blocked = self.is_blocked();
        // What a blocking command takes is lost with a connection, with or without the proxy.
        if self.conversation.take_may_have_written() && !was_blocked {
            self.pipeline.note_effects();
        }
        let counts = self.conversation.counts();
        self.shared.counters.add(std::mem::replace(&mut self.counted, counts), counts);
        let (replies, failure) =
            (self.conversation.take_replies(), self.conversation.take_failure());
        let has_failed = failure.is_some();
        if failure.is_some_and(|failure| self.acts_as_down(failure, now)) {
            self.end = Some(End::Close);
            return;
        }
        if !replies.is_empty() {
            if let Some(since) = self.waiting_since.take().filter(|_| !was_blocked) {
                self.shared.counters.latency.record(now - since);
            }
            self.replies.extend_from_slice(&replies);
        }
        if has_failed || !self.conversation.is_waiting() {
            self.patience = Duration::ZERO;
        }
        self.waiting_since = self.is_busy().then(|| self.waiting_since.unwrap_or(now));
        if !self.is_busy() {
            self.say_last_words(now);
        }
    }

    pub(super) fn exchanged(&mut self, now: Instant) {
        self.exchanged_at = now;
    }

    pub(super) fn frame(&mut self, frame: &[u8], now: Instant) {
        match self.subscriptions.sort(frame, self.conversation.is_resp3()) {
            Addressee::Session => self.conversation.reply(frame, now),
            Addressee::Client => {
                // The replies that came before it stay before it.
                self.collect(now);
                self.replies.extend_from_slice(frame);
            }
            Addressee::Nobody => self.waiting_since = None,
        }
    }

    /// The client has sent `bytes`, which are at the end of the buffer of `requests`.
    pub(super) fn heard(&mut self, bytes: usize, now: Instant) {
        let was_settled = self.is_settled() && self.requests.buffered() == bytes;
        self.pipeline.heard(bytes, was_settled, now);
        self.note_transaction();
        self.has_backlog = true;
    }

    /// The client has taken some of `replies`.
    pub(super) fn delivered(&mut self, now: Instant) {
        self.read_at = now;
    }

    /// A client that loses its connection inside WATCH or MULTI may go on without them.
    fn note_transaction(&mut self) {
        if self.conversation.is_in_transaction() {
            self.pipeline.note_effects();
        }
    }

    /// Whether a command that was taken has no reply yet.
    pub(super) fn is_busy(&self) -> bool {
        !self.conversation.is_idle() || self.foreign.is_some() || self.subscriptions.is_waiting()
    }

    fn is_settled(&self) -> bool {
        !self.is_busy() && !self.has_backlog && self.replies.is_empty()
    }

    pub(super) fn is_blocked(&self) -> bool {
        !self.patience.is_zero()
    }

    /// Whether it is doing nothing, and has not for a while.
    pub(super) fn is_resting(&self) -> bool {
        self.is_settled() && self.pipeline.is_quiet() && self.requests.buffered() == 0
    }

    /// Whether to read from the server. Reading stops when the client has `UNREAD_BYTES` of replies
    /// waiting. If its request buffer is full too, the limit is `buffer_bytes`, because some clients
    /// read nothing until they have sent their whole pipeline.
    pub(super) fn wants_frames(&self) -> bool {
        let is_full = self.has_backlog && self.requests.buffered() >= self.limits.buffer_bytes;
        self.replies.len()
            < self.limits.buffer_bytes.min(if is_full { usize::MAX } else { UNREAD_BYTES })
    }

    /// Whether to write replies to the client now. Before a close, the last replies are held until the
    /// client stops sending. It cannot start another pipeline without them, so closing right after them
    /// cuts no pipeline in half.
    pub(super) fn has_replies_to_give(&self, now: Instant) -> bool {
        let is_early = self.leaves_by.is_some_and(|moment| now < moment)
            && !self.is_safe_to_leave()
            && !self.conversation.is_in_transaction();
        self.replies.len() >= if is_early { UNREAD_BYTES.min(self.limits.buffer_bytes) } else { 1 }
    }

    /// Closes the connection at the first moment at which that leads to no harmful resend.
    pub(super) fn leave(&mut self, now: Instant) {
        self.leaves_by.get_or_insert(now + self.limits.answer_within);
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.leaves_by.is_some()
    }

    fn is_safe_to_leave(&self) -> bool {
        self.has_hung_up
            || (!self.conversation.is_in_transaction()
                && (self.pipeline.is_quiet() || !self.pipeline.has_effects()))
    }

    fn is_finished(&self, now: Instant) -> bool {
        let is_due =
            |moment| self.is_safe_to_leave() || (now >= moment && !self.pipeline.is_flowing());
        self.is_settled()
            && match self.intake {
                Intake::Closed(ref words) => words.is_empty(),
                Intake::Refusing { owed: 1.., .. } => false,
                _ => self.has_hung_up || self.leaves_by.is_some_and(is_due),
            }
    }

    /// How to make a new connection to the server like the last.
    pub(super) fn setup(&self) -> Setup {
        let commands = self.conversation.setup().map(Bytes::copy_from_slice).collect();
        Setup { commands, database: self.conversation.database() }
    }
}
