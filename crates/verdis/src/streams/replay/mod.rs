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

// `start` and `survey` fix the window or load the job's checkpoint. In the task of `read_ahead`, a `reader`
// per stream fetches pages and `merge` puts them in order; `follow` says when there is more. `running`
// gives the sink what lies between two gaps, and `reporter` keeps the summary current.

mod archive;
pub(crate) mod backlog;
pub(crate) mod builder;
mod dry_run;
mod entry_lines;
mod file;
mod follow;
mod merge;
mod merge_input;
mod outage;
mod read_ahead;
mod reader;
mod recovery;
mod reporter;
mod running;
mod selection;
pub mod sink;
mod start;
pub(crate) mod summary;
mod survey;

pub use builder::Replay;
pub(crate) use selection::Selection;
pub use summary::{Incomplete, Summary};

#[cfg(feature = "jq")]
pub use super::entry::Jq;
pub use super::entry::{Entry, Gap, Point, SinkError, StreamId, Window, Zone};
#[cfg(feature = "sqlite")]
pub use super::sink::sqlite::SqliteStore;
pub use super::sink::{Checkpoint, Opening, Page, Sink, Store};
