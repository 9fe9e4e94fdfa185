//! Takes entries in: pending ones that are idle or this consumer's own, and then new ones.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use super::consumer::{Consumer, StepError};
use super::group::{Claimed, Group, PendingInfo};
use super::losses::{GapFinder, GroupRead};
use super::ordered::StreamOrder;
use super::pending::Held;
use super::replies::GroupInfo;
use super::restore::UnsavedCounts;
use crate::streams::entry::{Entry, GapSpan, StreamId};
use crate::streams::sink::Sink;
use crate::streams::sink::tally::{Place, Span, Spans};
use crate::streams::waiter::Watched;
use crate::verdict::{Cause, Error};

/// How far over its budget a page may turn out before it is dropped and claimed in parts.
const TOLERANCE: usize = 8;

/// A sweep lists at least so many pending entries at a time, so that a run of lost ones is one gap.
const LISTED: usize = 1000;

/// What the latest trim of a stream has cost the group.
#[derive(Clone, Copy)]
pub(super) struct Trim {
    pub(super) span: GapSpan,
    /// The stream's first id after it.
    pub(super) head: StreamId,
    pub(super) is_told: bool,
}

/// One stream, as this consumer knows it.
pub(super) struct GroupStream {
    pub(super) group: Group,
    pub(super) tally_name: String,
    /// The last id that the group had delivered, at the last read.
    pub(super) position: StreamId,
    pub(super) drain_through: Option<StreamId>,
    pub(super) waiting: Option<u64>,
    pub(super) next_sweep: Instant,
    pub(super) next_filter_check: Instant,
    pub(super) trim: Option<Trim>,
    /// Entries that only need their XACK.
    pub(super) finished: Vec<StreamId>,
    /// Entries that any consumer may claim at once, each with the deliveries that it has used up.
    pub(super) given_back: Vec<(StreamId, u64)>,
    /// Entries that have used up their deliveries, and stay pending.
    pub(super) left: BTreeSet<StreamId>,
    /// The tallies that were written: how many spans each had when its holes were last filled.
    pub(super) tallies: HashMap<Place, usize>,
    pub(super) crowded: Vec<Place>,
    pub(super) known_pages: u64,
    pub(super) unsaved_counts: UnsavedCounts,
    pub(super) order: Option<StreamOrder>,
    losses: GapFinder,
    pub(super) may_have_more: bool,
    pub(super) is_behind: bool,
    /// How many entries fit a page, by their size.
    pub(super) fitting: usize,
    /// How far the present sweep of the pending list has come.
    pub(super) swept_through: Option<StreamId>,
    /// The sweep also takes this consumer's own entries, however young.
    takes_own: bool,
    /// A read was lost. Own entries after this id have not reached any sink.
    pub(super) lost_after: Option<StreamId>,
}

impl GroupStream {
    pub(super) fn new(group: Group, tally_name: String, order: Option<StreamOrder>) -> Self {
        Self {
            group,
            tally_name,
            position: StreamId::MIN,
            drain_through: None,
            waiting: None,
            next_sweep: Instant::now(),
            next_filter_check: Instant::now(),
            trim: None,
            finished: Vec::new(),
            given_back: Vec::new(),
            left: BTreeSet::new(),
            tallies: HashMap::new(),
            crowded: Vec::new(),
            known_pages: 0,
            unsaved_counts: UnsavedCounts::new(),
            order,
            losses: GapFinder::default(),
            may_have_more: true,
            is_behind: false,
            fitting: 1,
            swept_through: None,
            takes_own: true,
            lost_after: None,
        }
    }

    /// The entry that waits longest is not older than this id.
    pub(super) fn oldest_waiting(&self) -> Option<StreamId> {
        let held_back = self.order.as_ref().and_then(StreamOrder::oldest_held_back);
        held_back.or(self.is_behind.then_some(self.position))
    }

    pub(super) fn wants_to_read(&self) -> bool {
        self.may_have_more && self.drain_through.is_none_or(|through| self.position < through)
    }

    fn fit(&mut self, entries: &[Entry], page_bytes: usize) {
        if let Some(size) = Entry::next_size(entries) {
            self.fitting = (page_bytes / (size + 32)).clamp(1, self.fitting.saturating_mul(4));
        }
    }
}

impl Consumer {
    /// Serves the next stream that has anything to do. False if none has.
    pub(super) async fn take_in(&mut self, sink: &mut impl Sink) -> Result<bool, StepError> {
        if self.is_ordered() {
            return self.take_in_order(sink).await;
        }
        let now = Instant::now();
        let is_due = |source: &GroupStream| {
            source.swept_through.is_some() || source.next_sweep <= now || source.wants_to_read()
        };
        let mut indexes = (self.next_stream..self.streams.len()).chain(0..self.next_stream);
        let due = indexes.find(|&index| is_due(&self.streams[index]));
        let Some(stream) = due.filter(|_| self.pending.has_room()) else { return Ok(false) };
        self.next_stream = (stream + 1) % self.streams.len();
        let source = &mut self.streams[stream];
        if source.swept_through.is_none() && source.next_sweep <= now {
            source.swept_through = Some(StreamId::MIN);
        }
        if let Some(after) = source.swept_through {
            self.sweep(stream, after, sink).await?;
        }
        // A sweep that has just ended is followed by a read, so that sweeps cannot crowd reads out.
        let source = &self.streams[stream];
        if source.swept_through.is_none() && source.wants_to_read() {
            self.read(stream, self.entries_to_take(stream)).await?;
        }
        if self.streams[stream].swept_through.is_none() {
            self.tell_trim(stream);
        }
        Ok(true)
    }

    /// How many entries of `stream` to take now.
    pub(super) fn entries_to_take(&self, stream: usize) -> usize {
        let most =
            self.page_room().min(self.streams[stream].fitting.max(self.run.options.concurrency));
        most.max(1)
    }

    /// Claims the next pending entries after `after`, or ends the sweep.
    async fn sweep(
        &mut self,
        stream: usize,
        after: StreamId,
        sink: &mut impl Sink,
    ) -> Result<(), StepError> {
        let (idle, count) = (self.settings.claim_after, self.entries_to_take(stream));
        let (drains, page_bytes) = (self.settings.drains, self.run.options.page_bytes);
        let source = &mut self.streams[stream];
        let Some(first) = source.group.first_claimable(after, idle, source.takes_own).await? else {
            let longest = Duration::from_millis(if drains { 100 } else { 1000 });
            source.next_sweep =
                Instant::now() + (idle / 4).clamp(Duration::from_millis(20), longest);
            source.swept_through = None;
            source.takes_own = false;
            source.lost_after = None;
            source.may_have_more = true;
            return Ok(());
        };
        let span = Span { after: first.previous(), through: StreamId::MAX };
        let listed = source.group.pending(span, count.max(LISTED)).await?;
        let held = self.pending.all().filter(|held| held.stream == stream);
        let held: HashSet<_> = held.map(Held::id).collect();
        let is_wanted = |pending: &&PendingInfo| {
            (pending.idle >= idle || (pending.is_own && source.takes_own))
                && !held.contains(&pending.id)
                && !(drains && source.left.contains(&pending.id))
        };
        let ids: Vec<_> = listed.iter().filter(is_wanted).map(|pending| pending.id).collect();
        let mut through = listed.last().map_or(first, |last| last.id);
        if ids.is_empty() {
            source.swept_through = Some(through);
            return Ok(());
        }
        let claimed = source.group.claim(&ids, idle, (count, page_bytes)).await?;
        if claimed.looked_at < ids.len() {
            through = ids[claimed.looked_at.clamp(1, ids.len()) - 1];
        }
        self.take_claimed(stream, &listed, claimed, sink).await?;
        self.streams[stream].swept_through = Some(through);
        Ok(())
    }

    /// `listed` is the part of the pending list that the entries were claimed from.
    pub(super) async fn take_claimed(
        &mut self,
        stream: usize,
        listed: &[PendingInfo],
        claimed: Claimed,
        sink: &mut impl Sink,
    ) -> Result<(), StepError> {
        let source = &mut self.streams[stream];
        let (entries, counts): (Vec<_>, Vec<_>) = claimed.entries.into_iter().unzip();
        source.fit(&entries, self.run.options.page_bytes);
        let previous = |id: StreamId| {
            let before = listed.partition_point(|pending| pending.id < id);
            (before, before.checked_sub(1).map_or(id.previous(), |index| listed[index].id))
        };
        for (entry, count) in entries.into_iter().zip(counts) {
            let (index, after) = previous(entry.id());
            // In a group that was set back, the entries between two pending ones are yet to come again.
            let after = if entry.id() > source.position { entry.id().previous() } else { after };
            let was_lost = listed.get(index).is_some_and(|pending| pending.is_own)
                && source.lost_after.is_some_and(|lost| entry.id() > lost);
            self.summary.claimed += u64::from(!was_lost);
            let used = count.saturating_sub(was_lost.into());
            self.pending.take(Held::claimed(stream, entry, after, used));
        }
        self.report_gone(stream, &claimed.gone, |id| previous(id).1, sink).await
    }

    /// Reports pending entries that the stream has lost, unless they had applied, and acknowledges them.
    async fn report_gone(
        &mut self,
        stream: usize,
        gone: &[StreamId],
        previous: impl Fn(StreamId) -> StreamId,
        sink: &mut impl Sink,
    ) -> Result<(), StepError> {
        let done = match sink.tallies().filter(|_| !gone.is_empty()) {
            Some(tallies) => tallies.read(&self.streams[stream].tally_name, None).await?.done,
            None => Spans::default(),
        };
        let lost: Vec<_> = gone.iter().copied().filter(|&id| !done.contains(id)).collect();
        if !lost.is_empty() {
            let found = self.streams[stream].group.look().await?;
            let head = found.map_or(StreamId::MAX, |found| found.0.head());
            for run in lost.chunk_by(|&one, &next| previous(next) == one) {
                let span = GapSpan::new(run[0].previous(), run[run.len() - 1].next(), true);
                self.report_loss(stream, span, head);
            }
        }
        self.summary.totals.duplicates += (gone.len() - lost.len()) as u64;
        self.streams[stream].finished.extend(gone);
        Ok(())
    }

    /// Returns the group as it was before the read, unless the reply was too large.
    pub(super) async fn read(
        &mut self,
        stream: usize,
        count: usize,
    ) -> Result<Option<GroupInfo>, Error> {
        let page_bytes = self.run.options.page_bytes;
        let source = &mut self.streams[stream];
        let max_bytes = if count > 1 { page_bytes.saturating_mul(TOLERANCE) } else { usize::MAX };
        let mut was_lost = false;
        let read = source.group.read((count, max_bytes), &mut was_lost).await;
        if was_lost {
            // The entries are pending for this consumer, and a sweep takes them up in order.
            source.swept_through = Some(StreamId::MIN);
            source.takes_own = true;
            source.lost_after.get_or_insert(source.position);
        }
        let (entries, mut reading, info) = match read {
            Err(error) if error.cause() == Cause::Protocol && count > 1 => {
                source.fitting = count.div_ceil(TOLERANCE * 4);
                return Ok(None);
            }
            read => read?,
        };
        let mut after = reading.position;
        if was_lost && source.position < reading.position {
            reading.position = source.position;
            reading.entries_read = None;
        }
        let GroupRead { reached, is_full, stream: ref extent, .. } = reading;
        source.fit(&entries, page_bytes);
        source.is_behind = is_full && reached < extent.last_generated;
        source.position = reached;
        source.may_have_more = source.is_behind;
        let taken = entries.len() as u64;
        source.waiting =
            if source.is_behind { info.lag.map(|lag| lag.saturating_sub(taken)) } else { Some(0) };
        for entry in entries.into_iter().filter(|_| !was_lost) {
            let after = std::mem::replace(&mut after, entry.id());
            self.pending.take(Held::fresh(stream, entry, after));
        }
        let gaps = source.losses.find(&reading);
        if !gaps.is_empty() {
            let (through, read) = match extent.added_before_head() {
                _ if !source.is_behind => {
                    (extent.last_generated, extent.counters.map(|counters| counters.added))
                }
                before => (reached, before.filter(|_| !was_lost).map(|before| before + taken)),
            };
            let group = source.group.clone();
            gaps.into_iter().for_each(|gap| self.report_loss(stream, gap, extent.head()));
            // Moving the group keeps later reads from showing this gap again. If the ACL forbids that,
            // the gap is merely reported twice.
            if reached < through || read.is_some() {
                _ = group.skip(Span { after: reached, through }, read).await;
            }
        }
        Ok(Some(info))
    }

    /// Whether all is finished that was pending or waiting when the drain began.
    pub(super) async fn is_drained(&mut self) -> Result<bool, Error> {
        if self.is_ordered() {
            return self.is_drained_in_order().await;
        }
        for source in &mut self.streams {
            let through = source.drain_through.unwrap_or_default();
            if through == StreamId::MIN {
                continue;
            }
            let span = Span { after: StreamId::MIN, through };
            let (position, pending) =
                source.group.position_and_pending(span, source.left.len() + 1).await?;
            // A failover can undo reads. Their entries then wait again, and are not pending.
            if position < source.position {
                source.position = position;
                source.may_have_more = true;
                return Ok(false);
            }
            if pending.iter().any(|pending| !source.left.contains(&pending.id)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Waits on the server until a stream has new entries, or until `until`.
    pub(super) async fn wait_for_entries(&mut self, until: Instant) -> Result<(), Error> {
        if self.settings.drains || !self.pending.has_room() {
            tokio::time::sleep_until(until.into()).await;
            return Ok(());
        }
        let watched: Vec<_> = (self.streams.iter().enumerate())
            .filter(|(_, source)| source.order.as_ref().is_none_or(StreamOrder::may_read))
            .map(|(index, source)| Watched {
                index,
                key: &source.group.key,
                after: source.position,
            })
            .collect();
        self.waiter.arm(watched).await?;
        let news = tokio::time::timeout_at(until.into(), self.waiter.next()).await;
        for news in news.unwrap_or(Ok(Vec::new()))? {
            self.streams[news.index].may_have_more = true;
        }
        Ok(())
    }
}
