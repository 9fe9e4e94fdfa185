//! Decides what to send next, what may be sent again, and what each delivery means. No I/O, no clock.
//!
//! The machine hands out fresh operations for as long as all goes well. At the first setback it lets
//! everything in flight land, has [`recovery`] decide what may go again, and finishes that before it
//! takes fresh operations.
//!
//! Its driver calls [`Machine::poll`], carries out the [`Action`]s, and meets the [`Need`].

mod channel;
mod demotion;
mod dispatch;
mod landing;
#[cfg(test)]
mod model;
mod open_batch;
mod port;
mod recovery;
mod segment;
mod setbacks;

use std::collections::VecDeque;
use std::time::Instant;

use self::channel::{Channel, Flight};
pub(super) use self::dispatch::segment_limit;
use self::open_batch::{OpenBatch, Task};
pub(super) use self::port::{
    Action, Connected, ConnectionKind, Need, ScriptTerms, SlotMap, Survey, Wanted,
};
use self::setbacks::Setbacks;
use super::{Batch, Report};
use crate::connection::{Retry, Window};
use crate::receipt::{Audit, Receipts};
use crate::verdict::{Cause, Error};

/// The client's settings, as far as they decide what is sent.
pub(crate) struct Policy {
    pub(crate) window: Window,
    /// `None` leaves it to the topology.
    pub(crate) retry: Option<Retry>,
    pub(crate) default_database: i64,
    pub(crate) receipts: Receipts,
    pub(crate) audit: Audit,
    /// Whether writes go through a session.
    pub(crate) is_exactly_once: bool,
    pub(crate) actor: Option<std::sync::Arc<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Fresh,
    /// Something went wrong, and nothing more leaves until all in flight has landed.
    Draining,
    /// Retries go out at this moment, on new connections and routes where needed.
    Pausing(Instant),
    Retrying,
}

/// The batches that have no report yet. Each has a number, counted from the machine's first.
struct Queue {
    batches: VecDeque<OpenBatch>,
    /// The number of `batches[0]`, and of the first batch that still has tasks to hand out.
    first: u64,
    current: u64,
    load: Window,
}

impl Queue {
    fn place(&self, number: u64) -> usize {
        usize::try_from(number - self.first).unwrap_or(usize::MAX)
    }
}

impl std::ops::Index<u64> for Queue {
    type Output = OpenBatch;

    fn index(&self, number: u64) -> &OpenBatch {
        &self.batches[self.place(number)]
    }
}

impl std::ops::IndexMut<u64> for Queue {
    fn index_mut(&mut self, number: u64) -> &mut OpenBatch {
        let place = self.place(number);
        &mut self.batches[place]
    }
}

pub(crate) struct Machine<M: SlotMap> {
    policy: Policy,
    queue: Queue,
    /// A fresh task that had to wait.
    waiting: Option<Task<M::Node>>,
    phase: Phase,
    map: Option<M>,
    kind: ConnectionKind,
    channels: Vec<Channel<M::Node>>,
    flights: VecDeque<Flight<M::Node>>,
    /// Tasks that are with the session. Nothing else is in flight meanwhile, so that order holds.
    submitted: VecDeque<(Task<M::Node>, Window)>,
    setbacks: Setbacks<M::Node>,
    actions: VecDeque<Action>,
}

impl<M: SlotMap> Machine<M> {
    pub(crate) fn new(policy: Policy) -> Self {
        Self {
            kind: ConnectionKind { database: policy.default_database, is_leased: false },
            policy,
            queue: Queue { batches: VecDeque::new(), first: 0, current: 0, load: Window::EMPTY },
            waiting: None,
            phase: Phase::Fresh,
            map: None,
            channels: Vec::new(),
            flights: VecDeque::new(),
            submitted: VecDeque::new(),
            setbacks: Setbacks::new(),
            actions: VecDeque::new(),
        }
    }

    /// Takes a batch. `id` must differ from that of every other batch, also in other processes.
    pub(crate) fn push(&mut self, batch: Batch, id: u64) {
        let open = OpenBatch::new(batch, id, &self.policy);
        self.queue.load.add(open.size());
        self.queue.batches.reserve_exact(usize::from(self.queue.batches.capacity() == 0));
        self.queue.batches.push_back(open);
    }

    pub(crate) fn batch(&self, number: u64) -> &Batch {
        &self.queue[number].batch
    }

    /// Whether more than a window of operations has no report yet.
    pub(crate) fn is_full(&self) -> bool {
        let (window, load) = (self.policy.window, self.queue.load);
        load.commands > window.commands || load.bytes > window.bytes
    }

    /// Whether no retry is pending or under way.
    pub(crate) fn is_fresh(&self) -> bool {
        self.phase == Phase::Fresh
    }

    /// Decides all that can be decided at `now`.
    ///
    /// Half-filled segments are kept back in case the need is met at once. Before waiting, call
    /// [`flush`](Self::flush).
    pub(crate) fn poll(&mut self, now: Instant) -> Need<M::Node> {
        loop {
            self.assert_invariants();
            let need = match self.phase {
                Phase::Fresh => self.dispatch_fresh(now).err().flatten(),
                Phase::Retrying => self.dispatch_retries(now).err().flatten(),
                Phase::Pausing(until) => Some(Need::Round(until)),
                Phase::Draining => None,
            };
            if let Some(need) = need {
                return need;
            }
            self.flush();
            if !self.flights.is_empty() {
                return Need::Delivery;
            }
            if !self.submitted.is_empty() {
                return Need::Results;
            }
            if self.phase == Phase::Fresh {
                return Need::Nothing;
            }
            if let Some(need) = self.recover(now) {
                return need;
            }
        }
    }

    pub(crate) fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Starts a round of retries. Without a new map, the old one is still better than none.
    pub(crate) fn start_round(&mut self, map: Option<M>) {
        self.map = map.or(self.map.take());
        self.close_channels();
        self.phase = Phase::Retrying;
    }

    /// Sends nothing more. What has started to leave still gets its verdict.
    pub(crate) fn stop(&mut self) {
        self.setbacks.is_stopped = true;
        self.setbacks.barrier.get_or_insert_with(|| Error::from(Cause::Cancelled));
        if self.phase != Phase::Fresh {
            self.phase = Phase::Draining;
        }
    }

    /// The report of the oldest batch, if every operation of it is settled.
    pub(crate) fn take_report(&mut self) -> Option<Report> {
        let first = self.queue.first;
        let is_open = self.queue.current == first
            || self.waiting.as_ref().is_some_and(|task| task.batch == first)
            || self.flights.front().is_some_and(|flight| flight.batch == first)
            || self.channels.iter().any(|channel| channel.segment.batch() == Some(first))
            || self.submitted.front().is_some_and(|(task, _)| task.batch == first)
            || self.setbacks.concern(first);
        if is_open {
            return None;
        }
        let open = self.queue.batches.pop_front()?;
        self.queue.first += 1;
        self.queue.load.remove(open.size());
        Some(open.into_report())
    }

    fn assert_invariants(&self) {
        let Queue { batches, first, current, .. } = &self.queue;
        let open = *first..first + batches.len() as u64;
        debug_assert!((open.start..=open.end).contains(current));
        // Commands on a connection and commands in a session could overtake each other.
        debug_assert!(self.flights.is_empty() || self.submitted.is_empty());
        debug_assert!(self.flights.iter().all(|flight| open.contains(&flight.batch)));
        debug_assert!(self.flights.iter().all(|flight| flight.channel < self.channels.len()));
        // A batch's report is taken once the oldest flight is no longer its own.
        debug_assert!(self.flights.iter().is_sorted_by_key(|flight| flight.batch));
    }

    fn close_channels(&mut self) {
        debug_assert!(self.flights.is_empty());
        self.channels.clear();
        self.actions.push_back(Action::CloseChannels);
    }
}
