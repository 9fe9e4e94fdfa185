//! A proxy that injects faults under any Redis client, and catches the writes that it doubles or loses.
//!
//! ```no_run
//! # async fn example(url: &str) -> Result<(), verdis::Error> {
//! use verdis::drill::{Drill, Fault};
//!
//! let upstream = verdis::Client::connect(url).await?;
//! let drill = Drill::start(&upstream).await?;
//! drill.inject(Fault::lose_reply("INCR"));
//!
//! // Point the code under test at `drill.url()`, and run it.
//!
//! drill.settle().await;
//! assert_eq!(drill.fired(), 1);
//! assert!(drill.findings().is_empty());
//! # Ok(()) }
//! ```

mod analysis;
pub(crate) mod census;
pub(crate) mod comparison;
mod effect;
mod fault;
mod finding;
mod log;
mod losses;
mod relay;
mod request;
mod tap;

use std::collections::{BTreeSet, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use fault::Fault;
pub use finding::{Certainty, Event, Finding, FindingKind};
use futures_util::FutureExt;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use self::fault::Armed;
use self::log::Log;
use crate::Client;
use crate::connection::lock;
use crate::verdict::{Cause, CommandTable, Error};

/// What all of a drill's connections share.
struct DrillShared {
    upstream: Client,
    table: Option<Arc<CommandTable>>,
    state: Mutex<DrillState>,
    /// Each connection that a fault has hit holds a receiver of this until it is over.
    disturbed: watch::Sender<()>,
    /// Each connection holds a receiver of this.
    clients: watch::Sender<()>,
    releases: watch::Sender<()>,
}

#[derive(Default)]
struct DrillState {
    faults: Vec<Armed>,
    log: Log,
    /// The addresses that the drill has connected from, as the server shows them.
    sources: HashSet<String>,
    /// Those of the libraries that Verdis can stand in for that clients have named.
    libraries: BTreeSet<&'static str>,
}

/// A proxy that breaks connections on purpose, to test how a client copes. The [module](self) has
/// an example.
///
/// Dropping it closes its port and all its connections.
///
/// It passes RESP2, RESP3, pub/sub and inline commands through unchanged. It keeps digests of the
/// last 500,000 commands, and no values.
pub struct Drill {
    shared: Arc<DrillShared>,
    address: SocketAddr,
    listener: JoinHandle<()>,
}

impl Drill {
    /// Starts a proxy to the server of `upstream`, on a free loopback port.
    ///
    /// # Errors
    /// If the server cannot be reached, or is a Cluster, whose redirects would lead around the proxy.
    pub async fn start(upstream: &Client) -> Result<Self, Error> {
        Self::start_on(upstream, (Ipv4Addr::LOCALHOST, 0).into()).await
    }

    /// As [`start`](Self::start), on this address. Clients speak plain TCP to it and log in for
    /// themselves; only the way to the server uses the TLS settings of `upstream`.
    ///
    /// # Errors
    /// As [`start`](Self::start), and if the address is in use.
    pub async fn start_on(upstream: &Client, address: SocketAddr) -> Result<Self, Error> {
        if !upstream.context.topology.routes().await?.has_one_address() {
            return Err(Error::new(
                Cause::Unsupported,
                "the server is a Cluster node, whose redirects would lead clients around the proxy; drill against a standalone server",
            ));
        }
        let cannot_listen =
            |error| Error::invalid(format_args!("cannot listen on {address}: {error}"));
        let listener = TcpListener::bind(address).await.map_err(cannot_listen)?;
        let shared = Arc::new(DrillShared {
            table: upstream.context.topology.table().await.ok(),
            upstream: upstream.clone(),
            state: Mutex::default(),
            disturbed: watch::Sender::default(),
            clients: watch::Sender::default(),
            releases: watch::Sender::default(),
        });
        Ok(Self {
            address: listener.local_addr().map_err(cannot_listen)?,
            listener: tokio::spawn(accept(listener, shared.clone())),
            shared,
        })
    }

    /// Where it listens.
    #[must_use]
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// `redis://` and that address.
    #[must_use]
    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    /// Arms a fault. It counts commands and bytes from now on, over all connections.
    ///
    /// ```no_run
    /// # fn example(drill: &verdis::drill::Drill) {
    /// use verdis::drill::Fault;
    ///
    /// // Let two INCRs through, and lose the reply to the third.
    /// drill.inject(Fault::lose_reply("INCR").after(2));
    /// # }
    /// ```
    pub fn inject(&self, fault: Fault) {
        lock(&self.shared.state).faults.push(Armed::new(fault));
    }

    /// Disarms every fault that is still waiting.
    pub fn disarm(&self) {
        lock(&self.shared.state).faults.clear();
    }

    /// How often faults have fired. Assert on it: a test whose fault never fired has shown nothing.
    #[must_use]
    pub fn fired(&self) -> u64 {
        lock(&self.shared.state).log.fired
    }

    /// The armed faults that have not fired once.
    #[must_use]
    pub fn unfired(&self) -> Vec<Fault> {
        lock(&self.shared.state).faults.iter().filter_map(Armed::unfired).collect()
    }

    /// Delivers the requests that [`Fault::hold`] or [`Fault::delay`] is holding back.
    pub fn release(&self) {
        self.shared.releases.send_replace(());
    }

    /// Waits until every connection that a fault hit is over, and the server has answered what was
    /// sent on it. A held request must be [released](Self::release), and a stalled client must leave.
    pub async fn settle(&self) {
        self.shared.disturbed.closed().await;
    }

    /// Says that the code under test has reported the faults so far to its caller. What they cost is then
    /// no silent loss, and [`findings`](Self::findings) leaves it out.
    pub fn accept_losses(&self) {
        lock(&self.shared.state).log.accept_losses();
    }

    /// The unsafe retries and the losses seen so far. Ask once the code under test has finished, since
    /// a write that it has yet to send again counts as lost.
    #[must_use]
    pub fn findings(&self) -> Vec<Finding> {
        lock(&self.shared.state).log.findings()
    }

    /// The first 50 faults, and what each client did next, in order of time.
    #[must_use]
    pub fn timeline(&self) -> Vec<Event> {
        lock(&self.shared.state).log.timeline()
    }
}

async fn accept(listener: TcpListener, shared: Arc<DrillShared>) {
    let mut relays = JoinSet::new();
    for number in 1.. {
        match listener.accept().await {
            Ok((client, _)) => {
                let connected = shared.clients.subscribe();
                relays.spawn(relay::run(shared.clone(), client, number).map(|()| drop(connected)));
            }
            // Out of file descriptors, most likely; relays that end will free some.
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
        while relays.try_join_next().is_some() {}
    }
}

impl Drop for Drill {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

redacted_debug!(Drill, address);
