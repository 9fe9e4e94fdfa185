//! One life of the servers: callers work while faults strike, and then all is checked.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use testkit::wait_until;

use crate::caller::{Caller, Shared, Workload};
use crate::check::{Violation, check, check_jobs};
use crate::faults::{ServerFault, WireFault, let_pass, strike_server, strike_wire, wait_briefly};
use crate::fleet::Fleets;
use crate::history::{Effect, History};
use crate::progress::Progress;
use crate::servers::wire::Wire;
use crate::servers::{Runtimes, Servers, Setup};
use crate::totals::{Table, Totals};

/// How long Verdis may take at the end to put back the jobs of workers that have left.
const MILLIS_TO_PUT_BACK: u64 = 20_000;

pub(crate) struct Plan {
    pub(crate) setup: Setup,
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

pub(crate) fn run(plan: &Plan, mut random: Rng) -> Findings {
    // The relays outlive the callers' runtime, to deliver what they still hold.
    let runtime = |threads| {
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()
    };
    let [links, relays, callers] = [1, 1, 2].map(|threads| runtime(threads).unwrap());
    let runtimes =
        Runtimes { for_clients: relays.handle().clone(), for_servers: links.handle().clone() };
    let wire = Arc::new(Wire::default());
    let mut servers = Servers::start(plan.setup, &wire, &runtimes);
    let (addresses, progress) = (servers.addresses(plan.setup.waits), Progress::default());
    let shared = Arc::new(Shared {
        fleets: Fleets::start(&addresses, &plan.workloads, &mut random),
        addresses,
        repeated: progress.take(1).start,
        progress,
    });
    let watched = shared.clone();
    callers.spawn(async move {
        loop {
            watched.fleets.look_for_fallbacks();
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
    });
    let spawn = |number: usize| {
        let caller = Caller::new(number, shared.clone(), random.fork());
        callers.spawn(caller.work(Workload::share_of(&plan.workloads, number)))
    };
    let tasks: Vec<_> = (0..Workload::CALLERS).map(spawn).collect();

    let (mut totals, mut history) = (Totals::default(), History::default());
    let mut timeline = Vec::new();
    let (progress, mut wire_random) = (&shared.progress, random.fork());
    std::thread::scope(|scope| {
        let striking = scope.spawn(|| {
            let mut incidents = Vec::new();
            for &fault in &plan.server_faults {
                let_pass(progress, plan.pace, 3000);
                let first = progress.effects();
                let mut strike = || strike_server(fault, &mut servers, &wire, &shared, &mut random);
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

    let mut finished: Vec<_> =
        tasks.into_iter().map(|task| callers.block_on(task).unwrap()).collect();
    for caller in &mut finished {
        history.absorb(std::mem::take(&mut caller.history));
        totals.absorb(&caller.totals);
    }
    wire.release();
    wait_briefly(MILLIS_TO_PUT_BACK, || check_jobs(&history, &servers.truth()).is_empty());
    drop((finished, callers, shared));
    wait_until("all that was held has been delivered", || {
        wire.release();
        !servers.has_clients()
    });
    let truth = servers.into_truth();
    totals.add_epoch(&history, &truth);
    Findings { totals, violations: check(&history, &truth), timeline }
}
