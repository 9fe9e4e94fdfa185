//! The pipelines that callers have given up on, for as long as a retry may come.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::pipeline::{Outcome, Pipeline};
use super::repeat::Repeat;
use crate::connection::lock;

/// How long a pipeline is remembered. While callers keep failing they cannot retry, so that time starts
/// anew with each failure, up to `LONGEST`. A session's key outlives that.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
const LONGEST: Duration = Duration::from_secs(120);
/// Past either, the oldest is forgotten.
const MAX_PIPELINES: usize = 10_000;
const MAX_BYTES: usize = 128 << 20;
/// A longer pipeline does not come twice by chance, so later writes to its keys are not followed.
const MAX_FOLLOWED_ENTRIES: usize = 64;

/// Who sent a pipeline. Only the same caller can retry it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Caller {
    /// What the driver knows, such as the client's host, or the server and its login.
    pub(super) origin: Arc<[u8]>,
    pub(super) user: Option<Arc<[u8]>>,
    pub(super) is_resp3: bool,
}

/// The pipelines that the callers of one process or proxy have given up on.
#[derive(Debug, Default)]
pub struct Abandoned {
    state: Mutex<State>,
    /// Spares commands the lock in the usual case.
    has_any: AtomicBool,
}

#[derive(Debug, Default)]
pub(super) struct State {
    /// By number, so oldest first.
    records: BTreeMap<u64, Record>,
    /// A digest and a record's number, for each entry at which a retry can start, and each followed key.
    index: BTreeSet<(u64, u64)>,
    last_number: u64,
    bytes: usize,
    last_failure: Option<Instant>,
}

#[derive(Debug)]
pub(super) struct Record {
    pub(super) caller: Caller,
    pub(super) pipeline: Pipeline,
    /// The entries up to here include all that need care.
    pub(super) care_ends: usize,
    stored: Instant,
}

impl Record {
    pub(super) fn starts(&self) -> impl Iterator<Item = usize> {
        let Pipeline { starts, delivered, .. } = &self.pipeline;
        starts.iter().copied().filter(move |start| start < delivered).chain([*delivered])
    }

    fn digests(&self) -> Vec<u64> {
        let entries = &self.pipeline.entries;
        let followed = entries.iter().filter(|_| entries.len() <= MAX_FOLLOWED_ENTRIES);
        let starts = self.starts().map(|start| entries[start].unit.digest);
        starts.chain(followed.map(|entry| entry.unit.key)).collect()
    }

    fn bytes(&self) -> usize {
        self.pipeline.bytes() + 1024
    }
}

impl Abandoned {
    /// A caller has failed to reach its server.
    pub fn note_failure(&self, now: Instant) {
        self.with(now, |state| state.last_failure = Some(now));
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_any.load(Relaxed)
    }

    pub(super) fn with<T>(&self, now: Instant, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        state.forget_old(now);
        let result = work(&mut state);
        self.has_any.store(!state.records.is_empty(), Relaxed);
        result
    }
}

impl State {
    /// Keeps `pipeline` if a retry of it needs care.
    pub(super) fn insert(&mut self, caller: Caller, pipeline: Pipeline, now: Instant) {
        let last = (0..pipeline.entries.len()).rfind(|&index| pipeline.needs_care(index));
        let Some(last) = last.filter(|_| pipeline.delivered < pipeline.entries.len()) else {
            return;
        };
        let record = Record { caller, pipeline, care_ends: last + 1, stored: now };
        self.last_number += 1;
        self.index.extend(record.digests().into_iter().map(|digest| (digest, self.last_number)));
        self.bytes += record.bytes();
        self.records.insert(self.last_number, record);
        while (self.records.len() > MAX_PIPELINES || self.bytes > MAX_BYTES)
            && let Some(&oldest) = self.records.keys().next()
        {
            self.take(oldest);
        }
    }

    pub(super) fn get(&self, number: u64) -> Option<&Record> {
        self.records.get(&number)
    }

    pub(super) fn take(&mut self, number: u64) -> Option<Record> {
        let record = self.records.remove(&number)?;
        for digest in record.digests() {
            self.index.remove(&(digest, number));
        }
        self.bytes -= record.bytes();
        Some(record)
    }

    /// The numbers of the caller's records that are filed under `digest`.
    pub(super) fn find(&self, caller: &Caller, digest: u64) -> Vec<u64> {
        let numbers = self.index.range((digest, 0)..=(digest, u64::MAX)).map(|&(_, number)| number);
        numbers
            .filter(|&number| self.get(number).is_some_and(|one| one.caller == *caller))
            .collect()
    }

    /// The caller replaces the value of a key. What abandoned commands did to it is then gone, so the
    /// same commands must run when they come again.
    pub(super) fn key_replaced(&mut self, caller: &Caller, key: u64) {
        for number in self.find(caller, key) {
            let entries = self.records.get_mut(&number).map(|one| &mut one.pipeline.entries);
            for entry in entries.into_iter().flatten().filter(|entry| entry.unit.key == key) {
                // An element that was taken is still owed to the caller.
                if entry.unit.repeat != Repeat::Takes {
                    entry.outcome = Outcome::NotApplied;
                }
            }
        }
    }

    /// The caller flushes its data, and with it the keys of sessions.
    pub(super) fn flushed(&mut self, caller: &Caller, database: Option<i64>) {
        let is_flushed = |record: &Record| {
            let Pipeline { calls_applied, calls_in_doubt, .. } = &record.pipeline;
            let mut calls = calls_applied.iter().chain(calls_in_doubt);
            record.caller == *caller
                && calls.all(|call| database.is_none_or(|one| one == call.place.0))
        };
        let numbers: Vec<_> = self
            .records
            .iter()
            .filter(|(_, one)| is_flushed(one))
            .map(|(&number, _)| number)
            .collect();
        for number in numbers {
            self.take(number);
        }
    }

    fn forget_old(&mut self, now: Instant) {
        while let Some((&number, record)) = self.records.first_key_value() {
            let since = self.last_failure.map_or(record.stored, |last| last.max(record.stored));
            if now < (since + REMEMBERED_FOR).min(record.stored + LONGEST) {
                return;
            }
            self.take(number);
        }
    }
}
