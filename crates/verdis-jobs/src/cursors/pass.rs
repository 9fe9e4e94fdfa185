//! What one pass over the file knows of a job's cursors.

use std::collections::HashMap;

use verdis::internal::CursorStore;

use super::cursor::{Counter, Cursor};
use super::parts::Parts;
use crate::Result;

pub(crate) struct CursorPass {
    pub(crate) store: CursorStore,
    pub(crate) counter: Counter,
    pub(crate) parts: Parts,
    /// The operations that had applied before the pass.
    pub(crate) applied: u64,
}

impl CursorPass {
    pub(crate) fn new(store: CursorStore, cursors: &[Cursor]) -> Self {
        let applied = cursors.iter().map(|cursor| cursor.position).sum();
        Self { store, counter: Counter::new(cursors.len()), parts: Parts::new(cursors), applied }
    }

    /// Whether every cursor is at least where the lines of this pass have put it.
    pub(crate) async fn verify(&self) -> Result<bool> {
        let expected: HashMap<_, _> = self.parts.expected().collect();
        let positions = self.store.positions(&Vec::from_iter(expected.keys().copied())).await?;
        Ok(positions.iter().all(|(slot, position)| position.as_ref() >= expected.get(slot)))
    }
}
