//! Ctrl-C and SIGTERM: the first stops new work, and the second exits at once.

use std::io;
use std::time::Duration;

use verdis::internal::Stop;

use crate::exit::{Exit, Failure};
use crate::output::say;

/// Until this is called, a signal just ends the process, which is right while nothing is sent.
pub(crate) fn on_signals() -> Result<Stop, Failure> {
    on_signals_and(false)
}

/// With `hangup`, on SIGHUP too, even under `nohup`.
pub(crate) fn on_signals_and(hangup: bool) -> Result<Stop, Failure> {
    let stop = Stop::default();
    let shared = stop.clone();
    // Its own thread, so that the second signal works while the main one is stuck on a full pipe.
    let listen = || -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut signals = {
            let _entered = runtime.enter();
            Signals::new(hangup)?
        };
        std::thread::Builder::new().spawn(move || {
            runtime.block_on(signals.next());
            shared.request();
            runtime.block_on(signals.skip_copies());
            say("stopping; a second signal exits at once");
            runtime.block_on(signals.next());
            say("exiting at once; whatever was in flight is unknown");
            std::process::exit(Exit::Unknown as i32);
        })?;
        Ok(())
    };
    listen().map_err(|error| Failure::usage(format_args!("cannot listen for signals: {error}")))?;
    Ok(stop)
}

impl Signals {
    /// `timeout` signals a program and then its process group, so one request can arrive twice.
    async fn skip_copies(&mut self) {
        let ends = tokio::time::Instant::now() + Duration::from_millis(100);
        while tokio::time::timeout_at(ends, self.next()).await.is_ok() {}
    }
}

#[cfg(unix)]
struct Signals(Vec<tokio::signal::unix::Signal>);

#[cfg(unix)]
impl Signals {
    fn new(hangup: bool) -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()].into_iter();
        kinds.chain(hangup.then(SignalKind::hangup)).map(signal).collect::<Result<_, _>>().map(Self)
    }

    async fn next(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv())))
            .await;
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn new(_hangup: bool) -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
