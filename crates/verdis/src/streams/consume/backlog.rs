//! Which entries of one stream must wait for an earlier one of their key. No I/O.
//!
//! An entry goes to the sink only when all earlier ones of its key are finished, or come before it in
//! the same page. What is finished stays so, and a tally refuses it. So a page that reaches an
//! exactly-once sink after any stall is either refused or still in order.
//!
//! Entries that wait stay in the group's pending list, and not in memory. Only the id at which their
//! key's backlog starts is kept. Once the key is free, a scan of the list takes them up from there.

use std::collections::HashMap;
use std::time::Instant;

use crate::streams::entry::StreamId;
use crate::streams::sink::tally::OrderKey;

/// With so many keys behind, new entries wait until those that are free have caught up.
const MAX_KEYS_BEHIND: usize = 10_000;
/// Scans must be faster than reads, or they would never catch up.
const SCANS_PER_READ: u32 = 4;

/// For each key, its first entry that has failed and is still held by the consumer.
pub(super) type Failing = HashMap<OrderKey, StreamId>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    Until(Instant),
    ForThisRun,
}

struct Backlog {
    /// The key's entries up to here are finished or held. Later ones wait on the server.
    after: StreamId,
    /// Its first entry has used up its deliveries, and was left pending.
    pause: Option<Pause>,
}

impl Backlog {
    fn is_free(&self, key: OrderKey, failing: &Failing, now: Instant) -> bool {
        let is_paused = self.pause.is_some_and(|pause| match pause {
            Pause::Until(time) => now < time,
            Pause::ForThisRun => true,
        });
        !is_paused && !failing.contains_key(&key)
    }
}

pub(super) struct Backlogs {
    /// Pending entries after this id may be of any key, so nothing new is read before they are scanned.
    unchecked_after: Option<StreamId>,
    by_key: HashMap<OrderKey, Backlog>,
    scans_since_read: u32,
    takes_newest: bool,
}

impl Backlogs {
    /// Nothing is known of the pending list.
    pub(super) fn unchecked() -> Self {
        Self {
            unchecked_after: Some(StreamId::MIN),
            by_key: HashMap::new(),
            scans_since_read: 0,
            takes_newest: false,
        }
    }

    pub(super) fn is_checked(&self) -> bool {
        self.unchecked_after.is_none()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub(super) fn oldest(&self) -> Option<StreamId> {
        self.by_key.values().map(|backlog| backlog.after.next()).min()
    }

    /// The group has delivered entries after `id` that the consumer has not seen.
    pub(super) fn check_after(&mut self, id: StreamId) {
        self.unchecked_after = Some(self.unchecked_after.map_or(id, |after| after.min(id)));
    }

    /// Whether the entry must wait. If so, it now counts as part of its key's backlog.
    pub(super) fn hold_back(&mut self, key: OrderKey, id: StreamId, failing: &Failing) -> bool {
        let waits = failing.get(&key).is_some_and(|&first| first < id)
            || self.by_key.get(&key).is_some_and(|backlog| backlog.after < id);
        if waits {
            self.add(key, id);
        }
        waits
    }

    /// The entry stays pending, and holds back its key until it is tried again.
    pub(super) fn leave_pending(&mut self, key: OrderKey, id: StreamId, pause: Pause) {
        self.add(key, id).pause = Some(pause);
    }

    fn add(&mut self, key: OrderKey, id: StreamId) -> &mut Backlog {
        let after = id.previous();
        let backlog = self.by_key.entry(key).or_insert(Backlog { after, pause: None });
        backlog.after = backlog.after.min(after);
        backlog
    }

    /// The id after which to scan next, if any entry can be taken up.
    ///
    /// The oldest backlog and the newest alternate. Otherwise a key that keeps failing in a long
    /// backlog would pull each scan back, and no other key would catch up.
    pub(super) fn next_scan(&self, failing: &Failing, now: Instant) -> Option<StreamId> {
        let free = self.by_key.iter().filter(|(key, backlog)| backlog.is_free(**key, failing, now));
        let starts = free.map(|(_, backlog)| backlog.after);
        self.unchecked_after.or_else(|| if self.takes_newest { starts.max() } else { starts.min() })
    }

    /// Whether new entries should be read although a scan is due.
    pub(super) fn prefers_read(&self) -> bool {
        self.scans_since_read >= SCANS_PER_READ && self.by_key.len() < MAX_KEYS_BEHIND
    }

    pub(super) fn note_read(&mut self) {
        self.scans_since_read = 0;
    }

    /// All pending entries after `after` and up to `through` are held now. Without `through`, that
    /// holds up to the end of the list.
    pub(super) fn scanned(
        &mut self,
        after: StreamId,
        through: Option<StreamId>,
        failing: &Failing,
        now: Instant,
    ) {
        self.scans_since_read = self.scans_since_read.saturating_add(1);
        self.takes_newest = !self.takes_newest;
        if self.unchecked_after == Some(after) {
            self.unchecked_after = through;
        }
        self.by_key.retain(|&key, backlog| {
            if backlog.after < after || !backlog.is_free(key, failing, now) {
                return true;
            }
            backlog.after = backlog.after.max(through.unwrap_or_default());
            through.is_some()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANN: OrderKey = OrderKey(1);
    const BOB: OrderKey = OrderKey(2);

    fn id(millis: u64) -> StreamId {
        StreamId::new(millis, 0)
    }

    fn checked(now: Instant) -> Backlogs {
        let mut backlogs = Backlogs::unchecked();
        backlogs.scanned(StreamId::MIN, None, &Failing::new(), now);
        backlogs
    }

    #[test]
    fn a_key_waits_for_its_failed_entry_and_then_for_its_backlog() {
        let (now, none) = (Instant::now(), Failing::new());
        let (mut backlogs, failing) = (checked(now), Failing::from([(ANN, id(2))]));
        assert!(!backlogs.hold_back(ANN, id(2), &failing));
        assert!(backlogs.hold_back(ANN, id(4), &failing));
        assert!(!backlogs.hold_back(BOB, id(5), &failing));
        assert_eq!(backlogs.next_scan(&failing, now), None);

        assert!(backlogs.hold_back(ANN, id(9), &none));
        let after = backlogs.next_scan(&none, now).unwrap();
        backlogs.scanned(after, Some(id(6)), &none, now);
        assert!(!backlogs.hold_back(ANN, id(4), &none) && backlogs.hold_back(ANN, id(9), &none));
        backlogs.scanned(id(6), None, &none, now);
        assert!(backlogs.is_empty());
    }

    #[test]
    fn a_scan_frees_no_key_whose_backlog_starts_before_it() {
        let (now, none) = (Instant::now(), Failing::new());
        let (mut backlogs, failing) = (checked(now), Failing::from([(ANN, id(1)), (BOB, id(50))]));
        assert!(backlogs.hold_back(ANN, id(2), &failing));
        assert!(backlogs.hold_back(BOB, id(60), &failing));
        let newest = backlogs.next_scan(&none, now).unwrap();
        assert_eq!(newest, id(60).previous());
        backlogs.scanned(newest, None, &none, now);
        assert!(backlogs.hold_back(ANN, id(61), &none) && !backlogs.hold_back(BOB, id(60), &none));
        assert_eq!(backlogs.next_scan(&none, now), Some(id(2).previous()));
    }

    #[test]
    fn an_entry_that_is_left_pending_is_taken_up_after_its_pause() {
        let (now, none) = (Instant::now(), Failing::new());
        let (mut backlogs, later) = (checked(now), now + std::time::Duration::from_secs(1));
        backlogs.leave_pending(ANN, id(3), Pause::Until(later));
        backlogs.leave_pending(BOB, id(2), Pause::ForThisRun);
        assert_eq!(backlogs.next_scan(&none, now), None);
        assert_eq!(backlogs.next_scan(&none, later), Some(id(3).previous()));
    }
}
