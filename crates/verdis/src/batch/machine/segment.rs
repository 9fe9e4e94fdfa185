//! Encodes tasks into the next segment of a channel.

use std::ops::Range;

use super::Policy;
use super::open_batch::{Form, OpenBatch, Task};
use super::port::Connected;
use crate::batch::{Doubt, Origin, Scripted};
use crate::connection::{Request, Segment, Window};
use crate::receipt::{Call, Mode, Unit, fingerprint, millis};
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
pub(super) struct Target<'a, P> {
    pub(super) policy: &'a P,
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

    pub(super) fn add(
        &mut self,
        mut task: Task<N>,
        load: Window,
        target: &Target<'_, impl Policy>,
    ) {
        let (open, span) = (target.open, task.ops.span());
        if task.form.is_scripted() && open.mode(&task) != Mode::Audit {
            let guard = target.connection.script_terms.as_ref().map(|terms| terms.guard.clone());
            let first_copy = || Some(Doubt { call: open.call_name(span.start), guard: guard? });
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
            Form::Plain => self.add_bare(span, open),
            Form::Wait => {
                // WAIT counts only what its own connection wrote. This write follows all earlier ones.
                let key = target.policy.receipts().wait_key();
                self.own(open).push(["SET", &key, "", "PX", "1000"]);
                self.request.push(["DEL", &key]);
                self.add_bare(span, open);
            }
            Form::Group | Form::Shielded => {
                let (request, commands) = (self.own(open), open.batch.encoded(span.clone()));
                request.wire.reserve(commands.len() + 128);
                request.push(["MULTI"]);
                request.push_encoded(commands, span.len());
                request.push(["EXEC"]);
            }
            Form::Script | Form::Link { .. } | Form::InSession => {}
        }
        self.encoded += usize::from(!task.form.is_scripted());
        self.load.add(load);
        self.tasks.reserve_exact(usize::from(self.tasks.capacity() == 0));
        self.tasks.push(task);
    }

    fn add_bare(&mut self, span: Range<usize>, open: &OpenBatch) {
        let batch = &open.batch;
        if batch.ops[span.start].class.nature == Nature::Blocking {
            self.request.patience = block_time(batch.command(span.start));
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

    fn can_share_call(&self, task: &Task<N>, target: &Target<'_, impl Policy>) -> bool {
        let (open, waiting) = (target.open, &self.tasks[self.encoded..]);
        let (Some(first), Some(last)) = (waiting.first(), waiting.last()) else { return false };
        let guard =
            |task: &Task<N>| task.sent_as.as_ref().map(|sent| std::sync::Arc::as_ptr(&sent.guard));
        let is_resend = |task: &Task<N>| open.ledger.is_in_doubt(task.first());
        let ends_call = |index: usize| {
            open.batch.ops[index].class.nature == Nature::Script
                || Class::can_balloon(open.batch.command(index))
        };
        // The ACL would refuse the whole call for the declared key of one task.
        let has_all_keys =
            target.connection.script_terms.as_ref().is_some_and(|terms| terms.has_all_keys);
        (task.form, last.form) == (Form::Script, Form::Script)
            && (has_all_keys || (!target.is_cluster && open.actor.is_none()))
            && (task.slot, guard(task), is_resend(task), open.mode(task))
                == (last.slot, guard(last), is_resend(last), open.mode(last))
            && !(task.is_asking() || last.is_asking() || last.ops.iter().any(ends_call))
            // In a migrating slot, a key that one unit removes would be refused to the next.
            && !(target.is_cluster && last.ops.iter().any(|index| Class::can_remove_key(open.batch.command(index))))
            && task.ops.span().end.saturating_sub(first.first()) <= MAX_OPERATIONS_PER_CALL
    }

    /// Encodes the tasks that wait for their script call.
    fn encode_call(&mut self, target: &Target<'_, impl Policy>) {
        let start = std::mem::replace(&mut self.encoded, self.tasks.len());
        if start == self.tasks.len() {
            return;
        }
        self.own(target.open);
        let call = call_for(&self.tasks[start..], target);
        // NOSCRIPT ahead of a plain command that ran could not be mended, so such batches send the body.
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
        target: &Target<'_, impl Policy>,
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
fn call_for<'a, N>(tasks: &'a [Task<N>], target: &Target<'a, impl Policy>) -> Call<'a> {
    let (open, batch, first) = (target.open, &target.open.batch, &tasks[0]);
    let (receipts, slot) = (target.policy.receipts(), target.is_cluster.then_some(first.slot));
    let mut call = Call::new(receipts, open.mode(first), target.database);
    call.guard = first.sent_as.as_ref().map(|sent| &*sent.guard);
    call.again = call.guard.is_some() && open.ledger.is_in_doubt(first.first());
    call.touch = batch.durability.is_some();
    if let Some(terms) = &target.connection.script_terms {
        call.ttl = millis(terms.receipts_last);
        (call.has_all_keys, call.steps.min_replicas) = (terms.has_all_keys, terms.min_replicas);
    }
    if let (Some(link), Form::Link { part }) = (&batch.link, first.form) {
        call.place = Some(&link.parts[part].place);
        call.keys.push(receipts.cursor_key(slot, &link.name).into());
    } else {
        let ids = tasks.iter().filter_map(|task| batch.once(task.first()));
        call.keys.extend(ids.map(|id| receipts.key(slot, id).into()));
    }
    let audit = open.actor.as_deref().map(|actor| (target.policy.audit(), actor));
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

fn unit_for<N, P>(task: &Task<N>, target: &Target<'_, P>) -> Unit {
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
        unit.about = batch.about(&task.ops, "").encode();
    }
    unit
}
