//! Reads a server's effects without the library.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use testkit::cmd;
use verdis::redis::{self, RedisResult};

use super::queues::{jobs_named_in, stored_jobs};
use super::{Servers, Topology, poll};
use crate::history::{Effect, Run, StoredJob};
use crate::layout::{self, KEY_PATTERN, PLACEHOLDER};

pub(super) struct Contents {
    /// The effects in each key of each database, in the order in which they ran.
    effects: HashMap<(i64, String), Vec<Effect>>,
    pub(super) jobs: Vec<StoredJob>,
}

/// What failovers have undone.
#[derive(Clone, Default)]
pub(super) struct Losses {
    pub(super) runs: Vec<Run>,
    pub(super) displaced_jobs: Vec<Effect>,
}

impl Losses {
    /// `older` has taken the place of `newer`. `undone` has the commands that it lacks.
    pub(super) fn add(&mut self, newer: Contents, older: &Contents, undone: &[u8]) {
        let [before, after] = [&newer, older].map(|one| HashSet::<_>::from_iter(&one.jobs));
        let displaced = before.symmetric_difference(&after).map(|stored| stored.job);
        // A job that was put back and then popped again is in the same place in both.
        let mut jobs: HashSet<_> = displaced.chain(jobs_named_in(undone)).collect();
        for run in newer.lost_to(older) {
            // A lost push counts as a run, and so must not count here too.
            jobs.remove(&run.effect);
            self.runs.push(run);
        }
        self.displaced_jobs.extend(jobs);
    }
}

fn runs((database, key): (i64, String), effects: Vec<Effect>) -> impl Iterator<Item = Run> {
    let is_misplaced = layout::database_of(&key) != database;
    let key: Arc<str> = key.into();
    let positioned = (1..).zip(effects).filter(|(_, effect)| *effect != PLACEHOLDER);
    positioned.map(move |(position, effect)| Run {
        effect,
        key: key.clone(),
        position,
        is_lost: false,
        is_misplaced,
    })
}

impl Contents {
    pub(super) fn into_runs(self) -> impl Iterator<Item = Run> {
        self.effects.into_iter().flat_map(|(key, effects)| runs(key, effects))
    }

    /// What this has and an older copy of it lacks.
    fn lost_to(self, older: &Self) -> impl Iterator<Item = Run> {
        self.effects.into_iter().flat_map(|(key, effects)| {
            let old = older.effects.get(&key).into_iter().flatten();
            let shared = effects.iter().zip(old).take_while(|(one, other)| one == other).count();
            let lost = runs(key, effects).filter(move |run| run.position > shared as i64);
            lost.map(|run| Run { is_lost: true, ..run })
        })
    }
}

impl Servers {
    /// It is exact only if nothing is writing to the node.
    pub(super) fn contents(&self, node: usize) -> Contents {
        let mut contents = None;
        // A Cluster that has just missed a heartbeat refuses reads for a moment.
        let mut last_error = String::new();
        poll("a node's contents can be read", || {
            contents = self
                .try_contents(node)
                .inspect_err(|error| {
                    if std::mem::replace(&mut last_error, error.to_string()) != last_error {
                        eprintln!("reading a node again after: {error}");
                    }
                })
                .ok();
            contents.is_some()
        });
        contents.unwrap()
    }

    fn try_contents(&self, node: usize) -> RedisResult<Contents> {
        let (mut connection, mut contents) = (self.nodes[node].server.connect()?, HashMap::new());
        let mut jobs = Vec::new();
        if self.topology == Topology::Cluster {
            cmd("READONLY").exec(&mut connection)?;
        }
        for &database in layout::databases(self.topology) {
            cmd("SELECT").arg(database).exec(&mut connection)?;
            let keys: Vec<String> = cmd("KEYS").arg(KEY_PATTERN).query(&mut connection)?;
            let (strings, keys): (Vec<_>, Vec<_>) =
                keys.into_iter().partition(|key| layout::is_large_string(key));
            for key in strings {
                let text: String = cmd("GET").arg(&key).query(&mut connection)?;
                let numbers = text.split_whitespace();
                contents.insert((database, key), numbers.map(|n| n.parse().unwrap()).collect());
            }
            jobs.extend(stored_jobs(&mut connection)?);
            let (copies, lists): (Vec<_>, Vec<_>) =
                keys.into_iter().partition(|key| layout::base_of_copy(key).is_some());
            let mut reads = redis::pipe();
            lists.iter().for_each(|key| _ = reads.lrange(key, 0, -1));
            let held: Vec<Vec<Effect>> =
                if lists.is_empty() { Vec::new() } else { reads.query(&mut connection)? };
            contents.extend(lists.into_iter().map(|key| (database, key)).zip(held));
            for key in copies {
                let entries: Vec<(String, HashMap<String, i64>)> =
                    cmd("XRANGE").arg(&key).arg("-").arg("+").query(&mut connection)?;
                let base = layout::base_of_copy(&key).unwrap();
                let effects = entries.iter().map(|(_, fields)| base + fields["n"]).collect();
                contents.insert((database, key), effects);
            }
        }
        Ok(Contents { effects: contents, jobs })
    }
}
