//! Each of the checker's rules can fail, and each excuse covers no more than it should.

use super::queues::JobRule;
use super::{Rule, Violation, check};
use crate::history::Word::{
    Confirmed, Dropped, Duplicate, Failed, NotRun, RanWithoutReply, Unknown, Voided,
};
use crate::history::{
    Claim, Effect, FoundCommit, History, Incident, Pop, PopEnd, Reading, Repeat, Run, Source, Spot,
    StoredJob, Truth, Update, Word,
};
use crate::promises::{Promises, Teller};

fn claim(effect: Effect, word: Word) -> Claim {
    let reply = matches!(word, Confirmed | Duplicate).then_some(1);
    Claim { reply, ..Claim::new(effect, Source::Once, word) }
}

/// One list that holds these effects.
fn runs(effects: &[Effect]) -> Vec<Run> {
    let run = |(position, &effect)| Run {
        effect,
        key: "list".into(),
        position,
        is_lost: false,
        is_misplaced: false,
    };
    (1..).zip(effects).map(run).collect()
}

fn truth(effects: &[Effect], counters: &[i64]) -> Truth {
    Truth::new(runs(effects), counters.to_vec())
}

fn both_unknown() -> History {
    History { claims: vec![claim(1, Unknown), claim(2, Unknown)], ..History::default() }
}

fn kinds(history: &History, truth: &Truth) -> Vec<String> {
    check(history, truth).iter().map(Violation::kind).collect()
}

/// The rule that is broken if the effect 7 is there `kept` times, and a failover lost it `lost` times.
fn judge(claims: &[Claim], kept: usize, lost: usize) -> Option<Rule> {
    let lost = runs(&vec![7; lost]).into_iter().map(|run| Run { is_lost: true, ..run });
    let truth = Truth::new(runs(&vec![7; kept]).into_iter().chain(lost), Vec::new());
    match &check(&History { claims: claims.to_vec(), ..History::default() }, &truth)[..] {
        [] => None,
        [Violation::Effect(rule, ..)] => Some(*rule),
        others => panic!("{others:?}"),
    }
}

#[test]
fn every_word_is_held_against_the_number_of_runs() {
    let rows: [(&[Word], usize, Option<Rule>); 16] = [
        (&[Confirmed], 1, None),
        (&[Unknown], 0, None),
        (&[Unknown], 1, None),
        (&[NotRun, Confirmed], 1, None),
        (&[Dropped, Duplicate], 1, None),
        (&[Confirmed], 2, Some(Rule::RanTwice)),
        (&[Unknown], 2, Some(Rule::RanTwice)),
        (&[Confirmed], 0, Some(Rule::ConfirmedButNeverRan)),
        (&[Unknown, Duplicate], 0, Some(Rule::ConfirmedButNeverRan)),
        (&[RanWithoutReply], 1, None),
        (&[RanWithoutReply], 0, Some(Rule::ConfirmedButNeverRan)),
        (&[NotRun], 1, Some(Rule::DeniedButRan)),
        (&[Failed], 1, Some(Rule::DeniedButRan)),
        (&[Unknown, Voided], 1, Some(Rule::DeniedButRan)),
        (&[Confirmed, Confirmed], 1, Some(Rule::WrongAuthor)),
        (&[NotRun, Duplicate], 1, Some(Rule::WrongAuthor)),
    ];
    for (words, kept, rule) in rows {
        let claims: Vec<_> = words.iter().map(|&word| claim(7, word)).collect();
        assert_eq!(judge(&claims, kept, 0), rule, "{words:?}");
    }
}

#[test]
fn a_failover_excuses_only_what_it_lost_and_nobody_vouched_for() {
    let plain = |word| [Claim { source: Source::Plain, ..claim(7, word) }];
    assert_eq!(judge(&plain(Confirmed), 0, 1), None);
    assert_eq!(judge(&plain(Confirmed), 1, 1), Some(Rule::RanTwice));
    assert_eq!(judge(&plain(NotRun), 0, 1), Some(Rule::DeniedButRan));
    assert_eq!(judge(&[claim(7, Confirmed), claim(7, Confirmed)], 1, 1), None);
    assert_eq!(judge(&[claim(7, Confirmed)], 2, 1), Some(Rule::RanTwice));
    let durable = [Claim { must_survive: true, ..claim(7, Confirmed) }];
    assert_eq!((judge(&durable, 1, 1), judge(&durable, 0, 1)), (None, Some(Rule::Lost)));
}

#[test]
fn a_duplicate_needs_no_author_only_if_a_failover_lost_an_unknown_calls_run() {
    let settled = [Claim { was_unknown: true, ..claim(7, NotRun) }, claim(7, Duplicate)];
    assert_eq!(judge(&settled, 0, 1), None);
    assert_eq!(judge(&settled, 1, 0), Some(Rule::WrongAuthor));
    assert_eq!(judge(&settled, 1, 1), Some(Rule::DeniedButRan));
    assert_eq!(judge(&[claim(7, NotRun), claim(7, Duplicate)], 0, 1), Some(Rule::WrongAuthor));
}

#[test]
fn another_callers_reply_a_stray_effect_and_a_hang_are_found() {
    let history = History {
        claims: vec![Claim { reply: Some(2), ..claim(1, Confirmed) }],
        incidents: vec![Incident::Hung("a batch".into())],
        ..History::default()
    };
    assert_eq!(
        kinds(&history, &truth(&[1, 2], &[])),
        ["Hung in a batch", "WrongReply in Once", "Stray"]
    );
}

#[test]
fn a_write_in_another_database_is_found() {
    let misplaced = runs(&[1]).into_iter().map(|run| Run { is_misplaced: true, ..run });
    let truth = Truth::new(misplaced, Vec::new());
    assert_eq!(kinds(&both_unknown(), &truth), ["WrongDatabase in Once"]);
}

#[test]
fn a_group_runs_whole_and_a_transaction_commits_one_attempt() {
    let history = History { groups: vec![vec![1, 2]], rivals: vec![vec![1, 2]], ..both_unknown() };
    assert_eq!(check(&history, &truth(&[], &[])), []);
    assert_eq!(kinds(&history, &truth(&[1], &[])), ["TornGroup in Once"]);
    assert_eq!(kinds(&history, &truth(&[1, 2], &[])), ["CommittedTwice"]);
}

#[test]
fn a_commit_that_a_transaction_finds_must_be_one_of_its_id() {
    let found = FoundCommit {
        rivals: vec![2],
        reply: Some(1),
        must_survive: false,
        is_told_fragile: false,
    };
    let history = History { found_commits: vec![found], ..both_unknown() };
    assert_eq!(check(&history, &truth(&[2], &[])), []);
    assert_eq!(kinds(&history, &truth(&[1], &[])), ["NoSuchCommit"]);
}

#[test]
fn writes_keep_their_order_and_a_chain_has_no_hole() {
    let history = History { orders: vec![vec![1, 2]], chains: vec![vec![1, 2]], ..both_unknown() };
    for fine in [&[][..], &[1], &[1, 2]] {
        assert_eq!(check(&history, &truth(fine, &[])), []);
    }
    assert_eq!(kinds(&history, &truth(&[2, 1], &[])), ["OutOfOrder in Once"]);
    assert_eq!(kinds(&history, &truth(&[2], &[])), ["Hole in Once"]);
}

#[test]
fn each_confirmation_of_the_same_write_needs_a_run_of_its_own() {
    let rows: [(&[Option<i64>], _, _); 5] = [
        (&[Some(1), Some(2)], 2, None),
        (&[None, Some(1)], 1, None),
        (&[Some(1), Some(1)], 1, Some(Violation::TakenForRetry { reply: 1 })),
        (&[None, Some(1), Some(1)], 2, Some(Violation::TakenForRetry { reply: 1 })),
        (&[Some(2)], 2, Some(Violation::RetryRanAgain)),
    ];
    for (replies, runs, expected) in rows {
        let repeats = replies.iter().map(|&reply| Repeat { effect: 7, reply }).collect();
        let history = History { repeats, ..History::default() };
        assert_eq!(check(&history, &truth(&vec![7; runs], &[])), Vec::from_iter(expected));
    }
}

#[test]
fn two_commits_from_the_same_read_are_a_lost_update() {
    let updates = [1, 2].map(|effect| Update { effect, counter: 0, read: 0 }).to_vec();
    let history = History { updates, ..both_unknown() };
    assert_eq!(check(&history, &truth(&[1], &[1])), []);
    assert_eq!(check(&history, &truth(&[1, 2], &[1])), [Violation::LostUpdate { counter: 0 }]);
}

#[test]
fn a_replay_that_skips_repeats_or_miscounts_is_found() {
    let rows: [(&[u64], u64, bool, bool); 6] = [
        (&[4, 5, 6], 3, true, true),
        (&[4, 5], 2, false, true),
        (&[4, 5], 2, true, false),
        (&[4, 6], 2, false, false),
        (&[4, 4], 2, false, false),
        (&[4, 5], 1, false, false),
    ];
    for (seen, delivered, is_finished, is_fine) in rows {
        let (seen, delivered) = (seen.to_vec(), Some(delivered));
        let readings = vec![Reading { first: 4, last: 6, seen, delivered, is_finished }];
        let history = History { readings, ..History::default() };
        assert_eq!(check(&history, &Truth::default()).is_empty(), is_fine, "{history:?}");
    }
}

#[test]
fn only_a_fallback_or_a_report_of_too_few_replicas_excuses_a_loss() {
    let (mut history, mut promises) = (History::default(), Promises::default());
    history.claims.extend([claim(1, Confirmed), claim(2, Duplicate), claim(3, Unknown)]);
    history.claims.push(Claim { is_told_fragile: true, ..claim(4, Confirmed) });
    promises.attribute(&history, Teller::Process { has_fallen_back: false });
    history.claims.push(claim(5, Confirmed));
    promises.attribute(&history, Teller::Process { has_fallen_back: true });
    promises.mark(&mut history);
    let firm = history.claims.iter().filter(|claim| claim.must_survive);
    assert!(firm.map(|claim| claim.effect).eq([1, 2]));
}

fn pop(end: PopEnd, must_survive: bool) -> Pop {
    let (queues, note) = (vec!["queue".into()], String::new());
    Pop {
        source: Source::Session,
        queues,
        count: 1,
        moves: false,
        end,
        must_survive,
        ended: 7,
        note,
    }
}

fn took(must_survive: bool) -> Pop {
    pop(PopEnd::Took { queue: "queue".into(), jobs: vec![7] }, must_survive)
}

/// The rule that is broken for the job 7, whose push is there.
fn judge_job(pops: &[Pop], spot: Option<Spot>, is_displaced: bool) -> Option<JobRule> {
    let history = History {
        claims: vec![claim(7, Confirmed)],
        pushes: vec![(7, "queue".into())],
        pops: pops.to_vec(),
        ..History::default()
    };
    let jobs = Vec::from_iter(spot.map(|spot| StoredJob { job: 7, key: "queue".into(), spot }));
    let displaced_jobs = Vec::from_iter(is_displaced.then_some(7));
    match &check(&history, &Truth { jobs, displaced_jobs, ..truth(&[7], &[]) })[..] {
        [] => None,
        [Violation::Job(rule, _)] => Some(*rule),
        others => panic!("{others:?}"),
    }
}

#[test]
fn a_job_is_delivered_once_or_is_still_in_its_queue() {
    let moved = Pop { moves: true, ..took(true) };
    let from_another = pop(PopEnd::Took { queue: "other".into(), jobs: vec![7] }, true);
    let rows = [
        (vec![took(true)], None, None),
        (vec![], Some(Spot::Waiting), None),
        (vec![moved.clone()], Some(Spot::Working), None),
        (vec![pop(PopEnd::Unknown, true)], None, None),
        (vec![took(false), took(false)], None, Some(JobRule::Doubled)),
        (vec![took(false)], Some(Spot::Waiting), Some(JobRule::Doubled)),
        (vec![pop(PopEnd::GaveUp, false)], None, Some(JobRule::Vanished)),
        (vec![pop(PopEnd::NotRun, true)], Some(Spot::Working), Some(JobRule::Vanished)),
        (vec![pop(PopEnd::GaveUp, false)], Some(Spot::Held), Some(JobRule::LeftHeld)),
        (vec![from_another], None, Some(JobRule::WrongQueue)),
        (vec![moved], None, Some(JobRule::WrongQueue)),
    ];
    for (pops, spot, rule) in rows {
        assert_eq!(judge_job(&pops, spot, false), rule, "{pops:?} {spot:?}");
    }
}

#[test]
fn a_failover_may_undo_only_a_pop_that_did_not_wait_for_replicas() {
    for must_survive in [false, true] {
        let gave_up = pop(PopEnd::GaveUp, must_survive);
        let rows = [
            (vec![took(must_survive), took(true)], None, JobRule::Doubled),
            (vec![gave_up.clone()], None, JobRule::Vanished),
            (vec![gave_up], Some(Spot::Held), JobRule::LeftHeld),
        ];
        for (pops, spot, rule) in rows {
            assert_eq!(judge_job(&pops, spot, true), must_survive.then_some(rule), "{pops:?}");
        }
    }
}
