//! What the proxy counts.

use verdis::internal::{self, Counts, Histogram, Number};

use crate::{ErrorCounts, Health};

#[derive(Debug, Default)]
pub struct Counters {
    pub clients: Number,
    pub rejected: Number,
    pub commands: Number,
    pub reconnects: Number,
    pub resends: Number,
    pub unknown: Number,
    pub shared: Number,
    pub writes: internal::Counters,
    pub latency: Histogram,
    pub errors: ErrorCounts,
    pub health: Health,
}

impl Counters {
    /// Adds what one client's session has counted since `before`.
    pub(crate) fn add(&self, before: Counts, now: Counts) {
        if now.resent > before.resent || now.unknown > before.unknown {
            self.resends.add(now.resent - before.resent);
            self.unknown.add(now.unknown - before.unknown);
        }
        if now.shared > before.shared {
            self.shared.add(now.shared - before.shared);
        }
    }
}
