//! One socket's life: handshake, in-flight accounting and the task that drives it.

mod attachments;
mod delivery;
mod driver;
mod handshake;
mod in_flight;
#[cfg(test)]
mod in_flight_tests;
mod login;
mod pending;
mod purpose;
mod raw;
mod renewable;
mod replicas;
mod retry;
mod settings;
mod socket;
mod splitter;
#[cfg(feature = "tls")]
mod tls;
mod unconfirmed;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{OnceCell, mpsc};
use tokio::time::Instant;

pub(crate) use delivery::Delivery;
pub(crate) use handshake::{Greeting, info_field};
use in_flight::{InFlight, PROTOCOL_ERROR, SegmentProgress, too_large};
pub(crate) use login::{Login, Provider};
pub(crate) use pending::Pending;
pub(crate) use purpose::{Purpose, Traffic};
pub(crate) use raw::{RawConnection, broken, in_time};
pub(crate) use renewable::Renewable;
pub(crate) use replicas::{Contact, HeldReplies, Release, ReplicaWait};
pub use replicas::{Replicas, Witness};
pub use retry::Retry;
pub(crate) use retry::{Budget, after};
pub(crate) use settings::{Address, Pem, Settings, Window, parse_url};
pub(crate) use socket::Socket;
pub use splitter::{Splitter, reserve_for_string, take_front};
#[cfg(feature = "tls")]
pub(crate) use tls::Tls;
#[cfg(any(feature = "http", feature = "postgres"))]
pub(crate) use tls::client_config;

use self::unconfirmed::Unconfirmed;
pub(crate) use crate::process::lock;
use crate::resp::{Frames, encode};
use crate::verdict::{Cause, Error};

/// Commands that travel together and whose replies come back together.
#[derive(Clone, Debug, Default)]
pub(crate) struct Segment {
    pub(crate) wire: Bytes,
    pub(crate) commands: usize,
    /// How many operations a cut would leave in doubt; one script can carry many.
    pub(crate) weight: usize,
    /// How long these commands may block on the server. It is added to the timeout.
    pub(crate) block_time: Duration,
    /// Its sender has chosen how many replicas to wait for, so the connection adds no wait of its own.
    pub(crate) has_own_wait: bool,
}

/// Collects commands that Verdis itself sends.
#[derive(Clone, Debug, Default)]
pub(crate) struct Request {
    pub(crate) wire: Vec<u8>,
    pub(crate) commands: usize,
    pub(crate) block_time: Duration,
    pub(crate) has_own_wait: bool,
}

impl Request {
    pub(crate) fn of(
        arguments: impl IntoIterator<Item: AsRef<[u8]>, IntoIter: ExactSizeIterator>,
    ) -> Self {
        let mut request = Self::default();
        request.push(arguments);
        request
    }

    pub(crate) fn push(
        &mut self,
        arguments: impl IntoIterator<Item: AsRef<[u8]>, IntoIter: ExactSizeIterator>,
    ) {
        encode(&mut self.wire, arguments);
        self.commands += 1;
    }

    /// The same commands with ASKING before each, for a node that is importing their slot.
    pub(crate) fn asking(&self) -> Self {
        let mut prefixed = Self { wire: Vec::new(), commands: 0, ..*self };
        for command in Frames::new(&self.wire) {
            prefixed.push(["ASKING"]);
            prefixed.push_encoded(command.raw(), 1);
        }
        prefixed
    }

    pub(crate) fn push_encoded(&mut self, wire: &[u8], commands: usize) {
        self.wire.extend_from_slice(wire);
        self.commands += commands;
    }
}

impl From<Request> for Segment {
    fn from(request: Request) -> Self {
        let Request { wire, commands, block_time, has_own_wait } = request;
        Self { wire: wire.into(), commands, weight: commands, block_time, has_own_wait }
    }
}

/// A handle to one socket. It is never reconnected: once closed, all that is sent comes back unsent.
/// Dropping the last handle closes the socket.
#[derive(Debug)]
pub(crate) struct Connection {
    queue: mpsc::UnboundedSender<SegmentProgress>,
    status: Arc<driver::Status>,
    /// When it stops being handed out, so that a new connection logs in afresh.
    expires: Option<Instant>,
    /// A forked child has no task to drive this socket, and must not use it.
    process: forkguard::Guard,
    pub(crate) address: Address,
    retired: AtomicBool,
    multi: OnceCell<Result<&'static str, Error>>,
    attachments: attachments::Attachments,
    pub(crate) greeting: Greeting,
    pub(crate) purpose: Purpose,
}

/// Tells how a connection has ended, without keeping it open.
pub(crate) struct Fate(Arc<driver::Status>);

impl Fate {
    /// `None` while it is open, and [`Cause::Cancelled`] if Verdis closed it for lack of users.
    pub(crate) fn ending(&self) -> Option<Cause> {
        self.0.ended.get().map(Error::cause)
    }
}

impl Connection {
    /// With `replicas`, a write gets its reply only once those have it.
    pub(crate) async fn open(
        settings: &Settings,
        address: &Address,
        purpose: Purpose,
        replicas: Option<(Arc<Replicas>, Option<Witness>)>,
    ) -> Result<Self, Error> {
        let (raw, greeting) = RawConnection::open(settings, address, purpose).await?;
        // Every sender holds at most a window of segments, which is what bounds this queue.
        let (queue, entries) = mpsc::unbounded_channel();
        let status = Arc::new(driver::Status::default());
        let limit = match purpose.traffic {
            Traffic::Pages { max_bytes } => settings.max_reply_bytes.min(max_bytes),
            _ => settings.max_reply_bytes,
        };
        let mut flight = InFlight::new(settings.window, limit);
        flight.waits_out_blocking = greeting.stalls_after_blocking();
        if let Some((replicas, witness)) = replicas.filter(|_| !greeting.is_strict_proxy)
            && let Some(mut wait) =
                ReplicaWait::new(replicas, greeting.is_cluster, settings.timeout)
        {
            wait.witness = witness;
            let (counters, now) = (settings.counters.clone(), Instant::now().into_std());
            flight.unconfirmed = Some(Unconfirmed::new(wait, address.clone(), counters, now));
        }
        tokio::spawn(driver::Driver::new(raw, flight, settings.timeout, entries, status.clone()));
        Ok(Self {
            queue,
            status,
            expires: settings.max_age.map(|age| after(Instant::now(), age)),
            process: forkguard::new(),
            address: address.clone(),
            retired: AtomicBool::new(false),
            multi: OnceCell::new(),
            attachments: Default::default(),
            greeting,
            purpose,
        })
    }

    /// Another layer's state for this connection. There is one value per type, made on first use.
    pub(crate) fn state<T: Any + Default + Send + Sync>(&self) -> &T {
        self.attachments.get()
    }

    pub(crate) fn fate(&self) -> Fate {
        Fate(self.status.clone())
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.status.ended.get().is_none()
            && !self.retired.load(Ordering::Relaxed)
            && self.expires.is_none_or(|expires| Instant::now() < expires)
            && !self.process.clone().detected_fork()
    }

    /// Stops all writing, because the server is no longer the master. Commands that have not left
    /// come back unsent, and the others get a moment for their replies.
    ///
    /// Returns whether it was still open.
    pub(crate) fn end_as_replaced(&self) -> bool {
        let message = format_args!("{} was replaced as the master", self.address);
        let ending = self.status.ended.set(Error::new(Cause::Closed, message));
        if ending.is_ok() {
            self.wake_driver();
        }
        ending.is_ok()
    }

    /// Lets writes go out until `until`. After that they wait for the next call of this.
    pub(crate) fn allow_writes_until(&self, until: Instant) {
        let before = lock(&self.status.writing).allowed_until.replace(until);
        if before.is_some_and(|before| before <= Instant::now()) {
            self.wake_driver();
        }
    }

    /// Whether anything was written in the last second.
    pub(crate) fn is_busy(&self) -> bool {
        lock(&self.status.writing).last.is_some_and(|last| last.elapsed() < Duration::from_secs(1))
    }

    fn wake_driver(&self) {
        drop(self.send(Segment::default()));
    }

    /// Stops the connection from being handed out again. Whoever holds it can go on using it.
    pub(crate) fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }

    pub(crate) fn send(&self, segment: impl Into<Segment>) -> Pending {
        let (entry, pending) = SegmentProgress::new(segment.into());
        if let Err(mpsc::error::SendError(mut entry)) = self.queue.send(entry) {
            let error = self.status.ended.get().cloned().unwrap_or_else(|| Cause::Closed.into());
            entry.deliver(Bytes::new(), Some(error));
        }
        pending
    }

    /// Sends commands whose effects do not matter, and returns all their replies or none.
    pub(crate) async fn ask(&self, request: Request) -> Result<Delivery, Error> {
        // Such a proxy would hang up, and so cut off the commands of other tasks too.
        if self.greeting.is_strict_proxy {
            return Err(handshake::strict_proxy_refusal(&self.address));
        }
        // The server's limit cannot be set lower, so the replies to small requests need no search.
        let is_large = request.wire.len() > 1 << 20;
        let delivery = self.send(request).await;
        if is_large && delivery.errors().any(|line| line.starts_with(&PROTOCOL_ERROR[1..])) {
            return Err(too_large());
        }
        delivery.complete()
    }

    /// Finds out whether the user may run MULTI. If the server refused it, the commands after it
    /// would run one by one, outside any transaction.
    ///
    /// The inner result is the server's answer: the command that may end an empty MULTI, or the refusal.
    pub(crate) async fn probe_multi(&self) -> Result<Result<&'static str, Error>, Error> {
        self.multi.get_or_try_init(|| self.try_multi()).await.cloned()
    }

    async fn try_multi(&self) -> Result<Result<&'static str, Error>, Error> {
        // An open MULTI would swallow other tasks' commands, so first learn what can close it.
        // EXEC always does, even when it is denied.
        let stray = self.ask(Request::of(["DISCARD"])).await?;
        let answer = stray.replies().next().and_then(|reply| reply.as_error()).unwrap_or_default();
        let closer = if answer.ends_with(b"without MULTI") { "DISCARD" } else { "EXEC" };
        let mut request = Request::of(["MULTI"]);
        request.push([closer]);
        match self.ask(request).await?.first("MULTI") {
            Ok(_) => Ok(Ok(closer)),
            Err(error) if error.cause().is_transient() => Err(error),
            Err(error) => {
                // The answer is cached per connection, so a new one is needed to see a fixed ACL.
                self.retire();
                Ok(Err(error))
            }
        }
    }
}
