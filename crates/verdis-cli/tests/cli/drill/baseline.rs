//! `verdis drill --baseline`, with shell scripts around `verdis run` as its programs.

use serde_json::{Value, json};
use testkit::{cmd, wait_until};

use crate::support::{Desk, direct};

/// `retry` sends commands until they are answered, as a careless client does.
const PRELUDE: &str = r#"send() { printf '%s\n' "$@" | "$VERDIS" run - 2>/dev/null; }
retry() { until send "$@"; do :; done; }
"#;

#[track_caller]
fn drill(desk: &Desk, fault: &str, script: &str, code: i32) -> (Value, String) {
    desk.write("program", PRELUDE.to_owned() + script);
    let ended =
        desk.run(&format!("drill --baseline --fault {fault} --summary s -- sh program"), code);
    (desk.json("s")["findings"].clone(), ended.stderr)
}

fn extra(command: &str, certainty: &str) -> Value {
    json!([{"kind": "extra_writes", "command": command, "count": 1, "certainty": certainty}])
}

#[test]
fn a_loop_that_reaches_six_of_five_is_found_and_told_its_cure() {
    let (_server, desk) = direct();
    let script = "for _ in 1 2 3 4 5; do retry 'INCR n'; done";
    let (findings, said) = drill(&desk, "lose-reply:INCR:2", script, 1);
    assert_eq!(findings, extra("INCR", "likely"));
    assert_eq!(desk.json("s")["baseline"], json!([{"command": "INCR", "expected": 5, "ran": 6}]));
    assert!(said.lines().last().unwrap().contains("verdis proxy"), "{said}");
    assert_eq!(drill(&desk, "cut-before:INCR:2", script, 0).0, json!([]));
    desk.run("drill --fault lose-reply:INCR:2 -- sh program", 0).says("--baseline");
}

#[test]
fn writes_inside_scripts_count_and_a_script_that_guards_itself_is_cleared() {
    let (_server, desk) = direct();
    let script = |body| format!(r#"retry "EVAL \"{body}\" 1 seen-$VERDIS_DRILL_RUN""#);
    let careless = script("redis.call('RPUSH', 'l', 1) return 1");
    assert_eq!(drill(&desk, "lose-reply:EVAL", &careless, 1).0, extra("RPUSH", "likely"));
    let careful = script(
        "if redis.call('EXISTS', KEYS[1]) == 0 then redis.call('INCR', KEYS[1]) end return 1",
    );
    assert_eq!(drill(&desk, "lose-reply:EVAL", &careful, 0).0, json!([]));
}

#[test]
fn a_declaration_that_is_repeated_does_not_fail_the_drill() {
    let (_server, desk) = direct();
    let again = r#"until send 'SADD queues a' && send "RPUSH a $$"; do :; done"#;
    assert_eq!(drill(&desk, "cut-before:RPUSH", again, 0).0, extra("SADD", "inconclusive"));
}

#[test]
fn other_clients_and_verdiss_own_keys_are_not_counted() {
    let (server, desk) = direct();
    let script = r#"echo 'INCR n' >f; "$VERDIS" run f --job "$VERDIS_DRILL_RUN" --once
        [ "$VERDIS_DRILL_RUN" = baseline ] || { touch waiting; until [ -e done ]; do sleep 0.02; done; }"#;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the second run waits", || desk.path("waiting").exists());
            server.try_query::<i64>(&cmd("INCR n")).unwrap();
            desk.write("done", "");
        });
        assert_eq!(drill(&desk, "lose-reply:INCR", script, 0).0, json!([]));
    });
    assert_eq!(desk.json("s")["baseline"], json!([{"command": "INCR", "expected": 1, "ran": 1}]));
}

#[test]
fn it_needs_a_program_that_works_and_the_right_to_monitor() {
    let (server, desk) = direct();
    desk.run("drill --baseline --fault stall:GET", 2);
    desk.run("drill --baseline --fault stall:GET -- false", 2).says("without any fault");
    server.run("ACL SETUSER default -monitor");
    desk.run("drill --baseline --fault stall:GET -- true", 2).says("MONITOR");
}
