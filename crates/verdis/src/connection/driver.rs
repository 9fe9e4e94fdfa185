//! The task that moves bytes between one socket and its [`InFlight`] accounting.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, Sleep};

use super::in_flight::{InFlight, SegmentProgress};
use super::socket::{Socket, closed};
use super::{RawConnection, after, lock};
use crate::verdict::{Cause, Error};

const READ_BYTES: usize = 64 << 10;
const SLICES_PER_WRITE: usize = 128;
/// Senders are woken in groups, so that the server works on one group's next commands while the
/// following group prepares its own.
const WAKES_PER_TURN: usize = 32;
/// A socket that was read this recently is assumed to be open, which saves a system call.
const IDLE_AFTER: Duration = Duration::from_micros(50);
/// How long a connection that has stopped writing waits in silence for the replies still due.
const LAST_REPLIES: Duration = Duration::from_millis(250);

/// What a connection's handle and its driver tell each other.
#[derive(Debug, Default)]
pub(super) struct Status {
    /// Once this is set nothing more is written, but replies that are due can still arrive.
    pub(super) ended: OnceLock<Error>,
    pub(super) writing: Mutex<Writing>,
}

#[derive(Debug, Default)]
pub(super) struct Writing {
    /// After this moment, writes wait until it is moved on. `None` means no limit.
    pub(super) allowed_until: Option<Instant>,
    pub(super) last: Option<Instant>,
}

pub(super) struct Driver {
    socket: Socket,
    buffer: BytesMut,
    flight: InFlight,
    queue: UnboundedReceiver<SegmentProgress>,
    status: Arc<Status>,
    timeout: Duration,
    timer: Pin<Box<Sleep>>,
    /// The last sign of life, or the moment when waiting for one began.
    quiet_since: Instant,
    last_read: Instant,
    needs_flush: bool,
}

impl Driver {
    pub(super) fn new(
        raw: RawConnection,
        flight: InFlight,
        timeout: Duration,
        queue: UnboundedReceiver<SegmentProgress>,
        status: Arc<Status>,
    ) -> Self {
        let now = Instant::now();
        Self {
            socket: raw.socket,
            buffer: raw.buffer,
            flight,
            queue,
            status,
            timeout,
            timer: Box::pin(tokio::time::sleep_until(now)),
            quiet_since: now,
            last_read: now,
            needs_flush: false,
        }
    }

    /// Does all that can be done now. `Err` ends the connection.
    fn turn(&mut self, context: &mut Context<'_>) -> Result<(), Error> {
        let now = Instant::now();
        if self.flight.block_time().is_none() {
            self.quiet_since = now;
        }
        let is_orphaned = loop {
            match self.queue.poll_recv(context) {
                Poll::Ready(Some(entry)) => self.flight.push(entry, now.into_std()),
                Poll::Ready(None) => break true,
                Poll::Pending => break false,
            }
        };
        self.read(context, now)?;
        if self.status.ended.get().is_some() {
            self.stop_writing(Cause::Closed.into())?;
        } else if self.may_write(now) {
            self.write(context, now)?;
        }
        if is_orphaned && !self.needs_flush && !self.flight.wants_to_write() {
            return Err(Cause::Cancelled.into());
        }
        let answered = &mut self.flight.answered;
        answered.drain(..answered.len().min(WAKES_PER_TURN)).for_each(Waker::wake);
        if !answered.is_empty() {
            context.waker().wake_by_ref();
        }
        self.watch_silence(context)
    }

    fn may_write(&mut self, now: Instant) -> bool {
        if !self.flight.wants_to_write() {
            return self.needs_flush;
        }
        let mut writing = lock(&self.status.writing);
        writing.last = Some(now);
        writing.allowed_until.is_none_or(|until| now < until)
    }

    fn read(&mut self, context: &mut Context<'_>, now: Instant) -> Result<(), Error> {
        loop {
            if self.buffer.capacity() - self.buffer.len() < READ_BYTES / 16 {
                self.buffer.reserve(READ_BYTES.max(self.buffer.len()));
            }
            match pin!(self.socket.read_buf(&mut self.buffer)).poll(context) {
                Poll::Pending => return Ok(()),
                Poll::Ready(Ok(0)) => return Err(Cause::Closed.into()),
                Poll::Ready(Err(error)) => return Err(closed(&error)),
                Poll::Ready(Ok(_)) => {
                    self.quiet_since = now;
                    self.last_read = now;
                    self.flight.received(&mut self.buffer, now.into_std())?;
                }
            }
        }
    }

    fn write(&mut self, context: &mut Context<'_>, now: Instant) -> Result<(), Error> {
        while self.flight.wants_to_write() {
            // The runtime may not have seen the server close an idle socket yet. If anything is
            // readable, the pending read gets it first.
            if self.flight.is_idle()
                && now - self.last_read > IDLE_AFTER
                && self.socket.is_readable()
            {
                return Ok(());
            }
            let was_waiting = self.flight.is_reply_due();
            let mut slices = [IoSlice::new(&[]); SLICES_PER_WRITE];
            let result = match self.flight.claim(&mut slices) {
                0 => None,
                used => {
                    Some(Pin::new(&mut self.socket).poll_write_vectored(context, &slices[..used]))
                }
            };
            self.flight.wrote(if let Some(Poll::Ready(Ok(bytes))) = result { bytes } else { 0 });
            match result {
                None => self.flight.received(&mut self.buffer, now.into_std())?,
                Some(Poll::Pending) => break,
                Some(Poll::Ready(Ok(0))) => {
                    return self.stop_writing(closed(&io::ErrorKind::WriteZero.into()));
                }
                Some(Poll::Ready(Err(error))) => return self.stop_writing(closed(&error)),
                Some(Poll::Ready(Ok(_))) => {
                    self.needs_flush = true;
                    // The kernel takes bytes even if the server is dead, so while a reply is due a
                    // write does not restart the timeout.
                    if !was_waiting {
                        self.quiet_since = now;
                    }
                }
            }
        }
        if self.needs_flush {
            match Pin::new(&mut self.socket).poll_flush(context) {
                Poll::Ready(Ok(())) => self.needs_flush = false,
                Poll::Ready(Err(error)) => return self.stop_writing(closed(&error)),
                Poll::Pending => {}
            }
        }
        Ok(())
    }

    /// Keeps the connection only for the replies that are still due. The first error given stands.
    fn stop_writing(&self, error: Error) -> Result<(), Error> {
        let error = self.status.ended.get_or_init(|| error);
        if self.flight.is_reply_due() || self.socket.is_readable() {
            Ok(())
        } else {
            Err(error.clone())
        }
    }

    fn watch_silence(&mut self, context: &mut Context<'_>) -> Result<(), Error> {
        let Some(block_time) = self.flight.block_time() else { return Ok(()) };
        let silence = match self.status.ended.get() {
            Some(_) => LAST_REPLIES,
            None => self.timeout.saturating_add(block_time),
        };
        let deadline = after(self.quiet_since, silence);
        // Resetting the timer is costly, so a later deadline is only applied when it fires.
        if deadline < self.timer.deadline() {
            self.timer.as_mut().reset(deadline);
        }
        while self.timer.as_mut().poll(context).is_ready() {
            if self.timer.deadline() < deadline {
                self.timer.as_mut().reset(deadline);
            } else if self.socket.is_readable() {
                // The server did answer, but this process was paused. The pending read wakes us.
                break;
            } else {
                let message = format!("the server was silent for {:?}", self.timeout);
                return Err(Error::new(Cause::Timeout, message));
            }
        }
        Ok(())
    }

    fn end(&mut self, error: Error) {
        let error = self.status.ended.get_or_init(|| error);
        self.flight.close(&mut self.buffer, error);
        self.queue.close();
        while let Ok(mut entry) = self.queue.try_recv() {
            entry.deliver(Bytes::new(), Some(error.clone()));
        }
    }
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let Err(error) = self.turn(context) else { return Poll::Pending };
        self.end(error);
        Poll::Ready(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.end(Error::new(Cause::Closed, "the runtime that drove the connection has ended"));
    }
}
