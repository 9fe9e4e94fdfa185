//! Reads many receipts at once, and renews their lifetimes.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::Client;
use crate::batch::Batch;
use crate::receipt::{IDS_AT_ONCE, Lasts, Lifetime, Receipt, Script, Stored, record_script};
use crate::verdict::Error;

static SCRIPT: LazyLock<Script> =
    LazyLock::new(|| record_script(include_str!("renew_receipts.lua")));

/// One script call holds up every other client, so it is kept short.
const RECEIPTS_PER_CALL: usize = 128;

/// The receipts of `ids`, each of which comes with the index of its operation in `batch`. Afterwards
/// each lasts at least as long as a new one would.
pub async fn renew_receipts(
    client: &Client,
    batch: &Batch,
    ids: &[(usize, &str)],
) -> Result<Vec<Option<Receipt>>, Error> {
    let topology = &client.context.topology;
    let receipts = &client.context.receipts;
    let mut each = Vec::new();
    if topology.routes().await?.is_cluster() {
        let keys = topology.key_map(batch.len(), |index| batch.command(index)).await?;
        let slots: Vec<_> =
            ids.iter().map(|(index, _)| batch.cluster_slot(batch.unit(*index), &keys)).collect();
        let lasts = Lasts::in_slots(topology, slots.clone()).await?;
        for ((_, id), slot) in ids.iter().zip(slots) {
            each.push(receipts.renew_on_cluster(topology, lasts, id, slot));
        }
        return stream::iter(each).buffered(IDS_AT_ONCE).try_collect().await;
    }
    let lifetime = &Lifetime::new(receipts, Lasts::in_slots(topology, [0]).await?, None);
    let own_database = batch.database.unwrap_or(topology.default_database());
    let renew = |keys: Vec<Vec<u8>>| async move {
        let mut found: Vec<Option<Stored>> = keys.iter().map(|_| None).collect();
        // A flush of database 0 leaves the copies in the data's database.
        for database in BTreeSet::from([0, own_database]) {
            let answer = SCRIPT.call(topology, database, &keys, lifetime, b"").await?;
            let answer = Error::check("the renewal of receipts", answer.replies().next())?;
            for (known, reply) in found.iter_mut().zip(answer.elements()) {
                *known = known.take().or_else(|| Stored::from_script(reply));
            }
        }
        Ok::<_, Error>(found)
    };
    let keys = |ids: &[(usize, &str)]| ids.iter().map(|(_, id)| receipts.key(None, id)).collect();
    let calls: Vec<_> = ids.chunks(RECEIPTS_PER_CALL).map(keys).map(renew).collect();
    let found = try_join_all(calls).await?.into_iter().flatten();
    found.map(|stored| stored.map_or(Ok(None), |stored| stored.parse())).collect()
}
