//! A run with a journal. `run.rs` leads through it, and `apply.rs` is its loop.

mod apply;
mod compare_cursors;
mod compare_receipts;
mod correction;
mod earlier_rules;
mod forget;
mod migrate;
mod name;
mod open;
mod recording;
mod retry;
mod run;
mod sender;

pub(crate) use compare_cursors::Survey;
pub(crate) use compare_receipts::Ids;
pub use forget::Trace;
pub(crate) use name::denial_of_scripts;
pub(crate) use open::JobChunk;
pub use open::RunJob;
