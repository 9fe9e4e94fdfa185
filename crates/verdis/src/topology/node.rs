//! One server's connections: a shared one per database, and a pool to lease from.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::Instant;

use super::briefly;
use super::master_change::MasterChange;
use super::role::RoleHistory;
use super::sentinel::{Discovery, Mastership};
use super::watching::{Background, OpenConnections, Poller};
use crate::connection::{
    Address, Connection, Delivery, Purpose, Replicas, Request, Retry, Settings, Witness, lock,
};
use crate::verdict::{Cause, Error};

const RECONNECT: Retry = Retry::new().backoff(Duration::from_millis(5), Duration::from_millis(500));

enum Endpoint {
    Fixed(Address),
    Sentinel(Arc<Discovery>, Background),
}

/// The failed attempts to connect since the last one that worked.
struct Outage {
    failures: u32,
    last_failed: Instant,
    error: Error,
}

pub(crate) struct Node {
    settings: Arc<Settings>,
    endpoint: Endpoint,
    /// All of them: shared, idle and leased.
    pub(super) connections: Arc<OpenConnections>,
    shared: Mutex<Vec<Arc<Connection>>>,
    sharing: tokio::sync::Mutex<()>,
    idle: Mutex<Vec<Arc<Connection>>>,
    permits: Arc<Semaphore>,
    pub(crate) replicas: Arc<Replicas>,
    outage: Mutex<Option<Outage>>,
    pub(super) role: Mutex<RoleHistory>,
    master_change: Mutex<MasterChange>,
    expects_writes: Once,
    /// A wait has told of a change of master, and nothing has been written since.
    awaits_new_write: AtomicBool,
    links_end: watch::Sender<()>,
}

/// A connection for one user. Unless it is [released](Self::release), dropping it closes the socket.
pub(crate) struct Lease {
    pub(crate) connection: Arc<Connection>,
    node: Arc<Node>,
    _permit: OwnedSemaphorePermit,
}

impl Lease {
    pub(crate) fn node(&self) -> &Node {
        &self.node
    }

    /// Returns the connection to the pool. Nothing may be in flight, watched or queued on it.
    pub(crate) fn release(self) {
        let mut idle = lock(&self.node.idle);
        if idle.len() >= self.node.settings.pool_size {
            idle.remove(0);
        }
        idle.push(self.connection);
    }
}

impl Node {
    pub(super) fn at(settings: Arc<Settings>, address: Address) -> Arc<Self> {
        Self::new(settings, Endpoint::Fixed(address), Arc::default())
    }

    pub(super) fn behind_sentinel(settings: Arc<Settings>, discovery: Discovery) -> Arc<Self> {
        let connections = discovery.connections.clone();
        Self::new(
            settings,
            Endpoint::Sentinel(Arc::new(discovery), Background::default()),
            connections,
        )
    }

    fn new(
        settings: Arc<Settings>,
        endpoint: Endpoint,
        connections: Arc<OpenConnections>,
    ) -> Arc<Self> {
        Arc::new(Self {
            permits: Arc::new(Semaphore::new(settings.pool_size)),
            replicas: Replicas::new(settings.wait_replicas, Duration::MAX),
            settings,
            endpoint,
            connections,
            shared: Mutex::default(),
            sharing: tokio::sync::Mutex::default(),
            idle: Mutex::default(),
            outage: Mutex::default(),
            role: Mutex::default(),
            master_change: Mutex::default(),
            expects_writes: Once::new(),
            awaits_new_write: AtomicBool::new(false),
            links_end: watch::Sender::new(()),
        })
    }

    /// `None` behind Sentinel, where each connection asks anew.
    pub(crate) fn address(&self) -> Option<&Address> {
        match &self.endpoint {
            Endpoint::Fixed(address) => Some(address),
            Endpoint::Sentinel(..) => None,
        }
    }

    pub(crate) async fn locate(&self) -> Result<Address, Error> {
        match &self.endpoint {
            Endpoint::Fixed(address) => Ok(address.clone()),
            Endpoint::Sentinel(discovery, _) => discovery.master().await,
        }
    }

    /// As [`locate`](Self::locate), for a socket that is no [`Connection`] and must follow a failover itself.
    pub(crate) async fn follow(&self) -> Result<(Address, Option<Mastership>), Error> {
        match &self.endpoint {
            Endpoint::Fixed(address) => Ok((address.clone(), None)),
            Endpoint::Sentinel(discovery, watcher) => {
                watcher.keep_running(discovery.clone().watch());
                let (address, mastership) = discovery.follow().await?;
                Ok((address, Some(mastership)))
            }
        }
    }

    /// The master that the Sentinels name now, and whether writes may go. It never waits.
    pub(crate) fn glance(&self) -> (Option<Address>, bool) {
        match &self.endpoint {
            Endpoint::Fixed(_) => (None, true),
            Endpoint::Sentinel(discovery, _) => discovery.glance(),
        }
    }

    /// Behind Sentinel, it tells whether the master at `address` is cut off.
    pub(crate) fn witness(&self, address: &Address) -> Option<Witness> {
        match &self.endpoint {
            Endpoint::Fixed(_) => None,
            Endpoint::Sentinel(discovery, _) => Some(discovery.witness(address.clone())),
        }
    }

    /// From now on, new connections use the credentials of `newer`, also those to the Sentinels.
    pub(crate) fn adopt_credentials(&self, newer: &Self) {
        self.settings.adopt_credentials(&newer.settings);
        if let (Endpoint::Sentinel(own, _), Endpoint::Sentinel(newer, _)) =
            (&self.endpoint, &newer.endpoint)
        {
            for (own, newer) in own.sentinels.iter().zip(&newer.sentinels) {
                own.settings.adopt_credentials(&newer.settings);
            }
        }
    }

    pub(super) fn poller(&self) -> Option<Poller> {
        Some(Poller::new(self.settings.clone(), self.address()?.clone()))
    }

    /// Has the sockets closed that are no [`Connection`].
    pub(crate) fn end_links(&self) {
        self.links_end.send_replace(());
    }

    /// Ends at the next [`end_links`](Self::end_links).
    pub(crate) fn links_end(&self) -> BoxFuture<'static, ()> {
        let mut signal = self.links_end.subscribe();
        async move { _ = signal.changed().await }.boxed()
    }

    /// The shared connection for `database`, if it is open already.
    pub(crate) fn open_shared(&self, database: i64) -> Option<Arc<Connection>> {
        self.find_shared(Purpose::database(database))
    }

    fn find_shared(&self, purpose: Purpose) -> Option<Arc<Connection>> {
        lock(&self.shared).iter().find(|open| open.purpose == purpose && open.is_usable()).cloned()
    }

    pub(crate) async fn shared(&self, database: i64) -> Result<Arc<Connection>, Error> {
        self.shared_for(Purpose::database(database)).await
    }

    pub(crate) async fn shared_for(&self, purpose: Purpose) -> Result<Arc<Connection>, Error> {
        if let Some(connection) = self.find_shared(purpose) {
            return Ok(connection);
        }
        let asked = Instant::now();
        let _turn = self.sharing.lock().await;
        if let Some(connection) = self.find_shared(purpose) {
            return Ok(connection);
        }
        // Callers that waited for an attempt that failed take its error, and do not each try again.
        if let Some(outage) =
            lock(&self.outage).as_ref().filter(|outage| outage.last_failed > asked)
        {
            return Err(outage.error.clone());
        }
        let connection = self.connect(purpose).await?;
        let mut shared = lock(&self.shared);
        shared.retain(|open| open.is_usable());
        shared.push(connection.clone());
        Ok(connection)
    }

    /// Sends a request that is safe to repeat to this node alone, with a few attempts.
    pub(crate) async fn ask(&self, request: &Request) -> Result<Delivery, Error> {
        let database = self.settings.database;
        briefly(|| async { self.shared(database).await?.ask(request.clone()).await }).await
    }

    pub(crate) async fn lease(self: &Arc<Self>, purpose: Purpose) -> Result<Lease, Error> {
        let Settings { pool_size, pool_timeout, .. } = *self.settings;
        let permit = match self.permits.clone().try_acquire_owned() {
            Ok(permit) => Some(permit),
            Err(_) => tokio::time::timeout(pool_timeout, self.permits.clone().acquire_owned())
                .await
                .ok()
                .and_then(Result::ok),
        };
        let Some(permit) = permit else {
            let message =
                format!("all {pool_size} pooled connections stayed in use for {pool_timeout:?}");
            return Err(Error::new(Cause::PoolExhausted, message));
        };
        let reused = {
            let mut idle = lock(&self.idle);
            idle.retain(|open| open.is_usable());
            idle.iter().rposition(|open| open.purpose == purpose).map(|index| idle.remove(index))
        };
        let connection = match reused {
            Some(connection) => connection,
            None => self.connect(purpose).await?,
        };
        Ok(Lease { connection, node: self.clone(), _permit: permit })
    }

    /// Keeps new users off the open connections, after the server turned out to be a replica.
    pub(crate) fn retire_connections(&self) {
        lock(&self.shared).clear();
        lock(&self.idle).clear();
        self.connections.all().iter().for_each(|connection| connection.retire());
    }

    /// The server has answered as a replica, so the next user connects again.
    pub(super) fn leave_replica(&self) {
        let mut role = lock(&self.role);
        if role.refused(std::time::Instant::now()) {
            tracing::warn!("{self} is no longer a master; connecting again");
        }
        drop(role);
        lock(&self.master_change).demoted();
        self.retire_connections();
    }

    pub(crate) fn was_master(&self) -> bool {
        lock(&self.role).was_master
    }

    /// Must come before any write that a WAIT may later be asked about.
    #[inline]
    pub(crate) fn expect_writes(&self) {
        self.expects_writes.call_once(|| lock(&self.master_change).start(&self.connections.all()));
    }

    /// Whether a WAIT that has just been answered covers all that this client has written. After a change
    /// of master it does not, until the caller has written again.
    pub(crate) fn may_trust_wait(&self) -> bool {
        if lock(&self.master_change).take() {
            // A master that is cut off would confirm the new writes too.
            self.retire_connections();
            self.awaits_new_write.store(true, Ordering::Relaxed);
        }
        !self.awaits_new_write()
    }

    #[inline]
    pub(crate) fn awaits_new_write(&self) -> bool {
        self.awaits_new_write.load(Ordering::Relaxed)
    }

    pub(crate) fn note_new_write(&self) {
        self.awaits_new_write.store(false, Ordering::Relaxed);
    }

    async fn connect(&self, purpose: Purpose) -> Result<Arc<Connection>, Error> {
        let not_before = lock(&self.outage)
            .as_ref()
            .map(|outage| outage.last_failed + RECONNECT.pause_after(outage.failures));
        if let Some(not_before) = not_before {
            tokio::time::sleep_until(not_before).await;
        }
        // Boxed, as are other rare paths, to keep callers' futures small and their types shallow.
        let result = self.open(purpose).boxed().await;
        let mut outage = lock(&self.outage);
        let failures = outage.as_ref().map_or(0, |outage| outage.failures).saturating_add(1);
        let error = result.as_ref().err().filter(|error| error.cause().is_transient());
        *outage = error.map(|error| Outage {
            failures,
            last_failed: Instant::now(),
            error: error.clone(),
        });
        result
    }

    async fn open(&self, purpose: Purpose) -> Result<Arc<Connection>, Error> {
        let address = self.locate().await?;
        let replicas = Some((self.replicas.clone(), self.witness(&address)));
        let connection =
            Arc::new(Connection::open(&self.settings, &address, purpose, replicas).await?);
        match &self.endpoint {
            Endpoint::Fixed(_) => self.connections.add(&connection),
            Endpoint::Sentinel(discovery, watcher) => {
                watcher.keep_running(discovery.clone().watch());
                discovery.admit(&connection).await?;
            }
        }
        lock(&self.role).connected(connection.greeting.is_replica);
        lock(&self.master_change).ask(&connection);
        Ok(connection)
    }
}

/// A topology has one node per address.
impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.endpoint {
            Endpoint::Fixed(address) => address.fmt(f),
            Endpoint::Sentinel(discovery, _) => write!(f, "master {}", discovery.name),
        }
    }
}
