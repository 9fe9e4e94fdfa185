//! Makes a reply that came through the script look as it does outside.
//!
//! Lua cannot hold all of RESP3: a nil ends an array, and maps lose their order. So commands answer the
//! script in RESP2, and the few whose replies differ in RESP3 are converted here.

use super::{Item, Rules, multi, short_cut};
use crate::resp::{Arguments, Frames, Reply, encode_header, uppercase};

/// Stands for the reply of a command that ran.
pub(crate) const NOT_KEPT: &[u8] =
    b"-UNKNOWN it ran, but its reply was too large or too long a number to keep\r\n";
/// Stands for the reply of a command that ran in a MULTI, where nothing can keep it.
pub(super) const REPLY_LOST: &[u8] =
    b"-UNKNOWN it ran once, but its reply was lost, so it may have failed\r\n";
const LARGE_BYTES: usize = 4 << 20;
/// Lua holds numbers as doubles.
const EXACT: i64 = 1 << 53;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Same,
    Map,
    /// A list of maps.
    Maps,
    Set,
    /// Every string in it is a double.
    Doubles,
    /// A member and its score.
    Scored,
    /// A flat list that RESP3 gives as pairs, and the shape of a pair.
    Pairs,
    ScoredPairs,
    /// A key, and a list of members with their scores.
    KeyAndScored,
    /// A list of streams with their entries, which RESP3 gives as a map.
    Streams,
}

fn shape(command: &Arguments<'_>) -> Shape {
    let has = |option: &str, from| {
        command.clone().skip(from).any(|word| word.eq_ignore_ascii_case(option.as_bytes()))
    };
    match uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]) {
        b"HGETALL" | b"LCS" => Shape::Map,
        b"XINFO" if command.get(1).is_some_and(|what| what.eq_ignore_ascii_case(b"STREAM")) => {
            Shape::Map
        }
        b"XINFO" => Shape::Maps,
        b"SMEMBERS" | b"SINTER" | b"SUNION" | b"SDIFF" | b"SPOP" => Shape::Set,
        b"ZSCORE" | b"ZMSCORE" | b"ZINCRBY" | b"ZADD" | b"ZRANK" | b"ZREVRANK" | b"GEOPOS"
        | b"INCREX" => Shape::Doubles,
        b"HRANDFIELD" if command.len() == 4 => Shape::Pairs,
        b"ZPOPMIN" | b"ZPOPMAX" if command.len() == 2 => Shape::Scored,
        b"ZPOPMIN" | b"ZPOPMAX" => Shape::ScoredPairs,
        b"ZRANDMEMBER" if command.len() == 4 => Shape::ScoredPairs,
        b"ZRANGE" | b"ZREVRANGE" | b"ZRANGEBYSCORE" | b"ZREVRANGEBYSCORE"
            if has("WITHSCORES", 4) =>
        {
            Shape::ScoredPairs
        }
        b"ZUNION" | b"ZINTER" | b"ZDIFF" => {
            let keys = command
                .get(1)
                .and_then(crate::resp::integer)
                .and_then(|keys| usize::try_from(keys).ok());
            if has("WITHSCORES", keys.unwrap_or(0).saturating_add(2)) {
                Shape::ScoredPairs
            } else {
                Shape::Same
            }
        }
        b"ZMPOP" => Shape::KeyAndScored,
        b"XREAD" | b"XREADGROUP" => Shape::Streams,
        _ => Shape::Same,
    }
}

/// Whether its shape in RESP3 is not known here, so that the script must ask for that protocol. In such a
/// reply a map's keys can come in another order, and nils are lost from a map and from the end of a list.
pub(super) fn needs_resp3(command: &Arguments<'_>, rules: &Rules) -> bool {
    let mut buffer = [0; 48];
    let name = uppercase(command.get(0).unwrap_or_default(), &mut buffer);
    matches!(name, b"LOLWUT" | b"MEMORY" | b"INFO" | b"COMMAND" | b"GEOSEARCH")
        || (name == b"XINFO" && command.len() != 3)
        || name.starts_with(b"GEORADIUS")
        || name.starts_with(b"AR")
        || name.contains(&b'.')
        || (name.starts_with(b"V")
            && rules.table().is_none_or(|table| table.traits(command).is_some()))
}

/// Whether RESP2 gives this command's nil as a nil array.
fn has_nil_array(command: &Arguments<'_>) -> bool {
    match uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]) {
        b"LPOP" | b"RPOP" => command.len() > 2,
        b"ZRANK" | b"ZREVRANK" => command.len() > 3,
        name => matches!(
            name,
            b"LMPOP" | b"ZMPOP" | b"XREAD" | b"XREADGROUP" | b"XRANGE" | b"XREVRANGE" | b"GEOPOS"
        ),
    }
}

/// What the script marked, as `[mark, text or nil]`.
fn marked<'a>(reply: Reply<'a>, mark: &str) -> Option<Option<&'a [u8]>> {
    let mut parts = reply.elements();
    parts.next().filter(|first| first.is_status(mark))?;
    Some(parts.next().and_then(Reply::as_bytes))
}

/// The replies that `item` would have got outside the script. They are in `out`, unless that would only
/// be one more copy of a large string.
#[inline]
pub(super) fn restored<'a, 'b: 'a, T>(
    item: &Item<T>,
    replies: &mut Frames<'b>,
    is_resp3: bool,
    out: &'a mut Vec<u8>,
) -> &'a [u8] {
    out.clear();
    if replies.remaining_bytes() > LARGE_BYTES {
        let own = replies.clone().take(item.block.unwrap_or(1));
        let bytes: usize = own.map(|reply| reply.raw().len()).sum();
        let is_string = replies.clone().next().is_some_and(|reply| reply.raw().starts_with(b"$"));
        if bytes > LARGE_BYTES && is_string && item.block.is_none() {
            return replies.next().map_or(NOT_KEPT, Reply::raw);
        }
        // The caller's buffer takes one more copy. An error for one caller is better than an abort for all.
        if bytes > LARGE_BYTES && Vec::<u8>::new().try_reserve_exact(bytes * 2).is_err() {
            replies.by_ref().take(item.block.unwrap_or(1)).for_each(drop);
            restore_item(item, &mut Frames::new(&[]), is_resp3, out);
            return out;
        }
        out.reserve(bytes + 1024);
    }
    restore_item(item, replies, is_resp3, out);
    out
}

/// Appends the replies that `item` would have got outside the script.
pub(super) fn restore_item<'a, T>(
    item: &Item<T>,
    replies: &mut (impl Iterator<Item = Reply<'a>> + Clone),
    is_resp3: bool,
    out: &mut Vec<u8>,
) {
    if let Some(commands) = item.block {
        let refusal = |reply| marked(reply, "verdis-refused");
        if commands > 0 && replies.clone().next().and_then(refusal).is_some() {
            queued(0, out);
            for reply in replies.take(commands) {
                match refusal(reply).flatten() {
                    Some(line) => error(line, out),
                    None => out.extend_from_slice(b"+QUEUED\r\n"),
                }
            }
            return out.extend_from_slice(ABORTED);
        }
        queued(commands, out);
        encode_header(out, b'*', commands);
    }
    for command in item.commands() {
        match replies.next() {
            Some(reply) => restore(reply, &command, is_resp3, out),
            None if multi::is_large_set(&command) => out.extend_from_slice(b"+OK\r\n"),
            None => out.extend_from_slice(REPLY_LOST),
        }
    }
}

/// Appends the reply that `command` would have got outside the script.
#[inline]
fn restore(reply: Reply<'_>, command: &Arguments<'_>, is_resp3: bool, out: &mut Vec<u8>) {
    match reply.raw().first() {
        _ if short_cut::restore(reply, command, out) => {}
        Some(b':' | b'+' | b'-') => out.extend_from_slice(reply.raw()),
        _ => restore_value(reply, command, is_resp3, out),
    }
}

fn restore_value(reply: Reply<'_>, command: &Arguments<'_>, is_resp3: bool, out: &mut Vec<u8>) {
    let is_rounded = |element: Reply<'_>| {
        element.as_int().is_some_and(|number| !(1 - EXACT..EXACT).contains(&number))
    };
    if let Some(text) = marked(reply, "verdis") {
        out.extend_from_slice(text.unwrap_or(NOT_KEPT));
    } else if reply.elements().any(is_rounded) {
        out.extend_from_slice(NOT_KEPT);
    } else if is_resp3 {
        convert(reply, shape(command), out);
    } else if !has_nil_array(command) {
        out.extend_from_slice(reply.raw());
    } else if reply.is_nil() {
        out.extend_from_slice(b"*-1\r\n");
    } else {
        encode_header(out, b'*', reply.elements().count());
        let frames = reply
            .elements()
            .map(|element| if element.is_nil() { b"*-1\r\n" } else { element.raw() });
        frames.for_each(|frame| out.extend_from_slice(frame));
    }
}

fn convert(reply: Reply<'_>, shape: Shape, out: &mut Vec<u8>) {
    if let (Shape::Doubles, Some(digits)) = (shape, reply.as_bytes()) {
        return out.extend_from_slice(&[b",", digits, b"\r\n"].concat());
    }
    if shape == Shape::Same || !reply.is_array() {
        return out.extend_from_slice(reply.raw());
    }
    let len = reply.elements().count();
    let (kind, len) = match shape {
        Shape::Map => (b'%', len / 2),
        Shape::Streams => (b'%', len),
        Shape::Set => (b'~', len),
        Shape::Pairs | Shape::ScoredPairs => (b'*', len / 2),
        _ => (b'*', len),
    };
    encode_header(out, kind, len);
    for (index, element) in reply.elements().enumerate() {
        match (shape, index % 2) {
            (Shape::Pairs | Shape::ScoredPairs, 0) => {
                out.extend_from_slice(&[b"*2\r\n", element.raw()].concat())
            }
            (Shape::Doubles, _) | (Shape::Scored | Shape::ScoredPairs, 1) => {
                convert(element, Shape::Doubles, out)
            }
            (Shape::KeyAndScored, 1) => {
                encode_header(out, b'*', element.elements().count());
                element.elements().for_each(|pair| convert(pair, Shape::Scored, out));
            }
            (Shape::Maps, _) => convert(element, Shape::Map, out),
            (Shape::Streams, _) => {
                element.elements().for_each(|part| out.extend_from_slice(part.raw()))
            }
            _ => out.extend_from_slice(element.raw()),
        }
    }
}

pub(super) fn streams_as_map(reply: Reply<'_>, out: &mut Vec<u8>) {
    convert(reply, Shape::Streams, out);
}

/// What a user's script has returned, given its place in a call's replies. `None` if that was not kept.
pub(super) fn script_result(reply: Reply<'_>) -> Option<&[u8]> {
    marked(reply, "verdis").unwrap_or(Some(reply.raw()))
}

/// The replies to MULTI and to `commands` queued commands.
pub(super) fn queued(commands: usize, out: &mut Vec<u8>) {
    out.extend_from_slice(b"+OK\r\n");
    (0..commands).for_each(|_| out.extend_from_slice(b"+QUEUED\r\n"));
}

pub(crate) fn error(line: &[u8], out: &mut Vec<u8>) {
    out.push(b'-');
    out.extend(line.iter().map(|&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte }));
    out.extend_from_slice(b"\r\n");
}

pub(crate) const ABORTED: &[u8] =
    b"-EXECABORT Transaction discarded because of previous errors.\r\n";
/// What stands before the reason, if the server refuses EXEC itself.
pub(super) const DISCARDED_BECAUSE: &[u8] = b"EXECABORT Transaction discarded because of: ";

/// The replies to a block of `commands` whose WATCH was broken.
pub(super) fn conflict(commands: usize, is_resp3: bool) -> Vec<u8> {
    let mut out = Vec::new();
    queued(commands, &mut out);
    out.extend_from_slice(if is_resp3 { b"_\r\n" } else { b"*-1\r\n" });
    out
}

/// The replies to a command, or to a block of that many, that the server turns away with `line`.
pub(super) fn refused(block: Option<usize>, line: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    if block.is_some() {
        queued(0, &mut out);
    }
    (0..block.unwrap_or(1)).for_each(|_| error(line, &mut out));
    if block.is_some() {
        out.extend_from_slice(ABORTED);
    }
    out
}
