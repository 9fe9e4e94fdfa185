//! A replay's settings.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::checkpoint::Identity;
use super::naming::KeyRule;
use super::select::{EventTime, Filter, digest};
use super::selection::Selection;
use super::sink::closure::InTurn;
use super::{Entry, Incomplete, Sink, SinkError, Store, Summary, Window, Zone};
use crate::context::Context;
use crate::verdict::{Cause, Error};

type Signal = Shared<BoxFuture<'static, ()>>;
pub(super) type DeadLetter = Box<dyn FnMut(&Entry, &SinkError) -> Result<(), SinkError> + Send>;

/// A replay that has not started yet: its window, filters and other settings. Get it from
/// [`Client::replay`](crate::Client::replay), and end with
/// [`run`](Self::run) or [`for_each`](Self::for_each).
#[must_use = "nothing happens until it is run"]
pub struct Replay {
    pub(crate) context: Arc<Context>,
    pub(super) selection: Selection,
    pub(super) file: Option<PathBuf>,
    pub(super) window: Window,
    pub(super) job: Option<String>,
    pub(super) store: Option<Box<dyn Store>>,
    pub(super) filter: Filter,
    pub(crate) rule: KeyRule,
    pub(super) archive: Option<PathBuf>,
    pub(crate) allows_gaps: bool,
    pub(super) catches_up: bool,
    pub(super) follows: bool,
    pub(super) is_dry_run: bool,
    pub(crate) limit: u64,
    pub(crate) rate: Option<u64>,
    pub(crate) page_entries: usize,
    pub(crate) page_bytes: usize,
    pub(crate) concurrency: usize,
    pub(crate) order_by: Option<Vec<u8>>,
    pub(super) dead_letter: Option<DeadLetter>,
    pub(super) on_progress: Box<dyn FnMut(&Summary) + Send>,
    pub(crate) outage_after: Option<usize>,
    pub(crate) stop: Signal,
    stop_grace: Duration,
    /// Completes when the grace after a stop is over.
    pub(crate) abandon: Signal,
}

impl Replay {
    pub(crate) fn new(context: Arc<Context>, key: &[u8], window: Window) -> Self {
        Self {
            context,
            selection: Selection::One(key.to_vec()),
            file: None,
            window,
            job: None,
            store: None,
            filter: Filter::default(),
            rule: KeyRule::default(),
            archive: None,
            allows_gaps: false,
            catches_up: false,
            follows: false,
            is_dry_run: false,
            limit: u64::MAX,
            rate: None,
            page_entries: 4096,
            page_bytes: 1 << 20,
            concurrency: 1,
            order_by: None,
            dead_letter: None,
            on_progress: Box::new(|_| {}),
            outage_after: None,
            stop: std::future::pending().boxed().shared(),
            stop_grace: Duration::from_secs(5),
            abandon: std::future::pending().boxed().shared(),
        }
    }

    pub(crate) fn selecting(mut self, selection: Selection) -> Self {
        self.selection = selection;
        self
    }

    /// Makes the replay a job: running it again under this name goes on where it stopped.
    ///
    /// A job keeps the window of its first run, and refuses another stream key, window, filter, source,
    /// key field or target. It needs a [`store`](Self::store), unless its sink keeps the checkpoint.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), Box<dyn std::error::Error>> {
    /// // After a crash, the same line copies the rest, and no entry twice.
    /// let copy = client.stream_sink("verdis-demo:copy");
    /// client.replay("verdis-demo:orders", ..).job("copy").run(copy).await?;
    /// # Ok(()) }
    /// ```
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.job = Some(name.into());
        self
    }

    /// Where a job's checkpoint and the keys seen are kept. Without one, the keys stay in memory.
    /// If the sink keeps the checkpoint itself, the store holds a copy, by which a loss on the target is
    /// noticed.
    pub fn store(mut self, store: impl Store + 'static) -> Self {
        self.store = Some(Box::new(store));
        self
    }

    /// Takes only entries whose `field` has this value. Several conditions must all hold.
    pub fn field_equals(mut self, field: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        self.filter.equals.push((field.as_ref().to_vec(), value.as_ref().to_vec()));
        self
    }

    /// Chooses entries by the time in `field`, and not by when they were added. To find those that were
    /// added late or early, it reads `lateness` beyond both ends of the window.
    /// Values are epoch numbers or dates, read in `zone` if they name none.
    pub fn event_time(mut self, field: impl AsRef<[u8]>, lateness: Duration, zone: Zone) -> Self {
        self.filter.event_time = Some(EventTime { field: field.as_ref().to_vec(), lateness, zone });
        self
    }

    /// What [idempotency keys](Entry::idempotency_key) start with. Default: the stream's key.
    ///
    /// With several streams, the key comes after it, since ids repeat across streams. With
    /// [key fields](Self::key_field) it does not, so an event is delivered once whichever streams hold it.
    pub fn source(mut self, name: impl AsRef<[u8]>) -> Self {
        self.rule.source = Some(name.as_ref().to_vec());
        self
    }

    /// Identifies events by this field, and not by the entry's id. Call it again to add more fields.
    /// An event that comes again is
    /// then skipped, also in later runs of the job, and an entry without the field fails.
    ///
    /// A [follower](Self::follow) that has no store, and whose sink keeps no keys, remembers at least
    /// its last 100,000.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), Box<dyn std::error::Error>> {
    /// let replay = client.replay("verdis-demo:orders", ..).key_field("order");
    /// let summary = replay.for_each(|entry| Ok(println!("{}", entry.idempotency_key()))).await?;
    /// println!("{} orders had been published twice", summary.duplicates());
    /// # Ok(()) }
    /// ```
    pub fn key_field(mut self, field: impl AsRef<[u8]>) -> Self {
        self.rule.fields.push(field.as_ref().to_vec());
        self
    }

    /// Also reads this file, which [`JsonFile`](super::sink::JsonFile) wrote earlier, for entries that
    /// the stream no longer has. An id that is in both is delivered once.
    pub fn archive(mut self, path: impl Into<PathBuf>) -> Self {
        self.archive = Some(path.into());
        self
    }

    /// Goes on past gaps. They are still listed in the summary.
    pub fn allow_gap(mut self, allow: bool) -> Self {
        self.allows_gaps = allow;
        self
    }

    /// Moves a resumed job's end to the stream's last id now, or to the window's end if it has one.
    pub fn catch_up(mut self, catch_up: bool) -> Self {
        self.catches_up = catch_up;
        self
    }

    /// Goes on from the window into the live streams, until a [stop](Self::stop_on), a
    /// [limit](Self::limit), or the window's end if it has one. A resumed job catches up first.
    ///
    /// It waits on the server for new entries, and for a stream that does not exist yet. An outage of
    /// the server or [of the sink](SinkError::outage) is waited out, and shows in [`Summary::outage`].
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::replay::Incomplete> {
    /// let mirror = client.stream_sink("verdis-demo:mirror");
    /// client.replay("verdis-demo:orders", ..).job("mirror").follow(true).run(mirror).await?;
    /// # Ok(()) }
    /// ```
    pub fn follow(mut self, follow: bool) -> Self {
        self.follows = follow;
        self
    }

    /// As [`Client::replay_file`](crate::Client::replay_file), without the lines of other streams than
    /// this replay's.
    #[doc(hidden)]
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.file = Some(path.into());
        self
    }

    /// Leaves this key out of the streams that [match the pattern](crate::Client::replay_matching).
    /// That is done already for a [`stream_sink`](crate::Client::stream_sink) of the same client.
    #[doc(hidden)]
    pub fn except(mut self, key: impl AsRef<[u8]>) -> Self {
        if let Selection::Matching { except, .. } = &mut self.selection {
            except.push(key.as_ref().to_vec());
        }
        self
    }

    /// Ends this run after so many entries were delivered or went to the dead letter.
    pub fn limit(mut self, entries: u64) -> Self {
        self.limit = entries;
        self
    }

    /// The most entries per second, with at most one second's burst.
    pub fn rate(mut self, per_second: u64) -> Self {
        self.rate = Some(per_second.max(1));
        self
    }

    /// The most entries per page, up to 100,000. Default: 4,096.
    pub fn page_entries(mut self, entries: usize) -> Self {
        self.page_entries = entries.clamp(1, 100_000);
        self
    }

    /// The size that pages aim at. Two are in memory at a time, and with several streams
    /// about a dozen, however many there are. Default: 1 MiB.
    pub fn page_bytes(mut self, bytes: usize) -> Self {
        self.page_bytes = bytes.clamp(64 << 10, 1 << 30);
        self
    }

    /// How many entries [`sink::each`](super::sink::each) and the HTTP sink handle at once. The
    /// checkpoint then stays before the first entry that is unfinished. Default: 1.
    pub fn concurrency(mut self, entries: usize) -> Self {
        self.concurrency = entries.max(1);
        self
    }

    /// Under concurrency, keeps entries with the same value of `field` in order.
    pub fn order_by(mut self, field: impl AsRef<[u8]>) -> Self {
        self.order_by = Some(field.as_ref().to_vec());
        self
    }

    /// Hands an entry that failed by [its own fault](SinkError) to `keep` and goes on, in place of
    /// stopping there. `keep` also gets entries whose event time is unreadable, and after a crash it
    /// may get an entry again. A fault of the sink still stops the replay.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), Box<dyn std::error::Error>> {
    /// let mut cents = 0;
    /// client
    ///     .replay("verdis-demo:orders", ..)
    ///     .dead_letter(|entry, error| Ok(eprintln!("skipped {}: {error}", entry.id())))
    ///     .for_each(|entry| Ok(cents += entry.text("cents").unwrap_or("0").parse::<u64>()?))
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn dead_letter(
        mut self,
        keep: impl FnMut(&Entry, &SinkError) -> Result<(), SinkError> + Send + 'static,
    ) -> Self {
        self.dead_letter = Some(Box::new(keep));
        self
    }

    /// How many failures of unclear cause in a row mean that the sink is down.
    ///
    /// An HTTP 500, or an error of a type that Verdis does not know, can be the entry's fault or the
    /// sink's. Such an entry goes to the [dead letter](Self::dead_letter) once the sink delivers
    /// another, or the window ends. If this many fail in a row, the replay stops before the first of
    /// them instead. Default: 5 for HTTP answers and 100 for other errors, plus 2 for each further
    /// entry that [runs at once](Self::concurrency).
    ///
    /// A sink that keeps its checkpoint cannot go back, so there such a failure counts as the entry's.
    pub fn outage_after(mut self, failures: usize) -> Self {
        self.outage_after = Some(failures);
        self
    }

    /// Calls `observe` once the window is frozen, before any effect, and then as the replay moves on.
    pub fn on_progress(mut self, observe: impl FnMut(&Summary) + Send + 'static) -> Self {
        self.on_progress = Box::new(observe);
        self
    }

    /// When `signal` completes, finishes the entries in progress, saves the checkpoint and ends. See
    /// [`stop_grace`](Self::stop_grace) for a sink that does not answer.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), Box<dyn std::error::Error>> {
    /// let a_minute = tokio::time::sleep(std::time::Duration::from_secs(60));
    /// let replay = client.replay("verdis-demo:orders", ..).job("copy").stop_on(a_minute);
    /// let summary = replay.run(client.stream_sink("verdis-demo:copy")).await?;
    /// println!("finished: {}", summary.is_finished());
    /// # Ok(()) }
    /// ```
    pub fn stop_on(mut self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        self.stop = signal.boxed().shared();
        self
    }

    /// How long after a [stop](Self::stop_on) to wait for a sink or server that does not answer. The
    /// replay then ends with [`Cause::Cancelled`] and its summary. Default: 5 s.
    ///
    /// A sink that blocks the task, as SQLite and a plain closure do, is always waited for.
    pub fn stop_grace(mut self, grace: Duration) -> Self {
        self.stop_grace = grace;
        self
    }

    /// Hands the window's entries to `sink`, in order.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), Box<dyn std::error::Error>> {
    /// use verdis::replay::sink::JsonFile;
    ///
    /// match client.replay("verdis-demo:orders", ..).run(JsonFile::new("orders.jsonl")).await {
    ///     Ok(summary) => println!("wrote {} entries", summary.delivered()),
    ///     Err(early) => println!("{early}; came to {:?}", early.summary().map(|done| done.position())),
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// Dropping the future is like a crash: the job resumes from its last checkpoint, with the sink's
    /// guarantee.
    ///
    /// # Errors
    /// If it cannot start, meets a gap or a failing entry, or cannot reach the server within the
    /// client's retry budget.
    pub async fn run(mut self, mut sink: impl Sink) -> Result<Summary, Incomplete> {
        self.start_grace_at_stop();
        let abandon = self.abandon.clone();
        let feeder = tokio::select! {
            biased;
            feeder = self.start(&mut sink) => feeder?,
            () = abandon => return Err(Error::from(Cause::Cancelled).into()),
        };
        feeder.run(&mut sink).await
    }

    /// [`run`](Self::run) with a closure as its sink, which gets each entry at least once.
    ///
    /// # Errors
    /// As [`run`](Self::run).
    pub async fn for_each(
        self,
        handle: impl FnMut(&Entry) -> Result<(), SinkError> + Send,
    ) -> Result<Summary, Incomplete> {
        self.run(InTurn::new(handle)).await
    }

    pub(super) fn identity(&self, target: Option<&[u8]>) -> Identity {
        let fields = self.rule.fields.iter().map(Vec::as_slice);
        let source = self.rule.source.as_deref().or(self.selection.only()).unwrap_or_default();
        let streams = self.selection.identity();
        Identity {
            key: if self.file.is_some() {
                digest([&b"file"[..], streams.as_bytes()])
            } else {
                streams
            },
            window: self.window.identity(),
            filter: self.filter.identity(),
            keys: digest([source].into_iter().chain(fields)),
            target: target.map(|target| digest([target])).unwrap_or_default(),
        }
    }

    pub(super) fn moves_its_end(&self) -> bool {
        self.catches_up || self.follows
    }

    pub(super) fn start_grace_at_stop(&mut self) {
        let grace = self.stop_grace;
        self.abandon = self.stop.clone().then(move |()| tokio::time::sleep(grace)).boxed().shared();
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stop.clone().now_or_never().is_some()
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay")
            .field("job", &self.job)
            .field("window", &self.window)
            .finish_non_exhaustive()
    }
}
