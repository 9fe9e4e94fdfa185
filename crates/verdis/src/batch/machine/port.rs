//! What the machine asks of the world, and what the world tells it.

use std::sync::Arc;
use std::time::Instant;

use crate::connection::Segment;
use crate::receipt::Baseline;
use crate::topology::KeyMap;
use crate::verdict::{Error, Refusal};

/// Which node owns which slot, at one moment. Outside a Cluster every key counts as slot 0.
pub(crate) trait SlotMap: Clone + PartialEq {
    type Node: Clone + PartialEq;

    fn owner(&self, slot: u16) -> &Self::Node;
    /// The node that `by` means by `address` in a redirect.
    fn named(&self, by: &Self::Node, address: &str) -> Option<Self::Node>;
    fn is_cluster(&self) -> bool;
    /// Whether a replica can take a master's place.
    fn fails_over(&self) -> bool;
    /// Whether a write that a replica has just refused could reach a master on another try.
    fn may_find_master(&self) -> bool;
}

/// Something to do at once. A number names a channel: the machine's way to one node.
pub(crate) enum Action {
    /// Its [`Delivery`](crate::connection::Delivery) must come back in the order of sending.
    Send(usize, Segment),
    /// Hand these operations of this batch to the client's session. Their results must come back in order.
    Submit {
        batch: u64,
        ops: std::ops::Range<usize>,
        database: i64,
    },
    /// The node refused something, which may mean that the slot map is out of date.
    ApplyRefusal(usize, Refusal),
    /// A node could not be reached, so the slot map may be out of date.
    DistrustMap,
    /// The connection did something irregular, and must get no new users.
    Retire(usize),
    /// The server's clock or eviction count has moved since it was read.
    ForgetServerState(usize),
    NoteScript {
        channel: usize,
        is_loaded: bool,
    },
    /// Nothing is in flight, and the channels' numbers are free again.
    CloseChannels,
}

/// What the machine waits for before it can go on. Asking again gives the same answer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Need<N> {
    /// The slot map, and the keys of the batch with this number. See [`Machine::surveyed`](super::Machine::surveyed).
    Survey(u64),
    /// The keys of this batch, to decide what may be resent. See [`Machine::keys_found`](super::Machine::keys_found).
    Keys(u64),
    /// See [`Machine::connected`](super::Machine::connected).
    Connection(Wanted<N>),
    /// The delivery of the oldest segment in flight.
    Delivery,
    /// The results of the oldest operations that are with the session.
    Results,
    Time(Instant),
    /// A new slot map, once this moment has come. See [`Machine::start_round`](super::Machine::start_round).
    Round(Instant),
    /// Nothing: every batch has its report.
    Nothing,
}

/// What all the channels' connections are like. It changes only while nothing is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConnectionKind {
    pub(crate) database: i64,
    /// Blocking commands and waits must not stall other tasks.
    pub(crate) is_leased: bool,
}

/// A connection that a channel needs, and what must be known of it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wanted<N> {
    pub(crate) channel: usize,
    pub(crate) node: N,
    pub(crate) kind: ConnectionKind,
    /// A closed connection is replaced between batches, and never inside one.
    pub(crate) may_replace: bool,
    pub(crate) multi: bool,
    pub(crate) script_terms: bool,
    /// The batch's only ids are private ones, whose receipts need not last.
    pub(crate) are_ids_private: bool,
    /// The batch has ids that a later call may use again.
    pub(crate) has_user_ids: bool,
}

/// What is known of a channel's connection.
#[derive(Clone, Default)]
pub(crate) struct Connected {
    /// Whether it may use MULTI, if that was asked.
    pub(crate) multi: Option<Result<(), Error>>,
    pub(crate) script_terms: Option<ScriptTerms>,
    pub(crate) is_script_loaded: bool,
}

/// What a call of the receipt script must say about its server.
#[derive(Clone)]
pub(crate) struct ScriptTerms {
    pub(crate) baseline: Arc<Baseline>,
    /// The baseline holds the server's time, so it is good for first copies only until then.
    pub(crate) expires: Instant,
    pub(crate) receipts_last: std::time::Duration,
    pub(crate) has_all_keys: bool,
    pub(crate) min_replicas: Option<u32>,
}

/// The answer to [`Need::Survey`].
pub(crate) struct Survey<M> {
    pub(crate) map: M,
    pub(crate) keys: Option<KeyMap>,
}
