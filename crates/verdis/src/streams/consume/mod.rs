//! Reads streams through a consumer group, and hands their entries to a [sink](crate::replay::sink).
//!
//! The Redis and SQL sinks apply each entry exactly once, however many consumers run, die, stall or
//! claim from each other. Other sinks get it at least once, under a stable
//! [key](crate::replay::Entry::idempotency_key).
//!
//! ```no_run
//! # async fn example(client: verdis::Client) -> Result<(), verdis::consume::Incomplete> {
//! use verdis::redis::Cmd;
//!
//! let totals = client.commands_sink("verdis-demo:totals", |entry, batch| {
//!     let cents: i64 = entry.text("cents").unwrap_or("0").parse()?;
//!     batch.push(Cmd::hincr("verdis-demo:totals", entry.get("customer").unwrap_or(b"-"), cents));
//!     Ok(())
//! });
//! let consume = client.consume(["verdis-demo:orders"], "totals");
//! consume.dead_letter_stream("verdis-demo:dead").run(totals).await?;
//! # Ok(()) }
//! ```
//!
//! Start with [`Client::consume`](crate::Client::consume).

// `consumer` is the loop. `intake` reads or claims entries with the commands of `group`, and `losses` looks
// for gaps. The entries are then `pending`, and `renewer` renews their claims. `delivery` gives them to the
// sink, and `exhausted` to the dead letter. With an order per key, `ordered` takes entries in, for the
// streams whose `lease` the consumer has.

mod backlog;
mod builder;
mod consumer;
mod delivery;
mod dry_run;
mod exhausted;
mod filter;
mod group;
mod intake;
mod lease;
mod losses;
mod notice;
mod ordered;
mod pending;
mod renewer;
mod replies;
mod restore;
mod start;
pub(crate) mod summary;

pub use builder::Consume;
pub use notice::Notice;
pub use summary::{Incomplete, Summary};
