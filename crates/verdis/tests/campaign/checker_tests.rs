//! Each of the checker's rules can fail.

use crate::checker::{Rule, Violation, check};
use crate::history::Word::{Confirmed, Dropped, Duplicate, Failed, NotRun, Unknown, Voided};
use crate::history::{Claim, Effect, History, Reading, Source, Truth, Update, Word};

fn claim(effect: Effect, word: Word) -> Claim {
    let reply = matches!(word, Confirmed | Duplicate).then_some(effect);
    Claim { effect, source: Source::Once, word, reply }
}

fn truth(ran: &[Effect], counters: &[i64]) -> Truth {
    let mut truth = Truth { counters: counters.to_vec(), ..Truth::default() };
    ran.iter().for_each(|&effect| *truth.sums.entry(effect).or_default() += effect);
    truth
}

fn both_unknown() -> History {
    History { claims: vec![claim(1, Unknown), claim(2, Unknown)], ..History::default() }
}

#[test]
fn every_word_is_held_against_the_number_of_runs() {
    let rows: [(&[Word], usize, Option<Rule>); 14] = [
        (&[Confirmed], 1, None),
        (&[Unknown], 0, None),
        (&[Unknown], 1, None),
        (&[NotRun, Confirmed], 1, None),
        (&[Dropped, Duplicate], 1, None),
        (&[Confirmed], 2, Some(Rule::RanTwice)),
        (&[Unknown], 2, Some(Rule::RanTwice)),
        (&[Confirmed], 0, Some(Rule::ConfirmedButNeverRan)),
        (&[Unknown, Duplicate], 0, Some(Rule::ConfirmedButNeverRan)),
        (&[NotRun], 1, Some(Rule::DeniedButRan)),
        (&[Failed], 1, Some(Rule::DeniedButRan)),
        (&[Unknown, Voided], 1, Some(Rule::DeniedButRan)),
        (&[Confirmed, Confirmed], 1, Some(Rule::WrongAuthor)),
        (&[NotRun, Duplicate], 1, Some(Rule::WrongAuthor)),
    ];
    for (words, runs, rule) in rows {
        let claims: Vec<_> = words.iter().map(|&word| claim(7, word)).collect();
        let history = History { claims: claims.clone(), ..History::default() };
        let expected = rule.map(|rule| Violation::Effect(rule, claims));
        assert_eq!(check(&history, &truth(&vec![7; runs], &[])), Vec::from_iter(expected));
    }
}

#[test]
fn another_callers_reply_a_stray_effect_and_a_hang_are_found() {
    let claims = vec![Claim { reply: Some(2), ..claim(1, Confirmed) }];
    let history = History { claims: claims.clone(), hung: vec!["a batch"], ..History::default() };
    assert_eq!(
        check(&history, &truth(&[1, 2], &[])),
        [
            Violation::Hung("a batch"),
            Violation::Effect(Rule::WrongReply, claims),
            Violation::Stray(2)
        ]
    );
}

#[test]
fn a_group_runs_whole_and_a_transaction_commits_one_attempt() {
    let history = History { groups: vec![vec![1, 2]], rivals: vec![vec![1, 2]], ..both_unknown() };
    assert_eq!(check(&history, &truth(&[], &[])), []);
    assert_eq!(check(&history, &truth(&[1], &[])), [Violation::TornGroup(vec![1, 2])]);
    assert_eq!(check(&history, &truth(&[1, 2], &[])), [Violation::CommittedTwice(vec![1, 2])]);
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
