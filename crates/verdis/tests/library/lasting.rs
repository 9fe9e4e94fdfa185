//! Verdis's records outlast eviction and a flush of database 0, and still expire.

use std::time::Duration;

use testkit::{Cluster, Server, cmd};
use verdis::drill::Fault;
use verdis::redis::Cmd;
use verdis::{Batch, Cause, Client, ClientBuilder, Durability, ReceiptState, Receipts, Retry, Tx};

use crate::support::{NO_RETRY, Rig, as_user, code, letters, once, until};

const VOLATILE: &[&str] = &["maxmemory 1gb", "maxmemory-policy volatile-lru"];
const ANY_KEY: &[&str] = &["maxmemory 1gb", "maxmemory-policy allkeys-lru"];
/// With this, a server that has field TTLs goes the way of an older one.
const NO_FIELD_TTLS: &str = "+@all -@hash +hget +hmget +hset +hdel +hkeys +hlen +hexists";

/// Evicts every key that has a TTL.
fn evict(server: &Server) {
    server.run("SET cached 1 EX 1000");
    server.run("CONFIG SET maxmemory 1");
    testkit::wait_until("all is evicted", || !server.info("db0").contains("expires=1"));
    testkit::wait_until("all is evicted", || server.query::<i64>("EXISTS cached") == 0);
    server.run("CONFIG SET maxmemory 1gb");
}

async fn each_way(settings: fn(ClientBuilder) -> ClientBuilder) -> Vec<Rig> {
    let mut rigs = Vec::new();
    for rules in ["+@all", NO_FIELD_TTLS] {
        let server = Server::with(VOLATILE);
        let login = as_user(&server, rules);
        rigs.push(Rig::on(server, |builder| settings(login(builder))).await);
    }
    rigs
}

fn payments(count: usize) -> Batch {
    let mut batch = Batch::new();
    for number in 0..count {
        batch.push(Cmd::incr(format!("n{}", number % 3), 1)).once(format!("pay-{number}"));
    }
    batch
}

#[tokio::test]
async fn ids_apply_once_through_an_eviction() {
    for Rig { server, client, .. } in each_way(|builder| builder).await {
        let add = async |tx: &mut Tx| Ok(tx.queue(cmd("INCR t")));
        for is_repeat in [false, true] {
            let report = client.run(payments(300)).await;
            assert!(report.iter().all(|one| one.is_duplicate() == is_repeat));
            client.transaction(["t"]).once("transfer").run(add).await.into_result().ok();
            assert_eq!(client.void_id("void").await.unwrap().state(), ReceiptState::Voided);
            evict(&server);
        }
        assert_eq!(letters(&client.run(once("void", "INCR t")).await), "N");
        assert_eq!((server.number("n0"), server.number("t")), (100, 1));
        let left = client.receipt("pay-7").await.unwrap().unwrap().expires_in().unwrap();
        assert!((86_000..=86_401).contains(&left.as_secs()), "{left:?}");
    }
}

#[tokio::test]
async fn a_receipt_that_is_touched_for_the_replicas_still_outlasts_an_eviction() {
    for Rig { server, client, .. } in each_way(|builder| builder).await {
        let _replica = server.replica(&[]);
        let add = async |tx: &mut Tx| Ok(tx.queue(cmd("INCR t")));
        for expected in ["committed", "already_committed", "already_committed"] {
            let outcome = client.transaction(["t"]).once("transfer").run(add).await;
            assert_eq!(outcome.as_str(), expected);
            assert_eq!(letters(&client.run(payments(1)).await), "C");
            evict(&server);
        }
        assert_eq!((server.number("t"), server.number("n0")), (1, 1));
        let left = client.receipt("transfer").await.unwrap().unwrap().expires_in().unwrap();
        assert!((86_000..=86_401).contains(&left.as_secs()), "{left:?}");
    }
}

#[tokio::test]
async fn an_eviction_leaves_no_write_in_doubt() {
    for rig in each_way(|builder| builder.retry(NO_RETRY)).await {
        for (id, fault) in [("ran", Fault::lose_reply("INCR")), ("cut", Fault::cut_before("INCR"))]
        {
            rig.drill.inject(fault);
            let lost = rig.client.run(once(id, &format!("INCR {id}"))).await;
            assert_eq!(letters(&lost), "U");
            evict(&rig.server);
            let again = rig.client.run(lost.follow_up_including_unknown(|_| true)).await;
            assert_eq!((letters(&again).as_str(), rig.server.number(id)), ("C", 1));
        }
    }
}

#[tokio::test]
async fn a_session_and_a_sequence_outlast_an_eviction() {
    for rig in each_way(|builder| builder.exactly_once(true)).await {
        rig.drill.inject(Fault::stall("INCR"));
        let (report, ()) = tokio::join!(rig.client.run(Batch::from(cmd("INCR n"))), async {
            until("it has run", || rig.server.number("n") == 1).await;
            evict(&rig.server);
            rig.server.run("CLIENT KILL TYPE normal");
        });
        assert_eq!((letters(&report).as_str(), rig.server.number("n")), ("C", 1));

        let mut sequence = rig.client.sequence().await.unwrap();
        for _ in 0..3 {
            let mut batch = Batch::from(cmd("INCR m"));
            sequence.append(&mut batch).await.unwrap();
            assert_eq!(letters(&rig.client.run(batch).await), "C");
            evict(&rig.server);
        }
    }
}

#[tokio::test]
async fn the_note_of_a_put_back_outlasts_an_eviction_and_has_a_lifetime() {
    for rig in each_way(|builder| builder.exactly_once(true)).await {
        rig.server.run("RPUSH q a");
        rig.drill.inject(Fault::stall("BLPOP"));
        let length = || rig.server.query::<i64>("LLEN q");
        tokio::select! {
            _ = rig.client.run(cmd("BLPOP q 0")) => panic!("it had a reply"),
            () = until("it is taken", || length() == 0) => {}
        }
        until("it is back", || length() == 1).await;
        evict(&rig.server);
        let notes = rig.server.query::<Vec<String>>("KEYS verdis:session:held:*");
        assert!(!notes.is_empty());
        for note in notes {
            let deadline =
                rig.server.query::<Option<f64>>(&format!("ZSCORE verdis:expiry: {note}"));
            let field_ttl =
                || rig.server.query::<Vec<i64>>(&format!("HTTL {note} FIELDS 1 closed"));
            assert!(deadline.is_some() || field_ttl()[0] > 0);
        }
    }
}

#[tokio::test]
async fn a_replay_that_is_no_job_outlasts_an_eviction_and_leaves_nothing() {
    for rules in ["+@all", "+@all -@sortedset"] {
        let server = std::sync::Arc::new(Server::with(VOLATILE));
        let builder = as_user(&server, rules)(Client::builder(server.url()));
        let (client, evicting) = (builder.connect().await.unwrap(), server.clone());
        server.add_entries("s", 1..=30);
        let replay = client.replay("s", ..).page_entries(10).on_progress(move |_| evict(&evicting));
        replay.run(client.stream_sink("copy")).await.unwrap();
        assert!(server.entry_numbers("copy").into_iter().eq(1..=30));
        assert_eq!(server.query::<Vec<String>>("KEYS verdis:*"), [""; 0]);
    }
}

/// A slot that migrates refuses a new deadline in the same way as this ACL.
#[tokio::test]
async fn a_cursor_whose_deadline_cannot_be_renewed_gets_no_ttl() {
    let rig = each_way(|builder| builder).await.pop().unwrap();
    let (mut sequence, mut batch) =
        (rig.client.sequence().await.unwrap(), Batch::from(cmd("INCR n")));
    sequence.append(&mut batch).await.unwrap();
    rig.drill.inject(Fault::stall("INCR"));
    let (report, ()) = tokio::join!(rig.client.run(batch), async {
        until("it has run", || rig.server.number("n") == 1).await;
        rig.server.run("ACL SETUSER app -zadd");
        rig.server.run("CLIENT KILL TYPE normal");
    });
    assert_eq!((letters(&report).as_str(), rig.server.number("n")), ("C", 1));
    assert!(rig.server.info("db0").contains("expires=0"));
}

#[tokio::test]
async fn a_user_without_the_rights_for_lifetimes_gives_no_ttl_to_a_receipt_that_it_finds() {
    for Rig { server, client, .. } in each_way(|builder| builder).await {
        let _replica = server.replica(&[]);
        let add = async |tx: &mut Tx| Ok(tx.queue(cmd("INCR t")));
        client.transaction(["t"]).once("transfer").run(add).await.into_result().unwrap();
        server.run(&format!("ACL SETUSER app {NO_FIELD_TTLS} -@sortedset"));
        let outcome = client.transaction(["t"]).once("transfer").run(add).await;
        assert_eq!(outcome.as_str(), "already_committed");
        assert!(server.info("db0").contains("expires=0"));
    }
}

#[tokio::test]
async fn without_info_a_full_server_gives_no_ttl_to_the_receipt_of_a_deletion() {
    let server = Server::with(VOLATILE);
    let login = as_user(&server, &format!("{NO_FIELD_TTLS} -info"));
    let client = login(Client::builder(server.url())).connect().await.unwrap();
    server.run("RPUSH list a b");
    server.run("CONFIG SET maxmemory 1");
    for _ in 0..2 {
        assert_eq!(letters(&client.run(once("pop", "LPOP list")).await), "C");
    }
    assert_eq!(server.query::<i64>("LLEN list"), 1);
}

#[tokio::test]
async fn records_without_a_ttl_still_go_away() {
    let brief =
        |builder: ClientBuilder| builder.receipts(Receipts::new().ttl(Duration::from_secs(1)));
    for Rig { server, client, .. } in each_way(brief).await {
        client.run(payments(300)).await.to_result().unwrap();
        let (mut sequence, mut batch) = (client.sequence().await.unwrap(), payments(3));
        sequence.append(&mut batch).await.unwrap();
        client.run(batch).await.to_result().unwrap();
        while client.receipt("pay-299").await.unwrap().is_some() {
            tokio::task::yield_now().await;
        }
        // The id is free again, whether or not its receipt has been removed yet.
        client.run(once("pay-299", "INCR other")).await.to_result().unwrap();
        assert_eq!(server.number("other"), 1);
        let is_old = |key: &String| key.contains("sequence") || key.contains("pay-1");
        let started = std::time::Instant::now();
        while server.query::<Vec<String>>("KEYS verdis:*").iter().any(is_old) {
            assert!(started.elapsed() < Duration::from_secs(60));
            client.run(once("later", "INCR later")).await.to_result().unwrap();
        }
    }
}

#[tokio::test]
async fn receipts_with_a_ttl_are_honoured_and_a_cursor_follows_the_policy() {
    let server = Server::start();
    let connect = async || Client::connect(server.url()).await.unwrap();
    let before = connect().await;
    before.run(payments(3)).await.to_result().unwrap();
    let ticket = before.sequence().await.unwrap().ticket();
    for (done, policy) in ["noeviction", "volatile-lru", "noeviction"].into_iter().enumerate() {
        server.run(&format!("CONFIG SET maxmemory-policy {policy}"));
        let client = connect().await;
        assert!(client.run(payments(3)).await.iter().all(|one| one.is_duplicate()));
        let (mut sequence, mut batch) = (client.resume_sequence(&ticket).unwrap(), payments(1));
        for _ in 0..done {
            assert_eq!(sequence.skip(&batch).await.unwrap(), [0; 0]);
        }
        sequence.append(&mut batch).await.unwrap();
        client.run(batch).await.to_result().unwrap();
        let cursor: Vec<String> = server.query("KEYS verdis:sequence:*");
        let has_ttl = server.query::<i64>(&format!("PTTL {}", cursor[0])) > 0;
        assert_eq!(has_ttl, policy == "noeviction");
    }
    assert_eq!(server.number("n0"), 4);
}

#[tokio::test]
async fn an_id_is_refused_if_the_acl_allows_only_a_receipt_that_would_be_evicted() {
    let server = Server::with(VOLATILE);
    let login = as_user(&server, &format!("{NO_FIELD_TTLS} -zadd"));
    let client = login(Client::builder(server.url())).connect().await.unwrap();
    let report = client.run(once("a", "INCR n")).await;
    assert_eq!((letters(&report).as_str(), code(&report, 0)), ("F", "NOPERM"));
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[tokio::test]
async fn a_full_server_still_takes_a_deletion_under_an_id() {
    for Rig { server, client, .. } in each_way(|builder| builder.retry(NO_RETRY)).await {
        server.run("SET old 1");
        server.run("CONFIG SET maxmemory 1");
        assert_eq!(code(&client.run(once("a", "INCR n")).await, 0), "OOM");
        assert_eq!(letters(&client.run(once("b", "DEL old")).await), "C");
        assert_eq!(server.query::<i64>("EXISTS n old"), 0);
    }
}

#[tokio::test]
async fn ids_and_tallies_are_refused_where_any_key_can_be_evicted() {
    for is_assumed in [false, true] {
        let server = Server::with(ANY_KEY);
        server.add_entries("s", 1..=3);
        let builder = Client::builder(server.url()).exactly_once(true);
        let receipts = Receipts::new().assume_no_eviction(is_assumed);
        let client = builder.receipts(receipts).connect().await.unwrap();
        let add = async |tx: &mut Tx| Ok(tx.queue(cmd("INCR n")));
        let errors = [
            client.run(once("a", "INCR n")).await.to_result().err().map(|error| error.cause()),
            client.void_id("b").await.err().map(|error| error.cause()),
        ];
        assert_eq!(errors, [(!is_assumed).then_some(Cause::Unsupported); 2]);
        let committed = client.transaction(["n"]).once("c").run(add).await.as_str() == "committed";
        let consumed = client.consume(["s"], "g").drain(true).run(client.stream_sink("copy")).await;
        assert_eq!((committed, consumed.is_ok()), (is_assumed, is_assumed));
        let applied = (server.number("n"), server.entry_numbers("copy").len());
        assert_eq!(applied, if is_assumed { (2, 3) } else { (0, 0) });

        // A session, and a transaction in one, use their records only for their own retries.
        assert_eq!(letters(&client.run(Batch::from(cmd("INCR m"))).await), "C");
        assert_eq!(client.transaction(["n"]).run(add).await.as_str(), "committed");
    }
}

#[tokio::test]
async fn a_flush_of_database_0_does_not_repeat_a_write_to_another() {
    for lines in [&[][..], VOLATILE] {
        let server = Server::with(lines);
        let rig = Rig::on(server, |builder| builder.retry(NO_RETRY).database(1)).await;
        let data = Client::builder(rig.server.url()).database(1).connect().await.unwrap();
        let count = async || data.run(Batch::from(cmd("GET n"))).await.decode::<i64>().unwrap();
        rig.drill.inject(Fault::lose_reply("INCR"));
        let lost = rig.client.run(once("a", "INCR n")).await;
        rig.server.run("FLUSHDB");
        assert!(data.receipt("a").await.unwrap().is_some());
        let again = rig.client.run(lost.follow_up_including_unknown(|_| true)).await;
        assert_eq!((letters(&lost) + &letters(&again), count().await), ("UC".to_owned(), 1));
        rig.server.run("FLUSHDB");
        assert!(data.run(once("a", "INCR n")).await.get(0).unwrap().is_duplicate());

        let mut batch = Batch::from(cmd("INCR n"));
        rig.client.sequence().await.unwrap().append(&mut batch).await.unwrap();
        rig.drill.inject(Fault::lose_reply("INCR"));
        let lost = rig.client.run(batch).await;
        rig.server.run("FLUSHDB");
        let again = rig.client.run(lost.follow_up_including_unknown(|_| true)).await;
        assert_eq!((letters(&again).as_str(), count().await), ("U", 2));
    }
}

#[tokio::test]
async fn on_a_cluster_an_id_and_its_claim_outlast_an_eviction() {
    let cluster = Cluster::with(false, VOLATILE);
    let client = Client::connect(cluster.url()).await.unwrap();
    client.run(payments(300)).await.to_result().unwrap();
    for node in &cluster.nodes {
        node.run("CONFIG SET maxmemory 1");
        node.run("DBSIZE");
        node.run("CONFIG SET maxmemory 1gb");
        assert!(node.info("db0").contains("expires=0"));
    }
    assert!(client.run(payments(300)).await.iter().all(|one| one.is_duplicate()));
    assert_eq!(code(&client.run(once("pay-0", "INCR elsewhere")).await, 0), "IDCONFLICT");
    assert_eq!(cluster.query::<i64>("GET n0"), 100);
}

#[tokio::test]
async fn a_migration_loses_no_receipt_and_finds_no_second_index() {
    for rules in ["+@all", NO_FIELD_TTLS] {
        let cluster = Cluster::start();
        let logins: Vec<_> = cluster.nodes.iter().map(|node| as_user(node, rules)).collect();
        let connect =
            || logins[0](Client::builder(cluster.url())).retry(Retry::new().attempts(3)).connect();
        assert_eq!(letters(&connect().await.unwrap().run(once("old", "INCR a")).await), "C");
        for node in &cluster.nodes {
            node.run("CONFIG SET maxmemory-policy volatile-lru");
        }
        let client = connect().await.unwrap();
        assert_eq!(letters(&client.run(once("new", "INCR a")).await), "C");

        let (slot, from) = (cluster.slot("a"), cluster.first_owner("a"));
        let to = (from + 1) % 3;
        cluster.begin_migration(slot, from, to);
        // This duplicate would write its receipt anew, and the claim of the other id is in the slot.
        let mut touches = once("old", "INCR a");
        touches.durability(Durability::replicas(1).timeout(Duration::from_millis(1)));
        _ = client.run(touches).await;
        _ = client.run(once("{a}", "INCR b")).await;
        cluster.finish_migration(slot, from, to);
        assert!(client.run(once("old", "INCR a")).await.get(0).unwrap().is_duplicate());
        assert_eq!(cluster.query::<i64>("GET a"), 2);
    }
}

#[tokio::test]
async fn a_full_cluster_removes_the_records_that_are_due() {
    let cluster = Cluster::with(false, VOLATILE);
    let logins: Vec<_> = cluster.nodes.iter().map(|node| as_user(node, NO_FIELD_TTLS)).collect();
    let brief = Receipts::new().ttl(Duration::from_secs(1));
    let builder = logins[0](Client::builder(cluster.url())).retry(NO_RETRY).receipts(brief);
    let client = builder.connect().await.unwrap();
    assert_eq!(letters(&client.run(once("{a}1", "INCR a")).await), "C");
    let node = &cluster.nodes[cluster.first_owner("a")];
    node.run("CONFIG SET maxmemory 1");
    let started = std::time::Instant::now();
    while node.query::<i64>("DBSIZE") > 1 {
        assert!(started.elapsed() < Duration::from_secs(60));
        assert_eq!(letters(&client.run(once("{a}2", "INCR a")).await), "N");
    }
}
