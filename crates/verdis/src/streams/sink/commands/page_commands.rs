//! A page's commands, and what the scripts need to know about any part of them.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::batch::Batch;
use crate::receipt::Steps;
use crate::topology::{KeyMap, slot_of};
use crate::verdict::Class;

#[derive(Default)]
pub(super) struct PageCommands {
    pub(super) batch: Batch,
    pub(super) entries: Vec<EntryCommands>,
    /// More fields for the job's hash.
    pub(super) notes: Vec<(String, String)>,
    pub(super) has_key_fields: bool,
}

#[derive(Clone)]
pub(super) struct EntryCommands {
    /// The entry's index in the page.
    pub(super) index: usize,
    /// Its commands' indexes in the batch.
    pub(super) commands: Range<usize>,
    pub(super) bookmark: String,
    /// Its idempotency key. Empty without key fields.
    pub(super) key: String,
}

/// These commands of the batch, as a script takes them.
pub(super) fn steps_of(
    batch: &Batch,
    commands: impl DoubleEndedIterator<Item = usize> + Clone,
    is_cluster: bool,
) -> Steps<'_> {
    let mut steps = Steps::default();
    commands.clone().for_each(|index| steps.command(&batch.command(index)));
    steps.removes_keys = is_cluster
        && commands.rev().skip(1).any(|index| Class::can_remove_key(batch.command(index)));
    steps
}

/// The keys of these commands, each once.
pub(super) fn keys_of(
    batch: &Batch,
    commands: impl Iterator<Item = usize>,
    map: &KeyMap,
) -> Vec<Vec<u8>> {
    let keys: BTreeSet<_> =
        commands.flat_map(|index| map.keys(index, &batch.command(index))).collect();
    keys.into_iter().map(<[u8]>::to_vec).collect()
}

/// The Cluster slot of these commands' keys, or `keyless` if they have none. `None` if they lie in several.
pub(super) fn one_slot(
    batch: &Batch,
    commands: Range<usize>,
    map: &KeyMap,
    keyless: u16,
) -> Option<u16> {
    let mut slots = commands.flat_map(|index| map.keys(index, &batch.command(index))).map(slot_of);
    let first = slots.next().unwrap_or(keyless);
    slots.all(|slot| slot == first).then_some(first)
}
