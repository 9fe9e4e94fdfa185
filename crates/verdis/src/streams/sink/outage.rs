//! When failures count as an outage, and how long to pause in one, for replays and consumers alike.

use std::time::{Duration, Instant};

use super::Totals;
use crate::connection::{Retry, after};
use crate::streams::entry::{Entry, SinkError};
use crate::verdict::{Cause, Error};

/// Fewer dead letters at the end of a run can well be bad entries.
const TOO_MANY_IN_A_ROW: u64 = 5;

pub(crate) const FOLLOWER_PAUSES: Retry =
    Retry::new().backoff(Duration::from_millis(100), Duration::from_secs(5));
pub(crate) const CONSUMER_PAUSES: Retry =
    Retry::new().backoff(Duration::from_millis(20), Duration::from_secs(2));

/// The outages of the server or the sink that a run has met.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outages {
    pub(crate) count: u64,
    /// The last error of the present outage, and when that outage began.
    present: Option<(Error, Instant)>,
    failures: u32,
}

impl Outages {
    /// Notes a failure. Returns how long the outage has lasted.
    pub(crate) fn note(&mut self, error: Error) -> Duration {
        self.count += u64::from(self.present.is_none());
        self.failures = self.failures.saturating_add(1);
        let since = self.present.take().map_or_else(Instant::now, |(_, since)| since);
        self.present = Some((error, since));
        since.elapsed()
    }

    pub(crate) fn error(&self) -> Option<&Error> {
        self.present.as_ref().map(|(error, _)| error)
    }

    pub(crate) fn next_try(&self, pauses: Retry) -> Instant {
        after(Instant::now(), pauses.pause_after(self.failures))
    }

    /// Returns whether there was an outage to end.
    pub(crate) fn end(&mut self) -> bool {
        self.failures = 0;
        self.present.take().is_some()
    }
}

/// How many failures of unclear cause in a row are an outage.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct OutageThreshold {
    pub(crate) chosen: Option<usize>,
    pub(crate) concurrency: usize,
}

impl OutageThreshold {
    /// The number, for a kind of failure whose own is `default`.
    pub(crate) fn or(self, default: usize) -> usize {
        // Under concurrency, failures can end one after another that did not start so.
        let slack = (self.concurrency - 1).saturating_mul(2);
        self.chosen.unwrap_or(default.saturating_add(slack))
    }
}

pub(crate) fn no_progress() -> Error {
    Error::new(Cause::Sink, "the sink said nothing of the first entry of its page")
}

pub(crate) fn entry_failed(entry: &Entry, error: &SinkError) -> Error {
    Error::new(Cause::Sink, format_args!("entry {} failed: {error}", entry.label()))
}

/// Fails a run whose dead letters are unlikely to be at fault themselves. `suspects` are the last
/// failures: their cause is unclear, and the sink has delivered nothing since.
pub(crate) fn check_dead_letters(totals: &Totals, suspects: u64) -> Result<(), Error> {
    let (handled, failed) = (totals.delivered + totals.duplicates, totals.failed);
    let what = if handled == 0 && failed > 0 && (failed >= TOO_MANY_IN_A_ROW || suspects > 0) {
        format!("no entry was delivered, and {failed} went to the dead letter")
    } else if suspects >= TOO_MANY_IN_A_ROW {
        format!("the last {suspects} entries failed in a row, and went to the dead letter")
    } else {
        return Ok(());
    };
    Err(Error::new(
        Cause::Sink,
        format_args!(
            "{what}, which looks like an outage or a mistake in the sink; once that is fixed, deliver the dead letters with a replay"
        ),
    ))
}
