//! What `session.lua` answers.

use super::call::Expiry;
use super::key::CallId;
use crate::resp::{Frames, Reply};
use crate::verdict::Failure;

#[derive(Clone)]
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
    /// A lone script has run and written nothing. The server refused its record with `line`.
    Unrecorded {
        line: &'a [u8],
        replies: Frames<'a>,
    },
    /// What the short cut gives for a lone command. From any other call it means nothing.
    Bare(Reply<'a>),
    /// The short cut ran nothing, and leaves the call to the full script.
    Unusual,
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
    /// For an answer that is [`Gone`](Self::Gone).
    pub(super) fn rules_out_eviction(reply: Reply<'_>) -> bool {
        reply.elements().nth(4).and_then(Reply::as_int) == Some(1)
    }

    pub(super) fn parse(reply: Reply<'a>) -> Self {
        if let Some(line) = reply.as_error() {
            let is_early = Failure::of_own_step(line).precedes_execution() || is_killed(line);
            return if is_early { Self::Refused(line) } else { Self::Obscure };
        }
        if !reply.is_aggregate() || reply.is_nil() {
            return Self::Bare(reply);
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
            b"unrecorded" => match parts.next().and_then(Reply::as_bytes) {
                Some(line) => Self::Unrecorded { line, replies: parts },
                None => Self::Obscure,
            },
            b"unusual" => Self::Unusual,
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

    /// What it means as the answer to `call`.
    pub(super) fn for_call(self, call: CallId) -> Self {
        match self {
            Self::Bare(reply) if call.is_short => {
                Self::Applied { replies: Frames::new(reply.raw()), is_earlier: false }
            }
            answer => answer,
        }
    }

    /// Whether this copy of a call has changed nothing.
    pub(super) fn did_nothing(&self) -> bool {
        matches!(
            self,
            Self::Gap(_) | Self::Gone(_) | Self::Absent | Self::Unusual | Self::Refused(_)
        )
    }
}

/// SCRIPT KILL stops only a script that has not written.
pub(super) fn is_killed(line: &[u8]) -> bool {
    memchr::memmem::find(line, b"Script killed by user").is_some()
}

impl<'a> ServerRun<'a> {
    fn parse(mut parts: Frames<'a>) -> Option<Self> {
        let run_id = parts.next()?.as_bytes()?;
        let uptime_seconds = parts.next()?.as_int()?.try_into().ok()?;
        Some(Self { run_id, uptime_seconds, started_empty: parts.next()?.as_int()? == 1 })
    }
}
