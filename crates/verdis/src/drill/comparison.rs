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
    #[must_use]
    pub fn total(&self) -> u64 {
        self.total
    }

    /// Each command of either run, with how often it ran in `baseline` and here.
    #[must_use]
    pub fn beside<'a>(&'a self, baseline: &'a Self) -> BTreeMap<&'a str, (u64, u64)> {
        let names = self.commands.keys().chain(baseline.commands.keys());
        names.map(|name| (name.as_str(), (baseline.count(name), self.count(name)))).collect()
    }

    fn count(&self, command: &str) -> u64 {
        self.commands.get(command).map_or(0, |runs| runs.count)
    }

    /// Adds what ran more often than in `baseline` to `findings`, and takes out the resends and lost
    /// writes that were only guessed from the traffic and that the counts explain or clear.
    #[must_use]
    pub fn judge(&self, baseline: &Self, findings: &[Finding]) -> Vec<Finding> {
        let none = Runs::default();
        let extra: Vec<_> = (self.commands.iter())
            .filter_map(|(name, runs)| {
                runs.extra(name, baseline.commands.get(name).unwrap_or(&none))
            })
            .collect();
        let is_likely = |kind, name: &str| {
            let has_kind = |finding: &Finding| finding.kind == kind && finding.command() == name;
            findings
                .iter()
                .any(|finding| has_kind(finding) && finding.certainty == Certainty::Likely)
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
    #[must_use]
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
            let certainty = if is_likely { Certainty::Likely } else { Certainty::Inconclusive };
            Some(Finding {
                kind: FindingKind::MissingWrites,
                certainty,
                command: name.clone(),
                count,
            })
        };
        names.filter_map(missing).collect()
    }
}

impl Runs {
    fn extra(&self, command: &str, baseline: &Self) -> Option<Finding> {
        let (count, is_likely) = if self.count > baseline.count {
            (
                self.count - baseline.count,
                !is_repeatable(command) || self.distinct.len() > baseline.distinct.len(),
            )
        } else {
            // One write may have doubled and another been lost, or the program picks keys at random.
            let more = |(key, count): (&u64, &u64)| count.checked_sub(*baseline.by_key.get(key)?);
            (self.by_key.iter().filter_map(more).sum(), false)
        };
        let certainty = if is_likely { Certainty::Likely } else { Certainty::Inconclusive };
        (count > 0 && self.effect.can_double()).then(|| Finding {
            kind: FindingKind::ExtraWrites,
            certainty,
            command: command.to_owned(),
            count,
        })
    }
}
