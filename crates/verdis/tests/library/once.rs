//! Operations that apply once.

use testkit::{Server, cmd, pipe};
use verdis::drill::Fault;
use verdis::redis::{self, Cmd, Value};
use verdis::{Batch, Cause, Client, ReceiptState, Receipts, Retry, Verdict};

use crate::support::{NO_RETRY, Rig, as_user, code, letters, once, until};

fn pushes(count: usize, with_ids: bool) -> Batch {
    let mut batch = Batch::new();
    for item in 0..count {
        let queued = batch.push(Cmd::rpush("list", item));
        if with_ids {
            queued.once(format!("push-{item}"));
        }
    }
    batch
}

#[tokio::test]
async fn a_duplicate_changes_nothing_and_returns_the_first_replies() {
    let Rig { server, client, direct, .. } = &Rig::start().await;
    server.run("RPUSH q a b");
    let group = |pop: &str| {
        let mut batch = Batch::new();
        batch.push_group(pipe(&[pop, "INCR q", "SETNX q 1", "INCR n"])).once("job-1");
        batch
    };
    for (caller, pop, is_duplicate) in [(client, "LPOP q", false), (direct, "lpop q", true)] {
        let report = caller.run(group(pop)).await;
        assert_eq!((letters(&report).as_str(), code(&report, 1)), ("CFMC", "WRONGTYPE"));
        assert_eq!(report.get(0).unwrap().decode::<String>().unwrap(), "a");
        assert!(report.iter().all(|op| op.is_duplicate() == is_duplicate));
    }
    assert_eq!(code(&client.run(group("RPOP q")).await, 0), "IDCONFLICT");
    assert_eq!(code(&client.run(&*group("LPOP q").database(3)).await, 0), "IDCONFLICT");
    assert_eq!((server.query::<i64>("LLEN q"), server.number("n")), (1, 1));
    assert!((86_000..=86_401).contains(&server.query::<i64>("TTL verdis:receipt:job-1")));

    let receipt = client.receipt("job-1").await.unwrap().unwrap();
    assert_eq!((receipt.state(), receipt.replies().count()), (ReceiptState::Applied, 4));
    assert!(client.receipt("job-2").await.unwrap().is_none());
}

#[tokio::test]
async fn ids_are_global_and_commands_run_in_their_own_database() {
    let server = Server::start();
    let client = Client::builder(server.url())
        .database(3)
        .receipts(Receipts::new().prefix("app:"))
        .connect()
        .await
        .unwrap();
    assert_eq!(letters(&client.run(once("a", "INCR n")).await), "C");
    assert_eq!(client.run(cmd("EXISTS n")).await.decode::<i64>().unwrap(), 1);
    assert_eq!(server.query::<Vec<String>>("KEYS *"), ["app:receipt:a"]);
    assert!(client.receipt("a").await.unwrap().is_some());
}

#[tokio::test]
async fn replies_are_as_exact_as_without_once() {
    let Rig { server, client, .. } = &Rig::start().await;
    let mut commands = [
        "SET n 9007199254740992",
        "INCR n",
        "SET n 9223372036854775806",
        "INCR n",
        "INCR n",
        "DECRBY m 9223372036854775807",
        "HINCRBY h f 9007199254740993",
        "INCRBY k 123456789012345",
        "MGET none n none",
        "ZADD z 1.5 m",
        "ZSCORE z m",
        "XADD x 1-1 a b",
        "XRANGE x - +",
        "LPOP none",
        "TYPE n",
        "LPUSH n x",
        "SMEMBERS none",
    ]
    .map(cmd)
    .to_vec();
    commands.extend([
        Cmd::set("bin", b"\0\xff\r\n"),
        Cmd::get("bin"),
        Cmd::set("", ""),
        Cmd::get(""),
    ]);
    let run = async |with_ids: bool| {
        let mut batch = Batch::new();
        for (index, command) in commands.iter().enumerate() {
            let queued = batch.push(command);
            with_ids.then(|| queued.once(index.to_string()));
        }
        let report = client.run(batch).await;
        let shown = |op: verdis::Operation<'_>| {
            op.failure().map_or_else(
                || op.reply().unwrap().to_value(),
                |failure| Value::SimpleString(failure.message().into()),
            )
        };
        report.iter().map(shown).collect::<Vec<_>>()
    };
    let plain = run(false).await;
    server.run("FLUSHALL");
    assert_eq!(run(true).await, plain);
    assert_eq!(run(true).await, plain);

    let rounded = client.run(once("bits", "BITFIELD b SET i64 0 9007199254740993 GET i64 0")).await;
    let op = rounded.get(0).unwrap();
    assert_eq!(
        (op.verdict(), op.reply(), op.cause()),
        (Verdict::Confirmed, None, Some(Cause::ReplyNotKept))
    );
    for (id, line) in [("unknown", "NOSUCH k"), ("arity", "GET")] {
        let report = client.run(once(id, line)).await;
        assert_eq!((letters(&report).as_str(), code(&report, 0)), ("F", "ERR"));
    }
}

#[tokio::test]
async fn a_receipt_is_bounded_and_still_gives_verdicts() {
    let Rig { server, client, .. } =
        &Rig::with(|builder| builder.receipts(Receipts::new().max_bytes(200))).await;
    server.run(&format!("SET big {}", "x".repeat(10_000)));
    let mut batch = Batch::new();
    batch.push_group(pipe(&["GET big", "INCR n", "LPUSH n x"])).once("a");
    assert_eq!(client.run(&batch).await.get(0).unwrap().decode::<String>().unwrap().len(), 10_000);
    assert!(server.query::<usize>("STRLEN verdis:receipt:a") < 400);
    let again = client.run(batch).await;
    assert_eq!(
        (letters(&again).as_str(), again.get(0).unwrap().cause()),
        ("CCF", Some(Cause::ReplyNotKept))
    );
    assert_eq!(again.get(1).unwrap().decode::<i64>().unwrap(), 1);
}

#[tokio::test]
async fn what_a_script_cannot_run_is_refused_before_sending() {
    let Rig { server, client, .. } = &Rig::start().await;
    let many = |count: usize| format!("SADD s {}", "m ".repeat(count - 2));
    for line in [
        "FCALL x 0",
        "EVAL_RO x 0",
        "BLPOP q 1",
        "XREAD BLOCK 1 STREAMS x $",
        "FLUSHDB",
        "flushall",
        "SWAPDB 0 1",
        &many(7901),
    ] {
        assert_eq!(client.run(once("a", line)).await.get(0).unwrap().cause(), Some(Cause::Invalid));
    }
    assert_eq!(letters(&client.run(once("", "INCR n")).await), "N");
    assert_eq!(server.calls("eval"), 0);
    let mut batch = Batch::new();
    batch.push_group(pipe(&[&many(7900), "PING"])).once("a");
    assert_eq!(letters(&client.run(batch).await), "CC");
}

#[tokio::test]
async fn a_group_with_a_malformed_command_runs_nothing() {
    let Rig { server, client, .. } = &Rig::start().await;
    let mut batch = Batch::new();
    batch.push_group(pipe(&["INCR n", "SET k", "INCR n"])).once("a");
    for _ in 0..2 {
        let report = client.run(&batch).await;
        assert_eq!(
            (letters(&report).as_str(), report.get(0).unwrap().group_verdict()),
            ("NFN", Some(Verdict::Failed))
        );
    }
    assert_eq!(server.number("n"), 0);
}

#[tokio::test]
async fn denials_never_lead_to_an_unguarded_write() {
    let server = Server::start();
    for rules in ["+@all -@scripting", "+@all -set", "+@all -get", "+@all resetkeys ~n"] {
        let client =
            as_user(&server, rules)(Client::builder(server.url())).connect().await.unwrap();
        let report = client.run(once("a", "INCR n")).await;
        assert_eq!(
            (letters(&report).as_str(), code(&report, 0), server.number("n")),
            ("F", "NOPERM", 0),
            "{rules}"
        );
    }
    let client =
        as_user(&server, "+@all -del")(Client::builder(server.url())).connect().await.unwrap();
    let mut batch = Batch::new();
    batch.push_group(pipe(&["INCR n", "DEL k"])).once("b");
    // Only from Redis 7 can a script ask the ACL beforehand.
    let expected =
        if server.is_at_least(7, 0) { ("NF".to_owned(), 0) } else { ("CF".to_owned(), 1) };
    assert_eq!((letters(&client.run(batch).await), server.number("n")), expected);
}

#[tokio::test]
async fn only_a_failure_without_effects_can_be_superseded() {
    let rig = Rig::with(|builder| builder.retry(NO_RETRY)).await;
    let Rig { server, client, .. } = &rig;
    let correction = |id: &str, line: &str| {
        let mut batch = Batch::new();
        batch.push(cmd(line)).once(id).supersede();
        batch
    };
    server.run("SET n text");
    assert_eq!(letters(&client.run(once("a", "INCR n")).await), "F");
    server.run("DEL n");
    assert_eq!(letters(&client.run(once("a", "INCR n")).await), "F");
    assert_eq!(code(&client.run(once("a", "INCR m")).await, 0), "IDCONFLICT");
    assert_eq!(letters(&client.run(correction("a", "INCR m")).await), "C");
    assert!(client.run(correction("a", "INCR m")).await.get(0).unwrap().is_duplicate());
    assert_eq!(code(&client.run(correction("a", "INCR other")).await, 0), "IDCONFLICT");
    assert_eq!(["n", "m", "other"].map(|key| server.number(key)), [0, 1, 0]);

    // A correction that was reported as failed must stay so when its late copy arrives.
    server.run("SET t text");
    assert_eq!(letters(&client.run(once("b", "INCR t")).await), "F");
    rig.drill.inject(Fault::hold("INCRBY"));
    let lost = client.run(correction("b", "INCRBY t 5")).await;
    assert_eq!(letters(&client.run(lost.follow_up_including_unknown(|_| true)).await), "F");
    assert_eq!(letters(&client.run(correction("b", "LPUSH t x")).await), "F");
    server.run("DEL t");
    rig.drill.release();
    rig.settle(1).await;
    assert_eq!(server.query::<i64>("EXISTS t"), 0);
}

#[tokio::test]
async fn after_a_cut_plain_pushes_are_not_resent_and_once_pushes_apply_once_in_order() {
    let rig = Rig::with(|builder| builder.window(500)).await;
    rig.drill.inject(Fault::lose_reply("RPUSH"));
    let report = rig.client.run(pushes(1000, false)).await;
    rig.settle(1).await;
    assert_eq!(
        (letters(&report), rig.server.query::<usize>("LLEN list")),
        ("U".repeat(500) + &"N".repeat(500), 500)
    );

    rig.server.run("DEL list");
    for fault in [
        Fault::lose_reply("RPUSH"),
        Fault::cut_before("RPUSH").after(700),
        Fault::hold("RPUSH").after(900),
    ] {
        rig.drill.inject(fault);
    }
    let report = rig.client.run(pushes(1000, true)).await;
    rig.drill.release();
    rig.settle(4).await;
    assert_eq!(report.decode::<Vec<usize>>().unwrap(), (1..=1000).collect::<Vec<_>>());
    assert!(report.get(0).unwrap().attempts() > 1 && report.iter().all(|op| !op.is_duplicate()));
    assert_eq!(rig.server.query::<Vec<usize>>("LRANGE list 0 -1"), (0..1000).collect::<Vec<_>>());
    assert!(rig.drill.findings().is_empty());
}

#[tokio::test]
async fn a_resend_never_overtakes_a_plain_command_in_doubt() {
    let rig = Rig::start().await;
    let mut batch = Batch::from(cmd("RPUSH list plain"));
    batch.push(cmd("RPUSH list once")).once("a");
    batch.push(cmd("INCR other")).once("b");
    rig.drill.inject(Fault::hold("RPUSH"));
    assert_eq!(letters(&rig.client.run(batch).await), "UUC");
    rig.drill.release();
    rig.settle(1).await;
    assert_eq!(rig.server.query::<Vec<String>>("LRANGE list 0 -1"), ["plain", "once"]);
    assert_eq!(rig.server.number("other"), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn racing_clients_apply_each_id_once() {
    let Rig { server, client, direct, .. } = &Rig::start().await;
    let (one, two) = tokio::join!(
        tokio::spawn(client.run(pushes(2000, true))),
        tokio::spawn(direct.run(pushes(2000, true)))
    );
    let (one, two) = (one.unwrap(), two.unwrap());
    assert!(
        one.iter().zip(&two).all(
            |(one, two)| one.is_duplicate() != two.is_duplicate() && one.reply() == two.reply()
        )
    );
    assert_eq!(server.query::<Vec<usize>>("LRANGE list 0 -1"), (0..2000).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_flushed_script_and_a_full_server_are_ridden_out_in_order() {
    let Rig { server, client, .. } = &Rig::start().await;
    assert_eq!(letters(&client.run(once("warm", "PING")).await), "C");
    server.run("SCRIPT FLUSH");
    server.run("CONFIG SET maxmemory 1");
    let running = tokio::spawn(client.run(pushes(1, true)));
    until("it was refused twice", || server.calls("eval") > 2).await;
    server.run("CONFIG SET maxmemory 0");
    assert_eq!(letters(&running.await.unwrap()), "C");
    server.run("SCRIPT FLUSH");
    assert!(client.run(pushes(100, true)).await.to_result().is_ok());
    assert_eq!(server.query::<Vec<usize>>("LRANGE list 0 -1"), (0..100).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_refused_operation_is_not_resent_behind_a_later_one_that_ran() {
    let Rig { server, client, .. } = &Rig::start().await;
    server.run("SET k 1");
    server.run("CONFIG SET maxmemory 1");
    let mut batch = once("a", "SET k 2");
    batch.push(cmd("DEL k"));
    let report = client.run(batch).await;
    assert_eq!(
        (letters(&report).as_str(), code(&report, 0), report.get(0).unwrap().attempts()),
        ("FC", "OOM", 1)
    );
}

#[tokio::test]
async fn a_refused_resend_leaves_the_verdict_unknown() {
    let server = Server::start();
    let login = as_user(&server, "+@all");
    let rig = Rig::on(server, |builder| login(builder).retry(Retry::new().attempts(1))).await;
    rig.drill.inject(Fault::lose_reply("INCR"));
    let lost = rig.client.run(once("a", "INCR n")).await;
    rig.settle(1).await;
    rig.server.run("ACL SETUSER app -@scripting");
    let refused = rig.client.run(lost.follow_up_including_unknown(|_| true)).await;
    assert_eq!((letters(&refused).as_str(), rig.server.number("n")), ("U", 1));
    rig.server.run("ACL SETUSER app +@scripting");
    let settled = rig.client.run(refused.follow_up_including_unknown(|_| true)).await;
    assert_eq!(
        (settled.decode::<(i64,)>().unwrap(), settled.get(0).unwrap().attempts()),
        ((1,), 3)
    );
}

#[tokio::test]
async fn a_void_gives_the_replies_or_a_guarantee() {
    let rig = Rig::with(|builder| builder.retry(NO_RETRY)).await;
    let Rig { server, client, .. } = &rig;
    rig.drill.inject(Fault::lose_reply("INCR"));
    let ran = client.run(once("ran", "INCR n")).await;
    assert_eq!(client.void(ran.get(0).unwrap()).await.unwrap().decode::<(i64,)>().unwrap(), (1,));

    rig.drill.inject(Fault::hold("INCR"));
    let held = client.run(once("held", "INCR n")).await;
    let voided = client.void(held.get(0).unwrap()).await.unwrap();
    assert_eq!(
        (letters(&voided).as_str(), voided.get(0).unwrap().cause()),
        ("N", Some(Cause::Voided))
    );
    rig.drill.release();
    rig.settle(2).await;
    assert!(client.void(voided.get(0).unwrap()).await.is_err());

    assert_eq!(client.void_id("ran").await.unwrap().state(), ReceiptState::Applied);
    let bare = client.void_id("bare").await.unwrap();
    assert!(bare.state() == ReceiptState::Voided && bare.expires_in().unwrap().as_secs() > 86_000);
    for id in ["held", "bare"] {
        assert_eq!(
            client.run(once(id, "INCR n")).await.get(0).unwrap().cause(),
            Some(Cause::Voided)
        );
    }
    assert_eq!(server.number("n"), 1);
}

#[tokio::test]
async fn a_receipt_of_format_one_opens_and_a_newer_one_is_refused() {
    let Rig { server, client, .. } = &Rig::start().await;
    let store = |id: &str, bytes: &[u8]| {
        server
            .try_query::<()>(redis::cmd("SET").arg(format!("verdis:receipt:{id}")).arg(bytes))
            .unwrap()
    };
    store("old", include_bytes!("../fixtures/receipt-v1.bin"));
    let mut batch = Batch::new();
    batch.push_group(pipe(&["INCRBY balance 25", "LPUSH balance x", "GET missing"])).once("old");
    let report = client.run(batch).await;
    assert_eq!(
        (letters(&report).as_str(), report.get(0).unwrap().decode::<i64>().unwrap()),
        ("CFC", 25)
    );
    assert_eq!(client.receipt("old").await.unwrap().unwrap().replies().count(), 3);

    store("new", b"v2 something else\n");
    assert_eq!(
        client.run(once("new", "INCR balance")).await.get(0).unwrap().cause(),
        Some(Cause::Unsupported)
    );
    assert_eq!(client.receipt("new").await.unwrap_err().cause(), Cause::Unsupported);
    assert_eq!(server.number("balance"), 0);
}
