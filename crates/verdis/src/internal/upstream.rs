//! Bare connections to a client's server, for the proxy and Python.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::Link;
use crate::connection::{Address, Purpose, RawConnection, Replicas, Request, Retry, Witness};
use crate::doctor::{Finding, examine_node};
use crate::resp::{Arguments, Reply};
use crate::session::driver::Watchers;
use crate::session::{Rules, Watcher};
use crate::topology::Topology;
use crate::{Cause, Client, Error, Receipts};

/// One server, or the master that Sentinel names. It needs no login of its own.
#[derive(Clone)]
pub struct Upstream(pub(super) Arc<Topology>, Arc<Watchers>);

/// How to make a new connection like one that was lost.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// Whole commands, such as AUTH and CLIENT SETNAME.
    pub commands: Vec<Bytes>,
    /// The database to end up in.
    pub database: i64,
    /// The server must also show that it has not paused its writes.
    pub needs_writes: bool,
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
    /// If the client is set up for a Cluster, or for a database other than 0.
    pub fn of(client: &Client) -> Result<Self, Error> {
        let topology = &client.context.topology;
        // A client that believes it is in database 0 would look for its receipts in the wrong one.
        if let database @ 1.. = topology.default_database() {
            return Err(Error::invalid(format_args!(
                "clients choose their database, as on the server; end their URL in /{database}, and give the proxy none"
            )));
        }
        if topology.may_be_single() {
            Ok(Self(topology.clone(), Arc::default()))
        } else {
            Err(cluster_refusal())
        }
    }

    /// The rules for sessions on this server.
    #[must_use]
    pub fn rules(&self, prefix: String, retry: Retry, allows_at_most_once: bool) -> Rules {
        let fails_over = self.0.first_seed().address().is_none();
        Rules { prefix, retry, fails_over, allows_at_most_once, ..Rules::default() }
    }

    /// Asks the Sentinels, and keeps asking on the current runtime until the last clone is dropped.
    ///
    /// # Errors
    /// If none names a master the first time.
    pub async fn watch_sentinels(&self) -> Result<(), Error> {
        self.0.first_seed().follow().await.map(drop)
    }

    /// The host and port that the Sentinels name now, and whether writes may go. They may not while a
    /// replica is being promoted.
    #[must_use]
    pub fn glance(&self) -> (Option<(String, u16)>, bool) {
        match self.0.first_seed().glance() {
            (Some(Address::Tcp(host, port)), allows_writes) => (Some((host, port)), allows_writes),
            (_, allows_writes) => (None, allows_writes),
        }
    }

    /// What is known of the master's replicas.
    #[must_use]
    pub fn replicas(&self) -> Arc<Replicas> {
        self.0.first_seed().replicas.clone()
    }

    /// Behind Sentinel, it tells whether the master at this host and port is cut off.
    #[must_use]
    pub fn witness(&self, host: String, port: u16) -> Option<Witness> {
        self.0.first_seed().witness(&Address::Tcp(host, port))
    }

    /// The watcher for pops on `link`, or without one on the server's own address. Call it in a runtime.
    #[must_use]
    pub fn watcher(&self, link: Option<&Link>, setup: &Setup) -> Option<Arc<Watcher>> {
        let address = link.map(|link| &link.address).or(self.0.first_seed().address())?;
        Some(self.1.get(&self.0.settings, (address.clone(), setup.login(), setup.database)))
    }

    /// Checks the login, and that the server is of a kind that can be used. Returns false if the server
    /// wants a login and there is none, so that only [`check_as`](Self::check_as) can tell.
    ///
    /// # Errors
    /// If it cannot be reached, refuses the login, or is a Cluster node or a Sentinel.
    pub async fn check(&self) -> Result<bool, Error> {
        let (settings, address) = (&self.0.settings, self.0.first_seed().locate().await?);
        match RawConnection::open(settings, &address, Purpose::database(0)).await {
            Ok((_, greeting)) => check_kind(greeting.is_cluster, greeting.is_sentinel),
            Err(error) if error.code() == Some("NOAUTH") => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// As [`Client::doctor`], in one attempt that leaves no connection open.
    ///
    /// # Errors
    /// If the server cannot be asked.
    pub async fn doctor(&self, receipts: &Receipts) -> Result<Vec<Finding>, Error> {
        examine_node(&self.0, self.0.first_seed(), None, receipts).await
    }

    /// As [`check`](Self::check), with a client's login. Returns false if there was no answer.
    ///
    /// # Errors
    /// If the server is a Cluster node or a Sentinel.
    pub async fn check_as(&self, setup: &Setup) -> Result<bool, Error> {
        let hello = async {
            let mut link = self.connect(setup, None).await?;
            link.ask(&Request::of(["HELLO"]), self.0.settings.timeout).await
        };
        let Some(hello) = hello.await.ok().and_then(|mut replies| replies.pop()) else {
            return Ok(false);
        };
        let mode = Reply::new(&hello).field("mode").and_then(Reply::as_str);
        let is_told = !hello.starts_with(b"-") || hello.starts_with(b"-ERR unknown");
        Ok(check_kind(mode == Some("cluster"), mode == Some("sentinel"))? && is_told)
    }

    /// Connects, logs in and sends `setup`. With `proof`, the server must also show within that time that
    /// it is running commands.
    ///
    /// # Errors
    /// If it cannot be reached, or refuses the login, the protocol or the database.
    pub async fn connect(&self, setup: &Setup, proof: Option<Duration>) -> Result<Link, Error> {
        // A client's own login would replace ours, which may be out of date.
        self.connect_with(setup.login().is_none(), setup, proof).await
    }

    /// As [`connect`](Self::connect), for a client that is about to log in, and so can do without our login.
    ///
    /// # Errors
    /// If it cannot be reached, or refuses the protocol or the database.
    pub async fn connect_to_log_in(
        &self,
        setup: &Setup,
        proof: Option<Duration>,
    ) -> Result<Link, Error> {
        match self.connect(setup, proof).await {
            Err(error) if !error.cause().is_transient() && setup.login().is_none() => {
                self.connect_with(false, setup, proof).await
            }
            result => result,
        }
    }

    /// From now on, new connections use the passwords and certificates of `client`, which must differ
    /// in nothing else. Open connections stay as they are.
    pub fn adopt_credentials(&self, client: &Client) {
        self.0.first_seed().adopt_credentials(client.context.topology.first_seed());
    }

    async fn connect_with(
        &self,
        own_login: bool,
        setup: &Setup,
        proof: Option<Duration>,
    ) -> Result<Link, Error> {
        let (settings, node) = (&self.0.settings, self.0.first_seed());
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
            check_step(
                Arguments::new(command.raw()).get(0).unwrap_or_default(),
                Reply::new(reply),
            )?;
        }
        Ok(link)
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.first_seed().fmt(f)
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

fn check_kind(is_cluster: bool, is_sentinel: bool) -> Result<bool, Error> {
    match (is_cluster, is_sentinel) {
        (true, _) => Err(cluster_refusal()),
        (_, true) => Err(Error::invalid(
            "the server is a Sentinel; give it with --sentinel, and the master's name with --master",
        )),
        _ => Ok(true),
    }
}

fn cluster_refusal() -> Error {
    Error::new(
        Cause::Unsupported,
        "the proxy does not take a Cluster, whose redirects would lead clients around it; use one server or Sentinel",
    )
}
