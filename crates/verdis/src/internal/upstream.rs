//! Bare connections to a client's server, for the proxy and Python.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;

use super::cluster::Nodes;
use super::{ClusterLink, Conversation, Link, ServerLink};
use crate::connection::{
    Address, Purpose, RawConnection, Replicas, Request, Retry, Settings, Witness,
};
use crate::doctor::{Finding, examine_node};
use crate::resp::{Arguments, Reply};
use crate::session::driver::Watchers;
use crate::session::{Rules, Watcher};
use crate::topology::{Node, Topology};
use crate::{Cause, Client, Error, Receipts};

/// One server, the master that Sentinel names, or a Cluster. It needs no login of its own.
#[derive(Clone)]
pub struct Upstream {
    pub(super) topology: Arc<Topology>,
    watchers: Arc<Watchers>,
    layout: Arc<OnceLock<Layout>>,
    /// Set if it is a Cluster.
    nodes: Arc<OnceLock<Arc<Nodes>>>,
    /// The place of the address that last answered, while the layout is not known.
    seed: Arc<AtomicUsize>,
}

/// How a server keeps its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// All in one place.
    Single,
    /// By slot, behind one address.
    Sharded,
    /// By slot, on several masters.
    Cluster,
}

/// How to make a new connection like one that was lost.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// Whole commands, such as AUTH and CLIENT SETNAME.
    pub commands: Vec<Bytes>,
    /// The database to end up in.
    pub database: i64,
    /// The server must also show that it has not paused its writes.
    pub needs_writes: bool,
    /// Its client is about to log in, and so can do without our login if that is refused.
    pub logs_in: bool,
}

impl Setup {
    /// Its AUTH, which comes first if there is one.
    #[must_use]
    pub fn login(&self) -> Option<Bytes> {
        let is_auth = |name: &[u8]| name.eq_ignore_ascii_case(b"AUTH");
        self.commands
            .first()
            .filter(|first| Arguments::new(first).get(0).is_some_and(is_auth))
            .cloned()
    }
}

impl Upstream {
    /// Uses the address, TLS settings, login and timeout of `client`, which need not be connected.
    ///
    /// # Errors
    /// If the client is set up for a database other than 0.
    pub fn of(client: &Client) -> Result<Self, Error> {
        let topology = &client.context.topology;
        // A client that believes it is in database 0 would look for its receipts in the wrong one.
        if let database @ 1.. = topology.default_database() {
            return Err(Error::invalid(format_args!(
                "clients choose their database, as on the server; end their URL in /{database}, and give the proxy none"
            )));
        }
        let (watchers, layout, nodes, seed) = Default::default();
        Ok(Self { topology: topology.clone(), watchers, layout, nodes, seed })
    }

    /// `None` until a [check](Self::check) has had an answer.
    #[must_use]
    pub fn layout(&self) -> Option<Layout> {
        self.layout.get().copied()
    }

    /// The rules for sessions on this server, as far as its layout is known.
    #[must_use]
    pub fn rules(&self, prefix: String, retry: Retry, allows_at_most_once: bool) -> Rules {
        let is_cluster = self.layout().is_some_and(|layout| layout != Layout::Single);
        Rules {
            prefix,
            retry,
            is_cluster,
            hides_cluster: is_cluster,
            home_slot: self.nodes.get().map(|nodes| nodes.home_slot.clone()).unwrap_or_default(),
            fails_over: self.nodes.get().is_some() || self.node().address().is_none(),
            allows_at_most_once,
            ..Rules::default()
        }
    }

    fn node(&self) -> &Arc<Node> {
        &self.topology.seeds()[self.seed.load(Relaxed)]
    }

    /// A Cluster's masters, or else the one server.
    pub(super) fn masters(&self) -> Vec<Arc<Node>> {
        let masters = self.nodes.get().map(|nodes| nodes.masters());
        masters.filter(|masters| !masters.is_empty()).unwrap_or_else(|| vec![self.node().clone()])
    }

    /// The most connections to the server that one client needs.
    #[must_use]
    pub fn connections_per_client(&self) -> usize {
        self.masters().len()
    }

    /// Asks the Sentinels, and keeps asking on the current runtime until the last clone is dropped.
    ///
    /// # Errors
    /// If none names a master the first time.
    pub async fn watch_sentinels(&self) -> Result<(), Error> {
        self.node().follow().await.map(drop)
    }

    /// The host and port that the Sentinels name now, and whether writes may go. They may not while a
    /// replica is being promoted.
    #[must_use]
    pub fn glance(&self) -> (Option<(String, u16)>, bool) {
        match self.node().glance() {
            (Some(Address::Tcp(host, port)), allows_writes) => (Some((host, port)), allows_writes),
            (_, allows_writes) => (None, allows_writes),
        }
    }

    /// What is known of the master's replicas.
    #[must_use]
    pub fn replicas(&self) -> Arc<Replicas> {
        self.node().replicas.clone()
    }

    /// Behind Sentinel, it tells whether the master at this host and port is cut off.
    #[must_use]
    pub fn witness(&self, host: String, port: u16) -> Option<Witness> {
        self.node().witness(&Address::Tcp(host, port))
    }

    /// The watcher for the pop of a conversation on this link, or without one on the server's own address.
    /// Call it in a runtime.
    #[must_use]
    pub fn watcher(
        &self,
        link: Option<(&ServerLink, &Conversation)>,
        setup: &Setup,
    ) -> Option<Arc<Watcher>> {
        let address = match link {
            Some((ServerLink::One(link), _)) => &link.address,
            Some((ServerLink::Cluster(link), conversation)) => link.address_for(conversation)?,
            None => self.node().address()?,
        };
        let place = (address.clone(), setup.login(), setup.database);
        Some(self.watchers.get(&self.topology.settings, place))
    }

    /// Checks the login, and finds the layout. That stays unknown if the server wants a login and there
    /// is none, so that only [`check_as`](Self::check_as) can tell.
    ///
    /// # Errors
    /// If it cannot be reached, refuses the login, or is a Sentinel.
    pub async fn check(&self) -> Result<(), Error> {
        let greet = |node: Arc<Node>| async move {
            let address = node.locate().await?;
            RawConnection::open(&self.topology.settings, &address, Purpose::database(0)).await
        };
        match self.on_any_seed(greet).await {
            Ok((_, seen)) => self.learn(seen.is_cluster, seen.is_sentinel, &Setup::default()).await,
            Err(error) if error.code() == Some("NOAUTH") => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn on_any_seed<T, F: Future<Output = Result<T, Error>>>(
        &self,
        ask: impl Fn(Arc<Node>) -> F,
    ) -> Result<T, Error> {
        let seeds = self.topology.seeds().len();
        for _ in 1..seeds {
            let seed = self.seed.load(Relaxed);
            match ask(self.node().clone()).await {
                Err(error) if error.cause().is_transient() => {
                    self.seed.store((seed + 1) % seeds, Relaxed);
                }
                result => return result,
            }
        }
        ask(self.node().clone()).await
    }

    async fn learn(&self, is_cluster: bool, is_sentinel: bool, setup: &Setup) -> Result<(), Error> {
        let layout = match (is_cluster, is_sentinel) {
            (_, true) => {
                return Err(Error::invalid(
                    "the server is a Sentinel; give it with --sentinel, and the master's name with --master",
                ));
            }
            (true, _) if self.node().address().is_some() => {
                let nodes = Nodes::new(&self.topology);
                nodes.borrow_login(self.node(), setup).await?;
                nodes.routes().await?;
                self.nodes.get_or_init(|| nodes);
                Layout::Cluster
            }
            _ if self.topology.seeds().len() > 1 => {
                return Err(Error::invalid(format_args!(
                    "several addresses were given, but {self} is not a Cluster node"
                )));
            }
            _ if self.topology.is_sharded() => Layout::Sharded,
            _ => Layout::Single,
        };
        self.layout.get_or_init(|| layout);
        Ok(())
    }

    /// As [`Client::doctor`], in one attempt that leaves no connection open.
    ///
    /// # Errors
    /// If the server cannot be asked.
    pub async fn doctor(&self, receipts: &Receipts) -> Result<Vec<Finding>, Error> {
        let routes = match self.nodes.get() {
            Some(nodes) => Some(nodes.routes().await?),
            None => None,
        };
        let node = routes.as_ref().map_or(self.node(), |routes| routes.owner(0));
        let slot = self.layout().filter(|layout| *layout != Layout::Single).map(|_| 0);
        examine_node(&self.topology, node, slot, receipts).await
    }

    /// As [`check`](Self::check), with a client's login. The layout stays unknown if that is refused.
    ///
    /// # Errors
    /// If the server cannot be reached, is a Sentinel, or does not tell this login its slots.
    pub async fn check_as(&self, setup: &Setup) -> Result<(), Error> {
        let settings = &self.topology.settings;
        let greet = |node: Arc<Node>| async move {
            let mut link = connect_to(settings, &node, setup, None).await?;
            link.ask(&Request::of(["HELLO"]), settings.timeout).await
        };
        let hello = match self.on_any_seed(greet).await {
            Ok(mut replies) => replies.pop().unwrap_or_default(),
            Err(error) if error.cause().is_transient() => return Err(error),
            Err(_) => return Ok(()),
        };
        if !hello.starts_with(b"-") || hello.starts_with(b"-ERR unknown") {
            let mode = Reply::new(&hello).field("mode").and_then(Reply::as_str);
            self.learn(mode == Some("cluster"), mode == Some("sentinel"), setup).await?;
        }
        Ok(())
    }

    /// Connects, logs in and sends `setup`. With `proof`, the server must also show within that time that
    /// it is running commands.
    ///
    /// # Errors
    /// If it cannot be reached, or refuses the login, the protocol or the database.
    pub async fn connect(&self, setup: &Setup, proof: Option<Duration>) -> Result<Link, Error> {
        connect_to(&self.topology.settings, self.node(), setup, proof).await
    }

    /// As [`connect`](Self::connect). A Cluster's nodes are connected to as they are needed, and writes
    /// wait for `cut_off_for` on one that may be cut off.
    ///
    /// # Errors
    /// The same, or if no node tells the slots.
    pub async fn open(
        &self,
        setup: &Setup,
        proof: Option<Duration>,
        cut_off_for: Duration,
    ) -> Result<ServerLink, Error> {
        let Some(nodes) = self.nodes.get() else {
            return Ok(ServerLink::One(self.connect(setup, proof).await?.into()));
        };
        let link = ClusterLink::new(nodes.clone(), nodes.routes().await?, cut_off_for);
        Ok(ServerLink::Cluster(link.into()))
    }

    /// From now on, new connections use the passwords and certificates of `client`, which must differ
    /// in nothing else. Open connections stay as they are.
    pub fn adopt_credentials(&self, client: &Client) {
        self.topology.first_seed().adopt_credentials(client.context.topology.first_seed());
    }
}

pub(super) async fn connect_to(
    settings: &Settings,
    node: &Node,
    setup: &Setup,
    proof: Option<Duration>,
) -> Result<Link, Error> {
    // A client's own login would replace ours, which may be out of date.
    let own_login = setup.login().is_none();
    match connect_with(settings, node, own_login, setup, proof).await {
        Err(error) if !error.cause().is_transient() && own_login && setup.logs_in => {
            connect_with(settings, node, false, setup, proof).await
        }
        result => result,
    }
}

async fn connect_with(
    settings: &Settings,
    node: &Node,
    own_login: bool,
    setup: &Setup,
    proof: Option<Duration>,
) -> Result<Link, Error> {
    let (address, mastership) = node.follow().await?;
    let mut request = Request::default();
    let login = settings.login_arguments().await?;
    if own_login && !login.is_empty() {
        request.push([&["AUTH".to_owned()], &login[..]].concat());
    }
    setup.commands.iter().for_each(|command| request.push_encoded(command, 1));
    if setup.database != 0 {
        request.push(["SELECT", &setup.database.to_string()]);
    }
    if mastership.is_some() {
        request.push(["ROLE"]);
    } else if proof.is_some() {
        request.push(["PING"]);
    }
    if setup.needs_writes {
        // CLIENT PAUSE WRITE holds up any script, also one that writes nothing.
        request.push(["EVAL", "return 1", "0"]);
    }
    let socket = RawConnection::dial(settings, &address).await?.socket;
    let witness = node.witness(&address);
    let mut link = Link::new(socket, settings.max_reply_bytes, address, mastership);
    link.witness = witness;
    let replies = link.ask(&request, proof.unwrap_or(settings.timeout)).await?;
    for (command, reply) in crate::resp::Frames::new(&request.wire).zip(&replies) {
        check_step(Arguments::new(command.raw()).get(0).unwrap_or_default(), Reply::new(reply))?;
    }
    Ok(link)
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node().fmt(f)
    }
}

/// Only a refused login, protocol or database would change what later commands do.
fn check_step(name: &[u8], reply: Reply<'_>) -> Result<(), Error> {
    let name = String::from_utf8_lossy(name).to_ascii_uppercase();
    if reply.as_error().is_some_and(|line| line.starts_with(b"ERR max number of clients")) {
        return Err(Error::new(Cause::Unreachable, "the server has too many clients"));
    }
    match Error::check(&name, Some(reply)) {
        Ok(role) if name == "ROLE" => match role.elements().next().and_then(Reply::as_str) {
            Some("slave" | "replica") => {
                Err(Error::new(Cause::Unreachable, "Sentinel names a replica as the master"))
            }
            _ => Ok(()),
        },
        Err(error)
            if error.cause().is_transient() || matches!(&*name, "AUTH" | "HELLO" | "SELECT") =>
        {
            Err(error)
        }
        Err(error) if !matches!(&*name, "ROLE" | "PING" | "EVAL") => {
            Ok(tracing::warn!("a client's setting could not be restored: {error}"))
        }
        _ => Ok(()),
    }
}
