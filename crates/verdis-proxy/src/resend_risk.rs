//! Where a client's pipeline ends, and what it would send again if its connection closed now. No I/O.
//!
//! Many clients resend a whole pipeline, with the commands that were already answered. Nothing marks where
//! a pipeline ends, and a long one comes in pieces. So it counts as ended only when the client has been
//! quiet for a while and has been given every reply.

use std::time::{Duration, Instant};

/// No client pauses this long between two pieces of one pipeline.
pub(crate) const QUIET: Duration = Duration::from_millis(500);
/// Clients cut pipelines into pieces that are larger than this.
pub(crate) const PIECE_BYTES: usize = 4000;

#[derive(Debug)]
pub(crate) struct ResendRisk {
    heard_at: Instant,
    /// For how long after that the client is known to have sent nothing.
    silence: Duration,
    /// Sending it again could double a write, or commit without a WATCH.
    has_effects: bool,
    /// The size of the present turn, which is what came since the client last had all its replies.
    turn_bytes: usize,
    /// Why an earlier part of it failed. The rest must not wait again, or run without that part.
    pub(crate) failure: Option<verdis::Error>,
}

impl ResendRisk {
    pub(crate) fn new(now: Instant) -> Self {
        Self { heard_at: now, silence: QUIET, has_effects: false, turn_bytes: 0, failure: None }
    }

    /// The client starts a turn with `bytes`. Returns whether they may be the next piece of its pipeline.
    pub(crate) fn begin_turn(&mut self, bytes: usize) -> bool {
        let may_continue = !self.is_quiet() && self.turn_bytes.max(bytes) >= PIECE_BYTES;
        self.has_effects &= !self.is_quiet();
        if !may_continue {
            self.failure = None;
        }
        self.turn_bytes = 0;
        may_continue
    }

    /// With 0 `bytes`, the client is not being read, so its silence means nothing.
    pub(crate) fn heard(&mut self, bytes: usize, now: Instant) {
        self.turn_bytes = self.turn_bytes.saturating_add(bytes);
        self.heard_at = now;
        self.silence = Duration::ZERO;
    }

    /// When to call [`listened_until`](Self::listened_until), to learn of a silence of this length.
    pub(crate) fn silent_at(&self, length: Duration) -> Option<Instant> {
        (self.silence < length).then(|| self.heard_at + length)
    }

    /// There was nothing to read at `now`. A proxy that was merely busy never gets here.
    pub(crate) fn listened_until(&mut self, now: Instant) {
        self.silence = self.silence.max(now.saturating_duration_since(self.heard_at));
    }

    pub(crate) fn silence(&self) -> Duration {
        self.silence
    }

    pub(crate) fn turn_bytes(&self) -> usize {
        self.turn_bytes
    }

    pub(crate) fn note_effects(&mut self) {
        self.has_effects = true;
    }

    pub(crate) fn has_effects(&self) -> bool {
        self.has_effects
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.silence >= QUIET
    }

    /// Whether more of it is plainly on its way.
    pub(crate) fn is_flowing(&self) -> bool {
        !self.is_quiet() && self.turn_bytes >= PIECE_BYTES
    }
}
