//! Ends a call by its Python caller's timeout, whatever the client's retries would allow.

use std::time::Duration;

use crate::batch::{Report, Running};
use crate::transaction::Transaction;

/// Runs a batch until it has made no progress for `limit`.
pub async fn run_within(running: Running, limit: Duration) -> Report {
    running.give_up_after(limit).await
}

/// Rides out a fault for `limit`. The retry deadline then counts only for conflicts, unless it `keeps_deadline`.
pub fn limit_faults(
    transaction: Transaction,
    limit: Duration,
    keeps_deadline: bool,
) -> Transaction {
    transaction.give_up_after(limit, keeps_deadline)
}
