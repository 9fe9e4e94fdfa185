//! Which bytes have left and which replies are due: the evidence behind every verdict.
//!
//! A pure state machine. The driver feeds it writes, reads and the end of the connection.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};

use super::pending::{Mailbox, stopping_point};
use super::unconfirmed::{Role, Unconfirmed};
use super::{Delivery, Pending, Segment, Window, lock};
use crate::resp::Scanner;
use crate::verdict::{Cause, Error};

/// Pushes are delivered together with the next reply. This limits how many can pile up before it.
const MAX_WAITING_PUSH_BYTES: usize = 16 << 20;

pub(super) const PROTOCOL_ERROR: &[u8] = b"-ERR Protocol error";

pub(super) fn too_large() -> Error {
    Error::invalid(
        "the server refused a command as too large (ERR Protocol error); its setting proto-max-bulk-len is the limit",
    )
}

/// One segment, and how far writing it and reading its replies have got.
#[derive(Debug)]
pub(super) struct SegmentProgress {
    segment: Segment,
    pub(super) role: Role,
    load: Window,
    mailbox: Option<Arc<Mutex<Mailbox>>>,
    written: usize,
    /// Commands whose last byte was written, and the offset at which they end.
    sent: usize,
    sent_bytes: usize,
    next_command: Scanner,
    answered: usize,
    /// The length of its replies in the read buffer, once they are all there.
    reply_bytes: usize,
    cut_short: bool,
    /// The server hung up because of its command, so sending it again is pointless.
    is_too_large: bool,
    pub(super) pushes: Vec<(usize, Instant)>,
}

impl SegmentProgress {
    /// Why it has no replies, given why the connection ended.
    fn explain(&self, error: &Error) -> Error {
        // `proto-max-bulk-len` cannot be set below 1 MiB.
        let is_large = self.segment.wire.len() / self.segment.commands.max(1) > 1 << 20;
        if self.is_too_large {
            too_large()
        } else if is_large && self.written > 0 && error.cause() == Cause::Timeout {
            let hint = "Redis 8 can fall silent at a value above its proto-max-bulk-len";
            Error::new(Cause::Timeout, format_args!("{error}; {hint}"))
        } else {
            error.clone()
        }
    }

    pub(super) fn new(segment: Segment) -> (Self, Pending) {
        let mailbox = Arc::new(Mutex::default());
        let pending = Pending { mailbox: Arc::clone(&mailbox), wire: segment.wire.clone() };
        let entry = Self {
            load: Window { commands: segment.weight.max(1), bytes: segment.wire.len() },
            segment,
            role: Role::None,
            mailbox: Some(mailbox),
            written: 0,
            sent: 0,
            sent_bytes: 0,
            next_command: Scanner::new(usize::MAX),
            answered: 0,
            reply_bytes: 0,
            cut_short: false,
            is_too_large: false,
            pushes: Vec::new(),
        };
        (entry, pending)
    }

    /// Nobody takes its delivery, and it goes out whatever the window holds.
    fn of_round(segment: Segment) -> Self {
        let (mut entry, _) = Self::new(segment);
        entry.mailbox = None;
        entry.role = Role::Round;
        entry.load = Window::EMPTY;
        entry
    }

    pub(super) fn deliver(&mut self, bytes: Bytes, error: Option<Error>) {
        self.deliver_quietly(bytes, error).into_iter().for_each(Waker::wake);
    }

    /// Stores the delivery, and returns the sender's waker for the caller to wake.
    fn deliver_quietly(&mut self, bytes: Bytes, error: Option<Error>) -> Option<Waker> {
        let mailbox = self.mailbox.take()?;
        let error = error.or_else(|| self.cut_short.then(|| Cause::Cancelled.into()));
        let mut mailbox = lock(&mailbox);
        mailbox.delivery = Some(Delivery {
            bytes,
            sent: self.sent,
            pushes: std::mem::take(&mut self.pushes),
            error,
        });
        mailbox.waker.take()
    }

    /// Marks the unwritten bytes as about to be written. A sender that gives up during the write
    /// must count them as sent, since it cannot know how many the socket took.
    fn claim(&mut self) {
        let Some(mailbox) = &self.mailbox else { return };
        let mut mailbox = lock(mailbox);
        if mailbox.withdrawn && !self.cut_short {
            let (bytes, commands) = stopping_point(&self.segment.wire, self.written);
            self.cut_short = commands < self.segment.commands;
            self.segment.wire.truncate(bytes);
            self.segment.commands = commands;
        }
        mailbox.claimed = self.segment.wire.len();
    }

    fn advance(&mut self, bytes: usize) {
        self.written += bytes;
        if self.unwritten().is_empty() {
            self.sent = self.segment.commands;
            return;
        }
        if let Some(mailbox) = &self.mailbox {
            lock(mailbox).claimed = self.written;
        }
        let wire = &self.segment.wire;
        while let Ok(Some(command)) = self.next_command.scan(&wire[self.sent_bytes..self.written]) {
            self.sent_bytes += command.len;
            self.sent += 1;
        }
    }

    fn unwritten(&self) -> &[u8] {
        &self.segment.wire[self.written..]
    }
}

impl Drop for SegmentProgress {
    /// A runtime that shuts down drops queued entries, and their senders must still hear of it.
    fn drop(&mut self) {
        if self.mailbox.is_some() {
            self.deliver(Bytes::new(), Some(Cause::Closed.into()));
        }
    }
}

/// The segments of one connection, oldest first.
#[derive(Debug)]
pub(super) struct InFlight {
    window: Window,
    used: Window,
    /// Whether nothing may be sent behind a segment that can block, until that is answered.
    pub(super) waits_out_blocking: bool,
    entries: VecDeque<SegmentProgress>,
    /// `entries[..written]` have left whole, and `entries[..admitted]` fit the window.
    written: usize,
    admitted: usize,
    /// `entries[written..claimed]` are part of the write in progress.
    claimed: usize,
    scanner: Scanner,
    /// The read buffer holds whole frames up to here, all for the oldest entry.
    scanned: usize,
    pushes: Vec<(usize, Instant)>,
    /// Senders whose replies are in, for the driver to wake.
    pub(super) answered: VecDeque<Waker>,
    /// `None` if writes do not wait for replicas.
    pub(super) unconfirmed: Option<Unconfirmed>,
}

impl InFlight {
    pub(super) fn new(window: Window, max_reply_bytes: usize) -> Self {
        Self {
            window,
            used: Window::EMPTY,
            waits_out_blocking: false,
            entries: VecDeque::new(),
            written: 0,
            admitted: 0,
            claimed: 0,
            scanner: Scanner::new(max_reply_bytes),
            scanned: 0,
            pushes: Vec::new(),
            answered: VecDeque::new(),
            unconfirmed: None,
        }
    }

    pub(super) fn push(&mut self, mut entry: SegmentProgress, now: Instant) {
        if let Some(unconfirmed) = &mut self.unconfirmed {
            entry.role = unconfirmed.role_of(&entry.segment, now);
        }
        self.entries.push_back(entry);
    }

    /// Whether the window has room for anything that is not yet written.
    pub(super) fn wants_to_write(&mut self) -> bool {
        while let Some(next) = self.entries.get(self.admitted) {
            let is_held_back =
                self.unconfirmed.as_ref().is_some_and(|one| one.holds_back(&next.segment));
            if !self.window.admits(self.used, next.load)
                || self.is_waiting_out_blocking()
                || is_held_back
            {
                break;
            }
            let role = next.role;
            self.used.add(next.load);
            self.add_round(|unconfirmed| unconfirmed.round_before(role));
            self.unconfirmed.iter_mut().for_each(|unconfirmed| unconfirmed.let_out(role));
            self.admitted += 1;
        }
        if !self.is_waiting_out_blocking() {
            self.add_round(Unconfirmed::take_round);
        }
        self.written < self.admitted
    }

    fn add_round(&mut self, take: impl FnOnce(&mut Unconfirmed) -> Option<Segment>) {
        if let Some(round) = self.unconfirmed.as_mut().and_then(take) {
            self.entries.insert(self.admitted, SegmentProgress::of_round(round));
            self.admitted += 1;
        }
    }

    fn is_waiting_out_blocking(&self) -> bool {
        self.waits_out_blocking
            && self.admitted > 0
            && !self.entries[self.admitted - 1].segment.block_time.is_zero()
    }

    /// Fills `slices` with the next bytes to write and returns how many it used.
    /// [`wrote`](Self::wrote) must follow, also when nothing was written.
    pub(super) fn claim<'a>(&'a mut self, slices: &mut [IoSlice<'a>]) -> usize {
        self.claimed = self.admitted.min(self.written + slices.len());
        let mut used = 0;
        for entry in self.entries.range_mut(self.written..self.claimed) {
            entry.claim();
            if !entry.unwritten().is_empty() {
                slices[used] = IoSlice::new(entry.unwritten());
                used += 1;
            }
        }
        used
    }

    pub(super) fn wrote(&mut self, mut bytes: usize) {
        let first = self.written;
        for (index, entry) in (first..).zip(self.entries.range_mut(first..self.claimed)) {
            let share = bytes.min(entry.unwritten().len());
            entry.advance(share);
            bytes -= share;
            if index == self.written && entry.unwritten().is_empty() {
                self.written += 1;
            }
        }
    }

    /// Matches the frames in `buffer` to commands, and delivers the segments that are complete.
    ///
    /// Nothing is delivered until all of `buffer` has been matched, since a reply too many at its
    /// end means that earlier replies may belong to other commands.
    pub(super) fn received(&mut self, buffer: &mut BytesMut, now: Instant) -> Result<(), Error> {
        // The entries that have all their replies, and where the next entry's replies start.
        let (mut finished, mut start) = (0, 0);
        let result = loop {
            while finished < self.written
                && let entry = &mut self.entries[finished]
                && entry.answered == entry.segment.commands
            {
                entry.reply_bytes = self.scanned - start;
                entry.pushes = std::mem::take(&mut self.pushes);
                finished += 1;
                start = self.scanned;
            }
            let rest = &buffer[self.scanned..];
            let due = self.entries.get_mut(finished).filter(|entry| entry.answered < entry.sent);
            if due.is_none() && rest.first().is_some_and(|first| !b">|".contains(first)) {
                // The server sends this one error unasked, when a command is too large for it.
                if rest.starts_with(PROTOCOL_ERROR) {
                    if let Some(entry) = self.entries.get_mut(finished) {
                        entry.is_too_large = entry.written > 0;
                    }
                    break Err(Cause::Closed.into());
                }
                return Err(self.distrust_replies());
            }
            let frame = match self.scanner.scan(rest) {
                Ok(Some(frame)) => frame,
                Ok(None) => break Ok(()),
                Err(why) => break Err(Error::new(Cause::Protocol, why)),
            };
            match due {
                Some(entry) => entry.answered += usize::from(!frame.is_push),
                None if frame.is_push && self.scanned - start < MAX_WAITING_PUSH_BYTES => {}
                None => return Err(self.distrust_replies()),
            }
            if frame.is_push {
                self.pushes.push((self.scanned - start, now));
            }
            self.scanned += frame.len;
        };
        let mut confirmed = Ok(());
        for _ in 0..finished {
            let Some(entry) = self.entries.pop_front() else { break };
            let replies = buffer.split_to(entry.reply_bytes).freeze();
            confirmed = confirmed.and(self.finish(entry, replies, now));
        }
        self.written -= finished;
        self.admitted -= finished;
        self.scanned -= start;
        confirmed.and(result)
    }

    /// Delivers a segment that has all its replies, unless it or an earlier one waits for replicas.
    fn finish(
        &mut self,
        mut entry: SegmentProgress,
        mut replies: Bytes,
        now: Instant,
    ) -> Result<(), Error> {
        if let Some(unconfirmed) = &mut self.unconfirmed {
            unconfirmed.pass_pushes(&mut entry, &mut replies);
            // A master that is demoted ends a blocking command with this, and hangs up.
            if entry.segment.commands == 1
                && entry.role != Role::Round
                && replies.starts_with(b"-UNBLOCKED")
            {
                entry.role = Role::None;
            }
        }
        let mut deliver = |entry: &mut SegmentProgress, replies| {
            self.used.remove(entry.load);
            self.answered.extend(entry.deliver_quietly(replies, None));
        };
        match (&mut self.unconfirmed, entry.role) {
            (Some(unconfirmed), Role::Round) => {
                if unconfirmed.round_answered(&replies, now)? {
                    let segments = unconfirmed.segments.drain(..);
                    segments.for_each(|(mut entry, replies)| deliver(&mut entry, replies));
                }
            }
            (Some(unconfirmed), role) if unconfirmed.keeps(role) => {
                unconfirmed.segments.push((entry, replies));
            }
            _ => deliver(&mut entry, replies),
        }
        Ok(())
    }

    /// Drops every undelivered reply, since there is no telling which of them was the extra one.
    fn distrust_replies(&mut self) -> Error {
        self.scanned = 0;
        Error::new(Cause::Protocol, "the server sent more replies than it was sent commands")
    }

    /// Ends every segment, and keeps the whole replies that did arrive and need no replica.
    pub(super) fn close(&mut self, buffer: &mut BytesMut, error: &Error) {
        self.answered.drain(..).for_each(Waker::wake);
        let mut is_confirmed = true;
        let unconfirmed = self.unconfirmed.take();
        let keeps = |role| unconfirmed.as_ref().is_some_and(|unconfirmed| unconfirmed.keeps(role));
        for entry in &mut self.entries {
            let replies = buffer.split_to(std::mem::take(&mut self.scanned)).freeze();
            is_confirmed &= !keeps(entry.role);
            let error = entry.explain(error);
            if !is_confirmed {
                entry.pushes.clear();
            }
            entry.deliver(if is_confirmed { replies } else { Bytes::new() }, Some(error));
        }
        self.entries.clear();
        unconfirmed.into_iter().for_each(|unconfirmed| unconfirmed.close(error));
        self.written = 0;
        self.admitted = 0;
        self.used = Window::EMPTY;
    }

    /// Whether no byte is on its way.
    pub(super) fn is_idle(&self) -> bool {
        self.written == 0 && self.entries.front().is_none_or(|entry| entry.written == 0)
    }

    pub(super) fn is_reply_due(&self) -> bool {
        self.entries.front().is_some_and(|entry| entry.answered < entry.sent)
    }

    /// The extra silence that the oldest segment allows, or `None` if there is no segment.
    pub(super) fn block_time(&self) -> Option<Duration> {
        self.entries.front().map(|entry| entry.segment.block_time)
    }
}
