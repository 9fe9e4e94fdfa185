//! The clients and proxies of an epoch, and whether each has said that it went on without a replica.
//!
//! One that has said so is excused for all that it confirms from then on. To keep that excuse rare,
//! most of those are replaced before each failover.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use fastrand::Rng;
use verdis::redis::ProtocolVersion::{RESP2, RESP3};
use verdis::{Client, Retry};

use crate::caller::{HANG, Workload};
use crate::layout;
use crate::servers::Addresses;
use crate::workloads::Proxy;

/// Part of the warning that Verdis logs.
pub(crate) const FALLBACK_WARNING: &str = "without a replica";
pub(crate) const CLIENTS: usize = 8;
/// These are never replaced, so that some clients live through every fault.
const LASTING_CLIENTS: usize = 2;
/// One connection can confirm a write while another is still about to count the fallback.
pub(crate) const TIME_TO_SAY: Duration = Duration::from_millis(300);

/// Watches one client's counter, or one proxy's log.
pub(crate) struct Fallbacks {
    has_any: Box<dyn Fn() -> bool + Send + Sync>,
    /// A late look leaves this early, so a slow machine only widens the excuse.
    none_until: Mutex<Instant>,
}

impl Fallbacks {
    pub(crate) fn new(has_any: impl Fn() -> bool + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { has_any: Box::new(has_any), none_until: Mutex::new(Instant::now()) })
    }

    fn of(client: &Client) -> Arc<Self> {
        let client = client.clone();
        Self::new(move || client.stats().replica_fallbacks > 0)
    }

    fn look(&self) -> bool {
        let (now, has_any) = (Instant::now(), (self.has_any)());
        if !has_any {
            *self.none_until.lock().unwrap() = now;
        }
        has_any
    }

    pub(crate) fn had_none_at(&self, moment: Instant) -> bool {
        moment + TIME_TO_SAY <= *self.none_until.lock().unwrap()
    }
}

/// Several callers share these, and so their connections.
pub(crate) struct Clients {
    pub(crate) plain: Client,
    pub(crate) plain_fallbacks: Arc<Fallbacks>,
    pub(crate) session: Client,
    pub(crate) session_fallbacks: Arc<Fallbacks>,
    pub(crate) session_database: i64,
}

impl Clients {
    /// Budgets run from none to ample, so that giving up is tested as well as riding a fault out.
    fn new(addresses: &Addresses, number: usize, random: &mut Rng) -> Arc<Self> {
        let retry = Retry::new()
            .attempts([1, 2, 4, 200][number % 4])
            .deadline(Duration::from_secs(2))
            .backoff(Duration::from_millis(1), Duration::from_millis(20));
        let builder = addresses
            .builder()
            .protocol(if random.bool() { RESP2 } else { RESP3 })
            .window([32, 256, 4096][random.usize(..3)])
            .timeout(Duration::from_millis(500));
        let session_database = *random.choice(layout::databases(addresses.topology)).unwrap();
        let lasting = retry.attempts(u32::MAX).deadline(HANG);
        let session = builder.clone().database(session_database).retry(lasting).exactly_once(true);
        let (plain, session) = (builder.retry(retry).build().unwrap(), session.build().unwrap());
        Arc::new(Self {
            plain_fallbacks: Fallbacks::of(&plain),
            session_fallbacks: Fallbacks::of(&session),
            plain,
            session,
            session_database,
        })
    }
}

#[derive(Clone)]
pub(crate) struct Fleet {
    /// Rises before each failover.
    pub(crate) generation: usize,
    pub(crate) clients: Vec<Arc<Clients>>,
    pub(crate) proxy: Option<Arc<Proxy>>,
    pub(crate) default_proxy: Option<Arc<Proxy>>,
}

/// Every fleet so far. The old ones live on, since they may still have work to settle.
pub(crate) struct Fleets(Mutex<Vec<Arc<Fleet>>>);

impl Fleets {
    pub(crate) fn start(addresses: &Addresses, workloads: &[Workload], random: &mut Rng) -> Self {
        let proxy_for = |users: &[Workload], flags| {
            let is_used = users.iter().any(|user| workloads.contains(user));
            is_used.then(|| Arc::new(Proxy::start(addresses, flags)))
        };
        let fleet = Fleet {
            generation: 0,
            clients: (0..CLIENTS).map(|number| Clients::new(addresses, number, random)).collect(),
            proxy: proxy_for(&[Workload::Proxy, Workload::ProxyPop], "--timeout 500ms"),
            default_proxy: proxy_for(&[Workload::ImpatientProxy], ""),
        };
        Self(Mutex::new(vec![Arc::new(fleet)]))
    }

    pub(crate) fn newest(&self) -> Arc<Fleet> {
        self.0.lock().unwrap().last().unwrap().clone()
    }

    pub(crate) fn renew(&self, addresses: &Addresses, mut random: Rng) {
        let mut fleet = Fleet::clone(&self.newest());
        fleet.generation += 1;
        for (number, clients) in fleet.clients.iter_mut().enumerate().skip(LASTING_CLIENTS) {
            let mut random = random.fork();
            if clients.plain_fallbacks.look() || clients.session_fallbacks.look() {
                *clients = Clients::new(addresses, number, &mut random);
            }
        }
        for proxy in [&mut fleet.proxy, &mut fleet.default_proxy].into_iter().flatten() {
            if proxy.fallbacks.look() {
                *proxy = Arc::new(Proxy::start(addresses, proxy.flags));
            }
        }
        self.0.lock().unwrap().push(Arc::new(fleet));
    }

    /// Must be called often.
    pub(crate) fn look_for_fallbacks(&self) {
        let fleet = self.newest();
        for clients in &fleet.clients {
            clients.plain_fallbacks.look();
            clients.session_fallbacks.look();
        }
        for proxy in fleet.proxy.iter().chain(&fleet.default_proxy) {
            proxy.fallbacks.look();
        }
    }
}
