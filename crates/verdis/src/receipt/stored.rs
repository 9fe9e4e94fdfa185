//! A receipt as the server holds it.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::answer::{checked_frames, unreadable};
use super::{StoredConditions, is_not_kept};
use crate::resp::{Frames, Reply};
use crate::verdict::{Cause, Error, Failure, Verdict};

/// What a receipt says about its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReceiptState {
    /// The commands ran. Their replies say how each fared.
    Applied,
    /// Every command failed and nothing changed, so a corrected operation may supersede it.
    Failed,
    /// The id is blocked until the receipt expires. It had no receipt when it was voided, which
    /// does not prove that it never ran: an earlier one may have expired.
    Voided,
    /// The commands started, and the script ended before it stored their replies.
    Interrupted,
}

impl ReceiptState {
    /// The name used in JSON: `applied`, `failed`, `voided` or `interrupted`.
    #[must_use]
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Applied => "applied",
            Self::Failed => "failed",
            Self::Voided => "voided",
            Self::Interrupted => "interrupted",
        }
    }
}

/// The server's record of one operation id: whether it applied, and with what replies.
///
/// Get one from [`Client::receipt`](crate::Client::receipt), or from a transaction that had
/// [already committed](crate::Outcome::AlreadyCommitted).
#[derive(Clone)]
pub struct Receipt {
    state: ReceiptState,
    /// Of the commands. A transaction has none.
    pub(crate) fingerprint: Option<String>,
    written: Option<SystemTime>,
    expires_in: Option<Duration>,
    replies: Vec<u8>,
    conditions: StoredConditions,
}

impl Receipt {
    /// `None` for a marker that only fences an abandoned transaction and leaves the id free.
    pub(crate) fn parse(text: &[u8], expires_in: Option<Duration>) -> Result<Option<Self>, Error> {
        let end = memchr::memchr(b'\n', text).ok_or_else(unreadable)?;
        let head = String::from_utf8_lossy(&text[..end]);
        let replies = &text[end + 1..];
        let ["v1", state, fingerprint, _caller, time, _retired] =
            head.split(' ').collect::<Vec<_>>()[..]
        else {
            return Err(unreadable());
        };
        let state = match state {
            "done" => ReceiptState::Applied,
            "failed" => ReceiptState::Failed,
            "void" => ReceiptState::Voided,
            "started" => ReceiptState::Interrupted,
            "open" => return Ok(None),
            _ => return Err(unreadable()),
        };
        checked_frames(replies).ok_or_else(unreadable)?;
        let millis = time.parse().ok().filter(|&millis| millis > 0);
        let written = millis
            .and_then(|millis| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis)));
        Ok(Some(Self {
            state,
            fingerprint: (fingerprint != "-").then(|| fingerprint.to_owned()),
            written,
            expires_in,
            replies: replies.to_vec(),
            conditions: StoredConditions::parse(replies),
        }))
    }

    pub(crate) fn of_replies(replies: Frames<'_>, conditions: StoredConditions) -> Self {
        let replies = replies.flat_map(Reply::raw).copied().collect();
        Self {
            state: ReceiptState::Applied,
            fingerprint: None,
            written: None,
            expires_in: None,
            replies,
            conditions,
        }
    }

    /// Whether the operation applied, failed or was voided.
    #[must_use]
    pub fn state(&self) -> ReceiptState {
        self.state
    }

    /// When it was written, by the server's clock. `None` if that is not known.
    #[must_use]
    pub fn written_at(&self) -> Option<SystemTime> {
        self.written
    }

    /// How long it had left when it was read. `None` if that is not known.
    #[must_use]
    pub fn expires_in(&self) -> Option<Duration> {
        self.expires_in
    }

    /// One item per command, errors included. `None` stands for a reply that was not kept, and for
    /// a command that did not run because its group was refused.
    pub fn replies(&self) -> impl Iterator<Item = Option<Reply<'_>>> {
        Frames::new(&self.replies)
            .map(|reply| (!is_not_kept(reply) && reply.raw() != b"_\r\n").then_some(reply))
    }

    /// The verdict that each command got when it ran.
    ///
    /// `None` if it ran without an error, and only the command itself could tell `Confirmed` from
    /// `Unmet`. That happens with a [`Condition`](crate::Condition) of your own, for example.
    pub fn verdicts(&self) -> impl Iterator<Item = Option<Verdict>> {
        Frames::new(&self.replies).enumerate().map(|(index, reply)| match reply.raw() {
            [b'-' | b'!', ..] => Some(Verdict::Failed),
            [b'_', ..] => Some(Verdict::NotRun),
            _ => self.conditions.judge(index, Some(reply).filter(|reply| !is_not_kept(*reply))),
        })
    }

    /// `Ok` if the commands ran, and none of them failed or is known to be unmet.
    ///
    /// # Errors
    /// For the first command that failed, or else the first that was unmet, with its index and
    /// verdict. The commands around it may have applied.
    pub fn to_result(&self) -> Result<(), Error> {
        let mut replies = Frames::new(&self.replies).enumerate();
        if let Some((index, line)) =
            replies.find_map(|(index, reply)| Some((index, reply.as_error()?)))
        {
            let code = Failure::known_code(line);
            let error =
                Error::new(Cause::Failed, format_args!("command {index} failed with {code}"));
            return Err(error
                .with_code(code)
                .with_server_message(line)
                .at(index)
                .with_verdict(Verdict::Failed));
        }
        let (cause, verdict) = match self.state {
            ReceiptState::Voided => (Cause::Voided, Verdict::NotRun),
            ReceiptState::Interrupted => (Cause::ReplyNotKept, Verdict::Unknown),
            _ => match self.verdicts().position(|verdict| verdict == Some(Verdict::Unmet)) {
                Some(index) => {
                    return Err(Error::from(Cause::Unmet).at(index).with_verdict(Verdict::Unmet));
                }
                None => return Ok(()),
            },
        };
        Err(Error::from(cause).with_verdict(verdict))
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("state", &self.state)
            .field("expires_in", &self.expires_in)
            .finish_non_exhaustive()
    }
}
