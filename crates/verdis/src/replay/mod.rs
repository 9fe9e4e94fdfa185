//! Reads the entries of one or several streams between two times again, and hands them to a sink.
//! It can [follow](Replay::follow) the streams from there, or read a [file](crate::Client::replay_file) instead.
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

// The way of an entry: `start` and `survey` fix the window or load the job's checkpoint. In the task of
// `read_ahead`, a `reader` per stream fetches pages, `gap_tracker` finds their gaps, and `merge` puts them
// in order; `follow` and `waiter` say when there is more. `feeder` hands what lies between two gaps to the
// sink as a `Page`, which applies the filter (`select`) and notes what became of each entry. `progress`
// adds that up and saves the checkpoint.

mod archive;
mod backlog;
mod builder;
mod checkpoint;
mod concurrent;
pub(crate) mod dead_letter;
mod dry_run;
mod entry;
mod entry_lines;
mod feeder;
mod file;
mod follow;
pub(crate) mod gap;
mod gap_file;
mod gap_tracker;
#[cfg(test)]
mod gap_tracker_tests;
pub(crate) mod id;
mod job_state;
#[cfg(feature = "jq")]
mod jq;
mod json;
mod letter;
mod merge;
mod merge_input;
pub(crate) mod naming;
mod outage;
mod page;
pub(crate) mod path;
mod progress;
mod read_ahead;
mod reader;
mod select;
mod selection;
pub mod sink;
mod start;
pub(crate) mod stream_info;
mod summary;
mod survey;
mod time;
pub(crate) mod waiter;
mod window;

pub use builder::Replay;
pub use checkpoint::{Checkpoint, Store};
pub use entry::Entry;
pub use gap::Gap;
pub use id::StreamId;
#[cfg(feature = "jq")]
pub use jq::Jq;
pub use page::Page;
pub(crate) use page::group::GroupPages;
pub(crate) use selection::Selection;
pub use sink::contract::{Opening, Sink};
pub use sink::error::SinkError;
#[cfg(feature = "sqlite")]
pub use sink::sqlite::SqliteStore;
pub use summary::{Incomplete, Summary};
pub use time::Zone;
pub use window::{Point, Window};
