//! What `session.lua` answers.

use super::key::Expiry;
use crate::resp::{Frames, Reply};
use crate::verdict::Failure;

pub(super) enum SessionAnswer<'a> {
    Opened {
        is_gated: bool,
        run_id: Option<&'a [u8]>,
        expiry: Option<Expiry>,
    },
    /// The call has applied, just now or earlier, and these are its replies.
    Applied {
        replies: Frames<'a>,
        is_earlier: bool,
    },
    /// A fence has taken the call's number.
    Void,
    /// The server is at this position, which is short of the call, so it changed nothing.
    Gap(u64),
    Gone(Option<ServerRun<'a>>),
    /// A look found that the call has not applied so far.
    Absent,
    /// A check found that the server has the call.
    Kept,
    /// This copy changed nothing, for the reason in this error line.
    Refused(&'a [u8]),
    /// It may have applied, and there are no replies to show for it.
    Obscure,
}

/// A server that has copied no data from another, and cannot have evicted a key.
#[derive(Clone, Copy)]
pub(super) struct ServerRun<'a> {
    pub(super) run_id: &'a [u8],
    pub(super) uptime_seconds: u64,
    pub(super) started_empty: bool,
}

impl<'a> SessionAnswer<'a> {
    pub(super) fn parse(reply: Reply<'a>) -> Self {
        if let Some(line) = reply.as_error() {
            let is_early = Failure::of_own_step(line).precedes_execution();
            return if is_early { Self::Refused(line) } else { Self::Obscure };
        }
        let mut parts = reply.elements();
        match parts.next().and_then(Reply::as_bytes).unwrap_or_default() {
            status @ (b"ran" | b"found") => {
                Self::Applied { replies: parts, is_earlier: status == b"found" }
            }
            b"opened" => Self::Opened {
                is_gated: parts.next().and_then(Reply::as_int) == Some(1),
                run_id: parts.next().and_then(Reply::as_bytes),
                expiry: match parts.next().and_then(Reply::as_bytes) {
                    Some(b"fields") => Some(Expiry::Fields),
                    Some(b"index") => Some(Expiry::Index),
                    _ => None,
                },
            },
            b"void" => Self::Void,
            b"absent" => Self::Absent,
            b"kept" => Self::Kept,
            b"gone" => Self::Gone(ServerRun::parse(parts)),
            b"gap" => parts
                .next()
                .and_then(|text| text.as_str()?.parse::<u64>().ok())
                .filter(|&position| position < u64::MAX)
                .map_or(Self::Obscure, Self::Gap),
            b"refused" => {
                parts.next().and_then(Reply::as_bytes).map_or(Self::Obscure, Self::Refused)
            }
            _ => Self::Obscure,
        }
    }
}

impl<'a> ServerRun<'a> {
    fn parse(mut parts: Frames<'a>) -> Option<Self> {
        let run_id = parts.next()?.as_bytes()?;
        let uptime_seconds = parts.next()?.as_int()?.try_into().ok()?;
        Some(Self { run_id, uptime_seconds, started_empty: parts.next()?.as_int()? == 1 })
    }
}
