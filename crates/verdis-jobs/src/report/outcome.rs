//! What a run tells its caller, on the way and at the end.

use std::time::SystemTime;

use super::row::{Row, Rows};
use super::totals::Totals;
use verdis::Verdict;
use verdis::internal::Stop;

use crate::Error;
use crate::file::Chunk;
use crate::input::{LineMask, LineSet};

pub enum RunEvent<'a> {
    /// The verdicts of the next lines, in the file's order. A job gives them at its end, for all its runs.
    Lines(&'a Chunk, &'a Rows),
    /// This many lines are done.
    Progress(u64),
    Notice(Notice),
}

/// Whoever has started the run. It hears the run's events, and can ask it to stop.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub stop: &'a Stop,
    pub on_event: &'a dyn Fn(RunEvent<'_>),
}

impl Caller<'_> {
    pub(crate) fn notify(self, notice: Notice) {
        (self.on_event)(RunEvent::Notice(notice));
    }
}

/// Something that the user should hear, and that changes no verdict.
#[derive(Clone, Debug)]
pub enum Notice {
    /// An earlier run had settled every line, so nothing is sent.
    AlreadyFinished,
    /// The job's cursor expired or was evicted, so the job goes by its journal.
    CursorExpired,
    /// The job is finished, but it could not be checked that the server still holds it: for this
    /// error, or because its cursors have expired or were evicted.
    Unchecked(Option<Error>),
    /// The journal was new, and the server had this many of the job's commands as applied.
    KnownToServer {
        applied: u64,
        is_all: bool,
    },
    /// The server may evict the job's cursors and its record, and then only the journal knows the job.
    CursorCanBeEvicted,
    /// The state file has lost the journal's last commits.
    JournalDamaged,
    /// This many lines had failed without effect, and are sent again.
    Retrying(u64),
    /// These lines have failed, but no script can run them, so no receipt could guard a retry.
    CannotRetry(LineSet),
    /// The receipts of duplicates could not be read, or be given a longer life.
    ReceiptsUnread(Error),
    Loss(Loss),
    /// The server may have lost lines, and their receipts could not show whether it has.
    NotRechecked(Error),
    /// Only the server's record has the file as applied, so nothing is sent. This command removes it.
    Recorded(String),
    /// The file has finished, and the server's record could not be told.
    NotRecorded(Error),
    /// The server denies a job without scripts its record too.
    OnlyInJournal(Error),
    /// The file changed, and this many lines at its end could not be read.
    FileChanged(u64),
}

/// A sign that the server may no longer hold what it confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Another process answers than before, after a restart or a failover.
    Replaced,
    Evicted(u64),
    /// Someone has run FLUSHDB or FLUSHALL.
    Flushed,
}

/// Lines that were reported as having run, and that the server may no longer hold.
#[derive(Clone, Debug)]
pub struct Lost {
    pub lines: LineSet,
    pub evidence: Evidence,
}

/// What shows that lines may be lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Their receipts are gone, and none can have expired or been evicted. The same run applies exactly these.
    ReceiptsLost,
    /// Their receipts are gone, perhaps without the data.
    ReceiptsMissing,
    /// Their master is gone, and its replicas had not confirmed them.
    Unreplicated,
}

impl Evidence {
    /// [`Unreplicated`](Self::Unreplicated) in words.
    pub const UNREPLICATED: &str = "their master has failed over or stopped answering, and its replicas were not known to have them";
}

/// Why a run stopped sending before the end of the file.
#[derive(Clone, Debug)]
pub enum Halt {
    /// The caller has asked it to stop.
    Requested,
    MaxErrors,
    SelectFailed,
    /// Unknown lines wait for the user to choose between skipping and resending.
    AwaitsChoice,
    /// A line could not be settled, for the reason in its row.
    Line(String),
    Error(Error),
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub totals: Totals,
    pub halt: Option<Halt>,
    /// The job goes on only with an [`Unknown`](crate::Unknown) choice.
    pub needs_choice: bool,
    /// The totals count these as unknown.
    pub lost: Option<Lost>,
    /// The indexes of lines that were told as confirmed or unmet, and have become unknown since.
    pub revoked: LineMask,
    /// The server remembers the ids at least until then.
    pub remembered_until: Option<SystemTime>,
    /// Nothing has applied now, and the server's record has the file as applied at this time.
    pub applied_at: Option<SystemTime>,
    /// What to do about unknown lines that no rerun can settle.
    pub advice: Option<String>,
}

impl Outcome {
    /// Makes unknown the line with this index and number, which was counted as confirmed or as unmet.
    pub(crate) fn revoke(&mut self, (index, number): (u64, u64), row: &Row, evidence: Evidence) {
        let lost = self.lost.get_or_insert_with(|| Lost { lines: LineSet::default(), evidence });
        lost.lines.push(index, number);
        self.revoked.insert(index);
        self.totals.lose(row.verdict == Verdict::Unmet, row.duplicate);
    }

    /// Makes unknown every line that has applied.
    pub(crate) fn revoke_all(&mut self, advice: String) {
        self.revoked.insert_rest(0);
        self.totals.lose_all();
        self.advice = Some(advice);
    }
}
