//! Optimistic transactions.

use std::time::Duration;

use testkit::{Server, cmd, pipe};
use verdis::drill::Fault;
use verdis::redis::{AsyncCommands, Cmd, RedisResult};
use verdis::{AttemptResult, Cause, Client, Outcome, Retry, Tx};

use crate::support::{NO_RETRY, Rig, as_user, letters, until};

pub(crate) async fn add_one(tx: &mut Tx, key: &str) -> RedisResult<i64> {
    let next = tx.get::<_, Option<i64>>(key).await?.unwrap_or(0) + 1;
    tx.queue(Cmd::set(key, next));
    Ok(next)
}

fn results<T, E>(outcome: &Outcome<T, E>) -> Vec<&'static str> {
    outcome.attempts().iter().map(|attempt| attempt.result().as_str()).collect()
}

async fn contend(client: &Client, tasks: usize, rounds: usize, with_ids: bool) -> i64 {
    let spawn = |task| {
        let (client, key) = (client.clone(), String::from("n"));
        tokio::spawn(async move {
            let mut values = Vec::new();
            for round in 0..rounds {
                let transaction = client.transaction([&key]);
                let transaction = if with_ids {
                    transaction.once(format!("{task}.{round}"))
                } else {
                    transaction
                };
                match transaction.run(async |tx| add_one(tx, &key).await).await {
                    Outcome::Committed { value, .. } => values.push(value),
                    Outcome::Conflict { .. } | Outcome::NotRun { .. } => {}
                    other => panic!("{other:?}"),
                }
            }
            values
        })
    };
    let mut values = Vec::new();
    for task in (0..tasks).map(spawn).collect::<Vec<_>>() {
        values.extend(task.await.unwrap());
    }
    values.sort_unstable();
    assert!(
        values.len() * 2 > tasks * rounds && values.iter().copied().eq(1..=values.len() as i64)
    );
    values.len() as i64
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn contended_increments_end_at_the_number_of_commits() {
    let rig = Rig::start().await;
    assert_eq!(contend(&rig.direct, 50, 200, false).await, rig.server.number("n"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn contended_increments_with_once_survive_random_cuts() {
    let rig = Rig::start().await;
    rig.drill.inject(Fault::random_cuts(3, 400));
    let commits = contend(&rig.client, 50, 200, true).await;
    rig.drill.settle().await;
    assert_eq!(commits, rig.server.number("n"));
    assert!(rig.drill.fired() > 100);
}

#[tokio::test]
async fn a_commit_has_a_verdict_per_command_and_is_never_retried() {
    let Rig { server, client, .. } = &Rig::start().await;
    for id in [None, Some("a")] {
        server.run("DEL n");
        let transaction = id.into_iter().fold(client.transaction(["n"]), verdis::Transaction::once);
        let outcome = transaction
            .run(async |tx| Ok(tx.queue(pipe(&["INCR n", "LPUSH n x", "INCR n"]))))
            .await;
        let Outcome::Committed { report, attempts, .. } = outcome else { panic!("{outcome:?}") };
        assert_eq!((letters(&report).as_str(), attempts.len(), server.number("n")), ("CFC", 1, 2));
    }
    let read_only = client
        .transaction(["n"])
        .run(async |tx| pipe(&["GET n", "EXISTS n"]).atomic().query_async(tx).await)
        .await;
    assert_eq!(read_only.into_result().map(|pair: (i64, i64)| pair).unwrap(), (2, 1));
    assert!(
        client.transaction(["n"]).once("empty").run(async |_| Ok(())).await.into_result().is_ok()
    );
}

#[tokio::test]
async fn a_malformed_command_rejects_all_with_or_without_a_script() {
    let Rig { server, client, .. } = &Rig::start().await;
    for transaction in [
        client.transaction(["n"]),
        client.transaction(["n"]).once("a"),
        client.transaction(["n"]).actor("me"),
    ] {
        let outcome = transaction.run(async |tx| Ok(tx.queue(pipe(&["INCR n", "HSET h f"])))).await;
        let Outcome::Rejected { error, .. } = outcome else { panic!("{outcome:?}") };
        assert!(error.index() == Some(1) && error.to_string().contains("HSET"), "{error}");
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[tokio::test]
async fn the_budget_ends_a_run_of_conflicts_with_their_history() {
    let Rig { server, client, .. } = &Rig::start().await;
    let body = async |tx: &mut Tx| add_one(tx, "n").await.inspect(|_| server.run("INCRBY n 10"));
    let outcome = client.transaction(["n"]).retry(Retry::new().attempts(5)).run(body).await;
    assert_eq!(
        (outcome.as_str(), results(&outcome), server.number("n")),
        ("conflict", vec!["conflict"; 5], 50)
    );
    let attempts = outcome.attempts();
    assert_ne!(attempts[0].read_digest(), attempts[1].read_digest());
    assert_eq!(attempts[4].watched_keys().collect::<Vec<_>>(), [b"n"]);
    let timed = client
        .transaction(["n"])
        .retry(Retry::new().attempts(u32::MAX).deadline(Duration::from_millis(50)))
        .run(body)
        .await;
    assert_eq!(timed.as_str(), "conflict");
}

#[tokio::test]
async fn keys_that_are_read_are_watched_unless_the_closure_opts_out() {
    let Rig { server, client, .. } = &Rig::start().await;
    for (watches, expected) in [(true, "conflict"), (false, "committed")] {
        let outcome = client.transaction(["n"]).retry(NO_RETRY).run(async |tx| {
            tx.watch_reads(watches);
            cmd("ZUNION 2 a rate").exec_async(tx).await?;
            server.run("ZINCRBY rate 1 m");
            add_one(tx, "n").await
        });
        assert_eq!(outcome.await.as_str(), expected);
    }
}

#[tokio::test]
async fn a_write_while_reading_is_refused_even_if_the_closure_swallows_it() {
    let Rig { server, client, .. } = &Rig::start().await;
    for line in ["SET k 1", "EVAL x 0", "BLPOP k 1", "UNWATCH", "GETDEL k"] {
        let outcome = client.transaction(["k"]).run(async |tx| {
            assert!(cmd(line).exec_async(tx).await.is_err());
            Ok(tx.queue(cmd("SET other 1")))
        });
        let outcome = outcome.await;
        assert_eq!(
            outcome.attempts().iter().map(verdis::Attempt::result).collect::<Vec<_>>(),
            [AttemptResult::NotRun(Cause::Invalid)]
        );
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[tokio::test]
async fn a_lost_connection_spoils_the_attempt_even_if_the_closure_swallows_it() {
    let rig = Rig::start().await;
    rig.drill.inject(Fault::cut_before("STRLEN"));
    let outcome = rig.client.transaction(["n"]).run(async |tx| {
        let next = add_one(tx, "n").await?;
        if tx.strlen::<_, i64>("n").await.is_err() {
            rig.server.run("SET n 10");
        }
        Ok(next)
    });
    let outcome = outcome.await;
    assert_eq!((results(&outcome), rig.server.number("n")), (vec!["not_run", "committed"], 11));
    assert!(rig.drill.fired() == 1 && rig.drill.findings().is_empty());
}

#[tokio::test]
async fn no_watch_outlives_a_return_a_panic_or_a_cancellation() {
    let Rig { server, client, .. } =
        &Rig::with(|builder| builder.pool_size(1).pool_timeout(Duration::from_millis(200))).await;
    let is_clean = async || {
        let outcome = client
            .transaction(["j"])
            .run(async |tx| add_one(tx, "j").await.inspect(|_| server.run("INCR k")))
            .await;
        results(&outcome) == ["committed"]
    };
    let outcome = client
        .transaction(["k"])
        .try_run(async |tx| tx.watch(["k"]).await.map_or(Ok(()), |()| Err("no funds")))
        .await;
    assert!(matches!(outcome, Outcome::Abandoned { error: "no funds", .. }) && is_clean().await);

    let panicking =
        client.transaction(["k"]).run::<()>(async |tx| panic!("{:?}", tx.watch(["k"]).await));
    assert!(tokio::spawn(panicking).await.is_err() && is_clean().await);

    let watches = server.calls("watch");
    let stuck =
        tokio::spawn(client.transaction(["k"]).run::<()>(async |_| std::future::pending().await));
    until("it watches", || server.calls("watch") > watches).await;
    let starved = client.transaction(["j"]).run(async |tx| add_one(tx, "j").await).await;
    assert_eq!(starved.into_result().unwrap_err().cause(), Cause::PoolExhausted);
    stuck.abort();
    assert!(stuck.await.is_err() && is_clean().await);
}

#[tokio::test]
async fn a_refused_watch_or_multi_lets_no_write_run() {
    let server = Server::start();
    for rules in ["-watch", "-multi", "-@transaction", "-discard", "-exec"] {
        let client =
            as_user(&server, "+@all")(Client::builder(server.url())).connect().await.unwrap();
        assert!(
            client
                .transaction(["warm"])
                .run(async |tx| add_one(tx, "warm").await)
                .await
                .into_result()
                .is_ok()
        );
        server.run(&format!("ACL SETUSER app {rules}"));
        let outcome = client.transaction(["n"]).run(async |tx| Ok(tx.queue(cmd("INCR n")))).await;
        let expected = if rules == "-exec" { "rejected" } else { "not_run" };
        assert_eq!((results(&outcome), server.number("n")), (vec![expected], 0), "{rules}");
    }
}

#[tokio::test]
async fn a_lost_exec_reply_is_unknown_and_once_settles_it() {
    let rig = Rig::start().await;
    let transaction = || rig.client.transaction(["n"]);
    let body = async |tx: &mut Tx| add_one(tx, "n").await;
    rig.drill.inject(Fault::lose_reply("EXEC"));
    assert_eq!((transaction().run(body).await.as_str(), rig.server.number("n")), ("unknown", 1));

    rig.drill.inject(Fault::lose_reply("EXEC"));
    let outcome = transaction().once("a").run(body).await;
    assert_eq!(results(&outcome), ["unknown", "found_receipt"]);
    assert_eq!(outcome.into_result().unwrap(), 2);

    rig.drill.inject(Fault::hold("EXEC"));
    let outcome = transaction().once("b").run(body).await;
    assert_eq!(results(&outcome), ["unknown", "committed"]);
    rig.drill.release();
    rig.settle(3).await;

    let Outcome::AlreadyCommitted { receipt, .. } = transaction().once("a").run(body).await else {
        panic!()
    };
    assert_eq!(receipt.replies().next().unwrap().unwrap().as_bytes(), Some(&b"OK"[..]));
    assert_eq!(rig.server.number("n"), 3);
}

#[tokio::test]
async fn a_late_commit_during_the_rerun_is_reported_with_its_own_value() {
    let rig = Rig::start().await;
    rig.drill.inject(Fault::hold("EXEC"));
    let outcome = rig.client.transaction(["unrelated"]).once("a").run(async |tx| {
        tx.watch(["unrelated"]).await?;
        if tx.attempt() == 2 {
            rig.drill.release();
            rig.drill.settle().await;
        }
        tx.queue(Cmd::rpush("attempts", tx.attempt()));
        Ok(tx.attempt())
    });
    assert_eq!(outcome.await.into_result().unwrap(), 1);
    assert_eq!(rig.server.query::<Vec<u32>>("LRANGE attempts 0 -1"), [1]);
}

#[tokio::test]
async fn giving_up_in_doubt_fences_the_attempt_and_leaves_the_id_free() {
    let rig = Rig::start().await;
    rig.drill.inject(Fault::hold("EXEC"));
    let outcome = rig.client.transaction(["n"]).once("a").try_run(async |tx| match tx.attempt() {
        1 => add_one(tx, "n").await.map_err(drop),
        _ => Err(()),
    });
    assert_eq!(outcome.await.as_str(), "abandoned");
    rig.drill.release();
    rig.settle(1).await;
    assert_eq!(rig.server.number("n"), 0);
    assert!(rig.client.receipt("a").await.unwrap().is_none());

    rig.drill.inject(Fault::lose_reply("EXEC"));
    let outcome = rig
        .client
        .transaction(["n"])
        .once("a")
        .retry(NO_RETRY)
        .run(async |tx| add_one(tx, "n").await)
        .await;
    assert_eq!((outcome.into_result().unwrap(), rig.server.number("n")), (1, 1));
}

#[tokio::test]
async fn a_cut_at_any_byte_never_loses_or_doubles_an_update() {
    let rig =
        Rig::with(|builder| builder.retry(Retry::new().backoff(Duration::ZERO, Duration::ZERO)))
            .await;
    let faults: [fn(u64) -> Fault; 2] =
        [Fault::cut_after_request_bytes, Fault::cut_after_reply_bytes];
    for (with_id, fault) in
        [false, true].into_iter().flat_map(|with_id| faults.map(|fault| (with_id, fault)))
    {
        for offset in 0.. {
            rig.server.run("FLUSHALL");
            while rig
                .client
                .transaction(["warm"])
                .once("warm")
                .run(async |tx| add_one(tx, "warm").await)
                .await
                .attempts()
                .len()
                > 1
            {}
            let fired = rig.drill.fired();
            rig.drill.inject(fault(offset));
            let transaction = with_id
                .then_some("id")
                .into_iter()
                .fold(rig.client.transaction(["n"]), verdis::Transaction::once);
            // Once the cut has come, another writer gets in between the read and the commit.
            let outcome = transaction.run(async |tx| {
                let next = add_one(tx, "n").await;
                if rig.drill.fired() > fired && rig.server.query("SETNX interfered 1") {
                    rig.server.run("INCRBY n 10");
                }
                next
            });
            let outcome = outcome.await;
            rig.drill.disarm();
            rig.drill.settle().await;
            let own = rig.server.number("n") - 10 * rig.server.number("interfered");
            let is_true = (outcome.as_str(), own) == ("committed", 1)
                || (!with_id && outcome.as_str() == "unknown" && (0..=1).contains(&own));
            assert!(is_true, "offset {offset}: {own} after {outcome:?}");
            if rig.drill.fired() == fired {
                assert!(offset > 30);
                break;
            }
        }
    }
}

#[tokio::test]
async fn named_keys_are_watched_before_the_closure_can_read_them_elsewhere() {
    let Rig { server, direct, .. } = &Rig::start().await;
    let outcome = direct.transaction(["n"]).run(async |tx| {
        let old = server.number("n");
        if tx.attempt() == 1 {
            server.run("INCR n");
        }
        tx.queue(Cmd::set("n", old + 1));
        Ok(())
    });
    assert_eq!(results(&outcome.await), ["conflict", "committed"]);
    assert_eq!(server.number("n"), 2);
}

#[tokio::test]
async fn an_uncontended_update_without_named_keys_takes_two_round_trips() {
    let Rig { server, direct, .. } = &Rig::start().await;
    let update = || direct.transaction([""; 0]).run(async |tx| add_one(tx, "n").await);
    assert!(update().await.into_result().is_ok());
    let reads = || {
        server
            .query::<String>("INFO stats")
            .lines()
            .find_map(|line| line.strip_prefix("total_reads_processed:")?.parse::<u64>().ok())
            .unwrap()
    };
    let before = reads();
    for _ in 0..10 {
        assert!(update().await.into_result().is_ok());
    }
    // One more read is that of INFO itself.
    assert_eq!(reads() - before, 21);
}
