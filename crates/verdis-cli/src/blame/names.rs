//! Clients' names, by address.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use verdis::Arguments;
use verdis::internal::Monitor;

const MAX_NAMES: usize = 100_000;
const MAX_NAME_CHARS: usize = 200;
/// Up to this much idle time is saved up for listings, since clients tend to connect in bursts.
const CREDIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Names {
    known: HashMap<String, Option<String>>,
    /// CLIENT LIST is slow with many clients, so it gets a tenth of the time at most.
    next_listing: Option<Instant>,
}

impl Names {
    /// Learns from `CLIENT SETNAME` and `HELLO ... SETNAME`, which Redis 6.2 does not show.
    pub(super) fn note(&mut self, client: &str, arguments: Arguments<'_>) {
        let mut rest = arguments.skip_while(|word| !word.eq_ignore_ascii_case(b"setname"));
        if let Some(name) = rest.nth(1) {
            self.insert(client.to_owned(), Some(&String::from_utf8_lossy(name)));
        }
    }

    pub(super) async fn list(&mut self, monitor: &Monitor) {
        let started = Instant::now();
        for (address, name) in monitor.client_names().await.unwrap_or_default() {
            self.insert(address, Some(&name));
        }
        let due = self.next_listing.max(started.checked_sub(CREDIT)).unwrap_or(started);
        self.next_listing = Some(due + started.elapsed() * 10);
    }

    pub(super) async fn of(&mut self, address: &str, monitor: &Monitor) -> Option<String> {
        if !self.known.contains_key(address) && self.next_listing <= Some(Instant::now()) {
            self.insert(address.to_owned(), None);
            self.list(monitor).await;
        }
        // All clients of a Unix socket share one address.
        self.known.get(address).cloned().flatten().filter(|_| !address.starts_with("unix:"))
    }

    fn insert(&mut self, address: String, name: Option<&str>) {
        if self.known.len() >= MAX_NAMES {
            self.known.clear();
        }
        let name = name.filter(|name| !name.is_empty());
        self.known.insert(address, name.map(|name| name.chars().take(MAX_NAME_CHARS).collect()));
    }
}
