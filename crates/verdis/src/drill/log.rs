//! The drill's bounded record of requests and what became of them.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::analysis::{FindingCounts, analyse, count};
use super::effect::has_data;
use super::request::{LoggedRequest, ReplyKind, Request, Role};
use super::{Event, Finding, FindingKind, losses};
use crate::resp::Reply;

const MAX_ENTRIES: usize = 500_000;
const MAX_EVENTS: usize = 50;
const MAX_WORDS: usize = 4_000_000;
/// How long a client may take to send a write again.
const RETRY_TIME: Duration = Duration::from_secs(10);

pub(super) struct Log {
    started: Instant,
    entries: Vec<LoggedRequest>,
    /// The number of `entries[0]`.
    first: u64,
    /// When each connection that a fault hit was cut off.
    faults: HashMap<u64, Duration>,
    /// The findings among entries that were dropped to bound memory.
    earlier: FindingCounts,
    /// The losses from faults up to this time have been reported by the program.
    accepted_until: Option<Duration>,
    /// How many words `entries` came with.
    words: usize,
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
            accepted_until: None,
            words: 0,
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

    pub(super) fn add(&mut self, connection: u64, mut request: Request) -> u64 {
        if self.entries.len() >= MAX_ENTRIES {
            self.earlier = self.tally(self.started.elapsed().saturating_sub(RETRY_TIME));
            self.words = 0;
            self.first += self.entries.len() as u64;
            self.entries.clear();
            self.faults.clear();
        }
        self.words += request.words.len();
        if self.words > MAX_WORDS {
            request.words = Box::default();
        }
        self.entries.push(LoggedRequest {
            connection,
            at: self.started.elapsed(),
            request,
            answer: ReplyKind::None,
            is_relayed: false,
            is_dropped: false,
            withheld_data: Box::default(),
        });
        self.first + self.entries.len() as u64 - 1
    }

    fn entry(&mut self, number: u64) -> Option<&mut LoggedRequest> {
        self.entries.get_mut(usize::try_from(number.checked_sub(self.first)?).ok()?)
    }

    pub(super) fn drop_request(&mut self, number: u64) {
        if let Some(entry) = self.entry(number) {
            entry.is_dropped = true;
        }
    }

    /// The answer counts as withheld until it is [relayed](Self::relay_answer).
    pub(super) fn answer(&mut self, number: u64, reply: Reply<'_>) {
        let Some(entry) = self.entry(number) else { return };
        entry.answer = match reply.as_error() {
            Some(_) => ReplyKind::Error,
            None if reply.is_nil() => ReplyKind::Nil,
            None => ReplyKind::Fine,
        };
        entry.withheld_data = match entry.request.role {
            Role::Exec => reply.elements().map(has_data).collect(),
            _ => [has_data(reply)].into(),
        };
    }

    pub(super) fn relay_answer(&mut self, number: u64) {
        if let Some(entry) = self.entry(number) {
            entry.is_relayed = true;
            entry.withheld_data = Box::default();
        }
    }

    pub(super) fn accept_losses(&mut self) {
        self.accepted_until = Some(self.started.elapsed());
        self.earlier.retain(|(kind, ..), _| !kind.is_loss());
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

    /// A write that was dropped after `settled_until` may still be sent again.
    fn tally(&self, settled_until: Duration) -> FindingCounts {
        let mut tally = self.earlier.clone();
        analyse(&self.entries, &self.faults, &mut tally);
        let mut unreported = self.faults.clone();
        unreported.retain(|_, at| Some(*at) > self.accepted_until);
        for (kind, is_likely, entry) in losses::find(&self.entries, &unreported) {
            let (is_likely, text) = match kind {
                FindingKind::LostPop => (is_likely, "took something that the client never got"),
                _ if is_likely && entry.at <= settled_until => {
                    (true, "never reached the server, and was not sent again")
                }
                _ => (false, "never reached the server, and may not have been sent again"),
            };
            count(&mut tally, kind, is_likely, entry, text);
        }
        tally
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let finding =
            |((kind, certainty, command), (count, _))| Finding { kind, certainty, command, count };
        self.tally(Duration::MAX).into_iter().map(finding).collect()
    }

    pub(super) fn timeline(&self) -> Vec<Event> {
        let mut events =
            Vec::from_iter(self.tally(Duration::MAX).into_values().map(|(_, first)| first));
        events.extend(self.events.iter().cloned());
        events.sort_by_key(|event| event.at);
        events
    }
}
