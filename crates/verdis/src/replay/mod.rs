//! Replays a frozen window of a stream: resumably, idempotently, and with its gaps named.
//!
//! ```no_run
//! # async fn example(client: verdis::Client) -> Result<(), Box<dyn std::error::Error>> {
//! use verdis::replay::Zone;
//!
//! let zone = Zone::named("Europe/Paris")?;
//! let window = zone.parse("yesterday 09:00")?..zone.parse("yesterday 10:00")?;
//! let summary = client.replay("verdis-demo:orders", window).for_each(|entry| {
//!     println!("{} {:?}", entry.id(), entry.text("amount"));
//!     Ok(())
//! }).await?;
//! println!("{} entries", summary.delivered());
//! # Ok(()) }
//! ```
//!
//! Start with [`Client::replay`](crate::Client::replay). The ready-made sinks are in [`sink`].

mod archive;
mod builder;
mod checkpoint;
mod concurrent;
mod dead_letter;
mod dry_run;
mod entry;
mod feeder;
mod gap;
mod gap_file;
mod gap_tracker;
#[cfg(test)]
mod gap_tracker_tests;
mod id;
mod json;
mod page;
mod progress;
mod reader;
mod select;
pub mod sink;
mod start;
mod stream_info;
mod summary;
mod time;
mod window;

pub use builder::Replay;
pub use checkpoint::{Checkpoint, Store};
pub use entry::Entry;
pub use gap::Gap;
pub use id::StreamId;
pub use page::Page;
pub use sink::contract::{Opening, Sink};
pub use sink::error::SinkError;
#[cfg(feature = "sqlite")]
pub use sink::sqlite::SqliteStore;
pub use summary::{Incomplete, Summary};
pub use time::Zone;
pub use window::{Point, Window};
