//! Keeps back the replies to writes until those may be confirmed, for a user that reads the frames itself.
//!
//! If the connection ends first, the replies are dropped, and so the writes are in doubt.

use std::time::Instant;

use super::{ReplicaWait, WaitStep};
use crate::connection::Request;
use crate::resp::{Frames, Reply};
use crate::stats::Event;
use crate::verdict::Error;

/// Nothing else may be sent while it [is waiting](Self::is_waiting).
#[derive(Debug, Default)]
pub(crate) struct HeldReplies {
    pub(crate) wait: Option<ReplicaWait>,
    /// How many frames are still to come: before the first write, from it on, and for the round.
    to_pass: usize,
    to_hold: usize,
    to_answer: usize,
    /// The round has gone before all those frames.
    is_round_first: bool,
    /// How many frames the first write gets.
    first_write: usize,
    held: Vec<u8>,
    answers: Vec<u8>,
    next_round: Request,
    failure: Option<Error>,
}

/// What to do after a frame has come.
pub(crate) enum Release {
    /// Take the frame as usual.
    This,
    Nothing,
    /// Take these frames in its place.
    Held(Vec<u8>),
}

impl HeldReplies {
    pub(crate) fn is_needed(&self, now: Instant) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.is_needed(now))
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.to_answer > 0
    }

    /// Whether [`send`](Self::send) has something to send.
    pub(crate) fn has_round(&self) -> bool {
        self.next_round.commands > 0
    }

    /// Adds a round to `request`. Of the `due` frames, `first_write` are those of the first write. If the
    /// commands for all of them are in `request` from the byte `start` on, a look can go before them.
    pub(crate) fn begin(
        &mut self,
        due: usize,
        first_write: std::ops::Range<usize>,
        start: Option<usize>,
        now: Instant,
        request: &mut Request,
    ) {
        let Some(wait) = &mut self.wait else { return };
        let (start, mut round) = (start.filter(|_| wait.only_looks()), Request::default());
        wait.begin(now, &mut round);
        self.is_round_first = start.is_some() && round.block_time.is_zero();
        let place = start.filter(|_| self.is_round_first).unwrap_or(request.wire.len());
        request.wire.splice(place..place, round.wire);
        request.commands += round.commands;
        self.to_pass = first_write.start;
        self.to_hold = due - first_write.start;
        self.to_answer = round.commands;
        self.first_write = first_write.len();
    }

    pub(crate) fn send(&mut self, request: &mut Request) {
        let round = std::mem::take(&mut self.next_round);
        request.push_encoded(&round.wire, round.commands);
    }

    /// Takes the server's next reply.
    pub(crate) fn take(&mut self, frame: &[u8], now: Instant) -> Release {
        let Some(wait) = self.wait.as_mut().filter(|_| self.to_answer > 0) else {
            return Release::This;
        };
        if self.to_pass > 0 && !self.is_round_first {
            self.to_pass -= 1;
            return Release::This;
        }
        if self.to_hold > 0 && !self.is_round_first {
            self.to_hold -= 1;
            self.held.extend_from_slice(frame);
            return Release::Nothing;
        }
        self.answers.extend_from_slice(frame);
        self.to_answer -= 1;
        if self.to_answer > 0 {
            return Release::Nothing;
        }
        let first = Frames::new(&self.held).take(self.first_write).map(|one| Reply::raw(one).len());
        let (first_write, answers) = (&self.held[..first.sum()], Frames::new(&self.answers));
        let first_write = Some(first_write).filter(|_| !std::mem::take(&mut self.is_round_first));
        let step = wait.answered(answers, first_write, now, &mut self.next_round);
        self.answers.clear();
        match step {
            Ok(WaitStep::Confirmed) => return Release::Held(std::mem::take(&mut self.held)),
            Ok(WaitStep::Again) => self.to_answer = self.next_round.commands,
            Err(error) => {
                self.to_answer = usize::MAX;
                self.failure = Some(error);
            }
        }
        Release::Nothing
    }

    pub(crate) fn take_events(&self) -> Vec<Event> {
        self.wait.as_ref().map(ReplicaWait::take_events).unwrap_or_default()
    }

    /// Set if the connection must end, because its writes cannot be confirmed.
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// The connection has ended.
    pub(crate) fn clear(&mut self) {
        *self = Self { wait: self.wait.take(), ..Self::default() };
        self.wait.iter_mut().for_each(ReplicaWait::connection_lost);
    }
}
