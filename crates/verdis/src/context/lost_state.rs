//! Notices commands that count on a WATCH or MULTI which no longer stands behind them. No I/O.
//!
//! That happens when the WATCH went to a clone that was dropped at once, and when a commit is sent again
//! after an error or a dropped future. Other tasks share the client, so each task has its own record.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use crate::connection::lock;
use crate::context::Context;
use crate::verdict::Error;

/// Nothing tells when a task has ended, so past this many the oldest record goes.
const MAX_RECORDS: usize = 256;

/// A task, or outside of one a thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Caller(Option<tokio::task::Id>, Option<ThreadId>);

impl Caller {
    pub(crate) fn current() -> Self {
        let task = tokio::task::try_id();
        Self(task, task.is_none().then(|| thread::current().id()))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Loss {
    /// The caller's next block was meant to follow it.
    Watch,
    /// The caller's next command was meant to be queued.
    Multi,
    /// The call with this digest has lost its WATCH or MULTI.
    Call(blake3::Hash),
}

/// What a call of the trait is, as far as a lost WATCH or MULTI goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// WATCH, UNWATCH or DISCARD.
    FreshStart,
    /// An atomic pipeline, or MULTI.
    Block,
    Other,
}

#[derive(Default)]
pub(crate) struct LostState {
    records: Mutex<VecDeque<(Caller, Loss)>>,
    has_records: AtomicBool,
}

impl LostState {
    pub(crate) fn is_empty(&self) -> bool {
        !self.has_records.load(Relaxed)
    }

    pub(crate) fn note(&self, caller: Caller, loss: Loss) {
        let mut records = lock(&self.records);
        records.retain(|(own, _)| *own != caller);
        if records.len() == MAX_RECORDS {
            records.pop_front();
        }
        records.push_back((caller, loss));
        self.has_records.store(true, Relaxed);
    }

    /// Refuses the call that counts on what was lost, as often as it comes again. Any other call passes.
    pub(crate) fn check(&self, caller: Caller, step: Step, commands: &[u8]) -> Result<(), Error> {
        let mut records = lock(&self.records);
        let Some(place) = records.iter().position(|(own, _)| *own == caller) else { return Ok(()) };
        let reason = match (records[place].1, step) {
            (_, Step::FreshStart) | (Loss::Multi, Step::Block) => {
                records.remove(place);
                self.has_records.store(!records.is_empty(), Relaxed);
                return Ok(());
            }
            (Loss::Call(digest), _) if digest == blake3::hash(commands) => {
                "these commands have lost their WATCH or MULTI; start again from there"
            }
            (Loss::Watch, Step::Block) | (Loss::Multi, _) => {
                "WATCH or MULTI went to a clone that was then dropped; keep one handle until EXEC"
            }
            (Loss::Call(_) | Loss::Watch, _) => return Ok(()),
        };
        records[place].1 = Loss::Call(blake3::hash(commands));
        Err(Error::invalid(reason))
    }
}

/// Notes a loss when it is dropped, unless it has been told that all went well.
pub(crate) struct LossGuard {
    context: Arc<Context>,
    caller: Caller,
    pub(crate) loss: Option<Loss>,
}

impl LossGuard {
    pub(crate) fn new(context: Arc<Context>, loss: Option<Loss>) -> Self {
        Self { context, caller: Caller::current(), loss }
    }
}

impl Drop for LossGuard {
    fn drop(&mut self) {
        self.loss.iter().for_each(|loss| self.context.lost_state.note(self.caller, *loss));
    }
}
