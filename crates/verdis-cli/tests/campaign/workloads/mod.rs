//! The ways in which callers use Verdis.

mod batches;
mod blind;
mod consumers;
mod following;
mod jobs;
mod program;
mod replay_jobs;
mod replays;
mod sequences;
mod sessions;
mod transactions;

pub(crate) use jobs::Job;
pub(crate) use sessions::Session;
