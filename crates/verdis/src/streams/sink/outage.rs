//! When failures of entries count as an outage of the sink, for replays and consumers alike. No I/O.

use crate::streams::entry::{Entry, SinkError};
use crate::verdict::{Cause, Error};

/// Fewer dead letters at the end of a run can well be bad entries.
const TOO_MANY_IN_A_ROW: u64 = 5;

/// How many failures of unclear cause in a row are an outage.
#[derive(Clone, Copy, Debug)]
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

/// The error of a run whose dead letters are unlikely to be at fault themselves. `suspects` are the
/// last of the `failed`: their cause is unclear, and the sink has delivered nothing since.
pub(crate) fn mass_failure(handled: u64, failed: u64, suspects: u64) -> Option<Error> {
    let what = if handled == 0 && failed > 0 && (failed >= TOO_MANY_IN_A_ROW || suspects > 0) {
        format!("no entry was delivered, and {failed} went to the dead letter")
    } else if suspects >= TOO_MANY_IN_A_ROW {
        format!("the last {suspects} entries failed in a row, and went to the dead letter")
    } else {
        return None;
    };
    Some(Error::new(
        Cause::Sink,
        format_args!(
            "{what}, which looks like an outage or a mistake in the sink; once that is fixed, deliver the dead letters with a replay"
        ),
    ))
}
