//! Decides from XINFO's figures whether entries of the window are missing. No I/O.
//!
//! The server counts the entries ever added and remembers the highest id that XDEL took, but
//! trimming leaves no mark. So only an unchanged count of removed entries, or one that is fully
//! accounted for, proves that nothing vanished.

use serde::{Deserialize, Serialize};

use crate::streams::entry::id::text;
use crate::streams::entry::{
    ArchiveContents, Entry, EntryDigest, GapSpan, StoredId, StreamId, StreamInfo,
};

/// How far a replay has come, and its evidence that nothing on the way was missing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GapTracker {
    /// Every entry up to here is finished.
    #[serde(with = "text")]
    pub(crate) cursor: StreamId,
    /// The last id to read.
    #[serde(with = "text")]
    pub(crate) through: StreamId,
    /// Where the window itself starts. Entries before it are read only because their event time may lie
    /// inside, so losing them is no gap.
    #[serde(with = "text")]
    pub(crate) floor: StreamId,
    /// The last entry that was passed. If the stream holds another under its id, it was replaced.
    pub(crate) anchor: Option<EntryDigest>,
    /// The next entry after the cursor, if it has been seen.
    pub(crate) upcoming: Option<StoredId>,
    /// How many entries were ever added up to the cursor. It is a lower bound unless `is_exact`.
    passed: u64,
    is_exact: bool,
    /// The stream's last id when the window was frozen, and the entries added up to it.
    tip: Option<(StoredId, Option<u64>)>,
    /// The stream as it was last seen.
    seen: Option<StreamInfo>,
    /// Gaps that the cursor has not reached, in order.
    ahead: Vec<GapSpan>,
    pub(crate) is_unprovable: bool,
}

impl GapTracker {
    /// Starts after the id `after`, or else at the stream's first entry.
    pub(crate) fn new(after: Option<StreamId>, floor: StreamId, info: Option<&StreamInfo>) -> Self {
        let head = info.map_or(StreamId::MIN, StreamInfo::head);
        let cursor = after.unwrap_or(head.previous());
        let removed = info.and_then(|info| info.removed().zip(Some(info.max_deleted())));
        let (passed, is_exact) = match removed {
            Some((0, _)) => (0, cursor < head),
            Some((removed, deleted)) if cursor.next() == head && deleted < head => (removed, true),
            _ => (0, false),
        };
        Self { cursor, through: cursor, floor, passed, is_exact, ..Self::default() }
    }

    /// The same window, from `origin` on again.
    pub(crate) fn rewound(&self, origin: StreamId) -> Self {
        let Self { through, tip, is_unprovable, .. } = *self;
        Self {
            through,
            tip,
            is_unprovable,
            ..Self::new(Some(origin), self.floor, self.seen.as_ref())
        }
    }

    /// Sets the window's end, capped at the last id there is now.
    pub(crate) fn freeze(
        &mut self,
        end: StreamId,
        info: Option<&StreamInfo>,
        archive: Option<&ArchiveContents>,
    ) {
        let last = info.map(|info| info.last_generated).max(archive.map(|archive| archive.last.id));
        self.through = self.through.max(end.min(last.unwrap_or_default()));
        self.tip = info.map(|info| {
            (StoredId(info.last_generated), info.counters.map(|counters| counters.added))
        });
    }

    /// Moves the end of a window that was frozen before.
    pub(crate) fn extend(
        &mut self,
        end: StreamId,
        info: Option<&StreamInfo>,
        archive: Option<&ArchiveContents>,
    ) {
        let old = self.through;
        self.freeze(end, info, archive);
        // A deletion beyond the old end was no gap when it was seen, and will not show as new again.
        let Some(seen) = &self.seen else { return };
        let deleted = seen.max_deleted();
        if old < self.through && deleted > old.max(seen.head()) {
            let span = match seen.removed() {
                Some(1) => GapSpan::of_entry(deleted),
                _ => GapSpan::new(old, deleted.min(self.through).next(), deleted <= self.through),
            };
            self.suspect(span, archive);
        }
    }

    /// Notes the gaps inside the archive, and whether it accounts for all that the stream has lost.
    pub(crate) fn take_in_archive(&mut self, archive: &ArchiveContents, info: Option<&StreamInfo>) {
        let from = self.cursor.max(self.floor);
        let is_needed = info.is_none_or(|info| from.next() < info.head()) && from < archive.last.id;
        self.is_unprovable |=
            is_needed && info.and_then(StreamInfo::removed_before_head) != Some(archive.removed);
        for gap in archive.gaps.iter().filter(|gap| gap.before > from.next()) {
            if gap.after < self.through {
                let is_inside = gap.after >= from && gap.before <= self.through.next();
                GapSpan { after: gap.after.max(from), certain: gap.certain && is_inside, ..*gap }
                    .add_to(&mut self.ahead);
            }
        }
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.cursor >= self.through && self.ahead.is_empty()
    }

    pub(crate) fn has_seen_no_entry(&self) -> bool {
        self.anchor.is_none() && self.seen.as_ref().is_none_or(|seen| seen.length == 0)
    }

    /// How many entries lie between the cursor and the end, if the stream's counters tell.
    pub(crate) fn waiting(&self) -> Option<u64> {
        if self.cursor >= self.through {
            return Some(0);
        }
        let (_, added) = self.tip.filter(|tip| self.is_exact && tip.0.0 == self.through)?;
        added?.checked_sub(self.passed)
    }

    /// About where the first unfinished entry lies.
    pub(crate) fn first_waiting(&self) -> Option<StreamId> {
        let earliest = self.cursor.max(self.seen.as_ref().map_or(StreamId::MIN, StreamInfo::head));
        let first = self.upcoming.map_or(earliest, |id| id.0).min(self.through);
        (self.cursor < self.through).then_some(first)
    }

    /// Moves the cursor over `count` entries that end with `last`, and on to `through`.
    pub(crate) fn pass(
        &mut self,
        count: usize,
        last: Option<&Entry>,
        through: StreamId,
        upcoming: Option<StreamId>,
    ) {
        self.anchor = last.map(EntryDigest::of).or(self.anchor.take());
        self.passed += count as u64;
        if upcoming.is_some() || through > self.cursor {
            self.upcoming = upcoming.map(StoredId);
        }
        self.cursor = self.cursor.max(through);
        if let Some((_, Some(added))) = self.tip.filter(|tip| tip.0.0 == self.cursor) {
            self.passed = added;
            self.is_exact = true;
        }
    }

    /// Moves the cursor to `id` without knowing how many entries lay between.
    pub(crate) fn jump(&mut self, id: StreamId) {
        if id > self.cursor {
            self.cursor = id;
            self.upcoming = None;
            self.is_exact = false;
        }
    }

    /// The next entries come from the archive, so they cannot be counted against the stream's figures.
    pub(crate) fn lose_count(&mut self) {
        self.is_exact = false;
    }

    /// Takes in the stream's figures, which were read after the page that starts at the cursor.
    /// `anchor_now` is what the stream holds at the anchor's id, if that was looked up.
    pub(crate) fn observe(
        &mut self,
        now: Option<StreamInfo>,
        anchor_now: Option<Option<EntryDigest>>,
        archive: Option<&ArchiveContents>,
    ) {
        let from = self.cursor.max(self.floor);
        let is_open = from < self.through;
        let was_there =
            self.upcoming.is_some() || self.tip.is_some_and(|tip| tip.0.0 == self.through);
        let rest =
            GapSpan { replaced: true, ..GapSpan::new(from, self.through.max(from).next(), false) };
        let Some(now) = now else {
            if self.seen.take().is_some() {
                self.anchor = None;
                self.passed = 0;
                self.is_exact = false;
                GapSpan { certain: is_open && was_there, ..rest }.add_to(&mut self.ahead);
            }
            return;
        };
        self.is_unprovable |= now.counters.is_none();
        if self.is_replaced(&now, anchor_now) {
            self.anchor = None;
            self.upcoming = None;
            self.passed = 0;
            self.is_exact = false;
            self.tip = self.tip.filter(|tip| {
                tip.0.0 == now.last_generated && tip.1 == now.counters.map(|now| now.added)
            });
            rest.add_to(&mut self.ahead);
        } else if is_open {
            let found = [self.trimmed(from, &now, archive), self.deleted(from, &now)];
            found.into_iter().flatten().for_each(|span| self.suspect(span, archive));
        }
        if let Some(counters) = now.counters.filter(|_| self.cursor >= now.last_generated) {
            // All that the stream ever had lies behind the cursor, so trimming it later is no gap.
            self.passed = counters.added;
            self.is_exact = self.cursor == now.last_generated;
        }
        self.seen = Some(now);
    }

    /// The stream is gone, so the part of the window after the archive's end is a gap.
    pub(crate) fn end_without_stream(&mut self, end: StreamId) {
        if end > self.through {
            GapSpan { replaced: true, ..GapSpan::new(self.through, end.next(), false) }
                .add_to(&mut self.ahead);
        }
    }

    /// The page that starts at the cursor must start with the entry that was seen there before.
    pub(crate) fn expect_upcoming(&mut self, first: Option<StreamId>) {
        if let Some(StoredId(id)) = self.upcoming.take()
            && id > self.floor
            && id <= self.through
            && first.is_none_or(|first| first > id)
        {
            GapSpan::of_entry(id).add_to(&mut self.ahead);
        }
    }

    /// Entries up to this id can be passed without meeting a gap.
    pub(crate) fn clear_through(&self) -> StreamId {
        self.ahead.first().map_or(StreamId::MAX, |span| span.after)
    }

    /// The gap that the cursor has reached, bounded by the entries around it. `None` if it is one
    /// entry that was read before it was deleted.
    pub(crate) fn gap_at(&self, unread: &[Entry]) -> Option<GapSpan> {
        let span = *self.ahead.first()?;
        if unread.first().is_some_and(|entry| GapSpan::of_entry(entry.id()) == span) {
            return None;
        }
        let next = unread.iter().map(Entry::id).find(|&id| id >= span.before);
        Some(GapSpan {
            after: self.cursor.min(span.after),
            before: next.unwrap_or(span.before),
            ..span
        })
    }

    /// Whether the next thing to meet is that the stream is another one.
    pub(crate) fn is_at_replacement(&self) -> bool {
        self.ahead
            .first()
            .is_some_and(|span| span.replaced && span.after <= self.cursor.max(self.floor))
    }

    pub(crate) fn pass_gap(&mut self) {
        self.ahead.drain(..self.ahead.len().min(1));
        self.is_exact = false;
    }

    pub(crate) fn is_replaced(
        &self,
        now: &StreamInfo,
        anchor_now: Option<Option<EntryDigest>>,
    ) -> bool {
        let anchor_differs = match (&self.anchor, anchor_now) {
            (Some(anchor), Some(Some(found))) => *anchor != found,
            (Some(anchor), Some(None)) => {
                let may_be_deleted = now.counters.is_none()
                    || now.max_deleted() >= anchor.id
                    || now.may_trim_the_middle;
                now.last_generated < anchor.id
                    || (now.head() <= anchor.id && !may_be_deleted)
                    || now.removed() == Some(0)
            }
            _ => false,
        };
        let Some(before) = &self.seen else { return anchor_differs };
        // The entries that were passed count as added, and as removed once the head is beyond them.
        let counts_too_few = now.counters.is_some_and(|counters| counters.added < self.passed)
            || (now.head() > self.cursor && now.removed().is_some_and(|count| count < self.passed));
        // A failover can lower the figures too. That is harmless if it lost only entries after the window.
        let first_differs = match (&before.first, &now.first) {
            (Some(old), Some(new)) if old.id == new.id => old != new,
            (Some(_), _) if now.removed().is_some() => {
                now.head() < before.head() || now.removed() <= before.removed()
            }
            _ => now.head() < before.head() || now.removed() < before.removed(),
        };
        anchor_differs
            || first_differs
            || counts_too_few
            || now.last_generated < before.last_generated.min(self.through)
    }

    /// The entries that may have gone between `from` and the stream's first.
    fn trimmed(
        &self,
        from: StreamId,
        now: &StreamInfo,
        archive: Option<&ArchiveContents>,
    ) -> Option<GapSpan> {
        let (head, deleted) = (now.head(), now.max_deleted());
        let known_deleted = u64::from(deleted != StreamId::MIN && deleted <= from);
        let accounted =
            self.passed.max(known_deleted).max(archive.map_or(0, |archive| archive.removed));
        let upcoming = self.upcoming.map(|id| id.0).filter(|&id| id > from);
        if now.removed_before_head().is_some_and(|removed| removed <= accounted)
            || upcoming >= Some(head)
        {
            return None;
        }
        let is_lost = |id: StreamId| id > from && id < head && id <= self.through;
        let is_counted = self.is_exact
            && from == self.cursor
            && deleted <= from
            && head <= self.through
            && now.counters.is_some()
            && !now.may_trim_the_middle;
        // XSETID can name a last id that no entry had, so it counts only if it was seen as an entry.
        let newest = self.seen.as_ref().and_then(|seen| seen.newest).map(|id| id.0);
        let emptied = Some(now.last_generated).filter(|_| now.counters.is_some());
        let is_certain = is_counted
            || [upcoming, newest, emptied, Some(deleted)].into_iter().flatten().any(is_lost);
        Some(GapSpan::new(from, head, is_certain))
    }

    /// The entries that may have gone from the middle since the last look.
    fn deleted(&mut self, from: StreamId, now: &StreamInfo) -> Option<GapSpan> {
        let before = self.seen.as_ref();
        let rest = GapSpan::new(from, self.through.next(), false);
        let has_kept_its_head = before.is_some_and(|before| before.head() == now.head());
        let Some(removed) = now.removed() else {
            let has_shrunk =
                has_kept_its_head && before.is_some_and(|before| now.length < before.length);
            let newest =
                now.newest.map(|id| id.0).filter(|&id| id < now.last_generated && before.is_none());
            let tail = newest
                .filter(|&id| id < self.through)
                .map(|id| GapSpan { after: id.max(from), ..rest });
            return has_shrunk.then_some(rest).or(tail);
        };
        let count = removed
            .checked_sub(before.and_then(StreamInfo::removed).unwrap_or(0))
            .filter(|&count| count > 0)?;
        let deleted = now.max_deleted();
        let is_new = deleted != before.map_or(StreamId::MIN, StreamInfo::max_deleted);
        let is_inside = deleted > from && deleted <= self.through && deleted > now.head();
        if is_new && count == 1 {
            return is_inside.then(|| GapSpan::of_entry(deleted));
        }
        self.is_unprovable |= now.may_trim_the_middle;
        if is_new && is_inside {
            return Some(GapSpan::new(from, deleted.next(), true));
        }
        // The highest deletion hides those below it.
        if deleted > from && deleted > now.head() && now.head() <= self.through {
            return Some(GapSpan { before: rest.before.min(deleted), ..rest });
        }
        (has_kept_its_head && deleted < now.head()).then_some(rest)
    }

    /// Notes the parts of `span` that the archive does not fill.
    fn suspect(&mut self, span: GapSpan, archive: Option<&ArchiveContents>) {
        let parts = match archive {
            Some(ArchiveContents { first, last, .. })
                if span.after < last.id && span.before > *first =>
            {
                vec![
                    GapSpan::new(span.after, *first, false),
                    GapSpan::new(last.id, span.before, false),
                ]
            }
            _ => vec![span],
        };
        for part in parts.into_iter().filter(|part| !part.is_empty() && part.after < self.through) {
            part.add_to(&mut self.ahead);
        }
    }
}
