//! Marks what no failover may lose: all that Verdis confirmed while it waited for every replica.

use std::sync::Arc;
use std::time::Instant;

use crate::fleet::Fallbacks;
use crate::history::History;

/// Who gave a caller its verdicts.
pub(crate) enum Teller {
    /// One of these clients or proxies.
    Watched(Vec<Arc<Fallbacks>>),
    /// A process of the caller's own.
    Process { has_fallen_back: bool },
}

/// How many claims, found commits and pops a history had.
type Lengths = [usize; 3];

#[derive(Default)]
pub(crate) struct Promises(Vec<(Lengths, Teller, Instant)>);

impl Promises {
    /// All that is new in the history came from `teller`.
    pub(crate) fn attribute(&mut self, history: &History, teller: Teller) {
        let lengths = [history.claims.len(), history.found_commits.len(), history.pops.len()];
        self.0.push((lengths, teller, Instant::now()));
    }

    pub(crate) fn mark(self, history: &mut History) {
        let mut starts = Lengths::default();
        for (ends, teller, moment) in self.0 {
            let [claims, commits, pops] = std::array::from_fn(|kind| starts[kind]..ends[kind]);
            starts = ends;
            let has_waited = match teller {
                Teller::Watched(all) => all.iter().all(|one| one.had_none_at(moment)),
                Teller::Process { has_fallen_back } => !has_fallen_back,
            };
            if !has_waited {
                continue;
            }
            for claim in &mut history.claims[claims] {
                claim.must_survive |= claim.word.says_it_ran() && !claim.is_told_fragile;
            }
            for commit in &mut history.found_commits[commits] {
                commit.must_survive |= !commit.is_told_fragile;
            }
            history.pops[pops].iter_mut().for_each(|pop| pop.must_survive = true);
        }
    }
}
