//! Replies that are easy to misread, and batches that are stopped.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use testkit::{Server, cmd, pipe};
use verdis::drill::Fault;
use verdis::{Batch, Cause, Client};

use crate::support::{Rig, letters, until};

/// A proxy that passes everything on, and answers with `error` in place of the reply `:1`.
fn proxy_that_gives_up(server: &Server, error: &'static str) -> String {
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.port());
    let url = format!("redis://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut client = listener.accept().unwrap().0;
        let mut upstream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let (mut from, mut to) = (client.try_clone().unwrap(), upstream.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
        let mut buffer = [0; 4096];
        while let Ok(len @ 1..) = upstream.read(&mut buffer) {
            // Only at the start of a line is it a reply, and not one of INFO's values.
            let text = format!("\n{}", String::from_utf8_lossy(&buffer[..len]));
            let text = text.replace("*1\r\n:1\r\n", error);
            _ = client.write_all(&text.replace("\n:1\r\n", &format!("\n{error}")).as_bytes()[1..]);
        }
    });
    url
}

#[tokio::test]
async fn a_proxys_own_error_does_not_rule_effects_out() {
    for error in ["-upstream failure\r\n", "-ERR Connection timed out\r\n", "-UNKNOWN in doubt\r\n"]
    {
        let server = Server::start();
        let client = Client::connect(proxy_that_gives_up(&server, error)).await.unwrap();
        let mut batch = Batch::from(pipe(&["INCR a", "LPUSH a x"]));
        batch.push_group(cmd("INCR b"));
        assert_eq!(letters(&client.run(batch).await), "UFU");
        assert_eq!(["a", "b"].map(|key| server.number(key)), [1, 1]);
    }
}

#[tokio::test]
async fn a_command_that_the_server_would_answer_twice_is_refused() {
    let Rig { server, client, .. } = &Rig::start().await;
    for option in ["IFDEQ", "ifdne"] {
        let report = client.run(pipe(&[&format!("SET k v {option} abc GET"), "INCR n"])).await;
        assert_eq!(
            (letters(&report).as_str(), report.get(0).unwrap().cause()),
            ("NN", Some(Cause::Invalid))
        );
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[tokio::test]
async fn conditional_writes_of_newer_servers_can_say_no() {
    let Rig { server, client, .. } = &Rig::start().await;
    for line in
        ["HSET h f 1", "XADD s 1-1 a b", "XGROUP CREATE s g 0", "XREADGROUP GROUP g c STREAMS s >"]
    {
        server.run(line);
    }
    for (line, has_effects) in [
        ("HPERSIST h FIELDS 1 none", false),
        ("HEXPIRE h 100 FIELDS 2 f none", true),
        ("HEXPIRE h 100 FIELDS 1 none", false),
        ("XDELEX s ACKED IDS 1 1-1", false),
        ("VSETATTR none e {}", false),
        ("MIGRATE 127.0.0.1 1 none 0 1", false),
    ] {
        let report = client.run(cmd(line)).await;
        let op = report.get(0).unwrap();
        match op.failure() {
            Some(failure) => assert!(failure.message().contains("unknown command"), "{line}"),
            None => assert_eq!(
                (letters(&report).as_str(), op.effects_possible()),
                ("M", has_effects),
                "{line}"
            ),
        }
    }
}

#[tokio::test]
async fn a_stopped_batch_still_gives_its_report() {
    let rig = Rig::with(|builder| builder.window(2)).await;
    assert_eq!(letters(&rig.client.run(cmd("INCR n")).stop_on(async {}).await), "N");
    assert_eq!(letters(&rig.client.run(cmd("INCR n")).stop_on(std::future::pending()).await), "C");
    rig.drill.inject(Fault::stall("INCR").after(1));
    let stalled = until("it has stalled", || rig.server.number("n") == 4);
    let report = rig.client.run(pipe(&["INCR n"; 5])).stop_on(stalled).await;
    assert_eq!((letters(&report).as_str(), rig.server.number("n")), ("CUUNN", 4));

    let blocked = until("it blocks", || rig.server.info("blocked_clients") == "1");
    assert_eq!(letters(&rig.direct.run(cmd("BLPOP q 0")).stop_on(blocked).await), "U");
    until("its connection is closed", || rig.server.info("blocked_clients") == "0").await;
}
