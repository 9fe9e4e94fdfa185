//! Chooses how a record expires, so that it outlasts eviction. See `lifetime.lua`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Receipts, ServerSnapshot, millis};
use crate::connection::{Budget, Request, info_field};
use crate::resp::Reply;
use crate::topology::{Topology, stored_key};
use crate::verdict::Error;

/// Which keys a full server evicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EvictionPolicy {
    Nothing,
    /// Those with a TTL, now or as soon as it is given a memory limit.
    Volatile,
    AnyKey,
    Unknown,
}

impl EvictionPolicy {
    pub(crate) fn from_info(info: &str) -> Self {
        match info_field(info, "maxmemory_policy").unwrap_or_default() {
            "noeviction" => Self::Nothing,
            policy if policy.starts_with("volatile") => Self::Volatile,
            policy if !policy.starts_with("allkeys") => Self::Unknown,
            _ if info_field(info, "maxmemory") == Some("0") => Self::Nothing,
            _ => Self::AnyKey,
        }
    }

    /// Asks the master that has `slot`.
    pub(crate) async fn ask(topology: &Topology, slot: u16) -> Result<Self, Error> {
        let (request, database) = (Request::of(["INFO", "memory"]), topology.default_database());
        let answer = topology.ask(slot, database, &request, topology.retry()).await?;
        Ok(Self::from_info(answer.replies().next().and_then(Reply::as_str).unwrap_or_default()))
    }
}

/// That a record is to expire without a TTL on its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Lasts {
    /// The write is refused if the ACL allows only a TTL. So a missing record has not been evicted.
    Must,
    /// It gets a TTL if the ACL allows nothing else.
    May,
}

impl Lasts {
    /// `None` where a TTL makes no difference to eviction.
    pub(crate) fn under(policies: impl IntoIterator<Item = EvictionPolicy>) -> Option<Self> {
        let each = policies.into_iter().map(|policy| match policy {
            EvictionPolicy::Volatile => Some(Self::Must),
            EvictionPolicy::Unknown => Some(Self::May),
            EvictionPolicy::Nothing | EvictionPolicy::AnyKey => None,
        });
        each.reduce(|one, other| if one == other { one } else { Some(Self::May) }).flatten()
    }

    /// For records in these slots, on the masters that have them now.
    pub(crate) async fn in_slots(
        topology: &Topology,
        slots: impl IntoIterator<Item = u16>,
    ) -> Result<Option<Self>, Error> {
        let routes = topology.routes().await?;
        let (mut masters, mut servers) = (Vec::new(), Vec::new());
        for slot in slots {
            let master = routes.owner(slot);
            if !masters.iter().any(|known| Arc::ptr_eq(known, master)) {
                masters.push(master.clone());
                servers.push(ServerSnapshot::of_slot(topology, slot).await?);
            }
        }
        Ok(Self::under(servers.iter().map(|server| server.policy)))
    }
}

/// The part of a script's header that `lifetime.lua` and `records.lua` read.
#[derive(Debug, Serialize)]
pub(crate) struct Lifetime {
    pub(super) ttl: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    lasts: Option<Lasts>,
    index: String,
}

impl Lifetime {
    pub(crate) fn new(receipts: &Receipts, lasts: Option<Lasts>, slot: Option<u16>) -> Self {
        let ttl = millis(receipts.ttl).to_string();
        Self { ttl, lasts, index: index_key(&receipts.prefix, slot) }
    }
}

impl ServerSnapshot {
    /// Of the master that has `slot`. It rides out a failover.
    pub(crate) async fn of_slot(topology: &Topology, slot: u16) -> Result<Arc<Self>, Error> {
        let mut budget = None;
        loop {
            let routes = topology.routes().await?;
            let shared = routes.owner(slot).shared(topology.default_database());
            let error = match async { shared.await?.snapshot().await }.await {
                Err(error) if error.cause().is_transient() => error,
                result => return result,
            };
            routes.mark_stale();
            if !budget.get_or_insert_with(|| Budget::start(topology.retry())).pause().await {
                return Err(error);
            }
        }
    }
}

/// The sorted set with the deadlines of one slot's records.
pub(crate) fn index_key(prefix: &str, slot: Option<u16>) -> String {
    String::from_utf8_lossy(&stored_key(&[prefix, "expiry:"].concat(), slot, b"")).into_owned()
}
