//! Replays that return when they have ended.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::runtime::Runtime;
use super::{forward_setters, until};
use crate::replay::{Entry, Incomplete, Sink, SinkError, Store, Summary, Zone};

/// A replay for programs without async. Its settings are those of
/// [`verdis::replay::Replay`](crate::replay::Replay), and the sink runs while the caller waits.
///
/// ```no_run
/// # fn example(client: verdis::blocking::Client) -> Result<(), verdis::replay::Incomplete> {
/// let replay = client.replay("verdis-demo:orders", ..).field_equals("type", "refund");
/// let summary = replay.for_each(|entry| Ok(println!("{}", entry.to_json())))?;
/// println!("{} refunds", summary.delivered());
/// # Ok(()) }
/// ```
#[must_use = "nothing happens until it is run"]
pub struct Replay {
    pub(super) inner: crate::replay::Replay,
    pub(super) runtime: Runtime,
}

impl Replay {
    forward_setters! { "replay::Replay":
        fn job(name: impl Into<String>);
        fn store(store: impl Store + 'static);
        fn field_equals(field: impl AsRef<[u8]>, value: impl AsRef<[u8]>);
        fn event_time(field: impl AsRef<[u8]>, lateness: Duration, zone: Zone);
        fn source(name: impl AsRef<[u8]>);
        fn key_field(field: impl AsRef<[u8]>);
        fn archive(path: impl Into<PathBuf>);
        fn allow_gap(allow: bool);
        fn catch_up(catch_up: bool);
        fn follow(follow: bool);
        fn limit(entries: u64);
        fn rate(per_second: u64);
        fn page_entries(entries: usize);
        fn page_bytes(bytes: usize);
        fn concurrency(entries: usize);
        fn order_by(field: impl AsRef<[u8]>);
        fn dead_letter(keep: impl FnMut(&Entry, &SinkError) -> Result<(), SinkError> + Send + 'static);
        fn outage_after(failures: usize);
        fn stop_grace(grace: Duration);
        fn on_progress(observe: impl FnMut(&Summary) + Send + 'static);
    }

    #[cfg(feature = "jq")]
    forward_setters! { "replay::Replay":
        fn filter_jq(expression: crate::replay::Jq);
    }

    /// Once `should_stop` says so, finishes the entries in progress, saves the checkpoint and ends. It is
    /// asked about every 20 ms.
    pub fn stop_when(self, should_stop: impl FnMut() -> bool + Send + 'static) -> Self {
        Self { inner: self.inner.stop_on(until(should_stop)), ..self }
    }

    /// Hands the window's entries to `sink`, in order.
    ///
    /// # Errors
    /// As [the async `run`](crate::replay::Replay::run).
    pub fn run(self, sink: impl Sink) -> Result<Summary, Incomplete> {
        self.runtime.wait(self.inner.run(sink))
    }

    /// [`run`](Self::run) with a closure as its sink, which gets each entry at least once.
    ///
    /// # Errors
    /// As [`run`](Self::run).
    pub fn for_each(
        self,
        handle: impl FnMut(&Entry) -> Result<(), SinkError> + Send,
    ) -> Result<Summary, Incomplete> {
        self.runtime.wait(self.inner.for_each(handle))
    }

    /// Counts what [`run`](Self::run) would deliver.
    ///
    /// # Errors
    /// As [the async `dry_run`](crate::replay::Replay::dry_run).
    pub fn dry_run(self) -> Result<Summary, Incomplete> {
        self.runtime.wait(self.inner.dry_run())
    }

    /// [`dry_run`](Self::dry_run) for a sink that keeps the job's checkpoint. The sink is only read.
    ///
    /// # Errors
    /// As [the async `dry_run_for`](crate::replay::Replay::dry_run_for).
    pub fn dry_run_for(self, sink: impl Sink) -> Result<Summary, Incomplete> {
        self.runtime.wait(self.inner.dry_run_for(sink))
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
