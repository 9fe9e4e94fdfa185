//! A run with a journal. `run.rs` leads through it, and `apply.rs` is its loop.

mod apply;
mod compare_cursors;
mod compare_receipts;
mod correction;
mod earlier_rules;
mod forget;
mod guard;
mod migrate;
mod open;
mod pass;
mod retry;
mod revoke;
mod run;
mod server_record;

pub(crate) use compare_cursors::CursorSurvey;
pub use forget::Trace;
pub(crate) use guard::Guard;
pub(crate) use open::JobChunk;
pub use open::RunJob;
pub(crate) use server_record::denial_of_scripts;
