//! A replay's settings.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::selection::Selection;
use super::{Incomplete, Summary};
use crate::context::Context;
use crate::streams::brief_debug;
use crate::streams::entry::{Entry, EventTime, SinkError, Window, Zone, digest};
use crate::streams::sink::{
    DeadLetterFn, Identity, RunOptions, Sequential, Sink, Store, option_setters,
};
use crate::verdict::{Cause, Error};

/// A replay that has not started yet: its window, filters and other settings. Get it from
/// [`Client::replay`](crate::Client::replay), and end with
/// [`run`](Self::run) or [`for_each`](Self::for_each).
#[must_use = "nothing happens until it is run"]
pub struct Replay {
    pub(super) options: RunOptions,
    pub(super) selection: Selection,
    pub(super) file: Option<PathBuf>,
    pub(super) window: Window,
    pub(super) job: Option<String>,
    pub(super) store: Option<Box<dyn Store>>,
    pub(super) archive: Option<PathBuf>,
    pub(super) catches_up: bool,
    pub(super) follows: bool,
    pub(super) is_dry_run: bool,
    pub(super) dead_letter: Option<DeadLetterFn>,
    pub(super) on_progress: Box<dyn FnMut(&Summary) + Send>,
}

impl Replay {
    pub(crate) fn new(context: Arc<Context>, selection: Selection, window: Window) -> Self {
        Self {
            options: RunOptions::new(context),
            selection,
            file: None,
            window,
            job: None,
            store: None,
            archive: None,
            catches_up: false,
            follows: false,
            is_dry_run: false,
            dead_letter: None,
            on_progress: Box::new(|_| {}),
        }
    }

    option_setters!();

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

    /// Chooses entries by the time in `field`, and not by when they were added. To find those that were
    /// added late or early, it reads `lateness` beyond both ends of the window.
    /// Values are epoch numbers or dates, read in `zone` if they name none.
    pub fn event_time(mut self, field: impl AsRef<[u8]>, lateness: Duration, zone: Zone) -> Self {
        self.options.filter.event_time =
            Some(EventTime { field: field.as_ref().to_vec(), lateness, zone });
        self
    }

    /// Also reads this file, which [`JsonFile`](super::sink::JsonFile) wrote earlier, for entries that
    /// the stream no longer has. An id that is in both is delivered once.
    pub fn archive(mut self, path: impl Into<PathBuf>) -> Self {
        self.archive = Some(path.into());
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

    /// The size that pages aim at. Two are in memory at a time, and with several streams
    /// about a dozen, however many there are. Default: 1 MiB.
    pub fn page_bytes(mut self, bytes: usize) -> Self {
        self.options.page_bytes = bytes.clamp(64 << 10, 1 << 30);
        self
    }

    /// Under concurrency, keeps entries with the same value of `field` in order.
    pub fn order_by(mut self, field: impl AsRef<[u8]>) -> Self {
        self.options.order_by = Some(field.as_ref().to_vec());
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

    /// Calls `observe` once the window is frozen, before any effect, and then as the replay moves on.
    pub fn on_progress(mut self, observe: impl FnMut(&Summary) + Send + 'static) -> Self {
        self.on_progress = Box::new(observe);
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
    pub async fn run(self, mut sink: impl Sink) -> Result<Summary, Incomplete> {
        let end_of_grace = self.options.end_of_grace();
        let running = tokio::select! {
            biased;
            running = self.start(&mut sink, end_of_grace.clone()) => running?,
            () = end_of_grace.clone() => return Err(Error::from(Cause::Cancelled).into()),
        };
        running.run(&mut sink).await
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

    pub(super) fn identity(&self, target: Option<&[u8]>) -> Identity {
        let fields = self.options.rule.fields.iter().map(Vec::as_slice);
        let source =
            self.options.rule.source.as_deref().or(self.selection.only()).unwrap_or_default();
        let streams = self.selection.identity();
        Identity {
            key: if self.file.is_some() {
                digest([&b"file"[..], streams.as_bytes()])
            } else {
                streams
            },
            window: self.window.identity(),
            filter: self.options.filter.identity(),
            keys: digest([source].into_iter().chain(fields)),
            target: target.map(|target| digest([target])).unwrap_or_default(),
        }
    }

    pub(super) fn moves_its_end(&self) -> bool {
        self.catches_up || self.follows
    }
}

/// Has `replay` read a file, and take from it only the lines of its own streams.
pub fn reading_file(replay: Replay, path: impl Into<PathBuf>) -> Replay {
    Replay { file: Some(path.into()), ..replay }
}

/// Leaves `key` out of the streams that match the replay's pattern. That is done already for a
/// [`stream_sink`](crate::Client::stream_sink) of the same client.
pub fn except_stream(mut replay: Replay, key: impl AsRef<[u8]>) -> Replay {
    if let Selection::Matching { except, .. } = &mut replay.selection {
        except.push(key.as_ref().to_vec());
    }
    replay
}

brief_debug!(Replay, this => job: this.job, window: this.window);
