//! Makes one reply of several nodes' replies, and one SCAN of each master's. No I/O.

use std::collections::HashSet;

use bytes::Bytes;

use crate::connection::Request;
use crate::resp::{Arguments, Reply, encode_header, encode_string};
use crate::session::write_error;
use crate::topology::{Merge, Routes};
use crate::verdict::{SessionError, State};

/// A cursor holds one of this many marks for the slot map that it was made under.
const MARKS: u64 = 4093;

/// `replies` has one of each node, and is not empty.
pub(super) fn merged(merge: Merge, replies: &[Bytes]) -> Bytes {
    let (errors, values): (Vec<_>, Vec<_>) =
        replies.iter().map(|reply| Reply::new(reply)).partition(|one| one.as_error().is_some());
    let (Some(&first), false) = (values.first(), matches!(merge, Merge::First | Merge::Setting))
    else {
        return replies[0].clone();
    };
    let mut out = Vec::new();
    let mut lines = errors.iter().filter_map(|error| error.as_error());
    let error = match merge {
        Merge::Kill => None,
        Merge::Cache | Merge::Exists => lines.find(|line| State::of(line).is_none()),
        _ => lines.next(),
    };
    match (merge, error) {
        (Merge::Change, Some(line)) => {
            let start = SessionError::Unknown.opening().as_bytes();
            write_error(&[start, b": only some masters took it: ", line].concat(), &mut out);
        }
        (_, Some(line)) => write_error(line, &mut out),
        (Merge::Sum | Merge::Counts, _) => combine(&values, i64::saturating_add, &mut out),
        (Merge::Least | Merge::Exists, _) => combine(&values, i64::min, &mut out),
        (Merge::Union, _) => {
            let mut seen = HashSet::new();
            let all = values.iter().flat_map(|value| value.elements()).map(Reply::raw);
            let all: Vec<_> = all.filter(|element| seen.insert(*element)).collect();
            encode_header(&mut out, b'*', all.len());
            all.into_iter().for_each(|element| out.extend_from_slice(element));
        }
        (Merge::Random, _) => {
            let keys: Vec<_> = values.into_iter().filter(|value| !value.is_nil()).collect();
            out.extend_from_slice(fastrand::choice(keys).unwrap_or(first).raw());
        }
        _ => out.extend_from_slice(first.raw()),
    }
    out.into()
}

/// Appends the first value, with each of its numbers combined with those at that place in the others.
fn combine(values: &[Reply<'_>], both: fn(i64, i64) -> i64, out: &mut Vec<u8>) {
    let write = |column: &[Reply<'_>], out: &mut Vec<u8>| match column
        .iter()
        .filter_map(|value| value.as_int())
        .reduce(both)
    {
        Some(number) => out.extend_from_slice(format!(":{number}\r\n").as_bytes()),
        None => out.extend_from_slice(column[0].raw()),
    };
    let Some(start) = values[0].elements().next() else { return write(values, out) };
    out.extend_from_slice(&values[0].raw()[..start.offset_in(values[0].raw())]);
    let mut rows: Vec<_> = values.iter().map(|value| value.elements()).collect();
    for _ in values[0].elements() {
        write(&rows.iter_mut().filter_map(Iterator::next).collect::<Vec<_>>(), out);
    }
}

/// One step of a SCAN. The client's cursor holds a master, that master's cursor, and a mark of the slot map.
pub(super) struct Page {
    pub(super) master: usize,
    masters: u64,
    mark: u64,
}

impl Page {
    /// With the command for its master. `None` for a cursor that the server should refuse.
    pub(super) fn of(command: &Arguments<'_>, routes: &Routes) -> Option<(Self, Vec<u8>)> {
        let given: u64 = str::from_utf8(command.get(1)?).ok()?.parse().ok()?;
        let (masters, mark) = (routes.masters().len() as u64, routes.digest() % MARKS);
        // Under another map, keys may have moved to a master that is done. So it starts again.
        let given = if given / masters % MARKS == mark { given } else { 0 };
        let (master, cursor) = ((given % masters) as usize, (given / masters / MARKS).to_string());
        let words = command.clone().enumerate();
        let words = words.map(|(place, word)| if place == 1 { cursor.as_bytes() } else { word });
        Some((Self { master, masters, mark }, Request::of(words).wire))
    }

    pub(super) fn reply(&self, reply: Bytes) -> Bytes {
        let mut parts = Reply::new(&reply).elements();
        let cursor = parts.next().and_then(Reply::as_str).and_then(|text| text.parse::<u64>().ok());
        let (Some(cursor), Some(keys)) = (cursor, parts.next()) else { return reply };
        let master = self.master as u64 + u64::from(cursor == 0);
        let whole = (u128::from(cursor) * u128::from(MARKS) + u128::from(self.mark))
            * u128::from(self.masters)
            + u128::from(master);
        let Ok(whole) = u64::try_from(if master == self.masters { 0 } else { whole }) else {
            return Bytes::from_static(b"-ERR this master's cursor is too large to pass on\r\n");
        };
        let mut out = b"*2\r\n".to_vec();
        encode_string(&mut out, whole.to_string().as_bytes());
        out.extend_from_slice(keys.raw());
        out.into()
    }
}
