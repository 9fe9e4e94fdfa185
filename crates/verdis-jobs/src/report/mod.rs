//! What became of each line, the totals, and what a run tells its caller.

mod outcome;
mod remedy;
mod row;
mod totals;

pub use outcome::{Caller, Evidence, Halt, Loss, Lost, Notice, Outcome, RunEvent};
pub use remedy::Remedy;
pub(crate) use remedy::failed_without_effect;
pub(crate) use row::mark_unverifiable;
pub use row::{Detail, Row, Rows, StoredCause, Troubles};
pub use totals::Totals;
