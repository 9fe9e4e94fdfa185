//! Command templates through cuts and migrations.

use testkit::{Cluster, Server};
use verdis::replay::Summary;
use verdis::replay::sink::Commands;
use verdis::{Cause, Client, Durability};

use crate::replays::stream_of;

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

/// Empties a node once `delivered` entries are. Node 0 is the one that has the checkpoint.
fn emptying(cluster: &Cluster, node: usize, delivered: u64) -> impl FnMut(&Summary) + use<> {
    let mut node = cluster.nodes[(cluster.first_owner("verdis") + node) % 3].connect().ok();
    move |summary| {
        if let Some(mut node) = node.take_if(|_| summary.delivered() == delivered) {
            testkit::cmd("FLUSHALL").exec(&mut node).unwrap();
        }
    }
}

async fn source_and_cluster(entries: u64) -> (Server, Client, Cluster, Client) {
    let ((server, source), cluster) = (stream_of(entries).await, Cluster::start());
    let target = Client::connect(cluster.url()).await.unwrap();
    (server, source, cluster, target)
}

fn empty_all(cluster: &Cluster) {
    cluster.nodes.iter().for_each(|node| node.run("FLUSHALL"));
}

#[tokio::test]
async fn entries_that_a_node_loses_are_delivered_again() {
    let (_server, source, cluster, target) = source_and_cluster(40).await;
    for (node, lost_at, is_job) in [(1, 40, true), (2, 15, false), (0, 25, true), (0, 40, false)] {
        let replay = source.replay("s", ..).page_entries(5);
        let replay = if is_job { replay.job("j") } else { replay };
        let replay = replay.on_progress(emptying(&cluster, node, lost_at));
        assert_eq!(replay.run(push_to_lists(&target)).await.unwrap().delivered(), 40);
        assert_lists_are_exact(&cluster, 40);
        empty_all(&cluster);
    }
}

#[tokio::test]
async fn a_lost_event_is_delivered_again_with_its_first_entry() {
    let (_server, source, cluster, target) = source_and_cluster(40).await;
    let replay = source.replay("s", ..).key_field("event").job("j").page_entries(5);
    let sink = target.template_sink(["RPUSH l:{{n}} x".parse().unwrap()]);
    replay.on_progress(emptying(&cluster, 1, 21)).run(sink).await.unwrap();
    for n in 1..=40 {
        assert_eq!(cluster.query::<u64>(&format!("LLEN l:{n}")), u64::from(n == 1 || n % 2 == 0));
    }
}

#[tokio::test]
async fn a_follower_of_several_streams_delivers_lost_entries_again() {
    let (server, source, cluster, target) = source_and_cluster(20).await;
    server.add_entries("t", 21..=40);
    let job = || source.replay_streams(["s", "t"], ..).job("j").follow(true);
    job().limit(30).run(push_to_lists(&target)).await.unwrap();
    emptying(&cluster, 1, 0)(&Summary::default());
    job().limit(10).run(push_to_lists(&target)).await.unwrap();
    assert_lists_are_exact(&cluster, 40);
}

#[tokio::test]
async fn lost_entries_that_the_stream_lacks_too_are_a_gap_and_others_are_none() {
    let (server, source, cluster, target) = source_and_cluster(40).await;
    let job = || source.replay("s", ..).job("j");
    job().limit(30).run(push_to_lists(&target)).await.unwrap();
    server.run("XTRIM s MINID 20");
    let marks = |node: &Server| node.query::<Vec<String>>("KEYS verdis:replay-slot:*");
    let has_last =
        |key: &String| cluster.query::<String>(&format!("HGET {key} last:s")).contains("30-");
    let last = cluster.nodes.iter().flat_map(marks).find(has_last).unwrap();
    cluster.query::<()>(&format!("DEL {last} l:15"));
    assert!(job().limit(1).run(push_to_lists(&target)).await.unwrap().gaps().is_empty());
    assert_lists_are_exact(&cluster, 31);

    emptying(&cluster, 1, 0)(&Summary::default());
    let end = job().run(push_to_lists(&target)).await.unwrap_err();
    assert!(end.error().cause() == Cause::RolledBack && end.to_string().contains("no longer in"));
    assert_eq!(job().allow_gap(true).run(push_to_lists(&target)).await.unwrap().gaps().len(), 1);
    assert_eq!(job().run(push_to_lists(&target)).await.unwrap().delivered(), 0);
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
