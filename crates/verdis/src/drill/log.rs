//! The drill's bounded record of requests and what became of them.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::analysis::{FindingCounts, analyse};
use super::request::{LoggedRequest, ReplyKind, Request};
use super::{Event, Finding};

const MAX_ENTRIES: usize = 500_000;
const MAX_EVENTS: usize = 50;

pub(super) struct Log {
    started: Instant,
    entries: Vec<LoggedRequest>,
    /// The number of `entries[0]`.
    first: u64,
    /// When each connection that a fault hit was cut off.
    faults: HashMap<u64, Duration>,
    /// The findings among entries that were dropped to bound memory.
    earlier: FindingCounts,
    events: Vec<Event>,
    pub(super) fired: u64,
}

impl Default for Log {
    fn default() -> Self {
        Self {
            started: Instant::now(),
            entries: Vec::new(),
            first: 0,
            faults: HashMap::new(),
            earlier: BTreeMap::new(),
            events: Vec::new(),
            fired: 0,
        }
    }
}

impl Log {
    /// Forgets all. Numbers go on rising, since answers to old requests may still come.
    pub(super) fn restart(&mut self) {
        *self = Self { first: self.first + self.entries.len() as u64, ..Self::default() };
    }

    pub(super) fn add(&mut self, connection: u64, request: Request) -> u64 {
        if self.entries.len() >= MAX_ENTRIES {
            self.earlier = self.tally();
            self.first += self.entries.len() as u64;
            self.entries.clear();
            self.faults.clear();
        }
        self.entries.push(LoggedRequest {
            connection,
            at: self.started.elapsed(),
            request,
            answer: ReplyKind::None,
            is_relayed: false,
        });
        self.first + self.entries.len() as u64 - 1
    }

    pub(super) fn answer(&mut self, number: u64, answer: ReplyKind, is_relayed: bool) {
        let index = number.checked_sub(self.first).and_then(|index| usize::try_from(index).ok());
        if let Some(entry) = index.and_then(|index| self.entries.get_mut(index)) {
            (entry.answer, entry.is_relayed) = (answer, is_relayed);
        }
    }

    pub(super) fn fault(&mut self, connection: u64, text: String) {
        self.fired += 1;
        self.faults.insert(connection, self.started.elapsed());
        self.event(connection, text);
    }

    pub(super) fn event(&mut self, connection: u64, text: String) {
        if self.events.len() < MAX_EVENTS * 2 {
            self.events.push(Event { at: self.started.elapsed(), connection, text });
        }
    }

    fn tally(&self) -> FindingCounts {
        let mut tally = self.earlier.clone();
        analyse(&self.entries, &self.faults, &mut tally);
        tally
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let finding =
            |((kind, certainty, command), (count, _))| Finding { kind, certainty, command, count };
        self.tally().into_iter().map(finding).collect()
    }

    pub(super) fn timeline(&self) -> Vec<Event> {
        let mut events: Vec<_> = self
            .tally()
            .into_values()
            .map(|(_, first)| first)
            .chain(self.events.iter().cloned())
            .collect();
        events.sort_by_key(|event| event.at);
        events
    }
}
