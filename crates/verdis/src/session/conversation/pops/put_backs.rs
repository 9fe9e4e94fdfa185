//! Returns the elements that were taken for a caller who has gone.

use std::time::Instant;

use super::{ActivePop, StepEnd};
use crate::connection::Request;
use crate::resp::Reply;
use crate::session::Conversation;
use crate::session::conversation::outbox::Recipient;
use crate::session::item::{Item, SendMode};
use crate::session::pop::{PutBack, Taken};
use crate::session::queued::PlaceInCall;
use crate::stats::EventKind;
use crate::verdict::{Cause, Error, Failure};

impl Conversation {
    /// What must be put back, because its caller has gone or an attempt has failed. Give each to
    /// [`put_back`](Self::put_back) of a conversation that has no client, in this order.
    pub fn take_put_backs(&mut self) -> Vec<PutBack> {
        std::mem::take(&mut self.pops.put_backs)
    }

    /// Whether [`take_put_backs`](Self::take_put_backs) has any.
    #[must_use]
    pub fn has_put_backs(&self) -> bool {
        !self.pops.put_backs.is_empty()
    }

    /// A put-back that was checked on another connection starts anew, since the next server may have lost
    /// the take, and so have the element already.
    pub(in crate::session::conversation) fn end_outdated_put_back(&mut self, now: Instant) {
        let checked_on = self.pops.returning.front().and_then(|job| job.checked_on);
        if checked_on.is_some_and(|cuts| cuts != self.session.counts.cuts) {
            self.give_up(&Cause::Closed.into(), now);
        }
    }

    /// Begins to put these back. Once it is idle, [`take_put_backs`](Self::take_put_backs) has those that
    /// must be tried again.
    pub fn put_back(&mut self, jobs: Vec<PutBack>, now: Instant) {
        self.pops.returning.extend(jobs.into_iter().map(|job| PutBack { checked_on: None, ..job }));
        self.advance_put_back(None, now);
    }

    pub(in crate::session::conversation) fn put_back_later(
        &mut self,
        jobs: impl Iterator<Item = PutBack>,
    ) {
        self.pops.put_backs.extend(jobs);
    }

    /// `None` if the pop has taken nothing, and cannot any more.
    pub(super) fn put_back_of(
        &mut self,
        active: &mut ActivePop,
        call: Option<PlaceInCall>,
        taken: Option<Taken>,
        now: Instant,
    ) -> Option<PutBack> {
        let (held, slot) = (active.held.take(), active.item.slot);
        if held.is_none() && call.is_none() && taken.is_none() {
            return None;
        }
        let (held_key, note_id) = (self.held_key(slot), self.new_id());
        self.pops.held_id.take_if(|_| held.is_some());
        Some(PutBack {
            pop: active.pop.clone(),
            database: self.database(),
            slot,
            held_key,
            held,
            call,
            taken,
            checked_on: None,
            note_key: self.new_key(note_id, slot),
            expires: now + self.session.rules.key_lifetime(),
        })
    }

    /// Takes the end of the first job's step, if it had one, and sends the next.
    pub(super) fn advance_put_back(&mut self, end: Option<StepEnd>, now: Instant) {
        match end {
            Some(StepEnd::Replied(frame)) if !may_pass(&frame) => {
                self.put_back_replied(&frame, now)
            }
            Some(_) => return self.pops.put_backs.extend(self.pops.returning.drain(..)),
            None => {}
        }
        while let Some(job) = self.pops.returning.front() {
            let mut question = Request::default();
            match (&job.call, job.take_to_check()) {
                (Some(place), _) => place.call.settle(self.session.dialect, &mut question),
                (None, Some(call)) => call.check(self.session.dialect, &mut question),
                (None, None) => {}
            }
            let wire = match question.commands {
                0 => job.command(self.session.rules.key_lifetime()),
                _ => Some(question.wire.into()),
            };
            match wire {
                Some(wire) if now < job.expires => {
                    let item = Item::with_way(
                        Recipient::Step,
                        0,
                        wire,
                        SendMode::Read { fits_script: false },
                    );
                    return self.session.push(Item { slot: job.slot, settles: true, ..item });
                }
                Some(_) => self.report_unreturned("the server could not be reached in time"),
                None if job.taken.is_some() => {
                    self.report_unreturned("its entries stay pending for their consumer")
                }
                None => {}
            }
            self.pops.returning.pop_front();
        }
    }

    fn put_back_replied(&mut self, frame: &[u8], now: Instant) {
        let Some(job) = self.pops.returning.front_mut() else { return };
        if job.call.is_some() {
            if !job.settle(frame) {
                self.report_unreturned("the server no longer knows what was taken");
            }
            return;
        }
        if job.take_to_check().is_some() {
            return job.checked(frame, self.session.counts.cuts, now);
        }
        if let Some(line) = Reply::new(frame).as_error() {
            self.report_unreturned(Error::refused("that", line));
        }
        self.pops.returning.pop_front();
    }

    fn report_unreturned(&mut self, why: impl std::fmt::Display) {
        let cause = format_args!(
            "what a blocking pop may have taken for a caller who has gone was not put back: {why}"
        );
        self.session.report(EventKind::Unknown, 1, cause);
    }
}

fn may_pass(frame: &[u8]) -> bool {
    Reply::new(frame).as_error().is_some_and(|line| Failure::of_own_step(line).refusal().is_some())
}
