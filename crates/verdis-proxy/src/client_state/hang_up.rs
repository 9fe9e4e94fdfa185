//! What it means when a client hangs up.
//!
//! One that has waited has given up: its commands stop, and are kept for its retry. One that hangs up at
//! once never meant to wait, or has closed only its sending half, so its commands run as they would directly.

use std::time::{Duration, Instant};

use verdis::Cause;
use verdis::internal::error;

use super::{ClientState, End};
use crate::resend_risk::QUIET;

/// A client that hangs up after this much silence has waited. While a write is on its way less will do,
/// since giving up does not stop that write.
pub(super) const WAITED: Duration = Duration::from_millis(20);
pub(super) const WAITED_FOR_WRITE: Duration = Duration::from_millis(5);
/// A server would not finish a longer pipeline either, once its replies are refused.
const LONG_PIPELINE_BYTES: usize = 64 << 10;

impl ClientState {
    /// The client sends nothing more. Unless it `can_read`, it is gone altogether.
    pub(crate) fn hung_up(&mut self, can_read: bool, now: Instant) {
        self.is_deaf |= !can_read;
        self.may_have_missed_reply =
            can_read && (self.late_reply_at.is_some() || self.has_popped) && self.is_settled();
        self.abandon_if_given_up(now);
        self.has_hung_up = true;
    }

    /// The client takes no more replies. It may still have sent commands that are not read yet.
    pub(crate) fn refused_replies(&mut self, now: Instant) {
        self.is_deaf = true;
        self.abandon_if_given_up(now);
    }

    pub(crate) fn has_waited(&self) -> bool {
        self.pipeline.silence() >= WAITED
    }

    fn abandon_if_given_up(&mut self, now: Instant) {
        let waited = match self.conversation.has_writes_in_doubt() {
            true => WAITED_FOR_WRITE,
            false => WAITED,
        };
        let is_long = self.pipeline.turn_bytes() >= LONG_PIPELINE_BYTES;
        // A client that shares its connection can go on sending until the moment at which it gives up.
        // One that has hung up already has not waited for what came after that.
        let is_stalled =
            !self.has_hung_up && self.waiting_since.is_some_and(|since| now - since >= QUIET);
        let has_given_up = self.is_blocked()
            || self.pipeline.silence() >= waited
            || is_stalled
            || (self.is_deaf && self.has_popped)
            || (self.is_deaf && is_long);
        if has_given_up && !self.is_settled() {
            self.abandon(now);
        }
    }

    /// Stops the client's commands, and keeps what they have done for its retry.
    pub(super) fn abandon(&mut self, now: Instant) {
        self.conversation.give_up(&error(Cause::Cancelled, "the client hung up"), now);
        self.has_loose_write |=
            self.conversation.take_failure().is_some_and(|one| one.is_write_in_doubt);
        self.count();
        self.conversation.abandon_pipeline(self.is_cut_short(), now);
        self.replies.clear();
        self.end = Some(End::Close);
    }

    /// Whether the client had more to send than the conversation has seen.
    pub(super) fn is_cut_short(&self) -> bool {
        let was_sending = self.pipeline.is_flowing() && self.pipeline.silence() < WAITED_FOR_WRITE;
        self.requests.buffered() > 0 || self.foreign.is_some() || was_sending
    }

    /// Whether the client closed just as a late reply reached it. If its system then resets the
    /// connection, nobody has read that reply: call [`missed_reply`](Self::missed_reply).
    pub(crate) fn may_have_missed_reply(&self) -> bool {
        self.may_have_missed_reply
    }

    pub(crate) fn missed_reply(&mut self, now: Instant) {
        self.conversation.replies_delivered(1);
        self.conversation.abandon_pipeline(false, now);
    }
}
