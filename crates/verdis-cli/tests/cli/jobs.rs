//! Resumable jobs, `--once`, and receipts.

mod at_most_once;
mod damaged_state;
mod lost_on_the_server;
mod names;
mod old_formats;
mod questions;
mod records;
mod refusing_server;
mod retries;
mod unscriptable;
mod used_ids;

use serde_json::json;
use testkit::{Server, wait_until};
use verdis::drill::Fault;

use crate::support::{Rig, direct, lines};

fn pushes(count: usize) -> String {
    lines(count, |index| format!("RPUSH list {index}"))
}

fn list(server: &Server) -> Vec<usize> {
    server.query("LRANGE list 0 -1")
}

/// For a job on a server that has had [`deny_scripts`].
const AT_MOST_ONCE: &str = "--allow-at-most-once --user plain -a pw";

fn deny_scripts(server: &Server) {
    server.run("ACL SETUSER plain on >pw ~* +@all -@scripting");
}

fn cursors(server: &Server) -> Vec<String> {
    server.query("KEYS verdis:sequence:*")
}

fn evict_cursors(node: &Server) {
    node.run("CONFIG SET maxmemory-policy volatile-lru");
    node.run("CONFIG SET maxmemory 1");
    wait_until("the cursors are evicted", || cursors(node).is_empty());
    node.run("CONFIG SET maxmemory 0");
}

#[test]
fn a_changed_file_or_target_is_refused_and_a_restart_is_not() {
    let (mut server, desk) = direct();
    desk.write("f", "INCR n\nLPUSH n x\nINCR n");
    desk.run("run f --job j --window 1 --max-errors 1", 4);
    desk.run(&format!("run f --job j -u {}", Server::start().url()), 2).says("another target");
    desk.run("run f --job j -n 1", 2).says("another target");
    desk.run("run f --job j --receipt-prefix other:", 2).says("--receipt-prefix verdis:");
    desk.write("edited", "INCR n\nLPUSH n x\nINCR m");
    desk.run("run edited --job j", 2).says("other commands");
    server.run("SAVE");
    server.restart();
    desk.run("run f --job j --summary s", 1).says("f:2: failed");
    server.kill();
    desk.run("run f --job j", 1).says("already finished");
    assert_eq!(desk.json("s")["confirmed"], 2);
    desk.run("jobs j --forget", 0);
    desk.run("jobs j", 2);
    desk.run("run edited --job j", 4);
}

#[test]
fn a_once_job_applies_exactly_once_through_cuts_and_kills() {
    let rig = Rig::start();
    let Rig { desk, server, drill, .. } = &rig;
    let is_wrong = |index: usize| index.is_multiple_of(9973);
    let line = |index| match index {
        _ if is_wrong(index) => "INCR text".to_owned(),
        _ if index % 2 == 0 => format!("INCR k{index}"),
        _ => format!("RPUSH list {index}"),
    };
    server.run("SADD text x");
    desk.write("f", lines(200_000, line));
    let mut random = fastrand::Rng::with_seed(5);
    let command = "run f --job j --once --report r";
    for kill in 1..=10 {
        drill.inject(Fault::lose_reply("RPUSH").after(random.u64(..1000)));
        drill.inject(Fault::cut_after_request_bytes(random.u64(200_000..300_000)).reset());
        let (_running, goal) = (desk.spawn(command), kill as usize * 6000 + random.usize(..2000));
        wait_until("it has come far enough", || {
            drill.fired() == kill * 2 && server.query::<usize>("LLEN list") > goal
        });
    }
    let ended = desk.run(command, 1);
    rig.settle(20);
    let expected: String =
        (0..200_000).map(|index| if is_wrong(index) { 'F' } else { 'C' }).collect();
    assert!(desk.letters("r") == expected);
    assert!(
        (0..200_000)
            .filter(|&index| is_wrong(index))
            .all(|index| ended.stderr.contains(&format!("f:{}: failed: WRONGTYPE", index + 1)))
    );
    assert!(list(server).into_iter().eq((1..200_000).step_by(2).filter(|&index| !is_wrong(index))));
    let counters: Vec<_> = (0..200_000)
        .step_by(2)
        .filter(|&index| !is_wrong(index))
        .map(|index| format!("k{index}"))
        .collect();
    assert!(
        server
            .query::<Vec<i64>>(&format!("MGET {}", counters.join(" ")))
            .iter()
            .all(|&count| count == 1)
    );
    let own = cursors(server);
    assert!(own.len() == 1 && server.query::<usize>(&format!("HLEN {}", own[0])) < 12);
}

#[test]
fn a_once_job_notices_that_the_server_is_behind_and_never_restarts_by_itself() {
    let (mut server, desk) = direct();
    let stop =
        |index| if index % 4 == 3 { "GET".to_owned() } else { format!("RPUSH list {index}") };
    desk.write("f", lines(11, stop));
    let partly = "run f --job j --once --window 1 --max-errors 1";
    desk.run(partly, 4);
    server.run("SAVE");
    desk.run(partly, 4);
    // The restart takes the server back to its snapshot, as a failover to a lagging replica would.
    server.restart();
    for _ in 0..2 {
        desk.run("run f --job j --once", 3).says("f:5-8: unknown: the server has lost these lines");
    }
    assert_eq!(list(&server), [0, 1, 2]);
    desk.run("run f --job j --once --unknown resend", 1);
    assert_eq!(list(&server), [0, 1, 2, 4, 5, 6, 8, 9, 10]);

    server.run("FLUSHALL");
    desk.run(&partly.replace("job j", "job k"), 4);
    server.run(&format!("DEL {}", cursors(&server)[0]));
    desk.run("run f --job k --once --report r", 3);
    assert_eq!(desk.unknown_lines("r"), [1, 2, 3, 4]);
    desk.run("run f --job k --once --unknown skip", 1);
    assert_eq!(list(&server), [0, 1, 2, 4, 5, 6, 8, 9, 10]);
}

#[test]
fn a_once_job_whose_cursor_expired_goes_on_from_its_journal() {
    let rig = Rig::start();
    let Rig { desk, server, .. } = &rig;
    let expire = || wait_until("the cursor expires", || cursors(server).is_empty());
    desk.write("f", "RPUSH list 0\nGET\nRPUSH list 1\nRPUSH list 2");
    let command = "run f --job j --once --window 1 --receipt-ttl 1s --retry-for 0";
    desk.run(&format!("{command} --max-errors 1"), 4);
    expire();
    rig.drill.inject(Fault::lose_reply("RPUSH"));
    desk.run(command, 3).says("going on from the journal");
    rig.settle(1);
    expire();
    desk.run(&format!("{command} --report r"), 3).says("expired");
    assert_eq!(desk.unknown_lines("r"), [3]);
    desk.run(&format!("{command} --unknown skip"), 1);
    assert_eq!(list(server), [0, 1, 2]);
}

#[test]
fn ids_apply_once_across_files_and_processes() {
    let (server, desk) = direct();
    let op = |id: &str, command: &str| {
        json!({"op": id, "command": command.split(' ').collect::<Vec<_>>()}).to_string() + "\n"
    };
    desk.write(
        "f",
        (0..3000)
            .map(|index| op(&index.to_string(), &format!("RPUSH list {index}")))
            .collect::<String>(),
    );
    let racers = [desk.spawn("run f --once --summary a"), desk.spawn("run f --once --summary b")];
    assert_eq!(racers.map(crate::support::Running::wait), [Some(0); 2]);
    assert_eq!(
        ["a", "b"]
            .map(|name| desk.json(name)["duplicates"].as_u64().unwrap_or(0))
            .iter()
            .sum::<u64>(),
        3000
    );
    assert_eq!(list(&server), (0..3000).collect::<Vec<_>>());

    let voided = desk.run("receipt late --void", 0).says("no receipt, and blocked until");
    assert_eq!(voided.rows()[0]["state"], "voided");
    let block = op("b", "MULTI") + &op("b1", "INCR n") + &op("b2", "EXEC");
    desk.write(
        "g",
        op("7", "RPUSH list 7")
            + &op("8", "RPUSH list other")
            + &op("late", "INCR n")
            + &op("s", "SELECT 1")
            + &block
            + &block,
    );
    desk.run("run g --once --report r --show-values", 1);
    let rows = desk.rows("r");
    assert_eq!(
        (desk.letters("r").as_str(), &rows[0]["duplicate"], &rows[0]["reply"]),
        ("CFNCCCCCCC", &json!(true), &json!(8))
    );
    assert_eq!(
        (&rows[8]["duplicate"], &rows[8]["reply"], server.number("n")),
        (&json!(true), &json!(1), 0)
    );
    assert_eq!(desk.run("receipt 7", 0).rows()[0]["replies"], json!([8]));
    assert_eq!(desk.run("receipt nothing", 0).rows()[0]["state"], "none");

    desk.write("h", "INCR n");
    desk.run("run h --once", 2).says("h:1: --once without --job needs JSON Lines");
    desk.write("h", op("new", "INCR n") + &op("flush", "FLUSHDB"));
    desk.run("run h --once", 2).says("h:2: FLUSHDB cannot run under a receipt");
}

#[test]
fn a_cursor_that_lapses_during_a_run_costs_no_verdict() {
    let cluster = testkit::Cluster::start();
    let desk = crate::support::Desk::new(cluster.url());
    desk.write("f", format!("INCR cold\n{}INCR cold", "INCR hot\n".repeat(28)));
    desk.run("run f --job j --once --receipt-ttl 2s --rate 10", 0)
        .says("going on from the journal");
    assert_eq!(["GET cold", "GET hot"].map(|line| cluster.query::<i64>(line)), [2, 28]);
}

#[test]
fn an_evicted_cursor_is_no_rollback() {
    let (server, desk) = direct();
    desk.write("f", "RPUSH list 0\nGET\nRPUSH list 1");
    desk.run("run f --job j --once --window 1 --max-errors 1", 4);
    server.run("CONFIG SET maxmemory-policy volatile-lru");
    server.run("CONFIG SET maxmemory 1");
    wait_until("the cursor is evicted", || cursors(&server).is_empty());
    server.run("CONFIG SET maxmemory 0");
    desk.run("run f --job j --once --report r", 1);
    assert_eq!((desk.letters("r").as_str(), list(&server)), ("CFC", vec![0, 1]));
}

#[test]
fn a_file_that_is_rewritten_during_the_run_sends_no_half_line() {
    for flags in ["", "--job j --once"] {
        let (server, desk) = direct();
        let file = lines(100_000, |index| format!("RPUSH list {}", 1_000_000 + index));
        desk.write("f", &file);
        let running = desk.spawn(&format!("run f --rate 10000 {flags}"));
        wait_until("it has begun", || server.query::<usize>("LLEN list") > 0);
        desk.write("f", format!("\n\n{file}"));
        assert!(matches!(running.wait(), Some(3 | 4)), "{}", desk.read("stderr"));
        let pushed = list(&server);
        assert!(
            pushed.len() < 100_000 && pushed.iter().zip(1_000_000..).all(|(&item, n)| item == n)
        );
    }
}

#[test]
fn a_block_has_one_line_and_one_id() {
    let (_server, desk) = direct();
    desk.write("f", "MULTI\nINCR n\nEXEC");
    desk.run("run f --lines 2", 2).says("names no command");

    let line = |id, name| json!({"op": id, "command": [name]}).to_string() + "\n";
    desk.write(
        "g",
        [("a", "MULTI"), ("a", "PING"), ("b", "PING"), ("a", "EXEC")]
            .map(|(id, name)| line(id, name))
            .concat(),
    );
    desk.run("run g --once", 2).says("the same op");
}
