//! Scenarios that need failovers, PostgreSQL or other clients. `scripts/test --matrix` runs them.

mod consumers;
mod failover;
mod other_clients;
mod postgres;
mod proxy;
#[expect(dead_code, reason = "the quick tests use the rest")]
#[path = "../cli/proxy/support.rs"]
mod proxy_support;
mod secured;
#[expect(dead_code, reason = "the quick tests use the rest")]
#[path = "../cli/support.rs"]
mod support;
