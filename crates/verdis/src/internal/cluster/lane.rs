//! One client's connection to one node. It opens when it has something to send.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::Nodes;
use crate::connection::{HeldReplies, Release, ReplicaWait, Request};
use crate::internal::{Addressee, Link, Setup, Subscriptions};
use crate::resp::{Arguments, Frames, Reply};
use crate::session::{ABORTED, write_error};
use crate::topology::Node;
use crate::verdict::{Cause, Error, State};

/// With this many bytes waiting for their turn, the node is not read.
const WAITING_BYTES: usize = 256 << 10;
/// How the channels start whose messages stay on their node.
pub(super) const EVENT_CHANNELS: [&[u8]; 2] = [b"__key", b"__subkey"];

enum Socket {
    Closed,
    Dialing(BoxFuture<'static, Result<Link, Error>>),
    /// With a future that ends when the node is replaced or given up.
    Open(Box<Link>, BoxFuture<'static, ()>),
}

/// What has come from the node.
pub(super) enum Arrival {
    Reply(Bytes),
    /// A push, or a frame about a subscription. It stays behind the node's earlier replies.
    Notice(Bytes),
}

pub(super) struct Lane {
    pub(super) node: Arc<Node>,
    socket: Socket,
    unsent: Request,
    /// Among the unsent commands, the first that need the replicas.
    first_write: Option<Range<usize>>,
    /// How many replies the commands that were sent still lack.
    unanswered: usize,
    pub(super) held: HeldReplies,
    held_notices: Vec<Bytes>,
    arrivals: VecDeque<Arrival>,
    arrived_bytes: usize,
    pub(super) subscriptions: Subscriptions,
    /// The client's channels are on another node, and this one only adds its keyspace events.
    pub(super) is_echo: bool,
    /// It has been sent a command about shard channels, and no other subscription since.
    pub(super) is_about_shards: bool,
    /// Its count of shard channels, as far as the client has been told.
    pub(super) shard_channels: i64,
    pub(super) has_written: bool,
}

impl Lane {
    pub(super) fn new(node: Arc<Node>, cut_off_for: Duration) -> Self {
        let mut held = HeldReplies::default();
        held.wait = ReplicaWait::new(node.replicas.clone(), true, cut_off_for);
        Self {
            node,
            socket: Socket::Closed,
            unsent: Request::default(),
            first_write: None,
            unanswered: 0,
            held,
            held_notices: Vec::new(),
            arrivals: VecDeque::new(),
            arrived_bytes: 0,
            subscriptions: Subscriptions::default(),
            is_echo: false,
            is_about_shards: false,
            shard_channels: 0,
            has_written: false,
        }
    }

    pub(super) fn link(&mut self) -> Option<&mut Link> {
        match &mut self.socket {
            Socket::Open(link, _) => Some(link),
            _ => None,
        }
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.socket, Socket::Open(..))
    }

    /// Whether the node may have commands whose replies have not come.
    pub(super) fn is_waiting(&self) -> bool {
        self.unanswered > 0 || self.held.is_waiting()
    }

    pub(super) fn send(&mut self, wire: &[u8], commands: usize, writes: bool) {
        if writes {
            self.first_write.get_or_insert(self.unsent.commands..self.unsent.commands + commands);
            self.has_written = true;
        }
        self.unsent.push_encoded(wire, commands);
    }

    /// Its one reply marks the end of the frames that `command` gets.
    pub(super) fn subscribe(&mut self, command: &[u8]) {
        self.subscriptions.send(command, &mut self.unsent.wire);
        self.unsent.commands += 1;
    }

    /// Sends what it can, and connects if it must. Returns whether it has refused the commands.
    pub(super) fn flush(
        &mut self,
        nodes: &Arc<Nodes>,
        setup: impl Fn() -> Setup,
        now: Instant,
    ) -> Result<bool, Error> {
        if self.unsent.commands == 0 && !self.held.has_round() {
            return Ok(false);
        }
        match &mut self.socket {
            Socket::Closed => match nodes.refusal(&self.node) {
                Some(line) => return self.refuse(line.as_bytes(), now).map(|()| true),
                None => {
                    let setup = Setup { needs_writes: false, ..setup() };
                    let dial = nodes.clone().connect(self.node.clone(), setup, None);
                    self.socket = Socket::Dialing(dial.boxed());
                }
            },
            Socket::Dialing(_) => {}
            Socket::Open(link, _) if self.held.is_waiting() => {
                let mut round = Request::default();
                self.held.send(&mut round);
                link.send(&mut round.wire);
            }
            Socket::Open(link, _) => {
                let before = self.unanswered;
                self.unanswered += self.unsent.commands;
                if let Some(first) = self.first_write.take().filter(|_| self.held.is_needed(now)) {
                    let first = before + first.start..before + first.end;
                    let start = (before == 0).then_some(0);
                    self.held.begin(self.unanswered, first, start, now, &mut self.unsent);
                }
                link.send(&mut self.unsent.wire);
                self.unsent.commands = 0;
            }
        }
        Ok(false)
    }

    /// Answers the unsent commands as a node would that turns them all away.
    fn refuse(&mut self, line: &[u8], now: Instant) -> Result<(), Error> {
        let (unsent, mut error) = (std::mem::take(&mut self.unsent), Vec::new());
        self.first_write = None;
        self.unanswered += unsent.commands;
        write_error(line, &mut error);
        let error = Bytes::from(error);
        for command in Frames::new(&unsent.wire) {
            let name = Arguments::new(command.raw()).get(0).unwrap_or_default();
            let frame = match &name.to_ascii_uppercase()[..] {
                b"MULTI" => Bytes::from_static(b"+OK\r\n"),
                b"EXEC" => Bytes::from_static(ABORTED),
                _ => error.clone(),
            };
            self.take(frame, false, now)?;
        }
        Ok(())
    }

    /// Ready if anything has moved. After an error, [`close`](Self::close) it.
    pub(super) fn poll(
        &mut self,
        context: &mut Context<'_>,
        reads: bool,
        is_resp3: bool,
    ) -> Poll<Result<(), Error>> {
        let (link, ended) = match &mut self.socket {
            Socket::Closed => return Poll::Pending,
            Socket::Open(link, ended) => (link, ended),
            Socket::Dialing(dial) => {
                let dialed = std::task::ready!(dial.poll_unpin(context));
                self.socket = Socket::Closed;
                return Poll::Ready(match dialed {
                    Ok(link) => Ok(self.socket = Socket::Open(link.into(), self.node.links_end())),
                    // The node now counts as down, so the commands will be refused.
                    Err(error) if error.cause().is_transient() => Ok(()),
                    Err(error) => Err(error),
                });
            }
        };
        if ended.poll_unpin(context).is_ready() {
            let message = format_args!("{} is down, or was replaced as the master", self.node);
            return Poll::Ready(Err(Error::new(Cause::Closed, message)));
        }
        let reads = reads && self.arrived_bytes < WAITING_BYTES;
        std::task::ready!(link.poll_exchange(context, reads))?;
        let now = Instant::now();
        while let Some(frame) = self.link().map(Link::next_frame).transpose()?.flatten() {
            self.take(frame, is_resp3, now)?;
        }
        Poll::Ready(self.held.failure().cloned().map_or(Ok(()), Err))
    }

    fn take(&mut self, frame: Bytes, is_resp3: bool, now: Instant) -> Result<(), Error> {
        let was_asked = self.subscriptions.is_waiting();
        let is_notice = matches!(self.subscriptions.sort(&frame, is_resp3), Addressee::Client);
        if is_notice || !self.is_waiting() {
            return self.take_notice(frame, was_asked);
        }
        match self.held.take(&frame, now) {
            Release::This => self.arrive(Arrival::Reply(frame)),
            Release::Held(frames) => {
                let frames = Bytes::from(frames);
                for reply in Frames::new(&frames) {
                    self.arrive(Arrival::Reply(frames.slice_ref(reply.raw())));
                }
                let notices = std::mem::take(&mut self.held_notices);
                notices.into_iter().for_each(|notice| self.arrive(Arrival::Notice(notice)));
            }
            Release::Nothing => {}
        }
        Ok(())
    }

    fn take_notice(&mut self, frame: Bytes, was_asked: bool) -> Result<(), Error> {
        let notice = Reply::new(&frame);
        let word = |place| notice.elements().nth(place).and_then(Reply::as_bytes);
        let is_event = |place| {
            let channel = word(place).unwrap_or_default();
            EVENT_CHANNELS.iter().any(|start| channel.starts_with(start)) && channel.contains(&b'@')
        };
        let is_shown = match word(0).unwrap_or_default() {
            _ if !self.is_echo => true,
            b"message" => is_event(1),
            b"pmessage" => is_event(2),
            b"subscribe" | b"psubscribe" | b"unsubscribe" | b"punsubscribe" => false,
            _ => self.is_about_shards || notice.as_error().is_none(),
        };
        let state = notice.as_error().and_then(State::of);
        let is_redirect = matches!(state, Some(State::Moved | State::Ask | State::Unsettled));
        if is_shown && (is_redirect || (word(0) == Some(b"sunsubscribe") && !was_asked)) {
            let message = format_args!("{} no longer serves a subscription", self.node);
            return Err(Error::new(Cause::Closed, message));
        }
        match (is_shown, self.held.is_waiting()) {
            (true, true) => self.held_notices.push(frame),
            (true, false) => self.arrive(Arrival::Notice(frame)),
            (false, _) => {}
        }
        Ok(())
    }

    fn arrive(&mut self, arrival: Arrival) {
        let (Arrival::Reply(frame) | Arrival::Notice(frame)) = &arrival;
        self.arrived_bytes += frame.len();
        self.unanswered -= usize::from(matches!(arrival, Arrival::Reply(_)) && self.unanswered > 0);
        self.arrivals.push_back(arrival);
    }

    pub(super) fn has_notice(&self) -> bool {
        matches!(self.arrivals.front(), Some(Arrival::Notice(_)))
    }

    /// Its oldest reply or notice.
    pub(super) fn next(&mut self) -> Option<Bytes> {
        let (Arrival::Reply(frame) | Arrival::Notice(frame)) = self.arrivals.pop_front()?;
        self.arrived_bytes -= frame.len();
        Some(frame)
    }

    /// What has arrived stays, and what is unsent goes on the next connection.
    pub(super) fn close(&mut self) {
        self.socket = Socket::Closed;
        self.held.clear();
        self.has_written = false;
    }

    pub(super) fn shrink(&mut self) {
        self.link().into_iter().for_each(Link::shrink);
        self.unsent.wire.shrink_to_fit();
        self.arrivals.shrink_to_fit();
    }
}
