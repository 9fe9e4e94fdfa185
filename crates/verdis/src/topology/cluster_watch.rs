//! Notices a Cluster master that was replaced while it was frozen or cut off from the other nodes.
//!
//! A master that knows of its replacement redirects commands, and needs nothing from this file.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join};
use tokio::time::{Instant, sleep, timeout};

use super::routes::parse_epoch;
use super::watching::{POLL, Poller};
use super::{Node, Routes, Topology};
use crate::connection::{Request, lock};

/// An election raises the epoch before the slots move, so the map is fetched again for this long.
const SETTLING: Duration = Duration::from_secs(2);
/// A witness that is silent for this long is swapped for another node.
const WITNESS_TIMEOUT: Duration = Duration::from_secs(2);

/// Polls two nodes for the Cluster's epoch, since one of them may be the replaced master.
pub(super) fn watch(topology: Weak<Topology>) -> BoxFuture<'static, ()> {
    async move {
        let witnesses = Witnesses::default();
        join(follow(&topology, &witnesses, 0), follow(&topology, &witnesses, 1)).await;
    }
    .boxed()
}

/// The two nodes that are polled.
#[derive(Default)]
struct Witnesses(Mutex<[Option<Arc<Node>>; 2]>);

impl Witnesses {
    /// Gives `seat` to another member, and never to the one in the other seat.
    fn replace(&self, seat: usize, mut members: Vec<Arc<Node>>) -> Option<Arc<Node>> {
        let mut seats = lock(&self.0);
        members.retain(|member| !seats.iter().flatten().any(|seated| seated == member));
        seats[seat] = fastrand::choice(members);
        seats[seat].clone()
    }
}

/// Polls the witness in `seat`. Ends when the client is gone.
async fn follow(topology: &Weak<Topology>, witnesses: &Witnesses, seat: usize) -> Option<()> {
    let current = || topology.upgrade()?.known_routes();
    let (mut before, mut witness, mut settled_at) = (current()?, None, Instant::now());
    loop {
        sleep(POLL).await;
        if witness.is_none() {
            witness = witnesses.replace(seat, before.members()).and_then(|node| node.poller());
        }
        let epoch = match &witness {
            Some(poller) => epoch_of(poller, WITNESS_TIMEOUT).await,
            None => None,
        };
        let (topology, mut routes) = (topology.upgrade()?, current()?);
        match epoch {
            None => witness = None,
            Some(epoch) if Some(epoch) > before.epoch => {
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
        node.end_links();
    }
}

async fn epoch_of(poller: &Poller, limit: Duration) -> Option<u64> {
    let delivery = timeout(limit, poller.ask(Request::of(["CLUSTER", "INFO"]))).await.ok()?.ok()?;
    parse_epoch(delivery.replies().next()?)
}
