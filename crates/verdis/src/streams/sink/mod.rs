//! Where entries go, for replays and consumers alike.
//!
//! A [`Sink`] gets entries a [`Page`] at a time. Together with their effects, a page commits either a
//! replay's `checkpoint` or a consumer group's `tally`.

mod boxed;
pub(crate) mod checkpoint;
pub(crate) mod closure;
pub(crate) mod commands;
mod concurrent;
mod contract;
pub(crate) mod json_lines;
mod options;
pub(crate) mod outage;
mod page;
#[cfg(feature = "http")]
pub(crate) mod post;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod run_state;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod sql;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
pub mod tables;
pub(crate) mod tally;
#[cfg(any(feature = "http", feature = "postgres"))]
mod tls;

pub use boxed::BoxSink;
pub use checkpoint::{Checkpoint, Store};
pub use contract::{Opening, Sink};
pub use page::Page;

pub(crate) use checkpoint::job_state::{
    Change, FileState, JobState, PageSlice, SentLines, StateChange, StreamState,
};
pub(crate) use checkpoint::progress::{JobProgress, ProgressObserver, Repair};
pub(crate) use checkpoint::{Identity, gap_tracker::GapTracker};
pub(crate) use closure::Sequential;
pub(crate) use contract::{new_owner, taken_over};
pub(crate) use options::{DeadLetterFn, RunOptions, StopSignal, option_setters};
pub(crate) use outage::{OutageThreshold, Outages, check_dead_letters, entry_failed, no_progress};
pub(crate) use page::{Commit, Status};
pub(crate) use run_state::{RunState, Totals};
