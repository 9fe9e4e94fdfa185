//! A batch inside the engine, and the tasks that it is handed out as.

use std::sync::Arc;

use bytes::Bytes;

use crate::batch::builder::Doubt;
use crate::batch::recovery::Kind;
use crate::batch::{Batch, Ledger, Ops, Report};
use crate::connection::Window;
use crate::context::Context;
use crate::topology::{KeyMap, Redirect, Routes};
use crate::verdict::Nature;

pub(super) struct Work {
    pub(super) id: u64,
    pub(super) batch: Batch,
    pub(super) wire: Bytes,
    pub(super) ledger: Ledger,
    pub(super) actor: Option<Arc<str>>,
    pub(super) keys: Option<KeyMap>,
    pub(super) is_prepared: bool,
    /// Some operations may go without the receipt script.
    pub(super) is_mixed: bool,
    pub(super) has_receipts: bool,
    pub(super) has_plain_groups: bool,
    /// The next operation to hand out; in a sequence, the next part.
    next: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// Commands as they are.
    Plain,
    Group,
    /// A user's script inside MULTI, where a redirect cannot be one that the script made up.
    Shielded,
    /// One call of the receipt script, with a receipt or for the audit trail.
    Script,
    /// One slot's part of a sequence's batch.
    Link {
        part: usize,
    },
}

/// Operations that go to one node together.
#[derive(Clone)]
pub(super) struct Task {
    pub(super) work: u64,
    pub(super) ops: Ops,
    pub(super) form: Form,
    pub(super) slot: u16,
    pub(super) redirect: Option<Redirect>,
    pub(super) looks_only: bool,
    /// How it was sent this time, if under a receipt.
    pub(super) sent_as: Option<Doubt>,
}

impl Task {
    pub(super) fn first(&self) -> usize {
        self.ops.span().start
    }
}

impl Work {
    pub(super) fn new(context: &Context, mut batch: Batch) -> Self {
        let notes = || {
            batch
                .ops
                .iter()
                .take(if batch.needs_check { usize::MAX } else { 0 })
                .filter_map(|op| op.note.as_ref())
        };
        let has_receipts = notes().any(|note| note.once.is_some());
        let has_plain_groups =
            batch.link.is_none() && notes().any(|note| note.group.is_some() && note.once.is_none());
        Self {
            has_receipts,
            has_plain_groups,
            id: context.ids.next(),
            wire: batch.wire.seal().clone(),
            ledger: Ledger::new(&batch),
            actor: batch.actor.clone().or_else(|| context.actor.clone()),
            keys: None,
            is_prepared: false,
            is_mixed: batch.len() > 1 && (0..batch.len()).any(|index| batch.once(index).is_none()),
            next: 0,
            batch,
        }
    }

    /// Even an empty batch takes room.
    pub(super) fn size(&self) -> Window {
        Window { commands: self.batch.len().max(1), bytes: self.wire.len() }
    }

    pub(super) fn into_report(self) -> Report {
        Report::new(self.id, self.batch, self.ledger)
    }

    pub(super) fn needs_keys(&self, routes: &Routes) -> bool {
        let batch = &self.batch;
        let is_scripted_group = |index| {
            batch.group(index).is_some() && (batch.link.is_some() || batch.once(index).is_some())
        };
        routes.is_cluster()
            || self.actor.is_some()
            || (batch.needs_check && (0..batch.len()).any(is_scripted_group))
    }

    pub(super) fn kind(&self, task: &Task) -> Kind {
        match self.batch.note(task.first()) {
            _ if self.batch.link.is_some() => Kind::Link,
            Some(note) if note.once.is_some() => Kind::Once,
            Some(note) if note.safe_to_resend => Kind::SafeToResend,
            _ => Kind::Plain,
        }
    }

    pub(super) fn load(&self, task: &Task) -> Window {
        let bytes = match &task.ops {
            Ops::Run(run) => self.batch.encoded(run.clone()).len(),
            Ops::List(list) => {
                list.iter().map(|&index| self.batch.encoded(index..index + 1).len()).sum()
            }
        };
        Window { commands: task.ops.len(), bytes }
    }

    /// No operation from this index on has been sent.
    pub(super) fn handed_out(&self) -> usize {
        if self.batch.link.is_some() { self.batch.len() } else { self.next.min(self.batch.len()) }
    }

    /// The operations that were not handed out yet. There are no more tasks after this.
    pub(super) fn take_rest(&mut self) -> Vec<Ops> {
        let next = std::mem::replace(&mut self.next, usize::MAX);
        match &self.batch.link {
            Some(link) if next > 0 && link.len == self.batch.len() => {
                link.parts.iter().skip(next).map(|part| part.ops.clone()).collect()
            }
            _ => vec![Ops::Run(next.min(self.batch.len())..self.batch.len())],
        }
    }

    pub(super) fn next_task(
        &mut self,
        number: u64,
        routes: &Routes,
        limit: Window,
    ) -> Option<Task> {
        let task = |ops, form, slot| Task {
            work: number,
            ops,
            form,
            slot,
            redirect: None,
            looks_only: false,
            sent_as: None,
        };
        if let Some(link) = &self.batch.link {
            let part = link.parts.get(self.next)?;
            self.next += 1;
            return Some(task(part.ops.clone(), Form::Link { part: self.next - 1 }, part.slot));
        }
        let start = self.next;
        let form = (start < self.batch.len()).then(|| self.form(start, routes))?;
        let mut unit = self.batch.unit(start);
        if !routes.is_cluster() && self.is_ordinary(start) {
            let last = self.batch.len().min(start + limit.commands);
            let byte_limit = self.batch.offset(start) + limit.bytes;
            unit.end = (start + 1..last)
                .find(|&index| self.batch.ops[index].end > byte_limit || !self.is_ordinary(index))
                .unwrap_or(last);
        }
        self.next = unit.end;
        let slot = self.keys.as_ref().map_or(0, |keys| self.batch.slot(unit.clone(), keys, routes));
        Some(task(Ops::Run(unit), form, slot))
    }

    /// Whether the operation can share a task with its neighbours.
    #[inline]
    fn is_ordinary(&self, index: usize) -> bool {
        let op = &self.batch.ops[index];
        self.actor.is_none()
            && op.class.nature != Nature::Blocking
            && op.note.as_ref().is_none_or(|note| note.group.is_none() && note.once.is_none())
    }

    fn form(&self, index: usize, routes: &Routes) -> Form {
        let is_audited = self.actor.is_some()
            && self.keys.as_ref().is_some_and(|keys| self.batch.unit_writes(index, keys));
        if is_audited || self.batch.once(index).is_some() {
            Form::Script
        } else if self.batch.group(index).is_some() {
            Form::Group
        } else if routes.is_cluster() && self.batch.ops[index].class.nature == Nature::Script {
            Form::Shielded
        } else {
            Form::Plain
        }
    }
}
