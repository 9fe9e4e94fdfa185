//! Command files and tables: checking them, sending them, and resuming them as jobs.
//!
//! [`Run::check`] reads the whole file, and [`Run::connect`] makes the checks that need the server.
//! Then [`Run::send`] sends it once, or a [`RunJob`] sends what earlier runs have left.
//!
//! **This crate promises no stable API.** Programs should depend on `verdis`.
#![expect(missing_docs, reason = "the API is not stable, so only what needs explaining has docs")]

mod bad_lines;
mod check;
mod chunk;
mod chunker;
mod direct;
mod error;
mod expiry;
mod feasible;
mod identity;
pub mod input;
mod job;
pub mod json;
mod line_mask;
mod line_set;
mod options;
mod outcome;
mod past;
mod receipts;
mod recheck;
mod record;
mod recording;
mod remedy;
mod row;
mod sender;
mod servers;
mod sift;
mod standing;
pub mod state;
pub mod table;
mod target;
mod totals;

pub use bad_lines::BadLines;
pub use check::Run;
pub use chunk::{Chunk, Line, Role};
pub use error::{Error, ErrorKind};
pub use job::{RunJob, Trace, find_lost};
pub use line_mask::LineMask;
pub use line_set::LineSet;
pub use options::{DEFAULT_WINDOW, JobOptions, Options, Unknown};
pub use outcome::{Event, Halt, Loss, Lost, Notice, Outcome};
pub use remedy::Remedy;
pub use row::{Detail, Row, Rows, StoredCause, Troubles};
pub use standing::{LineState, Standing};
pub use target::Target;
pub use totals::Totals;
