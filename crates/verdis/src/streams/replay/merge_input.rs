//! One stream on its way into the merge: its pages that wait, and the gaps between them. No I/O.
//!
//! This runs ahead of the sink. So it does not touch the job's state, but hands out copies of its own
//! for the points that the sink will reach.

use std::collections::VecDeque;
use std::sync::Arc;

use super::reader::{FetchedPage, Probe, ReadFrom, ReadRange};
use crate::streams::entry::{ArchiveContents, Entry, GapSpan, StoredId, StreamId};
use crate::streams::sink::{Change, StreamState};

/// The order of the merge: by id, and then by the stream's index.
pub(super) type Rank = (StreamId, usize);

#[derive(Default)]
pub(super) struct MergeInput {
    pub(super) index: usize,
    state: StreamState,
    pub(super) archive: Option<ArchiveContents>,
    /// The window has no start, and no page has been read yet. Entries trimmed until then are no gap.
    pub(super) starts_at_head: bool,
    /// When following, the id up to which the window grows with the stream.
    follows_to: Option<StreamId>,
    /// The page that is being taken from, with its last id, and those after it.
    current: Option<(VecDeque<Entry>, StreamId)>,
    waiting: VecDeque<FetchedPage>,
    held_bytes: usize,
    /// The last id that was read, and the last that is known to need reading.
    read_through: StreamId,
    through: StreamId,
    /// The last entry that was read.
    anchor: Option<StreamId>,
    /// The first unread entry, if it has been seen.
    pub(super) next_id: Option<StreamId>,
    needs_a_look: bool,
    /// How many bytes to read at a time, and about how many one entry has.
    pub(super) share: usize,
    pub(super) entry_bytes: usize,
}

/// Where [`MergeInput::take`] puts a change of state, with the rank of the entry that it comes after.
type Changes = Vec<(Option<Rank>, Change)>;

impl MergeInput {
    pub(super) fn new(index: usize, state: StreamState, follows_to: Option<StreamId>) -> Self {
        Self {
            index,
            follows_to,
            read_through: state.tracker.cursor,
            through: state.tracker.through,
            anchor: state.tracker.anchor.as_ref().map(|anchor| anchor.id),
            state,
            ..Self::default()
        }
    }

    /// The lowest rank that an unread entry can have. `None` if no such entry is known of.
    pub(super) fn first_unread(&self) -> Option<Rank> {
        let next = (self.read_through < self.through).then(|| self.read_through.next());
        self.next_id.or(next).map(|id| (id, self.index))
    }

    pub(super) fn is_running_low(&self) -> bool {
        (self.needs_a_look || self.first_unread().is_some()) && self.held_bytes <= self.share / 2
    }

    pub(super) fn is_idle(&self) -> bool {
        let holds_nothing = self.current.is_none() && self.waiting.is_empty();
        holds_nothing && self.first_unread().is_none() && !self.needs_a_look
    }

    pub(super) fn unread(&self) -> ReadRange {
        let reach = self.follows_to.unwrap_or_default().max(self.through);
        // An entry from the archive need never have been in this stream.
        let is_live =
            |id: &StreamId| self.archive.as_ref().is_none_or(|archive| archive.last.id < *id);
        let anchor = self.anchor.filter(|id| self.follows_to.is_some() && is_live(id));
        ReadRange { after: self.read_through, through: self.through, reach, anchor }
    }

    /// When following, the id after which an entry would be news. `None` once the window is complete.
    pub(super) fn newest(&self) -> Option<StreamId> {
        let newest = self.next_id.unwrap_or_default().max(self.through);
        Some(newest).filter(|&newest| Some(newest) < self.follows_to)
    }

    /// Takes in what a wait has brought: the id of a new entry, or only a reason to look.
    pub(super) fn hear(&mut self, entry: Option<StreamId>) {
        match entry {
            // With entries unread, the next read will show the new one anyway.
            Some(id) if self.first_unread().is_none() && id > self.through => {
                self.next_id = Some(id);
            }
            Some(_) => {}
            None => self.needs_a_look |= self.newest().is_some(),
        }
    }

    /// Notes where the next entry lies, in place of holding it.
    pub(super) fn postpone(&mut self, next: &Entry) {
        self.next_id = Some(next.id());
        self.entry_bytes = next.size();
        self.needs_a_look = false;
    }

    /// Returns how many more bytes it now holds.
    pub(super) fn receive(&mut self, page: FetchedPage) -> usize {
        let bytes = weight(page.entries.iter());
        if let (ReadFrom::Live(Some(info)), Some(end)) = (&page.origin, self.follows_to) {
            self.through = self.through.max(info.last_generated.min(end));
        }
        self.read_through = page.through;
        self.through = self.through.max(page.through);
        self.next_id = None;
        self.needs_a_look = false;
        self.entry_bytes = page.entries.last().map_or(self.entry_bytes, Entry::size);
        self.anchor = page.entries.last().map(Entry::id).or(self.anchor);
        self.held_bytes += bytes;
        self.waiting.push_back(page);
        bytes
    }

    /// Moves the entries that rank before `frontier` to `entries`. Returns their bytes.
    pub(super) fn take(
        &mut self,
        frontier: Option<Rank>,
        entries: &mut Vec<Entry>,
        changes: &mut Changes,
    ) -> usize {
        let (start, index) = (entries.len(), self.index);
        let mut note = |state: &StreamState, entries: &[Entry], gap| {
            let after = entries[start..].last().map(|entry| (entry.id(), index));
            changes.push((after, Change::Stream { index, state: Arc::new(state.clone()), gap }));
        };
        loop {
            if self.current.is_none() {
                let Some(page) = self.waiting.pop_front() else { break };
                self.observe(page.entries.first().map(Entry::id), page.origin, page.probe);
                self.current = Some((page.entries.into(), page.through));
                note(&self.state, entries, None);
            }
            let (has_moved, is_at_gap) = self.take_from_page(frontier, entries);
            if has_moved {
                note(&self.state, entries, None);
            }
            if is_at_gap {
                let gap = self.pass_gap();
                note(&self.state, entries, gap);
            } else if self.current.is_some() {
                break;
            }
        }
        while self.current.is_none()
            && self.state.tracker.cursor >= self.state.tracker.through
            && !self.state.tracker.is_finished()
        {
            let gap = self.pass_gap();
            note(&self.state, entries, gap);
        }
        let bytes = weight(entries[start..].iter());
        self.held_bytes -= bytes;
        bytes
    }

    /// Takes up to the frontier or a gap. Returns whether the cursor moved, and whether a gap is next.
    fn take_from_page(&mut self, frontier: Option<Rank>, entries: &mut Vec<Entry>) -> (bool, bool) {
        let Some((unread, through)) = &mut self.current else { return (false, false) };
        let tracker = &mut self.state.tracker;
        let (clear, before) = (tracker.clear_through(), tracker.cursor);
        let before_gap = unread.partition_point(|entry| entry.id() <= clear);
        let is_due = |entry: &Entry| frontier.is_none_or(|rank| (entry.id(), self.index) < rank);
        let count = unread.partition_point(is_due).min(before_gap);
        let is_used_up = count == unread.len() && clear >= *through;
        let last = count.checked_sub(1).map(|last| &unread[last]);
        // Before a gap, the cursor stays on the last entry.
        let end = if is_used_up { *through } else { last.map_or(StreamId::MIN, Entry::id) };
        if end > before {
            tracker.pass(count, last, end, unread.get(count).map(Entry::id));
        }
        if entries.is_empty() && count == unread.len() {
            *entries = std::mem::take(unread).into();
        } else {
            entries.extend(unread.drain(..count));
        }
        self.current.take_if(|_| is_used_up);
        (end > before, !is_used_up && count == before_gap)
    }

    /// `None` if it turns out to be no gap.
    fn pass_gap(&mut self) -> Option<GapSpan> {
        let unread = self.current.as_mut().map_or(&[][..], |page| page.0.make_contiguous());
        let gap = self.state.tracker.gap_at(unread);
        if let Some(gap) = gap {
            gap.add_to(&mut self.state.gaps);
        }
        self.state.tracker.pass_gap();
        gap
    }

    /// The cursor is where the page starts, and `first` is its first entry.
    fn observe(&mut self, first: Option<StreamId>, origin: ReadFrom, probe: Option<Probe>) {
        let StreamState { tracker, origin: start, .. } = &mut self.state;
        let ReadFrom::Live(info) = origin else { return tracker.lose_count() };
        if let Some(info) = &info {
            if let Some(end) = self.follows_to {
                // Without counters, the first entry ever would always come after a possible gap.
                self.starts_at_head |= info.counters.is_none() && tracker.has_seen_no_entry();
                tracker.extend(end, Some(info), self.archive.as_ref());
            }
            if std::mem::take(&mut self.starts_at_head) {
                tracker.jump(first.unwrap_or(info.head()).previous().min(tracker.through));
                *start = StoredId(tracker.cursor);
                // The page itself shows that nothing before its first entry is wanted.
                tracker.floor = tracker.floor.max(info.head().previous().min(tracker.through));
            }
        }
        let anchor = tracker.anchor.as_ref().map(|anchor| anchor.id);
        let anchor_now = probe.filter(|probe| Some(probe.id) == anchor).map(|probe| probe.found);
        tracker.observe(info, anchor_now, self.archive.as_ref());
        tracker.expect_upcoming(first);
        tracker.upcoming = first.filter(|&id| id <= tracker.clear_through()).map(StoredId);
    }
}

/// About the memory that entries take.
fn weight<'a>(entries: impl Iterator<Item = &'a Entry>) -> usize {
    entries.map(|entry| entry.size() + size_of::<Entry>() + 32).sum()
}
