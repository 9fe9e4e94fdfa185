//! A consumer's settings.

use std::sync::Arc;
use std::time::Duration;

use super::{Incomplete, Notice, Summary};
use crate::context::Context;
use crate::streams::brief_debug;
use crate::streams::entry::{Entry, SinkError};
use crate::streams::sink::{DeadLetterFn, RunOptions, Sequential, Sink, option_setters};

pub(super) enum DeadLetter {
    Closure(DeadLetterFn),
    Stream(Vec<u8>),
}

/// A member of a consumer group that has not started yet. Get it from
/// [`Client::consume`](crate::Client::consume), and end with [`run`](Self::run) or
/// [`for_each`](Self::for_each).
///
/// One consumer hands over a stream's entries in id order, those that it finds pending first. An entry
/// that fails, or that is claimed later, comes after entries that followed it. No order holds between
/// consumers or between streams. For an order per key, see [`order_by`](Self::order_by).
#[must_use = "nothing happens until it is run"]
pub struct Consume {
    pub(super) options: RunOptions,
    pub(super) settings: ConsumerSettings,
}

pub(super) struct ConsumerSettings {
    pub(super) keys: Vec<Vec<u8>>,
    pub(super) group: String,
    pub(super) consumer: Option<String>,
    pub(super) claim_after: Duration,
    pub(super) max_deliveries: u64,
    pub(super) drains: bool,
    pub(super) changes_filter: bool,
    pub(super) changes_order: bool,
    pub(super) outage_limit: Option<Duration>,
    pub(super) remember_keys: Duration,
    pub(super) dead_letter: Option<DeadLetter>,
    pub(super) on_progress: Box<dyn FnMut(&Summary) + Send>,
    pub(super) on_notice: Box<dyn FnMut(Notice<'_>) + Send>,
}

impl Consume {
    pub(crate) fn new(context: Arc<Context>, mut keys: Vec<Vec<u8>>, group: String) -> Self {
        keys.sort_unstable();
        keys.dedup();
        let settings = ConsumerSettings {
            keys,
            group,
            consumer: None,
            claim_after: Duration::from_secs(30),
            max_deliveries: 5,
            drains: false,
            changes_filter: false,
            changes_order: false,
            outage_limit: None,
            remember_keys: Duration::from_secs(86_400),
            dead_letter: None,
            on_progress: Box::new(|_| {}),
            on_notice: Box::new(|notice| tracing::warn!(target: "verdis::consume", "{notice}")),
        };
        Self { options: RunOptions::new(context), settings }
    }

    /// Its name in the group. Under the same name, a restart takes up its pending entries at once.
    /// Default: a random name, which is removed from the group at a clean end.
    pub fn consumer(mut self, name: impl Into<String>) -> Self {
        self.settings.consumer = Some(name.into());
        self
    }

    /// Claims entries that have been pending and idle for this long. A consumer keeps its own from
    /// going idle, however slow its sink is. Default: 30 s.
    pub fn claim_after(mut self, idle: Duration) -> Self {
        self.settings.claim_after = idle.min(Duration::from_secs(86_400 * 3650));
        self
    }

    /// How often an entry is delivered before it goes to the dead letter. A failure counts, and so does
    /// a consumer that dies with it. An outage of the sink does not. Default: 5.
    ///
    /// An entry that is found pending with none left still gets one, unless a Verdis consumer died
    /// during its last.
    ///
    /// Without a dead letter the entry stays pending, and the run ends with an error.
    pub fn max_deliveries(mut self, deliveries: u64) -> Self {
        self.settings.max_deliveries = deliveries.clamp(1, u64::from(u32::MAX));
        self
    }

    /// Handles what is pending or waiting now, and ends. It waits for other consumers' entries until
    /// they are acknowledged or can be claimed.
    pub fn drain(mut self, drain: bool) -> Self {
        self.settings.drains = drain;
        self
    }

    /// Makes this consumer's filter the group's, and so ends the consumers that have another. Without
    /// it, a consumer is refused whose filter is not the one that the group first ran with.
    pub fn change_filter(mut self, change: bool) -> Self {
        self.settings.changes_filter = change;
        self
    }

    /// Hands over a stream's entries with the same value of `field`, or [path](Entry::lookup), in id
    /// order: through failures, crashes and any number of consumers. Entries without it count as equal.
    ///
    /// An entry that fails holds back the later ones of its value, until it succeeds or goes to the dead
    /// letter. Each stream has one active consumer at a time, and streams are shared out among them.
    pub fn order_by(mut self, field: impl AsRef<[u8]>) -> Self {
        self.options.order_by = Some(field.as_ref().to_vec());
        self
    }

    /// Makes this consumer's [order](Self::order_by), or its lack of one, the group's, and so ends the
    /// consumers that have another. Without it, such a consumer is refused.
    pub fn change_order(mut self, change: bool) -> Self {
        self.settings.changes_order = change;
        self
    }

    /// Ends with an error once the server or the sink has been down for this long. Default: never, and
    /// for a [drain](Self::drain) 30 s, or the client's retry deadline if that is longer.
    pub fn give_up_after(mut self, outage: Duration) -> Self {
        self.settings.outage_limit = Some(outage);
        self
    }

    /// With [key fields](Self::key_field), how long a Redis or SQL target remembers an event. Default:
    /// 24 hours.
    pub fn remember_keys(mut self, time: Duration) -> Self {
        self.settings.remember_keys = time;
        self
    }

    /// Hands an entry that has used up its deliveries to `keep`, at least once, and acknowledges it.
    pub fn dead_letter(
        mut self,
        keep: impl FnMut(&Entry, &SinkError) -> Result<(), SinkError> + Send + 'static,
    ) -> Self {
        self.settings.dead_letter = Some(DeadLetter::Closure(Box::new(keep)));
        self
    }

    /// As [`dead_letter`](Self::dead_letter), into a stream on the same server. The entry keeps its
    /// fields, and gains `verdis:stream`, `verdis:id`, `verdis:key`, `verdis:group`,
    /// `verdis:deliveries` and `verdis:error`, and if it applied in part, `verdis:effects_possible`.
    pub fn dead_letter_stream(mut self, key: impl AsRef<[u8]>) -> Self {
        self.settings.dead_letter = Some(DeadLetter::Stream(key.as_ref().to_vec()));
        self
    }

    /// Calls `observe` at the start, after each page, and every so often while idle.
    pub fn on_progress(mut self, observe: impl FnMut(&Summary) + Send + 'static) -> Self {
        self.settings.on_progress = Box::new(observe);
        self
    }

    /// Calls `tell` for gaps, dead letters, outages and fields that no entry has. Default: a warning through `tracing`.
    pub fn on_notice(mut self, tell: impl FnMut(Notice<'_>) + Send + 'static) -> Self {
        self.settings.on_notice = Box::new(tell);
        self
    }

    option_setters!();

    /// Hands entries to `sink` until it is stopped, or its drain or limit ends it. A missing group is
    /// created before the stream's first entry.
    ///
    /// Dropping the future is like a crash: its entries stay pending, and are claimed.
    ///
    /// # Errors
    /// If it cannot start, or the group vanishes, or the target loses what it confirmed. Also at its
    /// end, if it met a gap or an entry that failed and that no dead letter took, or if so
    /// many went to the dead letter that the entries are unlikely to be at fault.
    pub async fn run(self, mut sink: impl Sink) -> Result<Summary, Incomplete> {
        let end_of_grace = self.options.end_of_grace();
        let consumer = self.start(&mut sink, end_of_grace.clone()).await?;
        consumer.run(&mut sink, end_of_grace).await
    }

    /// [`run`](Self::run) with a closure as its sink, which gets each entry at least once.
    ///
    /// # Errors
    /// As [`run`](Self::run).
    pub async fn for_each(
        self,
        handle: impl FnMut(&Entry) -> Result<(), SinkError> + Send,
    ) -> Result<Summary, Incomplete> {
        self.run(Sequential::new(handle)).await
    }
}

brief_debug!(Consume, this => group: this.settings.group);
