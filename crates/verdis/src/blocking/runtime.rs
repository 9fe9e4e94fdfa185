//! Waiting for a future on any thread, while one background thread serves the sockets and timers.

use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use tokio::runtime::{Builder, Handle};

use crate::process::PerProcess;
use crate::verdict::{Cause, Error};

/// Shared and never dropped: a sink's connection must outlive the client whose replay opened it.
static SHARED: LazyLock<PerProcess<io::Result<tokio::runtime::Runtime>>> =
    LazyLock::new(|| PerProcess::new(start()));

fn start() -> io::Result<tokio::runtime::Runtime> {
    Builder::new_multi_thread().worker_threads(1).thread_name("verdis").enable_all().build()
}

/// Shows that the background thread could be started.
#[derive(Clone, Copy, Debug)]
pub(super) struct Runtime(());

impl Runtime {
    pub(super) fn shared() -> Result<Self, Error> {
        SHARED.get(&start).as_ref().map(|_| Self(())).map_err(|error| {
            Error::new(Cause::Unreachable, format_args!("cannot start the I/O thread: {error}"))
        })
    }

    /// Polls `future` on the calling thread. Tokio's own `block_on` would panic inside async code.
    pub(super) fn wait<T>(self, future: impl Future<Output = T>) -> T {
        // Inside async code, `yield_now` hands its wake-up to the scheduler that this call is
        // blocking. So there the future is also polled without a wake-up, less and less often.
        let is_nested = Handle::try_current().is_ok();
        let _entered = SHARED.get(&start).as_ref().map(tokio::runtime::Runtime::enter);
        let signal = Arc::new(Signal { thread: thread::current(), is_set: AtomicBool::new(false) });
        let waker = Waker::from(signal.clone());
        let mut future = pin!(tokio::task::coop::unconstrained(future));
        let mut pause = Duration::ZERO;
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
            pause = if signal.wait(is_nested.then_some(pause)) {
                Duration::ZERO
            } else {
                (pause * 2).clamp(Duration::from_micros(100), Duration::from_millis(20))
            };
        }
    }
}

/// Wakes a waiting thread. The flag keeps a wake-up that comes during a nested wait.
struct Signal {
    thread: Thread,
    is_set: AtomicBool,
}

impl Signal {
    /// Returns whether it was woken.
    fn wait(&self, limit: Option<Duration>) -> bool {
        if !self.is_set.load(Ordering::Acquire) {
            limit.map_or_else(thread::park, thread::park_timeout);
        }
        self.is_set.swap(false, Ordering::Acquire)
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, Ordering::Release);
        self.thread.unpark();
    }
}
