//! Which node serves a key: a standalone server, a Sentinel's master, or one of a Cluster's.

mod ask;
mod cluster_watch;
mod demotion;
mod keys;
mod master_change;
mod node;
mod role;
mod routes;
mod scope;
mod sentinel;
mod sentinel_answers;
mod slot;
mod watching;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::sync::OnceCell;
use tokio::time::Instant;

pub(crate) use ask::Redirect;
pub(crate) use keys::KeyMap;
pub(crate) use node::{Lease, Node};
pub(crate) use role::{is_from_replica, is_unblocked_by_demotion};
pub(crate) use routes::Routes;
pub(crate) use scope::{Merge, Scope};
pub(crate) use sentinel::Mastership;
pub use sentinel::Sentinel;
pub(crate) use slot::{SLOTS, slot_of, stored_key};

use crate::connection::{Address, Budget, Renewable, Request, Retry, Settings, lock};
use crate::verdict::{Cause, CommandTable, Error};

/// The next node is asked if the last has not answered by then.
const STAGGER: Duration = Duration::from_millis(100);

/// A slot map from a node that has missed a failover is used only if no other comes in this time.
const OUTDATED_DELAY: Duration = Duration::from_millis(500);

/// For work that is cheap to fail: a server that refuses three connections in a row is down.
pub(crate) const FEW_ATTEMPTS: u32 = 3;

/// Where a client starts looking for its servers.
#[derive(Clone)]
pub(crate) enum Entrance {
    /// A standalone server, or some nodes of a Cluster.
    Seeds(Vec<Address>),
    /// A master's name, and how to reach each of its Sentinels.
    Sentinels(String, Vec<(Address, Settings)>),
}

pub(crate) struct Topology {
    this: Weak<Self>,
    pub(crate) settings: Arc<Settings>,
    seeds: Vec<Arc<Node>>,
    nodes: Mutex<HashMap<Address, Arc<Node>>>,
    routes: Mutex<Option<Arc<Routes>>>,
    refreshing: tokio::sync::Mutex<Option<(Instant, Error)>>,
    table: OnceCell<Arc<CommandTable>>,
    table_is_denied: AtomicBool,
    pub(crate) configured_retry: Option<Retry>,
    is_sharded: bool,
    /// The highest epoch that a Cluster node has reported since the slot map was last fetched.
    newest_epoch: AtomicU64,
    cluster_watcher: watching::Background,
}

impl Topology {
    pub(crate) fn new(
        settings: Settings,
        entrance: Entrance,
        retry: Option<Retry>,
        is_sharded: bool,
    ) -> Arc<Self> {
        let settings = Arc::new(settings);
        let seeds: Vec<_> = match entrance {
            Entrance::Seeds(addresses) => {
                addresses.into_iter().map(|address| Node::at(settings.clone(), address)).collect()
            }
            Entrance::Sentinels(name, sentinels) => {
                let discovery = sentinel::Discovery::new(name, sentinels, settings.timeout);
                vec![Node::behind_sentinel(settings.clone(), discovery)]
            }
        };
        let nodes = seeds.iter().filter_map(|node| Some((node.address()?.clone(), node.clone())));
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            settings,
            nodes: Mutex::new(nodes.collect()),
            seeds: seeds.clone(),
            routes: Mutex::default(),
            refreshing: tokio::sync::Mutex::default(),
            table: OnceCell::new(),
            table_is_denied: AtomicBool::new(false),
            configured_retry: retry,
            is_sharded,
            newest_epoch: AtomicU64::new(0),
            cluster_watcher: watching::Background::default(),
        })
    }

    /// The same servers, with a login that can change by itself.
    pub(crate) fn with_own_login(&self) -> Arc<Self> {
        let login = Renewable::new(self.settings.login.get());
        let settings = Settings { login, ..Settings::clone(&self.settings) };
        let seeds = self.seeds.iter().filter_map(|seed| seed.address().cloned()).collect();
        Self::new(settings, Entrance::Seeds(seeds), self.configured_retry, self.is_sharded)
    }

    pub(crate) fn default_database(&self) -> i64 {
        self.settings.database
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.is_sharded
    }

    pub(crate) fn seeds(&self) -> &[Arc<Node>] {
        &self.seeds
    }

    pub(crate) fn first_seed(&self) -> &Node {
        &self.seeds[0]
    }

    /// The budget for riding out a fault.
    pub(crate) fn retry(&self) -> Retry {
        let fails_over = lock(&self.routes).as_ref().is_some_and(|routes| routes.fails_over());
        self.configured_retry.unwrap_or(Retry::for_topology(fails_over))
    }

    pub(crate) fn node(&self, address: Address) -> Arc<Node> {
        let mut nodes = lock(&self.nodes);
        let entry = nodes.entry(address);
        entry.or_insert_with_key(|address| Node::at(self.settings.clone(), address.clone())).clone()
    }

    pub(crate) fn addresses(&self) -> Vec<String> {
        let mut addresses: Vec<_> = lock(&self.nodes).keys().map(Address::to_string).collect();
        addresses.sort();
        addresses
    }

    /// The last routes that were found, even if they are stale.
    pub(crate) fn known_routes(&self) -> Option<Arc<Routes>> {
        lock(&self.routes).clone()
    }

    pub(crate) fn current_routes(&self) -> Option<Arc<Routes>> {
        self.known_routes().filter(|routes| !routes.is_stale())
    }

    /// Has the routes fetched again before their next use.
    pub(crate) fn distrust_routes(&self) {
        if let Some(routes) = self.current_routes() {
            routes.mark_stale();
        }
    }

    /// The routes, fetched again if they are stale. If that fails, the stale ones are returned.
    pub(crate) async fn routes(&self) -> Result<Arc<Routes>, Error> {
        match self.current_routes() {
            Some(routes) => Ok(routes),
            None => self.refresh().boxed().await,
        }
    }

    async fn refresh(&self) -> Result<Arc<Routes>, Error> {
        let asked = Instant::now();
        let mut last_failure = self.refreshing.lock().await;
        if let Some(routes) = self.current_routes() {
            return Ok(routes);
        }
        let known = self.known_routes();
        if let Some((_, error)) = last_failure.as_ref().filter(|(failed, _)| *failed > asked) {
            return known.ok_or_else(|| error.clone());
        }
        let found = match &known {
            Some(known) => self.discover(Some(known)).await,
            None => briefly(|| self.discover(None)).await,
        };
        match found {
            Ok(routes) => {
                let routes = lock(&self.routes).insert(Arc::new(routes)).clone();
                if let Some(epoch) = routes.epoch {
                    self.newest_epoch.store(epoch, Ordering::Relaxed);
                    self.cluster_watcher.keep_running(cluster_watch::watch(self.this.clone()));
                }
                Ok(routes)
            }
            Err(error) => known.ok_or(last_failure.insert((Instant::now(), error)).1.clone()),
        }
    }

    async fn discover(&self, known: Option<&Routes>) -> Result<Routes, Error> {
        let mut candidates = known.map(Routes::members).unwrap_or_default();
        fastrand::shuffle(&mut candidates);
        candidates.extend(self.seeds.iter().cloned());
        first_answer(candidates.into_iter().map(|node| self.routes_by(node)).collect()).await
    }

    async fn routes_by(&self, node: Arc<Node>) -> Result<Routes, Error> {
        let connection = node.shared(self.default_database()).await?;
        if connection.greeting.is_sentinel {
            return Err(Error::invalid(format_args!(
                "{node} is a Sentinel; give it with --sentinel, and the master's name with --master (`sentinel` in a program)"
            )));
        }
        let Some(address) = node.address().filter(|_| connection.greeting.is_cluster) else {
            return match self.seeds.len() {
                1 => Ok(Routes::single(node, connection.greeting.version, self.is_sharded)),
                _ => Err(Error::invalid(format_args!(
                    "several addresses were given, but {node} is not a Cluster node"
                ))),
            };
        };
        let mut request = Request::of(["CLUSTER", "INFO"]);
        request.push(["CLUSTER", "SLOTS"]);
        let delivery = connection.ask(request).await?;
        let epoch = match Error::check("CLUSTER INFO", delivery.replies().next()) {
            // Loading can end between the two commands. Without an epoch, the slots may be outdated.
            Err(error) if error.cause().is_transient() => return Err(error),
            info => info.ok().and_then(routes::parse_epoch),
        };
        if epoch.is_some_and(|epoch| epoch < self.newest_epoch.load(Ordering::Relaxed)) {
            tokio::time::sleep(OUTDATED_DELAY).await;
        }
        let slots = Error::check("CLUSTER SLOTS", delivery.replies().nth(1))?;
        Routes::cluster(slots, epoch, connection.greeting.version, |host, port| {
            self.node(address.peer(host, port))
        })
    }

    pub(crate) fn loaded_table(&self) -> Option<Arc<CommandTable>> {
        self.table.get().cloned()
    }

    /// Whether the table is neither loaded nor known to be denied.
    pub(crate) fn is_table_worth_asking_for(&self) -> bool {
        !self.table.initialized() && !self.table_is_denied.load(Ordering::Relaxed)
    }

    pub(crate) async fn table(&self) -> Result<Arc<CommandTable>, Error> {
        let load = || async {
            let delivery = self.ask_any(&Request::of(["COMMAND"])).boxed().await?;
            let message = "the server's answer to COMMAND does not list its commands";
            let table = CommandTable::parse_if_any(delivery.first("COMMAND")?);
            table.map(Arc::new).ok_or_else(|| Error::new(Cause::Denied, message))
        };
        self.table.get_or_try_init(load).await.cloned().inspect_err(|error: &Error| {
            let is_denied = matches!(error.cause(), Cause::Denied | Cause::Unsupported);
            self.table_is_denied.store(is_denied, Ordering::Relaxed);
        })
    }
}

/// Tries a step a few times, but not again after a timeout, so a silent server costs only one.
pub(crate) async fn briefly<T, F: Future<Output = Result<T, Error>>>(
    step: impl Fn() -> F,
) -> Result<T, Error> {
    let mut budget = Budget::start(Retry::new().attempts(FEW_ATTEMPTS));
    loop {
        match step().await {
            Err(error)
                if error.cause().is_transient()
                    && error.cause() != Cause::Timeout
                    && budget.pause().await => {}
            result => return result,
        }
    }
}

/// Starts `attempts` one after another without waiting for silent ones. The first success wins.
async fn first_answer<T>(
    attempts: Vec<impl Future<Output = Result<T, Error>>>,
) -> Result<T, Error> {
    let mut staggered = FuturesUnordered::new();
    for (place, attempt) in (0..).zip(attempts) {
        staggered.push(async move {
            if place > 0 {
                tokio::time::sleep(STAGGER * place).await;
            }
            attempt.await
        });
    }
    first_success(&mut staggered).await
}

/// If all fail, an error that will not pass, such as a wrong password, wins over a dead server's.
async fn first_success<T>(
    attempts: &mut (impl Stream<Item = Result<T, Error>> + Unpin),
) -> Result<T, Error> {
    let mut worst = None;
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Ok(answer) => return Ok(answer),
            Err(error) => {
                worst = worst.filter(|e: &Error| !e.cause().is_transient()).or(Some(error))
            }
        }
    }
    Err(worst.unwrap_or_else(|| Error::invalid("no server address was given")))
}
