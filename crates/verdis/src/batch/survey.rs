//! Finds out what must be known before a batch is sent: the slot map, and where its keys are.

use std::sync::Arc;

use futures_util::FutureExt;

use super::machine::{SlotMap, Survey};
use super::record::is_recording;
use super::{Batch, check_on};
use crate::context::Context;
use crate::receipt::Claim;
use crate::topology::{KeyMap, Node, Routes};
use crate::verdict::{Cause, Error, Rule};

/// The client's routes, as the machine sees them.
#[derive(Clone)]
pub(super) struct Map {
    pub(super) context: Arc<Context>,
    pub(super) routes: Arc<Routes>,
}

impl PartialEq for Map {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.routes, &other.routes)
    }
}

impl SlotMap for Map {
    type Node = Arc<Node>;

    fn owner(&self, slot: u16) -> &Arc<Node> {
        self.routes.owner(slot)
    }

    fn named(&self, by: &Arc<Node>, address: &str) -> Option<Arc<Node>> {
        self.context.topology.named(&self.routes, by, address)
    }

    fn is_cluster(&self) -> bool {
        self.routes.is_cluster()
    }

    fn fails_over(&self) -> bool {
        self.routes.fails_over()
    }

    fn may_find_master(&self) -> bool {
        self.routes.may_find_master()
    }
}

/// # Errors
/// If the batch must not be sent, or the server cannot be asked.
pub(super) async fn survey(context: &Arc<Context>, batch: &Batch) -> Result<Survey<Map>, Error> {
    let routes = context.topology.routes().await?;
    context.topology.first_seed().expect_writes();
    batch.durability.map_or(Ok(()), |durability| durability.check(&routes))?;
    let is_audited = batch.actor_or(context.actor.as_ref()).is_some();
    let is_scripted = batch.link.is_some()
        || batch.has_ids()
        || (context.exactly_once && batch.durability.is_some());
    if context.exactly_once && context.known_rules().is_none() {
        context.rules().boxed().await?;
    }
    // After a wait, only the table can tell whether the caller has written anew.
    let waits =
        batch.has_blocking && batch.ops.iter().any(|op| op.class.rule == Rule::Acknowledged);
    let wants_table = (is_recording() || waits) && context.topology.is_table_worth_asking_for();
    let keys = match routes.is_cluster() || is_audited || is_scripted || wants_table {
        true => find_keys(context, batch, &routes, is_audited, is_scripted).boxed().await?,
        false => None,
    };
    Ok(Survey { map: Map { context: context.clone(), routes }, keys })
}

async fn find_keys(
    context: &Context,
    batch: &Batch,
    routes: &Routes,
    is_audited: bool,
    is_scripted: bool,
) -> Result<Option<KeyMap>, Error> {
    let topology = &context.topology;
    let is_scripted_group = batch
        .notes()
        .any(|note| note.group.is_some() && (batch.link.is_some() || note.once.is_some()));
    let is_needed = routes.is_cluster() || is_audited || is_scripted_group;
    if !is_needed && topology.loaded_table().is_none() && !topology.is_table_worth_asking_for() {
        return Ok(None);
    }
    let count = if is_needed || is_scripted { batch.len() } else { 0 };
    let keys = match topology.key_map(count, |index| batch.command(index)).await {
        // Log records can do without the table, but a silent server must not cost a second timeout.
        Err(error) if !is_needed && !is_scripted && error.cause() != Cause::Timeout => {
            return Ok(None);
        }
        // If COMMAND is denied, scripts still run, with their keys undeclared.
        Err(error) if !is_needed && error.cause() == Cause::Denied => return Ok(None),
        keys => keys?,
    };
    if count == 0 {
        return Ok(None);
    }
    check_on(batch, &keys, routes.is_cluster(), is_audited)?;
    if routes.is_cluster() && batch.link.is_none() && batch.has_ids() {
        let claim = |mut unit: std::ops::Range<usize>| {
            let note = batch.note(unit.start).filter(|note| !note.is_id_private)?;
            Some(Claim {
                id: batch.once(unit.start)?,
                slot: batch.cluster_slot(unit.clone(), &keys),
                takes_failed: note.supersede,
                needs_no_memory: !unit.any(|index| keys.table.needs_memory(&batch.command(index))),
            })
        };
        context.receipts.claim(topology, batch.units().filter_map(claim).collect()).await?;
    }
    Ok(Some(keys))
}
