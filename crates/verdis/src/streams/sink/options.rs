//! The options that replays and consumers share, and their setters.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::OutageThreshold;
use crate::context::Context;
use crate::streams::entry::{Entry, Filter, KeyRule, SinkError};

pub(crate) type StopSignal = Shared<BoxFuture<'static, ()>>;
pub(crate) type DeadLetterFn = Box<dyn FnMut(&Entry, &SinkError) -> Result<(), SinkError> + Send>;

#[derive(Clone)]
pub(crate) struct RunOptions {
    pub(crate) context: Arc<Context>,
    pub(crate) filter: Filter,
    pub(crate) rule: KeyRule,
    pub(crate) allows_gaps: bool,
    pub(crate) limit: u64,
    pub(crate) rate: Option<u64>,
    pub(crate) page_entries: usize,
    pub(crate) page_bytes: usize,
    pub(crate) concurrency: usize,
    pub(crate) order_by: Option<Vec<u8>>,
    pub(crate) outage_after: Option<usize>,
    pub(crate) stop: StopSignal,
    pub(crate) stop_grace: Duration,
}

impl RunOptions {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            filter: Filter::default(),
            rule: KeyRule::default(),
            allows_gaps: false,
            limit: u64::MAX,
            rate: None,
            page_entries: 4096,
            page_bytes: 1 << 20,
            concurrency: 1,
            order_by: None,
            outage_after: None,
            stop: std::future::pending().boxed().shared(),
            stop_grace: Duration::from_secs(5),
        }
    }

    /// Completes when the grace after a stop is over. Clones share one timer.
    pub(crate) fn end_of_grace(&self) -> StopSignal {
        let grace = self.stop_grace;
        self.stop.clone().then(move |()| tokio::time::sleep(grace)).boxed().shared()
    }

    pub(crate) fn outage_threshold(&self) -> OutageThreshold {
        OutageThreshold { chosen: self.outage_after, concurrency: self.concurrency }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stop.clone().now_or_never().is_some()
    }

    /// Fails if a wanted entry lacks a key field, or has no valid JSON where one of these settings needs it.
    #[inline]
    pub(crate) fn check_fields(&self, entry: &Entry) -> Result<(), SinkError> {
        for field in &self.rule.fields {
            // An empty value counts as missing, or all entries with one would be taken for the same event.
            if entry.lookup(field)?.is_none_or(|value| value.is_empty()) {
                let field = field.escape_ascii();
                return Err(SinkError::new(format_args!("it lacks the key field {field}")));
            }
        }
        self.order_by.iter().try_for_each(|field| entry.lookup(field).map(drop))
    }

    /// Why an entry cannot go to the sink, after `Choice::Failed` or a failure of `check_fields`.
    pub(crate) fn defect(&self, entry: &Entry) -> SinkError {
        let check = || {
            self.filter.meets_conditions(entry)?;
            self.filter
                .event_time
                .iter()
                .try_for_each(|time| entry.lookup(&time.field).map(drop))?;
            self.check_fields(entry)
        };
        check().err().unwrap_or_else(|| SinkError::new("it cannot be read"))
    }

    /// The fields and paths by which entries are chosen, told apart and kept in order.
    pub(crate) fn named_fields(&self) -> Vec<Vec<u8>> {
        let names = (self.filter.event_time.iter().map(|time| &time.field))
            .chain(&self.rule.fields)
            .chain(&self.order_by)
            .filter(|name| !self.filter.optional.contains(name))
            .cloned()
            .chain(self.filter.fields());
        std::collections::BTreeSet::from_iter(names).into_iter().collect()
    }
}

/// Defines the public setters of a builder that has its [`RunOptions`] in the field `options`.
macro_rules! option_setters {
    () => {
        /// Takes only entries whose `field` has this value. Several conditions must all hold. A consumer
        /// acknowledges the other entries.
        pub fn field_equals(mut self, field: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
            self.options.filter.equals.push((field.as_ref().to_vec(), value.as_ref().to_vec()));
            self
        }

        /// Takes only entries for which this jq expression holds, such as `.payload.cents > 10000`.
        /// Several must all hold. A consumer acknowledges the other entries.
        #[cfg(feature = "jq")]
        pub fn filter_jq(mut self, expression: $crate::streams::entry::Jq) -> Self {
            self.options.filter.expressions.push(expression);
            self
        }

        /// Lets a filter name this field or path although no entry has it. Without that, a replay lists it
        /// among its absent fields, and a consumer is refused before it acknowledges an entry that the
        /// filter leaves out. SQL sinks have their own `optional`.
        pub fn optional(mut self, field: impl AsRef<[u8]>) -> Self {
            self.options.filter.optional.push(field.as_ref().to_vec());
            self
        }

        /// What [idempotency keys](crate::replay::Entry::idempotency_key) start with. Default: the stream's key.
        ///
        /// With several streams, the key comes after it, since ids repeat across streams. With
        /// [key fields](Self::key_field) it does not, so an event is delivered once whichever streams hold it.
        /// For a consumer, it also tells apart streams of the same key and group that share a target.
        pub fn source(mut self, name: impl AsRef<[u8]>) -> Self {
            self.options.rule.source = Some(name.as_ref().to_vec());
            self
        }

        /// Identifies events by this field, and not by the entry's id. Call it again to add more fields.
        /// An event that comes again is skipped, and an entry without the field fails.
        ///
        /// A job remembers its events in later runs too, and a Redis or SQL target
        /// [remembers](crate::consume::Consume::remember_keys) those of a consumer group. Without a store
        /// or such a target, a follower or consumer remembers at least its last 100,000.
        pub fn key_field(mut self, field: impl AsRef<[u8]>) -> Self {
            self.options.rule.fields.push(field.as_ref().to_vec());
            self
        }

        /// Makes gaps no error. They are still listed in the summary. Without it, a replay stops at a gap,
        /// and a consumer goes on but ends with an error.
        pub fn allow_gap(mut self, allow: bool) -> Self {
            self.options.allows_gaps = allow;
            self
        }

        /// Ends this run after so many entries were delivered or have failed for good.
        pub fn limit(mut self, entries: u64) -> Self {
            self.options.limit = entries;
            self
        }

        /// The most entries per second, with at most one second's burst.
        pub fn rate(mut self, per_second: u64) -> Self {
            self.options.rate = Some(per_second.max(1));
            self
        }

        /// The most entries per page, up to 100,000. A consumer takes fewer for a slow sink. Default: 4,096.
        pub fn page_entries(mut self, entries: usize) -> Self {
            self.options.page_entries = entries.clamp(1, 100_000);
            self
        }

        /// How many entries [`sink::each`](crate::replay::sink::each) and the HTTP sink handle at once. A
        /// replay's checkpoint then stays before the first entry that is unfinished. Default: 1.
        pub fn concurrency(mut self, entries: usize) -> Self {
            self.options.concurrency = entries.max(1);
            self
        }

        /// How many failures of unclear cause in a row mean that the sink is down.
        ///
        /// An HTTP 500, or an error of a type that Verdis does not know, can be the entry's fault or the
        /// sink's. Such an entry goes to the [dead letter](Self::dead_letter) once the sink delivers
        /// another, or the run has nothing more to try. If this many fail in a row, a replay stops before
        /// the first of them, and a consumer waits as in any outage. Default: 5 for HTTP answers and 100
        /// for other errors, plus 2 for each further entry that [runs at once](Self::concurrency).
        ///
        /// A replay cannot take back a sink that keeps its checkpoint, so there the failure is the entry's.
        pub fn outage_after(mut self, failures: usize) -> Self {
            self.options.outage_after = Some(failures);
            self
        }

        /// When `signal` completes, finishes the entries in progress and ends. A replay saves its
        /// checkpoint, and a consumer frees its other entries. See [`stop_grace`](Self::stop_grace).
        pub fn stop_on(mut self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
            use futures_util::FutureExt;
            self.options.stop = signal.boxed().shared();
            self
        }

        /// How long after a [stop](Self::stop_on) to wait for a sink or server that does not answer. A
        /// replay then ends with [`Cause::Cancelled`](crate::Cause::Cancelled) and its summary. Default: 5 s.
        ///
        /// A sink that blocks the task, as SQLite and a plain closure do, is always waited for.
        pub fn stop_grace(mut self, grace: std::time::Duration) -> Self {
            self.options.stop_grace = grace;
            self
        }
    };
}
pub(crate) use option_setters;
