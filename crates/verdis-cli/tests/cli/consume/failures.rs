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
        .says("stays pending")
        .says("2 entries delivered");
    assert_eq!(pending(&server), [("1-0".to_owned(), "me".to_owned(), 2)]);
    assert_eq!(ids(desk.run(&line, 0).rows()), "1-0");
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
    desk.run(&line, 0).says("3 entries delivered");
    // As if a consumer had died between its commit and its XACK, often.
    server.run("XCLAIM s g dead 0 3-0 FORCE RETRYCOUNT 9");
    server.run("XCLAIM s g dead 0 4-0 FORCE RETRYCOUNT 1");
    desk.run(&line, 0).says("2 duplicates");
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
    desk.run(&format!("{line} --give-up-after 200ms"), 4).says("not as durable");
    assert_eq!(pending(&server).len(), 1);
    let replica = target.replica(&[]);
    desk.run(&line, 0);
    assert_eq!((replica.entry_numbers("copy"), pending(&server)), (vec![1], vec![]));
}
