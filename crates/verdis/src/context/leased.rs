//! Drives a [`Conversation`] over a leased connection, for a caller that keeps state such as a WATCH.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;

use super::Context;
use crate::connection::{Connection, Delivery, Pending, Purpose, Request, Traffic, lock};
use crate::session::{Conversation, Failure};
use crate::topology::{Lease, Node};
use crate::verdict::{Error, Refusal};

/// A conversation rests with its pooled connection, so that the next user finds its key open.
#[derive(Default)]
struct IdleConversation(Mutex<Option<Conversation>>);

pub(crate) struct LeasedConversation {
    context: Arc<Context>,
    pub(crate) conversation: Conversation,
    purpose: Purpose,
    slot: u16,
    lease: Option<Lease>,
    flights: VecDeque<Pending>,
    /// What came on the first connection, for whoever wants its pushes.
    pub(crate) pushed: Vec<Delivery>,
}

impl LeasedConversation {
    /// One that guards blocking pops.
    pub(super) async fn for_pops(
        context: Arc<Context>,
        database: i64,
        slot: u16,
    ) -> Result<Self, Error> {
        let (purpose, topology) = (Purpose::database(database), &context.topology);
        let lease = || async { topology.routes().await?.owner(slot).lease(purpose).await };
        let lease = context.persist(lease).await?;
        let mut line = Self::over(context, lease, slot).await?;
        line.conversation.guard_own_pops(true);
        Ok(line)
    }

    /// Takes over `lease`, which leads to the owner of `slot`.
    pub(crate) async fn over(
        context: Arc<Context>,
        lease: Lease,
        slot: u16,
    ) -> Result<Self, Error> {
        let (purpose, resting) = (
            lease.connection.purpose,
            lock(&lease.connection.state::<IdleConversation>().0).take(),
        );
        let is_resp3 = context.topology.settings.resp3 || purpose.traffic == Traffic::Tracked;
        let mut conversation = match resting {
            Some(conversation) => conversation,
            None => Conversation::new(context.rules().await?.clone(), purpose.database, is_resp3)?,
        };
        conversation.guard_own_pops(false);
        Ok(Self {
            context,
            conversation,
            purpose,
            slot,
            lease: Some(lease),
            flights: VecDeque::new(),
            pushed: Vec::new(),
        })
    }

    /// Sends the commands, and returns a reply for each. After a dropped future, the replies that were
    /// left are passed over.
    pub(crate) async fn exchange(
        &mut self,
        commands: impl Iterator<Item = Bytes>,
    ) -> (Vec<u8>, Option<Failure>) {
        self.settle().await;
        _ = (self.conversation.take_replies(), self.conversation.take_failure());
        commands.for_each(|command| _ = self.conversation.push(command));
        self.settle().await;
        let events = self.conversation.take_events();
        match &self.lease {
            Some(lease) => self.context.counters.record(lease.node(), events),
            None => self.context.counters.record(self.context.topology.first_seed(), events),
        }
        (self.conversation.take_replies(), self.conversation.take_failure())
    }

    async fn settle(&mut self) {
        loop {
            if let Some(pending) = self.flights.front_mut() {
                let delivery = pending.await;
                self.flights.pop_front();
                self.land(delivery);
                continue;
            }
            let elsewhere = self.follow();
            if let Some(moment) =
                self.conversation.resume_at().filter(|moment| Instant::now() < *moment)
            {
                tokio::time::sleep_until(moment.into()).await;
            }
            if self.lease.is_none() && !self.conversation.is_idle() {
                match self.connect(elsewhere).await {
                    Ok(lease) => self.lease = Some(lease),
                    Err(error) => {
                        self.lose(0, &error);
                        continue;
                    }
                }
            }
            if let Some(connection) =
                self.connection().filter(|_| self.conversation.lacks_watcher())
            {
                let place = (connection.address.clone(), None, self.purpose.database);
                let watcher =
                    self.context.sessions.watchers.get(&self.context.topology.settings, place);
                self.conversation.set_watcher(Some(watcher));
            }
            let mut request = Request::default();
            self.conversation.fill(Instant::now(), &mut request);
            match self.connection().filter(|_| request.commands > 0) {
                Some(connection) => self.flights.push_back(connection.send(request)),
                None if self.conversation.is_idle() => return,
                None => {}
            }
        }
    }

    /// Ends all commands now. A connection that has replies due is closed.
    pub(super) fn give_up(&mut self, error: &Error) {
        if !std::mem::take(&mut self.flights).is_empty() {
            self.lease = None;
        }
        self.conversation.give_up(error, Instant::now());
        _ = (self.conversation.take_replies(), self.conversation.take_failure());
    }

    fn land(&mut self, delivery: Delivery) {
        let (now, mut answered) = (Instant::now(), 0);
        for reply in delivery.replies() {
            self.conversation.reply(reply.raw(), now);
            answered += 1;
        }
        if let Some(error) = &delivery.error {
            self.lose(delivery.sent.saturating_sub(answered), error);
        }
        if self.purpose.traffic == Traffic::Tracked {
            self.pushed.push(delivery);
        }
    }

    fn lose(&mut self, left: usize, error: &Error) {
        self.lease = None;
        self.context.topology.distrust_routes();
        self.conversation.lost_after(left, error, Instant::now());
    }

    /// Leaves a server that has pointed elsewhere, and returns the node that it named.
    fn follow(&mut self) -> Option<Arc<Node>> {
        let address = self.conversation.wanted_elsewhere()?;
        let refusal =
            address.map_or(Refusal::NotMaster, |address| Refusal::Moved(address.to_owned()));
        let (topology, lease) = (&self.context.topology, self.lease.take()?);
        self.conversation.leave(Instant::now());
        let routes = topology.known_routes()?;
        topology.apply_refusal(&routes, lease.node(), &refusal).map(|redirect| redirect.node)
    }

    async fn connect(&self, node: Option<Arc<Node>>) -> Result<Lease, Error> {
        let routes = self.context.topology.routes().await?;
        node.as_ref().unwrap_or_else(|| routes.owner(self.slot)).lease(self.purpose).await
    }

    pub(crate) fn connection(&self) -> Option<&Arc<Connection>> {
        self.lease.as_ref().map(|lease| &lease.connection)
    }

    /// Gives up the connection, if it is in no transaction and has no reply due.
    pub(crate) fn into_lease(self) -> Option<Lease> {
        let is_clean = self.conversation.is_idle() && !self.conversation.is_in_transaction();
        let lease = self.lease.filter(|_| is_clean)?;
        *lock(&lease.connection.state::<IdleConversation>().0) = Some(self.conversation);
        Some(lease)
    }
}
