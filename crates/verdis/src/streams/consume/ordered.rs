//! Takes entries in for a consumer that keeps an order per key. It stands in for the sweeps of `intake`.
//!
//! The owner of a stream's lease first takes up all pending entries, in id order, and then reads new
//! ones. Whenever the group is not as it left it, it gives its entries back and starts that way again.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Notice;
use super::backlog::{Backlogs, Failing, Pause};
use super::consumer::{Consumer, StepError};
use super::intake::GroupStream;
use super::lease::{Lease, LeaseStep, Role};
use super::pending::Held;
use crate::streams::entry::StreamId;
use crate::streams::sink::Sink;
use crate::streams::sink::tally::Span;
use crate::verdict::Error;

/// How soon it acts on what the claim renewer has heard, or looks again at another member's entry.
const TICK: Duration = Duration::from_millis(50);
/// How often an idle consumer asks the server, and so notices an outage or a lost group.
const IDLE_POLL: Duration = Duration::from_secs(1);
/// Most entries may be held back, so a slow sink must not make reads and scans short.
const PAGE_WHILE_BEHIND: usize = 1024;
const FEWEST_LISTED: usize = 100;

/// One stream's part of the order.
pub(super) struct StreamOrder {
    pub(super) lease: Arc<Lease>,
    /// `None` while it is not the stream's owner.
    backlogs: Option<Backlogs>,
    next_poll: Instant,
    /// A scan has met an entry that another member is still working on.
    scan_paused_until: Instant,
    is_drained: bool,
    has_told_of_other_reader: bool,
}

impl StreamOrder {
    pub(super) fn new(lease: Arc<Lease>) -> Self {
        let now = Instant::now();
        Self {
            lease,
            backlogs: None,
            next_poll: now,
            scan_paused_until: now,
            is_drained: false,
            has_told_of_other_reader: false,
        }
    }

    pub(super) fn may_read(&self) -> bool {
        self.backlogs.as_ref().is_some_and(Backlogs::is_checked)
    }

    pub(super) fn oldest_held_back(&self) -> Option<StreamId> {
        self.backlogs.as_ref()?.oldest()
    }
}

impl GroupStream {
    fn backlogs(&mut self) -> Option<&mut Backlogs> {
        self.order.as_mut()?.backlogs.as_mut()
    }
}

impl Consumer {
    /// Takes the streams that are offered, and lets go of those that are lost or another's share.
    pub(super) async fn attend_leases(&mut self, is_exactly_once: bool) -> Result<(), Error> {
        for stream in 0..self.streams.len() {
            let GroupStream { order: Some(order), group, .. } = &self.streams[stream] else {
                continue;
            };
            let lease = order.lease.clone();
            if order.backlogs.is_some() {
                if lease.role().owns() && !lease.is_valid() {
                    lease.step(group, LeaseStep::Renew).await?;
                }
                match lease.role() {
                    Role::Owner => {}
                    // What has applied in part must reach the dead letter first.
                    Role::Outgoing if !self.pending.exhausted.is_empty() => {}
                    _ => self.let_go(stream, LeaseStep::Release).await?,
                }
            } else if !order.is_drained
                && (lease.role() != Role::Waiting || order.next_poll <= Instant::now())
            {
                self.ask_for_lease(stream, &lease, is_exactly_once).await?;
            }
        }
        Ok(())
    }

    async fn ask_for_lease(
        &mut self,
        stream: usize,
        lease: &Lease,
        is_exactly_once: bool,
    ) -> Result<(), Error> {
        let source = &mut self.streams[stream];
        let previous = lease.step(&source.group, LeaseStep::Join).await?;
        // A tally keeps the previous owner from doing harm, so its entries need not be idle first.
        source.group.predecessor = previous.filter(|_| is_exactly_once);
        source.waiting = Some(0);
        if let Some(order) = &mut source.order {
            order.backlogs = lease.role().owns().then(Backlogs::unchecked);
            order.next_poll = Instant::now() + if self.settings.drains { TICK } else { IDLE_POLL };
        }
        Ok(())
    }

    async fn let_go(&mut self, stream: usize, step: LeaseStep) -> Result<(), Error> {
        self.check_again(stream);
        let source = &mut self.streams[stream];
        source.is_behind = false;
        let Some(order) = &mut source.order else { return Ok(()) };
        order.backlogs = None;
        let lease = order.lease.clone();
        if !self.settings.drains {
            // They are the next owner's to try, and to report.
            source.left.clear();
        }
        self.acknowledge().await?;
        lease.step(&self.streams[stream].group, step).await.map(drop)
    }

    /// Gives the stream's entries back, and forgets all that it knew of the pending list.
    pub(super) fn check_again(&mut self, stream: usize) {
        let source = &mut self.streams[stream];
        let Some(backlogs) = source.backlogs() else { return };
        *backlogs = Backlogs::unchecked();
        source.given_back.extend(self.pending.remove_stream(stream).iter().map(Held::count));
        self.tell_renewer();
    }

    /// Gives back the ready entries that must wait for an earlier one of their key.
    pub(super) fn hold_back(&mut self) {
        let Some(stream) = self.pending.ready.front().map(|held| held.stream) else { return };
        let GroupStream { order, given_back, .. } = &mut self.streams[stream];
        let Some(backlogs) = order.as_mut().and_then(|order| order.backlogs.as_mut()) else {
            return;
        };
        let failing = self.pending.failing(stream);
        if failing.is_empty() && backlogs.is_empty() {
            return;
        }
        self.pending.ready.retain(|held| {
            let waits = backlogs.hold_back(held.key, held.id(), &failing);
            if waits {
                given_back.push(held.count());
            }
            !waits
        });
    }

    /// An entry that is left pending holds back its key. A service tries it again later.
    pub(super) fn hold_back_key_of(&mut self, held: &Held) {
        let pause = match self.settings.drains {
            true => Pause::ForThisRun,
            false => Pause::Until(Instant::now() + self.settings.claim_after.max(TICK)),
        };
        let source = &mut self.streams[held.stream];
        if let Some(backlogs) = source.backlogs() {
            backlogs.leave_pending(held.key, held.id(), pause);
            source.given_back.push(held.count());
        }
    }

    /// Serves the next stream that has anything to do. False if none has.
    pub(super) async fn take_in_order(&mut self, sink: &mut impl Sink) -> Result<bool, StepError> {
        let now = Instant::now();
        for source in &mut self.streams {
            source.next_sweep = now + TICK;
        }
        if !self.pending.has_room() {
            return Ok(false);
        }
        for stream in (self.next_stream..self.streams.len()).chain(0..self.next_stream) {
            if self.take_in_stream(stream, now, sink).await? {
                self.next_stream = (stream + 1) % self.streams.len();
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn take_in_stream(
        &mut self,
        stream: usize,
        now: Instant,
        sink: &mut impl Sink,
    ) -> Result<bool, StepError> {
        let source = &mut self.streams[stream];
        let (wants_to_read, page_entries) = (source.wants_to_read(), self.run.options.page_entries);
        let Some(order) = &mut source.order else { return Ok(false) };
        let Some(backlogs) = &mut order.backlogs else { return Ok(false) };
        if source.swept_through.take().is_some() {
            backlogs.check_after(source.lost_after.unwrap_or_default());
        }
        let failing =
            if backlogs.is_empty() { Failing::new() } else { self.pending.failing(stream) };
        let scan = backlogs.next_scan(&failing, now);
        let is_poll_due = !self.settings.drains && order.next_poll <= now;
        let can_read = backlogs.is_checked() && (wants_to_read || is_poll_due);
        let can_scan = order.scan_paused_until <= now && !(can_read && backlogs.prefers_read());
        let fewest = if backlogs.is_empty() {
            1
        } else {
            PAGE_WHILE_BEHIND.min(source.fitting).min(page_entries)
        };
        if let Some(after) = scan.filter(|_| can_scan) {
            self.scan(stream, after, self.entries_to_take(stream).max(fewest), &failing, sink)
                .await?;
        } else if can_read {
            backlogs.note_read();
            order.next_poll = now + IDLE_POLL;
            self.read_in_order(stream, self.entries_to_take(stream).max(fewest), is_poll_due)
                .await?;
            self.tell_trim(stream);
        } else if self.settings.drains && scan.is_none() && !self.pending.has_entries_of(stream) {
            self.end_drain_of(stream).await?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Claims the next pending entries after `after`, and passes over none.
    async fn scan(
        &mut self,
        stream: usize,
        after: StreamId,
        count: usize,
        failing: &Failing,
        sink: &mut impl Sink,
    ) -> Result<(), StepError> {
        let (idle, page_bytes) = (self.settings.claim_after, self.run.options.page_bytes);
        let (source, most) = (&mut self.streams[stream], count.max(FEWEST_LISTED));
        let was_checked = source.order.as_ref().is_some_and(StreamOrder::may_read);
        let span = Span { after, through: StreamId::MAX };
        let (position, mut listed) = source.group.position_and_pending(span, most).await?;
        let is_set_back = position < source.position;
        if is_set_back || !was_checked {
            source.position = position;
        }
        if is_set_back {
            self.check_again(stream);
            return Ok(());
        }
        // Later ones are yet to be read: by a group that was set back, or by this consumer.
        listed.retain(|pending| pending.id <= source.position);
        let held = self.pending.all().filter(|held| held.stream == stream);
        let held: HashSet<_> = held.map(Held::id).collect();
        let wanted = || listed.iter().filter(|pending| !held.contains(&pending.id));
        let free = wanted().take_while(|pending| pending.is_own || pending.idle >= idle);
        let ids: Vec<_> = free.map(|pending| pending.id).collect();
        let mut claimed = source.group.claim(&ids, idle, (count, page_bytes)).await?;
        // Another member can have taken or renewed one since the list was made.
        let taken = claimed.entries.iter().map(|entry| entry.0.id()).chain(claimed.gone.clone());
        let taken: HashSet<_> = taken.collect();
        let missed = wanted().map(|pending| pending.id).find(|id| !taken.contains(id));
        let early =
            claimed.entries.partition_point(|entry| missed.is_none_or(|id| entry.0.id() < id));
        let late = claimed.entries.drain(early..);
        source.given_back.extend(late.map(|(entry, count)| (entry.id(), count)));
        let last_listed = listed.get(most - 1).map(|pending| pending.id);
        let through = missed.map(StreamId::previous).or(last_listed);
        let is_stuck = missed.is_some() && taken.is_empty();
        let claimed_before = self.summary.claimed;
        // If this fails, some of the entries may be held, and the next scan passes over those.
        self.take_claimed(stream, &listed, claimed, sink).await?;
        if was_checked {
            // These are its own entries, which it had held back.
            self.summary.claimed = claimed_before;
        }
        let source = &mut self.streams[stream];
        let Some(order) = &mut source.order else { return Ok(()) };
        let now = Instant::now();
        if let Some(backlogs) = &mut order.backlogs {
            backlogs.scanned(after, through, failing, now);
        }
        if is_stuck {
            order.scan_paused_until = now + TICK;
        }
        if !was_checked && order.may_read() {
            source.lost_after = None;
            source.may_have_more = true;
            source.group.predecessor = None;
            self.waiter.disarm(&source.group.key).await?;
        }
        Ok(())
    }

    async fn read_in_order(
        &mut self,
        stream: usize,
        count: usize,
        looks_for_strays: bool,
    ) -> Result<(), Error> {
        let expected = self.streams[stream].position;
        let Some(before) = self.read(stream, count).await? else { return Ok(()) };
        let source = &mut self.streams[stream];
        let was_lost = source.swept_through.is_some();
        let Some(backlogs) = source.backlogs() else { return Ok(()) };
        let held_back = if backlogs.is_empty() { 0 } else { before.pending };
        // A failover can make entries pending again.
        let has_strays = looks_for_strays && before.pending > 0 && backlogs.is_empty() && !was_lost;
        if before.position > expected {
            backlogs.check_after(expected);
            source.given_back.extend(self.pending.ready.drain(..).map(|held| held.count()));
            if !was_lost {
                let skipped = Span { after: expected, through: before.position };
                self.tell_of_other_reader(stream, skipped).await?;
            }
        } else if before.position < expected
            || (has_strays && source.position == expected && !self.pending.has_entries_of(stream))
        {
            self.check_again(stream);
        }
        if let Some(waiting) = &mut self.streams[stream].waiting {
            *waiting += held_back;
        }
        Ok(())
    }

    /// The group also moves when it is put past a gap, and then `skipped` has no entry.
    async fn tell_of_other_reader(&mut self, stream: usize, skipped: Span) -> Result<(), Error> {
        let GroupStream { order: Some(order), group, .. } = &mut self.streams[stream] else {
            return Ok(());
        };
        if !order.has_told_of_other_reader && !group.peek(&[skipped], 1).await?.is_empty() {
            order.has_told_of_other_reader = true;
            (self.settings.on_notice)(Notice::OtherReader { stream: &group.key });
        }
        Ok(())
    }

    /// Leaves a drained stream at once. Two drains could otherwise wait for each other's streams.
    async fn end_drain_of(&mut self, stream: usize) -> Result<(), Error> {
        if !self.is_still_drained(stream).await? {
            self.check_again(stream);
            return Ok(());
        }
        self.let_go(stream, LeaseStep::Leave).await?;
        if let Some(order) = &mut self.streams[stream].order {
            order.is_drained = true;
        }
        Ok(())
    }

    /// Whether nothing is pending, or the first entry is one that this run reports as failed. A failover
    /// can undo reads and acknowledgements, and another consumer can finish what this one left.
    async fn is_still_drained(&mut self, stream: usize) -> Result<bool, Error> {
        let source = &mut self.streams[stream];
        let left = source.left.iter().map(|&id| Span::of_entry(id));
        for finished in source.group.finished_among(left.collect()).await? {
            source.left.remove(&finished.through);
        }
        let through = source.drain_through.unwrap_or_default().min(source.position);
        if through == StreamId::MIN {
            return Ok(true);
        }
        let span = Span { after: StreamId::MIN, through };
        let (position, pending) = source.group.position_and_pending(span, 1).await?;
        Ok(position >= through && pending.iter().all(|first| source.left.contains(&first.id)))
    }

    /// Whether it has had each stream's lease, and has finished the stream.
    pub(super) async fn is_drained_in_order(&mut self) -> Result<bool, Error> {
        if self.streams.iter().flat_map(|source| &source.order).any(|order| !order.is_drained) {
            return Ok(false);
        }
        for stream in 0..self.streams.len() {
            if !self.is_still_drained(stream).await?
                && let Some(order) = &mut self.streams[stream].order
            {
                order.is_drained = false;
                return Ok(false);
            }
        }
        Ok(true)
    }
}
