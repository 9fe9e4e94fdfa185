//! Handles a page's entries side by side, but those with the same `order_by` value in order.

use std::collections::hash_map::Entry as Queue;
use std::collections::{HashMap, VecDeque};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::Page;
use crate::streams::entry::{Entry, SinkError};

/// After a failure or a stop, nothing new starts, and what is running is waited for.
pub(crate) async fn deliver<'a, F>(
    page: &mut Page<'a>,
    mut handle: impl FnMut(&'a Entry) -> F,
) -> Result<(), SinkError>
where
    F: Future<Output = Result<(), SinkError>>,
{
    let width = page.run.options.concurrency;
    let order_by = page.run.options.order_by.clone();
    let queue_of =
        |entry: &'a Entry| order_by.as_ref().map(|field| entry.lookup(field).unwrap_or_default());
    // For each `order_by` value that has a running entry, the entries that wait for it.
    let mut queues = HashMap::<_, VecDeque<_>>::new();
    let (mut unstarted, mut freed) = (page.entries(), None);
    let mut running = FuturesUnordered::new();
    let (mut goes_on, mut saved) = (true, Ok(()));
    loop {
        goes_on &= !page.is_stopping();
        while goes_on && running.len() < width {
            let is_freed = freed.is_some();
            let Some((index, entry)) = freed.take().or_else(|| unstarted.next()) else { break };
            match queue_of(entry).filter(|_| !is_freed).map(|value| queues.entry(value)) {
                Some(Queue::Occupied(mut busy)) => {
                    busy.get_mut().push_back((index, entry));
                    continue;
                }
                Some(Queue::Vacant(free)) => _ = free.insert(VecDeque::new()),
                None => {}
            }
            let handled = handle(entry);
            running.push(async move { (index, entry, handled.await) });
        }
        let Some((index, entry, result)) = running.next().await else { return saved };
        match result {
            Ok(()) => page.delivered(index),
            Err(error) => goes_on &= page.failed(index, &error),
        }
        if let Some(queue) = queue_of(entry) {
            freed = queues.get_mut(&queue).and_then(VecDeque::pop_front);
            if freed.is_none() {
                queues.remove(&queue);
            }
        }
        saved = saved.and_then(|()| page.save_if_due());
        goes_on &= saved.is_ok();
    }
}
