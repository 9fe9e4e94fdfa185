//! The entries that a consumer holds, and what a failure costs each of them. No I/O.
//!
//! A failure of unclear cause makes its entry a *suspect*, until the sink delivers another entry and so
//! shows that it works. Too many suspects are an outage, and get their deliveries back.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::backlog::Failing;
use crate::streams::entry::{Entry, FailureKind, SinkError, StreamId};
use crate::streams::sink::OutageThreshold;
use crate::streams::sink::tally::{OrderKey, Span};

const FIRST_PAUSE: Duration = Duration::from_millis(250);

/// While so many failed entries wait for another try, no more are taken.
const MAX_WAITING: usize = 10_000;
const MAX_WAITING_IN_AN_OUTAGE: usize = 1000;
const MAX_WAITING_BYTES: usize = 8 << 20;

/// Added to an entry's count on the server during its last delivery, and so left there by a crash.
/// A count alone cannot tell that from deliveries that other programs or settings have used up.
const LAST_DELIVERY: u64 = 1_000_000_000;

#[derive(Clone, Debug, Default)]
pub(super) struct RetryRules {
    pub(super) max_deliveries: u64,
    pub(super) has_dead_letter: bool,
    pub(super) longest_pause: Duration,
    pub(super) outage_threshold: OutageThreshold,
    pub(super) order_by: Option<Vec<u8>>,
}

pub(super) struct Held {
    pub(super) stream: usize,
    pub(super) entry: Entry,
    pub(super) key: OrderKey,
    /// The group has nothing unfinished between this id and the entry.
    pub(super) after: StreamId,
    /// The deliveries that it has used up, without the one in progress.
    pub(super) used: u64,
    /// Earlier deliveries that do not count towards `max_deliveries`.
    forgiven: u64,
    /// The server has not counted the coming delivery.
    pub(super) is_uncounted: bool,
    /// It comes from the pending list, so its earlier deliveries may have ended in crashes.
    pub(super) is_claimed: bool,
    pub(super) is_in_dead_letter: bool,
    pub(super) failure: Option<Box<LastFailure>>,
}

pub(super) struct LastFailure {
    pub(super) error: SinkError,
    count: u32,
    retry_at: Instant,
    /// At its first failure of unclear cause: the consumer's `deliveries`, and its own `used`.
    suspected: Option<(u64, u64)>,
}

impl Held {
    pub(super) fn fresh(stream: usize, entry: Entry, after: StreamId) -> Self {
        let (is_uncounted, is_claimed, is_in_dead_letter) = (false, false, false);
        Self {
            stream,
            entry,
            key: OrderKey::default(),
            after,
            used: 0,
            forgiven: 0,
            is_uncounted,
            is_claimed,
            is_in_dead_letter,
            failure: None,
        }
    }

    pub(super) fn claimed(stream: usize, entry: Entry, after: StreamId, used: u64) -> Self {
        Self { used, is_uncounted: true, is_claimed: true, ..Self::fresh(stream, entry, after) }
    }

    pub(super) fn id(&self) -> StreamId {
        self.entry.id()
    }

    /// How often it has been delivered, without the delivery in progress.
    pub(super) fn deliveries(&self) -> u64 {
        self.used + self.forgiven
    }

    /// Its id, and the deliveries that the server should count for it.
    pub(super) fn count(&self) -> (StreamId, u64) {
        (self.id(), self.deliveries())
    }

    pub(super) fn span(&self) -> Span {
        Span { after: self.after, through: self.id() }
    }

    pub(super) fn has_applied_in_part(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.error.has_applied_in_part)
    }

    /// Its `used` from before it became a suspect, if it still is one.
    fn used_before_suspicion(&self, deliveries: u64) -> Option<u64> {
        let (since, used) = self.failure.as_ref()?.suspected?;
        (since == deliveries).then_some(used)
    }
}

#[derive(Default)]
pub(super) struct PendingEntries {
    rules: RetryRules,
    /// For the sink: entries of one stream, in order.
    pub(super) ready: VecDeque<Held>,
    /// Failed, and waiting for another try or for the sink to show that it works.
    waiting: Vec<Held>,
    /// For the dead letter.
    pub(super) exhausted: VecDeque<Held>,
    deliveries: u64,
    suspects: usize,
    /// The suspects that were given up since the sink last showed that it works.
    pub(super) suspects_given_up: u64,
    /// The last error, while there are so many suspects that the sink counts as down.
    pub(super) outage: Option<SinkError>,
}

impl PendingEntries {
    pub(super) fn new(rules: RetryRules) -> Self {
        Self { rules, ..Self::default() }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Held> {
        self.ready.iter().chain(&self.waiting).chain(&self.exhausted)
    }

    pub(super) fn has_entries_of(&self, stream: usize) -> bool {
        self.all().any(|held| held.stream == stream)
    }

    pub(super) fn failing(&self, stream: usize) -> Failing {
        let mut failing = Failing::new();
        for held in self.waiting.iter().chain(&self.exhausted).filter(|held| held.stream == stream)
        {
            let first = failing.entry(held.key).or_insert(held.id());
            *first = held.id().min(*first);
        }
        failing
    }

    /// Takes out all entries of a stream, except those that the dead letter must still get or has got.
    pub(super) fn remove_stream(&mut self, stream: usize) -> Vec<Held> {
        let is_meant = |held: &Held| {
            held.stream == stream && !held.has_applied_in_part() && !held.is_in_dead_letter
        };
        let mut removed: Vec<_> = self.waiting.extract_if(.., |held| is_meant(held)).collect();
        for list in [&mut self.ready, &mut self.exhausted] {
            let (meant, others): (VecDeque<_>, _) = list.drain(..).partition(is_meant);
            removed.extend(meant);
            *list = others;
        }
        let is_suspect = |held: &&Held| held.used_before_suspicion(self.deliveries).is_some();
        self.suspects = self.suspects.saturating_sub(removed.iter().filter(is_suspect).count());
        // No entry would show the end of the outage.
        if self.all().next().is_none() {
            self.outage = None;
        }
        removed
    }

    pub(super) fn has_room(&self) -> bool {
        let most = if self.outage.is_some() { MAX_WAITING_IN_AN_OUTAGE } else { MAX_WAITING };
        self.waiting.len() < most
            && self.waiting.iter().map(|held| held.entry.size()).sum::<usize>() < MAX_WAITING_BYTES
    }

    /// An entry goes to the dead letter untried only if its last delivery ended in a crash. Without a
    /// dead letter there is nowhere to put it, so it is always tried.
    pub(super) fn take(&mut self, mut held: Held) {
        if let Some(field) = &self.rules.order_by {
            held.key = OrderKey::of(&held.entry, field);
        }
        let has_crashed = held.used >= LAST_DELIVERY;
        held.used %= LAST_DELIVERY;
        if self.rules.has_dead_letter && held.used >= self.rules.max_deliveries {
            if has_crashed {
                return self.exhausted.push_back(held);
            }
            held.forgiven = held.used + 1 - self.rules.max_deliveries;
            held.used -= held.forgiven;
        }
        self.ready.push_back(held);
    }

    fn goes_alone(&self, held: &Held) -> bool {
        self.rules.has_dead_letter && held.is_claimed && held.used + 1 >= self.rules.max_deliveries
    }

    /// What the server is to count while the entry is with the sink.
    pub(super) fn count_in_delivery(&self, held: &Held) -> u64 {
        held.deliveries() + 1 + if self.goes_alone(held) { LAST_DELIVERY } else { 0 }
    }

    /// How many of the ready entries may go to the sink together. One on its last delivery goes
    /// alone, so that an entry which crashes its consumers takes no other to the dead letter.
    pub(super) fn page_len(&self, most: usize) -> usize {
        let goes_alone = |held: &Held| self.goes_alone(held);
        let page = self.ready.iter().take(most);
        page.clone().position(goes_alone).map_or(page.len(), |before| before.max(1))
    }

    pub(super) fn delivered(&mut self) {
        self.deliveries += 1;
        self.suspects = 0;
        self.outage = None;
        self.suspects_given_up = 0;
    }

    /// Takes back an entry that failed by its own fault, or for an unclear cause.
    pub(super) fn failed(&mut self, mut held: Held, error: SinkError, now: Instant) {
        let (count, mut suspected) =
            held.failure.take().map_or((0, None), |last| (last.count, last.suspected));
        let mut is_charged = true;
        if let FailureKind::Unclear { limit } = error.kind {
            self.suspects += usize::from(suspected.is_none());
            suspected.get_or_insert((self.deliveries, held.used));
            // In order, each key has one suspect at a time, and there may be few keys.
            let earlier = if self.rules.order_by.is_some() { self.suspects_given_up } else { 0 };
            if self.suspects + earlier as usize >= self.rules.outage_threshold.or(limit) {
                self.declare_outage(&error);
                is_charged = false;
            }
        } else {
            suspected = None;
        }
        let pause = FIRST_PAUSE.saturating_mul(1 << count.min(16)).min(self.rules.longest_pause);
        let failure = LastFailure { error, count: count + 1, retry_at: now + pause, suspected };
        held.used += u64::from(is_charged);
        held.entry = held.entry.detached();
        held.failure = Some(failure.into());
        held.is_uncounted = true;
        held.is_claimed = false;
        let is_spent = held.used >= self.rules.max_deliveries && suspected.is_none();
        if is_spent || held.has_applied_in_part() {
            self.exhausted.push_back(held);
        } else {
            self.waiting.push(held);
        }
    }

    fn declare_outage(&mut self, error: &SinkError) {
        if self.outage.replace(error.clone()).is_none() {
            for held in self.waiting.iter_mut().chain(&mut self.ready) {
                held.used = held.used_before_suspicion(self.deliveries).unwrap_or(held.used);
            }
        }
    }

    /// An entry without deliveries left is still tried in an outage, or nothing would show its end.
    fn awaits_retry(&self, held: &Held) -> bool {
        held.used < self.rules.max_deliveries || self.outage.is_some()
    }

    /// Moves entries without deliveries left on to `exhausted`. A suspect stays while there are other
    /// entries to try, since those may show an outage.
    pub(super) fn give_up(&mut self, has_more_to_try: bool) {
        let (exhausted, waiting): (Vec<_>, _) =
            std::mem::take(&mut self.waiting).into_iter().partition(|held| {
                let is_suspect = held.used_before_suspicion(self.deliveries).is_some();
                !(self.awaits_retry(held) || (is_suspect && has_more_to_try))
            });
        self.waiting = waiting;
        let is_suspect = |held: &&Held| held.used_before_suspicion(self.deliveries).is_some();
        let given_up = exhausted.iter().filter(is_suspect).count();
        self.suspects = self.suspects.saturating_sub(given_up);
        self.suspects_given_up += given_up as u64;
        self.exhausted.extend(exhausted);
    }

    /// When the next retry is due, and in which stream.
    pub(super) fn next_retry(&self) -> Option<(Instant, usize)> {
        let waiting = self.waiting.iter().filter(|held| self.awaits_retry(held));
        waiting.filter_map(|held| Some((held.failure.as_ref()?.retry_at, held.stream))).min()
    }

    /// Makes one stream's entries ready whose pause is over. Nothing else may be ready.
    pub(super) fn retry(&mut self, now: Instant) {
        let Some((_, stream)) = self.next_retry().filter(|next| next.0 <= now) else { return };
        let (mut due, waiting): (Vec<_>, _) =
            std::mem::take(&mut self.waiting).into_iter().partition(|held| {
                let is_due = held.failure.as_ref().is_some_and(|failure| failure.retry_at <= now);
                held.stream == stream && is_due && self.awaits_retry(held)
            });
        due.sort_unstable_by_key(Held::id);
        self.ready = due.into();
        self.waiting = waiting;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::streams::entry::{KeyRule, Naming, unclear};

    fn pending(max_deliveries: u64) -> PendingEntries {
        let longest_pause = Duration::ZERO;
        PendingEntries::new(RetryRules {
            max_deliveries,
            has_dead_letter: true,
            longest_pause,
            outage_threshold: OutageThreshold { chosen: None, concurrency: 1 },
            order_by: None,
        })
    }

    fn held(millis: u8, used: u64) -> Held {
        let wire = format!("*2\r\n$3\r\n{millis}-0\r\n*2\r\n$1\r\na\r\n$1\r\nb\r\n");
        let entries = Entry::index(wire.into(), 0, 1, &Naming::only(&KeyRule::default(), b"s"));
        Held::claimed(0, entries.unwrap().remove(0), StreamId::MIN, used)
    }

    fn fail_all(pending: &mut PendingEntries, error: &SinkError, now: Instant) {
        pending.retry(now);
        std::mem::take(&mut pending.ready)
            .into_iter()
            .for_each(|held| pending.failed(held, error.clone(), now));
        pending.give_up(false);
    }

    #[test]
    fn an_entry_is_spent_after_its_deliveries() {
        for error in [SinkError::new("bad"), unclear(SinkError::new("500"), 3)] {
            let (mut pending, now) = (pending(3), Instant::now());
            pending.take(held(1, 0));
            for exhausted in [0, 0, 1] {
                fail_all(&mut pending, &error, now);
                assert_eq!(pending.exhausted.len(), exhausted);
            }
        }
    }

    #[test]
    fn failures_in_a_row_use_up_nothing_until_the_sink_works() {
        let (mut pending, now, error) =
            (pending(1), Instant::now(), unclear(SinkError::new("500"), 3));
        for millis in 1..=3 {
            pending.failed(held(millis, 0), error.clone(), now);
            pending.give_up(true);
        }
        (0..5).for_each(|_| fail_all(&mut pending, &error, now));
        assert!(
            pending.outage.is_some()
                && pending.exhausted.is_empty()
                && pending.all().all(|held| held.used == 0)
        );
        pending.delivered();
        fail_all(&mut pending, &error, now);
        assert_eq!((pending.exhausted.len(), pending.outage.is_some()), (3, false));
    }

    #[test]
    fn a_claimed_entry_has_its_last_delivery_alone() {
        let mut pending = pending(3);
        [0, 1, 2, 7, LAST_DELIVERY + 3]
            .into_iter()
            .zip(1..)
            .for_each(|(used, millis)| pending.take(held(millis, used)));
        assert_eq!((pending.page_len(10), pending.exhausted.len()), (2, 1));
        pending.ready.drain(..2);
        assert_eq!(pending.page_len(10), 1);
    }
}
