//! Code written for redis-rs runs unchanged on a client.

use testkit::{Cluster, Server, cmd, pipe};
use verdis::drill::Fault;
use verdis::redis::{
    self, AsyncCommands, Cmd, ErrorKind, RedisError, RetryMethod, ServerErrorKind,
};
use verdis::{Batch, Client};

use super::in_session;
use crate::support::{NO_RETRY, Rig, letters};

/// What a service might do with any connection, and what it saw.
async fn work(connection: &mut (impl redis::aio::ConnectionLike + Send + Sync)) -> String {
    cmd("FLUSHALL").exec_async(connection).await.unwrap();
    let count: i64 = connection.incr("n", 2).await.unwrap();
    let lock: Option<()> = cmd("SET n 1 NX").query_async(connection).await.unwrap();
    let ignoring: (i64,) =
        redis::pipe().set("k", "v").ignore().incr("n", 1).query_async(connection).await.unwrap();
    let atomic: (i64, String) =
        redis::pipe().atomic().incr("n", 1).get("k").query_async(connection).await.unwrap();
    let script: i64 =
        redis::Script::new("return ARGV[1] + 1").arg(4).invoke_async(connection).await.unwrap();
    connection
        .sadd::<_, _, ()>("set", (0..1000).map(|n| format!("m{n}")).collect::<Vec<_>>())
        .await
        .unwrap();
    let (mut members, mut scan) = (0, connection.sscan::<_, String>("set").await.unwrap());
    while scan.next_item().await.is_some() {
        members += 1;
    }
    drop(scan);
    let mut errors = Vec::new();
    for (is_atomic, lines) in
        [(false, ["INCR n", "INCR k"]), (true, ["INCR n", "LPUSH k x"]), (true, ["INCR n", "GET"])]
    {
        let mut pipeline = pipe(&lines);
        is_atomic.then(|| pipeline.atomic());
        let error = pipeline.exec_async(connection).await.unwrap_err();
        errors.push(format!("{:?} {:?}", error.kind(), error.code()));
    }
    let wrong = connection.lpush::<_, _, ()>("k", 1).await.unwrap_err();
    cmd("SELECT 1").exec_async(connection).await.unwrap();
    let (elsewhere, total): (Option<i64>, i64) =
        (connection.get("n").await.unwrap(), connection.incr("n", 1).await.unwrap());
    format!(
        "{count} {lock:?} {ignoring:?} {atomic:?} {script} {members} {errors:?} {wrong} {elsewhere:?} {total}"
    )
}

#[tokio::test]
async fn generic_code_sees_what_it_sees_on_redis_rs() {
    let server = Server::start();
    let mut theirs = redis::Client::open(server.url())
        .unwrap()
        .get_multiplexed_async_connection_with_config(
            &redis::AsyncConnectionConfig::new()
                .set_response_timeout(None)
                .set_connection_timeout(None),
        )
        .await
        .unwrap();
    let expected = work(&mut theirs).await;
    for is_exactly_once in [false, true] {
        let mut ours =
            Client::builder(server.url()).exactly_once(is_exactly_once).connect().await.unwrap();
        assert_eq!(work(&mut ours).await, expected);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn redis_rs_own_transaction_loop_commits_once_through_cuts() {
    use redis::Commands;
    let rig = Rig::start().await;
    let mut client = in_session(Client::builder(rig.drill.url())).connect_blocking().unwrap();
    for (round, fault) in
        (1..).zip([Fault::lose_reply("SET"), Fault::hold("SET"), Fault::lose_reply("GET")])
    {
        rig.drill.inject(fault);
        let mut has_rival = true;
        redis::transaction(&mut client, &["n"], |connection, pipeline| {
            let old: Option<i64> = Commands::get(connection, "n")?;
            if std::mem::take(&mut has_rival) {
                rig.server.run("INCRBY n 10");
            }
            pipeline.set("n", old.unwrap_or(0) + 1).query::<Option<()>>(connection)
        })
        .unwrap();
        assert_eq!(rig.server.number("n"), round * 11);
    }
    rig.drill.release();
    rig.settle(3).await;
    assert_eq!((rig.server.number("n"), rig.server.calls("set")), (33, 3));
    assert_eq!(
        client.once("id").incr::<_, _, i64>("n", 1).unwrap(),
        client.once("id").incr::<_, _, i64>("n", 1).unwrap()
    );
}

#[tokio::test]
async fn an_error_invites_a_retry_only_if_nothing_can_have_run() {
    let is_retried = |error: &RedisError| {
        !matches!(error.retry_method(), RetryMethod::NoRetry) || error.is_io_error()
    };
    let mut rig = Rig::with(|builder| builder.retry(NO_RETRY).window(1)).await;
    rig.drill.inject(Fault::lose_reply("INCR"));
    let unknown = rig.client.incr::<_, _, i64>("n", 1).await.unwrap_err();
    assert_eq!((unknown.code(), is_retried(&unknown)), (Some("UNKNOWN"), false));
    rig.settle(1).await;

    let mut report = Batch::from(cmd("INCR n"));
    report.push_group(pipe(&["INCR n", "GET"]));
    let beside: RedisError =
        rig.direct.run(report).await.get(1).unwrap().to_error().unwrap().into();
    assert!(!is_retried(&beside));
    let failed: RedisError = rig
        .direct
        .run(cmd("EVALSHA ffffffffffffffffffffffffffffffffffffffff 0"))
        .await
        .to_result()
        .unwrap_err()
        .into();
    assert_eq!(failed.kind(), ErrorKind::Server(ServerErrorKind::NoScript));

    rig.server.kill();
    let unsent = rig.direct.incr::<_, _, i64>("n", 1).await.unwrap_err();
    assert!(is_retried(&unsent) || unsent.code() == Some("UNKNOWN"));
    assert!(rig.direct.incr::<_, _, i64>("n", 1).await.unwrap_err().is_connection_refusal());
}

#[tokio::test]
async fn one_command_with_an_id_decodes_as_one_reply() {
    let Rig { server, client, .. } = &Rig::start().await;
    server.run("SET lock theirs");
    let lost = client.run(Batch::with_id("a", cmd("SET lock mine NX"))).await;
    assert_eq!((letters(&lost).as_str(), lost.decode::<Option<()>>().unwrap()), ("M", None));
    let script = redis::Script::new("return redis.call('INCR', KEYS[1])");
    for _ in 0..2 {
        assert_eq!(client.once("b").incr::<_, _, i64>("n", 1).await.unwrap(), 1);
        assert_eq!(script.key("n").invoke_async::<i64>(&mut client.once("c")).await.unwrap(), 2);
        assert_eq!(
            pipe(&["INCR n", "INCR n"])
                .query_async::<[i64; 2]>(&mut client.once("d"))
                .await
                .unwrap(),
            [3, 4]
        );
    }
    assert_eq!(
        client.once("b").incr::<_, _, i64>("n", 2).await.unwrap_err().code(),
        Some("IDCONFLICT")
    );
}

#[tokio::test]
async fn everyday_work_on_a_cluster_needs_no_second_client() {
    let cluster = Cluster::start();
    let mut client =
        in_session(Client::builder(cluster.url())).actor("me").connect().await.unwrap();
    let mut batch = Batch::new();
    (0..100).for_each(|n| _ = batch.push(Cmd::set(format!("k{n}"), n)));
    client.run(&*batch.without_actor()).await.to_result().unwrap();
    assert!(client.audit_trail("k1").await.unwrap().is_empty());

    let (mut scan, mut keys) = (client.scan_masters("k*"), std::collections::HashSet::new());
    while let Some(key) = scan.next().await {
        keys.insert(key.unwrap());
    }
    assert_eq!(keys.len(), 100);
    let sha = redis::Script::new("return 1").load_async(&mut client).await.unwrap();
    let reports = client.run_on_masters(cmd("SCRIPT EXISTS").arg(sha)).await.unwrap();
    assert_eq!(
        reports.iter().map(|(_, report)| report.decode().unwrap()).collect::<Vec<[bool; 1]>>(),
        [[true]; 3]
    );
}

#[tokio::test]
async fn redis_rs_async_transaction_keeps_its_watch_in_the_closures_clone() {
    let Rig { server, client, .. } = &Rig::with(in_session).await;
    let rivals = std::sync::atomic::AtomicBool::new(true);
    let body = |mut connection: Client, mut pipeline: redis::Pipeline| {
        let rivals = &rivals;
        async move {
            let old: Option<i64> = connection.get("n").await?;
            assert!(connection.once("id").incr::<_, _, i64>("n", 1).await.is_err());
            if rivals.swap(false, std::sync::atomic::Ordering::Relaxed) {
                server.run("INCRBY n 10");
            }
            pipeline.set("n", old.unwrap_or(0) + 1).query_async::<Option<()>>(&mut connection).await
        }
    };
    redis::aio::transaction_async(client.clone(), &["n"], body).await.unwrap();
    assert_eq!(server.number("n"), 11);
}
