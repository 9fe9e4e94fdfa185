//! What scripts rely on: flags, exit codes, JSON fields, and the rights that the manual lists.

use std::collections::HashMap;

use serde_json::Value;
use testkit::{Server, pipe, wait_until};
use verdis::drill::Fault;
use verdis::redis::FromRedisValue;

use crate::support::{Desk, Rig, direct};

/// The paths of all its fields.
fn fields(value: &Value) -> Vec<String> {
    let within = |(name, inner): (&String, &Value)| {
        let inner = fields(inner.get(0).unwrap_or(inner));
        match &inner[..] {
            [] => vec![name.clone()],
            _ => inner.iter().map(|field| format!("{name}.{field}")).collect(),
        }
    };
    value.as_object().into_iter().flatten().flat_map(within).collect()
}

#[track_caller]
fn has_fields(value: &Value, expected: &str) {
    let (mut found, mut expected) =
        (fields(value), expected.split_whitespace().collect::<Vec<_>>());
    found.sort_unstable();
    expected.sort_unstable();
    assert_eq!(found, expected);
}

#[test]
fn the_flags_are_those_of_the_fixture() {
    let desk = Desk::new(String::new());
    let mut found = String::new();
    let overview = desk.run("--help", 0).stdout;
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = listed
        .take_while(|line| !line.is_empty())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "completions", "help"].contains(name));
    for command in commands {
        let help = desk.run(&format!("{command} --help"), 0).stdout;
        let is_flag = |line: &&str| line.starts_with("  -") || line.starts_with("      --");
        for flag in help.lines().filter(is_flag).filter_map(|line| line.trim().split("  ").next()) {
            found += &format!("{command} {flag}\n");
        }
    }
    assert_eq!(found, include_str!("../fixtures/flags.txt"));
    assert!(desk.run("--version", 0).stdout.starts_with("verdis "));
    assert!(desk.run("completions bash", 0).stdout.contains("--allow-gap"));
}

#[test]
fn each_exit_code_has_its_meaning() {
    let rig = Rig::start();
    let Rig { desk, server, .. } = &rig;
    desk.write("good", "INCR n");
    desk.write("bad", "LPUSH n x");
    server.add_entries("s", 1..=9);
    server.run("XTRIM s MAXLEN 1");
    desk.run("run good", 0);
    desk.run("run bad", 1);
    desk.run("run absent", 2);
    rig.drill.inject(Fault::lose_reply("INCR"));
    desk.run("run good", 3);
    rig.settle(1);
    desk.run(&format!("run good -u redis://127.0.0.1:{}", testkit::free_port()), 4);
    desk.run("replay s --since 1-0", 5);
    desk.run("update n --attempts 1 -- sh -c '\"$VERDIS\" run good; echo 1'", 6);
    desk.run("run good --wait-replicas 1 --wait-timeout 10ms", 7);
}

#[test]
fn the_json_of_run_update_and_their_records_keeps_its_fields() {
    let (_server, desk) = direct();
    desk.write("f", "{\"op\": \"id\", \"command\": [\"INCR\", \"n\"]}\n{\"op\": \"x\", \"command\": [\"LPUSH\", \"n\", \"x\"]}");
    let row = "index line batch op command key_id verdict attempts error";
    desk.run("run f --once --report r --summary s", 1);
    has_fields(&desk.rows("r")[0], row);
    has_fields(
        &desk.json("s"),
        "confirmed unmet failed unknown not_run file digest target started finished new remembered_until",
    );
    desk.run("run f --once --report r --show-values", 1);
    has_fields(
        &desk.rows("r")[1],
        &format!("{row} duplicate effects_possible key reply message arguments applied"),
    );
    has_fields(
        &desk.run("run f --once --check --json", 0).rows()[0],
        "file commands bad applied failed new lost unknown lines.applied lines.failed applied_at",
    );
    has_fields(&desk.run("receipt id", 0).rows()[0], "id state written expires replies");

    desk.run(
        "update n --attempts 1 --summary s -- sh -c '\"$VERDIS\" run f --job j --actor me; echo 1'",
        6,
    );
    let record = "key time actor op command";
    let writers: String =
        record.split(' ').map(|field| format!(" conflicts.writers.{field}")).collect();
    has_fields(
        &desk.json("s"),
        &format!("outcome duplicate attempts conflicts.keys conflicts.expired {writers}"),
    );
    has_fields(&desk.run("audit n --json", 0).rows()[0], record);
    has_fields(
        &desk.run("jobs --json", 0).rows()[0],
        "name kind subject state done progress updated lag lag_ms checked",
    );
}

#[test]
fn the_json_of_replay_blame_and_drill_keeps_its_fields() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=9);
    server.run("XTRIM s MAXLEN 1");
    let replayed = desk.run("replay s --since 1-0 --allow-gap --summary s", 0);
    has_fields(&replayed.rows()[0], "id time fields.n fields.event");
    has_fields(
        &desk.json("s"),
        "delivered would_deliver duplicates filtered unreadable failed last_id finished provable
         greatest_lateness_ms gaps.after gaps.before gaps.certainty gaps.replaced",
    );
    desk.run("consume s --group g --dry-run --summary s", 0);
    has_fields(
        &desk.json("s"),
        "consumer delivered would_deliver duplicates filtered failed left_pending claimed pending
         waiting outages drained gaps",
    );

    let blame = desk.spawn("blame --json --for 5m");
    wait_until("it is watching", || desk.read("stderr").contains("watching"));
    pipe(&["WATCH k", "SET k 1", "MULTI", "SET k 2", "EXEC"])
        .exec(&mut server.connect().unwrap())
        .unwrap();
    blame.signal("INT");
    assert_eq!(blame.wait(), Some(0));
    has_fields(
        &desk.rows("stdout")[0],
        "time victim.addr victim.name key database certainty cause
         writer.addr writer.name writer.command writer.script",
    );

    desk.write("f", "INCR n");
    let twice = "sh -c '\"$VERDIS\" run f || \"$VERDIS\" run f'";
    desk.run(&format!("drill --fault lose-reply:INCR --summary s -- {twice}"), 1);
    has_fields(
        &desk.json("s"),
        "fired program_exit findings.kind findings.command findings.count findings.certainty",
    );
}

#[test]
fn the_json_of_the_doctor_keeps_its_fields() {
    let (_server, desk) = direct();
    has_fields(&desk.run("doctor --json", 0).rows()[0], "server check status affects message fix");
}

#[test]
fn the_json_of_consumers_and_merged_streams_keeps_its_fields() {
    let (server, desk) = direct();
    for stream in ["a", "b"] {
        server.add_entries(stream, 1..=4);
    }
    server.run("XGROUP CREATE a g 0");
    server.run("XREADGROUP GROUP g other COUNT 1 STREAMS a >");
    server.run("XTRIM a MAXLEN 2");
    let entry = "id time fields.n fields.event";
    let merged = desk.run("replay a b --since 1-0 --allow-gap --summary s", 0);
    has_fields(&merged.rows()[0], &format!("{entry} stream"));
    has_fields(&desk.json("s")["gaps"][0], "stream after before certainty replaced");

    let consume = "consume a --group g --drain --claim-after 0 --allow-gap --summary s";
    let counts =
        "consumer delivered duplicates filtered failed left_pending claimed outages drained";
    let half = "--command 'INCR n' --command 'LPUSH n x' --dead-letter dead";
    desk.run(&format!("{consume} {half}"), 0);
    has_fields(
        &desk.json("s"),
        &format!("{counts} gaps.stream gaps.after gaps.before gaps.certainty"),
    );
    has_fields(&desk.rows("dead")[0], &format!("{entry} error origin key effects_possible"));
    desk.run(&format!("{consume} --dry-run"), 0);
    has_fields(&desk.json("s"), &format!("{counts} gaps would_deliver pending waiting"));
}

#[test]
fn the_metrics_keep_their_names() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=1);
    let of_streams = "delivered_total duplicates_total filtered_total failed_total gaps_total outages_total lag_seconds";
    let of_proxy = "resends_total saved_writes_total unknown_total reconnects_total latency_seconds commands_total clients rejected_clients_total server_up master_up errors_total unknown_writes_total unguarded_writes_total lost_writes_total";
    for (line, prefix, names) in [
        ("consume s --group g --to-stream copy", "verdis_", of_streams),
        ("proxy --listen 0", "verdis_proxy_", of_proxy),
    ] {
        let _running = desk.spawn(&format!("{line} --metrics 0"));
        wait_until("it serves them all", || {
            let page = desk.metrics();
            names.split(' ').all(|name| page.contains(&format!("# TYPE {prefix}{name} ")))
        });
    }
}

/// The rules in the manual's row for a feature.
pub(crate) fn rights(feature: &str) -> String {
    let manual = include_str!("../../../../docs/deployment.md");
    let row = manual.lines().find(|line| line.starts_with(&format!("| {feature}"))).unwrap();
    let quoted = row.split('`').skip(1).step_by(2).filter(|text| text.starts_with(['+', '~']));
    quoted.collect::<Vec<_>>().join(" ").replace('\\', "")
}

#[test]
fn the_user_that_each_page_shows_passes_the_doctor_and_applies_a_table() {
    let deployment = include_str!("../../../../docs/deployment.md");
    let line = deployment.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    for page in [
        include_str!("../../../../docs/python.md"),
        include_str!("../../../../docs/rust.md"),
        include_str!("../../../../docs/proxy.md"),
    ] {
        assert!(page.contains(line));
    }
    let server = Server::start();
    let is_old = server.query::<String>("INFO server").contains("redis_version:6.");
    server.run(&format!("{line} {}", if is_old { "+client +cluster" } else { "" }));
    let desk = Desk::new(format!("redis://app:PASSWORD@127.0.0.1:{}", server.port()));
    desk.run("doctor", 0);
    desk.write("f.csv", "ref\na\n");
    desk.run("run f.csv --command 'INCR app:{{ref}}' --id '{{ref}}' --job j", 0);
    assert_eq!(server.number("app:a"), 1);
}

#[test]
fn the_rights_in_the_manual_are_enough() {
    let server = Server::start();
    let url = format!("redis://app:pw@127.0.0.1:{}", server.port());
    let desk = Desk::new(url.clone());
    let grant = |features: &[&str]| {
        let rules: Vec<_> = features.iter().map(|feature| rights(feature)).collect();
        // INFO only serves the warning that the server has lost keys.
        let own = "reset on >pw ~n ~s ~copy +incr +info";
        server.run(&format!("ACL SETUSER app {own} {} {}", rights("Batches"), rules.join(" ")));
    };
    desk.write("f", r#"{"op": "id", "command": ["INCR", "n"]}"#);
    grant(&["`once`"]);
    desk.run("run f --once", 0);
    desk.run("run f --once --job j", 0);
    grant(&["Audit trail"]);
    desk.run("run f --actor me", 0);
    grant(&["Groups", "`once`", "Audit trail", "Explained"]);
    let interrupt = "sh -c '\"$VERDIS\" run f --actor other; echo 1'";
    desk.run(&format!("update n --attempts 1 -- {interrupt}"), 6).says("by \"other\"");
    server.add_entries("s", 1..=3);
    grant(&["Replay", "`--to-stream`"]);
    desk.run("replay s --to-stream copy --key-field event", 0);
    grant(&["Sessions"]);
    let session = verdis::Client::builder(url).exactly_once(true).connect_blocking().unwrap();
    session.run(pipe(&["INCR n", "INCR n"])).to_result().unwrap();
    assert_eq!((server.number("n"), server.entry_numbers("copy")), (6, vec![1, 2]));
    // Verdis asks for one made-up key, to learn whether the user may use them all.
    let log: Vec<HashMap<String, verdis::redis::Value>> = server.query("ACL LOG");
    let denied = log.iter().map(|entry| String::from_redis_value_ref(&entry["object"]).unwrap());
    assert_eq!(Vec::from_iter(denied.filter(|object| !object.starts_with('\x01'))), [""; 0]);
}
