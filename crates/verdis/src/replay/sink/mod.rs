//! Ready-made sinks.
//!
//! | Sink | Through cuts and crashes |
//! |---|---|
//! | [`each`], [`JsonLines`], `Post` (feature `http`) | at least once |
//! | [`JsonFile`] | exactly once, with a [`Store`](super::Store) |
//! | [`Commands`], `Sqlite` (feature `sqlite`), `Postgres` (feature `postgres`) | exactly once; the target keeps the checkpoint |

mod boxed;
pub(crate) mod closure;
mod commands;
pub(super) mod contract;
pub(crate) mod culprit;
pub(super) mod error;
mod json_lines;
#[cfg(feature = "http")]
mod post;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod sql;
#[cfg(feature = "sqlite")]
pub(super) mod sqlite;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod tally_sql;
#[cfg(any(feature = "http", feature = "postgres"))]
mod tls;

pub use boxed::BoxSink;
pub use closure::each;
pub use commands::Commands;
#[doc(hidden)]
pub use commands::losses::is_slot_behind;
pub use json_lines::{JsonFile, JsonLines, Stdout};
#[cfg(feature = "http")]
pub use post::Post;
#[cfg(feature = "postgres")]
pub use postgres::Postgres;
#[cfg(feature = "sqlite")]
pub use rusqlite;
#[cfg(feature = "sqlite")]
pub use sqlite::Sqlite;
