//! Reads or voids a receipt by its id alone.

use std::time::Duration;

use super::answer::unreadable;
use super::claim::follow_pointers;
use super::{
    Baseline, Claim, Mode, Receipt, ReceiptAnswer, ReceiptCall, Receipts, ServerSnapshot, Unit,
    check_id, index_key, snapshot::parse_time,
};
use crate::connection::Request;
use crate::resp::Reply;
use crate::topology::{Topology, slot_of};
use crate::verdict::Error;

/// Names a receipt for [`Client::receipt`](crate::Client::receipt) and
/// [`Client::void_id`](crate::Client::void_id).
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

    /// A key of the operation. On a Cluster, a receipt that an earlier release wrote is found only with it.
    pub fn for_key(mut self, key: impl AsRef<[u8]>) -> Self {
        self.slot = Some(slot_of(key.as_ref()));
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

/// What one of an id's names holds: a receipt, or on a Cluster a pointer.
pub(crate) struct Stored {
    pub(super) text: Vec<u8>,
    pub(super) time_left: Option<Duration>,
}

impl Stored {
    /// From a script's answer `{ text, milliseconds left }`.
    pub(crate) fn from_script(answer: Reply<'_>) -> Option<Self> {
        let mut parts = answer.elements();
        let text = parts.next()?.as_bytes()?.to_vec();
        Some(Self { text, time_left: parts.next().and_then(as_duration) })
    }

    pub(crate) fn parse(&self) -> Result<Option<Receipt>, Error> {
        Receipt::parse(&self.text, self.time_left)
    }
}

fn as_duration(millis: Reply<'_>) -> Option<Duration> {
    u64::try_from(millis.as_int()?).ok().map(Duration::from_millis)
}

impl Receipts {
    /// It writes nothing, and runs no script.
    pub(crate) async fn look_up(
        &self,
        topology: &Topology,
        id: &ReceiptId,
    ) -> Result<Option<Receipt>, Error> {
        check_id(&id.id)?;
        let is_cluster = topology.routes().await?.is_cluster();
        let read = |tag| async move {
            let key = self.key(tag, &id.id);
            let index = index_key(&self.prefix, is_cluster.then(|| slot_of(&key)));
            match (read(topology, 0, &key, &index).await?, topology.default_database()) {
                (None, database @ 1..) => read(topology, database, &key, &index).await,
                (found, _) => Ok(found),
            }
        };
        let found =
            if is_cluster { follow_pointers(id.slot, read).await? } else { read(None).await? };
        found.map_or(Ok(None), |found| found.parse())
    }

    pub(crate) async fn void(
        &self,
        topology: &Topology,
        id: &ReceiptId,
        caller: &str,
    ) -> Result<Receipt, Error> {
        check_id(&id.id)?;
        let routes = topology.routes().await?;
        let slot = id.slot.unwrap_or_else(|| routes.slot(&self.key(None, &id.id)));
        let tag = routes.tag(slot);
        if routes.is_cluster() {
            let claim = Claim { id: &id.id, slot, takes_failed: false, needs_no_memory: false };
            self.claim(topology, vec![claim]).await?;
        }
        let (slot, database) = (tag.unwrap_or(0), topology.default_database());
        let server = ServerSnapshot::of_slot(topology, slot).await?;
        self.check_kept("the mark that blocks the id", server.policy)?;
        let baseline = Baseline::new(self, [&*server].into_iter());
        let mut call = ReceiptCall::new(self, Mode::Void, database, tag);
        call.baseline = Some(&baseline);
        call.units.push(Unit::sent_by(caller, 0));
        call.keys.push(self.key(tag, &id.id).into());
        let mut request = Request::default();
        call.encode(false, &mut request);
        let delivery = topology.ask(slot, database, &request, topology.retry()).await?;
        match delivery.replies().next().map(ReceiptAnswer::parse) {
            Some(ReceiptAnswer::Refused(line)) => Err(Error::refused("the void", line)),
            _ => self.look_up(topology, id).await?.ok_or_else(unreadable),
        }
    }
}

/// Reads a name in each form that `records.lua` writes.
async fn read(
    topology: &Topology,
    database: i64,
    key: &[u8],
    index: &str,
) -> Result<Option<Stored>, Error> {
    let ask = async |first: &[&[u8]], second: &[&[u8]]| {
        let mut request = Request::of(first);
        request.push(second);
        topology.ask(slot_of(key), database, &request, topology.retry()).await
    };
    let mut delivery = ask(&[b"GET", key], &[b"PTTL", key]).await?;
    if delivery.errors().any(|line| line.ends_with(b"access database")) {
        return Err(Error::refused("the look-up, as receipts are kept in database 0", b"NOPERM"));
    }
    if delivery.errors().any(|line| line.starts_with(b"WRONGTYPE")) {
        let time_left = [b"HPTTL", key, b"FIELDS", b"1", b"receipt"];
        delivery = ask(&[b"HGET", key, b"receipt"], &time_left).await?;
    }
    let mut replies = delivery.replies();
    let Some(text) = Error::check("GET of the receipt", replies.next())?.as_bytes() else {
        return Ok(None);
    };
    let left = replies.next().map(|left| left.elements().next().unwrap_or(left));
    let mut stored = Stored { text: text.to_vec(), time_left: left.and_then(as_duration) };
    if left.and_then(Reply::as_int) == Some(-1) {
        let delivery = ask(&[b"ZSCORE", index.as_bytes(), key], &[b"TIME"]).await?;
        let mut replies = delivery.replies();
        // RESP2 gives a score as text, and RESP3 as a double.
        let deadline = replies.next().and_then(|score| score.decode::<u64>().ok());
        if let Some((deadline, now)) = deadline.zip(replies.next().and_then(parse_time)) {
            if deadline <= now {
                return Ok(None);
            }
            stored.time_left = Some(Duration::from_millis(deadline - now));
        }
    }
    Ok(Some(stored))
}
