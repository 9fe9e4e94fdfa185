//! The task that carries one database's sessions over the client's shared connections.
//!
//! On a Cluster each slot has a session of its own, so that a slot in trouble holds up no other.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc;

use super::orders::Orders;
use super::{Message, Tag};
use crate::connection::{Connection, Delivery, Pending, Purpose, Request};
use crate::session::{Item, ItemEnd, Rules, Session};
use crate::stats::Counters;
use crate::topology::{Lease, Node, Routes, Topology};
use crate::verdict::{Cause, Error};

/// A segment leaves once it is this large, so that the server works on it while the next is written.
const SEGMENT_BYTES: usize = 4 << 10;
/// A call's worth. The connection gets its turn after so many, and the server can start on them.
const ITEMS_PER_ROUND: usize = 250;

pub(super) struct SessionDriver {
    topology: Arc<Topology>,
    rules: Arc<Rules>,
    counters: Arc<Counters>,
    database: i64,
    id: u64,
    messages: mpsc::UnboundedReceiver<Message>,
    slots: HashMap<u16, SlotSession>,
    /// Slots that may have something to send.
    ready: Vec<u16>,
    outlets: Vec<DriverConnection>,
    waits: FuturesUnordered<BoxFuture<'static, FinishedWait>>,
    waiting: Vec<(SlotWait, Vec<u16>)>,
    /// What the topology gave when it was last asked, even if that is stale.
    stale_routes: Option<Arc<Routes>>,
    orders: Orders,
}

struct SlotSession {
    session: Session<Tag>,
    /// Its place in `outlets` while replies are due.
    outlet: usize,
    /// Its parts of segments in flight, and the routes by which they were sent.
    segments: usize,
    routes: Option<Arc<Routes>>,
    /// After a cut: how many unanswered commands had left, and the error.
    cut: Option<(usize, Error)>,
    redirect: Option<Arc<Node>>,
    /// A connection that no one else uses, while its session needs one.
    lease: Option<Lease>,
    is_ready: bool,
    is_parked: bool,
}

/// A connection, and the segments on it.
struct DriverConnection {
    node: Arc<Node>,
    connection: Arc<Connection>,
    is_leased: bool,
    request: Request,
    /// Whose commands `request` holds, and how many.
    parts: Vec<(u16, usize)>,
    flights: VecDeque<(Pending, Vec<(u16, usize)>)>,
}

#[derive(Clone, PartialEq)]
enum SlotWait {
    Routes,
    Connection(Arc<Node>),
    /// For this slot alone.
    Lease(Arc<Node>, u16),
    Time(Instant),
}

struct FinishedWait {
    wait: SlotWait,
    routes: Option<Arc<Routes>>,
    lease: Option<Lease>,
    error: Option<Error>,
}

impl SessionDriver {
    pub(super) fn new(
        topology: Arc<Topology>,
        rules: Arc<Rules>,
        counters: Arc<Counters>,
        database: i64,
        id: u64,
        messages: mpsc::UnboundedReceiver<Message>,
    ) -> Self {
        let (slots, ready, outlets, waits, waiting, stale_routes, orders) = Default::default();
        Self {
            topology,
            rules,
            counters,
            database,
            id,
            messages,
            slots,
            ready,
            outlets,
            waits,
            waiting,
            stale_routes,
            orders,
        }
    }

    /// Takes the callers' next writes. Ready with whether all callers have gone, or pending if there are
    /// more writes than one round takes.
    fn take_messages(&mut self, context: &mut Context<'_>) -> Poll<bool> {
        // On a Cluster, a round's writes would be spread thinly over many calls.
        let mut room = if self.rules.is_cluster { usize::MAX } else { ITEMS_PER_ROUND };
        self.orders.end_unread_if_failed();
        while room > 0 {
            if let Some(item) = self.orders.next_item(&self.rules) {
                self.push(item);
                room -= 1;
                continue;
            }
            match self.messages.poll_recv(context) {
                Poll::Ready(Some(Message::Order(order, sender))) => self.orders.add(order, sender),
                Poll::Ready(Some(Message::Withdraw { caller })) => {
                    let done = &mut |tag, attempts, outcome: ItemEnd<'_>| {
                        self.orders.end(tag, attempts, outcome)
                    };
                    let why = Cause::Cancelled.into();
                    let busy = self.slots.values_mut().filter(|slot| slot.session.has_more());
                    busy.for_each(|slot| slot.session.withdraw(caller, &why, done));
                }
                Poll::Ready(None) => return Poll::Ready(true),
                Poll::Pending => return Poll::Ready(false),
            }
        }
        Poll::Pending
    }

    fn push(&mut self, item: Item<Tag>) {
        let number = item.slot;
        let slot = self.slots.entry(number).or_insert_with(|| {
            let id = u128::from(self.id) << 64 | u128::from(number) << 48;
            let is_resp3 = self.topology.settings.resp3;
            SlotSession {
                session: Session::new(self.rules.clone(), id, self.database, is_resp3),
                outlet: 0,
                segments: 0,
                routes: None,
                cut: None,
                redirect: None,
                lease: None,
                is_ready: false,
                is_parked: false,
            }
        });
        slot.session.push(item);
        slot.wake(number, &mut self.ready);
    }

    fn land(&mut self, node: &Node, parts: &[(u16, usize)], delivery: &Delivery, now: Instant) {
        let (mut replies, mut start) = (delivery.replies(), 0);
        let done =
            &mut |tag, attempts, outcome: ItemEnd<'_>| self.orders.end(tag, attempts, outcome);
        for &(number, commands) in parts {
            let Some(slot) = self.slots.get_mut(&number) else { continue };
            let mut answered = 0;
            for reply in replies.by_ref().take(commands) {
                slot.session.reply(reply, now, done);
                answered += 1;
            }
            if answered < commands {
                let left = delivery.sent.saturating_sub(start).clamp(answered, commands);
                slot.cut
                    .get_or_insert_with(|| {
                        (
                            0,
                            delivery
                                .error
                                .clone()
                                .unwrap_or_else(|| Error::unexpected("a command")),
                        )
                    })
                    .0 += left - answered;
            }
            start += commands;
            slot.segments -= 1;
            // How much of a cut slot has left is known only when its last segment is back.
            if slot.segments == 0
                && let Some((left, error)) = slot.cut.take()
            {
                slot.session.lost(left, &error, now, done);
                self.topology.distrust_routes();
            }
            self.counters.record(node, slot.session.take_events());
            if let Some(routes) = slot.routes.take_if(|_| slot.segments == 0)
                && let Some(refusal) = slot.session.detour()
            {
                slot.redirect = self
                    .topology
                    .apply_refusal(&routes, node, refusal)
                    .map(|redirect| redirect.node);
            }
            slot.wake(number, &mut self.ready);
        }
    }

    fn dispatch(&mut self, now: Instant) {
        let mut ready = std::mem::take(&mut self.ready);
        for number in ready.drain(..) {
            if let Err(wait) = self.send_from(number, now) {
                self.park(number, wait);
            }
        }
        self.ready = ready;
        self.outlets.iter_mut().for_each(DriverConnection::flush);
    }

    fn send_from(&mut self, number: u16, now: Instant) -> Result<(), SlotWait> {
        let Some(slot) = self.slots.get_mut(&number) else { return Ok(()) };
        slot.is_ready = false;
        if slot.segments == 0 && !slot.session.wants_own_connection() {
            slot.end_lease();
        }
        if !slot.session.has_more() || slot.cut.is_some() {
            return Ok(());
        }
        if let Some(moment) = slot.session.resume_at().filter(|moment| now < *moment) {
            return Err(SlotWait::Time(moment));
        }
        if slot.segments == 0 {
            let routes = self
                .topology
                .current_routes()
                .or(self.stale_routes.clone())
                .ok_or(SlotWait::Routes)?;
            let redirect = slot.redirect.as_ref().filter(|_| slot.session.detour().is_some());
            let node = redirect.unwrap_or_else(|| routes.owner(number)).clone();
            let is_useless =
                |lease: &Lease| *lease.node() != *node || !lease.connection.is_usable();
            if slot.lease.as_ref().is_some_and(is_useless) {
                slot.end_lease();
            }
            if slot.lease.is_none() && slot.session.wants_own_connection() {
                return Err(SlotWait::Lease(node, number));
            }
            slot.outlet = outlet_for(&mut self.outlets, node, slot.lease.as_ref(), self.database)?;
            slot.routes = Some(routes);
        }
        let outlet = &mut self.outlets[slot.outlet];
        let done =
            &mut |tag, attempts, outcome: ItemEnd<'_>| self.orders.end(tag, attempts, outcome);
        loop {
            let before = outlet.request.commands;
            if !slot.session.send(now, &mut outlet.request, done) {
                let needs_lease = slot.segments == 0
                    && slot.lease.is_none()
                    && slot.session.wants_own_connection();
                return match needs_lease {
                    true => Err(SlotWait::Lease(outlet.node.clone(), number)),
                    false => Ok(()),
                };
            }
            outlet.parts.push((number, outlet.request.commands - before));
            slot.segments += 1;
            if outlet.request.wire.len() >= SEGMENT_BYTES {
                outlet.flush();
            }
        }
    }

    fn park(&mut self, number: u16, wait: SlotWait) {
        self.slots.entry(number).and_modify(|slot| slot.is_parked = true);
        if let Some((_, slots)) = self.waiting.iter_mut().rfind(|(known, _)| *known == wait) {
            return slots.push(number);
        }
        self.waiting.push((wait.clone(), vec![number]));
        let (topology, database) = (self.topology.clone(), self.database);
        let waited = async move {
            let (mut routes, mut lease, mut error) = (None, None, None);
            match &wait {
                SlotWait::Routes => match topology.routes().await {
                    Ok(found) => routes = Some(found),
                    Err(why) => error = Some(why),
                },
                SlotWait::Connection(node) => error = node.shared(database).await.err(),
                SlotWait::Lease(node, _) => match node.lease(Purpose::database(database)).await {
                    Ok(found) => lease = Some(found),
                    Err(why) => error = Some(why),
                },
                SlotWait::Time(moment) => tokio::time::sleep_until((*moment).into()).await,
            }
            FinishedWait { wait, routes, lease, error }
        };
        self.waits.push(waited.boxed());
    }

    fn unpark(&mut self, finished: FinishedWait, now: Instant) {
        let FinishedWait { wait, routes, mut lease, error } = finished;
        self.stale_routes = routes.or(self.stale_routes.take());
        if error.is_some() {
            self.topology.distrust_routes();
        }
        let done =
            &mut |tag, attempts, outcome: ItemEnd<'_>| self.orders.end(tag, attempts, outcome);
        for number in
            self.waiting.extract_if(.., |(known, _)| *known == wait).flat_map(|(_, slots)| slots)
        {
            let Some(slot) = self.slots.get_mut(&number) else { continue };
            match (&error, lease.take()) {
                (Some(error), _) if error.cause() == Cause::PoolExhausted => {
                    slot.session.leave_multi()
                }
                (Some(error), _) => {
                    slot.session.lost(0, error, now, done);
                    self.counters.record(self.topology.first_seed(), slot.session.take_events());
                }
                (None, Some(lease)) => {
                    slot.session.use_connection(true);
                    slot.lease = Some(lease);
                }
                (None, None) => {}
            }
            slot.is_parked = false;
            slot.wake(number, &mut self.ready);
        }
    }
}

/// The place of the leased connection, or else of the node's shared one. It is added if need be.
fn outlet_for(
    outlets: &mut Vec<DriverConnection>,
    node: Arc<Node>,
    lease: Option<&Lease>,
    database: i64,
) -> Result<usize, SlotWait> {
    let fits = |outlet: &DriverConnection| match lease {
        Some(lease) => Arc::ptr_eq(&lease.connection, &outlet.connection),
        None => !outlet.is_leased && outlet.node == node && outlet.connection.is_usable(),
    };
    if let Some(place) = outlets.iter().position(fits) {
        return Ok(place);
    }
    let connection = lease.map(|lease| lease.connection.clone());
    let connection = connection.or_else(|| node.open_shared(database));
    let connection = connection.ok_or_else(|| SlotWait::Connection(node.clone()))?;
    let (request, parts, flights) = Default::default();
    let is_leased = lease.is_some();
    let outlet = DriverConnection { node, connection, is_leased, request, parts, flights };
    let is_spent = |old: &DriverConnection| {
        old.flights.is_empty()
            && old.parts.is_empty()
            && (old.is_leased || !old.connection.is_usable())
    };
    let place = outlets.iter().position(is_spent).unwrap_or(outlets.len());
    outlets.splice(place..outlets.len().min(place + 1), [outlet]);
    Ok(place)
}

impl SlotSession {
    /// No reply may be due. A connection that still has a WATCH does not go back to the pool.
    fn end_lease(&mut self) {
        let Some(lease) = self.lease.take() else { return };
        match self.session.use_connection(false) {
            true => lease.release(),
            false => lease.connection.retire(),
        }
    }

    fn wake(&mut self, number: u16, ready: &mut Vec<u16>) {
        if !self.is_parked && !std::mem::replace(&mut self.is_ready, true) {
            ready.push(number);
        }
    }
}

impl DriverConnection {
    fn flush(&mut self) {
        if !self.parts.is_empty() {
            let pending = self.connection.send(std::mem::take(&mut self.request));
            self.flights.push_back((pending, std::mem::take(&mut self.parts)));
        }
    }
}

impl Future for SessionDriver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let this = &mut *self;
        loop {
            let now = Instant::now();
            let is_orphaned = this.take_messages(context);
            while let Poll::Ready(Some(waited)) = this.waits.poll_next_unpin(context) {
                this.unpark(waited, now);
            }
            let has_work = !this.ready.is_empty();
            this.dispatch(now);
            // Routes that could not be renewed serve for one round only.
            this.stale_routes = None;
            let mut has_landed = false;
            for place in 0..this.outlets.len() {
                while let Some(Poll::Ready(delivery)) = this.outlets[place]
                    .flights
                    .front_mut()
                    .map(|(pending, _)| pending.poll_unpin(context))
                {
                    let outlet = &mut this.outlets[place];
                    let (node, parts) =
                        (outlet.node.clone(), outlet.flights.pop_front().map(|(_, parts)| parts));
                    this.land(&node, &parts.unwrap_or_default(), &delivery, now);
                    has_landed = true;
                }
            }
            if this.orders.deliver() || is_orphaned.is_pending() {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            if is_orphaned == Poll::Ready(true) && this.orders.is_empty() {
                return Poll::Ready(());
            }
            // A wait that was just made has not been polled yet.
            if !has_landed && (!has_work || this.waits.is_empty()) {
                return Poll::Pending;
            }
        }
    }
}
