//! Ready-made sinks.
//!
//! | Sink | Through cuts and crashes |
//! |---|---|
//! | [`each`], [`JsonLines`], `Post` (feature `http`) | at least once |
//! | [`JsonFile`] | exactly once, with a [`Store`](super::Store) |
//! | [`Commands`], `Sqlite` (feature `sqlite`), `Postgres` (feature `postgres`) | exactly once; the target keeps the checkpoint |

pub(super) mod closure;
mod commands;
pub(super) mod contract;
mod json_lines;
#[cfg(feature = "http")]
mod post;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod sql;
#[cfg(feature = "sqlite")]
pub(super) mod sqlite;

pub use closure::each;
pub use commands::Commands;
pub use json_lines::{JsonFile, JsonLines};
#[cfg(feature = "http")]
pub use post::Post;
#[cfg(feature = "postgres")]
pub use postgres::Postgres;
#[cfg(feature = "sqlite")]
pub use rusqlite;
#[cfg(feature = "sqlite")]
pub use sqlite::Sqlite;
