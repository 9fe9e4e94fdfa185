//! The part of a page that only a consumer group's has.

use std::sync::Arc;

use super::{Commit, Page, Status};
use crate::streams::entry::{Entry, SinkError};
use crate::streams::sink::tally::{GroupPage, PageOrder, PageReport, Tally};
use crate::streams::sink::{PageSlice, RunState, Sink};

impl GroupPage {
    /// Returns the statuses of the first entries. Those that it calls delivered are durable.
    pub(crate) async fn deliver(
        mut self,
        run: &mut RunState,
        entries: &[Entry],
        sink: &mut impl Sink,
    ) -> (Vec<Status>, PageReport, Result<(), SinkError>) {
        let page = Page::new(run, Commit::Tally(&mut self), PageSlice::of(entries), usize::MAX);
        let (statuses, delivered) = match page {
            Ok(mut page) => {
                let delivered = sink.deliver(&mut page).await;
                page.count_finished();
                (page.statuses, delivered)
            }
            Err(error) => (Vec::new(), Err(error)),
        };
        let flushed = sink.flush().map(drop);
        if flushed.is_err() {
            run.keys.clear();
        }
        run.forget_old_keys();
        // Where effects and tally commit together, nothing of a failed page counts.
        if flushed.is_err() || (delivered.is_err() && run.is_exactly_once) {
            let report = PageReport { overlaps: self.report.overlaps, ..PageReport::default() };
            return (Vec::new(), report, delivered.and(flushed));
        }
        (statuses, self.report, delivered)
    }
}

impl<'a> Page<'a> {
    /// `None` if the page commits a checkpoint, and no tally.
    pub(crate) fn group(&self) -> Option<&GroupPage> {
        if let Commit::Tally(group) = &self.commit { Some(group) } else { None }
    }

    /// Its [`group`](Self::group), and all its entries by index.
    pub(crate) fn group_mut(&mut self) -> Result<(&mut GroupPage, &'a [Entry]), SinkError> {
        match &mut self.commit {
            Commit::Tally(group) => Ok((group, self.slice.entries)),
            _ => Err(SinkError::new("the page is no group's")),
        }
    }

    /// Whether a failure may be reported before the entries ahead of it have committed. A replay would
    /// send the entry to the dead letter at once, while a consumer waits for the end of the page.
    pub(crate) fn takes_failures_early(&self) -> bool {
        self.group().is_some()
    }

    /// The tally with the entries reported so far and all before `index`, and the keys of their events.
    /// `stored` must be read under a lock that lasts until the commit. After an error, roll the page back.
    pub(crate) fn tally_before(
        &mut self,
        stored: Option<&str>,
        index: usize,
    ) -> Result<(Tally, Vec<String>), SinkError> {
        let is_finished = |&place: &usize| match self.statuses[place] {
            Status::Pending => place < index,
            status => matches!(status, Status::Delivered | Status::Duplicate | Status::Filtered),
        };
        let finished: Vec<_> = (0..self.statuses.len()).filter(is_finished).collect();
        let events =
            finished.iter().filter(|&&place| self.has_key_fields() && !self.is_filtered(place));
        let mut keys: Vec<_> =
            events.map(|&place| self.slice.entries[place].idempotency_key()).collect();
        keys.sort_unstable();
        keys.dedup();
        let (group, entries) = self.group_mut()?;
        Ok((group.add_to(stored, entries, &finished)?, keys))
    }

    /// If the page is that of a consumer with an order per key.
    pub(crate) fn order(&self) -> Option<&Arc<PageOrder>> {
        self.group()?.order.as_ref()
    }

    pub(crate) fn is_filtered(&self, index: usize) -> bool {
        self.statuses.get(index) == Some(&Status::Filtered)
    }

    pub(super) fn acknowledge_early(&mut self) {
        let Commit::Tally(group) = &mut self.commit else { return };
        for (status, entry) in
            self.statuses.iter().zip(self.slice.entries).skip(group.report.published)
        {
            match status {
                Status::Pending => break,
                Status::Delivered => (group.acknowledge_early)(entry.id()),
                _ => {}
            }
            group.report.published += 1;
        }
    }
}
