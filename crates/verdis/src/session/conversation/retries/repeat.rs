//! What a second run of a command would do.

use std::time::Duration;

use bytes::Bytes;

use crate::connection::Request;
use crate::resp::{Arguments, Frames, Reply, integer, uppercase};
use crate::session::item::writes_data;
use crate::session::{Item, Rules};
use crate::verdict::Failure;

/// A shorter value may be the same for every holder of a lock.
const MIN_TOKEN_BYTES: usize = 16;
/// Answers as the first attempt did if the lock still has its token, and otherwise tries to take it.
const CHECK_LOCK: &str = "if redis.pcall('GET', KEYS[1]) == ARGV[3] then \
    return ARGV[1]:upper() == 'SETNX' and 1 or redis.status_reply('OK') end \
    return redis.pcall(unpack(ARGV))";

/// In rising order of harm, so that a block is like its worst command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Repeat {
    Reads,
    /// It leaves the data as the first run did, as SET and DEL do.
    Overwrites,
    /// SET NX or SETNX, which would fail on its own first run.
    Locks,
    /// It takes another element, if there is one.
    Takes,
    /// It adds to the first run, as INCR and RPUSH do.
    Adds,
    /// As `Adds`, even if it gave an error.
    RunsScript,
}

impl Repeat {
    pub(super) fn of<T>(item: &Item<T>, rules: &Rules) -> Self {
        if !item.may_write() {
            return Self::Reads;
        }
        let worst = item.commands().map(|command| Self::of_command(&command, rules)).max();
        match (worst.unwrap_or(Self::Reads), item.block) {
            (Self::Locks, Some(_)) => Self::Overwrites,
            (Self::Takes | Self::RunsScript, Some(_)) => Self::Adds,
            (worst, _) => worst,
        }
    }

    fn of_command(command: &Arguments<'_>, rules: &Rules) -> Self {
        match uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]) {
            b"INCR" | b"INCRBY" | b"LPUSH" | b"RPUSH" | b"XADD" | b"HINCRBY" => Self::Adds,
            b"SETNX" => Self::Locks,
            b"SET" if has_option(command, b"NX") && !has_option(command, b"GET") => Self::Locks,
            b"ZADD" if command.clone().skip(2).take(5).any(|word| is(word, b"INCR")) => Self::Adds,
            b"SET" | b"SETEX" | b"PSETEX" | b"MSET" | b"MSETNX" | b"MSETEX" | b"GETSET"
            | b"GETEX" | b"DEL" | b"UNLINK" | b"DELEX" | b"DELIFEQ" | b"SETBIT" | b"SETRANGE"
            | b"LSET" | b"HSET" | b"HMSET" | b"HSETNX" | b"HSETEX" | b"HGETEX" | b"HDEL"
            | b"SADD" | b"SREM" | b"ZADD" | b"ZREM" | b"ZREMRANGEBYSCORE" | b"ZREMRANGEBYLEX"
            | b"GEOADD" | b"PFADD" | b"XACK" | b"XDEL" | b"XTRIM" | b"RESTORE" | b"COPY"
            | b"JSON.SET" | b"JSON.MSET" | b"FLUSHDB" | b"FLUSHALL" => Self::Overwrites,
            b"LPOP" | b"RPOP" | b"SPOP" | b"LMOVE" | b"RPOPLPUSH" | b"LMPOP" | b"ZMPOP"
            | b"ZPOPMIN" | b"ZPOPMAX" | b"GETDEL" | b"XREADGROUP" => Self::Takes,
            b"EVAL" | b"EVALSHA" | b"FCALL" => Self::RunsScript,
            name if name.ends_with(b"STORE") || name.ends_with(b"PERSIST") => Self::Overwrites,
            name if name.ends_with(b"EXPIRE") || name.ends_with(b"EXPIREAT") => Self::Overwrites,
            _ if !writes_data(command, rules) => Self::Overwrites,
            _ if rules.traits(command).is_some_and(|traits| traits.blocks) => Self::Takes,
            b"BLPOP" | b"BRPOP" | b"BRPOPLPUSH" | b"BLMOVE" | b"BZPOPMIN" | b"BZPOPMAX" => {
                Self::Takes
            }
            _ => Self::Adds,
        }
    }

    /// Whether a second run would double or lose something.
    pub(super) fn is_harmful(self) -> bool {
        self >= Self::Takes
    }

    /// Whether these replies show a run that a retry must not repeat.
    pub(super) fn has_applied(self, frames: &[u8]) -> bool {
        let Some(last) = Frames::new(frames).last() else { return false };
        let is_block = last.raw().len() < frames.len();
        match (self, last.as_error()) {
            (_, Some(line)) if line.starts_with(b"UNKNOWN it ran") => true,
            (Self::RunsScript, Some(line)) => !Failure::of_own_step(line).precedes_execution(),
            (_, Some(_)) => false,
            (Self::Locks, None) => last.is_status("OK") || last.as_int() == Some(1),
            (Self::Takes, None) => !last.is_nil() && !is_empty_list(last),
            (_, None) => !(is_block && last.is_nil()),
        }
    }
}

fn is_empty_list(reply: Reply<'_>) -> bool {
    reply.is_aggregate() && reply.elements().next().is_none()
}

fn is(word: &[u8], name: &[u8]) -> bool {
    word.eq_ignore_ascii_case(name)
}

fn has_option(set: &Arguments<'_>, option: &[u8]) -> bool {
    set.clone().skip(3).any(|word| is(word, option))
}

/// The keys whose whole value this command replaces or removes, whatever it was.
pub(super) fn replaced_keys<'a>(
    command: &Arguments<'a>,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let (count, step) = match uppercase(command.get(0).unwrap_or_default(), &mut [0; 48]) {
        b"DEL" | b"UNLINK" => (usize::MAX, 1),
        b"MSET" => (usize::MAX, 2),
        b"SET" if has_option(command, b"NX") || has_option(command, b"GET") => (0, 1),
        b"SET" | b"SETEX" | b"PSETEX" => (1, 1),
        _ => (0, 1),
    };
    command.clone().skip(1).step_by(step).take(count)
}

/// The command to send for a lock that an attempt took at most `age` ago. `None` if the lock's value
/// cannot show that this attempt still holds it.
pub(super) fn lock_check(lock: &Arguments<'_>, age: Duration) -> Option<Bytes> {
    let (key, value) = (lock.get(1)?, lock.get(2)?);
    let after = |option: &[u8]| {
        let amount = lock.clone().skip(3).skip_while(|word| !is(word, option)).nth(1);
        u64::try_from(integer(amount?)?).ok()
    };
    let lease = after(b"EX").map(Duration::from_secs).or(after(b"PX").map(Duration::from_millis));
    let is_token = value.len() >= MIN_TOKEN_BYTES && value.iter().any(u8::is_ascii_digit);
    if !is_token || lease.is_some_and(|lease| lease <= age) {
        return None;
    }
    let words =
        [b"EVAL".as_slice(), CHECK_LOCK.as_bytes(), b"1", key].into_iter().chain(lock.clone());
    Some(Request::of(words.collect::<Vec<_>>()).wire.into())
}
