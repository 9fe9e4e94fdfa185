//! Reads a stream's entries between two times again, and hands them to a sink.
//!
//! A replay that has a [job name](Replay::job) resumes where it stopped. Entries that the stream has
//! lost are reported as [gaps](Gap), and never skipped in silence.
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

// The way of an entry: `start` fixes the window or loads the job's checkpoint. `reader` fetches pages
// from the stream and the archive. `feeder` asks `gap_tracker` how far a page is free of gaps, and hands
// that part to the sink as a `Page`, which applies the filter (`select`) and notes what became of each
// entry. `progress` adds that up and saves the checkpoint.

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
mod naming;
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
