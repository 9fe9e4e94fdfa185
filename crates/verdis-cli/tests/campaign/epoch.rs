//! One life of the servers: callers work while faults strike, and then all is checked.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use testkit::wait_until;
use verdis::Retry;
use verdis::redis::ProtocolVersion::{RESP2, RESP3};

use crate::caller::{Caller, Clients, HANG, Shared, Workload};
use crate::check::{Violation, check};
use crate::faults::{ServerFault, WireFault, let_pass, strike_server, strike_wire};
use crate::history::{Effect, History};
use crate::layout;
use crate::progress::Progress;
use crate::servers::wire::Wire;
use crate::servers::{Addresses, Servers, Topology};
use crate::totals::{Table, Totals};
use crate::workloads::{Proxy, Session};

const CLIENTS: usize = 8;
const CALLERS: usize = 32;

pub(crate) struct Plan {
    pub(crate) topology: Topology,
    pub(crate) evicts: bool,
    /// Each fires at least once, and they repeat until the servers' faults are over.
    pub(crate) wire_faults: Vec<WireFault>,
    pub(crate) server_faults: Vec<ServerFault>,
    /// How many effects the callers send before each fault of the servers.
    pub(crate) pace: i64,
    pub(crate) workloads: Vec<Workload>,
}

pub(crate) struct Findings {
    pub(crate) totals: Totals,
    pub(crate) violations: Vec<Violation>,
    /// Each fault of the servers, with the effects that callers took while it lasted.
    pub(crate) timeline: Vec<(ServerFault, Range<Effect>)>,
}

/// Budgets run from none to ample, so that giving up is tested as well as riding a fault out.
fn clients(addresses: &Addresses, number: usize, random: &mut Rng) -> Clients {
    let retry = Retry::new()
        .attempts([1, 2, 4, 200][number % 4])
        .deadline(Duration::from_secs(2))
        .backoff(Duration::from_millis(1), Duration::from_millis(20));
    let builder = addresses
        .builder()
        .protocol(if random.bool() { RESP2 } else { RESP3 })
        .window([32, 256, 4096][random.usize(..3)])
        .timeout(Duration::from_millis(500));
    let database = *random.choice(layout::databases(addresses.topology)).unwrap();
    let lasting = retry.attempts(u32::MAX).deadline(HANG);
    let session = builder.clone().database(database).retry(lasting).exactly_once(true);
    Clients {
        plain: builder.retry(retry).build().unwrap(),
        session: Session::new(session.build().unwrap(), database),
    }
}

pub(crate) fn run(plan: &Plan, mut random: Rng) -> Findings {
    // The relays outlive the callers' runtime, to deliver what they still hold.
    let runtime = |threads| {
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()
    };
    let (relays, callers) = (runtime(1).unwrap(), runtime(2).unwrap());
    let wire = Arc::new(Wire::default());
    let mut servers = Servers::start(plan.topology, plan.evicts, &wire, relays.handle());
    let proxy_for = |workload, flags| {
        plan.workloads.contains(&workload).then(|| Proxy::start(&servers.addresses(), flags))
    };
    let progress = Progress::default();
    let shared = Arc::new(Shared {
        addresses: servers.addresses(),
        repeated: progress.take(1).start,
        progress,
        proxy: proxy_for(Workload::Proxy, "--timeout 500ms"),
        default_proxy: proxy_for(Workload::ImpatientProxy, ""),
    });
    let clients: Vec<_> =
        (0..CLIENTS).map(|number| clients(&shared.addresses, number, &mut random)).collect();
    let spawn = |number: usize| {
        let own = clients[number % CLIENTS].clone();
        let other = clients[(number + 1 + number / CLIENTS) % CLIENTS].plain.clone();
        let caller = Caller::new(own, other, shared.clone(), random.fork());
        callers.spawn(caller.work(Workload::share_of(&plan.workloads, number)))
    };
    let tasks: Vec<_> = (0..CALLERS).map(spawn).collect();

    let (mut totals, mut history) = (Totals::default(), History::default());
    let mut timeline = Vec::new();
    let (progress, mut wire_random) = (&shared.progress, random.fork());
    std::thread::scope(|scope| {
        let striking = scope.spawn(|| {
            let mut incidents = Vec::new();
            for &fault in &plan.server_faults {
                let_pass(progress, plan.pace, 3000);
                let first = progress.effects();
                let mut strike =
                    || strike_server(fault, &mut servers, &wire, progress, &mut random);
                let refuses = fault.brings_refusals();
                incidents.extend(if refuses { progress.refusals.during(strike) } else { strike() });
                timeline.push((fault, first..progress.effects()));
            }
            incidents
        });
        for (number, &fault) in plan.wire_faults.iter().cycle().enumerate() {
            if striking.is_finished() && number >= plan.wire_faults.len() {
                break;
            }
            let strike = || strike_wire(fault, &wire, progress, &mut wire_random);
            wait_until(&format!("{fault:?} fires"), strike);
            totals.add(Table::Faults, format!("{fault:?}"), 1);
        }
        history.incidents = striking.join().unwrap();
    });
    plan.server_faults.iter().for_each(|f| totals.add(Table::Faults, format!("{f:?}"), 1));
    progress.is_over.store(true, SeqCst);

    for task in tasks {
        let (own_history, own_totals) = callers.block_on(task).unwrap();
        history.absorb(own_history);
        totals.absorb(&own_totals);
    }
    drop((clients, callers, shared));
    wait_until("all that was held has been delivered", || {
        wire.release();
        !servers.has_clients()
    });
    let truth = servers.into_truth();
    totals.add_epoch(&history, &truth);
    Findings { totals, violations: check(&history, &truth), timeline }
}
