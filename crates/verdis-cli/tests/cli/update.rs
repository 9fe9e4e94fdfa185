//! `verdis update` and `verdis audit`.

use serde_json::json;
use testkit::{cmd, wait_until};
use verdis::drill::Fault;

use crate::support::{Rig, direct};

#[test]
fn the_value_passes_byte_for_byte_and_keeps_its_time_to_live() {
    let (server, desk) = direct();
    let value = b"a\0\xff\n".repeat(200_000);
    server.try_query::<()>(cmd("SET k").arg(&value).arg("EX").arg(1000)).unwrap();
    desk.run("update k --summary s -- sh -c 'cat; printf b'", 0);
    assert!(
        server.query::<Vec<u8>>("GET k") == [&value[..], b"b"].concat()
            && server.query::<i64>("TTL k") > 900
    );
    assert_eq!(
        desk.json("s"),
        json!({"outcome": "committed", "duplicate": false, "attempts": 1, "conflicts": []})
    );
}

#[test]
fn what_would_lose_data_needs_a_flag() {
    let (server, desk) = direct();
    desk.run("update k -- echo 1", 2).says("--create");
    desk.run("update k --create -- sh -c 'wc -c | tr -d \" \\n\"'", 0);
    desk.run("update k --summary s -- sh -c 'echo half; exit 3'", 1);
    desk.run("update k -- true", 1).says("--allow-empty");
    desk.run("update k -- no-such-program", 1);
    assert_eq!(
        (server.query::<String>("GET k").as_str(), &desk.json("s")["outcome"]),
        ("0", &json!("abandoned"))
    );
    desk.run("update k --allow-empty -- true", 0);
    assert_eq!(server.query::<String>("GET k"), "");
    server.run("SADD set x");
    desk.run("update set -- cat", 2).says("--field");
    desk.run(&format!("update k -p {} -- cat", testkit::free_port()), 4);
}

#[test]
fn conflicts_name_their_keys_and_writers() {
    let (server, desk) = direct();
    server.run("SET k 1");
    desk.write("other.jsonl", r#"{"op": "fix-7", "command": ["SET", "rate", "2"]}"#);
    let program = |flags| format!("sh -c '\"$VERDIS\" run other.jsonl {flags}; echo 2'");
    desk.run(
        &format!("update k --watch rate --attempts 2 --summary s -- {}", program("--actor ops")),
        6,
    )
    .says("rate")
    .says("ops");
    let summary = desk.json("s");
    let (conflict, writer) = (&summary["conflicts"][1], &summary["conflicts"][1]["writers"][0]);
    assert_eq!(
        (&summary["outcome"], &summary["attempts"], &conflict["keys"]),
        (&json!("conflict"), &json!(2), &json!(["rate"]))
    );
    assert_eq!([&writer["actor"], &writer["op"], &writer["command"]], ["ops", "fix-7", "SET"]);

    desk.run(&format!("update k --watch rate --attempts 1 --summary s -- {}", program("")), 6);
    assert_eq!((&desk.json("s")["conflicts"][0]["writers"], server.number("k")), (&json!([]), 1));

    desk.run("update rate --actor 'me\u{1b}[2J' -- echo 3", 0);
    let trail = desk.run("audit rate", 0).stdout;
    assert!(
        trail.lines().count() == 3
            && trail.contains("ops  SET  fix-7")
            && !trail.contains('\u{1b}'),
        "{trail}"
    );
    assert_eq!(desk.run("audit rate --json", 0).rows()[0]["actor"], "ops");
}

#[test]
fn a_lost_commit_is_unknown_unless_it_has_an_id() {
    let rig = Rig::start();
    rig.server.run("SET k x");
    for (fired, (flags, code, outcome)) in
        (1..).zip([("", 3, "unknown"), ("--once a", 0, "committed")])
    {
        rig.drill.inject(Fault::lose_reply("EXEC"));
        rig.desk.run(&format!("update k {flags} --summary s -- sh -c 'cat; printf x'"), code);
        rig.settle(fired);
        assert_eq!(rig.desk.json("s")["outcome"], outcome);
    }
    rig.desk.run("update k --once a --summary s -- touch ran", 0);
    assert_eq!(rig.desk.json("s")["duplicate"], true);
    assert!(rig.server.query::<String>("GET k") == "xxx" && !rig.desk.path("ran").exists());
}

#[test]
fn a_signal_abandons_the_update() {
    let (server, desk) = direct();
    let running = desk.spawn("update k --create -- sh -c 'touch started; exec sleep 600'");
    wait_until("the program runs", || desk.path("started").exists());
    running.signal("TERM");
    assert_eq!((running.wait(), server.query::<i64>("DBSIZE")), (Some(4), 0));
}

#[test]
fn a_repeat_reports_that_the_commit_is_still_not_durable() {
    let (server, desk) = direct();
    let command =
        "update k --create --once id --wait-replicas 1 --wait-timeout 10ms --summary s -- echo new";
    desk.run(command, 7);
    desk.run(command, 7);
    assert_eq!(desk.json("s")["duplicate"], true);
    assert_eq!(server.query::<String>("GET k"), "new");
}

#[test]
fn the_id_of_a_batch_is_no_commit() {
    let (server, desk) = direct();
    desk.write("f", r#"{"op":"p1","command":["INCR","n"]}"#);
    desk.run("run f --once", 0);
    server.run("SET k 5");
    desk.run("update k --once p1 -- tr 5 6", 2).says("IDCONFLICT");
    assert_eq!(server.number("k"), 5);
}

#[test]
fn an_id_belongs_to_one_key() {
    let (server, desk) = direct();
    desk.run("update u1 --create --once id -- echo new", 0);
    desk.run("update u1 --create --once id --summary s -- echo new", 0);
    assert_eq!(desk.json("s")["duplicate"], true);
    desk.run("update u2 --create --once id -- echo new", 2).says("IDCONFLICT");
    desk.run("update u1 -n 1 --create --once id -- echo new", 2).says("IDCONFLICT");
    assert_eq!(server.query::<i64>("EXISTS u2"), 0);
}

#[test]
fn a_field_changes_alone_and_keeps_its_time_to_live() {
    let (server, desk) = direct();
    server.run("HSET h a 10 b 20");
    let has_field_ttl = server.try_query::<()>(&cmd("HEXPIRE h 1000 FIELDS 1 a")).is_ok();
    for flags in ["", "--once id", "--once id"] {
        desk.run(&format!("update h --field a --trim {flags} -- sh -c 'expr $(cat) + 1'"), 0);
    }
    desk.run("update h --field b --once id -- echo 0", 2).says("IDCONFLICT");
    desk.run("update h --field c -- echo 1", 2).says("--create");
    desk.run("update h --field c --create --trim -- echo 1", 0);
    desk.run("update h -- cat", 2).says("add --field");
    assert_eq!(server.query::<Vec<String>>("HMGET h a b c"), ["12", "20", "1"]);
    assert!(!has_field_ttl || server.query::<[i64; 1]>("HTTL h FIELDS 1 a")[0] > 900);
}

#[test]
fn a_dry_run_shows_the_change_and_writes_nothing() {
    let (server, desk) = direct();
    server.run("SET n 10");
    let ended = desk.run("update n --dry-run --once id --actor me --summary s -- echo 11", 0);
    assert_eq!(
        (ended.stdout.as_str(), &desk.json("s")["outcome"]),
        ("- 10\n+ 11\n", &json!("dry_run"))
    );
    assert_eq!((server.number("n"), server.query("DBSIZE")), (10, 1));
}

#[test]
fn a_value_gains_no_newline_and_keeps_one_that_it_had() {
    let (server, desk) = direct();
    desk.run("update n --create -- echo 10", 0);
    desk.run("update n -- echo 11", 0);
    assert_eq!(server.query::<i64>("INCR n"), 12);
    server.run("SET n x");
    desk.run(r"update n -- printf '\377\n'", 0);
    assert_eq!(server.query::<Vec<u8>>("GET n"), b"\xff\n");
    desk.run("update n -- echo 13", 0);
    assert_eq!(server.query::<String>("GET n"), "13\n");
    desk.run("update n --trim -- echo 14", 0);
    assert_eq!(server.query::<String>("GET n"), "14");
}

#[test]
fn null_replaces_json_only_on_request() {
    let (server, desk) = direct();
    server.run("SET n [1]");
    for flags in ["", "--trim", "--dry-run"] {
        desk.run(&format!("update n {flags} -- echo null"), 1).says("--allow-empty");
        assert_eq!(server.query::<String>("GET n"), "[1]");
    }
    desk.run("update n --allow-empty -- echo null", 0);
    assert_eq!(server.query::<String>("GET n"), "null");
}
