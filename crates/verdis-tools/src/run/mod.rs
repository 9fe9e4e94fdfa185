//! Command files: checking them, sending them, and resuming them as jobs.
//!
//! [`Run::check`] reads the whole file, and [`Run::connect`] makes the checks that need the server.
//! Then [`Run::send`] sends it once, or a [`RunJob`] sends what earlier runs have left.

mod check;
mod chunk;
mod direct;
pub mod input;
mod job;
pub mod json;
mod line_set;
mod options;
mod outcome;
mod row;
mod sender;
mod servers;
mod totals;

pub use check::Run;
pub use chunk::{Chunk, Line, Role};
pub use job::{RunJob, Trace};
pub use line_set::LineSet;
pub use options::{DEFAULT_WINDOW, JobOptions, Options, Unknown};
pub use outcome::{Event, Halt, Loss, Notice, Outcome};
pub use row::{Detail, Row, Rows, StoredCause, Troubles};
pub use totals::Totals;
