//! Finds the master through Sentinel, and notices when it is replaced.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{join, join_all};
use futures_util::stream::FuturesUnordered;
use redis::{ConnectionInfo, IntoConnectionInfo};
use tokio::time::{Instant, sleep, timeout};

use super::first_success;
use super::watching::{OpenConnections, POLL, Probe};
use crate::connection::{Address, Connection, Request, Settings, lock};
use crate::resp::Reply;
use crate::verdict::{Cause, Error};

/// Once one Sentinel has answered, the others get this long, in case the first one lags.
const STRAGGLERS: Duration = Duration::from_millis(200);
/// A Sentinel's last answer still counts this long, so that its silence cannot undo a switch.
const ANSWER_LIFE: Duration = Duration::from_secs(30);
/// If this process is paused for longer, its writes wait until the Sentinels have been asked again.
const MAX_PAUSE: Duration = Duration::from_secs(1);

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

impl fmt::Debug for Sentinel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sentinel").field("name", &self.name).finish_non_exhaustive()
    }
}

/// What one Sentinel last said.
#[derive(Clone)]
struct Answer {
    master: Address,
    /// Each failover raises it. Zero if the Sentinel would not tell.
    epoch: u64,
    heard: Instant,
    /// When this Sentinel last went from naming one master to naming another.
    switched: Option<Instant>,
}

/// The Sentinels' answers, and the master that follows from them. No I/O.
struct Answers {
    by_sentinel: Vec<Option<Answer>>,
    master: Option<Address>,
}

impl Answers {
    fn note(&mut self, sentinel: usize, master: Address, epoch: u64, now: Instant) {
        let last = self.by_sentinel[sentinel].take();
        let switched =
            last.and_then(|last| if last.master == master { last.switched } else { Some(now) });
        self.by_sentinel[sentinel] = Some(Answer { master, epoch, heard: now, switched });
        let recent = self.by_sentinel.iter().flatten().filter(|a| now - a.heard < ANSWER_LIFE);
        let best = recent.max_by_key(|answer| {
            (answer.epoch, answer.switched, Some(&answer.master) == self.master.as_ref())
        });
        self.master = best.map(|answer| answer.master.clone());
    }
}

/// Knows which server is the master, and ends the connections to any other.
pub(super) struct Discovery {
    pub(super) name: String,
    sentinels: Vec<Probe>,
    timeout: Duration,
    answers: Mutex<Answers>,
    connections: OpenConnections,
}

impl Discovery {
    pub(super) fn new(
        name: String,
        sentinels: Vec<(Address, Settings)>,
        timeout: Duration,
    ) -> Self {
        let answers =
            Mutex::new(Answers { by_sentinel: vec![None; sentinels.len()], master: None });
        let probe = |(address, settings)| Probe::new(Arc::new(settings), address);
        let sentinels = sentinels.into_iter().map(probe).collect();
        Self { name, sentinels, timeout, answers, connections: OpenConnections::default() }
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

    async fn ask(&self, sentinel: usize) -> Result<(), Error> {
        let (name, probe) = (self.name.as_str(), &self.sentinels[sentinel]);
        // Only the first names the new master while a failover is still going on.
        let mut request = Request::of(["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name]);
        request.push(["SENTINEL", "MASTER", name]);
        let failed = |error: Error| {
            Error::new(error.cause(), format_args!("Sentinel {}: {error}", probe.address))
        };
        let delivery = probe.ask(request).await.map_err(failed)?;
        let mut replies = delivery.replies();
        let named = Error::check("the command SENTINEL", replies.next()).map_err(failed)?;
        let epoch =
            replies.next().and_then(|state| state.field("config-epoch")?.as_str()?.parse().ok());
        let mut parts = named.elements().filter_map(Reply::as_str);
        let mut answers = lock(&self.answers);
        let Some((host, Ok(port))) = parts.next().zip(parts.next().map(str::parse)) else {
            answers.by_sentinel[sentinel] = None;
            // A name that has worked before is probably being configured again.
            let cause = if answers.master.is_some() { Cause::Unreachable } else { Cause::Invalid };
            return Err(failed(Error::new(
                cause,
                format_args!("it knows no master named {name:?}"),
            )));
        };
        answers.note(sentinel, probe.address.peer(host, port), epoch.unwrap_or(0), Instant::now());
        drop(answers);
        self.end_connections_to_others();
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
        connection.allow_writes_until(Instant::now() + MAX_PAUSE);
        self.connections.add(connection);
        self.end_connections_to_others();
        Ok(())
    }

    fn end_connections_to_others(&self) {
        let master = lock(&self.answers).master.clone();
        let open = self.connections.all();
        let replaced = open.iter().filter(|open| Some(&open.address) != master.as_ref());
        replaced.for_each(|open| open.end_as_replaced());
    }

    /// Polls each Sentinel for ever. Unlike a subscription, that cannot miss a switch, and it hears
    /// of one before the failover has ended.
    pub(super) async fn watch(self: Arc<Self>) {
        let this = &*self;
        let poll = |sentinel| async move {
            loop {
                sleep(POLL).await;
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
            let until = Instant::now() + MAX_PAUSE;
            self.connections.all().iter().for_each(|open| open.allow_writes_until(until));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chosen port after each answer, given as (second, Sentinel, port, epoch).
    fn chosen(steps: &[(u64, usize, u16, u64)]) -> Vec<u16> {
        let (start, mut answers) =
            (Instant::now(), Answers { by_sentinel: vec![None; 2], master: None });
        let step = |&(second, sentinel, port, epoch): &(u64, usize, u16, u64)| {
            let now = start + Duration::from_secs(second);
            answers.note(sentinel, Address::Tcp("host".into(), port), epoch, now);
            let Some(Address::Tcp(_, port)) = answers.master else { panic!("no master") };
            port
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn the_highest_epoch_wins_until_its_sentinel_has_long_been_silent() {
        assert_eq!(
            chosen(&[(0, 0, 1, 0), (0, 1, 2, 1), (9, 0, 1, 0), (40, 0, 1, 0)]),
            [1, 2, 2, 1]
        );
    }

    #[test]
    fn between_equal_epochs_only_a_switch_changes_the_master() {
        assert_eq!(chosen(&[(0, 0, 1, 0), (0, 1, 2, 0), (1, 1, 3, 0), (2, 0, 1, 0)]), [1, 1, 3, 3]);
    }
}
