//! Notices a Cluster master that was replaced while it was frozen or cut off from the other nodes.
//!
//! A master that knows of its replacement redirects commands, and needs nothing from this file.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join};
use tokio::time::{Instant, sleep, timeout};

use super::routes::parse_epoch;
use super::watching::{POLL, Poller};
use super::{Node, Routes, Topology};
use crate::connection::Request;

/// An election raises the epoch before the slots move, so the map is fetched again for this long.
const SETTLING: Duration = Duration::from_secs(2);
/// A witness that is silent for this long is swapped for another node.
const WITNESS_TIMEOUT: Duration = Duration::from_secs(2);

/// Polls two nodes for the Cluster's epoch, since one of them may be the replaced master.
pub(super) fn watch(topology: Weak<Topology>) -> BoxFuture<'static, ()> {
    let first = fastrand::usize(..1 << 16);
    join(follow(topology.clone(), first), follow(topology, first + 1)).map(drop).boxed()
}

/// Polls the member at `place`, counted round the list. Ends when the client is gone.
async fn follow(topology: Weak<Topology>, mut place: usize) -> Option<()> {
    let current = || topology.upgrade()?.known_routes();
    let (mut before, mut witness, mut settled_at) = (current()?, None, Instant::now());
    loop {
        sleep(POLL).await;
        let members = before.members();
        let poller = match &witness {
            Some(poller) => poller,
            None => witness.insert(members[place % members.len()].poller()?),
        };
        let epoch = epoch_of(poller, WITNESS_TIMEOUT).await;
        let (topology, mut routes) = (topology.upgrade()?, current()?);
        match epoch {
            None => {
                witness = None;
                place += 2;
            }
            Some(epoch) if epoch > before.epoch? => {
                topology.newest_epoch.fetch_max(epoch, Ordering::Relaxed);
                settled_at = Instant::now() + SETTLING;
            }
            Some(_) => {}
        }
        if Instant::now() < settled_at {
            routes.mark_stale();
            routes = topology.routes().await.unwrap_or(routes);
        }
        for node in before.masters() {
            end_if_replaced(node, &routes).await;
        }
        before = routes;
    }
}

async fn end_if_replaced(node: &Arc<Node>, routes: &Routes) {
    if !routes.masters().contains(node)
        && let Some(poller) = node.poller()
        && epoch_of(&poller, POLL).await < routes.epoch
    {
        node.connections.end_all_but(None);
    }
}

async fn epoch_of(poller: &Poller, limit: Duration) -> Option<u64> {
    let delivery = timeout(limit, poller.ask(Request::of(["CLUSTER", "INFO"]))).await.ok()?.ok()?;
    parse_epoch(delivery.replies().next()?)
}
