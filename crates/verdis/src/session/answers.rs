//! What each reply, and each cut, means for a session's items.

use std::time::Instant;

use super::item::{ComparableError, Item, SendMode};
use super::key::SessionAnswer;
use super::parcel::{ExpectedReply, ItemEnd, Parcel, ParcelForm, RewindReason, Sent, WatchState};
use super::queue::Session;
use super::shape;
use crate::connection::{Budget, after};
use crate::resp::{Arguments, Frames, Reply, encode_header};
use crate::topology::FEW_ATTEMPTS;
use crate::verdict::{Cause, Class, Error, Failure, Nature, Refusal};

const SCRIPTS_DENIED: &[u8] = b"NOPERM exactly-once writes run in a script; grant +eval +evalsha +hget +hset +hdel +pexpire on Verdis's session keys (~verdis:session:*), or allow at-most-once writes";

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
            Some(&ExpectedReply::Parcel { frames: frames @ 2.., .. })
                if self.partial_frames + 1 < frames =>
            {
                self.partial_bytes.extend_from_slice(reply.raw());
                self.partial_frames += 1;
                return;
            }
            Some(&ExpectedReply::Parcel { is_commit, .. }) => {
                self.due.pop_front();
                let mut earlier = std::mem::take(&mut self.partial_bytes);
                self.partial_frames = 0;
                if !earlier.is_empty() {
                    earlier.extend_from_slice(reply.raw());
                }
                self.parcel_replied(
                    if earlier.is_empty() { reply.raw() } else { &earlier },
                    is_commit,
                    done,
                )
            }
            Some(_) => match self.due.pop_front() {
                Some(ExpectedReply::Open(slot, mut key)) => match SessionAnswer::parse(reply) {
                    SessionAnswer::Opened { needs_replica } => {
                        key.opened(needs_replica);
                        self.given_up.remove(&(self.dialect.database, slot));
                        self.keys.insert((self.dialect.database, slot), key);
                        self.dialect.is_script_loaded = true;
                        None
                    }
                    // Another slot's key is opened again when its turn comes.
                    _ if self.passing_over.is_some()
                        || self.items.front().is_none_or(|item| item.slot != slot) =>
                    {
                        None
                    }
                    SessionAnswer::Refused(line) => self.refused(line, false),
                    _ => self.refused(
                        reply.as_error().unwrap_or(b"ERR the session could not be opened"),
                        false,
                    ),
                },
                _ => None,
            },
        };
        if let Some(setback) = setback {
            self.passing_over = Some((self.sent.parcels.min(1), setback));
        }
        if self.due.is_empty()
            && let Some((_, setback)) = self.passing_over.take()
        {
            self.rewind(setback, now, done);
        }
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
        let mut item: usize = self.parcels.range(..place).map(|parcel| parcel.items).sum();
        for due in std::mem::take(&mut self.due) {
            let frames = if let ExpectedReply::Parcel { frames, .. } = due { frames } else { 1 };
            if let ExpectedReply::Parcel { .. } = due {
                let parcel = &mut self.parcels[place];
                // A call that is cut twice may be too large to get through. So its next copy has no
                // commands, and only asks whether it has applied.
                if let ParcelForm::Call(Some(call)) = &mut parcel.form {
                    call.looks |= parcel.is_in_doubt && left > 0 && !self.items[item].is_watched;
                }
                parcel.is_in_doubt |= left > 0;
                let items = self.items.range_mut(item..item + parcel.items);
                items.for_each(|item| item.attempts -= u32::from(left == 0));
                (place, item) = (place + 1, item + parcel.items);
            }
            left = left.saturating_sub(frames);
        }
        (self.partial_bytes, self.partial_frames, self.sent, self.detour) = Default::default();
        self.dialect.is_script_loaded = false;
        self.counts.cuts += 1;
        if self.watch == WatchState::Held {
            self.watch = WatchState::Lost;
        }
        // A write that was sent outside the script is never resent, so it ends as `Unknown`. Its
        // caller's later items are withdrawn, because they could run before it.
        let mut callers = Vec::new();
        while let Some(Parcel { form: ParcelForm::Bare, is_in_doubt: true, .. }) =
            self.parcels.front()
            && self.items[0].may_write()
        {
            self.counts.unknown += 1;
            self.end_parcel(None, |item| {
                callers.push(item.caller);
                done(item.tag, item.attempts, ItemEnd::Unknown(error.clone()));
            });
        }
        if !callers.is_empty() {
            // Only more of the same can have been packed after it, and those did not leave.
            (self.packed, self.parcels) = (0, Default::default());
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
        self.keys.values_mut().for_each(|key| key.rewind(None));
        let error = match setback {
            _ if self.items.is_empty() => return,
            RewindReason::Mended => return,
            RewindReason::Refused(line) => {
                self.made_progress();
                self.note_redirect(&line);
                return self.refuse_first(&line);
            }
            RewindReason::Unguarded => {
                self.is_unguarded = true;
                return self.unpack(|_| true, &Error::new(Cause::Denied, "scripts are denied now"));
            }
            RewindReason::KeyGone => {
                self.detour = None;
                let (slot, message) = (
                    self.items[0].slot,
                    "the session's key is gone, as after an eviction, a flush or a restart",
                );
                self.unpack(|item| item.slot == slot, &Error::new(Cause::SessionLost, message));
                Error::new(Cause::Closed, message)
            }
            RewindReason::Passing(error) => error,
        };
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

    /// Call it when the first item is about to end with this error line.
    fn note_redirect(&mut self, line: &[u8]) {
        let refusal = Failure::of_own_step(line).refusal();
        if self.rules.is_cluster && matches!(refusal, Some(Refusal::Moved(_) | Refusal::Ask(_))) {
            self.redirected_slots.push(self.items[0].slot);
        }
    }

    /// Gives the writes of the first call this error, as the server would have. Its reads go again, bare.
    pub(super) fn refuse_first(&mut self, line: &[u8]) {
        let parcel = self.parcels.pop_front().unwrap_or_else(|| {
            self.packed += 1;
            Parcel { items: 1, form: ParcelForm::Bare, is_in_doubt: false }
        });
        let key = self.keys.get_mut(&(self.dialect.database, self.items[0].slot));
        if let (ParcelForm::Call(Some(call)), Some(key)) = (parcel.form, key) {
            key.end_call(call, None);
        }
        for item in self.items.range_mut(..parcel.items) {
            item.way = match std::mem::take(&mut item.is_read_in_call) {
                true => SendMode::Read { fits_script: false },
                false => SendMode::Answered(shape::refused(item.block, line).into()),
            };
            // If EXEC has not been sent, the connection still has its WATCH.
            item.unwatches = std::mem::take(&mut item.is_watched);
            self.parcels.push_front(Parcel {
                items: 1,
                form: ParcelForm::Bare,
                is_in_doubt: false,
            });
        }
    }

    /// Drops the keys of the items that `is_affected` picks, and takes those items out of their calls.
    /// Calls in doubt can then never be settled.
    fn unpack(&mut self, is_affected: impl Fn(&Item<T>) -> bool, why: &Error) {
        let mut first = 0;
        for parcel in std::mem::take(&mut self.parcels) {
            let range = first..first + parcel.items;
            first = range.end;
            let item = &self.items[range.start];
            if matches!(parcel.form, ParcelForm::Bare) || !is_affected(item) {
                self.parcels.push_back(parcel);
                continue;
            }
            self.keys.remove(&(self.dialect.database, item.slot));
            if !parcel.is_in_doubt && !self.is_unguarded {
                self.parcels.push_back(Parcel { form: ParcelForm::Call(None), ..parcel });
                continue;
            }
            for item in self.items.range_mut(range) {
                if parcel.is_in_doubt {
                    item.way = SendMode::Lost(ComparableError(why.clone()));
                }
                self.parcels.push_back(Parcel {
                    items: 1,
                    form: ParcelForm::Bare,
                    is_in_doubt: parcel.is_in_doubt,
                });
            }
        }
    }

    fn parcel_replied(
        &mut self,
        frames: &[u8],
        is_commit: bool,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> Option<RewindReason> {
        let last = || Frames::new(frames).last().unwrap_or(Reply::new(b"_\r\n"));
        if let Some((place, _)) = &mut self.passing_over {
            let parcel = &mut self.parcels[*place];
            let did_nothing = matches!(
                SessionAnswer::parse(last()),
                SessionAnswer::Gap(_)
                    | SessionAnswer::Gone
                    | SessionAnswer::Absent
                    | SessionAnswer::Refused(_)
            );
            parcel.is_in_doubt |= matches!(parcel.form, ParcelForm::Call(_)) && !did_nothing;
            *place += 1;
            return None;
        }
        match self.parcels.front()?.form {
            ParcelForm::Bare => self.bare_replied(frames, done),
            ParcelForm::Call(_) if !is_commit => self.call_replied(Reply::new(frames), done),
            ParcelForm::Call(_) => {
                // Whatever EXEC says, the WATCH is spent. So a commit that did not run ends as a conflict.
                self.watch = WatchState::Lost;
                let (exec, queued) = (last(), Frames::new(frames).nth(1));
                match (exec.elements().next(), queued.filter(|queued| !queued.is_status("QUEUED")))
                {
                    (Some(answer), _) | (None, Some(answer)) => self.call_replied(answer, done),
                    (None, None) if exec.is_nil() => Some(RewindReason::Mended),
                    (None, None) => {
                        let line = exec.as_error().unwrap_or_default();
                        match line.strip_prefix(b"EXECABORT Transaction discarded because of: ") {
                            Some(reason) => self.refused(reason, false),
                            None => self.call_replied(exec, done),
                        }
                    }
                }
            }
        }
    }

    fn bare_replied(
        &mut self,
        frames: &[u8],
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> Option<RewindReason> {
        let item = &self.items[0];
        // A script can fake a refusal. And once later writes have left, a resend would be out of order.
        let is_turned_away = match item.block {
            Some(_) => frames.ends_with(shape::ABORTED) && frames.starts_with(b"+OK"),
            None => {
                frames.starts_with(b"-") && !(item.may_write() && item.commands().any(is_script))
            }
        };
        if is_turned_away && !(item.may_write() && self.sent.parcels > 1) && !item.is_watched {
            let mut lines = Frames::new(frames).filter_map(Reply::as_error);
            if let Some(setback) = lines.find_map(|line| self.ride_out(line, false)) {
                return Some(setback);
            }
        }
        if is_turned_away && self.is_foreign {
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
        } else if item.way == SendMode::Unguarded
            && (is("FLUSHDB") || is("FLUSHALL") || is("SWAPDB"))
        {
            self.keys.clear();
        }
        self.made_progress();
        self.end_parcel(None, |item| done(item.tag, item.attempts, ItemEnd::Replied(frames)));
        None
    }

    fn call_replied(
        &mut self,
        reply: Reply<'_>,
        done: &mut impl FnMut(T, u32, ItemEnd<'_>),
    ) -> Option<RewindReason> {
        let is_in_doubt = self.parcels.front()?.is_in_doubt;
        let (place, is_resp3) =
            ((self.dialect.database, self.items[0].slot), self.dialect.is_resp3);
        match SessionAnswer::parse(reply) {
            SessionAnswer::Applied { mut replies, is_earlier } => {
                let (mut out, mut items) = (std::mem::take(&mut self.scratch), 0);
                self.end_parcel(Some(reply.raw().len()), |item| {
                    out.clear();
                    restore(&item, &mut replies, is_resp3, &mut out);
                    items += u64::from(!item.is_read_in_call);
                    done(item.tag, item.attempts, ItemEnd::Replied(&out));
                });
                self.scratch = if out.capacity() > 1 << 16 { Vec::new() } else { out };
                self.counts.saved += u64::from(is_earlier) * items;
                self.made_progress();
                None
            }
            SessionAnswer::Void => {
                self.end_parcel(Some(0), |item| {
                    let replies = shape::conflict(item.block.unwrap_or(0), is_resp3);
                    done(item.tag, item.attempts, ItemEnd::Replied(&replies));
                });
                self.made_progress();
                None
            }
            // The server has lost calls that it confirmed, as after a failover. Resend this call as the
            // next after the last one that the server still has.
            SessionAnswer::Gap(position) => {
                self.keys.get_mut(&place)?.rewind(Some(position));
                Some(RewindReason::Passing(Error::new(
                    Cause::Closed,
                    "the server lost earlier writes",
                )))
            }
            SessionAnswer::Absent => {
                if let ParcelForm::Call(Some(call)) = &mut self.parcels[0].form {
                    call.looks = false;
                }
                Some(RewindReason::Mended)
            }
            SessionAnswer::Gone => Some(RewindReason::KeyGone),
            SessionAnswer::Refused(line) => self.refused(line, is_in_doubt),
            SessionAnswer::Obscure | SessionAnswer::Opened { .. } => {
                self.parcels[0].is_in_doubt = true;
                // A proxy may have answered in the server's place, and then a resend finds the replies.
                Some(RewindReason::Passing(Error::unexpected("the session's script")))
            }
        }
    }

    /// The server turned away a call, or the opening of its key, with this error line.
    fn refused(&mut self, line: &[u8], is_in_doubt: bool) -> Option<RewindReason> {
        let is_denied = line.starts_with(b"NOPERM") || line.starts_with(b"ERR unknown command");
        if line.starts_with(b"NOSCRIPT") && std::mem::take(&mut self.dialect.is_script_loaded) {
            return Some(RewindReason::Mended);
        }
        // The ACL refuses a whole call for one declared key. Undeclared, that key's command fails alone.
        if is_denied && !self.parcels.is_empty() && std::mem::take(&mut self.dialect.declares_keys)
        {
            return Some(RewindReason::Mended);
        }
        if let Some(setback) = self.ride_out(line, is_in_doubt) {
            return Some(setback);
        }
        if is_in_doubt {
            return Some(RewindReason::Passing(Error::refused("the resend", line)));
        }
        Some(match is_denied {
            true if self.rules.allows_at_most_once => RewindReason::Unguarded,
            true => RewindReason::Refused(SCRIPTS_DENIED.to_vec()),
            false => RewindReason::Refused(line.to_vec()),
        })
    }

    /// Returns a setback if this error is worth a retry, as a redirect or LOADING can be, and notes in
    /// `detour` if the retry must go elsewhere.
    fn ride_out(&mut self, line: &[u8], is_in_doubt: bool) -> Option<RewindReason> {
        let refusal = Failure::of_own_step(line).refusal()?;
        // A later call in doubt will follow its redirect here, and must not overtake this one.
        let must_be_settled =
            |parcel: &Parcel| parcel.is_in_doubt && matches!(parcel.form, ParcelForm::Call(_));
        let follows =
            self.rules.is_cluster && (!self.is_foreign || self.parcels.iter().any(must_be_settled));
        let can_pass = match refusal {
            Refusal::Moved(_) | Refusal::Ask(_) => follows,
            Refusal::Unsettled => self.rules.is_cluster,
            Refusal::NotMaster => self.rules.fails_over,
            Refusal::Overloaded => is_in_doubt || line.starts_with(b"LOADING"),
            Refusal::NoScript => false,
        };
        can_pass.then(|| {
            self.detour = Some(refusal).filter(|refusal| *refusal != Refusal::Overloaded);
            RewindReason::Passing(Error::refused("the command", line))
        })
    }

    fn made_progress(&mut self) {
        (self.budget, self.detour) = (None, None);
    }
}

fn is_script(command: Arguments<'_>) -> bool {
    Class::of(command).nature == Nature::Script
}

/// Appends the replies that `item` would have got outside the script.
fn restore<T>(item: &Item<T>, replies: &mut Frames<'_>, is_resp3: bool, out: &mut Vec<u8>) {
    if let Some(commands) = item.block {
        let refusal = |reply| shape::marked(reply, "verdis-refused");
        if commands > 0 && replies.clone().next().and_then(refusal).is_some() {
            shape::queued(0, out);
            for reply in replies.take(commands) {
                match refusal(reply).flatten() {
                    Some(line) => shape::error(line, out),
                    None => out.extend_from_slice(b"+QUEUED\r\n"),
                }
            }
            return out.extend_from_slice(shape::ABORTED);
        }
        shape::queued(commands, out);
        encode_header(out, b'*', commands);
    }
    for command in item.commands() {
        match replies.next() {
            Some(reply) => shape::restore(reply, &command, is_resp3, out),
            None => out.extend_from_slice(shape::NOT_KEPT),
        }
    }
}
