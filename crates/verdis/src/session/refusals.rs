//! What a session does when the server turns a command away.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::item::{Item, SendMode, Slots};
use super::queue::Session;
use super::queued::{QueuedRequest, RequestForm, RewindReason, Sent};
use super::script_answer::is_killed;
use super::shape;
use crate::connection::lock;
use crate::stats::EventKind;
use crate::verdict::{Cause, Error, Failure, Refusal, State};

const SCRIPTS_DENIED: &[u8] = b"NOPERM exactly-once writes run in a script; the user needs the keys ~verdis:* and the commands +eval +evalsha +hget +hset +hdel +pexpire; grant them, or send writes unprotected with --allow-at-most-once or `allow_at_most_once`";
const KEYS_EVICTED: &str = "the server is full, and evicts each session's key";
/// How long the address of a demoted master may take to lead to the new one.
const ADDRESS_MOVES_WITHIN: Duration = Duration::from_secs(3);
/// Without a deadline, how long the server may refuse the resend of a call in doubt. A server that stays
/// full must not hold up a connection for ever.
const RESEND_REFUSED_FOR: Duration = Duration::from_secs(4);
/// How an error starts that is about a slot without a master.
pub(crate) const UNSERVED: &str = "CLUSTERDOWN Hash slot not served";
const NO_WRITES: &str = "the server takes no writes, so a session cannot record them";
/// For how long a way of guarding writes is not tried again, once it has failed for a reason that lasts.
const WITHOUT_CALLS_FOR: Duration = Duration::from_secs(1);

/// What a session remembers of recent trouble.
#[derive(Debug, Default)]
pub(super) struct Setbacks {
    /// The first refusal of the present commands that a wait might mend.
    pub(super) refused_since: Option<Instant>,
    /// When a READONLY last cost a commit its WATCH.
    watch_dropped_at: Option<Instant>,
    /// Keys that were gone, since a call last applied.
    keys_gone: u32,
    without_calls_until: Option<Instant>,
    without_multi_until: Option<Instant>,
    /// The server takes no writes. What may run all the same goes without a call.
    unwritable_until: Option<Instant>,
    /// A write was in doubt when the server restarted without it. Others may have seen it before, so it
    /// is unknown. But the caller is told of an outage, since its workers survive that.
    pub(super) is_wiped: bool,
    /// That write was a commit under WATCH.
    pub(super) is_commit_wiped: bool,
    /// Every item has been ended for lack of a server.
    pub(super) has_given_up: bool,
    /// Why the last connection ended.
    pub(super) last_cut: Option<Error>,
    /// Why the session last had to send again.
    pub(super) last_fault: Option<Error>,
    /// The error that the last [probe](super::queued::ExpectedReply::Probe) got.
    pub(super) probe_refusal: Option<Vec<u8>>,
}

impl Setbacks {
    pub(super) fn call_applied(&mut self) {
        self.keys_gone = 0;
        self.unwritable_until = None;
    }

    pub(super) fn multi_refused(&mut self, now: Instant) {
        self.without_multi_until = Some(now + WITHOUT_CALLS_FOR);
    }

    pub(super) fn allows_multi(&self) -> bool {
        self.without_multi_until.or(self.without_calls_until).or(self.unwritable_until).is_none()
    }

    /// The error for a write that was cut outside a call.
    pub(super) fn explain_unguarded(&self, cut: &Error) -> Error {
        match self.without_calls_until {
            Some(_) => Error::new(
                cut.cause(),
                format_args!("{cut}; it was unguarded, since {KEYS_EVICTED}"),
            ),
            None => cut.clone(),
        }
    }

    pub(super) fn key_gone(&mut self, now: Instant) {
        self.keys_gone += 1;
        if self.keys_gone >= 3 {
            self.without_calls_until = Some(now + WITHOUT_CALLS_FOR);
        }
    }
}

impl<T> Session<T> {
    /// Call it when the first item is about to end with this error line.
    pub(super) fn note_redirect(&mut self, line: &[u8]) {
        let refusal = Failure::of_own_step(line).refusal();
        if self.rules.is_cluster && matches!(refusal, Some(Refusal::Moved(_) | Refusal::Ask(_))) {
            self.redirected_slots.push(self.items[0].slot);
        }
    }

    /// Gives the writes of the first call this error, as the server would have. Its reads go again, bare,
    /// and so does what a server that takes no writes may still run.
    pub(super) fn refuse_first(&mut self, line: &[u8], now: Instant) {
        let is_unwritable = matches!(
            State::of(line),
            Some(State::NotMaster | State::NoReplicas | State::DiskFailed)
        );
        if is_unwritable {
            self.setbacks.unwritable_until = Some(now + WITHOUT_CALLS_FOR);
        }
        let queued = self.requests.pop_front().unwrap_or_else(|| {
            self.packed += 1;
            QueuedRequest { items: 1, form: RequestForm::Bare, is_in_doubt: false }
        });
        let key = self.keys.get_mut(&(self.dialect.database, self.items[0].slot));
        if let (RequestForm::Call(Some(call)), Some(key)) = (queued.form, key) {
            key.end_call(call, None);
        }
        for item in self.items.range_mut(..queued.items) {
            let may_run = is_unwritable && item.may_run_without_writing(&self.rules);
            let is_answered = !item.is_read_in_call && !may_run;
            item.send_unguarded();
            if is_answered {
                item.way = SendMode::Answered(shape::refused(item.block, line).into());
            }
            // If EXEC has not been sent, the connection still has its WATCH.
            item.unwatches = std::mem::take(&mut item.is_watched);
            self.requests.push_front(QueuedRequest {
                items: 1,
                form: RequestForm::Bare,
                is_in_doubt: false,
            });
        }
    }

    /// The server turned away a call, or the opening of its key, with this error line.
    pub(super) fn refused(
        &mut self,
        line: &[u8],
        is_in_doubt: bool,
        now: Instant,
    ) -> Option<RewindReason> {
        let is_denied = line.starts_with(b"NOPERM") || line.starts_with(b"ERR unknown command");
        if line.starts_with(b"NOSCRIPT") && !std::mem::replace(&mut self.lacks_script, true) {
            lock(&self.rules.scripts_sent).clear();
            self.dialect.sends_script = true;
            return Some(RewindReason::Recovered);
        }
        self.lacks_script = false;
        // The ACL refuses a whole call for one declared key. Undeclared, that key's command fails alone.
        if is_denied && !self.requests.is_empty() && std::mem::take(&mut self.dialect.declares_keys)
        {
            return Some(RewindReason::Recovered);
        }
        if let Some(setback) = self.ride_out(line, is_in_doubt, now) {
            return Some(setback);
        }
        if is_in_doubt {
            let error = Error::refused("the resend", line);
            let since = *self.setbacks.refused_since.get_or_insert(now);
            let is_hopeless = is_killed(line)
                || (!self.rules.has_deadline() && now - since >= RESEND_REFUSED_FOR);
            if is_hopeless && self.gives_up_on_slot(line) {
                let why = String::from_utf8_lossy(line);
                return Some(RewindReason::Unserved(Error::new(Cause::SessionLost, why)));
            }
            let cause = if is_hopeless { Cause::Denied } else { error.cause() };
            return Some(RewindReason::Passing(error.with_cause(cause)));
        }
        if self.items.front().is_some_and(|item| item.in_multi) {
            match State::of(line) {
                Some(State::Busy) => return Some(RewindReason::Refused(line.to_vec())),
                // A state such as OOM can end at any moment, and a redirect is about one slot.
                Some(_) => {}
                None => self.setbacks.multi_refused(now),
            }
            return Some(RewindReason::NoMulti);
        }
        Some(match is_denied {
            true if self.rules.allows_at_most_once => RewindReason::Unguarded,
            true => RewindReason::Refused(SCRIPTS_DENIED.to_vec()),
            false => RewindReason::Refused(line.to_vec()),
        })
    }

    /// Returns a setback if this error is worth a retry, as a redirect or LOADING can be, and notes in
    /// `detour` if the retry must go elsewhere.
    pub(super) fn ride_out(
        &mut self,
        line: &[u8],
        is_in_doubt: bool,
        now: Instant,
    ) -> Option<RewindReason> {
        // A master that turns into a replica ends blocking commands with this, and they have taken nothing.
        let refusal = match line.starts_with(b"UNBLOCKED force unblock") {
            true => Refusal::NotMaster,
            false => Failure::of_own_step(line).refusal()?,
        };
        // A later call in doubt will follow its redirect here, and must not overtake this one.
        let must_be_settled = |queued: &QueuedRequest| {
            queued.is_in_doubt && matches!(queued.form, RequestForm::Call(_))
        };
        let settles = self.items.front().is_some_and(|item| item.settles);
        let follows = self.hides_redirects()
            || (self.rules.is_cluster && (settles || self.requests.iter().any(must_be_settled)));
        let can_pass = match refusal {
            Refusal::Moved(_) | Refusal::Ask(_) => follows,
            Refusal::Unsettled => self.rules.is_cluster && !self.gives_up_on_slot(line),
            Refusal::NotMaster => self.rules.fails_over || self.may_have_moved(now),
            Refusal::NotReady => match State::of(line) {
                Some(State::Loading) => true,
                Some(State::Busy) => is_in_doubt || settles,
                // The caller gets these at once, as it would without a session.
                Some(State::OutOfMemory | State::NoReplicas | State::DiskFailed) => false,
                Some(State::Moved | State::Ask | State::Unsettled | State::NotMaster) | None => {
                    false
                }
            },
            Refusal::NoScript => false,
        };
        if can_pass || (is_in_doubt && refusal == Refusal::NotMaster) {
            self.detour = Some(refusal).filter(|refusal| *refusal != Refusal::NotReady);
            self.key_watch.spoil();
        }
        let error = || Error::refused("the command", line).with_cause(Cause::Unreachable);
        can_pass.then(|| RewindReason::Passing(error()))
    }

    pub(super) fn hides_redirects(&self) -> bool {
        self.rules.is_cluster
            && (!self.is_foreign || self.follows_redirects || self.rules.hides_cluster)
    }

    /// Replies keep their order, so waiting for a dead master would hold up the client's commands for
    /// the others. A client with only one slot waits, as for one server.
    fn gives_up_on_slot(&self, line: &[u8]) -> bool {
        let has_others = matches!(self.slots, Slots::Several(_))
            || self.items.front().is_some_and(|item| !item.has_slot);
        self.rules.hides_cluster && has_others && line.starts_with(UNSERVED.as_bytes())
    }

    /// Whether a new connection to the same address may lead to a master, as after a hosted failover.
    fn may_have_moved(&mut self, now: Instant) -> bool {
        if self.items.front().is_some_and(|item| item.is_watched) {
            // A new connection makes this commit a conflict. On a lasting replica, the caller's next
            // attempt must get the error, or it would try for ever.
            let is_recent = |moment| now - moment < ADDRESS_MOVES_WITHIN;
            if self.shows_lost_watch || self.setbacks.watch_dropped_at.is_some_and(is_recent) {
                return false;
            }
            self.setbacks.watch_dropped_at = Some(now);
            return true;
        }
        let Some(since) = self.setbacks.refused_since else {
            self.setbacks.refused_since = Some(now);
            return true;
        };
        if now - since >= ADDRESS_MOVES_WITHIN {
            self.rules.was_master.store(false, Relaxed);
        }
        self.rules.was_master.load(Relaxed)
    }

    /// A full server can evict each new key before its first call. Writes then go as they are, so that
    /// DEL and LPOP can free memory, and others get the server's own answer.
    pub(super) fn skip_call_if_it_would_fail(&mut self, now: Instant) {
        let Setbacks { without_calls_until, without_multi_until, unwritable_until, .. } =
            &mut self.setbacks;
        for until in [&mut *without_calls_until, without_multi_until, &mut *unwritable_until] {
            until.take_if(|until| *until <= now);
        }
        let Sent { requests: place, items: first } = self.sent;
        let Some(item) = self.items.get(first).filter(|item| item.way == SendMode::Guarded) else {
            return;
        };
        let needs_no_writes = unwritable_until.is_some()
            && place == self.requests.len()
            && item.may_run_without_writing(&self.rules);
        if without_calls_until.is_none() && !needs_no_writes {
            return;
        }
        let mut count = 1;
        if let Some(queued) = self.requests.get(place) {
            if !matches!(queued.form, RequestForm::Call(None)) {
                return;
            }
            count = queued.items;
            self.requests.remove(place);
            for _ in 0..count {
                let bare = QueuedRequest { items: 1, form: RequestForm::Bare, is_in_doubt: false };
                self.requests.insert(place, bare);
            }
        }
        self.items.range_mut(first..first + count).for_each(Item::send_unguarded);
    }

    /// Counts the first item, a write that has run outside a call.
    pub(super) fn report_unguarded(&mut self) {
        let item = &self.items[0];
        let reason = match item.way {
            SendMode::Guarded => "scripts are denied",
            _ if self.setbacks.without_calls_until.is_some() => KEYS_EVICTED,
            _ if self.setbacks.unwritable_until.is_some() => NO_WRITES,
            _ => item.why_unguarded(&self.rules),
        };
        self.report(EventKind::Unguarded, 1, reason);
    }
}
