//! The blocking front door.

use std::fmt;

use redis::IntoConnectionInfo;

use super::runtime::Runtime;
use super::{Consume, Replay, Transaction};
use crate::replay::sink::Commands;
use crate::replay::{Entry, SinkError, Window};
use crate::template::CommandTemplate;
use crate::{AuditRecord, Batch, ClientBuilder, Error, Operation, Receipt, ReceiptId, Report};

/// The blocking form of [`verdis::Client`](crate::Client). Clones are cheap, share their connections,
/// and can be used from many threads.
#[derive(Clone)]
pub struct Client {
    pub(super) inner: crate::Client,
    pub(super) runtime: Runtime,
}

impl ClientBuilder {
    /// Makes a blocking client and connects it.
    ///
    /// # Errors
    /// As [`connect`](Self::connect).
    pub fn connect_blocking(self) -> Result<Client, Error> {
        let runtime = Runtime::shared()?;
        Ok(Client { inner: runtime.wait(self.connect())?, runtime })
    }

    /// Makes a blocking client that connects when it is first used.
    ///
    /// # Errors
    /// If a setting is invalid.
    pub fn build_blocking(self) -> Result<Client, Error> {
        Ok(Client { inner: self.build()?, runtime: Runtime::shared()? })
    }
}

impl Client {
    /// Connects with default settings.
    ///
    /// # Errors
    /// As [the async `connect`](crate::Client::connect).
    pub fn connect(url: impl IntoConnectionInfo) -> Result<Self, Error> {
        Self::builder(url).connect_blocking()
    }

    /// Starts the settings for a client of `url`. End with [`ClientBuilder::connect_blocking`].
    pub fn builder(url: impl IntoConnectionInfo) -> ClientBuilder {
        crate::Client::builder(url)
    }

    /// Sends a batch, and reports a verdict per operation. See [the async `run`](crate::Client::run).
    pub fn run(&self, batch: impl Into<Batch>) -> Report {
        self.runtime.wait(self.inner.run(batch))
    }

    /// As [`run`](Self::run), until `should_stop` says so. It is asked about every 20 ms. See
    /// [`Running::stop_on`](crate::Running::stop_on).
    pub fn run_until(&self, batch: impl Into<Batch>, should_stop: impl FnMut() -> bool) -> Report {
        self.runtime.wait(self.inner.run(batch).stop_on(super::until(should_stop)))
    }

    /// Has one of redis-rs's commands or pipelines apply once under `id`. See [the async `once`](crate::Client::once).
    pub fn once(&self, id: impl AsRef<str>) -> super::Once {
        super::Once { inner: self.inner.once(id), runtime: self.runtime }
    }

    /// Runs plain commands on every master.
    ///
    /// # Errors
    /// As [the async `run_on_masters`](crate::Client::run_on_masters).
    pub fn run_on_masters(&self, batch: impl Into<Batch>) -> Result<Vec<(String, Report)>, Error> {
        self.runtime.wait(self.inner.run_on_masters(batch))
    }

    /// Gives the keys that match `pattern`. See [the async `scan_masters`](crate::Client::scan_masters).
    pub fn scan_masters<P: AsRef<[u8]>>(
        &self,
        pattern: P,
    ) -> impl Iterator<Item = Result<Vec<u8>, Error>> + use<P> {
        let (mut scan, runtime) = (self.inner.scan_masters(pattern), self.runtime);
        std::iter::from_fn(move || runtime.wait(scan.next()))
    }

    /// Opens a stream for more operations than should be in memory at once.
    #[must_use]
    pub fn stream(&self) -> BatchStream {
        BatchStream { inner: self.inner.stream(), runtime: self.runtime }
    }

    /// What the sessions of this client and its clones have done about faults.
    #[must_use]
    pub fn stats(&self) -> crate::Stats {
        self.inner.stats()
    }

    /// Checks a batch as [`run`](Self::run) would, and sends none of it.
    ///
    /// # Errors
    /// As [the async `check`](crate::Client::check).
    pub fn check(&self, batch: &Batch) -> Result<(), Error> {
        self.runtime.wait(self.inner.check(batch))
    }

    /// Says which guarantees hold on each master, and what to change. It only reads.
    ///
    /// # Errors
    /// As [the async `doctor`](crate::Client::doctor).
    pub fn doctor(&self) -> Result<Vec<crate::doctor::Finding>, Error> {
        self.runtime.wait(self.inner.doctor())
    }

    /// Starts an optimistic transaction that watches `keys`, and any key that it goes on to read.
    pub fn transaction(&self, keys: impl IntoIterator<Item: AsRef<[u8]>>) -> Transaction {
        Transaction { inner: self.inner.transaction(keys), runtime: self.runtime }
    }

    /// Starts a replay of the stream at `key`. `window` is a range of times or ids, or `..` for all.
    pub fn replay(&self, key: impl AsRef<[u8]>, window: impl Into<Window>) -> Replay {
        Replay { inner: self.inner.replay(key, window), runtime: self.runtime }
    }

    /// See [the async `replay_streams`](crate::Client::replay_streams).
    pub fn replay_streams(
        &self,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
        window: impl Into<Window>,
    ) -> Replay {
        Replay { inner: self.inner.replay_streams(keys, window), runtime: self.runtime }
    }

    /// See [the async `replay_matching`](crate::Client::replay_matching).
    pub fn replay_matching(&self, pattern: impl AsRef<[u8]>, window: impl Into<Window>) -> Replay {
        Replay { inner: self.inner.replay_matching(pattern, window), runtime: self.runtime }
    }

    /// See [the async `replay_file`](crate::Client::replay_file).
    pub fn replay_file(
        &self,
        path: impl Into<std::path::PathBuf>,
        window: impl Into<Window>,
    ) -> Replay {
        Replay { inner: self.inner.replay_file(path, window), runtime: self.runtime }
    }

    /// Starts a member of the consumer group `group`, for the streams at `keys`.
    pub fn consume(
        &self,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
        group: impl Into<String>,
    ) -> Consume {
        Consume { inner: self.inner.consume(keys, group), runtime: self.runtime }
    }

    /// See [the async `stream_sink`](crate::Client::stream_sink).
    #[must_use]
    pub fn stream_sink(&self, key: impl AsRef<[u8]>) -> Commands {
        self.inner.stream_sink(key)
    }

    /// See [the async `template_sink`](crate::Client::template_sink).
    #[must_use]
    pub fn template_sink(&self, templates: impl IntoIterator<Item = CommandTemplate>) -> Commands {
        self.inner.template_sink(templates)
    }

    /// See [the async `commands_sink`](crate::Client::commands_sink).
    pub fn commands_sink(
        &self,
        slot_key: impl AsRef<[u8]>,
        build: impl FnMut(&Entry, &mut Batch) -> Result<(), SinkError> + Send + 'static,
    ) -> Commands {
        self.inner.commands_sink(slot_key, build)
    }

    /// Looks up the receipt of an operation id, and runs nothing.
    ///
    /// # Errors
    /// As [the async `receipt`](crate::Client::receipt).
    pub fn receipt(&self, id: impl Into<ReceiptId>) -> Result<Option<Receipt>, Error> {
        self.runtime.wait(self.inner.receipt(id.into()))
    }

    /// Looks up the receipts of many ids at once, in their order.
    ///
    /// # Errors
    /// As [the async `receipt`](crate::Client::receipt).
    pub fn receipts(
        &self,
        ids: impl IntoIterator<Item = impl Into<ReceiptId>>,
    ) -> Result<Vec<Option<Receipt>>, Error> {
        self.runtime.wait(self.inner.receipts(Vec::from_iter(ids.into_iter().map(Into::into))))
    }

    /// Settles an `Unknown` once-operation without running it.
    ///
    /// # Errors
    /// As [the async `void`](crate::Client::void).
    pub fn void(&self, operation: Operation<'_>) -> Result<Report, Error> {
        self.runtime.wait(self.inner.void(operation))
    }

    /// Blocks an id that has no receipt, and returns the receipt that it has afterwards.
    ///
    /// # Errors
    /// As [the async `void_id`](crate::Client::void_id).
    pub fn void_id(&self, id: impl Into<ReceiptId>) -> Result<Receipt, Error> {
        self.runtime.wait(self.inner.void_id(id.into()))
    }

    /// The audit trail of `key`, oldest record first.
    ///
    /// # Errors
    /// As [the async `audit_trail`](crate::Client::audit_trail).
    pub fn audit_trail(&self, key: impl AsRef<[u8]>) -> Result<Vec<AuditRecord>, Error> {
        self.runtime.wait(self.inner.audit_trail(key.as_ref()))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

/// The blocking form of [`verdis::BatchStream`](crate::BatchStream). As an iterator, it yields the
/// reports of the batches that are still unreported, oldest first.
pub struct BatchStream {
    inner: crate::BatchStream,
    runtime: Runtime,
}

impl BatchStream {
    /// Takes a batch. If more than a window of operations is then unreported, it waits for the
    /// oldest batch and returns its report.
    #[must_use = "a report may come back, and must be looked at"]
    pub fn send(&mut self, batch: impl Into<Batch>) -> Option<Report> {
        self.runtime.wait(self.inner.send(batch.into()))
    }

    /// See [the async `stop`](crate::BatchStream::stop).
    pub fn stop(&mut self) {
        self.inner.stop();
    }
}

impl Iterator for BatchStream {
    type Item = Report;

    fn next(&mut self) -> Option<Report> {
        self.runtime.wait(self.inner.next())
    }
}

impl fmt::Debug for BatchStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
