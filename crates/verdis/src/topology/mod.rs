//! Which node serves a key: a standalone server, a Sentinel's master, or one of a Cluster's.

mod ask;
mod keys;
mod node;
mod routes;
mod sentinel;
mod slot;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_ok;
use tokio::sync::OnceCell;
use tokio::time::Instant;

pub(crate) use ask::Redirect;
pub(crate) use keys::KeyMap;
pub(crate) use node::{Lease, Node};
pub(crate) use routes::Routes;
pub(crate) use sentinel::Discovery;
pub use sentinel::Sentinel;
pub(crate) use slot::{SLOTS, slot_of, stored_key};

use crate::connection::{Address, Budget, Request, Retry, Settings, lock};
use crate::verdict::{Cause, CommandTable, Error};

/// The next node is asked if the last has not answered by then.
const STAGGER: Duration = Duration::from_millis(100);

/// For work that is cheap to fail: a server that refuses three connections in a row is down.
pub(crate) const FEW_ATTEMPTS: u32 = 3;

pub(crate) struct Topology {
    pub(crate) settings: Arc<Settings>,
    seeds: Vec<Arc<Node>>,
    nodes: Mutex<HashMap<Address, Arc<Node>>>,
    routes: Mutex<Option<Arc<Routes>>>,
    refreshing: tokio::sync::Mutex<Option<(Instant, Error)>>,
    table: OnceCell<Arc<CommandTable>>,
    table_is_denied: AtomicBool,
    retry: Option<Retry>,
}

impl Topology {
    pub(crate) fn new(
        settings: Settings,
        seeds: Vec<Address>,
        sentinel: Option<Discovery>,
        retry: Option<Retry>,
    ) -> Self {
        let mut topology = Self {
            settings: Arc::new(settings),
            seeds: Vec::new(),
            nodes: Mutex::default(),
            routes: Mutex::default(),
            refreshing: tokio::sync::Mutex::default(),
            table: OnceCell::new(),
            table_is_denied: AtomicBool::new(false),
            retry,
        };
        topology.seeds = match sentinel {
            Some(discovery) => vec![Node::behind_sentinel(topology.settings.clone(), discovery)],
            None => seeds.into_iter().map(|address| topology.node(address)).collect(),
        };
        topology
    }

    pub(crate) fn default_database(&self) -> i64 {
        self.settings.login.db()
    }

    /// The budget for riding out a fault. A failover takes longer than a reconnect.
    pub(crate) fn retry(&self) -> Retry {
        let fails_over = lock(&self.routes).as_ref().is_some_and(|routes| routes.fails_over());
        let patient = Retry::new().attempts(1000).deadline(Duration::from_secs(60));
        self.retry.unwrap_or(if fails_over { patient } else { Retry::new() })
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

    pub(crate) fn current_routes(&self) -> Option<Arc<Routes>> {
        lock(&self.routes).clone().filter(|routes| !routes.is_stale())
    }

    /// The routes, found anew if they are stale. Stale ones are still better than none.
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
        let known = lock(&self.routes).clone();
        if let Some((_, error)) = last_failure.as_ref().filter(|(failed, _)| *failed > asked) {
            return known.ok_or_else(|| error.clone());
        }
        let found = match &known {
            Some(known) => self.discover(Some(known)).await,
            None => briefly(|| self.discover(None)).await,
        };
        match found {
            Ok(routes) => Ok(lock(&self.routes).insert(Arc::new(routes)).clone()),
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
                "{node} is a Sentinel; give it as one, with the master's name"
            )));
        }
        let Some(address) = node.address().filter(|_| connection.greeting.is_cluster) else {
            return match self.seeds.len() {
                1 => Ok(Routes::single(node, connection.greeting.version)),
                _ => Err(Error::invalid(format_args!(
                    "several addresses were given, but {node} is not a Cluster node"
                ))),
            };
        };
        let delivery = connection.ask(Request::of(["CLUSTER", "SLOTS"])).await?;
        let slots = Error::check("CLUSTER SLOTS", delivery.replies().next())?;
        Routes::cluster(slots, connection.greeting.version, |host, port| {
            self.node(address.peer(host, port))
        })
    }

    pub(crate) fn loaded_table(&self) -> Option<Arc<CommandTable>> {
        self.table.get().cloned()
    }

    /// Whether those who can do without the table should ask for it.
    pub(crate) fn is_table_worth_asking_for(&self) -> bool {
        !self.table.initialized() && !self.table_is_denied.load(Ordering::Relaxed)
    }

    pub(crate) async fn table(&self) -> Result<Arc<CommandTable>, Error> {
        let load = || async {
            let delivery = self.ask_any(&Request::of(["COMMAND"])).boxed().await?;
            let reply =
                Error::check("COMMAND", delivery.replies().next()).inspect_err(|error| {
                    self.table_is_denied.store(error.cause() == Cause::Denied, Ordering::Relaxed);
                })?;
            Ok(Arc::new(CommandTable::parse(reply)))
        };
        self.table.get_or_try_init(load).await.cloned()
    }
}

/// Tries a step a few times. Silence is not tried again, so that it costs one timeout.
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
    if attempts.is_empty() {
        return Err(Error::invalid("no server address was given"));
    }
    let mut staggered = Vec::new();
    for (place, attempt) in (0..).zip(attempts) {
        staggered.push(Box::pin(async move {
            if place > 0 {
                tokio::time::sleep(STAGGER * place).await;
            }
            attempt.await
        }));
    }
    Ok(select_ok(staggered).await?.0)
}
