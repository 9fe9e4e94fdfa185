//! Exactly once without ids.

mod costs;
mod differential;
mod handles;
mod pops;
mod redis_traits;
mod topologies;

use std::time::Duration;

use testkit::{Server, cmd, pipe};
use verdis::drill::Fault;
use verdis::redis::{self, AsyncCommands, Cmd, ProtocolVersion};
use verdis::{Batch, Cause, Client, ClientBuilder, Durability, Outcome};

use crate::support::{NO_RETRY, Rig, as_user, code, letters, once, until};

pub(crate) fn in_session(builder: ClientBuilder) -> ClientBuilder {
    builder.exactly_once(true)
}

fn session_keys(server: &Server) -> Vec<String> {
    server.query("KEYS verdis:session:*")
}

#[tokio::test]
async fn a_write_applies_once_with_its_reply_through_every_fault() {
    let rig = Rig::with(|builder| in_session(builder).timeout(Duration::from_millis(500))).await;
    let faults = [Fault::lose_reply, Fault::cut_before, Fault::hold, Fault::stall];
    for (count, fault) in (1..).zip(faults) {
        rig.drill.inject(fault("INCR"));
        let report = rig.client.run(cmd("INCR n")).await;
        assert_eq!((report.decode::<i64>().unwrap(), rig.drill.fired()), (count, count as u64));
        assert!(report.get(0).unwrap().attempts() >= 2);
    }
    rig.drill.release();
    rig.settle(4).await;
    assert_eq!(rig.server.number("n"), 4);
    assert!(rig.drill.findings().is_empty());
    assert!(
        (1..=300)
            .contains(&rig.server.query::<i64>(&format!("TTL {}", session_keys(&rig.server)[0])))
    );
}

#[tokio::test]
async fn a_pipelines_reads_keep_their_place_between_its_writes() {
    let rig = Rig::with(in_session).await;
    rig.server.run("RPUSH q a b");
    rig.drill.inject(Fault::lose_reply("LPOP"));
    rig.drill.inject(Fault::lose_reply("LLEN"));
    let lines = ["EXISTS n", "INCR n", "GET n", "DBSIZE", "LPOP q", "INCR n", "LLEN q"];
    let replies: (i64, i64, i64, i64, String, i64, i64) =
        rig.client.run(pipe(&lines)).await.decode().unwrap();
    rig.settle(2).await;
    assert_eq!(replies, (0, 1, 1, 3, "a".to_owned(), 2, 1));
}

#[tokio::test]
async fn reads_go_bare_and_are_sent_again() {
    let rig = Rig::with(in_session).await;
    rig.server.run("SET k v");
    rig.drill.inject(Fault::lose_reply("GET"));
    assert_eq!(rig.client.run(cmd("GET k")).await.decode::<String>().unwrap(), "v");
    rig.settle(1).await;
    assert_eq!((rig.server.calls("eval"), session_keys(&rig.server).len()), (0, 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tasks_share_calls_and_keep_their_own_replies_through_random_cuts() {
    let rig = Rig::with(in_session).await;
    rig.drill.inject(Fault::random_cuts(3, 400));
    let task = |number: usize| {
        let mut client = rig.client.clone();
        tokio::spawn(async move {
            for length in 1..=100 {
                let key = format!("list{number}");
                assert_eq!(client.rpush::<_, _, usize>(&key, length).await.unwrap(), length);
                assert_eq!(client.llen::<_, usize>(&key).await.unwrap(), length);
            }
        })
    };
    for task in (0..32).map(task).collect::<Vec<_>>() {
        task.await.unwrap();
    }
    assert!(rig.drill.fired() > 0);
    assert!(rig.server.calls("eval") + rig.server.calls("evalsha") < 3200);
    assert_eq!(rig.server.calls("rpush"), 3200);
}

#[tokio::test]
async fn a_long_pipeline_applies_in_order_in_short_calls_and_bounded_memory() {
    let rig = Rig::with(in_session).await;
    rig.drill.inject(Fault::random_cuts(5, 40));
    let mut batch = Batch::new();
    (0..30_000).for_each(|item| _ = batch.push(Cmd::rpush("list", item)));
    let lengths: Vec<usize> = rig.client.run(batch).await.decode().unwrap();
    assert!(lengths.into_iter().eq(1..=30_000) && rig.drill.fired() > 0);
    assert!(rig.server.query::<Vec<usize>>("LRANGE list 0 -1").into_iter().eq(0..30_000));
    assert!(rig.server.calls("eval") + rig.server.calls("evalsha") >= 120);
    for key in session_keys(&rig.server) {
        let gate = rig.server.query::<usize>(&format!("HEXISTS {key} gate"));
        assert!(rig.server.query::<usize>(&format!("HLEN {key}")) - gate <= 18);
    }
}

#[tokio::test]
async fn a_dropped_write_is_settled_and_later_ones_follow_it() {
    let rig = Rig::with(in_session).await;
    rig.drill.inject(Fault::hold("RPUSH"));
    tokio::select! {
        biased;
        () = until("it has left", || rig.drill.fired() == 1) => {}
        report = rig.client.run(cmd("RPUSH list first")) => assert_eq!(letters(&report), "C"),
    }
    assert_eq!(rig.client.run(cmd("RPUSH list second")).await.decode::<i64>().unwrap(), 2);
    rig.drill.release();
    rig.settle(1).await;
    assert_eq!(rig.server.query::<Vec<String>>("LRANGE list 0 -1"), ["first", "second"]);
}

#[tokio::test]
async fn after_a_lost_key_the_next_write_opens_a_new_session() {
    let rig = Rig::with(in_session).await;
    assert_eq!(letters(&rig.client.run(cmd("INCR n")).await), "C");
    rig.server.run(&format!("DEL {}", session_keys(&rig.server)[0]));
    assert_eq!(letters(&rig.client.run(cmd("INCR n")).await), "C");
    assert_eq!(rig.server.number("n"), 2);
}

#[tokio::test]
async fn a_restart_without_data_leaves_a_write_in_doubt_unknown() {
    let mut server = Server::start();
    let client = in_session(Client::builder(server.url())).connect().await.unwrap();
    assert_eq!(letters(&client.run(cmd("INCR n")).await), "C");
    server.run("CLIENT PAUSE 60000 WRITE");
    let running = tokio::spawn(client.run(cmd("INCR n")));
    until("it waits at the server", || server.info("blocked_clients") == "1").await;
    server.restart();
    let report = running.await.unwrap();
    assert_eq!(
        (letters(&report).as_str(), report.get(0).unwrap().cause()),
        ("U", Some(Cause::SessionLost))
    );
    assert_eq!(client.run(cmd("INCR n")).await.decode::<i64>().unwrap(), 1);
}

#[tokio::test]
async fn a_write_that_is_given_up_cannot_apply_after_the_next() {
    let rig = Rig::with(|builder| in_session(builder).retry(NO_RETRY)).await;
    assert_eq!(letters(&rig.client.run(cmd("SET k 0")).await), "C");
    rig.drill.inject(Fault::hold("SET"));
    assert_eq!(letters(&rig.client.run(cmd("SET k late")).await), "U");
    assert_eq!(letters(&rig.client.run(cmd("SET k new")).await), "C");
    rig.drill.release();
    rig.settle(1).await;
    assert_eq!(rig.server.query::<String>("GET k"), "new");
}

#[tokio::test]
async fn what_a_script_cannot_hold_applies_once_and_in_order() {
    let rig = Rig::with(in_session).await;
    let wide = format!("RPUSH list {}", "x ".repeat(8000));
    assert_eq!(
        rig.client
            .run(pipe(&["RPUSH list a", &wide, "RPUSH list b"]))
            .await
            .decode::<[i64; 3]>()
            .unwrap(),
        [1, 8001, 8002]
    );
    let lines = ["INCR n", &wide.replace("RPUSH", "LPUSH"), "INCR n"];
    // It has run, but only its lost reply could show that it did not fail.
    rig.drill.inject(Fault::lose_reply("LPUSH"));
    let report = rig.client.run(pipe(&lines)).await;
    assert_eq!(letters(&report), "CUC");
    assert_eq!(report.get(1).unwrap().to_error().unwrap().cause(), Cause::ReplyNotKept);
    for fault in [Fault::cut_before, Fault::hold] {
        rig.drill.inject(fault("LPUSH"));
        assert_eq!(letters(&rig.client.run(pipe(&lines)).await), "CCC");
    }
    rig.drill.release();
    rig.settle(3).await;
    assert_eq!([rig.server.query("LLEN list"), rig.server.number("n")], [32_002, 6]);
}

#[tokio::test]
async fn where_scripts_are_denied_a_write_fails_with_the_remedy_or_goes_at_most_once() {
    let server = Server::start();
    let login = as_user(&server, "+@all -@scripting");
    let strict = login(in_session(Client::builder(server.url()))).connect().await.unwrap();
    let report = strict.run(pipe(&["GET n", "INCR n"])).await;
    assert_eq!(
        (letters(&report).as_str(), code(&report, 1), server.number("n")),
        ("CF", "NOPERM", 0)
    );
    assert!(report.to_result().unwrap_err().server_message().unwrap().contains("+evalsha"));

    let rig = Rig::on(server, |builder| login(in_session(builder)).allow_at_most_once(true)).await;
    assert_eq!(letters(&rig.client.run(pipe(&["INCR n", "INCR n"])).await), "CC");
    rig.drill.inject(Fault::lose_reply("INCR"));
    assert_eq!(letters(&rig.client.run(cmd("INCR n")).await), "U");
    rig.settle(1).await;
    assert_eq!(rig.server.number("n"), 3);
}

#[tokio::test]
async fn a_denied_key_fails_only_its_own_command() {
    let server = Server::start();
    let login = as_user(&server, "+@all resetkeys ~verdis:* ~n");
    let client = login(in_session(Client::builder(server.url()))).connect().await.unwrap();
    let report = client.run(pipe(&["INCR n", "INCR other", "INCR n"])).await;
    assert_eq!(
        (letters(&report).as_str(), code(&report, 1), server.number("n")),
        ("CFC", "NOPERM", 2)
    );
}

#[tokio::test]
async fn the_servers_guards_hold_as_for_bare_commands() {
    let Rig { server, client, .. } = &Rig::with(in_session).await;
    server.run("MSET a 1 b 1");
    server.run("CONFIG SET maxmemory 1");
    let mut batch = Batch::from(pipe(&["SET x 1", "DEL a", "GET b", "SET y 1"]));
    batch.push_group(pipe(&["DEL b", "SET z 1"]));
    let report = client.run(batch).await;
    assert_eq!(
        (letters(&report).as_str(), code(&report, 0), code(&report, 5)),
        ("FCCFNF", "OOM", "OOM")
    );
    server.run("CONFIG SET maxmemory 0");
    assert_eq!(server.query::<i64>("EXISTS a b x y z"), 1);

    let replica = server.replica(&[]);
    let client = in_session(Client::builder(replica.url())).connect().await.unwrap();
    let report = client.run(pipe(&["GET b", "INCR b", "GET b"])).await;
    assert_eq!((letters(&report).as_str(), code(&report, 1)), ("CFC", "READONLY"));

    let lonely = Server::with(&["min-replicas-to-write 1"]);
    let client = in_session(Client::builder(lonely.url())).connect().await.unwrap();
    assert_eq!((code(&client.run(cmd("INCR n")).await, 0), lonely.number("n")), ("NOREPLICAS", 0));
}

#[tokio::test]
async fn a_known_script_runs_once_also_after_the_server_forgot_everything() {
    let rig = Rig::with(in_session).await;
    let (script, mut client) =
        (redis::Script::new("return redis.call('INCR', KEYS[1])"), rig.client.clone());
    assert_eq!(script.key("n").invoke_async::<i64>(&mut client).await.unwrap(), 1);
    rig.server.run("SCRIPT FLUSH");
    rig.drill.inject(Fault::lose_reply("EVAL").after(1));
    assert_eq!(script.key("n").invoke_async::<i64>(&mut client).await.unwrap(), 2);
    rig.settle(1).await;
    assert_eq!(rig.server.number("n"), 2);
}

#[tokio::test]
async fn a_transactions_lost_commit_ends_as_that_commit_or_a_conflict() {
    for (protocol, fault) in [
        (ProtocolVersion::RESP2, Fault::lose_reply as fn(&str) -> Fault),
        (ProtocolVersion::RESP3, Fault::hold),
        (ProtocolVersion::RESP2, Fault::cut_before),
    ] {
        let rig = Rig::with(|builder| in_session(builder).protocol(protocol)).await;
        rig.drill.inject(fault("SET"));
        let outcome = rig
            .client
            .transaction(["n"])
            .explain(true)
            .run(async |tx| {
                let old: Option<i64> = tx.get("n").await?;
                tx.queue(Cmd::set("n", old.unwrap_or(0) + 1));
                Ok(())
            })
            .await;
        assert!(matches!(outcome, Outcome::Committed { .. }), "{outcome:?}");
        rig.drill.release();
        rig.settle(1).await;
        assert_eq!((rig.server.number("n"), rig.server.calls("set")), (1, 1));
    }
}

#[tokio::test]
async fn a_conflict_in_a_session_is_explained() {
    let Rig { client, direct, .. } = &Rig::with(in_session).await;
    let outcome = client
        .transaction(["a", "b"])
        .explain(true)
        .run(async |tx| {
            let _: Option<i64> = tx.get("a").await?;
            if tx.attempt() == 1 {
                direct.run(&*Batch::from(cmd("INCR b")).actor("rival")).await.to_result().unwrap();
            }
            tx.queue(cmd("INCR a"));
            Ok(())
        })
        .await;
    let conflict = outcome.attempts()[0].conflict().unwrap();
    assert_eq!((conflict.keys()[0].key(), conflict.writers()[0].actor()), (&b"b"[..], "rival"));
    assert_eq!((outcome.as_str(), outcome.attempts().len()), ("committed", 2));
}

#[tokio::test]
async fn sessions_go_together_with_ids_actors_and_durability() {
    let rig = Rig::with(in_session).await;
    let mut mixed = Batch::from(cmd("RPUSH list 1"));
    mixed.push(cmd("RPUSH list 2")).once("a");
    mixed.push(cmd("RPUSH list 3"));
    let batches = [
        mixed,
        Batch::from(cmd("RPUSH list 4")).actor("me").clone(),
        Batch::from(cmd("RPUSH list 5")).durability(Durability::replicas(0)).clone(),
        once("a", "RPUSH list 2"),
    ];
    for batch in batches {
        rig.drill.inject(Fault::lose_reply("RPUSH"));
        let report = rig.client.run(batch).await;
        assert!(
            report.to_result().is_ok()
                && report.iter().all(|op| op.op_id().is_none_or(|id| id == "a"))
        );
    }
    rig.drill.inject(Fault::lose_reply("RPUSH"));
    let outcome = rig
        .client
        .transaction(["list"])
        .actor("me")
        .run(async |tx| Ok(tx.queue(cmd("RPUSH list 6"))))
        .await;
    assert_eq!(outcome.as_str(), "committed");
    rig.settle(5).await;
    assert_eq!(rig.server.query::<Vec<i64>>("LRANGE list 0 -1"), [1, 2, 3, 4, 5, 6]);
    assert_eq!(rig.client.audit_trail("list").await.unwrap().len(), 2);
    for receipt in rig.server.query::<Vec<String>>("KEYS verdis:receipt:session-*") {
        assert!(rig.server.query::<i64>(&format!("TTL {receipt}")) <= 301);
    }
}

#[tokio::test]
async fn the_key_lives_in_the_callers_database_and_long_replies_do_not_stay() {
    let server = Server::start();
    let mut client = in_session(Client::builder(server.url())).database(2).connect().await.unwrap();
    let value = "x".repeat(1 << 20);
    client.rpush::<_, _, ()>("q", &[&value, &value]).await.unwrap();
    assert_eq!(client.lpop::<_, String>("q", None).await.unwrap(), value);
    client.incr::<_, _, ()>("n", 1).await.unwrap();
    let key = client.keys::<_, Vec<String>>("verdis:*").await.unwrap().remove(0);
    let usage = cmd(&format!("MEMORY USAGE {key} SAMPLES 0"));
    assert!(usage.query_async::<usize>(&mut client).await.unwrap() < 4096);
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[tokio::test]
async fn a_call_that_removes_its_own_key_leaves_none_without_a_lifetime() {
    let Rig { server, client, .. } = &Rig::with(in_session).await;
    assert_eq!(letters(&client.run(cmd("INCR n")).await), "C");
    assert_eq!(letters(&client.run(Cmd::del(session_keys(server))).await), "C");
    assert!(session_keys(server).is_empty());
    assert_eq!(client.run(cmd("INCR n")).await.decode::<i64>().unwrap(), 2);
}

#[tokio::test]
async fn a_made_up_id_does_not_keep_a_failed_command_from_being_followed_up() {
    let Rig { server, client, .. } = &Rig::with(|builder| in_session(builder).actor("me")).await;
    server.run("LPUSH list x");
    let first = client.run(pipe(&["INCR n", "INCR list"]).atomic()).await;
    server.run("DEL list");
    let second = client.run(first.follow_up(|op| op.failure().is_some()).unwrap()).await;
    assert_eq!([&first, &second].map(letters), ["CF", "C"]);
    assert_eq!(["n", "list"].map(|key| server.number(key)), [1, 1]);
}
