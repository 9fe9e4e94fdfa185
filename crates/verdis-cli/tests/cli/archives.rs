//! Files that `verdis replay` writes, and replays from them.

use serde_json::{Value, json};
use testkit::cmd;

use crate::replay::numbers;
use crate::support::direct;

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
fn a_job_that_left_a_file_empty_does_not_cut_off_another_jobs_lines() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=5);
    desk.run("replay s --job a --out f --where n=9", 0);
    desk.run("replay s --job b --out f --state elsewhere", 0);
    desk.run("replay s --job a --out f --where n=9 --catch-up", 2).says("something else");
    assert_eq!(desk.rows("f").len(), 5);
}

#[test]
fn holes_in_an_archive_are_filled_or_named() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=10);
    desk.run("replay s --key-field event --out thin", 0);
    assert!(numbers(&desk.run("replay s --archive thin --count 3", 0)).into_iter().eq(1..=10));

    let cron = "replay s --job j --out a --catch-up --allow-gap";
    desk.run(cron, 0);
    server.add_entries("s", 11..=30);
    server.run("XTRIM s MINID 21");
    desk.run(cron, 0);
    let stopped = desk.run("replay s --archive a", 5).says("gap between 10-0 and 21-0");
    assert!(numbers(&stopped).into_iter().eq(1..=10));
    assert!(numbers(&desk.run("replay s --archive a --since 21-0", 0)).into_iter().eq(21..=30));

    desk.write("copy", desk.read("a"));
    desk.run("replay s --archive copy", 0).says("cannot be proved complete");
    desk.write("copy.gaps", include_str!("../fixtures/archive-v1.gaps"));
    desk.run("replay s --archive copy", 5).says("a certain gap between 10-0 and 21-0");
}

#[test]
fn a_jobs_file_is_not_written_by_another_replay() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=10);
    desk.run("replay s --job archive --out a --catch-up", 0);
    server.run("XTRIM s MAXLEN 1");
    for flags in ["--out ./a", "--summary a", "--dead-letter a", "--job other --out a"] {
        desk.run(&format!("replay s {flags}"), 2).says("belongs to the job archive");
        assert_eq!(desk.rows("a").len(), 10);
    }
    desk.run("jobs archive --forget", 0);
    desk.run("replay s --out a --overwrite", 0);
    assert_eq!(desk.rows("a").len(), 1);
}

#[test]
fn a_deletion_that_the_archive_fills_casts_no_doubt_on_the_start() {
    let (server, desk) = direct();
    server.add_entries("s", 11..=15);
    desk.run("replay s --out a", 0);
    server.run("XDEL s 13-0");
    let ended = desk.run("replay s --archive a --since 1-0 --allow-gap --summary summary", 0);
    assert!(numbers(&ended).into_iter().eq(11..=15));
    assert_eq!(desk.json("summary")["gaps"] == json!([]), server.is_at_least(7, 0));
}
