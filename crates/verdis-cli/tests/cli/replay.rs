//! `verdis replay`: its window, its output and its archives.

use serde_json::{Value, json};
use testkit::cmd;

use crate::support::{Ended, direct};

fn numbers(ended: &Ended) -> Vec<u64> {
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
fn odd_entries_survive_an_archive() {
    let (server, desk) = direct();
    let odd: [&[u8]; 8] = [b"z", b"1", b"z", b"\xff\x00", b"\xfe", b"", b"\"\n", "日本".as_bytes()];
    server.try_query::<()>(cmd("XADD s 1-0").arg(&odd)).unwrap();
    server.try_query::<()>(cmd("XADD s 2-0").arg((0..80).rev().collect::<Vec<_>>())).unwrap();
    server.run("XADD s 18446744073709551615-0 b 1 a 2");
    let original: verdis::redis::Value = server.query("XRANGE s - +");
    let rows = desk.run("replay s", 0).rows();
    assert_eq!(rows[0]["fields"], json!({"z": {"base64": "/wA="}, "\"\n": "日本"}));
    assert_eq!(
        rows[0]["pairs"],
        json!([["z", "1"], ["z", {"base64": "/wA="}], [{"base64": "/g=="}, ""], ["\"\n", "日本"]])
    );
    assert_eq!((rows[1].get("pairs"), &rows[2]["time"]), (None, &Value::Null));
    desk.run("replay s --out a", 0);
    server.run("XTRIM s MAXLEN 0");
    desk.run("replay s --archive a --to-stream copy", 0);
    let pairs = |entries: verdis::redis::Value| {
        entries
            .into_sequence()
            .unwrap()
            .into_iter()
            .map(|entry| entry.into_sequence().unwrap().remove(1))
    };
    assert!(pairs(server.query("XRANGE copy - +")).eq(pairs(original)));
}

#[test]
fn an_archive_catches_up_and_joins_the_stream_without_a_seam() {
    let (server, desk) = direct();
    let cron = "replay s --job archive --out a --catch-up";
    for last in [100, 200] {
        server.add_entries("s", last - 99..=last);
        desk.run(cron, 0);
        server.run(&format!("XTRIM s MINID {}", last - 50));
    }
    server.add_entries("s", 201..=300);
    assert!(numbers(&desk.run("replay s --archive a", 0)).into_iter().eq(1..=300));
    assert!(
        numbers(&desk.run("replay s --archive a --since 90-0 --until 260-0 --count 7", 0))
            .into_iter()
            .eq(90..260)
    );
    let resumed =
        (0..5).flat_map(|_| numbers(&desk.run("replay s --archive a --job j --limit 70", 0)));
    assert!(resumed.eq(1..=300));

    let clean = desk.read("a");
    desk.write("saved", format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n").trim_end()));
    assert!(numbers(&desk.run("replay s --archive saved", 0)).into_iter().eq(1..=300));
    for (text, cause) in [
        (&clean[..clean.len() - 9], "bad:200: the last line is cut off"),
        (&clean.repeat(2), "bad:201: 1-0 does not come after"),
    ] {
        desk.write("bad", text);
        assert!(desk.run("replay s --archive bad", 2).says(cause).stdout.is_empty());
    }
    desk.write("late", clean.split_inclusive('\n').skip(170).collect::<String>());
    assert!(numbers(&desk.run("replay s --archive late", 0)).into_iter().eq(150..=300));
    desk.write("other", clean.replace("event", "other"));
    desk.run("replay s --archive other", 5).says("replaced");

    server.run("XTRIM s MINID 250");
    assert!(
        numbers(&desk.run("replay s --archive a", 5).says("between 200-0 and 250-0"))
            .into_iter()
            .eq(1..=200)
    );
    desk.run(&format!("{cron} --allow-gap"), 0).says("between 200-0 and 250-0");
    assert_eq!(desk.rows("a").len(), 251);
}

#[test]
fn a_file_is_never_overwritten_or_extended_by_mistake() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=10);
    desk.write("f", "precious\n");
    desk.run("replay s --job j --out f", 2).says("not empty");
    desk.write("f", "");
    desk.run("replay s --job j --out f --limit 5", 0);
    let half = desk.read("f");
    for (changed, cause) in [
        (half.replace("3", "7"), "was changed"),
        (half[1..].to_owned(), "was changed"),
        (half.clone() + "mine\n", "appended"),
    ] {
        desk.write("f", &changed);
        desk.run("replay s --job j --out f", 2).says(cause);
        assert_eq!(desk.read("f"), changed);
    }
    desk.write("f", half + r#"{"id":"6-0","ti"#);
    desk.run("replay s --job j --out f", 0);
    assert_eq!(desk.read("f"), desk.run("replay s", 0).stdout);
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
