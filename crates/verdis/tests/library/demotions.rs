//! A master that is demoted behind one address, while its connections stay open.

use std::time::{Duration, Instant};

use testkit::{Hosted, Server, cmd, pipe};
use verdis::redis::{self, AsyncCommands, Cmd};
use verdis::replay::{Entry, SinkError, sink};
use verdis::{Batch, Client, Outcome, Retry};

use crate::support::{code, letters, once, until};

async fn connected() -> (Hosted, Client) {
    let hosted = Hosted::start();
    let client = Client::connect(hosted.endpoint.url()).await.unwrap();
    (hosted, client)
}

/// Runs `work` once on the old master, and then while the address moves only after more refusals.
async fn across_a_failover(hosted: &Hosted, work: impl AsyncFn(u32)) {
    work(1).await;
    hosted.demote(false);
    let before = hosted.endpoint.connections();
    let move_late = async {
        until("it has connected again", || hosted.endpoint.connections() >= before + 2).await;
        hosted.endpoint.move_to(&hosted.new);
    };
    tokio::join!(work(2), move_late);
}

#[tokio::test]
async fn a_plain_write_finds_the_new_master_and_the_plain_client_does_not() {
    let (hosted, client) = connected().await;
    let mut plain = redis::Client::open(hosted.endpoint.url()).unwrap().get_connection().unwrap();
    assert_eq!(letters(&client.run(cmd("INCR n")).await), "C");
    hosted.fail_over();
    for _ in 0..2 {
        assert_eq!(cmd("INCR n").exec(&mut plain).unwrap_err().code(), Some("READONLY"));
    }
    let report = client.run(cmd("INCR n")).await;
    assert_eq!((report.decode::<i64>().unwrap(), report.get(0).unwrap().attempts()), (2, 2));
    assert_eq!((hosted.old.number("n"), hosted.new.number("n"), hosted.refusals()), (1, 2, 3));
}

#[tokio::test]
async fn reads_that_follow_a_refused_write_see_it() {
    let (hosted, client) = connected().await;
    across_a_failover(&hosted, async |round| {
        let report =
            client.run(pipe(&["GET n", "INCR n", "GET n", "PING", "INCR n", "GET n"])).await;
        let (before, first, between, _, second, after): (Option<u32>, u32, u32, String, u32, u32) =
            report.decode().unwrap();
        let start = round * 2 - 2;
        assert_eq!(before.unwrap_or(0), start);
        assert_eq!([first, between, second, after], [start + 1, start + 1, start + 2, start + 2]);
    })
    .await;
    assert_eq!(hosted.new.number("n"), 4);
}

#[tokio::test]
async fn what_a_replica_has_run_is_not_run_again() {
    let (hosted, client) = connected().await;
    hosted.fail_over();
    let report = client.run(pipe(&["INCR n", "PUBLISH news changed"])).await;
    assert_eq!((letters(&report).as_str(), code(&report, 0)), ("FC", "READONLY"));
    assert_eq!(letters(&client.run(cmd("INCR n")).await), "C");
    assert_eq!(hosted.new.number("n"), 1);
}

#[tokio::test]
async fn a_script_is_not_sent_again_but_the_next_one_connects_again() {
    let (hosted, client) = connected().await;
    let script = || cmd("EVAL return(redis.call('INCR','n')) 0");
    hosted.fail_over();
    assert_eq!(letters(&client.run(script()).await), "F");
    assert_eq!((letters(&client.run(script()).await), hosted.new.number("n")), ("C".into(), 1));
}

#[tokio::test]
async fn groups_ids_and_audited_writes_apply_once() {
    for kind in ["group", "id", "actor", "every master"] {
        let (hosted, client) = connected().await;
        across_a_failover(&hosted, async |round| {
            let mut batch = Batch::new();
            match kind {
                "group" => _ = batch.push_group(pipe(&["INCR n", "GET n"])),
                "id" => batch = once(&format!("id-{round}"), "INCR n"),
                _ => _ = batch.push(cmd("INCR n")),
            }
            if kind == "actor" {
                batch.actor("ann");
            }
            let report = match kind {
                "every master" => client.run_on_masters(batch).await.unwrap().remove(0).1,
                _ => client.run(batch).await,
            };
            report.to_result().unwrap();
        })
        .await;
        assert_eq!([&hosted.old, &hosted.new].map(|server| server.number("n")), [1, 2], "{kind}");
    }
}

#[tokio::test]
async fn transactions_read_and_commit_on_the_new_master() {
    for has_id in [false, true] {
        let (hosted, client) = connected().await;
        across_a_failover(&hosted, async |round| {
            if round == 2 {
                hosted.new.run("INCRBY n 10");
            }
            let mut transaction = client.transaction(["n"]);
            if has_id {
                transaction = transaction.once(format!("id-{round}"));
            }
            let outcome = transaction.run(async |tx| {
                let old: Option<i64> = tx.get("n").await?;
                Ok(tx.queue(Cmd::set("n", old.unwrap_or(0) + 1)))
            });
            assert!(matches!(outcome.await, Outcome::Committed { .. }));
        })
        .await;
        assert_eq!(hosted.new.number("n"), 12);
    }
}

#[tokio::test]
async fn streams_and_sequences_keep_their_order() {
    for is_sequence in [false, true] {
        // A plain write that still waits for the replica at the demotion is unknown.
        let hosted = Hosted::start();
        let builder = Client::builder(hosted.endpoint.url());
        let builder = if is_sequence { builder } else { builder.wait_replicas(0) };
        let client = builder.connect().await.unwrap();
        let (mut sequence, mut stream) = (client.sequence().await.unwrap(), client.stream());
        let mut reports = Vec::new();
        for number in 0..200 {
            if number == 100 {
                hosted.fail_over();
            }
            let mut batch = Batch::from(pipe(&[&format!("RPUSH list {number}"), "LLEN list"]));
            if is_sequence {
                sequence.append(&mut batch).await.unwrap();
            }
            reports.extend(stream.send(batch).await);
        }
        while let Some(report) = stream.next().await {
            reports.push(report);
        }
        for (report, length) in reports.iter().zip(1..) {
            assert_eq!(report.decode::<(u32, u32)>().unwrap(), (length, length));
        }
        assert_eq!(hosted.new.query::<Vec<u32>>("LRANGE list 0 -1"), Vec::from_iter(0..200));
        assert!(hosted.old.query::<u32>("LLEN list") <= 100);
    }
}

#[tokio::test]
async fn tasks_that_share_the_connection_lose_no_reply() {
    let (hosted, client) = connected().await;
    hosted.fail_over();
    let tasks: Vec<_> = (0..200).map(|_| tokio::spawn(client.run(cmd("INCR n")))).collect();
    for task in tasks {
        assert_eq!(letters(&task.await.unwrap()), "C");
    }
    assert!(hosted.new.number("n") == 200 && hosted.refusals() > 0);
}

#[tokio::test]
async fn a_blocked_pop_goes_on_at_the_new_master() {
    let (hosted, client) = connected().await;
    let pop = tokio::spawn(client.run(cmd("BLPOP jobs 60")));
    until("it waits", || hosted.old.info("blocked_clients") == "1").await;
    hosted.fail_over();
    hosted.new.run("RPUSH jobs first");
    assert_eq!(pop.await.unwrap().decode::<(String, String)>().unwrap().1, "first");
}

#[tokio::test]
async fn an_address_that_stays_on_a_replica_is_waited_for_once() {
    let (hosted, client) = connected().await;
    hosted.demote(true);
    let started = Instant::now();
    assert_eq!(code(&client.run(pipe(&["INCR n", "GET n"])).await, 0), "READONLY");
    assert!(started.elapsed() >= Duration::from_secs(3) && hosted.endpoint.connections() < 30);
    let report = client.run(once("a", "INCR n")).await;
    assert_eq!((code(&report, 0), report.get(0).unwrap().attempts()), ("READONLY", 1));
    hosted.endpoint.move_to(&hosted.new);
    assert_eq!(letters(&client.run(once("a", "INCR n")).await), "C");
    assert_eq!(hosted.new.number("n"), 1);
}

#[tokio::test]
async fn a_replica_on_purpose_and_a_small_budget_refuse_at_once() {
    let hosted = Hosted::start();
    let brief = Client::builder(hosted.endpoint.url()).retry(Retry::new().attempts(1));
    let brief = brief.connect().await.unwrap();
    hosted.demote(true);
    let late = Client::connect(hosted.endpoint.url()).await.unwrap();
    for client in [&brief, &late] {
        let report = client.run(cmd("INCR n")).await;
        assert_eq!((code(&report, 0), report.get(0).unwrap().attempts()), ("READONLY", 1));
    }
    let commit = late.transaction(["n"]).run(async |tx| Ok(tx.queue(cmd("INCR n")))).await;
    assert!(matches!(commit, Outcome::Rejected { attempts, .. } if attempts.len() == 1));
    hosted.endpoint.move_to(&hosted.new);
    for client in [&brief, &late] {
        assert_eq!(letters(&client.run(cmd("INCR n")).await), "C");
    }
}

#[tokio::test]
async fn a_sink_applies_each_entry_once() {
    let (source, (hosted, target)) = (Server::start(), connected().await);
    let reader = Client::connect(source.url()).await.unwrap();
    across_a_failover(&hosted, async |round| {
        source.add_entries("s", u64::from(round) * 5 - 4..=u64::from(round) * 5);
        let replay = reader.replay("s", ..).job("j").catch_up(true);
        replay.run(target.stream_sink("copy")).await.unwrap();
    })
    .await;
    assert_eq!(hosted.new.entry_numbers("copy"), Vec::from_iter(1..=10));
}

#[tokio::test]
async fn a_replay_does_not_read_what_a_demoted_master_has_left() {
    let (hosted, client) = connected().await;
    let count = async || {
        let all = sink::each(async |_: Entry| Ok::<_, SinkError>(()));
        client.replay("s", ..).run(all).await.map(|summary| summary.delivered())
    };
    hosted.old.add_entries("s", 1..=3);
    assert_eq!(count().await.unwrap(), 3);
    hosted.demote(false);
    hosted.new.add_entries("s", 4..=5);
    assert!(count().await.unwrap_err().to_string().contains("no longer a master"));
    hosted.endpoint.move_to(&hosted.new);
    assert_eq!(count().await.unwrap(), 5);
}
