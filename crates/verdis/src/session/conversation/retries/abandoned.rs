//! The pipelines that callers have given up on, for as long as a retry may come.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::later_writes::LaterWrite;
use super::pipeline::{Outcome, Pipeline};
use crate::connection::lock;

/// How long a pipeline is remembered. While callers keep failing they cannot retry, so that time starts
/// anew with each failure, up to `LONGEST`. A session's key outlives that.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
const LONGEST: Duration = Duration::from_secs(120);
/// Past either, the oldest is forgotten.
const MAX_PIPELINES: usize = 10_000;
const MAX_BYTES: usize = 128 << 20;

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
    pub(super) stored: Instant,
}

impl Record {
    /// The entries at which a retry can start.
    pub(super) fn starts(&self) -> impl Iterator<Item = usize> {
        let Pipeline { starts, delivered, entries, .. } = &self.pipeline;
        let earlier = starts.iter().copied().filter(move |start| start < delivered);
        earlier.chain(Some(*delivered).filter(|&start| start < entries.len()))
    }

    fn digests(&self) -> Vec<u64> {
        let starts = self.starts().map(|start| self.pipeline.entries[start].unit.digest);
        starts.chain(self.pipeline.followed.iter().map(|followed| followed.key)).collect()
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
        self.put(self.last_number, record);
        while (self.records.len() > MAX_PIPELINES || self.bytes > MAX_BYTES)
            && let Some(&oldest) = self.records.keys().next()
        {
            self.take(oldest);
        }
    }

    fn put(&mut self, number: u64, record: Record) {
        self.index.extend(record.digests().into_iter().map(|digest| (digest, number)));
        self.bytes += record.bytes();
        self.records.insert(number, record);
    }

    /// Gives these entries of a record to a retry. The others stay, since another caller's new write may
    /// have matched a part, and the true retry is still to come.
    pub(super) fn claim(&mut self, number: u64, range: Range<usize>) -> Option<Pipeline> {
        let mut record = self.take(number)?;
        let pipeline = &mut record.pipeline;
        let part = pipeline.split_off(range.clone());
        // Only the pipeline that the entries are part of can still come whole. If that starts as they do,
        // the caller sends one command over and over, and its next ones are new.
        let own_start = pipeline.starts.iter().copied().rfind(|&start| start <= range.start);
        let was_whole = range.start < pipeline.delivered;
        let digest = |index: usize| pipeline.entries[index].unit.digest;
        let can_come = |&start: &usize| {
            !was_whole && (start == range.start || digest(start) != digest(range.start))
        };
        pipeline.starts = own_start.filter(can_come).into_iter().collect();
        pipeline.delivered = range.end;
        pipeline.is_cut_short = false;
        let first = pipeline.starts.first().copied().unwrap_or(range.end);
        if range.end < record.care_ends
            || (first..range.start).any(|index| pipeline.needs_care(index))
        {
            self.put(number, record);
        }
        Some(part)
    }

    pub(super) fn get(&self, number: u64) -> Option<&Record> {
        self.records.get(&number)
    }

    fn take(&mut self, number: u64) -> Option<Record> {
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

    /// The caller writes to a key. Entries that this undoes must run when they come again.
    pub(super) fn note_write(&mut self, caller: &Caller, write: &LaterWrite) {
        for number in self.find(caller, write.key) {
            let Some(Record { pipeline, .. }) = self.records.get_mut(&number) else { continue };
            for followed in pipeline.followed.iter().filter(|followed| followed.is_undone_by(write))
            {
                pipeline.entries[followed.entry].outcome = Outcome::NotApplied;
            }
        }
    }

    /// The caller flushes its data, and with it the keys of sessions.
    pub(super) fn flushed(&mut self, caller: &Caller, database: Option<i64>) {
        let is_flushed = |record: &Record| {
            let Pipeline { calls_applied, calls_in_doubt, .. } = &record.pipeline;
            let mut calls = calls_applied.iter().chain(calls_in_doubt);
            record.caller == *caller
                && calls.all(|call| database.is_none_or(|one| one == call.place().0))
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
