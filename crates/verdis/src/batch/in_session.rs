//! Hands a batch's operations to a session, and judges what comes back.

use std::ops::Range;

use super::{Batch, CommandResult, DeliveryReader, Judge, Ledger, Ops};
use crate::session::Pop;
use crate::session::driver::{Order, Results};
use crate::verdict::{Nature, Verdict};

impl Batch {
    /// The units of `range`, for a caller that sends nothing else. The batch's wire must be sealed.
    pub(super) fn order(&self, range: Range<usize>, number: u64) -> Order {
        let span = |unit: Range<usize>| {
            let block = self.group(unit.start).map(|group| group.len());
            (self.offset(unit.start)..self.offset(unit.end), block)
        };
        let mut units = Vec::with_capacity(range.len());
        let is_whole_batch = range.len() == self.len();
        units.extend(self.units_in(range).map(span));
        let wire = self.wire.slice(0..self.offset(self.len()));
        Order { number, caller: number, wire, units, is_whole_batch, halt: None }
    }

    /// The operation, if it is a blocking pop outside a group. The batch's wire must be sealed.
    pub(super) fn pop(&self, index: usize) -> Option<Pop> {
        let blocks =
            self.ops[index].class.nature == Nature::Blocking && self.group(index).is_none();
        blocks.then(|| Pop::parse(&self.wire.slice(self.offset(index)..self.offset(index + 1))))?
    }

    /// Settles the operations of `range`.
    pub(super) fn judge_results(
        &self,
        range: Range<usize>,
        results: &Results,
        ledger: &mut Ledger,
    ) {
        let mut judge = Judge::new(self, ledger, &results.bytes);
        for (unit, result) in self.units_in(range).zip(&results.items) {
            match &result.replies {
                Ok(span) => {
                    let mut reader = DeliveryReader::of_replies(&results.bytes[span.clone()]);
                    match self.group(unit.start) {
                        Some(_) => judge.group(unit.clone(), &mut reader),
                        None => judge.command(unit.start, &mut reader),
                    };
                    judge.recount(unit, result.attempts);
                }
                Err((verdict, error)) => {
                    let heard = if *verdict == Verdict::Unknown {
                        CommandResult::Silence
                    } else {
                        CommandResult::Unsent
                    };
                    judge.silence(&Ops::Run(unit.clone()), heard, &DeliveryReader::of_error(error));
                    judge.recount(unit, result.attempts + u32::from(*verdict != Verdict::Unknown));
                }
            }
        }
    }
}
