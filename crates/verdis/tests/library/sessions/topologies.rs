//! Sessions through resharding and failovers.

use testkit::{Cluster, Sentinels, cmd};
use verdis::redis::Cmd;
use verdis::{Batch, Client, Sentinel};

use super::in_session;
use crate::support::{letters, until};

fn pushes(round: usize) -> Batch {
    let mut batch = Batch::new();
    (0..20).for_each(|list| _ = batch.push(Cmd::rpush(format!("list{list}"), round)));
    batch
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn writes_follow_their_slots_through_resharding() {
    let cluster = Cluster::start();
    let client = in_session(Client::builder(cluster.url())).connect().await.unwrap();
    let (stop, stopped) = tokio::sync::watch::channel(false);
    let writer = tokio::spawn(async move {
        let mut round = 0;
        while !*stopped.borrow() {
            round += 1;
            assert_eq!(
                client.run(pushes(round)).await.decode::<Vec<usize>>().unwrap(),
                [round; 20]
            );
        }
        round
    });
    for key in ["list1", "list2", "list3"] {
        let before: usize = cluster.query(&format!("LLEN {key}"));
        until("it goes on", || cluster.query::<usize>(&format!("LLEN {key}")) > before + 2).await;
        let from = cluster.first_owner(key);
        cluster.migrate(cluster.slot(key), from, (from + 1) % 3);
    }
    stop.send_replace(true);
    let rounds = writer.await.unwrap();
    for list in 0..20 {
        assert!(
            cluster
                .query::<Vec<usize>>(&format!("LRANGE list{list} 0 -1"))
                .into_iter()
                .eq(1..=rounds)
        );
    }
    let keys =
        cluster.nodes.iter().map(|node| node.query::<Vec<String>>("KEYS verdis:session:*").len());
    assert!((20..=26).contains(&keys.sum::<usize>()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_write_in_doubt_is_settled_on_the_next_master() {
    let mut setup = Sentinels::with(&[], &[]);
    let sentinel =
        setup.sentinels.iter().fold(Sentinel::new("main"), |known, one| known.address(one.url()));
    let client =
        in_session(Client::builder("redis://main")).sentinel(sentinel).connect().await.unwrap();
    assert_eq!(letters(&client.run(cmd("INCR n")).await), "C");
    until("the replica has it", || setup.replica.number("n") == 1).await;
    setup.master.signal("STOP");
    let running = tokio::spawn(client.run(cmd("INCR n")));
    until("the replica takes over", || setup.replica.info("role") == "master").await;
    setup.master.kill();
    assert_eq!(
        (running.await.unwrap().decode::<i64>().unwrap(), setup.replica.number("n")),
        (2, 2)
    );
}
