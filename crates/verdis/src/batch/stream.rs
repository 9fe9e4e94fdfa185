//! Any number of batches, in order and in bounded memory.

use super::{Batch, BatchDriver, Report};

/// Sends batches one after another without waiting for each, and yields their reports in order.
///
/// The batches behave as one long batch: after a cut or a refused batch, later operations are
/// `NotRun`, since they could overtake commands still in flight. Only operations with `once` or
/// `safe_to_resend` go on. Start a new stream to go on regardless.
///
/// Dropping the stream is like dropping the future of [`Client::run`](crate::Client::run).
///
/// ```no_run
/// # async fn example(client: verdis::Client) {
/// use verdis::{Report, Verdict, redis::Cmd};
///
/// let mut confirmed = 0;
/// let mut tally = |report: Report| confirmed += report.count(Verdict::Confirmed);
/// let mut stream = client.stream();
/// for member in 0..10_000_000 {
///     if let Some(report) = stream.send(Cmd::sadd("members", member)).await {
///         tally(report);
///     }
/// }
/// while let Some(report) = stream.next().await {
///     tally(report);
/// }
/// # }
/// ```
pub struct BatchStream(pub(crate) BatchDriver);

impl BatchStream {
    /// Takes a batch. If more than a window of operations is then unreported, it waits for the
    /// oldest batch and returns its report. Batches of a quarter window go fastest.
    ///
    /// The batch is taken when this is called. Dropping the future loses no batch and no report.
    #[must_use = "a report may come back, and must be looked at"]
    pub fn send<B: Into<Batch>>(
        &mut self,
        batch: B,
    ) -> impl Future<Output = Option<Report>> + Send + use<'_, B> {
        self.0.push(batch.into(), false);
        async {
            self.0.start().await;
            if self.0.is_full() {
                return self.0.next().await;
            }
            // On a single-threaded runtime, this is when the bytes leave.
            tokio::task::yield_now().await;
            None
        }
    }

    /// The report of the oldest unreported batch, or `None` if there is none.
    ///
    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Report> {
        self.0.next().await
    }

    /// Sends nothing more, and retries nothing. Commands that have started to leave still get their
    /// replies through [`next`](Self::next); the rest are `NotRun`.
    pub fn stop(&mut self) {
        self.0.stop();
    }
}

redacted_debug!(BatchStream);
