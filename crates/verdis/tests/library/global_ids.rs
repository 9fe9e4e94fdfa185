//! An id is global on a Cluster, as it is on one server.

use testkit::{Cluster, Server, cmd};
use verdis::{Batch, Client, ReceiptId, ReceiptState, Tx};

use crate::support::{NO_RETRY, letters, once};

fn superseding(id: &str, line: &str) -> Batch {
    let mut batch = Batch::new();
    batch.push(cmd(line)).once(id).supersede();
    batch
}

/// What a series of operations with shared ids and keys in different slots is told.
async fn story(url: String) -> Vec<String> {
    let client = Client::connect(url).await.unwrap();
    let mut told = Vec::new();
    client.void_id("void").await.unwrap();
    for batch in [
        once("applied", "INCR a"),
        once("applied", "INCR b"),
        superseding("applied", "INCR c"),
        once("applied", "INCR a"),
        once("text", "SET text x"),
        once("failed", "INCR text"),
        once("failed", "INCR b"),
        once("failed", "INCR text"),
        superseding("failed", "INCR c"),
        superseding("failed", "INCR b"),
        superseding("failed", "INCR c"),
        once("failed", "INCR text"),
        once("void", "INCR a"),
    ] {
        for one in client.run(batch).await.iter() {
            let code = one.failure().map(|failure| failure.code());
            told.push(format!("{:?} {code:?} {}", one.verdict(), one.is_duplicate()));
        }
    }
    for key in ["a", "b"] {
        let add = async |tx: &mut Tx| Ok(tx.queue(cmd(&format!("INCR {key}"))));
        told.push(client.transaction([key]).once("commit").run(add).await.as_str().to_owned());
    }
    let receipts = client.receipts(["applied", "failed", "void", "none"]).await.unwrap();
    told.extend(receipts.iter().map(|one| format!("{:?}", one.as_ref().map(|one| one.state()))));
    let mut reads = Batch::new();
    for line in ["GET a", "GET b", "GET c"] {
        reads.push(cmd(line));
    }
    told.push(format!("{:?}", client.run(reads).await.decode::<Vec<Option<i64>>>().unwrap()));
    told
}

#[tokio::test]
async fn a_cluster_answers_as_one_server_does() {
    let (server, cluster) = (Server::start(), Cluster::start());
    let expected = story(server.url()).await;
    assert_eq!(expected.last().unwrap(), "[Some(2), None, Some(1)]");
    assert_eq!(story(cluster.url()).await, expected);
}

#[tokio::test]
async fn of_racing_operations_in_different_slots_exactly_one_applies() {
    let cluster = Cluster::start();
    let race = async |key: &str| {
        let client = Client::connect(cluster.url()).await.unwrap();
        for id in 0..200 {
            _ = client.run(once(&id.to_string(), &format!("RPUSH {key} {id}"))).await;
        }
    };
    tokio::join!(race("a"), race("b"), race("c"));
    let list = |key| cluster.query::<Vec<u32>>(&format!("LRANGE {key} 0 -1"));
    let mut applied = ["a", "b", "c"].map(list).concat();
    applied.sort_unstable();
    assert!(applied.into_iter().eq(0..200));
}

#[tokio::test]
async fn an_id_that_was_turned_away_is_free_for_another_slot() {
    let cluster = Cluster::start();
    let client = Client::builder(cluster.url()).retry(NO_RETRY).connect().await.unwrap();
    let mut ids = (0..).map(|number| format!("id-{number}"));
    let owner = cluster.first_owner("a");
    let id = ids.find(|id| cluster.first_owner(&format!("verdis:receipt:{id}")) != owner).unwrap();
    cluster.nodes[owner].run("CONFIG SET maxmemory 1");
    assert_eq!(letters(&client.run(once(&id, "INCR a")).await), "F");
    cluster.nodes[owner].run("CONFIG SET maxmemory 0");
    assert_eq!(letters(&client.run(once(&id, "INCR b")).await), "C");
    assert_eq!(letters(&client.run(once(&id, "INCR a")).await), "F");
    assert_eq!(cluster.query::<Option<i64>>("GET a"), None);
    let receipt = client.receipt(ReceiptId::new(id).for_key("a")).await.unwrap();
    assert_eq!(receipt.unwrap().state(), ReceiptState::Applied);
}

#[tokio::test]
async fn a_receipt_without_a_claim_is_honoured() {
    let cluster = Cluster::start();
    let client = Client::connect(cluster.url()).await.unwrap();
    assert_eq!(letters(&client.run(once("old", "INCR a")).await), "C");
    assert_eq!(cluster.query::<i64>("DEL verdis:receipt:old"), 1);
    assert!(client.receipt(ReceiptId::new("old").for_key("a")).await.unwrap().is_some());
    assert!(client.run(once("old", "INCR a")).await.get(0).unwrap().is_duplicate());
    assert_eq!(letters(&client.run(once("old", "INCR b")).await), "F");
}

#[tokio::test]
async fn a_batch_with_one_id_in_two_slots_is_refused() {
    let cluster = Cluster::start();
    let client = Client::connect(cluster.url()).await.unwrap();
    let mut both = once("twice", "INCR a");
    both.push(cmd("INCR b")).once("twice");
    assert_eq!(letters(&client.run(both).await), "NN");
    assert_eq!(letters(&client.run(once("twice", "INCR b")).await), "C");
}

#[tokio::test]
async fn a_full_cluster_takes_the_deletions_of_a_batch() {
    let cluster = Cluster::start();
    let client = Client::builder(cluster.url()).retry(NO_RETRY).connect().await.unwrap();
    cluster.query::<()>("SET a 1");
    cluster.nodes.iter().for_each(|node| node.run("CONFIG SET maxmemory 1"));
    let mut batch = once("one", "DEL a");
    batch.push(cmd("INCR b")).once("two");
    assert_eq!(letters(&client.run(batch).await), "CF");
}
