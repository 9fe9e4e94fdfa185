//! Puts a round's setbacks before the recovery rules, and carries out what they decide.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::work::{Form, Task, Work};
use super::{Engine, Phase};
use crate::batch::Ops;
use crate::batch::recovery::{Case, Decision, Footprint, Kind, Trouble, Usage, plan};
use crate::connection::{Budget, after};
use crate::topology::{FEW_ATTEMPTS, Node, Routes};
use crate::verdict::{Cause, Error, Failure, Verdict};

/// A unit without a final verdict. The ledger already holds the one that stands if it is given up.
#[derive(Clone)]
pub(super) struct Setback {
    pub(super) task: Task,
    pub(super) trouble: Trouble,
    pub(super) error: Option<Error>,
    pub(super) node: Arc<Node>,
}

impl Setback {
    /// A run of plain commands is decided one by one.
    pub(super) fn split(self) -> Vec<Self> {
        if self.task.form != Form::Plain {
            return vec![self];
        }
        let part = |index| Self {
            task: Task { ops: Ops::Run(index..index + 1), ..self.task.clone() },
            ..self.clone()
        };
        self.task.ops.iter().map(part).collect()
    }
}

impl Engine {
    /// Nothing is in flight.
    pub(super) async fn recover(&mut self) {
        self.setbacks.extend(self.retries.drain(..));
        self.setbacks.sort_by_key(|setback| (setback.task.work, setback.task.first()));
        self.phase = Phase::Draining;
        self.load_keys_if_mixed().await;
        let Some(routes) = self.routes.clone().filter(|_| !self.setbacks.is_empty()) else {
            return self.resume();
        };

        let budget =
            self.budget.get_or_insert_with(|| Budget::start(self.context.topology.retry()));
        let pause = budget.spend().filter(|_| !self.is_stopped);
        let failures = budget.failures();
        let decisions = self.decide(&routes, pause.map(|_| failures));
        let mut marked = HashSet::new();
        for (mut setback, decision) in std::mem::take(&mut self.setbacks).into_iter().zip(decisions)
        {
            self.mark_slots(&routes, &setback, decision, &mut marked);
            match decision {
                Decision::Resend | Decision::Look => {
                    setback.task.looks_only |= decision == Decision::Look;
                    self.retries.push_back(setback);
                }
                Decision::Hold => self.setbacks.push(setback),
                Decision::GiveUp => self.give_up(&setback),
            }
        }
        match pause.filter(|_| !self.retries.is_empty()) {
            Some(_) if failures == 1 => self.phase = Phase::Pausing(Instant::now()),
            Some(pause) => self.phase = Phase::Pausing(after(Instant::now(), pause)),
            None => self.resume(),
        }
    }

    fn resume(&mut self) {
        self.setbacks.clear();
        self.retain_lanes(super::Lane::is_sound);
        self.phase = Phase::Fresh;
    }

    /// Keys tell whether a resend could overtake a plain command in doubt. Without them, all could.
    async fn load_keys_if_mixed(&mut self) {
        let is_plain = |setback: &Setback| {
            self.works[self.index_of(setback.task.work)].kind(&setback.task) == Kind::Plain
        };
        let mut lost = self.setbacks.iter().filter(|setback| setback.trouble == Trouble::Lost);
        if self.is_stopped || !(lost.any(is_plain) && lost.any(|setback| !is_plain(setback))) {
            return;
        }
        let handed_out = self.index_of(self.current) + 1;
        for work in self.works.iter_mut().take(handed_out).filter(|work| work.keys.is_none()) {
            let batch = &work.batch;
            let Ok(keys) =
                self.context.topology.key_map(batch.len(), |index| batch.command(index)).await
            else {
                return;
            };
            work.keys = Some(keys);
        }
    }

    /// `failures` counts the rounds without progress, and is `None` when the budget is used up.
    fn decide(&self, routes: &Routes, failures: Option<u32>) -> Vec<Decision> {
        let cases: Vec<_> =
            self.setbacks.iter().map(|setback| self.case(setback, routes, failures)).collect();
        let mut ran = Usage::default();
        if let Some(first) =
            cases.iter().find(|case| case.trouble == Trouble::Refused && case.kind != Kind::Link)
        {
            let open: HashSet<_> = self
                .setbacks
                .iter()
                .flat_map(|setback| setback.task.ops.iter().map(|index| (setback.task.work, index)))
                .collect();
            for (number, work) in
                (self.first..).zip(&self.works).filter(|(number, _)| *number >= first.position.0)
            {
                let start = if number == first.position.0 { first.position.1 } else { 0 };
                for index in (start..work.handed_out())
                    .filter(|&index| !open.contains(&(number, index)) && may_have_run(work, index))
                {
                    ran.add(&footprint(work, &Ops::Run(index..index + 1), routes), (number, index));
                }
            }
        }
        plan(&cases, ran, routes.is_cluster())
    }

    fn case<'a>(&'a self, setback: &Setback, routes: &Routes, failures: Option<u32>) -> Case<'a> {
        let (task, work) = (&setback.task, &self.works[self.index_of(setback.task.work)]);
        let kind = work.kind(task);
        let cause = setback.error.as_ref().map(Error::cause);
        // Plain commands wait out a Sentinel's failover. Otherwise a dead node must cost them little.
        let is_brief = kind == Kind::Plain
            && matches!(setback.trouble, Trouble::Unsent { .. })
            && setback.node.address().is_some();
        let may_retry = failures.is_some_and(|failures| {
            cause.is_none_or(Cause::is_transient)
                && !(is_brief && (failures >= FEW_ATTEMPTS || cause == Some(Cause::Timeout)))
        });
        Case {
            position: (task.work, task.first()),
            kind,
            trouble: setback.trouble,
            is_in_doubt: task.ops.iter().any(|index| work.ledger.is_in_doubt(index)),
            may_retry,
            slot: task.slot,
            keys: if kind == Kind::Link {
                Some(Vec::new())
            } else {
                footprint(work, &task.ops, routes)
            },
            destination: task
                .redirect
                .as_ref()
                .map_or(0, |to| Arc::as_ptr(&to.node).addr() + usize::from(to.asking)),
        }
    }

    /// Keeps fresh work off a node that was cut, or that was given up on.
    fn mark_slots(
        &mut self,
        routes: &Routes,
        setback: &Setback,
        decision: Decision,
        marked: &mut HashSet<(usize, bool)>,
    ) {
        let (Some(error), Trouble::Lost | Trouble::Unsent { .. }) =
            (&setback.error, setback.trouble)
        else {
            return;
        };
        routes.mark_stale();
        let is_halt = decision != Decision::Resend;
        if !is_halt && setback.trouble == (Trouble::Unsent { is_clean: true }) {
            return;
        }
        let slots = if is_halt { &mut self.halted } else { &mut self.cut };
        slots.entry(setback.task.slot).or_insert_with(|| error.clone());
        if marked.insert((Arc::as_ptr(&setback.node).addr(), is_halt)) {
            routes
                .slots_of(&setback.node)
                .for_each(|slot| _ = slots.entry(slot).or_insert_with(|| error.clone()));
        }
    }

    /// A sequence cannot go on behind a part that was given up.
    fn give_up(&mut self, setback: &Setback) {
        let (task, index) = (&setback.task, self.index_of(setback.task.work));
        let ledger = &mut self.works[index].ledger;
        if !matches!(task.form, Form::Link { .. }) {
            return;
        }
        let own = ledger
            .error(ledger.lines[task.first()].finding.evidence)
            .filter(|_| setback.trouble != Trouble::Gap);
        let otherwise = if self.is_stopped { Cause::Cancelled } else { Cause::RolledBack };
        let error = self
            .halted
            .entry(task.slot)
            .or_insert_with(|| own.cloned().unwrap_or_else(|| otherwise.into()));
        if setback.trouble == Trouble::Gap {
            ledger.settle_all(task.ops.iter(), Verdict::NotRun, error.clone());
        }
    }
}

fn may_have_run(work: &Work, index: usize) -> bool {
    let finding = work.ledger.lines[index].finding;
    match finding.verdict {
        Verdict::NotRun => false,
        Verdict::Failed => {
            finding.effects_possible
                || !work
                    .ledger
                    .bytes(finding.evidence)
                    .is_some_and(|line| Failure::of_own_step(line).precedes_execution())
        }
        Verdict::Confirmed | Verdict::Unmet | Verdict::Unknown => true,
    }
}

fn footprint<'a>(work: &'a Work, ops: &Ops, routes: &Routes) -> Footprint<'a> {
    let keys = work.keys.as_ref()?;
    let mut all = Vec::new();
    for index in ops.iter() {
        let own = keys.keys(index, &work.batch.command(index));
        // Outside a Cluster, a command with no keys can be FLUSHDB, and a script can touch any key.
        let is_unbounded =
            own.is_empty() || work.batch.ops[index].class.nature == crate::verdict::Nature::Script;
        if is_unbounded && !routes.is_cluster() {
            return None;
        }
        all.extend(own);
    }
    Some(all)
}
