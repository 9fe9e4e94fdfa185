//! The future of one batch.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::time::Duration;

use super::direct::Sent;
use super::record::{is_recording, record};
use super::{Batch, BatchDriver, Report, conclude, direct};
use crate::context::Context;

/// After a stop, replies that are on their way are awaited for this long.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// The future that [`Client::run`](crate::Client::run) returns. It borrows nothing, so it can be spawned.
#[must_use = "nothing is sent until it is awaited"]
pub struct Running {
    context: Arc<Context>,
    batch: Batch,
    state: RunState,
}

enum RunState {
    New,
    Direct(Sent),
    Driven(Pin<Box<dyn Future<Output = Report> + Send>>),
    Ended,
}

impl Running {
    pub(crate) fn new(context: Arc<Context>, batch: Batch) -> Self {
        Self { context, batch, state: RunState::New }
    }

    /// Runs the batch until `signal` completes, and gives its report in any case.
    ///
    /// After the signal nothing more is sent or resent. Replies that are due get one more second.
    /// Operations that have none by then are `Unknown`, and those that never left are `NotRun`.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client, batch: verdis::Batch) {
    /// let deadline = tokio::time::sleep(std::time::Duration::from_secs(2));
    /// let report = client.run(batch).stop_on(deadline).await;
    /// # }
    /// ```
    ///
    /// # Panics
    /// If the future has been polled before.
    pub async fn stop_on(mut self, signal: impl Future<Output = ()>) -> Report {
        assert!(matches!(self.state, RunState::New), "stop_on must come before the first poll");
        let mut driver = self.driver();
        let mut report = tokio::select! {
            biased;
            () = signal => None,
            report = driver.next() => report,
        };
        if report.is_none() {
            driver.stop();
            report = tokio::time::timeout(STOP_TIMEOUT, driver.next()).await.ok().flatten();
        }
        if let Some(report) = report {
            return report;
        }
        driver.abandon();
        only_report(driver).await
    }

    fn driver(&mut self) -> BatchDriver {
        let mut driver = BatchDriver::new(self.context.clone());
        driver.push(std::mem::take(&mut self.batch), true);
        self.state = RunState::Ended;
        driver
    }
}

/// Runs a batch until it has made no progress for `limit`, whatever its retries would allow.
/// A blocking command has its own time. It must come before the first poll.
pub async fn run_within(mut running: Running, limit: Duration) -> Report {
    if running.batch.has_blocking || !matches!(running.state, RunState::New) {
        return running.await;
    }
    running.driver().next_within(limit).await.unwrap_or_else(empty_report)
}

/// The driver must hold one batch.
async fn only_report(mut driver: BatchDriver) -> Report {
    driver.next().await.unwrap_or_else(empty_report)
}

fn empty_report() -> Report {
    Report::new(0, Batch::new(), super::Ledger::default())
}

impl Future for Running {
    type Output = Report;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Report> {
        let this = &mut *self;
        loop {
            match &mut this.state {
                RunState::New => {
                    if let Some(sent) = direct::send(&this.context, &mut this.batch) {
                        this.state = RunState::Direct(sent);
                        continue;
                    }
                }
                RunState::Direct(Sent::InSession(submitted)) => {
                    let results = ready!(Pin::new(submitted).poll(context));
                    this.state = RunState::Ended;
                    let batch = std::mem::take(&mut this.batch);
                    let mut report = direct::session_report(&this.context, batch, &results);
                    conclude(&this.context, &mut report);
                    return Poll::Ready(report);
                }
                RunState::Direct(Sent::Bare(pending, connection)) => {
                    let delivery = ready!(Pin::new(pending).poll(context));
                    // Otherwise the connection had closed while idle, and the driver replaces it.
                    if delivery.sent > 0 {
                        let batch = std::mem::take(&mut this.batch);
                        let mut report = direct::report(&this.context, batch, &delivery);
                        if report.is_from_replica()
                            && let Some(routes) = this.context.topology.known_routes()
                        {
                            let mut driver = BatchDriver::new(this.context.clone());
                            driver.take_over(report.batch, (routes, connection.clone()), &delivery);
                            this.state = RunState::Driven(Box::pin(only_report(driver)));
                            continue;
                        }
                        this.state = RunState::Ended;
                        conclude(&this.context, &mut report);
                        return Poll::Ready(report);
                    }
                }
                RunState::Driven(driven) => return driven.as_mut().poll(context),
                RunState::Ended => return Poll::Pending,
            }
            this.state = RunState::Driven(Box::pin(only_report(this.driver())));
        }
    }
}

impl Drop for Running {
    /// A batch that is dropped still leaves its log records.
    fn drop(&mut self) {
        match std::mem::replace(&mut self.state, RunState::Ended) {
            RunState::New if is_recording() => drop(self.driver()),
            RunState::Direct(sent) if is_recording() => {
                let (context, batch) = (&self.context, std::mem::take(&mut self.batch));
                let report = match sent {
                    Sent::Bare(pending, _) => direct::report(context, batch, &pending.abandon()),
                    Sent::InSession(submitted) => {
                        direct::session_report(context, batch, &submitted.abandon())
                    }
                };
                record(context, &report);
            }
            _ => {}
        }
    }
}

redacted_debug!(Running);
