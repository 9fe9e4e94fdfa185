//! Compares a history with the truth. No I/O, and no code of the library.

use std::collections::BTreeMap;

use crate::history::{Claim, Effect, History, Reading, Source, Truth, Word};

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    /// A rule about one effect is broken, given all that was said about it.
    Effect(Rule, Vec<Claim>),
    /// The server holds an effect that nobody sent.
    Stray(Effect),
    TornGroup(Vec<Effect>),
    CommittedTwice(Vec<Effect>),
    LostUpdate {
        counter: usize,
    },
    WrongEntries(Reading),
    Hung(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    RanTwice,
    ConfirmedButNeverRan,
    DeniedButRan,
    /// Two calls were told that they applied it, or one that another did where no other can have.
    WrongAuthor,
    WrongReply,
}

pub(crate) fn check(history: &History, truth: &Truth) -> Vec<Violation> {
    let mut violations: Vec<_> = history.hung.iter().copied().map(Violation::Hung).collect();
    let mut claims = history.claims.clone();
    claims.sort_by_key(|claim| claim.effect);
    for claims in claims.chunk_by(|one, other| one.effect == other.effect) {
        let rule = broken_rule(claims, truth.sums.get(&claims[0].effect).copied());
        violations.extend(rule.map(|rule| Violation::Effect(rule, claims.to_vec())));
    }
    let is_stray = |effect: &Effect| claims.binary_search_by_key(effect, |c| c.effect).is_err();
    violations.extend(truth.sums.keys().copied().filter(is_stray).map(Violation::Stray));

    let ran = |effects: &[Effect]| effects.iter().filter(|e| truth.sums.contains_key(e)).count();
    let torn = history.groups.iter().filter(|group| ![0, group.len()].contains(&ran(group)));
    violations.extend(torn.cloned().map(Violation::TornGroup));
    let doubled = history.rivals.iter().filter(|rivals| ran(rivals) > 1);
    violations.extend(doubled.cloned().map(Violation::CommittedTwice));

    violations.extend(lost_updates(history, truth));
    let misread = history.readings.iter().filter(|reading| !is_faithful(reading));
    violations.extend(misread.cloned().map(Violation::WrongEntries));
    violations
}

/// `claims` are those of every call that sent one effect, and `sum` is its field on the server.
fn broken_rule(claims: &[Claim], sum: Option<i64>) -> Option<Rule> {
    let effect = claims[0].effect;
    let count = |word| claims.iter().filter(|claim| claim.word == word).count();
    let (confirmed, duplicates) = (count(Word::Confirmed), count(Word::Duplicate));
    let authors =
        confirmed + count(Word::Unknown) + count(Word::Dropped) + count(Word::FailedWithEffects);
    let has_wrong_reply = |claim: &Claim| {
        let is_due = matches!(claim.word, Word::Confirmed | Word::Duplicate);
        claim.reply != (is_due && claim.source != Source::Replay).then_some(effect)
    };
    match sum {
        Some(sum) if sum != effect => Some(Rule::RanTwice),
        None if confirmed + duplicates > 0 => Some(Rule::ConfirmedButNeverRan),
        _ if confirmed > 1 || (duplicates > 0 && authors == 0) => Some(Rule::WrongAuthor),
        Some(_) if authors == 0 || count(Word::Voided) > 0 => Some(Rule::DeniedButRan),
        _ => claims.iter().any(has_wrong_reply).then_some(Rule::WrongReply),
    }
}

/// A counter at n was reached by n commits, which read each number from 0 to n - 1.
fn lost_updates(history: &History, truth: &Truth) -> impl Iterator<Item = Violation> {
    let mut reads: BTreeMap<usize, Vec<i64>> = BTreeMap::new();
    for update in history.updates.iter().filter(|update| truth.sums.contains_key(&update.effect)) {
        reads.entry(update.counter).or_default().push(update.read);
    }
    truth.counters.iter().enumerate().filter_map(move |(counter, &value)| {
        let mut reads = reads.remove(&counter).unwrap_or_default();
        reads.sort_unstable();
        (!reads.into_iter().eq(0..value)).then_some(Violation::LostUpdate { counter })
    })
}

/// The closure saw the window in order, from its start, and all of it if the replay says so.
fn is_faithful(reading: &Reading) -> bool {
    let wanted = if reading.is_finished { usize::MAX } else { reading.seen.len() };
    (reading.first..=reading.last).take(wanted).eq(reading.seen.iter().copied())
        && reading.delivered.is_none_or(|delivered| delivered == reading.seen.len() as u64)
}
