//! The words, summary fields and exit code for what a run returns.

use verdis_tools::run::{Halt, Loss, Notice, Totals, Troubles};

use crate::exit::Exit;
use crate::output::plural;

pub(super) fn exit(totals: &Totals, is_strict: bool, has_skipped: bool) -> Exit {
    match totals {
        Totals { in_doubt: 1.., .. } => Exit::Unknown,
        Totals { open: 1.., .. } => Exit::Stopped,
        Totals { troubles: Troubles { failed: true, .. }, .. } => Exit::Failed,
        _ if has_skipped => Exit::Failed,
        Totals { troubles: Troubles { unmet: true, .. }, .. } if is_strict => Exit::Failed,
        Totals { troubles: Troubles { not_durable: true, .. }, .. } => Exit::NotDurable,
        _ => Exit::Done,
    }
}

pub(super) fn totals(totals: &Totals) -> String {
    let Totals { confirmed, unmet, failed, unknown, not_run, .. } = totals;
    format!(
        "{confirmed} confirmed, {unmet} unmet, {failed} failed, {unknown} unknown, {not_run} not run"
    )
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
        Notice::Unchecked(error) => format!(
            "warning: could not check that the server still holds the job's lines: {}",
            error.as_ref().map_or("its cursor has expired or was evicted", |error| &error.message)
        ),
        Notice::KnownToServer { is_all: true, .. } => "the server knows this job, and it has already finished; nothing applies again".to_owned(),
        Notice::KnownToServer { applied, .. } => format!("the server knows this job, with {} applied; going on from there", plural(*applied, "command")),
        Notice::CursorCanBeEvicted => "warning: the server may evict the job's cursor; if the state file is lost too, the job starts from the top again".to_owned(),
        Notice::JournalDamaged => "warning: the state file is damaged, and has lost the last part of the job's journal".to_owned(),
        Notice::Retrying(0) => "no line has failed without effect, so nothing is retried".to_owned(),
        Notice::Retrying(lines) => format!("retrying {} that failed without effect", plural(*lines, "line")),
        Notice::CannotRetry(lines) => format!("{file}:{lines}: not retried, as no script can run it; send it from a file of its own, as a new job"),
        Notice::IdsForgotten(ids) => format!(
            "warning: the server no longer remembers {} of this job; only the journal keeps them from applying again",
            plural(*ids, "id")
        ),
        Notice::ReceiptsUnread(error) => format!("warning: could not read or extend the receipts of earlier runs: {error}"),
        Notice::Loss(Loss::Replaced) => "warning: the server has restarted or failed over, and may have lost lines that it confirmed".to_owned(),
        Notice::Loss(Loss::Evicted(keys)) => format!("warning: the server has evicted {}, perhaps some that this file wrote", plural(*keys, "key")),
        Notice::Loss(Loss::Flushed) => "warning: someone has run FLUSHDB or FLUSHALL on the server, which may have removed what this file wrote".to_owned(),
        Notice::FileChanged(unread) => format!(
            "{file} changed or became unreadable during the run; its last {} not sent",
            plural(*unread, "command")
        ),
    }
}
