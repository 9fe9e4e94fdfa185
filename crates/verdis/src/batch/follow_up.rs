//! Builds the next batch from a report. The batch remembers where its operations came from.

use std::sync::Arc;

use super::builder::{EarlierAttempts, Origin};
use super::sequence::{Part, SequencePlace};
use super::{Batch, Operation, Ops, Report};
use crate::receipt::Mode;
use crate::verdict::{Error, Verdict};

impl Report {
    /// A batch of the operations that `pick` chooses, with their ids, options and attempt counts. It has
    /// the database, actor and durability of the batch or transaction that they came from.
    ///
    /// A group that did not run, or that has a `once` id, comes along whole if any of it is picked.
    /// So does a batch of a [`Sequence`](crate::Sequence), unless the picked operations ran and changed
    /// nothing.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client, batch: verdis::Batch) -> Result<(), verdis::Error> {
    /// let report = client.run(batch).await;
    /// let rest = report.follow_up(|op| op.verdict() == verdis::Verdict::NotRun)?;
    /// client.run(rest).await.to_result()
    /// # }
    /// ```
    ///
    /// # Errors
    /// If that takes in an operation whose effect could be repeated: an `Unknown` one, or one without an
    /// id that wrote in part. See [`follow_up_including_unknown`](Self::follow_up_including_unknown).
    pub fn follow_up(&self, pick: impl FnMut(Operation<'_>) -> bool) -> Result<Batch, Error> {
        let picked = self.pick(pick);
        let is_guarded = |op: &Operation<'_>| self.batch.link.is_some() || self.keeps_id(op.index);
        let is_risky = |op: &&Operation<'_>| {
            op.verdict() == Verdict::Unknown || (op.wrote_in_part() && !is_guarded(op))
        };
        let Some(risky) = picked.iter().find(is_risky) else {
            return Ok(self.batch_of(&picked, Mode::Once));
        };
        let what = if risky.verdict() == Verdict::Unknown {
            "is unknown"
        } else {
            "may have written in part"
        };
        let message = format!(
            "operation {} {what} and could apply twice; if that is acceptable, use follow_up_including_unknown",
            risky.index
        );
        Err(Error::invalid(message).at(risky.index).with_verdict(risky.verdict()))
    }

    /// As [`follow_up`](Self::follow_up), and `pick` may choose `Unknown` operations.
    ///
    /// One with a `once` id, or of a sequence, is settled safely this way. Any other may apply twice,
    /// and stays `Unknown` unless the new attempt is confirmed.
    ///
    /// The writes of a transaction in doubt are never sent without their WATCH. With a `once` id the
    /// follow-up finds out whether they committed, and blocks them if not. Without one it is refused.
    pub fn follow_up_including_unknown(&self, pick: impl FnMut(Operation<'_>) -> bool) -> Batch {
        self.batch_of(&self.pick(pick), Mode::Once)
    }

    /// The chosen operations, and those that must come along with them.
    fn pick(&self, mut pick: impl FnMut(Operation<'_>) -> bool) -> Vec<Operation<'_>> {
        let mut is_picked: Vec<_> = self.iter().map(&mut pick).collect();
        for unit in self.batch.units() {
            let has_run = matches!(
                self.op(unit.start).group_verdict(),
                Some(Verdict::Confirmed | Verdict::Unmet)
            );
            let is_whole = !has_run || (self.batch.link.is_none() && self.keeps_id(unit.start));
            if is_whole && is_picked[unit.clone()].contains(&true) {
                is_picked[unit].fill(true);
            }
        }
        let picked =
            |is_picked: &[bool]| self.iter().filter(|op| is_picked[op.index]).collect::<Vec<_>>();
        if let Some(link) = self.link_for(&picked(&is_picked)) {
            for part in &link.parts {
                if part.ops.iter().any(|index| is_picked[index]) {
                    part.ops.iter().for_each(|index| is_picked[index] = true);
                }
            }
        }
        picked(&is_picked)
    }

    /// The batch's place in its sequence, unless the sequence has already run these operations, to no effect.
    fn link_for(&self, picked: &[Operation<'_>]) -> Option<&SequencePlace> {
        let is_spent = |op: &Operation<'_>| {
            !op.effects_possible()
                && (op.verdict() != Verdict::NotRun || op.group_verdict() == Some(Verdict::Failed))
        };
        self.batch.link.as_deref().filter(|_| !picked.iter().all(is_spent))
    }

    fn batch_of(&self, picked: &[Operation<'_>], mode: Mode) -> Batch {
        let (old, mut next) = (&self.batch, Batch::new());
        next.database = old.database;
        next.durability = old.durability;
        next.actor = old.actor.clone();
        next.origin = old.origin.clone();
        next.is_unaudited = old.is_unaudited;
        let is_transaction = matches!(old.origin, Origin::Transaction { .. });
        let has_id = picked.first().is_some_and(|op| self.keeps_id(op.index));
        let mode = if is_transaction && has_id && mode == Mode::Once { Mode::Fence } else { mode };
        // What a transaction has committed is an ordinary batch from now on.
        if !has_id && picked.iter().all(|op| op.group_verdict() == Some(Verdict::Confirmed)) {
            next.origin = Origin::Caller;
        }
        for unit in picked.chunk_by(|one, other| old.unit(one.index) == old.unit(other.index)) {
            let start = next.len();
            for op in unit {
                let was_unknown = op.verdict() == Verdict::Unknown;
                let doubt = self.ledger.doubts.get(&op.index).filter(|_| was_unknown).cloned();
                let note = next.copy_from(old, op.index);
                note.once.take_if(|_| !self.keeps_id(op.index));
                note.past =
                    Some(EarlierAttempts { attempts: op.attempts(), was_unknown, doubt, mode });
            }
            if unit[0].group_verdict().is_some() {
                next.group_from(start);
            }
        }
        let is_uncommitted =
            |op: &Operation<'_>| matches!(op.verdict(), Verdict::Unknown | Verdict::NotRun);
        if matches!(old.origin, Origin::Transaction { is_watched: true, .. })
            && old.once(0).is_none()
            && picked.iter().any(is_uncommitted)
        {
            let message = "a transaction's writes cannot be sent again without their WATCH; look at the data, or give the transaction a once id";
            next.misuse = Some(Error::invalid(message));
        }
        next.link = self.link_for(picked).map(|link| Arc::new(narrowed(link, picked)));
        next
    }

    /// An id that a session made up serves only to settle doubt, and is dropped once its unit has run.
    fn keeps_id(&self, index: usize) -> bool {
        let op = self.op(index);
        let has_run = match op.group_verdict() {
            Some(verdict) => verdict == Verdict::Confirmed,
            None => !matches!(op.verdict(), Verdict::Unknown | Verdict::NotRun),
        };
        self.batch
            .note(index)
            .is_some_and(|note| note.once.is_some() && !(note.is_id_private && has_run))
    }

    fn op(&self, index: usize) -> Operation<'_> {
        Operation { report: self, index }
    }
}

/// The same place in the sequence for a batch of only these operations, which are whole parts.
fn narrowed(link: &SequencePlace, picked: &[Operation<'_>]) -> SequencePlace {
    let new_index = |old| picked.binary_search_by_key(&old, |op| op.index).ok();
    let part = |part: &Part| {
        let ops = Ops::List(part.ops.iter().map(new_index).collect::<Option<_>>()?);
        Some(Part { slot: part.slot, place: part.place.clone(), ops })
    };
    let is_in_doubt = picked.iter().any(|op| op.verdict() == Verdict::Unknown);
    SequencePlace {
        name: link.name.clone(),
        len: picked.len(),
        parts: link.parts.iter().filter_map(part).collect(),
        earlier: link.earlier.clone().filter(|_| is_in_doubt),
    }
}

impl Operation<'_> {
    /// The batch that voids this operation, or its group.
    pub(crate) fn void_batch(self) -> Result<Batch, Error> {
        let Self { report, index } = self;
        let first = report.batch.unit(index).start;
        let has_receipt = report.batch.link.is_none()
            && report.batch.once(first).is_some()
            && report.ledger.doubts.contains_key(&first);
        if self.verdict() != Verdict::Unknown || !has_receipt {
            return Err(
                Error::invalid("only an unknown operation with a once id can be voided").at(index)
            );
        }
        Ok(report.batch_of(&report.pick(|op| op.index == index), Mode::Void))
    }
}
