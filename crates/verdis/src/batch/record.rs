//! One redacted `tracing` record per operation.

use tracing::Level;

use super::Report;
use crate::context::Context;
use crate::verdict::{Cause, Verdict};

const TARGET: &str = "verdis::operation";

pub(super) fn is_recording() -> bool {
    tracing::enabled!(target: TARGET, Level::INFO)
}

/// Normal replies are recorded at DEBUG, and all else at INFO.
pub(super) fn record(context: &Context, report: &Report) {
    if !is_recording() {
        return;
    }
    let (redactor, batch) = (context.redactor(), report.id());
    for op in report {
        macro_rules! emit {
            ($level:expr) => {
                tracing::event!(
                    target: TARGET,
                    $level,
                    batch = batch.as_str(),
                    index = op.index(),
                    op = op.op_id(),
                    command = redactor.command(&op.arguments()).as_str(),
                    key_id = redactor.key(&op.arguments()).map(|key| redactor.key_id(key)).as_deref(),
                    verdict = op.verdict().as_str(),
                    attempts = op.attempts(),
                    error = op.failure().map(|failure| failure.code()),
                    cause = op.cause().map(Cause::as_str),
                )
            };
        }
        match op.verdict() {
            Verdict::Confirmed | Verdict::Unmet => emit!(Level::DEBUG),
            Verdict::Failed | Verdict::Unknown | Verdict::NotRun => emit!(Level::INFO),
        }
    }
}
