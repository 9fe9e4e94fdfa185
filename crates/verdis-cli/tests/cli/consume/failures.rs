//! Entries that fail, consumers that crash, and sinks and servers that are down.

use std::collections::HashMap;

use testkit::{Server, wait_until};

use super::{ids, pending, with_group};
use crate::support::Desk;

const QUICK: &str = "consume s --group g --claim-after 50ms --drain";

#[test]
fn an_entry_goes_to_the_dead_letter_after_its_deliveries() {
    for code in [1, 65] {
        let (server, desk) = with_group(3);
        let exec =
            format!("--exec 'echo $VERDIS_KEY >> log; [ $VERDIS_ID != 2-0 ] || exit {code}'");
        desk.run(&format!("{QUICK} --max-deliveries 3 --dead-letter-stream dead {exec}"), 0);
        assert_eq!(desk.read("log").lines().filter(|key| *key == "s/2-0").count(), 3);
        let dead: Vec<(String, HashMap<String, String>)> = server.query("XRANGE dead - +");
        let fields = ["n", "verdis:stream", "verdis:id", "verdis:key", "verdis:deliveries"];
        assert_eq!(fields.map(|name| &dead[0].1[name]), ["2", "s", "2-0", "s/2-0", "3"]);
        assert_eq!((dead.len(), pending(&server)), (1, vec![]));
    }
}

#[test]
fn without_a_dead_letter_it_stays_pending_and_the_others_go_on() {
    let (server, desk) = with_group(3);
    let line = format!("{QUICK} --consumer me --max-deliveries 2");
    desk.run(&format!("{line} --exec '[ $VERDIS_ID != 1-0 ]'"), 1)
        .says("left pending: 1; the last: entry 1-0 failed")
        .says("2 entries delivered");
    assert_eq!(pending(&server), [("1-0".to_owned(), "me".to_owned(), 2)]);
    assert_eq!(ids(desk.run(&format!("{line} --out -"), 0).rows()), "1-0");
}

#[test]
fn failures_cost_the_server_calls_by_the_page_and_not_by_the_entry() {
    let add = "for n = 1, 8000 do redis.call('XADD', 's', n .. '-0', unpack(n % 2 == 1 and {'n', n} or n % 4 == 0 and {'n', 'x'} or {'m', n})) end";
    for (dead_letter, code, left) in [("", 1, 4000), ("--dead-letter-stream dead", 0, 0)] {
        let (server, desk) = crate::support::direct();
        server.try_query::<()>(testkit::cmd("EVAL").arg(add).arg(0)).unwrap();
        let line = "consume s --group g --drain --max-deliveries 2 --command 'INCRBY sum {{n}}'";
        assert_eq!(desk.count_after(&format!("{line} {dead_letter}"), code, "delivered"), 4000);
        let calls = server.calls("eval") + server.calls("evalsha");
        assert!(calls < 400, "{calls}");
        let pending: verdis::redis::streams::StreamPendingReply = server.query("XPENDING s g");
        assert_eq!((server.number("sum"), pending.count()), (4000 * 4000, left));
        // The tally has what applied, and none of the entries that were left.
        server.run("XGROUP SETID s g 0");
        desk.run("consume s --group g --drain --claim-after 0 --command 'INCR again'", 0);
        assert_eq!(server.number("again"), left as i64);
    }
}

#[test]
fn an_entry_that_kills_its_consumers_takes_no_other_to_the_dead_letter() {
    let (server, desk) = with_group(5);
    let exec = "--exec 'echo $VERDIS_ID >> log; [ $VERDIS_ID != 3-0 ] || kill -9 $PPID'";
    let line = format!("{QUICK} --max-deliveries 3 --dead-letter dead {exec}");
    let codes: Vec<_> = (0..4).map(|_| desk.try_run(&line).code).collect();
    assert_eq!(codes, [None, None, None, Some(0)]);
    assert_eq!((ids(desk.rows("dead")), pending(&server)), ("3-0".to_owned(), vec![]));
    assert!(["2-0", "4-0", "5-0"].iter().all(|id| desk.read("log").contains(id)));
}

#[test]
fn an_entry_whose_deliveries_others_used_up_gets_one_try() {
    let (server, desk) = with_group(3);
    server.run("XREADGROUP GROUP g other STREAMS s >");
    server.run("XCLAIM s g other 0 1-0 2-0 3-0 RETRYCOUNT 8");
    let exec = "--exec 'echo $VERDIS_ID >> log; case $VERDIS_ID in 1-0) kill -9 $PPID;; 2-0) exit 65;; esac'";
    let line = format!("{QUICK} --dead-letter dead {exec}");
    assert_eq!([(); 2].map(|()| desk.try_run(&line).code), [None, Some(0)]);
    assert_eq!((desk.read("log").as_str(), pending(&server)), ("1-0\n2-0\n3-0\n", vec![]));
    let mut dead = desk.rows("dead");
    dead.sort_by_key(|row| row["id"].to_string());
    assert!(dead[0]["error"].as_str().unwrap().contains("died or stalled during delivery 9"));
    assert!(dead[1]["error"].as_str().unwrap().contains("65") && dead.len() == 2);
}

#[test]
fn a_group_that_is_set_back_applies_what_a_slot_has_lost() {
    let cluster = testkit::Cluster::start();
    let (desk, source) = (Desk::new(cluster.url()), &cluster.nodes[cluster.first_owner("s")]);
    let key = |n: u64| format!("n:{n}");
    let lost = (1..=9)
        .map(|n| cluster.first_owner(&key(n)))
        .find(|&node| node != cluster.first_owner("s"));
    let line = "consume s --group g --command 'INCR n:{{n}}'";
    let counts = || (1..=9).map(|n| cluster.query::<Option<u64>>(&format!("GET {}", key(n))));
    source.add_entries("s", 1..=9);
    let running = desk.spawn(line);
    wait_until("all are done", || {
        counts().all(|count| count.is_some()) && pending(source).is_empty()
    });
    cluster.nodes[lost.unwrap()].run("FLUSHALL");
    running.signal("TERM");
    assert_eq!(running.wait(), Some(3));
    let said = desk.read("stderr");
    assert!(said.contains("handled 1-0 through 9-0"), "{said}");
    let back_to = said.split("back to ").nth(1).unwrap().split(' ').next().unwrap();
    source.run(&format!("XGROUP SETID s g {back_to}"));
    desk.run(&format!("{line} --drain"), 0).says("the group had finished the duplicates before");
    assert!(counts().all(|count| count == Some(1)));
}

#[test]
fn a_group_that_is_set_back_skips_nothing_between_its_pending_entries() {
    let (server, desk) = with_group(3);
    for line in ["XREADGROUP GROUP g other STREAMS s >", "XACK s g 2-0", "XGROUP SETID s g 0"] {
        server.run(line);
    }
    desk.run("consume s --group g --drain --claim-after 0 --command 'INCRBY n {{n}}'", 0);
    assert_eq!(server.number("n"), 6);
}

#[test]
fn an_outage_of_the_sink_uses_up_no_deliveries() {
    for (code, flags) in [(75, ""), (1, "--outage-after 3")] {
        let (server, desk) = with_group(4);
        let exec =
            format!("--exec 'echo >> tries; [ -e up ] || exit {code}; echo $VERDIS_ID >> log'");
        let line = format!("{QUICK} --max-deliveries 1 --dead-letter dead {flags} {exec}");
        desk.run(&format!("{line} --give-up-after 200ms"), 4).says("used up no deliveries");
        assert!(pending(&server).iter().all(|entry| entry.2 == 0));
        desk.write("tries", "");
        let running = desk.spawn(&line);
        wait_until("it has tried often", || desk.read("tries").len() > 6);
        desk.write("up", "");
        assert_eq!(running.wait(), Some(0), "{}", desk.read("stderr"));
        // An entry that was in progress as the sink came back may have met its end.
        assert_eq!(desk.read("log").lines().count() + desk.rows("dead").len(), 4);
        assert!(desk.rows("dead").is_empty());
    }
}

#[test]
fn a_bad_row_goes_to_the_dead_letter_and_one_that_had_applied_does_not() {
    let (server, desk) = with_group(4);
    let database = rusqlite::Connection::open(desk.path("db")).unwrap();
    database.execute_batch("CREATE TABLE t (n INTEGER UNIQUE CHECK (n != 2))").unwrap();
    let line = format!(
        "{QUICK} --max-deliveries 2 --dead-letter dead --db db --sql 'INSERT INTO t VALUES (:n)'"
    );
    assert_eq!(desk.count_after(&line, 0, "delivered"), 3);
    // As if a consumer had died between its commit and its XACK, often.
    server.run("XCLAIM s g dead 0 3-0 FORCE RETRYCOUNT 9");
    server.run("XCLAIM s g dead 0 4-0 FORCE RETRYCOUNT 1");
    assert_eq!(desk.count_after(&line, 0, "duplicates"), 2);
    assert_eq!((ids(desk.rows("dead")), pending(&server)), ("2-0".to_owned(), vec![]));
}

#[test]
fn a_service_rides_out_restarts_of_its_server_and_its_target() {
    let durable = || Server::with(&["appendonly yes", "appendfsync always"]);
    let mut servers = [durable(), durable()];
    let desk = Desk::new(servers[0].url());
    let running =
        desk.spawn(&format!("consume s --group g --to-stream copy --to-url {}", servers[1].url()));
    for (restarted, last) in [(0, 500), (1, 1000), (0, 1500)] {
        servers[0].add_entries("s", last - 499..=last);
        wait_until("some are copied", || servers[1].query::<u64>("XLEN copy") > last - 500);
        servers[restarted].restart();
    }
    wait_until("all are copied", || servers[1].query::<u64>("XLEN copy") >= 1500);
    running.signal("TERM");
    assert_eq!(running.wait(), Some(0), "{}", desk.read("stderr"));
    assert!(servers[1].entry_numbers("copy").into_iter().eq(1..=1500));
}

#[test]
fn a_target_that_loses_effects_and_a_group_that_vanishes_end_the_service() {
    for (loses_target, code) in [(true, 3), (false, 5)] {
        let ((server, desk), target) = (with_group(3), Server::start());
        let running =
            desk.spawn(&format!("consume s --group g --to-stream copy --to-url {}", target.url()));
        wait_until("all are done", || {
            target.query::<u64>("XLEN copy") == 3 && pending(&server).is_empty()
        });
        (if loses_target { &target } else { &server }).run("FLUSHALL");
        server.add_entries("s", 4..=4);
        assert_eq!(running.wait(), Some(code), "{}", desk.read("stderr"));
    }
}

#[test]
fn an_entry_is_acknowledged_only_when_its_effects_are_as_durable_as_asked() {
    let ((server, desk), target) = (with_group(1), Server::start());
    let line = format!(
        "{QUICK} --to-stream copy --to-url {} --wait-replicas 1 --wait-timeout 50ms",
        target.url()
    );
    desk.run(&format!("{line} --give-up-after 200ms"), 4).says("not as durable").says("to go on:");
    assert_eq!(pending(&server).len(), 1);
    let replica = target.replica(&[]);
    desk.run(&line, 0);
    assert_eq!((replica.entry_numbers("copy"), pending(&server)), (vec![1], vec![]));
}
