//! Confirms a write only once a failover would keep it. No I/O.
//!
//! Sentinel prefers a replica's priority to its offset, and a Cluster's ranking is only a head start. So
//! any replica can be promoted, and a write waits for all of them.
//!
//! | File | Job |
//! |---|---|
//! | this one | what all connections to a master know of its replicas |
//! | `wait` | what one connection asks after its writes, and what the answers mean |
//! | `info`, `cluster` | read INFO and CLUSTER NODES |
//! | `held` | keeps back the replies of a connection whose user reads the frames itself |

mod cluster;
mod held;
mod info;
#[cfg(test)]
mod tests;
mod wait;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub(crate) use held::{HeldReplies, Release};
use info::Replication;
pub(crate) use wait::{ReplicaWait, WaitStep, may_write};

use super::lock;
use crate::stats::{Event, EventKind};

/// How often a master that is written to is asked for its replicas.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Without INFO, that takes a WAIT that runs out. So it is done seldom, unless a replica is missed.
const PROBE_EVERY: Duration = Duration::from_secs(300);
const PROBE_MISSED_EVERY: Duration = Duration::from_secs(10);
/// A replica that is too slow each time is left out for longer and longer, up to this.
const LONGEST_ABSENCE: Duration = Duration::from_secs(64);
/// How long writes wait for a replica. With the server's coarse timer, that stays under a timeout of 1 s.
const PATIENCE: Duration = Duration::from_millis(800);
/// The same, where a number of replicas was asked for.
const PATIENCE_FOR_COUNT: Duration = Duration::from_secs(2);
/// A shortfall that no connection has seen for this long is over.
const SHORTFALL_ENDS_AFTER: Duration = Duration::from_secs(3);

/// What those who would elect a new master know of this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contact {
    /// They know of no replica that they could promote.
    NoReplicas,
    InTouch,
    /// It may be cut off from them, and about to be replaced.
    OutOfTouch,
}

/// Tells whether the Sentinels have heard from one master since a given moment.
#[derive(Clone)]
pub struct Witness(pub(crate) Arc<dyn Fn(Instant) -> Contact + Send + Sync>);

impl fmt::Debug for Witness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Witness")
    }
}

/// The replicas of one master, as all connections to it know them.
#[derive(Debug)]
pub struct Replicas {
    /// How many to wait for, if not for all.
    wanted: Option<u32>,
    patience: Duration,
    state: Mutex<State>,
    /// Whoever confirms a write next reports them, since the connection that caused them may have no caller.
    events: Mutex<Vec<Event>>,
    has_events: AtomicBool,
}

impl Replicas {
    /// Waits for `wanted` replicas, or by default for all. A caller with this `timeout` is not kept
    /// waiting for one until that runs out.
    #[must_use]
    pub fn new(wanted: Option<u32>, timeout: Duration) -> Arc<Self> {
        let patience = if wanted.is_some() { PATIENCE_FOR_COUNT } else { PATIENCE };
        let patience = patience.min(timeout.saturating_sub(Duration::from_millis(200)));
        let (state, events, has_events) = Default::default();
        Arc::new(Self { wanted, patience, state, events, has_events })
    }

    fn tell(&self, event: Option<Event>) {
        if let Some(event) = event {
            lock(&self.events).push(event);
            self.has_events.store(true, Relaxed);
        }
    }

    fn take_events(&self) -> Vec<Event> {
        match self.has_events.load(Relaxed) && self.has_events.swap(false, Relaxed) {
            true => std::mem::take(&mut lock(&self.events)),
            false => Vec::new(),
        }
    }
}

#[derive(Debug, Default)]
struct State {
    /// The id of the master's history, which a promotion or restart changes.
    master: Option<String>,
    /// How many replicas a write waits for.
    required: u32,
    /// `None` before the first look, and after a connection was lost.
    next_look: Option<Instant>,
    /// The master's offset at the last look.
    offset: u64,
    /// Set while writes go on without a replica: from when on it may count again.
    absent_until: Option<Instant>,
    /// How long it was last left out, unless a write has waited for it successfully since.
    last_absence: Duration,
    /// When connections first and last found too few replicas.
    shortfall: Option<(Instant, Instant)>,
    has_told_of_denial: bool,
}

impl State {
    fn is_look_due(&self, now: Instant) -> bool {
        self.next_look.is_none_or(|moment| moment <= now)
    }

    /// Returns when the shortfall began. A caller with a short timeout never sees it last on one connection.
    fn note_shortfall(&mut self, since: Instant, now: Instant) -> Instant {
        let ongoing = self.shortfall.filter(|(_, last)| now < *last + SHORTFALL_ENDS_AFTER);
        let first = ongoing.map_or(since, |(first, _)| first.min(since));
        self.shortfall = Some((first, now));
        first
    }

    fn note_wait_met(&mut self) {
        self.shortfall = None;
        if self.absent_until.is_none() {
            self.last_absence = Duration::ZERO;
        }
    }

    /// Takes a look at a master that is known, and counts the replicas that have come or come back.
    fn update(&mut self, seen: &Replication, wanted: Option<u32>, now: Instant) -> Option<Event> {
        let ready = match self.absent_until {
            Some(until) if now < until => 0,
            Some(_) => seen.at_offset(self.offset),
            None => seen.alive(),
        };
        self.note_look(seen, now);
        self.raise_to(ready.min(wanted.unwrap_or(u32::MAX)), wanted.unwrap_or(seen.online()))
    }

    fn note_look(&mut self, seen: &Replication, now: Instant) {
        self.offset = seen.offset;
        self.next_look = Some(now + LOOK_EVERY);
    }

    fn plan_probe(&mut self, now: Instant) {
        let is_missed = self.absent_until.is_some();
        self.next_look = Some(now + if is_missed { PROBE_MISSED_EVERY } else { PROBE_EVERY });
    }

    fn raise_to(&mut self, count: u32, all: u32) -> Option<Event> {
        if count <= self.required {
            return None;
        }
        self.required = count;
        let was_absent = self.absent_until.is_some();
        self.absent_until.take_if(|_| count >= all);
        let cause = format!("a replica is back, and writes wait for {count} again");
        was_absent.then_some(Event { kind: EventKind::Notice, writes: 0, cause })
    }

    /// From now on writes wait for only `count` replicas.
    fn fall_back(&mut self, count: u32, cause: &str, now: Instant) -> Event {
        self.required = count;
        self.shortfall = None;
        self.last_absence = (self.last_absence * 2).clamp(LOOK_EVERY, LONGEST_ABSENCE);
        self.absent_until = Some(now + self.last_absence);
        Event { kind: EventKind::ReplicaFallback, writes: 1, cause: cause.to_owned() }
    }
}
