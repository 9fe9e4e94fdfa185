//! The servers of one epoch, each behind a relay, and what is done to them.
//!
//! No node fails over by its own decision. The campaign orders each failover, and so can read exactly
//! which writes it loses.

mod contents;
mod failover;
mod relay;
mod reshard;
pub(crate) mod wire;

use std::sync::Arc;

use testkit::{Cluster, Server, cmd, wait_until};
use tokio::runtime::Handle;
use verdis::redis::{FromRedisValue, Value};
use verdis::{Client, ClientBuilder, Sentinel};

use self::relay::Relay;
use self::wire::Wire;
use crate::history::{Run, Truth};
use crate::layout::{self, COUNTERS, ENTRIES, STREAM, TAGS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topology {
    Standalone,
    Sentinel,
    Cluster,
}

/// The memory limit of servers that may evict. It is never reached until a fault lowers it.
pub(crate) const ROOMY: &str = "8gb";
const LOG_FILE: &str = "writes.aof";

pub(crate) struct Node {
    pub(crate) server: Server,
    relay: Arc<Relay>,
}

/// Indexes of nodes.
#[derive(Clone, Copy)]
struct Shard {
    master: usize,
    replica: Option<usize>,
}

pub(crate) struct Servers {
    topology: Topology,
    nodes: Vec<Node>,
    shards: Vec<Shard>,
    /// For each hash tag, the shard that has its slot.
    owners: [usize; TAGS],
    sentinels: Vec<Server>,
    /// Writes that ran, and went with a failover.
    lost: Vec<Run>,
}

/// How clients find the servers.
pub(crate) struct Addresses {
    pub(crate) topology: Topology,
    /// The Sentinels' ports, or else those of the relays.
    pub(crate) ports: Vec<u16>,
}

impl Addresses {
    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.ports[0])
    }

    pub(crate) fn builder(&self) -> ClientBuilder {
        let urls = self.ports.iter().map(|port| format!("redis://127.0.0.1:{port}"));
        let builder = Client::builder(self.url());
        match self.topology {
            Topology::Sentinel => {
                builder.sentinel(urls.fold(Sentinel::new("main"), Sentinel::address))
            }
            Topology::Standalone | Topology::Cluster => {
                urls.skip(1).fold(builder, ClientBuilder::seed)
            }
        }
    }

    pub(crate) fn flags(&self) -> String {
        let (flag, last) = match self.topology {
            Topology::Sentinel => ("--sentinel ", "--master main"),
            Topology::Standalone | Topology::Cluster => ("-u redis://", ""),
        };
        self.ports.iter().map(|port| format!("{flag}127.0.0.1:{port} ")).collect::<String>() + last
    }
}

impl Node {
    /// `{relay}` in a line stands for the relay's port.
    fn start(lines: &[&str], wire: &Arc<Wire>, runtime: &Handle) -> Self {
        let (relay, listener) = Relay::bind(wire);
        let text = lines.join("\n").replace("{relay}", &relay.port.to_string());
        let server = Server::with(&[&text]).without_read_timeout();
        relay.clone().start(listener, server.port(), runtime);
        Self { server, relay }
    }

    /// Runs a command as often as it takes, for one that is refused until nodes agree.
    fn insist<T: FromRedisValue>(&self, line: &str) -> T {
        insist(&self.server, line)
    }

    /// Keeps clients out. When it returns, no request of theirs can run any more.
    fn shut_out_clients(&self) {
        self.relay.admits_clients.send_replace(false);
        wait_until("the relay has closed its clients", || !self.relay.has_clients());
        self.server.run("CLIENT KILL TYPE normal");
    }

    fn admit_clients(&self) {
        self.relay.admits_clients.send_replace(true);
    }

    fn follow(&self, master: &Self) {
        self.server.run(&format!("REPLICAOF 127.0.0.1 {}", master.relay.port));
    }

    fn replication(&self, field: &str) -> String {
        let info: String = self.insist("INFO replication");
        let value = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap_or_default().to_owned()
    }

    /// Waits until this replica has all that its master has by now.
    fn catch_up_with(&self, master: &Self) {
        poll("the replica is online", || {
            self.replication("master_link_status") == "up"
                && master.replication("slave0").contains("state=online")
        });
        let offset: u64 = master.replication("master_repl_offset").parse().unwrap();
        poll("the replica has caught up", || {
            self.replication("slave_repl_offset").parse().is_ok_and(|own: u64| own >= offset)
        });
    }
}

fn insist<T: FromRedisValue>(server: &Server, line: &str) -> T {
    let mut answer = None;
    poll(&format!("a server takes {line}"), || {
        answer = server.try_query(&cmd(line)).ok();
        answer.is_some()
    });
    answer.unwrap()
}

/// Asks servers less often than `wait_until` would, to leave the cores to the callers.
fn poll(what: &str, mut condition: impl FnMut() -> bool) {
    wait_until(what, || {
        condition() || {
            std::thread::sleep(std::time::Duration::from_millis(20));
            false
        }
    });
}

impl Servers {
    /// With `evicts`, the servers may evict keys that have a TTL.
    pub(crate) fn start(topology: Topology, evicts: bool, wire: &Arc<Wire>, on: &Handle) -> Self {
        let memory = format!("maxmemory {ROOMY}\nmaxmemory-policy volatile-random");
        let log_file = format!("appendfilename {LOG_FILE}");
        let mut lines = Vec::from_iter(evicts.then_some(memory.as_str()));
        let (masters, count) = match topology {
            Topology::Standalone => {
                // The log is written before each reply, which is enough for kill -9. A rewrite
                // forks, and its child would outlive a restart.
                lines.extend(["appendonly yes", "appendfsync no", "auto-aof-rewrite-percentage 0"]);
                lines.push(&log_file);
                (1, 1)
            }
            Topology::Sentinel => {
                lines.push("replica-announce-port {relay}");
                (1, 2)
            }
            Topology::Cluster => {
                lines.extend(Cluster::LINES);
                lines.extend([
                    "cluster-announce-port {relay}",
                    "cluster-node-timeout 2000",
                    "cluster-replica-no-failover yes",
                ]);
                (3, 6)
            }
        };
        let shard = |master| Shard { master, replica: (count > 1).then_some(master + masters) };
        let mut servers = Self {
            topology,
            nodes: (0..count).map(|_| Node::start(&lines, wire, on)).collect(),
            shards: (0..masters).map(shard).collect(),
            owners: [0; TAGS],
            sentinels: Vec::new(),
            lost: Vec::new(),
        };
        match topology {
            Topology::Standalone => {}
            Topology::Sentinel => servers.start_sentinels(),
            Topology::Cluster => servers.form_cluster(),
        }
        servers.master_of(0).server.add_entries(STREAM, 1..=ENTRIES);
        servers
    }

    fn start_sentinels(&mut self) {
        self.nodes[1].follow(&self.nodes[0]);
        self.nodes[1].catch_up_with(&self.nodes[0]);
        let monitor = format!("sentinel monitor main 127.0.0.1 {} 2", self.nodes[0].relay.port);
        let lines = [&monitor, "sentinel down-after-milliseconds main 600000"];
        self.sentinels = (0..3).map(|_| Server::with(&lines)).collect();
        // Redis 6.2 lacks this, and notices a change of role only every 10 s.
        let look_often = cmd("SENTINEL DEBUG INFO-PERIOD 1000");
        self.sentinels.iter().for_each(|sentinel| _ = sentinel.try_query::<()>(&look_often));
    }

    fn form_cluster(&mut self) {
        let (servers, relays): (_, Vec<_>) =
            self.nodes.drain(..).map(|node| (node.server, node.relay)).unzip();
        let cluster = Cluster::of(servers);
        self.owners = std::array::from_fn(|tag| cluster.first_owner(&layout::counter(tag)));
        let nodes = cluster.nodes.into_iter().zip(relays);
        self.nodes = nodes.map(|(server, relay)| Node { server, relay }).collect();
    }

    pub(crate) fn addresses(&self) -> Addresses {
        let ports = match self.topology {
            Topology::Sentinel => self.sentinels.iter().map(Server::port).collect(),
            _ => self.nodes.iter().take(3).map(|node| node.relay.port).collect(),
        };
        Addresses { topology: self.topology, ports }
    }

    pub(crate) fn master_of(&self, tag: usize) -> &Node {
        &self.nodes[self.shards[self.owners[tag]].master]
    }

    pub(crate) fn has_clients(&self) -> bool {
        self.nodes.iter().any(|node| node.relay.has_clients())
    }

    /// Ends all connections, and reads what the masters hold.
    pub(crate) fn into_truth(self) -> Truth {
        self.nodes.iter().for_each(Node::shut_out_clients);
        let counter = |tag| {
            let database = layout::counter_database(self.topology, tag);
            let master = self.master_of(tag);
            master.insist::<Value>(&format!("SELECT {database}"));
            master.insist::<Option<i64>>(&format!("GET {}", layout::counter(tag))).unwrap_or(0)
        };
        let counters = (0..COUNTERS).map(counter).collect();
        let held = self.shards.iter().map(|shard| self.contents(shard.master));
        let kept: Vec<_> = held.flat_map(contents::Contents::into_runs).collect();
        Truth::new(kept.into_iter().chain(self.lost), counters)
    }
}
