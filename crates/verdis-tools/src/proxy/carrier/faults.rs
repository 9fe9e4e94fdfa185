//! What a lost server, a silent one and a client that hangs up lead to.

use std::time::{Duration, Instant};

use verdis::internal::{Failure, error};
use verdis::upstream::is_transient;
use verdis::{Cause, Error};

use super::intake::Intake;
use super::{Carrier, End};

/// A client that hangs up after waiting this long has given up. One that does so sooner may have only
/// closed its sending half, or never meant to wait.
const GAVE_UP: Duration = Duration::from_millis(50);
const FORGET_CACHE: &[u8] = b">2\r\n$10\r\ninvalidate\r\n_\r\n";
const UNREAD: &str = "-NOTRUN it did not run: earlier replies fill the proxy's buffer; read them sooner, or raise --max-buffer\r\n";
const NO_SERVER: &str = "-NOTRUN it did not run: the connection to the server was lost\r\n";

impl Carrier {
    pub(in crate::proxy) fn linked(&mut self, now: Instant) {
        (self.is_linked, self.exchanged_at) = (true, now);
    }

    /// When false, the connection to the server must be dropped.
    pub(in crate::proxy) fn is_linked(&self) -> bool {
        self.is_linked
    }

    /// Whether to connect to the server now.
    pub(in crate::proxy) fn wants_link(&self, now: Instant) -> bool {
        !self.is_linked
            && self.is_busy()
            && self.conversation.resume_at().is_none_or(|moment| moment <= now)
    }

    /// The connection to the server has ended, or none could be made.
    pub(in crate::proxy) fn lost(&mut self, error: &Error, now: Instant) {
        tracing::debug!("no connection to the server: {error}");
        self.collect(now);
        if self.conversation.is_idle() && self.foreign.is_some() && !self.is_linked {
            self.refuse_foreign();
        }
        self.conversation.lost(error, now);
        self.unlink(now);
    }

    /// Leaves a server that has said that it is no longer the master.
    pub(in crate::proxy) fn heed_refusal(&mut self, now: Instant) {
        if self.conversation.wanted_elsewhere().is_some() {
            self.conversation.leave();
            self.unlink(now);
        }
    }

    /// Subscriptions and tracking cannot be restored without a gap, so the client must start afresh.
    fn unlink(&mut self, now: Instant) {
        self.patience = Duration::ZERO;
        let was_linked = std::mem::take(&mut self.is_linked);
        let subscriptions = std::mem::take(&mut self.subscriptions);
        let is_tracking = was_linked && self.conversation.is_tracking();
        if subscriptions.is_waiting() {
            self.refuse_foreign();
        }
        if is_tracking && self.conversation.is_resp3() {
            self.replies.extend_from_slice(FORGET_CACHE);
        }
        if is_tracking || subscriptions.any() {
            self.leave(now);
        }
    }

    fn refuse_foreign(&mut self) {
        self.foreign = None;
        self.intake = match self.pipeline.has_effects() {
            true => Intake::Refusing { owed: 1, error: NO_SERVER },
            false => Intake::Closed(Default::default()),
        };
    }

    /// Decides between closing the connection, as a server that is down would, and giving the errors.
    pub(super) fn acts_as_down(&mut self, failure: Failure, now: Instant) -> bool {
        let Failure { error, is_write_in_doubt, is_pop_in_doubt, is_state_lost } = failure;
        if is_write_in_doubt {
            tracing::warn!("a write is unknown: {error}");
            self.has_loose_write = true;
            self.pipeline.note_effects();
        } else if is_pop_in_doubt && !self.has_hung_up {
            tracing::warn!("a blocking command is unknown, and may have taken an element: {error}");
        } else if self.pipeline.failure.is_none() && !self.has_hung_up {
            tracing::warn!("commands did not run: {error}");
        }
        if is_state_lost && matches!(self.intake, Intake::Open) {
            // What follows a SELECT or a WATCH must not run without it.
            self.intake = Intake::Refusing { owed: 0, error: NO_SERVER };
        }
        if self.is_linked || !self.conversation.is_idle() {
            return false;
        }
        let has_effects = match is_pop_in_doubt {
            true => self.pipeline.turn_has_effects(),
            false => self.pipeline.has_effects(),
        };
        let can_pass = is_transient(&error) && error.cause() != Cause::Protocol;
        if !can_pass {
            // Its login may no longer be good, and only a new connection can bring another.
            self.leave(now);
        }
        self.pipeline.failure = Some(error);
        can_pass && !has_effects
    }

    /// Ends all that the session has, and leaves the server.
    fn give_up(&mut self, error: &Error, now: Instant) {
        self.conversation.give_up(error, now);
        self.conversation.leave();
        self.unlink(now);
        self.collect(now);
    }

    /// The client sends nothing more. Unless it `can_read`, it is gone altogether.
    pub(in crate::proxy) fn hung_up(&mut self, can_read: bool, now: Instant) {
        self.has_hung_up = true;
        // One that gave up will send its commands again, so they must not be sent from here as well.
        if !can_read
            || self.is_blocked()
            || self.waiting_since.is_some_and(|since| now - since > GAVE_UP)
        {
            self.give_up(&error(Cause::Cancelled, "the client hung up"), now);
            self.end = Some(End::Close);
        }
    }

    /// When a second connection should be tried, because this one is silent.
    pub(in crate::proxy) fn stalls_at(&self) -> Option<Instant> {
        let is_due = self.conversation.is_waiting() || self.subscriptions.is_waiting();
        let start =
            Some(self.exchanged_at).filter(|_| self.is_linked && is_due && !self.was_held)?;
        start.checked_add(self.patience.saturating_add(self.limits.silence))
    }

    /// When the client must have an answer. A read can take as long as it would without the proxy, since
    /// sending it again does no harm.
    fn answer_at(&self) -> Option<Instant> {
        let since =
            self.waiting_since.filter(|_| !self.was_held && !self.conversation.is_idle())?;
        let is_urgent = self.pipeline.has_effects()
            || !self.is_linked
            || self.is_leaving()
            || self.conversation.has_writes();
        since
            .checked_add(self.patience.saturating_add(self.limits.answer_within))
            .filter(|_| is_urgent)
    }

    /// When to start refusing the commands of a client that has filled both buffers by sending without
    /// reading. Otherwise it would time out, and resend writes that have applied.
    fn jams_at(&self) -> Option<Instant> {
        let is_jammed =
            self.was_held && !self.wants_requests() && matches!(self.intake, Intake::Open);
        (is_jammed && self.pipeline.has_effects()).then(|| self.read_at + self.limits.answer_within)
    }

    /// When to call [`wake`](Self::wake).
    pub(in crate::proxy) fn wakes_at(&self, now: Instant) -> Option<Instant> {
        let pauses = [self.conversation.resume_at(), self.leaves_by];
        let pauses = pauses.into_iter().flatten().filter(|moment| now < *moment);
        let quiet = self.pipeline.quiet_at().filter(|_| self.wants_requests());
        [quiet, self.answer_at(), self.jams_at()].into_iter().flatten().chain(pauses).min()
    }

    /// Time has passed, and neither socket has anything to read.
    pub(in crate::proxy) fn wake(&mut self, now: Instant) {
        if self.wants_requests() {
            self.pipeline.listened_until(now);
        }
        if self.answer_at().is_some_and(|moment| moment <= now) {
            let message =
                format_args!("the server gave no answer within {:?}", self.limits.answer_within);
            self.give_up(&error(Cause::Timeout, message), now);
        }
        if self.jams_at().is_some_and(|moment| moment <= now) {
            tracing::warn!(
                "a client sends without reading, so the rest of its pipeline is refused"
            );
            self.intake = Intake::Refusing { owed: 0, error: UNREAD };
        }
    }
}
