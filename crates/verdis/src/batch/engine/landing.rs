//! Judges a delivered segment, and notes what went wrong in it.

use std::sync::atomic::Ordering;

use super::lane::Manifest;
use super::recover::Setback;
use super::work::{Form, Task, Work};
use super::{Engine, Phase};
use crate::batch::judge::Fate;
use crate::batch::recovery::Trouble;
use crate::batch::{Ending, Judge, Ops, Witness};
use crate::connection::Delivery;
use crate::verdict::Refusal;

impl Engine {
    pub(super) fn land(&mut self, manifest: Manifest, delivery: &Delivery) {
        let work_index = self.index_of(manifest.work);
        let (lane, work) = (&mut self.lanes[manifest.lane], &mut self.works[work_index]);
        lane.used.remove(manifest.load);
        if delivery.sent > 0 {
            lane.carried = Some(manifest.work);
        }
        let waited = work
            .batch
            .durability
            .map(|durability| durability.is_met(delivery.replies(), manifest.commands));
        lane.fell_short = waited == Some(Some(false));
        // If the wait went down with the master, so may the writes have. Receipts can find out.
        let verifies = waited == Some(None) && !self.is_stopped;

        let (endings, settled) = judge_tasks(
            work,
            &manifest.tasks,
            delivery,
            waited.map(|met| met == Some(true)),
            verifies,
        );
        if settled > 0 {
            self.budget = None;
        }
        if manifest.tasks.iter().any(|task| matches!(task.form, Form::Script | Form::Link { .. }))
            && let Some(connection) = lane.connection()
        {
            let is_missing = endings
                .iter()
                .any(|(_, ending)| matches!(ending, Ending::Refused(Refusal::NoScript)));
            connection.script_loaded.store(
                !is_missing && (settled > 0 || connection.script_loaded.load(Ordering::Relaxed)),
                Ordering::Relaxed,
            );
        }
        for (task, ending) in endings {
            self.note(task, ending, manifest.lane);
        }
    }

    fn note(&mut self, mut task: Task, ending: Ending, lane: usize) {
        let (lane, Some(routes)) = (&self.lanes[lane], &self.routes) else { return };
        task.redirect = None;
        let (trouble, error) = match ending {
            Ending::Settled | Ending::Conflict => return,
            Ending::Irregular(_) => {
                return lane.connection().map_or((), |connection| connection.retire());
            }
            Ending::Broken(error) => {
                self.halted.entry(task.slot).or_insert(error);
                return;
            }
            Ending::Lost(error) => (Trouble::Lost, Some(error)),
            Ending::Unsent(error) => {
                (Trouble::Unsent { is_clean: lane.carried != Some(task.work) }, Some(error))
            }
            Ending::Gap => (Trouble::Gap, None),
            Ending::Stale => {
                lane.connection().inspect(|connection| connection.forget_mark());
                (Trouble::Refused, None)
            }
            Ending::Refused(refusal) => {
                task.redirect = self.context.topology.heed(routes, &lane.node, &refusal);
                let can_pass = match refusal {
                    Refusal::Moved(_) | Refusal::Ask(_) | Refusal::Unsettled => routes.is_cluster(),
                    Refusal::NotMaster => routes.fails_over(),
                    Refusal::NoScript | Refusal::Overloaded => {
                        matches!(task.form, Form::Script | Form::Link { .. })
                    }
                };
                if !can_pass && !matches!(task.form, Form::Link { .. }) {
                    return;
                }
                (
                    Trouble::Refused,
                    (!can_pass).then(|| {
                        crate::Error::new(crate::Cause::Denied, "the server is a read-only replica")
                    }),
                )
            }
        };
        self.setbacks.push(Setback { task, trouble, error, node: lane.node.clone() });
        self.phase = Phase::Draining;
    }
}

/// Returns the units that did not settle, each as a task of its own, and the number that did.
fn judge_tasks(
    work: &mut Work,
    tasks: &[Task],
    delivery: &Delivery,
    is_durable: Option<bool>,
    verifies: bool,
) -> (Vec<(Task, Ending)>, usize) {
    let mut witness = Witness::new(delivery);
    let mut judge = Judge::new(&work.batch, &mut work.ledger, &delivery.bytes);
    judge.is_durable = is_durable;
    let (mut endings, mut settled) = (Vec::new(), 0);
    for task in tasks {
        if task.redirect.as_ref().is_some_and(|redirect| redirect.asking) {
            witness.next();
        }
        let mut end = |ops: Option<Ops>, ending| match ending {
            Ending::Settled => settled += 1,
            ending => endings.push((
                Task { ops: ops.unwrap_or_else(|| task.ops.clone()), ..task.clone() },
                ending,
            )),
        };
        match (task.form, &task.sent_as) {
            (Form::Plain, _) => {
                for index in task.ops.span() {
                    let ending = judge.command(index, &mut witness);
                    end(Some(Ops::Run(index..index + 1)), ending);
                }
            }
            (Form::Group | Form::Shielded, _) => {
                end(None, judge.group(task.ops.span(), &mut witness))
            }
            (_, Some(_)) if verifies => {
                let fate =
                    if let Fate::Unsent = witness.next() { Fate::Unsent } else { Fate::Lost };
                end(None, judge.silence(&task.ops, fate, &witness));
            }
            (_, sent_as) => end(
                None,
                judge.script(
                    &task.ops,
                    sent_as.as_ref().map_or("", |sent| &sent.call),
                    &mut witness,
                ),
            ),
        }
    }
    for task in tasks {
        if let Some(sent_as) =
            task.sent_as.as_ref().filter(|_| work.ledger.is_in_doubt(task.first()))
        {
            work.ledger.doubts.entry(task.first()).or_insert_with(|| sent_as.clone());
        }
    }
    (endings, settled)
}
