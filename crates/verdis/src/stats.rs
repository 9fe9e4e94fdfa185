//! Counts what sessions have done about faults, and words it for the log.

use std::collections::HashSet;
use std::fmt;
use std::sync::Mutex;

use crate::process::lock;

/// Past this many servers and reasons, unguarded writes are only counted.
const MAX_LOGGED_REASONS: usize = 256;
/// Past this many events that wait for a log, further ones are only counted.
const MAX_BACKLOG: usize = 256;

/// What a client's sessions have done about faults, since it was built. A MULTI block counts as one write.
///
/// Get it from [`Client::stats`](crate::Client::stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Writes that had applied when they were sent again, and so would have doubled.
    pub saved_writes: u64,
    /// Writes that stayed in doubt.
    pub unknown_writes: u64,
    /// Writes that ran outside a session, where a cut would have left them in doubt.
    pub unguarded_writes: u64,
    /// Confirmed writes that the server no longer has, as after a failover.
    pub lost_writes: u64,
    /// How often writes went on without a replica that had died or fallen behind. This counts with
    /// or without sessions.
    pub replica_fallbacks: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventKind {
    Saved,
    Unknown,
    Unguarded,
    Lost,
    ReplicaFallback,
    /// It is logged, and counts nothing.
    Notice,
}

/// Something that happened to some writes.
#[derive(Clone, Debug)]
pub struct Event {
    pub(crate) kind: EventKind,
    pub(crate) writes: u64,
    /// It holds no keys or values.
    pub(crate) cause: String,
}

impl Event {
    /// The name of the counter that it adds to, which is empty if there is none.
    #[must_use]
    pub fn counter(&self) -> &'static str {
        match self.kind {
            EventKind::Saved => "saved_writes",
            EventKind::Unknown => "unknown_writes",
            EventKind::Unguarded => "unguarded_writes",
            EventKind::Lost => "lost_writes",
            EventKind::ReplicaFallback => "replica_fallbacks",
            EventKind::Notice => "",
        }
    }

    /// How much it adds.
    #[must_use]
    pub fn writes(&self) -> u64 {
        self.writes
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { writes, cause, .. } = self;
        let (noun, is) = if *writes == 1 { ("write", "is") } else { ("writes", "are") };
        match self.kind {
            EventKind::Saved => write!(f, "saved {writes} {noun} from applying twice: {cause}"),
            EventKind::Unknown => write!(f, "{writes} {noun} {is} unknown: {cause}"),
            EventKind::Unguarded => {
                write!(f, "some writes are unguarded, so a cut can leave them unknown: {cause}")
            }
            EventKind::Lost => write!(f, "{writes} confirmed {noun} {is} lost: {cause}"),
            EventKind::ReplicaFallback => {
                write!(f, "going on without a replica, so a failover can lose writes: {cause}")
            }
            EventKind::Notice => f.write_str(cause),
        }
    }
}

/// The totals of a client, a proxy or a Python process.
#[derive(Debug, Default)]
pub struct Counters {
    stats: Mutex<Stats>,
    logged_reasons: Mutex<HashSet<String>>,
    /// If set, what [`record`](Self::record) logs also waits here, for a log other than `tracing`.
    backlog: Option<Mutex<Vec<(String, Event)>>>,
}

impl Counters {
    pub(crate) fn with_backlog() -> Self {
        Self { backlog: Some(Mutex::default()), ..Self::default() }
    }

    /// The events that were logged since the last call of this, each with its server.
    pub fn take_backlog(&self) -> Vec<(String, Event)> {
        self.backlog.as_ref().map(|backlog| std::mem::take(&mut *lock(backlog))).unwrap_or_default()
    }

    /// The totals so far.
    pub fn stats(&self) -> Stats {
        *lock(&self.stats)
    }

    /// Counts an event, and returns whether to log it. Each reason for unguarded writes is logged once.
    pub fn count(&self, server: &str, event: &Event) -> bool {
        let mut stats = lock(&self.stats);
        *match event.kind {
            EventKind::Saved => &mut stats.saved_writes,
            EventKind::Unknown => &mut stats.unknown_writes,
            EventKind::Unguarded => &mut stats.unguarded_writes,
            EventKind::Lost => &mut stats.lost_writes,
            EventKind::ReplicaFallback => &mut stats.replica_fallbacks,
            EventKind::Notice => return true,
        } += event.writes;
        if event.kind != EventKind::Unguarded {
            return true;
        }
        let mut logged = lock(&self.logged_reasons);
        logged.len() < MAX_LOGGED_REASONS && logged.insert(format!("{server} {}", event.cause))
    }

    /// Counts events, and logs them with `tracing`.
    pub fn record(&self, server: &impl fmt::Display, events: Vec<Event>) {
        for event in events {
            let server = server.to_string();
            if self.count(&server, &event) {
                tracing::warn!(target: "verdis::session", server, counter = event.counter(), "{event}");
                if let Some(mut backlog) = self.backlog.as_ref().map(lock)
                    && backlog.len() < MAX_BACKLOG
                {
                    backlog.push((server, event));
                }
            }
        }
    }
}
