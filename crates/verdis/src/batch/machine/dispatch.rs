//! Hands tasks to channels for as long as the window has room.

use std::time::Instant;

use super::channel::{Channel, Flight};
use super::open_batch::{OpenBatch, SurveyState, Task, TaskForm};
use super::recovery::SetbackKind;
use super::segment::{SegmentBuilder, SegmentContext};
use super::setbacks::Setback;
use super::{Action, Connected, ConnectionKind, Machine, Need, Phase, SlotMap, Survey, Wanted};
use crate::batch::{CROSS_SLOT, Judge};
use crate::connection::Window;
use crate::verdict::{Cause, Error, Nature, Verdict};

/// Why a task cannot go now. Without a need, it waits for replies.
type Wait<N> = Option<Need<N>>;

/// A task that must wait, and why.
type HandedBack<N> = Option<(Task<N>, Wait<N>)>;

/// What can be done with a task on its channel.
enum DispatchChoice<N> {
    Send(Window),
    Wait(Wait<N>),
    /// Its channel has no connection.
    Fail(Error),
    /// It has got its verdicts without being sent.
    Settled,
}

impl<M: SlotMap> Machine<M> {
    pub(super) fn dispatch_fresh(&mut self, now: Instant) -> Result<(), Wait<M::Node>> {
        while self.phase == Phase::Fresh {
            let task = self.waiting.take().map_or_else(|| self.next_task(), |task| Ok(Some(task)));
            let Some(task) = task? else { break };
            let open = &mut self.queue[task.batch];
            if let Some(error) = self.setbacks.bar(&task, open) {
                open.ledger.settle_all(task.ops.iter(), Verdict::NotRun, error);
            } else if let Some((task, wait)) = self.offer(task, now) {
                self.waiting = Some(task);
                return Err(wait);
            }
        }
        Ok(())
    }

    pub(super) fn dispatch_retries(&mut self, now: Instant) -> Result<(), Wait<M::Node>> {
        while let Some(retry) = self.setbacks.retries.pop_front() {
            // Flights stay in the order of their batches.
            let is_other = |number| number != retry.task.batch;
            if self.channels.iter().any(|channel| channel.segment.batch().is_some_and(is_other)) {
                self.flush();
            }
            if let Some((_, wait)) = self.offer(retry.task.clone(), now) {
                self.setbacks.retries.push_front(retry);
                return Err(wait);
            }
        }
        Ok(())
    }

    fn next_task(&mut self) -> Result<Option<Task<M::Node>>, Wait<M::Node>> {
        loop {
            let (number, limit) = (self.queue.current, segment_limit(self.policy.window));
            let place = self.queue.place(number);
            let Some(open) = self.queue.batches.get_mut(place) else { return Ok(None) };
            if let Some(error) = &self.setbacks.barrier {
                for ops in open.take_rest() {
                    open.ledger.settle_all(ops.iter(), Verdict::NotRun, error.clone());
                }
            } else if open.stage != SurveyState::Surveyed && !open.batch.is_empty() {
                self.prepare(number)?;
                continue;
            } else if let Some(map) = &self.map
                && let Some(task) = open.next_task(number, map.is_cluster(), limit)
            {
                return Ok(Some(task));
            }
            self.flush();
            self.queue.current += 1;
        }
    }

    /// Asks for the batch's survey, unless it is refused or must wait for what is in flight.
    fn prepare(&mut self, number: u64) -> Result<(), Wait<M::Node>> {
        let OpenBatch { batch, stage, .. } = &self.queue[number];
        if let Err(error) = batch.check() {
            self.refuse(number, &error);
            return Ok(());
        }
        let kind = ConnectionKind {
            database: batch.database.unwrap_or(self.policy.default_database),
            is_leased: self.kind.is_leased || batch.has_blocking || batch.durability.is_some(),
        };
        // Another connection or node could overtake what is in flight on this one.
        let is_in_flight = !self.flights.is_empty() || !self.submitted.is_empty();
        if (kind != self.kind || *stage == SurveyState::WaitsForReplies) && is_in_flight {
            return Err(None);
        }
        if kind != self.kind {
            self.close_channels();
            self.kind = kind;
        }
        Err(Some(Need::Survey(number)))
    }

    /// Meets [`Need::Survey`]. After an error, nothing of this batch or of later ones is sent.
    pub(crate) fn surveyed(&mut self, number: u64, survey: Result<Survey<M>, Error>) {
        match survey {
            Err(error) => self.refuse(number, &error),
            Ok(Survey { map, .. })
                if self.map.as_ref() != Some(&map) && !self.flights.is_empty() =>
            {
                self.queue[number].stage = SurveyState::WaitsForReplies;
            }
            Ok(Survey { map, keys }) => {
                let open = &mut self.queue[number];
                self.map = Some(map);
                open.keys = keys;
                open.stage = SurveyState::Surveyed;
                open.give_private_ids();
            }
        }
    }

    /// Meets [`Need::Connection`].
    pub(crate) fn connected(&mut self, channel: usize, connection: Result<Connected, Error>) {
        let retry = self.setbacks.retries.front().map(|retry| &retry.task);
        let task = if self.phase == Phase::Retrying { retry } else { self.waiting.as_ref() };
        let channel = &mut self.channels[channel];
        channel.connection = Some(connection);
        channel.asked_for = task.map(|task| task.batch);
    }

    fn refuse(&mut self, number: u64, error: &Error) {
        let open = &mut self.queue[number];
        open.take_rest();
        open.ledger.refuse(error);
        self.setbacks.barrier = Some(match error.index() {
            Some(_) => {
                Error::new(Cause::Aborted, format_args!("an earlier batch was refused: {error}"))
            }
            None => error.clone(),
        });
    }

    /// Puts the task into its channel's segment, or settles it, or hands it back with the reason to wait.
    fn offer(&mut self, mut task: Task<M::Node>, now: Instant) -> HandedBack<M::Node> {
        if task.form == TaskForm::InSession {
            return self.submit(task);
        }
        if !self.submitted.is_empty() {
            return Some((task, None));
        }
        let Some(number) = self.channel_for(&task) else {
            let need = Need::Survey(task.batch);
            return Some((task, Some(need)));
        };
        match self.choose(&mut task, number, now) {
            DispatchChoice::Wait(wait) => return Some((task, wait)),
            DispatchChoice::Settled => {}
            DispatchChoice::Fail(error) => self.fail_to_send(task, number, error),
            DispatchChoice::Send(load) => {
                let batch = &self.queue[task.batch].batch;
                let blocks = batch.ops[task.first()].class.nature == Nature::Blocking;
                let limit = segment_limit(self.policy.window);
                if blocks || !limit.admits(self.channels[number].segment.load, load) {
                    self.flush_channel(number);
                }
                let channel = &mut self.channels[number];
                channel.used.add(load);
                channel.last_batch = Some(task.batch);
                self.with_segment(number, task.batch, |segment, target| {
                    segment.add(task, load, target)
                });
                if blocks {
                    self.flush_channel(number);
                }
            }
        }
        None
    }

    fn submit(&mut self, task: Task<M::Node>) -> HandedBack<M::Node> {
        self.flush();
        let (load, mut used) = (self.queue[task.batch].load(&task.ops), Window::EMPTY);
        self.submitted.iter().for_each(|(_, load)| used.add(*load));
        // A pop has a connection of its own, so only waiting keeps it in order.
        let is_pop =
            |task: &Task<M::Node>| self.queue[task.batch].batch.pop(task.first()).is_some();
        let must_wait =
            self.submitted.back().is_some_and(|(last, _)| is_pop(last) || is_pop(&task));
        if !self.flights.is_empty() || must_wait || !self.policy.window.admits(used, load) {
            return Some((task, None));
        }
        self.actions.push_back(Action::Submit {
            batch: task.batch,
            ops: task.ops.span(),
            database: self.kind.database,
        });
        self.submitted.push_back((task, load));
        None
    }

    fn choose(
        &mut self,
        task: &mut Task<M::Node>,
        number: usize,
        now: Instant,
    ) -> DispatchChoice<M::Node> {
        let (channel, open) = (&self.channels[number], &mut self.queue[task.batch]);
        let is_new_batch = channel.asked_for != Some(task.batch);
        let needs_multi = matches!(task.form, TaskForm::Group | TaskForm::Shielded);
        let is_lacking = |known: &Connected| {
            let has_terms = known.script_terms.as_ref().is_some_and(|terms| now < terms.expires);
            is_new_batch
                || (needs_multi && known.multi.is_none())
                || (task.form.is_scripted() && !has_terms)
        };
        let connection = match &channel.connection {
            Some(Err(error)) => return DispatchChoice::Fail(error.clone()),
            Some(Ok(known)) if !is_lacking(known) => known,
            // All that the batch needs is asked at once, since asking later would split its round trip.
            _ => {
                let has_cursor = open.batch.link.is_some();
                let has_ids =
                    open.batch.notes().any(|note| note.once.is_some() && !note.is_id_private);
                return DispatchChoice::Wait(Some(Need::Connection(Wanted {
                    channel: number,
                    node: channel.node.clone(),
                    kind: self.kind,
                    may_replace: is_new_batch && channel.used.commands == 0,
                    multi: needs_multi || open.has_plain_groups,
                    script_terms: open.has_scripted,
                    are_ids_private: !has_cursor && !has_ids,
                    has_user_ids: !has_cursor && has_ids,
                })));
            }
        };
        let load = open.load(&task.ops);
        if !self.policy.window.admits(channel.used, load) {
            return DispatchChoice::Wait(None);
        }
        let spans_slots = |keys| open.batch.spans_slots(task.ops.span(), keys);
        let refusal = match (task.form, &connection.multi) {
            (TaskForm::Shielded, Some(Err(_))) => {
                task.form = TaskForm::Plain;
                None
            }
            (TaskForm::Group, Some(Err(error))) => Some(error.clone()),
            // Refuse a group with keys in several slots here, or the nodes would redirect it back and
            // forth.
            (TaskForm::Group, _)
                if self.map.as_ref().is_some_and(M::is_cluster)
                    && open.keys.as_ref().is_some_and(spans_slots) =>
            {
                let message = format_args!("its group was refused as a whole ({CROSS_SLOT})");
                Some(Error::new(Cause::Aborted, message).with_code("CROSSSLOT"))
            }
            _ => None,
        };
        if let Some(error) = refusal {
            Judge::new(&open.batch, &mut open.ledger, &bytes::Bytes::new())
                .refuse_group(&task.ops, error);
            return DispatchChoice::Settled;
        }
        if !task.form.is_scripted() {
            return DispatchChoice::Send(load);
        }
        if let Some(at_fault) = task.ops.iter().find(|&index| open.batch.lacks_source(index)) {
            Judge::new(&open.batch, &mut open.ledger, &bytes::Bytes::new())
                .refuse_unseen_script(&task.ops, at_fault);
            return DispatchChoice::Settled;
        }
        let earliest =
            open.earlier_copy(task.first()).and_then(|earlier| earlier.baseline.resend_from());
        earliest.filter(|moment| now < *moment).map_or(DispatchChoice::Send(load), |moment| {
            DispatchChoice::Wait(Some(Need::Time(moment)))
        })
    }

    fn channel_for(&mut self, task: &Task<M::Node>) -> Option<usize> {
        let node =
            task.redirect.as_ref().map_or(self.map.as_ref()?.owner(task.slot), |(node, _)| node);
        Some(self.channels.iter().position(|channel| channel.node == *node).unwrap_or_else(|| {
            self.channels.reserve_exact(1);
            self.channels.push(Channel::new(node.clone()));
            self.channels.len() - 1
        }))
    }

    fn with_segment<T>(
        &mut self,
        channel: usize,
        batch: u64,
        work: impl FnOnce(&mut SegmentBuilder<M::Node>, &SegmentContext<'_>) -> T,
    ) -> T {
        let Channel { segment, connection, .. } = &mut self.channels[channel];
        let unknown = Connected::default();
        let target = SegmentContext {
            policy: &self.policy,
            open: &self.queue[batch],
            connection: connection.iter().flatten().next().unwrap_or(&unknown),
            database: self.kind.database,
            is_cluster: self.map.as_ref().is_some_and(M::is_cluster),
        };
        work(segment, &target)
    }

    fn fail_to_send(&mut self, task: Task<M::Node>, channel: usize, error: Error) {
        let channel = &self.channels[channel];
        self.queue[task.batch].ledger.settle_all(task.ops.iter(), Verdict::NotRun, error.clone());
        let kind = SetbackKind::Unsent { is_clean: channel.last_batch != Some(task.batch) };
        let node = channel.node.clone();
        self.setbacks.add(Setback { task, kind, error: Some(error), node });
        // A round of retries goes on for the other nodes.
        if self.phase == Phase::Fresh {
            self.phase = Phase::Draining;
        }
    }

    /// Sends every half-filled segment.
    pub(crate) fn flush(&mut self) {
        (0..self.channels.len()).for_each(|channel| self.flush_channel(channel));
    }

    fn flush_channel(&mut self, channel: usize) {
        let Channel { segment, fell_short, .. } = &self.channels[channel];
        let (Some(batch), load, fell_short) = (segment.batch(), segment.load, *fell_short) else {
            return;
        };
        let (segment, commands, tasks) = self.with_segment(channel, batch, |segment, target| {
            std::mem::replace(segment, SegmentBuilder::new()).finish(target, fell_short)
        });
        self.actions.push_back(Action::Send(channel, segment));
        self.flights.push_back(Flight { channel, batch, tasks, load, commands });
    }
}

/// Several segments fit a window, so that writing and reading overlap.
pub(in crate::batch) fn segment_limit(window: Window) -> Window {
    Window {
        commands: (window.commands / 4).clamp(1, 1024),
        bytes: (window.bytes / 4).clamp(1, 256 << 10),
    }
}
