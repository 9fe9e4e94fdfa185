//! Ready-made sinks.
//!
//! | Sink | Through cuts and crashes |
//! |---|---|
//! | [`each`], [`JsonLines`], `Post` (feature `http`) | at least once |
//! | [`JsonFile`] | exactly once, with a [`Store`](crate::replay::Store) |
//! | [`Commands`], `Sqlite` (feature `sqlite`), `Postgres` (feature `postgres`) | exactly once; the target keeps the checkpoint |

#[cfg(feature = "sqlite")]
pub use rusqlite;

pub use crate::streams::sink::BoxSink;
pub use crate::streams::sink::closure::each;
pub use crate::streams::sink::commands::Commands;
pub use crate::streams::sink::json_lines::{JsonFile, JsonLines};
#[cfg(feature = "http")]
pub use crate::streams::sink::post::Post;
#[cfg(feature = "postgres")]
pub use crate::streams::sink::postgres::Postgres;
#[cfg(feature = "sqlite")]
pub use crate::streams::sink::sqlite::Sqlite;
