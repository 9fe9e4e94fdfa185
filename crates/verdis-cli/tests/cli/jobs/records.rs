//! The server's lasting record of a file, once its cursors and receipts are gone.

use testkit::{Cluster, Server, cmd, wait_until};
use verdis::drill::Fault;

use crate::stored::restored;
use crate::support::{Desk, Rig, direct, lines};

pub(super) const TABLE: &str = "run f.csv --command 'INCRBY {{key}} 1'";
/// Each way to apply a table once.
pub(super) const WAYS: [&str; 3] = ["--job j", "--id '{{ref}}'", "--id '{{ref}}' --job j"];
pub(super) const BRIEF: &str = "--receipt-ttl 2s";
pub(super) const STOP: &str = "--window 1 --max-errors 1";

pub(super) fn table(keys: &[&str]) -> String {
    "ref,key\n".to_owned() + &lines(keys.len(), |n| format!("r{n},{}", keys[n]))
}

/// Waits until only the records are left of Verdis's keys.
pub(super) fn expire(server: &Server) {
    let mut connection = server.connect().unwrap();
    wait_until("the cursors and receipts expire", || {
        let keys: Vec<String> = cmd("KEYS verdis:*").query(&mut connection).unwrap();
        keys.iter().all(|key| key.starts_with("verdis:applied:"))
    });
}

/// The command in backticks that the program has named.
pub(super) fn named_command(said: &str) -> &str {
    said.rsplit_once("`verdis ").unwrap().1.split_once('`').unwrap().0
}

#[test]
fn a_finished_file_is_not_sent_again_until_it_is_forgotten() {
    let json = r#"{"op": "r0", "command": ["INCR", "a"]}"#;
    let lines = WAYS.map(|way| format!("{TABLE} {way}"));
    for line in lines.iter().map(String::as_str).chain(["run f.jsonl --once"]) {
        let (server, desk) = direct();
        desk.write("f.csv", table(&["a"]));
        desk.write("f.jsonl", json);
        desk.run(&format!("{line} {BRIEF}"), 0);
        expire(&server);
        desk.write("f.csv", "\u{feff}".to_owned() + &table(&["a"]).replace('\n', "\r\n"));
        let mut said = String::new();
        for state in ["state.db", "new.db"] {
            said = desk.run(&format!("{line} --state {state} --summary s --report r"), 0).stderr;
            assert!(desk.json("s")["applied_at"].is_string() && !said.contains("warning"));
            assert_eq!((desk.letters("r").as_str(), server.number("a")), ("C", 1));
        }
        desk.run(&format!("{} --state new.db", named_command(&said)), 0);
        assert_eq!(server.query::<Vec<String>>("KEYS verdis:*"), [""; 0]);
        desk.run(&format!("{line} --state new.db"), 0);
        assert_eq!(server.number("a"), 2);
    }
}

#[test]
fn a_file_with_ids_is_the_same_under_any_job_and_keeps_its_exit_code() {
    let (server, desk) = direct();
    server.run("SADD wrong x");
    desk.write("f.csv", table(&["a", "wrong"]));
    let line = format!("{TABLE} {}", WAYS[1]);
    desk.run(&format!("{line} --job j {BRIEF}"), 1);
    expire(&server);
    for job in ["", "--job k"] {
        desk.run(&format!("{line} {job} --summary s"), 1);
        assert_eq!(desk.counts("s", ["confirmed", "unmet", "failed"]), [1, 0, 1]);
    }
    assert_eq!(server.number("a"), 1);
}

#[test]
fn a_file_with_ids_that_has_grown_repeats_no_row() {
    let (server, desk) = direct();
    let line = format!("{TABLE} {} {BRIEF}", WAYS[1]);
    desk.write("f.csv", table(&["a", "b"]));
    desk.run(&line, 0);
    desk.run(&format!("{line} --lines 2"), 0);
    expire(&server);
    desk.write("f.csv", table(&["a", "b", "c"]));
    for flags in ["", "--job j", "--check"] {
        desk.run(&format!("{line} {flags}"), 2).says("use --lines 4");
    }
    desk.run(&format!("{line} --lines 4-"), 0);
    assert_eq!(["a", "b", "c"].map(|key| server.number(key)), [1; 3]);
}

#[test]
fn an_unfinished_file_does_not_start_from_the_top() {
    for way in WAYS {
        let (server, desk) = direct();
        server.run("SADD wrong x");
        desk.write("f.csv", table(&["a", "wrong", "b"]));
        desk.run(&format!("{TABLE} {way} {STOP} {BRIEF}"), 4);
        expire(&server);
        for _ in 0..2 {
            desk.run(&format!("{TABLE} {way} --state new.db"), 3)
                .says("f.csv:2-4: unknown: the file was started at 2");
        }
        assert_eq!(["a", "b"].map(|key| server.number(key)), [1, 0]);
        // Its own journal knows the way on, and so does the user.
        let (flags, code) = if way.contains("--job") { ("", 1) } else { ("--lines 4-", 0) };
        desk.run(&format!("{TABLE} {way} {flags}"), code);
        assert_eq!(["a", "b"].map(|key| server.number(key)), [1, 1]);
    }
}

#[test]
fn an_old_journal_does_not_repeat_what_another_machine_has_sent() {
    for way in [WAYS[0], WAYS[2]] {
        for (flags, there, here) in [("", 1, 1), (STOP, 4, 3)] {
            let (server, desk) = direct();
            server.run("SADD wrong x");
            desk.write("f.csv", table(&["a", "wrong", "b", "wrong", "c"]));
            let line = format!("{TABLE} {way} {BRIEF}");
            desk.run(&format!("{line} {STOP}"), 4);
            // The first failure counts for that machine too.
            desk.run(
                &format!("{line} {} --state other.db", flags.replace("errors 1", "errors 2")),
                there,
            );
            let held = || ["a", "b", "c"].map(|key| server.number(key));
            let before = held();
            expire(&server);
            desk.run(&line, here);
            assert_eq!((held(), &before[..2]), (before, &[1, 1][..]));
        }
    }
}

#[test]
fn a_restore_takes_the_record_with_the_data() {
    for way in WAYS {
        let (mut server, desk) = direct();
        desk.write("f.csv", table(&["a", "b"]));
        server.run("SAVE");
        desk.run(&format!("{TABLE} {way} {BRIEF}"), 0);
        expire(&server);
        server.restart();
        if way.contains("--job") {
            desk.run(&format!("{TABLE} {way} --report r"), 3);
            assert_eq!(desk.unknown_lines("r"), [2, 3]);
        }
        desk.run(&format!("{TABLE} {way} --state new.db"), 0);
        assert_eq!(["a", "b"].map(|key| server.number(key)), [1, 1]);
    }
}

#[test]
fn a_record_does_not_vouch_for_a_master_that_has_lost_its_rows() {
    for (way, lost) in WAYS.into_iter().zip(0..) {
        let mut cluster = Cluster::start();
        let desk = Desk::new(cluster.url());
        desk.write("f.csv", table(&["a", "b", "c"]));
        // A slow run must not meet the end of its own receipts.
        let line = format!("{TABLE} {way} --receipt-ttl 8s");
        desk.run(&line, 0);
        cluster.nodes.iter().for_each(expire);
        desk.run(&format!("{line} --state new.db"), 0).says("nothing was sent");
        cluster.nodes[lost].restart();
        let is_up = |node: &Server| node.query::<String>("CLUSTER INFO").contains("state:ok");
        wait_until("the node is back", || cluster.nodes.iter().all(is_up));
        desk.run(&format!("{line} --state new.db"), 3).says("has lost some of it");
        let held = ["a", "b", "c"].map(|key| cluster.query::<Option<i64>>(&format!("GET {key}")));
        assert_eq!(held.iter().flatten().sum::<i64>(), 2);
    }
}

#[test]
fn a_flush_of_database_0_repeats_nothing_in_another() {
    for way in WAYS {
        for (flags, code) in [("", 1), (STOP, 4)] {
            let (server, desk) = direct();
            let flush = || cmd("FLUSHDB").exec(&mut server.connect().unwrap()).unwrap();
            server.run("SELECT 1");
            server.run("SADD wrong x");
            desk.write("f.csv", table(&["a", "wrong", "b"]));
            let line = format!("{TABLE} {way} -n 1");
            desk.run(&format!("{line} {flags}"), code);
            flush();
            let ended = desk.try_run(&format!("{line} --state new.db"));
            assert!(
                ended.code == Some(1) || (code, ended.code) == (4, Some(3)),
                "{}",
                ended.stderr
            );
            if way.contains("--job") {
                for _ in 0..2 {
                    desk.run(&line, 1);
                    assert_eq!(server.number("b"), 1);
                }
            }
            assert_eq!(server.number("a"), 1);
        }
    }
}

#[test]
fn a_resend_is_not_called_safe_if_only_a_part_of_the_data_was_flushed() {
    let (server, desk) = direct();
    desk.write("f", "INCR n\nSELECT 1\nINCR n");
    desk.run("run f --job j", 0);
    server.run("FLUSHDB");
    for state in ["state.db", "new.db"] {
        desk.run(&format!("run f --job j --state {state}"), 3).says("may apply them twice");
    }
    server.run("SELECT 1");
    assert_eq!(server.number("n"), 1);
}

#[test]
fn a_copy_that_a_failover_takes_while_the_record_is_written_is_not_taken_for_a_flush() {
    let rig = Rig::start();
    rig.desk.write("f.csv", table(&["a"]));
    // The main record is written last: after a probe, the cursor, its own first form and the copy.
    rig.drill.inject(Fault::stall("EVAL").after(4));
    let run = rig.desk.spawn(&format!("{TABLE} --job j -n 1 --timeout 3s"));
    rig.server.run("SELECT 1");
    wait_until("the copy is written", || {
        rig.drill.fired() == 1 && rig.server.query::<i64>("DBSIZE") == 1
    });
    rig.server.run("FLUSHDB");
    assert_eq!((run.wait(), rig.server.number("a")), (Some(0), 1));
}

#[test]
fn a_job_that_has_found_its_data_gone_does_not_exit_0_without_its_server() {
    let (mut server, desk) = direct();
    server.run("SELECT 1");
    desk.write("f.csv", table(&["a"]));
    let line = format!("{TABLE} --job j -n 1 --retry-for 100ms");
    desk.run(&line, 0);
    server.run("FLUSHDB");
    desk.run(&line, 3);
    server.kill();
    for _ in 0..2 {
        desk.run(&line, 3).says("could not be checked now");
    }
}

#[test]
fn a_flush_of_the_data_is_not_taken_for_a_finished_file() {
    for way in WAYS {
        let (server, desk) = direct();
        server.run("SELECT 1");
        desk.write("f.csv", table(&["a"]));
        let line = format!("{TABLE} {way} -n 1");
        desk.run(&line, 0);
        server.run("FLUSHDB");
        for state in ["state.db", "new.db"] {
            desk.run(&format!("{line} --state {state}"), 3).says("database 1 has been emptied");
        }
        if way == WAYS[0] {
            desk.run("jobs j --forget", 0);
            desk.run(&line, 0);
        } else {
            desk.run(&format!("{line} --receipt-prefix again: --state new.db"), 0);
        }
        assert_eq!(server.number("a"), 1);
    }
}

#[test]
fn a_flush_of_the_data_during_the_run_is_not_exit_0() {
    for (way, database) in WAYS.into_iter().flat_map(|way| [(way, 0), (way, 1)]) {
        let (server, desk) = direct();
        server.run(&format!("SELECT {database}"));
        desk.write("f.csv", table(&["n"; 200]));
        let running = desk.spawn(&format!("{TABLE} {way} -n {database} --rate 100"));
        wait_until("it has begun", || server.number("n") > 20);
        running.signal("STOP");
        server.run("FLUSHDB");
        running.signal("CONT");
        assert_eq!(running.wait(), Some(3), "{way} {database}: {}", desk.read("stderr"));
    }
}

#[test]
fn a_record_that_cannot_be_read_or_written_stops_the_run() {
    for way in WAYS {
        let rig = Rig::start();
        let Rig { desk, server, .. } = &rig;
        desk.write("f.csv", table(&["a"]));
        let line = format!("{TABLE} {way} --retry-for 0");
        server.run("ACL SETUSER app on >pw ~a ~verdis:receipt* ~verdis:sequence* +@all");
        let ended = desk.try_run(&format!("{line} --user app -a pw")).says("cannot tell whether");
        assert!(matches!(ended.code, Some(2 | 4)));

        rig.drill.inject(Fault::lose_reply("HGET"));
        desk.run(&line, 4).says("cannot tell whether");
        rig.settle(1);

        server.run("ACL SETUSER app ~* -hset");
        desk.run(&format!("{line} --user app -a pw --summary s"), 4);
        assert_eq!(desk.counts("s", ["not_run"]), [1]);
        assert_eq!(server.number("a"), 0);
        desk.run(&line, 0);

        let key = server.query::<Vec<String>>("KEYS verdis:applied:*");
        key.iter().for_each(|key| {
            server.try_query(cmd("HSET").arg(key).arg("record").arg(r#"{"v": 2}"#)).unwrap()
        });
        desk.run(&format!("{line} --state new.db"), 2).says("upgrade Verdis");
        assert_eq!(server.number("a"), 1);
        if way == WAYS[0] {
            desk.run("jobs j --forget --state new.db", 0);
            desk.run(&format!("{line} --state new.db"), 0);
        }
    }
}

#[test]
fn a_file_that_flushes_keeps_its_own_record() {
    for database in [0, 1] {
        let (server, desk) = direct();
        server.run(&format!("SELECT {database}"));
        desk.write("f", "INCR old\nFLUSHALL\nINCR n\nGET\nINCR n");
        let line = format!("run f --job j -n {database} {BRIEF}");
        desk.run(&format!("{line} {STOP}"), 4);
        expire(&server);
        desk.run(&format!("{line} --state a.db"), 3);
        desk.run(&line, 1);
        expire(&server);
        desk.run(&format!("{line} --state b.db"), 1).says("nothing was sent");
        assert_eq!((server.number("n"), server.calls("flushall")), (2, 1));
    }
}

#[test]
fn a_restart_that_expired_receipts_cannot_clear_is_not_exit_0() {
    let (mut server, desk) = direct();
    desk.write("f.csv", table(&["n"; 300]));
    let running = desk.spawn(&format!("{TABLE} {} {BRIEF} --rate 100", WAYS[1]));
    wait_until("it has begun", || server.number("n") > 20);
    running.signal("STOP");
    expire(&server);
    server.restart();
    running.signal("CONT");
    assert_eq!(running.wait(), Some(3), "{}", desk.read("stderr"));
}

#[test]
fn a_full_server_that_evicts_keeps_the_record() {
    for way in WAYS {
        let server = Server::with(&["maxmemory 1gb", "maxmemory-policy volatile-lru"]);
        let desk = Desk::new(server.url());
        desk.write("f.csv", table(&["a", "b"]));
        desk.run(&format!("{TABLE} {way}"), 0);
        server.run("SET cached x EX 1000");
        server.run("CONFIG SET maxmemory 1");
        wait_until("it has evicted", || server.query::<i64>("EXISTS cached") == 0);
        server.run("CONFIG SET maxmemory 1gb");
        desk.run(&format!("{TABLE} {way} --state new.db --summary s"), 0);
        assert!(desk.json("s")["applied_at"].is_string());
        assert_eq!(["a", "b"].map(|key| server.number(key)), [1, 1]);
    }
}

#[test]
fn where_any_key_can_be_evicted_ids_are_refused_and_a_job_goes_by_its_journal() {
    let server = Server::with(&["maxmemory 1gb", "maxmemory-policy allkeys-lru"]);
    let desk = Desk::new(server.url());
    desk.write("f.csv", table(&["a"]));
    for way in &WAYS[1..] {
        desk.run(&format!("{TABLE} {way}"), 2).says("--assume-no-eviction");
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
    desk.run(&format!("{TABLE} --job j"), 0).says("may evict any key");
    server.run("CONFIG SET maxmemory 1");
    wait_until("it has evicted", || server.query::<i64>("DBSIZE") == 0);
    server.run("CONFIG SET maxmemory 1gb");
    desk.run(&format!("{TABLE} --job j"), 0).says("could not check");
    assert_eq!(server.calls("incrby"), 1);
}

#[test]
fn records_of_version_1_are_honoured() {
    let (server, desk) = restored("recorded");
    let ids = "ids.csv --command 'INCRBY {{key}} {{n}}' --command 'PERSIST {{key}}' --id '{{ref}}'";
    for state in ["new.db", "state.db"] {
        for line in ["done.txt --job done", ids] {
            desk.run(&format!("run {line} --state {state} --summary s"), 0);
            assert!(desk.json("s")["applied_at"].is_string());
        }
    }
    desk.run("run half.txt --job half --state new.db", 3);
    desk.run("run half.txt --job half", 1);
    assert_eq!(["done", "half", "ids"].map(|key| server.number(key)), [111; 3]);
}
