//! One client's carrier, driven as `task.rs` drives it, on simulated time and without sockets.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use fastrand::Rng;
use verdis::Cause;
use verdis::internal::Splitter;
use verdis::upstream::arguments;

use super::super::Carrier;
use super::server::Server;
use crate::proxy::{Requests, Shared};

/// A connection to the server.
#[derive(Default)]
pub(super) struct Link {
    commands: VecDeque<Bytes>,
    replies: VecDeque<String>,
    /// It delivers no replies any more.
    is_silent: bool,
}

impl Link {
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
}

pub(super) struct Connection {
    carrier: Carrier,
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
            carrier: Carrier::new(shared.clone(), "host", now).unwrap(),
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
            self.carrier.lost(&Cause::Closed.into(), network.now);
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
        if !self.carrier.is_linked() {
            self.drop_link(network);
        }
        let mut wire = Requests::new(usize::MAX);
        let mut bytes = Vec::new();
        self.is_closed =
            self.carrier.advance(network.now, self.link.as_ref().map(|_| &mut bytes)).is_some();
        if self.is_closed {
            self.replies.buffer().extend_from_slice(&self.carrier.replies.split());
            self.drop_link(network);
        } else if let Some(link) = &mut self.link {
            wire.buffer().extend_from_slice(&bytes);
            link.commands.extend(std::iter::from_fn(|| wire.next_command().unwrap()));
        }
        !self.is_closed
    }

    /// In the order in which the task chooses. False if there is none.
    fn handle_next_event(&mut self, network: &mut Network) -> bool {
        let (carrier, now, is_up) =
            (&mut self.carrier, network.now, network.frozen_until <= network.now);
        let link = self.link.as_mut().filter(|link| !link.is_silent && carrier.wants_frames());
        if self.has_hung_up
            && !self.is_hang_up_seen
            && self.unread.is_empty()
            && carrier.wants_requests()
        {
            self.is_hang_up_seen = true;
            carrier.hung_up(true, now);
        } else if carrier.has_replies_to_give(now) && self.has_hung_up {
            carrier.refused_replies(now);
        } else if carrier.has_replies_to_give(now) {
            self.replies.buffer().extend_from_slice(&carrier.replies.split());
            carrier.delivered(now);
        } else if let Some(frame) = link.and_then(|link| link.replies.pop_front()) {
            carrier.exchanged(now);
            carrier.frame(frame.as_bytes(), now);
        } else if !self.unread.is_empty() && carrier.wants_requests() {
            let bytes = self.unread.len().min(8 << 10);
            carrier.requests.buffer().extend(self.unread.drain(..bytes));
            carrier.heard(bytes, now);
        } else if is_up
            && (carrier.wants_link(now) || carrier.stalls_at().is_some_and(|at| at <= now))
        {
            if carrier.is_linked() {
                carrier.lost(&Cause::Timeout.into(), now);
            }
            self.drop_link(network);
            self.link = Some(Link::default());
            self.carrier.linked("server".to_owned(), now);
        } else if carrier.wakes_at(now).is_some_and(|moment| moment <= now) {
            carrier.wake(now);
            carrier.rest(now);
        } else {
            return false;
        }
        true
    }
}
