//! Jobs whose server loses writes, evicts cursors, or is another one by now.

use testkit::{Cluster, Endpoint, Server, cmd, wait_until};

use super::records::{TABLE, WAYS, table};
use super::{AT_MOST_ONCE, deny_scripts, evict_cursors, list, pushes};
use crate::support::{Desk, direct, lines};

fn key_on(cluster: &Cluster, node: usize) -> String {
    (0..).map(|n| format!("list:{n}")).find(|key| cluster.first_owner(key) == node).unwrap()
}

#[test]
fn a_finished_job_finds_what_an_older_snapshot_lacks() {
    let (mut server, desk) = direct();
    desk.write("f", pushes(3) + "GET\nRPUSH list 3\nRPUSH list 4");
    desk.run("run f --job j --once --window 1 --max-errors 1", 4);
    server.run("SAVE");
    desk.run("run f --job j --once", 1);
    server.kill();
    desk.run("run f --job j --once", 1).says("already finished").says("could not check");
    server.restart();
    desk.run("run f --job j --once --report r", 3);
    assert_eq!(desk.letters("r"), "CCCFUU");
    assert_eq!(desk.rows("r")[4]["cause"], "rolled_back");
    desk.run("run f --job j --once --unknown resend --report r", 1);
    assert_eq!((desk.letters("r").as_str(), list(&server)), ("CCCFCC", vec![0, 1, 2, 3, 4]));

    // What the user has skipped stays unknown and unsent, also from another disk.
    server.restart();
    desk.run("run f --job j --once --unknown skip", 1);
    desk.run("run f --job j --once --report r --state new.db", 1);
    assert_eq!((desk.letters("r").as_str(), list(&server)), ("CCCFUU", vec![0, 1, 2]));
}

#[test]
fn a_loss_in_slots_that_no_later_line_touches_is_found_at_the_end() {
    let mut cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    let [busy, lost, evicted] = [0, 1, 2].map(|node| key_on(&cluster, node));
    let head = format!("RPUSH {lost} 1\nRPUSH {evicted} 1\nRPUSH {lost} 2\n");
    desk.write("f", head + &lines(100_000, |_| format!("INCR {busy}")));
    let running = desk.spawn("run f --job j --once --rate 50000");
    wait_until("it is under way", || cluster.nodes[0].number(&busy) > 10_000);
    running.signal("STOP");
    cluster.nodes[1].restart();
    evict_cursors(&cluster.nodes[2]);
    running.signal("CONT");
    assert_eq!(running.wait(), Some(3), "{}", desk.read("stderr"));
    let said = desk.read("stderr");
    // The eviction on one node does not explain a missing cursor on the other.
    assert!(
        ["f:1,3: unknown", "has restarted", "has evicted 1 key"]
            .iter()
            .all(|words| said.contains(words)),
        "{said}"
    );
    desk.run("run f --job j --once --unknown resend", 0);
    assert_eq!(
        [lost, evicted].map(|key| cluster.query::<Vec<i64>>(&format!("LRANGE {key} 0 -1"))),
        [vec![1, 2], vec![1]]
    );
    assert_eq!(cluster.nodes[0].number(&busy), 100_000);
}

#[test]
fn without_a_journal_an_evicted_cursor_makes_its_lines_unknown() {
    // Node 0 holds the job's ticket too.
    for node in [1, 0] {
        let cluster = Cluster::start();
        let desk = Desk::new(cluster.url());
        let keys = [key_on(&cluster, node), key_on(&cluster, 2)];
        desk.write("f", format!("INCR {0}\nINCR {1}\nLPOP {1}\nINCR {1}", keys[0], keys[1]));
        desk.run("run f --job j --window 1 --max-errors 1", 4);
        evict_cursors(&cluster.nodes[node]);
        desk.run("run f --job j --state new.db", 3);
        desk.run("run f --job j --state new.db --unknown skip --report r", 1);
        assert!(desk.letters("r").starts_with("UCF"));
        assert_eq!(cluster.query::<i64>(&format!("GET {}", keys[0])), 1);
    }
}

#[test]
fn a_job_whose_keys_moved_to_a_cluster_is_refused_with_the_way_on() {
    let ((server, desk), cluster) = (direct(), Cluster::start());
    desk.write("f", "INCR n\nGET\n\nINCR n");
    desk.run("run f --job j --once --window 1 --max-errors 1", 4);
    for key in server.query::<Vec<String>>("KEYS *") {
        let dump: Vec<u8> = server.query(&format!("DUMP {key}"));
        let owner = &cluster.nodes[cluster.first_owner(&key)];
        owner.try_query::<()>(cmd("RESTORE").arg(&key).arg(0).arg(dump)).unwrap();
    }
    let there = format!("run f -u {}", cluster.url());
    desk.run(&format!("{there} --job j --once --state new.db"), 2).says("--lines 4-");
    desk.run(&format!("{there} --lines 4-"), 0);
    assert_eq!(cluster.query::<i64>("GET n"), 2);
}

/// Runs a file of one row in each way, and calls `strike` before each of the run's last requests for its
/// record in turn. A run without the journal must then exit 0 only if `judge` has the row once.
fn strike_at_the_finish(old: &Server, judge: &Server, strike: impl Fn(&Endpoint)) {
    let (endpoint, at_most_once) = (Endpoint::before(old), format!("--job j {AT_MOST_ONCE}"));
    [old, judge].into_iter().for_each(deny_scripts);
    judge.run("SELECT 1");
    for way in WAYS.into_iter().chain([at_most_once.as_str()]) {
        for passed in 0.. {
            [old, judge].iter().for_each(|server| server.run("FLUSHALL"));
            endpoint.move_to(old);
            let (desk, line) = (Desk::new(endpoint.url()), format!("{TABLE} {way} -n 1"));
            desk.write("f.csv", table(&["a"]));
            endpoint.hold("\r\nINCRBY\r\n", 0);
            let mut run = desk.spawn(&line);
            wait_until("the row is on its way", || endpoint.is_holding());
            endpoint.hold("verdis:applied:", passed);
            wait_until("it is held or has ended", || endpoint.is_holding() || run.has_ended());
            if !endpoint.is_holding() {
                assert!(passed > 6, "{way}: {}", desk.read("stderr"));
                break;
            }
            strike(&endpoint);
            endpoint.release();
            run.wait();
            let mut said = desk.read("stderr");
            let again = desk.try_run(&format!("{line} --state new.db"));
            said += &again.stderr;
            let is_true = match (again.code, judge.number("a")) {
                (Some(0), 1) | (Some(3), 0) => true,
                (Some(3), 1) => !said.contains(" safe "),
                _ => false,
            };
            assert!(is_true, "{way} {passed}: {said}");
        }
    }
}

#[test]
fn a_failover_while_the_finish_is_recorded_leaves_no_record_without_its_rows() {
    let (old, new) = (Server::start(), Server::start());
    strike_at_the_finish(&old, &new, |endpoint| {
        endpoint.move_to(&new);
        old.run("CLIENT KILL TYPE normal");
    });
}

#[test]
fn a_flush_while_the_finish_is_recorded_leaves_no_record_without_its_rows() {
    let server = Server::start();
    for flush in ["FLUSHALL", "FLUSHDB"] {
        strike_at_the_finish(&server, &server, |_| server.run(flush));
    }
}

#[test]
fn a_flush_of_database_0_while_the_finish_is_recorded_invites_no_resend() {
    let server = Server::start();
    strike_at_the_finish(&server, &server, |_| {
        cmd("FLUSHDB").exec(&mut server.connect().unwrap()).unwrap();
    });
}

/// Runs a file of one row, and fails over to `new` before the job's next request after `passed` others.
/// Returns its exit code, or `None` if it had no such request.
fn fail_over_after_the_row(
    (endpoint, desk): (&Endpoint, &Desk),
    line: &str,
    passed: u32,
    [old, new]: [&Server; 2],
) -> Option<i32> {
    endpoint.hold("\r\nINCRBY\r\n", 0);
    let mut run = desk.spawn(line);
    wait_until("the row is on its way", || endpoint.is_holding());
    endpoint.hold("verdis:", passed + 1);
    wait_until("it is held or has ended", || endpoint.is_holding() || run.has_ended());
    if !endpoint.is_holding() {
        endpoint.release();
        return None;
    }
    endpoint.move_to(new);
    old.run("CLIENT KILL TYPE normal");
    endpoint.release();
    run.wait()
}

#[test]
fn a_job_that_meets_a_new_master_and_cannot_check_its_rows_leaves_them_unknown() {
    let (old, new) = (Server::start(), Server::start());
    let endpoint = Endpoint::before(&old);
    let ways = ["", "--id '{{ref}}'", "--retry-failed"];
    // The job cannot read its cursors or receipts there, and perhaps cannot write its record either.
    for (way, keys) in ways.iter().flat_map(|way| [(way, "verdis:applied:*"), (way, "none")]) {
        for passed in 0.. {
            [&old, &new].iter().for_each(|server| server.run("FLUSHALL"));
            new.run(&format!("ACL SETUSER default resetkeys ~{keys}"));
            endpoint.move_to(&old);
            let desk = Desk::new(endpoint.url());
            desk.write("f.csv", table(&["a"]));
            if *way == "--retry-failed" {
                old.run("SET a text");
                desk.run(&format!("{TABLE} --job j"), 1);
                old.run("DEL a");
            }
            let line = format!("{TABLE} --job j --report r {way}");
            let Some(code) =
                fail_over_after_the_row((&endpoint, &desk), &line, passed, [&old, &new])
            else {
                assert!(passed > 2, "{way}");
                break;
            };
            // Once the finish is recorded, it only stores the sample of its ids.
            if code == 0 && new.query::<bool>("EXISTS verdis:applied:ids") {
                let records = old.query::<Vec<String>>("KEYS verdis:applied:*-0");
                let record = |key| old.query::<String>(&format!("HGET {key} record"));
                assert!(records.iter().all(|key| !record(key).contains(r#""finished":null"#)));
                continue;
            }
            let case = format!("{way} {keys} {passed}: {}", desk.read("stderr"));
            assert_eq!((code, desk.letters("r").as_str()), (3, "U"), "{case}");
            assert_ne!(desk.try_run(&line).code, Some(0), "{case}");
            new.run("ACL SETUSER default ~*");
            let again = desk.try_run(&line);
            let is_true = matches!((again.code, new.number("a")), (Some(0), 1) | (Some(3), 0));
            assert!(is_true, "{case}{}", again.stderr);
        }
    }
}

/// Evicts the cursors and the receipts.
fn evict_proof(server: &Server) {
    server.run("CONFIG SET maxmemory-policy volatile-lru");
    server.run("CONFIG SET maxmemory 1");
    let is_done = || server.query::<String>("INFO keyspace").contains("expires=0");
    wait_until("they are evicted", is_done);
    server.run("CONFIG SET maxmemory 0");
    server.run("CONFIG SET maxmemory-policy noeviction");
}

#[test]
fn rows_that_could_not_be_checked_stay_unknown_once_their_proof_is_gone() {
    let (old, new) = (Server::start(), Server::start());
    new.run("ACL SETUSER default resetkeys");
    let endpoint = Endpoint::before(&old);
    for way in ["", "--id '{{ref}}'"] {
        for (choice, count) in [("skip", 1), ("resend", 2)] {
            old.run("FLUSHALL");
            let (desk, line) = (Desk::new(endpoint.url()), format!("{TABLE} --job j {way}"));
            desk.write("f.csv", table(&["a"]));
            let code = fail_over_after_the_row((&endpoint, &desk), &line, 0, [&old, &new]);
            assert_eq!(code, Some(3));
            endpoint.move_to(&old);
            evict_proof(&old);
            // Neither a retry nor a new status of the job ends the doubt.
            for flags in ["", "--retry-failed", ""] {
                desk.run(&format!("{line} {flags}"), 3).says("may have lost").says("twice");
            }
            desk.run(&format!("{line} --unknown {choice}"), 0);
            assert_eq!(old.number("a"), count, "{way} {choice}");
        }
    }
}

#[test]
fn rows_that_could_not_be_checked_hold_up_a_correction_until_the_server_confirms_them() {
    let (old, new) = (Server::start(), Server::start());
    new.run("ACL SETUSER default resetkeys");
    old.run("SET bad text");
    let endpoint = Endpoint::before(&old);
    let (desk, line) = (Desk::new(endpoint.url()), format!("{TABLE} --job j"));
    desk.write("f.csv", table(&["bad", "a"]));
    assert_eq!(fail_over_after_the_row((&endpoint, &desk), &line, 0, [&old, &new]), Some(3));
    endpoint.move_to(&old);
    let retry = |code| {
        desk.write("f.csv", table(&["b", "a"]));
        desk.run(&format!("{line} --retry-failed"), code)
    };
    retry(2).says("with the file as it was");
    desk.write("f.csv", table(&["bad", "a"]));
    desk.run(&line, 1);
    retry(0);
    assert_eq!([old.number("a"), old.number("b")], [1, 1]);
}

#[test]
fn a_finish_that_another_machine_has_recorded_confirms_rows_that_could_not_be_checked() {
    let (old, new) = (Server::start(), Server::start());
    new.run("ACL SETUSER default resetkeys");
    let endpoint = Endpoint::before(&old);
    let (desk, line) = (Desk::new(endpoint.url()), format!("{TABLE} --job j"));
    desk.write("f.csv", table(&["a"]));
    assert_eq!(fail_over_after_the_row((&endpoint, &desk), &line, 0, [&old, &new]), Some(3));
    endpoint.move_to(&old);
    desk.run(&format!("{line} --state other.db"), 0);
    evict_proof(&old);
    desk.run(&line, 0);
    assert_eq!(old.number("a"), 1);
}
