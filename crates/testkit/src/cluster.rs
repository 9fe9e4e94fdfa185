//! A Cluster of three masters, with or without a replica each.

use std::collections::BTreeSet;

use redis::FromRedisValue;

use crate::{Server, cmd, wait_until};

const RANGES: [(u16, u16); 3] = [(0, 5460), (5461, 10_922), (10_923, 16_383)];

/// A running Cluster.
pub struct Cluster {
    /// The three first masters, then their replicas in the same order.
    pub nodes: Vec<Server>,
}

impl Cluster {
    /// The configuration that every node needs.
    pub const LINES: &[&str] = &["cluster-enabled yes", "cluster-require-full-coverage no"];

    /// Three masters that never fail over.
    #[must_use]
    pub fn start() -> Self {
        Self::with(false, &["cluster-node-timeout 60000"])
    }

    /// Three masters with a replica each, which take over after about two seconds.
    #[must_use]
    pub fn with_replicas() -> Self {
        Self::with(true, &["cluster-node-timeout 2000", "cluster-replica-validity-factor 0"])
    }

    /// A Cluster whose nodes have these extra lines of configuration.
    #[must_use]
    pub fn with(replicas: bool, lines: &[&str]) -> Self {
        let lines = [Self::LINES, lines].concat();
        let nodes = (0..if replicas { 6 } else { 3 }).map(|_| Server::with(&lines)).collect();
        Self::join(nodes, lines.contains(&"tls-cluster yes"))
    }

    /// A Cluster of three or six new servers, each started with [`Cluster::LINES`].
    #[must_use]
    pub fn of(nodes: Vec<Server>) -> Self {
        Self::join(nodes, false)
    }

    fn join(nodes: Vec<Server>, is_tls: bool) -> Self {
        for (epoch, (node, (first, last))) in (1..).zip(nodes.iter().zip(RANGES)) {
            node.try_query::<()>(cmd("CLUSTER ADDSLOTS").arg((first..=last).collect::<Vec<_>>()))
                .unwrap();
            node.run(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}"));
        }
        for (index, node) in nodes.iter().enumerate() {
            for other in &nodes[..index] {
                let port = if is_tls { other.tls_port } else { other.port() };
                node.run(&format!("CLUSTER MEET 127.0.0.1 {port}"));
            }
        }
        for (master, replica) in nodes.iter().zip(&nodes[3..]) {
            let follow = cmd(&format!("CLUSTER REPLICATE {}", id(master)));
            wait_until("the replica knows its master", || replica.try_query::<()>(&follow).is_ok());
        }
        nodes
            .iter()
            .zip(&nodes[3..])
            .for_each(|(master, replica)| master.wait_for_replica(replica));
        for node in &nodes {
            wait_until("the cluster agrees", || {
                let (info, members): (String, String) =
                    (node.query("CLUSTER INFO"), node.query("CLUSTER NODES"));
                info.contains("cluster_state:ok")
                    && info.contains("cluster_slots_ok:16384")
                    && members.matches("slave").count() == nodes.len() - 3
            });
        }
        Self { nodes }
    }

    /// The URL of the first node.
    #[must_use]
    pub fn url(&self) -> String {
        self.nodes[0].url()
    }

    /// The slot of `key`.
    #[must_use]
    pub fn slot(&self, key: &str) -> u16 {
        self.nodes
            .iter()
            .find_map(|node| node.try_query(cmd("CLUSTER KEYSLOT").arg(key)).ok())
            .unwrap()
    }

    /// The index of the master that owned `key` at the start.
    #[must_use]
    pub fn first_owner(&self, key: &str) -> usize {
        let slot = self.slot(key);
        RANGES.iter().position(|(_, last)| slot <= *last).unwrap()
    }

    /// Runs a command on whichever node takes it.
    pub fn query<T: FromRedisValue>(&self, line: &str) -> T {
        let mut answer = None;
        wait_until(&format!("a node takes {line}"), || {
            answer = self.nodes.iter().find_map(|node| node.try_query(&cmd(line)).ok());
            answer.is_some()
        });
        answer.unwrap()
    }

    /// Marks `slot` as moving between two nodes. No key moves yet.
    pub fn begin_migration(&self, slot: u16, from: usize, to: usize) {
        // A new owner that has missed the old one's epoch does not outbid it, and loses the slot.
        wait_until("the masters agree on their epochs", || {
            let views: Vec<_> = self.nodes[..3].iter().map(master_epochs).collect();
            views.iter().all(|view| *view == views[0] && view.len() == 3)
        });
        self.nodes[to].run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(&self.nodes[from])));
        self.nodes[from].run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(&self.nodes[to])));
    }

    /// Moves some keys of a migrating slot.
    pub fn move_keys(&self, keys: &[impl redis::ToRedisArgs], from: usize, to: usize) {
        let mut migrate = cmd(&format!("MIGRATE 127.0.0.1 {}", self.nodes[to].port()));
        self.nodes[from]
            .try_query::<()>(migrate.arg("").arg(0).arg(10_000).arg("KEYS").arg(keys))
            .unwrap();
    }

    /// Moves the rest of a migrating slot, and hands it over.
    pub fn finish_migration(&self, slot: u16, from: usize, to: usize) {
        loop {
            let keys: Vec<Vec<u8>> =
                self.nodes[from].query(&format!("CLUSTER GETKEYSINSLOT {slot} 2"));
            if keys.is_empty() {
                break;
            }
            self.move_keys(&keys, from, to);
        }
        let assign = format!("CLUSTER SETSLOT {slot} NODE {}", id(&self.nodes[to]));
        [to, from, 3 - to - from].iter().for_each(|&node| self.nodes[node].run(&assign));
    }

    /// Moves a whole slot between two of the first masters, key by key.
    pub fn migrate(&self, slot: u16, from: usize, to: usize) {
        self.begin_migration(slot, from, to);
        self.finish_migration(slot, from, to);
    }
}

fn id(node: &Server) -> String {
    node.query("CLUSTER MYID")
}

fn master_epochs(node: &Server) -> BTreeSet<String> {
    let members: String = node.query("CLUSTER NODES");
    let masters = members.lines().filter(|line| line.contains("master"));
    masters.map(|line| line.split(' ').nth(6).unwrap().to_owned()).collect()
}
