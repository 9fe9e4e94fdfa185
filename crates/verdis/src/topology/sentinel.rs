//! Finds the master through Sentinel, and notices when it is replaced.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{join, join_all};
use futures_util::stream::FuturesUnordered;
use redis::{ConnectionInfo, IntoConnectionInfo};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::first_success;
use super::sentinel_answers::{Answers, Watch};
use super::watching::{OpenConnections, POLL, Poller};
use crate::connection::{Address, Connection, Contact, Request, Settings, Witness, lock};
use crate::resp::Reply;
use crate::verdict::{Cause, Error};

/// Once one Sentinel has answered, the others get this long, in case the first one lags.
const STRAGGLERS: Duration = Duration::from_millis(200);
/// If this process is paused for longer, its writes wait until the Sentinels have been asked again.
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// Sentinel takes at least this long from starting a failover to promoting the replica.
const BUSY_POLL: Duration = Duration::from_millis(100);

/// Tells a client to find its master through Sentinel, and to follow failovers. Pass it to
/// [`ClientBuilder::sentinel`].
///
/// Give the address of every Sentinel. The client asks them all, so one that lags or hangs does no
/// harm.
///
/// ```
/// let sentinel = verdis::Sentinel::new("orders")
///     .address("redis://:sentinel-password@10.0.0.1:26379")
///     .address("redis://:sentinel-password@10.0.0.2:26379");
/// ```
///
/// [`ClientBuilder::sentinel`]: crate::ClientBuilder::sentinel
#[derive(Clone)]
#[must_use]
pub struct Sentinel {
    pub(crate) name: String,
    pub(crate) addresses: Vec<Result<ConnectionInfo, Error>>,
}

impl Sentinel {
    /// Looks for the master that the Sentinels monitor under `master_name`.
    pub fn new(master_name: impl Into<String>) -> Self {
        Self { name: master_name.into(), addresses: Vec::new() }
    }

    /// Adds a Sentinel. Its URL carries the Sentinel's own credentials, and `rediss://` for TLS.
    pub fn address(mut self, url: impl IntoConnectionInfo) -> Self {
        self.addresses.push(crate::connection::parse_url(url));
        self
    }
}

redacted_debug!(Sentinel, name);

/// What the Sentinels last said, for sockets that are no [`Connection`].
#[derive(Clone)]
pub(crate) struct Mastership(watch::Receiver<MasterStatus>);

#[derive(Default)]
struct MasterStatus {
    master: Option<Address>,
    writes_until: Option<Instant>,
}

impl Mastership {
    pub(crate) fn allows_writes(&self, now: std::time::Instant) -> bool {
        self.0.borrow().writes_until.is_none_or(|until| now < until.into_std())
    }

    /// Returns once `address` is not the master.
    pub(crate) async fn replaced(mut self, address: Address) {
        _ = self.0.wait_for(|status| status.master.as_ref() != Some(&address)).await;
    }
}

/// Knows which server is the master, and ends the connections to any other.
pub(super) struct Discovery {
    pub(super) name: String,
    pub(super) sentinels: Vec<Poller>,
    timeout: Duration,
    answers: Mutex<Answers>,
    pub(super) connections: Arc<OpenConnections>,
    status: watch::Sender<MasterStatus>,
    last_glance: Mutex<Option<Instant>>,
}

impl Discovery {
    pub(super) fn new(
        name: String,
        sentinels: Vec<(Address, Settings)>,
        timeout: Duration,
    ) -> Self {
        let answers = Mutex::new(Answers::new(sentinels.len()));
        let poller = |(address, settings)| Poller::new(Arc::new(settings), address);
        let sentinels = sentinels.into_iter().map(poller).collect();
        let (connections, status, last_glance) = Default::default();
        Self { name, sentinels, timeout, answers, connections, status, last_glance }
    }

    /// Asks all the Sentinels at once for the master's address.
    pub(super) async fn master(&self) -> Result<Address, Error> {
        let mut asked: FuturesUnordered<_> =
            (0..self.sentinels.len()).map(|sentinel| self.ask(sentinel)).collect();
        timeout(self.timeout, first_success(&mut asked)).await.map_err(|_| {
            let message = format_args!("no Sentinel named a master within {:?}", self.timeout);
            Error::new(Cause::Timeout, message)
        })??;
        _ = timeout(STRAGGLERS, asked.count()).await;
        lock(&self.answers).master.clone().ok_or_else(|| Cause::Unreachable.into())
    }

    /// The master as the running [`watch`](Self::watch) knows it, so that many sockets cost no more questions.
    pub(super) async fn follow(&self) -> Result<(Address, Mastership), Error> {
        let known = self.status.borrow().master.clone();
        let address = match known {
            Some(address) => address,
            None => self.master().await?,
        };
        Ok((address, Mastership(self.status.subscribe())))
    }

    /// What the running [`watch`](Self::watch) knows now: the master, and whether writes may go.
    pub(super) fn glance(&self) -> (Option<Address>, bool) {
        let now = Instant::now();
        *lock(&self.last_glance) = Some(now);
        let allows_writes = self.status.borrow().writes_until.is_none_or(|until| now < until);
        (lock(&self.answers).fresh_master(now).cloned(), allows_writes)
    }

    pub(super) fn witness(self: &Arc<Self>, master: Address) -> Witness {
        let discovery = Arc::downgrade(self);
        Witness(Arc::new(move |since| match discovery.upgrade() {
            Some(this) => lock(&this.answers).contact(&master, since.into(), Instant::now()),
            None => Contact::OutOfTouch,
        }))
    }

    async fn ask(&self, sentinel: usize) -> Result<(), Error> {
        let (name, poller) = (self.name.as_str(), &self.sentinels[sentinel]);
        // Only the first names the new master while a failover is still going on.
        let mut request = Request::of(["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name]);
        request.push(["SENTINEL", "MASTER", name]);
        let failed = |error: Error| {
            Error::new(error.cause(), format_args!("Sentinel {}: {error}", poller.address))
        };
        let asked = Instant::now();
        let delivery = poller.ask(request).await.map_err(|error| {
            if error.is_connection_refused() || !error.cause().is_transient() {
                lock(&self.answers).watches[sentinel] = Watch::Idle;
            }
            failed(error)
        })?;
        let mut replies = delivery.replies();
        let named = Error::check("the command SENTINEL", replies.next()).map_err(|error| {
            lock(&self.answers).watches[sentinel] = Watch::Idle;
            failed(error)
        })?;
        let state = replies.next();
        let field = |name| state?.field(name)?.as_str();
        let mut parts = named.elements().filter_map(Reply::as_str);
        let mut answers = lock(&self.answers);
        let Some((host, Ok(port))) = parts.next().zip(parts.next().map(str::parse::<u16>)) else {
            answers.forget(sentinel);
            // A name that has worked before is probably being configured again.
            let cause = if answers.master.is_some() { Cause::Unreachable } else { Cause::Invalid };
            return Err(failed(Error::new(
                cause,
                format_args!("it knows no master named {name:?}"),
            )));
        };
        let epoch = field("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0);
        // The state keeps the old master's address until the failover has ended.
        let is_promoting = field("flags")
            .is_some_and(|flags| flags.contains("failover_in_progress"))
            && (field("ip"), field("port")) == (Some(host), Some(&port.to_string()));
        answers.note(
            sentinel,
            poller.address.peer(host, port),
            epoch,
            is_promoting,
            Instant::now(),
        );
        let silence = field("last-ok-ping-reply").and_then(|millis| millis.parse().ok());
        answers.watches[sentinel] = match silence.filter(|_| field("num-slaves") != Some("0")) {
            // During a failover, the state is still that of the old master.
            Some(_) if field("port") != Some(&port.to_string()) || field("ip") != Some(host) => {
                Watch::HeardAt(asked)
            }
            Some(millis) => asked
                .checked_sub(Duration::from_millis(millis))
                .map_or(Watch::Unknown, Watch::HeardAt),
            None => Watch::Idle,
        };
        drop(answers);
        self.review_connections(false);
        Ok(())
    }

    /// Checks that a new connection leads to a master, and from then on ends it if that is replaced.
    pub(super) async fn admit(&self, connection: &Arc<Connection>) -> Result<(), Error> {
        let delivery = connection.ask(Request::of(["ROLE"])).await?;
        let role = delivery.replies().next().and_then(|role| role.elements().next()?.as_str());
        // If the ACL denies ROLE, the handshake has told the role as well.
        if role.map_or(connection.greeting.is_replica, |role| role != "master") {
            let address = &connection.address;
            let message = format!("Sentinel names {address} as the master, but it is a replica");
            return Err(Error::new(Cause::Unreachable, message));
        }
        self.connections.add(connection);
        self.review_connections(true);
        Ok(())
    }

    /// Ends the connections to replaced masters, and holds back writes while a failover begins.
    /// Otherwise `renews` lets writes go on for another [`MAX_PAUSE`].
    fn review_connections(&self, renews: bool) {
        let (answers, now) = (lock(&self.answers), Instant::now());
        self.connections.end_all_but(answers.master.as_ref());
        self.status.send_if_modified(|status| {
            std::mem::replace(&mut status.master, answers.master.clone()) != status.master
        });
        let until = match answers.is_failing_over(now) {
            true => now,
            false if renews => now + MAX_PAUSE,
            false => return,
        };
        // Sockets look at this before they write, so none needs waking.
        self.status.send_if_modified(|status| {
            status.writes_until = Some(until);
            false
        });
        for open in self.connections.all() {
            open.allow_writes_until(until);
        }
    }

    /// Polls each Sentinel for ever. Unlike a subscription, that cannot miss a switch, and it hears
    /// of one before the failover has ended.
    pub(super) async fn watch(self: Arc<Self>) {
        let this = &*self;
        let poll = |sentinel| async move {
            loop {
                let is_busy = !this.status.is_closed()
                    || lock(&this.last_glance).is_some_and(|last| last.elapsed() < MAX_PAUSE)
                    || this.connections.all().iter().any(|open| open.is_busy());
                sleep(if is_busy { BUSY_POLL } else { POLL }).await;
                _ = this.ask(sentinel).await;
            }
        };
        join(join_all((0..this.sentinels.len()).map(poll)), this.keep_allowing_writes()).await;
    }

    /// Writes go on while the Sentinels are down, but not after a pause in which none was asked.
    async fn keep_allowing_writes(&self) {
        loop {
            let before = Instant::now();
            sleep(POLL).await;
            if before.elapsed() > MAX_PAUSE {
                _ = timeout(MAX_PAUSE, self.master()).await;
            }
            self.review_connections(true);
        }
    }
}
