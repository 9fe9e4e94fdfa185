//! What the loss of a command, or of its reply, would cost. No I/O.

use super::request::digest;
use crate::resp::{Arguments, Reply};

/// Commands that leave the same data when they run twice in a row. Clients repeat these on purpose, as when
/// they declare their queues after a reconnect.
const REPEATABLE: &str = "DEL EXPIRE EXPIREAT HDEL HMSET HSET HSETNX MSET PERSIST PEXPIRE PEXPIREAT PFADD \
    PSETEX SADD SET SETBIT SETEX SETNX SREM UNLINK XACK XDEL XGROUP ZREM";

/// Commands of which the next on the same key makes up for one that was lost.
const OVERWRITING: &str = "EXPIRE EXPIREAT GETEX LTRIM PEXPIRE PEXPIREAT PSETEX SET SETEX SETNX XTRIM \
    ZREMRANGEBYRANK ZREMRANGEBYSCORE";

/// How much of a write is kept as digests of words.
const MAX_WORDS: usize = 256;
const MAX_WORD_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Effect {
    /// If it writes, the data is in the request.
    #[default]
    Gives,
    /// It removes data, which is then only in the reply.
    Takes,
    /// It hands out data, and keeps it in a working list or as pending.
    Moves,
    /// It acknowledges, claims or tidies up. Without it, work is repeated and not lost.
    Tidies,
}

impl Effect {
    pub(super) fn of(name: &str, arguments: &Arguments<'_>) -> Self {
        let has = |word: &[u8]| arguments.clone().any(|other| other.eq_ignore_ascii_case(word));
        match name {
            "LPOP" | "RPOP" | "BLPOP" | "BRPOP" | "LMPOP" | "BLMPOP" | "SPOP" | "ZPOPMIN"
            | "ZPOPMAX" | "BZPOPMIN" | "BZPOPMAX" | "ZMPOP" | "BZMPOP" | "GETDEL" | "HGETDEL"
            | "JSON.ARRPOP" => Self::Takes,
            "XREADGROUP" if has(b">") && has(b"NOACK") => Self::Takes,
            "XREADGROUP" if has(b">") => Self::Moves,
            "LMOVE" | "BLMOVE" | "RPOPLPUSH" | "BRPOPLPUSH" => Self::Moves,
            "XREADGROUP" | "XACK" | "XACKDEL" | "XNACK" | "XCLAIM" | "XAUTOCLAIM" | "XGROUP" => {
                Self::Tidies
            }
            _ => Self::Gives,
        }
    }

    /// Whether one run too many does harm. A second move only hands out the next piece of work.
    pub(super) fn can_double(self) -> bool {
        matches!(self, Self::Gives | Self::Takes)
    }
}

pub(super) fn is_repeatable(command: &str) -> bool {
    REPEATABLE.split(' ').any(|name| name == command)
}

pub(super) fn is_overwriting(command: &str) -> bool {
    OVERWRITING.split(' ').any(|name| name == command)
}

/// Whether a pop that got this reply has taken anything.
pub(super) fn has_data(reply: Reply<'_>) -> bool {
    match reply.is_aggregate() {
        true => reply.elements().any(|part| !part.is_nil()),
        false => !reply.is_nil() && reply.as_error().is_none(),
    }
}

/// A digest of each word in a command, with its place. A retry that has a new timestamp still shares
/// the others, such as a job's id, with its first attempt.
pub(super) fn words(arguments: &Arguments<'_>) -> Box<[u32]> {
    let words = arguments.clone().skip(1).flat_map(|argument| {
        argument[..argument.len().min(MAX_WORD_BYTES)].split(|byte| !byte.is_ascii_alphanumeric())
    });
    let places = words.filter(|word| !word.is_empty()).take(MAX_WORDS).enumerate();
    places.map(|word| digest(word) as u32).collect()
}
