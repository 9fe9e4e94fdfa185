//! What callers were told, and what the server holds. No type of the library appears here.

use std::collections::HashMap;

/// Names one write, which adds this number to a hash field of the same name. So the field shows how
/// often it ran, and the reply shows whose it is.
pub(crate) type Effect = i64;

/// What one call was told about one effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Word {
    Confirmed,
    /// Another call had applied it.
    Duplicate,
    Failed,
    /// A script failed, and may have written first.
    FailedWithEffects,
    NotRun,
    /// No call has run it, and none will.
    Voided,
    Unknown,
    /// The caller dropped the future, and was told nothing.
    Dropped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Plain,
    Once,
    Transaction,
    /// Its replies stay on the server.
    Replay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub(crate) effect: Effect,
    pub(crate) source: Source,
    pub(crate) word: Word,
    pub(crate) reply: Option<i64>,
}

/// One attempt of a transaction: it read a counter, and queued the next number beside its effect.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Update {
    pub(crate) effect: Effect,
    pub(crate) counter: usize,
    pub(crate) read: i64,
}

/// A replay of the entries numbered `first..=last` to a closure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) first: u64,
    pub(crate) last: u64,
    pub(crate) seen: Vec<u64>,
    /// The count in its summary, unless its future was dropped.
    pub(crate) delivered: Option<u64>,
    pub(crate) is_finished: bool,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    pub(crate) claims: Vec<Claim>,
    /// Effects that run all or not at all.
    pub(crate) groups: Vec<Vec<Effect>>,
    /// Effects of which one at most may run: the attempts of a transaction and of its duplicates.
    pub(crate) rivals: Vec<Vec<Effect>>,
    pub(crate) updates: Vec<Update>,
    pub(crate) readings: Vec<Reading>,
    /// Calls that never ended.
    pub(crate) hung: Vec<&'static str>,
}

impl History {
    pub(crate) fn absorb(&mut self, other: Self) {
        self.claims.extend(other.claims);
        self.groups.extend(other.groups);
        self.rivals.extend(other.rivals);
        self.updates.extend(other.updates);
        self.readings.extend(other.readings);
        self.hung.extend(other.hung);
    }
}

/// The server's data once nothing is on its way any more.
#[derive(Debug, Default)]
pub(crate) struct Truth {
    pub(crate) sums: HashMap<Effect, i64>,
    pub(crate) counters: Vec<i64>,
}
