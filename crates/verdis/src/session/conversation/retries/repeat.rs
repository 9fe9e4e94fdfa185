//! What a second run of a command would do.

use crate::resp::{Arguments, Frames, Reply, uppercase};
use crate::session::item::writes_data;
use crate::session::{Item, Rules};
use crate::verdict::{Failure, SessionError};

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
            (_, Some(_)) if reads_and_removes(item, rules) => Self::Takes,
            (Self::Locks, Some(_)) => Self::Overwrites,
            (Self::RunsScript, Some(_)) => Self::Adds,
            (worst, _) => worst,
        }
    }

    pub(super) fn of_command(command: &Arguments<'_>, rules: &Rules) -> Self {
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
            b"LREM" if command.get(2) == Some(b"0") => Self::Overwrites,
            b"SMOVE" => Self::Overwrites,
            name if name.ends_with(b"STORE") || sets_lifetime(command) => Self::Overwrites,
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
            (_, Some(line))
                if matches!(
                    SessionError::of(line),
                    Some(SessionError::ReplyNotKept | SessionError::ReplyLost)
                ) =>
            {
                true
            }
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

pub(super) fn has_option(set: &Arguments<'_>, option: &[u8]) -> bool {
    set.clone().skip(3).any(|word| is(word, option))
}

pub(super) fn sets_lifetime(command: &Arguments<'_>) -> bool {
    let mut buffer = [0; 48];
    let name = uppercase(command.get(0).unwrap_or_default(), &mut buffer);
    name.ends_with(b"EXPIRE") || name.ends_with(b"EXPIREAT") || name.ends_with(b"PERSIST")
}

/// Whether a block takes data as a pop does, such as LRANGE and then DEL.
fn reads_and_removes<T>(block: &Item<T>, rules: &Rules) -> bool {
    let removes = |command: Arguments<'_>| {
        let mut buffer = [0; 48];
        let name = uppercase(command.get(0).unwrap_or_default(), &mut buffer);
        matches!(name, b"DEL" | b"UNLINK" | b"HDEL" | b"SREM" | b"LTRIM" | b"XDEL")
            || name.starts_with(b"ZREM")
    };
    let mut writes = block.commands().filter(|command| writes_data(command, rules)).peekable();
    let starts_with_read = block.commands().next().is_some_and(|first| !writes_data(&first, rules));
    starts_with_read && writes.peek().is_some() && writes.all(removes)
}
