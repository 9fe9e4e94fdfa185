//! Asks what has applied, for `--check` and `verdis jobs`. It writes nothing, to the server or the state file.

mod check;
mod line_states;
mod listing;

pub use line_states::{FileStatus, LineState};
pub use listing::find_lost;
