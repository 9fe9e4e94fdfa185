//! A Cluster, through migrations and with a silent node.

use std::time::Duration;

use testkit::{Cluster, cmd, pipe};
use verdis::redis::{self, Cmd};
use verdis::{Batch, Cause, Client, ReceiptId, Retry, Verdict};

use crate::support::{code, letters, once, until};
use crate::transactions::add_one;

/// The key's slot, its owner, and another master.
fn places(cluster: &Cluster, key: &str) -> (u16, usize, usize) {
    let from = cluster.first_owner(key);
    (cluster.slot(key), from, (from + 1) % 3)
}

#[tokio::test]
async fn batches_are_split_by_node_and_a_silent_one_costs_only_its_own() {
    let cluster = Cluster::start();
    let dead_seed = format!("redis://127.0.0.1:{}", testkit::free_port());
    let client = Client::builder(dead_seed)
        .seed(cluster.url())
        .timeout(Duration::from_secs(1))
        .window(40)
        .connect()
        .await
        .unwrap();
    let batch = |count, command: fn(usize) -> Cmd| {
        (0..count)
            .fold(redis::pipe(), |mut pipeline, index| pipeline.add_command(command(index)).clone())
    };
    assert!(
        client
            .run(batch(1000, |index| Cmd::set(format!("k{index}"), index)))
            .await
            .to_result()
            .is_ok()
    );
    assert_eq!(cluster.nodes.iter().map(|node| node.query::<usize>("DBSIZE")).sum::<usize>(), 1000);

    let report = client.run(pipe(&["MSET k1 1 k2 2", "PING", "NOSUCH", "ZUNION 1 z"])).await;
    assert_eq!((letters(&report).as_str(), code(&report, 0)), ("FCFC", "CROSSSLOT"));
    for line in ["FLUSHDB", "SCAN 0", "KEYS *", "DBSIZE", "SCRIPT FLUSH"] {
        assert_eq!(
            client.run(cmd(line)).await.get(0).unwrap().cause(),
            Some(Cause::Invalid),
            "{line}"
        );
    }

    let owners: Vec<_> = (0..300).map(|index| cluster.first_owner(&format!("k{index}"))).collect();
    cluster.nodes[1].signal("STOP");
    let report = client.run(batch(300, |index| Cmd::get(format!("k{index}")))).await;
    for (op, owner) in report.iter().zip(owners) {
        match owner {
            1 => assert_eq!(op.cause(), Some(Cause::Timeout)),
            _ => assert_eq!(op.decode::<usize>().unwrap(), op.index()),
        }
    }
    assert!((1..=40).contains(&report.count(Verdict::Unknown)));
}

#[tokio::test]
async fn only_the_redirected_command_is_sent_again() {
    let cluster = Cluster::start();
    let client = Client::connect(cluster.url()).await.unwrap();
    assert_eq!(cluster.first_owner("a"), cluster.first_owner("d"));
    let (slot, from, to) = places(&cluster, "a");
    let attempts = async |batch: Batch| {
        let report = client.run(batch).await;
        report.to_result().unwrap();
        report.iter().map(verdis::Operation::attempts).collect::<Vec<_>>()
    };
    let script = |body: &str| Batch::from(redis::cmd("EVAL").arg(body).arg(1).arg("a"));
    assert_eq!(attempts(pipe(&["INCR a", "INCR d"]).into()).await, [1, 1]);
    cluster.begin_migration(slot, from, to);
    cluster.move_keys(&["a"], from, to);
    assert_eq!(attempts(pipe(&["INCR a", "INCR d", "INCR a"]).into()).await, [2, 1, 2]);
    assert_eq!(attempts(pipe(&["INCR a", "INCR a"]).atomic().into()).await, [2, 2]);
    cluster.finish_migration(slot, from, to);
    assert_eq!(attempts(script("return redis.call('INCR', KEYS[1])")).await, [2]);
    assert_eq!(attempts(pipe(&["INCR a", "INCR d"]).into()).await, [1, 1]);

    let fake = format!(
        "redis.call('INCR', KEYS[1]) return redis.error_reply('MOVED {slot} 127.0.0.1:{}')",
        cluster.nodes[to].port()
    );
    assert!(client.run(script(&fake)).await.get(0).unwrap().failure().unwrap().effects_possible());
    assert_eq!((cluster.query::<i64>("GET a"), cluster.query::<i64>("GET d")), (8, 3));
}

#[tokio::test]
async fn a_redirected_command_never_falls_behind_a_later_one_on_its_key() {
    let cluster = Cluster::start();
    let client = Client::connect(cluster.url()).await.unwrap();
    assert!(client.run(cmd("MSET {t}a 0 {t}b 0")).await.to_result().is_ok());
    let (slot, from, to) = places(&cluster, "t");
    cluster.begin_migration(slot, from, to);
    cluster.move_keys(&["{t}b"], from, to);
    let report = client.run(pipe(&["MSET {t}a 1 {t}b 1", "SET {t}a 2"])).await;
    assert_eq!(letters(&report), "FC");
    assert!(!report.get(0).unwrap().failure().unwrap().effects_possible());
    cluster.finish_migration(slot, from, to);
    assert_eq!(cluster.query::<(i64, i64)>("MGET {t}a {t}b"), (2, 0));
}

#[tokio::test]
async fn receipts_and_trails_live_in_their_keys_slot_and_wait_out_a_migration() {
    let cluster = Cluster::start();
    let client = Client::builder(cluster.url()).actor("app").connect().await.unwrap();
    for key in ["plain", "{tag}x", "odd{}{a}", "}{", "open{"] {
        for is_duplicate in [false, true] {
            let report = client.run(once(key, &format!("INCR {key}"))).await;
            assert_eq!(
                (report.decode::<(i64,)>().unwrap(), report.get(0).unwrap().is_duplicate()),
                ((1,), is_duplicate)
            );
        }
        assert!(client.receipt(ReceiptId::new(key).for_key(key)).await.unwrap().is_some());
        assert_eq!(client.audit_trail(key).await.unwrap().len(), 1);
    }
    assert!(client.receipt("plain").await.unwrap().is_some());
    assert_eq!(code(&client.run(once("cross", "MSET a 1 b 2")).await, 0), "CROSSSLOT");

    let (slot, from, to) = places(&cluster, "plain");
    cluster.begin_migration(slot, from, to);
    let refusals = || {
        cluster
            .nodes
            .iter()
            .map(|node| node.info("total_error_replies").parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let before = refusals();
    let waiting = tokio::spawn(client.run(once("during", "INCR plain")));
    until("it was refused a few times", || refusals() > before + 3).await;
    cluster.finish_migration(slot, from, to);
    assert_eq!(waiting.await.unwrap().decode::<(i64,)>().unwrap(), (2,));
}

#[tokio::test]
async fn transactions_are_pinned_to_a_slot_and_follow_it() {
    let cluster = Cluster::start();
    let client = Client::connect(cluster.url()).await.unwrap();
    let crossing = client
        .transaction(["a", "b"])
        .run(async |tx| add_one(tx, "a").await)
        .await
        .into_result()
        .unwrap_err();
    assert!(
        crossing.to_string().contains("hash tag")
            && cluster.nodes.iter().all(|node| node.calls("watch") == 0)
    );
    let stray = client.transaction(["a"]).run(async |tx| Ok(tx.queue(cmd("SET b 1")))).await;
    assert_eq!(stray.into_result().unwrap_err().code(), Some("CROSSSLOT"));
    let update = |id: &str| {
        client.transaction([""; 0]).once(id).explain(true).run(async |tx| add_one(tx, "{t}n").await)
    };
    assert_eq!(update("1").await.into_result().unwrap(), 1);

    // The watched key is absent, and appears on the importing node, where this WATCH cannot see it.
    let (slot, from, to) = places(&cluster, "t");
    let outcome = client.transaction(["{t}lock"]).retry(Retry::new().attempts(3)).run(async |tx| {
        let is_locked: bool = cmd("EXISTS {t}lock").query_async(tx).await?;
        if tx.attempt() == 1 {
            cluster.begin_migration(slot, from, to);
            pipe(&["ASKING", "SET {t}lock 1"]).exec(&mut cluster.nodes[to].connect()?)?;
        }
        (!is_locked).then(|| tx.queue(cmd("INCR {t}n")));
        Ok(is_locked)
    });
    assert!(outcome.await.into_result().unwrap());
    cluster.finish_migration(slot, from, to);
    assert_eq!(update("2").await.into_result().unwrap(), 2);
}

#[tokio::test]
async fn a_key_that_has_not_moved_yet_is_never_read_as_missing() {
    let cluster = Cluster::start();
    let client = Client::connect(cluster.url()).await.unwrap();
    let (slot, from, to) = places(&cluster, "b");
    cluster.nodes[from].run("SET b 41");
    cluster.begin_migration(slot, from, to);
    let transaction = || client.transaction(["b"]).retry(Retry::new().attempts(4));
    for transaction in [transaction(), transaction().once("id"), transaction().explain(true)] {
        let outcome = transaction.run(async |tx| {
            assert_eq!(cmd("GET b").query_async::<Option<i64>>(tx).await?, Some(41));
            cmd("GET {b}absent").exec_async(tx).await
        });
        assert_eq!(outcome.await.as_str(), "not_run");
    }
    cluster.move_keys(&["b"], from, to);
    assert_eq!(
        transaction().run(async |tx| add_one(tx, "b").await).await.into_result().unwrap(),
        42
    );
}
