//! Encodes tasks into the next segment of a channel.

use std::ops::Range;

use super::Policy;
use super::open_batch::{OpenBatch, Task, TaskForm};
use super::port::Connected;
use crate::batch::{FirstSend, Origin, Scripted};
use crate::connection::{Request, Segment, Window};
use crate::receipt::{Mode, ReceiptCall, Unit, fingerprint, millis};
use crate::verdict::{Class, Nature, Rule, block_time};

/// One script call holds up every other client, so it is kept short.
const MAX_OPERATIONS_PER_CALL: usize = 128;

pub(super) struct SegmentBuilder<N> {
    tasks: Vec<Task<N>>,
    pub(super) load: Window,
    /// Tasks from here on wait for others to share their script call.
    encoded: usize,
    request: Request,
    /// While the segment is one run of the batch's own bytes, they are not copied.
    borrowed: Range<usize>,
    carries_script: bool,
}

/// Where a segment is going, and what it is made from.
pub(super) struct SegmentContext<'a> {
    pub(super) policy: &'a Policy,
    pub(super) open: &'a OpenBatch,
    pub(super) connection: &'a Connected,
    pub(super) database: i64,
    pub(super) is_cluster: bool,
}

impl<N> SegmentBuilder<N> {
    pub(super) fn new() -> Self {
        Self {
            tasks: Vec::new(),
            load: Window::EMPTY,
            encoded: 0,
            request: Request::default(),
            borrowed: 0..0,
            carries_script: false,
        }
    }

    /// The number of the batch whose tasks it holds.
    pub(super) fn batch(&self) -> Option<u64> {
        self.tasks.first().map(|task| task.batch)
    }

    pub(super) fn add(&mut self, mut task: Task<N>, load: Window, target: &SegmentContext<'_>) {
        let (open, span) = (target.open, task.ops.span());
        if task.form.is_scripted() && open.mode(&task) != Mode::Audit {
            let baseline =
                target.connection.script_terms.as_ref().map(|terms| terms.baseline.clone());
            let first_copy =
                || Some(FirstSend { call: open.call_name(span.start), baseline: baseline? });
            task.sent_as = open.earlier_copy(span.start).or_else(first_copy);
        }
        task.shares_call = self.can_share_call(&task, target);
        if !task.shares_call {
            self.encode_call(target);
        }
        if task.is_asking() {
            self.own(open).push(["ASKING"]);
        }
        match task.form {
            TaskForm::Plain => self.add_bare(span, open),
            TaskForm::Wait => {
                // WAIT counts only what its own connection wrote. This write follows all earlier ones.
                let key = target.policy.receipts.wait_key();
                self.own(open).push(["SET", &key, "", "PX", "1000"]);
                self.request.push(["DEL", &key]);
                self.add_bare(span, open);
            }
            TaskForm::Group | TaskForm::Shielded => {
                let (request, commands) = (self.own(open), open.batch.encoded(span.clone()));
                request.wire.reserve(commands.len() + 128);
                request.push(["MULTI"]);
                request.push_encoded(commands, span.len());
                request.push(["EXEC"]);
            }
            TaskForm::Script | TaskForm::SequencePart { .. } | TaskForm::InSession => {}
        }
        self.encoded += usize::from(!task.form.is_scripted());
        self.load.add(load);
        self.tasks.reserve_exact(usize::from(self.tasks.capacity() == 0));
        self.tasks.push(task);
    }

    fn add_bare(&mut self, span: Range<usize>, open: &OpenBatch) {
        let batch = &open.batch;
        if batch.ops[span.start].class.nature == Nature::Blocking {
            self.request.block_time = block_time(batch.command(span.start));
        }
        let bytes = batch.offset(span.start)..batch.offset(span.end);
        if self.request.commands == 0 {
            self.borrowed = bytes;
        } else if self.request.wire.is_empty() && self.borrowed.end == bytes.start {
            self.borrowed.end = bytes.end;
        } else {
            self.own(open).push_encoded(&open.wire[bytes], 0);
        }
        self.request.commands += span.len();
    }

    fn can_share_call(&self, task: &Task<N>, target: &SegmentContext<'_>) -> bool {
        let (open, waiting) = (target.open, &self.tasks[self.encoded..]);
        let (Some(first), Some(last)) = (waiting.first(), waiting.last()) else { return false };
        let baseline = |task: &Task<N>| {
            task.sent_as.as_ref().map(|sent| std::sync::Arc::as_ptr(&sent.baseline))
        };
        let is_resend = |task: &Task<N>| open.ledger.is_in_doubt(task.first());
        let ends_call = |index: usize| {
            open.batch.ops[index].class.nature == Nature::Script
                || Class::can_balloon(open.batch.command(index))
        };
        // The ACL would refuse the whole call for the declared key of one task.
        let has_all_keys =
            target.connection.script_terms.as_ref().is_some_and(|terms| terms.has_all_keys);
        (task.form, last.form) == (TaskForm::Script, TaskForm::Script)
            && (has_all_keys || (!target.is_cluster && open.actor.is_none()))
            && (task.slot, baseline(task), is_resend(task), open.mode(task))
                == (last.slot, baseline(last), is_resend(last), open.mode(last))
            && !(task.is_asking() || last.is_asking() || last.ops.iter().any(ends_call))
            // In a migrating slot, a key that one unit removes would be refused to the next.
            && !(target.is_cluster && last.ops.iter().any(|index| Class::can_remove_key(open.batch.command(index))))
            && task.ops.span().end.saturating_sub(first.first()) <= MAX_OPERATIONS_PER_CALL
    }

    /// Encodes the tasks that wait for their script call.
    fn encode_call(&mut self, target: &SegmentContext<'_>) {
        let start = std::mem::replace(&mut self.encoded, self.tasks.len());
        if start == self.tasks.len() {
            return;
        }
        self.own(target.open);
        let call = call_for(&self.tasks[start..], target);
        // A batch with plain commands sends the script's source and not its SHA-1. After a NOSCRIPT, a
        // later plain command would already have run, and the resend would be out of order.
        let is_mixed = call.mode != Mode::Sequence && target.open.is_mixed;
        let is_loaded = self.carries_script || (!is_mixed && target.connection.is_script_loaded);
        call.encode(is_loaded, &mut self.request);
        self.carries_script = true;
    }

    fn own(&mut self, open: &OpenBatch) -> &mut Request {
        self.request.wire.extend_from_slice(&open.wire[std::mem::take(&mut self.borrowed)]);
        &mut self.request
    }

    /// The segment, the number of commands in it before any wait, and its tasks.
    pub(super) fn finish(
        mut self,
        target: &SegmentContext<'_>,
        fell_short: bool,
    ) -> (Segment, usize, Vec<Task<N>>) {
        self.encode_call(target);
        let (open, commands) = (target.open, self.request.commands);
        if let Some(durability) = open.batch.durability {
            durability.push(self.own(open), fell_short);
        }
        let mut segment = Segment { weight: self.load.commands, ..self.request.into() };
        if !self.borrowed.is_empty() {
            segment.wire = open.wire.slice(self.borrowed);
        }
        (segment, commands, self.tasks)
    }
}

/// One call of the receipt script for `tasks`, of which there is at least one.
fn call_for<'a, N>(tasks: &'a [Task<N>], target: &SegmentContext<'a>) -> ReceiptCall<'a> {
    let (open, batch, first) = (target.open, &target.open.batch, &tasks[0]);
    let (receipts, slot) = (&target.policy.receipts, target.is_cluster.then_some(first.slot));
    let mut call = ReceiptCall::new(receipts, open.mode(first), target.database, slot);
    call.baseline = first.sent_as.as_ref().map(|sent| &*sent.baseline);
    call.again = call.baseline.is_some() && open.ledger.is_in_doubt(first.first());
    call.touch = batch.durability.is_some();
    if let Some(terms) = &target.connection.script_terms {
        call.ttl = millis(terms.receipts_last);
        call.has_all_keys = terms.has_all_keys;
        call.steps.min_replicas = terms.min_replicas;
    }
    if let (Some(link), TaskForm::SequencePart { part }) = (&batch.link, first.form) {
        call.place = Some(&link.parts[part].place);
        call.keys.push(receipts.cursor_key(slot, &link.name).into());
    } else {
        let ids = tasks.iter().filter_map(|task| batch.once(task.first()));
        call.keys.extend(ids.map(|id| receipts.key(slot, id).into()));
    }
    let audit = open.actor.as_deref().map(|actor| (&target.policy.audit, actor));
    let scripted = Scripted { batch, keys: open.keys.as_ref(), slot, audit };
    for task in tasks {
        let unit = unit_for(task, target);
        if call.mode.runs_commands() {
            scripted.pack(&task.ops, unit, &mut call);
        } else {
            call.units.push(unit);
        }
    }
    call
}

fn unit_for<N>(task: &Task<N>, target: &SegmentContext<'_>) -> Unit {
    let (batch, ops) = (&target.open.batch, || task.ops.iter());
    let Some(sent_as) = &task.sent_as else { return Unit::default() };
    let mut unit = Unit::sent_by(&sent_as.call, 0);
    unit.supersedes = batch.note(task.first()).is_some_and(|note| note.supersede);
    unit.is_clean = ops().all(|index| batch.ops[index].class.nature == Nature::Plain);
    if !matches!(batch.origin, Origin::Transaction { .. }) {
        unit.fingerprint =
            fingerprint(target.database, ops().map(|index| batch.command_in_script(index)));
    }
    if batch.link.is_none() && ops().any(|index| batch.built_in_rule(index) != Some(Rule::Always)) {
        unit.conditions = batch.conditions(&task.ops, "").encode();
    }
    unit
}
