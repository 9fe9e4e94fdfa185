//! Bounds the time that a transaction spends on one fault, apart from its time for conflicts.

use std::time::{Duration, Instant};

use crate::connection::after;
use crate::verdict::Cause;

/// The time for one run of faults. No I/O, no clock.
#[derive(Clone, Copy, Debug)]
pub(super) struct FaultTime {
    ends: Instant,
}

impl FaultTime {
    /// A step has failed `now`. If it timed out, the fault began a `timeout` earlier.
    pub(super) fn start(limit: Duration, cause: Cause, timeout: Duration, now: Instant) -> Self {
        let spent = if cause == Cause::Timeout { timeout } else { Duration::ZERO };
        Self { ends: after(now, limit.saturating_sub(spent)) }
    }

    pub(super) fn left(self, now: Instant) -> Duration {
        self.ends.saturating_duration_since(now)
    }

    /// A silent server costs the next attempt a whole `timeout`, so most of one must be left.
    pub(super) fn allows_attempt(self, cause: Cause, timeout: Duration, now: Instant) -> bool {
        self.left(now) > if cause == Cause::Timeout { timeout / 2 } else { Duration::ZERO }
    }
}

/// `None` if `step` takes longer than a `limit` that is given.
pub(super) async fn within<T>(limit: Option<Duration>, step: impl Future<Output = T>) -> Option<T> {
    match limit {
        Some(limit) => tokio::time::timeout(limit, step).await.ok(),
        None => Some(step.await),
    }
}
