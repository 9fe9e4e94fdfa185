//! `verdis drill`, under a scripted client.

mod baseline;
mod losses;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use testkit::{Server, cmd, pipe, wait_until};
use verdis::redis::{Client, Value as Reply};

use crate::support::{Desk, Running, direct};

fn listen(desk: &Desk, flags: &str) -> (Running, String) {
    let running = desk.spawn(&format!("drill --summary s {flags}"));
    wait_until("it listens", || desk.read("stderr").ends_with('\n'));
    (running, desk.read("stderr").trim().strip_prefix("listening on ").unwrap().to_owned())
}

/// Sends each connection's pipelines until one breaks. Returns the exit code and the findings.
fn drill(fault: &str, connections: &[&[&[&str]]]) -> (Option<i32>, Vec<String>) {
    let (_server, desk) = direct();
    let (running, address) = listen(&desk, &format!("--fault {fault}"));
    for pipelines in connections {
        let mut connection =
            Client::open(format!("redis://{address}")).unwrap().get_connection().unwrap();
        _ = pipelines
            .iter()
            .try_for_each(|lines| pipe(lines).ignore_errors().exec(&mut connection));
    }
    running.signal("INT");
    let code = running.wait();
    assert!(!(desk.read("stdout") + &desk.read("stderr")).contains("secret"));
    let line = |finding: &Value| {
        ["kind", "command", "count", "certainty"]
            .map(|field| finding[field].to_string().replace('"', ""))
            .join(" ")
    };
    (code, desk.json("s")["findings"].as_array().unwrap().iter().map(line).collect())
}

#[test]
fn resends_are_found_with_their_certainty() {
    let writes: &[&str] = &["INCRBY a 1", "GET a", "INCRBY b 1", "SET c secret"];
    let both =
        (Some(1), vec!["resent INCRBY 2 likely".to_owned(), "resent SET 1 likely".to_owned()]);
    assert_eq!(drill("lose-reply:incr:1", &[&[writes], &[writes]]), both);
    assert_eq!(drill("delay:INCR:1h", &[&[writes], &[writes]]), both);
    assert_eq!(
        drill("cut-before:SET", &[&[writes], &[writes]]),
        (Some(1), vec!["resent INCRBY 2 likely".into()])
    );
    assert_eq!(drill("cut-before:INCR", &[&[writes], &[writes]]), (Some(0), vec![]));
    assert_eq!(drill("lose-reply:GET", &[&[&["GET a"]], &[&["GET a"]]]), (Some(0), vec![]));

    let tick: &[&str] = &["INCR n"];
    assert_eq!(
        drill("lose-reply:INCR:1", &[&[tick, tick], &[tick]]),
        (Some(0), vec!["resent INCR 1 inconclusive".into()])
    );
    let script: &[&str] = &["EVAL return(1) 0"];
    assert_eq!(
        drill("lose-reply:EVAL", &[&[script], &[script]]),
        (Some(0), vec!["resent EVAL 1 inconclusive".into()])
    );
    assert_eq!(drill("lose-reply:LPUSH", &[&[tick]]), (Some(2), vec![]));
}

#[test]
fn broken_transactions_are_found() {
    let (watch, commit): (&[&str], &[&str]) =
        (&["WATCH k", "GET k"], &["MULTI", "SET k 1", "EXEC"]);
    assert_eq!(
        drill("cut-before:MULTI", &[&[watch, commit], &[commit]]),
        (Some(1), vec!["lost_watch SET 1 likely".into()])
    );
    assert_eq!(drill("cut-before:MULTI", &[&[watch, commit], &[watch, commit]]), (Some(0), vec![]));
    let rerun: &[&str] = &["MULTI", "SET k 2", "EXEC"];
    assert_eq!(
        drill("lose-reply:EXEC", &[&[watch, commit], &[watch, rerun]]),
        (Some(1), vec!["resent SET 1 likely".into()])
    );
    let split = drill(
        "cut-before:SET",
        &[&[&["MULTI"], &["INCR a"], &["SET k 1"]], &[&["SET k 1"], &["INCR b"], &["EXEC"]]],
    );
    assert_eq!(
        split,
        (
            Some(1),
            vec![
                "split_transaction INCR 1 likely".into(),
                "split_transaction SET 1 likely".into(),
                "lost_write INCR 1 inconclusive".into()
            ]
        )
    );
}

#[test]
fn what_only_looks_like_a_retry_is_not_likely() {
    let (hit, order): (&[&str], &[&str]) = (&["INCR hits"], &["MULTI", "INCR hits", "EXEC"]);
    assert_eq!(
        drill("cut-before:EXEC", &[&[hit, order], &[hit, hit]]),
        (
            Some(0),
            vec![
                "resent INCR 1 inconclusive".into(),
                "split_transaction INCR 1 inconclusive".into(),
                "lost_write INCR 1 inconclusive".into()
            ]
        )
    );
    let elsewhere = drill("lose-reply:INCR", &[&[&["SELECT 1"], hit], &[&["SELECT 2"], hit]]);
    assert_eq!(elsewhere, (Some(0), vec![]));
}

#[test]
fn a_service_that_checks_its_own_ids_before_it_goes_on_is_not_accused() {
    let check: &[&str] = &["WATCH balance paid", "SISMEMBER paid 1"];
    let pay = |id| ["MULTI", "INCRBY balance 5", id, "EXEC"];
    let (first, second) = (pay("SADD paid 1"), pay("SADD paid 2"));
    let found =
        drill("lose-reply:EXEC", &[&[check, &first], &[check, &["UNWATCH"], check, &second]]);
    assert_eq!(
        found,
        (Some(0), vec!["resent INCRBY 1 inconclusive".into(), "resent SADD 1 inconclusive".into()])
    );
}

#[test]
fn a_busy_client_is_cut_and_a_rivals_watch_hides_nothing() {
    let (_server, desk) = direct();
    let (running, address) = listen(&desk, "--fault lose-reply:PUBLISH --fault cut-before:GET");
    let mut busy = TcpStream::connect(&address).unwrap();
    busy.write_all(b"PUBLISH news 1\r\n").unwrap();
    wait_until("it is cut", || busy.write_all(b"PING\r\n").is_err());

    let connect = || Client::open(format!("redis://{address}")).unwrap().get_connection().unwrap();
    let mut rival = connect();
    cmd("PUBLISH news 1").exec(&mut rival).unwrap();
    assert!(pipe(&["WATCH k", "GET k"]).exec(&mut connect()).is_err());
    cmd("WATCH k").exec(&mut rival).unwrap();
    pipe(&["MULTI", "SET k 1", "EXEC"]).exec(&mut connect()).unwrap();
    running.signal("INT");
    assert_eq!(running.wait(), Some(1));
    assert!(
        desk.read("stdout").contains("lost_watch: SET x 1 (likely)"),
        "{}",
        desk.read("stdout")
    );
}

#[test]
fn an_interrupted_program_is_no_pass() {
    let (_server, desk) = direct();
    desk.write("f", "INCR n");
    let running = desk.spawn(
        "drill --fault lose-reply:INCR -- sh -c '\"$VERDIS\" run f; echo ran; exec sleep 60'",
    );
    wait_until("the fault has fired", || desk.read("stdout").contains("ran"));
    running.signal("TERM");
    assert_eq!(running.wait(), Some(4));
}

#[test]
fn it_runs_a_program_and_clears_verdis() {
    let server = Server::with(&["user app on >p%w@ ~* +@all"]);
    let desk = Desk::new(format!("redis://app:p%25w%40@127.0.0.1:{}/2", server.port()));
    desk.write("f", "INCR a\nINCR b");
    for (flags, exit) in [("", 3), ("--job j --once", 0)] {
        desk.run(
            &format!(
                "drill --fault lose-reply:INCR --summary s -- sh -c '\"$VERDIS\" run f {flags}'"
            ),
            0,
        );
        assert_eq!(desk.json("s"), json!({"fired": 1, "findings": [], "program_exit": exit}));
    }
    server.run("SELECT 2");
    assert_eq!((server.calls("incr"), server.number("a"), server.number("b")), (4, 2, 2));
    desk.run("drill --fault stall:GET -- true", 2).says("never fired");
    desk.run("drill --fault explode:GET -- true", 2);
    let cluster = testkit::Cluster::start();
    desk.run(&format!("drill -u {} --fault stall:GET -- true", cluster.url()), 2).says("Cluster");
}

#[test]
fn inline_commands_resp3_and_pubsub_pass_untouched() {
    let (server, desk) = direct();
    let (_running, address) = listen(&desk, "--fault stall:NOTHING");
    let talk = |address: &str, hello: &str| {
        let mut socket = BufReader::new(TcpStream::connect(address).unwrap());
        write!(
            socket.get_mut(),
            "{hello}ECHO start\r\n\r\nSET k \"a b\"\nHGETALL none\r\nSUBSCRIBE a b\r\nPING\r\n"
        )
        .unwrap();
        wait_until("it has subscribed", || server.query::<i64>("PUBLISH b hello") == 1);
        write!(socket.get_mut(), "QUIT\r\n").unwrap();
        assert!(socket.by_ref().lines().any(|line| line.unwrap() == "start"));
        let mut rest = String::new();
        socket.read_to_string(&mut rest).unwrap();
        rest
    };
    for hello in ["", "HELLO 3\r\n"] {
        let through = talk(&address, hello);
        assert!(
            through.contains("hello")
                && through == talk(&format!("127.0.0.1:{}", server.port()), hello),
            "{through}"
        );
    }
    assert_eq!(
        server.try_query::<Reply>(&cmd("GET k")).unwrap(),
        Reply::BulkString(b"a b".to_vec())
    );
}
