//! Reads the server's replies about a stream and its groups. No I/O.

use crate::connection::Delivery;
use crate::resp::Reply;
use crate::streams::entry::{StreamId, StreamInfo};
use crate::verdict::{Cause, Error};

pub(super) const NO_KEY: &[u8] = b"ERR no such key";

/// A line of XINFO GROUPS.
pub(super) struct GroupInfo {
    pub(super) name: Vec<u8>,
    pub(super) position: StreamId,
    pub(super) entries_read: Option<u64>,
    pub(super) pending: u64,
    pub(super) lag: Option<u64>,
}

pub(super) fn checked<'a>(step: &str, reply: Option<Reply<'a>>) -> Result<Reply<'a>, Error> {
    let reply = reply.ok_or_else(|| Error::unexpected(step))?;
    reply.as_error().map_or(Ok(reply), |line| Err(refusal(step, line)))
}

fn refusal(step: &str, line: &[u8]) -> Error {
    if line == NO_KEY || line.starts_with(b"NOGROUP") {
        vanished()
    } else if line.starts_with(b"WRONGTYPE") {
        Error::invalid("the key is not a stream (WRONGTYPE)").with_code("WRONGTYPE")
    } else {
        Error::refused(step, line)
    }
}

pub(super) fn vanished() -> Error {
    Error::new(
        Cause::Gap,
        "the stream or its group is gone, and with it any entry that was pending or waiting; it was deleted, or the server has lost its data",
    )
}

pub(super) fn number_in(reply: Option<Reply<'_>>) -> Option<u64> {
    u64::try_from(reply?.as_int()?).ok()
}

pub(super) fn stream_info(reply: Option<Reply<'_>>) -> Result<StreamInfo, Error> {
    StreamInfo::parse(checked("XINFO STREAM", reply)?)
}

pub(super) fn group_infos(reply: Option<Reply<'_>>) -> Result<Vec<GroupInfo>, Error> {
    let parse = |group: Reply<'_>| {
        Some(GroupInfo {
            name: group.field("name")?.as_bytes()?.to_vec(),
            position: StreamId::in_reply(group.field("last-delivered-id"))?,
            entries_read: number_in(group.field("entries-read")),
            pending: number_in(group.field("pending"))?,
            lag: number_in(group.field("lag")),
        })
    };
    let groups = checked("XINFO GROUPS", reply)?.elements().map(parse);
    groups.collect::<Option<_>>().ok_or_else(|| Error::unexpected("XINFO GROUPS"))
}

pub(super) fn script_reply(delivery: &Delivery) -> Result<Reply<'_>, Error> {
    let reply = delivery.replies().next().ok_or_else(|| Error::unexpected("the group's script"))?;
    if reply.is_array() {
        return Ok(reply);
    }
    // Some servers hand `pcall` only the text of an error.
    Err(refusal("the group's script", reply.as_error().or(reply.as_bytes()).unwrap_or_default()))
}
