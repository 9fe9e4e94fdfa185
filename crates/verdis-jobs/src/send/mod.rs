//! Sends chunks under the window and the rate. Without a job, that is the whole run.

mod direct;
mod recheck;
mod window;

pub(crate) use window::{Answered, Window};
