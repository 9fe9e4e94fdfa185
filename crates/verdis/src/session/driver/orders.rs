//! The orders that a driver has taken, from their commands to their results.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::{ItemResult, Order, Results, Tag};
use crate::session::{Item, ItemEnd, Rules};
use crate::verdict::{Cause, Error, Verdict};

/// Callers get their results in groups of at least this many. The writes that one group makes next then keep
/// the server busy while the other group runs.
const CALLERS_AT_ONCE: usize = 32;

#[derive(Default)]
pub(super) struct Orders {
    open: HashMap<u64, OpenOrder>,
    /// The order whose units are being made into items, and how many of them have been.
    unread: Option<(Order, usize)>,
    finished: VecDeque<(oneshot::Sender<Results>, Results)>,
}

struct OpenOrder {
    bytes: Vec<u8>,
    items: Vec<ItemResult>,
    remaining: usize,
    halt: Option<Arc<OnceLock<Error>>>,
    /// Why its units that are no items yet must not run.
    failure: Option<Error>,
    sender: oneshot::Sender<Results>,
}

impl Orders {
    /// Call it only when [`next_item`](Self::next_item) has no more.
    pub(super) fn add(&mut self, order: Order, sender: oneshot::Sender<Results>) {
        let units = order.units.len();
        let open = OpenOrder {
            bytes: Vec::with_capacity(units * 8),
            items: vec![ItemResult { attempts: 0, replies: Ok(0..0) }; units],
            remaining: units,
            halt: order.halt.clone(),
            failure: order.halt.as_ref().and_then(|halt| halt.get().cloned()),
            sender,
        };
        self.open.insert(order.number, open);
        self.unread = Some((order, 0));
        self.end_unread_if_failed();
    }

    /// Call it before the next items are taken, if any item may have ended since the last were.
    pub(super) fn end_unread_if_failed(&mut self) {
        let Some((order, read)) = &self.unread else { return };
        let Some(error) = self.open.get(&order.number).and_then(|open| open.failure.clone()) else {
            return;
        };
        let (number, rest) = (order.number, *read..order.units.len());
        self.unread = None;
        rest.for_each(|place| self.end((number, place), 0, ItemEnd::NotRun(error.clone())));
    }

    pub(super) fn next_item(&mut self, rules: &Rules) -> Option<Item<Tag>> {
        let (order, read) = self.unread.as_mut()?;
        let Some((span, block)) = order.units.get(*read).cloned() else {
            self.unread = None;
            return None;
        };
        let (tag, wire) = ((order.number, *read), order.wire.slice(span));
        let mut item = Item::new(tag, order.caller, wire, block, rules);
        item.is_lone = order.is_whole_batch && order.units.len() == 1 && block.is_none();
        *read += 1;
        Some(item)
    }

    pub(super) fn end(&mut self, (number, place): Tag, attempts: u32, outcome: ItemEnd<'_>) {
        let Some(order) = self.open.get_mut(&number) else { return };
        let replies = match outcome {
            ItemEnd::Replied(frames) => {
                order.bytes.extend_from_slice(frames);
                Ok(order.bytes.len() - frames.len()..order.bytes.len())
            }
            ItemEnd::Unknown(error, _) => Err((Verdict::Unknown, error)),
            ItemEnd::NotRun(error) => Err((Verdict::NotRun, error)),
        };
        // With its key gone, a call in doubt can no longer apply, so nothing can overtake it.
        if let Err((_, error)) = &replies
            && error.cause() != Cause::SessionLost
        {
            order.failure.get_or_insert_with(|| error.clone());
            if let Some(halt) = &order.halt {
                halt.get_or_init(|| error.clone());
            }
        }
        order.items[place] = ItemResult { attempts, replies };
        order.remaining -= 1;
        if order.remaining == 0
            && let Some(OpenOrder { bytes, items, sender, .. }) = self.open.remove(&number)
        {
            self.finished.push_back((sender, Results { bytes: bytes.into(), items }));
        }
    }

    /// Gives some callers their results. Returns whether others still wait for theirs.
    pub(super) fn deliver(&mut self) -> bool {
        let count = (self.finished.len() / 2).max(CALLERS_AT_ONCE).min(self.finished.len());
        self.finished.drain(..count).for_each(|(sender, results)| _ = sender.send(results));
        !self.finished.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty() && self.finished.is_empty()
    }
}
