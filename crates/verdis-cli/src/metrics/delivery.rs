//! The metrics of `replay` and `consume`.

use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use verdis::internal::Number;
use verdis_jobs::Error;

use super::{Exporter, Page};

/// The metrics of a command that hands entries to a sink.
#[derive(Debug, Default)]
pub(crate) struct Delivery {
    pub(crate) delivered: Number,
    pub(crate) failed: Number,
    pub(crate) duplicates: Number,
    pub(crate) filtered: Number,
    pub(crate) gaps: Number,
    pub(crate) outages: Number,
    lag: Mutex<Lag>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Lag {
    entries: Option<u64>,
    time: Duration,
    /// When it was measured, if it grows with the clock.
    grows_since: Option<Instant>,
}

impl Delivery {
    /// How many entries wait, if that is known, and the age of the oldest. An age above zero goes on
    /// growing until the next call, so that it shows a sink that hangs.
    pub(crate) fn set_lag(&self, entries: Option<u64>, age: Duration) {
        self.store(Lag { entries, time: age, grows_since: (!age.is_zero()).then(Instant::now) });
    }

    /// As [`set_lag`](Self::set_lag), for work whose end is fixed.
    pub(crate) fn set_remainder(&self, entries: Option<u64>, time: Duration) {
        self.store(Lag { entries, time, grows_since: None });
    }

    /// For an outage, in which it is no longer known that no entry waits.
    pub(crate) fn doubt_lag(&self) {
        let mut lag = self.lag.lock().unwrap_or_else(PoisonError::into_inner);
        lag.entries = lag.entries.filter(|&entries| entries > 0);
    }

    fn store(&self, lag: Lag) {
        *self.lag.lock().unwrap_or_else(PoisonError::into_inner) = lag;
    }

    /// The lag now, in entries and in time.
    pub(crate) fn lag(&self) -> (Option<u64>, Duration) {
        let lag = *self.lag.lock().unwrap_or_else(PoisonError::into_inner);
        let growth = lag.grows_since.map_or(Duration::ZERO, |since| since.elapsed());
        (lag.entries, lag.time.saturating_add(growth))
    }

    pub(crate) async fn serve(self: &Arc<Self>, address: SocketAddr) -> Result<Exporter, Error> {
        let metrics = self.clone();
        Exporter::start(address, move |page| metrics.fill(page)).await
    }

    fn fill(&self, page: &mut Page) {
        page.counter("delivered_total", "Entries that the sink took.", &self.delivered);
        page.counter("failed_total", "Entries that failed and were passed.", &self.failed);
        page.counter("duplicates_total", "Entries skipped as repeats.", &self.duplicates);
        page.counter("filtered_total", "Entries that a filter left out.", &self.filtered);
        page.counter("gaps_total", "Places where entries are, or may be, missing.", &self.gaps);
        page.counter("outages_total", "Outages of the server or the sink.", &self.outages);
        let (entries, time) = self.lag();
        page.describe("lag_seconds", "How far behind the oldest waiting entry is.", "gauge");
        _ = writeln!(page.0, "verdis_lag_seconds {:.3}", time.as_secs_f64());
        if let Some(entries) = entries {
            page.describe("lag_entries", "Entries that wait.", "gauge");
            _ = writeln!(page.0, "verdis_lag_entries {entries}");
        }
    }
}
