//! Consumer groups: stalls, cuts, slots, and the size of the tally.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use testkit::{Cluster, Server};
use verdis::consume::Consume;
use verdis::drill::Fault;
use verdis::redis::streams::StreamPendingReply;
use verdis::redis::{Cmd, ProtocolVersion};
use verdis::replay::sink::{Commands, JsonFile, Sqlite};
use verdis::replay::{Entry, SinkError};
use verdis::{Cause, Client};

use crate::support::{Rig, until};

fn number(entry: &Entry) -> u64 {
    entry.text("n").unwrap().parse().unwrap()
}

fn drain(client: &Client) -> Consume {
    client.consume(["s"], "g").drain(true).claim_after(Duration::ZERO)
}

/// Pushes each entry's number on the list `key`.
fn pushes(client: &Client, key: fn(u64) -> String) -> Commands {
    client.commands_sink("list", move |entry, batch| {
        Ok(_ = batch.push(Cmd::rpush(key(number(entry)), number(entry))))
    })
}

fn one_list(_: u64) -> String {
    "list".to_owned()
}

fn pending(server: &Server) -> usize {
    server.query::<StreamPendingReply>("XPENDING s g").count()
}

#[tokio::test]
async fn a_page_that_reaches_the_target_after_any_delay_applies_nothing() {
    let (source, target) = (Server::start(), Rig::start().await);
    let client = Client::connect(source.url()).await.unwrap();
    source.add_entries("s", 1..=3000);
    source.run("XGROUP CREATE s g 0");
    target.drill.inject(Fault::hold("EVALSHA").after(2));
    let stalled = client.consume(["s"], "g").run(pushes(&target.client, one_list));
    let stalled = tokio::spawn(stalled);
    until("its page is held", || target.drill.fired() == 1).await;
    stalled.abort();
    drain(&client).page_entries(7).run(pushes(&target.direct, one_list)).await.unwrap();
    target.drill.release();
    target.settle(1).await;
    assert!(target.server.query::<Vec<u64>>("LRANGE list 0 -1").into_iter().eq(1..=3000));
}

#[tokio::test]
async fn lost_replies_cost_neither_order_nor_deliveries() {
    for protocol in [ProtocolVersion::RESP2, ProtocolVersion::RESP3] {
        let rig = Rig::with(|builder| builder.protocol(protocol)).await;
        rig.server.add_entries("s", 1..=500);
        rig.drill.inject(Fault::lose_reply("EXEC").after(2).times(2));
        rig.drill.inject(Fault::lose_reply("EVALSHA").after(3).times(2));
        let consume = drain(&rig.client).claim_after(Duration::from_secs(3600)).max_deliveries(1);
        let consume = consume.dead_letter_stream("dead").page_entries(50);
        let summary = consume.run(pushes(&rig.client, one_list)).await.unwrap();
        rig.settle(4).await;
        assert_eq!((summary.delivered(), summary.duplicates(), pending(&rig.server)), (500, 0, 0));
        assert!(rig.server.query::<Vec<u64>>("LRANGE list 0 -1").into_iter().eq(1..=500));
    }
}

#[tokio::test]
async fn a_tally_stays_small_although_an_old_entry_stays_pending() {
    let server = Server::start();
    let client = Client::connect(server.url()).await.unwrap();
    server.add_entries("s", 1..=2000);
    server.run("XGROUP CREATE s g 0");
    let database = server.folder().join("db");
    let mut sqlite = Sqlite::with(database, |_, _| Ok(())).unwrap();
    let mut redis = pushes(&client, one_list);
    // On a slow machine, the default time would pass and the old entry be claimed.
    let take_one = || client.consume(["s"], "g").claim_after(Duration::from_secs(3600)).limit(1);
    for round in 0..200 {
        // Another program takes entries too, and never finishes the first.
        server.run("XREADGROUP GROUP g other COUNT 1 STREAMS s >");
        server.run(&format!("XACK s g {}-0", (round * 3 + 1).max(2)));
        take_one().run(&mut redis).await.unwrap();
        take_one().run(&mut sqlite).await.unwrap();
    }
    let spans = server.query::<String>("HGET verdis:tally:g/s done").split(' ').count() / 2;
    assert!(spans <= 16 && server.query::<u64>("HLEN verdis:tally:g/s") < 60, "{spans}");
    let length = "SELECT json_array_length(tally, '$.done') FROM verdis_tallies";
    assert!(sqlite.connection().query_row(length, [], |row| row.get::<_, u32>(0)).unwrap() <= 16);
    let summary = drain(&client).limit(1).run(&mut redis).await.unwrap();
    assert_eq!((summary.delivered(), server.query::<u64>("LINDEX list -1")), (1, 1));
}

#[tokio::test]
async fn an_entry_that_applied_in_part_never_runs_again() {
    let rig = Rig::start().await;
    rig.server.add_entries("s", 1..=3);
    rig.server.run("SET list:1 text");
    rig.drill.inject(Fault::lose_reply("EVAL").after(1));
    let sink = rig.client.commands_sink("count", |entry, batch| {
        batch.push(Cmd::incr("count", 1));
        Ok(_ = batch.push(Cmd::rpush(format!("list:{}", number(entry)), 1)))
    });
    let dead = Arc::new(Mutex::new(Vec::new()));
    let kept = dead.clone();
    let keep = move |entry: &Entry, _: &SinkError| Ok(kept.lock().unwrap().push(number(entry)));
    drain(&rig.client).dead_letter(keep).run(sink).await.unwrap();
    rig.settle(1).await;
    assert_eq!((rig.server.number("count"), pending(&rig.server)), (3, 0));
    assert_eq!(*dead.lock().unwrap(), [1]);
}

#[tokio::test]
async fn rivals_apply_each_entry_once_in_any_slot_while_slots_move() {
    let cluster = Cluster::start();
    let (owner, key) = (cluster.first_owner("s"), |n| format!("list:{}", n % 10));
    cluster.nodes[owner].add_entries("s", 1..=3000);
    cluster.nodes[owner].run("XGROUP CREATE s g 0");
    let client = Client::connect(cluster.url()).await.unwrap();
    let rival = || tokio::spawn(drain(&client).page_entries(40).run(pushes(&client, key)));
    let rivals = [rival(), rival(), rival()];
    until("they have begun", || cluster.query::<usize>("LLEN list:0") > 5).await;
    for name in ["s", "list:3"] {
        let from = cluster.first_owner(name);
        cluster.migrate(cluster.slot(name), from, (from + 1) % 3);
    }
    for rival in rivals {
        rival.await.unwrap().unwrap();
    }
    let lists = (0..10).flat_map(|n| cluster.query::<Vec<u64>>(&format!("LRANGE {} 0 -1", key(n))));
    let mut applied: Vec<_> = lists.collect();
    applied.sort_unstable();
    assert!(applied.into_iter().eq(1..=3000));
}

#[tokio::test]
async fn in_order_a_late_page_changes_nothing_and_a_failure_holds_back_its_key() {
    let (source, target) = (Server::start(), Rig::start().await);
    let client = Client::connect(source.url()).await.unwrap();
    source.add_entries("s", 1..=300);
    target.drill.inject(Fault::hold("EVALSHA").after(2));
    let stalled = client.consume(["s"], "g").order_by("none").claim_after(Duration::ZERO);
    let stalled = tokio::spawn(stalled.run(pushes(&target.client, one_list)));
    until("its page is held", || target.drill.fired() == 1).await;
    stalled.abort();
    let sink = target.direct.commands_sink("list", |entry, batch| {
        if number(entry).is_multiple_of(100) && entry.deliveries() < 3 {
            return Err(SinkError::new("not yet"));
        }
        Ok(_ = batch.push(Cmd::rpush("list", number(entry))))
    });
    drain(&client).order_by("none").run(sink).await.unwrap();
    target.drill.release();
    target.settle(1).await;
    assert!(target.server.query::<Vec<u64>>("LRANGE list 0 -1").into_iter().eq(1..=300));
}

#[tokio::test]
async fn in_order_an_entry_waits_for_an_earlier_one_in_another_slot() {
    let cluster = Cluster::start();
    cluster.nodes[cluster.first_owner("s")].add_entries("s", 1..=9);
    cluster.query::<()>("SET list:6 text");
    let client = Client::connect(cluster.url()).await.unwrap();
    let consume = drain(&client).order_by("event").max_deliveries(2).page_entries(4);
    let ended = consume.run(pushes(&client, |n| format!("list:{n}"))).await.unwrap_err();
    assert_eq!(ended.summary().unwrap().left_pending(), 1);
    let lengths = [5, 7, 8, 9].map(|n| cluster.query::<u64>(&format!("LLEN list:{n}")));
    assert_eq!(lengths, [1, 0, 1, 1]);
}

#[tokio::test]
async fn in_order_unclear_failures_of_few_keys_are_an_outage_too() {
    let server = Server::start();
    let client = Client::connect(server.url()).await.unwrap();
    server.add_entries("s", 1..=50);
    let consume = drain(&client).order_by("none").max_deliveries(1).outage_after(3);
    let consume = consume.dead_letter_stream("dead").give_up_after(Duration::ZERO);
    let ended = consume
        .for_each(|_| Err(verdis::internal::unclear(SinkError::new("500"), 100)))
        .await
        .unwrap_err();
    assert_eq!((ended.error().cause(), server.query::<u64>("XLEN dead")), (Cause::Unreachable, 2));
}

#[tokio::test]
async fn a_consumer_waits_on_streams_in_several_slots() {
    let cluster = Cluster::start();
    let client = Client::connect(cluster.url()).await.unwrap();
    let (keys, mut seen) = (["a", "b", "c"], Vec::new());
    let consume =
        client.consume(keys, "g").limit(3).for_each(|entry| Ok(seen.push(entry.idempotency_key())));
    let produce = async {
        for key in keys {
            let node = &cluster.nodes[cluster.first_owner(key)];
            until("it waits", || node.info("blocked_clients") != "0").await;
            node.add_entries(key, 1..=1);
        }
    };
    tokio::join!(consume, produce).0.unwrap();
    seen.sort_unstable();
    assert_eq!(seen, ["a/1-0", "b/1-0", "c/1-0"]);
}

#[test]
fn a_blocking_consumer_drains_and_refuses_a_file_that_would_start_afresh() {
    let server = Server::start();
    server.add_entries("s", 1..=3);
    let client = verdis::blocking::Client::connect(server.url()).unwrap();
    let drain = || client.consume(["s"], "g").drain(true);
    let refused = drain().run(JsonFile::new(server.folder().join("f"))).unwrap_err();
    assert_eq!(refused.error().cause(), Cause::Invalid);
    let mut seen = Vec::new();
    let summary = drain().for_each(|entry| Ok(seen.push(number(entry)))).unwrap();
    assert_eq!((seen, summary.is_drained(), pending(&server)), (vec![1, 2, 3], true, 0));
}
