//! What callers were told, and what the servers hold. No type of the library appears here.

use std::collections::HashMap;
use std::sync::Arc;

use crate::layout::Place;

/// Names one write, which appends this number to a list. So the lists show how often it ran and in
/// what order, and its reply, the list's length, shows where to find it.
pub(crate) type Effect = i64;

/// What one call was told about one effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
pub(crate) enum Word {
    Confirmed,
    /// Another call had applied it.
    Duplicate,
    /// It ran once, and its reply was not kept.
    RanWithoutReply,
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

impl Word {
    pub(crate) fn says_it_ran(self) -> bool {
        matches!(self, Self::Confirmed | Self::Duplicate | Self::RanWithoutReply)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    Plain,
    Once,
    Transaction,
    Sequence,
    Job,
    OnceJob,
    RedisSink,
    Session,
    Proxy,
    Python,
    /// A caller of the proxy or of Python that sends again after its own timeout.
    Retrying,
}

impl Source {
    /// Whether the server records the write beside its effect. A failover then loses both or
    /// neither, and what it lost may be sent again.
    pub(crate) fn is_recorded(self) -> bool {
        !matches!(self, Self::Plain | Self::Job)
    }

    pub(crate) fn always_has_reply(self) -> bool {
        !matches!(self, Self::OnceJob | Self::RedisSink)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub(crate) effect: Effect,
    pub(crate) source: Source,
    pub(crate) word: Word,
    pub(crate) reply: Option<i64>,
    /// No failover may lose it: Verdis waited for the replicas, or its job vouched for it afterwards.
    pub(crate) must_survive: bool,
    /// Its caller asked for a number of replicas, and was not told that they have it.
    pub(crate) is_told_fragile: bool,
    /// This is a follow-up's answer, in the place of an unknown.
    pub(crate) was_unknown: bool,
    /// For whoever reads a violation.
    pub(crate) note: Option<Arc<str>>,
}

impl Claim {
    pub(crate) fn new(effect: Effect, source: Source, word: Word) -> Self {
        let (reply, note) = (None, None);
        let (must_survive, is_told_fragile, was_unknown) = (false, false, false);
        Self { effect, source, word, reply, must_survive, is_told_fragile, was_unknown, note }
    }

    pub(crate) fn note(&self) -> &str {
        self.note.as_deref().unwrap_or("no trouble")
    }
}

/// One attempt of a transaction: it read a counter, and queued the next number beside its effect.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Update {
    pub(crate) effect: Effect,
    pub(crate) counter: usize,
    pub(crate) read: i64,
}

/// One new write of an effect that is sent many times, with the very same bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Repeat {
    pub(crate) effect: Effect,
    /// Set if it was confirmed.
    pub(crate) reply: Option<i64>,
}

impl Repeat {
    pub(crate) const PLACE: Place = Place { tag: 0, database: 0 };
}

/// A transaction was told that another call had committed its id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FoundCommit {
    /// The attempts of all calls with that id.
    pub(crate) rivals: Vec<Effect>,
    pub(crate) reply: Option<i64>,
    pub(crate) must_survive: bool,
    pub(crate) is_told_fragile: bool,
}

/// One blocking pop. A job is named by the effect that was in a group with its push.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pop {
    pub(crate) source: Source,
    pub(crate) queues: Vec<String>,
    /// How many jobs it asked for.
    pub(crate) count: usize,
    /// It puts its job in a working list.
    pub(crate) moves: bool,
    pub(crate) end: PopEnd,
    /// No failover may undo it.
    pub(crate) must_survive: bool,
    /// The newest effect at its end.
    pub(crate) ended: Effect,
    pub(crate) note: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum PopEnd {
    Took {
        queue: String,
        jobs: Vec<Effect>,
    },
    Nothing,
    NotRun,
    /// The worker left before it had a reply.
    GaveUp,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StoredJob {
    pub(crate) job: Effect,
    pub(crate) key: String,
    pub(crate) spot: Spot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Spot {
    Waiting,
    Working,
    /// In one of Verdis's own lists.
    Held,
}

/// A replay of the entries numbered `first..=last` to a closure or a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) first: u64,
    pub(crate) last: u64,
    pub(crate) seen: Vec<u64>,
    /// The count in its summary, if there is one that covers it all.
    pub(crate) delivered: Option<u64>,
    pub(crate) is_finished: bool,
}

/// Something that is wrong whatever the servers hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Incident {
    Hung(String),
    /// Clients kept writing to a master that Sentinel had replaced.
    StayedOnOldMaster,
    /// A session left a write unknown, though it had its key and retries to spare.
    DoubtInSession(String),
    /// A program ended in a way that nothing explains, or never finished. With all that it said.
    BadExit(String),
}

#[derive(Debug, Default)]
pub(crate) struct History {
    pub(crate) claims: Vec<Claim>,
    /// Effects that run all or not at all.
    pub(crate) groups: Vec<Vec<Effect>>,
    /// Effects of which one at most may run: the attempts of a transaction and of its duplicates.
    pub(crate) rivals: Vec<Vec<Effect>>,
    /// Effects that run in this order where they share a key.
    pub(crate) orders: Vec<Vec<Effect>>,
    /// Effects of which none may be left without those before it.
    pub(crate) chains: Vec<Vec<Effect>>,
    pub(crate) updates: Vec<Update>,
    pub(crate) repeats: Vec<Repeat>,
    pub(crate) found_commits: Vec<FoundCommit>,
    /// Each job that was sent, with its queue.
    pub(crate) pushes: Vec<(Effect, String)>,
    pub(crate) pops: Vec<Pop>,
    pub(crate) readings: Vec<Reading>,
    pub(crate) incidents: Vec<Incident>,
}

impl History {
    pub(crate) fn absorb(&mut self, other: Self) {
        self.claims.extend(other.claims);
        self.groups.extend(other.groups);
        self.rivals.extend(other.rivals);
        self.orders.extend(other.orders);
        self.chains.extend(other.chains);
        self.updates.extend(other.updates);
        self.repeats.extend(other.repeats);
        self.found_commits.extend(other.found_commits);
        self.pushes.extend(other.pushes);
        self.pops.extend(other.pops);
        self.readings.extend(other.readings);
        self.incidents.extend(other.incidents);
    }
}

/// One time that an effect ran.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) effect: Effect,
    pub(crate) key: Arc<str>,
    /// Counted from 1, so it is also the write's reply.
    pub(crate) position: i64,
    /// A master had it, and the server that took its place did not.
    pub(crate) is_lost: bool,
    /// It is in another database than its caller chose.
    pub(crate) is_misplaced: bool,
}

/// The servers' data once nothing is on its way any more.
#[derive(Debug, Default)]
pub(crate) struct Truth {
    pub(crate) runs: HashMap<Effect, Vec<Run>>,
    pub(crate) counters: Vec<i64>,
    pub(crate) jobs: Vec<StoredJob>,
    /// A job is here once for each failover after which it was not where it had been.
    pub(crate) displaced_jobs: Vec<Effect>,
}

impl Truth {
    pub(crate) fn new(runs: impl IntoIterator<Item = Run>, counters: Vec<i64>) -> Self {
        let mut truth = Self { counters, ..Self::default() };
        runs.into_iter().for_each(|run| truth.runs.entry(run.effect).or_default().push(run));
        truth
    }

    pub(crate) fn runs_of(&self, effect: Effect) -> &[Run] {
        self.runs.get(&effect).map_or(&[], Vec::as_slice)
    }

    /// The first run that is still there.
    pub(crate) fn kept(&self, effect: Effect) -> Option<&Run> {
        self.runs_of(effect).iter().find(|run| !run.is_lost)
    }
}
