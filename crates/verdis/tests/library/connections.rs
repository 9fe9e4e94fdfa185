//! Reaching a server, and staying connected.

mod logins;
mod never;
mod replaced;
mod sharded;

use std::time::Duration;

use testkit::{Certificates, Server, cmd, free_port, pipe};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use verdis::{Cause, Client, Durability, Sentinel};

use crate::support::{letters, once, until};

#[tokio::test]
async fn a_closed_port_gives_not_run_for_all() {
    let url = format!("redis://127.0.0.1:{}", free_port());
    assert_eq!(Client::connect(url.as_str()).await.unwrap_err().cause(), Cause::Unreachable);
    let report = Client::builder(url).build().unwrap().run(pipe(&["INCR n"; 10])).await;
    assert_eq!(letters(&report), "N".repeat(10));
    assert!(report.iter().all(|op| op.cause() == Some(Cause::Unreachable) && op.attempts() == 0));
}

#[tokio::test]
async fn unix_sockets_logins_and_databases_work() {
    let server = Server::with(&["unixsocket {dir}/s.sock", "user app on >p@ss ~* +@all"]);
    let socket = format!("unix://{}/s.sock?db=2", server.folder().display());
    assert_eq!(
        Client::connect(socket).await.unwrap().run(cmd("INCR n")).await.decode::<i64>().unwrap(),
        1
    );
    let url = format!("redis://app:p%40ss@127.0.0.1:{}/2?protocol=resp3", server.port());
    assert_eq!(
        Client::connect(url).await.unwrap().run(cmd("INCR n")).await.decode::<i64>().unwrap(),
        2
    );

    let wrong = Client::builder(server.url())
        .username("app")
        .password("hunter2")
        .database(2)
        .connect()
        .await
        .unwrap_err();
    assert_eq!(wrong.cause(), Cause::Credentials);
    assert!(!format!("{wrong:?}").contains("hunter2"));
    server.run("CONFIG SET requirepass x");
    assert_eq!(Client::connect(server.url()).await.unwrap_err().cause(), Cause::Credentials);
    assert!(
        !Client::connect("redis://:hunter2@[bad")
            .await
            .unwrap_err()
            .to_string()
            .contains("hunter2")
    );
}

#[tokio::test]
async fn tls_checks_both_certificates() {
    let certificates = Certificates::generate();
    let server = Server::with(&[&certificates.server_config()]);
    let trusting = |pem| Client::builder(server.tls_url()).ca_certificate(pem);
    let identify = |builder: verdis::ClientBuilder| {
        builder.client_certificate(certificates.pem("cert"), certificates.pem("key"))
    };
    let client = identify(trusting(certificates.pem("ca"))).connect().await.unwrap();
    assert!(client.run(pipe(&["INCR n"; 20_000])).await.to_result().is_ok());
    server.run("CLIENT KILL TYPE normal");
    assert_eq!(client.run(cmd("INCR n")).await.decode::<i64>().unwrap(), 20_001);

    assert!(trusting(certificates.pem("ca")).connect().await.is_err());
    let stranger = identify(trusting(Certificates::generate().pem("ca"))).connect().await;
    assert_eq!(stranger.unwrap_err().cause(), Cause::Credentials);
}

#[tokio::test]
async fn an_idle_connection_that_the_server_closed_is_replaced() {
    let mut server = Server::start();
    let client = Client::connect(server.url()).await.unwrap();
    let mut stream = client.stream();
    // These calls block the runtime, so it has not seen the close when the batch is written.
    let close_when_idle = || {
        // A socket that spoke in the last microseconds does not count as idle.
        std::thread::sleep(std::time::Duration::from_millis(1));
        server.run("CLIENT KILL TYPE normal");
    };
    for round in 1..=20 {
        close_when_idle();
        let report = client.run(cmd("INCR n")).await;
        assert_eq!(
            (report.decode::<i64>().unwrap(), report.get(0).unwrap().attempts()),
            (round, 1)
        );
        close_when_idle();
        assert!(stream.send(cmd("PING")).await.is_none());
        assert_eq!(letters(&stream.next().await.unwrap()), "C");
    }
    server.kill();
    assert_eq!(letters(&client.run(cmd("INCR n")).await), "N");
    server.restart();
    assert_eq!(letters(&client.run(cmd("INCR n")).await), "C");
}

/// A server that greets properly, and answers the next request with `bytes`.
async fn misbehaving(bytes: &'static [u8]) -> Client {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        for reply in [b"*0\r\n", bytes, b""] {
            _ = socket.read(&mut [0; 4096]).await;
            _ = socket.write_all(reply).await;
        }
    });
    Client::builder(url).max_reply_bytes(1000).wait_replicas(0).connect().await.unwrap()
}

#[tokio::test]
async fn a_bad_frame_closes_the_connection_and_leaves_the_rest_unknown() {
    for bytes in [&b":1\r\n?\r\n:3\r\n"[..], b":1\r\n$2000\r\n", b":1\r\n:two\r\n:3\r\n"] {
        let report = misbehaving(bytes).await.run(pipe(&["INCR n"; 3])).await;
        assert_eq!(
            (letters(&report).as_str(), report.get(2).unwrap().cause()),
            ("CUU", Some(Cause::Protocol))
        );
    }
}

#[tokio::test]
async fn a_reply_too_many_leaves_all_unknown_and_shifts_no_verdict() {
    for bytes in [&b"-ERR twice\r\n$-1\r\n:1\r\n+OK\r\n"[..], b":1\r\n:2\r\n:3\r\n$5\r\nab"] {
        let report = misbehaving(bytes).await.run(pipe(&["INCR n"; 3])).await;
        assert_eq!(letters(&report), "UUU");
        assert!(report.iter().all(|op| op.cause() == Some(Cause::Protocol)));
    }
}

#[tokio::test]
async fn replies_before_a_write_error_are_kept() {
    let server = Server::with(&["proto-max-bulk-len 1mb"]);
    let client = Client::builder(server.url()).window_bytes(1 << 30).connect().await.unwrap();
    let mut pipeline = pipe(&["INCR n", "INCR n"]);
    let report = client.run(pipeline.set("big", vec![0_u8; 64 << 20]).incr("n", 1)).await;
    assert_eq!((letters(&report).as_str(), server.number("n")), ("CCNN", 2));
}

/// Valkey 9 reads no further if a wait ends while it holds half a request.
#[tokio::test]
async fn requests_behind_a_wait_are_answered() {
    let server = Server::start();
    let client = Client::builder(server.url()).window(4).connect().await.unwrap();
    let large = format!("RPUSH list {}", "x".repeat(40_000));
    let mut batch = verdis::Batch::from(pipe(&["INCR n", "INCR n", &large]));
    batch.durability(Durability::replicas(1).timeout(Duration::from_millis(50)));
    assert_eq!(letters(&client.run(batch).await), "CCC");
    assert!(letters(&client.run(pipe(&["BLPOP none 0.05", &large])).await).ends_with('C'));
    assert_eq!(server.query::<usize>("LLEN list"), 2);
}

#[tokio::test]
async fn durability_is_reported_apart_from_the_verdict() {
    let master = Server::with(&["appendonly yes", "appendfsync always"]);
    let replica = master.replica(&[]);
    let client = Client::connect(master.url()).await.unwrap();
    let durable = async |mut batch: verdis::Batch, durability| {
        let report = client.run(&*batch.durability(durability)).await;
        (letters(&report), report.get(0).unwrap().is_durable())
    };
    let (patient, brief) = (
        Durability::replicas(1).timeout(Duration::from_secs(30)),
        Durability::replicas(1).timeout(Duration::from_millis(100)),
    );
    assert_eq!(durable(cmd("INCR n").into(), patient).await, ("C".into(), Some(true)));
    assert_eq!(replica.number("n"), 1);
    let synced = durable(
        cmd("INCR m").into(),
        Durability::replicas(0).fsync(true).timeout(Duration::from_secs(30)),
    )
    .await;
    assert_eq!(
        synced,
        if master.is_at_least(7, 2) { ("C".into(), Some(true)) } else { ("N".into(), None) }
    );

    replica.signal("STOP");
    assert_eq!(durable(once("a", "INCR n"), brief).await, ("C".into(), Some(false)));
    // A fresh connection's WAIT says 1 unless the duplicate writes something.
    master.run("CLIENT KILL TYPE normal");
    assert_eq!(durable(once("a", "INCR n"), brief).await, ("C".into(), Some(false)));
    let outcome = client
        .transaction(["n"])
        .durability(brief)
        .run(async |tx| Ok(tx.queue(cmd("INCR n"))))
        .await;
    assert!(
        matches!(outcome, verdis::Outcome::Committed { report, .. } if report.get(0).unwrap().is_durable() == Some(false))
    );
}

#[tokio::test]
async fn sentinel_finds_the_master_with_its_own_credentials_and_follows_a_switch() {
    let master = Server::with(&["user app on >data ~* +@all"]);
    let replica = master.replica(&["user app on >data ~* +@all"]);
    let monitor = |server: &Server| format!("sentinel monitor main 127.0.0.1 {} 1", server.port());
    let watcher = Server::with(&[&monitor(&master), "user watcher on >watch +@all"]);
    let dead = format!("redis://127.0.0.1:{}", free_port());
    let connect = |name, password: &str| {
        let sentinel = Sentinel::new(name)
            .address(dead.as_str())
            .address(format!("redis://watcher:{password}@127.0.0.1:{}", watcher.port()));
        Client::builder("redis://app:data@unused/1").sentinel(sentinel).connect()
    };
    assert_eq!(connect("other", "watch").await.unwrap_err().cause(), Cause::Invalid);
    assert_eq!(connect("main", "wrong").await.unwrap_err().cause(), Cause::Credentials);
    assert_eq!(Client::connect(watcher.url()).await.unwrap_err().cause(), Cause::Invalid);
    let client = connect("main", "watch").await.unwrap();
    assert_eq!(client.run(cmd("INCR n")).await.decode::<i64>().unwrap(), 1);
    until("the replica has it", || replica.info("db1").starts_with("keys=1")).await;

    // The old master keeps its connections, and answers READONLY.
    watcher.run("SENTINEL REMOVE main");
    replica.run("REPLICAOF NO ONE");
    master.run(&format!("REPLICAOF 127.0.0.1 {}", replica.port()));
    watcher.run(&monitor(&replica));
    assert_eq!(
        client.run(pipe(&["INCR n", "INCR n"])).await.decode::<(i64, i64)>().unwrap(),
        (2, 3)
    );
}
