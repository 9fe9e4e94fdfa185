//! What `run --check` and `jobs` say of a file on the server.

use serde_json::{Value, json};
use testkit::{Cluster, Server, wait_until};

use super::records::{BRIEF, STOP, TABLE, WAYS, expire, table};
use crate::support::{Desk, direct};

const STATES: [&str; 5] = ["applied", "failed", "new", "lost", "unknown"];
const READER: &str = "--user reader -a pw";

fn counts(answer: &Value) -> [u64; 5] {
    STATES.map(|state| answer[state].as_u64().unwrap())
}

/// Asks, and asserts that neither the server nor the state file has changed.
#[track_caller]
fn check(desk: &Desk, server: &Server, flags: &str, code: i32) -> Value {
    let seen = || {
        let files = ["state.db", "new.db"].map(|name| std::fs::read(desk.path(name)).ok());
        (
            server.info("rdb_changes_since_last_save"),
            server.calls("eval") + server.calls("evalsha"),
            files,
        )
    };
    server.run("ACL SETUSER reader on >pw ~* +@read +@connection +select +info +time");
    let before = seen();
    let ask = |login, code| {
        desk.run(&format!("{TABLE} {flags} --check --json {login}"), code).rows().remove(0)
    };
    let answer = ask("", code);
    // The reader could not send a new file.
    let read_only = ask(READER, if answer["new"] == answer["commands"] { 2 } else { code });
    assert!(before == seen());
    assert_eq!(answer, read_only);
    answer
}

#[test]
fn check_tells_what_has_applied_is_new_or_is_lost() {
    for way in WAYS {
        let (mut server, desk) = direct();
        let elsewhere = format!("{way} --state new.db");
        server.run("SADD wrong x");
        desk.write("f.csv", table(&["a", "wrong", "b", "c"]));
        assert_eq!(counts(&check(&desk, &server, way, 0)), [0, 0, 4, 0, 0]);

        desk.run(&format!("{TABLE} {way} {STOP}"), 4);
        for flags in [way, &elsewhere] {
            let lines = json!({"applied": "2", "failed": "3", "new": "4-5"});
            assert_eq!(check(&desk, &server, flags, 0)["lines"], lines);
        }

        server.run("SAVE");
        desk.run(&format!("{TABLE} {way}"), 1);
        for flags in [way, &elsewhere] {
            let answer = check(&desk, &server, flags, 0);
            assert!(counts(&answer) == [3, 1, 0, 0, 0] && answer["applied_at"].is_string());
        }

        // Only a journal knows that the server once had more.
        server.restart();
        assert_eq!(counts(&check(&desk, &server, &elsewhere, 0)), [1, 1, 2, 0, 0]);
        if way.contains("--job") {
            assert_eq!(counts(&check(&desk, &server, way, 3)), [1, 1, 0, 2, 0]);
            desk.run(&format!("{TABLE} {way} --check"), 3)
                .says("f.csv:4-5: lost")
                .says("on the server: 1 applied, 1 failed, 0 new, 2 lost, 0 unknown");
        }
    }
}

#[test]
fn check_goes_by_the_record_once_the_rest_has_expired() {
    for way in WAYS {
        for (key, code, expected) in [("b", 0, [3, 0, 0, 0, 0]), ("wrong", 4, [0, 0, 0, 0, 3])] {
            let (server, desk) = direct();
            server.run("SADD wrong x");
            desk.write("f.csv", table(&["a", key, "c"]));
            desk.run(&format!("{TABLE} {way} {STOP} {BRIEF}"), code);
            expire(&server);
            let answer = check(&desk, &server, &format!("{way} --state new.db"), code.min(3));
            assert_eq!(counts(&answer), expected);
            if way.contains("--job") {
                let own = if code == 0 { expected } else { [1, 1, 1, 0, 0] };
                assert_eq!(counts(&check(&desk, &server, way, 0)), own);
            }
        }
    }
}

#[test]
fn check_finds_the_rows_that_one_master_has_lost() {
    for way in WAYS {
        let mut cluster = Cluster::start();
        let desk = Desk::new(cluster.url());
        desk.write("f.csv", table(&["a", "b", "c"]));
        desk.run(&format!("{TABLE} {way}"), 0);
        let node = cluster.first_owner("c");
        cluster.nodes[node].restart();
        let is_up = |node: &Server| node.query::<String>("CLUSTER INFO").contains("state:ok");
        wait_until("the node is back", || cluster.nodes.iter().all(is_up));
        for state in ["state.db", "new.db"] {
            let asked = desk.run(&format!("{TABLE} {way} --check --json --state {state}"), 3);
            assert_eq!(asked.rows()[0]["lines"], json!({"applied": "2-3", "lost": "4"}), "{way}");
        }
    }
}

#[test]
fn check_sees_a_retry_a_flush_and_other_commands() {
    for way in WAYS {
        let (server, desk) = direct();
        let way = format!("{way} -n 1");
        server.run("SELECT 1");
        server.run("SADD wrong x");
        desk.write("f.csv", table(&["a", "wrong"]));
        desk.run(&format!("{TABLE} {way}"), 1);
        server.run("DEL wrong");
        desk.run(&format!("{TABLE} {way} --retry-failed"), 0);
        let elsewhere = format!("{way} --state new.db");
        assert_eq!(counts(&check(&desk, &server, &elsewhere, 0)), [2, 0, 0, 0, 0]);
        server.run("FLUSHDB");
        assert_eq!(counts(&check(&desk, &server, &way, 3)), [0, 0, 0, 2, 0]);
        if way.contains("--job") {
            desk.write("f.csv", table(&["other"]));
            desk.run(&format!("{TABLE} {elsewhere} --check"), 2).says("other commands");
        }
    }
}

#[test]
fn check_does_not_call_a_file_new_if_it_cannot_ask() {
    let (mut server, desk) = direct();
    desk.write("f.csv", table(&["a"]));
    server.kill();
    let ended = desk.run(&format!("{TABLE} --job j --check --json"), 0).says("was not checked");
    assert_eq!(ended.rows()[0]["new"], Value::Null);
}

#[test]
fn jobs_does_not_call_a_lost_job_finished() {
    for way in [WAYS[0], WAYS[2]] {
        for has_expired in [false, true] {
            let (mut server, desk) = direct();
            let listed = || {
                let row = desk.run("jobs --json", 0).rows().remove(0);
                json!([row["state"], row["checked"]])
            };
            desk.write("f.csv", table(&["a", "b"]));
            server.run("SAVE");
            desk.run(&format!("{TABLE} {way} {}", if has_expired { BRIEF } else { "" }), 0);
            if has_expired {
                expire(&server);
            }
            assert_eq!(listed(), json!(["finished", true]));
            server.kill();
            assert_eq!(listed(), json!(["finished", false]));
            assert!(desk.run("jobs", 0).says("it was not checked").stdout.contains("finished?"));
            server.restart();
            assert_eq!(listed(), json!(["lost", true]));
            desk.run(&format!("{TABLE} {way} --unknown resend"), 0);
            assert_eq!((listed(), server.number("b")), (json!(["finished", true]), 1));
        }
    }
}
