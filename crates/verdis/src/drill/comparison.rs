//! Compares the writes of a run under faults with those of a run without. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Certainty, Finding, FindingKind};

/// Commands that leave the same data when they run twice in a row. Clients repeat these on purpose, as when
/// they declare their queues after a reconnect.
const REPEATABLE: &str = "DEL EXPIRE EXPIREAT HDEL HMSET HSET HSETNX MSET PERSIST PEXPIRE PEXPIREAT PFADD \
    PSETEX SADD SET SETBIT SETEX SETNX SREM UNLINK XACK XDEL XGROUP ZREM";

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
}

impl Writes {
    pub(super) fn add(&mut self, command: String, key: u64, arguments: u64) {
        let runs = self.commands.entry(command).or_default();
        (runs.count, self.total) = (runs.count + 1, self.total + 1);
        *runs.by_key.entry(key).or_default() += 1;
        runs.distinct.insert(arguments);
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

    /// Adds what ran more often than in `baseline` to `findings`, and takes out the resends that were only
    /// guessed from equal bytes and that the counts explain or clear.
    #[must_use]
    pub fn judge(&self, baseline: &Self, mut findings: Vec<Finding>) -> Vec<Finding> {
        let none = Runs::default();
        let extra: Vec<_> = (self.commands.iter())
            .filter_map(|(name, runs)| {
                runs.extra(name, baseline.commands.get(name).unwrap_or(&none))
            })
            .collect();
        findings.retain(|finding| {
            let name = finding.command();
            let is_extra = extra.iter().any(|extra| extra.command() == name);
            // A program that doubles one write and then stops early runs fewer.
            finding.kind != FindingKind::Resent
                || self.count(name) < baseline.count(name)
                || (is_extra && finding.certainty == Certainty::Likely)
        });
        [findings, extra].concat()
    }
}

impl Runs {
    fn extra(&self, command: &str, baseline: &Self) -> Option<Finding> {
        let (count, is_likely) = if self.count > baseline.count {
            let is_repeatable = REPEATABLE.split(' ').any(|name| name == command);
            (
                self.count - baseline.count,
                !is_repeatable || self.distinct.len() > baseline.distinct.len(),
            )
        } else {
            // One write may have doubled and another been lost, or the program picks keys at random.
            let more = |(key, count): (&u64, &u64)| count.checked_sub(*baseline.by_key.get(key)?);
            (self.by_key.iter().filter_map(more).sum(), false)
        };
        let certainty = if is_likely { Certainty::Likely } else { Certainty::Inconclusive };
        (count > 0).then(|| Finding {
            kind: FindingKind::ExtraWrites,
            certainty,
            command: command.to_owned(),
            count,
        })
    }
}
