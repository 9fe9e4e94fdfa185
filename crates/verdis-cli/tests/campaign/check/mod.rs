//! Compares a history with the truth. No I/O, and no code of the library.

mod describe;
mod queues;
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};

pub(crate) use self::describe::describe;
pub(crate) use self::queues::check_jobs;
use self::queues::{JobRule, Trail};
use crate::history::{Claim, Effect, FoundCommit, History, Incident, Reading, Run, Truth, Word};

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    /// A rule about one effect is broken, given all that was said about it.
    Effect(Rule, Vec<Claim>, Vec<Run>),
    /// A server holds an effect that nobody sent.
    Stray(Effect),
    TornGroup(Vec<Claim>),
    CommittedTwice(Vec<Claim>),
    NoSuchCommit(FoundCommit),
    /// The second of two effects ran before the first.
    OutOfOrder(Vec<Claim>),
    /// The second of two effects is there without the first.
    Hole(Vec<Claim>),
    LostUpdate {
        counter: usize,
    },
    /// A new write got this reply, which is that of another call's run.
    TakenForRetry {
        reply: i64,
    },
    /// The same write ran more often than it was made.
    RetryRanAgain,
    Job(JobRule, Trail),
    WrongEntries(Reading),
    Incident(Incident),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    RanTwice,
    ConfirmedButNeverRan,
    /// It was promised to outlive a failover, and is gone.
    Lost,
    DeniedButRan,
    /// Two calls were told that they applied it, or one that another did where no other can have.
    WrongAuthor,
    WrongReply,
    WrongDatabase,
}

pub(crate) fn check(history: &History, truth: &Truth) -> Vec<Violation> {
    let mut violations: Vec<_> =
        history.incidents.iter().cloned().map(Violation::Incident).collect();
    let mut claims = history.claims.clone();
    claims.sort_by_key(|claim| claim.effect);
    for claims in claims.chunk_by(|one, other| one.effect == other.effect) {
        let runs = truth.runs_of(claims[0].effect);
        let rule = broken_rule(claims, runs);
        violations.extend(rule.map(|rule| Violation::Effect(rule, claims.to_vec(), runs.to_vec())));
    }
    let claims_of = |effect: Effect| {
        let first = claims.partition_point(|claim| claim.effect < effect);
        claims[first..].iter().take_while(move |claim| claim.effect == effect)
    };
    let said = |effects: &[Effect]| effects.iter().flat_map(|&e| claims_of(e)).cloned().collect();
    let repeated: BTreeSet<_> = history.repeats.iter().map(|repeat| repeat.effect).collect();
    let is_stray =
        |&effect: &Effect| claims_of(effect).next().is_none() && !repeated.contains(&effect);
    violations.extend(truth.runs.keys().copied().filter(is_stray).map(Violation::Stray));
    violations.extend(repeated.iter().filter_map(|&effect| miscounted(effect, history, truth)));

    let kept = |effects: &[Effect]| effects.iter().filter_map(|&e| truth.kept(e)).count();
    let torn = history.groups.iter().filter(|group| ![0, group.len()].contains(&kept(group)));
    violations.extend(torn.map(|group| Violation::TornGroup(said(group))));
    let doubled = history.rivals.iter().filter(|rivals| kept(rivals) > 1);
    violations.extend(doubled.map(|rivals| Violation::CommittedTwice(said(rivals))));
    let swapped = history.orders.iter().filter_map(|order| swapped_pair(order, truth));
    violations.extend(swapped.map(|pair| Violation::OutOfOrder(said(&pair))));
    let is_hole = |pair: &&[Effect]| truth.kept(pair[0]).is_none() && truth.kept(pair[1]).is_some();
    let holes = history.chains.iter().filter_map(|chain| chain.windows(2).find(is_hole));
    violations.extend(holes.map(|pair| Violation::Hole(said(pair))));

    let made_up = history.found_commits.iter().filter(|found| !is_true(found, truth));
    violations.extend(made_up.cloned().map(Violation::NoSuchCommit));
    violations.extend(lost_updates(history, truth));
    violations.extend(check_jobs(history, truth));
    let misread = history.readings.iter().filter(|reading| !is_faithful(reading));
    violations.extend(misread.cloned().map(Violation::WrongEntries));
    violations
}

/// `claims` are those of every call that sent one effect.
fn broken_rule(claims: &[Claim], runs: &[Run]) -> Option<Rule> {
    let count = |word| claims.iter().filter(|claim| claim.word == word).count();
    let confirmed = count(Word::Confirmed) + count(Word::RanWithoutReply);
    let duplicates = count(Word::Duplicate);
    let authors =
        confirmed + count(Word::Unknown) + count(Word::Dropped) + count(Word::FailedWithEffects);
    let kept = runs.iter().filter(|run| !run.is_lost).count();
    // A run that was lost along with its record is as if it had never been.
    let counted = if claims[0].source.is_recorded() { kept } else { runs.len() };
    // Another client can see an unknown call's run before a failover loses it.
    // The first call's follow-up then truly reports that nothing ran.
    let has_lost_author = counted < runs.len() && claims.iter().any(|claim| claim.was_unknown);
    let lacks_author = duplicates > 0 && authors == 0 && !has_lost_author;
    let has_wrong_reply = |claim: &Claim| {
        let is_due = matches!(claim.word, Word::Confirmed | Word::Duplicate);
        match claim.reply {
            Some(reply) => !is_due || runs.iter().all(|run| run.position != reply),
            None => is_due && claim.source.always_has_reply(),
        }
    };
    let rules = [
        (Rule::RanTwice, counted > 1),
        (Rule::ConfirmedButNeverRan, runs.is_empty() && confirmed + duplicates > 0),
        (Rule::Lost, kept == 0 && claims.iter().any(|claim| claim.must_survive)),
        (Rule::WrongAuthor, confirmed > runs.len() || lacks_author),
        (Rule::DeniedButRan, counted > 0 && (authors == 0 || count(Word::Voided) > 0)),
        (Rule::WrongDatabase, runs.iter().any(|run| run.is_misplaced)),
        (Rule::WrongReply, claims.iter().any(has_wrong_reply)),
    ];
    rules.into_iter().find_map(|(rule, is_broken)| is_broken.then_some(rule))
}

/// Each confirmation of a repeated effect has a run of its own, and each run a call of its own.
fn miscounted(effect: Effect, history: &History, truth: &Truth) -> Option<Violation> {
    let calls = || history.repeats.iter().filter(|repeat| repeat.effect == effect);
    let mut unclaimed: HashMap<i64, usize> = HashMap::new();
    for run in truth.runs_of(effect) {
        *unclaimed.entry(run.position).or_default() += 1;
    }
    for reply in calls().filter_map(|repeat| repeat.reply) {
        match unclaimed.get_mut(&reply) {
            Some(count @ 1..) => *count -= 1,
            _ => return Some(Violation::TakenForRetry { reply }),
        }
    }
    let kept = truth.runs_of(effect).iter().filter(|run| !run.is_lost).count();
    (kept > calls().count()).then_some(Violation::RetryRanAgain)
}

fn swapped_pair(order: &[Effect], truth: &Truth) -> Option<[Effect; 2]> {
    let mut latest: HashMap<&str, &Run> = HashMap::new();
    order.iter().filter_map(|&effect| truth.kept(effect)).find_map(|run| {
        let before = latest.insert(&run.key, run)?;
        (before.position > run.position).then_some([before.effect, run.effect])
    })
}

fn is_true(found: &FoundCommit, truth: &Truth) -> bool {
    let mut runs = found.rivals.iter().flat_map(|&effect| truth.runs_of(effect));
    runs.any(|run| Some(run.position) == found.reply && !(run.is_lost && found.must_survive))
}

/// A counter at n was reached by n commits, which read each number from 0 to n - 1.
fn lost_updates(history: &History, truth: &Truth) -> impl Iterator<Item = Violation> {
    let mut reads: BTreeMap<usize, Vec<i64>> = BTreeMap::new();
    for update in history.updates.iter().filter(|update| truth.kept(update.effect).is_some()) {
        reads.entry(update.counter).or_default().push(update.read);
    }
    truth.counters.iter().enumerate().filter_map(move |(counter, &value)| {
        let mut reads = reads.remove(&counter).unwrap_or_default();
        reads.sort_unstable();
        (!reads.into_iter().eq(0..value)).then_some(Violation::LostUpdate { counter })
    })
}

/// The sink saw the window in order, from its start, and all of it if the replay says so.
fn is_faithful(reading: &Reading) -> bool {
    let wanted = if reading.is_finished { usize::MAX } else { reading.seen.len() };
    (reading.first..=reading.last).take(wanted).eq(reading.seen.iter().copied())
        && reading.delivered.is_none_or(|delivered| delivered == reading.seen.len() as u64)
}
