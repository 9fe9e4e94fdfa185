//! `verdis run` on CSV, TSV and JSON Lines of objects.

mod advice;
mod bad_rows;
mod earlier_rules;
mod ids;
mod losses;
mod ordinary;
mod workbooks;

use serde_json::json;
use testkit::{Cluster, cmd};

use crate::support::{Desk, data_keys, direct, lines};

const CREDIT: &str = "--command 'INCRBY {{user}} {{amount}}' --id '{{ref}}'";

/// Row `n` adds 1 to a key of its own, so a row that is doubled or lost shows.
fn credits(rows: std::ops::Range<usize>) -> String {
    "ref,user,amount\n".to_owned() + &lines(rows.len(), |n| format!("r{0},u{0},1", rows.start + n))
}

#[test]
fn every_way_of_saving_a_table_gives_the_same_data() {
    let (server, desk) = direct();
    let files = [
        ("a.csv", "user,note\nann,\"a,\"\"b\"\"\nc\"\nbob, 007 \n"),
        (
            "b.csv",
            "\u{feff}June, 2026;;\r\n;;\r\nNote;x;USER\r\n\"a,\"\"b\"\"\nc\";;ann\r\n;;\r\n 007 ;;bob",
        ),
        ("c.tsv", "user\tnote\nann\t\"a,\"\"b\"\"\nc\"\n\nuser\tnote\nbob\t 007 \n"),
        (
            "d",
            "{\"user\": \"ann\", \"note\": \"a,\\\"b\\\"\\nc\"}\r\n\n{\"Note\": \" 007 \", \"user\": \"bob\"}",
        ),
    ];
    for (name, contents) in files {
        desk.write(name, contents);
        desk.run(&format!("run {name} --command 'RPUSH l {{{{user}}}} {{{{note}}}}'"), 0);
        assert_eq!(
            server.query::<Vec<String>>("LRANGE l 0 -1"),
            ["ann", "a,\"b\"\nc", "bob", " 007 "]
        );
        server.run("DEL l");
    }
}

#[test]
fn a_path_leads_into_json_and_a_number_keeps_its_digits() {
    let (server, desk) = direct();
    desk.write("a.jsonl", r#"{"order": {"items": [{"sku": "x\ty"}], "total": 1.50}}"#);
    desk.write("b.csv", "order\n\"{\"\"items\"\":[{\"\"sku\"\":\"\"z\"\"}],\"\"total\"\":2e3}\"");
    let template = "--command 'RPUSH l {{order.items.0.sku}} {{order.total}}'";
    desk.run(&format!("run a.jsonl {template}"), 0);
    desk.run(&format!("run b.csv {template}"), 0);
    desk.run("run a.jsonl --command 'SET k {{order.tax}}'", 2)
        .says("a.jsonl:1: `order.tax` is missing");
    assert_eq!(server.query::<Vec<String>>("LRANGE l 0 -1"), ["x\ty", "1.50", "z", "2e3"]);
}

#[test]
fn bad_rows_are_named_before_anything_is_sent_and_can_be_skipped() {
    let (server, desk) = direct();
    let rows = "r1,ann,1\nr2,bob,\nr3,cy\nr4,1.23E+11,1\nr5,dee,1\nr5,eve,1\nr6,fay,1,000\nr8,hal ,1\n\u{feff}r9,ida,1\nr7,gus,2\n";
    desk.write("f.csv", format!("ref,user,amount\n{rows}"));
    for flags in ["--check", "--once", "--job j --once"] {
        desk.run(&format!("run f.csv {CREDIT} {flags}"), 2)
            .says("f.csv:3: `amount` is empty")
            .says("f.csv:4: `amount` is missing")
            .says("f.csv:5: `user` is 1.23E+11")
            .says("f.csv:6: line 7 has the same id")
            .says("f.csv:7: line 6 has the same id")
            .says("f.csv:8: the row has more cells")
            .says("f.csv:9: `user` has a space")
            .says("f.csv:10: `ref` starts or ends with an invisible");
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
    desk.run(&format!("run f.csv {CREDIT} --skip-bad-lines --summary s"), 1)
        .says("f.csv:3-10: skipped");
    assert_eq!(desk.counts("s", ["confirmed", "skipped"]), [2, 8]);
    assert_eq!((server.number("ann"), server.number("gus"), data_keys(&server)), (1, 2, 2));
}

#[test]
fn a_table_that_does_not_fit_its_flags_is_refused() {
    let (server, desk) = direct();
    desk.write("f.csv", "ref,user,amount\nr1,ann,1\n");
    desk.write("twice.csv", "ref,user,amount,Amount\nr1,ann,1,2\n");
    for (line, cause) in [
        (format!("twice.csv {CREDIT}"), "twice.csv:1: the column `amount` is repeated"),
        ("f.csv --command 'SET {{user}} {{sum}}'".into(), "no header has the column `sum`"),
        ("f.csv --command 'SET {{user}} 1' --once".into(), "--once needs --id"),
        ("f.csv --command 'SET {{user}} 1' --id ref --once".into(), "--id names no column"),
        ("f.csv --command MULTI --command 'DEL {{user}}'".into(), "--command: MULTI"),
        ("f.csv --command 'SET {{user}} 1' --retry-failed".into(), "--retry-failed needs"),
    ] {
        desk.run(&format!("run {line}"), 2).says(cause);
    }
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[test]
fn check_shows_the_first_commands_as_they_would_be_sent() {
    let (server, desk) = direct();
    desk.write("f.csv", credits(0..100).replace("u0", "ann léa"));
    let checked = desk.run(&format!("run f.csv {CREDIT} --once --check"), 0).says("100 commands");
    let shown: Vec<_> = checked.stdout.lines().collect();
    assert_eq!((shown.len(), shown[0]), (5, r#"f.csv:2: INCRBY "ann léa" 1  (id r0)"#));
    assert_eq!(server.query::<i64>("DBSIZE"), 0);
}

#[test]
fn the_failed_rows_are_a_table_that_can_be_mended_and_sent() {
    let (server, desk) = direct();
    server.run("SADD bob wrong-type");
    desk.write("f.csv", "Title\r\nref;user;amount;why\r\nr1;ann;1;\r\nr2;bob;12;\"a\nb\"\r\n");
    desk.run(&format!("run f.csv {CREDIT} --once --failed-out failed.csv"), 1)
        .says("f.csv:4: failed");
    assert_eq!(desk.read("failed.csv"), "ref;user;amount;why\r\nr2;bob;12;\"a\nb\"\r\n");
    desk.write("failed.csv", desk.read("failed.csv").replace("bob", "rob"));
    desk.run(&format!("run failed.csv {CREDIT} --once"), 1)
        .says("IDCONFLICT")
        .says("add --retry-failed");
    for _ in 0..2 {
        desk.run(&format!("run failed.csv {CREDIT} --once --retry-failed"), 0);
    }
    assert_eq!((server.number("ann"), server.number("rob")), (1, 12));

    let failing = r#"{"ref": 8, "user": "bob", "amount": 1}"#;
    desk.write("g.jsonl", format!("{}\n{failing}\n", json!({"ref": 7, "user": "cy", "amount": 1})));
    desk.run(&format!("run g.jsonl {CREDIT} --failed-out failed.jsonl"), 1);
    assert_eq!(desk.read("failed.jsonl"), format!("{failing}\n"));
}

#[test]
fn the_failed_rows_stay_text_in_a_spreadsheet_and_repeat_no_effect() {
    let (server, desk) = direct();
    server.run("MSET 007 text log:half text");
    desk.write("f.csv", "user,note\n007,=1+1\nhalf,x\n");
    server.run("SET log:007 text");
    let flags = "--command 'RPUSH {{user}} {{note}}' --command 'RPUSH log:{{user}} {{note}}'";
    desk.run(&format!("run f.csv {flags} --failed-out failed.csv"), 1).says("leaves out 1 row");
    assert_eq!(Vec::from_iter(desk.read("failed.csv").lines().skip(1)), ["'007,'=1+1,"]);
    server.run("DEL 007 log:007");
    desk.run(&format!("run failed.csv {flags}"), 0);
    assert_eq!(server.query::<Vec<String>>("LRANGE 007 0 -1"), ["=1+1"]);
    assert_eq!(server.query::<Vec<String>>("LRANGE half 0 -1"), ["x"]);
}

#[test]
fn the_record_names_the_file_and_when_each_row_first_applied() {
    let (server, desk) = direct();
    desk.write("f.csv", credits(0..1));
    let line = format!("run f.csv {CREDIT} --once --summary s --show-values");
    desk.run(&format!("{line} --report r"), 0);
    let (summary, first) = (desk.json("s"), desk.rows("r").remove(0));
    assert_eq!(
        (&summary["file"], &summary["digest"], &summary["target"]),
        (
            &json!("f.csv"),
            &json!("sha256:f67cf5f248a9ac1b4946e4aa76b0bd6250f43cbb5a17bd6e7cdd93ed9f11964f"),
            &json!(format!("127.0.0.1:{}, database 0", server.port()))
        )
    );
    let times = [&summary["started"], &first["applied"], &summary["finished"]];
    assert!(times.map(|time| time.as_str().unwrap()).is_sorted(), "{times:?}");
    assert_eq!(first["arguments"], json!(["INCRBY", "u0", "1"]));
    for flags in ["", "--job j"] {
        desk.run(&format!("{line} --report r {flags}"), 0);
        assert_eq!(desk.rows("r")[0]["applied"], first["applied"]);
    }
    let applied = first["applied"].as_str().unwrap();
    assert_eq!(desk.run(&line, 0).stdout, format!("f.csv:2: 1 from INCRBY u0 1 at {applied}\n"));
}

#[test]
fn a_table_spreads_over_a_cluster_and_the_commands_of_a_row_stay_together() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    desk.write("f.csv", credits(0..300));
    let group = "--command 'INCRBY {{{user}}} {{amount}}' --command 'RPUSH log:{{{user}}} {{ref}}'";
    let by_id = "--id '{{ref}}' --once";
    for flags in ["", "--job a", "--job b --once", by_id, by_id, &format!("{by_id} --job c")] {
        desk.run(&format!("run f.csv {group} {flags}"), 0);
    }
    for n in 0..300 {
        let held = [format!("GET {{u{n}}}"), format!("LLEN log:{{u{n}}}")];
        assert_eq!(held.map(|line| cluster.query::<i64>(&line)), [4, 4]);
    }
    let apart = "--command 'INCR {{user}}' --command 'INCR log:{{user}}'";
    desk.run(&format!("run f.csv {apart} --check"), 2)
        .says("f.csv:2: its keys are in different slots");
    desk.try_run(&format!("run f.csv {apart} --id 'x{{{{ref}}}}' --once"));
    let sizes = cluster
        .nodes
        .iter()
        .map(|node| node.try_query::<Vec<String>>(&cmd("KEYS u*")).unwrap().len());
    assert_eq!(sizes.sum::<usize>(), 0);
}
