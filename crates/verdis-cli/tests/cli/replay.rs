//! `verdis replay`: its window, its jobs and its gaps.

mod dead_letters;
mod from_file;
mod service;

use serde_json::json;

use crate::support::{Ended, direct};

pub(crate) fn numbers(ended: &Ended) -> Vec<u64> {
    ended.rows().iter().map(|row| row["fields"]["n"].as_str().unwrap().parse().unwrap()).collect()
}

#[test]
fn the_window_is_shown_and_kept_to() {
    let (server, desk) = direct();
    let nine = 1_798_070_400_000_u64;
    [nine - 1, nine, nine + 3_599_999, nine + 3_600_000]
        .iter()
        .zip(1..)
        .for_each(|(id, n)| server.run(&format!("XADD s {id}-0 n {n}")));
    let ended = desk.run("replay s --since '2026/12/24 09:00' --until '2026-12-24 10:00' --tz Asia/Tokyo --summary s", 0);
    assert_eq!(
        ended.stdout.lines().next(),
        Some(r#"{"id":"1798070400000-0","time":"2026-12-24T00:00:00.000Z","fields":{"n":"2"}}"#)
    );
    assert_eq!(numbers(&ended), [2, 3]);
    ended
        .says("from 2026-12-24 09:00:00.000+09:00 until 2026-12-24 10:00:00.000+09:00")
        .says("in UTC: from 2026-12-24 00:00:00.000+00:00")
        .says("1798070400000-0 through 1798073999999-18446744073709551615");
    let expected = json!({
        "delivered": 2, "would_deliver": null, "duplicates": 0, "filtered": 0, "unreadable": 0, "failed": 0,
        "last_id": "1798073999999-0", "gaps": [], "finished": true, "provable": server.is_at_least(7, 0), "greatest_lateness_ms": null,
    });
    assert_eq!(desk.json("s"), expected);
    assert_eq!(
        numbers(
            &desk.run("replay s --since 2026-12-24 --through '2026-12-24 01:00' --where n=4", 0)
        ),
        [4]
    );
    assert!(
        desk.run("replay s --dry-run --job j --out f", 0)
            .says("4 entries would be delivered")
            .stdout
            .is_empty()
    );
    assert!(!desk.path("f").exists() && !desk.path("state.db").exists());
    desk.run("replay s --since 2030-01-01 --until 2999-01-01", 0)
        .says("entries lie from 2026-12-23 23:59:59.999")
        .says("still in the future");
}

#[test]
fn mistakes_are_exit_two_and_bind_no_job() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=3);
    server.run("SET text x");
    for (flags, cause) in [
        ("s --since 1798070400", "seconds"),
        ("s --until 12/01/2026", "ambiguous"),
        ("s --tz CST", "ambiguous"),
        ("s --tz Mars/Olympus", "unknown time zone"),
        ("s --since '2026-03-08 02:30' --tz America/New_York", "skips"),
        ("s --since 1h --until 2h", "swapped"),
        ("typo", "no such key"),
        ("text", "not a stream"),
        ("s --sql 'INSERT INTO t VALUES (:n)' --db missing.db", "no database"),
        ("s --post ftp://127.0.0.1", "http://"),
        ("s --out f --concurrency 2", "exactly-once"),
        ("s --out f --archive f", "same file"),
        ("s --out no/folder/f", "cannot write"),
    ] {
        assert!(desk.run(&format!("replay {flags} --job j"), 2).says(cause).stdout.is_empty());
    }
    assert_eq!(numbers(&desk.run("replay s --job j --limit 2", 0)), [1, 2]);
    assert_eq!(desk.run("jobs --json", 0).rows()[0]["done"], 2);
    for flags in ["t", "s --until 3-0", "s --where n=1", "s --out f", "s -n 1", "s --key-field n"] {
        desk.run(&format!("replay {flags} --job j"), 2).says("was started with");
    }
    assert_eq!(numbers(&desk.run("replay s --job j", 0)), [3]);
    assert!(desk.run("replay s --job j", 0).says("already finished").stdout.is_empty());
}

#[test]
fn a_gap_is_exit_five_with_a_command_that_goes_on() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=1000);
    desk.run("replay s --job j --limit 100", 0);
    let plain = desk.run("replay s --limit 100", 0);
    server.run("XTRIM s MINID 500");
    let stopped =
        desk.run("replay s --job j --summary s", 5).says("a certain gap between 100-0 and 500-0");
    let gap =
        json!([{"after": "100-0", "before": "500-0", "certainty": "certain", "replaced": false}]);
    assert_eq!((stopped.stdout.as_str(), &desk.json("s")["gaps"]), ("", &gap));
    assert!(numbers(&desk.run(stopped.suggestion(), 0)).into_iter().eq(500..=1000));
    assert_eq!(desk.json("s")["gaps"], gap);
    desk.run(plain.suggestion(), 5).says("gap between 100-0 and 500-0");
}

#[test]
fn a_closed_stdout_and_a_signal_stop_it_calmly() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=20_000);
    let mut child = desk.command("replay s --job j").spawn().unwrap();
    drop(child.stdout.take());
    let ended = Ended::from(child.wait_with_output().unwrap()).says("reader has left");
    assert_eq!((ended.code, numbers(&desk.run("replay s --job j", 0)).len()), (Some(4), 20_000));

    let running = desk.spawn("replay s --job k --rate 100");
    testkit::wait_until("it is under way", || !desk.read("stdout").is_empty());
    desk.run("replay s --job k", 2).says("running in another process");
    running.signal("TERM");
    assert_eq!(running.wait(), Some(4));
    assert_eq!(desk.rows("stdout").len() + desk.run("replay s --job k", 0).rows().len(), 20_000);
}

#[test]
fn a_small_number_is_no_time_in_a_stream_of_times() {
    let (server, desk) = direct();
    server.run("XADD s * n 1");
    desk.run("replay s --since 2026", 2).says("lies in 1970");
    assert_eq!(numbers(&desk.run("replay s --since 0 --allow-gap", 0)), [1]);
}

#[test]
fn catching_up_keeps_to_an_end_and_misses_no_loss() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=20);
    let bounded = "replay s --job a --until 10-0 --catch-up";
    assert_eq!([(); 2].map(|()| desk.run(bounded, 0).rows().len()), [9, 0]);
    desk.run("replay s --job b --until 10-0 --event-time n --tz UTC --limit 1", 0);
    desk.run("replay s --job b --event-time n --tz UTC --catch-up", 2).says("cannot catch up");
    desk.run("replay s --job b --until 10-0 --event-time n --tz +09:00", 2).says("another filter");

    // Older servers keep no count of what was removed.
    let exit = if server.is_at_least(7, 0) { 5 } else { 0 };
    server.run("XDEL s 15-0");
    desk.run("replay s --job c --until 10-0", 0);
    desk.run("replay s --job c --catch-up", exit);

    server.add_entries("capped", 1..=100);
    desk.run("replay capped --job d", 0);
    server.run("DEL capped");
    server.add_entries("capped", 1000..=1020);
    server.run("XTRIM capped MAXLEN 16");
    desk.run("replay capped --job d --catch-up", 5);
}

#[test]
fn a_resumed_job_lists_the_gaps_that_it_passed_before() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=20);
    server.run("XTRIM s MINID 10");
    desk.run("replay s --since 1-0 --job j --allow-gap --limit 2", 0);
    desk.run("replay s --since 1-0 --job j --summary s", 0);
    assert_eq!(desk.json("s")["gaps"][0]["before"], "10-0");
}

#[test]
fn a_checkpoint_on_the_target_knows_its_stream_and_its_target() {
    let ((server, desk), other) = (direct(), testkit::Server::start());
    server.add_entries("s", 1..=5);
    // Without the counts of Redis 7.0, entries 3 to 9 look like the same stream, trimmed.
    other.add_entries("s", if other.is_at_least(7, 0) { 3..=9 } else { 1..=3 });
    let copy = format!("replay s --job j --to-url {} --to-stream", server.url());
    desk.run(&format!("{copy} a --state first"), 0);
    desk.run(&format!("{copy} b --state second"), 2).says("another target");
    desk.run(&format!("{copy} a --state third -u {}", other.url()), 2).says("another stream");
    desk.run(&format!("{copy} a --state fourth"), 0).says("already finished");
    assert_eq!(server.entry_numbers("a"), [1, 2, 3, 4, 5]);

    server.run("SET text x");
    desk.run("replay s --to-stream text --dead-letter dead", 1).says("WRONGTYPE");
    assert_eq!(desk.read("dead"), "");
}
