//! Where entries go, for replays and consumers alike.
//!
//! A [`Sink`] gets entries a [`Page`] at a time. Together with their effects, a page commits either a
//! replay's `checkpoint` or a consumer group's `tally`.

mod boxed;
pub(crate) mod checkpoint;
pub(crate) mod closure;
pub(crate) mod commands;
mod concurrent;
pub(crate) mod contract;
pub(crate) mod json_lines;
pub(crate) mod options;
pub(crate) mod outage;
pub(crate) mod page;
#[cfg(feature = "http")]
pub(crate) mod post;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
pub(crate) mod run_state;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod sql;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
pub mod tables;
pub(crate) mod tally;
#[cfg(any(feature = "http", feature = "postgres"))]
mod tls;

pub use boxed::BoxSink;
pub use checkpoint::{Checkpoint, Store};
pub use contract::{Opening, Sink};
pub use page::Page;
