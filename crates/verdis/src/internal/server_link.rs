//! A conversation's connection, to one server or to a whole Cluster.

use std::future::poll_fn;
use std::time::Instant;

use bytes::Bytes;

use super::{ClusterLink, Conversation, Link, Setup, Witness};
use crate::Error;

/// Each turn of its driver is [`prepare`](Self::prepare), the conversation's output,
/// [`flush`](Self::flush), [`exchange`](Self::exchange), and the frames that have come.
pub enum ServerLink {
    /// To one address.
    One(Box<Link>),
    /// To the masters of a Cluster.
    Cluster(Box<ClusterLink>),
}

impl ServerLink {
    /// Lets a Cluster's connections follow redirects and new routes.
    pub fn prepare(&mut self, conversation: &mut Conversation, now: Instant) {
        if let Self::Cluster(link) = self {
            link.prepare(conversation, now);
        }
    }

    /// Counts and logs that a Cluster's master goes on without a replica. Call it after each exchange.
    /// On one server, the conversation reports that among its events.
    pub fn report_replicas(&self, counters: &crate::stats::Counters) {
        if let Self::Cluster(link) = self {
            link.report_replicas(counters);
        }
    }

    /// As [`Link::outgoing`].
    pub fn outgoing(&mut self, now: Instant) -> Option<&mut Vec<u8>> {
        match self {
            Self::One(link) => link.outgoing(now),
            Self::Cluster(link) => Some(link.outgoing()),
        }
    }

    /// Passes the new commands on to a Cluster's nodes.
    pub fn flush(&mut self, conversation: &Conversation, setup: impl Fn() -> Setup, now: Instant) {
        if let Self::Cluster(link) = self {
            link.flush(conversation, setup, now);
        }
    }

    /// Waits until some bytes have been written or, if it `reads`, have arrived. Dropping the future
    /// loses nothing.
    ///
    /// # Errors
    /// If the connection has ended, or the server is no longer the master.
    pub async fn exchange(&mut self, reads: bool) -> Result<(), Error> {
        poll_fn(|context| match self {
            Self::One(link) => link.poll_exchange(context, reads),
            Self::Cluster(link) => link.poll_exchange(context, reads),
        })
        .await
    }

    /// The next whole frame that has arrived.
    ///
    /// # Errors
    /// If the connection is of no more use.
    pub fn next_frame(&mut self) -> Result<Option<Bytes>, Error> {
        match self {
            Self::One(link) => link.next_frame(),
            Self::Cluster(link) => link.next_frame(),
        }
    }

    /// Whether the conversation must go on with another connection, after a refusal by this server.
    #[must_use]
    pub fn is_refused(&self, conversation: &Conversation) -> bool {
        matches!(self, Self::One(_)) && conversation.wanted_elsewhere().is_some()
    }

    /// Behind Sentinel, it tells whether the server is cut off.
    #[must_use]
    pub fn witness(&self) -> Option<Witness> {
        match self {
            Self::One(link) => link.witness.clone(),
            Self::Cluster(_) => None,
        }
    }

    /// Gives back the memory of empty buffers.
    pub fn shrink(&mut self) {
        match self {
            Self::One(link) => link.shrink(),
            Self::Cluster(link) => link.shrink(),
        }
    }

    /// As [`Link::hang_up`].
    pub fn hang_up(&mut self) {
        match self {
            Self::One(link) => link.hang_up(),
            Self::Cluster(link) => link.hang_up(),
        }
    }
}
