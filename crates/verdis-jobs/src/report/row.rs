//! What became of each line, in the form that is reported and journaled.

use std::ops::Not;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use verdis::{Cause, Error, Operation, Report, Verdict};

use crate::file::{Chunk, Line, Role};
use crate::json;

#[derive(Serialize, Deserialize)]
#[serde(remote = "Verdict", rename_all = "snake_case")]
enum VerdictName {
    Confirmed,
    Unmet,
    Failed,
    Unknown,
    NotRun,
}

/// A [`Cause`] as the journal stores it. Those on which a job's decisions rest have a variant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredCause {
    ReceiptExpired,
    ReceiptEvicted,
    ReceiptUnverifiable,
    ReplyNotKept,
    RolledBack,
    #[serde(untagged)]
    Other(String),
}

impl From<Cause> for StoredCause {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::ReceiptExpired => Self::ReceiptExpired,
            Cause::ReceiptEvicted => Self::ReceiptEvicted,
            Cause::ReceiptUnverifiable => Self::ReceiptUnverifiable,
            Cause::ReplyNotKept => Self::ReplyNotKept,
            Cause::RolledBack => Self::RolledBack,
            other => Self::Other(other.as_str().to_owned()),
        }
    }
}

/// What became of one line of the file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    #[serde(with = "VerdictName")]
    pub verdict: Verdict,
    pub attempts: u32,
    /// It has not run yet, and a resumed job sends it.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub open: bool,
    /// It is unknown, and the user has said to leave it so.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub skipped: bool,
    /// Under cursors of format 1: it was settled before the job's present sequence began.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub retired: bool,
    /// It had failed without effect, and `--retry-failed` has opened it again.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub retried: bool,
    /// It has applied, and its receipt has since expired or been evicted.
    #[serde(rename = "lapsed", default, skip_serializing_if = "Not::not")]
    pub receipt_expired: bool,
    /// It was reported as unknown, since the server may have lost it. It gets its verdict back
    /// only from its cursor, its receipt or a finished record.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub revoked: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub duplicate: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub durable: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<Box<Detail>>,
    /// The server refused it for its own state, such as LOADING or OOM, and not for a fault of the line.
    #[serde(skip)]
    pub(crate) is_turned_away: bool,
    /// Its receipt, or the lack of one, confirms this verdict, so it holds for every attempt.
    #[serde(skip)]
    pub(crate) is_from_receipt: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Detail {
    pub error: Option<String>,
    pub cause: Option<StoredCause>,
    /// Safe to print.
    pub text: String,
    pub effects_possible: bool,
    /// These two hold values, and are kept only under `--show-values`. A nil reply is `[null]`.
    pub message: Option<String>,
    pub reply: Option<[Value; 1]>,
    /// When it first applied, in milliseconds since 1970. This too is kept only under `--show-values`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub applied: Option<u64>,
    /// The server has gone back to a time before the line ran.
    #[serde(skip_serializing_if = "Not::not")]
    pub is_lost: bool,
    /// Its id's receipt says that it failed without effect, now or with earlier commands.
    #[serde(skip_serializing_if = "Not::not")]
    pub id_has_failed: bool,
    /// If the line's own verdict was not kept: what is known to have happened to it or its neighbours.
    #[serde(skip_serializing_if = "Troubles::is_empty")]
    pub hides: Troubles,
}

/// What has gone wrong with at least one of several lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Troubles {
    pub failed: bool,
    pub unmet: bool,
    pub not_durable: bool,
}

impl Troubles {
    /// These, and those of `row`.
    pub(crate) fn with(self, row: &Row) -> Self {
        let hidden = row.hidden_troubles();
        Self {
            failed: self.failed
                || hidden.failed
                || (matches!(row.verdict, Verdict::Failed | Verdict::NotRun) && !row.open),
            unmet: self.unmet || hidden.unmet || row.verdict == Verdict::Unmet,
            not_durable: self.not_durable || hidden.not_durable || row.durable == Some(false),
        }
    }

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Row {
    pub(crate) fn new(verdict: Verdict, attempts: u32, detail: Option<Detail>) -> Self {
        let open = verdict == Verdict::NotRun;
        Self {
            verdict,
            attempts,
            open,
            skipped: false,
            retired: false,
            retried: false,
            receipt_expired: false,
            revoked: false,
            is_from_receipt: false,
            is_turned_away: false,
            duplicate: false,
            durable: None,
            detail: detail.map(Box::new),
        }
    }

    /// A line that nothing has tried to send.
    pub(crate) fn unsent() -> Self {
        Self::new(Verdict::NotRun, 0, None)
    }

    /// A line that may have run. Sending it again under its cursor or receipt settles that.
    pub(crate) fn in_flight(attempts: u32) -> Self {
        Self::new(Verdict::Unknown, attempts, None)
    }

    pub(crate) fn unknown(attempts: u32, cause: Cause, text: &str) -> Self {
        let detail = Detail { cause: Some(cause.into()), text: text.into(), ..Detail::default() };
        Self::new(Verdict::Unknown, attempts, Some(detail))
    }

    /// A line that was settled, and that the server has lost since. The loss `is_proven` unless the server
    /// may have evicted only the cursor or receipt.
    pub(crate) fn lost(attempts: u32, is_proven: bool) -> Self {
        let has = if is_proven { "has" } else { "may have" };
        let text = format!(
            "the server {has} lost these lines: it confirmed them, and no longer holds its record of them"
        );
        let mut row = Self::unknown(attempts, Cause::RolledBack, &text);
        row.detail.get_or_insert_default().is_lost = is_proven;
        row
    }

    fn not_sent(error: &Error) -> Self {
        Self {
            verdict: Verdict::NotRun,
            open: true,
            ..Self::unknown(0, error.cause(), &error.to_string())
        }
    }

    /// A failed SELECT stays open: the lines after it wait for it.
    pub(crate) fn of_select(result: &Result<(), Error>, keeps_values: bool) -> Self {
        match result {
            Ok(()) => Self::new(Verdict::Confirmed, 1, keeps_values.then(ok)),
            Err(error) if error.cause() == Cause::Denied => Self {
                open: true,
                ..Self::failed(error.code().unwrap_or("ERR"), &error.to_string())
            },
            Err(error) => Self::not_sent(error),
        }
    }

    fn failed(code: &str, text: &str) -> Self {
        let detail = Detail { error: Some(code.into()), text: text.into(), ..Detail::default() };
        Self::new(Verdict::Failed, 1, Some(detail))
    }

    #[inline]
    fn of_command(op: Operation<'_>, keeps_values: bool) -> Self {
        let is_plain = !keeps_values
            && (op.verdict() == Verdict::Confirmed
                || (op.verdict() == Verdict::Unmet && !op.effects_possible()));
        let is_turned_away = matches!(op.verdict(), Verdict::Failed | Verdict::NotRun)
            && op
                .to_error()
                .is_some_and(|error| error.code().is_some_and(verdis::internal::may_pass));
        let row =
            Self::new(op.verdict(), op.attempts(), (!is_plain).then(|| detail(op, keeps_values)));
        let open = row.open
            && op.group_verdict() != Some(Verdict::Failed)
            && op.cause() != Some(Cause::Voided);
        Self { open, is_turned_away, duplicate: op.is_duplicate(), durable: op.is_durable(), ..row }
    }

    /// The MULTI, SELECT or EXEC line of the block whose first command is `first`.
    fn of_bracket(role: Role, first: Operation<'_>, keeps_values: bool) -> Self {
        let own = Self::of_command(first, false);
        let error = first.to_error();
        let code = error.as_ref().and_then(Error::code).unwrap_or("ERR");
        let never_opened = first.cause() == Some(Cause::Denied) || code == "IDCONFLICT";
        let row = match (first.group_verdict(), role) {
            (Some(Verdict::Failed), Role::Multi) if never_opened => Self::failed(code, own.text()),
            (Some(Verdict::Failed), _) if never_opened => {
                Self { open: false, ..Self::not_sent(&Cause::Aborted.into()) }
            }
            (Some(Verdict::Failed), Role::Exec) => {
                Self::failed("EXECABORT", "EXECABORT the block was refused, and none of it ran")
            }
            (Some(Verdict::Unmet), Role::Multi | Role::Exec) => {
                Self::failed("NOPERM", "MULTI was denied, so the block's commands ran one by one")
            }
            (Some(Verdict::Confirmed | Verdict::Failed | Verdict::Unmet), _) => {
                Self::new(Verdict::Confirmed, 1, (keeps_values && role != Role::Exec).then(ok))
            }
            (Some(Verdict::Unknown), _) => {
                Self::unknown(1, first.cause().unwrap_or(Cause::Closed), own.text())
            }
            (Some(Verdict::NotRun) | None, _) if own.verdict == Verdict::Failed => Self::unsent(),
            (Some(Verdict::NotRun) | None, _) => return own,
        };
        Self { attempts: own.attempts, duplicate: own.duplicate, ..row }
    }

    /// Whether `--retry-failed` has opened it, and it is not settled yet.
    pub(crate) fn is_open_retry(&self) -> bool {
        self.retried && !self.is_settled()
    }

    /// Takes another verdict, and stays a retry if it is one.
    pub(crate) fn replace(&mut self, new: Self) {
        *self = Self { retried: self.retried, ..new };
    }

    pub fn error(&self) -> Option<&str> {
        self.detail.as_ref()?.error.as_deref()
    }

    pub fn cause(&self) -> Option<&StoredCause> {
        self.detail.as_ref()?.cause.as_ref()
    }

    pub fn text(&self) -> &str {
        self.detail.as_ref().map_or("", |detail| &detail.text)
    }

    /// Whether sending it again could repeat an effect.
    pub fn may_have_had_effect(&self) -> bool {
        matches!(self.verdict, Verdict::Confirmed | Verdict::Unknown)
            || self.detail.as_ref().is_some_and(|detail| detail.effects_possible)
    }

    /// Whether it has run, and no wait for a number of replicas has been met for it.
    pub(crate) fn may_be_unreplicated(&self, wait_replicas: Option<u32>) -> bool {
        matches!(self.verdict, Verdict::Confirmed | Verdict::Unmet)
            && !(wait_replicas > Some(0) && self.durable == Some(true))
    }

    /// Whether it has had its turn, even if it changed nothing because its condition was unmet.
    pub fn may_have_run(&self) -> bool {
        self.verdict == Verdict::Unmet || self.may_have_had_effect()
    }

    pub(crate) fn hidden_troubles(&self) -> Troubles {
        self.detail.as_ref().map(|detail| detail.hides).unwrap_or_default()
    }

    pub fn is_in_doubt(&self) -> bool {
        self.verdict == Verdict::Unknown && !self.skipped
    }

    /// Whether it is in doubt, and no cursor or receipt can show if it has applied.
    pub(crate) fn is_beyond_proof(&self) -> bool {
        self.is_in_doubt() && !matches!(self.cause(), None | Some(StoredCause::Other(_)))
    }

    /// Under a cursor or receipt: whether `--unknown resend` could apply it a second time.
    pub fn is_risky_to_resend(&self) -> bool {
        self.is_beyond_proof() && !self.detail.as_ref().is_some_and(|detail| detail.is_lost)
    }

    /// Whether it was settled, and the server has gone back since.
    pub(crate) fn is_lost(&self) -> bool {
        self.is_in_doubt() && self.cause() == Some(&StoredCause::RolledBack)
    }

    pub(crate) fn id_has_failed(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| detail.id_has_failed)
    }

    /// Whether it was refused because other commands have run under its id, and may have changed data.
    pub fn is_under_a_used_id(&self) -> bool {
        self.error() == Some("IDCONFLICT") && !self.id_has_failed()
    }

    /// Nothing more will be sent for it, and the user has nothing to decide about it.
    pub(crate) fn is_settled(&self) -> bool {
        !self.open && !self.is_in_doubt()
    }
}

fn ok() -> Detail {
    Detail { reply: Some(["OK".into()]), ..Detail::default() }
}

fn detail(op: Operation<'_>, keeps_values: bool) -> Detail {
    let failure = op.failure();
    Detail {
        error: failure.map(|failure| failure.code().to_owned()),
        cause: op.cause().map(StoredCause::from),
        text: op.to_error().map(|error| error.to_string()).unwrap_or_default(),
        effects_possible: matches!(op.verdict(), Verdict::Failed | Verdict::Unmet)
            && op.effects_possible(),
        message: failure.filter(|_| keeps_values).map(|failure| failure.message().into_owned()),
        reply: op.reply().filter(|_| keeps_values).map(|reply| [json::reply(reply)]),
        ..Detail::default()
    }
}

/// Makes unknown the rows that another process may have sent, for the user to decide.
pub(crate) fn mark_unverifiable(rows: &mut [Row], why: &str) {
    for row in rows.iter_mut().filter(|row| !row.is_settled() && !row.is_beyond_proof()) {
        row.replace(Row::unknown(row.attempts, Cause::ReceiptUnverifiable, why));
    }
}

/// The rows of one chunk.
#[derive(Clone, Debug, Default)]
pub struct Rows {
    /// The id of the batch that last carried any of them.
    pub batch: String,
    pub rows: Vec<Row>,
}

impl Rows {
    pub fn all(len: usize, row: Row) -> Self {
        Self { batch: format!("{:016x}", fastrand::u64(..)), rows: vec![row; len] }
    }

    pub(crate) fn unsent(chunk: &Chunk) -> Self {
        Self::all(chunk.lines.len(), Row::unsent())
    }

    pub fn of_report(chunk: &Chunk, report: &Report, keeps_values: bool) -> Self {
        let row = |line: &Line| match (report.get(line.index), line.role) {
            (Some(op), Role::Command) => Row::of_command(op, keeps_values),
            (Some(first), role) => Row::of_bracket(role, first, keeps_values),
            (None, _) => Row::unsent(),
        };
        let mut rows: Vec<_> = chunk.lines.iter().map(row).collect();
        if keeps_values {
            let now = Some(std::time::SystemTime::now());
            rows.iter_mut().filter(|row| !row.duplicate).for_each(|row| row.set_applied(now));
        }
        Self { batch: report.id(), rows }
    }
}
