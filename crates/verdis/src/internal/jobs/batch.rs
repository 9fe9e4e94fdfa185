//! What a job does with a batch: it puts it under its cursors, and keeps its memory in bounds.

use std::sync::Arc;

use crate::batch::{Batch, Ops, Part, SequencePlace, Wire};
use crate::cursor::CursorStore;
use crate::receipt::{CursorMove, JobHeader, Receipt, fingerprint};
use crate::resp::uppercase;
use crate::verdict::{Class, Nature};

/// One script call holds up every other client, so it ends once it has this many operations or bytes.
const CALL_OPERATIONS: usize = 1024;
const CALL_BYTES: usize = 256 << 10;

/// Operations that follow each other under one slot's cursor.
pub struct JobPart {
    /// The cursor's slot.
    pub slot: u16,
    /// The position that the cursor must have.
    pub previous: u64,
    /// Their indexes in the batch.
    pub operations: Vec<usize>,
    /// It goes with the part's first script call.
    pub header: JobHeader,
}

/// The methods of [`Batch`] that only jobs use.
pub trait JobBatch {
    /// Makes each part apply only if its cursor is right before it.
    fn join_cursors(&mut self, store: &CursorStore, parts: Vec<JobPart>);

    /// Makes room for this many more bytes of commands. False if the memory cannot be had.
    fn try_reserve(&mut self, bytes: usize) -> bool;

    /// Lets its groups hold SELECT. Each such group must end by selecting the batch's own database,
    /// and every database must be known to exist.
    fn permit_selects(&mut self);

    /// Whether other commands than the operation at `index`, with its group, have written `receipt`.
    fn conflicts_with(&self, index: usize, database: i64, receipt: &Receipt) -> bool;

    /// The size of its commands as they are sent.
    fn encoded_len(&self) -> usize;

    /// A clone that shares the bytes of the commands.
    fn share(&mut self) -> Self;
}

impl JobBatch for Batch {
    fn join_cursors(&mut self, store: &CursorStore, job_parts: Vec<JobPart>) {
        let mut parts = Vec::new();
        for JobPart { slot, mut previous, mut operations, mut header } in job_parts {
            while !operations.is_empty() {
                let rest = operations.split_off(first_call(self, &operations));
                let number = previous + operations.len() as u64;
                let counted = Some(std::mem::take(&mut header));
                let place = CursorMove { number, previous, release: 0, counted };
                parts.push(Part { slot, place, ops: Ops::List(operations.into()) });
                previous = number;
                operations = rest;
            }
        }
        let name = store.name.clone();
        self.link = Some(Arc::new(SequencePlace { name, len: self.len(), parts, earlier: None }));
    }

    fn try_reserve(&mut self, bytes: usize) -> bool {
        match &mut self.wire {
            Wire::Open(wire) => {
                wire.try_reserve(bytes).or_else(|_| wire.try_reserve_exact(bytes)).is_ok()
            }
            Wire::Sealed(_) => true,
        }
    }

    fn permit_selects(&mut self) {
        for index in 0..self.len() {
            let name = self.command(index).next().unwrap_or_default();
            if name.eq_ignore_ascii_case(b"SELECT") && self.group(index).is_some() {
                self.ops[index].class.nature = Nature::Plain;
            }
        }
    }

    fn conflicts_with(&self, index: usize, database: i64, receipt: &Receipt) -> bool {
        let unit = self.unit(index);
        let commands = unit.clone().map(|index| self.command_in_script(index));
        let own = fingerprint(self.database.unwrap_or(database), commands);
        !unit.clone().any(|index| self.lacks_source(index)) && receipt.fingerprint != Some(own)
    }

    #[inline]
    fn encoded_len(&self) -> usize {
        self.offset(self.len())
    }

    fn share(&mut self) -> Self {
        self.wire.seal();
        self.clone()
    }
}

/// How many of `ops` go into one script call. A script is told only at its start that the server is
/// full. So a call ends after a command that can take much memory, and commands that free memory do
/// not wait in one call with later ones that a full server refuses.
fn first_call(batch: &Batch, ops: &[usize]) -> usize {
    let frees = |index| {
        let name = batch.command(index).next().unwrap_or_default();
        frees_memory(uppercase(name, &mut [0; 48]))
    };
    let mut len = 0;
    let mut bytes = 0;
    let mut only_frees = true;
    while let Some(&first) = ops.get(len).filter(|_| len < CALL_OPERATIONS && bytes < CALL_BYTES) {
        let mut unit = batch.unit(first);
        bytes += batch.offset(unit.end) - batch.offset(unit.start);
        if only_frees && !unit.clone().all(frees) {
            if len > 0 {
                break;
            }
            only_frees = false;
        }
        len += unit.len();
        if unit.any(|index| Class::can_balloon(batch.command(index))) {
            break;
        }
    }
    len.min(ops.len())
}

fn frees_memory(command: &[u8]) -> bool {
    matches!(command, b"DEL" | b"UNLINK" | b"GETDEL" | b"HDEL" | b"SREM" | b"SPOP")
        || matches!(command, b"LPOP" | b"RPOP" | b"LREM" | b"LTRIM" | b"XDEL" | b"XTRIM")
        || matches!(command, b"ZREM" | b"ZREMRANGEBYSCORE" | b"ZREMRANGEBYRANK" | b"ZREMRANGEBYLEX")
        || matches!(command, b"EXPIRE" | b"PEXPIRE" | b"EXPIREAT" | b"PEXPIREAT")
}
