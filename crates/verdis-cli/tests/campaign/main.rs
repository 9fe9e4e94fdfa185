//! Many tasks use the library and the program under faults, on one server, behind Sentinel and on a
//! Cluster. A checker then holds every verdict against what the servers have.
//!
//! A seed fixes the faults, the settings and each task's random choices. It cannot fix the timing, so
//! a failure may take several runs to come back. `docs/internals/campaign.md` has the rules, and
//! `scripts/campaign` runs it at length.

mod caller;
mod check;
mod epoch;
mod faults;
mod fleet;
mod history;
mod layout;
mod progress;
mod promises;
mod servers;
mod totals;
mod workloads;

use std::fmt::Debug;
use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use fastrand::Rng;

use crate::caller::Workload;
use crate::check::describe;
use crate::epoch::{Findings, Plan};
use crate::faults::{ServerFault, WireFault, server_deck, wire_deck};
use crate::servers::{Setup, Topology};
use crate::totals::{Table, Totals, tabulate};
use crate::workloads::PYTHON;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// Those of `all` that the variable lists, with commas between; or all, if it is not set.
fn chosen<T: Debug + Copy>(name: &str, all: &[T]) -> Vec<T> {
    let Ok(list) = std::env::var(name) else { return all.to_vec() };
    let find = |word: &str| all.iter().find(|one| format!("{one:?}").eq_ignore_ascii_case(word));
    list.split(',').map(|word| *find(word).unwrap_or_else(|| panic!("{name}: {all:?}"))).collect()
}

/// By default, the first epoch has two replicas. The second has one, evicts, and does not wait.
fn setup_of(topology: Topology, seed: u64) -> Setup {
    let replicas = if topology == Topology::Standalone { 0 } else { 1 + seed as usize % 2 };
    Setup { topology, evicts: seed % 4 == 2, replicas, waits: seed % 5 != 2 }
}

/// What the topologies share while they run side by side.
struct Campaign {
    first_seed: u64,
    wanted: u64,
    operations: AtomicU64,
    has_failed: AtomicBool,
    workloads: Vec<Workload>,
    faults: Vec<ServerFault>,
}

impl Campaign {
    /// Each epoch has a seed of its own, so that a campaign can start at the one that failed.
    fn run_on(&self, topology: Topology) -> Totals {
        let mut totals = Totals::default();
        for epoch in 0.. {
            let is_enough = epoch >= 2 && self.operations.load(SeqCst) >= self.wanted;
            if is_enough || self.has_failed.load(SeqCst) {
                break;
            }
            let seed = self.first_seed.wrapping_add(epoch);
            let (mut random, setup) = (Rng::with_seed(seed), setup_of(topology, seed));
            let mut server_faults = server_deck(setup, self.wanted == 0, &mut random);
            server_faults.retain(|fault| self.faults.contains(fault));
            let plan = Plan {
                setup,
                wire_faults: wire_deck(&mut random),
                server_faults,
                pace: if self.wanted > 0 { 8000 } else { 800 },
                workloads: self.workloads.clone(),
            };
            let Findings { totals: counted, violations, timeline } = epoch::run(&plan, random);
            let operations = counted.sum(Table::Operations);
            let so_far = self.operations.fetch_add(operations, SeqCst) + operations;
            totals.absorb(&counted);
            if violations.is_empty() {
                let own = format!("{operations} operations, {} faults", counted.sum(Table::Faults));
                eprintln!("{topology:?} passed with seed {seed}: {own}; {so_far} so far");
            } else {
                let found = describe(&violations);
                eprintln!(
                    "{topology:?} FAILED with seed {seed}\n{found}  with {setup:?}\n  under {timeline:?}"
                );
                self.has_failed.store(true, SeqCst);
            }
        }
        totals
    }
}

#[test]
fn no_verdict_is_wrong_under_faults() {
    let all = [Topology::Standalone, Topology::Sentinel, Topology::Cluster];
    let campaign = Campaign {
        first_seed: setting("VERDIS_CAMPAIGN_SEED", 1),
        wanted: setting("VERDIS_CAMPAIGN_OPERATIONS", 0),
        operations: AtomicU64::new(0),
        has_failed: AtomicBool::new(false),
        workloads: chosen("VERDIS_CAMPAIGN_WORKLOADS", &Workload::all()),
        faults: chosen("VERDIS_CAMPAIGN_FAULTS", ServerFault::ALL),
    };
    if std::env::var_os(PYTHON).is_none() {
        // Past the test harness, which would hide it.
        let notice = format!("The campaign leaves Python out, since {PYTHON} is not set.\n");
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    let columns: Vec<_> = std::thread::scope(|scope| {
        let campaign = &campaign;
        let start = |topology| scope.spawn(move || (topology, campaign.run_on(topology)));
        let threads: Vec<_> =
            chosen("VERDIS_CAMPAIGN_TOPOLOGIES", &all).into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    println!("{}", tabulate(&columns));
    assert!(!campaign.has_failed.load(SeqCst), "there are violations; see above");

    for (topology, totals) in &columns {
        for workload in &campaign.workloads {
            assert!(totals.get(Table::Calls, &format!("{workload:?}")) > 0, "{topology:?}");
        }
        if campaign.workloads == Workload::all() && campaign.faults == ServerFault::ALL {
            for word in ["Confirmed", "Duplicate", "Failed", "NotRun", "Unknown"] {
                assert!(totals.get(Table::Verdicts, word) > 0, "{topology:?} had no {word}");
            }
        }
    }
}

#[test]
fn the_checker_catches_a_client_that_resends_blindly() {
    let plan = Plan {
        setup: setup_of(Topology::Standalone, 1),
        wire_faults: vec![WireFault::LostReply; 12],
        server_faults: vec![ServerFault::ScriptFlush],
        pace: 1000,
        workloads: vec![Workload::BlindResend],
    };
    let violations = epoch::run(&plan, Rng::with_seed(1)).violations;
    assert!(!violations.is_empty());
    assert!(violations.iter().all(|found| found.kind() == "RanTwice in Plain"), "{violations:?}");
}
