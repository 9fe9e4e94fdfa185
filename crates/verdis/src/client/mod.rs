//! The async client.

mod builder;
mod connection_like;
mod watching;

use std::path::PathBuf;
use std::sync::Arc;

pub use builder::ClientBuilder;
pub use connection_like::Once;
use futures_util::{StreamExt, TryStreamExt, stream};
use redis::IntoConnectionInfo;

use crate::batch::{
    Batch, BatchDriver, BatchStream, KeyScan, Operation, Report, Running, Sequence, check_on,
};
use crate::consume::Consume;
use crate::context::Context;
use crate::cursor::CursorStore;
use crate::doctor::Finding;
use crate::receipt::{AuditRecord, IDS_AT_ONCE, Receipt, ReceiptId};
use crate::replay::sink::Commands;
use crate::replay::{Entry, Replay, Selection, SinkError, Window};
use crate::stats::Stats;
use crate::template::CommandTemplate;
use crate::transaction::Transaction;
use crate::verdict::{Error, Redactor};

/// A client for a standalone server, a Sentinel's master or a Cluster. It needs a Tokio runtime.
///
/// Clones are cheap and share their connections. Unless a method says otherwise, dropping its future
/// has no effect on the server.
///
/// It is also a redis-rs connection, so `AsyncCommands`, `query_async`, `Script` and generic code work
/// on it. WATCH, MULTI and SELECT sent that way hold for that handle and for clones made from it
/// afterwards, and not for other handles. So keep one handle from WATCH to EXEC.
///
/// ```no_run
/// # async fn example(url: &str) -> verdis::redis::RedisResult<()> {
/// use verdis::redis::AsyncCommands;
///
/// let mut client = verdis::Client::builder(url).exactly_once(true).connect().await?;
/// let visits: i64 = client.incr("visits", 1).await?; // once, whatever the network does
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client {
    pub(crate) context: Arc<Context>,
    handle: connection_like::HandleState,
}

impl Client {
    /// Connects with default settings. `url` is anything that redis-rs takes, such as
    /// `redis://user:password@host:6379/0`, `rediss://host` or `unix:///run/redis.sock`.
    /// A Cluster is detected from any of its nodes.
    ///
    /// # Errors
    /// If the URL is invalid, the server cannot be reached, or it refuses the login or database.
    pub async fn connect(url: impl IntoConnectionInfo) -> Result<Self, Error> {
        Self::builder(url).connect().await
    }

    /// Starts the settings for a client of `url`.
    pub fn builder(url: impl IntoConnectionInfo) -> ClientBuilder {
        ClientBuilder::new(url)
    }

    /// Sends a [`Batch`], or a redis-rs `Pipeline` or `Cmd`, and reports a verdict per operation.
    ///
    /// If a command must not be sent (see [`Batch::check`]), nothing of the batch is.
    ///
    /// Dropping the future withdraws the commands that have not started to leave. One that has, or
    /// its whole group, is finished and may run. Its log record then says `unknown`.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// let report = client.run(verdis::redis::pipe().incr("visits", 1).lpush("visits", "oops")).await;
    /// for operation in &report {
    ///     println!("{}", operation.verdict()); // confirmed, then failed
    /// }
    /// # Ok(()) }
    /// ```
    pub fn run(&self, batch: impl Into<Batch>) -> Running {
        Running::new(self.context.clone(), batch.into())
    }

    /// Has one of redis-rs's commands or pipelines apply once under `id`, from any process. See [`Queued::once`].
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> verdis::redis::RedisResult<()> {
    /// use verdis::redis::AsyncCommands;
    ///
    /// let balance: i64 = client.once("payment-8841").incr("balance", 25).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// [`Queued::once`]: crate::Queued::once
    pub fn once(&self, id: impl AsRef<str>) -> Once {
        Once { client: self.clone(), id: id.as_ref().into() }
    }

    /// Runs plain commands on every master, such as `SCRIPT LOAD`, `INFO` or `FLUSHDB` on a Cluster.
    /// Gives each master's address and report, ordered by address. Nothing is sent twice.
    ///
    /// For SCAN, whose cursor differs between masters, see [`scan_masters`](Self::scan_masters).
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// for (address, report) in client.run_on_masters(verdis::redis::cmd("DBSIZE")).await? {
    ///     println!("{address} has {} keys", report.decode::<u64>()?);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the batch has groups, ids or blocking commands, or the masters cannot be found.
    pub async fn run_on_masters(
        &self,
        batch: impl Into<Batch>,
    ) -> Result<Vec<(String, Report)>, Error> {
        crate::batch::run_on_masters(&self.context, batch.into()).await
    }

    /// Gives the keys that match `pattern`, from every master in turn. As with SCAN, a key can come
    /// twice, and one that is added or moves between nodes meanwhile can be missed.
    ///
    /// The scan ends after its first error.
    pub fn scan_masters(&self, pattern: impl AsRef<[u8]>) -> KeyScan {
        KeyScan::new(self.context.clone(), pattern.as_ref())
    }

    /// Opens a stream for more operations than should be in memory at once.
    #[must_use]
    pub fn stream(&self) -> BatchStream {
        BatchStream(BatchDriver::new(self.context.clone()))
    }

    /// Checks a batch as [`run`](Self::run) would, and sends none of it. Beyond [`Batch::check`], this
    /// finds commands that cannot be audited, keyless ones and groups across slots on a Cluster, and
    /// durability that the server is too old for.
    ///
    /// # Errors
    /// With [`Error::index`] for a refused command, and without if the server cannot be asked.
    pub async fn check(&self, batch: &Batch) -> Result<(), Error> {
        batch.check()?;
        let topology = &self.context.topology;
        let routes = topology.routes().await?;
        batch.durability.map_or(Ok(()), |durability| durability.check(&routes))?;
        let (is_cluster, is_audited) =
            (routes.is_cluster(), batch.actor_or(self.context.actor.as_ref()).is_some());
        if !is_cluster && !is_audited {
            return Ok(());
        }
        let keys = batch.key_map(topology).await?;
        check_on(batch, &keys, is_cluster, is_audited)?;
        if is_cluster { batch.check_slots(&keys) } else { Ok(()) }
    }

    /// Says which guarantees hold on each master for this client's login, and what to change. It only
    /// reads. Rights that the user lacks leave entries in the server's ACL log.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// for finding in client.doctor().await? {
    ///     assert_ne!(finding.status(), verdis::doctor::Status::Fails, "{finding}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If no master can be asked.
    pub async fn doctor(&self) -> Result<Vec<Finding>, Error> {
        crate::doctor::examine(&self.context).await
    }

    /// Whether the server is part of a Cluster.
    ///
    /// # Errors
    /// If the client is not yet connected, and cannot connect.
    pub async fn is_cluster(&self) -> Result<bool, Error> {
        Ok(self.context.topology.routes().await?.is_cluster())
    }

    /// The `host:port` or socket path of every node that the client knows by now: those it was given,
    /// and once it is connected to a Cluster, all others. Empty behind Sentinel.
    #[must_use]
    pub fn addresses(&self) -> Vec<String> {
        self.context.topology.addresses()
    }

    /// Opens the connection that batches with this [`Batch::database`] use.
    ///
    /// # Errors
    /// With [`Cause::Denied`](crate::Cause::Denied) if the server refuses the SELECT.
    pub async fn check_database(&self, database: i64) -> Result<(), Error> {
        let routes = self.context.topology.routes().await?;
        crate::topology::briefly(|| routes.owner(0).shared(database)).await.map(drop)
    }

    /// Starts an optimistic transaction that watches `keys`, and any key that it goes on to read.
    ///
    /// `keys` are watched before the closure runs, which takes a round trip. A closure that reads only
    /// through its [`Tx`](crate::Tx) can save that by naming none.
    pub fn transaction(&self, keys: impl IntoIterator<Item: AsRef<[u8]>>) -> Transaction {
        Transaction::new(self.context.clone(), keys)
    }

    /// Starts a replay of the stream at `key`. `window` is a range of times or ids, or `..` for all.
    pub fn replay(&self, key: impl AsRef<[u8]>, window: impl Into<Window>) -> Replay {
        Replay::new(self.context.clone(), Selection::One(key.as_ref().to_vec()), window.into())
    }

    /// Starts a replay of several streams, merged in id order under one job. Equal ids come in the
    /// order of their keys. Each entry [names its stream](crate::replay::Entry::stream).
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::replay::Incomplete> {
    /// let replay = client.replay_streams(["verdis-demo:orders", "verdis-demo:refunds"], ..);
    /// replay.for_each(|entry| Ok(println!("{}", entry.to_json()))).await?;
    /// # Ok(()) }
    /// ```
    pub fn replay_streams(
        &self,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
        window: impl Into<Window>,
    ) -> Replay {
        Replay::new(self.context.clone(), Selection::listed(keys), window.into())
    }

    /// As [`replay_streams`](Self::replay_streams), for the streams whose keys match a pattern of SCAN,
    /// on every master. A job that catches up or follows also takes streams that appear later.
    /// Dead-letter streams are left out.
    pub fn replay_matching(&self, pattern: impl AsRef<[u8]>, window: impl Into<Window>) -> Replay {
        Replay::new(self.context.clone(), Selection::matching(pattern.as_ref()), window.into())
    }

    /// Starts a replay of a file's entries, in its order, which reads nothing from the server. It holds
    /// JSON Lines: an export, or [dead letters](crate::replay::Entry::to_dead_letter), which keep their
    /// idempotency keys. An entry that it holds twice is delivered once. For the original keys of an
    /// export that does not name its stream, give the stream's key as the [source](Replay::source).
    pub fn replay_file(&self, path: impl Into<PathBuf>, window: impl Into<Window>) -> Replay {
        crate::replay::builder::reading_file(self.replay_streams([""; 0], window), path)
    }

    /// Starts a member of the consumer group `group`, for the streams at `keys`.
    pub fn consume(
        &self,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
        group: impl Into<String>,
    ) -> Consume {
        let keys = keys.into_iter().map(|key| key.as_ref().to_vec());
        Consume::new(self.context.clone(), keys.collect(), group.into())
    }

    /// A replay's sink that appends each entry's pairs to the stream at `key`, exactly once, under
    /// new ids unless it is told to [keep them](Commands::keep_ids).
    #[must_use]
    pub fn stream_sink(&self, key: impl AsRef<[u8]>) -> Commands {
        Commands::to_stream(self.context.clone(), key.as_ref())
    }

    /// A replay's sink that fills these templates from each entry, and runs them as a group, exactly once.
    ///
    /// A name is a field or a [path](Entry::lookup), and an entry that lacks it fails. `_id`, `_ms`,
    /// `_key`, `_stream` and `_json` are the entry's id, time, idempotency key, stream and line.
    /// On a Cluster, the keys of one entry must share a slot, which can differ from entry to entry.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// let add = "HINCRBY verdis-demo:balance:{{payload.user}} cents {{payload.cents}}".parse()?;
    /// client.replay("verdis-demo:orders", ..).job("balances").run(client.template_sink([add])).await?;
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn template_sink(&self, templates: impl IntoIterator<Item = CommandTemplate>) -> Commands {
        Commands::from_templates(self.context.clone(), templates)
    }

    /// A replay's sink that runs, exactly once, the commands that `build` pushes for each entry. They
    /// have the restrictions of [`Queued::once`](crate::Queued::once). `build` can see an entry again.
    ///
    /// On a Cluster, all their keys must be in the slot of `slot_key`, where the checkpoint lives.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// use verdis::redis::Cmd;
    ///
    /// let sink = client.commands_sink("orders-seen", |_entry, batch| {
    ///     batch.push(Cmd::incr("orders-seen", 1));
    ///     Ok(())
    /// });
    /// # Ok(()) }
    /// ```
    pub fn commands_sink(
        &self,
        slot_key: impl AsRef<[u8]>,
        build: impl FnMut(&Entry, &mut Batch) -> Result<(), SinkError> + Send + 'static,
    ) -> Commands {
        Commands::new(self.context.clone(), slot_key.as_ref(), Box::new(build))
    }

    /// Looks up the receipt of an operation id, and runs nothing.
    ///
    /// `None` does not prove that it never ran: it may still be on its way, or its receipt may be gone.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// if let Some(receipt) = client.receipt("payment-8841").await? {
    ///     println!("{:?}", receipt.state());
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the server cannot be asked, or the receipt is of a newer format.
    pub async fn receipt(&self, id: impl Into<ReceiptId>) -> Result<Option<Receipt>, Error> {
        self.context.receipts.look_up(&self.context.topology, &id.into()).await
    }

    /// As [`receipt`](Self::receipt) for many ids at once, in their order.
    ///
    /// # Errors
    /// As [`receipt`](Self::receipt).
    pub async fn receipts(
        &self,
        ids: impl IntoIterator<Item = impl Into<ReceiptId>>,
    ) -> Result<Vec<Option<Receipt>>, Error> {
        let each: Vec<_> = ids.into_iter().map(|id| self.receipt(id.into())).collect();
        stream::iter(each).buffered(IDS_AT_ONCE).try_collect().await
    }

    /// Settles an `Unknown` once-operation without running it. The new report covers the operation or
    /// its group: with its replies if it ran, or as `NotRun` with its id blocked so that it never
    /// will. It stays `Unknown` if the server cannot be reached or a missing receipt is no proof.
    ///
    /// If the future is dropped, the id may or may not be blocked.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client, report: verdis::Report) -> Result<(), verdis::Error> {
    /// for operation in report.iter().filter(|one| one.verdict() == verdis::Verdict::Unknown) {
    ///     let settled = client.void(operation).await?;
    ///     println!("{settled:?}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the operation is not `Unknown`, or has no `once` id.
    pub async fn void(&self, operation: Operation<'_>) -> Result<Report, Error> {
        Ok(self.run(operation.void_batch()?).await)
    }

    /// Blocks an id that has no receipt, and returns the receipt that it has afterwards.
    ///
    /// [`ReceiptState::Voided`](crate::ReceiptState::Voided) says only that there was none and that
    /// the id is blocked until this one expires. If the future is dropped, it may or may not be.
    ///
    /// # Errors
    /// If the server cannot be asked, or refuses the write.
    pub async fn void_id(&self, id: impl Into<ReceiptId>) -> Result<Receipt, Error> {
        let call = format!("{:016x}", self.context.ids.next());
        self.context.receipts.void(&self.context.topology, &id.into(), &call).await
    }

    /// Starts a sequence of batches that apply exactly once and in order. It writes nothing yet.
    ///
    /// # Errors
    /// If a master cannot be reached.
    pub async fn sequence(&self) -> Result<Sequence, Error> {
        let name = format!("{:016x}", self.context.ids.next());
        CursorStore::starting_now(&self.context, &name).await.map(Sequence::new)
    }

    /// Takes up the sequence of this [`Sequence::ticket`], at its first batch.
    ///
    /// # Errors
    /// If the ticket is damaged or of a newer format.
    pub fn resume_sequence(&self, ticket: &str) -> Result<Sequence, Error> {
        CursorStore::from_ticket(&self.context, ticket).map(Sequence::new)
    }

    /// The audit trail of `key`, oldest record first.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// for record in client.audit_trail("limit").await? {
    ///     println!("{} ran {}", record.actor(), record.command());
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If the server cannot be asked, or a record is of a newer format.
    pub async fn audit_trail(&self, key: impl AsRef<[u8]>) -> Result<Vec<AuditRecord>, Error> {
        self.context.audit.read(&self.context.topology, key.as_ref()).await
    }

    /// What the sessions of this client and its clones have done about faults.
    ///
    /// ```no_run
    /// # fn example(client: verdis::Client) {
    /// println!("{} writes would have doubled", client.stats().saved_writes);
    /// # }
    /// ```
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.context.counters.stats()
    }

    /// Describes commands as this client's log records do, with the server's command table if that is
    /// loaded by now.
    #[must_use]
    pub fn redactor(&self) -> Redactor {
        self.context.redactor()
    }

    /// As [`redactor`](Self::redactor), after trying to load the command table.
    pub async fn load_redactor(&self) -> Redactor {
        if self.context.topology.is_table_worth_asking_for() {
            _ = self.context.topology.table().await;
        }
        self.context.redactor()
    }
}

redacted_debug!(Client);
