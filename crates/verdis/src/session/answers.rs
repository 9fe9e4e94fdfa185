//! What each reply, and each cut, means for a session's items.

use std::time::Instant;

use bytes::Bytes;

use super::item::{ComparableError, Item, SendMode, is_flush};
use super::key::SessionKey;
use super::multi::KeyWatch;
use super::queue::Session;
use super::queued::{
    ExpectedReply, ItemEnd, QueuedRequest, RequestForm, RewindReason, Sent, WatchState, Wrapping,
};
use super::script_answer::SessionAnswer;
use super::shape;
use crate::connection::{Budget, after, info_field};
use crate::resp::{Arguments, Frames, Reply};
use crate::stats::EventKind;
use crate::topology::FEW_ATTEMPTS;
use crate::verdict::{Cause, Error, State};

pub(super) const KEY_GONE: &str =
    "the session's key is gone, as after an eviction, a flush or a restart";
const SLOT_MOVED: &[u8] = b"TRYAGAIN its slot has just moved to another node";

impl<T> Session<T> {
    /// Takes the server's next reply. Pushes are no replies.
    pub(crate) fn reply(
        &mut self,
        reply: Reply<'_>,
        now: Instant,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) {
        let setback = match self.due.front() {
            None => return,
            Some(&ExpectedReply::Request { frames: frames @ 2.., .. })
                if self.partial_frames + 1 < frames =>
            {
                self.partial_bytes.extend_from_slice(reply.raw());
                self.partial_frames += 1;
                return;
            }
            Some(&ExpectedReply::Request { wrapping, .. }) => {
                self.due.pop_front();
                let mut earlier = std::mem::take(&mut self.partial_bytes);
                self.partial_frames = 0;
                if !earlier.is_empty() {
                    earlier.extend_from_slice(reply.raw());
                }
                self.request_replied(
                    if earlier.is_empty() { reply.raw() } else { &earlier },
                    wrapping,
                    now,
                    done,
                )
            }
            Some(_) => match self.due.pop_front() {
                Some(ExpectedReply::Open(slot, key)) => self.open_replied(slot, *key, reply, now),
                Some(ExpectedReply::Look(slot)) => self.look_replied(slot, reply, now),
                // A nil from the empty block only says that an earlier WATCH was broken.
                Some(ExpectedReply::KeyWatch) => {
                    if let Some(line) = reply.as_error() {
                        self.key_watch.refused(line);
                    }
                    None
                }
                Some(ExpectedReply::WatchedKey) if reply.as_error().is_some() || reply.is_nil() => {
                    self.key_watch.spoil();
                    None
                }
                Some(ExpectedReply::RunId) => {
                    let run_id = reply.as_str().and_then(|text| info_field(text, "run_id"));
                    self.sharing.run_id = run_id.map(|id| id.to_owned().into());
                    None
                }
                Some(ExpectedReply::Probe) => {
                    self.setbacks.probe_refusal = reply.as_error().map(Vec::from);
                    None
                }
                Some(ExpectedReply::Source) => {
                    self.source_replied(reply);
                    None
                }
                Some(ExpectedReply::Check(mark)) => {
                    self.check_replied(&mark, reply);
                    None
                }
                _ => None,
            },
        };
        if let Some(setback) = setback {
            let has_first = !matches!(setback, RewindReason::Ended);
            self.passing_over = Some((self.sent.requests.min(has_first.into()), setback));
        }
        if self.due.is_empty()
            && let Some((_, setback)) = self.passing_over.take()
        {
            self.rewind(setback, now, done);
        }
    }

    /// The next commands go on another connection.
    pub(super) fn change_connection(&mut self, now: Instant) {
        self.key_watch = KeyWatch::None;
        self.sharing.reset();
        // The next connection has not written these, so its WAIT would not cover them.
        self.items.iter_mut().for_each(|item| item.early_answer = None);
        if self.watch == WatchState::Held {
            self.watch = WatchState::Lost;
        }
        self.change_nodes(now);
    }

    /// Forgets what holds for only one connection or server, except for a WATCH.
    pub(super) fn change_nodes(&mut self, now: Instant) {
        self.counts.cuts += 1;
        let used = self.keys.values().filter(|key| key.is_checked);
        self.wait.connection_lost(used.map(SessionKey::last_applied), now);
    }

    /// The connection has ended, or none could be made. Of the commands whose replies are due, the first
    /// `left` were written to their last byte.
    pub(crate) fn lost(
        &mut self,
        left: usize,
        error: &Error,
        now: Instant,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) {
        let (mut left, mut place) = (
            left.saturating_add(self.partial_frames),
            self.passing_over.take().map_or(0, |(place, _)| place),
        );
        let mut item: usize = self.requests.range(..place).map(|queued| queued.items).sum();
        for due in std::mem::take(&mut self.due) {
            let frames = if let ExpectedReply::Request { frames, .. } = due { frames } else { 1 };
            if let ExpectedReply::Request { .. } = due {
                let queued = &mut self.requests[place];
                // A call that is cut twice may be too large to get through. So its next copy has no
                // commands, and only asks whether it has applied.
                if let RequestForm::Call(Some(call)) = &mut queued.form {
                    let Item { is_watched, in_multi, .. } = self.items[item];
                    call.looks |= queued.is_in_doubt && left > 0 && !is_watched && !in_multi;
                }
                queued.is_in_doubt |= left > 0;
                let items = self.items.range_mut(item..item + queued.items);
                items.for_each(|item| item.attempts -= u32::from(left == 0));
                place += 1;
                item += queued.items;
            }
            left = left.saturating_sub(frames);
        }
        (self.partial_bytes, self.partial_frames, self.sent, self.detour) = Default::default();
        self.dialect.sends_script = self.lacks_script;
        self.change_connection(now);
        if self.budget.is_none() {
            self.setbacks.last_cut = Some(error.clone());
        }
        // A write that was sent outside the script is never resent, so it ends as `Unknown`. Its
        // caller's later items are withdrawn, because they could run before it.
        let mut callers = Vec::new();
        while let Some(QueuedRequest { form: RequestForm::Bare, is_in_doubt: true, .. }) =
            self.requests.front()
            && self.items[0].may_write()
        {
            let mut ended = None;
            self.end_request(None, |item| ended = Some(item));
            if let Some(item) = ended {
                let error = self.setbacks.explain_unguarded(error);
                self.report_unknown(&item, &error);
                callers.push(item.caller);
                done(item.tag, item.attempts, ItemEnd::Unknown(error, None));
            }
        }
        if !callers.is_empty() {
            // Only more of the same can have been packed after it, and those did not leave.
            (self.packed, self.requests) = (0, Default::default());
            callers.dedup();
            callers.into_iter().for_each(|caller| self.withdraw(caller, error, done));
        }
        self.rewind(RewindReason::Passing(error.clone()), now, done);
    }

    /// Deals with `setback`, and starts sending again from the first item. If the error will not pass or
    /// the retry budget is used up, it gives up on every item. Call it only when no reply is due.
    fn rewind(
        &mut self,
        setback: RewindReason,
        now: Instant,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) {
        self.sent = Sent::default();
        self.keys.values_mut().for_each(SessionKey::rewind);
        let error = match setback {
            _ if self.items.is_empty() => return,
            RewindReason::Recovered | RewindReason::Ended => return,
            RewindReason::NoMulti => return self.leave_multi(),
            RewindReason::Refused(line) => {
                self.made_progress();
                self.note_redirect(&line);
                return self.refuse_first(&line, now);
            }
            RewindReason::Unguarded => {
                self.is_unguarded = true;
                return self.unpack(|_| true, &Error::new(Cause::Denied, "scripts are denied now"));
            }
            RewindReason::Unserved(error) => {
                let place @ (_, slot) = (self.dialect.database, self.items[0].slot);
                self.given_up.extend(self.keys.get(&place).map(|key| (place, key.last_applied())));
                return self.unpack(|item| item.slot == slot, &error);
            }
            RewindReason::KeyGone { is_wiped } => {
                self.detour = None;
                self.replace_key(is_wiped, now);
                if self.setbacks.is_wiped {
                    return self.give_up(&Error::new(Cause::SessionLost, KEY_GONE), done);
                }
                Error::new(Cause::Closed, KEY_GONE)
            }
            RewindReason::Passing(error) => error,
        };
        self.setbacks.last_fault = Some(error.clone());
        let budget = self.budget.get_or_insert_with(|| Budget::start_at(self.rules.retry, now));
        let (pause, failures) = (budget.spend_at(now), budget.failures());
        // A reply that cannot be read, such as one that is too large, will come again.
        let can_pass = error.cause().is_transient()
            && (error.cause() != Cause::Protocol || failures < FEW_ATTEMPTS);
        match pause.filter(|_| can_pass) {
            Some(pause) => self.resume_at = (failures > 1).then(|| after(now, pause)),
            None => self.give_up(&error, done),
        }
    }

    /// The first item's key is gone, so its calls need a new one.
    fn replace_key(&mut self, is_wiped: bool, now: Instant) {
        let slot = self.items[0].slot;
        self.setbacks.key_gone(now);
        self.rules.spare_keys.clear();
        if let Some(key) = self.keys.get_mut(&(self.dialect.database, slot)) {
            self.wait.key_gone(key.name());
            let lost = if is_wiped { key.go_back_to(0) } else { 0 };
            self.report(EventKind::Lost, lost, "the server has restarted without its data");
        }
        let error = Error::new(Cause::SessionLost, KEY_GONE);
        let is_in_doubt = self.requests.iter().any(|queued| queued.is_in_doubt);
        self.setbacks.is_wiped = is_wiped && is_in_doubt && self.is_foreign;
        self.setbacks.is_commit_wiped = self.setbacks.is_wiped && self.items[0].is_watched;
        self.unpack(|item| item.slot == slot, &error);
    }

    /// Drops the keys of the items that `is_affected` picks, and takes those items out of their calls.
    /// Calls in doubt can then never be settled.
    fn unpack(&mut self, is_affected: impl Fn(&Item<T>) -> bool, why: &Error) {
        let mut first = 0;
        for queued in std::mem::take(&mut self.requests) {
            let range = first..first + queued.items;
            first = range.end;
            let item = &self.items[range.start];
            if matches!(queued.form, RequestForm::Bare) || !is_affected(item) {
                self.requests.push_back(queued);
                continue;
            }
            self.keys.remove(&(self.dialect.database, item.slot));
            self.sharing.in_doubt = None;
            if !queued.is_in_doubt && !self.is_unguarded {
                self.requests.push_back(QueuedRequest { form: RequestForm::Call(None), ..queued });
                continue;
            }
            if queued.is_in_doubt {
                let writes = self.items.range(range.clone()).filter(|item| !item.is_read_in_call);
                self.report(EventKind::Unknown, writes.count() as u64, why);
                self.counts.unknown += range.len() as u64;
            }
            for item in self.items.range_mut(range) {
                item.in_multi = false;
                if queued.is_in_doubt {
                    item.way = SendMode::Lost(ComparableError(why.clone()));
                }
                self.requests.push_back(QueuedRequest {
                    items: 1,
                    form: RequestForm::Bare,
                    is_in_doubt: queued.is_in_doubt,
                });
            }
        }
    }

    fn request_replied(
        &mut self,
        frames: &[u8],
        wrapping: Wrapping,
        now: Instant,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> Option<RewindReason> {
        let last = || Frames::new(frames).last().unwrap_or(Reply::new(b"_\r\n"));
        if let Some((place, _)) = &mut self.passing_over {
            let (queued, answer) = (&mut self.requests[*place], SessionAnswer::parse(last()));
            queued.is_in_doubt |=
                matches!(queued.form, RequestForm::Call(_)) && !answer.did_nothing();
            // A resend would lack the replies that were too large to keep.
            if let RequestForm::Call(Some(call)) = queued.form
                && self.rules.hides_cluster
                && wrapping == Wrapping::None
                && matches!(answer.for_call(call), SessionAnswer::Applied { .. })
            {
                let first = self.requests.range(..*place).map(|queued| queued.items).sum::<usize>();
                self.items[first].early_answer = Some(Bytes::copy_from_slice(frames));
            }
            *place += 1;
            return None;
        }
        match self.requests.front()?.form {
            RequestForm::Bare => self.bare_replied(frames, now, done),
            RequestForm::Shared => self.settle_replied(Reply::new(frames), now, done),
            RequestForm::Call(_) if wrapping == Wrapping::Multi => {
                self.multi_replied(frames, now, done)
            }
            RequestForm::Call(_) if wrapping == Wrapping::None => {
                self.call_replied(Reply::new(frames), now, done)
            }
            RequestForm::Call(_) => {
                // Whatever EXEC says, the WATCH is spent. So a commit that did not run ends as a conflict.
                self.watch = WatchState::Lost;
                let (exec, queued) = (last(), Frames::new(frames).nth(1));
                let is_migrating = || {
                    let line = Frames::new(frames).nth(2).and_then(Reply::as_error);
                    !self.items[0].watched_keys.is_empty()
                        && matches!(line.and_then(State::of), Some(State::Ask | State::Unsettled))
                };
                match (exec.elements().next(), queued.filter(|queued| !queued.is_status("QUEUED")))
                {
                    (Some(answer), _) | (None, Some(answer)) => {
                        self.call_replied(answer, now, done)
                    }
                    (None, None) if exec.is_nil() || is_migrating() => {
                        Some(RewindReason::Recovered)
                    }
                    (None, None) => {
                        let line = exec.as_error().unwrap_or_default();
                        match line.strip_prefix(shape::DISCARDED_BECAUSE) {
                            Some(reason) => self.refused(reason, false, now),
                            None => self.call_replied(exec, now, done),
                        }
                    }
                }
            }
        }
    }

    fn bare_replied(
        &mut self,
        frames: &[u8],
        now: Instant,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> Option<RewindReason> {
        let item = &self.items[0];
        let is_redirect = |reply: Reply<'_>| {
            let state = reply.as_error().and_then(State::of);
            self.rules.hides_cluster && matches!(state, Some(State::Moved | State::Ask))
        };
        let is_turned_away = match item.block {
            Some(_) => {
                let is_aborted = frames.ends_with(shape::ABORTED)
                    || Frames::new(frames).last().is_some_and(is_redirect);
                is_aborted && frames.starts_with(b"+OK")
            }
            None if item.is_script() => self.is_script_turned_away(Reply::new(frames)),
            None => frames.starts_with(b"-"),
        };
        // Once later writes have left, a resend would be out of order.
        let may_go_again =
            !(item.is_watched || item.is_pop_wait() || item.may_write() && self.sent.requests > 1);
        // What cannot follow its redirect still must not show it.
        let is_hidden = self.rules.hides_cluster && Frames::new(frames).any(is_redirect);
        let hidden = is_hidden.then(|| match item.block {
            Some(commands) if item.is_watched => shape::conflict(commands, self.dialect.is_resp3),
            block => shape::refused(block, SLOT_MOVED),
        });
        if is_turned_away && may_go_again {
            let mut lines = Frames::new(frames).filter_map(Reply::as_error);
            if let Some(setback) = lines.find_map(|line| self.ride_out(line, false, now)) {
                return Some(setback);
            }
        }
        let frames = hidden.as_deref().filter(|_| !self.items[0].is_pop_wait()).unwrap_or(frames);
        if is_turned_away && self.is_foreign && !self.items[0].is_pop_wait() {
            Frames::new(frames)
                .filter_map(Reply::as_error)
                .for_each(|line| self.note_redirect(line));
        }
        let item = &self.items[0];
        let name =
            item.commands().next().and_then(|mut command| command.next()).unwrap_or_default();
        let is = |word: &str| name.eq_ignore_ascii_case(word.as_bytes());
        if item.way == SendMode::State && !frames.starts_with(b"-") {
            self.watch = match self.watch {
                WatchState::None if is("WATCH") => WatchState::Held,
                _ if is("UNWATCH") || is("RESET") => WatchState::None,
                watch => watch,
            };
        } else if item.way == SendMode::Unguarded && item.commands().any(|one| is_flush(&one)) {
            // With a refused flush, the keys only expire unused.
            self.keys.clear();
            self.rules.spare_keys.clear();
            self.wait.forget_keys();
        } else if item.writes_data(&self.rules) && !is_turned_away && has_run(frames, item) {
            self.wait.caller_wrote(false);
            if self.rules.guards_writes {
                self.report_unguarded();
            }
        }
        let item = &self.items[0];
        let is_listing = item.way == SendMode::Read { fits_script: false } && item.block.is_none();
        let listing = (is_listing && self.rules.guards_writes)
            .then(|| self.rules.hide_in_listing(Arguments::new(&item.wire), frames));
        let frames = match &listing {
            Some(Some(listing)) => listing,
            _ if item.is_wait => self.wait.judge(Reply::new(frames)),
            _ => frames,
        };
        self.made_progress();
        self.end_request(None, |item| done(item.tag, item.attempts, ItemEnd::Replied(frames)));
        None
    }

    /// A script can fake a refusal. That is harmless only if it writes nothing, and names no address.
    fn is_script_turned_away(&self, reply: Reply<'_>) -> bool {
        let Some(line) = reply.as_error() else { return false };
        match State::of(line) {
            Some(State::Moved | State::Ask | State::Unsettled) if self.hides_redirects() => {
                self.setbacks.probe_refusal.as_deref() == Some(line)
            }
            _ => !self.items[0].may_write(),
        }
    }

    pub(super) fn made_progress(&mut self) {
        self.budget = None;
        self.detour = None;
    }
}

/// False if a script was not found, a pop found nothing, or a block met a conflict.
fn has_run(frames: &[u8], item: &Item<impl Sized>) -> bool {
    let can_be_void = item.block.is_some() || !item.block_time.is_zero();
    let is_void = can_be_void && Frames::new(frames).last().is_some_and(Reply::is_nil);
    !is_void && !frames.starts_with(b"-NOSCRIPT")
}
