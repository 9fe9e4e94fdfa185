//! A short cut for the commonest batch: plain commands in one segment, on an open connection to a
//! standalone server. Nothing of such a batch is ever sent twice, so there is nothing to decide, and it is
//! judged by the same [`Judge`] as any other. `docs/architecture.md` gives the measured gain.

use std::sync::Arc;

use super::machine::segment_limit;
use super::record::is_recording;
use super::{Batch, Judge, Ledger, Report, Witness};
use crate::connection::{Connection, Delivery, Pending, Segment, Window};
use crate::context::Context;

/// `None` if the batch is one for the machine.
pub(super) fn send(context: &Context, batch: &mut Batch) -> Option<Pending> {
    let connection = connection_for(context, batch)?;
    let (wire, commands) = (batch.wire.seal().clone(), batch.len());
    Some(connection.send(Segment { wire, commands, weight: commands, ..Segment::default() }))
}

pub(super) fn report(context: &Context, batch: Batch, delivery: &Delivery) -> Report {
    let (mut ledger, mut witness) = (Ledger::new(&batch), Witness::new(delivery));
    let mut judge = Judge::new(&batch, &mut ledger, &delivery.bytes);
    (0..batch.len()).for_each(|index| _ = judge.command(index, &mut witness));
    Report::new(context.ids.next(), batch, ledger)
}

fn connection_for(context: &Context, batch: &Batch) -> Option<Arc<Connection>> {
    let topology = &context.topology;
    let limit = segment_limit(topology.settings.window);
    let load = Window { commands: batch.len(), bytes: batch.encoded(0..batch.len()).len() };
    let is_plain = !batch.needs_check
        && !batch.has_scripts
        && batch.misuse.is_none()
        && !(is_recording() && topology.is_table_worth_asking_for())
        && batch.link.is_none()
        && batch.durability.is_none()
        && batch.actor.is_none()
        && context.actor.is_none();
    let fits = (1..=limit.commands).contains(&load.commands) && load.bytes <= limit.bytes;
    let routes = (is_plain && fits).then(|| topology.current_routes())??;
    let database = batch.database.unwrap_or(topology.default_database());
    (!routes.fails_over()).then(|| routes.owner(0).open_shared(database))?
}
