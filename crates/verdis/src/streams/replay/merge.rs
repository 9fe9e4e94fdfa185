//! Merges the pages of several streams in id order, within a budget of memory. No I/O.
//!
//! An entry can leave once no stream can still bring an earlier one. So each round reads the streams
//! that are running low, and takes what lies before the first unread id. One stream is the simplest
//! case of this: each of its pages leaves whole.

use super::merge_input::{MergeInput, Rank};
use super::reader::{FetchedPage, ReadFrom};
use crate::streams::entry::{Entry, StreamId};
use crate::streams::sink::{Change, StateChange};

/// In pages' worth of bytes: what a round aims to take, and what may wait for later rounds.
const PAGES_PER_ROUND: usize = 2;
const PAGES_HELD: usize = 8;

/// Entries in the order of delivery, and how the job's state changes along them.
#[derive(Default)]
pub(super) struct MergedPage {
    pub(super) entries: Vec<Entry>,
    pub(super) steps: Vec<StateChange>,
}

pub(super) struct Merge {
    pub(super) inputs: Vec<MergeInput>,
    page_bytes: usize,
    held_bytes: usize,
}

impl Merge {
    pub(super) fn new(inputs: Vec<MergeInput>, page_bytes: usize) -> Self {
        let mut merge = Self { inputs, page_bytes, held_bytes: 0 };
        merge.share_out(&[]);
        merge
    }

    /// Whether all that the streams are known to hold has been taken.
    pub(super) fn is_idle(&self) -> bool {
        self.inputs.iter().all(MergeInput::is_idle)
    }

    /// The streams to read now, the most urgent first.
    pub(super) fn wanted(&self) -> Vec<usize> {
        let low = self.inputs.iter().filter(|input| input.is_running_low());
        let mut low: Vec<_> = low.map(|input| (input.first_unread(), input)).collect();
        low.sort_by_key(|(rank, _)| *rank);
        let mut room = self.max_held_bytes().saturating_sub(self.held_bytes);
        let frontier = self.frontier();
        low.retain(|(rank, input)| {
            // A look at a stream that has nothing to read takes no room.
            let bytes = rank.map_or(0, |_| input.share.max(input.entry_bytes));
            let fits = bytes <= room;
            room = room.saturating_sub(bytes);
            fits || *rank == frontier
        });
        low.into_iter().map(|(_, input)| input.index).collect()
    }

    pub(super) fn receive(&mut self, index: usize, page: FetchedPage) {
        let is_full = self.held_bytes >= self.max_held_bytes();
        let input = &mut self.inputs[index];
        let may_wait = matches!(page.origin, ReadFrom::Live(_)) && input.next_id.is_none();
        match page.entries.first() {
            // Memory is full, and the merge needs only the next id. The page is read again when it is due.
            Some(first) if is_full && may_wait => input.postpone(first),
            _ => self.held_bytes += input.receive(page),
        }
    }

    /// Takes the entries that are next in order.
    pub(super) fn take(&mut self) -> MergedPage {
        let frontier = self.frontier();
        let (mut entries, mut changes, mut taken) = (Vec::new(), Vec::new(), Vec::new());
        for input in &mut self.inputs {
            taken.push(input.take(frontier, &mut entries, &mut changes));
        }
        self.held_bytes -= taken.iter().sum::<usize>();
        self.share_out(&taken);
        if self.inputs.len() > 1 {
            // The sort is stable, and finds the runs that are in order already.
            entries.sort_by_key(Entry::id);
        }
        let place = |(after, change): (Option<Rank>, Change)| {
            let is_before = |entry: &Entry| Some((entry.id(), entry.stream_index())) <= after;
            StateChange { at: entries.partition_point(is_before), change }
        };
        let mut steps: Vec<_> = changes.into_iter().map(place).collect();
        steps.sort_by_key(|step| step.at);
        MergedPage { entries, steps }
    }

    /// The lowest rank that an unread entry can have. `None` if all is read.
    fn frontier(&self) -> Option<(StreamId, usize)> {
        self.inputs.iter().filter_map(MergeInput::first_unread).min()
    }

    fn max_held_bytes(&self) -> usize {
        self.page_bytes.saturating_mul(PAGES_HELD)
    }

    /// Each stream gets an equal share of a round, and another by what it brought to the last.
    fn share_out(&mut self, taken: &[usize]) {
        let round = self.page_bytes.saturating_mul(PAGES_PER_ROUND);
        let unfinished = self.inputs.iter().filter(|input| !input.is_idle()).count();
        let total = taken.iter().sum::<usize>().max(1);
        for input in &mut self.inputs {
            let part = taken.get(input.index).map_or(0.0, |&bytes| bytes as f64 / total as f64);
            let share = round / unfinished.max(1) + (round as f64 * part) as usize;
            input.share = share.min(self.page_bytes);
        }
    }
}
