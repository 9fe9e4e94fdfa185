//! What the proxy counts.

use verdis::internal::Counts;

use crate::metrics::{Histogram, Number, Page};

#[derive(Debug, Default)]
pub(super) struct Counters {
    pub(super) clients: Number,
    pub(super) rejected: Number,
    pub(super) commands: Number,
    pub(super) reconnects: Number,
    resends: Number,
    saved: Number,
    unknown: Number,
    pub(super) latency: Histogram,
}

impl Counters {
    /// Adds what one client's session has counted since `before`.
    pub(super) fn add(&self, before: Counts, now: Counts) {
        let growth = [
            (&self.resends, now.resent - before.resent),
            (&self.saved, now.saved - before.saved),
            (&self.unknown, now.unknown - before.unknown),
        ];
        growth
            .into_iter()
            .filter(|(_, more)| *more > 0)
            .for_each(|(number, more)| number.add(more));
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
            (
                "proxy_saved_writes_total",
                "Resent writes that had applied, and did not double.",
                &self.saved,
            ),
            ("proxy_unknown_total", "Commands and blocks that stayed in doubt.", &self.unknown),
        ] {
            page.counter(name, help, number);
        }
        let help = "How long clients waited for their next replies, without blocking commands.";
        page.histogram("proxy_latency_seconds", help, &self.latency);
    }
}
