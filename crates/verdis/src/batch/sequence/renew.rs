//! Reads many receipts at once for `verdis-tools`, and makes them last. None of this is public API.

use std::time::Duration;

use super::Sequence;
use crate::Client;
use crate::batch::Batch;
use crate::connection::Request;
use crate::receipt::{Receipt, millis};
use crate::resp::Reply;
use crate::verdict::Error;

/// One script call holds up every other client, so it is kept short.
const RECEIPTS_PER_CALL: usize = 128;

#[doc(hidden)]
impl Sequence {
    /// The receipts of `ids`, each of which comes with the index of its operation in `batch`. Afterwards
    /// each lasts at least as long as a new one would.
    pub async fn renew_receipts(
        client: &Client,
        batch: &Batch,
        ids: &[(usize, &str)],
    ) -> Result<Vec<Option<Receipt>>, Error> {
        let (topology, receipts) = (&client.context.topology, &client.context.receipts);
        let routes = topology.routes().await?;
        let mut placed: Vec<_> = ids.iter().map(|(_, id)| (0, *id)).collect();
        if routes.is_cluster() {
            let keys = topology.key_map(batch.len(), |index| batch.command(index)).await?;
            for ((slot, _), (index, _)) in placed.iter_mut().zip(ids) {
                *slot = batch.cluster_slot(batch.unit(*index), &keys);
            }
            receipts.adopt(topology, placed.clone()).await?;
        }
        let per_call = if routes.is_cluster() { 1 } else { RECEIPTS_PER_CALL };
        let request = |(call, ids): (usize, &[(u16, &str)])| {
            let script = include_bytes!("renew_receipts.lua").to_vec();
            let mut words = vec![b"EVAL".to_vec(), script, ids.len().to_string().into()];
            words.extend(ids.iter().map(|(slot, id)| receipts.key(routes.tag(*slot), id)));
            words.push(millis(receipts.ttl).to_string().into());
            words.extend((call * per_call..).take(ids.len()).map(|place| place.to_string().into()));
            (ids[0].0, Request::of(words))
        };
        let mut found = vec![Ok(None); ids.len()];
        let keep = |_, reply: Reply<'_>| {
            for mut parts in reply.elements().map(Reply::elements) {
                let place = parts.next().and_then(|place| usize::try_from(place.as_int()?).ok());
                let text = parts.next().and_then(Reply::as_bytes).unwrap_or_default();
                let left = parts.next().and_then(|left| u64::try_from(left.as_int()?).ok());
                if let Some(receipt) = place.and_then(|place| found.get_mut(place)) {
                    *receipt = Receipt::parse(text, left.map(Duration::from_millis));
                }
            }
        };
        let requests = placed.chunks(per_call).enumerate().map(request).collect();
        client.context.ask_slots("the renewal of receipts", requests, keep).await?;
        found.into_iter().collect()
    }
}
