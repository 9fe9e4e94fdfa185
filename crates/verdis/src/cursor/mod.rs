//! Cursors: the server's count of what a sequence or a job has applied. See `docs/internals/formats.md`.
//!
//! A name has one cursor per slot. Outside a Cluster, everything counts as slot 0. This module reads, sets
//! and removes cursors; `receipt/cursor.lua` advances them together with the commands.

mod fields;
mod requests;

use std::sync::Arc;

pub use fields::{CursorFields, CursorUpdate, Expected, PreviousJob};
use serde::{Deserialize, Serialize};

use crate::connection::Budget;
use crate::context::Context;
use crate::receipt::{Baseline, MissingReason, ServerSnapshot};
use crate::topology::{Routes, SLOTS, briefly};
use crate::verdict::{Cause, Error};

/// The cursors of one name.
pub struct CursorStore {
    pub(crate) context: Arc<Context>,
    pub(crate) name: Arc<str>,
    /// The servers' clocks and eviction counts from before the cursors were written.
    pub(crate) baseline: Arc<Baseline>,
}

#[derive(Serialize, Deserialize)]
struct Ticket {
    v: u32,
    name: String,
    #[serde(rename = "guard")]
    baseline: Baseline,
}

impl CursorStore {
    pub(crate) fn with_baseline(context: &Arc<Context>, name: &str, baseline: Baseline) -> Self {
        Self { context: context.clone(), name: name.into(), baseline: Arc::new(baseline) }
    }

    pub(crate) async fn starting_now(context: &Arc<Context>, name: &str) -> Result<Self, Error> {
        let (_, snapshots) = fresh_snapshots(context).await?;
        let baseline = Baseline::new(&context.receipts, snapshots.iter().map(|one| &**one));
        Ok(Self::with_baseline(context, name, baseline))
    }

    pub(crate) fn from_ticket(context: &Arc<Context>, ticket: &str) -> Result<Self, Error> {
        let Ok(Ticket { v: 1, name, baseline }) = serde_json::from_str(ticket) else {
            let message = "the sequence's ticket is damaged, or from a newer Verdis";
            return Err(Error::new(Cause::Unsupported, message));
        };
        Ok(Self::with_baseline(context, &name, baseline))
    }

    /// The name and the baseline, as text for another process.
    #[must_use]
    pub fn ticket(&self) -> String {
        let baseline = Baseline::clone(&self.baseline);
        let ticket = Ticket { v: 1, name: self.name.to_string(), baseline };
        serde_json::to_string(&ticket).unwrap_or_default()
    }

    /// For cursors that were written under `earlier` and not renewed, and so still expire at its deadline.
    pub fn keep_deadline_of(&mut self, earlier: &Self) {
        Arc::make_mut(&mut self.baseline).keep_deadline_of(&earlier.baseline);
    }

    /// Whether a master was set to evict keys when the baseline was taken.
    #[must_use]
    pub fn server_evicts(&self) -> bool {
        self.baseline.server_evicts()
    }

    /// For each slot, what it would mean if a cursor or receipt written since the baseline were missing now.
    pub async fn missing_reasons(&self) -> Result<Vec<MissingReason>, Error> {
        let (routes, snapshots) = fresh_snapshots(&self.context).await?;
        let mut reasons = vec![MissingReason::Lost; slot_count(&routes).into()];
        for (node, snapshot) in routes.masters().iter().zip(snapshots) {
            let reason = self.baseline.missing_reason(&self.context.receipts, &snapshot);
            routes.slots_of(node).for_each(|slot| reasons[usize::from(slot)] = reason);
        }
        Ok(reasons)
    }
}

fn slot_count(routes: &Routes) -> u16 {
    if routes.is_cluster() { SLOTS } else { 1 }
}

/// A snapshot of each master of the routes. It rides out a failover, since that is when a job most
/// needs to check what the servers hold.
pub(crate) async fn fresh_snapshots(
    context: &Context,
) -> Result<(Arc<Routes>, Vec<Arc<ServerSnapshot>>), Error> {
    let mut routes = context.topology.routes().await?;
    let mut budget = Budget::start(context.topology.retry());
    loop {
        match snapshot_masters(context, &routes).await {
            Err(error)
                if routes.fails_over() && error.cause().is_transient() && budget.pause().await =>
            {
                routes.mark_stale();
                routes = context.topology.routes().await?;
            }
            snapshots => return Ok((routes, snapshots?)),
        }
    }
}

async fn snapshot_masters(
    context: &Context,
    routes: &Routes,
) -> Result<Vec<Arc<ServerSnapshot>>, Error> {
    let mut snapshots = Vec::new();
    for node in routes.masters() {
        let snapshot = || async {
            let connection = node.shared(context.topology.default_database()).await?;
            connection.forget_snapshot();
            connection.snapshot().await
        };
        snapshots.push(briefly(snapshot).await?);
    }
    Ok(snapshots)
}
