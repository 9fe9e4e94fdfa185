//! Consumers that return when they have ended.

use std::fmt;
use std::time::Duration;

use super::runtime::Runtime;
use super::{forward_setters, until};
use crate::consume::{Incomplete, Notice, Summary};
use crate::replay::{Entry, Sink, SinkError};

/// A member of a consumer group, for programs without async. Its settings are those of
/// [`verdis::consume::Consume`](crate::consume::Consume), and the sink runs while the caller waits.
///
/// ```no_run
/// # fn example(client: verdis::blocking::Client) -> Result<(), verdis::consume::Incomplete> {
/// let consume = client.consume(["verdis-demo:orders"], "mail").drain(true);
/// let summary = consume.for_each(|entry| Ok(println!("{}", entry.to_json())))?;
/// println!("{} entries", summary.delivered());
/// # Ok(()) }
/// ```
#[must_use = "nothing happens until it is run"]
pub struct Consume {
    pub(super) inner: crate::consume::Consume,
    pub(super) runtime: Runtime,
}

impl Consume {
    forward_setters! { "consume::Consume":
        fn consumer(name: impl Into<String>);
        fn claim_after(idle: Duration);
        fn max_deliveries(deliveries: u64);
        fn drain(drain: bool);
        fn give_up_after(outage: Duration);
        fn remember_keys(time: Duration);
        fn dead_letter(keep: impl FnMut(&Entry, &SinkError) -> Result<(), SinkError> + Send + 'static);
        fn dead_letter_stream(key: impl AsRef<[u8]>);
        fn on_progress(observe: impl FnMut(&Summary) + Send + 'static);
        fn on_notice(tell: impl FnMut(Notice<'_>) + Send + 'static);
        fn field_equals(field: impl AsRef<[u8]>, value: impl AsRef<[u8]>);
        fn source(name: impl AsRef<[u8]>);
        fn key_field(field: impl AsRef<[u8]>);
        fn allow_gap(allow: bool);
        fn limit(entries: u64);
        fn rate(per_second: u64);
        fn page_entries(entries: usize);
        fn concurrency(entries: usize);
        fn order_by(field: impl AsRef<[u8]>);
        fn change_order(change: bool);
        fn change_filter(change: bool);
        fn optional(field: impl AsRef<[u8]>);
        fn outage_after(failures: usize);
        fn stop_grace(grace: Duration);
    }

    #[cfg(feature = "jq")]
    forward_setters! { "consume::Consume":
        fn filter_jq(expression: crate::replay::Jq);
    }

    /// Once `should_stop` says so, finishes the entries in progress, frees the others and ends. It is
    /// asked about every 20 ms.
    pub fn stop_when(self, should_stop: impl FnMut() -> bool + Send + 'static) -> Self {
        Self { inner: self.inner.stop_on(until(should_stop)), ..self }
    }

    /// Hands entries to `sink` until it is stopped, or its drain or limit ends it.
    ///
    /// # Errors
    /// As [the async `run`](crate::consume::Consume::run).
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

    /// Counts what a drain would hand to `sink`, and changes nothing.
    ///
    /// # Errors
    /// As [the async `dry_run_for`](crate::consume::Consume::dry_run_for).
    pub fn dry_run_for(self, sink: impl Sink) -> Result<Summary, Incomplete> {
        self.runtime.wait(self.inner.dry_run_for(sink))
    }
}

impl fmt::Debug for Consume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
