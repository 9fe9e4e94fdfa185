//! Moves the bytes of sessions with Tokio. The rest of this module decides what to send.
//!
//! A client has one driver task per database. All its callers' writes meet there, so they share script
//! calls, and a write is settled even if its caller has gone.

mod orders;
mod task;
mod watchers;

use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{self as polling, Poll, ready};

use tokio::sync::{mpsc, oneshot};

pub(crate) use self::watchers::Watchers;
use crate::connection::lock;
use crate::process::Ids;
use crate::session::Rules;
use crate::stats::Counters;
use crate::topology::Topology;
use crate::verdict::{Cause, Error, Verdict};

/// An order's number, and an item's place in it.
type Tag = (u64, usize);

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

impl Results {
    /// For an order of one item.
    pub(crate) fn of_failure(verdict: Verdict, why: Error) -> Self {
        let attempts = (verdict == Verdict::Unknown).into();
        Self {
            items: vec![ItemResult { attempts, replies: Err((verdict, why)) }],
            ..Self::default()
        }
    }
}

/// Commands and blocks that one caller hands over together.
pub(crate) struct Order {
    pub(crate) number: u64,
    pub(crate) caller: u64,
    pub(crate) wire: bytes::Bytes,
    /// Where each is in `wire`, and for a block its number of commands.
    pub(crate) units: Vec<(Range<usize>, Option<usize>)>,
    pub(crate) is_whole_batch: bool,
    /// Shared by a caller's orders. It is set when one is given up, so that no later one overtakes it.
    pub(crate) halt: Option<Arc<OnceLock<Error>>>,
}

enum Message {
    Order(Order, oneshot::Sender<Results>),
    Withdraw { caller: u64 },
}

/// A client's sessions.
pub(crate) struct Sessions {
    topology: Arc<Topology>,
    counters: Arc<Counters>,
    ids: Ids,
    drivers: Mutex<Vec<(i64, mpsc::UnboundedSender<Message>)>>,
    pub(crate) watchers: Watchers,
}

impl Sessions {
    pub(crate) fn new(topology: Arc<Topology>, counters: Arc<Counters>, ids: Ids) -> Self {
        Self { topology, counters, ids, drivers: Mutex::default(), watchers: Watchers::default() }
    }

    pub(crate) fn submit(&self, rules: &Arc<Rules>, database: i64, order: Order) -> Submitted {
        let mut drivers = lock(&self.drivers);
        // A driver ends with the runtime that it was started on.
        drivers.retain(|(_, driver)| !driver.is_closed());
        let known =
            drivers.iter().find(|(own, _)| *own == database).map(|(_, driver)| driver.clone());
        let driver = known.unwrap_or_else(|| {
            // Every caller holds at most a window of items, which is what bounds this queue.
            let (sender, messages) = mpsc::unbounded_channel();
            let id = self.ids.for_this_process().next();
            tokio::spawn(task::SessionDriver::new(
                self.topology.clone(),
                rules.clone(),
                self.counters.clone(),
                database,
                id,
                messages,
            ));
            drivers.push((database, sender.clone()));
            sender
        });
        drop(drivers);
        let ((sender, results), caller, items) =
            (oneshot::channel(), order.caller, order.units.len());
        _ = driver.send(Message::Order(order, sender));
        Submitted { results, driver: Some(driver), caller, items, is_pop: false }
    }
}

/// An order on its way. Dropping it withdraws its caller's items that are not yet part of a call.
pub(crate) struct Submitted {
    results: oneshot::Receiver<Results>,
    /// `None` once there is nothing to withdraw.
    driver: Option<mpsc::UnboundedSender<Message>>,
    caller: u64,
    items: usize,
    /// Withdrawing it puts its element back, so its results must then not be taken.
    is_pop: bool,
}

/// Tells the task of a blocking pop what its caller does.
pub(crate) struct PopCaller(mpsc::UnboundedReceiver<Message>);

impl PopCaller {
    /// Waits until the caller has given up, or has taken the results.
    pub(crate) async fn gives_up(&mut self) -> bool {
        self.0.recv().await.is_some()
    }
}

impl Submitted {
    pub(crate) fn of_pop() -> (Self, oneshot::Sender<Results>, PopCaller) {
        let ((sender, results), (driver, messages)) =
            (oneshot::channel(), mpsc::unbounded_channel());
        (
            Self { results, driver: Some(driver), caller: 0, items: 1, is_pop: true },
            sender,
            PopCaller(messages),
        )
    }

    pub(crate) fn withdraw(&mut self) {
        if let Some(driver) = self.driver.take() {
            if self.is_pop {
                let (sender, results) = oneshot::channel();
                _ = sender.send(self.unknown(Cause::Cancelled.into()));
                self.results = results;
            }
            _ = driver.send(Message::Withdraw { caller: self.caller });
        }
    }

    /// What is known now, without waiting.
    pub(crate) fn abandon(mut self) -> Results {
        self.withdraw();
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
        self.driver = None;
        let ended = || Error::new(Cause::Closed, "the runtime that drove the session has ended");
        Poll::Ready(results.unwrap_or_else(|_| self.unknown(ended())))
    }
}

impl Drop for Submitted {
    fn drop(&mut self) {
        self.withdraw();
    }
}
