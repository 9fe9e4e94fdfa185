//! Commits through a session, which settles a lost reply to EXEC without an id.

use bytes::Bytes;

use super::pinned::push_with_keys;
use super::tx::Tx;
use crate::batch::Batch;
use crate::connection::{Delivery, Request};
use crate::context::LeasedConversation;
use crate::resp::{Frames, Reply};
use crate::verdict::Error;

impl Tx {
    /// Sends the commit, and returns what a connection without faults would have delivered for it.
    /// `before` and `after` are the commands that explain a conflict.
    pub(super) async fn commit_in_session(
        &mut self,
        writes: &Batch,
        checks_keys: bool,
        (before, after): (Request, Request),
    ) -> Result<Delivery, Error> {
        let Some(pinned) = self.pinned.take() else {
            return Err(crate::verdict::Cause::Closed.into());
        };
        let connection = pinned.lease.connection.clone();
        let before = connection.ask(before).await?;
        self.evidence.listen(&before, 0..before.bytes.len());
        let mut block = Request::default();
        if pinned.is_asking {
            block.push(["ASKING"]);
        }
        block.push(["MULTI"]);
        if checks_keys {
            push_with_keys(&mut block, "EXISTS", &self.watched);
        }
        block.push_encoded(writes.encoded(0..writes.len()), writes.len());
        block.push(["EXEC"]);

        let mut line = LeasedConversation::over(
            self.plan.transaction.context.clone(),
            pinned.lease,
            pinned.slot,
        )
        .await?;
        if !self.watched.is_empty() {
            line.conversation.assume_watch();
        }
        let wire = Bytes::from(block.wire);
        let (mut replies, failure) =
            line.exchange(Frames::new(&wire).map(|command| wire.slice_ref(command.raw()))).await;
        for delivery in std::mem::take(&mut line.pushed) {
            self.evidence.listen(&delivery, 0..delivery.bytes.len());
        }
        let error = match failure {
            Some(failure) if !failure.is_write_in_doubt => return Err(failure.error),
            failure => failure.map(|failure| failure.error),
        };
        // In doubt, the last frame is the session's own word, and EXEC has no reply.
        let exec = Frames::new(&replies).last().filter(|_| error.is_some());
        replies.truncate(exec.map_or(replies.len(), |exec| exec.offset_in(&replies)));
        let mut bytes: Vec<u8> =
            before.replies().flat_map(Reply::raw).chain(&replies).copied().collect();
        if Frames::new(&replies).last().is_some_and(Reply::is_nil) && after.commands > 0 {
            bytes.extend_from_slice(
                &connection.ask(after).await.map(|trails| trails.bytes).unwrap_or_default(),
            );
        }
        self.pinned = line.into_lease().map(|lease| super::pinned::Pinned { lease, ..pinned });
        Ok(Delivery { bytes: bytes.into(), sent: Delivery::ALL_SENT, pushes: Vec::new(), error })
    }
}
