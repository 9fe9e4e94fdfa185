//! Command files and tables: checking them, sending them, and resuming them as jobs.
//!
//! [`Run::check`] reads the whole file, and [`Run::connect`] makes the checks that need the server.
//! Then [`Run::send`] sends it once, or a [`RunJob`] sends what earlier runs have left.
//!
//! Each module uses only those before it: `error`, `time`, `json`, `target`, `state`, `input`, `table`, `file`,
//! `report`, `server`, `send`, `journal`, `cursors`, `job`, `status` and `start`.
//!
//! **This crate promises no stable API.** Programs should depend on `verdis`.
#![expect(missing_docs, reason = "the API is not stable, so only what needs explaining has docs")]

mod cursors;
mod error;
mod file;
pub mod input;
mod job;
mod journal;
pub mod json;
mod report;
mod send;
mod server;
mod start;
pub mod state;
mod status;
pub mod table;
mod target;
mod time;

use error::Result;
pub use error::{Error, ErrorKind};
pub use file::{Chunk, DEFAULT_WINDOW, JobOptions, Line, Options, Role, Run, Unknown};
pub use input::{BadLines, LineMask, LineSet};
pub use job::{RunJob, Trace};
pub use report::{
    Caller, Detail, Evidence, Halt, Loss, Lost, Notice, Outcome, Remedy, Row, Rows, RunEvent,
    StoredCause, Totals, Troubles,
};
pub use status::{FileStatus, LineState, find_lost};
pub use target::Target;
