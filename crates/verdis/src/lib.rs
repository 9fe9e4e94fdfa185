//! Verdis.

mod audit;
mod batch;
mod client;
mod connection;
mod context;
#[cfg(feature = "drill")]
pub mod drill;
pub mod monitor;
mod receipt;
pub mod replay;
mod resp;
mod topology;
mod transaction;
mod verdict;

pub use audit::{Audit, AuditRecord};
pub use batch::{
    Batch, BatchStream, Durability, Operation, Operations, Queued, Report, Running, Sequence,
};
pub use client::{Client, ClientBuilder};
pub use connection::Retry;
pub use receipt::{Receipt, ReceiptId, ReceiptState, Receipts};
pub use redis;
pub use resp::{Arguments, Reply};
pub use topology::Sentinel;
pub use transaction::{
    Attempt, AttemptResult, Conflict, Outcome, Touch, TouchedKey, Transaction, Tx,
};
pub use verdict::{Cause, Condition, Error, Failure, Redactor, Verdict};

/// Property tests are seeded, so that a failure can be repeated.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
