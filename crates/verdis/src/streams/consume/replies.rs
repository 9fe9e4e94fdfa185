//! Reads the server's replies about a stream and its groups. No I/O.

use super::group::Standing;
use super::losses::Extent;
use crate::connection::Delivery;
use crate::resp::Reply;
use crate::streams::entry::StreamId;
use crate::streams::entry::stream_info::Counters;
use crate::verdict::{Cause, Error};

pub(super) const NO_KEY: &[u8] = b"ERR no such key";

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

pub(super) fn id_in(reply: Option<Reply<'_>>) -> Option<StreamId> {
    StreamId::parse(reply?.as_bytes()?)
}

pub(super) fn number_in(reply: Option<Reply<'_>>) -> Option<u64> {
    u64::try_from(reply?.as_int()?).ok()
}

pub(super) fn extent(reply: Option<Reply<'_>>) -> Result<Extent, Error> {
    let info = checked("XINFO STREAM", reply)?;
    let parse = || {
        let counters =
            number_in(info.field("entries-added")).zip(id_in(info.field("max-deleted-entry-id")));
        Some(Extent {
            length: number_in(info.field("length"))?,
            first: id_in(info.field("first-entry")?.elements().next()),
            last_generated: id_in(info.field("last-generated-id"))?,
            counters: counters.map(|(added, max_deleted)| Counters { added, max_deleted }),
        })
    };
    parse().ok_or_else(|| Error::unexpected("XINFO STREAM"))
}

pub(super) fn standings(reply: Option<Reply<'_>>) -> Result<Vec<Standing>, Error> {
    let parse = |group: Reply<'_>| {
        Some(Standing {
            name: group.field("name")?.as_bytes()?.to_vec(),
            position: id_in(group.field("last-delivered-id"))?,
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
