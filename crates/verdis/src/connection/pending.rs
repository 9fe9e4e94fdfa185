//! The sender's handle on a segment: a future for its delivery, which can also withdraw it.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;

use super::{Delivery, lock};
use crate::resp::Frames;
use crate::verdict::Cause;

const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";
const DISCARD: &[u8] = b"*1\r\n$7\r\nDISCARD\r\n";
const ASKING: &[u8] = b"*1\r\n$6\r\nASKING\r\n";

/// The state of one segment that both its sender and the socket's task can see.
#[derive(Debug, Default)]
pub(super) struct Mailbox {
    /// Bytes that have left, or that a write in progress may take.
    pub(super) claimed: usize,
    pub(super) withdrawn: bool,
    pub(super) delivery: Option<Delivery>,
    pub(super) waker: Option<Waker>,
}

/// A segment on its way. Dropping it withdraws the commands that have not started to leave.
#[derive(Debug)]
pub(crate) struct Pending {
    pub(super) mailbox: Arc<Mutex<Mailbox>>,
    pub(super) wire: Bytes,
}

impl Pending {
    /// Withdraws the commands that have not started to leave. The rest is still delivered.
    pub(crate) fn withdraw(&self) {
        lock(&self.mailbox).withdrawn = true;
    }

    /// Withdraws what it can and returns what is known now, without waiting.
    pub(crate) fn abandon(self) -> Delivery {
        let mut mailbox = lock(&self.mailbox);
        mailbox.withdrawn = true;
        mailbox.delivery.take().unwrap_or_else(|| {
            Delivery::unanswered(stopping_point(&self.wire, mailbox.claimed).1, Cause::Cancelled)
        })
    }
}

impl Future for Pending {
    type Output = Delivery;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Delivery> {
        let mut mailbox = lock(&self.mailbox);
        if let Some(delivery) = mailbox.delivery.take() {
            return Poll::Ready(delivery);
        }
        mailbox.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.withdraw();
    }
}

/// The first place at or after `offset` where writing can stop without affecting the next sender:
/// between two commands, outside MULTI, and not right after ASKING.
///
/// Returns its byte offset, and the number of commands before it.
pub(super) fn stopping_point(wire: &[u8], offset: usize) -> (usize, usize) {
    let (mut bytes, mut commands) = (0, 0);
    let (mut in_multi, mut asking) = (false, false);
    for command in Frames::new(wire) {
        if bytes >= offset && !in_multi && !asking {
            break;
        }
        let command = command.raw();
        in_multi = command == MULTI || (in_multi && command != EXEC && command != DISCARD);
        asking = command == ASKING;
        bytes += command.len();
        commands += 1;
    }
    (bytes, commands)
}
