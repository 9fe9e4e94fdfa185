//! Simple writes, and the cheap layout in which `short_cut.lua` takes them.
//!
//! ```text
//! EVALSHA script COUNT session FIRST-KEYS... OTHER-KEYS... field previous number ttl runs RUN...
//! ```
//!
//! A run is commands of one name and length: the name once, and then each command's words after its first
//! key. `runs` is a JSON list with each run's count of commands and of those words. It is empty for a lone
//! command. So no word is sent twice, although every key is declared.
//!
//! `script_cut.lua` takes a lone script in the same way. In place of `runs` stands `EVAL`, or `EVAL+` if the
//! position must move first. Then come the database, the protocol and the script's arguments.

use std::fmt::Write;

use super::Rules;
use super::call::{CallEncoding, Header};
use super::item::each_key;
use crate::connection::Request;
use crate::receipt::UserScript;
use crate::resp::{Arguments, Reply, encode_header, encode_string, integer, uppercase};

/// A longer command gains nothing here, and would be copied once more.
const MAX_BYTES: usize = 64 << 10;

/// Whether it is a short write that starts with a key, changes nothing if it fails, and has a short reply.
#[inline]
pub(super) fn is_simple(command: &Arguments<'_>) -> bool {
    let mut rest = command.clone();
    match uppercase(rest.next().unwrap_or_default(), &mut [0; 48]) {
        _ if command.encoded().len() > MAX_BYTES => false,
        b"SET" => rest.len() == 2 || !rest.skip(2).any(|word| word.eq_ignore_ascii_case(b"GET")),
        b"INCR" | b"INCRBY" | b"DECR" | b"DECRBY" | b"SETEX" | b"PSETEX" | b"SETNX" | b"MSET"
        | b"APPEND" | b"DEL" | b"UNLINK" | b"EXPIRE" | b"PEXPIRE" | b"EXPIREAT" | b"PEXPIREAT"
        | b"PERSIST" | b"LPUSH" | b"RPUSH" | b"LREM" | b"LTRIM" | b"LSET" | b"HSET" | b"HMSET"
        | b"HSETNX" | b"HDEL" | b"HINCRBY" | b"SADD" | b"SREM" | b"ZADD" | b"ZREM" | b"ZINCRBY"
        | b"ZREMRANGEBYSCORE" | b"ZREMRANGEBYRANK" | b"XADD" | b"XACK" | b"XDEL" | b"PFADD" => {
            rest.len() > 0
        }
        _ => false,
    }
}

/// Appends a call of `commands`, which must all be simple.
pub(super) fn encode<'a>(
    invocation: [&str; 2],
    (key, header): (&[u8], &Header<'_>),
    commands: impl Iterator<Item = Arguments<'a>>,
    rules: &Rules,
    request: &mut Request,
) {
    let (mut first_keys, mut other_keys, mut words) = (Vec::new(), Vec::new(), Vec::new());
    let (mut key_count, mut word_count) = (0, 0);
    let mut runs: Vec<(&[u8], usize, usize)> = Vec::new();
    for command in commands {
        let mut rest = command.clone();
        let (name, first_key) = (rest.next().unwrap_or_default(), rest.next().unwrap_or_default());
        encode_string(&mut first_keys, first_key);
        key_count += 1;
        if rest.len() > 0 && [&b"DEL"[..], b"UNLINK", b"MSET"].iter().any(|one| is(name, one)) {
            each_key(&command, rules, |key| {
                encode_string(&mut other_keys, key);
                key_count += 1;
            });
        }
        match runs.last_mut() {
            Some((last, count, size)) if *size == rest.len() && *last == name => *count += 1,
            _ => {
                runs.push((name, 1, rest.len()));
                encode_string(&mut words, uppercase(name, &mut [0; 48]));
                word_count += 1;
            }
        }
        words.extend_from_slice(rest.encoded());
        word_count += rest.len();
    }
    let mut layout = String::new();
    if !matches!(runs[..], [(_, 1, _)]) {
        for (place, (_, count, size)) in runs.iter().enumerate() {
            _ = write!(layout, "{}{count},{size}", if place == 0 { '[' } else { ',' });
        }
        layout.push(']');
    }

    let keys = [first_keys, other_keys].concat();
    write_call(
        invocation,
        (key, header),
        (key_count, &keys),
        &layout,
        (word_count, &words),
        request,
    );
}

/// Appends a call of the script that is pasted into the one that `invocation` names.
pub(super) fn encode_script(
    invocation: [&str; 2],
    (key, header): (&[u8], &Header<'_>),
    (mut eval, script): (Arguments<'_>, &UserScript),
    dialect: CallEncoding,
    request: &mut Request,
) {
    let count = eval.nth(2).and_then(integer).and_then(|count| usize::try_from(count).ok());
    let all = eval.encoded();
    let key_count = eval.by_ref().take(count.unwrap_or(0)).count();
    let keys = &all[..all.len() - eval.encoded().len()];
    let layout = if script.may_publish { "EVAL+" } else { "EVAL" };
    write_call(
        invocation,
        (key, header),
        (key_count, keys),
        layout,
        (2 + eval.len(), &[]),
        request,
    );
    let wire = &mut request.wire;
    wire.reserve(eval.encoded().len() + 512);
    encode_string(wire, itoa::Buffer::new().format(dialect.database).as_bytes());
    encode_string(wire, if dialect.is_resp3 { b"3" } else { b"2" });
    wire.extend_from_slice(eval.encoded());
}

/// `keys` and `words` are encoded, and each comes with its count.
fn write_call(
    invocation: [&str; 2],
    (key, header): (&[u8], &Header<'_>),
    (key_count, keys): (usize, &[u8]),
    layout: &str,
    (word_count, words): (usize, &[u8]),
    request: &mut Request,
) {
    let wire = &mut request.wire;
    let number = |wire: &mut _, number: u64| {
        encode_string(wire, itoa::Buffer::new().format(number).as_bytes());
    };
    wire.reserve(keys.len() + words.len() + layout.len() + 256);
    encode_header(wire, b'*', 4 + key_count + 5 + word_count);
    invocation.iter().for_each(|word| encode_string(wire, word.as_bytes()));
    number(wire, 1 + key_count as u64);
    encode_string(wire, key);
    wire.extend_from_slice(keys);
    encode_string(wire, header.field.as_bytes());
    number(wire, header.previous.unwrap_or(0));
    number(wire, header.number.unwrap_or(0));
    encode_string(wire, header.ttl.as_deref().unwrap_or_default().as_bytes());
    encode_string(wire, layout.as_bytes());
    wire.extend_from_slice(words);
    request.commands += 1;
}

/// The name of each command in a call of this layout. `words` are those after the keys.
#[cfg(feature = "drill")]
pub(crate) fn names_in_short_cut(mut words: Arguments<'_>) -> Option<Vec<&[u8]>> {
    words.next().filter(|field| field.len() <= 2)?;
    (0..2).try_for_each(|_| words.next().and_then(integer).map(drop))?;
    let layout = words.nth(1)?;
    if layout.starts_with(b"EVAL") {
        return Some(vec![b"EVAL"]);
    }
    if layout.is_empty() {
        return Some(vec![words.next()?]);
    }
    let mut names = Vec::new();
    for run in serde_json::from_slice::<Vec<u16>>(layout).ok()?.chunks_exact(2) {
        let (count, size) = (usize::from(run[0]), usize::from(run[1]));
        names.extend(std::iter::repeat_n(words.next()?, count.min(1000)));
        words.by_ref().take(count * size).for_each(drop);
    }
    Some(names)
}

/// Undoes what the script has done to a simple write's reply. False if it has done nothing.
#[inline]
pub(super) fn restore(reply: Reply<'_>, command: &Arguments<'_>, out: &mut Vec<u8>) -> bool {
    let name = || command.get(0).unwrap_or_default();
    let is_counter = || {
        [&b"INCR"[..], b"INCRBY", b"DECR", b"DECRBY", b"HINCRBY"].iter().any(|one| is(name(), one))
    };
    match reply.raw() {
        b":1\r\n" if is(name(), b"SET") => out.extend_from_slice(b"+OK\r\n"),
        [b'$' | b'_', ..] if is_counter() => match reply.as_bytes() {
            Some(digits) => out.extend_from_slice(&[b":", digits, b"\r\n"].concat()),
            None => out.extend_from_slice(super::NOT_KEPT),
        },
        // Servers reword this error inside a script.
        [b'-', line @ ..] => match line.strip_prefix(b"ERR ACL failure in script:") {
            Some(rest) => out.extend_from_slice(&[b"-NOPERM", rest].concat()),
            None if line.starts_with(b"ERR The user executing the script") => {
                out.extend_from_slice(
                    b"-NOPERM this user may not run this command on these keys\r\n",
                );
            }
            None => return false,
        },
        _ => return false,
    }
    true
}

fn is(word: &[u8], name: &[u8]) -> bool {
    word.eq_ignore_ascii_case(name)
}
