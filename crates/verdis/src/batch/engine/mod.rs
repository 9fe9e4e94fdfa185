//! Sends batches in order under a window, and settles every operation.
//!
//! The engine alternates between two phases. It hands out fresh work for as long as all goes well.
//! At the first setback it lets everything in flight land, has [`recovery`](super::recovery) decide
//! what may go again, and finishes that before it takes fresh work.
//!
//! All state changes happen between awaits, so its futures can be dropped and called again.

mod dispatch;
mod draft;
mod landing;
mod lane;
mod needs;
mod recover;
mod work;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::time::Instant;

pub(super) use self::dispatch::segment_limit;
use self::lane::{Flight, Lane, Style};
use self::recover::Setback;
use self::work::{Task, Work};
use super::record::is_recording;
use super::{Batch, Report, record};
use crate::connection::{Budget, Window};
use crate::context::Context;
use crate::topology::Routes;
use crate::verdict::{Cause, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Fresh,
    /// Something went wrong, and nothing more leaves until all in flight has landed.
    Draining,
    /// Retries go out at this moment, on new connections and routes where needed.
    Pausing(Instant),
    Retrying,
}

pub(crate) struct Engine {
    context: Arc<Context>,
    works: VecDeque<Work>,
    /// The number of `works[0]`, and of the first work that still has tasks to hand out.
    first: u64,
    current: u64,
    /// What `works` hold together.
    backlog: Window,
    /// A fresh task that had to wait.
    waiting: Option<Task>,
    phase: Phase,
    routes: Option<Arc<Routes>>,
    style: Style,
    lanes: Vec<Lane>,
    flights: VecDeque<Flight>,
    setbacks: Vec<Setback>,
    retries: VecDeque<Setback>,
    budget: Option<Budget>,
    /// Slots where only operations that are safe to resend may go on, and slots where nothing may.
    cut: HashMap<u16, Error>,
    halted: HashMap<u16, Error>,
    /// Why no fresh work may go anywhere.
    barrier: Option<Error>,
    is_stopped: bool,
}

impl Engine {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self {
            style: Style { database: context.topology.default_database(), is_leased: false },
            context,
            works: VecDeque::new(),
            first: 0,
            current: 0,
            backlog: Window::EMPTY,
            waiting: None,
            phase: Phase::Fresh,
            routes: None,
            lanes: Vec::new(),
            flights: VecDeque::new(),
            setbacks: Vec::new(),
            retries: VecDeque::new(),
            budget: None,
            cut: HashMap::new(),
            halted: HashMap::new(),
            barrier: None,
            is_stopped: false,
        }
    }

    /// Runs one batch to its report.
    pub(crate) fn run(
        context: Arc<Context>,
        batch: Batch,
    ) -> impl Future<Output = Report> + Send + use<> {
        let mut engine = Self::new(context);
        engine.push(batch);
        async move {
            loop {
                if let Some(report) = engine.take_finished() {
                    return report;
                }
                engine.advance().await;
            }
        }
    }

    pub(crate) fn push(&mut self, batch: Batch) {
        let work = Work::new(&self.context, batch);
        self.backlog.add(work.size());
        self.works.reserve_exact(usize::from(self.works.capacity() == 0));
        self.works.push_back(work);
    }

    pub(crate) fn is_full(&self) -> bool {
        let window = self.context.topology.settings.window;
        self.backlog.commands > window.commands || self.backlog.bytes > window.bytes
    }

    /// Sends what the window allows, without waiting for replies.
    pub(crate) async fn start(&mut self) {
        while self.phase == Phase::Fresh
            && let Some(need) = self.dispatch()
        {
            self.meet(need).boxed().await;
        }
    }

    /// The report of the oldest batch, or `None` if there is no batch.
    pub(crate) async fn next(&mut self) -> Option<Report> {
        while !self.works.is_empty() {
            if let Some(report) = self.take_finished() {
                return Some(report);
            }
            self.advance().await;
        }
        None
    }

    /// Sends nothing more. What has started to leave still gets its verdict.
    pub(crate) fn stop(&mut self) {
        self.is_stopped = true;
        self.barrier.get_or_insert_with(|| Cause::Cancelled.into());
        // Newest first, so that no command leaves behind one that was withdrawn.
        self.flights.iter().rev().for_each(|flight| flight.pending.withdraw());
        if self.phase != Phase::Fresh {
            self.phase = Phase::Draining;
        }
    }

    async fn advance(&mut self) {
        if let Some(need) = self.dispatch() {
            // Rare and large, so kept out of every caller's future.
            self.meet(need).boxed().await;
        } else if let Some(flight) = self.flights.front_mut() {
            let delivery = (&mut flight.pending).await;
            if let Some(flight) = self.flights.pop_front() {
                self.land(flight.manifest, &delivery);
            }
        } else if self.phase != Phase::Fresh {
            self.recover().boxed().await;
        }
    }

    fn take_finished(&mut self) -> Option<Report> {
        let is_open = self.current == self.first
            || self.waiting.as_ref().is_some_and(|task| task.work == self.first)
            || self.flights.front().is_some_and(|flight| flight.manifest.work == self.first)
            || self
                .retries
                .iter()
                .chain(&self.setbacks)
                .any(|setback| setback.task.work == self.first);
        if is_open {
            return None;
        }
        let work = self.works.pop_front()?;
        self.first += 1;
        self.backlog.remove(work.size());
        let report = work.into_report();
        record(&self.context, &report);
        Some(report)
    }

    fn index_of(&self, number: u64) -> usize {
        usize::try_from(number - self.first).unwrap_or(usize::MAX)
    }

    /// Closes the lanes that `keep` rejects. Nothing may be in flight.
    fn retain_lanes(&mut self, keep: impl Fn(&Lane) -> bool) {
        self.lanes.extract_if(.., |lane| !keep(lane)).for_each(Lane::close);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.flights.is_empty() {
            self.retain_lanes(|_| false);
        }
        if self.works.is_empty() {
            return;
        }
        self.stop();
        if is_recording() {
            while let Some(flight) = self.flights.pop_front() {
                self.land(flight.manifest, &flight.pending.abandon());
            }
            self.works.drain(..).for_each(|work| record(&self.context, &work.into_report()));
        }
    }
}
