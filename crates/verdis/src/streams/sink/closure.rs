//! Closures as sinks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Checkpoint, Opening, Page, Sink, concurrent};
use crate::streams::entry::{Entry, SinkError};

const TICK: Duration = Duration::from_millis(10);

/// Calls a plain closure for one entry after another.
pub(crate) struct Sequential<F> {
    handle: F,
    /// A thread sets this at every tick, because reading the clock per entry would cost as much as a
    /// quick closure does.
    has_ticked: Arc<AtomicBool>,
}

impl<F> Sequential<F> {
    pub(crate) fn new(handle: F) -> Self {
        Self { handle, has_ticked: Arc::default() }
    }
}

fn tick_while_in_use(has_ticked: &Weak<AtomicBool>) {
    while has_ticked.upgrade().map(|flag| flag.store(true, Ordering::Relaxed)).is_some() {
        std::thread::sleep(TICK);
    }
}

impl<F: FnMut(&Entry) -> Result<(), SinkError> + Send> Sink for Sequential<F> {
    async fn open(&mut self, _: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        let has_ticked = Arc::downgrade(&self.has_ticked);
        std::thread::Builder::new().spawn(move || tick_while_in_use(&has_ticked))?;
        Ok(None)
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let order = page.order().cloned();
        for (index, entry) in page.entries() {
            // After a stall, the tick could come too late.
            if order.as_ref().is_some_and(|order| order.has_lost_lease()) {
                break;
            }
            match (self.handle)(entry) {
                Ok(()) => page.delivered(index),
                Err(error) if page.failed(index, &error) => {}
                Err(_) => break,
            }
            if self.has_ticked.load(Ordering::Relaxed) {
                self.has_ticked.store(false, Ordering::Relaxed);
                page.save_if_due()?;
                // On a single thread, this lets the stop signal's timer or task run.
                tokio::task::yield_now().await;
                if page.is_stopping() {
                    break;
                }
            }
        }
        Ok(())
    }
}

struct Each<F>(F);

/// An async closure as a sink. It gets each entry at least once, and as many at a time as
/// [`Replay::concurrency`](crate::replay::Replay::concurrency) allows.
///
/// ```no_run
/// # async fn example(client: verdis::Client) -> Result<(), verdis::replay::Incomplete> {
/// use verdis::replay::sink;
///
/// let notify = sink::each(|entry| async move {
///     println!("notifying under {}", entry.idempotency_key());
///     Ok(())
/// });
/// client.replay("verdis-demo:orders", ..).concurrency(8).order_by("customer").run(notify).await?;
/// # Ok(()) }
/// ```
pub fn each<F>(handle: impl FnMut(Entry) -> F + Send) -> impl Sink
where
    F: Future<Output = Result<(), SinkError>> + Send,
{
    Each(handle)
}

impl<H, F> Sink for Each<H>
where
    H: FnMut(Entry) -> F + Send,
    F: Future<Output = Result<(), SinkError>> + Send,
{
    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        concurrent::deliver(page, |entry| (self.0)(entry.clone())).await
    }
}
