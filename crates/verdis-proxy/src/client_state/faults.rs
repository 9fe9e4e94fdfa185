//! What a lost server and a silent one lead to.

use std::sync::Arc;
use std::time::{Duration, Instant};

use verdis::internal::is_transient;
use verdis::internal::{Failure, error};
use verdis::{Cause, Error};

use super::ClientState;
use super::hang_up::{WAITED, WAITED_FOR_WRITE};
use super::intake::Intake;
use crate::resend_risk::QUIET;

/// How often a client that waits behind a jam looks whether that is over.
const JAM_POLL: Duration = Duration::from_millis(10);
const FORGET_CACHE: &[u8] = b">2\r\n$10\r\ninvalidate\r\n_\r\n";
const UNREAD: &str = "-NOTRUN it did not run: earlier replies fill the proxy's buffer; read them sooner, or raise --max-buffer\r\n";
const NO_SERVER: &str = "-NOTRUN it did not run: the connection to the server was lost\r\n";

impl ClientState {
    pub(crate) fn linked(&mut self, server: String, now: Instant) {
        self.server = server;
        self.is_linked = true;
        self.exchanged_at = now;
    }

    /// When false, the connection to the server must be dropped.
    pub(crate) fn is_linked(&self) -> bool {
        self.is_linked
    }

    /// Whether to connect to the server now.
    pub(crate) fn wants_link(&self, now: Instant) -> bool {
        !self.is_linked
            && self.is_busy()
            && !self.conversation.is_searching()
            && self.conversation.resume_at().is_none_or(|moment| moment <= now)
    }

    /// The connection to the server has ended, or none could be made.
    pub(crate) fn lost(&mut self, error: &Error, now: Instant) {
        tracing::debug!(server = self.server, "no connection to the server: {error}");
        self.collect(now);
        if self.conversation.is_idle() && self.foreign.is_some() && !self.is_linked {
            self.refuse_foreign();
        }
        self.conversation.lost(error, now);
        if self.is_leaving() && self.is_blocked() {
            self.conversation.give_up(error, now);
        }
        self.unlink(now);
        // Before a new link hides that this one was lost.
        self.collect(now);
    }

    /// Leaves the connection while no reply is due, as when its server is no longer the master.
    pub(crate) fn leave_server(&mut self, now: Instant) {
        self.conversation.leave(now);
        self.unlink(now);
    }

    /// Whether the server has turned out to have slots, since this client came.
    pub(crate) fn has_wrong_rules(&self) -> bool {
        !Arc::ptr_eq(self.conversation.rules(), self.shared.rules())
    }

    pub(crate) fn take_new_rules(&mut self) {
        self.conversation.set_rules(self.shared.rules().clone());
        self.shared.wait_for_replicas(&mut self.conversation);
    }

    /// Subscriptions and tracking cannot be restored without a gap, so the client must start afresh.
    fn unlink(&mut self, now: Instant) {
        self.was_cut_while_blocked |= self.is_blocked();
        self.block_time = Duration::ZERO;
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
        let Failure { error, is_write_in_doubt, is_pop_in_doubt, is_state_lost, .. } = failure;
        let (server, cause) = (&self.server, error.cause().as_str());
        if is_write_in_doubt {
            self.has_loose_write |= !failure.is_wiped;
            self.pipeline.note_effects();
        } else if failure.may_have_lost_element {
            tracing::warn!(
                server,
                cause,
                "a blocking command is unknown, and may have taken an element: {error}"
            );
        } else if self.pipeline.failure.is_none() && !is_pop_in_doubt {
            tracing::warn!(server, cause, "commands did not run: {error}");
        }
        if failure.is_watch_lost {
            return true;
        }
        if is_state_lost && matches!(self.intake, Intake::Open) {
            // What follows a SELECT or a WATCH must not run without it.
            self.intake = Intake::Refusing { owed: 0, error: NO_SERVER };
        }
        if !self.conversation.is_idle() {
            return false;
        }
        // The client then does not hear that its write is unknown, so its retry must.
        let shows_restart =
            self.is_linked && failure.is_wiped && !self.conversation.is_in_transaction();
        if !shows_restart {
            self.conversation.replies_delivered(0);
        }
        let is_kept = self.conversation.abandon_pipeline(self.is_cut_short(), now);
        if self.is_linked {
            return shows_restart;
        }
        // A worker survives a closed connection but not an error. If it sends its pipeline again, that is
        // recognised. Inside a transaction, it might go on without its WATCH.
        let is_worker = (is_pop_in_doubt || self.was_cut_while_blocked) && !is_write_in_doubt;
        let is_resend_safe = !self.pipeline.has_effects()
            || (is_worker && is_kept && !self.conversation.is_in_transaction());
        let can_pass = is_transient(&error) && error.cause() != Cause::Protocol;
        if !can_pass {
            // Its login may no longer be good, and only a new connection can bring another.
            self.leave(now);
        }
        self.pipeline.failure = Some(error);
        can_pass && is_resend_safe
    }

    /// Ends all that the session has, and leaves the server.
    fn give_up(&mut self, error: &Error, now: Instant) {
        self.conversation.give_up(error, now);
        self.leave_server(now);
        self.collect(now);
    }

    /// When a second connection should be tried, because this one is silent.
    pub(crate) fn stalls_at(&self) -> Option<Instant> {
        let is_due = self.conversation.is_waiting() || self.subscriptions.is_waiting();
        let start =
            Some(self.exchanged_at).filter(|_| self.is_linked && is_due && !self.was_held)?;
        if self.conversation.may_be_running() {
            return None;
        }
        start.checked_add(self.block_time.saturating_add(self.limits.silence))
    }

    /// When the client must have an answer, and how long it has then waited. By default it waits for as
    /// long as it likes, and even with a limit a read does.
    fn answer_at(&self) -> Option<(Instant, Duration)> {
        let since =
            self.waiting_since.filter(|_| !self.was_held && !self.conversation.is_idle())?;
        let is_urgent =
            || self.pipeline.has_effects() || !self.is_linked || self.conversation.has_writes();
        let limit = match self.is_leaving() || self.has_hung_up {
            true => self.limits.grace(),
            false => self.limits.answer_within.filter(|_| is_urgent())?,
        };
        Some((since.checked_add(self.block_time.saturating_add(limit))?, limit))
    }

    /// When to start refusing the commands of a client that has filled both buffers by sending without
    /// reading. Otherwise it would time out, and resend writes that have applied.
    fn jams_at(&self) -> Option<Instant> {
        let is_jammed =
            self.was_held && !self.wants_requests() && matches!(self.intake, Intake::Open);
        (is_jammed && self.pipeline.has_effects()).then(|| self.read_at + self.limits.grace())
    }

    /// When to call [`wake`](Self::wake).
    pub(crate) fn wakes_at(&self, now: Instant) -> Option<Instant> {
        let rest = self.late_reply_at.map(|moment| moment + QUIET);
        let poll = self.is_behind_jam.then(|| now + JAM_POLL);
        let pauses = [self.conversation.resume_at(), self.leaves_by, rest, poll];
        let pauses = pauses.into_iter().flatten().filter(|moment| now < *moment);
        let waits = [WAITED_FOR_WRITE, WAITED].into_iter().filter(|_| !self.is_settled());
        let silences = waits.chain(self.conversation.pause_that_ends_pipeline(now)).chain([QUIET]);
        let silent = silences.filter_map(|length| self.pipeline.silent_at(length)).min();
        let silent = silent.filter(|_| self.wants_requests());
        let answer = self.answer_at().map(|(moment, _)| moment);
        [silent, answer, self.jams_at()].into_iter().flatten().chain(pauses).min()
    }

    /// Time has passed, and neither socket has anything to read.
    pub(crate) fn wake(&mut self, now: Instant) {
        if self.wants_requests() {
            self.pipeline.listened_until(now);
        }
        if let Some((_, limit)) = self.answer_at().filter(|(moment, _)| *moment <= now) {
            let message = format_args!("the server gave no answer within {limit:?}");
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
