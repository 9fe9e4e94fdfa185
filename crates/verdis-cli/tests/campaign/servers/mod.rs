//! The servers of one epoch, each behind a relay, and what is done to them.
//!
//! A master is replaced only while the campaign allows it. So the campaign can read exactly which
//! writes each failover loses.

mod contents;
pub(crate) mod failover;
pub(crate) mod network;
mod queues;
mod relay;
mod reshard;
mod restart;
pub(crate) mod wire;

use std::sync::Arc;

use testkit::{Cluster, Server, cmd, wait_until};
use verdis::redis::{FromRedisValue, Value};
use verdis::{Client, ClientBuilder, Sentinel};

use self::contents::Losses;
use self::network::Link;
use self::relay::Relay;
pub(crate) use self::relay::Runtimes;
use self::wire::Wire;
use crate::history::Truth;
use crate::layout::{self, COUNTERS, ENTRIES, LIBRARY, STREAM, TAGS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topology {
    Standalone,
    Sentinel,
    Cluster,
}

/// The memory limit of servers that may evict. It is never reached until a fault lowers it.
pub(crate) const ROOMY: &str = "8gb";
const LOG_FILE: &str = "writes.aof";
/// How many milliseconds of silence the Sentinels bear outside an election.
const NEVER_DOWN: u32 = 600_000;

/// How an epoch's servers and clients are configured.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub(crate) topology: Topology,
    /// The servers may evict keys that have a TTL.
    pub(crate) evicts: bool,
    /// For each master.
    pub(crate) replicas: usize,
    /// Otherwise clients are told not to wait for replicas.
    pub(crate) waits: bool,
}

pub(crate) struct Node {
    pub(crate) server: Server,
    relay: Arc<Relay>,
}

/// Indexes of nodes.
#[derive(Clone)]
struct Shard {
    master: usize,
    replicas: Vec<usize>,
}

pub(crate) struct Servers {
    topology: Topology,
    replicas: usize,
    nodes: Vec<Node>,
    shards: Vec<Shard>,
    /// For each hash tag, the shard that has its slot.
    owners: [usize; TAGS],
    sentinels: Vec<Server>,
    losses: Losses,
}

/// How clients find the servers.
pub(crate) struct Addresses {
    pub(crate) topology: Topology,
    /// The Sentinels' ports, or else those of the relays.
    pub(crate) ports: Vec<u16>,
    pub(crate) replicas: usize,
    pub(crate) waits: bool,
    /// Or later, so that there are functions and BLMPOP.
    pub(crate) is_redis_7: bool,
}

impl Addresses {
    pub(crate) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.ports[0])
    }

    pub(crate) fn builder(&self) -> ClientBuilder {
        let urls = self.ports.iter().map(|port| format!("redis://127.0.0.1:{port}"));
        let builder = Client::builder(self.url());
        let builder = if self.waits { builder } else { builder.wait_replicas(0) };
        match self.topology {
            Topology::Sentinel => {
                builder.sentinel(urls.fold(Sentinel::new("main"), Sentinel::address))
            }
            Topology::Standalone | Topology::Cluster => {
                urls.skip(1).fold(builder, ClientBuilder::seed)
            }
        }
    }

    /// For a run that does not name a number of replicas.
    pub(crate) fn wait_flag(&self) -> &'static str {
        if self.waits { "" } else { "--wait-replicas 0" }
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
    /// `{relay}` and `{bus}` in a line stand for the relay's ports.
    fn start(lines: &[&str], wire: &Arc<Wire>, on: &Runtimes) -> Self {
        let (relay, listeners) = Relay::bind(wire, on);
        let text = lines.join("\n").replace("{relay}", &relay.port.to_string());
        let text = text.replace("{bus}", &relay.bus_port.to_string());
        let server = Server::with(&[&text]).without_read_timeout();
        relay.start(listeners, server.port());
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

    /// Holds whenever this node is a replica.
    fn set_link(&self, link: Link) {
        self.relay.wire.network.set_link(self.relay.port, link);
    }

    /// What this replica has missed of its master's stream, since the last call.
    fn take_missed(&self) -> Vec<u8> {
        self.relay.wire.network.take_missed(self.relay.port)
    }

    fn set_cut_off(&self, is_cut_off: bool) {
        self.relay.wire.network.cut_off(is_cut_off.then_some(self.relay.port));
    }

    fn follow(&self, master: &Self) {
        self.insist::<Value>(&format!("REPLICAOF 127.0.0.1 {}", master.relay.port));
    }

    fn replication(&self, field: &str) -> String {
        let info: String = self.insist("INFO replication");
        let value = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap_or_default().to_owned()
    }

    /// Waits until this replica has all that its master has by now.
    fn catch_up_with(&self, master: &Self) {
        let online = format!("port={},state=online", self.relay.port);
        poll("the replica is online", || {
            self.replication("master_link_status") == "up"
                && master.insist::<String>("INFO replication").contains(&online)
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
    pub(crate) fn start(setup: Setup, wire: &Arc<Wire>, on: &Runtimes) -> Self {
        let Setup { topology, evicts, replicas, .. } = setup;
        let memory = format!("maxmemory {ROOMY}\nmaxmemory-policy volatile-random");
        let log_file = format!("appendfilename {LOG_FILE}");
        let mut lines = Vec::from_iter(evicts.then_some(memory.as_str()));
        lines.push("replica-announce-port {relay}");
        let masters = match topology {
            Topology::Standalone => {
                // The log is written before each reply, which is enough for kill -9. A rewrite
                // forks, and its child would outlive a restart.
                lines.extend(["appendonly yes", "appendfsync no", "auto-aof-rewrite-percentage 0"]);
                lines.push(&log_file);
                1
            }
            Topology::Sentinel => 1,
            Topology::Cluster => {
                lines.extend(Cluster::LINES);
                lines.extend([
                    "cluster-announce-port {relay}",
                    "cluster-announce-bus-port {bus}",
                    "cluster-node-timeout 2000",
                    "cluster-replica-validity-factor 0",
                    "cluster-migration-barrier 9",
                    "cluster-replica-no-failover yes",
                ]);
                3
            }
        };
        let count = masters * (1 + replicas);
        let shard = |master| Shard {
            master,
            replicas: (master + masters..count).step_by(masters).collect(),
        };
        let mut servers = Self {
            topology,
            replicas,
            nodes: (0..count).map(|_| Node::start(&lines, wire, on)).collect(),
            shards: (0..masters).map(shard).collect(),
            owners: [0; TAGS],
            sentinels: Vec::new(),
            losses: Losses::default(),
        };
        match topology {
            Topology::Standalone => {}
            Topology::Sentinel => servers.start_sentinels(),
            Topology::Cluster => servers.form_cluster(),
        }
        servers.master_of(0).server.add_entries(STREAM, 1..=ENTRIES);
        servers.create_groups();
        for shard in servers.shards.iter().filter(|_| servers.is_redis_7()) {
            let master = &servers.nodes[shard.master].server;
            master.try_query::<()>(cmd("FUNCTION LOAD").arg(LIBRARY)).unwrap();
        }
        servers
    }

    fn start_sentinels(&mut self) {
        self.nodes[1..].iter().for_each(|replica| replica.follow(&self.nodes[0]));
        self.nodes[1..].iter().for_each(|replica| replica.catch_up_with(&self.nodes[0]));
        let monitor = format!("sentinel monitor main 127.0.0.1 {} 2", self.nodes[0].relay.port);
        let down_after = format!("sentinel down-after-milliseconds main {NEVER_DOWN}");
        // An election that fails is tried again after twice this time.
        let lines = [&monitor, &down_after, "sentinel failover-timeout main 4000"];
        self.sentinels = (0..3).map(|_| Server::with(&lines)).collect();
        // Redis 6.2 lacks this, and notices a change of role only every 10 s.
        // A Sentinel that was short of CPU for 2 s would otherwise do nothing for 30 s.
        let look_often = cmd("SENTINEL DEBUG INFO-PERIOD 1000 TILT-PERIOD 1000");
        self.sentinels.iter().for_each(|sentinel| _ = sentinel.try_query::<()>(&look_often));
    }

    fn form_cluster(&mut self) {
        let second_replicas = self.nodes.split_off(6);
        let (servers, relays): (_, Vec<_>) =
            self.nodes.drain(..).map(|node| (node.server, node.relay)).unzip();
        let cluster = Cluster::of(servers);
        self.owners = std::array::from_fn(|tag| cluster.first_owner(&layout::counter(tag)));
        let nodes = cluster.nodes.into_iter().zip(relays);
        self.nodes = nodes.map(|(server, relay)| Node { server, relay }).collect();
        for (master, replica) in second_replicas.into_iter().enumerate() {
            for node in &self.nodes {
                replica.server.run(&format!("CLUSTER MEET 127.0.0.1 {}", node.server.port()));
            }
            replica.insist::<Value>(&format!("CLUSTER REPLICATE {}", self.nodes[master].id()));
            self.nodes.push(replica);
        }
    }

    fn is_redis_7(&self) -> bool {
        self.master_of(0).server.is_at_least(7, 0)
    }

    pub(crate) fn addresses(&self, waits: bool) -> Addresses {
        let ports = match self.topology {
            Topology::Sentinel => self.sentinels.iter().map(Server::port).collect(),
            _ => self.nodes.iter().take(3).map(|node| node.relay.port).collect(),
        };
        let (topology, replicas) = (self.topology, self.replicas);
        Addresses { topology, ports, replicas, waits, is_redis_7: self.is_redis_7() }
    }

    pub(crate) fn master_of(&self, tag: usize) -> &Node {
        &self.nodes[self.shards[self.owners[tag]].master]
    }

    pub(crate) fn replica_of(&self, tag: usize, number: usize) -> &Node {
        &self.nodes[self.shards[self.owners[tag]].replicas[number]]
    }

    pub(crate) fn has_clients(&self) -> bool {
        self.nodes.iter().any(|node| node.relay.has_clients())
    }

    /// Ends all connections, and reads what the masters hold.
    pub(crate) fn into_truth(self) -> Truth {
        self.nodes.iter().for_each(Node::shut_out_clients);
        self.truth()
    }

    pub(crate) fn truth(&self) -> Truth {
        let counter = |tag| {
            let database = layout::counter_database(self.topology, tag);
            let master = self.master_of(tag);
            master.insist::<Value>(&format!("SELECT {database}"));
            master.insist::<Option<i64>>(&format!("GET {}", layout::counter(tag))).unwrap_or(0)
        };
        let counters = (0..COUNTERS).map(counter).collect();
        let held: Vec<_> = self.shards.iter().map(|shard| self.contents(shard.master)).collect();
        let jobs = held.iter().flat_map(|contents| contents.jobs.clone()).collect();
        let kept = held.into_iter().flat_map(contents::Contents::into_runs);
        let Losses { runs, displaced_jobs } = self.losses.clone();
        Truth { jobs, displaced_jobs, ..Truth::new(kept.chain(runs), counters) }
    }
}
