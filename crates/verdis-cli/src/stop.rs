//! Ctrl-C and SIGTERM: the first stops new work, and the second exits at once.

use std::io;

use tokio::sync::watch;

use crate::exit::{Exit, Failure};
use crate::output::say;

#[derive(Clone)]
pub(crate) struct Stop(watch::Receiver<bool>);

impl Stop {
    /// Until this is called, a signal just ends the process, which is right while nothing is sent.
    pub(crate) fn on_signals() -> Result<Self, Failure> {
        let (sender, receiver) = watch::channel(false);
        // Its own thread, so that the second signal works while the main one is stuck on a full pipe.
        let listen = || -> io::Result<()> {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let mut signals = {
                let _entered = runtime.enter();
                Signals::new()?
            };
            std::thread::Builder::new().spawn(move || {
                runtime.block_on(signals.next());
                sender.send_replace(true);
                say("stopping; a second signal exits at once");
                runtime.block_on(signals.next());
                say("exiting at once; whatever was in flight is unknown");
                std::process::exit(Exit::Unknown as i32);
            })?;
            Ok(())
        };
        listen()
            .map_err(|error| Failure::usage(format_args!("cannot listen for signals: {error}")))?;
        Ok(Self(receiver))
    }

    pub(crate) fn is_requested(&self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn requested(&self) {
        if self.0.clone().wait_for(|&stop| stop).await.is_err() {
            std::future::pending().await
        }
    }
}

#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn new() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
