//! Batches while the network behaves.

use std::time::Duration;

use testkit::{Server, cmd, pipe};
use verdis::redis::{self, Cmd, ProtocolVersion};
use verdis::{Batch, Cause, Client, Condition, Verdict};

use crate::support::{Rig, as_user, code, letters, until};

#[tokio::test]
async fn an_error_never_hides_its_neighbours() {
    let server = Server::start();
    for protocol in [ProtocolVersion::RESP2, ProtocolVersion::RESP3] {
        server.run("FLUSHALL");
        let client = Client::builder(server.url()).protocol(protocol).connect().await.unwrap();
        let report = client
            .run(pipe(&["INCR n", "LPUSH n x", "NOSUCH a", "GET", "GET n", "GET missing"]))
            .await;
        assert_eq!(letters(&report), "CFFFCC");
        assert_eq!(code(&report, 1), "WRONGTYPE");
        assert!(!report.get(1).unwrap().failure().unwrap().effects_possible());
        assert_eq!(report.get(4).unwrap().decode::<i64>().unwrap(), 1);
        let error = report.to_result().unwrap_err();
        assert_eq!(
            (error.index(), error.code(), error.verdict()),
            (Some(1), Some("WRONGTYPE"), Some(Verdict::Failed))
        );

        let report = client.run(redis::pipe().hset("h", "f", 1).ignore().hgetall("h")).await;
        let (_, fields): (i64, std::collections::HashMap<String, i64>) = report.decode().unwrap();
        assert_eq!(fields["f"], 1);
        assert_eq!(client.run(Cmd::get("n")).await.decode::<i64>().unwrap(), 1);
        assert!(client.run(Batch::new()).await.is_empty());
    }
}

#[tokio::test]
async fn conditional_writes_are_unmet_exactly_when_they_did_not_write() {
    let Rig { server, client, .. } = &Rig::start().await;
    let mut rows = vec![
        ("SET k 1 XX", 'M'),
        ("SET k 1 nx", 'C'),
        ("SET k 2 NX", 'M'),
        ("SET k nx", 'C'),
        ("SET new 1 GET", 'C'),
        ("SET none 1 XX GET", 'M'),
        ("SET k 1 XX GET", 'C'),
        ("SETNX k 3", 'M'),
        ("MSETNX k 1 j 1", 'M'),
        ("HSETNX h f 1", 'C'),
        ("HSETNX h f 2", 'M'),
        ("RENAMENX k h", 'M'),
        ("EXPIRE none 9", 'M'),
        ("PEXPIRE k 900000", 'C'),
        ("PERSIST h", 'M'),
        ("COPY k h", 'M'),
        ("SMOVE s t m", 'M'),
        ("LPUSHX l a", 'M'),
        ("RPUSH l a", 'C'),
        ("LINSERT l BEFORE b c", 'M'),
        ("XADD x NOMKSTREAM * a 1", 'M'),
        ("XADD x * a 1", 'C'),
        ("BITFIELD bits OVERFLOW FAIL INCRBY u2 0 3", 'C'),
        ("BITFIELD bits OVERFLOW FAIL INCRBY u2 0 1", 'M'),
        ("ZADD far 1 nx", 'C'),
        ("ZADD far inf nx", 'C'),
        ("ZADD z NX 1 m", 'C'),
        ("ZADD z NX 2 m", 'M'),
        ("ZADD z XX 3 m", 'C'),
        ("ZADD z XX CH 3 none", 'M'),
        ("ZADD z NX INCR 1 m", 'M'),
        ("ZADD z 3 m", 'C'),
        ("DEL none", 'C'),
        ("GET none", 'C'),
    ];
    if server.is_at_least(7, 0) {
        rows.extend([
            ("SET fresh 1 NX GET", 'C'),
            ("SET fresh 2 NX GET", 'M'),
            ("EXPIRE k 9 NX", 'M'),
        ]);
    }
    if server.try_query::<()>(&cmd("SET probe 1 IFEQ 1")).is_ok() {
        rows.extend([
            ("SET k 2 IFEQ 9", 'M'),
            ("SET k 2 IFEQ 1 GET", 'C'),
            ("SET k 3 IFEQ nx GET", 'M'),
        ]);
    }
    if server.try_query::<()>(&cmd("DIGEST k")).is_ok() {
        let digest = redis::calculate_value_digest("2");
        let report = client
            .run(pipe(&[
                "SET d 2",
                &format!("SET d 3 IFDEQ {digest} GET"),
                &format!("SET d 4 IFDEQ {digest} GET"),
            ]))
            .await;
        assert_eq!((letters(&report).as_str(), server.number("d")), ("CCM", 3));
    }
    for (line, expected) in rows {
        assert_eq!(letters(&client.run(cmd(line)).await), expected.to_string(), "{line}");
    }
    let mut batch = Batch::new();
    batch.push(cmd("DEL none")).expect(Condition::non_zero());
    batch.push(cmd("SETNX k 1")).expect(Condition::always());
    assert_eq!(letters(&client.run(batch).await), "MC");
}

#[tokio::test]
async fn groups_take_their_verdicts_from_exec() {
    let Rig { server, client, .. } = &Rig::start().await;
    let mut batch = Batch::new();
    batch.push_group(pipe(&["INCR a", "LPUSH a x", "INCR a"]));
    batch.push_group(pipe(&["INCR b", "GET", "INCR b"]));
    batch.push(cmd("ECHO next"));
    let report = client.run(batch).await;
    assert_eq!(letters(&report), "CFCNFNC");
    let groups = [0, 3, 6].map(|index| report.get(index).unwrap().group_verdict());
    assert_eq!(groups, [Some(Verdict::Confirmed), Some(Verdict::Failed), None]);
    assert_eq!((server.number("a"), server.number("b")), (2, 0));
    let pair: (i64, i64) =
        client.run(redis::pipe().atomic().incr("c", 1).incr("c", 1)).await.decode().unwrap();
    assert_eq!(pair, (1, 2));
}

#[tokio::test]
async fn a_group_on_a_replica_is_refused_and_replies_stay_in_step() {
    let master = Server::start();
    let replica = master.replica(&[]);
    let mut batch = Batch::new();
    batch.push_group(pipe(&["SET k 1", "GET k"]));
    batch.push(cmd("ECHO next"));
    let report = Client::connect(replica.url()).await.unwrap().run(batch).await;
    assert_eq!((letters(&report).as_str(), code(&report, 0)), ("FNC", "READONLY"));
    assert_eq!(report.get(2).unwrap().decode::<String>().unwrap(), "next");
}

#[tokio::test]
async fn a_denied_multi_never_lets_a_group_run_unwrapped() {
    let server = Server::start();
    for (rules, expected) in
        [("-multi", "NN"), ("-@transaction", "NN"), ("-exec", "NN"), ("-discard", "CC")]
    {
        server.run("DEL n");
        let client = as_user(&server, &format!("+@all {rules}"))(Client::builder(server.url()))
            .connect()
            .await
            .unwrap();
        let report = client.run(pipe(&["INCR n", "INCR n"]).atomic()).await;
        assert_eq!(letters(&report), expected, "{rules}");
        assert_eq!(server.number("n"), if expected == "CC" { 2 } else { 0 }, "{rules}");
        assert_eq!(client.run(cmd("ECHO next")).await.decode::<String>().unwrap(), "next");
    }
}

#[tokio::test]
async fn a_multi_denied_after_the_probe_is_judged_reply_by_reply() {
    let server = Server::start();
    let client = as_user(&server, "+@all")(Client::builder(server.url())).connect().await.unwrap();
    assert_eq!(letters(&client.run(pipe(&["PING"]).atomic()).await), "C");
    server.run("ACL SETUSER app -@transaction");
    let report = client.run(pipe(&["INCR n", "LPUSH n x"]).atomic()).await;
    assert_eq!((letters(&report).as_str(), server.number("n")), ("CF", 1));
    assert_eq!(report.get(0).unwrap().group_verdict(), Some(Verdict::Unmet));
    assert_eq!(letters(&client.run(pipe(&["INCR n"]).atomic()).await), "N");
}

#[tokio::test]
async fn a_batch_with_a_refused_command_is_not_sent_at_all() {
    let Rig { server, client, .. } = &Rig::start().await;
    for line in [
        "",
        "subscribe c",
        "MONITOR",
        "Client Reply off",
        "SELECT 1",
        "MULTI",
        "WATCH k",
        "AUTH x",
        "QUIT",
        "host: x",
        "RESET",
        "SCRIPT DEBUG YES",
        "DEBUG SLEEP 1",
    ] {
        let report = client.run(pipe(&["INCR n", line, "INCR n"])).await;
        assert_eq!(letters(&report), "NNN", "{line}");
        let error = report.to_result().unwrap_err();
        assert_eq!((error.index(), error.cause()), (Some(1), Cause::Invalid), "{line}");
    }
    assert_eq!(server.number("n"), 0);
}

#[tokio::test]
async fn a_script_that_fails_may_have_had_effects() {
    let Rig { server, client, .. } = &Rig::start().await;
    let script = "redis.call('INCR', 'n') return redis.error_reply('MOVED 1 127.0.0.1:1')";
    let report = client.run(redis::cmd("EVAL").arg(script).arg(0)).await;
    assert!(report.get(0).unwrap().failure().unwrap().effects_possible());
    assert_eq!(server.number("n"), 1);
}

#[tokio::test]
async fn a_batch_names_its_database() {
    let Rig { server, client, .. } = &Rig::start().await;
    let in_database = |database| Batch::from(cmd("INCR n")).database(database).clone();
    let (one, zero, missing) = tokio::join!(
        client.run(in_database(1)),
        client.run(cmd("INCRBY n 5")),
        client.run(in_database(99))
    );
    assert_eq!((one.decode::<i64>().unwrap(), zero.decode::<i64>().unwrap()), (1, 5));
    assert_eq!(
        (letters(&missing).as_str(), missing.get(0).unwrap().cause()),
        ("N", Some(Cause::Denied))
    );
    assert_eq!(server.number("n"), 5);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tasks_share_one_connection_and_get_their_own_replies() {
    let server = Server::start();
    let client = Client::builder(server.url()).window(64).connect().await.unwrap();
    let connections = server.info("total_connections_received");
    let tasks = (0..32).map(|task| {
        let client = client.clone();
        tokio::spawn(async move {
            for round in 0..20 {
                let words: Vec<_> =
                    (0..=task * 3).map(|index| format!("{task}.{round}.{index}")).collect();
                let mut batch = Batch::new();
                words.iter().for_each(|word| _ = batch.push_arguments(["ECHO", word]));
                assert_eq!(client.run(batch).await.decode::<Vec<String>>().unwrap(), words);
            }
        })
    });
    for task in tasks.collect::<Vec<_>>() {
        task.await.unwrap();
    }
    assert_eq!(server.info("total_connections_received"), connections);
}

#[tokio::test]
async fn batches_and_groups_larger_than_the_window_finish() {
    let server = Server::start();
    let client =
        Client::builder(server.url()).window(8).window_bytes(4096).connect().await.unwrap();
    let value = vec![7_u8; 3 << 20];
    let mut batch = Batch::new();
    batch.push_group(pipe(&["INCR n"; 20_000]));
    (0..4).for_each(|_| _ = batch.push(Cmd::getset("big", &value)));
    let report = client.run(batch).await;
    report.to_result().unwrap();
    assert_eq!(report.get(20_003).unwrap().reply().unwrap().as_bytes(), Some(&value[..]));
    assert_eq!(server.number("n"), 20_000);
}

#[tokio::test]
async fn a_blocking_command_neither_times_out_nor_stalls_others() {
    let Rig { server, client, .. } =
        &Rig::with(|builder| builder.timeout(Duration::from_millis(500))).await;
    let waiting = tokio::spawn(client.run(pipe(&["INCR n", "BLPOP q 30", "INCR n"])));
    until("it blocks", || server.info("blocked_clients") == "1").await;
    assert_eq!(letters(&client.run(cmd("BLPOP other 1")).await), "C");
    assert_eq!(letters(&client.run(cmd("RPUSH q x")).await), "C");
    let replies: (i64, (String, String), i64) = waiting.await.unwrap().decode().unwrap();
    assert_eq!(replies, (1, ("q".into(), "x".into()), 2));
}

#[tokio::test]
async fn a_stream_keeps_order_across_databases_and_stops_gracefully() {
    let Rig { server, client, .. } = &Rig::with(|builder| builder.window(16)).await;
    let mut stream = client.stream();
    let mut reports = Vec::new();
    for index in 0..300 {
        let mut batch = Batch::from(Cmd::rpush("list", index));
        if index % 50 == 49 {
            batch = Batch::from(cmd("PING")).database(1).clone();
        }
        reports.extend(stream.send(batch).await);
        assert!(index - reports.len().min(index) <= 17, "memory is bounded");
        if index == 250 {
            stream.stop();
        }
    }
    while let Some(report) = stream.next().await {
        reports.push(report);
    }
    let all: String = reports.iter().map(letters).collect();
    let confirmed = all.find('N').unwrap();
    assert!(
        (230..=251).contains(&confirmed) && all[confirmed..] == "N".repeat(300 - confirmed),
        "{all}"
    );
    let expected: Vec<_> = (0..confirmed).filter(|index| index % 50 != 49).collect();
    assert_eq!(server.query::<Vec<usize>>("LRANGE list 0 -1"), expected);
}

#[tokio::test]
async fn an_increment_out_of_bounds_is_unmet_where_the_server_has_it() {
    let Rig { server, client, .. } = &Rig::start().await;
    let steps = [
        "BYINT 5 UBOUND 3",
        "BYINT 2 UBOUND 3",
        "BYINT 0",
        "BYFLOAT 1.5 UBOUND 3",
        "BYINT 5 UBOUND 3 SATURATE",
    ];
    let lines = steps.map(|step| format!("INCREX n {step}"));
    let report = client.run(pipe(&lines.each_ref().map(String::as_str))).await;
    let expected = if server.is_at_least(8, 8) { ("MCCMC", 3) } else { ("FFFFF", 0) };
    assert_eq!((letters(&report).as_str(), server.number("n")), expected);
}
