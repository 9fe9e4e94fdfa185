//! A session's blocking pops deliver each element once.

use testkit::{Cable, Cluster, Hosted, Server, cmd, pipe};
use verdis::drill::Fault;
use verdis::redis::AsyncCommands;
use verdis::{Client, Verdict};

use crate::support::{Rig, letters, until};

async fn blocked(server: &Server, clients: u32) {
    until("the pops wait", || server.info("blocked_clients") == clients.to_string()).await;
}

async fn pop(client: &Client, keys: &[&str]) -> String {
    let popped: (String, String) = client.clone().blpop(keys, 0.0).await.unwrap();
    format!("{} {}", popped.0, popped.1)
}

#[tokio::test]
async fn a_lost_reply_loses_the_element_only_without_a_session() {
    for (is_guarded, expected) in [(false, ("U", 1)), (true, ("C", 1))] {
        let rig = Rig::with(|builder| builder.exactly_once(is_guarded)).await;
        rig.server.run("RPUSH q a b");
        rig.drill.inject(Fault::lose_reply("BLPOP"));
        let report = rig.client.run(cmd("BLPOP q 0")).await;
        assert_eq!((letters(&report).as_str(), rig.server.query::<i64>("LLEN q")), expected);
        assert_eq!(rig.drill.fired(), 1);
    }
}

#[tokio::test]
async fn an_element_that_went_to_a_dead_link_is_delivered() {
    let server = Server::start();
    let cable = Cable::before(&server);
    let client = Client::builder(cable.url()).exactly_once(true).connect().await.unwrap();
    let push = async {
        blocked(&server, 1).await;
        cable.silence();
        server.run("RPUSH q a");
        assert_eq!(server.query::<i64>("LLEN q"), 0);
        cable.hang_up_on_clients();
    };
    assert_eq!(tokio::join!(pop(&client, &["q"]), push).0, "q a");
}

#[tokio::test]
async fn a_dropped_pop_puts_its_element_back_where_it_was() {
    let rig = Rig::with(|builder| builder.exactly_once(true)).await;
    rig.server.run("RPUSH q a b");
    rig.drill.inject(Fault::stall("BLPOP"));
    let list = || rig.server.query::<Vec<String>>("LRANGE q 0 -1");
    tokio::select! {
        _ = pop(&rig.client, &["q"]) => panic!("it had a reply"),
        () = until("it is taken", || list() == ["b"]) => {}
    }
    until("it is back", || list() == ["a", "b"]).await;
    assert_eq!(pop(&rig.client, &["q"]).await, "q a");
    assert_eq!((list(), rig.client.stats().unknown_writes), (vec!["b".to_owned()], 0));
}

#[tokio::test]
async fn a_put_back_does_not_follow_a_failover_that_has_undone_its_pop() {
    let Hosted { old, new, endpoint } = Hosted::start();
    new.run("REPLICAOF NO ONE");
    let client = Client::builder(endpoint.url()).exactly_once(true).connect().await.unwrap();
    let mut unread = Box::pin(pop(&client, &["q"]));
    tokio::select! {
        _ = &mut unread => panic!("it had a reply"),
        () = blocked(&old, 1) => {}
    }
    endpoint.hold("\r\nverdis-put-back\r\n", 0);
    [&old, &new].iter().for_each(|server| server.run("RPUSH q a"));
    until("it is taken", || old.query::<Vec<String>>("KEYS *held*").is_empty()).await;
    drop(unread);
    until("it is on its way back", || endpoint.is_holding()).await;
    old.run(&format!("REPLICAOF 127.0.0.1 {}", testkit::free_port()));
    endpoint.move_to(&new);
    endpoint.release();
    until("the new master has been asked", || new.calls("eval") > 0).await;
    assert_eq!(new.query::<Vec<String>>("LRANGE q 0 -1"), ["a"]);
}

#[tokio::test]
async fn a_pop_keeps_its_place_in_a_batch() {
    let rig = Rig::with(|builder| builder.exactly_once(true)).await;
    let report = rig
        .client
        .run(pipe(&["RPUSH q a", "BLPOP q 0", "LLEN q", "BLPOP q 0.01", "RPUSH q b"]))
        .await;
    assert!(report.iter().take(3).all(|op| op.verdict() == Verdict::Confirmed));
    let replies: Vec<_> =
        report.iter().map(|op| format!("{:?}", op.reply().unwrap().to_value())).collect();
    assert!(replies[1].contains('a') && replies[2..] == ["int(0)", "nil", "int(1)"], "{replies:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_waiting_pop_follows_its_slot() {
    let cluster = Cluster::start();
    let client = Client::builder(cluster.url()).exactly_once(true).connect().await.unwrap();
    let (slot, from) = (cluster.slot("q"), cluster.first_owner("q"));
    let to = (from + 1) % 3;
    let push = async {
        blocked(&cluster.nodes[from], 1).await;
        cluster.migrate(slot, from, to);
        cluster.nodes[to].run("RPUSH {q}2 a");
    };
    assert_eq!(tokio::join!(pop(&client, &["{q}1", "{q}2"]), push).0, "{q}2 a");
    assert_eq!(letters(&client.run(cmd("BLPOP a b 0.01")).await), "F");
}
