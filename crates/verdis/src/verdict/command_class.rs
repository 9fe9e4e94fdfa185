//! What a command does to the connection that carries it.
//!
//! The server's command table has no flag for "breaks reply order", and these answers are needed
//! before there is a connection, so they are listed here.

use std::time::Duration;

use super::Rule;
use super::condition::has_bad_digest;
use crate::resp::{Arguments, uppercase};

/// More arguments than this overflow Lua's stack; Redis 6.2.6 crashes at 7,996.
const MAX_SCRIPTED_ARGUMENTS: usize = 7_900;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nature {
    /// An error means that it changed nothing.
    Plain,
    /// It can change data and then fail.
    Partial,
    /// It runs the user's code, which can write and then return any error.
    Script,
    /// It loads or flushes scripts. Otherwise it is `Plain`.
    Scripting,
    Blocking,
    Refused,
}

/// What is known of a command from its name and arguments.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Class {
    pub(crate) nature: Nature,
    pub(crate) rule: Rule,
}

impl Class {
    #[inline]
    pub(crate) fn of(mut arguments: Arguments<'_>) -> Self {
        let Some(name) = arguments.next() else {
            return Self { nature: Nature::Refused, rule: Rule::Always };
        };
        if is_ordinary(name, arguments.len()) {
            return Self { nature: Nature::Plain, rule: Rule::Always };
        }
        Self::look_up(name, arguments)
    }

    fn look_up(name: &[u8], arguments: Arguments<'_>) -> Self {
        let mut buffer = [0; 48];
        let name = uppercase(name, &mut buffer);
        let nature = match name {
            b"EVAL" | b"EVALSHA" | b"EVAL_RO" | b"EVALSHA_RO" | b"FCALL" | b"FCALL_RO" => {
                Nature::Script
            }
            // HINCRBYFLOAT creates its key before it fails on Redis 6.2.
            b"MIGRATE" | b"HINCRBYFLOAT" => Nature::Partial,
            _ if blocks(name, &arguments).is_some() => Nature::Blocking,
            _ if reason_to_refuse(name, &arguments).is_some() => Nature::Refused,
            _ if name == b"SCRIPT" => Nature::Scripting,
            _ if name.contains(&b'.') => Nature::Partial,
            _ => Nature::Plain,
        };
        Self { nature, rule: Rule::of(name, arguments) }
    }
}

impl Class {
    /// Whether a few bytes of this command can take a lot of memory. A script is told only at its start
    /// that the server is full, so a script call ends after such a command.
    pub(crate) fn can_balloon(mut arguments: Arguments<'_>) -> bool {
        let name = arguments.next().unwrap_or_default();
        if is_ordinary(name, 2) {
            return false;
        }
        let mut buffer = [0; 48];
        let name = uppercase(name, &mut buffer);
        // The offset's number of digits tells whether the string can grow past a few kilobytes.
        let is_far = |offset: &[u8]| offset.len() > 4;
        match name {
            b"SETRANGE" | b"SETBIT" => arguments.get(1).is_some_and(is_far),
            b"BITFIELD" => arguments.skip(1).any(|word| word.len() > 6 || word.starts_with(b"#")),
            b"COPY" | b"BITOP" | b"RESTORE" | b"SORT" | b"GEORADIUS" | b"GEORADIUSBYMEMBER" => true,
            _ => [b"STORE".as_slice(), b".RESERVE", b".INITBYDIM", b".INITBYPROB"]
                .iter()
                .any(|ending| name.ends_with(ending)),
        }
    }

    /// False for the common commands that are sure to leave their key in place.
    pub(crate) fn can_remove_key(mut arguments: Arguments<'_>) -> bool {
        let mut buffer = [0; 48];
        match uppercase(arguments.next().unwrap_or_default(), &mut buffer) {
            b"SET" => arguments.len() > 2,
            b"GET" | b"INCR" | b"INCRBY" | b"DECR" | b"DECRBY" | b"SETEX" | b"APPEND" | b"HGET"
            | b"HSET" | b"HINCRBY" | b"LPUSH" | b"RPUSH" | b"SADD" | b"ZADD" | b"ZINCRBY"
            | b"XADD" => false,
            _ => true,
        }
    }
}

/// Spares the commonest commands the look-up, which gives them nothing special.
#[inline]
fn is_ordinary(name: &[u8], arguments: usize) -> bool {
    matches!(
        (name, arguments),
        (b"SET", 2)
            | (
                b"GET" | b"DEL" | b"INCR" | b"INCRBY" | b"SETEX" | b"HGET" | b"HSET" | b"HINCRBY",
                _
            )
            | (b"LPUSH" | b"RPUSH" | b"SADD" | b"SREM" | b"ZINCRBY", _)
    )
}

/// Whether the server would answer this one command twice.
pub(crate) fn has_two_replies(arguments: &Arguments<'_>) -> bool {
    let mut rest = arguments.clone();
    rest.len() > 5
        && rest.next().is_some_and(|name| name.eq_ignore_ascii_case(b"SET"))
        && has_bad_digest(rest)
}

/// Why this command may not be part of a batch, and what to do instead.
pub(crate) fn refusal(mut arguments: Arguments<'_>) -> Option<&'static str> {
    let Some(name) = arguments.next() else { return Some("an empty command gets no reply") };
    reason_to_refuse(uppercase(name, &mut [0; 48]), &arguments)
}

#[inline]
fn reason_to_refuse(name: &[u8], rest: &Arguments<'_>) -> Option<&'static str> {
    const STATE: &str = "it changes the state of a shared connection";
    const ORDER: &str = "it breaks the order of replies";
    const ENDS: &str = "it can end or stall the connection; send it with redis-cli";
    Some(match name {
        b"SUBSCRIBE" | b"PSUBSCRIBE" | b"SSUBSCRIBE" | b"UNSUBSCRIBE" | b"PUNSUBSCRIBE"
        | b"SUNSUBSCRIBE" | b"MONITOR" | b"SYNC" | b"PSYNC" | b"REPLCONF" => ORDER,
        b"AUTH" | b"HELLO" => "credentials and the protocol belong in the connection's settings",
        b"MULTI" | b"EXEC" | b"DISCARD" => "use an atomic group",
        b"WATCH" | b"UNWATCH" => "a watch needs a transaction, which reads before it writes",
        b"SELECT" => "name the database on the batch",
        b"RESET" | b"ASKING" | b"READONLY" | b"READWRITE" => STATE,
        b"QUIT" | b"POST" | b"HOST:" | b"SHUTDOWN" | b"DEBUG" | b"REPLICAOF" | b"SLAVEOF"
        | b"FAILOVER" => ENDS,
        b"SET" if has_bad_digest(rest.clone()) => {
            "its digest must have 16 characters, or the server would send two replies"
        }
        b"SCRIPT" | b"CLIENT" => match (name, uppercase(rest.get(0)?, &mut [0; 48])) {
            (b"SCRIPT", b"DEBUG") | (b"CLIENT", b"REPLY") => ORDER,
            (b"CLIENT", b"KILL" | b"PAUSE") => ENDS,
            (
                b"CLIENT",
                b"TRACKING"
                | b"CACHING"
                | b"NO-TOUCH"
                | b"NO-EVICT"
                | b"SETNAME"
                | b"SETINFO"
                | b"CAPA"
                | b"IMPORT-SOURCE"
                | b"MAINT_NOTIFICATIONS",
            ) => STATE,
            _ => return None,
        },
        _ => return None,
    })
}

/// Why this command cannot run inside the receipt script.
pub(crate) fn script_refusal(mut arguments: Arguments<'_>, nature: Nature) -> Option<&'static str> {
    if arguments.len() > MAX_SCRIPTED_ARGUMENTS {
        return Some("it has more than 7,900 arguments, which Lua cannot pass on; split it");
    }
    if nature == Nature::Script {
        return super::scripts::refusal(&arguments);
    }
    match (nature, uppercase(arguments.next()?, &mut [0; 48])) {
        (Nature::Blocking, _) => Some("a script cannot block"),
        (_, b"FLUSHDB" | b"FLUSHALL" | b"SWAPDB") => Some("it would remove the receipts"),
        (
            _,
            b"ACL" | b"BGREWRITEAOF" | b"BGSAVE" | b"CLIENT" | b"CONFIG" | b"FUNCTION" | b"MIGRATE"
            | b"MODULE" | b"SAVE" | b"SCRIPT",
        ) => Some("a script cannot run it safely"),
        _ => None,
    }
}

/// How long the server may rightly stay silent on this command. `Duration::MAX` is for ever.
pub(crate) fn block_time(mut arguments: Arguments<'_>) -> Duration {
    let mut buffer = [0; 48];
    let name = uppercase(arguments.next().unwrap_or_default(), &mut buffer);
    let Some((text, units_per_second)) = blocks(name, &arguments) else { return Duration::ZERO };
    match str::from_utf8(text).ok().and_then(|text| text.parse::<f64>().ok()) {
        Some(0.0) => Duration::MAX,
        Some(time) if time > 0.0 => {
            Duration::try_from_secs_f64(time / units_per_second).unwrap_or(Duration::MAX)
        }
        // Lengths that Rust cannot read are ones that the server refuses, or hexadecimal ones.
        _ => Duration::ZERO,
    }
}

/// The timeout argument of a blocking command, and its units per second.
#[inline]
fn blocks<'a>(name: &[u8], rest: &Arguments<'a>) -> Option<(&'a [u8], f64)> {
    match name {
        b"BLPOP" | b"BRPOP" | b"BRPOPLPUSH" | b"BLMOVE" | b"BZPOPMIN" | b"BZPOPMAX" => {
            Some((rest.clone().last()?, 1.0))
        }
        b"BLMOVEM" => Some((rest.get(4)?, 1.0)),
        b"BLMPOP" | b"BZMPOP" => Some((rest.get(0)?, 1.0)),
        b"WAIT" | b"WAITAOF" => Some((rest.clone().last()?, 1000.0)),
        b"XREAD" | b"XREADGROUP" => {
            let mut options = rest.clone();
            loop {
                match uppercase(options.next()?, &mut [0; 48]) {
                    b"BLOCK" => return Some((options.next()?, 1000.0)),
                    b"STREAMS" => return None,
                    b"GROUP" => _ = options.nth(1),
                    _ => {}
                }
            }
        }
        _ => None,
    }
}
