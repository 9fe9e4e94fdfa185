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

// The way of an entry: `intake` reads or claims it with the commands of `group`, and `losses` looks for
// gaps before it. It then lies in the `hand`, and `keeper` renews its claim. `delivery` gives it to the
// sink, which checks and extends the target's `tally` together with the effects. `consumer` is the loop.
// With an order per key, `ordered` takes entries in, for the streams whose `lease` the consumer has.

mod backlog;
mod builder;
mod consumer;
mod delivery;
mod dry_run;
mod filter;
mod group;
mod hand;
mod intake;
mod keeper;
mod lease;
mod losses;
mod notice;
mod ordered;
mod replies;
mod restore;
pub(crate) mod spans;
mod spent;
mod start;
mod summary;
pub(crate) mod tally;
pub(crate) mod turn;

pub use builder::Consume;
pub use notice::Notice;
pub use summary::{Incomplete, Summary};
