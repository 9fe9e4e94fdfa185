//! Notices that a node's connections have led to different masters.
//!
//! A new master may lack writes that the old one confirmed, and its WAIT would count replicas all
//! the same. So each connection asks who its server is, without waiting for the answer.

use std::sync::Arc;

use futures_util::FutureExt;

use crate::connection::{Address, Connection, Fate, Greeting, Pending, Request, info_field};
use crate::verdict::State;

/// The server that a connection led to.
#[derive(Clone, Debug)]
struct Master {
    address: Address,
    /// `None` if it would not tell.
    identity: Option<ServerIdentity>,
}

#[derive(Clone, Debug)]
struct ServerIdentity {
    run_id: String,
    replication_id: String,
    was_promoted: bool,
}

impl ServerIdentity {
    fn parse(info: &str) -> Option<Self> {
        let field = |name| info_field(info, name);
        Some(Self {
            run_id: field("run_id")?.to_owned(),
            replication_id: field("master_replid").unwrap_or_default().to_owned(),
            was_promoted: field("master_replid2").is_some_and(|id| id.contains(|c| c != '0')),
        })
    }

    /// A process that has been a replica in between has dropped what its master lacked. The
    /// replication id also changes when the first replica joins, but that is no promotion.
    fn continues(&self, earlier: &Self) -> bool {
        self.run_id == earlier.run_id
            && (self.replication_id == earlier.replication_id || !self.was_promoted)
    }
}

#[derive(Default)]
pub(super) struct MasterChange {
    /// A client that only replays or consumes has no WAIT to judge, and may lack the right to INFO.
    is_started: bool,
    /// In the order in which the connections were opened.
    asked: Vec<(Address, Pending, Fate)>,
    latest: Option<Master>,
    /// Connections to servers that would not tell. The loss of one counts as a change.
    anonymous: Vec<Fate>,
    is_info_denied: bool,
    has_changed: bool,
}

impl MasterChange {
    pub(super) fn start(&mut self, open: &[Arc<Connection>]) {
        self.is_started = true;
        // One that has ended by now has confirmed nothing.
        for connection in open.iter().filter(|open| open.fate().ending().is_none()) {
            self.ask(connection);
        }
    }

    pub(super) fn ask(&mut self, connection: &Connection) {
        // A Cluster takes no WAIT, and a replica confirms no write.
        let Greeting { is_cluster, is_replica, is_sentinel, .. } = connection.greeting;
        if !self.is_started || is_cluster || is_replica || is_sentinel {
            return;
        }
        self.read_answers();
        let (address, fate) = (connection.address.clone(), connection.fate());
        // A proxy that does not tell its version may hang up at INFO.
        if self.is_info_denied || connection.greeting.version == [0; 3] {
            self.note(Master { address, identity: None }, fate);
        } else {
            self.asked.push((address, connection.send(Request::of(["INFO"])), fate));
        }
    }

    /// The server has answered as a replica.
    pub(super) fn demoted(&mut self) {
        self.read_answers();
        self.has_changed |= !self.anonymous.is_empty();
    }

    /// Whether the master has changed since this was last asked.
    pub(super) fn take(&mut self) -> bool {
        self.read_answers();
        std::mem::take(&mut self.has_changed)
    }

    fn read_answers(&mut self) {
        for (address, mut pending, fate) in std::mem::take(&mut self.asked) {
            let Some(delivery) = (&mut pending).now_or_never() else {
                self.asked.push((address, pending, fate));
                continue;
            };
            // A connection that has not answered this has confirmed nothing either.
            let Some(reply) = delivery.replies().next() else { continue };
            self.is_info_denied =
                reply.as_error().is_some_and(|line| State::of(line) != Some(State::Busy));
            let info = String::from_utf8_lossy(reply.as_bytes().unwrap_or_default());
            self.note(Master { address, identity: ServerIdentity::parse(&info) }, fate);
        }
        self.anonymous.retain(|fate| {
            let ending = fate.ending();
            self.has_changed |= ending.is_some_and(|cause| cause.is_transient());
            ending.is_none()
        });
    }

    fn note(&mut self, mut master: Master, fate: Fate) {
        if master.identity.is_none() {
            self.anonymous.push(fate);
        }
        if let Some(latest) = self.latest.take() {
            self.has_changed |= match (&master.identity, &latest.identity) {
                (Some(identity), Some(earlier)) => !identity.continues(earlier),
                _ => master.address != latest.address,
            };
            master.identity = master.identity.or(latest.identity);
        }
        self.latest = Some(master);
    }
}
