//! Moves the bytes of sessions with Tokio. What to send is decided in [`session`](crate::session).
//!
//! A client has one courier task per database. All its callers' writes meet there, so they share script
//! calls, and a write is settled even if its caller has gone.

mod leased;
mod task;

use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{self as polling, Poll, ready};

pub(crate) use leased::LeasedConversation;
use tokio::sync::{mpsc, oneshot};

use crate::connection::lock;
use crate::context::State;
use crate::session::{Item, Rules};
use crate::verdict::{Cause, Error, Verdict};

/// An order's number, and an item's place in it.
pub(crate) type Tag = (u64, usize);

/// What became of one item of an order.
#[derive(Clone, Debug)]
pub(crate) struct ItemResult {
    pub(crate) attempts: u32,
    /// Where its replies are, or `Unknown` or `NotRun` with the reason.
    pub(crate) replies: Result<Range<usize>, (Verdict, Error)>,
}

#[derive(Debug, Default)]
pub(crate) struct Results {
    pub(crate) bytes: bytes::Bytes,
    pub(crate) items: Vec<ItemResult>,
}

/// Items that one caller hands over together.
pub(crate) struct Order {
    pub(crate) number: u64,
    pub(crate) caller: u64,
    pub(crate) items: Vec<Item<Tag>>,
    /// Shared by a caller's orders. It is set when one is given up, so that no later one overtakes it.
    pub(crate) halt: Option<Arc<OnceLock<Error>>>,
}

enum Message {
    Order(Order, oneshot::Sender<Results>),
    Withdraw { caller: u64 },
}

/// A client's sessions.
#[derive(Default)]
pub(crate) struct Sessions {
    rules: OnceLock<Arc<Rules>>,
    couriers: Mutex<Vec<(i64, mpsc::UnboundedSender<Message>)>>,
}

impl State {
    pub(crate) fn known_rules(&self) -> Option<&Arc<Rules>> {
        self.sessions.rules.get()
    }

    pub(crate) async fn rules(&self) -> Result<&Arc<Rules>, Error> {
        if let Some(rules) = self.known_rules() {
            return Ok(rules);
        }
        let routes = self.topology.routes().await?;
        let table = match self.persist(|| self.topology.table()).await {
            Err(error) if error.cause() == Cause::Denied => None,
            table => Some(table?),
        };
        let rules = Rules {
            prefix: self.receipts.prefix.clone(),
            retry: self.topology.retry(),
            is_cluster: routes.is_cluster(),
            fails_over: routes.fails_over(),
            allows_at_most_once: self.allows_at_most_once,
            guards_writes: self.exactly_once,
            table: table.map_or_else(OnceLock::new, OnceLock::from),
            was_master: false.into(),
            scripts: self.scripts.clone(),
        };
        Ok(self.sessions.rules.get_or_init(|| Arc::new(rules)))
    }

    pub(crate) fn submit(&self, rules: &Arc<Rules>, database: i64, order: Order) -> Submitted {
        let mut couriers = lock(&self.sessions.couriers);
        // A courier ends with the runtime that it was started on.
        couriers.retain(|(_, courier)| !courier.is_closed());
        let known =
            couriers.iter().find(|(own, _)| *own == database).map(|(_, courier)| courier.clone());
        let courier = known.unwrap_or_else(|| {
            // Every caller holds at most a window of items, which is what bounds this queue.
            let (sender, messages) = mpsc::unbounded_channel();
            let id = self.ids.for_this_process().next();
            tokio::spawn(task::Courier::new(
                self.topology.clone(),
                rules.clone(),
                self.counters.clone(),
                database,
                id,
                messages,
            ));
            couriers.push((database, sender.clone()));
            sender
        });
        drop(couriers);
        let ((sender, results), caller, items) =
            (oneshot::channel(), order.caller, order.items.len());
        _ = courier.send(Message::Order(order, sender));
        Submitted { results, courier: Some(courier), caller, items }
    }
}

/// An order on its way. Dropping it withdraws its caller's items that are not yet part of a call.
pub(crate) struct Submitted {
    results: oneshot::Receiver<Results>,
    /// `None` once there is nothing to withdraw.
    courier: Option<mpsc::UnboundedSender<Message>>,
    caller: u64,
    items: usize,
}

impl Submitted {
    pub(crate) fn withdraw(&mut self) {
        if let Some(courier) = self.courier.take() {
            _ = courier.send(Message::Withdraw { caller: self.caller });
        }
    }

    /// What is known now, without waiting.
    pub(crate) fn abandon(mut self) -> Results {
        self.results.try_recv().unwrap_or_else(|_| self.unknown(Cause::Cancelled.into()))
    }

    fn unknown(&self, why: Error) -> Results {
        let result = ItemResult { attempts: 1, replies: Err((Verdict::Unknown, why)) };
        Results { items: vec![result; self.items], ..Results::default() }
    }
}

impl Future for Submitted {
    type Output = Results;

    fn poll(mut self: Pin<&mut Self>, context: &mut polling::Context<'_>) -> Poll<Results> {
        let results = ready!(Pin::new(&mut self.results).poll(context));
        self.courier = None;
        let ended = || Error::new(Cause::Closed, "the runtime that drove the session has ended");
        Poll::Ready(results.unwrap_or_else(|_| self.unknown(ended())))
    }
}

impl Drop for Submitted {
    fn drop(&mut self) {
        self.withdraw();
    }
}
