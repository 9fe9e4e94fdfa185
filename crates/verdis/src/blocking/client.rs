//! The blocking client. Each method calls the async one of the same name.

use redis::IntoConnectionInfo;

use super::runtime::Runtime;
use super::{Consume, Once, Replay, Transaction};
use crate::doctor::Finding;
use crate::replay::sink::Commands;
use crate::replay::{Entry, SinkError, Window};
use crate::template::CommandTemplate;
use crate::{
    AuditRecord, Batch, ClientBuilder, Error, Operation, Receipt, ReceiptId, Report, Stats,
};

/// The blocking form of [`verdis::Client`](crate::Client). Clones are cheap, share their connections,
/// and can be used from many threads.
#[derive(Clone, Debug)]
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

/// Defines methods that call their async namesake, and return `$result` of the client and what that gave.
macro_rules! forward {
    (|$client:pat_param, $given:ident| $result:expr;
     $($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[doc = concat!("See [the async `", stringify!($name), "`](crate::Client::", stringify!($name), ").")]
        $(#[$attribute])*
        pub fn $name(&self, $($argument: $type),*) -> $output {
            let ($client, $given) = (self, self.inner.$name($($argument),*));
            $result
        }
    )*};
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

    /// As [`run`](Self::run), until `should_stop` says so. It is asked about every 20 ms. See
    /// [`Running::stop_on`](crate::Running::stop_on).
    pub fn run_until(&self, batch: impl Into<Batch>, should_stop: impl FnMut() -> bool) -> Report {
        self.runtime.wait(self.inner.run(batch).stop_on(super::until(should_stop)))
    }

    /// Gives the keys that match `pattern`. See [the async `scan_masters`](crate::Client::scan_masters).
    pub fn scan_masters<P: AsRef<[u8]>>(
        &self,
        pattern: P,
    ) -> impl Iterator<Item = Result<Vec<u8>, Error>> + use<P> {
        let (mut scan, runtime) = (self.inner.scan_masters(pattern), self.runtime);
        std::iter::from_fn(move || runtime.wait(scan.next()))
    }

    forward! { |client, future| client.runtime.wait(future);
        fn run(batch: impl Into<Batch>) -> Report;
        fn run_on_masters(batch: impl Into<Batch>) -> Result<Vec<(String, Report)>, Error>;
        fn check(batch: &Batch) -> Result<(), Error>;
        fn doctor() -> Result<Vec<Finding>, Error>;
        fn receipt(id: impl Into<ReceiptId>) -> Result<Option<Receipt>, Error>;
        fn receipts(ids: impl IntoIterator<Item = impl Into<ReceiptId>>) -> Result<Vec<Option<Receipt>>, Error>;
        fn void(operation: Operation<'_>) -> Result<Report, Error>;
        fn void_id(id: impl Into<ReceiptId>) -> Result<Receipt, Error>;
        fn audit_trail(key: impl AsRef<[u8]>) -> Result<Vec<AuditRecord>, Error>;
    }

    forward! { |client, inner| Once { inner, runtime: client.runtime };
        fn once(id: impl AsRef<str>) -> Once;
    }

    forward! { |client, inner| BatchStream { inner, runtime: client.runtime };
        #[must_use]
        fn stream() -> BatchStream;
    }

    forward! { |client, inner| Transaction { inner, runtime: client.runtime };
        fn transaction(keys: impl IntoIterator<Item: AsRef<[u8]>>) -> Transaction;
    }

    forward! { |client, inner| Replay { inner, runtime: client.runtime };
        fn replay(key: impl AsRef<[u8]>, window: impl Into<Window>) -> Replay;
        fn replay_streams(keys: impl IntoIterator<Item: AsRef<[u8]>>, window: impl Into<Window>) -> Replay;
        fn replay_matching(pattern: impl AsRef<[u8]>, window: impl Into<Window>) -> Replay;
        fn replay_file(path: impl Into<std::path::PathBuf>, window: impl Into<Window>) -> Replay;
    }

    forward! { |client, inner| Consume { inner, runtime: client.runtime };
        fn consume(keys: impl IntoIterator<Item: AsRef<[u8]>>, group: impl Into<String>) -> Consume;
    }

    forward! { |_, same| same;
        #[must_use]
        fn stats() -> Stats;
        #[must_use]
        fn stream_sink(key: impl AsRef<[u8]>) -> Commands;
        #[must_use]
        fn template_sink(templates: impl IntoIterator<Item = CommandTemplate>) -> Commands;
        fn commands_sink(
            slot_key: impl AsRef<[u8]>,
            build: impl FnMut(&Entry, &mut Batch) -> Result<(), SinkError> + Send + 'static
        ) -> Commands;
    }
}

/// The blocking form of [`verdis::BatchStream`](crate::BatchStream). As an iterator, it yields the
/// reports of the batches that are still unreported, oldest first.
#[derive(Debug)]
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
