//! One client's state, driven as `task.rs` drives it, on simulated time and without sockets.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Instant;

use bytes::Bytes;
use fastrand::Rng;
use verdis::Cause;
use verdis::internal::{SharedCalls, Splitter, arguments};

use super::super::ClientState;
use super::server::Server;
use crate::{Requests, Shared};

/// A connection to the server.
#[derive(Default)]
pub(super) struct Link {
    commands: VecDeque<Bytes>,
    replies: VecDeque<String>,
    /// It delivers no replies any more.
    is_silent: bool,
}

impl Link {
    fn take(&mut self, bytes: &[u8]) {
        let mut wire = Requests::new(usize::MAX);
        wire.buffer().extend_from_slice(bytes);
        self.commands.extend(std::iter::from_fn(|| wire.next_command().unwrap()));
    }

    /// Has the server run its next command. False if there is none.
    pub(super) fn run_next(&mut self, server: &mut Server) -> bool {
        let Some(command) = self.commands.pop_front() else { return false };
        let words: Vec<_> = arguments(&command).map(|word| str::from_utf8(word).unwrap()).collect();
        self.replies.push_back(server.answer(&words));
        true
    }
}

/// What all connections share.
pub(super) struct Network {
    pub(super) random: Rng,
    pub(super) now: Instant,
    pub(super) server: Server,
    /// Until then the server answers nothing, and takes no connections.
    pub(super) frozen_until: Instant,
    /// Links that the proxy has dropped. Their commands can still run.
    pub(super) dropped: Vec<Link>,
    pub(super) shared_calls: Arc<SharedCalls>,
    pub(super) shared_link: Link,
}

impl Network {
    /// As `shared_calls.rs`.
    pub(super) fn carry_shared_calls(&mut self) {
        let mut wire = Vec::new();
        self.shared_calls.output(self.now, &mut wire);
        self.shared_link.take(&wire);
        if self.frozen_until <= self.now && self.random.bool() {
            self.shared_link.run_next(&mut self.server);
        }
        if let Some(frame) = self.shared_link.replies.pop_front_if(|_| self.random.bool()) {
            self.shared_calls.reply(&frame.into(), self.now).unwrap();
        }
        if self.shared_calls.is_finished() {
            self.cut_shared_link();
        }
    }

    pub(super) fn cut_shared_link(&mut self) {
        self.dropped.push(std::mem::take(&mut self.shared_link));
        self.shared_calls.lost();
    }
}

pub(super) struct Connection {
    state: ClientState,
    link: Option<Link>,
    /// What the client has sent and the proxy has not read, and whether the client has then hung up.
    pub(super) unread: Vec<u8>,
    pub(super) has_hung_up: bool,
    is_hang_up_seen: bool,
    pub(super) replies: Splitter,
    pub(super) is_closed: bool,
}

impl Connection {
    pub(super) fn open(shared: &Arc<Shared>, now: Instant) -> Self {
        Self {
            state: ClientState::new(shared.clone(), "host", now).unwrap(),
            link: None,
            unread: Vec::new(),
            has_hung_up: false,
            is_hang_up_seen: false,
            replies: Splitter::new(usize::MAX),
            is_closed: false,
        }
    }

    pub(super) fn cut(&mut self, network: &mut Network) {
        if self.link.is_some() && !self.is_closed {
            self.drop_link(network);
            self.state.lost(&Cause::Closed.into(), network.now);
        }
    }

    pub(super) fn silence(&mut self) {
        self.link.iter_mut().for_each(|link| link.is_silent = true);
    }

    fn drop_link(&mut self, network: &mut Network) {
        if let Some(mut link) = self.link.take() {
            link.commands.truncate(network.random.usize(..=link.commands.len() * 2));
            network.dropped.push(link);
        }
    }

    /// Handles all that is due at this moment.
    pub(super) fn step(&mut self, network: &mut Network) {
        let is_up = network.frozen_until <= network.now;
        if let Some(link) = self.link.as_mut().filter(|_| is_up) {
            for _ in 0..network.random.usize(..4) {
                link.run_next(&mut network.server);
            }
        }
        for _ in 0..100_000 {
            if self.is_closed || !self.advance(network) || !self.handle_next_event(network) {
                return;
            }
        }
        panic!("it spins");
    }

    fn advance(&mut self, network: &mut Network) -> bool {
        if !self.state.is_linked() {
            self.drop_link(network);
        }
        let mut bytes = Vec::new();
        self.is_closed =
            self.state.advance(network.now, self.link.as_ref().map(|_| &mut bytes)).is_some();
        if self.is_closed {
            self.replies.buffer().extend_from_slice(&self.state.replies.split());
            self.drop_link(network);
        } else if let Some(link) = &mut self.link {
            link.take(&bytes);
        }
        if self.state.conversation.setup_for_shared_calls().is_some() {
            self.state.conversation.share_calls(Some(network.shared_calls.clone()));
        }
        if self.state.conversation.counts().shared > 0 {
            network.server.seen.insert("shared".to_owned());
        }
        !self.is_closed
    }

    /// In the order in which the task chooses. False if there is none.
    fn handle_next_event(&mut self, network: &mut Network) -> bool {
        let (state, now, is_up) =
            (&mut self.state, network.now, network.frozen_until <= network.now);
        let link = self.link.as_mut().filter(|link| !link.is_silent && state.wants_frames());
        if self.has_hung_up
            && !self.is_hang_up_seen
            && self.unread.is_empty()
            && state.wants_requests()
        {
            self.is_hang_up_seen = true;
            state.hung_up(true, now);
        } else if state.has_replies_to_give(now) && self.has_hung_up {
            state.refused_replies(now);
        } else if state.has_replies_to_give(now) {
            self.replies.buffer().extend_from_slice(&state.replies.split());
            state.delivered(now);
        } else if state
            .conversation
            .poll_shared_call(&mut Context::from_waker(Waker::noop()))
            .is_ready()
        {
            state.conversation.prepare(now);
        } else if let Some(frame) = link.and_then(|link| link.replies.pop_front()) {
            state.exchanged(now);
            state.frame(frame.as_bytes(), now);
        } else if !self.unread.is_empty() && state.wants_requests() {
            let bytes = self.unread.len().min(8 << 10);
            state.requests.buffer().extend(self.unread.drain(..bytes));
            state.heard(bytes, now);
        } else if is_up && (state.wants_link(now) || state.stalls_at().is_some_and(|at| at <= now))
        {
            if state.is_linked() {
                state.lost(&Cause::Timeout.into(), now);
            }
            self.drop_link(network);
            self.link = Some(Link::default());
            self.state.linked("server".to_owned(), now);
        } else if state.wakes_at(now).is_some_and(|moment| moment <= now) {
            state.wake(now);
            state.rest(now);
        } else {
            return false;
        }
        true
    }
}
