//! What became of each line, in the form that is reported and journaled.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use verdis::{Cause, Error, Operation, Report, Verdict};

use crate::chunk::{Chunk, Role};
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
    #[serde(default, skip_serializing_if = "is_false")]
    pub open: bool,
    /// It is unknown, and the user has said to leave it so.
    #[serde(default, skip_serializing_if = "is_false")]
    pub skipped: bool,
    /// Under cursors of format 1: it was settled before the job's present sequence began.
    #[serde(default, skip_serializing_if = "is_false")]
    pub retired: bool,
    /// It had failed without effect, and `--retry-failed` has opened it again.
    #[serde(default, skip_serializing_if = "is_false")]
    pub retried: bool,
    /// It has applied, and its receipt has since expired or been evicted.
    #[serde(default, skip_serializing_if = "is_false")]
    pub lapsed: bool,
    #[serde(default, skip_serializing_if = "is_false")]
    pub duplicate: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub durable: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<Box<Detail>>,
    /// The server refused it for its own state, such as LOADING or OOM, and not for a fault of the line.
    #[serde(skip)]
    pub(crate) is_turned_away: bool,
    /// Its receipt, or the lack of one, bears this verdict out, so it holds for every attempt.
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
    #[serde(skip_serializing_if = "is_false")]
    pub is_lost: bool,
    /// Its id's receipt says that it failed without effect, now or with earlier commands.
    #[serde(skip_serializing_if = "is_false")]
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

#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn is_false(flag: &bool) -> bool {
    !flag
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
            lapsed: false,
            is_from_receipt: false,
            is_turned_away: false,
            duplicate: false,
            durable: None,
            detail: detail.map(Box::new),
        }
    }

    /// A line that nothing has tried to send.
    pub fn unsent() -> Self {
        Self::new(Verdict::NotRun, 0, None)
    }

    pub fn unknown(attempts: u32, cause: Cause, text: &str) -> Self {
        Self::new(
            Verdict::Unknown,
            attempts,
            Some(Detail { cause: Some(cause.into()), text: text.to_owned(), ..Detail::default() }),
        )
    }

    /// A line that was settled, and that the server has lost since. That `is_proven` unless the server may
    /// have evicted only its record.
    pub(crate) fn lost(attempts: u32, is_proven: bool) -> Self {
        let text = "the server is behind the journal: it confirmed these lines, and no longer holds its record of them";
        let mut row = Self::unknown(attempts, Cause::RolledBack, text);
        row.detail.get_or_insert_default().is_lost = is_proven;
        row
    }

    pub fn not_sent(error: &Error) -> Self {
        Self::new(
            Verdict::NotRun,
            0,
            Some(Detail {
                cause: Some(error.cause().into()),
                text: error.to_string(),
                ..Detail::default()
            }),
        )
    }

    /// A failed SELECT stays open: the lines after it wait for it.
    pub fn of_select(result: &Result<(), Error>, keeps_values: bool) -> Self {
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
        Self::new(
            Verdict::Failed,
            1,
            Some(Detail {
                error: Some(code.to_owned()),
                text: text.to_owned(),
                ..Detail::default()
            }),
        )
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
        let code = first
            .to_error()
            .and_then(|error| error.code().map(str::to_owned))
            .unwrap_or_else(|| "ERR".to_owned());
        let never_opened = first.cause() == Some(Cause::Denied) || code == "IDCONFLICT";
        let row = match (first.group_verdict(), role) {
            (Some(Verdict::Failed), Role::Multi) if never_opened => Self::failed(&code, own.text()),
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

    pub(crate) fn hidden_troubles(&self) -> Troubles {
        self.detail.as_ref().map(|detail| detail.hides).unwrap_or_default()
    }

    pub fn is_in_doubt(&self) -> bool {
        self.verdict == Verdict::Unknown && !self.skipped
    }

    /// The server's cursor or receipt settles ordinary doubt. This is doubt that it cannot settle.
    pub fn is_beyond_proof(&self) -> bool {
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
    pub fn is_settled(&self) -> bool {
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
        hides: Troubles::default(),
        applied: None,
        is_lost: false,
        id_has_failed: false,
        message: failure.filter(|_| keeps_values).map(|failure| failure.message().into_owned()),
        reply: op.reply().filter(|_| keeps_values).map(|reply| [json::reply(reply)]),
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
        let row = |line: &super::chunk::Line| match (report.get(line.index), line.role) {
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
