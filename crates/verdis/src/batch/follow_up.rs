//! Builds the next batch from a report.

use super::builder::Past;
use super::{Batch, Operation, Report};
use crate::receipt::Mode;
use crate::verdict::{Error, Verdict};

impl Report {
    /// A batch of the operations that `pick` chooses, with their ids, options and attempt counts.
    ///
    /// A group that did not run, or that has a `once` id, comes along whole if any of it is picked.
    ///
    /// # Errors
    /// If that takes in an `Unknown` operation, which could then apply twice. See
    /// [`follow_up_including_unknown`](Self::follow_up_including_unknown).
    pub fn follow_up(&self, pick: impl FnMut(Operation<'_>) -> bool) -> Result<Batch, Error> {
        let (batch, unknown) = self.pick(pick, Mode::Once);
        let Some(index) = unknown else { return Ok(batch) };
        let message = format!(
            "operation {index} is unknown and could apply twice; if that is acceptable, use follow_up_including_unknown"
        );
        Err(Error::invalid(message).at(index).with_verdict(Verdict::Unknown))
    }

    /// As [`follow_up`](Self::follow_up), and `pick` may choose `Unknown` operations.
    ///
    /// One with a `once` id is settled safely this way. Any other may apply twice, and stays
    /// `Unknown` unless the new attempt is confirmed.
    pub fn follow_up_including_unknown(&self, pick: impl FnMut(Operation<'_>) -> bool) -> Batch {
        self.pick(pick, Mode::Once).0
    }

    /// Returns the batch, and the index of the first unknown operation in it.
    fn pick(
        &self,
        mut pick: impl FnMut(Operation<'_>) -> bool,
        mode: Mode,
    ) -> (Batch, Option<usize>) {
        let mut next = Batch::new();
        (next.database, next.durability, next.actor) =
            (self.batch.database, self.batch.durability, self.batch.actor.clone());
        let mut unknown = None;
        let mut start = 0;
        while let Some(first) = self.get(start) {
            let unit = || self.iter().skip(first.index).take(self.batch.unit(first.index).len());
            let mut picked: Vec<_> = unit().filter(|op| pick(*op)).collect();
            let can_be_split = self.batch.once(start).is_none()
                && matches!(first.group_verdict(), Some(Verdict::Confirmed | Verdict::Unmet));
            if !picked.is_empty() && !can_be_split {
                picked = unit().collect();
            }
            let from = next.len();
            for op in &picked {
                let was_unknown = op.verdict() == Verdict::Unknown;
                unknown = unknown.or(was_unknown.then_some(op.index));
                let doubt = self
                    .ledger
                    .doubts
                    .get(&op.index)
                    .filter(|_| was_unknown && self.batch.link.is_none())
                    .cloned();
                next.copy_from(&self.batch, op.index).past =
                    Some(Past { attempts: op.attempts(), was_unknown, doubt, mode });
            }
            if first.group_verdict().is_some() {
                next.group_from(from);
            }
            start += unit().len();
        }
        (next, unknown)
    }
}

impl Operation<'_> {
    /// The batch that voids this operation, or its group.
    pub(crate) fn void_batch(self) -> Result<Batch, Error> {
        let first = self.report.batch.unit(self.index).start;
        let has_receipt =
            self.report.batch.link.is_none() && self.report.ledger.doubts.contains_key(&first);
        if self.verdict() != Verdict::Unknown || !has_receipt {
            return Err(Error::invalid("only an unknown operation with a once id can be voided")
                .at(self.index));
        }
        Ok(self.report.pick(|op| op.index == self.index, Mode::Void).0)
    }
}
