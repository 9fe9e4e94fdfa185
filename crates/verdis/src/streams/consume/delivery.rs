//! Gives the pending entries to the sink, and keeps the target's tallies small.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::consumer::{Consumer, StepError};
use super::pending::Held;
use super::restore::PageCount;
use crate::receipt::millis;
use crate::streams::entry::{Entry, FailureKind, GapSpan, SinkError, StreamId};
use crate::streams::sink::tally::{
    GroupPage, Overlap, PageOrder, PageReport, Span, Tally, WrittenTally, rolled_back,
};
use crate::streams::sink::{Sink, Status, no_progress};
use crate::verdict::Error;

/// A page for an at-least-once sink should take about this long, so that other consumers get their share.
const PAGE_TIME: Duration = Duration::from_millis(500);

/// A tally's holes are filled once it has this many spans, and twice as many as after the last filling.
const CROWDED: usize = 16;

impl Consumer {
    /// How many entries the next page may have.
    pub(super) fn page_room(&self) -> usize {
        self.run.page_room(self.summary.totals.tried()).min(self.room)
    }

    /// Hands over one page of the ready entries.
    pub(super) async fn deliver(&mut self, sink: &mut impl Sink) -> Result<(), StepError> {
        let Some(stream) = self.pending.ready.front().map(|held| held.stream) else {
            return Ok(());
        };
        if let Some(time) = self.run.next_page_at() {
            self.run.sleep_until(time).await;
            return Ok(());
        }
        let len = self.pending.page_len(self.page_room());
        if self.pending.ready.iter().take(len).any(|held| held.is_uncounted) {
            return self.prepare_redelivery(stream, len, sink).await;
        }
        self.check_filter(stream, len).await?;
        let page = self.pending.ready.iter().take(len);
        let order = self.streams[stream].order.as_ref().map(|order| {
            let (lease, keys) = (order.lease.clone(), page.clone().map(|held| held.key).collect());
            Arc::new(PageOrder::new(move || lease.is_valid(), keys))
        });
        let has_lost_lease = || order.as_ref().is_some_and(|order| order.has_lost_lease());
        if has_lost_lease() {
            return Ok(());
        }
        let (entries, spans): (Vec<Entry>, _) = page
            .map(|held| (held.entry.clone().in_delivery(held.deliveries() + 1), held.span()))
            .unzip();
        let ids = entries.iter().map(Entry::id).chain(self.handed_over.into_iter().flatten());
        self.handed_over = ids.clone().min().zip(ids.max()).map(Into::into);
        let page = self.group_page(stream, spans, order.clone());
        let started = Instant::now();
        let (statuses, mut report, result) = page.deliver(&mut self.run, &entries, sink).await;
        let was_tried = |&index: &usize| {
            matches!(statuses[index], Status::Delivered | Status::Duplicate | Status::Filtered)
                || report.failures.contains_key(&index)
        };
        let tried = (0..statuses.len()).filter(was_tried).count();
        // Entries that had applied before say nothing of how many the sink can take.
        let taken = if report.overlaps.is_empty() { tried } else { len };
        self.adjust_room(len, taken, started.elapsed(), sink.keeps_checkpoint());
        let overlaps = std::mem::take(&mut report.overlaps);
        let before = self.summary.totals.delivered;
        let outage = self.settle(stream, &statuses, &report);
        if report.is_set_back {
            self.check_again(stream);
        }
        let attempts = self.summary.totals.delivered - before + report.failures.len() as u64;
        self.run.count_towards_rate(attempts, started);
        let has_overlaps = !overlaps.is_empty();
        for Overlap { tally, indexes, is_own } in overlaps {
            let spans = indexes.into_iter().map(|index| entries[index].id());
            self.skip_done(stream, &tally, &spans.collect::<Vec<_>>(), is_own).await?;
        }
        match (result, outage) {
            // A database rolls such a page back, and the rest of it comes again.
            (Err(error), _) if has_overlaps && error.kind == FailureKind::Entry => Ok(()),
            (Err(error), _) | (_, Some(error)) => Err(error.into()),
            _ if has_overlaps || has_lost_lease() => Ok(()),
            _ if tried == 0 && !self.run.options.is_stopping() => {
                Err(StepError::Final(no_progress()))
            }
            _ => Ok(()),
        }
    }

    /// Takes out of the first `len` ready entries those that have applied, or that another consumer has
    /// claimed, and counts the delivery of the rest.
    async fn prepare_redelivery(
        &mut self,
        stream: usize,
        len: usize,
        sink: &mut impl Sink,
    ) -> Result<(), StepError> {
        let page = self.pending.ready.iter().take(len).filter(|held| held.is_uncounted);
        let (ids, counts): (Vec<_>, Vec<_>) =
            page.map(|held| (held.id(), self.pending.count_in_delivery(held))).unzip();
        if let Some(tallies) = sink.tallies() {
            let tally = tallies.read(&self.streams[stream].tally_name, None).await?;
            self.skip_done(stream, &tally, &ids, false).await?;
        }
        let lost = self.streams[stream].group.keep(&ids, &counts, Duration::ZERO).await?;
        self.pending.ready.retain_mut(|held| {
            held.is_uncounted &= ids.binary_search(&held.id()).is_err();
            lost.binary_search(&held.id()).is_err()
        });
        if !lost.is_empty() {
            self.check_again(stream);
        }
        Ok(())
    }

    fn group_page(
        &self,
        stream: usize,
        spans: Vec<Span>,
        order: Option<Arc<PageOrder>>,
    ) -> GroupPage {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let claims = self.renewer.claims.clone();
        let as_number = |time| i64::try_from(millis(time)).unwrap_or(i64::MAX);
        GroupPage {
            tally_name: self.streams[stream].tally_name.clone(),
            group: self.settings.group.clone(),
            spans,
            order,
            known_pages: self.streams[stream].known_pages,
            now_millis: as_number(now),
            forget_before_millis: as_number(now.saturating_sub(self.settings.remember_keys)),
            #[cfg(feature = "postgres")]
            claim_after: self.settings.claim_after,
            acknowledge_early: Box::new(move |id| claims.finish(id)),
            report: PageReport::default(),
        }
    }

    /// Sizes the next page by the time that this one took. An exactly-once sink may be slow for a page
    /// of any size, as when it waits for replicas, so there the size follows how many entries it took.
    fn adjust_room(&mut self, len: usize, tried: usize, time: Duration, is_exactly_once: bool) {
        let grown = len.saturating_mul(4).max(self.room);
        self.room = match is_exactly_once {
            true if tried < len => (tried * 2).max(len / 4),
            true => grown,
            false => grown.min((tried as f64 * PAGE_TIME.div_duration_f64(time)) as usize),
        }
        .max(self.run.options.concurrency);
    }

    /// Takes the page's entries out of the ready ones as their statuses say. Returns a failure of the sink.
    fn settle(
        &mut self,
        stream: usize,
        statuses: &[Status],
        report: &PageReport,
    ) -> Option<SinkError> {
        let (source, now) = (&mut self.streams[stream], Instant::now());
        let (mut outage, mut again) = (None, Vec::new());
        let mut is_acknowledged = vec![false; statuses.len()];
        report.acknowledged.iter().for_each(|&index| is_acknowledged[index] = true);
        for (index, status) in statuses.iter().enumerate() {
            let Some(held) = self.pending.ready.pop_front() else { break };
            match (status, report.failures.get(&index)) {
                (Status::Delivered, _) => {
                    self.summary.totals.delivered += 1;
                    self.pending.delivered();
                }
                (Status::Duplicate, _) => self.summary.totals.duplicates += 1,
                (Status::Filtered, _) => self.summary.totals.filtered += 1,
                (_, Some(error))
                    if error.has_applied_in_part
                        || !matches!(error.kind, FailureKind::Outage | FailureKind::Sink) =>
                {
                    self.pending.failed(held, error.clone(), now);
                    continue;
                }
                (_, error) => {
                    outage = outage.or(error.cloned());
                    again.push(held);
                    continue;
                }
            }
            source.left.remove(&held.id());
            if !is_acknowledged[index] {
                source.finished.push(held.id());
            }
        }
        again.into_iter().rev().for_each(|held| self.pending.ready.push_front(held));
        source.known_pages = report.pages.unwrap_or(source.known_pages);
        for &WrittenTally { place, spans, count } in &report.written {
            if let Some((pages, last)) = count {
                source.unsaved_counts.insert(place, PageCount { pages, last });
            }
            let after_filling = source.tallies.entry(place).or_default();
            if spans >= CROWDED.max(*after_filling * 2) {
                source.crowded.push(place);
            }
        }
        outage
    }

    /// Finishes those of the held entries at `ids` that `tally` has. The others' spans are cut so that
    /// they no longer overlap it.
    pub(super) async fn skip_done(
        &mut self,
        stream: usize,
        tally: &Tally,
        ids: &[StreamId],
        is_own: bool,
    ) -> Result<(), StepError> {
        let is_meant = |held: &Held| {
            held.stream == stream
                && ids.binary_search(&held.id()).is_ok()
                && tally.done.overlaps(held.span())
        };
        if !self.pending.ready.iter().chain(&self.pending.exhausted).any(is_meant) {
            return Ok(());
        }
        let (found, removed_through) =
            self.streams[stream].group.samples(&tally.sample_ids()).await?;
        let checks = tally.compare(&found, removed_through);
        if checks.is_another_stream() {
            return Err(StepError::Final(Error::invalid(
                "the target has a tally of this group from another stream of the same key, such as one that was deleted or is on another server; give this stream a source name of its own",
            )));
        }
        let (mut done, mut doubted) = (Vec::new(), Vec::new());
        for list in [&mut self.pending.ready, &mut self.pending.exhausted] {
            for mut held in std::mem::take(list) {
                match tally.done.highest_up_to(held.id()).filter(|_| is_meant(&held)) {
                    Some(highest) if highest == held.id() => {
                        done.push(held);
                        continue;
                    }
                    highest => held.after = highest.unwrap_or(held.after),
                }
                list.push_back(held);
            }
        }
        for held in done {
            let id = held.id();
            if let Some((_, code)) = tally.partial.iter().find(|partial| partial.0 == id) {
                self.pending.failed(held, SinkError::applied_in_part(code), Instant::now());
                continue;
            }
            if checks.doubts(id) {
                doubted.push(id);
            }
            let totals = &mut self.summary.totals;
            *(if is_own { &mut totals.delivered } else { &mut totals.duplicates }) += 1;
            self.streams[stream].finished.push(id);
        }
        if let Some((first, last)) = doubted.iter().min().zip(doubted.iter().max()) {
            let span = GapSpan::new(first.previous(), last.next(), false);
            self.report_gap(stream, span);
        }
        Ok(())
    }

    /// Fills the holes of crowded tallies in which the group has nothing unfinished. So a tally has
    /// hardly more spans than the group has pending entries.
    pub(super) async fn fill_holes(&mut self, sink: &mut impl Sink) -> Result<(), StepError> {
        let Some(tallies) = sink.tallies() else { return Ok(()) };
        for source in &mut self.streams {
            while let Some(place) = source.crowded.pop() {
                let name = &source.tally_name;
                let holes = tallies.read(name, place).await?.done.holes().collect();
                let mut finished = source.group.finished_among(holes).await?;
                // Another consumer may have applied one meanwhile. If a failover took that, it must stay open.
                let done = tallies.read(name, place).await?.done;
                finished.retain(|&hole| !done.overlaps(hole));
                let spans = tallies.fill(name, place, &finished.into()).await?.done.len();
                source.tallies.insert(place, spans);
            }
        }
        Ok(())
    }

    /// Fails if the target has lost pages of this consumer.
    pub(super) async fn check_tallies(&mut self, sink: &mut impl Sink) -> Result<(), StepError> {
        let Some(tallies) = sink.tallies().filter(|_| self.is_sink_open) else { return Ok(()) };
        for source in &self.streams {
            for &place in source.tallies.keys() {
                let tally = tallies.read(&source.tally_name, place).await?;
                if tally.pages < source.known_pages {
                    return Err(StepError::Final(rolled_back()));
                }
            }
        }
        Ok(())
    }
}
