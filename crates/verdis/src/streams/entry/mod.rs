//! Stream entries: their ids and times, their fields and JSON, and the filters that choose them. No I/O.

pub(crate) mod dead_letter;
mod error;
mod failure_kind;
pub(crate) mod filter;
pub(crate) mod gap;
pub(crate) mod id;
#[cfg(feature = "jq")]
mod jq;
pub(crate) mod json;
pub(crate) mod naming;
pub(crate) mod path;
pub(crate) mod stream_info;
mod time;
mod view;
mod window;

pub use error::SinkError;
pub(crate) use failure_kind::FailureKind;
pub use gap::Gap;
pub use id::StreamId;
#[cfg(feature = "jq")]
pub use jq::Jq;
pub use time::Zone;
pub use view::Entry;
pub use window::{Point, Window};
