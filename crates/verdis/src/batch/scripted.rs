//! Packs a batch's operations into a call of the receipt script.

use std::ops::Range;
use std::sync::Arc;

use super::Batch;
use crate::context::Context;
use crate::receipt::{Call, Steps};
use crate::topology::{KeyMap, slot_of};
use crate::verdict::Nature;

/// Indexes of operations, ascending. Those of one slot need not be neighbours.
#[derive(Clone, Debug)]
pub(crate) enum Ops {
    Run(Range<usize>),
    List(Arc<[usize]>),
}

impl Ops {
    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> + Clone + '_ {
        let (run, list) = match self {
            Self::Run(run) => (run.clone(), &[][..]),
            Self::List(list) => (0..0, &list[..]),
        };
        run.chain(list.iter().copied())
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Run(run) => run.len(),
            Self::List(list) => list.len(),
        }
    }

    /// From the first to behind the last.
    pub(crate) fn span(&self) -> Range<usize> {
        match self {
            Self::Run(run) => run.clone(),
            Self::List(list) => {
                list.first().map_or(0, |first| *first)..list.last().map_or(0, |last| last + 1)
            }
        }
    }
}

pub(crate) struct Scripted<'a> {
    pub(crate) context: &'a Context,
    pub(crate) batch: &'a Batch,
    pub(crate) ops: &'a Ops,
    /// Needed for groups, for the audit trail and on a Cluster.
    pub(crate) keys: Option<&'a KeyMap>,
    /// Only on a Cluster.
    pub(crate) slot: Option<u16>,
    pub(crate) actor: Option<&'a str>,
}

impl Scripted<'_> {
    /// Lays out the commands, and adds to `call` the keys and audit records that go with them.
    pub(crate) fn pack(&self, call: &mut Call<'_>) -> Steps {
        let mut steps = Steps::default();
        let mut running = Vec::new();
        let mut indexes = self.ops.iter();
        while let Some(first) = indexes.next() {
            let unit = self.batch.unit(first);
            indexes.by_ref().take(unit.len() - 1).for_each(drop);
            // Lua would run a group's good commands around a bad one, where MULTI runs none.
            let is_group = self.batch.group(first).is_some();
            let is_rejected = (is_group || self.slot.is_some())
                && unit.clone().any(|index| self.rejection(index, is_group).is_some());
            if is_rejected {
                unit.clone().for_each(|index| steps.rejected(self.rejection(index, is_group)));
            } else {
                if is_group {
                    steps.group(unit.len());
                }
                unit.clone().for_each(|index| steps.command(&self.batch.command(index)));
            }
            if self.actor.is_some() || self.slot.is_some() {
                running.extend(unit.map(|index| (index, !is_rejected)));
            }
        }
        call.clean =
            self.ops.iter().all(|index| self.batch.ops[index].class.nature == Nature::Plain);
        if let Some(keys) = self.keys {
            self.declare(call, keys, &running);
        }
        steps
    }

    fn declare(&self, call: &mut Call<'_>, keys: &KeyMap, running: &[(usize, bool)]) {
        if let Some(actor) = self.actor {
            let commands = running.iter().map(|&(index, runs)| {
                let written = if runs {
                    keys.written_keys(index, &self.batch.command(index))
                } else {
                    Vec::new()
                };
                (self.batch.op_id(index).unwrap_or_default(), written)
            });
            call.audit =
                Some(self.context.audit.header(actor, self.slot, commands, &mut call.keys));
        }
        // Declared keys have a migrating slot refuse the script up front and not halfway. Elsewhere
        // they would only turn one command's ACL denial into that of the whole script.
        if self.slot.is_some() {
            let running = running.iter().filter(|(_, runs)| *runs);
            let mut declared: Vec<_> = running
                .flat_map(|&(index, _)| keys.keys(index, &self.batch.command(index)))
                .collect();
            declared.sort_unstable();
            declared.dedup();
            call.keys.extend(declared.into_iter().map(<[u8]>::to_vec));
        }
    }

    fn rejection(&self, index: usize, is_group: bool) -> Option<&'static str> {
        let (keys, arguments) = (self.keys?, self.batch.command(index));
        let strays = |slot| keys.keys(index, &arguments).iter().any(|key| slot_of(key) != slot);
        (keys.table.queue_error(&arguments).filter(|_| is_group)).or_else(|| {
            self.slot
                .is_some_and(strays)
                .then_some("CROSSSLOT Keys in request don't hash to the same slot")
        })
    }
}
