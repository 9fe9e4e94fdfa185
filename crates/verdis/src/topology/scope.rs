//! Which of a Cluster's nodes a command is for, when one connection stands for all of them.

use crate::resp::{Arguments, uppercase};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The owner of its keys. Without keys, any master.
    Slot,
    Watch,
    Unwatch,
    /// It holds for the next command, wherever that goes.
    Prefix,
    /// It changes the connection, so each of the client's connections gets it.
    Connections,
    /// The masters that the client has written to.
    Wait,
    Masters(Merge),
    /// One master after another.
    Scan,
    Subscription,
    /// Any master, whose reply would name the nodes.
    Map,
    /// It is about one node, and nothing says which.
    Node,
}

/// How the replies of several nodes become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Merge {
    First,
    /// The same, for a setting that all must agree on.
    Setting,
    /// It changes each node, and the replies are alike.
    Change,
    /// The same, but a node that is down need not have it.
    Cache,
    /// A 1 for each script that all nodes have.
    Exists,
    /// It works on at most one node.
    Kill,
    Sum,
    Least,
    Union,
    /// Names, each with a number.
    Counts,
    Random,
}

impl Scope {
    pub(crate) fn of(command: &Arguments<'_>) -> Self {
        let (mut name, mut word) = ([0; 48], [0; 48]);
        let name = uppercase(command.get(0).unwrap_or_default(), &mut name);
        let has_subcommand = matches!(
            name,
            b"ACL" | b"CLIENT" | b"CLUSTER" | b"CONFIG" | b"FUNCTION" | b"PUBSUB" | b"SCRIPT"
        );
        let subcommand = command.get(1).filter(|_| has_subcommand).unwrap_or_default();
        let has = |option: &[u8]| command.clone().any(|own| own.eq_ignore_ascii_case(option));
        match (name, uppercase(subcommand, &mut word)) {
            (b"WATCH", _) => Self::Watch,
            (b"UNWATCH", _) if command.len() == 1 => Self::Unwatch,
            (b"ASKING", _) | (b"CLIENT", b"CACHING") => Self::Prefix,
            (b"WAIT" | b"WAITAOF", _) => Self::Wait,
            (b"SCAN", _) => Self::Scan,
            (b"SUBSCRIBE" | b"PSUBSCRIBE" | b"SSUBSCRIBE", _)
            | (b"UNSUBSCRIBE" | b"PUNSUBSCRIBE" | b"SUNSUBSCRIBE", _) => Self::Subscription,

            (b"CLIENT", b"TRACKING") if has(b"REDIRECT") => Self::Node,
            (b"CLIENT", b"REPLY") if has(b"ON") => Self::Slot,
            (b"AUTH" | b"HELLO" | b"SELECT" | b"RESET" | b"READONLY" | b"READWRITE", _)
            | (b"CLIENT", b"SETINFO" | b"SETNAME" | b"CAPA" | b"TRACKING" | b"NO-EVICT")
            | (b"CLIENT", b"NO-TOUCH" | b"IMPORT-SOURCE" | b"MAINT_NOTIFICATIONS") => {
                Self::Connections
            }

            (b"FLUSHDB" | b"FLUSHALL" | b"SAVE" | b"BGSAVE" | b"BGREWRITEAOF", _)
            | (b"CONFIG", b"SET" | b"REWRITE" | b"RESETSTAT")
            | (b"FUNCTION", b"LOAD" | b"DELETE" | b"FLUSH" | b"RESTORE")
            | (b"SCRIPT", b"FLUSH") => Self::Masters(Merge::Change),
            (b"SCRIPT", b"LOAD") => Self::Masters(Merge::Cache),
            (b"SCRIPT", b"EXISTS") => Self::Masters(Merge::Exists),
            (b"SCRIPT" | b"FUNCTION", b"KILL") => Self::Masters(Merge::Kill),
            (b"DBSIZE", _) | (b"PUBSUB", b"NUMPAT") => Self::Masters(Merge::Sum),
            (b"KEYS", _) | (b"PUBSUB", b"CHANNELS" | b"SHARDCHANNELS") => {
                Self::Masters(Merge::Union)
            }
            (b"PUBSUB", b"NUMSUB" | b"SHARDNUMSUB") => Self::Masters(Merge::Counts),
            (b"RANDOMKEY", _) => Self::Masters(Merge::Random),

            (b"CLUSTER", b"SLOTS" | b"SHARDS" | b"NODES" | b"MYID") => Self::Map,
            (b"CLUSTER", b"INFO" | b"KEYSLOT") => Self::Slot,
            (b"CLUSTER" | b"MONITOR" | b"SYNC" | b"PSYNC" | b"REPLCONF" | b"SHUTDOWN", _)
            | (b"FAILOVER" | b"REPLICAOF" | b"SLAVEOF", _)
            | (b"ACL", b"SETUSER" | b"DELUSER" | b"LOAD" | b"SAVE")
            | (b"CLIENT", b"REPLY" | b"KILL" | b"UNBLOCK" | b"PAUSE" | b"UNPAUSE")
            | (b"SCRIPT", b"DEBUG") => Self::Node,
            _ => Self::Slot,
        }
    }
}
