//! Packs a batch's operations into a call of the receipt script.

use super::{Batch, Ops};
use crate::receipt::Audit;
use crate::receipt::{ReceiptCall, StoredConditions, Unit};
use crate::topology::{KeyMap, slot_of};
use crate::verdict::{Class, Nature, Rule};

pub(crate) const CROSS_SLOT: &str = "CROSSSLOT Keys in request don't hash to the same slot";

/// A batch, and what is needed to run parts of it inside the receipt script.
pub(crate) struct Scripted<'a> {
    pub(crate) batch: &'a Batch,
    /// Needed for groups, for the audit trail, on a Cluster, and to declare keys.
    pub(crate) keys: Option<&'a KeyMap>,
    /// Only on a Cluster.
    pub(crate) slot: Option<u16>,
    pub(crate) audit: Option<(&'a Audit, &'a str)>,
}

impl<'a> Scripted<'a> {
    /// Adds `ops` to the call as one unit, with their audit records and keys. The call's receipts
    /// must be among its keys by now.
    pub(crate) fn pack(&self, ops: &Ops, mut unit: Unit, call: &mut ReceiptCall<'a>) {
        let (batch, steps_before) = (self.batch, call.steps.sizes.len());
        call.steps.pasted = batch.pasted.as_deref();
        let mut indexes = ops.iter();
        while let Some(first) = indexes.next() {
            let members = batch.unit(first);
            indexes.by_ref().take(members.len() - 1).for_each(drop);
            // Lua would run a group's good commands around a bad one, where MULTI runs none.
            let is_group = batch.group(first).is_some();
            let is_rejected = (is_group || self.slot.is_some())
                && members.clone().any(|index| self.rejection(index, is_group).is_some());
            if is_group && !is_rejected {
                call.steps.group(members.len());
                self.record(None, call);
            }
            for index in members {
                if is_rejected {
                    call.steps.rejected(self.rejection(index, is_group));
                } else {
                    call.steps.command(&batch.command_in_script(index));
                    self.declare(index, call);
                }
                self.record((!is_rejected).then_some(index), call);
            }
        }
        let mut all_but_last = ops.iter().take(ops.len().saturating_sub(1));
        call.steps.removes_keys |= self.slot.is_some()
            && all_but_last.any(|index| Class::can_remove_key(batch.command(index)));
        unit.steps = call.steps.sizes.len() - steps_before;
        call.units.push(unit);
    }

    /// Every step has a record. One that is no command has an empty one.
    fn record(&self, index: Option<usize>, call: &mut ReceiptCall<'a>) {
        let Some((audit, actor)) = self.audit else { return };
        let written = index.zip(self.keys).map(|(index, keys)| {
            let command = self.batch.command(index);
            match self.batch.ops[index].class.nature {
                Nature::Script => keys.keys(index, &command),
                _ => keys.written_keys(index, &command),
            }
        });
        let start = call.keys.len();
        call.keys.extend(written.into_iter().flatten().map(|key| audit.key(self.slot, key).into()));
        let id = index.and_then(|index| self.batch.op_id(index)).unwrap_or_default();
        call.audit.get_or_insert_with(|| audit.records(actor)).push(id, start..call.keys.len());
    }

    /// A server checks the ACL for each declared key, and refuses the whole script for one. So keys are
    /// declared where they must be, on a Cluster, and where the user may have any key.
    fn declare(&self, index: usize, call: &mut ReceiptCall<'a>) {
        if let Some(keys) = self.keys.filter(|_| self.slot.is_some() || call.has_all_keys) {
            let own = keys.keys(index, &self.batch.command(index));
            call.keys.extend(own.into_iter().map(Into::into));
        }
    }

    fn rejection(&self, index: usize, is_group: bool) -> Option<&'static str> {
        let (keys, arguments) = (self.keys?, self.batch.command(index));
        let strays = |slot| keys.keys(index, &arguments).iter().any(|key| slot_of(key) != slot);
        (keys.table.queue_error(&arguments).filter(|_| is_group))
            .or_else(|| self.slot.is_some_and(strays).then_some(CROSS_SLOT))
    }
}

impl Batch {
    /// What the receipt of `ops` must say, so that someone without the commands can judge their replies.
    pub(crate) fn conditions(&self, ops: &Ops, request: &str) -> StoredConditions {
        StoredConditions::new(ops.iter().map(|index| self.built_in_rule(index)), request)
    }

    /// `None` if the caller has set another condition.
    pub(crate) fn built_in_rule(&self, index: usize) -> Option<Rule> {
        let is_custom = self.note(index).is_some_and(|note| note.condition.is_some());
        (!is_custom).then_some(self.ops[index].class.rule)
    }
}
