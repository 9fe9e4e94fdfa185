//! A conversation's wait for replicas, where its driver has a socket of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Conversation;
use crate::connection::{ReplicaWait, Replicas, Request, Witness};
use crate::session::queued::ExpectedReply;
use crate::verdict::Error;

impl Conversation {
    /// From now on a write gets its reply only once these replicas have it. While its master may be cut
    /// off, it waits for `limit`, and then the connection [is broken](Self::breakage).
    pub fn wait_for(&mut self, replicas: Arc<Replicas>, limit: Duration) {
        self.held.wait = ReplicaWait::new(replicas, self.session.rules.is_cluster, limit);
    }

    /// Behind Sentinel, call it for each new connection.
    pub fn set_witness(&mut self, witness: Option<Witness>) {
        if let Some(wait) = &mut self.held.wait {
            wait.witness = witness;
        }
    }

    /// Whether replies of the server have come, or may have, that wait for replicas.
    #[must_use]
    pub fn is_holding_replies(&self) -> bool {
        self.held.is_waiting()
    }

    /// Whether a replica is late, so that what the server sends is no progress.
    #[must_use]
    pub fn is_replica_late(&self) -> bool {
        self.held.wait.as_ref().is_some_and(ReplicaWait::is_falling_short)
    }

    /// Set if the connection's writes cannot be confirmed. Close it, and report it as [lost](Self::lost).
    #[must_use]
    pub fn breakage(&self) -> Option<&Error> {
        self.held.failure()
    }

    /// Asks for the replicas, if any of the commands that are due writes. They all begin at the byte
    /// `start` of `request`, if that is given.
    pub(super) fn wait_for_replicas(
        &mut self,
        start: Option<usize>,
        now: Instant,
        request: &mut Request,
    ) {
        let session = &self.session;
        let sent = || session.items.range(..session.sent.items);
        let has_writes = sent().any(|item| item.needs_replicas(&session.rules));
        if !has_writes || !self.held.is_needed(now) {
            return;
        }
        let (mut requests, mut items) = (session.requests.iter(), sent());
        let (mut due, mut first_write) = (0, None);
        for reply in &session.due {
            let ExpectedReply::Request { frames, .. } = reply else {
                due += 1;
                continue;
            };
            let own = items.by_ref().take(requests.next().map_or(0, |queued| queued.items));
            if own.filter(|item| item.needs_replicas(&session.rules)).count() > 0 {
                first_write.get_or_insert(due..due + frames);
            }
            due += frames;
        }
        // Some frames of the first request may have come already.
        let left = |frames: usize| frames.saturating_sub(session.partial_frames);
        if let Some(frames) = first_write {
            self.held.begin(left(due), left(frames.start)..left(frames.end), start, now, request);
        }
    }
}
