//! The words, summary fields and exit code for what a run returns.

use verdis_jobs::{Evidence, Halt, LineSet, Loss, Notice, Remedy, Run, Totals, Troubles};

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

pub(super) fn lost(evidence: Evidence) -> &'static str {
    match evidence {
        Evidence::ReceiptsLost => {
            "the server confirmed these lines, and then lost them in a restart or failover"
        }
        Evidence::ReceiptsMissing => {
            "the server confirmed these lines, and no longer has their receipts; it has lost the lines, or dropped only the receipts"
        }
        Evidence::Unreplicated => Evidence::UNREPLICATED,
    }
}

pub(super) fn remedy(remedy: Remedy, lines: &LineSet, is_finished: bool, run: &Run) -> String {
    let file = &run.source.name;
    let options = &run.options;
    let advice = match remedy {
        // These can be many, and each has been named.
        Remedy::Retry => {
            let how = match &options.job {
                None => "can be corrected",
                Some(_) if is_finished || !options.uses_cursors() => "can be corrected in place",
                Some(_) => "can be corrected in place once the job has finished",
            };
            return format!("what failed without effect {how}, and runs again with --retry-failed");
        }
        Remedy::Rerun if options.retries_failed => {
            "refused without effect; remove the cause, and run the same command again"
        }
        Remedy::Rerun => {
            "refused without effect, and without a receipt; remove the cause, and run the same command again, without --retry-failed"
        }
        Remedy::Alone => {
            "no script can run this, so the job cannot retry it; send it alone, from a file of its own"
        }
        Remedy::ByHand if options.uses_receipts() => {
            "may have applied in part, so no retry sends this; look at the keys, and send only what is missing, under a new id"
        }
        Remedy::ByHand => {
            "may have applied in part, so no retry sends this; look at the keys, and send only what is missing, from a file of its own"
        }
    };
    format!("{file}:{lines}: {advice}")
}

/// What to do after a restart or failover that the run could not look into.
fn after_a_loss(run: &Run) -> &'static str {
    match (run.options.once, &run.options.job) {
        (true, Some(_)) => "each run of the job looks for those, while its records last",
        (true, None) => "the same command applies only the missing ones, while the receipts last",
        (false, _) => {
            "compare the data with the lines from just before that, and send only the missing ones, with --lines (a job finds them itself, where scripts are allowed)"
        }
    }
}

pub(super) fn notice(notice: &Notice, run: &Run) -> String {
    let file = &run.source.name;
    match notice {
        Notice::AlreadyFinished => "the job has already finished; nothing was sent".to_owned(),
        Notice::CursorExpired => "the job's cursor has expired or was evicted; going on from the journal".to_owned(),
        Notice::Unchecked(error) => format!(
            "warning: could not check that the server still holds the job's lines: {}",
            error.as_ref().map_or("its cursors or receipts have expired or were evicted", |error| &error.message)
        ),
        Notice::KnownToServer { is_all: true, .. } => "the server knows this job, and it has already finished; nothing applies again".to_owned(),
        Notice::KnownToServer { applied, .. } => format!("the server knows this job, with {} applied; going on from there", plural(*applied, "command")),
        Notice::CursorCanBeEvicted => "warning: the server may evict any key, also the job's record; if the state file is lost too, the job starts from the top again".to_owned(),
        Notice::JournalDamaged => "warning: the state file is damaged, and has lost the last part of the job's journal".to_owned(),
        Notice::Retrying(0) => "no line has failed without effect, so nothing is retried".to_owned(),
        Notice::Retrying(lines) => format!("retrying {} that failed without effect", plural(*lines, "line")),
        Notice::CannotRetry(lines) => format!("{file}:{lines}: not retried, as no script can run it; send it from a file of its own, as a new job"),
        Notice::ReceiptsUnread(error) => format!("warning: could not read or extend the receipts of earlier runs: {error}"),
        Notice::Loss(Loss::Replaced) => format!("warning: the server has restarted or failed over, and may have lost lines that it confirmed; {}", after_a_loss(run)),
        Notice::NotRechecked(error) => format!(
            "warning: the server may have restarted or failed over, and it could not be checked that it still holds the confirmed lines: {error}; --check lists those that have receipts"
        ),
        Notice::Recorded(again) => format!(
            "the server's record says that {file} has already finished; nothing was sent. To apply it again, first run {again}"
        ),
        Notice::NotRecorded(error) => format!(
            "warning: the server could not record that {file} has finished ({error}); run the same command again, or a much later run will report its lines as unknown"
        ),
        Notice::OnlyInJournal(error) => format!(
            "warning: only the state file knows this job, so without it the file would apply again: {error}"
        ),
        Notice::Loss(Loss::Evicted(keys)) => format!("warning: the server has evicted {}, perhaps some that this file wrote", plural(*keys, "key")),
        Notice::Loss(Loss::Flushed) => "warning: someone has run FLUSHDB or FLUSHALL on the server, which may have removed what this file wrote".to_owned(),
        Notice::FileChanged(unread) => format!(
            "{file} changed or became unreadable during the run; its last {} not sent",
            plural(*unread, "command")
        ),
    }
}
