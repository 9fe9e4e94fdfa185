//! An address that spreads keys over shards by itself.

use testkit::{Cluster, Server, cmd};
use verdis::drill::Fault;
use verdis::{Client, ReceiptId, ReceiptState};

use crate::support::{Rig, letters, once};

/// Writes a receipt, an audit trail and a checkpoint, all for the tag `t`.
async fn store_everything(client: &Client, source: &Server) {
    let mut batch = once("id", "INCR {t}n");
    batch.actor("me");
    assert_eq!(letters(&client.run(batch).await), "C");
    let transaction = client.transaction(["{t}n"]).once("tx");
    transaction.run(async |tx| Ok(tx.queue(cmd("INCR {t}n")))).await.into_result().unwrap();
    let replay = Client::connect(source.url()).await.unwrap().replay("s", ..).job("copy");
    replay.run(client.stream_sink("{t}copy")).await.unwrap();
}

#[tokio::test]
async fn stored_keys_get_the_tag_that_they_have_on_a_cluster() {
    let (source, cluster) = (Server::start(), Cluster::start());
    source.add_entries("s", 1..=3);
    let rig = Rig::with(|builder| builder.sharded(true)).await;
    rig.drill.inject(Fault::lose_reply("INCR"));
    store_everything(&rig.client, &source).await;
    rig.settle(1).await;
    store_everything(&Client::connect(cluster.url()).await.unwrap(), &source).await;

    // The claims of ids have no tag.
    let keys = |server: &Server| server.query::<std::collections::BTreeSet<String>>("KEYS *{*");
    assert_eq!(keys(&rig.server), keys(&cluster.nodes[cluster.first_owner("t")]));
    assert!(keys(&rig.server).iter().all(|key| cluster.slot(key) == cluster.slot("t")));
    assert!(keys(&rig.server).len() >= 6 && rig.server.number("{t}n") == 2);
    let receipt = rig.client.receipt(ReceiptId::new("id").for_key("t")).await.unwrap();
    assert_eq!(receipt.unwrap().state(), ReceiptState::Applied);
    assert_eq!(rig.client.audit_trail("{t}n").await.unwrap().len(), 1);
}
