//! Which of Verdis's guarantees hold on a server, and what to change. See
//! [`Client::doctor`](crate::Client::doctor).

mod facts;
mod finding;
mod rights;
mod rules;
pub(crate) mod survey;

use std::sync::Arc;

pub use finding::{Check, Feature, Finding, Status};
use futures_util::future::join_all;

use crate::context::State;
use crate::topology::{Node, Topology, briefly};
use crate::verdict::Error;

/// The findings of every master, ordered by address.
pub(crate) async fn examine(state: &State) -> Result<Vec<Finding>, Error> {
    let routes = state.topology.routes().await?;
    let examine_master = async |node: &Arc<Node>| {
        let slot = routes.slots_of(node).next().and_then(|slot| routes.tag(slot));
        briefly(|| examine_node(&state.topology, node, slot, &state.receipts)).await
    };
    let results = join_all(routes.masters().iter().map(examine_master)).await;
    if let (Some(Err(error)), false) = (results.first(), results.iter().any(Result::is_ok)) {
        return Err(error.clone());
    }
    let mut findings = Vec::new();
    for (node, result) in routes.masters().iter().zip(results) {
        findings.extend(result.unwrap_or_else(|error| vec![rules::unreached(node, &error)]));
    }
    findings.sort_by(|one, other| one.server.cmp(&other.server));
    Ok(findings)
}

/// `slot` is one that the node serves, where keys need a hash tag.
pub(crate) async fn examine_node(
    topology: &Topology,
    node: &Node,
    slot: Option<u16>,
    receipts: &crate::receipt::Receipts,
) -> Result<Vec<Finding>, Error> {
    let address = node.locate().await?;
    let facts = survey::ask(&topology.settings, &address, slot, &receipts.prefix).await?;
    let setup = rules::ClientSetup {
        prefix: &receipts.prefix,
        assumes_no_eviction: receipts.never_evicts,
        fails_over: node.address().is_none() || facts.greeting.is_cluster,
    };
    let mut findings = rules::judge(&facts, &setup);
    findings.iter_mut().for_each(|finding| finding.server = address.to_string());
    Ok(findings)
}
