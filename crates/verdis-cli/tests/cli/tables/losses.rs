//! Rows with ids that the server confirms, and then loses.

use testkit::{Cluster, Server, wait_until};

use super::{CREDIT, credits};
use crate::support::{Desk, direct};

const ROWS: usize = 400;

/// Runs the table, and restarts `server` on the way, from a snapshot that has all rows or only the first.
fn run_through_a_restart(
    desk: &Desk,
    server: &mut Server,
    flags: &str,
    loses: bool,
) -> Option<i32> {
    desk.write("f.csv", credits(0..ROWS));
    let running = desk.spawn(&format!("run f.csv {CREDIT} --once --rate 200 --summary s {flags}"));
    wait_until("it has begun", || server.calls("incrby") > 0);
    running.signal("STOP");
    server.run("SAVE");
    if loses {
        let saved = server.calls("incrby");
        running.signal("CONT");
        wait_until("more rows are confirmed", || server.calls("incrby") > saved + 40);
        running.signal("STOP");
    }
    server.restart();
    running.signal("CONT");
    running.wait()
}

/// The run must have named exactly the rows that are missing, and its advice must restore them.
fn restore(desk: &Desk, count: impl Fn(usize) -> Option<i64>) {
    let missing = (0..ROWS).filter(|&n| count(n).is_none()).count() as u64;
    assert!(missing > 0);
    assert_eq!(desk.counts("s", ["confirmed", "unknown"]), [ROWS as u64 - missing, missing]);
    assert!(desk.read("stderr").contains("the same command applies only the missing lines"));
    desk.run(&format!("run f.csv {CREDIT} --once"), 0);
    assert!((0..ROWS).all(|n| count(n) == Some(1)));
}

#[test]
fn rows_that_a_restart_takes_are_unknown_and_the_same_command_restores_them() {
    let (mut server, desk) = direct();
    assert_eq!(run_through_a_restart(&desk, &mut server, "", true), Some(3));
    restore(&desk, |n| server.query(&format!("GET u{n}")));
}

#[test]
fn rows_that_one_node_of_a_cluster_loses_are_found() {
    let mut cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    let code = run_through_a_restart(&desk, &mut cluster.nodes[1], "", true);
    assert_eq!(code, Some(3), "{}", desk.read("stderr"));
    restore(&desk, |n| cluster.query(&format!("GET u{n}")));
}

#[test]
fn a_restart_that_loses_nothing_is_no_alarm() {
    for flags in ["", "--job j"] {
        let mut server = Server::with(&["appendonly yes", "appendfsync always"]);
        let desk = Desk::new(server.url());
        assert_eq!(run_through_a_restart(&desk, &mut server, flags, false), Some(0));
        assert!(!desk.read("stderr").contains("warning"), "{}", desk.read("stderr"));
        assert!((0..ROWS).all(|n| server.number(&format!("u{n}")) == 1));
    }
}

#[test]
fn a_job_finds_a_retry_that_the_server_has_lost() {
    for ids in ["", "--id '{{ref}}'"] {
        let (mut server, desk) = direct();
        let line = format!("run f.csv --command 'INCRBY {{{{user}}}} 1' {ids} --once --job j");
        desk.write("f.csv", credits(0..2));
        server.run("SET u1 text");
        desk.run(&line, 1);
        desk.run(&format!("{line} --retry-failed"), 1);
        server.run("DEL u1");
        server.run("SAVE");
        desk.run(&format!("{line} --retry-failed"), 0);
        server.restart();
        desk.run(desk.run(&line, 3).says("f.csv:3: unknown").says("is safe").suggestion(), 0);
        assert_eq!((server.number("u0"), server.number("u1")), (1, 1));
    }
}

#[test]
fn a_resend_is_not_called_safe_where_the_receipts_may_have_been_evicted() {
    let mut server = Server::with(&["maxmemory 1gb", "maxmemory-policy volatile-lru"]);
    // Until the restart, so that the receipts get a TTL.
    server.run("CONFIG SET maxmemory-policy noeviction");
    let desk = Desk::new(server.url());
    desk.write("f.csv", credits(0..2));
    let line = format!("run f.csv {CREDIT} --once --job j");
    desk.run(&line, 0);
    server.restart();
    desk.run(&line, 3).says("may apply them twice");
}
