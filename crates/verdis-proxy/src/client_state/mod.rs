//! One client's state: what is read, sent, answered and closed, and when. No I/O.
//!
//! The session makes each write apply once. This tells the session where the client's pipelines begin and
//! end, and which replies the client has had, so that the client's own retry applies once too.

mod faults;
mod hang_up;
mod intake;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use verdis::Error;
use verdis::internal::{Addressee, Conversation, Counts, Setup, Subscriptions, elements};

use self::intake::Intake;
use super::jams::Head;
use super::resend_risk::{PIECE_BYTES, QUIET, ResendRisk};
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

pub(super) struct ClientState {
    shared: Arc<Shared>,
    limits: Limits,
    pub(super) conversation: Conversation,
    pub(super) requests: Requests,
    pub(super) replies: BytesMut,
    /// Pushes that came behind replies which wait for replicas.
    held_pushes: Vec<u8>,
    pipeline: ResendRisk,
    subscriptions: Subscriptions,
    intake: Intake,
    /// A command that the session does not take. It waits until the session is idle.
    foreign: Option<Bytes>,
    /// The first bytes of its present turn, if that is long, and whether it has filled the buffer.
    head: Option<Head>,
    is_jam: bool,
    /// Its turn may be the retry of a jammed one, and waits for that to end.
    is_behind_jam: bool,
    block_bytes: usize,
    /// Whole commands may be waiting in `requests`.
    has_backlog: bool,
    /// Since when the client has been waiting for its next reply.
    waiting_since: Option<Instant>,
    /// When bytes last went to the server or came from it.
    exchanged_at: Instant,
    /// How long the command on the server may block.
    block_time: Duration,
    was_cut_while_blocked: bool,
    /// The address of the server, for the log.
    server: String,
    /// When the client last read, or had nothing to read.
    read_at: Instant,
    was_held: bool,
    /// Set when the client's connection should close as soon as that is safe. From this moment on it
    /// takes no more commands, except for the rest of a pipeline that is still arriving.
    leaves_by: Option<Instant>,
    has_hung_up: bool,
    /// It has gone, and its commands run without anyone to take their replies.
    is_deaf: bool,
    /// When it got its last reply, if it had to wait for that.
    late_reply_at: Option<Instant>,
    is_last_frame_a_reply: bool,
    may_have_missed_reply: bool,
    /// Its present turn has a guarded pop.
    has_popped: bool,
    is_linked: bool,
    /// A write was given up while in doubt, and could still arrive.
    pub(super) has_loose_write: bool,
    /// It has sent a login, which must reach the server even if the proxy's own is refused.
    has_sent_login: bool,
    counted: Counts,
    end: Option<End>,
}

impl ClientState {
    pub(super) fn new(shared: Arc<Shared>, host: &str, now: Instant) -> Result<Self, Error> {
        let mut conversation = shared.conversation(0)?;
        conversation.recognise_retries(shared.abandoned.clone(), host.as_bytes());
        conversation.keep_connection();
        if !conversation.rules().is_cluster {
            conversation.allow_sharing();
        }
        conversation.guard_pops(true);
        conversation.expect_many_workers();
        Ok(Self {
            conversation,
            server: shared.upstream.to_string(),
            requests: Requests::new(shared.limits.request_bytes),
            limits: shared.limits,
            shared,
            replies: BytesMut::new(),
            held_pushes: Vec::new(),
            pipeline: ResendRisk::new(now),
            subscriptions: Subscriptions::default(),
            intake: Intake::Open,
            foreign: None,
            head: None,
            is_jam: false,
            is_behind_jam: false,
            block_bytes: 0,
            has_backlog: false,
            waiting_since: None,
            exchanged_at: now,
            block_time: Duration::ZERO,
            was_cut_while_blocked: false,
            read_at: now,
            was_held: false,
            leaves_by: None,
            has_hung_up: false,
            is_deaf: false,
            late_reply_at: None,
            is_last_frame_a_reply: false,
            may_have_missed_reply: false,
            has_popped: false,
            is_linked: false,
            has_loose_write: false,
            has_sent_login: false,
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
        if !self.wants_requests() && !self.has_hung_up {
            self.pipeline.heard(0, now);
        }
        self.tend_jam();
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
            // What a blocking command took would be lost, and the server ends it at a hang-up too.
            if (self.has_hung_up && self.is_blocked())
                || (self.is_deaf && self.conversation.is_popping())
            {
                self.abandon(now);
            }
            if !self.end_pipeline_if_paused(now) && !self.can_take_more() {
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
            return self.conversation.prepare(now);
        };
        let before = wire.len();
        self.conversation.output(now, wire);
        // Each step of a pop has its own time.
        let earlier = if self.conversation.is_popping() { Duration::ZERO } else { self.block_time };
        self.block_time = earlier.max(self.conversation.block_time());
        if self.foreign.is_some() && can_send {
            self.conversation.end_own_watch();
            self.conversation.output(now, wire);
        }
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
        if self.conversation.take_may_have_written() {
            self.pipeline.note_effects();
        }
        self.count();
        let (replies, failure) =
            (self.conversation.take_replies(), self.conversation.take_failure());
        let (has_replies, has_failed) = (!replies.is_empty(), failure.is_some());
        if failure.is_some_and(|failure| self.acts_as_down(failure, now)) {
            self.end = Some(End::Close);
            return;
        }
        if has_replies {
            self.shared.counters.errors.count(&replies);
            if let Some(since) = self.waiting_since.take().filter(|_| !was_blocked) {
                self.shared.counters.latency.record(now - since);
            }
            if self.replies.is_empty() && replies.len() > UNREAD_BYTES {
                // This takes no copy.
                self.replies = Bytes::from(replies).into();
            } else {
                self.replies.extend_from_slice(&replies);
            }
            self.was_cut_while_blocked = false;
            self.is_last_frame_a_reply = true;
        }
        if !self.held_pushes.is_empty() && (has_replies || !self.conversation.is_holding_replies())
        {
            self.replies.extend_from_slice(&std::mem::take(&mut self.held_pushes));
            self.is_last_frame_a_reply = false;
        }
        if has_failed || !self.conversation.is_waiting() {
            self.block_time = Duration::ZERO;
        }
        self.waiting_since = self.is_busy().then(|| self.waiting_since.unwrap_or(now));
        if !self.is_busy() {
            self.say_last_words(now);
        }
        if self.is_deaf {
            self.replies.clear();
        }
    }

    fn count(&mut self) {
        let counts = self.conversation.counts();
        self.shared.counters.add(std::mem::replace(&mut self.counted, counts), counts);
        self.shared.counters.writes.record(&self.server, self.conversation.take_events());
    }

    pub(super) fn exchanged(&mut self, now: Instant) {
        self.exchanged_at = now;
    }

    pub(super) fn frame(&mut self, frame: &[u8], now: Instant) {
        match self.subscriptions.sort(frame, self.conversation.is_resp3()) {
            Addressee::Session => {
                if self.conversation.is_popping() {
                    self.waiting_since = self
                        .waiting_since
                        .map(|_| now)
                        .filter(|_| self.is_blocked())
                        .or(self.waiting_since);
                    self.has_popped = true;
                }
                self.conversation.reply(frame, now);
            }
            // It names another address for the server, where the client would have no proxy.
            Addressee::Client if is_moving(frame) => {}
            Addressee::Client => {
                // The replies that came before it stay before it.
                self.collect(now);
                self.shared.counters.errors.count(frame);
                let shown = self.conversation.rules().hide_in_push(frame);
                let frame = shown.as_deref().unwrap_or(frame);
                if self.conversation.is_holding_replies() {
                    return self.held_pushes.extend_from_slice(frame);
                }
                self.replies.extend_from_slice(frame);
                self.is_last_frame_a_reply &= frame.is_empty();
            }
            Addressee::Nobody => self.waiting_since = None,
        }
    }

    /// The client has sent `bytes`, which are at the end of the buffer of `requests`.
    pub(super) fn heard(&mut self, bytes: usize, now: Instant) {
        if self.is_settled() && self.requests.buffered() == bytes {
            let may_continue = self.pipeline.begin_turn(bytes);
            self.conversation.begin_pipeline(may_continue, now);
            self.head = self.requests.buffer().get(..PIECE_BYTES).map(Head::from);
            self.has_popped = false;
            self.is_jam = false;
            self.is_behind_jam = self.head.is_some();
        }
        self.pipeline.heard(bytes, now);
        self.late_reply_at = None;
        self.note_transaction();
        self.has_backlog = true;
    }

    /// The client has taken some of `replies`.
    pub(super) fn delivered(&mut self, now: Instant) {
        self.read_at = now;
        let is_late = self.pipeline.silence() >= hang_up::WAITED && self.is_last_frame_a_reply;
        self.may_have_missed_reply |= self.has_popped && self.has_hung_up;
        self.late_reply_at = is_late.then_some(now);
        self.conversation.replies_delivered(0);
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

    /// A subscriber must get the keyspace events of its own writes in their place among its replies.
    pub(super) fn may_share_calls(&self) -> bool {
        !self.subscriptions.any()
    }

    pub(super) fn is_blocked(&self) -> bool {
        !self.block_time.is_zero()
    }

    /// Gives back its memory if it is doing nothing, and has not for a while. Returns whether it did.
    pub(super) fn rest(&mut self, now: Instant) -> bool {
        let is_resting = self.is_settled()
            && self.pipeline.is_quiet()
            && self.requests.buffered() == 0
            && self.late_reply_at.is_none_or(|moment| moment + QUIET <= now);
        if is_resting {
            (*self.requests.buffer(), self.replies) = (BytesMut::new(), BytesMut::new());
            // A worker can leave a job unread for long, and then hang up.
            if !self.has_popped {
                self.conversation.forget_pipeline();
            }
            self.late_reply_at = None;
        }
        is_resting
    }

    /// Whether to read from the server. Reading stops when the client has `UNREAD_BYTES` of replies
    /// waiting. If its request buffer is full too, the limit is `buffer_bytes`, because some clients
    /// read nothing until they have sent their whole pipeline.
    pub(super) fn wants_frames(&self) -> bool {
        let is_full = self.is_buffer_full();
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
        self.leaves_by.get_or_insert(now + self.limits.grace());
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
        let needs_writes = self.is_linked && self.conversation.has_writes();
        Setup {
            commands,
            database: self.conversation.database(),
            needs_writes,
            logs_in: self.has_sent_login,
        }
    }
}

fn is_moving(frame: &[u8]) -> bool {
    frame.starts_with(b">")
        && elements(frame).next().and_then(|kind| kind.as_bytes()) == Some(b"MOVING")
}
