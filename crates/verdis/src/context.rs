//! What all the clones of one client share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::audit::Audit;
use crate::receipt::Receipts;
use crate::topology::Topology;
use crate::verdict::{Cause, Error, Redactor};

pub(crate) struct Context {
    pub(crate) topology: Topology,
    pub(crate) receipts: Receipts,
    pub(crate) audit: Audit,
    pub(crate) actor: Option<Arc<str>>,
    pub(crate) redactor: Redactor,
    pub(crate) ids: Ids,
    #[allow(dead_code)]
    pub(crate) exactly_once: bool,
    #[allow(dead_code)]
    pub(crate) allows_at_most_once: bool,
}

impl Context {
    /// A redactor that uses the command table if it is loaded by now.
    pub(crate) fn redactor(&self) -> Redactor {
        self.redactor.with_table(self.topology.loaded_table())
    }
}

/// Numbers that differ between calls, also across processes: receipts name their writer by them.
pub(crate) struct Ids(AtomicU64);

impl Ids {
    pub(crate) fn new() -> Result<Self, Error> {
        let start = getrandom::u64().map_err(|error| {
            Error::new(Cause::Unsupported, format_args!("no randomness: {error}"))
        })?;
        Ok(Self(AtomicU64::new(start)))
    }

    pub(crate) fn next(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }
}
