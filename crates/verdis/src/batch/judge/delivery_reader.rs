//! Goes through a delivery command by command.

use crate::connection::Delivery;
use crate::resp::{Frames, Reply};
use crate::verdict::Error;

/// What is known of one command on the wire.
#[derive(Clone, Copy)]
pub(crate) enum CommandResult<'a> {
    Reply(Reply<'a>),
    /// It left, and no reply came.
    Silence,
    Unsent,
}

/// Tells what became of a segment's commands, one after another.
pub(crate) struct DeliveryReader<'a> {
    replies: Frames<'a>,
    position: usize,
    bytes: usize,
    sent: usize,
    error: Option<&'a Error>,
}

impl<'a> DeliveryReader<'a> {
    pub(crate) fn new(delivery: &'a Delivery) -> Self {
        Self {
            sent: delivery.sent,
            error: delivery.error.as_ref(),
            ..Self::of_replies(&delivery.bytes)
        }
    }

    /// For commands that all left.
    #[inline]
    pub(crate) fn of_replies(bytes: &'a [u8]) -> Self {
        Self {
            replies: Frames::new(bytes),
            position: 0,
            bytes: bytes.len(),
            sent: Delivery::ALL_SENT,
            error: None,
        }
    }

    pub(crate) fn of_error(error: &'a Error) -> Self {
        Self { error: Some(error), ..Self::of_replies(&[]) }
    }

    #[inline]
    pub(crate) fn next(&mut self) -> CommandResult<'a> {
        self.position += 1;
        match self.replies.next() {
            Some(reply) => CommandResult::Reply(reply),
            None if self.position <= self.sent => CommandResult::Silence,
            None => CommandResult::Unsent,
        }
    }

    pub(crate) fn reply(&mut self) -> Option<Reply<'a>> {
        if let CommandResult::Reply(reply) = self.next() { Some(reply) } else { None }
    }

    /// Where the replies not yet given start.
    pub(crate) fn offset(&self) -> usize {
        self.bytes - self.replies.remaining_bytes()
    }

    pub(crate) fn error(&self) -> Error {
        self.error.cloned().unwrap_or_else(|| Error::unexpected("a command"))
    }
}
