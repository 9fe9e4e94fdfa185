//! What a replay or a consumer keeps from one page to the next: its totals, its rate, and the keys seen.

use std::collections::HashSet;
use std::time::Instant;

use super::RunOptions;
use crate::pace::Pace;
use crate::streams::entry::{Entry, StreamId};
use crate::verdict::Error;

/// A run without an end or a store remembers at least so many keys, and about twice as many at most.
const RECENT_KEYS: usize = 100_000;
const MAX_LISTED: usize = 100;

pub(crate) struct RunState {
    pub(crate) options: RunOptions,
    /// The sink commits the checkpoint or tally, and the keys seen, together with its effects.
    pub(crate) is_exactly_once: bool,
    pub(crate) totals: Totals,
    /// Keys of delivered events that no store has yet.
    pub(crate) keys: HashSet<String>,
    /// What `keys` held when it was last full.
    older_keys: HashSet<String>,
    pace: Option<Pace>,
}

impl RunState {
    pub(crate) fn new(options: RunOptions, is_exactly_once: bool) -> Self {
        Self {
            pace: options.rate.map(|rate| Pace::new(rate, Instant::now())),
            options,
            is_exactly_once,
            totals: Totals::default(),
            keys: HashSet::new(),
            older_keys: HashSet::new(),
        }
    }

    /// Whether repeated events are found here, and not by the sink.
    pub(super) fn deduplicates(&self) -> bool {
        !self.options.rule.fields.is_empty() && !self.is_exactly_once
    }

    pub(super) fn has_seen(&self, key: &str) -> bool {
        self.keys.contains(key) || self.older_keys.contains(key)
    }

    /// For a run that has no end and no store, and so cannot keep every key.
    pub(crate) fn forget_old_keys(&mut self) {
        if self.keys.len() >= RECENT_KEYS {
            self.older_keys = std::mem::take(&mut self.keys);
        }
    }

    /// How many entries the options allow in the next page, after `tried` have counted towards the limit.
    pub(crate) fn page_room(&self, tried: u64) -> usize {
        let options = &self.options;
        // A burst keeps every concurrent handler busy, but is never more than one second's entries.
        let at_once = (options.concurrency as u64).min(options.rate.unwrap_or(u64::MAX));
        let burst = self.pace.map_or(u64::MAX, |pace| pace.burst().max(at_once));
        let room = burst.min(options.limit.saturating_sub(tried));
        usize::try_from(room).unwrap_or(usize::MAX).min(options.page_entries)
    }

    /// When the rate allows the next page, unless it does so already.
    pub(crate) fn next_page_at(&self) -> Option<Instant> {
        self.pace.map(|pace| pace.next_turn()).filter(|&time| time > Instant::now())
    }

    pub(crate) fn count_towards_rate(&mut self, entries: u64, started: Instant) {
        if let Some(pace) = &mut self.pace {
            pace.spend(entries, started);
        }
    }

    /// A stop cuts the sleep short.
    pub(crate) fn sleep_until(&self, time: Instant) -> impl Future<Output = ()> + use<> {
        let stop = self.options.stop.clone();
        async move {
            tokio::select! {
                () = tokio::time::sleep_until(time.into()) => {},
                () = stop => {},
            }
        }
    }
}

/// What became of the entries in a run's pages. A replay's summary explains each field.
#[derive(Clone, Debug, Default)]
pub(crate) struct Totals {
    pub(crate) delivered: u64,
    pub(crate) duplicates: u64,
    pub(crate) filtered: u64,
    pub(crate) unreadable: u64,
    pub(crate) failed: u64,
    pub(crate) last_id: Option<StreamId>,
    pub(crate) first_unreadable: Option<StreamId>,
    pub(crate) greatest_lateness: Option<u64>,
    pub(crate) first_failure: Option<Error>,
    pub(crate) partly_failed: Vec<StreamId>,
    pub(crate) left_out: Vec<Vec<u8>>,
    pub(crate) is_durable: Option<bool>,
    /// The fields that the options name, and that no entry has had. `None` before the first entry.
    pub(crate) absent_fields: Option<Vec<Vec<u8>>>,
}

impl Totals {
    pub(crate) fn tried(&self) -> u64 {
        self.delivered + self.failed
    }

    pub(crate) fn absent_fields(&self) -> impl Iterator<Item = &[u8]> {
        self.absent_fields.iter().flatten().map(Vec::as_slice)
    }

    #[inline]
    pub(super) fn note_fields(&mut self, entry: &Entry, options: &RunOptions) {
        let names = self.absent_fields.get_or_insert_with(|| options.named_fields());
        names.retain(|name| !matches!(entry.lookup(name), Ok(Some(_))));
    }

    pub(crate) fn note_partly_failed(&mut self, id: StreamId) {
        if self.partly_failed.len() < MAX_LISTED && !self.partly_failed.contains(&id) {
            self.partly_failed.push(id);
        }
    }

    pub(crate) fn note_left_out(&mut self, key: &[u8]) {
        if self.left_out.len() < MAX_LISTED && !self.left_out.iter().any(|known| known == key) {
            self.left_out.push(key.to_vec());
        }
    }
}
