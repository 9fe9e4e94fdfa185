//! The work behind the `verdis` command, without its flags, signals, wording or exit codes.
//!
//! Each entry point takes options, a [`Stop`] and a callback for events, and returns a typed outcome.
//!
//! **This crate promises no stable API.** Programs should depend on `verdis`.
#![expect(missing_docs, reason = "the API is not stable, so only what needs explaining has docs")]

pub mod blame;
pub mod consume;
mod error;
pub mod metrics;
pub mod proxy;
pub mod replay;
pub mod run;
pub mod state;
mod stop;
mod target;

pub use error::{Error, ErrorKind};
pub use stop::Stop;
pub use target::Target;
