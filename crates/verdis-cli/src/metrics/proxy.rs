//! The proxy's metrics and health checks.

use verdis::internal::Number;
use verdis_proxy::Counters;

use super::{Page, Status};

pub(crate) fn answer(counters: &Counters, path: &str, page: &mut Page) -> Status {
    match (path, counters.health.readiness()) {
        ("/" | "/metrics", _) => {
            fill_health(counters, page);
            fill(counters, page);
        }
        // The thread that serves the clients gives this answer, so any answer shows that it runs.
        ("/healthz", _) | ("/readyz", Ok(())) => page.0 += "ok\n",
        ("/readyz", Err(why)) => {
            page.0 = format!("{why}\n");
            return Status::Unavailable;
        }
        _ => return Status::NotFound,
    }
    Status::Ok
}

fn fill_health(counters: &Counters, page: &mut Page) {
    let (masters, is_up) = (counters.health.masters(), Number::default());
    is_up.set((!masters.is_empty() && masters.iter().all(|master| master.is_up)).into());
    page.gauge("proxy_server_up", "Whether every master is known, and answers.", &is_up);
    page.describe("proxy_master_up", "Whether the master at this address answers.", "gauge");
    for master in masters {
        page.labelled("proxy_master_up", ("address", &master.address), master.is_up.into());
    }
    page.describe("proxy_errors_total", "Error replies that clients got.", "counter");
    for (code, count) in counters.errors.by_code() {
        page.labelled("proxy_errors_total", ("code", code), count);
    }
}

fn fill(counters: &Counters, page: &mut Page) {
    page.gauge("proxy_clients", "Clients that are connected.", &counters.clients);
    for (name, help, number) in [
        ("proxy_rejected_clients_total", "Clients turned away at the limit.", &counters.rejected),
        ("proxy_commands_total", "Commands taken from clients.", &counters.commands),
        (
            "proxy_reconnects_total",
            "Connections to the server that replaced a lost one.",
            &counters.reconnects,
        ),
        (
            "proxy_resends_total",
            "Commands and blocks sent again while in doubt.",
            &counters.resends,
        ),
        ("proxy_unknown_total", "Commands and blocks that stayed in doubt.", &counters.unknown),
        (
            "proxy_shared_writes_total",
            "Writes that shared a call with other clients' writes.",
            &counters.shared,
        ),
    ] {
        page.counter(name, help, number);
    }
    let stats = counters.writes.stats();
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
        (
            "proxy_replica_fallbacks_total",
            "How often writes went on without a replica.",
            stats.replica_fallbacks,
        ),
    ] {
        let number = Number::default();
        number.set(count);
        page.counter(name, help, &number);
    }
    let help = "How long clients waited for their next replies, without blocking commands.";
    page.histogram("proxy_latency_seconds", help, &counters.latency);
}
