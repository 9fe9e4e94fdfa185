//! Command templates through cuts and migrations.

use testkit::Cluster;
use verdis::replay::sink::Commands;
use verdis::{Client, Durability};

fn push_to_lists(client: &Client) -> Commands {
    client.template_sink(["RPUSH l:{{event}} {{n}}".parse().unwrap()])
}

fn assert_lists_are_exact(cluster: &Cluster, entries: u64) {
    let list = |event| cluster.query::<Vec<u64>>(&format!("LRANGE l:{event} 0 -1"));
    assert_eq!(Vec::from_iter((0..=entries / 2).flat_map(list)), Vec::from_iter(1..=entries));
}

async fn cluster_with_entries(entries: u64) -> (Cluster, Client) {
    let cluster = Cluster::start();
    cluster.nodes[cluster.first_owner("s")].add_entries("s", 1..=entries);
    let client = Client::connect(cluster.url()).await.unwrap();
    (cluster, client)
}

#[tokio::test]
async fn every_slot_is_exact_through_cuts() {
    let (cluster, client) = cluster_with_entries(400).await;
    let mut nodes: Vec<_> = cluster.nodes.iter().map(|node| node.connect().unwrap()).collect();
    // Each node cuts its connections once it has begun to write.
    let cuts = std::thread::spawn(move || {
        let cut = |node: &mut verdis::redis::Connection| {
            testkit::wait_until("it writes", || {
                testkit::cmd("DBSIZE").query::<u64>(node).unwrap() > 2
            });
            testkit::cmd("CLIENT KILL TYPE normal").query::<u64>(node).unwrap()
        };
        nodes.iter_mut().map(cut).sum::<u64>()
    });
    let replay = client.replay("s", ..).page_entries(100).run(push_to_lists(&client));
    assert_eq!(replay.await.unwrap().delivered(), 400);
    assert!(cuts.join().unwrap() >= 3);
    assert_lists_are_exact(&cluster, 400);
}

#[tokio::test]
async fn a_slots_marks_move_with_it() {
    let (cluster, client) = cluster_with_entries(20).await;
    let job = || client.replay("s", ..).job("j");
    job().limit(10).run(push_to_lists(&client)).await.unwrap();
    let from = cluster.first_owner("l:5");
    cluster.migrate(cluster.slot("l:5"), from, (from + 1) % 3);
    assert_eq!(job().run(push_to_lists(&client)).await.unwrap().delivered(), 10);
    assert_lists_are_exact(&cluster, 20);
}

#[tokio::test]
async fn a_slot_that_loses_entries_after_its_last_page_fails_the_run() {
    let (cluster, client) = cluster_with_entries(20).await;
    let home = cluster.first_owner("verdis");
    let mut other = cluster.nodes[(home + 1) % 3].connect().ok();
    let lose = move |summary: &verdis::replay::Summary| {
        if let Some(mut node) = other.take_if(|_| summary.delivered() == 20) {
            testkit::cmd("FLUSHALL").exec(&mut node).unwrap();
        }
    };
    let replay = client.replay("s", ..).job("j").on_progress(lose);
    let error = replay.run(push_to_lists(&client)).await.unwrap_err();
    assert_eq!(error.error().cause(), verdis::Cause::RolledBack);
}

#[tokio::test]
async fn durability_is_asked_of_every_node() {
    let (cluster, client) = cluster_with_entries(20).await;
    let wait = Durability::replicas(1).timeout(std::time::Duration::from_millis(1));
    let summary =
        client.replay("s", ..).run(push_to_lists(&client).durability(wait)).await.unwrap();
    assert_eq!((summary.delivered(), summary.is_durable()), (20, Some(false)));
    assert!(cluster.nodes.iter().all(|node| node.calls("wait") > 0));
}
