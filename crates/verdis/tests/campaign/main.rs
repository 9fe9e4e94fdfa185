//! Many tasks use the library under faults, and a checker holds every verdict against the server.
//!
//! A seed fixes the faults, the settings and each task's random choices. It cannot fix the timing, so
//! a failure may take several runs to come back. `scripts/campaign` runs it at length.

mod batches;
mod blind;
mod caller;
mod checker;
mod checker_tests;
mod epoch;
mod faults;
mod history;
mod layout;
mod replays;
mod totals;
mod transactions;

use fastrand::Rng;

use crate::caller::Caller;
use crate::checker::{Rule, Violation};
use crate::epoch::Plan;
use crate::faults::{Kind, TARGETS, WEIGHTS, deck};
use crate::history::Word;
use crate::totals::Totals;

const EFFECTS_PER_EPOCH: i64 = 30_000;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

#[test]
fn no_verdict_is_wrong_under_faults() {
    let (first_seed, operations) =
        (setting("VERDIS_CAMPAIGN_SEED", 1), setting("VERDIS_CAMPAIGN_OPERATIONS", 1));
    let mut totals = Totals::default();
    while totals.operations < operations {
        // Each epoch has a seed of its own, so that a campaign can start at the one that failed.
        let seed = first_seed.wrapping_add(totals.epochs);
        let mut random = Rng::with_seed(seed);
        let plan = Plan { faults: deck(&mut random), targets: TARGETS, effects: EFFECTS_PER_EPOCH };
        let violations = epoch::run(&plan, random, Caller::work, &mut totals);
        let (count, first) = (violations.len(), &violations[..violations.len().min(10)]);
        assert_eq!(count, 0, "violations with seed {seed}, starting with {first:#?}");
        eprintln!("Seed {seed} passed; {} operations so far", totals.operations);
    }
    println!("{totals}");

    assert_eq!(totals.faults.len(), WEIGHTS.len());
    assert!(totals.dropped_futures > 0 && totals.entries_to_closures > 0);
    assert!(totals.words[&Word::Confirmed].iter().all(|&count| count > 0));
    let words = [Word::Duplicate, Word::Failed, Word::NotRun, Word::Unknown];
    assert!(words.iter().all(|word| totals.words.contains_key(word)));
}

#[test]
fn the_checker_catches_a_client_that_resends_blindly() {
    let plan = Plan { faults: vec![Kind::LostReply; 3], targets: &["HINCRBY"], effects: 1000 };
    let violations =
        epoch::run(&plan, Rng::with_seed(1), Caller::resend_blindly, &mut Totals::default());
    assert!(!violations.is_empty());
    assert!(violations.iter().all(|found| matches!(found, Violation::Effect(Rule::RanTwice, _))));
}
