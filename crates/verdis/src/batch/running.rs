//! The future of one batch.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use super::{Batch, Engine, Report};
use crate::context::Context;

/// The future that [`Client::run`](crate::Client::run) returns. It borrows nothing, so it can be spawned.
#[must_use = "nothing is sent until it is awaited"]
pub struct Running(Pin<Box<dyn Future<Output = Report> + Send>>);

impl Running {
    pub(crate) fn new(context: Arc<Context>, batch: Batch) -> Self {
        Self(Box::pin(Engine::run(context, batch)))
    }
}

impl Future for Running {
    type Output = Report;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Report> {
        self.0.as_mut().poll(context)
    }
}

impl fmt::Debug for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Running").finish_non_exhaustive()
    }
}
