//! Locks and other values that expire. A retry must not confirm one that has run out since.

use std::time::Duration;

use bytes::Bytes;

use crate::connection::Request;
use crate::resp::{Arguments, integer, uppercase};

/// Takes the lock. If it still has the caller's token, it is set anew without NX, for a whole lease.
const CHECK_LOCK: &str = "local is_held = redis.pcall('GET', KEYS[1]) == ARGV[3] \
    if is_held and ARGV[1]:upper() == 'SETNX' then return 1 end \
    for index = #ARGV, 4, -1 do \
    if is_held and ARGV[index]:upper() == 'NX' then table.remove(ARGV, index) end end \
    return redis.pcall(unpack(ARGV))";

/// Whether it holds what looks like a random id: a UUID, or 16 letters and digits in a row.
pub(super) fn has_token(value: &[u8]) -> bool {
    let is_uuid = |word: &[u8]| {
        let is_dash = |index| matches!(index, 8 | 13 | 18 | 23);
        word.iter().enumerate().all(|(index, byte)| match is_dash(index) {
            true => *byte == b'-',
            false => byte.is_ascii_hexdigit(),
        })
    };
    let mut runs = value.split(|byte| !byte.is_ascii_alphanumeric());
    runs.any(|run| run.len() >= 16 && run.iter().any(u8::is_ascii_digit))
        || value.windows(36).any(is_uuid)
}

/// The lifetime that this command gives its key.
pub(super) fn lifetime(command: &Arguments<'_>) -> Option<Duration> {
    let number = |word: Option<&[u8]>| u64::try_from(integer(word?)?).ok();
    let option = |name: &[u8]| {
        number(command.clone().skip(3).skip_while(|word| !word.eq_ignore_ascii_case(name)).nth(1))
    };
    match uppercase(command.get(0)?, &mut [0; 48]) {
        b"EXPIRE" | b"SETEX" => number(command.get(2)).map(Duration::from_secs),
        b"PEXPIRE" | b"PSETEX" => number(command.get(2)).map(Duration::from_millis),
        b"SET" => {
            option(b"EX").map(Duration::from_secs).or(option(b"PX").map(Duration::from_millis))
        }
        _ => None,
    }
}

/// The command to send in place of a lock that the first attempt took. `None` if the lock's value cannot
/// show who holds it now.
pub(super) fn lock_check(lock: &Arguments<'_>) -> Option<Bytes> {
    let (key, _) = (lock.get(1)?, lock.get(2).filter(|value| has_token(value))?);
    let words =
        [b"EVAL".as_slice(), CHECK_LOCK.as_bytes(), b"1", key].into_iter().chain(lock.clone());
    Some(Request::of(words.collect::<Vec<_>>()).wire.into())
}
