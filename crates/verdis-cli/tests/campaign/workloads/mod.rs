//! The ways in which callers use Verdis.

mod batches;
mod blind;
mod consumers;
mod following;
mod impatient;
mod jobs;
mod pops;
mod program;
mod proxy;
mod python;
mod replay_jobs;
mod replays;
mod sequences;
mod sessions;
mod transactions;

pub(crate) use jobs::Job;
pub(crate) use proxy::Proxy;
pub(crate) use python::{PYTHON, Python};
pub(crate) use sessions::Session;
