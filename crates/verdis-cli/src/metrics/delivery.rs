//! The metrics of `replay` and `consume`.

use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use verdis::internal::Number;
use verdis_jobs::Error;

use super::{Exporter, Page};
use crate::output::say;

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
    /// How many entries wait, if that is known, and the age of the oldest. In a run that `is_live`, an
    /// age above zero goes on growing until the next call, so that it shows a sink that hangs.
    pub(crate) fn set_lag(&self, entries: Option<u64>, time: Duration, is_live: bool) {
        let grows_since = (is_live && !time.is_zero()).then(Instant::now);
        *self.lag.lock().unwrap_or_else(PoisonError::into_inner) =
            Lag { entries, time, grows_since };
    }

    /// The lag now, in entries and in time.
    pub(crate) fn lag(&self) -> (Option<u64>, Duration) {
        let lag = *self.lag.lock().unwrap_or_else(PoisonError::into_inner);
        let growth = lag.grows_since.map_or(Duration::ZERO, |since| since.elapsed());
        (lag.entries, lag.time.saturating_add(growth))
    }

    /// Serves new metrics on `address`, if there is one, until the exporter is dropped.
    pub(crate) async fn start(
        address: Option<SocketAddr>,
    ) -> Result<(Arc<Self>, Option<Exporter>), Error> {
        let metrics = Arc::<Self>::default();
        let Some(address) = address else { return Ok((metrics, None)) };
        let shared = metrics.clone();
        let exporter = Exporter::start(address, move |page| shared.fill(page)).await?;
        say(format_args!("metrics on {}", exporter.address));
        Ok((metrics, Some(exporter)))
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

/// Copies the figures of a replay's or a consumer's summary into the metrics.
macro_rules! measure {
    ($metrics:expr, $summary:expr, $is_live:expr) => {{
        $metrics.delivered.set($summary.delivered());
        $metrics.failed.set($summary.failed());
        $metrics.duplicates.set($summary.duplicates());
        $metrics.filtered.set($summary.filtered());
        $metrics.gaps.set($summary.gap_count());
        $metrics.outages.set($summary.outages());
        // During an outage it is not known that no entry waits.
        let waiting = $summary.waiting().filter(|&count| count > 0 || $summary.outage().is_none());
        $metrics.set_lag(waiting, $summary.lag(), $is_live);
    }};
}
pub(crate) use measure;
