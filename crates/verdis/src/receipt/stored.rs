//! A receipt as the server holds it.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::answer::{checked_frames, unreadable};
use super::is_not_kept;
use crate::resp::{Frames, Reply};
use crate::verdict::Error;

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

/// The server's record of one operation id.
#[derive(Clone)]
pub struct Receipt {
    state: ReceiptState,
    written: Option<SystemTime>,
    expires_in: Option<Duration>,
    replies: Vec<u8>,
}

impl Receipt {
    /// `None` for a marker that only fences an abandoned transaction and leaves the id free.
    pub(super) fn parse(text: &[u8], expires_in: Option<Duration>) -> Result<Option<Self>, Error> {
        let end = memchr::memchr(b'\n', text).ok_or_else(unreadable)?;
        let head = String::from_utf8_lossy(&text[..end]);
        let replies = &text[end + 1..];
        let ["v1", state, _fingerprint, _caller, time, _retired] =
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
        Ok(Some(Self { state, written, expires_in, replies: replies.to_vec() }))
    }

    pub(crate) fn of_replies(replies: Frames<'_>) -> Self {
        let replies = replies.flat_map(Reply::raw).copied().collect();
        Self { state: ReceiptState::Applied, written: None, expires_in: None, replies }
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
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("state", &self.state)
            .field("expires_in", &self.expires_in)
            .finish_non_exhaustive()
    }
}
