//! Reads or voids a receipt by its id alone.

use std::time::Duration;

use super::answer::unreadable;
use super::{Mode, Receipt, ReceiptAnswer, ReceiptCall, Receipts, Unit, check_id};
use crate::connection::Request;
use crate::topology::Topology;
use crate::verdict::Error;

/// Names a receipt for [`Client::receipt`](crate::Client::receipt) and
/// [`Client::void_id`](crate::Client::void_id): an operation id and, on a Cluster, a key of its slot.
#[derive(Clone, Debug)]
#[must_use]
pub struct ReceiptId {
    id: String,
    slot: Option<u16>,
}

impl ReceiptId {
    /// The id that was given to `once`.
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), slot: None }
    }

    /// A key of the operation. Required on a Cluster, and ignored elsewhere.
    pub fn for_key(mut self, key: impl AsRef<[u8]>) -> Self {
        self.slot = Some(crate::topology::slot_of(key.as_ref()));
        self
    }
}

impl From<&str> for ReceiptId {
    fn from(id: &str) -> Self {
        Self::new(id)
    }
}

impl From<String> for ReceiptId {
    fn from(id: String) -> Self {
        Self::new(id)
    }
}

impl Receipts {
    async fn locate(&self, topology: &Topology, id: &ReceiptId) -> Result<(u16, Vec<u8>), Error> {
        check_id(&id.id)?;
        match (topology.routes().await?.is_cluster(), id.slot) {
            (false, _) => Ok((0, self.key(None, &id.id))),
            (true, Some(slot)) => {
                self.adopt(topology, vec![(slot, id.id.as_str())]).await?;
                Ok((slot, self.key(Some(slot), &id.id)))
            }
            (true, None) => Err(Error::invalid(
                "on a Cluster a receipt lives in its key's slot; name a key of the operation",
            )),
        }
    }

    pub(crate) async fn look_up(
        &self,
        topology: &Topology,
        id: &ReceiptId,
    ) -> Result<Option<Receipt>, Error> {
        let (slot, key) = self.locate(topology, id).await?;
        let mut request = Request::of([b"GET", key.as_slice()]);
        request.push([b"PTTL", key.as_slice()]);
        let delivery = topology.ask(slot, 0, &request, topology.retry()).await?;
        if delivery.errors().any(|line| line.ends_with(b"access database")) {
            return Err(Error::refused(
                "the look-up, as receipts are kept in database 0",
                b"NOPERM",
            ));
        }
        let mut replies = delivery.replies();
        let Some(text) = Error::check("GET of the receipt", replies.next())?.as_bytes() else {
            return Ok(None);
        };
        let left = replies.next().and_then(|reply| u64::try_from(reply.as_int()?).ok());
        Receipt::parse(text, left.map(Duration::from_millis))
    }

    pub(crate) async fn void(
        &self,
        topology: &Topology,
        id: &ReceiptId,
        caller: &str,
    ) -> Result<Receipt, Error> {
        let (slot, key) = self.locate(topology, id).await?;
        let mut call = ReceiptCall::new(self, Mode::Void, 0);
        call.units.push(Unit::sent_by(caller, 0));
        call.keys.push(key.into());
        let mut request = Request::default();
        call.encode(false, &mut request);
        let delivery = topology.ask(slot, 0, &request, topology.retry()).await?;
        match delivery.replies().next().map(ReceiptAnswer::parse) {
            Some(ReceiptAnswer::Refused(line)) => Err(Error::refused("the void", line)),
            _ => self.look_up(topology, id).await?.ok_or_else(unreadable),
        }
    }
}
