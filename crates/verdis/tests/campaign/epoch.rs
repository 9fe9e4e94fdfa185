//! One server's life: callers work through the proxy while faults strike, and then all is checked.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use redis::ProtocolVersion::{RESP2, RESP3};
use testkit::{Server, wait_until};
use verdis::drill::Drill;
use verdis::{Client, Retry};

use crate::caller::{Caller, Progress};
use crate::checker::{Violation, check};
use crate::faults::{Kind, Saboteur};
use crate::history::History;
use crate::layout::{ENTRIES, STREAM, read_truth};
use crate::totals::Totals;

const CLIENTS: usize = 8;
const CALLERS: usize = 32;

pub(crate) struct Plan<'a> {
    pub(crate) faults: Vec<Kind>,
    /// The commands that cuts wait for.
    pub(crate) targets: &'a [&'a str],
    /// The faults are spread over this many. Callers go on until the last one has fired.
    pub(crate) effects: i64,
}

/// Budgets run from none to ample, so that giving up is tested as well as riding a fault out.
fn client(url: &str, number: usize, random: &mut Rng) -> Client {
    let retry = Retry::new()
        .attempts([1, 2, 4, 50][number % 4])
        .deadline(Duration::from_secs(2))
        .backoff(Duration::from_millis(1), Duration::from_millis(20));
    let builder = Client::builder(url)
        .protocol(if random.bool() { RESP2 } else { RESP3 })
        .window([32, 256, 4096][random.usize(..3)])
        .timeout(Duration::from_millis(500));
    builder.retry(retry).build().unwrap()
}

pub(crate) fn run<F: Future<Output = History> + Send + 'static>(
    plan: &Plan<'_>,
    mut random: Rng,
    work: impl Fn(Caller) -> F,
    totals: &mut Totals,
) -> Vec<Violation> {
    // A rewrite forks, and its child would outlive a restart.
    let mut server =
        Server::with(&["appendonly yes", "appendfsync always", "auto-aof-rewrite-percentage 0"]);
    server.add_entries(STREAM, 1..=ENTRIES);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let drill = runtime.block_on(async {
        Drill::start(&Client::connect(server.url()).await.unwrap()).await.unwrap()
    });
    let (url, progress) = (drill.url(), Arc::new(Progress::default()));
    let clients: Vec<_> = (0..CLIENTS).map(|number| client(&url, number, &mut random)).collect();
    let spawn = |number: usize| {
        runtime.spawn(work(Caller {
            client: clients[number % CLIENTS].clone(),
            other: clients[(number + 1 + number / CLIENTS) % CLIENTS].clone(),
            url: url.clone(),
            progress: progress.clone(),
            random: random.fork(),
            history: History::default(),
        }))
    };
    let callers: Vec<_> = (0..CALLERS).map(spawn).collect();

    let (targets, count) = (plan.targets, plan.faults.len() as i64);
    let mut saboteur =
        Saboteur { server: &mut server, drill: &drill, progress: &progress, targets, random };
    for (number, &kind) in (1..).zip(&plan.faults) {
        wait_until("the callers get on", || progress.effects() >= plan.effects * number / count);
        saboteur.strike(kind);
        *totals.faults.entry(kind).or_default() += 1;
    }
    progress.is_over.store(true, Relaxed);

    let mut history = History::default();
    callers.into_iter().for_each(|caller| history.absorb(runtime.block_on(caller).unwrap()));
    drill.release();
    let settled = async { tokio::time::timeout(Duration::from_secs(60), drill.settle()).await };
    runtime.block_on(settled).expect("a stalled connection was never closed");
    drop((clients, drill, runtime));
    wait_until("nothing more can run", || server.info("connected_clients") == "1");

    totals.add(&history, progress.dropped_futures.load(Relaxed));
    check(&history, &read_truth(&server))
}
