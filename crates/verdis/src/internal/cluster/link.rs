//! One client's connections to the masters, and the order of their replies.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::task::JoinHandle;
use tokio::time::{Interval, interval};

use super::Nodes;
use super::lane::Lane;
use super::merge::{Page, merged};
use crate::connection::Address;
use crate::internal::{Conversation, Link, Setup};
use crate::resp::Reply;
use crate::session::UNSERVED;
use crate::stats::Counters;
use crate::topology::{Merge, Node, Routes};
use crate::verdict::{Cause, Error, Refusal, State};

/// How often a client that listens to all masters looks for one that it has missed.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Where the next replies come from. Lanes are named by their place.
pub(super) enum Due {
    Replies {
        lane: usize,
        count: usize,
    },
    /// To a WATCH, which `is_first` since the last EXEC or UNWATCH.
    Watch {
        lane: usize,
        is_first: bool,
    },
    Page {
        lane: usize,
        page: Page,
    },
    /// This stands for the lane's reply.
    Replaced {
        lane: usize,
        reply: Bytes,
    },
    /// One reply of each lane, of which these have come.
    Merged {
        lanes: Vec<usize>,
        merge: Merge,
        replies: Vec<Bytes>,
    },
}

impl Due {
    fn next_lane(&self) -> usize {
        match self {
            Self::Replies { lane, .. } | Self::Watch { lane, .. } | Self::Page { lane, .. } => {
                *lane
            }
            Self::Replaced { lane, .. } => *lane,
            Self::Merged { lanes, replies, .. } => lanes[replies.len()],
        }
    }
}

/// The new slot map that the next command waits for.
pub(super) enum Fetch {
    None,
    Running(JoinHandle<()>),
    Done,
}

/// A connection to a whole Cluster. If it fails, all its connections to the nodes end.
pub struct ClusterLink {
    pub(super) nodes: Arc<Nodes>,
    pub(super) routes: Arc<Routes>,
    /// The slots that a node has redirected since then.
    moved: HashMap<u16, Arc<Node>>,
    /// The node that the last redirect named. It takes the next commands that have ASKING, or no keys.
    pub(super) detour: Option<Arc<Node>>,
    pub(super) lanes: Vec<Lane>,
    pub(super) outgoing: Vec<u8>,
    pub(super) due: VecDeque<Due>,
    /// The lanes with the WATCH, and with the channels.
    pub(super) watcher: Option<usize>,
    pub(super) listener: Option<usize>,
    /// Set once the client wants keyspace events or invalidations from all masters.
    looks: Option<Interval>,
    cut_off_for: Duration,
    pub(super) is_resp3: bool,
    is_tracking: bool,
    /// A lane has closed that nothing depended on.
    has_lost_lane: bool,
    pub(super) fetch: Fetch,
    /// What `poll_exchange` must say next, without waiting for a node.
    news: Option<Result<(), Error>>,
}

impl ClusterLink {
    pub(in crate::internal) fn new(
        nodes: Arc<Nodes>,
        routes: Arc<Routes>,
        cut_off_for: Duration,
    ) -> Self {
        Self {
            nodes,
            routes,
            moved: HashMap::new(),
            detour: None,
            lanes: Vec::new(),
            outgoing: Vec::new(),
            due: VecDeque::new(),
            watcher: None,
            listener: None,
            looks: None,
            cut_off_for,
            is_resp3: false,
            is_tracking: false,
            has_lost_lane: false,
            fetch: Fetch::None,
            news: None,
        }
    }

    pub(super) fn lane_to(&mut self, node: &Arc<Node>) -> usize {
        self.lanes.iter().position(|lane| lane.node == *node).unwrap_or_else(|| {
            self.lanes.push(Lane::new(node.clone(), self.cut_off_for));
            self.lanes.len() - 1
        })
    }

    pub(super) fn owner(&self, slot: u16) -> &Arc<Node> {
        self.moved.get(&slot).unwrap_or_else(|| self.routes.owner(slot))
    }

    pub(super) fn home(&self) -> &Arc<Node> {
        self.owner(self.nodes.home_slot.load(Relaxed))
    }

    pub(super) fn listen_to_all(&mut self) {
        self.looks.get_or_insert_with(|| interval(LOOK_EVERY));
    }

    pub(super) fn listens_to_all(&self) -> bool {
        self.looks.is_some()
    }

    /// The node that the conversation's pop waits on.
    pub(in crate::internal) fn address_for(&self, conversation: &Conversation) -> Option<&Address> {
        self.owner(conversation.pinned_slot()?).address()
    }

    pub(in crate::internal) fn report_replicas(&self, counters: &Counters) {
        self.lanes.iter().for_each(|lane| counters.record(&lane.node, lane.held.take_events()));
    }

    /// Takes in new routes and redirects, while no reply is due.
    pub(in crate::internal) fn prepare(&mut self, conversation: &mut Conversation, now: Instant) {
        if !self.due.is_empty() {
            return;
        }
        let mut has_changed = std::mem::take(&mut self.has_lost_lane);
        if let Some(routes) = self.nodes.topology.known_routes()
            && !Arc::ptr_eq(&routes, &self.routes)
        {
            has_changed |= !self.moved.is_empty() || routes.digest() != self.routes.digest();
            self.moved.clear();
            self.routes = routes;
        }
        if let Some((refusal, slot)) = conversation.take_detour() {
            if let Refusal::Moved(address) | Refusal::Ask(address) = &refusal {
                let by = slot.map_or(self.home(), |slot| self.owner(slot));
                self.detour = self.nodes.topology.named(&self.routes, by, address);
            }
            if matches!(refusal, Refusal::Moved(_)) {
                self.moved.extend(slot.zip(self.detour.clone()));
                has_changed = true;
            }
            if matches!(refusal, Refusal::Moved(_) | Refusal::NotMaster) {
                self.nodes.refresh();
            }
        }
        if has_changed {
            conversation.nodes_changed(now);
        }
    }

    /// The buffer to append commands to.
    pub(in crate::internal) fn outgoing(&mut self) -> &mut Vec<u8> {
        &mut self.outgoing
    }

    /// Passes the commands in that buffer on to their nodes.
    pub(in crate::internal) fn flush(
        &mut self,
        conversation: &Conversation,
        setup: impl Fn() -> Setup,
        now: Instant,
    ) {
        self.is_resp3 = conversation.is_resp3();
        self.is_tracking = conversation.is_tracking();
        if !self.outgoing.is_empty() {
            self.route(conversation);
        }
        for lane in &mut self.lanes {
            match lane.flush(&self.nodes, &setup, now) {
                Ok(true) => _ = self.news.get_or_insert(Ok(())),
                Ok(false) => {}
                Err(error) => self.news = Some(Err(error)),
            }
        }
    }

    pub(in crate::internal) fn poll_exchange(
        &mut self,
        context: &mut Context<'_>,
        reads: bool,
    ) -> Poll<Result<(), Error>> {
        let mut has_moved = self.news.take().transpose()?.is_some();
        for place in 0..self.lanes.len() {
            let is_dispensable = self.is_dispensable(place);
            if let Poll::Ready(result) = self.lanes[place].poll(context, reads, self.is_resp3) {
                result.or_else(|error| self.close(place, is_dispensable, error))?;
                has_moved = true;
            }
        }
        if let Fetch::Running(task) = &mut self.fetch
            && task.poll_unpin(context).is_ready()
        {
            self.fetch = Fetch::Done;
            has_moved = true;
        }
        while self.looks.as_mut().is_some_and(|looks| looks.poll_tick(context).is_ready()) {
            if self.due.is_empty() && self.misses_master() {
                return Poll::Ready(Err(Error::new(Cause::Closed, "the Cluster has a new master")));
            }
        }
        if has_moved { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn misses_master(&self) -> bool {
        let listens = |lane: &&Lane| {
            lane.is_open() && (self.is_tracking || lane.subscriptions.has_channels())
        };
        let heard: Vec<_> = self.lanes.iter().filter(listens).map(|lane| &lane.node).collect();
        let is_missed =
            |master: &Arc<Node>| !heard.contains(&master) && !self.nodes.is_down(master);
        !heard.is_empty() && self.nodes.masters().iter().any(is_missed)
    }

    /// Whether the next connection to that node would do as well.
    fn is_dispensable(&self, place: usize) -> bool {
        let lane = &self.lanes[place];
        let has_state = self.is_tracking || lane.subscriptions.any() || self.watcher == Some(place);
        lane.is_open() && !lane.is_waiting() && !has_state
    }

    fn close(&mut self, place: usize, is_dispensable: bool, error: Error) -> Result<(), Error> {
        self.lanes[place].close();
        self.has_lost_lane = true;
        if !is_dispensable {
            self.nodes.refresh();
            return Err(error);
        }
        Ok(())
    }

    /// The next reply in the order of the commands, or a push.
    pub(in crate::internal) fn next_frame(&mut self) -> Result<Option<Bytes>, Error> {
        loop {
            if let Some(place) = self.lanes.iter().position(Lane::has_notice) {
                return Ok(self.lanes[place].next().map(|notice| self.recounted(place, notice)));
            }
            let Some(due) = self.due.front_mut() else { return Ok(None) };
            let Some(reply) = self.lanes[due.next_lane()].next() else { return Ok(None) };
            // By default, the whole Cluster stops for as long as one master is missing.
            let is_down = reply.starts_with(b"-CLUSTERDOWN The") && self.nodes.lacks_master();
            let reply = match is_down {
                true => format!("-{UNSERVED}: the Cluster is down for lack of a master\r\n").into(),
                false => reply,
            };
            match due {
                Due::Replies { count: count @ 2.., .. } => {
                    *count -= 1;
                    return Ok(Some(reply));
                }
                Due::Merged { lanes, replies, .. } if replies.len() + 1 < lanes.len() => {
                    replies.push(reply);
                }
                _ => return self.end_due(reply).map(Some),
            }
        }
    }

    fn end_due(&mut self, last: Bytes) -> Result<Bytes, Error> {
        let error = Reply::new(&last).as_error();
        match self.due.pop_front() {
            Some(Due::Watch { is_first: true, .. }) if error.is_some() => self.watcher = None,
            // Its node would redirect it for ever, and no other has the earlier WATCH.
            Some(Due::Watch { .. })
                if matches!(error.and_then(State::of), Some(State::Moved | State::Ask)) =>
            {
                return Err(Error::new(Cause::Closed, "the watched keys have moved"));
            }
            Some(Due::Replaced { reply, .. }) => return Ok(reply),
            Some(Due::Page { page, .. }) => return Ok(page.reply(last)),
            Some(Due::Merged { lanes, merge, mut replies }) => {
                replies.push(last);
                let is_error = |reply: &Bytes| reply.starts_with(b"-");
                for (&place, reply) in
                    lanes.iter().zip(&replies).filter(|_| merge == Merge::Setting)
                {
                    // Its next connection is set up like the others.
                    if is_error(reply) != is_error(&replies[0]) && self.lanes[place].is_open() {
                        let why = "the nodes disagree about a setting of the connection";
                        self.close(
                            place,
                            self.is_dispensable(place),
                            Error::new(Cause::Closed, why),
                        )?;
                    }
                }
                return Ok(merged(merge, &replies));
            }
            _ => {}
        }
        Ok(last)
    }

    /// Each node counts only its own shard channels.
    fn recounted(&mut self, place: usize, notice: Bytes) -> Bytes {
        let mut parts = Reply::new(&notice).elements();
        let kind = parts.next().and_then(Reply::as_bytes);
        let is_count = matches!(kind, Some(b"ssubscribe" | b"sunsubscribe"));
        let Some(count) = parts.nth(1).filter(|_| is_count) else { return notice };
        self.lanes[place].shard_channels = count.as_int().unwrap_or(0);
        let all = self.lanes.iter().map(|lane| lane.shard_channels).fold(0, i64::saturating_add);
        [&notice[..count.offset_in(&notice)], format!(":{all}\r\n").as_bytes()].concat().into()
    }

    /// A connection of its own to the node that the next reply must come from, or else to any master.
    #[must_use]
    pub fn dial(
        &self,
        setup: Setup,
        proof: Option<Duration>,
    ) -> BoxFuture<'static, Result<Link, Error>> {
        let node = self.due.front().map_or(self.home(), |due| &self.lanes[due.next_lane()].node);
        self.nodes.clone().connect(node.clone(), setup, proof).boxed()
    }

    pub(in crate::internal) fn hang_up(&mut self) {
        let waiting = self.lanes.iter_mut().filter(|lane| lane.is_waiting());
        waiting.filter_map(Lane::link).for_each(Link::hang_up);
    }

    pub(in crate::internal) fn shrink(&mut self) {
        self.outgoing.shrink_to_fit();
        self.due.shrink_to_fit();
        self.lanes.iter_mut().for_each(Lane::shrink);
    }
}
