//! Reads what the receipt script answered.

use super::StoredConditions;
use crate::resp::{Frames, Reply, Scanner};
use crate::verdict::{Cause, Error, Failure};

#[derive(Debug)]
pub(crate) enum ReceiptAnswer<'a> {
    /// The commands ran just now.
    Ran(Frames<'a>),
    /// They ran earlier, for `attempt` of `call`.
    Found {
        replies: Frames<'a>,
        conditions: StoredConditions,
        call: &'a str,
        attempt: u32,
    },
    /// The id belongs to other commands.
    Mismatch,
    Void,
    Absent,
    /// This copy changed nothing, for the reason in this error line.
    Refused(&'a [u8]),
    /// This copy changed nothing, and the lack of a receipt proves nothing about other copies.
    Unproven(Cause),
    /// This copy changed nothing, because the receipt cannot be read.
    Unreadable(Error),
    /// The cursor does not name the predecessor.
    Gap,
    /// Something may have run, but its replies are gone.
    Obscure(Error),
}

impl<'a> ReceiptAnswer<'a> {
    pub(crate) fn parse(reply: Reply<'a>) -> Self {
        Self::try_parse(reply)
            .unwrap_or_else(|| Self::Obscure(Error::unexpected("the receipt script")))
    }

    /// The answers for the units of a call. An answer to the call as a whole stands for each.
    pub(crate) fn of_each_unit(reply: Reply<'a>) -> impl Iterator<Item = Self> {
        let mut parts = reply.elements();
        let is_many = parts.next().and_then(Reply::as_bytes) == Some(b"many");
        std::iter::repeat_with(move || {
            Self::parse(parts.next().filter(|_| is_many).unwrap_or(reply))
        })
    }

    fn try_parse(reply: Reply<'a>) -> Option<Self> {
        if let Some(line) = reply.as_error() {
            return Some(match Failure::of_own_step(line) {
                failure if failure.precedes_execution() => Self::Refused(line),
                failure => Self::Obscure(Error::new(
                    Cause::Failed,
                    format_args!("the receipt script broke off: {failure}"),
                )),
            });
        }
        if let Some(replies) = reply.raw().starts_with(b"$").then(|| reply.as_bytes()).flatten() {
            return checked_frames(replies).map(Self::Ran);
        }
        let mut parts = reply.elements().filter_map(Reply::as_bytes);
        Some(match parts.next()? {
            b"ran" => Self::Ran(checked_frames(parts.next()?)?),
            b"found" => {
                let stored = parts.next()?;
                let (replies, conditions) =
                    (checked_frames(stored)?, StoredConditions::parse(stored));
                let (call, attempt) = str::from_utf8(parts.next()?).ok()?.split_once('.')?;
                Self::Found { replies, conditions, call, attempt: attempt.parse().ok()? }
            }
            b"mismatch" => Self::Mismatch,
            b"void" => Self::Void,
            b"absent" => Self::Absent,
            b"gap" => Self::Gap,
            b"refused" => Self::Refused(parts.next()?),
            b"unproven" => Self::Unproven(match parts.next()? {
                b"expired" => Cause::ReceiptExpired,
                b"evicted" => Cause::ReceiptEvicted,
                _ => Cause::ReceiptUnverifiable,
            }),
            b"unreadable" => Self::Unreadable(unreadable()),
            b"released" => Self::Obscure(Cause::ReplyNotKept.into()),
            b"interrupted" => Self::Obscure(Error::new(
                Cause::ReplyNotKept,
                "an earlier attempt started and left no replies",
            )),
            _ => return None,
        })
    }
}

pub(super) fn unreadable() -> Error {
    Error::new(
        Cause::Unsupported,
        "the receipt is not in format version 1; a newer Verdis or another program wrote it",
    )
}

/// Stored replies are data that anyone could have written, so they pass the scanner first.
pub(super) fn checked_frames(bytes: &[u8]) -> Option<Frames<'_>> {
    let mut scanner = Scanner::new(usize::MAX);
    let mut rest = bytes;
    while !rest.is_empty() {
        rest = &rest[scanner.scan(rest).ok()??.len..];
    }
    Some(Frames::new(bytes))
}

/// The script speaks RESP2, which leaves RESP3's types free to serve as marks.
pub(crate) fn is_not_kept(reply: Reply<'_>) -> bool {
    reply.raw() == b"#f\r\n"
}

/// Whether this stands for a command of a group that was refused as a whole.
pub(crate) fn is_not_run(reply: Reply<'_>) -> bool {
    matches!(reply.raw(), [b'_' | b'!', ..])
}
