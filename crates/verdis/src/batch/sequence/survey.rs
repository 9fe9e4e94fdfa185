//! Questions that `verdis-jobs` puts to many slots or to every master. None of this is public API.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};

use super::Sequence;
use crate::Client;
use crate::batch::Batch;
use crate::connection::Request;
use crate::context::Context;
use crate::resp::Reply;
use crate::topology::{SLOTS, briefly, slot_of};
use crate::verdict::Error;

const SLOTS_ASKED_AT_ONCE: usize = 1024;

impl Context {
    /// Sends one repeatable command for each slot to database 0. Many are in flight at once, and each
    /// follows redirects and rides out a failover. The replies come in any order.
    pub(super) async fn ask_slots(
        &self,
        step: &str,
        requests: Vec<(u16, Request)>,
        mut on_reply: impl FnMut(u16, Reply<'_>),
    ) -> Result<(), Error> {
        let topology = &self.topology;
        let ask = |(slot, request)| async move {
            (slot, topology.ask(slot, 0, &request, topology.retry()).await)
        };
        let mut answers = stream::iter(requests).map(ask).buffer_unordered(SLOTS_ASKED_AT_ONCE);
        while let Some((slot, delivery)) = answers.next().await {
            on_reply(slot, Error::check(step, delivery?.replies().next())?);
        }
        Ok(())
    }

    /// The keys of database 0 that match `pattern`, on every master.
    async fn scan(&self, pattern: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let mut keys = Vec::new();
        for node in self.topology.routes().await?.masters() {
            let mut next = b"0".to_vec();
            loop {
                let request =
                    Request::of([b"SCAN", &next[..], b"MATCH", pattern, b"COUNT", b"1000"]);
                let delivery =
                    briefly(|| async { node.shared(0).await?.ask(request.clone()).await }).await?;
                let mut parts = Error::check("SCAN", delivery.replies().next())?.elements();
                next = parts.next().and_then(Reply::as_bytes).unwrap_or(b"0").to_vec();
                let found = parts.flat_map(Reply::elements).filter_map(Reply::as_bytes);
                keys.extend(found.map(<[u8]>::to_vec));
                if next == b"0" {
                    break;
                }
            }
        }
        Ok(keys)
    }
}

#[doc(hidden)]
impl Sequence {
    /// The names of the cursors that start with `start`, which holds no wildcard. It takes a SCAN.
    pub async fn find_cursors(client: &Client, start: &str) -> Result<BTreeSet<String>, Error> {
        let prefix = client.context.receipts.cursor_key(None, "");
        let mut pattern: Vec<_> = prefix.iter().flat_map(|&byte| [b'\\', byte]).collect();
        pattern.extend([b"*", start.as_bytes(), b"*"].concat());
        let name = |key: &Vec<u8>| {
            let rest = str::from_utf8(key.get(prefix.len()..)?).ok()?;
            Some(rest[rest.find(start)?..].to_owned())
        };
        Ok(client.context.scan(&pattern).await?.iter().filter_map(name).collect())
    }

    /// Removes the cursors of this name, and returns their number.
    pub async fn remove_cursors(client: &Client, name: &str) -> Result<usize, Error> {
        let (topology, receipts) = (&client.context.topology, &client.context.receipts);
        let slots = 0..if topology.routes().await?.is_cluster() { SLOTS } else { 1 };
        let keys: Vec<_> =
            slots.map(Some).chain([None]).map(|slot| receipts.cursor_key(slot, name)).collect();
        // The rights that a job needs include PEXPIRE, but not DEL.
        let remove =
            |key: &Vec<u8>| (slot_of(key), Request::of([b"PEXPIRE".as_slice(), key, b"0"]));
        let mut removed = 0;
        let count = |_, reply: Reply<'_>| removed += usize::from(reply.as_int() == Some(1));
        client
            .context
            .ask_slots("the removal of the cursor", keys.iter().map(remove).collect(), count)
            .await?;
        Ok(removed)
    }

    /// For each master, the texts in its replies to `commands`. Errors, and masters that do not answer,
    /// are left out.
    pub async fn ask_masters(client: &Client, commands: &[&[&str]]) -> Vec<Vec<String>> {
        let topology = &client.context.topology;
        let Ok(routes) = topology.routes().await else { return Vec::new() };
        let mut request = Request::default();
        commands.iter().for_each(|command| request.push(*command));
        let answers = join_all(routes.masters().iter().map(|node| {
            briefly(|| async {
                node.shared(topology.default_database()).await?.ask(request.clone()).await
            })
        }));
        let texts = |reply: Reply<'_>| {
            let parts = std::iter::once(reply).chain(reply.elements());
            parts.filter_map(Reply::as_str).map(str::to_owned).collect::<Vec<_>>()
        };
        let deliveries = answers.await.into_iter().flatten();
        deliveries.map(|delivery| delivery.replies().flat_map(texts).collect()).collect()
    }

    /// The inner error is what a batch with ids would get from a server that may evict their receipts.
    pub async fn check_receipts_are_kept(client: &Client) -> Result<Result<(), Error>, Error> {
        let (_, snapshots) = super::fresh_snapshots(&client.context).await?;
        let receipts = &client.context.receipts;
        Ok(snapshots.iter().try_for_each(|one| receipts.check_kept("its receipt", one.policy)))
    }

    /// The keys of each operation of `batch`.
    pub async fn keys(client: &Client, batch: &Batch) -> Result<Vec<Vec<Vec<u8>>>, Error> {
        let keys =
            client.context.topology.key_map(batch.len(), |index| batch.command(index)).await?;
        let own = |index| {
            keys.keys(index, &batch.command(index)).into_iter().map(<[u8]>::to_vec).collect()
        };
        Ok((0..batch.len()).map(own).collect())
    }
}
