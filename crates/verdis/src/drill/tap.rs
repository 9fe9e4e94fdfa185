//! Follows one connection's protocol, and decides which bytes pass. No I/O.

use std::collections::VecDeque;

use bytes::BytesMut;

use super::DrillState;
use super::fault::{Armed, Direction, FaultAction};
use super::request::{Pairing, describe, library};
use crate::doctor::survey::is_doctors_greeting;
use crate::resp::{Frames, Scanner};
use crate::verdict::CommandTable;

const MAX_FRAME_BYTES: usize = 1 << 30;
/// The server's own limit for an inline command.
const MAX_INLINE_BYTES: usize = 64 << 10;

/// A reply that the server still owes.
struct OwedReply {
    entry: u64,
    /// From this reply on, the client gets nothing.
    is_withheld: bool,
}

pub(super) struct Pipe {
    pub(super) input: BytesMut,
    pub(super) output: BytesMut,
    scanner: Scanner,
}

impl Default for Pipe {
    fn default() -> Self {
        Self {
            input: BytesMut::new(),
            output: BytesMut::new(),
            scanner: Scanner::new(MAX_FRAME_BYTES),
        }
    }
}

/// The state of one proxied connection. Bytes go into the `input` of a pipe, and what may pass
/// comes out of its `output`.
#[derive(Default)]
pub(super) struct Tap {
    number: u64,
    pub(super) requests: Pipe,
    pub(super) replies: Pipe,
    due: VecDeque<OwedReply>,
    /// Requests, and what is due for them, that a delay keeps from the server.
    held: (BytesMut, Vec<OwedReply>),
    /// What a fault has done to the connection.
    pub(super) hit: Option<FaultAction>,
    pub(super) resets: bool,
    pub(super) withholds: bool,
    database: i64,
    /// Replies can no longer be matched to requests, as after SUBSCRIBE in RESP2.
    is_unpaired: bool,
    /// The client sent something that is not RESP, so its bytes are passed on unread.
    is_opaque: bool,
    speaks_resp3: bool,
    /// A fault spent on the doctor would make the program pass untested.
    is_spared: bool,
}

impl Tap {
    pub(super) fn new(number: u64) -> Self {
        Self { number, ..Self::default() }
    }

    /// Whether the server has answered all that it was given.
    pub(super) fn is_answered(&self) -> bool {
        self.requests.output.is_empty() && (self.due.is_empty() || self.is_unpaired)
    }

    /// The client is gone, and the server gets what was held.
    pub(super) fn deliver_late(&mut self) {
        let (bytes, due) = std::mem::take(&mut self.held);
        self.requests.output.unsplit(bytes);
        self.due.extend(due);
        self.withholds = true;
    }

    pub(super) fn on_requests(&mut self, state: &mut DrillState, table: Option<&CommandTable>) {
        while let Some(len) = self.request_len() {
            let mut frame = self.requests.input.split_to(len);
            let (mut due, mut logged) = (None, None);
            if let Some((request, pairing, names)) =
                describe(&frame, table, &mut self.database).filter(|_| !self.is_opaque)
            {
                state.libraries.extend(library(&request, &frame));
                self.is_spared |= is_doctors_greeting(&frame);
                let mut is_withheld = false;
                if !self.is_spared
                    && let Some(action) = self.fire(state, |fault| fault.on_command(&names))
                {
                    state
                        .log
                        .fault(self.number, format!("fault {action} fired on {}", request.name));
                    self.hit = Some(action);
                    is_withheld = matches!(action, FaultAction::LoseReply | FaultAction::Stall);
                }
                let unpairs = pairing == Pairing::Ends
                    || (pairing == Pairing::Subscription && !self.speaks_resp3);
                if unpairs && !std::mem::replace(&mut self.is_unpaired, true) {
                    let text = format!("after {}, its writes are not followed", request.name);
                    state.log.event(self.number, text);
                }
                self.withholds |= is_withheld && (self.is_unpaired || pairing != Pairing::OneReply);
                let entry = *logged.insert(state.log.add(self.number, request));
                due = (pairing == Pairing::OneReply && !self.is_unpaired)
                    .then_some(OwedReply { entry, is_withheld });
            }
            let is_dropped = match self.hit {
                Some(FaultAction::Sever | FaultAction::CutBefore) => true,
                Some(FaultAction::Delay(_)) => {
                    self.held.0.extend_from_slice(&frame);
                    self.held.1.extend(due);
                    false
                }
                _ => {
                    let is_whole = self.meter(state, Direction::Requests, &mut frame);
                    self.requests.output.extend_from_slice(&frame);
                    self.due.extend(due.filter(|_| is_whole));
                    !is_whole
                }
            };
            if let Some(entry) = logged.filter(|_| is_dropped) {
                state.log.drop_request(entry);
            }
        }
    }

    fn request_len(&mut self) -> Option<usize> {
        let Pipe { input, scanner, .. } = &mut self.requests;
        let len = match input.first()? {
            _ if self.is_opaque => Err(()),
            b'*' => scanner.scan(input).map(|frame| frame.map(|frame| frame.len)).map_err(drop),
            _ => match memchr::memchr(b'\n', input) {
                None if input.len() > MAX_INLINE_BYTES => Err(()),
                end => Ok(end.map(|end| end + 1)),
            },
        };
        // Malformed input is passed on, so that the client gets the server's own error.
        len.unwrap_or_else(|()| {
            self.is_opaque = true;
            self.is_unpaired = true;
            Some(input.len())
        })
    }

    pub(super) fn on_replies(&mut self, state: &mut DrillState) {
        while !self.replies.input.is_empty() {
            let is_paired = !self.is_unpaired || !self.due.is_empty();
            let (len, is_reply) =
                match is_paired.then(|| self.replies.scanner.scan(&self.replies.input)) {
                    Some(Ok(None)) => return,
                    Some(Ok(Some(frame))) => (frame.len, !frame.is_push),
                    Some(Err(_)) | None => {
                        self.is_unpaired = true;
                        self.due.clear();
                        (self.replies.input.len(), false)
                    }
                };
            let mut frame = self.replies.input.split_to(len);
            let due = if is_reply { self.due.pop_front() } else { None };
            let answered = due.zip(Frames::new(&frame).next());
            if let Some((due, reply)) = &answered {
                state.log.answer(due.entry, *reply);
                self.withholds |= due.is_withheld;
            }
            let entry = answered.map(|(due, _)| due.entry);
            self.speaks_resp3 |= is_reply && frame.first() == Some(&b'%');
            if !self.withholds {
                let is_whole = self.meter(state, Direction::Replies, &mut frame);
                self.replies.output.extend_from_slice(&frame);
                if let Some(entry) = entry.filter(|_| is_whole) {
                    state.log.relay_answer(entry);
                }
            }
        }
    }

    /// What the first fault that fires gives. A connection is hit only once.
    fn fire<T>(
        &mut self,
        state: &mut DrillState,
        ask: impl Fn(&mut Armed) -> Option<T>,
    ) -> Option<T> {
        let mut faults = state.faults.iter_mut().filter(|_| self.hit.is_none());
        let (given, resets) = faults.find_map(|fault| Some((ask(fault)?, fault.resets())))?;
        self.resets = resets;
        Some(given)
    }

    /// Counts bytes towards the faults that cut by offset, and shortens `frame` if one fires.
    /// Returns whether it is still whole.
    fn meter(
        &mut self,
        state: &mut DrillState,
        direction: Direction,
        frame: &mut BytesMut,
    ) -> bool {
        let whole = frame.len();
        if let Some(keep) = self.fire(state, |fault| fault.on_bytes(direction, whole)) {
            state.log.fault(self.number, "cut at a byte offset".to_owned());
            self.hit = Some(FaultAction::Sever);
            self.withholds = true;
            frame.truncate(keep);
        }
        frame.len() == whole
    }
}
