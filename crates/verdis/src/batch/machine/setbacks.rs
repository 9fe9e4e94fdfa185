//! Collects what went wrong, asks [`recovery`](super::recovery) what may go again, and does as it says.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Instant;

use super::open_batch::{OpenBatch, Task, TaskForm};
use super::recovery::{
    Decision, Footprint, LastKeyUse, ResendSafety, RetryCandidate, SetbackKind, plan,
};
use super::{Action, Machine, Need, Phase, SlotMap};
use crate::batch::Ops;
use crate::connection::{Budget, Retry, after};
use crate::topology::{FEW_ATTEMPTS, KeyMap, SLOTS};
use crate::verdict::{Cause, Error, Failure, Nature, Verdict};

/// A unit without a final verdict. The ledger already holds the one that stands if it is given up.
#[derive(Clone)]
pub(super) struct Setback<N> {
    pub(super) task: Task<N>,
    pub(super) kind: SetbackKind,
    pub(super) error: Option<Error>,
    pub(super) node: N,
}

pub(super) struct Setbacks<N> {
    pub(super) undecided: Vec<Setback<N>>,
    pub(super) retries: VecDeque<Setback<N>>,
    /// Progress starts it afresh.
    pub(super) budget: Option<Budget>,
    /// Slots where only operations that are safe to resend may go on, and slots where nothing may.
    cut: HashMap<u16, Error>,
    halted: HashMap<u16, Error>,
    /// Why no fresh task may go anywhere.
    pub(super) barrier: Option<Error>,
    pub(super) is_stopped: bool,
    /// The keys of a batch could not be found, so they are not asked for again.
    lacks_keys: bool,
    /// In this round, a lone server has refused a write as a replica, and is worth another try.
    pub(super) has_met_replica: bool,
}

impl<N: Clone> Setbacks<N> {
    pub(super) fn new() -> Self {
        let (undecided, retries, budget, cut, halted, barrier) = Default::default();
        Self {
            undecided,
            retries,
            budget,
            cut,
            halted,
            barrier,
            is_stopped: false,
            lacks_keys: false,
            has_met_replica: false,
        }
    }

    /// A run of plain commands is decided one by one.
    pub(super) fn add(&mut self, setback: Setback<N>) {
        if setback.task.form != TaskForm::Plain || setback.task.ops.len() == 1 {
            return self.undecided.push(setback);
        }
        self.undecided.extend(setback.task.ops.iter().map(|index| Setback {
            task: Task { ops: Ops::Run(index..index + 1), ..setback.task.clone() },
            ..setback.clone()
        }));
    }

    pub(super) fn sort(&mut self) {
        self.undecided.sort_by_key(|setback| (setback.task.batch, setback.task.first()));
    }

    pub(super) fn concern(&self, batch: u64) -> bool {
        self.retries.iter().chain(&self.undecided).any(|setback| setback.task.batch == batch)
    }

    pub(super) fn halt(&mut self, slot: u16, error: Error) {
        self.halted.entry(slot).or_insert(error);
    }

    /// Why a fresh task must not be sent at all.
    pub(super) fn bar(&mut self, task: &Task<N>, open: &OpenBatch) -> Option<Error> {
        // Its operations can be in any slot.
        if task.form == TaskForm::InSession {
            return self.barrier.as_ref().or_else(|| self.halted.values().next()).cloned();
        }
        if let Some(error) = self.cut.get(&task.slot) {
            let is_safe = |index| open.batch.note(index).is_some_and(|note| note.safe_to_resend);
            if !matches!(open.safety(task), ResendSafety::Once | ResendSafety::SequencePart)
                && !task.ops.iter().all(is_safe)
            {
                self.halt(task.slot, error.clone());
            }
        }
        self.barrier.as_ref().or_else(|| self.halted.get(&task.slot)).cloned()
    }
}

impl<M: SlotMap> Machine<M> {
    /// Decides on every setback. Nothing is in flight.
    pub(super) fn recover(&mut self, now: Instant) -> Option<Need<M::Node>> {
        let Self { setbacks, .. } = self;
        setbacks.undecided.extend(setbacks.retries.drain(..));
        setbacks.sort();
        self.phase = Phase::Draining;
        if let Some(number) = self.batch_without_keys() {
            return Some(Need::Keys(number));
        }
        if std::mem::take(&mut self.setbacks.has_met_replica) {
            self.reopen_later_reads();
        }
        let Some(map) = self.map.clone().filter(|_| !self.setbacks.undecided.is_empty()) else {
            self.resume();
            return None;
        };

        let retry = self.policy.retry.unwrap_or(Retry::for_topology(map.fails_over()));
        let budget = self.setbacks.budget.get_or_insert_with(|| Budget::start_at(retry, now));
        let pause = budget.spend_at(now).filter(|_| !self.setbacks.is_stopped);
        let failures = budget.failures();
        let decisions = self.decide(&map, pause.map(|_| failures));
        let mut closed_off = Vec::new();
        let undecided = std::mem::take(&mut self.setbacks.undecided);
        for (mut setback, decision) in undecided.into_iter().zip(decisions) {
            self.close_off(&map, &setback, decision, &mut closed_off);
            match decision {
                Decision::Resend | Decision::Look => {
                    setback.task.looks_only |= decision == Decision::Look;
                    self.setbacks.retries.push_back(setback);
                }
                Decision::Hold => self.setbacks.undecided.push(setback),
                Decision::GiveUp => self.give_up(&setback),
            }
        }
        match pause.filter(|_| !self.setbacks.retries.is_empty()) {
            Some(_) if failures == 1 => self.phase = Phase::Pausing(now),
            Some(pause) => self.phase = Phase::Pausing(after(now, pause)),
            None => self.resume(),
        }
        None
    }

    fn resume(&mut self) {
        self.setbacks.undecided.clear();
        self.close_channels();
        self.phase = Phase::Fresh;
    }

    /// A batch whose keys must be looked up before deciding on resends. Without its keys, every resend
    /// would count as sharing a key with the plain commands that are in doubt, and no command could
    /// be told to be a read.
    fn batch_without_keys(&self) -> Option<u64> {
        let Setbacks { undecided, is_stopped, lacks_keys, has_met_replica, .. } = &self.setbacks;
        let is_plain = |setback: &Setback<_>| {
            self.queue[setback.task.batch].safety(&setback.task) == ResendSafety::Plain
        };
        let mut lost = undecided.iter().filter(|setback| setback.kind == SetbackKind::Lost);
        let is_mixed = lost.any(is_plain) && lost.any(|setback| !is_plain(setback));
        if *is_stopped || *lacks_keys || !(is_mixed || *has_met_replica) {
            return None;
        }
        let mut handed_out = (self.queue.first..=self.queue.current).zip(&self.queue.batches);
        handed_out.find(|(_, open)| open.keys.is_none()).map(|(number, _)| number)
    }

    /// Meets [`Need::Keys`].
    pub(crate) fn keys_found(&mut self, number: u64, keys: Option<KeyMap>) {
        self.setbacks.lacks_keys = keys.is_none();
        self.queue[number].keys = keys;
    }

    /// `failures` counts the rounds without progress, and is `None` when the budget is used up.
    fn decide(&self, map: &M, failures: Option<u32>) -> Vec<Decision> {
        let (undecided, mut destinations) = (&self.setbacks.undecided, Vec::new());
        let mut case = |setback| self.case(setback, map, failures, &mut destinations);
        let cases: Vec<_> = undecided.iter().map(&mut case).collect();
        let mut ran = LastKeyUse::default();
        let refused = cases.iter().find(|case| {
            case.kind == SetbackKind::Refused && case.safety != ResendSafety::SequencePart
        });
        if let Some(&RetryCandidate { position: (first_batch, first_index), .. }) = refused {
            let tasks = undecided.iter().map(|setback| &setback.task);
            let unsettled: HashSet<_> =
                tasks.flat_map(|task| task.ops.iter().map(|index| (task.batch, index))).collect();
            let batches = (self.queue.first..).zip(&self.queue.batches);
            for (number, open) in batches.filter(|(number, _)| *number >= first_batch) {
                let start = if number == first_batch { first_index } else { 0 };
                for index in start..open.handed_out() {
                    if !unsettled.contains(&(number, index)) && may_have_run(open, index) {
                        let keys = footprint(open, &Ops::Run(index..index + 1), map.is_cluster());
                        ran.add(&keys, (number, index));
                    }
                }
            }
        }
        plan(&cases, ran, map.is_cluster())
    }

    fn case<'a>(
        &'a self,
        setback: &'a Setback<M::Node>,
        map: &M,
        failures: Option<u32>,
        destinations: &mut Vec<&'a Option<(M::Node, bool)>>,
    ) -> RetryCandidate<'a> {
        let (task, open) = (&setback.task, &self.queue[setback.task.batch]);
        let (safety, cause) = (open.safety(task), setback.error.as_ref().map(Error::cause));
        // Behind Sentinel, unsent plain commands get the whole retry budget, to outlast a failover.
        // Elsewhere they get a few attempts and none after a timeout, so that a dead node fails them
        // quickly.
        let is_behind_sentinel = map.fails_over() && !map.is_cluster();
        let is_unsent = matches!(setback.kind, SetbackKind::Unsent { .. });
        let is_brief = safety == ResendSafety::Plain && is_unsent && !is_behind_sentinel;
        let may_retry = failures.is_some_and(|failures| match cause {
            Some(cause) if !cause.is_transient() => false,
            Some(Cause::Timeout) if is_brief => false,
            // A reply that cannot be read, such as one that is too large, will come again.
            _ if is_brief || cause == Some(Cause::Protocol) => failures < FEW_ATTEMPTS,
            _ => true,
        });
        let known = destinations.iter().position(|known| **known == task.redirect);
        let destination = known.unwrap_or_else(|| {
            destinations.push(&task.redirect);
            destinations.len() - 1
        });
        RetryCandidate {
            position: (task.batch, task.first()),
            safety,
            kind: setback.kind,
            is_in_doubt: task.ops.iter().any(|index| open.ledger.is_in_doubt(index)),
            may_retry,
            slot: task.slot,
            keys: if safety == ResendSafety::SequencePart {
                Some(Vec::new())
            } else {
                footprint(open, &task.ops, map.is_cluster())
            },
            destination,
        }
    }

    /// Keeps fresh tasks off a node that was cut, or that was given up on.
    fn close_off(
        &mut self,
        map: &M,
        setback: &Setback<M::Node>,
        decision: Decision,
        done: &mut Vec<(M::Node, bool)>,
    ) {
        let (Some(error), SetbackKind::Lost | SetbackKind::Unsent { .. }) =
            (&setback.error, setback.kind)
        else {
            return;
        };
        if !matches!(self.actions.back(), Some(Action::DistrustMap)) {
            self.actions.push_back(Action::DistrustMap);
        }
        let is_halt = decision != Decision::Resend;
        if !is_halt && setback.kind == (SetbackKind::Unsent { is_clean: true }) {
            return;
        }
        let slots = if is_halt { &mut self.setbacks.halted } else { &mut self.setbacks.cut };
        let mut close = |slot| _ = slots.entry(slot).or_insert_with(|| error.clone());
        close(setback.task.slot);
        if map.is_cluster() && !done.contains(&(setback.node.clone(), is_halt)) {
            done.push((setback.node.clone(), is_halt));
            (0..SLOTS).filter(|&slot| *map.owner(slot) == setback.node).for_each(close);
        }
    }

    /// A sequence cannot go on after a part that was given up.
    fn give_up(&mut self, setback: &Setback<M::Node>) {
        let task = &setback.task;
        if !matches!(task.form, TaskForm::SequencePart { .. }) {
            return;
        }
        let ledger = &mut self.queue[task.batch].ledger;
        let own = ledger.error(ledger.lines[task.first()].ruling.grounds);
        let own = own.filter(|_| setback.kind != SetbackKind::Gap);
        let otherwise = if self.setbacks.is_stopped { Cause::Cancelled } else { Cause::RolledBack };
        let halted = self.setbacks.halted.entry(task.slot);
        let error = halted.or_insert_with(|| own.cloned().unwrap_or_else(|| otherwise.into()));
        if setback.kind == SetbackKind::Gap {
            ledger.settle_all(task.ops.iter(), Verdict::NotRun, error.clone());
        }
    }
}

fn may_have_run(open: &OpenBatch, index: usize) -> bool {
    let ruling = open.ledger.lines[index].ruling;
    let was_turned_away = |line| Failure::of_own_step(line).precedes_execution();
    match ruling.verdict {
        Verdict::NotRun => false,
        Verdict::Failed => {
            ruling.effects_possible
                || !open.ledger.bytes(ruling.grounds).is_some_and(was_turned_away)
        }
        Verdict::Confirmed | Verdict::Unmet | Verdict::Unknown => true,
    }
}

fn footprint<'a>(open: &'a OpenBatch, ops: &Ops, is_cluster: bool) -> Footprint<'a> {
    let keys = open.keys.as_ref()?;
    let mut all = Vec::new();
    for index in ops.iter() {
        let own = keys.keys(index, &open.batch.command(index));
        // Outside a Cluster, a command with no keys can be FLUSHDB, and a script can touch any key.
        let is_unbounded = own.is_empty() || open.batch.ops[index].class.nature == Nature::Script;
        if is_unbounded && !is_cluster {
            return None;
        }
        all.extend(own);
    }
    Some(all)
}
