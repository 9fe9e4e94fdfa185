//! Judges a delivered segment, and notes what went wrong in it.

use super::open_batch::{OpenBatch, Task, TaskForm};
use super::recovery::SetbackKind;
use super::setbacks::Setback;
use super::{Action, Machine, Phase, SlotMap};
use crate::batch::{CommandResult, DeliveryReader, Ending, Judge, Ops};
use crate::connection::Delivery;
use crate::receipt::ReceiptAnswer;
use crate::session::driver::Results;
use crate::verdict::{Cause, Error, Refusal};

/// What became of the wait for durability that followed a segment.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DurabilityWait {
    NotAsked,
    Answered {
        is_met: bool,
    },
    /// It got no reply, so a failover may have lost the writes. A resend under their receipts tells.
    Lost {
        can_resend: bool,
    },
}

impl<M: SlotMap> Machine<M> {
    /// Meets [`Need::Delivery`](super::Need::Delivery).
    pub(crate) fn delivered(&mut self, delivery: &Delivery) {
        let Some(flight) = self.flights.pop_front() else { return };
        let (channel, open) = (&mut self.channels[flight.channel], &mut self.queue[flight.batch]);
        channel.used.remove(flight.load);
        let carried_all = flight.batch == 0 && channel.last_carried == Some(0);
        if delivery.sent > 0 {
            channel.last_carried = Some(flight.batch);
        }
        let is_met =
            open.batch.durability.map(|asked| asked.is_met(delivery.replies(), flight.commands));
        let waited = match is_met {
            None => DurabilityWait::NotAsked,
            Some(Some(is_met)) => DurabilityWait::Answered { is_met },
            Some(None) => DurabilityWait::Lost { can_resend: !self.setbacks.is_stopped },
        };
        channel.fell_short = waited == DurabilityWait::Answered { is_met: false };

        let (endings, settled) = judge_tasks(open, &flight.tasks, delivery, waited, carried_all);
        let was_refused = |refusal: Refusal| {
            endings.iter().any(|(_, end)| matches!(end, Ending::Refused(own) if *own == refusal))
        };
        let may_find_master = |map: &M| !map.is_cluster() && map.may_find_master();
        if was_refused(Refusal::NotMaster) && self.map.as_ref().is_some_and(may_find_master) {
            self.setbacks.has_met_replica = true;
        }
        // The reads that a replica answers will go again, so they are no progress.
        if settled > 0 && !self.setbacks.has_met_replica {
            self.setbacks.budget = None;
        }
        if flight.tasks.iter().any(|task| task.form.is_scripted())
            && let Some(Ok(connection)) = &mut channel.connection
        {
            let is_loaded =
                !was_refused(Refusal::NoScript) && (settled > 0 || connection.is_script_loaded);
            connection.is_script_loaded = is_loaded;
            self.actions.push_back(Action::NoteScript { channel: flight.channel, is_loaded });
        }
        for (task, ending) in endings {
            self.note(task, ending, flight.channel);
        }
    }

    /// Meets [`Need::Results`](super::Need::Results). The session has tried all that can be tried.
    pub(crate) fn results_came(&mut self, results: &Results) {
        let Some((task, _)) = self.submitted.pop_front() else { return };
        let open = &mut self.queue[task.batch];
        open.batch.judge_results(task.ops.span(), results, &mut open.ledger);
        let mut errors =
            results.items.iter().filter_map(|item| Some(&item.replies.as_ref().err()?.1));
        if let Some(error) = errors.find(|error| error.cause() != Cause::SessionLost) {
            self.setbacks.barrier.get_or_insert_with(|| error.clone());
        }
    }

    fn note(&mut self, mut task: Task<M::Node>, ending: Ending, number: usize) {
        let (channel, Some(map)) = (&self.channels[number], &self.map) else { return };
        task.redirect = None;
        let (kind, error) = match ending {
            Ending::Settled | Ending::Conflict => return,
            Ending::Irregular(_) => return self.actions.push_back(Action::Retire(number)),
            Ending::Broken(error) => return self.setbacks.halt(task.slot, error),
            Ending::Lost(error) => (SetbackKind::Lost, Some(error)),
            Ending::Unsent(error) => (
                SetbackKind::Unsent { is_clean: channel.last_carried != Some(task.batch) },
                Some(error),
            ),
            Ending::Gap => (SetbackKind::Gap, None),
            Ending::Stale => {
                self.actions.push_back(Action::ForgetServerState(number));
                (SetbackKind::Refused, None)
            }
            Ending::Refused(refusal) => {
                let can_pass = match &refusal {
                    Refusal::Moved(address) | Refusal::Ask(address) if map.is_cluster() => {
                        let asking = matches!(refusal, Refusal::Ask(_));
                        task.redirect =
                            map.named(&channel.node, address).map(|node| (node, asking));
                        true
                    }
                    Refusal::Moved(_) | Refusal::Ask(_) | Refusal::Unsettled => map.is_cluster(),
                    // What follows a write that will go again must go again too.
                    Refusal::NotMaster => map.is_cluster() || self.setbacks.has_met_replica,
                    Refusal::NoScript | Refusal::NotReady => task.form.is_scripted(),
                };
                // NOREPLICAS may rest on a `min-replicas-to-write` that has changed.
                if refusal == Refusal::NotReady && task.form.is_scripted() {
                    self.actions.push_back(Action::ForgetServerState(number));
                }
                self.actions.push_back(Action::ApplyRefusal(number, refusal));
                if !can_pass && !matches!(task.form, TaskForm::SequencePart { .. }) {
                    return;
                }
                let lasting = || Error::new(Cause::Denied, "the server is a read-only replica");
                (SetbackKind::Refused, (!can_pass).then(lasting))
            }
        };
        self.setbacks.add(Setback { task, kind, error, node: channel.node.clone() });
        self.phase = Phase::Draining;
    }
}

/// Returns the units that did not settle, each as a task of its own, and the number that did.
fn judge_tasks<N: Clone>(
    open: &mut OpenBatch,
    tasks: &[Task<N>],
    delivery: &Delivery,
    waited: DurabilityWait,
    carried_all: bool,
) -> (Vec<(Task<N>, Ending)>, usize) {
    let mut reader = DeliveryReader::new(delivery);
    let mut judge = Judge::new(&open.batch, &mut open.ledger, &delivery.bytes);
    judge.is_durable = (waited != DurabilityWait::NotAsked)
        .then_some(waited == DurabilityWait::Answered { is_met: true });
    let (mut endings, mut settled) = (Vec::new(), 0);
    for call in tasks.chunk_by(|_, next| next.shares_call) {
        let mut end = |task: &Task<N>, ops: Option<Ops>, ending| match ending {
            Ending::Settled => settled += 1,
            ending => {
                let ops = ops.unwrap_or_else(|| task.ops.clone());
                endings.push((Task { ops, ..task.clone() }, ending));
            }
        };
        let task = &call[0];
        if task.is_asking() {
            reader.next();
        }
        match task.form {
            TaskForm::Plain => task.ops.span().for_each(|index| {
                end(task, Some(Ops::Run(index..index + 1)), judge.command(index, &mut reader));
            }),
            TaskForm::InSession => {}
            TaskForm::Wait => end(task, None, judge.wait(task.first(), carried_all, &mut reader)),
            TaskForm::Group | TaskForm::Shielded => {
                end(task, None, judge.group(task.ops.span(), &mut reader))
            }
            TaskForm::Script | TaskForm::SequencePart { .. } => {
                let is_verified =
                    task.sent_as.is_some() && waited == DurabilityWait::Lost { can_resend: true };
                match reader.next() {
                    CommandResult::Reply(reply) if !is_verified => {
                        for (task, answer) in call.iter().zip(ReceiptAnswer::of_each_unit(reply)) {
                            let caller = task.sent_as.as_ref().map_or("", |sent| &sent.call);
                            end(task, None, judge.answer(&task.ops, caller, answer));
                        }
                    }
                    result => call.iter().for_each(|task| {
                        end(task, None, judge.silence(&task.ops, result, &reader));
                    }),
                }
            }
        }
    }
    for task in tasks {
        if let Some(sent_as) =
            task.sent_as.as_ref().filter(|_| open.ledger.is_in_doubt(task.first()))
        {
            open.ledger.doubts.entry(task.first()).or_insert_with(|| sent_as.clone());
        }
    }
    (endings, settled)
}
