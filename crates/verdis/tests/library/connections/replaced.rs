//! A master that has been replaced, and still takes writes.

use std::time::Duration;

use testkit::{Cluster, Server, cmd, wait_until};
use verdis::{Client, Outcome, Sentinel};

use crate::support::{letters, once};

/// Longer than any test waits, so that no timeout can be what moves a client on.
const NEVER: Duration = Duration::from_secs(600);

async fn connect<'a>(sentinels: impl IntoIterator<Item = &'a Server>) -> Client {
    let sentinel =
        sentinels.into_iter().map(Server::url).fold(Sentinel::new("main"), Sentinel::address);
    Client::builder("redis://main").sentinel(sentinel).timeout(NEVER).connect().await.unwrap()
}

fn sentinel_of(master: &Server, epoch: u32) -> Server {
    let monitor = format!("sentinel monitor main 127.0.0.1 {} 2", master.port());
    Server::with(&[&monitor, &format!("sentinel config-epoch main {epoch}")])
}

fn switch(sentinel: &Server, to: &Server) {
    sentinel.run("SENTINEL REMOVE main");
    sentinel.run(&format!("SENTINEL MONITOR main 127.0.0.1 {} 2", to.port()));
}

async fn write_until_it_reaches(client: &Client, key: &str, server: &Server) {
    let started = std::time::Instant::now();
    while server.try_query::<i64>(cmd("GET").arg(key)).is_err() {
        assert!(started.elapsed() < Duration::from_secs(30), "it stays on the old master");
        _ = client.run(cmd("INCR").arg(key).clone()).await;
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn old_and_new_clients_follow_a_failover_that_has_not_ended() {
    let master = Server::start();
    let replica = master.replica(&[]);
    // A replica that ignores Sentinel keeps the failover open.
    let _deaf = master.replica(&[
        "replica-priority 0",
        "rename-command SLAVEOF x",
        "rename-command REPLICAOF y",
    ]);
    let leader = &sentinel_of(&master, 0);
    let client = connect([leader]).await;
    wait_until("the leader knows both replicas", || {
        leader.query::<Vec<verdis::redis::Value>>("SENTINEL REPLICAS main").len() == 2
    });
    // The old master stays a master, and keeps its clients.
    master.run("ACL SETUSER default -slaveof -replicaof -client");
    wait_until("the failover starts", || {
        leader.try_query::<()>(&cmd("SENTINEL FAILOVER main")).is_ok()
    });
    wait_until("the leader names the replica", || {
        leader.query::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main").1 == replica.port()
    });
    assert_eq!(letters(&connect([leader]).await.run(cmd("INCR new")).await), "C");
    assert_eq!((master.number("new"), replica.number("new")), (0, 1));
    write_until_it_reaches(&client, "n", &replica).await;
    assert_eq!(master.info("role"), "master");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn writes_wait_while_a_replica_is_being_promoted_but_not_for_ever() {
    let master = Server::start();
    // Sentinel tells it to take over, and then waits in vain.
    let _deaf = master.replica(&["rename-command SLAVEOF x", "rename-command REPLICAOF y"]);
    let leader = sentinel_of(&master, 0);
    let client = connect([&leader]).await;
    wait_until("the failover starts", || {
        leader.try_query::<()>(&cmd("SENTINEL FAILOVER main")).is_ok()
    });
    let started = std::time::Instant::now();
    let newcomer = connect([&leader]).await;
    assert_eq!(letters(&newcomer.run(cmd("INCR n")).await), "C");
    assert!(started.elapsed() >= Duration::from_secs(3));
    assert_eq!((letters(&client.run(cmd("INCR n")).await), master.number("n")), ("C".into(), 2));
}

#[tokio::test]
async fn a_sentinel_that_lags_or_hangs_misleads_nobody() {
    let [old, new, newest] = [(); 3].map(|()| Server::start());
    let [frozen, lagging, current] =
        [sentinel_of(&old, 0), sentinel_of(&old, 0), sentinel_of(&new, 1)];
    frozen.signal("STOP");
    let client = connect([&frozen, &lagging, &current]).await;
    write_until_it_reaches(&client, "n", &new).await;
    current.signal("STOP");
    new.run("CLIENT KILL TYPE normal");
    write_until_it_reaches(&client, "m", &new).await;
    assert_eq!(old.number("m"), 0);
    current.signal("CONT");
    switch(&current, &newest);
    write_until_it_reaches(&client, "n", &newest).await;
}

#[tokio::test]
async fn after_a_pause_nothing_of_any_kind_goes_to_the_old_master() {
    let [old, new] = [(); 2].map(|()| Server::start());
    let sentinel = sentinel_of(&old, 0);
    let client = connect([&sentinel]).await;
    let (source, mut stream) = (Server::start(), client.stream());
    source.add_entries("s", 1..=3);
    let reader = Client::connect(source.url()).await.unwrap();
    let copy = async || reader.replay("s", ..).run(client.stream_sink("copy")).await.unwrap();
    copy().await;
    assert!(stream.send(cmd("INCR streamed")).await.is_none());
    assert_eq!(letters(&stream.next().await.unwrap()), "C");

    let transaction = client.transaction(["t"]).once("t").run(async |tx| {
        tx.watch(["other"]).await?;
        if tx.attempt() == 1 {
            switch(&sentinel, &new);
            // This blocks the runtime, so the client cannot have heard of the switch.
            std::thread::sleep(Duration::from_millis(1500));
        }
        Ok(tx.queue(cmd("INCR t")))
    });
    assert!(matches!(transaction.await, Outcome::Committed { .. }));
    assert_eq!(letters(&client.run(cmd("INCR n")).await), "C");
    assert!(stream.send(cmd("INCR streamed")).await.is_none());
    assert_eq!(letters(&stream.next().await.unwrap()), "C");
    copy().await;
    let held = |server: &Server| ["t", "n", "streamed"].map(|key| server.number(key));
    assert_eq!((held(&old), held(&new)), ([0, 0, 1], [1, 1, 1]));
    assert_eq!([old.entry_numbers("copy"), new.entry_numbers("copy")], [[1, 2, 3]; 2]);
}

#[tokio::test]
async fn writes_go_on_while_every_sentinel_hangs() {
    let master = Server::start();
    let sentinel = sentinel_of(&master, 0);
    let client = connect([&sentinel]).await;
    sentinel.signal("STOP");
    tokio::time::sleep(Duration::from_millis(1500)).await;
    assert_eq!((letters(&client.run(cmd("INCR n")).await), master.number("n")), ("C".into(), 1));
}

#[tokio::test]
async fn a_cluster_master_that_is_cut_off_or_frozen_is_left() {
    // Valkey retries a link after a tenth of the node timeout, so that is raised only once all are up.
    let cluster = Cluster::with(true, &["cluster-node-timeout 15000"]);
    let is_linked = |node: &Server| !node.query::<String>("CLUSTER NODES").contains("disconnected");
    wait_until("all nodes are linked", || cluster.nodes.iter().all(is_linked));
    cluster.nodes.iter().for_each(|node| node.run("CONFIG SET cluster-node-timeout 600000"));
    let epoch = |node: usize| {
        cluster.nodes[node]
            .query::<String>("CLUSTER INFO")
            .lines()
            .find(|line| line.contains("current_epoch"))
            .unwrap()
            .to_owned()
    };
    // A takeover raises the epoch only if its node knows the newest, and does not own it.
    let agree = || wait_until("all have one epoch", || (1..6).all(|node| epoch(node) == epoch(0)));
    agree();
    cluster.nodes[2].run("CLUSTER BUMPEPOCH");
    agree();
    let key_on = |node| (0..).map(|n| format!("k{n}")).find(|key| cluster.first_owner(key) == node);
    let [cut_off, frozen] = [0, 1].map(|node| key_on(node).unwrap());
    let client = Client::builder(cluster.nodes[2].url()).timeout(NEVER).connect().await.unwrap();
    for key in [&cut_off, &frozen] {
        assert_eq!(letters(&client.run(cmd("GET").arg(key).clone()).await), "C");
    }
    assert_eq!(letters(&client.run(once("a", &format!("SET {{{frozen}}}a 1"))).await), "C");

    cluster.nodes[1].signal("STOP");
    let take_over = async {
        tokio::task::yield_now().await;
        cluster.nodes[4].run("CLUSTER FAILOVER TAKEOVER");
    };
    let write = tokio::time::timeout(NEVER / 20, client.run(once("b", &format!("INCR {frozen}"))));
    assert_eq!(letters(&tokio::join!(write, take_over).0.unwrap()), "C");
    assert_eq!(cluster.nodes[4].number(&frozen), 1);
    cluster.nodes[1].signal("CONT");

    // It ignores nodes that it does not know, and so never hears that it was replaced. CLUSTER FORGET
    // would not do: from Redis 7.2 it spreads, and the other nodes would forget each other too.
    let old = &cluster.nodes[0];
    old.run("FLUSHALL");
    old.run("CLUSTER RESET SOFT");
    old.try_query::<()>(cmd("CLUSTER ADDSLOTS").arg(Vec::from_iter(0..=5460))).unwrap();
    wait_until("it serves again", || old.query::<String>("CLUSTER INFO").contains("state:ok"));
    wait_until("the replica has the epoch", || epoch(3) == epoch(4));
    cluster.nodes[3].run("CLUSTER FAILOVER TAKEOVER");
    wait_until("the replica stops following", || cluster.nodes[3].info("role") == "master");
    write_until_it_reaches(&client, &cut_off, &cluster.nodes[3]).await;
    assert_eq!(old.info("role"), "master");
}
