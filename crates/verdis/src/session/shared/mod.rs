//! Calls that hold the simple writes of many connections, which saves the server their system calls.
//!
//! They go over a connection and a key of their own, and only once. If anything goes wrong, each session
//! gets its writes back, with the place where their replies would be, and settles them by itself. So one
//! caller's timeouts and retries never touch another's.

mod share;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;

pub(super) use self::share::Sharing;
use self::share::{Share, Stage};
use super::Rules;
use super::call::CallEncoding;
use super::call_answers::WENT_BACK;
use super::key::{CallId, SessionKey};
use super::packing::MAX_CALL_COMMANDS;
use super::queued::PlaceInCall;
use super::script_answer::SessionAnswer;
use crate::connection::{HeldReplies, Release, ReplicaWait, Replicas, Request, Witness, lock};
use crate::resp::{Frames, Reply};
use crate::stats::{Event, EventKind};
use crate::verdict::Error;

/// Sharing pays only while different sessions write this soon after each other.
const CLOSE_TOGETHER: Duration = Duration::from_millis(2);
/// With fewer, calls are fuller. With more, a write waits less for its turn when the server is far away.
const MAX_CALLS_DUE: usize = 4;

/// The shared calls of all sessions that have the same server, login, database and protocol.
#[derive(Debug)]
pub struct SharedCalls(Mutex<State>);

#[derive(Debug)]
struct State {
    rules: Arc<Rules>,
    /// The run of the server that its sessions read from.
    run_id: Bytes,
    dialect: CallEncoding,
    next_id: u128,
    key: Option<SessionKey>,
    /// A session may still ask for the replies that the key keeps, so no later call may overwrite them.
    is_key_spent: bool,
    /// Sessions may hand over their writes.
    is_open: bool,
    has_trouble: bool,
    waiting: VecDeque<Arc<Share>>,
    due: VecDeque<Due>,
    last_write: Option<(u128, Instant)>,
    crowded_until: Option<Instant>,
    is_wanted: bool,
    driver: Option<Waker>,
    events: Vec<Event>,
    held: HeldReplies,
}

#[derive(Debug)]
enum Due {
    /// Whether the server still has what the last key confirmed.
    Check(SessionKey),
    Open(SessionKey),
    Call(CallId, Vec<Arc<Share>>),
}

impl SharedCalls {
    /// For a connection to this run of a server, in this database and protocol.
    ///
    /// # Errors
    /// If the system gives no randomness for the keys' names.
    pub fn new(
        rules: Arc<Rules>,
        run_id: Bytes,
        database: i64,
        is_resp3: bool,
    ) -> Result<Self, Error> {
        Ok(Self(Mutex::new(State {
            rules,
            run_id,
            dialect: CallEncoding { database, is_resp3, declares_keys: true, sends_script: false },
            next_id: super::random_id()?,
            key: None,
            is_key_spent: false,
            is_open: false,
            has_trouble: false,
            waiting: VecDeque::new(),
            due: VecDeque::new(),
            last_write: None,
            crowded_until: None,
            is_wanted: false,
            driver: None,
            events: Vec::new(),
            held: HeldReplies::default(),
        })))
    }

    /// As [`Conversation::wait_for`](super::Conversation::wait_for), for each new connection.
    pub fn wait_for(&self, replicas: Arc<Replicas>, witness: Option<Witness>, limit: Duration) {
        let held = &mut lock(&self.0).held;
        held.wait = ReplicaWait::new(replicas, false, limit);
        held.wait.iter_mut().for_each(|wait| wait.witness = witness.clone());
    }

    /// Whether the session `id` should hand over what it is about to write.
    fn takes_from(&self, id: u128, now: Instant) -> bool {
        let mut state = lock(&self.0);
        let last = state.last_write.replace((id, now));
        if last.is_some_and(|(other, then)| other != id && now <= then + CLOSE_TOGETHER) {
            state.crowded_until = Some(now + CLOSE_TOGETHER);
        }
        let is_crowded = state.crowded_until.is_some_and(|until| now <= until);
        if is_crowded && !std::mem::replace(&mut state.is_wanted, true) {
            state.wake_driver();
        }
        is_crowded && state.is_open
    }

    fn add(&self, share: Arc<Share>) {
        let mut state = lock(&self.0);
        if !state.is_open {
            return share.end(Stage::NotApplied);
        }
        state.waiting.push_back(share);
        state.wake_driver();
    }

    /// Ready once a connection is worth making.
    pub fn poll_wanted(&self, context: &mut Context<'_>) -> Poll<()> {
        let mut state = lock(&self.0);
        state.driver = Some(context.waker().clone());
        if state.is_wanted { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Ready when [`output`](Self::output) has something to send.
    pub fn poll_output(&self, context: &mut Context<'_>) -> Poll<()> {
        let mut state = lock(&self.0);
        state.driver = Some(context.waker().clone());
        let has_room = if state.is_key_usable() { MAX_CALLS_DUE } else { 1 } > state.due.len();
        let has_call = has_room && !state.waiting.is_empty() && !state.held.is_waiting();
        if has_call || state.held.has_round() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Appends what can be sent now to `wire`.
    pub fn output(&self, now: Instant, wire: &mut Vec<u8>) {
        let mut request = Request { wire: std::mem::take(wire), ..Request::default() };
        let state = &mut *lock(&self.0);
        let has_work = !state.waiting.is_empty();
        state.is_key_spent |= has_work && state.key.as_ref().is_some_and(|key| key.is_old(now));
        if state.held.is_waiting() {
            state.held.send(&mut request);
        } else if state.is_key_usable() {
            while !state.waiting.is_empty() && state.due.len() < MAX_CALLS_DUE {
                state.send_call(now, &mut request);
            }
            if request.commands > 0 && state.held.is_needed(now) {
                state.held.begin(state.due.len(), 0..1, None, now, &mut request);
            }
        } else if state.due.is_empty() && !state.has_trouble {
            state.open_key(now, &mut request);
        }
        *wire = request.wire;
    }

    /// Takes the server's next reply, which must be one whole frame and no push.
    ///
    /// # Errors
    /// If the connection's writes cannot be confirmed, so that it must be given up.
    pub fn reply(&self, frame: &Bytes, now: Instant) -> Result<(), Error> {
        let state = &mut *lock(&self.0);
        match state.held.take(frame, now) {
            Release::This => state.take_reply(frame),
            Release::Held(frames) => {
                let frames = Bytes::from(frames);
                Frames::new(&frames).for_each(|one| state.take_reply(&frames.slice_ref(one.raw())));
            }
            Release::Nothing => {}
        }
        state.held.failure().cloned().map_or(Ok(()), Err)
    }

    /// Gives back the writes that have not left, and takes no more on this connection.
    pub fn stop(&self) {
        lock(&self.0).stop();
    }

    /// Whether replies are due.
    #[must_use]
    pub fn is_waiting(&self) -> bool {
        !lock(&self.0).due.is_empty()
    }

    /// Whether the connection is of no more use.
    #[must_use]
    pub fn is_finished(&self) -> bool {
        let state = lock(&self.0);
        state.has_trouble && state.due.is_empty()
    }

    /// The connection has ended, or is given up. Returns what has happened to writes on it.
    pub fn lost(&self) {
        let mut state = lock(&self.0);
        state.stop();
        state.held.clear();
        for due in std::mem::take(&mut state.due) {
            match due {
                Due::Call(_, shares) => shares.iter().for_each(|share| share.end_in_doubt()),
                Due::Check(key) => state.key = Some(key),
                Due::Open(_) => {}
            }
        }
        state.has_trouble = false;
        state.is_wanted = false;
    }

    /// What has happened to writes since the last call of this.
    pub fn take_events(&self) -> Vec<Event> {
        std::mem::take(&mut lock(&self.0).events)
    }
}

impl State {
    fn take_reply(&mut self, frame: &Bytes) {
        match (self.due.pop_front(), SessionAnswer::parse(Reply::new(frame))) {
            (Some(Due::Check(mut key)), SessionAnswer::Gap(position)) => {
                if let writes @ 1.. = key.go_back_to(position) {
                    let cause = WENT_BACK.to_owned();
                    self.events.push(Event { kind: EventKind::Lost, writes, cause });
                }
            }
            (Some(Due::Check(_)), _) => {}
            (
                Some(Due::Open(mut key)),
                SessionAnswer::Opened { is_gated: false, run_id, expiry },
            ) if run_id == Some(&self.run_id) => {
                key.opened(false, run_id, expiry);
                self.key = Some(key);
                self.is_open = true;
            }
            (Some(Due::Call(call, shares)), answer) => {
                self.call_replied(call, &shares, answer.for_call(call), frame);
            }
            (Some(Due::Open(_)) | None, _) => self.stop(),
        }
    }

    fn is_key_usable(&self) -> bool {
        self.key.is_some() && !self.is_key_spent
    }

    fn wake_driver(&mut self) {
        self.driver.take().into_iter().for_each(Waker::wake);
    }

    fn stop(&mut self) {
        self.is_open = false;
        self.has_trouble = true;
        self.is_key_spent = true;
        self.waiting.drain(..).for_each(|share| share.end(Stage::NotApplied));
    }

    fn open_key(&mut self, now: Instant, request: &mut Request) {
        if let Some(old) = self.key.take() {
            old.last_applied().check(self.dialect, request);
            self.due.push_back(Due::Check(old));
        }
        self.next_id = self.next_id.wrapping_add(1);
        let place = (self.dialect.database, 0);
        let key = SessionKey::new(&self.rules, self.next_id, place, now);
        key.open(None, true, request);
        self.due.push_back(Due::Open(key));
        self.is_key_spent = false;
    }

    fn send_call(&mut self, now: Instant, request: &mut Request) {
        let mut commands = 0;
        let fits = |share: &&Arc<Share>| {
            commands += share.commands();
            commands <= MAX_CALL_COMMANDS
        };
        let count = self.waiting.iter().take_while(fits).count().max(1);
        let mut shares: Vec<_> = self.waiting.drain(..count).collect();
        let writes = shares.iter().map(|share| share.items.len() as u64).sum();
        let Some((mut call, key)) =
            self.key.as_mut().and_then(|key| Some((key.new_call(writes)?, key)))
        else {
            return shares.iter().for_each(|share| share.end(Stage::NotApplied));
        };
        let (mark, mut offset) = (key.mark_of(call), 0);
        shares.retain(|share| {
            let is_wanted = share.send(PlaceInCall { call: mark.clone(), offset });
            offset += if is_wanted { share.commands() } else { 0 };
            is_wanted
        });
        if shares.is_empty() {
            return key.end_call(call, None);
        }
        let items = shares.iter().flat_map(|share| &share.items);
        key.encode(&mut call, items, (&self.rules, self.dialect), now, request);
        self.due.push_back(Due::Call(call, shares));
    }

    fn call_replied(
        &mut self,
        call: CallId,
        shares: &[Arc<Share>],
        answer: SessionAnswer<'_>,
        frame: &Bytes,
    ) {
        let SessionAnswer::Applied { mut replies, .. } = answer else {
            for share in shares {
                match answer.did_nothing() {
                    true => share.end(Stage::NotApplied),
                    false => share.end_in_doubt(),
                }
            }
            return self.stop();
        };
        if let Some(key) = &mut self.key {
            key.end_call(call, Some(frame.len()));
        }
        for share in shares {
            let own = frame.slice(frame.len() - replies.remaining_bytes()..);
            replies.by_ref().take(share.commands()).for_each(drop);
            self.is_key_spent |= !share.end_applied(own);
        }
    }
}
