//! The keys that the campaign uses. Each name says which slot and database it belongs in.

use std::fmt::Display;

use verdis::redis::{Cmd, Value};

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
/// Its function `write` appends an effect to a list.
pub(crate) const LIBRARY: &str = "#!lua name=campaign
redis.register_function('write', function(keys, args) return redis.call('RPUSH', keys[1], args[1]) end)";
/// Few enough that workers compete.
pub(crate) const QUEUE_TAGS: usize = 2;
pub(crate) const QUEUE_PATTERN: &str = "{tag?}:jobs:*";
/// The consumer group of each [`Queue::Stream`].
pub(crate) const GROUP: &str = "workers";
/// How a job's text starts. Its number follows.
pub(crate) const JOB_PREFIX: &str = "task-";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    High,
    Low,
    Sorted,
    Stream,
    /// Where BLMOVE puts its jobs.
    Working,
}

impl Queue {
    pub(crate) const ALL: [Self; 5] =
        [Self::High, Self::Low, Self::Sorted, Self::Stream, Self::Working];

    pub(crate) fn of(key: &str) -> Option<Self> {
        let name = key.strip_prefix("{tag")?.split_once(":jobs:")?.1.split_once(':')?.1;
        Self::ALL.into_iter().find(|queue| format!("{queue:?}") == name)
    }
}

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

    pub(crate) fn queue(self, queue: Queue) -> String {
        format!("{{tag{}}}:jobs:{}:{queue:?}", self.tag, self.database)
    }

    /// A string that holds effects with spaces between.
    pub(crate) fn large_string(self, effect: Effect) -> String {
        self.key(format_args!("large:{effect}"))
    }

    /// A stream for copies of entries. The copy of entry `n` is the effect `base + n`.
    pub(crate) fn copy(self, base: Effect) -> String {
        self.key(format_args!("copy:{base}"))
    }
}

pub(crate) fn base_of_copy(key: &str) -> Option<Effect> {
    key.split_once(":copy:")?.1.parse().ok()
}

pub(crate) fn is_large_string(key: &str) -> bool {
    key.contains(":large:")
}

pub(crate) fn job_text(job: Effect) -> String {
    format!("{JOB_PREFIX}{job}")
}

pub(crate) fn job_in(text: &str) -> Option<Effect> {
    text.strip_prefix(JOB_PREFIX)?.parse().ok()
}

/// Every string in a reply, whatever its shape.
pub(crate) fn texts_in(reply: &Value) -> Vec<String> {
    match reply {
        Value::BulkString(bytes) => vec![String::from_utf8_lossy(bytes).into_owned()],
        Value::Array(parts) => parts.iter().flat_map(texts_in).collect(),
        Value::Map(pairs) => pairs.iter().flat_map(|(k, v)| [k, v]).flat_map(texts_in).collect(),
        _ => Vec::new(),
    }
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
