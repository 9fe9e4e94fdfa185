//! Replays and consumers that return when they have ended.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::runtime::Runtime;
use super::{forward_setters, until};
use crate::replay::{Entry, Sink, SinkError, Store, Zone};
use crate::{consume, replay};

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

/// Defines the methods that both have. `$owner` is the path of the async type.
macro_rules! shared_methods {
    ($type:ident, $module:ident, $owner:tt) => {
        impl $type {
            forward_setters! { $owner:
                fn field_equals(field: impl AsRef<[u8]>, value: impl AsRef<[u8]>);
                fn optional(field: impl AsRef<[u8]>);
                fn source(name: impl AsRef<[u8]>);
                fn key_field(field: impl AsRef<[u8]>);
                fn allow_gap(allow: bool);
                fn limit(entries: u64);
                fn rate(per_second: u64);
                fn page_entries(entries: usize);
                fn concurrency(entries: usize);
                fn order_by(field: impl AsRef<[u8]>);
                fn dead_letter(keep: impl FnMut(&Entry, &SinkError) -> Result<(), SinkError> + Send + 'static);
                fn outage_after(failures: usize);
                fn stop_grace(grace: Duration);
                fn on_progress(observe: impl FnMut(&$module::Summary) + Send + 'static);
            }

            #[cfg(feature = "jq")]
            forward_setters! { $owner:
                fn filter_jq(expression: replay::Jq);
            }

            /// Once `should_stop` says so, finishes the entries in progress and ends. A replay saves its
            /// checkpoint, and a consumer frees its other entries. It is asked about every 20 ms.
            pub fn stop_when(self, should_stop: impl FnMut() -> bool + Send + 'static) -> Self {
                Self { inner: self.inner.stop_on(until(should_stop)), ..self }
            }

            /// Hands the entries to `sink`.
            ///
            /// # Errors
            #[doc = concat!("As [the async `run`](crate::", $owner, "::run).")]
            pub fn run(self, sink: impl Sink) -> Result<$module::Summary, $module::Incomplete> {
                self.runtime.wait(self.inner.run(sink))
            }

            /// [`run`](Self::run) with a closure as its sink, which gets each entry at least once.
            ///
            /// # Errors
            /// As [`run`](Self::run).
            pub fn for_each(
                self,
                handle: impl FnMut(&Entry) -> Result<(), SinkError> + Send,
            ) -> Result<$module::Summary, $module::Incomplete> {
                self.runtime.wait(self.inner.for_each(handle))
            }

            /// Counts what would be handed to `sink`, and changes nothing.
            ///
            /// # Errors
            #[doc = concat!("As [the async `dry_run_for`](crate::", $owner, "::dry_run_for).")]
            pub fn dry_run_for(
                self,
                sink: impl Sink,
            ) -> Result<$module::Summary, $module::Incomplete> {
                self.runtime.wait(self.inner.dry_run_for(sink))
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.inner.fmt(f)
            }
        }
    };
}

shared_methods!(Replay, replay, "replay::Replay");
shared_methods!(Consume, consume, "consume::Consume");

impl Replay {
    forward_setters! { "replay::Replay":
        fn job(name: impl Into<String>);
        fn store(store: impl Store + 'static);
        fn event_time(field: impl AsRef<[u8]>, lateness: Duration, zone: Zone);
        fn archive(path: impl Into<PathBuf>);
        fn catch_up(catch_up: bool);
        fn follow(follow: bool);
        fn page_bytes(bytes: usize);
    }

    /// Counts what [`run`](Self::run) would deliver.
    ///
    /// # Errors
    /// As [the async `dry_run`](crate::replay::Replay::dry_run).
    pub fn dry_run(self) -> Result<replay::Summary, replay::Incomplete> {
        self.runtime.wait(self.inner.dry_run())
    }
}

impl Consume {
    forward_setters! { "consume::Consume":
        fn consumer(name: impl Into<String>);
        fn claim_after(idle: Duration);
        fn max_deliveries(deliveries: u64);
        fn drain(drain: bool);
        fn give_up_after(outage: Duration);
        fn remember_keys(time: Duration);
        fn dead_letter_stream(key: impl AsRef<[u8]>);
        fn on_notice(tell: impl FnMut(consume::Notice<'_>) + Send + 'static);
        fn change_order(change: bool);
        fn change_filter(change: bool);
    }
}
