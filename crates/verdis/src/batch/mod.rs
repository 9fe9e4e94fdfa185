//! Batches, the engine that sends them, and their reports.

mod builder;
mod check;
mod direct;
mod durability;
mod engine;
mod follow_up;
mod judge;
mod ledger;
mod operation;
mod record;
mod recovery;
mod report;
mod running;
mod scripted;
mod sequence;
mod stream;

pub use builder::{Batch, Queued};
pub(crate) use check::check_on;
pub use durability::Durability;
pub(crate) use engine::Engine;
pub(crate) use judge::{Ending, Exec, Judge, Witness};
pub(crate) use ledger::Ledger;
pub use operation::Operation;
pub(crate) use record::record;
pub use report::{Operations, Report};
pub use running::Running;
pub(crate) use scripted::{Ops, Scripted};
pub use sequence::Sequence;
pub use stream::BatchStream;
