//! Waiting for a future on any thread.

use std::sync::LazyLock;
use std::{io, panic, thread};

use tokio::runtime::{Builder, Handle};

use crate::verdict::{Cause, Error};

/// Shared and never dropped: a sink's connection must outlive the client whose replay opened it.
static SHARED: LazyLock<io::Result<tokio::runtime::Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).thread_name("verdis").enable_all().build()
});

#[derive(Clone, Copy)]
pub(super) struct Runtime(&'static tokio::runtime::Runtime);

impl Runtime {
    pub(super) fn shared() -> Result<Self, Error> {
        SHARED.as_ref().map(Self).map_err(|error| {
            Error::new(Cause::Unreachable, format_args!("cannot start the I/O thread: {error}"))
        })
    }

    pub(super) fn wait<T: Send>(self, future: impl Future<Output = T> + Send) -> T {
        if Handle::try_current().is_err() {
            return self.0.block_on(future);
        }
        // Tokio panics if a thread that drives tasks blocks on a future, so another thread does.
        let subscriber = tracing::dispatcher::get_default(Clone::clone);
        let wait = || tracing::dispatcher::with_default(&subscriber, || self.0.block_on(future));
        thread::scope(|scope| scope.spawn(wait).join())
            .unwrap_or_else(|payload| panic::resume_unwind(payload))
    }
}
