//! Closures as sinks.

use crate::replay::{Entry, Page, Sink, SinkError, concurrent};

/// Looking at the clock costs more than a quick closure does.
const LOOK_UP_EVERY: usize = 64;

pub(in crate::replay) struct InTurn<F>(pub(in crate::replay) F);

impl<F: FnMut(&Entry) -> Result<(), SinkError> + Send> Sink for InTurn<F> {
    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        for (count, (index, entry)) in (1..).zip(page.entries()) {
            match (self.0)(entry) {
                Ok(()) => page.delivered(index),
                Err(error) if page.failed(index, &error) => {}
                Err(_) => break,
            }
            if count % LOOK_UP_EVERY == 0 {
                page.save_if_due()?;
                if page.is_stopping() {
                    break;
                }
            }
        }
        Ok(())
    }
}

pub(in crate::replay) struct Counting;

impl Sink for Counting {
    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        page.entries().for_each(|(index, _)| page.delivered(index));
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
