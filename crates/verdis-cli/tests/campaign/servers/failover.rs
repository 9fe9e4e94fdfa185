//! Crashes and failovers, each with a record of the writes that it loses.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use memchr::memmem::rfind;
use testkit::cmd;

use super::relay::Replication;
use super::{LOG_FILE, Node, Servers, Topology, insist, poll};

/// A client has this long to follow a Sentinel's switch.
const GRACE: Duration = Duration::from_secs(1);
/// An old master counts as left once it has had no write for this long.
const QUIET: Duration = Duration::from_millis(500);
/// Leaves a loaded machine some time beyond the grace. After 8 s, Sentinel would step in itself.
const LAST_CALL: Duration = Duration::from_secs(6);

impl Servers {
    /// Kills the lone server. It comes back with every write that it answered.
    pub(crate) fn restart(&mut self) {
        restart_with_log_of(&mut self.nodes[0], usize::MAX);
    }

    /// Kills the lone server, and brings it back without the writes made during `lag`.
    pub(crate) fn restart_from_older_log(&mut self, lag: impl FnOnce()) {
        let length = fs::metadata(log_file(&self.nodes[0])).unwrap().len();
        lag();
        self.nodes[0].shut_out_clients();
        let newer = self.contents(0);
        restart_with_log_of(&mut self.nodes[0], length as usize);
        self.lost.extend(newer.lost_to(&self.contents(0)));
        self.nodes[0].admit_clients();
    }

    /// Kills the master of `tag`, and after `outage` promotes its replica, which lacks the writes
    /// made during `lag`. The old master comes back as a replica.
    pub(crate) fn kill_master(&mut self, tag: usize, lag: impl FnOnce(), outage: Duration) {
        let shard = self.owners[tag];
        let (old, new) = self.freeze_replica(shard);
        lag();
        self.nodes[old].shut_out_clients();
        self.break_replication(old, new);
        self.lost.extend(self.contents(old).lost_to(&self.contents(new)));
        self.nodes[old].server.kill();
        sleep(outage);
        self.promote(shard);
        self.nodes[old].server.restart();
        if self.topology == Topology::Sentinel {
            self.nodes[old].follow(&self.nodes[new]);
        }
        self.rejoin(old, new);
    }

    /// `SENTINEL FAILOVER`, while the old master lives and takes writes. `switched` is called once
    /// all Sentinels name the new one. Returns whether the clients left the old master by themselves.
    pub(crate) fn switch_master(&mut self, lag: impl FnOnce(), switched: impl FnOnce()) -> bool {
        let (old, new) = self.freeze_replica(0);
        lag();
        self.break_replication(old, new);
        let promoted = self.contents(new);
        self.promote(0);
        switched();
        let is_left = falls_quiet(&self.nodes[old]);
        self.nodes[old].follow(&self.nodes[new]);
        self.nodes[old].shut_out_clients();
        self.lost.extend(self.contents(old).lost_to(&promoted));
        self.rejoin(old, new);
        is_left
    }

    /// Returns the shard's master and replica.
    fn freeze_replica(&self, shard: usize) -> (usize, usize) {
        let (master, replica) = (self.shards[shard].master, self.shards[shard].replica.unwrap());
        self.wait_for_agreement();
        self.wait_until_sentinels_see_a_replica();
        self.nodes[replica].catch_up_with(&self.nodes[master]);
        self.nodes[master].relay.replication.send_replace(Replication::Frozen);
        (master, replica)
    }

    /// In both directions, so that the old master keeps its data until that has been read.
    fn break_replication(&self, master: usize, replica: usize) {
        for node in [master, replica] {
            self.nodes[node].relay.replication.send_replace(Replication::Refused);
        }
        poll("the replica has lost its master", || {
            self.nodes[replica].replication("master_link_status") == "down"
        });
    }

    fn promote(&mut self, shard: usize) {
        let shard = &mut self.shards[shard];
        let new = shard.replica.replace(shard.master).unwrap();
        shard.master = new;
        if self.topology == Topology::Cluster {
            self.nodes[new].server.run("CLUSTER FAILOVER TAKEOVER");
            return;
        }
        // A Sentinel refuses or abandons a failover while its link to the replica is down.
        let (leader, port) = (&self.sentinels[0], self.nodes[new].relay.port.to_string());
        poll("a Sentinel has promoted the replica", || {
            let master: HashMap<String, String> = insist(leader, "SENTINEL MASTER main");
            if master["port"] != port && !master["flags"].contains("failover_in_progress") {
                _ = leader.try_query::<()>(&cmd("SENTINEL FAILOVER main"));
            }
            master["port"] == port
        });
        self.wait_for_agreement();
    }

    fn rejoin(&self, old: usize, new: usize) {
        poll("the old master is a replica", || self.nodes[old].replication("role") == "slave");
        for node in [old, new] {
            self.nodes[node].relay.replication.send_replace(Replication::Flowing);
        }
        self.nodes[old].admit_clients();
    }

    /// Waits until every Sentinel, or every node of the Cluster, names the right masters.
    pub(super) fn wait_for_agreement(&self) {
        if self.topology == Topology::Cluster {
            return self.wait_for_slot_owners();
        }
        for sentinel in &self.sentinels {
            poll("a Sentinel names the master", || {
                let (_, port): (String, u16) =
                    insist(sentinel, "SENTINEL GET-MASTER-ADDR-BY-NAME main");
                port == self.master_of(0).relay.port
            });
        }
    }

    /// A Sentinel that last saw the replica as a master would undo its promotion at once.
    fn wait_until_sentinels_see_a_replica(&self) {
        for sentinel in &self.sentinels {
            poll("a Sentinel sees the replica as one", || {
                let replicas: Vec<HashMap<String, String>> =
                    insist(sentinel, "SENTINEL REPLICAS main");
                replicas.iter().any(|replica| {
                    replica["role-reported"] == "slave" && replica["master-host"] != "?"
                })
            });
        }
    }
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

/// Keeps at most `length` bytes of the log, and no part of an unfinished MULTI block. A server
/// that left such a part in its log would run it at its next start.
fn restart_with_log_of(node: &mut Node, length: usize) {
    node.server.kill();
    let bytes = fs::read(log_file(node)).unwrap();
    let kept = &bytes[..length.min(bytes.len())];
    let open = rfind(kept, b"*1\r\n$5\r\nMULTI\r\n");
    let end = open.filter(|_| open > rfind(kept, b"*1\r\n$4\r\nEXEC\r\n")).unwrap_or(kept.len());
    File::options().write(true).open(log_file(node)).unwrap().set_len(end as u64).unwrap();
    node.server.restart();
}

/// From Redis 7.0 on, the log is one of several files in a folder.
fn log_file(node: &Node) -> PathBuf {
    let part = node.server.folder().join(format!("appendonlydir/{LOG_FILE}.1.incr.aof"));
    if part.exists() { part } else { node.server.folder().join(LOG_FILE) }
}
