//! A batch that has no report yet, and the tasks that it is handed out as.

use std::sync::Arc;

use bytes::Bytes;

use super::Policy;
use super::recovery::ResendSafety;
use crate::batch::{Batch, FirstSend, Ledger, Ops, Report};
use crate::connection::Window;
use crate::receipt::Mode;
use crate::topology::KeyMap;
use crate::verdict::{Nature, Rule};

/// All parts of a sequence have this call name, so that another process can resend them.
const SEQUENCE_CALL: &str = "sequence";

pub(super) struct OpenBatch {
    id: u64,
    pub(super) batch: Batch,
    pub(super) wire: Bytes,
    pub(super) ledger: Ledger,
    pub(super) actor: Option<Arc<str>>,
    pub(super) keys: Option<KeyMap>,
    pub(super) stage: SurveyState,
    /// Some operations may go without the receipt script.
    pub(super) is_mixed: bool,
    is_exactly_once: bool,
    pub(super) has_scripted: bool,
    pub(super) has_plain_groups: bool,
    /// The next operation to hand out; in a sequence, the next part. `None` once the rest is given up.
    next: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SurveyState {
    New,
    /// The slot map has changed, and on the new one it could overtake what is in flight.
    WaitsForReplies,
    Surveyed,
}

/// How a task's operations look on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TaskForm {
    /// Commands as they are.
    Plain,
    /// Commands and groups that a session carries.
    InSession,
    /// WAIT or WAITAOF, after a write of Verdis's own.
    Wait,
    Group,
    /// A user's script inside MULTI, where a redirect cannot be one that the script made up.
    Shielded,
    /// A unit of a call of the receipt script, with a receipt or for the audit trail.
    Script,
    /// One slot's part of a sequence's batch.
    SequencePart {
        part: usize,
    },
}

impl TaskForm {
    pub(super) fn is_scripted(self) -> bool {
        matches!(self, Self::Script | Self::SequencePart { .. })
    }
}

/// Operations that go to one node together.
#[derive(Clone)]
pub(super) struct Task<N> {
    pub(super) batch: u64,
    pub(super) ops: Ops,
    pub(super) form: TaskForm,
    pub(super) slot: u16,
    /// Where a node said to go, and whether with ASKING.
    pub(super) redirect: Option<(N, bool)>,
    pub(super) looks_only: bool,
    /// How it was sent this time, if under a receipt.
    pub(super) sent_as: Option<FirstSend>,
    /// It is in the same script call as the task before it.
    pub(super) shares_call: bool,
}

impl<N> Task<N> {
    pub(super) fn new(batch: u64, ops: Ops, form: TaskForm, slot: u16) -> Self {
        Self {
            batch,
            ops,
            form,
            slot,
            redirect: None,
            looks_only: false,
            sent_as: None,
            shares_call: false,
        }
    }

    pub(super) fn first(&self) -> usize {
        self.ops.span().start
    }

    pub(super) fn is_asking(&self) -> bool {
        self.redirect.as_ref().is_some_and(|(_, asking)| *asking)
    }
}

impl OpenBatch {
    pub(super) fn new(mut batch: Batch, id: u64, policy: &Policy) -> Self {
        let actor = batch.actor_or(policy.actor.as_ref()).cloned();
        let is_plain = actor.is_none() && batch.link.is_none();
        Self {
            is_exactly_once: policy.is_exactly_once,
            has_scripted: !is_plain || batch.has_ids(),
            has_plain_groups: batch.link.is_none()
                && batch.notes().any(|note| note.group.is_some() && note.once.is_none()),
            id,
            wire: batch.wire.seal().clone(),
            ledger: Ledger::new(&batch),
            actor,
            keys: None,
            stage: SurveyState::New,
            is_mixed: batch.len() > 1 && (0..batch.len()).any(|index| batch.once(index).is_none()),
            next: Some(0),
            batch,
        }
    }

    /// A session knows nothing of audit trails and waits for durability. So with those, an exactly-once
    /// client's writes get ids of its own making.
    pub(super) fn give_private_ids(&mut self) {
        let is_wanted = self.is_exactly_once
            && self.batch.link.is_none()
            && (self.actor.is_some() || self.batch.durability.is_some());
        let Some(keys) = self.keys.as_ref().filter(|_| is_wanted) else { return };
        let batch = &self.batch;
        let fits = |index| {
            batch.check_scripted(index, "").is_ok()
                && batch.check_does_not_block(index, &keys.table, "").is_ok()
                && !batch.lacks_source(index)
        };
        let takes_id = |unit: &std::ops::Range<usize>| {
            batch.once(unit.start).is_none()
                && batch.unit_writes(unit.start, keys)
                && unit.clone().all(fits)
        };
        for unit in batch.units().filter(takes_id).collect::<Vec<_>>() {
            let id: Arc<str> = format!("session-{}", self.call_name(unit.start)).into();
            for op in &mut self.batch.ops[unit] {
                let note = op.note.get_or_insert_default();
                note.once = Some(id.clone());
                note.is_id_private = true;
            }
            self.batch.needs_check = true;
            self.has_scripted = true;
        }
    }

    /// Even an empty batch takes room.
    pub(super) fn size(&self) -> Window {
        Window { commands: self.batch.len().max(1), bytes: self.wire.len() }
    }

    pub(super) fn into_report(self) -> Report {
        Report::new(self.id, self.batch, self.ledger)
    }

    pub(super) fn safety<N>(&self, task: &Task<N>) -> ResendSafety {
        match self.batch.note(task.first()) {
            _ if self.batch.link.is_some() => ResendSafety::SequencePart,
            Some(note) if note.once.is_some() => ResendSafety::Once,
            Some(note) if note.safe_to_resend => ResendSafety::SafeToResend,
            _ => ResendSafety::Plain,
        }
    }

    /// What the receipt script is to do with a scripted task.
    pub(super) fn mode<N>(&self, task: &Task<N>) -> Mode {
        let past = self.batch.note(task.first()).and_then(|note| note.past.as_ref());
        match self.safety(task) {
            ResendSafety::SequencePart => Mode::Sequence,
            ResendSafety::Once if task.looks_only => Mode::Look,
            ResendSafety::Once => past.map_or(Mode::Once, |past| past.mode),
            ResendSafety::Plain | ResendSafety::SafeToResend => Mode::Audit,
        }
    }

    /// The name under which the unit that starts at `first` is sent for the first time.
    pub(super) fn call_name(&self, first: usize) -> Arc<str> {
        match self.batch.link {
            Some(_) => SEQUENCE_CALL.into(),
            None => format!("{:016x}{first:x}", self.id).into(),
        }
    }

    /// How the unit that starts at `first` was sent before, if that is still in doubt.
    pub(super) fn earlier_copy(&self, first: usize) -> Option<FirstSend> {
        if !self.ledger.is_in_doubt(first) {
            return None;
        }
        let baseline = self.batch.link.as_ref().and_then(|link| link.earlier.clone());
        let of_another_process =
            baseline.map(|baseline| FirstSend { call: SEQUENCE_CALL.into(), baseline });
        of_another_process.or_else(|| self.ledger.doubts.get(&first).cloned())
    }

    pub(super) fn load(&self, ops: &Ops) -> Window {
        let bytes = match ops {
            Ops::Run(run) => self.batch.encoded(run.clone()).len(),
            Ops::List(list) => {
                list.iter().map(|&index| self.batch.encoded(index..index + 1).len()).sum()
            }
        };
        Window { commands: ops.len(), bytes }
    }

    /// No operation from this index on has been sent.
    pub(super) fn handed_out(&self) -> usize {
        self.next.filter(|_| self.batch.link.is_none()).unwrap_or(self.batch.len())
    }

    /// The operations that were not handed out yet. There are no more tasks after this.
    pub(super) fn take_rest(&mut self) -> Vec<Ops> {
        match (&self.batch.link, self.next.take()) {
            (_, None) => Vec::new(),
            (Some(link), Some(next @ 1..)) => {
                link.parts.iter().skip(next).map(|part| part.ops.clone()).collect()
            }
            (_, Some(next)) => vec![Ops::Run(next..self.batch.len())],
        }
    }

    pub(super) fn next_task<N>(
        &mut self,
        number: u64,
        is_cluster: bool,
        limit: Window,
    ) -> Option<Task<N>> {
        let task = |ops, form, slot| Task::new(number, ops, form, slot);
        let start = self.next?;
        if let Some(link) = &self.batch.link {
            let part = link.parts.get(start)?;
            self.next = Some(start + 1);
            return Some(task(part.ops.clone(), TaskForm::SequencePart { part: start }, part.slot));
        }
        let form = (start < self.batch.len()).then(|| self.form(start, is_cluster))?;
        let mut unit = self.batch.unit(start);
        if form == TaskForm::InSession {
            let (last, byte_limit) =
                (start + limit.commands, self.batch.offset(start) + limit.bytes);
            let joins = |next: &std::ops::Range<usize>| {
                next.end <= last
                    && self.batch.offset(next.end) <= byte_limit
                    && self.form(next.start, is_cluster) == form
            };
            let joined = self.batch.units_in(unit.end..self.batch.len()).take_while(joins);
            unit.end = joined.last().map_or(unit.end, |last| last.end);
        } else if !is_cluster && !self.is_exactly_once && self.is_ordinary(start) {
            let last = self.batch.len().min(start + limit.commands);
            let byte_limit = self.batch.offset(start) + limit.bytes;
            unit.end = (start + 1..last)
                .find(|&index| self.batch.ops[index].end > byte_limit || !self.is_ordinary(index))
                .unwrap_or(last);
        }
        self.next = Some(unit.end);
        let keys = self.keys.as_ref().filter(|_| is_cluster);
        let slot = keys.map_or(0, |keys| self.batch.cluster_slot(unit.clone(), keys));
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

    /// A blocking command other than a pop has nothing to gain, and a write that waits for durability
    /// needs the connection that waits.
    fn goes_in_session(&self, index: usize) -> bool {
        let waits = || {
            self.batch.durability.is_some()
                && self.keys.as_ref().is_none_or(|keys| self.batch.unit_writes(index, keys))
        };
        let blocks = self.batch.ops[index].class.nature == Nature::Blocking
            && self.batch.group(index).is_none();
        self.is_exactly_once && (!blocks || self.batch.pop(index).is_some()) && !waits()
    }

    fn form(&self, index: usize, is_cluster: bool) -> TaskForm {
        let class = self.batch.ops[index].class;
        let is_audited = self.actor.is_some()
            && self.keys.as_ref().is_some_and(|keys| self.batch.unit_writes(index, keys));
        if is_audited || self.batch.once(index).is_some() {
            TaskForm::Script
        } else if self.goes_in_session(index) {
            TaskForm::InSession
        } else if self.batch.group(index).is_some() {
            TaskForm::Group
        } else if class.rule == Rule::Acknowledged {
            TaskForm::Wait
        } else if is_cluster && class.nature == Nature::Script {
            TaskForm::Shielded
        } else {
            TaskForm::Plain
        }
    }
}
