//! What a sender learns about its segment: the replies, and how much of it was sent.

use bytes::Bytes;

use crate::resp::{Frames, Reply};
use crate::verdict::{Cause, Error};

/// What became of a segment.
#[derive(Clone, Debug)]
pub(crate) struct Delivery {
    /// Whole replies to its first commands, in order, with any pushes between them.
    pub(crate) bytes: Bytes,
    /// How many commands were written to the socket completely. The others cannot have run.
    pub(crate) sent: usize,
    /// Where each push between the replies starts, and when it arrived.
    pub(crate) pushes: Vec<(usize, std::time::Instant)>,
    /// Why some commands have no reply.
    pub(crate) error: Option<Error>,
}

impl Delivery {
    /// For `sent`, where it is not known how many commands left, so that all of them may have.
    pub(crate) const ALL_SENT: usize = usize::MAX;

    /// No reply came, and `sent` commands had left.
    pub(crate) fn unanswered(sent: usize, cause: Cause) -> Self {
        Self { bytes: Bytes::new(), sent, pushes: Vec::new(), error: Some(cause.into()) }
    }

    pub(crate) fn replies(&self) -> Frames<'_> {
        Frames::new(&self.bytes)
    }

    /// The first reply, unless it is missing or an error. `step` names the command in the message.
    pub(crate) fn first(&self, step: &str) -> Result<Reply<'_>, Error> {
        Error::check(step, self.replies().next())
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

    /// Turns a delivery that lacks some replies into the error that says why.
    pub(crate) fn complete(mut self) -> Result<Self, Error> {
        self.error.take().map_or(Ok(self), Err)
    }
}
