//! The verdicts of one batch, with their evidence.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::Batch;
use super::builder::FirstSend;
use crate::verdict::{Cause, Error, Failure, Verdict, ends_doubt};

/// What a verdict rests on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Grounds {
    None,
    /// A reply frame, or for `Failed` the text of the error, in one of the buffers.
    Bytes {
        buffer: u32,
        start: usize,
        len: u32,
    },
    Error(u32),
}

/// What one attempt showed about one operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ruling {
    pub(crate) verdict: Verdict,
    pub(crate) grounds: Grounds,
    pub(crate) group: Option<Verdict>,
    pub(crate) effects_possible: bool,
    pub(crate) is_duplicate: bool,
    pub(crate) is_durable: Option<bool>,
    /// A receipt settles all attempts, while a plain reply settles only the latest.
    pub(crate) covers_all_attempts: bool,
}

impl Ruling {
    pub(crate) fn new(verdict: Verdict, grounds: Grounds) -> Self {
        Self {
            verdict,
            grounds,
            group: None,
            effects_possible: false,
            is_duplicate: false,
            is_durable: None,
            covers_all_attempts: false,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LedgerEntry {
    pub(crate) ruling: Ruling,
    pub(crate) attempts: u32,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger {
    pub(crate) lines: Vec<LedgerEntry>,
    buffers: Vec<Bytes>,
    errors: Vec<Error>,
    /// By the index of the unit's first operation.
    pub(crate) doubts: BTreeMap<usize, FirstSend>,
}

impl Ledger {
    /// Nothing has run, except what an earlier report or process left in doubt.
    pub(crate) fn new(batch: &Batch) -> Self {
        let in_doubt = batch.link.as_ref().is_some_and(|link| link.earlier.is_some());
        let line = |is_unknown: bool, attempts| {
            let verdict = if is_unknown { Verdict::Unknown } else { Verdict::NotRun };
            LedgerEntry { ruling: Ruling::new(verdict, Grounds::None), attempts }
        };
        let mut ledger = Self { lines: vec![line(in_doubt, 0); batch.len()], ..Self::default() };
        for index in 0..if batch.needs_check { batch.len() } else { 0 } {
            if let Some(past) = batch.note(index).and_then(|note| note.past.as_ref()) {
                ledger.lines[index] = line(in_doubt || past.was_unknown, past.attempts);
                ledger.doubts.extend(past.doubt.clone().map(|doubt| (index, doubt)));
            }
        }
        ledger
    }

    #[inline]
    pub(crate) fn settle(&mut self, index: usize, ruling: Ruling) {
        let is_decisive = ends_doubt(ruling.verdict, ruling.covers_all_attempts);
        self.lines[index].ruling = if self.is_in_doubt(index) && !is_decisive {
            self.still_in_doubt(index, ruling)
        } else {
            ruling
        };
    }

    #[cold]
    fn still_in_doubt(&mut self, index: usize, latest: Ruling) -> Ruling {
        let cause = self.error(self.lines[index].ruling.grounds).map(Error::cause);
        let (cause, what) = match (self.error(latest.grounds), self.bytes(latest.grounds)) {
            (Some(error), _) if error.cause() == Cause::RolledBack => {
                (Some(error.cause()), error.to_string())
            }
            (Some(error), _) => (cause, error.to_string()),
            (None, Some(line)) if latest.verdict == Verdict::Failed => {
                (None, Failure::known_code(line).to_owned())
            }
            _ => (None, latest.verdict.to_string()),
        };
        let message =
            format!("an earlier attempt may have run, and the latest did not settle it: {what}");
        let grounds = self.keep_error(Error::new(cause.unwrap_or(Cause::EarlierAttempt), message));
        Ruling::new(Verdict::Unknown, grounds)
    }

    /// Gives operations a verdict that rests on no reply.
    pub(crate) fn settle_all(
        &mut self,
        indexes: impl Iterator<Item = usize>,
        verdict: Verdict,
        error: Error,
    ) {
        let ruling = Ruling::new(verdict, self.keep_error(error));
        indexes.for_each(|index| self.settle(index, ruling));
    }

    /// Marks every operation as not run because of `error`, which may name the one at fault.
    pub(crate) fn refuse(&mut self, error: &Error) {
        let Some(at_fault) = error.index().filter(|&index| index < self.lines.len()) else {
            return self.settle_all(0..self.lines.len(), Verdict::NotRun, error.clone());
        };
        let others = Error::new(
            Cause::Aborted,
            format_args!("the batch was refused for operation {at_fault}: {error}"),
        );
        self.settle_all(0..self.lines.len(), Verdict::NotRun, others);
        self.settle_all(at_fault..at_fault + 1, Verdict::NotRun, error.clone());
    }

    #[inline]
    pub(crate) fn is_in_doubt(&self, index: usize) -> bool {
        self.lines[index].ruling.verdict == Verdict::Unknown
    }

    pub(crate) fn keep_error(&mut self, error: Error) -> Grounds {
        // A cut gives thousands of operations the same error.
        let recent =
            self.errors.iter().enumerate().rev().take(4).find(|(_, kept)| kept.is_like(&error));
        let index = recent.map_or(self.errors.len(), |(index, _)| index);
        if index == self.errors.len() {
            self.errors.push(error);
        }
        u32::try_from(index).map_or(Grounds::None, Grounds::Error)
    }

    /// Gives another reason to the operations that have no reply because of `old`.
    pub(super) fn replace_cause(&mut self, old: Cause, new: Cause) {
        for error in self.errors.iter_mut().filter(|error| error.cause() == old) {
            *error = new.into();
        }
    }

    pub(crate) fn keep_buffer(&mut self, bytes: Bytes) -> u32 {
        self.buffers.push(bytes);
        u32::try_from(self.buffers.len() - 1).unwrap_or(u32::MAX)
    }

    /// Grounds for `part`, which must lie inside the buffer with this number.
    #[inline]
    pub(crate) fn point_at(&self, buffer: u32, part: &[u8]) -> Grounds {
        let start = self
            .buffers
            .get(buffer as usize)
            .and_then(|whole| part.as_ptr().addr().checked_sub(whole.as_ptr().addr()));
        start
            .zip(u32::try_from(part.len()).ok())
            .map_or(Grounds::None, |(start, len)| Grounds::Bytes { buffer, start, len })
    }

    pub(crate) fn bytes(&self, grounds: Grounds) -> Option<&[u8]> {
        let Grounds::Bytes { buffer, start, len } = grounds else { return None };
        self.buffers.get(buffer as usize)?.get(start..start + len as usize)
    }

    pub(crate) fn error(&self, grounds: Grounds) -> Option<&Error> {
        let Grounds::Error(index) = grounds else { return None };
        self.errors.get(index as usize)
    }
}
