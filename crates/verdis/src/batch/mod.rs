//! Batches, the machine that decides how they are sent, its driver, and their reports.

mod builder;
mod check;
mod conclude;
mod direct;
mod driver;
mod durability;
mod follow_up;
mod in_session;
mod judge;
#[cfg(test)]
mod judge_tests;
mod key_scan;
mod ledger;
mod machine;
mod on_masters;
mod operation;
mod ops;
mod queued;
mod record;
mod report;
mod running;
mod scripted;
mod sequence;
mod sources;
mod stream;
mod survey;

pub use builder::Batch;
pub(crate) use builder::{FirstSend, Origin, Wire};
pub(crate) use check::check_on;
pub(crate) use conclude::conclude;
pub(crate) use driver::BatchDriver;
pub use durability::Durability;
pub(crate) use judge::{CommandResult, DeliveryReader, Ending, ExecReply, Judge};
pub use key_scan::KeyScan;
pub(crate) use ledger::Ledger;
pub(crate) use on_masters::run_on_masters;
pub use operation::Operation;
pub(crate) use ops::Ops;
pub use queued::Queued;
pub use report::{Operations, Report};
pub use running::{Running, run_within};
pub(crate) use scripted::{CROSS_SLOT, Scripted};
pub use sequence::Sequence;
pub(crate) use sequence::{Part, SequencePlace};
pub use stream::BatchStream;
