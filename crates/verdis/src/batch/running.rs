//! The future of one batch.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use super::record::is_recording;
use super::{Batch, Engine, Report, direct};
use crate::connection::Pending;
use crate::context::Context;

/// The future that [`Client::run`](crate::Client::run) returns. It borrows nothing, so it can be spawned.
#[must_use = "nothing is sent until it is awaited"]
pub struct Running {
    context: Arc<Context>,
    batch: Batch,
    stage: Stage,
}

enum Stage {
    New,
    Direct(Pending),
    Engine(Pin<Box<dyn Future<Output = Report> + Send>>),
}

impl Running {
    pub(crate) fn new(context: Arc<Context>, batch: Batch) -> Self {
        let mut running = Self { context, batch, stage: Stage::New };
        // Only the engine writes log records, also for a future that is never polled.
        if is_recording() {
            running.start_engine();
        }
        running
    }

    fn start_engine(&mut self) {
        let batch = std::mem::take(&mut self.batch);
        self.stage = Stage::Engine(Box::pin(Engine::run(self.context.clone(), batch)));
    }
}

impl Future for Running {
    type Output = Report;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Report> {
        let this = &mut *self;
        loop {
            match &mut this.stage {
                Stage::New => match direct::send(&this.context, &mut this.batch) {
                    Some(pending) => this.stage = Stage::Direct(pending),
                    None => this.start_engine(),
                },
                Stage::Direct(pending) => {
                    let delivery = ready!(Pin::new(pending).poll(context));
                    if delivery.sent > 0 {
                        let batch = std::mem::take(&mut this.batch);
                        return Poll::Ready(direct::report(&this.context, batch, &delivery));
                    }
                    // The connection had closed while idle, and the engine replaces it.
                    this.start_engine();
                }
                Stage::Engine(engine) => return engine.as_mut().poll(context),
            }
        }
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Running").finish_non_exhaustive()
    }
}
