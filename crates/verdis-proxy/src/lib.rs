//! A proxy that carries each of its clients through a session, so that their writes apply once.
//!
//! | File | Job |
//! |---|---|
//! | `requests` | cuts a client's bytes into commands |
//! | `client_state` | decides what is read, sent, answered and closed, without I/O |
//! | `resend_risk` | guesses what a client would send again after a closed connection |
//! | `jams` | holds back a retry while its first attempt is too long to be read to its end |
//! | `doctor` | warns of what keeps sessions from working on the server |
//! | `health` | follows whether the masters answer |
//! | `handover` | passes the listening address to a newer proxy |
//! | `task` | moves one client's bytes |
//! | `put_backs` | returns the elements that were popped for clients who have gone |
//! | `shared_calls` | moves the bytes of the calls that hold many clients' writes |
//!
//! **This crate promises no stable API.** Programs should depend on `verdis`.
#![expect(missing_docs, reason = "the API is not stable, so only what needs explaining has docs")]

mod client_state;
mod counters;
mod doctor;
mod error_counts;
#[cfg(unix)]
mod handover;
mod health;
mod jams;
mod listener;
mod put_backs;
mod requests;
mod resend_risk;
mod shared_calls;
mod task;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
pub use listener::{ListenAddress, Listener, Socket};
pub use requests::Requests;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::Instrument;
use verdis::internal::{
    self, Abandoned, Conversation, Layout, Rules, ServerLink, Setup, Stop, Upstream, is_transient,
};
use verdis::{Cause, Client, Error, Receipts, Retry};

pub use self::counters::Counters;
pub use self::error_counts::ErrorCounts;
pub use self::health::{Health, Master};
use self::jams::Jams;

/// After a handover, a client that has only just connected gets this long before the drain begins.
const NEWCOMERS: Duration = Duration::from_secs(1);

/// Where the proxy listens, and what it allows.
#[derive(Clone, Debug)]
pub struct Options {
    pub listen: ListenAddress,
    /// Whether it shares the address with the proxy that it replaces, and with the next.
    pub reuses_port: bool,
    /// What the names of session keys start with.
    pub prefix: String,
    pub allows_at_most_once: bool,
    pub max_clients: usize,
    /// How many files the clients and their connections may have open.
    pub max_files: usize,
    pub limits: Limits,
}

/// The limits of one client.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How long a connection to the server may stay silent before a second one is tried.
    pub silence: Duration,
    /// How long a write may wait for its answer. Without a limit, it waits for as long as its client does.
    pub answer_within: Option<Duration>,
    /// The largest command or MULTI block.
    pub request_bytes: usize,
    /// The most that is kept in each direction for a client that sends and does not read.
    pub buffer_bytes: usize,
}

impl Limits {
    /// How long to wait where no client's timeout sets a limit: for one that has gone, must go, or is stuck.
    fn grace(&self) -> Duration {
        self.answer_within.unwrap_or(Duration::from_secs(4))
    }

    /// How long writes wait on one connection while their master may be cut off. Then they go again.
    fn cut_off_for(&self) -> Duration {
        self.grace()
    }

    fn retry(&self) -> Retry {
        Retry::new()
            .attempts(u32::MAX)
            .deadline(self.answer_within.unwrap_or(Duration::MAX))
            .backoff(Duration::from_millis(2), Duration::from_millis(200))
    }
}

/// What all clients share.
struct Shared {
    upstream: Upstream,
    /// The rules for one server, and those for a server that has turned out to have slots.
    single: Arc<Rules>,
    sharded: OnceLock<Arc<Rules>>,
    limits: Limits,
    counters: Arc<Counters>,
    abandoned: Arc<Abandoned>,
    jams: Jams,
    shared_calls: shared_calls::Registry,
    /// Carries the error if a later check finds that the server is a Sentinel.
    unfit: mpsc::Sender<Error>,
    draining: Stop,
}

impl Shared {
    fn new(
        upstream: Upstream,
        rules: Rules,
        limits: Limits,
        counters: Arc<Counters>,
        unfit: mpsc::Sender<Error>,
    ) -> Self {
        Self {
            upstream,
            single: Arc::new(rules),
            sharded: OnceLock::new(),
            limits,
            counters,
            abandoned: Arc::default(),
            jams: Jams::default(),
            shared_calls: shared_calls::Registry::default(),
            unfit,
            draining: Stop::default(),
        }
    }

    fn rules(&self) -> &Arc<Rules> {
        let Rules { prefix, retry, allows_at_most_once, .. } = &*self.single;
        match self.upstream.layout() {
            None | Some(Layout::Single) => &self.single,
            Some(_) => self.sharded.get_or_init(|| {
                self.upstream.rules(prefix.clone(), *retry, *allows_at_most_once).into()
            }),
        }
    }

    fn conversation(&self, database: i64) -> Result<Conversation, Error> {
        let mut conversation = Conversation::new(self.rules().clone(), database, false)?;
        self.wait_for_replicas(&mut conversation);
        Ok(conversation)
    }

    /// On a Cluster, the connection to each master does that.
    fn wait_for_replicas(&self, conversation: &mut Conversation) {
        if self.upstream.layout() != Some(Layout::Cluster) {
            conversation.wait_for(self.upstream.replicas(), self.limits.cut_off_for());
        }
    }

    /// A server that was down at the start, or wanted a login, is first checked with the client's login.
    async fn connect(&self, setup: &Setup, proof: Option<Duration>) -> Result<ServerLink, Error> {
        if self.upstream.layout().is_none() {
            self.upstream.check_as(setup).await.inspect_err(|error| {
                if error.cause() == Cause::Invalid {
                    _ = self.unfit.try_send(error.clone());
                }
            })?;
        }
        self.upstream.open(setup, proof, self.limits.cut_off_for()).await
    }
}

/// A proxy that is listening. Its clients are answered once [`serve`](Self::serve) runs.
pub struct Proxy {
    shared: Arc<Shared>,
    listener: Listener,
    /// The most clients, and the most files for them.
    room: (usize, usize),
    unfit: mpsc::Receiver<Error>,
    /// Runs beside the clients, so that it never holds them up.
    doctor: BoxFuture<'static, ()>,
}

impl Proxy {
    /// Checks the server of `client`, which need not be connected, and starts to listen. A server that is
    /// down is no error, since it may start later.
    pub async fn bind(client: &Client, options: Options) -> Result<Self, Error> {
        let Options {
            listen,
            reuses_port,
            prefix,
            allows_at_most_once,
            max_clients,
            max_files,
            mut limits,
        } = options;
        // Longer times could overflow the clock, and would outlast a session's key.
        for time in limits.answer_within.iter_mut().chain([&mut limits.silence]) {
            *time = Duration::from_secs(3600).min(*time);
        }
        let upstream = Upstream::of(client)?;
        match upstream.check().await {
            Err(error) if is_transient(&error) => {
                tracing::warn!(server = %upstream, "{error}; starting all the same");
            }
            result => result?,
        }
        // First, since a handover would take the server's socket from it.
        refuse_own_address(client, &listen)?;
        let listener = Listener::bind(&listen, reuses_port).await.map_err(|error| {
            internal::error(Cause::Invalid, format_args!("cannot listen on {listen}: {error}"))
        })?;
        refuse_own_address(client, &listener.place)?;
        let counters = Arc::new(Counters::default());
        let doctor = doctor::warn(upstream.clone(), Receipts::new().prefix(&prefix)).boxed();
        let (sender, unfit) = mpsc::channel(1);
        let rules = upstream.rules(prefix, limits.retry(), allows_at_most_once);
        let shared = Arc::new(Shared::new(upstream, rules, limits, counters, sender));
        Ok(Self { shared, listener, room: (max_clients, max_files), unfit, doctor })
    }

    pub fn place(&self) -> &ListenAddress {
        &self.listener.place
    }

    pub fn upstream(&self) -> Upstream {
        self.shared.upstream.clone()
    }

    pub fn counters(&self) -> Arc<Counters> {
        self.shared.counters.clone()
    }

    /// Serves until `stop`, and then lets the clients finish. Returns how many did not in time.
    pub async fn serve(mut self, stop: &Stop) -> Result<u64, Error> {
        let (shared, mut clients) = (&self.shared, JoinSet::new());
        let mut doctor = self.doctor.fuse();
        let outcome = loop {
            tokio::select! {
                biased;
                () = stop.requested() => break Ok(()),
                Some(error) = self.unfit.recv() => break Err(error),
                () = &mut doctor => {}
                Some(_) = clients.join_next() => {}
                accepted = self.listener.accept() => match accepted {
                    Ok(socket) => admit(shared, socket, &mut clients, self.room),
                    // Out of file descriptors, most likely; clients that leave will free some.
                    Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                },
            }
            shared.counters.clients.set(clients.len() as u64);
        };
        // After a handover the next proxy answers the health checks, and it is not draining.
        let hands_over = self.listener.reuses_port;
        if !hands_over {
            shared.counters.health.set_draining();
        }
        for socket in self.listener.close().await {
            admit(shared, socket, &mut clients, self.room);
        }
        if hands_over {
            let finished = async { while clients.join_next().await.is_some() {} };
            _ = tokio::time::timeout(NEWCOMERS, finished).await;
        }
        shared.draining.request();
        // One such time for a client's last commands to come, one for their answers, and one to spare.
        let finished = async { while clients.join_next().await.is_some() {} };
        _ = tokio::time::timeout(shared.limits.grace() * 3 + Duration::from_secs(2), finished)
            .await;
        outcome.map(|()| clients.len() as u64)
    }
}

fn refuse_own_address(client: &Client, place: &ListenAddress) -> Result<(), Error> {
    match client.addresses().iter().any(|server| place.is(server)) {
        true => Err(internal::error(
            Cause::Invalid,
            "the server's address is the proxy's own; name the real server with -u",
        )),
        false => Ok(()),
    }
}

fn admit(
    shared: &Arc<Shared>,
    socket: Socket,
    clients: &mut JoinSet<()>,
    (max_clients, max_files): (usize, usize),
) {
    let max_clients = max_clients.min(max_files / (1 + shared.upstream.connections_per_client()));
    // Every log record of the client gets these fields, at any level.
    let span = tracing::error_span!("client", client = socket.name(), server = %shared.upstream);
    if clients.len() < max_clients {
        clients.spawn(task::run(shared.clone(), socket).instrument(span));
    } else {
        shared.counters.rejected.add(1);
        tracing::warn!(parent: &span, "a client is turned away at the limit of {max_clients}");
        tokio::spawn(tokio::time::timeout(Duration::from_millis(100), turn_away(socket)).map(drop));
    }
}

async fn turn_away(mut socket: listener::Socket) {
    _ = socket.write_all(b"-ERR max number of clients reached\r\n").await;
    task::close(socket).await;
}
