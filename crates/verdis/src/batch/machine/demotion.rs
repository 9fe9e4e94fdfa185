//! What the machine does when its server turns out to be a replica.

use super::channel::{Channel, Flight};
use super::open_batch::{OpenBatch, SurveyState, Task, TaskForm};
use super::recovery::SetbackKind;
use super::setbacks::Setback;
use super::{Machine, SlotMap};
use crate::batch::{Batch, Ops};
use crate::connection::Delivery;
use crate::resp::uppercase;
use crate::verdict::{Nature, Verdict};

impl<M: SlotMap> Machine<M> {
    /// Takes over a batch of plain commands that went whole to the one server of `map`, as if the
    /// machine had sent it on channel 0. It must be the machine's first batch.
    pub(crate) fn take_over(&mut self, batch: Batch, id: u64, map: M, delivery: &Delivery) {
        let commands = batch.len();
        self.push(batch, id);
        let (open, ops) = (&mut self.queue[0], Ops::Run(0..commands));
        open.stage = SurveyState::Surveyed;
        open.take_rest();
        self.queue.current = 1;
        let load = self.queue[0].load(&ops);
        self.kind.database = self.queue[0].batch.database.unwrap_or(self.kind.database);
        let mut channel = Channel::new(map.owner(0).clone());
        channel.used.add(load);
        self.channels.push(channel);
        self.map = Some(map);
        let tasks = vec![Task::new(0, ops, TaskForm::Plain, 0)];
        self.flights.push_back(Flight { channel: 0, batch: 0, tasks, load, commands });
        self.delivered(delivery);
    }

    /// A replica refuses a write, but answers the reads behind it. Resending the write alone would
    /// change their order, so those reads are resent too.
    pub(super) fn reopen_later_reads(&mut self) {
        let undecided = &self.setbacks.undecided;
        let Some(first) = undecided.first().cloned() else { return };
        if undecided.iter().any(|setback| setback.kind != SetbackKind::Refused) {
            return;
        }
        let is_undecided = |number, index| {
            let after = undecided.partition_point(|setback| {
                (setback.task.batch, setback.task.first()) <= (number, index)
            });
            let last = &undecided[after - 1].task;
            last.batch == number && last.ops.span().contains(&index)
        };
        let mut reads = Vec::new();
        for (number, open) in (self.queue.first..).zip(&self.queue.batches) {
            for index in 0..open.handed_out() {
                if (number, index) > (first.task.batch, first.task.first())
                    && !is_undecided(number, index)
                    && is_answered_read(open, index)
                {
                    let task = Task::new(number, Ops::Run(index..index + 1), TaskForm::Plain, 0);
                    reads.push(Setback { task, error: None, ..first.clone() });
                }
            }
        }
        self.setbacks.undecided.extend(reads);
        self.setbacks.sort();
    }
}

/// A module's reads do not count, since some of them move a cursor, as FT.CURSOR READ does.
fn is_answered_read(open: &OpenBatch, index: usize) -> bool {
    let (batch, command) = (&open.batch, open.batch.command(index));
    let is_read = || {
        let traits = open.keys.as_ref().and_then(|keys| keys.table.traits(&command));
        let name = command.get(0).unwrap_or_default();
        traits.is_some_and(|traits| traits.only_reads)
            || matches!(uppercase(name, &mut [0; 48]), b"PING" | b"ECHO" | b"TIME")
    };
    !matches!(open.ledger.lines[index].ruling.verdict, Verdict::Unknown | Verdict::NotRun)
        && batch.ops[index].class.nature == Nature::Plain
        && batch.link.is_none()
        && batch.group(index).is_none()
        && batch.once(index).is_none()
        && is_read()
}
