//! What each answer of the session's script means for its items and keys.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::key::{Mark, SessionKey};
use super::multi::KeyWatch;
use super::queue::Session;
use super::queued::{ItemEnd, QueuedRequest, RequestForm, RewindReason};
use super::script_answer::SessionAnswer;
use super::shape;
use crate::resp::{Frames, Reply};
use crate::stats::EventKind;
use crate::verdict::{Cause, Error, State};

pub(super) const WENT_BACK: &str =
    "the server has gone back to an earlier state, as after a failover";

impl<T> Session<T> {
    pub(super) fn open_replied(
        &mut self,
        slot: u16,
        mut key: SessionKey,
        reply: Reply<'_>,
        now: Instant,
    ) -> Option<RewindReason> {
        let SessionAnswer::Opened { is_gated, run_id, expiry } = SessionAnswer::parse(reply) else {
            return self.key_refused(slot, reply, now);
        };
        key.opened(is_gated, run_id, expiry);
        self.given_up.remove(&(self.dialect.database, slot));
        self.keys.insert((self.dialect.database, slot), key);
        self.lacks_script = false;
        self.rules.was_master.store(true, Relaxed);
        None
    }

    pub(super) fn look_replied(
        &mut self,
        slot: u16,
        reply: Reply<'_>,
        now: Instant,
    ) -> Option<RewindReason> {
        let place = (self.dialect.database, slot);
        let key = self.keys.get_mut(&place)?;
        let was_checked = key.is_checked;
        match SessionAnswer::parse(reply) {
            SessionAnswer::Absent => key.is_checked = true,
            SessionAnswer::Gap(position) => {
                key.is_checked = true;
                let lost = key.go_back_to(position);
                self.report(EventKind::Lost, lost, WENT_BACK);
                if was_checked && lost > 0 {
                    self.wait.writes_lost();
                }
            }
            SessionAnswer::Gone(server) if was_checked => {
                let is_wiped = key.last_applied().is_wiped(server, now);
                return Some(RewindReason::KeyGone { is_wiped });
            }
            SessionAnswer::Refused(_) => {
                self.key_watch.spoil();
                return self.key_refused(slot, reply, now);
            }
            answer => {
                if let SessionAnswer::Gone(server) = answer {
                    let is_wiped = key.last_applied().is_wiped(server, now);
                    let lost = if is_wiped { key.go_back_to(0) } else { 0 };
                    self.report(EventKind::Lost, lost, "the server has restarted without its data");
                    self.rules.spare_keys.clear();
                }
                self.keys.remove(&place);
                return was_checked.then_some(RewindReason::NoMulti);
            }
        }
        self.lacks_script = false;
        // Only a MULTI has a key looked at that is already in use.
        match self.key_watch {
            KeyWatch::Denied if was_checked => {
                self.setbacks.multi_refused(now);
                Some(RewindReason::NoMulti)
            }
            KeyWatch::Stale if was_checked => Some(RewindReason::Passing(Error::new(
                Cause::Unreachable,
                "the server was not ready for a WATCH",
            ))),
            _ => None,
        }
    }

    /// The key of `slot` could be neither opened nor looked at.
    fn key_refused(&mut self, slot: u16, reply: Reply<'_>, now: Instant) -> Option<RewindReason> {
        // Another slot's key is tried again when its turn comes.
        if self.passing_over.is_some() || self.items.front().is_none_or(|item| item.slot != slot) {
            return None;
        }
        let line = match SessionAnswer::parse(reply) {
            SessionAnswer::Refused(line) => line,
            _ => reply.as_error().unwrap_or(b"ERR the session could not be opened"),
        };
        self.refused(line, false, now)
    }

    pub(super) fn check_replied(&mut self, mark: &Mark, reply: Reply<'_>) {
        match SessionAnswer::parse(reply) {
            SessionAnswer::Kept | SessionAnswer::Gap(_) if mark.is_lost() => {
                self.wait.writes_lost()
            }
            SessionAnswer::Kept => return self.wait.found(mark.key()),
            SessionAnswer::Gone(_) => {
                // Nothing is on its way with it, since a WAIT goes alone.
                if self.requests.len() <= 1 {
                    self.keys.retain(|_, key| key.name() != mark.key());
                }
                self.wait.writes_lost();
            }
            SessionAnswer::Gap(position) => {
                let lost = match self.keys.get_mut(&mark.place()) {
                    Some(key) if key.name() == mark.key() => key.go_back_to(position),
                    _ => mark.lose_back_to(position),
                };
                self.report(EventKind::Lost, lost, WENT_BACK);
                self.wait.writes_lost();
            }
            // Its slot is on another node now, which this WAIT is not about.
            SessionAnswer::Refused(line)
                if line.starts_with(b"MOVED") && !self.rules.hides_cluster => {}
            _ => return self.wait.check_refused(),
        }
        self.wait.forget(mark.key());
    }

    pub(super) fn call_replied(
        &mut self,
        reply: Reply<'_>,
        now: Instant,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> Option<RewindReason> {
        let &QueuedRequest { form: RequestForm::Call(Some(call)), is_in_doubt, items } =
            self.requests.front()?
        else {
            return None;
        };
        let (place, is_resp3) =
            ((self.dialect.database, self.items[0].slot), self.dialect.is_resp3);
        let answer = SessionAnswer::parse(reply).for_call(call);
        self.lacks_script &= matches!(answer, SessionAnswer::Refused(_));
        match answer {
            SessionAnswer::Applied { replies, is_earlier } => {
                self.applied(replies, reply.raw().len(), is_earlier, done);
                if let Some(key) = self.keys.get(&place) {
                    self.wait.call_applied(key, is_earlier);
                    if key.gate().is_none() {
                        self.sharing.own_call_applied();
                    }
                }
                None
            }
            SessionAnswer::Unrecorded { line, replies } => {
                self.unrecorded(line, replies, now, done)
            }
            SessionAnswer::Void if self.items[0].in_multi => {
                self.keys.get_mut(&place)?.end_call(call, Some(0));
                self.requests[0] =
                    QueuedRequest { items, form: RequestForm::Call(None), is_in_doubt: false };
                // A value that is too large to get through must not be sent for ever. The script notices that.
                let fits_script = self.items[0].fits_script && !self.hides_own_writes;
                Some(if fits_script { RewindReason::NoMulti } else { RewindReason::Recovered })
            }
            SessionAnswer::Void => {
                self.end_request(Some(0), |item| {
                    let replies = shape::conflict(item.block.unwrap_or(0), is_resp3);
                    done(item.tag, item.attempts, ItemEnd::Replied(&replies));
                });
                self.made_progress();
                None
            }
            // The server has lost calls that it confirmed, as after a failover. Resend this call as the
            // next after the last one that the server still has.
            SessionAnswer::Gap(position) => {
                let lost = self.keys.get_mut(&place)?.go_back_to(position);
                if lost > 0 {
                    self.report(EventKind::Lost, lost, WENT_BACK);
                    self.wait.writes_lost();
                }
                Some(RewindReason::Passing(Error::new(
                    Cause::Closed,
                    "the server lost earlier writes",
                )))
            }
            SessionAnswer::Unusual => {
                self.items.range_mut(..items).for_each(|item| item.attempts -= 1);
                Some(RewindReason::Recovered)
            }
            SessionAnswer::Absent => {
                if let RequestForm::Call(Some(call)) = &mut self.requests[0].form {
                    call.looks = false;
                }
                Some(RewindReason::Recovered)
            }
            SessionAnswer::Gone(server) => {
                let mark = self.keys.get(&place).map(SessionKey::last_applied);
                let is_wiped = mark.is_some_and(|mark| mark.is_wiped(server, now));
                Some(RewindReason::KeyGone { is_wiped })
            }
            SessionAnswer::Refused(line) => self.refused(line, is_in_doubt, now),
            SessionAnswer::Obscure
            | SessionAnswer::Bare(_)
            | SessionAnswer::Opened { .. }
            | SessionAnswer::Kept => {
                self.requests[0].is_in_doubt = true;
                // A proxy may have answered in the server's place, and then a resend finds the replies.
                Some(RewindReason::Passing(Error::unexpected("the session's script")))
            }
        }
    }

    /// Ends the first request with the answer that it has had already, unless it has lost its call.
    pub(super) fn take_early_answer(
        &mut self,
        now: Instant,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) {
        let Some(answer) = self.items[0].early_answer.take() else { return };
        let place = (self.dialect.database, self.items[0].slot);
        self.call_replied(Reply::new(&answer), now, done);
        self.keys.get_mut(&place).into_iter().for_each(SessionKey::rewind);
    }

    /// A lone script has run without writing, on a server that refused its record with `line`.
    fn unrecorded(
        &mut self,
        line: &[u8],
        mut replies: Frames<'_>,
        now: Instant,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> Option<RewindReason> {
        let (is_in_doubt, is_resp3) = (self.requests.front()?.is_in_doubt, self.dialect.is_resp3);
        let mut out = Vec::new();
        shape::restore_item(&self.items[0], &mut replies, is_resp3, &mut out);
        // If the script too was refused a write, the next master may take it.
        let is_refused = out.strip_prefix(b"-").is_some_and(|own| State::of(own).is_some());
        if State::of(line).is_some() && (is_in_doubt || is_refused) {
            return self.refused(line, is_in_doubt, now);
        }
        self.end_request(None, |item| done(item.tag, item.attempts, ItemEnd::Replied(&out)));
        self.made_progress();
        Some(RewindReason::Ended)
    }

    /// Ends the first request with the replies of its call, which has `bytes` of them.
    pub(super) fn applied(
        &mut self,
        mut replies: Frames<'_>,
        bytes: usize,
        is_earlier: bool,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) {
        let (mut out, mut writes, mut unknown) = (std::mem::take(&mut self.scratch), 0, 0);
        let (rules, is_resp3) = (self.rules.clone(), self.dialect.is_resp3);
        self.end_request(Some(bytes), |item| {
            let frames = shape::restored(&item, &mut replies, is_resp3, &mut out);
            item.note_scripts(frames, &rules);
            writes += u64::from(!item.is_read_in_call);
            unknown += u64::from(item.in_multi && frames.ends_with(shape::REPLY_LOST));
            done(item.tag, item.attempts, ItemEnd::Replied(frames));
        });
        self.scratch = if out.capacity() > 1 << 16 { Vec::new() } else { out };
        if is_earlier {
            let cut = self.setbacks.last_cut.clone().unwrap_or(Cause::Closed.into());
            self.report(EventKind::Saved, writes - unknown, &cut);
            self.report(
                EventKind::Unknown,
                unknown,
                format_args!("it ran once, and its reply was lost: {cut}"),
            );
            self.counts.unknown += unknown;
        }
        if writes > 0 {
            self.wait.caller_wrote(true);
        }
        self.setbacks.call_applied();
        self.made_progress();
    }
}
