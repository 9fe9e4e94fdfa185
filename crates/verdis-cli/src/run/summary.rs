//! What an auditor needs to know of a run: which file went to which server, when, and with what result.

use std::time::SystemTime;

use serde_json::json;
use verdis_jobs::{Outcome, Run, Target, Totals};

use super::args::Args;
use crate::exit::Failure;
use crate::json::time;
use crate::output::{Output, say, write_summary};

pub(super) struct RunSummary {
    /// It takes another reading of the file, so it is left out unless the run has ids or `--summary`.
    sha256: Option<String>,
    output: Option<Output>,
    target: Target,
    started: SystemTime,
}

impl RunSummary {
    pub(super) fn new(args: &Args, run: &Run, started: SystemTime) -> Result<Self, Failure> {
        let is_wanted = args.summary.is_some() || run.options.uses_receipts();
        let sha256 = is_wanted.then(|| run.source.sha256()).transpose()?;
        let output = Output::optional(args.summary.as_deref())?;
        Ok(Self { sha256, output, target: args.server.target(&run.client)?, started })
    }

    pub(super) fn tell(&self, file: &str) {
        if let Some(sha256) = &self.sha256 {
            let [started, finished] =
                [self.started, SystemTime::now()].map(|at| time(at).unwrap_or_default());
            say(format_args!(
                "{file} (SHA-256 {sha256}) to {}, from {started} to {finished}",
                self.target
            ));
        }
    }

    pub(super) fn write(&mut self, run: &Run, outcome: &Outcome) -> Result<(), Failure> {
        let Totals {
            confirmed, unmet, failed, unknown, not_run, new, duplicates, not_durable, ..
        } = outcome.totals;
        let mut summary = json!({
            "confirmed": confirmed, "unmet": unmet, "failed": failed, "unknown": unknown, "not_run": not_run,
            "file": run.source.name,
            "digest": self.sha256.as_ref().map(|digest| format!("sha256:{digest}")),
            "target": self.target.to_string(),
            "started": time(self.started),
            "finished": time(SystemTime::now()),
        });
        for (name, count) in [
            ("duplicates", duplicates),
            ("not_durable", not_durable),
            ("skipped", run.file.skipped),
        ] {
            if count > 0 {
                summary[name] = count.into();
            }
        }
        if let Some(applied) = outcome.applied_at {
            summary["applied_at"] = time(applied).into();
        }
        if run.options.uses_receipts() {
            summary["new"] = new.into();
            summary["remembered_until"] = outcome.remembered_until.and_then(time).into();
        }
        write_summary(self.output.take(), &summary)
    }
}
