//! A short cut for the commonest batch: a few plain commands, on a client that is connected.
//!
//! Such a batch goes whole to an open connection, or whole to the client's session. So the machine
//! would have nothing to decide, unless the server turns out to be a replica, and then it takes over.
//! The batch is judged by the same [`Judge`] as any other.
//! `docs/internals/architecture.md` says why this second path exists.

use std::sync::Arc;

use super::machine::segment_limit;
use super::record::is_recording;
use super::{Batch, DeliveryReader, Judge, Ledger, Report};
use crate::connection::{Connection, Delivery, Pending, Segment};
use crate::context::Context;
use crate::session::driver::{Results, Submitted};

pub(super) enum Sent {
    /// The handle keeps the socket open for the replies if the connection is retired meanwhile.
    Bare(Pending, Arc<Connection>),
    InSession(Submitted),
}

/// `None` if the batch is one for the machine.
pub(super) fn send(context: &Context, batch: &mut Batch) -> Option<Sent> {
    let (context, commands) = (&**context, batch.len());
    let (topology, limit) = (&context.topology, segment_limit(context.topology.settings.window));
    let is_plain = !(batch.needs_check || batch.has_scripts)
        && (batch.misuse.is_none() && batch.link.is_none() && batch.durability.is_none())
        && batch.actor_or(context.actor.as_ref()).is_none()
        && !(is_recording() && topology.is_table_worth_asking_for());
    if !is_plain
        || !(1..=limit.commands).contains(&commands)
        || batch.offset(commands) > limit.bytes
    {
        return None;
    }
    topology.first_seed().expect_writes();
    let database = batch.database.unwrap_or(topology.default_database());
    if context.exactly_once {
        let (rules, number) =
            (context.known_rules().filter(|rules| !rules.is_cluster)?, context.ids.next());
        batch.wire.seal();
        let order = batch.order(0..commands, number);
        return Some(Sent::InSession(context.sessions.submit(rules, database, order)));
    }
    let routes =
        topology.current_routes().filter(|routes| !routes.fails_over() && !routes.is_cluster())?;
    let connection = routes.owner(0).open_shared(database)?;
    Some(Sent::Bare(connection.send(segment(batch)), connection))
}

/// The whole batch, with its commands as they are.
pub(super) fn segment(batch: &mut Batch) -> Segment {
    let (wire, commands) = (batch.wire.seal().clone(), batch.len());
    Segment { wire, commands, weight: commands, ..Segment::default() }
}

pub(super) fn report(context: &Context, batch: Batch, delivery: &Delivery) -> Report {
    let (mut ledger, mut reader) = (Ledger::new(&batch), DeliveryReader::new(delivery));
    let mut judge = Judge::new(&batch, &mut ledger, &delivery.bytes);
    (0..batch.len()).for_each(|index| _ = judge.command(index, &mut reader));
    Report::new(context.ids.next(), batch, ledger)
}

pub(super) fn session_report(context: &Context, batch: Batch, results: &Results) -> Report {
    let mut ledger = Ledger::new(&batch);
    batch.judge_results(0..batch.len(), results, &mut ledger);
    Report::new(context.ids.next(), batch, ledger)
}
