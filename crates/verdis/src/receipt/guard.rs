//! What a request carries so that the script can tell whether a missing receipt is proof.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Receipts, millis};
use crate::connection::Mark;

/// On a server that evicts, the count moves all the time, so a first copy skips the eviction check
/// if it arrives within this time. Resends wait until it is over. Otherwise a resend could apply,
/// lose its receipt, and be followed by the late first copy.
const GRACE: Duration = Duration::from_secs(1);

/// The server's state before a request was first sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Guard {
    /// Server time from which a receipt may have expired.
    #[serde(skip_serializing_if = "Option::is_none")]
    deadline: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    check_after: Option<u64>,
    /// `evicted_keys` by `run_id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    evicted: Option<BTreeMap<String, String>>,
    evicts: bool,
    #[serde(skip, default = "Instant::now")]
    made: Instant,
}

impl Guard {
    pub(crate) fn new<'a>(
        receipts: &Receipts,
        marks: impl Iterator<Item = &'a Mark> + Clone,
    ) -> Self {
        let now = marks.clone().map(Mark::server_millis).min().flatten();
        let evictions: Option<Vec<_>> = marks.map(|mark| mark.eviction.as_ref()).collect();
        let evicts = evictions.iter().flatten().any(|eviction| eviction.is_possible);
        Self {
            deadline: now.map(|now| now.saturating_add(millis(receipts.ttl))),
            check_after: now.filter(|_| evicts).map(|now| now.saturating_add(millis(GRACE))),
            evicted: evictions.map(|all| {
                all.iter().map(|one| (one.run_id.clone(), one.evicted_keys.clone())).collect()
            }),
            evicts,
            made: Instant::now(),
        }
    }

    /// Whether what was stored under this guard can have expired or been evicted by `now`.
    pub(crate) fn may_have_lapsed(&self, now: &Mark) -> bool {
        let has_evicted = now.eviction.as_ref().is_some_and(|eviction| {
            let before = self.evicted.as_ref().and_then(|all| all.get(&eviction.run_id));
            before.map_or("0", String::as_str) != eviction.evicted_keys
        });
        has_evicted || self.deadline.zip(now.server_millis()).is_some_and(|(end, now)| now >= end)
    }

    /// When a second copy may leave, if not at once.
    pub(crate) fn resend_after(&self) -> Option<Instant> {
        // The server's clock is estimated in whole milliseconds.
        let end = self.made + GRACE + Duration::from_millis(5);
        (self.evicts && Instant::now() < end).then_some(end)
    }
}
