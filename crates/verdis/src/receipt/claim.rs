//! Makes an id global on a Cluster, where its receipt must lie in the slot of its keys.
//!
//! Before an operation is sent, it claims its id: the id's name without a slot's tag gets a pointer to the
//! operation's slot. If that name points to another slot, the search goes on there:
//!
//! - A receipt is copied to the operation's slot, whose script then answers as on one server. That also
//!   honours receipts which came here with the keys of a single server.
//! - A name without a receipt gets a pointer too. It keeps a late operation in that slot from applying.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::answer::unreadable;
use super::lookup::Stored;
use super::{Lasts, Lifetime, Receipt, Receipts, Script, millis, record_script};
use crate::connection::{Request, Retry};
use crate::topology::{SLOTS, Topology, slot_of};
use crate::verdict::Error;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| record_script(include_str!("claim.lua")));

pub(crate) const IDS_AT_ONCE: usize = 1024;
/// Each pointer is one more slot that an id was tried in.
const MAX_POINTERS: usize = 64;

pub(crate) struct Claim<'a> {
    pub(crate) id: &'a str,
    /// The slot of the operation's keys.
    pub(crate) slot: u16,
    /// The operation may take the place of one that failed without effect.
    pub(crate) takes_failed: bool,
    /// A full server would take the operation, and so must take its claim.
    pub(crate) needs_no_memory: bool,
}

#[derive(Serialize)]
struct Header {
    mode: &'static str,
    takes_failed: bool,
    needs_no_memory: bool,
    #[serde(flatten)]
    lifetime: Lifetime,
}

impl Stored {
    /// The slot that it points to, if it is a pointer.
    fn pointer(&self) -> Option<u16> {
        let slot = str::from_utf8(self.text.strip_prefix(b"v2 slot ")?).ok()?;
        slot.trim_end().parse().ok().filter(|&slot| slot < SLOTS)
    }
}

impl Receipts {
    pub(crate) async fn claim(
        &self,
        topology: &Topology,
        mut claims: Vec<Claim<'_>>,
    ) -> Result<(), Error> {
        let slots: Vec<_> = claims.iter().map(|one| slot_of(&self.key(None, one.id))).collect();
        let lasts = Lasts::in_slots(topology, slots).await?;
        let mut slot_of_id = HashMap::new();
        if claims.iter().any(|one| *slot_of_id.entry(one.id).or_insert(one.slot) != one.slot) {
            let message = "two operations with keys in different slots have the same id; give each an id of its own";
            return Err(Error::invalid(message).with_code("IDCONFLICT"));
        }
        // One refused claim stops them all, and a full server must still take the deletions among them.
        let frees_memory = claims.iter().any(|one| one.needs_no_memory);
        claims.iter_mut().for_each(|one| one.needs_no_memory = frees_memory);
        let each: Vec<_> = claims.iter().map(|one| self.claim_one(topology, lasts, one)).collect();
        stream::iter(each).buffer_unordered(IDS_AT_ONCE).try_collect().await
    }

    async fn claim_one(
        &self,
        topology: &Topology,
        lasts: Option<Lasts>,
        claim: &Claim<'_>,
    ) -> Result<(), Error> {
        let pointer = format!("v2 slot {}\n", claim.slot);
        let mut key = self.key(None, claim.id);
        if lasts.is_none() {
            // A new id is the usual case, and this is several times cheaper than the script.
            let ttl = millis(self.pointer_ttl()).to_string();
            let request =
                Request::of([b"SET", &key[..], pointer.as_bytes(), b"NX", b"PX", ttl.as_bytes()]);
            let answer = topology.ask(slot_of(&key), 0, &request, Retry::new().attempts(1)).await;
            if answer.is_ok_and(|answer| answer.replies().any(|reply| reply.is_status("OK"))) {
                return Ok(());
            }
        }
        for _ in 0..MAX_POINTERS {
            let header = Header {
                mode: "claim",
                takes_failed: claim.takes_failed,
                needs_no_memory: claim.needs_no_memory,
                lifetime: self.lifetime(lasts, &key, self.pointer_ttl()),
            };
            let found = step(topology, key, &header, pointer.as_bytes()).await?;
            let Some(found) = found.filter(|found| !found.text.starts_with(b"v1 open ")) else {
                return Ok(());
            };
            match found.pointer() {
                None => return self.copy(topology, lasts, claim, &found).await,
                Some(slot) if slot == claim.slot => return Ok(()),
                Some(slot) => key = self.key(Some(slot), claim.id),
            }
        }
        Err(unreadable())
    }

    async fn copy(
        &self,
        topology: &Topology,
        lasts: Option<Lasts>,
        claim: &Claim<'_>,
        receipt: &Stored,
    ) -> Result<(), Error> {
        let key = self.key(Some(claim.slot), claim.id);
        // A tool that moves keys may have dropped their lifetimes.
        let lifetime = self.lifetime(lasts, &key, receipt.time_left.unwrap_or(self.ttl));
        let header = Header { mode: "copy", takes_failed: true, needs_no_memory: true, lifetime };
        step(topology, key, &header, &receipt.text).await.map(drop)
    }

    /// The receipt of `id`. Afterwards it and its pointers last at least as long as new ones would.
    pub(crate) async fn renew_on_cluster(
        &self,
        topology: &Topology,
        lasts: Option<Lasts>,
        id: &str,
        slot: u16,
    ) -> Result<Option<Receipt>, Error> {
        let renew = |tag: Option<u16>| async move {
            let (key, ttl) = (self.key(tag, id), tag.map_or(self.pointer_ttl(), |_| self.ttl));
            let lifetime = self.lifetime(lasts, &key, ttl);
            let header =
                Header { mode: "renew", takes_failed: false, needs_no_memory: true, lifetime };
            step(topology, key, &header, b"").await
        };
        follow_pointers(Some(slot), renew).await?.map_or(Ok(None), |found| found.parse())
    }

    /// A pointer is written before its receipt, so it gets a little longer.
    fn pointer_ttl(&self) -> Duration {
        self.ttl + self.ttl.min(Duration::from_secs(60))
    }

    fn lifetime(&self, lasts: Option<Lasts>, key: &[u8], ttl: Duration) -> Lifetime {
        let mut lifetime = Lifetime::new(self, lasts, Some(slot_of(key)));
        lifetime.ttl = millis(ttl).max(1).to_string();
        lifetime
    }
}

/// Finds an id's receipt with `read`, which takes the slot in a name's tag. `own_slot` is that of the
/// operation's keys, where a receipt can lie that no pointer leads to: earlier releases wrote none.
pub(super) async fn follow_pointers<F: Future<Output = Result<Option<Stored>, Error>>>(
    mut own_slot: Option<u16>,
    read: impl Fn(Option<u16>) -> F,
) -> Result<Option<Stored>, Error> {
    let mut found = read(None).await?;
    for _ in 0..MAX_POINTERS {
        let Some(slot) = found.as_ref().and_then(Stored::pointer) else { break };
        own_slot.take_if(|own| *own == slot);
        found = read(Some(slot)).await?;
    }
    if own_slot.is_none() {
        return Ok(found);
    }
    let own = read(own_slot).await?.filter(|own| own.pointer().is_none());
    let has_applied = own.as_ref().is_some_and(|own| own.text.starts_with(b"v1 done "));
    Ok(if has_applied { own } else { found.or(own) })
}

/// One call of `claim.lua`. Returns what `key` held before.
async fn step(
    topology: &Topology,
    key: Vec<u8>,
    header: &Header,
    text: &[u8],
) -> Result<Option<Stored>, Error> {
    let answer = SCRIPT.call(topology, 0, &[key], header, text).await?;
    Ok(Stored::from_script(Error::check("the claim of an id", answer.replies().next())?))
}
