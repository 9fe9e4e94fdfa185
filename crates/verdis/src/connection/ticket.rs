//! The meeting point of a segment's sender and the task that drives the socket.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;

use super::lock;
use crate::resp::{Frames, Reply};
use crate::verdict::{Cause, Error};

/// What became of a segment.
#[derive(Clone, Debug)]
pub(crate) struct Delivery {
    /// Whole replies to its first commands, in order, with any pushes between them.
    pub(crate) bytes: Bytes,
    /// How many commands left the process to their last byte. The others never ran.
    pub(crate) sent: usize,
    /// Where each push between the replies starts, and when it arrived.
    pub(crate) pushes: Vec<(usize, tokio::time::Instant)>,
    /// Why some commands have no reply.
    pub(crate) error: Option<Error>,
}

impl Delivery {
    pub(crate) fn replies(&self) -> Frames<'_> {
        Frames::new(&self.bytes)
    }

    /// The lines of the replies that are errors.
    pub(crate) fn errors(&self) -> impl Iterator<Item = &[u8]> {
        // A search for how they start is much quicker than a walk through a large reply.
        let has_mark = |mark: &[u8]| {
            self.bytes.starts_with(&mark[1..]) || memchr::memmem::find(&self.bytes, mark).is_some()
        };
        let bytes: &[u8] = if has_mark(b"\n-") || has_mark(b"\n!") { &self.bytes } else { &[] };
        Frames::new(bytes).filter_map(Reply::as_error)
    }

    /// Leaves out the replies to the ASKING commands of [`Request::asking`](super::Request::asking).
    pub(crate) fn without_asking(mut self) -> Self {
        let answers: Vec<_> = self.replies().skip(1).step_by(2).map(|reply| reply.raw()).collect();
        (self.bytes, self.pushes) = (answers.concat().into(), Vec::new());
        self
    }

    pub(crate) fn complete(mut self) -> Result<Self, Error> {
        self.error.take().map_or(Ok(self), Err)
    }
}

#[derive(Debug, Default)]
pub(super) struct Ticket {
    /// Bytes that have left, or that a write in progress may take.
    pub(super) claimed: usize,
    pub(super) withdrawn: bool,
    pub(super) delivery: Option<Delivery>,
    pub(super) waker: Option<Waker>,
}

/// A segment on its way. Dropping it withdraws the commands that have not started to leave.
#[derive(Debug)]
pub(crate) struct Pending {
    pub(super) ticket: Arc<Mutex<Ticket>>,
    pub(super) wire: Bytes,
}

impl Pending {
    /// Withdraws the commands that have not started to leave. The rest is still delivered.
    pub(crate) fn withdraw(&self) {
        lock(&self.ticket).withdrawn = true;
    }

    /// Withdraws what it can and returns what is known now, without waiting.
    pub(crate) fn abandon(self) -> Delivery {
        let mut ticket = lock(&self.ticket);
        ticket.withdrawn = true;
        ticket.delivery.take().unwrap_or_else(|| Delivery {
            bytes: Bytes::new(),
            pushes: Vec::new(),
            sent: super::in_flight::stopping_point(&self.wire, ticket.claimed).1,
            error: Some(Cause::Cancelled.into()),
        })
    }
}

impl Future for Pending {
    type Output = Delivery;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Delivery> {
        let mut ticket = lock(&self.ticket);
        if let Some(delivery) = ticket.delivery.take() {
            return Poll::Ready(delivery);
        }
        ticket.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.withdraw();
    }
}
