//! Hands a batch's operations to a session, and judges what comes back.

use std::ops::Range;

use super::{Batch, CommandResult, DeliveryReader, Judge, Ledger, Ops};
use crate::session::driver::{Results, Tag};
use crate::session::{Item, Rules};
use crate::verdict::Verdict;

impl Batch {
    /// An item per unit of `range`. The batch's wire must be sealed.
    pub(super) fn items(
        &self,
        range: Range<usize>,
        (order, caller): (u64, u64),
        rules: &Rules,
    ) -> Vec<Item<Tag>> {
        let mut items = Vec::with_capacity(range.len());
        for (place, unit) in self.units_in(range).enumerate() {
            let wire = self.wire.slice(self.offset(unit.start)..self.offset(unit.end));
            let block = self.group(unit.start).map(|group| group.len());
            let item = items.push_mut(Item::new((order, place), caller, wire, block, rules));
            item.is_lone = self.len() == 1 && block.is_none();
        }
        items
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
