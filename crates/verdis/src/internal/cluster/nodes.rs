//! What all clients of a Cluster share: its slot map, and which masters are down.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use crate::Error;
use crate::connection::{Login, RawConnection, Renewable, Request, Settings, lock};
use crate::internal::upstream::connect_to;
use crate::internal::{Link, Setup};
use crate::resp::Arguments;
use crate::session::UNSERVED;
use crate::topology::{Node, Routes, Topology};

/// A master that is down is tried this often.
const PROBE_EVERY: Duration = Duration::from_millis(100);
/// After this long, a master without a replica is no longer worth holding up other commands for.
const GIVEN_UP_AFTER: Duration = Duration::from_secs(3);

pub(in crate::internal) struct Nodes {
    /// Clients start with its login.
    settings: Arc<Settings>,
    /// It finds the nodes. If those settings have no login, it `borrows` that of the latest client.
    pub(super) topology: Arc<Topology>,
    borrows: bool,
    /// By address, whether each has been given up.
    down: Mutex<HashMap<String, bool>>,
    /// Its owner takes all that has no keys. So PUBLISH counts the subscribers of all clients.
    pub(in crate::internal) home_slot: Arc<AtomicU16>,
}

impl Nodes {
    pub(in crate::internal) fn new(own: &Arc<Topology>) -> Arc<Self> {
        let borrows = matches!(own.settings.login.get(), Login::Fixed(words) if words.is_empty());
        let topology = if borrows { own.with_own_login() } else { own.clone() };
        let (settings, down, home_slot) = (own.settings.clone(), Mutex::default(), Arc::default());
        Arc::new(Self { settings, topology, borrows, down, home_slot })
    }

    /// A node has accepted this client's login.
    pub(in crate::internal) fn borrow_login(&self, setup: &Setup) {
        if let Some(login) = setup.login().filter(|_| self.borrows) {
            let words = Arguments::new(&login).skip(1).map(String::from_utf8_lossy);
            let login = Login::Fixed(words.map(String::from).collect());
            self.topology.settings.login.adopt(&Renewable::new(login));
        }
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
    pub(super) fn refresh(&self) {
        let topology = self.topology.clone();
        topology.distrust_routes();
        tokio::spawn(async move { topology.routes().await });
    }

    pub(super) async fn connect(
        self: Arc<Self>,
        node: Arc<Node>,
        setup: Setup,
        proof: Option<Duration>,
    ) -> Result<Link, Error> {
        let link = connect_to(&self.settings, &node, &setup, proof).await;
        match &link {
            Ok(_) => self.borrow_login(&setup),
            Err(error) if error.cause().is_transient() => self.note_down(&node),
            Err(_) => {}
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
        let is_given_up = since.elapsed() >= GIVEN_UP_AFTER && !routes.has_replica(&node);
        if lock(&nodes.down).insert(address.clone(), is_given_up) == Some(false) && is_given_up {
            node.end_links();
        }
        nodes.move_home();
    }
}
