//! Honours receipts that were written on one server and then moved, with all other keys, to a Cluster.
//!
//! Their names lack the tag, so they lie in other slots than their operations' keys, where no script can
//! see them. They are looked up first, and copied to the name that they would have on a Cluster.

use std::time::Duration;

use futures_util::future::join_all;

use super::Receipts;
use crate::connection::{Request, Retry};
use crate::resp::Reply;
use crate::topology::{Topology, slot_of};
use crate::verdict::Error;

/// A node that is down must not hold up the ids of the others, so the look-up waits only this long.
const PATIENCE: Duration = Duration::from_secs(1);

impl Receipts {
    /// `ids` are operation ids with the slots of their keys.
    pub(crate) async fn adopt(
        &self,
        topology: &Topology,
        ids: Vec<(u16, &str)>,
    ) -> Result<(), Error> {
        let routes = topology.routes().await?;
        let mut ids: Vec<_> =
            ids.into_iter().map(|(slot, id)| (slot, id, self.key(None, id))).collect();
        ids.sort_by_cached_key(|(.., name)| {
            std::sync::Arc::as_ptr(routes.owner(slot_of(name))).addr()
        });
        let by_node = ids.chunk_by(|one, other| {
            routes.owner(slot_of(&one.2)) == routes.owner(slot_of(&other.2))
        });
        let look_ups = by_node.map(|ids| async {
            let mut request = Request::default();
            ids.iter().for_each(|(.., name)| request.push([b"PTTL", name.as_slice()]));
            let ask =
                async { routes.owner(slot_of(&ids[0].2)).shared(0).await?.ask(request).await };
            let Ok(Ok(answer)) = tokio::time::timeout(PATIENCE, ask).await else { return Ok(()) };
            // A redirect hides whether it is there, and so counts as a yes.
            let may_exist = |reply: &Reply<'_>| match reply.as_error() {
                Some(line) => line.starts_with(b"MOVED") || line.starts_with(b"ASK"),
                None => reply.as_int() != Some(-2),
            };
            for ((slot, id, name), reply) in ids.iter().zip(answer.replies()) {
                if may_exist(&reply) {
                    self.copy(topology, name, *slot, id).await?;
                }
            }
            Ok(())
        });
        join_all(look_ups.collect::<Vec<_>>()).await.into_iter().collect()
    }

    async fn copy(
        &self,
        topology: &Topology,
        name: &[u8],
        slot: u16,
        id: &str,
    ) -> Result<(), Error> {
        let retry: Retry = topology.retry();
        let mut read = Request::of([b"GET", name]);
        read.push([b"PTTL", name]);
        let answer = topology.ask(slot_of(name), 0, &read, retry).await?;
        let mut replies = answer.replies();
        let Some(receipt) = Error::check("GET of a moved receipt", replies.next())?.as_bytes()
        else {
            return Ok(());
        };
        // A tool that moves keys may have dropped their lifetimes.
        let left = replies.next().and_then(Reply::as_int).and_then(|left| u64::try_from(left).ok());
        let left = left.unwrap_or(super::millis(self.ttl)).max(1).to_string();
        let tagged = self.key(Some(slot), id);
        let write =
            Request::of([b"SET", tagged.as_slice(), receipt, b"PX", left.as_bytes(), b"NX"]);
        let answer = topology.ask(slot, 0, &write, retry).await?;
        Error::check("SET of a moved receipt", answer.replies().next()).map(drop)
    }
}
