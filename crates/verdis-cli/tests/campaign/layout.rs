//! The keys that the campaign uses. Each name says which slot and database it belongs in.

use std::fmt::Display;

use verdis::redis::Cmd;

use crate::history::Effect;
use crate::servers::Topology;

/// Few enough that operations of one batch often share a key, which limits what may be resent.
pub(crate) const TAGS: usize = 8;
/// Few enough that transactions conflict.
pub(crate) const COUNTERS: usize = 6;
pub(crate) const STREAM: &str = "{tag0}:entries";
pub(crate) const ENTRIES: u64 = 1000;
/// Matches every key that holds effects, and none of Verdis's own.
pub(crate) const KEY_PATTERN: &str = "{tag?}:effects:*";
/// Makes a list exist, and is no effect.
pub(crate) const PLACEHOLDER: Effect = 0;

/// A slot and a database.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub(crate) tag: usize,
    pub(crate) database: i64,
}

impl Place {
    pub(crate) fn key(self, name: impl Display) -> String {
        format!("{{tag{}}}:effects:{}:{name}", self.tag, self.database)
    }

    /// One of the two lists that all callers share here.
    pub(crate) fn list(self, effect: Effect) -> String {
        self.key(effect % 2)
    }

    pub(crate) fn write(self, effect: Effect) -> Cmd {
        Cmd::rpush(self.list(effect), effect)
    }

    /// A stream for copies of entries. The copy of entry `n` is the effect `base + n`.
    pub(crate) fn copy(self, base: Effect) -> String {
        self.key(format_args!("copy:{base}"))
    }
}

pub(crate) fn base_of_copy(key: &str) -> Option<Effect> {
    key.split_once(":copy:")?.1.parse().ok()
}

pub(crate) fn database_of(key: &str) -> i64 {
    key.split(':').nth(2).unwrap().parse().unwrap()
}

pub(crate) fn databases(topology: Topology) -> &'static [i64] {
    if topology == Topology::Cluster { &[0] } else { &[0, 3] }
}

pub(crate) fn counter(tag: usize) -> String {
    format!("{{tag{tag}}}:counter")
}

pub(crate) fn counter_database(topology: Topology, tag: usize) -> i64 {
    databases(topology)[tag % databases(topology).len()]
}
