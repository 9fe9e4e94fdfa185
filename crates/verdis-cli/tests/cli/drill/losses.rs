//! `verdis drill` on programs that lose data, with shell scripts around `verdis run` as its programs.

use serde_json::Value;
use testkit::Server;

use crate::support::{Desk, direct, lines};

/// `send` fails if a command's outcome is not known.
const PRELUDE: &str = r#"send() { printf '%s\n' "$@" | "$VERDIS" run - 2>/dev/null; }
retry() { until send "$@"; do :; done; }
"#;

/// The findings, as `kind command count certainty`.
#[track_caller]
fn drill(desk: &Desk, flags: &str, script: &str, code: i32) -> Vec<String> {
    desk.write("program", PRELUDE.to_owned() + script);
    desk.run(&format!("drill --summary s {flags} -- sh program"), code);
    let line = |finding: &Value| {
        let fields = ["kind", "command", "count", "certainty"];
        fields.map(|field| finding[field].to_string().replace('"', "")).join(" ")
    };
    desk.json("s")["findings"].as_array().unwrap().iter().map(line).collect()
}

fn twenty(step: &str) -> String {
    format!("for i in $(seq 20); do {step}; done; true")
}

fn length(server: &Server, key: &str) -> u64 {
    server.query(&format!("LLEN {key}"))
}

const NONE: [&str; 0] = [];
const THREE_CUTS: &str = "--fault cut-before:RPUSH:4 --times 3";

#[test]
fn three_of_twenty_writes_are_lost_unless_they_are_sent_again_or_reported() {
    let (server, desk) = direct();
    let swallows = twenty(r#"send "RPUSH a job-$i""#);
    assert_eq!(drill(&desk, THREE_CUTS, &swallows, 1), ["lost_write RPUSH 3 likely"]);
    assert_eq!(length(&server, "a"), 17);

    assert_eq!(drill(&desk, THREE_CUTS, &twenty(r#"retry "RPUSH b job-$i""#), 0), NONE);
    assert_eq!(length(&server, "b"), 20);

    let reports = twenty(r#"send "RPUSH c job-$i" || failed=1"#) + r#"; [ -z "$failed" ]"#;
    assert_eq!(drill(&desk, THREE_CUTS, &reports, 0), NONE);
    assert_eq!(length(&server, "c"), 17);
}

#[test]
fn a_write_that_arrives_late_or_only_loses_its_reply_is_not_lost() {
    let (server, desk) = direct();
    for fault in ["lose-reply:RPUSH", "delay:RPUSH:1h"] {
        assert_eq!(drill(&desk, &format!("--fault {fault}"), "send 'RPUSH a 1'; true", 0), NONE);
    }
    assert_eq!(length(&server, "a"), 2);
}

#[test]
fn a_transaction_without_its_exec_loses_what_it_queued() {
    let (server, desk) = direct();
    let block = "MULTI 'INCR n' 'GET n' 'SADD s 1' EXEC";
    let found = drill(&desk, "--fault cut-before:EXEC", &format!("send {block}; true"), 1);
    assert_eq!(found, ["lost_write INCR 1 likely", "lost_write SADD 1 likely"]);
    assert_eq!(drill(&desk, "--fault cut-before:EXEC", &format!("retry {block}"), 0), NONE);
    assert_eq!(server.number("n"), 1);
}

#[test]
fn what_may_be_a_retry_is_inconclusive_until_a_baseline_settles_it() {
    let (_server, desk) = direct();
    let stamped = twenty(r#"until t=$((t+1)); send "RPUSH a job-$i:try-$t"; do :; done"#);
    let (equal, equal_retried) = (twenty("send 'RPUSH a x'"), twenty("retry 'RPUSH a x'"));
    let with_baseline = format!("--baseline {THREE_CUTS}");
    for script in [&stamped, &equal, &equal_retried] {
        assert_eq!(drill(&desk, THREE_CUTS, script, 0), ["lost_write RPUSH 3 inconclusive"]);
    }
    assert_eq!(drill(&desk, &with_baseline, &stamped, 0), NONE);
    assert_eq!(drill(&desk, &with_baseline, &equal_retried, 0), NONE);
    assert_eq!(drill(&desk, &with_baseline, &equal, 1), ["missing_writes RPUSH 3 likely"]);
    assert_eq!(
        drill(&desk, &with_baseline, &format!("{equal}; [ $VERDIS_DRILL_RUN != faults ]"), 0),
        NONE
    );
}

#[test]
fn a_third_run_tells_lost_writes_from_work_that_is_only_done_the_first_time() {
    let (_server, desk) = direct();
    let flags = "--baseline --fault cut-before:GET";
    let skips = "send 'GET a' && send 'INCR n'; true";
    assert_eq!(drill(&desk, flags, skips, 1), ["missing_writes INCR 1 likely"]);
    let seeds = "[ -e seeded ] || send 'RPUSH a 1'; touch seeded; retry 'GET b'";
    assert_eq!(drill(&desk, flags, seeds, 0), NONE);
}

#[test]
fn a_double_and_a_loss_do_not_cancel_out() {
    let (_server, desk) = direct();
    let flags = "--baseline --fault lose-reply:RPUSH --fault cut-before:RPUSH:3";
    let script = "retry 'RPUSH a 1'; send 'RPUSH a 2'; send 'RPUSH a 3'; send 'RPUSH a 4'; true";
    assert_eq!(
        drill(&desk, flags, script, 1),
        ["resent RPUSH 1 likely", "lost_write RPUSH 1 likely"]
    );
}

#[test]
fn a_pop_whose_reply_is_cut_loses_its_element() {
    let (server, desk) = direct();
    for (fill, pop) in [
        ("RPUSH k job", "LPOP k"),
        ("RPUSH k job", "BRPOP none k 5"),
        ("SADD k job", "SPOP k 2"),
        ("ZADD k 1 job", "ZPOPMIN k"),
        ("SET k job", "GETDEL k"),
    ] {
        server.run(fill);
        let name = pop.split(' ').next().unwrap();
        let (flags, script) = (format!("--fault lose-reply:{name}"), format!("send '{pop}'; true"));
        assert_eq!(drill(&desk, &format!("--fault cut-before:{name}"), &script, 0), NONE);
        assert_eq!(drill(&desk, &flags, &script, 1), [format!("lost_pop {name} 1 likely")]);
        assert_eq!(server.query::<u64>("EXISTS k"), 0);
        // There is nothing left to lose.
        assert_eq!(drill(&desk, &flags, &script.replace(" 5'", " 0.01'"), 0), NONE);
    }
    server.run("RPUSH k job other");
    let block = "send MULTI 'INCR n' 'LPOP none' 'RPOP k' EXEC; true";
    assert_eq!(drill(&desk, "--fault lose-reply:EXEC", block, 1), ["lost_pop RPOP 1 likely"]);
    assert_eq!(drill(&desk, "--fault lose-reply:LPOP", "send 'LPOP k'", 0), NONE);
}

#[test]
fn work_that_stays_on_the_server_is_lost_only_if_nobody_goes_back_for_it() {
    let (server, desk) = direct();
    server.run("RPUSH q a b c d");
    server.run("XGROUP CREATE s g 0 MKSTREAM");
    server.add_entries("s", 1..=4);
    for (take, look) in [
        ("LMOVE q working LEFT RIGHT", "LRANGE working 0 -1"),
        ("XREADGROUP GROUP g c COUNT 1 STREAMS s >", "XREADGROUP GROUP g c STREAMS s 0"),
    ] {
        let name = take.split(' ').next().unwrap();
        let flags = format!("--fault lose-reply:{name}");
        let found = drill(&desk, &flags, &format!("send '{take}'; true"), 1);
        assert_eq!(found, [format!("lost_pop {name} 1 likely")]);
        assert_eq!(
            drill(&desk, &flags, &format!("until send '{take}'; do send '{look}'; done"), 0),
            NONE
        );
    }
    assert_eq!(drill(&desk, "--fault lose-reply:RPOPLPUSH", "send 'RPOPLPUSH q q'; true", 0), NONE);
}

#[test]
fn verdis_itself_loses_nothing_under_random_cuts() {
    let (server, desk) = direct();
    desk.write("f", lines(200, |index| format!("RPUSH a {index}\nLPOP a\nINCR n")));
    server.add_entries("s", 1..=200);
    let script = r#""$VERDIS" run f --job j --once --window 20 &&
        "$VERDIS" consume s --group g --drain --claim-after 0 --count 10 --command 'INCR m'"#;
    let found = drill(&desk, "--fault random:1:25", script, 0);
    assert!(found.iter().all(|finding| finding.starts_with("resent EVAL")), "{found:?}");
    assert_eq!(desk.json("s")["program_exit"], 0);
    assert_eq!((server.number("n"), server.number("m")), (200, 200));
}

#[test]
fn no_fault_is_spent_on_the_doctor() {
    let (_server, desk) = direct();
    let script = r#""$VERDIS" doctor && send 'SET a 1'; true"#;
    assert_eq!(drill(&desk, "--fault cut-before:SET", script, 1), ["lost_write SET 1 likely"]);
}
