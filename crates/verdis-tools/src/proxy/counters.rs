//! What the proxy counts.

use verdis::internal::{self, Counts};

use crate::metrics::{Histogram, Number, Page};

#[derive(Debug, Default)]
pub(super) struct Counters {
    pub(super) clients: Number,
    pub(super) rejected: Number,
    pub(super) commands: Number,
    pub(super) reconnects: Number,
    resends: Number,
    unknown: Number,
    pub(super) writes: internal::Counters,
    pub(super) latency: Histogram,
}

impl Counters {
    /// Adds what one client's session has counted since `before`.
    pub(super) fn add(&self, before: Counts, now: Counts) {
        if now.resent > before.resent || now.unknown > before.unknown {
            self.resends.add(now.resent - before.resent);
            self.unknown.add(now.unknown - before.unknown);
        }
    }

    pub(super) fn fill(&self, page: &mut Page) {
        page.gauge("proxy_clients", "Clients that are connected.", &self.clients);
        for (name, help, number) in [
            ("proxy_rejected_clients_total", "Clients turned away at the limit.", &self.rejected),
            ("proxy_commands_total", "Commands taken from clients.", &self.commands),
            (
                "proxy_reconnects_total",
                "Connections to the server that replaced a lost one.",
                &self.reconnects,
            ),
            (
                "proxy_resends_total",
                "Commands and blocks sent again while in doubt.",
                &self.resends,
            ),
            ("proxy_unknown_total", "Commands and blocks that stayed in doubt.", &self.unknown),
        ] {
            page.counter(name, help, number);
        }
        let stats = self.writes.stats();
        for (name, help, count) in [
            (
                "proxy_saved_writes_total",
                "Writes that were sent again after they had applied, and did not double.",
                stats.saved_writes,
            ),
            ("proxy_unknown_writes_total", "Writes that stayed in doubt.", stats.unknown_writes),
            (
                "proxy_unguarded_writes_total",
                "Writes that ran outside a session.",
                stats.unguarded_writes,
            ),
            (
                "proxy_lost_writes_total",
                "Confirmed writes that the server no longer has.",
                stats.lost_writes,
            ),
        ] {
            let number = Number::default();
            number.set(count);
            page.counter(name, help, &number);
        }
        let help = "How long clients waited for their next replies, without blocking commands.";
        page.histogram("proxy_latency_seconds", help, &self.latency);
    }
}
