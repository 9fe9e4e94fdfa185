//! The words, summary fields and exit code for what a run returns.

use serde_json::{Value, json};
use verdis_tools::run::{Halt, Notice, Totals};

use crate::exit::Exit;
use crate::output::plural;

pub(super) fn exit(totals: &Totals, is_strict: bool) -> Exit {
    match totals {
        Totals { in_doubt: 1.., .. } => Exit::Unknown,
        Totals { open: 1.., .. } => Exit::Stopped,
        Totals { failed: 1.., .. } | Totals { not_run: 1.., .. } => Exit::Failed,
        Totals { unmet: 1.., .. } if is_strict => Exit::Failed,
        Totals { not_durable: 1.., .. } => Exit::NotDurable,
        _ => Exit::Done,
    }
}

pub(super) fn totals(totals: &Totals) -> String {
    let Totals { confirmed, unmet, failed, unknown, not_run, .. } = totals;
    format!(
        "{confirmed} confirmed, {unmet} unmet, {failed} failed, {unknown} unknown, {not_run} not run"
    )
}

pub(super) fn summary(totals: &Totals) -> Value {
    let Totals { confirmed, unmet, failed, unknown, not_run, duplicates, not_durable, .. } =
        *totals;
    let mut summary = json!({ "confirmed": confirmed, "unmet": unmet, "failed": failed, "unknown": unknown, "not_run": not_run });
    for (name, count) in [("duplicates", duplicates), ("not_durable", not_durable)] {
        if count > 0 {
            summary[name] = count.into();
        }
    }
    summary
}

pub(super) fn halt(halt: &Halt) -> &str {
    match halt {
        Halt::Requested => "stopped by a signal",
        Halt::MaxErrors => "--max-errors was reached",
        Halt::SelectFailed => "SELECT did not succeed",
        Halt::AwaitsChoice => "nothing is sent while lines are in doubt",
        Halt::Line(text) => text,
        Halt::Error(error) => &error.message,
    }
}

pub(super) fn notice(notice: &Notice, file: &str) -> String {
    match notice {
        Notice::AlreadyFinished => "the job has already finished; nothing was sent".to_owned(),
        Notice::CursorLapsed => "the job's cursor has expired or was evicted; going on from the journal".to_owned(),
        Notice::ServerReplaced => "warning: the server has restarted or failed over since the job's last run, and may be behind the journal; only a job with --once can tell".to_owned(),
        Notice::FileChanged(unread) => format!(
            "{file} changed or became unreadable during the run; its last {} not sent",
            plural(*unread, "command")
        ),
    }
}
