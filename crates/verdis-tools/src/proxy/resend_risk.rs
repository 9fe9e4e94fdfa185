//! What a client would send again if its connection closed now. No I/O.
//!
//! Many clients resend a whole pipeline, with the commands that were already answered. Nothing marks where
//! a pipeline ends, and a long one comes in pieces. So it counts as ended only when the client has been
//! quiet for a while and has been given every reply.

use std::time::{Duration, Instant};

/// No client pauses this long between two pieces of one pipeline.
const QUIET: Duration = Duration::from_millis(500);
/// Clients cut pipelines into pieces that are larger than this.
const PIECE_BYTES: usize = 4000;

#[derive(Debug)]
pub(super) struct ResendRisk {
    heard_at: Instant,
    is_quiet: bool,
    /// Sending it again could double a write, or commit without a WATCH.
    has_effects: bool,
    /// As `has_effects`, for the present turn only: what came since the client last had all its replies.
    /// Large pieces in quick succession keep it set. `turn_bytes` is the size of the turn.
    turn_has_effects: bool,
    turn_bytes: usize,
    /// Why an earlier part of it failed. The rest must not wait again, or run without that part.
    pub(super) failure: Option<verdis::Error>,
}

impl ResendRisk {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            heard_at: now,
            is_quiet: true,
            has_effects: false,
            turn_has_effects: false,
            turn_bytes: 0,
            failure: None,
        }
    }

    /// The client sent `bytes`. `was_settled` if it had every reply by then.
    pub(super) fn heard(&mut self, bytes: usize, was_settled: bool, now: Instant) {
        if was_settled {
            self.has_effects &= !self.is_quiet;
            if self.is_quiet || self.turn_bytes.max(bytes) < PIECE_BYTES {
                (self.turn_has_effects, self.failure) = (false, None);
            }
            self.turn_bytes = 0;
        }
        self.turn_bytes = self.turn_bytes.saturating_add(bytes);
        (self.heard_at, self.is_quiet) = (now, false);
    }

    /// The client is not being read, so its silence means nothing.
    pub(super) fn held_back(&mut self, now: Instant) {
        (self.heard_at, self.is_quiet) = (now, false);
    }

    /// When to call [`listened_until`](Self::listened_until).
    pub(super) fn quiet_at(&self) -> Option<Instant> {
        (!self.is_quiet).then(|| self.heard_at + QUIET)
    }

    /// There was nothing to read at `now`.
    pub(super) fn listened_until(&mut self, now: Instant) {
        self.is_quiet |= now >= self.heard_at + QUIET;
    }

    pub(super) fn note_effects(&mut self) {
        (self.has_effects, self.turn_has_effects) = (true, true);
    }

    pub(super) fn has_effects(&self) -> bool {
        self.has_effects
    }

    /// As `has_effects`, but a small write that already has its reply does not count. This is for
    /// blocking commands: a worker sends one right after its last write, and it survives a closed
    /// connection but not an error.
    pub(super) fn turn_has_effects(&self) -> bool {
        self.turn_has_effects
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    /// Whether more of it is plainly on its way.
    pub(super) fn is_flowing(&self) -> bool {
        !self.is_quiet && self.turn_bytes >= PIECE_BYTES
    }
}
