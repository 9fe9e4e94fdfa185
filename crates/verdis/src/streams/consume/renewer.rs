//! Renews the claim on the consumer's pending entries, so that no other consumer takes a slow one, and
//! the leases of an ordered consumer.
//!
//! It has a thread and connections of its own, because a sink can block the consumer's.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;

use super::group::Group;
use super::lease::Lease;
use crate::connection::lock;
use crate::context::Context;
use crate::streams::entry::StreamId;
use crate::verdict::{Cause, Error};

/// What the consumer tells the claim renewer.
#[derive(Default)]
pub(crate) struct Claims(Mutex<Lists>);

#[derive(Clone, Default)]
struct Lists {
    /// Each id with the index of its stream.
    held: Vec<(usize, StreamId)>,
    /// The stream of the page in progress, and those of its entries that need nothing more.
    stream: usize,
    finished: Vec<StreamId>,
}

impl Claims {
    /// `stream` is that of the next page.
    pub(super) fn hold(&self, stream: usize, held: impl Iterator<Item = (usize, StreamId)>) {
        *lock(&self.0) = Lists { held: held.collect(), stream, finished: Vec::new() };
    }

    pub(super) fn finish(&self, id: StreamId) {
        lock(&self.0).finished.push(id);
    }
}

/// The thread ends when this is dropped.
pub(super) struct ClaimRenewer {
    pub(super) claims: Arc<Claims>,
    _running: oneshot::Sender<()>,
}

impl ClaimRenewer {
    pub(super) fn start(
        context: Arc<Context>,
        mut groups: Vec<Group>,
        leases: Vec<Arc<Lease>>,
        claim_after: Duration,
    ) -> Result<Self, Error> {
        // Another consumer may have been given a shorter time than this one.
        let every = (claim_after / 4).clamp(Duration::from_millis(10), Duration::from_millis(500));
        let (claims, (running, ended)) = (Arc::<Claims>::default(), oneshot::channel::<()>());
        let shared = claims.clone();
        let renew = async move {
            let topology = context.with_own_connections().topology;
            groups.iter_mut().for_each(|group| group.topology = topology.clone());
            let claims = async {
                let mut held = Vec::new();
                loop {
                    tokio::time::sleep(every).await;
                    held = renew(&groups, &shared, &held).await;
                }
            };
            // Each has its own loop, so that one node's outage costs no other stream its lease.
            let leases = leases.iter().zip(&groups).map(|(lease, group)| async move {
                loop {
                    tokio::time::sleep(lease.renewal_interval()).await;
                    lease.renew(group).await;
                }
            });
            tokio::join!(claims, futures_util::future::join_all(leases));
        };
        let thread = move |runtime: tokio::runtime::Runtime| {
            runtime.block_on(async {
                tokio::select! { () = renew => {}, _ = ended => {} }
            });
            runtime.shutdown_background();
        };
        let (started, start) = std::sync::mpsc::channel();
        // The runtime is made on its thread, since it cannot be dropped inside async code.
        let spawned =
            std::thread::Builder::new().name("verdis-claims".to_owned()).spawn(move || {
                match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                    Ok(runtime) => {
                        drop(started);
                        thread(runtime);
                    }
                    Err(error) => _ = started.send(error),
                }
            });
        match spawned.err().or_else(|| start.recv().ok()) {
            None => Ok(Self { claims, _running: running }),
            Some(error) => Err(Error::new(
                Cause::Unreachable,
                format_args!("cannot start the thread that keeps claims: {error}"),
            )),
        }
    }
}

/// Renews the entries that were held last time too, and returns those held now. Most pages are
/// finished sooner, and renewing them would only load the server.
///
/// Errors are left to the consumer, which meets them too. At worst another consumer claims an entry.
async fn renew(
    groups: &[Group],
    claims: &Claims,
    held_before: &[(usize, StreamId)],
) -> Vec<(usize, StreamId)> {
    let Lists { mut held, stream, finished } = lock(&claims.0).clone();
    if !finished.is_empty() {
        _ = groups[stream].acknowledge(&finished).await;
    }
    held.sort_unstable();
    let slow: Vec<_> =
        held.iter().filter(|entry| held_before.binary_search(entry).is_ok()).collect();
    for of_one_stream in slow.chunk_by(|one, next| one.0 == next.0) {
        let ids: Vec<_> = of_one_stream.iter().map(|held| held.1).collect();
        _ = groups[of_one_stream[0].0].keep(&ids, &[], Duration::ZERO).await;
    }
    held
}
