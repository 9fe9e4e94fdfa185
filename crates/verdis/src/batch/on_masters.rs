//! Runs a batch on every master, for commands that have no key.

use std::sync::Arc;

use futures_util::future::join_all;

use super::{Batch, Ledger, Operation, Report, conclude, direct};
use crate::connection::{Budget, Purpose};
use crate::context::Context;
use crate::topology::{Node, Routes, briefly};
use crate::verdict::{Error, Refusal, Verdict};

pub(crate) async fn run_on_masters(
    context: &Arc<Context>,
    mut batch: Batch,
) -> Result<Vec<(String, Report)>, Error> {
    batch.check()?;
    let has_options = batch.notes().any(|note| note.group.is_some() || note.once.is_some());
    let has_settings = batch.link.is_some() || batch.durability.is_some() || batch.actor.is_some();
    if has_options || has_settings || batch.has_blocking {
        return Err(Error::invalid(
            "only plain commands that do not block can run on every master",
        ));
    }
    batch.resolve_scripts(&context.scripts);
    batch.wire.seal();
    let routes = context.topology.routes().await?;
    context.topology.first_seed().expect_writes();
    let mut reports =
        join_all(routes.masters().iter().map(|node| run_on(context, &routes, node, &batch))).await;
    let mut verdicts = reports.iter().flat_map(|(_, report)| report).map(Operation::verdict);
    if verdicts.any(|verdict| matches!(verdict, Verdict::NotRun | Verdict::Unknown)) {
        routes.mark_stale();
    }
    reports.sort_by(|one, other| one.0.cmp(&other.0));
    Ok(reports)
}

async fn run_on(
    context: &Context,
    routes: &Routes,
    node: &Node,
    batch: &Batch,
) -> (String, Report) {
    let mut budget = Budget::start(context.topology.retry());
    loop {
        let mut report = attempt(context, node, batch.clone()).await;
        let is_refused = report.is_from_replica() && !report.iter().any(|op| op.effects_possible());
        if is_refused && routes.has_one_address() && routes.may_find_master() {
            context.topology.apply_refusal(routes, node, &Refusal::NotMaster);
            if budget.pause().await {
                continue;
            }
        }
        conclude(context, &mut report);
        return (node.to_string(), report);
    }
}

async fn attempt(context: &Context, node: &Node, mut batch: Batch) -> Report {
    let purpose = Purpose::database(batch.database.unwrap_or(context.topology.default_database()));
    match briefly(|| node.shared_for(purpose)).await {
        Ok(connection) => {
            let delivery = connection.send(direct::segment(&mut batch)).await;
            direct::report(context, batch, &delivery)
        }
        Err(error) => {
            let mut ledger = Ledger::new(&batch);
            ledger.refuse(&error);
            Report::new(context.ids.next(), batch, ledger)
        }
    }
}
