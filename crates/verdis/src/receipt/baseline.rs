//! What a request carries so that the script can tell whether a missing receipt is proof.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{EvictionPolicy, Lasts, Receipts, millis};
use crate::receipt::ServerSnapshot;
use crate::verdict::Cause;

/// On a server that evicts, the count moves all the time, so a first copy skips the eviction check
/// if it arrives within this time. Resends wait until it is over. Otherwise a resend could apply,
/// lose its receipt, and be followed by the late first copy.
const GRACE: Duration = Duration::from_secs(1);

/// Why a cursor or a receipt is missing, as far as the server can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissingReason {
    /// It cannot have expired or been evicted. If it was written, it was lost together with the data.
    Lost,
    /// Its lifetime is over.
    Expired,
    /// The same server process has evicted keys since.
    Evicted,
    /// It may have been evicted, or lost together with the data.
    Unverifiable,
}

impl MissingReason {
    /// Whether the key can have gone while the data stayed.
    #[must_use]
    pub fn spares_data(self) -> bool {
        matches!(self, Self::Expired | Self::Evicted)
    }

    /// Why an operation in doubt stays unknown. `None` if the missing key shows that it has not applied.
    #[must_use]
    pub fn cause(self) -> Option<Cause> {
        match self {
            Self::Lost => None,
            Self::Expired => Some(Cause::ReceiptExpired),
            Self::Evicted => Some(Cause::ReceiptEvicted),
            Self::Unverifiable => Some(Cause::ReceiptUnverifiable),
        }
    }
}

/// The server's state before a request was first sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Baseline {
    /// Server time from which a receipt may have expired.
    #[serde(skip_serializing_if = "Option::is_none")]
    deadline: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    check_after: Option<u64>,
    /// `evicted_keys` by `run_id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    evicted: Option<BTreeMap<String, String>>,
    evicts: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) lasts: Option<Lasts>,
    #[serde(skip, default = "Instant::now")]
    made: Instant,
}

impl Baseline {
    pub(crate) fn new<'a>(
        receipts: &Receipts,
        snapshots: impl Iterator<Item = &'a ServerSnapshot> + Clone,
    ) -> Self {
        let now = snapshots.clone().map(ServerSnapshot::server_millis).min().flatten();
        let evictions: Option<Vec<_>> =
            snapshots.clone().map(|snapshot| snapshot.eviction.as_ref()).collect();
        let evicts = snapshots.clone().any(ServerSnapshot::evicts_receipts);
        Self {
            deadline: now.map(|now| now.saturating_add(millis(receipts.ttl))),
            check_after: now.filter(|_| evicts).map(|now| now.saturating_add(millis(GRACE))),
            evicted: evictions.map(|all| {
                all.iter().map(|one| (one.run_id.clone(), one.evicted_keys.clone())).collect()
            }),
            evicts,
            lasts: Lasts::under(snapshots.map(|snapshot| snapshot.policy)),
            made: Instant::now(),
        }
    }

    /// Why a key that was stored under this baseline may be missing from the node that gave `now`.
    ///
    /// Eviction counts can be compared only within one server process.
    pub(crate) fn missing_reason(
        &self,
        receipts: &Receipts,
        now: &ServerSnapshot,
    ) -> MissingReason {
        let has_expired = self.deadline.zip(now.server_millis()).map(|(end, now)| now >= end);
        let eviction = now.eviction.as_ref().zip(self.evicted.as_ref());
        let counts = eviction.map(|(now, all)| (all.get(&now.run_id), now));
        let outlasts_eviction =
            self.lasts == Some(Lasts::Must) && now.policy != EvictionPolicy::AnyKey;
        match (has_expired, counts) {
            (Some(true), _) => MissingReason::Expired,
            (Some(false), _) if outlasts_eviction => MissingReason::Lost,
            (_, Some((Some(before), now))) if *before != now.evicted_keys => MissingReason::Evicted,
            (Some(false), _) if receipts.never_evicts => MissingReason::Lost,
            (Some(false), Some((Some(_), _))) => MissingReason::Lost,
            (Some(false), Some((None, now))) if !now.is_possible && !self.evicts => {
                MissingReason::Lost
            }
            _ => MissingReason::Unverifiable,
        }
    }

    /// Keys that were stored under `earlier` still expire at its deadline, and may have a TTL.
    pub(crate) fn keep_deadline_of(&mut self, earlier: &Self) {
        self.deadline = self.deadline.into_iter().chain(earlier.deadline).min();
        if earlier.lasts != Some(Lasts::Must) && self.lasts.is_some() {
            self.lasts = Some(Lasts::May);
        }
    }

    pub(crate) fn server_evicts(&self) -> bool {
        self.evicts
    }

    /// From when a second copy may leave, if not at once.
    pub(crate) fn resend_from(&self) -> Option<Instant> {
        // The server's clock is estimated in whole milliseconds.
        self.evicts.then(|| self.made + GRACE + Duration::from_millis(5))
    }
}
