//! Hands tasks to lanes for as long as the window has room.

use std::sync::Arc;

use super::draft::{Target, earlier_copy};
use super::lane::{Flight, Lane, Manifest, Style};
use super::needs::Need;
use super::recover::Setback;
use super::work::{Form, Task};
use super::{Engine, Phase};
use crate::batch::ledger::Finding;
use crate::batch::record::is_recording;
use crate::batch::recovery::{Kind, Trouble};
use crate::connection::Window;
use crate::receipt::Guard;
use crate::topology::Routes;
use crate::verdict::{Error, Nature, Verdict};

/// Why a task cannot go now. Without a need, it waits for replies to make room.
type Wait = Option<Need>;

impl Engine {
    /// Sends all that can go now. Returns what must be awaited before more can, if that is not a reply.
    pub(super) fn dispatch(&mut self) -> Option<Need> {
        let wait = match self.phase {
            Phase::Fresh => self.dispatch_fresh(),
            Phase::Retrying => self.dispatch_retries(),
            Phase::Pausing(until) => Err(Some(Need::NextRound(until))),
            Phase::Draining => Ok(()),
        };
        self.flush_all();
        wait.err().flatten()
    }

    fn dispatch_fresh(&mut self) -> Result<(), Wait> {
        while self.phase == Phase::Fresh {
            let Some(task) =
                self.waiting.take().map_or_else(|| self.next_task(), |task| Ok(Some(task)))?
            else {
                return Ok(());
            };
            if let Some(error) = self.bar(&task) {
                let work = self.index_of(task.work);
                self.works[work].ledger.settle_all(task.ops.iter(), Verdict::NotRun, error);
            } else if let Err((task, wait)) = self.offer(task) {
                self.waiting = Some(*task);
                return Err(wait);
            }
        }
        Ok(())
    }

    fn dispatch_retries(&mut self) -> Result<(), Wait> {
        let mut work = None;
        while let Some(retry) = self.retries.pop_front() {
            if work.replace(retry.task.work) != Some(retry.task.work) {
                self.flush_all();
            }
            if let Err((_, wait)) = self.offer(retry.task.clone()) {
                self.retries.push_front(retry);
                return Err(wait);
            }
        }
        Ok(())
    }

    fn next_task(&mut self) -> Result<Option<Task>, Wait> {
        loop {
            let index = self.index_of(self.current);
            let Some(work) = self.works.get_mut(index) else { return Ok(None) };
            if let Some(error) = &self.barrier {
                for ops in work.take_rest() {
                    work.ledger.settle_all(ops.iter(), Verdict::NotRun, error.clone());
                }
            } else if !work.is_prepared && !work.batch.is_empty() {
                self.prepare_at_once(index)?;
                continue;
            } else if let Some(routes) = &self.routes
                && let Some(task) = work.next_task(
                    self.current,
                    routes,
                    segment_limit(self.context.topology.settings.window),
                )
            {
                return Ok(Some(task));
            }
            // Flights stay in the order of their works.
            self.flush_all();
            self.current += 1;
        }
    }

    /// Readies the work for sending, unless that takes a server's answer or an empty window.
    fn prepare_at_once(&mut self, index: usize) -> Result<(), Wait> {
        let batch = &self.works[index].batch;
        if let Err(error) = batch.check() {
            self.refuse(index, &error);
            return Ok(());
        }
        let style = Style {
            database: batch.database.unwrap_or(self.context.topology.default_database()),
            is_leased: self.style.is_leased || batch.has_blocking || batch.durability.is_some(),
        };
        // Another connection or node could overtake what is in flight on this one.
        let needs_routes = self.routes.as_ref().is_none_or(|routes| routes.is_stale());
        if (style != self.style || needs_routes) && !self.flights.is_empty() {
            return Err(None);
        }
        if style != self.style {
            self.retain_lanes(|_| false);
            self.style = style;
        }
        if needs_routes {
            self.routes = self.context.topology.current_routes();
        }
        let work = &mut self.works[index];
        let wants_table = is_recording() && self.context.topology.is_table_worth_asking_for();
        if wants_table
            || work.batch.durability.is_some()
            || self.routes.as_ref().is_none_or(|routes| work.needs_keys(routes))
        {
            return Err(Some(Need::Preparation));
        }
        work.is_prepared = true;
        Ok(())
    }

    /// Sends nothing of this work or of those behind it.
    pub(super) fn refuse(&mut self, index: usize, error: &Error) {
        let work = &mut self.works[index];
        work.take_rest();
        work.ledger.refuse(error);
        self.barrier = Some(match error.index() {
            Some(_) => Error::new(
                crate::Cause::Aborted,
                format_args!("an earlier batch was refused: {error}"),
            ),
            None => error.clone(),
        });
    }

    /// Why a fresh task must not be sent at all.
    fn bar(&mut self, task: &Task) -> Option<Error> {
        if let Some(error) = self.cut.get(&task.slot) {
            let work = &self.works[self.index_of(task.work)];
            let is_safe = |index| work.batch.note(index).is_some_and(|note| note.safe_to_resend);
            if !matches!(work.kind(task), Kind::Once | Kind::Link) && !task.ops.iter().all(is_safe)
            {
                self.halted.entry(task.slot).or_insert_with(|| error.clone());
            }
        }
        self.barrier.as_ref().or_else(|| self.halted.get(&task.slot)).cloned()
    }

    /// Drafts the task on its lane, or settles it, or hands it back with the reason to wait.
    fn offer(&mut self, mut task: Task) -> Result<(), (Box<Task>, Wait)> {
        let Some(routes) = self.routes.clone() else {
            return Err((Box::new(task), Some(Need::Preparation)));
        };
        let (lane_index, work_index) = (self.lane_for(&task, &routes), self.index_of(task.work));
        let (lane, work) = (&mut self.lanes[lane_index], &self.works[work_index]);
        lane.check_for(task.work, self.style);
        if let Some(error) = lane.failure.clone() {
            self.fail_to_send(task, lane_index, &error);
            return Ok(());
        }
        let Some(connection) = lane.connection().cloned() else {
            return Err((Box::new(task), Some(Need::Connection(lane_index))));
        };
        // Asking in the middle of a batch would split it into two round trips.
        if lane.drafted != Some(task.work) {
            if work.has_plain_groups && connection.multi().is_none() {
                return Err((Box::new(task), Some(Need::Probe(lane_index))));
            }
            if work.has_receipts && connection.fresh_mark().is_none() {
                return Err((Box::new(task), Some(Need::Mark(lane_index))));
            }
        }
        let (window, load) = (self.context.topology.settings.window, work.load(&task));
        if !window.admits(lane.used, load) {
            return Err((Box::new(task), None));
        }
        let blocks = work.batch.has_blocking
            && work.batch.ops[task.first()].class.nature == Nature::Blocking;
        if blocks || !segment_limit(window).admits(lane.draft.load, load) {
            self.flush(lane_index);
        }
        let (lane, work) = (&mut self.lanes[lane_index], &mut self.works[work_index]);
        match (task.form, connection.multi()) {
            (Form::Plain, _) | (Form::Group | Form::Shielded, Some(Ok(_))) => {}
            (Form::Group | Form::Shielded, None) => {
                return Err((Box::new(task), Some(Need::Probe(lane_index))));
            }
            (Form::Shielded, Some(Err(_))) => task.form = Form::Plain,
            (Form::Group, Some(Err(error))) => {
                let finding = Finding::new(Verdict::NotRun, work.ledger.keep_error(error.clone()));
                task.ops.iter().for_each(|index| {
                    work.ledger.settle(index, Finding { group: Some(Verdict::Failed), ..finding })
                });
                return Ok(());
            }
            (Form::Script | Form::Link { .. }, _) => match earlier_copy(work, task.first())
                .map(|earlier| earlier.guard.resend_after())
            {
                Some(Some(moment)) => return Err((Box::new(task), Some(Need::Time(moment)))),
                None if lane.draft.guard.is_none()
                    && matches!(work.kind(&task), Kind::Once | Kind::Link) =>
                {
                    let Some(mark) = connection.fresh_mark() else {
                        return Err((Box::new(task), Some(Need::Mark(lane_index))));
                    };
                    lane.draft.guard =
                        Some(Arc::new(Guard::new(&self.context.receipts, [&*mark].into_iter())));
                }
                _ => {}
            },
        }
        lane.used.add(load);
        lane.drafted = Some(task.work);
        lane.draft.add(
            work,
            task,
            load,
            &Target { context: &self.context, routes: &routes, connection: &connection },
        );
        if blocks {
            self.flush(lane_index);
        }
        Ok(())
    }

    fn lane_for(&mut self, task: &Task, routes: &Routes) -> usize {
        let node = task
            .redirect
            .as_ref()
            .map_or_else(|| routes.owner(task.slot), |redirect| &redirect.node);
        self.lanes.iter().position(|lane| Arc::ptr_eq(&lane.node, node)).unwrap_or_else(|| {
            self.lanes.reserve_exact(1);
            self.lanes.push(Lane::new(node.clone()));
            self.lanes.len() - 1
        })
    }

    fn fail_to_send(&mut self, task: Task, lane: usize, error: &Error) {
        let (work, lane) = (self.index_of(task.work), &self.lanes[lane]);
        self.works[work].ledger.settle_all(task.ops.iter(), Verdict::NotRun, error.clone());
        let trouble = Trouble::Unsent { is_clean: lane.drafted != Some(task.work) };
        let setback =
            Setback { task, trouble, error: Some(error.clone()), node: lane.node.clone() };
        self.setbacks.extend(setback.split());
        // A round of retries goes on for the other nodes.
        if self.phase == Phase::Fresh {
            self.phase = Phase::Draining;
        }
    }

    fn flush_all(&mut self) {
        (0..self.lanes.len()).for_each(|lane| self.flush(lane));
    }

    fn flush(&mut self, lane_index: usize) {
        let Some(number) = self.lanes[lane_index].draft.tasks.first().map(|task| task.work) else {
            return;
        };
        let work = &self.works[self.index_of(number)];
        let lane = &mut self.lanes[lane_index];
        let draft = std::mem::take(&mut lane.draft);
        let load = draft.load;
        let (segment, commands, tasks) = draft.finish(work, lane.fell_short);
        if let Some(connection) = lane.connection() {
            let manifest = Manifest { lane: lane_index, work: number, tasks, load, commands };
            self.flights.push_back(Flight { pending: connection.send(segment), manifest });
        }
    }
}

/// Several segments fit a window, so that writing and reading overlap.
pub(in crate::batch) fn segment_limit(window: Window) -> Window {
    Window {
        commands: (window.commands / 4).clamp(1, 1024),
        bytes: (window.bytes / 4).clamp(1, 256 << 10),
    }
}
