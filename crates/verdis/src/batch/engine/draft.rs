//! Encodes tasks into the next segment of a lane.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::work::{Form, Task, Work};
use crate::batch::Scripted;
use crate::batch::builder::Doubt;
use crate::connection::{Connection, Request, Segment, Window};
use crate::context::Context;
use crate::receipt::{Call, Guard, Mode, Steps, fingerprint};
use crate::topology::Routes;
use crate::verdict::{Nature, block_time};

/// Every part of a sequence is the same caller's, whichever process sends it.
const SEQUENCE_CALL: &str = "sequence";

pub(super) struct Draft {
    pub(super) tasks: Vec<Task>,
    pub(super) load: Window,
    request: Request,
    /// While the draft is one run of the batch's own bytes, they are not copied.
    borrowed: Range<usize>,
    /// Shared by the first copies in this segment.
    pub(super) guard: Option<Arc<Guard>>,
    carries_script: bool,
}

/// Where a task is going.
pub(super) struct Target<'a> {
    pub(super) context: &'a Context,
    pub(super) routes: &'a Routes,
    pub(super) connection: &'a Connection,
}

impl Default for Draft {
    fn default() -> Self {
        Self {
            tasks: Vec::new(),
            load: Window::EMPTY,
            request: Request::default(),
            borrowed: 0..0,
            guard: None,
            carries_script: false,
        }
    }
}

impl Draft {
    pub(super) fn add(&mut self, work: &Work, mut task: Task, load: Window, target: &Target<'_>) {
        let (batch, span) = (&work.batch, task.ops.span());
        if task.redirect.as_ref().is_some_and(|redirect| redirect.asking) {
            self.own(work).push(["ASKING"]);
        }
        match task.form {
            Form::Plain => {
                if batch.ops[span.start].class.nature == Nature::Blocking {
                    self.request.patience = block_time(batch.command(span.start));
                }
                let bytes = batch.offset(span.start)..batch.offset(span.end);
                if self.request.commands == 0 {
                    self.borrowed = bytes;
                } else if self.request.wire.is_empty() && self.borrowed.end == bytes.start {
                    self.borrowed.end = bytes.end;
                } else {
                    self.own(work).push_encoded(&work.wire[bytes], 0);
                }
                self.request.commands += span.len();
            }
            Form::Group | Form::Shielded => {
                let request = self.own(work);
                request.push(["MULTI"]);
                request.push_encoded(batch.encoded(span.clone()), span.len());
                request.push(["EXEC"]);
            }
            Form::Script | Form::Link { .. } => self.add_script(work, &mut task, target),
        }
        self.load.add(load);
        self.tasks.reserve_exact(usize::from(self.tasks.capacity() == 0));
        self.tasks.push(task);
    }

    fn add_script(&mut self, work: &Work, task: &mut Task, target: &Target<'_>) {
        let (batch, first) = (&work.batch, task.first());
        let (receipts, database) = (&target.context.receipts, target.connection.purpose.database);
        let slot = target.routes.tag(task.slot);
        let note = batch.note(first);
        let (mode, key) = match (&batch.link, batch.once(first)) {
            (Some(link), _) => (Mode::Sequence, Some(receipts.cursor_key(slot, &link.name))),
            (None, Some(id)) if task.looks_only => (Mode::Look, Some(receipts.key(slot, id))),
            (None, Some(id)) => {
                let past = note.and_then(|note| note.past.as_ref());
                (past.map_or(Mode::Once, |past| past.mode), Some(receipts.key(slot, id)))
            }
            (None, None) => (Mode::Audit, None),
        };
        let earlier = earlier_copy(work, first);
        let again = earlier.is_some();
        let name = || {
            if mode == Mode::Sequence {
                SEQUENCE_CALL.into()
            } else {
                format!("{:016x}{first:x}", work.id).into()
            }
        };
        task.sent_as = earlier
            .or_else(|| Some(Doubt { call: name(), guard: self.guard.clone()? }))
            .filter(|_| key.is_some());

        let mut call = Call::new(
            receipts,
            mode,
            database,
            task.sent_as.as_ref().map_or("", |sent| &sent.call),
        );
        call.guard = task.sent_as.as_ref().map(|sent| &*sent.guard);
        call.again = again;
        call.supersede = note.is_some_and(|note| note.supersede);
        call.touch = batch.durability.is_some();
        call.fingerprint = key
            .is_some()
            .then(|| fingerprint(database, task.ops.iter().map(|index| batch.command(index))));
        call.keys.extend(key);
        if let (Some(link), Form::Link { part }) = (&batch.link, task.form) {
            call.place = Some(&link.parts[part].place);
        }
        let (context, keys, actor) = (target.context, work.keys.as_ref(), work.actor.as_deref());
        let steps = match mode {
            Mode::Look | Mode::Void | Mode::Fence => Steps::default(),
            _ => Scripted { context, batch, ops: &task.ops, keys, slot, actor }.pack(&mut call),
        };
        // NOSCRIPT ahead of a plain command that ran could not be mended, so such batches send the body.
        let is_mixed = mode != Mode::Sequence && work.is_mixed;
        let is_loaded = self.carries_script
            || (!is_mixed && target.connection.script_loaded.load(Ordering::Relaxed));
        self.carries_script = true;
        call.encode(&steps, is_loaded, self.own(work));
    }

    fn own(&mut self, work: &Work) -> &mut Request {
        self.request.wire.extend_from_slice(&work.wire[std::mem::take(&mut self.borrowed)]);
        &mut self.request
    }

    /// The segment, the number of commands in it before any wait, and its tasks.
    pub(super) fn finish(mut self, work: &Work, fell_short: bool) -> (Segment, usize, Vec<Task>) {
        let commands = self.request.commands;
        if let Some(durability) = work.batch.durability {
            durability.push(self.own(work), fell_short);
        }
        let mut segment = Segment { weight: self.load.commands, ..self.request.into() };
        if !self.borrowed.is_empty() {
            segment.wire = work.wire.slice(self.borrowed);
        }
        (segment, commands, self.tasks)
    }
}

/// How the unit that starts at `first` was sent before, if that is still in doubt.
pub(super) fn earlier_copy(work: &Work, first: usize) -> Option<Doubt> {
    if !work.ledger.is_in_doubt(first) {
        return None;
    }
    let of_another_process = || {
        Some(Doubt {
            call: SEQUENCE_CALL.into(),
            guard: work.batch.link.as_ref()?.earlier.clone()?,
        })
    };
    of_another_process().or_else(|| work.ledger.doubts.get(&first).cloned())
}
