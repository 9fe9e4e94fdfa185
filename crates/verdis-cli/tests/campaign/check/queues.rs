//! Each job that a server took is delivered once, or is still in its queue.

use std::collections::HashMap;

use super::Violation;
use crate::history::{Effect, History, Pop, PopEnd, Spot, StoredJob, Truth};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JobRule {
    /// Workers got it twice, or one got it and it is still there.
    Doubled,
    Vanished,
    /// It is in one of Verdis's own lists.
    LeftHeld,
    WrongQueue,
}

/// All that is known of one job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Trail {
    pub(crate) job: Effect,
    pub(crate) queue: String,
    pub(crate) deliveries: Vec<Pop>,
    stored: Vec<StoredJob>,
    /// How often its push is there.
    pushes: usize,
    /// How often a failover undid its push, or a step after that.
    undone: usize,
    /// For whoever reads a violation: the next pops on its queue that ended without a reply.
    suspects: Vec<Pop>,
}

pub(crate) fn check_jobs(history: &History, truth: &Truth) -> Vec<Violation> {
    let mut trails: HashMap<Effect, Trail> = HashMap::new();
    for (job, queue) in &history.pushes {
        let runs = truth.runs_of(*job);
        let pushes = runs.iter().filter(|run| !run.is_lost).count();
        let trail = Trail { pushes, undone: runs.len() - pushes, ..Trail::default() };
        trails.insert(*job, Trail { queue: queue.clone(), ..trail });
    }
    for pop in &history.pops {
        let PopEnd::Took { jobs, .. } = &pop.end else { continue };
        jobs.iter().for_each(|job| trails.entry(*job).or_default().deliveries.push(pop.clone()));
    }
    truth.jobs.iter().for_each(|one| trails.entry(one.job).or_default().stored.push(one.clone()));
    truth.displaced_jobs.iter().for_each(|job| trails.entry(*job).or_default().undone += 1);

    // A pop that stayed unknown may have taken as many jobs as it asked for.
    let mut in_doubt: HashMap<&str, usize> = HashMap::new();
    for pop in history.pops.iter().filter(|pop| pop.end == PopEnd::Unknown) {
        pop.queues.iter().for_each(|queue| *in_doubt.entry(queue).or_default() += pop.count);
    }
    let judge = |(job, trail): (Effect, Trail)| {
        let rule = broken_rule(&trail, &history.pops)?;
        match in_doubt.get_mut(trail.queue.as_str()) {
            Some(left @ 1..) if rule == JobRule::Vanished => *left -= 1,
            _ => {
                let suspects = suspects(job, &trail.queue, &history.pops);
                return Some(Violation::Job(rule, Trail { job, suspects, ..trail }));
            }
        }
        None
    };
    trails.into_iter().filter_map(judge).collect()
}

fn suspects(job: Effect, queue: &String, pops: &[Pop]) -> Vec<Pop> {
    let is_open = |pop: &&Pop| !matches!(pop.end, PopEnd::Took { .. } | PopEnd::Nothing);
    let later = pops.iter().filter(|pop| pop.ended >= job && pop.queues.contains(queue));
    let mut suspects: Vec<_> = later.filter(is_open).cloned().collect();
    suspects.sort_by_key(|pop| pop.ended);
    suspects.truncate(4);
    suspects
}

fn broken_rule(trail: &Trail, pops: &[Pop]) -> Option<JobRule> {
    let stored = |spot| trail.stored.iter().filter(|one| one.spot == spot).count();
    let left = stored(Spot::Waiting) + stored(Spot::Held);
    let firm = trail.deliveries.iter().filter(|pop| pop.must_survive);
    let is_doubled = firm.clone().count().max(stored(Spot::Working)) + left > trail.pushes
        || trail.deliveries.len() + left > trail.pushes + trail.undone;
    let is_elsewhere =
        |pop: &Pop| matches!(&pop.end, PopEnd::Took { queue, .. } if *queue != trail.queue);
    let is_misplaced = trail.deliveries.iter().any(is_elsewhere)
        || trail.stored.iter().any(|one| one.spot == Spot::Waiting && one.key != trail.queue)
        || firm.filter(|pop| pop.moves).count() > stored(Spot::Working);
    // A failover can undo the return of a job to its queue, if Verdis did not wait for that.
    // A return can come long after its pop, so any pop on that queue may show the fallback.
    let on_queue = || pops.iter().filter(|pop| pop.queues.contains(&trail.queue));
    let is_return_undone = trail.undone > 0 && on_queue().any(|pop| !pop.must_survive);
    let is_excused = is_return_undone && on_queue().any(|pop| pop.end == PopEnd::GaveUp);
    let is_missing = trail.deliveries.len() + left < trail.pushes;
    let rules = [
        (JobRule::Doubled, is_doubled),
        (JobRule::Vanished, is_missing && !is_excused),
        (JobRule::LeftHeld, stored(Spot::Held) > 0 && !is_return_undone),
        (JobRule::WrongQueue, is_misplaced),
    ];
    rules.into_iter().find_map(|(rule, is_broken)| is_broken.then_some(rule))
}
