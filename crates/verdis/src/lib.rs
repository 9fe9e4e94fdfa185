//! A Redis and Valkey client that gives every operation a true [`Verdict`].
//!
//! ```no_run
//! # async fn example(url: &str) -> Result<(), verdis::Error> {
//! use verdis::{Batch, Client, redis::Cmd};
//!
//! let client = Client::connect(url).await?;
//! let mut batch = Batch::new();
//! batch.push(Cmd::incr("verdis-demo:visits", 1));
//! batch.push(Cmd::incr("verdis-demo:balance", 25)).once("verdis-demo:payment-8841");
//! for operation in &client.run(batch).await {
//!     println!("{}: {}", operation.index(), operation.verdict());
//! }
//! # Ok(()) }
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | send commands, with a verdict for each | [`Client::run`], [`Batch`], [`Report`] |
//! | apply every write once through cuts and timeouts | [`ClientBuilder::exactly_once`] |
//! | apply an operation once, whoever sends it | [`Client::once`], [`Queued::once`], [`Sequence`] |
//! | read, decide and write under WATCH | [`Client::transaction`], [`Outcome`] |
//! | replay a stream's time window | [`replay`] |
//! | read a consumer group, with each effect once | [`consume`] |
//! | learn which guarantees hold on a server | [`Client::doctor`] |
//! | do these without async | [`blocking`] |
//! | test your own code against cut connections | `drill` |
//!
//! Commands, URLs and reply conversion are those of the re-exported [`redis`] crate.
//!
//! No feature is on by default. `tls` adds `rediss://`, `drill` the fault proxy, `jq` filters in jq's
//! language, and `sqlite`, `postgres` and `http` the replay sinks of those names.
//!
//! The wording of errors and of `Debug` output can change between releases. Match on [`Cause`] and
//! [`Failure::code`].

#[macro_use]
mod macros;

mod batch;
pub mod blocking;
mod client;
mod connection;
mod context;
mod cursor;
pub mod doctor;
#[cfg(feature = "drill")]
pub mod drill;
#[doc(hidden)]
pub mod internal;
mod monitor;
mod pace;
mod process;
mod receipt;
mod resp;
mod session;
#[cfg(test)]
mod simulation;
mod stats;
mod streams;
pub mod template;
mod topology;
mod transaction;
mod verdict;

pub use batch::{
    Batch, BatchStream, Durability, KeyScan, Operation, Operations, Queued, Report, Running,
    Sequence,
};
pub use client::{Client, ClientBuilder, Once};
pub use connection::Retry;
pub use receipt::{Audit, AuditRecord, Receipt, ReceiptId, ReceiptState, Receipts};
pub use redis;
pub use resp::{Arguments, Reply};
pub use stats::Stats;
pub use streams::{consume, replay};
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
