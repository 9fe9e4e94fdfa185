//! What all clients of a Cluster share: its slot map, and which masters are down.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::Error;
use crate::connection::{Login, RawConnection, Renewable, Request, Settings, lock};
use crate::internal::upstream::connect_to;
use crate::internal::{Link, Setup};
use crate::resp::{Arguments, Reply};
use crate::session::UNSERVED;
use crate::topology::{Node, Routes, Topology};

/// A master that is down is tried this often.
const PROBE_EVERY: Duration = Duration::from_millis(100);
/// After this long, a master without a replica is no longer worth holding up other commands for.
const GIVEN_UP_AFTER: Duration = Duration::from_secs(3);
const MAX_TRIED: usize = 64;

pub(in crate::internal) struct Nodes {
    /// Clients start with its login.
    settings: Arc<Settings>,
    /// It finds the nodes. If those settings have no login, it `may_borrow` one of a client.
    pub(super) topology: Arc<Topology>,
    may_borrow: bool,
    /// The latest logins that have been tried for that.
    tried: Mutex<VecDeque<Bytes>>,
    /// By address, whether each has been given up.
    down: Mutex<HashMap<String, bool>>,
    /// It has just looked for a master that is down.
    is_searching: AtomicBool,
    /// Its owner takes all that has no keys. So PUBLISH counts the subscribers of all clients.
    pub(in crate::internal) home_slot: Arc<AtomicU16>,
}

impl Nodes {
    pub(in crate::internal) fn new(own: &Arc<Topology>) -> Arc<Self> {
        let may_borrow = has_no_login(&own.settings);
        let topology = if may_borrow { own.with_own_login() } else { own.clone() };
        let (tried, down, is_searching, home_slot) = Default::default();
        Arc::new(Self {
            settings: own.settings.clone(),
            topology,
            may_borrow,
            tried,
            down,
            is_searching,
            home_slot,
        })
    }

    /// Finds the nodes with this client's login from now on, if `node` tells it the slots.
    pub(in crate::internal) async fn borrow_login(
        &self,
        node: &Node,
        setup: &Setup,
    ) -> Result<(), Error> {
        let Some(login) = setup.login().filter(|_| self.may_borrow) else { return Ok(()) };
        let setup = Setup { commands: vec![login.clone()], ..Setup::default() };
        let mut link = connect_to(&self.settings, node, &setup, None).await?;
        let replies = link.ask(&Request::of(["CLUSTER", "SLOTS"]), self.settings.timeout).await?;
        Error::check("CLUSTER SLOTS", replies.first().map(|reply| Reply::new(reply)))?;
        let words = Arguments::new(&login).skip(1).map(String::from_utf8_lossy);
        let login = Login::Fixed(words.map(String::from).collect());
        self.topology.settings.login.adopt(&Renewable::new(login));
        Ok(())
    }

    /// A borrowed login can expire, so a newer one takes its place. Where none is needed, none is taken.
    fn is_worth_borrowing(&self, setup: &Setup) -> bool {
        let Some(login) = setup.login().filter(|_| self.may_borrow) else { return false };
        let tried = &mut *lock(&self.tried);
        let is_needed =
            !has_no_login(&self.topology.settings) || self.topology.current_routes().is_none();
        if !is_needed || tried.contains(&login) {
            return false;
        }
        tried.truncate(MAX_TRIED - 1);
        tried.push_front(login);
        true
    }

    /// The last routes that were found. It asks only if there are none.
    pub(in crate::internal) async fn routes(&self) -> Result<Arc<Routes>, Error> {
        match self.topology.known_routes() {
            Some(routes) => Ok(routes),
            None => self.topology.routes().await,
        }
    }

    pub(in crate::internal) fn masters(&self) -> Vec<Arc<Node>> {
        self.topology.known_routes().map(|routes| routes.masters().to_vec()).unwrap_or_default()
    }

    /// Fetches the slot map again, in the background.
    pub(super) fn refresh(&self) -> JoinHandle<()> {
        let topology = self.topology.clone();
        topology.distrust_routes();
        tokio::spawn(async move { _ = topology.routes().await })
    }

    pub(super) async fn connect(
        self: Arc<Self>,
        node: Arc<Node>,
        setup: Setup,
        proof: Option<Duration>,
    ) -> Result<Link, Error> {
        let link = connect_to(&self.settings, &node, &setup, proof).await;
        match &link {
            Ok(_) if self.is_worth_borrowing(&setup) => {
                tokio::spawn(async move { self.borrow_login(&node, &setup).await });
            }
            Err(error) if error.cause().is_transient() => self.note_down(&node),
            _ => {}
        }
        link
    }

    /// The error for commands to a node that is down.
    pub(super) fn refusal(&self, node: &Node) -> Option<String> {
        let down = lock(&self.down);
        let is_given_up = *down.get(&(!down.is_empty()).then(|| node.to_string())?)?;
        Some(match is_given_up {
            true => format!("{UNSERVED}: its master {node} is down, and has no replica"),
            false => format!("TRYAGAIN the master {node} is down"),
        })
    }

    /// Call it when a node says that the Cluster is down. True if waiting for that to end is of no use.
    pub(super) fn lacks_master(self: &Arc<Self>) -> bool {
        if !self.is_searching.swap(true, Relaxed) {
            let nodes = self.clone();
            tokio::spawn(async move {
                for master in nodes.masters() {
                    if !nodes.is_down(&master) && !nodes.answers(&master).await {
                        nodes.note_down(&master);
                    }
                }
                sleep(PROBE_EVERY * 10).await;
                nodes.is_searching.store(false, Relaxed);
            });
        }
        lock(&self.down).values().any(|is_given_up| *is_given_up)
    }

    pub(super) fn is_down(&self, node: &Node) -> bool {
        self.refusal(node).is_some()
    }

    fn note_down(self: &Arc<Self>, node: &Arc<Node>) {
        if !self.is_down(node) {
            lock(&self.down).insert(node.to_string(), false);
            tokio::spawn(wait_for_return(Arc::downgrade(self), node.clone()));
            self.move_home();
        }
    }

    fn move_home(&self) {
        let Some(routes) = self.topology.known_routes() else { return };
        if self.is_down(routes.owner(self.home_slot.load(Relaxed)))
            && let Some(master) = routes.masters().iter().find(|master| !self.is_down(master))
            && let Some(slot) = routes.slots_of(master).next()
        {
            self.home_slot.store(slot, Relaxed);
        }
    }

    /// Any answer will do, since the session knows what to do about LOADING or BUSY.
    async fn answers(&self, node: &Node) -> bool {
        let settings = &self.settings;
        let ping = async {
            let mut connection = RawConnection::dial(settings, &node.locate().await?).await?;
            connection.send(&Request::of(["PING"])).await?;
            connection.frame().await
        };
        matches!(timeout(settings.timeout, ping).await, Ok(Ok(_)))
    }
}

fn has_no_login(settings: &Settings) -> bool {
    matches!(settings.login.get(), Login::Fixed(words) if words.is_empty())
}

/// Ends when the node answers, or is no longer a master.
async fn wait_for_return(nodes: Weak<Nodes>, node: Arc<Node>) {
    let (since, address) = (Instant::now(), node.to_string());
    loop {
        sleep(PROBE_EVERY).await;
        let Some(nodes) = nodes.upgrade() else { return };
        nodes.topology.distrust_routes();
        let routes = nodes.topology.routes().await.ok();
        let Some(routes) = routes.filter(|routes| routes.masters().contains(&node)) else {
            node.end_links();
            lock(&nodes.down).remove(&address);
            return;
        };
        if nodes.answers(&node).await {
            lock(&nodes.down).remove(&address);
            return;
        }
        if routes.is_stale() && since.elapsed() >= GIVEN_UP_AFTER {
            tracing::warn!(
                server = address,
                "this master is down, and no other node answers to say whether it has been replaced"
            );
        }
        let is_given_up = since.elapsed() >= GIVEN_UP_AFTER && !routes.has_replica(&node);
        if lock(&nodes.down).insert(address.clone(), is_given_up) == Some(false) && is_given_up {
            node.end_links();
        }
        nodes.move_home();
    }
}
