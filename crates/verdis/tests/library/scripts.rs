//! Commands inside Verdis's script behave as they do outside, and so do users' scripts.

use testkit::{Cluster, Server, cmd, pipe, wait_until};
use verdis::drill::Fault;
use verdis::redis::{self, Cmd, Value};
use verdis::{Batch, Client, Report, Retry, Verdict};

use crate::support::{NO_RETRY, Rig, as_user, code, letters, once, until};

const DEBIT: &str =
    "if redis.call('EXISTS', KEYS[1]) == 0 then return redis.error_reply('NOACCOUNT') end
    return redis.call('DECRBY', KEYS[1], ARGV[1])";

fn eval(source: &str) -> Cmd {
    cmd("EVAL").arg(source).arg(1).arg("k").arg(5).take()
}

fn with_id(id: &str, command: &Cmd) -> Batch {
    let mut batch = Batch::new();
    batch.push(command).once(id);
    batch
}

fn answer(report: &Report) -> Result<Value, String> {
    let op = report.get(0).unwrap();
    op.failure()
        .map_or_else(|| Ok(op.reply().unwrap().to_value()), |failure| Err(failure.message().into()))
}

#[tokio::test]
async fn a_known_script_runs_once_with_its_reply() {
    let rig = Rig::start().await;
    let Rig { server, client, direct, .. } = &rig;
    let by_sha =
        cmd("EVALSHA").arg(redis::Script::new(DEBIT).get_hash()).arg(1).arg("k").arg(5).take();
    let unseen = client.run(with_id("a", &by_sha)).await;
    assert_eq!((code(&unseen, 0), unseen.get(0).unwrap().effects_possible()), ("NOSCRIPT", false));

    server.run("SET k 100");
    client.run(cmd("SCRIPT LOAD").arg(DEBIT)).await.to_result().unwrap();
    server.run("SCRIPT FLUSH");
    rig.drill.inject(Fault::lose_reply("EVAL"));
    assert_eq!(answer(&client.run(with_id("a", &by_sha)).await), Ok(Value::Int(95)));
    rig.settle(1).await;
    assert!(direct.run(with_id("a", &eval(DEBIT))).await.get(0).unwrap().is_duplicate());

    let audited = client.run(&*Batch::from(&by_sha).actor("billing")).await;
    assert_eq!((answer(&audited), server.number("k")), (Ok(Value::Int(90)), 90));
    assert_eq!(client.audit_trail("k").await.unwrap()[0].command(), "EVAL");
}

#[tokio::test]
async fn a_script_answers_under_a_receipt_as_it_does_alone() {
    let Rig { server, client, .. } = &Rig::start().await;
    let sources = [
        "return {1, 2.9, 'x', true, false, {ok = 'fine'}, {err = 'E x'}, {{}}, nil, 7}",
        "return {KEYS[1], ARGV[1], #KEYS, #ARGV}",
        "return",
        "return false",
        "return {double = 0.1}",
        "return {map = {a = 1}}",
        "return {set = {a = true}}",
        "return redis.status_reply('DONE')",
        "return redis.error_reply('POOR 3')",
        "return redis.pcall('LPUSH', 'text', 'x')",
        "redis.call('SELECT', 2) return 1 -- no line end",
        "#!lua flags=allow-oom\nreturn 3",
        "\n\nerror('mine')",
        "\nredis.call('LPUSH', 'text', 'x')",
        "return header",
        "end return 1 local function f()",
    ];
    server.run("SET text x");
    for (number, source) in sources.into_iter().enumerate() {
        let alone = answer(&client.run(eval(source)).await);
        for _ in 0..2 {
            let guarded = answer(&client.run(with_id(&number.to_string(), &eval(source))).await);
            if server.is_at_least(7, 0) || alone.is_ok() {
                assert_eq!(guarded, alone, "{source}");
            }
            assert_eq!(guarded.is_ok(), alone.is_ok(), "{source}");
        }
    }
}

#[tokio::test]
async fn a_script_that_fails_half_way_is_not_run_again() {
    let Rig { server, client, .. } = &Rig::start().await;
    let script = eval("redis.call('INCR', KEYS[1]) error('half')");
    for _ in 0..2 {
        let report = client.run(with_id("a", &script)).await;
        assert_eq!(
            (letters(&report).as_str(), report.get(0).unwrap().effects_possible()),
            ("F", true)
        );
    }
    let mut corrected = Batch::new();
    corrected.push(cmd("INCR k")).once("a").supersede();
    assert_eq!((code(&client.run(corrected).await, 0), server.number("k")), ("IDCONFLICT", 1));
}

#[tokio::test]
async fn a_full_server_refuses_what_needs_memory_and_nothing_else() {
    let Rig { server, client, .. } = &Rig::with(|builder| builder.retry(NO_RETRY)).await;
    server.run("MSET a 1 b 1 c 1 k 1");
    server.run("CONFIG SET maxmemory 1");
    let mut batch = Batch::new();
    for (id, line) in ["SET x 1", "DEL a", "SET y 1", "UNLINK b"].into_iter().enumerate() {
        batch.push(cmd(line)).once(id.to_string());
    }
    batch.push(eval("return redis.call('SET', 'z', 1)")).once("grows");
    batch.push(eval("return redis.call('DEL', KEYS[1])")).once("frees");
    let report = client.run(batch).await;
    assert_eq!(
        (letters(&report).as_str(), code(&report, 0), code(&report, 2)),
        ("FCFCFC", "OOM", "OOM")
    );
    let audited = client.run(&*Batch::from(pipe(&["DEL c", "SET x 1"])).actor("me")).await;
    assert_eq!(letters(&audited), "CF");
    assert_eq!(server.query::<i64>("EXISTS a b c k x y z"), 0);
}

#[tokio::test]
async fn short_commands_that_take_much_memory_stop_at_the_limit() {
    let server = Server::with(&["maxmemory 8mb"]);
    let client = Client::builder(server.url()).retry(NO_RETRY).connect().await.unwrap();
    let mut batch = Batch::new();
    (0..60)
        .for_each(|n| _ = batch.push(cmd(&format!("SETRANGE k{n} 2000000 x"))).once(n.to_string()));
    let confirmed = client.run(batch).await.count(Verdict::Confirmed);
    assert!((1..=4).contains(&confirmed), "{confirmed}");
    assert_eq!(server.query::<Vec<String>>("KEYS k*").len(), confirmed);
}

#[tokio::test]
async fn a_server_short_of_replicas_takes_no_guarded_write() {
    let server = Server::with(&["min-replicas-to-write 2"]);
    let client = Client::builder(server.url()).retry(NO_RETRY).connect().await.unwrap();
    for batch in [once("a", "INCR n"), Batch::from(cmd("INCR n")).actor("me").clone()] {
        assert_eq!(code(&client.run(batch).await, 0), "NOREPLICAS");
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_group_that_replaces_its_key_stays_whole_in_a_migrating_slot() {
    let cluster = Cluster::start();
    let client = Client::builder(cluster.url())
        .actor("me")
        .retry(Retry::new().attempts(100_000).deadline(std::time::Duration::from_secs(60)))
        .build()
        .unwrap();
    let (slot, from) = (cluster.slot("k"), cluster.first_owner("k"));
    client.run(cmd("HSET k old 1")).await.to_result().unwrap();
    cluster.begin_migration(slot, from, (from + 1) % 3);
    let calls = || cluster.nodes[from].calls("evalsha") + cluster.nodes[from].calls("eval");
    let before = calls();
    let running = tokio::spawn(client.run(pipe(&["DEL k", "HSET k new 2"]).atomic()));
    until("it has been tried twice", || running.is_finished() || calls() > before + 1).await;
    cluster.finish_migration(slot, from, (from + 1) % 3);
    assert_eq!(letters(&running.await.unwrap()), "CC");
    assert_eq!(cluster.query::<Vec<String>>("HGETALL k"), ["new", "2"]);
}

#[tokio::test]
async fn a_group_that_no_node_can_take_fails_at_once() {
    let cluster = Cluster::start();
    let client = Client::connect(cluster.url()).await.unwrap();
    assert_ne!(cluster.first_owner("a"), cluster.first_owner("b"));
    let batch = Batch::from(pipe(&["INCR a", "INCR b"]).atomic());
    assert_eq!(client.check(&batch).await.unwrap_err().code(), Some("CROSSSLOT"));
    let report = client.run(batch).await;
    let error = report.to_result().unwrap_err();
    assert_eq!((letters(&report).as_str(), error.code()), ("NN", Some("CROSSSLOT")));
    assert!(report.iter().all(|op| op.attempts() == 0));
}

#[tokio::test]
async fn keys_are_declared_unless_an_acl_would_then_refuse_the_neighbours() {
    let server = Server::with(&["slowlog-log-slower-than 0"]);
    let client = Client::connect(server.url()).await.unwrap();
    assert_eq!(letters(&client.run(once("a", "INCR n")).await), "C");
    wait_until("the call is logged", || {
        let log: Vec<Vec<Value>> = server.query("SLOWLOG GET 100");
        let mut commands = log
            .into_iter()
            .map(|entry| redis::from_redis_value::<Vec<String>>(entry[3].clone()).unwrap());
        commands.any(|words| words[0] == "EVAL" && words[2..5] == ["2", "verdis:receipt:a", "n"])
    });

    let login = as_user(&server, "+@all resetkeys ~verdis:* ~n");
    let limited = login(Client::builder(server.url())).connect().await.unwrap();
    let mut batch = once("b", "INCR other");
    batch.push(cmd("INCR n")).once("c");
    let report = limited.run(batch).await;
    assert_eq!(
        (letters(&report).as_str(), code(&report, 0), server.number("n")),
        ("FC", "NOPERM", 2)
    );
}

#[tokio::test]
async fn many_ids_and_audited_writes_share_a_script_call() {
    let Rig { server, client, .. } = &Rig::start().await;
    let mut batch = Batch::new();
    (0..1000).for_each(|n| _ = batch.push(cmd("INCR n")).once((n % 500).to_string()));
    let report = client.run(batch).await;
    let twice: Vec<i64> = (1..=500).chain(1..=500).collect();
    assert_eq!(report.decode::<Vec<i64>>().unwrap(), twice);
    assert!(report.iter().all(|op| op.is_duplicate() == (op.index() >= 500)));
    client.run(&*Batch::from(pipe(&["INCR n"; 1000])).actor("me")).await.to_result().unwrap();
    assert_eq!((server.number("n"), client.audit_trail("n").await.unwrap().len()), (1500, 1000));
    assert!(server.calls("eval") + server.calls("evalsha") <= 20);
}
