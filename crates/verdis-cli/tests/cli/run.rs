//! `verdis run` without a job.

mod append_only;
mod bad_lines;
mod limits;
mod warnings;

use std::process::Stdio;

use serde_json::json;
use testkit::{Certificates, Server, free_port, wait_until};
use verdis::drill::Fault;

use crate::support::{Desk, Ended, Rig, direct, lines};

#[test]
fn failures_name_their_line_and_reports_hold_no_values() {
    let (server, desk) = direct();
    desk.write(
        "f.txt",
        "# don't rerun\n\nSET color #fff\nINCR color\nNOSUCH secret\nSETNX color secret\nGET color",
    );
    let ended = desk
        .run("run f.txt --report r --summary s", 1)
        .says("f.txt:4: failed: ERR")
        .says("2 confirmed, 1 unmet, 2 failed, 0 unknown, 0 not run");
    assert_eq!(server.query::<String>("GET color"), "#fff");
    assert_eq!(
        desk.counts("s", ["confirmed", "unmet", "failed", "unknown", "not_run"]),
        [2, 1, 2, 0, 0]
    );
    let rows = desk.rows("r");
    let expected = json!({
        "index": 1, "line": 4, "batch": rows[0]["batch"], "op": null, "command": "INCR", "key_id": rows[0]["key_id"],
        "verdict": "failed", "attempts": 1, "error": "ERR", "effects_possible": false,
    });
    assert_eq!(rows[1], expected);
    assert!(
        ["secret", "color", "#fff"]
            .iter()
            .all(|value| !(desk.read("r") + &ended.stderr + &ended.stdout).contains(value))
    );

    desk.write("g", "SET n 9223372036854775806\nINCR n\nSET \"\\xff\" \"\\xfe\"\nMGET \"\\xff\" none\nLPUSH n x\nSETNX n 1");
    desk.run("run g --report r --show-values", 1);
    let rows = desk.rows("r");
    assert_eq!((&rows[1]["key"], &rows[1]["reply"]), (&json!("n"), &json!(i64::MAX)));
    assert_eq!(
        (&rows[3]["key"], &rows[3]["reply"]),
        (&json!({"base64": "/w=="}), &json!([{"base64": "/g=="}, null]))
    );
    assert!(rows[4]["message"].as_str().unwrap().starts_with("WRONGTYPE Operation"));
    desk.write("unmet", "SETNX n 1");
    assert_eq!(desk.run("run unmet --show-values", 0).stdout, "unmet:1: 0\n");
    desk.run("run unmet --strict", 1).says("unmet:1: unmet");
}

#[test]
fn every_format_gives_the_same_data() {
    let (server, desk) = direct();
    let files = [
        ("a.txt", "\u{feff}rpush\tl \"a b\"  7\r\n\r\n"),
        ("b.txt", "*4\r\n$5\r\nRPUSH\r\n$1\r\nl\r\n$3\r\na b\r\n$1\r\n7\r\n"),
        ("c.JSONL", "\u{feff}[\"RPUSH\", \"l\", {\"base64\": \"YSBi\"}, 7]\r\n"),
        ("d", "\n{\"op\": \"x\", \"command\": [\"RPUSH\", \"l\", \"a b\", \"7\"]}"),
    ];
    for (name, contents) in files {
        desk.write(name, contents);
        desk.run(&format!("run {name}"), 0);
        assert!(
            desk.command("run -")
                .stdin(std::fs::File::open(desk.path(name)).unwrap())
                .status()
                .unwrap()
                .success()
        );
    }
    assert_eq!(server.query::<Vec<String>>("LRANGE l 0 -1"), ["a b", "7"].repeat(8));
    desk.run("run a.txt --format jsonl", 2);
    desk.write("empty", "");
    desk.run("run empty --summary s", 0);
    assert_eq!(desk.json("s")["confirmed"], 0);
}

#[test]
fn bad_input_anywhere_means_that_nothing_is_sent() {
    let (server, desk) = direct();
    desk.write(
        "big",
        lines(100_000, |index| {
            if index == 59_999 { "SET name O'Brien".into() } else { format!("INCR k{index}") }
        }),
    );
    desk.run("run big", 2).says("big:60000: a single quote is never closed");
    let rows = [
        ("INCR n\nMULTI\nINCR n", "f:2: this MULTI is never closed"),
        ("INCR n\nEXEC", "f:2: EXEC without MULTI"),
        ("INCR n\nMULTI\nINCR n\nSELECT 1\nEXEC", "f:4: SELECT inside MULTI"),
        ("INCR n\nMULTI\nINCR n\nsubscribe c\nEXEC", "f:4: SUBSCRIBE cannot be sent"),
        ("INCR n\nDEL a # note", "f:2: a lone #"),
        (
            "*2\r\n$4\r\nINCR\r\n$1\r\nn\r\n*2\r\n$4\r\nECHO\r\n$100\r\nabc",
            "f:2: the file ends at byte offset 44",
        ),
    ];
    for (contents, message) in rows {
        desk.write("f", contents);
        desk.run("run f", 2).says(message);
    }
    desk.write("f", "INCR n");
    assert_eq!(desk.run("run f --check --json", 0).rows()[0]["commands"], 1);
    desk.run("run missing", 2).says("cannot read missing");
    desk.run("run f --report ./f", 2).says("the same file");
    desk.run("run f --report no/such/folder", 2);
    assert_eq!((server.query::<i64>("DBSIZE"), desk.read("f").as_str()), (0, "INCR n"));
}

#[test]
fn blocks_stay_whole_and_their_brackets_have_rows() {
    let (server, desk) = direct();
    desk.write(
        "f",
        "MULTI\nINCR a\nLPUSH a x\nINCR a\nEXEC\nmulti\nINCR b\nGET\nexec\nMULTI\nEXEC\nINCR c",
    );
    for flags in ["--window 1", "", "--job j --once"] {
        server.run("FLUSHALL");
        desk.run(&format!("run f --report r {flags}"), 1)
            .says("f:3: failed: WRONGTYPE")
            .says("f:9: failed: EXECABORT");
        assert_eq!(desk.letters("r"), "CCFCCCNFFCCC", "{flags}");
        assert_eq!(["a", "b", "c"].map(|key| server.number(key)), [2, 0, 1]);
    }
}

#[test]
fn select_works_and_a_failed_one_stops_the_run() {
    let (server, desk) = direct();
    desk.write("f", "INCR n\nSELECT 2\nINCRBY n 5\nLPUSH n x\nSELECT 99\nINCR n\nSELECT 0\nINCR n");
    let ended = desk.run("run f --report r --failed-out failed", 4);
    assert_eq!((desk.letters("r").as_str(), server.number("n")), ("CCCFFNNN", 1));
    assert_eq!(ended.suggestion(), "run f --lines 5-8 --report r-2 --failed-out failed-2");
    let kept: Vec<_> = desk
        .read("failed")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(String::from)
        .collect();
    assert_eq!(kept, ["SELECT 2", "LPUSH n x", "SELECT 99"]);
    assert_eq!(desk.run("run f --lines 3 --show-values", 0).stdout, "f:3: 10\n");
}

#[test]
fn a_block_may_open_with_select_as_in_an_append_only_file() {
    let block = |database| format!("MULTI\nSELECT {database}\nINCR n\nINCR n\nEXEC\n");
    let file = block(1) + "INCR n\n" + &block(0) + &block(99) + &block(0);
    for flags in ["", "--job j", "--job j --once"] {
        let (server, desk) = direct();
        desk.write("f", &file);
        let ended = desk.try_run(&format!("run f --report r {flags}"));
        assert_eq!(desk.letters("r"), "C".repeat(11) + &"N".repeat(10), "{}", ended.stderr);
        assert_eq!((ended.code, server.number("n")), (Some(4), 2));
        server.run("SELECT 1");
        assert_eq!(server.number("n"), 3);
    }
}

#[test]
fn a_select_behind_a_denied_multi_is_not_run() {
    let (server, desk) = direct();
    server.run("ACL SETUSER app on >pw ~* +@all -multi");
    desk.write("f", "MULTI\nSELECT 1\nINCR n\nEXEC");
    desk.try_run("run f --report r --user app -a pw");
    assert_eq!((desk.letters("r").as_str(), server.calls("incr")), ("FNNN", 0));
}

#[test]
fn no_output_takes_the_place_of_the_state_file() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=1);
    desk.write("f", "INCR n");
    desk.run("run f --job j", 0);
    for line in ["run f --report state.db", "replay s --out state.db"] {
        desk.run(line, 2).says("the same file");
    }
    desk.run("run f --job j", 0).says("already finished");
}

#[test]
fn select_survives_a_reconnect() {
    let (server, desk) = direct();
    desk.write("f", "SELECT 3\nINCR n\nINCR n");
    let running = desk.spawn("run f --rate 1 --show-values");
    wait_until("the first INCR has run", || server.calls("incr") == 1);
    server.run("CLIENT KILL TYPE normal");
    assert_eq!((running.wait(), server.number("n")), (Some(0), 0));
    assert!(desk.read("stdout").ends_with("f:3: 2\n"));
}

#[test]
fn the_failed_file_repeats_no_effect() {
    let (server, desk) = direct();
    desk.write("f", "SET t x\nINCR t\nEVAL \"redis.call('INCR','e') error()\" 0\nMULTI\nINCR ok\nHSET t \"a b\" 1\nEXEC");
    desk.run("run f --failed-out failed", 1).says("it may have changed data first");
    let kept: Vec<_> = desk
        .read("failed")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(String::from)
        .collect();
    assert_eq!(kept, ["INCR t", "MULTI", "HSET t \"a b\" 1", "EXEC"]);
    desk.run("run failed", 1);
    assert_eq!((server.number("e"), server.number("ok")), (1, 1));
}

#[test]
fn a_cut_stops_the_run_and_says_how_to_go_on() {
    let rig = Rig::start();
    rig.desk.write("f", lines(1000, |index| format!("INCR k{index}")));
    rig.drill.inject(Fault::lose_reply("INCR").after(400));
    let ended = rig
        .desk
        .run("run f --window 100 --report r", 3)
        .says("f:401-500: unknown")
        .says("f:501-1000: not run");
    rig.settle(1);
    assert_eq!(rig.desk.letters("r"), "C".repeat(400) + &"U".repeat(100) + &"N".repeat(500));
    assert_eq!(rig.server.calls("incr"), 500);
    rig.desk.run(ended.suggestion(), 0);
    assert_eq!((rig.server.calls("incr"), rig.server.query::<i64>("DBSIZE")), (1000, 1000));
}

#[test]
fn max_errors_stops_new_lines_only() {
    let (server, desk) = direct();
    desk.write("f", "INCR n\nLPUSH n x\nINCR n\nINCR n");
    desk.run("run f --max-errors 1 --window 1 --report r", 4).says("--max-errors");
    assert_eq!((desk.letters("r").as_str(), server.number("n")), ("CFNN", 1));
    desk.run("run f --max-errors 1 --report r", 1);
    assert_eq!(desk.letters("r"), "CFCC");
}

#[test]
fn a_signal_waits_for_replies_and_a_second_one_does_not() {
    let (server, desk) = direct();
    desk.write("f", lines(100_000, |_| "INCR n".into()));
    for signal in ["INT", "TERM"] {
        server.run("DEL n");
        let running = desk.spawn("run f --rate 500 --summary s");
        wait_until("it has started", || server.number("n") > 0);
        running.signal(signal);
        assert_eq!(running.wait(), Some(4));
        assert_eq!(
            (&desk.json("s")["confirmed"], &desk.json("s")["unknown"]),
            (&json!(server.number("n")), &json!(0))
        );
    }
    desk.write("f", "BLPOP q 0");
    let running = desk.spawn("run f");
    wait_until("it blocks", || server.info("blocked_clients") == "1");
    running.signal("INT");
    wait_until("it has heard", || desk.read("stderr").contains("stopping"));
    running.signal("INT");
    assert_eq!(running.wait(), Some(3));
}

#[test]
fn an_unreachable_server_and_a_closed_stdout_are_reported_calmly() {
    let (server, desk) = direct();
    desk.write("f", lines(5000, |_| "INCR n".into()));
    let ended = desk
        .run(&format!("run f -p {} -a hunter2 --report r", free_port()), 4)
        .says("f:1-5000: not run: cannot connect");
    assert!(desk.letters("r") == "N".repeat(5000) && !ended.stderr.contains("hunter2"));

    let mut child = desk.command("run f --report -").stdout(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    assert_eq!(
        (Ended::from(child.wait_with_output().unwrap()).code, server.number("n")),
        (Some(0), 5000)
    );
}

#[test]
fn the_flags_of_redis_cli_reach_the_server() {
    let certificates = Certificates::generate();
    let server = Server::with(&[
        &certificates.server_config(),
        "unixsocket {dir}/s",
        "user app on >pw ~* +@all",
    ]);
    let desk = Desk::new(format!("redis://127.0.0.1:{}", free_port()));
    desk.write("f", "INCR n");
    let [ca, cert, key] =
        ["ca", "cert", "key"].map(|name| certificates.path(name).display().to_string());
    let (port, tls_port) = (server.port(), server.tls_url().rsplit(':').next().unwrap().to_owned());
    desk.run(&format!("run f -h localhost -p {port} --user app -a pw --timeout 500ms"), 0);
    desk.run(&format!("run f -s {}/s", server.folder().display()), 0);
    desk.run(&format!("run f -p {tls_port} --tls --cacert {ca} --cert {cert} --key {key}"), 0);
    desk.run(&format!("run f -u {} -n 1", server.url()), 0);
    let mut by_variables = desk.command("run f --user app");
    assert!(
        by_variables
            .env_remove("VERDIS_URL")
            .env("REDIS_URL", server.url())
            .env("REDISCLI_AUTH", "pw")
            .status()
            .unwrap()
            .success()
    );
    desk.run(&format!("run f -p {port} --user app -a wrong"), 2);
    desk.run(&format!("run f -p {port} -n 99"), 2);
    desk.run(&format!("run f -p {port} --timeout 5"), 2).says("unit");
    assert_eq!(server.number("n"), 4);
    assert!(desk.run("run -h", 0).stdout.contains("--report"));
}

#[test]
fn a_shortfall_in_durability_is_no_failure() {
    let (server, desk) = direct();
    desk.write("f", "INCR n");
    desk.run("run f --wait-replicas 1 --wait-timeout 50ms --report r", 7)
        .says("not as durably as asked");
    assert_eq!(
        (desk.letters("r").as_str(), &desk.rows("r")[0]["durable"], server.number("n")),
        ("C", &json!(false), 1)
    );
}

#[test]
fn waiting_for_fsync_works_or_is_refused_before_any_write() {
    let server = testkit::Server::with(&["appendonly yes", "appendfsync always"]);
    let desk = crate::support::Desk::new(server.url());
    desk.write("f", "INCR n");
    let (exit, count) = if server.is_at_least(7, 2) { (0, 1) } else { (2, 0) };
    desk.run("run f --wait-aof --wait-timeout 1m", exit);
    assert_eq!(server.number("n"), count);
}

#[test]
fn resp_after_a_line_of_text_is_read_as_the_server_would() {
    let (server, desk) = direct();
    server.run("SET kept 1");
    let set = "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$8\r\nFLUSHALL\r\n";
    desk.write("f.txt", format!("SELECT 0\n{set}INCR k\n"));
    desk.run("run f.txt", 1).says("f.txt:9: failed");
    assert_eq!(server.query::<String>("GET k"), "FLUSHALL");
    for (rest, message) in
        [(set.replace('\r', ""), "CRLF"), (set.replace("*3", "*2"), "expected `*`")]
    {
        desk.write("f.txt", format!("SELECT 0\n{rest}"));
        desk.run("run f.txt --format text", 2).says(message);
    }
    assert_eq!(server.number("kept"), 1);
}

#[test]
fn an_id_that_failed_is_not_said_to_have_applied() {
    let (_server, desk) = direct();
    desk.write("f", r#"{"op": "id", "command": ["INCRBY", "n", "x"]}"#);
    desk.run("run f --once", 1);
    let again =
        desk.run("run f --once", 1).says("f:1: failed before").says("1 line had failed before");
    assert!(!again.stderr.contains("applied"));
}

#[test]
fn the_failed_file_names_a_command_that_wrote_in_part_and_does_not_repeat_it() {
    let (_server, desk) = direct();
    let partly = "BITFIELD k OVERFLOW FAIL INCRBY u8 0 1 INCRBY u2 8 9";
    desk.write("f", format!("{partly}\nSETNX k 1"));
    desk.run("run f --failed-out failed --report r", 0);
    let failed = desk.read("failed");
    assert_eq!(failed.lines().skip(1).collect::<Vec<_>>(), [format!("# {partly}")]);
    assert_eq!(
        (desk.letters("r").as_str(), &desk.rows("r")[0]["effects_possible"]),
        ("MM", &json!(true))
    );
}
