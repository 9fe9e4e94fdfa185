//! `verdis consume`.

mod failures;
mod filters;
mod guards;
mod order;
mod payloads;
mod restores;
mod servers;

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::TcpStream;

use rusqlite::Connection;
use testkit::{Server, cmd, wait_until};
use verdis::redis::streams::{StreamInfoGroupsReply, StreamPendingCountReply};

use crate::support::{Desk, direct};

/// Each pending entry of the group `g`: its id, consumer and deliveries.
fn pending(server: &Server) -> Vec<(String, String, usize)> {
    let list: StreamPendingCountReply = server.query("XPENDING s g - + 1000");
    list.ids.into_iter().map(|line| (line.id, line.consumer, line.times_delivered)).collect()
}

fn ids(rows: Vec<serde_json::Value>) -> String {
    Vec::from_iter(rows.iter().map(|row| row["id"].as_str().unwrap())).join(" ")
}

fn with_group(entries: u64) -> (Server, Desk) {
    let (server, desk) = direct();
    server.add_entries("s", 1..=entries);
    server.run("XGROUP CREATE s g 0");
    (server, desk)
}

/// Kills and stalls consumers while others run, and then drains the group.
fn consume_under_faults(desk: &Desk, sink: &str, stalls: bool, progress: impl Fn() -> u64) {
    let line = format!("consume s --group g --claim-after 100ms {sink}");
    let start = || desk.spawn(&format!("{line} --count 100 --rate 20000"));
    let move_on = || {
        let before = progress();
        wait_until("the group has moved", || progress() > before + 200 || progress() >= 30_000);
    };
    let mut stalled = Vec::new();
    for _ in 0..6 {
        let (killed, other) = (start(), start());
        move_on();
        drop(killed);
        move_on();
        if stalls {
            other.signal("STOP");
            stalled.push(other);
        }
    }
    desk.run(&format!("{line} --drain"), 0);
    for consumer in stalled {
        consumer.signal("CONT");
        consumer.signal("TERM");
        // A signal can come before the process listens for it.
        assert!(matches!(consumer.wait(), Some(0) | None));
    }
}

#[test]
fn a_stream_is_copied_once_through_kills_and_stalls() {
    for is_remote in [false, true] {
        let ((server, desk), remote) = (with_group(30_000), Server::start());
        let target = if is_remote { &remote } else { &server };
        let url = if is_remote { format!("--to-url {}", remote.url()) } else { String::new() };
        consume_under_faults(&desk, &format!("--to-stream copy {url}"), true, || {
            target.query("XLEN copy")
        });
        let mut copied = target.entry_numbers("copy");
        copied.sort_unstable();
        assert!(copied.into_iter().eq(1..=30_000) && pending(&server).is_empty());
        // By default the server guesses from five fields, and these differ much in size.
        let bytes: u64 = target.query("MEMORY USAGE verdis:tally:g/s SAMPLES 0");
        assert!(bytes < 8000, "{bytes}");
    }
}

#[test]
fn each_row_arrives_once_through_kills() {
    let (server, desk) = with_group(30_000);
    let database = Connection::open(desk.path("db")).unwrap();
    database.execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE t (n INTEGER)").unwrap();
    let count = |sql: &str| database.query_row(sql, [], |row| row.get::<_, u32>(0)).unwrap();
    let sink = "--db db --sql 'INSERT INTO t VALUES (:n)'";
    consume_under_faults(&desk, sink, false, || count("SELECT count(*) FROM t").into());
    let counts = ["SELECT count(*) FROM t", "SELECT count(DISTINCT n) FROM t"].map(count);
    assert_eq!((counts, pending(&server)), ([30_000; 2], vec![]));
    assert!(count("SELECT length(tally) FROM verdis_tallies") < 4000);
}

#[test]
fn a_drain_takes_its_own_entries_at_once_and_others_when_they_are_idle() {
    let (server, desk) = with_group(6);
    server.run("XREADGROUP GROUP g dead COUNT 2 STREAMS s >");
    server.run("XREADGROUP GROUP g me COUNT 2 STREAMS s >");
    let line = "consume s --group g --consumer me --out -";
    assert_eq!(ids(desk.run(&format!("{line} --limit 4"), 0).rows()), "3-0 4-0 5-0 6-0");
    assert_eq!(pending(&server).len(), 2);
    let drained = desk.run(&format!("{line} --drain --claim-after 300ms --summary sum"), 0);
    assert_eq!((ids(drained.rows()), pending(&server)), ("1-0 2-0".to_owned(), vec![]));
    let expected = serde_json::json!({
        "consumer": "me", "delivered": 2, "duplicates": 0, "filtered": 0, "failed": 0,
        "left_pending": 0, "claimed": 2, "outages": 0, "gaps": [], "drained": true,
    });
    assert_eq!(desk.json("sum"), expected);
}

#[test]
fn a_drain_does_not_end_while_entries_wait_again_after_a_failover() {
    let (server, desk) = with_group(6);
    server.run("XREADGROUP GROUP g other COUNT 2 STREAMS s >");
    let drain = desk.spawn("consume s --group g --drain --claim-after 1h --to-stream copy");
    wait_until("only the other's entries are left", || {
        server.query::<u64>("XLEN copy") == 4 && pending(&server).len() == 2
    });
    // This is the group as a replica has it that missed every read.
    let mut undo = verdis::redis::pipe();
    undo.atomic().add_command(cmd("XACK s g 1-0 2-0")).add_command(cmd("XGROUP SETID s g 0"));
    undo.exec(&mut server.connect().unwrap()).unwrap();
    assert_eq!(drain.wait(), Some(0));
    assert_eq!((server.entry_numbers("copy"), pending(&server)), (vec![3, 4, 5, 6, 1, 2], vec![]));
}

#[test]
fn a_slow_entry_keeps_its_claim_and_those_before_it_are_acknowledged() {
    let (server, desk) = with_group(3);
    let wait =
        "echo $VERDIS_ID >> log; [ $VERDIS_ID != 3-0 ] || until [ -e go ]; do sleep 0.02; done";
    let slow = desk.spawn(&format!(
        "consume s --group g --consumer slow --claim-after 200ms --drain --exec '{wait}'"
    ));
    wait_until("only the slow entry is pending", || {
        desk.read("log").contains("3-0") && pending(&server).len() == 1
    });
    let rival =
        desk.spawn("consume s --group g --claim-after 2s --drain --exec 'echo rival >> log'");
    let renewals = server.calls("xclaim");
    wait_until("that time has passed", || server.calls("xclaim") > renewals + 50);
    assert_eq!(pending(&server), [("3-0".to_owned(), "slow".to_owned(), 1)]);
    desk.write("go", "");
    assert_eq!(
        (slow.wait(), rival.wait(), desk.read("log")),
        (Some(0), Some(0), "1-0\n2-0\n3-0\n".to_owned())
    );
}

#[test]
fn a_service_follows_several_streams_serves_metrics_and_ends_on_sigterm() {
    let ((server, desk), port) = (direct(), testkit::free_port());
    server.add_entries("a", 1..=3);
    desk.write("f", "{\"id\":\"0-1\"}\n");
    let running =
        desk.spawn(&format!("consume a b --group g --where event=1 --out f --metrics {port}"));
    wait_until("it has the first two", || desk.read("f").lines().count() == 3);
    server.add_entries("b", 2..=2);
    let scrape = || {
        let (mut socket, mut page) =
            (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
        socket.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        socket.read_to_string(&mut page).unwrap();
        page
    };
    wait_until("the metrics show all", || scrape().contains("\nverdis_delivered_total 3\n"));
    for line in
        ["filtered_total 1", "failed_total 0", "gaps_total 0", "lag_entries 0", "lag_seconds 0.000"]
    {
        assert!(scrape().contains(line), "{line}");
    }
    running.signal("TERM");
    assert_eq!(running.wait(), Some(0));
    let rows = desk.rows("f");
    assert_eq!(
        (&rows[3]["stream"], ids(rows.clone())),
        (&"b".into(), "0-1 2-0 3-0 2-0".to_owned())
    );
    let group = server.query::<StreamInfoGroupsReply>("XINFO GROUPS a").groups.remove(0);
    assert_eq!((group.pending, group.consumers), (0, 0));
}

#[test]
fn entries_that_were_trimmed_are_gaps_whether_pending_or_never_delivered() {
    let (server, desk) = with_group(10);
    server.run("XREADGROUP GROUP g dead COUNT 3 STREAMS s >");
    server.run("XTRIM s MAXLEN 4");
    let line = "consume s --group g --drain --claim-after 0 --summary sum --out -";
    assert_eq!(ids(desk.run(line, 5).rows()), "7-0 8-0 9-0 10-0");
    let gap = |index: usize| {
        ["before", "certainty"].map(|name| desk.json("sum")["gaps"][index][name].clone())
    };
    assert!(gap(0) == ["7-0", "certain"] && gap(1)[0].is_null());
    assert_eq!(pending(&server), []);

    // A trim of what was handled is no gap, and one that empties the stream is reported once.
    server.add_entries("s", 11..=12);
    server.run("XTRIM s MAXLEN 2");
    desk.run(line, if server.is_at_least(7, 0) { 0 } else { 5 });
    server.add_entries("s", 13..=14);
    server.run("XTRIM s MAXLEN 0");
    desk.run(&format!("{line} --allow-gap"), 0).says("certain gap between 12-0 and 14-1");
    desk.run(line, 0);
}

#[test]
fn a_new_group_on_a_trimmed_stream_has_no_gap() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=5);
    server.run("XTRIM s MAXLEN 2");
    assert_eq!(
        ids(desk.run("consume s --group g --drain --out -", 0).says("created the group").rows()),
        "4-0 5-0"
    );
}

#[test]
fn what_would_double_or_loop_is_refused() {
    let (server, desk) = with_group(3);
    server.run("XREADGROUP GROUP g dead COUNT 1 STREAMS s >");
    server.run("SET text x");
    for (flags, words) in [
        ("absent --group g --drain --out -", "no such key"),
        ("text --group g --out -", "not a stream"),
        ("s* --group g --out -", "takes no pattern"),
        ("s --group new --command 'HINCRBY a {{n}}'", "wrong number of arguments"),
        (&format!("s --group new --to-stream s --to-url {}", server.url()), "come back for ever"),
        ("s --group misspelt --drain --out -", "the group with pending entries is \"g\""),
        ("s --group new --to-stream s", "come back for ever"),
        ("s --group new --dead-letter-stream s --out -", "come back for ever"),
        (
            "s --group new --dead-letter-stream text --out -",
            "the dead letter: the key is not a stream",
        ),
        ("s --group new --db absent --sql 'INSERT INTO t VALUES (1)'", "no database"),
    ] {
        desk.run(&format!("consume {flags}"), 2).says(words);
    }
    assert_eq!(server.query::<StreamInfoGroupsReply>("XINFO GROUPS s").groups.len(), 1);
}

#[test]
fn a_group_that_is_set_back_repeats_nothing_and_another_stream_is_not_taken_for_it() {
    let (server, desk) = with_group(5);
    let line = "consume s --group g --drain --to-stream copy";
    desk.run(line, 0);
    server.run("XGROUP SETID s g 0");
    assert_eq!(desk.count_after(line, 0, "duplicates"), 5);
    server.run("DEL s");
    server.run("XADD s 1-0 n 77");
    desk.run(line, 2).says("another stream");
    desk.run(&format!("{line} --source second"), 0);
    assert_eq!(server.entry_numbers("copy"), [1, 2, 3, 4, 5, 77]);
}

#[test]
fn repeated_events_are_skipped_while_their_keys_are_remembered() {
    let (server, desk) = direct();
    let database = Connection::open(desk.path("db")).unwrap();
    database.execute_batch("CREATE TABLE t (n INTEGER)").unwrap();
    let numbers = |sql: &str| database.query_row(sql, [], |row| row.get::<_, String>(0)).unwrap();
    let sinks = [("g", "--to-stream copy"), ("h", "--db db --sql 'INSERT INTO t VALUES (:n)'")];
    for (entries, time) in [(1..=2, "1h"), (3..=4, "1h"), (6..=6, "1ms")] {
        server.add_entries("s", entries);
        for (group, sink) in sinks {
            desk.run(&format!("consume s --group {group} --drain --key-field event --remember-keys {time} {sink}"), 0);
        }
    }
    assert_eq!(server.entry_numbers("copy"), [1, 2, 4, 6]);
    assert_eq!(numbers("SELECT group_concat(n) FROM t"), "1,2,4,6");
    assert_eq!(numbers("SELECT group_concat(key) FROM verdis_replay_keys"), "s/3");
    assert_eq!(server.query::<Vec<String>>("ZRANGE verdis:tally-keys:group/g 0 -1"), ["s/3"]);
}

#[test]
fn the_rights_in_the_manual_are_enough() {
    let (server, _) = with_group(3);
    server.run("XREADGROUP GROUP g dead COUNT 1 STREAMS s >");
    let rights =
        ["Batches", "Consume", "`consume` into Redis"].map(crate::contract::rights).join(" ");
    server.run(&format!("ACL SETUSER app reset on >pw ~s ~copy +xadd {rights}"));
    let desk = Desk::new(format!("redis://app:pw@127.0.0.1:{}", server.port()));
    desk.run("consume s --group g --drain --claim-after 0 --to-stream copy --key-field n", 0);
    assert_eq!(server.entry_numbers("copy"), [1, 2, 3]);
    assert_eq!(server.query::<Vec<HashMap<String, verdis::redis::Value>>>("ACL LOG"), []);
}

#[test]
fn a_tally_of_format_one_opens_and_a_newer_one_is_refused() {
    let (server, desk) = with_group(3);
    desk.write("tally", include_str!("../fixtures/tally-v1.txt"));
    desk.run("run tally", 0);
    let line = "consume s --group g --drain --to-stream copy";
    desk.run(line, 0).says("1 entry delivered, 2 duplicates");
    server.run("HSET verdis:tally:g/s format 2");
    server.add_entries("s", 4..=4);
    desk.run(line, 1).says("newer format");
    assert_eq!((server.entry_numbers("copy"), pending(&server).len()), (vec![3], 1));
}
