//! The segments of a connection that have their replies, and wait for the master's replicas.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::in_flight::SegmentProgress;
use super::replicas::{ReplicaWait, WaitStep, may_write};
use super::{Address, Request, Segment};
use crate::resp::{Arguments, Frames, Reply};
use crate::stats::Counters;
use crate::verdict::{Cause, Error};

/// A segment's part in the wait for replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    None,
    /// It waits. Its first write is the command at this place.
    Write(usize),
    /// It holds the questions of the wait itself.
    Round,
}

#[derive(Debug)]
pub(super) struct Unconfirmed {
    wait: ReplicaWait,
    address: Address,
    counters: Arc<Counters>,
    /// In order, from the first write on.
    pub(super) segments: Vec<(SegmentProgress, Bytes)>,
    /// A write has been let out after the last round.
    has_new_write: bool,
    is_round_due: bool,
    next_round: Option<Request>,
    /// Pushes that came among a round's replies, and when. They belong to the next segment.
    pushes: Vec<(Bytes, Instant)>,
    /// The time of the last event.
    now: Instant,
}

impl Unconfirmed {
    pub(super) fn new(
        wait: ReplicaWait,
        address: Address,
        counters: Arc<Counters>,
        now: Instant,
    ) -> Self {
        let (segments, has_new_write, is_round_due, next_round, pushes) = Default::default();
        Self {
            wait,
            address,
            counters,
            segments,
            has_new_write,
            is_round_due,
            next_round,
            pushes,
            now,
        }
    }

    pub(super) fn role_of(&mut self, segment: &Segment, now: Instant) -> Role {
        self.now = now;
        if segment.has_own_wait || !self.wait.is_needed(now) {
            return Role::None;
        }
        let mut commands = Frames::new(&segment.wire).map(|command| Arguments::new(command.raw()));
        commands.position(|command| may_write(&command)).map_or(Role::None, Role::Write)
    }

    /// Whether a write that has been let out still waits.
    pub(super) fn is_pending(&self) -> bool {
        self.has_new_write || self.is_round_due || self.next_round.is_some()
    }

    /// Whether the replies to the next segment, which has this role, must be kept back.
    pub(super) fn keeps(&self, role: Role) -> bool {
        !self.segments.is_empty() || (matches!(role, Role::Write(_)) && self.is_pending())
    }

    /// Whether `next` must stay back, since it would hold up the next round or only add to the doubt.
    pub(super) fn holds_back(&self, next: &Segment) -> bool {
        self.wait.is_falling_short() || (self.is_pending() && !next.block_time.is_zero())
    }

    /// A look for replicas goes before the write. If there are none, its replies then need not be held.
    pub(super) fn round_before(&mut self, next: Role) -> Option<Segment> {
        let is_wanted = matches!(next, Role::Write(_)) && !self.is_pending();
        self.has_new_write |= is_wanted && self.wait.is_needed(self.now) && self.wait.only_looks();
        if is_wanted { self.take_round() } else { None }
    }

    pub(super) fn let_out(&mut self, role: Role) {
        self.has_new_write |= matches!(role, Role::Write(_)) && self.wait.is_needed(self.now);
    }

    /// The round to send behind all that has been let out, if one is needed and none is on its way.
    pub(super) fn take_round(&mut self) -> Option<Segment> {
        if self.is_round_due || !self.is_pending() {
            return None;
        }
        let round = self.next_round.take().unwrap_or_else(|| {
            let mut request = Request::default();
            self.wait.begin(self.now, &mut request);
            request
        });
        self.is_round_due = true;
        self.has_new_write = false;
        Some(round.into())
    }

    /// Moves pushes from a round to the next segment that is answered.
    pub(super) fn pass_pushes(&mut self, entry: &mut SegmentProgress, replies: &mut Bytes) {
        if entry.role == Role::Round {
            let frames =
                Reply::pushes_in(replies).into_iter().map(|push| replies.slice_ref(push.raw()));
            return self.pushes.extend(frames.zip(entry.pushes.iter().map(|(_, moment)| *moment)));
        }
        if self.pushes.is_empty() {
            return;
        }
        let (mut bytes, own) = (Vec::new(), std::mem::take(&mut entry.pushes));
        for (push, moment) in self.pushes.drain(..) {
            entry.pushes.push((bytes.len(), moment));
            bytes.extend_from_slice(&push);
        }
        entry.pushes.extend(own.into_iter().map(|(start, moment)| (bytes.len() + start, moment)));
        bytes.extend_from_slice(replies);
        *replies = bytes.into();
    }

    /// Takes the replies to a round, and returns whether `segments` may be delivered.
    pub(super) fn round_answered(&mut self, replies: &[u8], now: Instant) -> Result<bool, Error> {
        self.now = now;
        let first_write = self.segments.first().and_then(|(first, replies)| match first.role {
            Role::Write(place) => Frames::new(replies).nth(place).map(Reply::raw),
            Role::None | Role::Round => None,
        });
        let (replies, mut request) = (Frames::new(replies), Request::default());
        let step = self.wait.answered(replies, first_write, now, &mut request);
        self.counters.record(&self.address, self.wait.take_events());
        let step = step?;
        self.is_round_due = false;
        self.next_round = Some(request).filter(|_| step == WaitStep::Again);
        self.has_new_write = self.has_new_write && self.wait.is_needed(now);
        Ok(step == WaitStep::Confirmed)
    }

    /// The connection has ended. The writes that still wait are in doubt, as if their replies were lost.
    pub(super) fn close(mut self, error: &Error) {
        if error.cause() != Cause::Cancelled {
            self.wait.connection_lost();
        }
        for (mut entry, _) in self.segments {
            entry.pushes.clear();
            entry.deliver(Bytes::new(), Some(error.clone()));
        }
    }
}
