//! Compares the writes of a run under faults with those of a run without. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::effect::{Effect, is_repeatable};
use super::{Certainty, Finding, FindingKind};

/// The writes that a server ran, by command, without their keys and values.
#[derive(Debug, Default)]
pub struct Writes {
    commands: BTreeMap<String, Runs>,
    total: u64,
}

#[derive(Debug, Default)]
struct Runs {
    count: u64,
    by_key: HashMap<u64, u64>,
    distinct: HashSet<u64>,
    effect: Effect,
}

impl Writes {
    pub(super) fn add(&mut self, command: String, effect: Effect, key: u64, arguments: u64) {
        let runs = self.commands.entry(command).or_default();
        runs.count += 1;
        self.total += 1;
        *runs.by_key.entry(key).or_default() += 1;
        runs.distinct.insert(arguments);
        runs.effect = effect;
    }

    /// How many there are.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// Each command of either run, with how often it ran in `baseline` and here.
    pub fn beside<'a>(&'a self, baseline: &'a Self) -> BTreeMap<&'a str, (u64, u64)> {
        let names = self.commands.keys().chain(baseline.commands.keys());
        names.map(|name| (name.as_str(), (baseline.count(name), self.count(name)))).collect()
    }

    fn count(&self, command: &str) -> u64 {
        self.commands.get(command).map_or(0, |runs| runs.count)
    }

    /// Adds what ran more often than in `baseline` to `findings`, and takes out the resends and lost
    /// writes that were only guessed from the traffic and that the counts explain or clear.
    pub fn judge(&self, baseline: &Self, findings: &[Finding]) -> Vec<Finding> {
        let none = Runs::default();
        let extra: Vec<_> = (self.commands.iter())
            .filter_map(|(name, runs)| {
                runs.extra(name, baseline.commands.get(name).unwrap_or(&none))
            })
            .collect();
        let is_likely = |kind, name: &str| {
            let mut likely = findings.iter().filter(|found| found.certainty == Certainty::Likely);
            likely.any(|found| found.kind == kind && found.command == name)
        };
        let stays = |finding: &&Finding| {
            let name = finding.command();
            let is_extra = extra.iter().any(|extra| extra.command() == name);
            // A double and a loss make the count come out right.
            let is_offset = finding.certainty == Certainty::Likely
                && is_likely(FindingKind::Resent, name)
                && is_likely(FindingKind::LostWrite, name);
            match finding.kind {
                // A program that doubles one write and then stops early runs fewer.
                FindingKind::Resent => {
                    is_offset
                        || self.count(name) < baseline.count(name)
                        || (is_extra && finding.certainty == Certainty::Likely)
                }
                FindingKind::LostWrite => is_offset,
                _ => true,
            }
        };
        findings.iter().filter(stays).chain(&extra).cloned().collect()
    }

    /// What ran less often than in each of these runs without faults.
    pub fn missing(&self, baselines: &[&Self]) -> Vec<Finding> {
        let none = Runs::default();
        let names = baselines.first().into_iter().flat_map(|first| first.commands.keys());
        let missing = |name: &String| {
            let all = baselines.iter().map(|writes| writes.commands.get(name).unwrap_or(&none));
            let expected =
                all.min_by_key(|runs| runs.count).filter(|runs| runs.effect == Effect::Gives)?;
            let runs = self.commands.get(name).unwrap_or(&none);
            let count = expected.count.checked_sub(runs.count).filter(|count| *count > 0)?;
            let is_likely = !is_repeatable(name) || runs.distinct.len() < expected.distinct.len();
            let (kind, certainty) = (FindingKind::MissingWrites, Certainty::of(is_likely));
            Some(Finding { kind, certainty, command: name.clone(), count })
        };
        names.filter_map(missing).collect()
    }
}

impl Runs {
    fn extra(&self, command: &str, baseline: &Self) -> Option<Finding> {
        let (count, is_likely) = if self.count > baseline.count {
            let has_new = self.distinct.len() > baseline.distinct.len();
            (self.count - baseline.count, has_new || !is_repeatable(command))
        } else {
            // One write may have doubled and another been lost, or the program picks keys at random.
            let more = |(key, count): (&u64, &u64)| count.checked_sub(*baseline.by_key.get(key)?);
            (self.by_key.iter().filter_map(more).sum(), false)
        };
        let (kind, certainty) = (FindingKind::ExtraWrites, Certainty::of(is_likely));
        let finding = || Finding { kind, certainty, command: command.to_owned(), count };
        (count > 0 && self.effect.can_double()).then(finding)
    }
}

/// The same finding if it is an unsafe retry, and otherwise an inconclusive one.
pub fn with_loss_in_doubt(finding: Finding) -> Finding {
    let certainty =
        if finding.kind.is_loss() { Certainty::Inconclusive } else { finding.certainty };
    Finding { certainty, ..finding }
}
