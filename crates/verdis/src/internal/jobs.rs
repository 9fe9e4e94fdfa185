//! What `verdis-jobs` needs beyond the public API.

mod batch;
mod receipts;
mod records;

pub use batch::{JobBatch, JobPart};
use futures_util::future::join_all;
pub use receipts::renew_receipts;
pub use records::RecordKey;

use crate::Client;
use crate::batch::Batch;
use crate::connection::{Delivery, Request};
use crate::cursor::fresh_snapshots;
pub use crate::cursor::{CursorFields, CursorStore, CursorUpdate, Expected, PreviousJob};
use crate::receipt::Baseline;
pub use crate::receipt::{JobHeader, MissingReason, Release};
use crate::resp::Reply;
use crate::topology::briefly;
use crate::verdict::Error;

impl CursorStore {
    /// Takes a baseline from the servers, so that it can later tell why a cursor is missing.
    pub async fn begin(client: &Client, name: &str) -> Result<Self, Error> {
        Self::starting_now(&client.context, name).await
    }

    /// The store that gave this [`ticket`](Self::ticket).
    pub fn resume(client: &Client, ticket: &str) -> Result<Self, Error> {
        Self::from_ticket(&client.context, ticket)
    }

    /// A store without a baseline, for reading and removing cursors. It asks the servers nothing.
    #[must_use]
    pub fn named(client: &Client, name: &str) -> Self {
        let baseline = Baseline::new(&client.context.receipts, std::iter::empty());
        Self::with_baseline(&client.context, name, baseline)
    }
}

/// For each master, the texts in its replies to `commands`. Errors, and masters that do not answer,
/// are left out.
pub async fn ask_masters(client: &Client, commands: &[&[&str]]) -> Vec<Vec<String>> {
    let texts = |reply: Reply<'_>| {
        let parts = std::iter::once(reply).chain(reply.elements());
        parts.filter_map(Reply::as_str).map(str::to_owned).collect::<Vec<_>>()
    };
    let deliveries = send_to_masters(client, commands).await;
    deliveries.iter().map(|delivery| delivery.replies().flat_map(texts).collect()).collect()
}

/// Where WAIT is denied, writes are confirmed without their replicas, and no fallback is counted.
pub async fn may_wait(client: &Client) -> bool {
    let deliveries = send_to_masters(client, &[&["WAIT", "0", "1"]]).await;
    !deliveries.is_empty() && deliveries.iter().all(|delivery| delivery.errors().next().is_none())
}

async fn send_to_masters(client: &Client, commands: &[&[&str]]) -> Vec<Delivery> {
    let topology = &client.context.topology;
    let Ok(routes) = topology.routes().await else { return Vec::new() };
    let mut request = Request::default();
    commands.iter().for_each(|command| request.push(*command));
    let answers = join_all(routes.masters().iter().map(|node| {
        briefly(|| async {
            node.shared(topology.default_database()).await?.ask(request.clone()).await
        })
    }));
    answers.await.into_iter().flatten().collect()
}

/// The inner error is what a batch with ids would get from a server that may evict their receipts.
pub async fn check_receipts_are_kept(client: &Client) -> Result<Result<(), Error>, Error> {
    let (_, snapshots) = fresh_snapshots(&client.context).await?;
    let receipts = &client.context.receipts;
    Ok(snapshots.iter().try_for_each(|one| receipts.check_kept("its receipt", one.policy)))
}

/// The keys of each operation of `batch`.
pub async fn operation_keys(client: &Client, batch: &Batch) -> Result<Vec<Vec<Vec<u8>>>, Error> {
    let keys = client.context.topology.key_map(batch.len(), |index| batch.command(index)).await?;
    let own =
        |index| keys.keys(index, &batch.command(index)).into_iter().map(<[u8]>::to_vec).collect();
    Ok((0..batch.len()).map(own).collect())
}

/// The slot of each operation of `batch`. Empty outside a Cluster.
pub async fn operation_slots(client: &Client, batch: &Batch) -> Result<Vec<u16>, Error> {
    batch.slots(&client.context.topology).await
}
