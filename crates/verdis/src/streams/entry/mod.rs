//! Stream entries: their ids and times, their fields and JSON, and the filters that choose them. No I/O.

pub(crate) mod dead_letter;
mod error;
mod failure_kind;
mod filter;
mod gap;
pub(crate) mod id;
#[cfg(feature = "jq")]
mod jq;
mod json;
pub(crate) mod naming;
pub(crate) mod path;
mod stream_info;
mod time;
mod view;
mod window;

pub use error::{SinkError, reworded, unclear};
pub use gap::Gap;
pub use id::StreamId;
#[cfg(feature = "jq")]
pub use jq::Jq;
pub use time::Zone;
pub use view::Entry;
pub use window::{Point, Window};

pub(crate) use failure_kind::FailureKind;
pub(crate) use filter::{Choice, EventTime, Filter, digest};
pub(crate) use gap::GapSpan;
pub(crate) use id::StoredId;
pub(crate) use json::EntryLine;
pub(crate) use naming::{ESCAPED, KeyRule, Naming, Position, shown};
#[cfg(test)]
pub(crate) use stream_info::Counters;
pub(crate) use stream_info::{ArchiveContents, EntryDigest, StreamInfo};
