//! Finds the abandoned pipeline that a caller's next commands repeat, if any.

use std::cmp::Reverse;
use std::time::Duration;

use super::abandoned::{Caller, Record, State};

/// Commands that have matched for this long are a retry, however the pipeline goes on.
const SURE_AFTER_BYTES: usize = 32 << 20;
/// Clients cut pipelines into pieces that are larger than this.
const PIECE_BYTES: usize = 4000;

/// `len` entries of the record `number`, from `start` on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Match {
    pub(super) number: u64,
    pub(super) start: usize,
    pub(super) len: usize,
}

/// A comparison of the caller's commands with those of each pipeline that starts like them.
#[derive(Debug)]
pub(super) struct Search {
    /// Those that match all commands so far.
    open: Vec<Match>,
    /// Those that stopped matching, and are a retry all the same.
    found: Vec<Match>,
    /// How many unread units it has seen, and the database that the next one is for.
    pub(super) units: usize,
    pub(super) database: i64,
    bytes: usize,
}

impl Search {
    /// `None` if no pipeline of the caller can start with the unit that has this digest.
    pub(super) fn start(
        state: &State,
        caller: &Caller,
        digest: u64,
        database: i64,
    ) -> Option<Self> {
        let mut open = Vec::new();
        for number in state.find(caller, digest) {
            let starts = state.get(number).into_iter().flat_map(Record::starts);
            open.extend(starts.map(|start| Match { number, start, len: 0 }));
        }
        let search = Self { open, found: Vec::new(), units: 0, database, bytes: 0 };
        (!search.open.is_empty()).then_some(search)
    }

    pub(super) fn compare(&mut self, state: &State, digest: u64, bytes: usize) {
        self.bytes += bytes;
        self.open.retain_mut(|one| {
            let Some(record) = state.get(one.number) else { return false };
            let next = record.pipeline.entries.get(one.start + one.len);
            if next.is_some_and(|entry| entry.unit.digest == digest) {
                one.len += 1;
                return true;
            }
            if one.is_retry_with_more(record) {
                self.found.push(*one);
            }
            false
        });
    }

    /// Whether more commands could change the result.
    pub(super) fn needs_more(&self, state: &State) -> bool {
        let is_decided = |one: &Match| {
            state
                .get(one.number)
                .is_none_or(|record| one.is_whole(record) && one.is_retry_with_more(record))
        };
        self.bytes < SURE_AFTER_BYTES && !self.open.iter().all(is_decided)
    }

    /// For how long the caller must send nothing, before its pipeline counts as ended.
    pub(super) fn pause(&self, state: &State) -> Duration {
        let mut open = self.open.iter().filter_map(|one| Some((one, state.get(one.number)?)));
        let millis = match self.bytes < PIECE_BYTES {
            true if open.any(|(one, record)| one.needs_care(record)) => 5,
            // A read that happens to start an abandoned pipeline must not wait.
            true => 0,
            false if open.any(|(one, record)| one.is_whole(record)) => 20,
            false => 500,
        };
        Duration::from_millis(millis)
    }

    /// The best match, given that no more commands of the pipeline follow.
    pub(super) fn best(self, state: &State) -> Option<Match> {
        let is_sure = self.bytes >= SURE_AFTER_BYTES;
        let rank = |(one, is_open): (Match, bool)| {
            let record = state.get(one.number).filter(|record| one.needs_care(record))?;
            let is_exact = is_open && (is_sure || one.is_whole(record));
            let fit = match one.start == record.pipeline.delivered {
                true if is_exact => Fit::Exact,
                true => Fit::Unanswered,
                false if is_exact && !self.may_be_chance(one, record) => Fit::Exact,
                false if !is_open => Fit::CutShort,
                false => return None,
            };
            Some(((fit, one.len, Reverse((one.number, one.start))), one))
        };
        let open = self.open.iter().map(|&one| (one, true));
        let matches = open.chain(self.found.iter().map(|&one| (one, false)));
        matches.filter_map(rank).max_by_key(|(rank, _)| *rank).map(|(_, one)| one)
    }

    /// A caller that sends the same commands over and over matches from each of its pieces. The length
    /// then fits one of them by chance, so only the first and the last count as a pipeline's start.
    fn may_be_chance(&self, one: Match, record: &Record) -> bool {
        let is_earlier = |other: &Match| other.number == one.number && other.start < one.start;
        record.pipeline.starts.last() != Some(&one.start) && self.open.iter().any(is_earlier)
    }
}

/// How well commands fit an abandoned pipeline, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// They repeat all that the caller had sent of it, and go on.
    CutShort,
    /// They repeat commands that had no reply. That is always safe.
    Unanswered,
    /// They repeat it to its end, and end there.
    Exact,
}

impl Match {
    fn is_whole(self, record: &Record) -> bool {
        self.start + self.len == record.pipeline.entries.len()
    }

    fn needs_care(self, record: &Record) -> bool {
        (self.start..self.start + self.len).any(|index| record.pipeline.needs_care(index))
    }

    /// Whether it is a retry although other commands follow. Writes whose replies were delivered are
    /// matched only by the very same pipeline, unless the caller had not sent all of that.
    fn is_retry_with_more(self, record: &Record) -> bool {
        match self.start == record.pipeline.delivered {
            true => self.start + self.len >= record.care_ends,
            false => record.pipeline.is_cut_short && self.is_whole(record),
        }
    }
}
