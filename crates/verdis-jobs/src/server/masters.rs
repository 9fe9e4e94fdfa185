//! Notices that a server has restarted or lost keys while a file was sent.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use verdis::internal::ask_masters;

use crate::file::Run;
use crate::report::{Caller, Loss, Notice};
use crate::time::briefly;

/// What each master has counted, by its run id. Those that do not answer INFO are left out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Masters(BTreeMap<String, Option<MasterCounts>>);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct MasterCounts {
    evicted: u64,
    flushes: u64,
    /// A digest of its replication id, which changes if it has been a replica in between.
    #[serde(skip)]
    history: Option<blake3::Hash>,
    /// A master keeps a backlog while it has replicas, and for a time after.
    #[serde(skip)]
    has_backlog: bool,
}

impl Masters {
    pub(crate) async fn ask(run: &Run) -> Self {
        let asked = ask_masters(&run.client, &[&["INFO"], &["INFO", "commandstats"]]);
        let masters = briefly(asked).await.unwrap_or_default();
        Self(masters.iter().filter_map(|texts| parse(&texts.concat())).collect())
    }

    pub(crate) fn of_run_id(run_id: String) -> Self {
        Self([(run_id, None)].into())
    }

    /// Whether it is certain that the same processes have been the masters all along.
    pub(crate) fn is_undisturbed(&self, now: &Self) -> bool {
        let history = |counts: &Option<MasterCounts>| counts.map(|counts| counts.history);
        !self.0.is_empty()
            && self.0.keys().eq(now.0.keys())
            && self.0.values().map(history).eq(now.0.values().map(history))
    }

    pub(crate) fn have_had_replicas(&self) -> bool {
        self.0.values().flatten().any(|counts| counts.has_backlog)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn losses(&self, now: &Self) -> Vec<Loss> {
        let lacks = |one: &Self, other: &Self| other.0.keys().any(|id| !one.0.contains_key(id));
        let growth = |count: fn(MasterCounts) -> u64| -> u64 {
            let pairs = self.0.iter().filter_map(|(id, before)| before.zip(*now.0.get(id)?));
            pairs.map(|(before, now)| count(now).saturating_sub(count(before))).sum()
        };
        let evicted = growth(|counts| counts.evicted);
        let flushes = growth(|counts| counts.flushes);
        let losses = [
            (lacks(now, self) && lacks(self, now)).then_some(Loss::Replaced),
            (evicted > 0).then_some(Loss::Evicted(evicted)),
            (flushes > 0).then_some(Loss::Flushed),
        ];
        losses.into_iter().flatten().collect()
    }
}

impl Run {
    /// Returns whether it has warned. A restart is no news if the run `has_checked` that its lines are there.
    pub(crate) fn warn_of(&self, losses: &[Loss], has_checked: bool, caller: Caller<'_>) -> bool {
        let is_news = |loss: &&Loss| match loss {
            Loss::Replaced => !has_checked,
            Loss::Evicted(_) => true,
            Loss::Flushed => !self.file.has_flush,
        };
        losses.iter().filter(is_news).for_each(|loss| caller.notify(Notice::Loss(*loss)));
        losses.iter().any(|loss| is_news(&loss))
    }
}

fn parse(info: &str) -> Option<(String, Option<MasterCounts>)> {
    let fields: BTreeMap<_, _> = info.lines().filter_map(|line| line.split_once(':')).collect();
    // A command's line reads `calls=3,usec=...`.
    let count = |name| {
        fields
            .get(name)
            .and_then(|text| text.split([',', '=']).find_map(|part| part.parse::<u64>().ok()))
    };
    let flushes = ["cmdstat_flushall", "cmdstat_flushdb"].into_iter().filter_map(count).sum();
    let history = fields.get("master_replid").map(|id| blake3::hash(id.as_bytes()));
    let has_backlog = count("repl_backlog_active") == Some(1);
    let counts = count("evicted_keys").map(|evicted| MasterCounts {
        evicted,
        flushes,
        history,
        has_backlog,
    });
    Some(((*fields.get("run_id")?).to_owned(), counts))
}
