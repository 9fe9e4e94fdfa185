//! Bounds the time that a transaction spends on one fault, apart from its time for conflicts.

use std::time::{Duration, Instant};

use super::Transaction;
use crate::connection::{Budget, Retry, after};

/// Has the transaction ride out a fault for `limit`, within the client's retry budget. Its own retry
/// deadline then counts only for conflicts, unless it `keeps_deadline`.
pub fn limit_faults(
    transaction: Transaction,
    limit: Duration,
    keeps_deadline: bool,
) -> Transaction {
    Transaction { fault_limit: Some(limit), is_deadline_for_faults: keeps_deadline, ..transaction }
}

/// The time for one run of faults. No I/O, no clock.
#[derive(Debug)]
pub(super) struct FaultTime {
    ends: Instant,
    budget: Budget,
}

impl FaultTime {
    /// A step has failed `now`, after it has `waited` for a silent server.
    pub(super) fn start(limit: Duration, retry: Retry, waited: Duration, now: Instant) -> Self {
        let ends = after(now, limit.saturating_sub(waited));
        Self { ends, budget: Budget::start_at(retry, now) }
    }

    pub(super) fn left(&self, now: Instant) -> Duration {
        self.ends.saturating_duration_since(now)
    }

    /// The pause before another attempt, if there is time for one. It may wait as long as the last
    /// has `waited`, so most of that must be left.
    pub(super) fn spend(&mut self, waited: Duration, now: Instant) -> Option<Duration> {
        let spare = self.left(now).checked_sub(waited / 2).filter(|spare| !spare.is_zero())?;
        Some(self.budget.spend_at(now)?.min(spare))
    }
}

/// `None` if `step` takes longer than a `limit` that is given.
pub(super) async fn within<T>(limit: Option<Duration>, step: impl Future<Output = T>) -> Option<T> {
    match limit {
        Some(limit) => tokio::time::timeout(limit, step).await.ok(),
        None => Some(step.await),
    }
}
