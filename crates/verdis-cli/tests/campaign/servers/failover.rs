//! Failovers, each with a record of the writes that it loses.
//!
//! The replicas' links are severed first, and their contents read before one can be promoted.
//! So whichever of them wins, it is known what it had.

use std::collections::HashMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::{Server, cmd};
use verdis::redis::Value;

use super::contents::Contents;
use super::network::Link;
use super::{NEVER_DOWN, Node, Servers, Shard, Topology, insist, poll};

/// A client has this long to follow a Sentinel's switch.
const GRACE: Duration = Duration::from_secs(1);
/// An old master counts as left once it has had no write for this long.
const QUIET: Duration = Duration::from_millis(500);
/// Leaves a loaded machine some time beyond the grace. After 8 s, Sentinel would step in itself.
const LAST_CALL: Duration = Duration::from_secs(6);

/// What happens to the old master.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Killed,
    /// It wakes once it has been replaced, and runs what it was sent meanwhile.
    Frozen,
    /// Only clients reach it.
    CutOff,
    /// It loses only its replicas.
    Alive,
}

pub(crate) struct Failover {
    /// Names the master.
    pub(crate) tag: usize,
    pub(crate) fate: Fate,
    /// Otherwise the campaign orders the promotion, after `outage`.
    pub(crate) is_elected: bool,
    pub(crate) outage: Duration,
    /// Which replica lags beforehand, how, and for how long.
    pub(crate) laggard: usize,
    pub(crate) link: Link,
    pub(crate) lag: Duration,
    /// The laggard wins, even if another replica has more.
    pub(crate) favours_laggard: bool,
    /// The Sentinel that leads it.
    pub(crate) leader: usize,
}

impl Servers {
    /// Replaces a master, which comes back as a replica. Where that still takes writes behind
    /// Sentinel, `switched` is called once all Sentinels name the new one.
    /// Returns whether the clients left the old master by themselves.
    pub(crate) fn fail_over(&mut self, plan: &Failover, switched: impl FnOnce()) -> bool {
        let shard = self.owners[plan.tag];
        let Shard { master: old, replicas } = self.shards[shard].clone();
        replicas.iter().for_each(|&node| _ = self.nodes[node].take_missed());
        self.replica_of(plan.tag, plan.laggard).set_link(plan.link);
        sleep(plan.lag);
        replicas.iter().for_each(|&node| self.nodes[node].set_link(Link::Severed));
        let last_contents = self.strike_master(old, plan.fate);
        let mut snapshots = HashMap::new();
        for &replica in &replicas {
            let node = &self.nodes[replica];
            poll("a replica has lost its master", || {
                node.replication("master_link_status") != "up"
            });
            snapshots.insert(replica, self.contents(replica));
        }
        self.open_election(plan);
        let new = self.wait_for_successor(plan);
        self.close_election(&replicas);
        let others: Vec<_> = replicas.into_iter().filter(|&node| node != new).collect();
        others.iter().for_each(|&node| self.nodes[node].set_link(Link::SOUND));
        self.shards[shard] = Shard { master: new, replicas: [&others[..], &[old]].concat() };

        let is_left = self.outlive(old, plan.fate, switched);
        let last_contents = last_contents.unwrap_or_else(|| self.last_contents(old));
        self.losses.add(last_contents, &snapshots[&new], &self.nodes[new].take_missed());
        self.rejoin(shard, old, plan.fate);
        is_left
    }

    /// Returns its contents, if they cannot be read later.
    fn strike_master(&mut self, old: usize, fate: Fate) -> Option<Contents> {
        // So it keeps its data as a replica too, until that has been read.
        self.nodes[old].set_link(Link::Severed);
        match fate {
            Fate::Killed => {
                let contents = self.last_contents(old);
                self.nodes[old].server.kill();
                return Some(contents);
            }
            Fate::Frozen => self.nodes[old].server.signal("STOP"),
            Fate::CutOff => self.nodes[old].set_cut_off(true),
            Fate::Alive => {}
        }
        None
    }

    fn last_contents(&self, old: usize) -> Contents {
        let node = &self.nodes[old];
        node.shut_out_clients();
        node.server.run("CONFIG SET cluster-allow-reads-when-down yes");
        let contents = self.contents(old);
        node.server.run("CONFIG SET cluster-allow-reads-when-down no");
        contents
    }

    /// Elections are possible only from here to `close_election`, so that a slow machine causes none.
    fn open_election(&self, plan: &Failover) {
        for number in 0..self.replicas {
            let is_favoured = plan.favours_laggard && number == plan.laggard;
            let replica = &self.replica_of(plan.tag, number).server;
            replica.run(&format!("CONFIG SET replica-priority {}", 100 - u8::from(is_favoured)));
            if plan.is_elected && (is_favoured || !plan.favours_laggard) {
                replica.run("CONFIG SET cluster-replica-no-failover no");
            }
        }
        // All vote, but only one can reach its quorum and stand. A split vote would take seconds.
        for (number, sentinel) in self.sentinels.iter().enumerate().filter(|_| plan.is_elected) {
            let quorum = if number == plan.leader { 2 } else { 4 };
            sentinel
                .run(&format!("SENTINEL SET main quorum {quorum} down-after-milliseconds 1000"));
        }
    }

    fn close_election(&self, replicas: &[usize]) {
        for sentinel in &self.sentinels {
            sentinel
                .run(&format!("SENTINEL SET main quorum 2 down-after-milliseconds {NEVER_DOWN}"));
        }
        for &replica in replicas {
            self.nodes[replica].server.run("CONFIG SET cluster-replica-no-failover yes");
        }
    }

    fn wait_for_successor(&self, plan: &Failover) -> usize {
        if !plan.is_elected && plan.fate == Fate::Killed {
            sleep(plan.outage);
        }
        if !plan.is_elected && self.topology == Topology::Cluster {
            self.replica_of(plan.tag, plan.laggard).server.run("CLUSTER FAILOVER TAKEOVER");
        }
        let mut replicas = self.shards[self.owners[plan.tag]].replicas.iter().copied().cycle();
        let mut candidate = 0;
        poll("a replica has been promoted", || {
            candidate = replicas.next().unwrap();
            let Some(leader) = self.sentinels.get(plan.leader) else {
                return self.nodes[candidate].replication("role") == "master";
            };
            // A Sentinel refuses or abandons a failover while its link to the replica is down.
            let master: HashMap<String, String> = insist(leader, "SENTINEL MASTER main");
            let is_idle = !master["flags"].contains("failover_in_progress")
                && master["port"] == self.master_of(plan.tag).relay.port.to_string();
            if is_idle && !plan.is_elected {
                _ = leader.try_query::<()>(&cmd("SENTINEL FAILOVER main"));
            }
            named_master(leader) == self.nodes[candidate].relay.port
        });
        candidate
    }

    /// Lets an old master take writes beside the new one. Returns whether its clients left it.
    fn outlive(&self, old: usize, fate: Fate, switched: impl FnOnce()) -> bool {
        if self.topology == Topology::Sentinel {
            self.wait_for_agreement();
        }
        if fate == Fate::Frozen {
            self.nodes[old].server.signal("CONT");
        }
        match (fate, self.topology) {
            (Fate::Killed, _) => true,
            (_, Topology::Sentinel) => {
                switched();
                falls_quiet(&self.nodes[old])
            }
            _ => {
                sleep(QUIET);
                true
            }
        }
    }

    fn rejoin(&mut self, shard: usize, old: usize, fate: Fate) {
        if fate == Fate::Killed {
            self.nodes[old].server.restart();
        }
        let Shard { master, replicas } = &self.shards[shard];
        if self.topology == Topology::Sentinel {
            replicas.iter().for_each(|&node| self.nodes[node].follow(&self.nodes[*master]));
        }
        self.nodes[old].set_cut_off(false);
        poll("the old master is a replica", || self.nodes[old].replication("role") == "slave");
        [old, *master].iter().for_each(|&node| self.nodes[node].set_link(Link::SOUND));
        self.nodes[old].admit_clients();
    }

    /// Waits until the master of `tag` has all its replicas, and everybody knows.
    pub(crate) fn wait_until_whole(&self, tag: usize) {
        self.wait_for_agreement();
        for number in 0..self.replicas {
            self.replica_of(tag, number).catch_up_with(self.master_of(tag));
        }
        // A Sentinel that last saw a replica as a master would undo its promotion at once.
        for sentinel in &self.sentinels {
            poll("a Sentinel sees the replicas and the other Sentinels", || {
                let master: HashMap<String, String> = insist(sentinel, "SENTINEL MASTER main");
                let replicas: Vec<HashMap<String, String>> =
                    insist(sentinel, "SENTINEL REPLICAS main");
                let ready = replicas.iter().filter(|replica| {
                    replica["role-reported"] == "slave" && replica["master-host"] != "?"
                });
                ready.count() == self.replicas
                    && master["num-other-sentinels"] == "2"
                    && !master["flags"].contains("failover_in_progress")
            });
        }
    }

    /// Waits until every Sentinel, or every node of the Cluster, names the right masters.
    fn wait_for_agreement(&self) {
        if self.topology == Topology::Cluster {
            return self.wait_for_slot_owners();
        }
        for sentinel in &self.sentinels {
            let port = self.master_of(0).relay.port;
            poll("a Sentinel names the master", || named_master(sentinel) == port);
        }
    }
}

fn named_master(sentinel: &Server) -> u16 {
    insist::<(Value, u16)>(sentinel, "SENTINEL GET-MASTER-ADDR-BY-NAME main").1
}

fn falls_quiet(node: &Node) -> bool {
    let switched = Instant::now();
    sleep(GRACE);
    while switched.elapsed() < LAST_CALL {
        let writes = node.server.info("rdb_changes_since_last_save");
        sleep(QUIET);
        if node.server.info("rdb_changes_since_last_save") == writes {
            return true;
        }
    }
    false
}
