//! What each release showed in its manual, and the work that its binary left half-way.
//!
//! In the folders of fixtures, each file has six lines, and its run was killed after the third had
//! applied and before its reply came. Replays and consumers stopped after three entries.

use testkit::{Server, cmd, wait_until};

use crate::stored::restored;
use crate::support::{Desk, direct};

/// Releases 0684911 and 661d147. The first has no tables, merged streams or consumers.
const RELEASES: [&str; 2] = ["first-release", "second-release"];

fn list(server: &Server, key: &str) -> String {
    server.query::<Vec<String>>(&format!("LRANGE {key} 0 -1")).join(",")
}

#[track_caller]
fn has_each_line_once(server: &Server, key: &str) {
    assert_eq!(list(server, key), [1, 2, 3, 4, 5, 6].map(|n| format!("{key}-{n}")).join(","));
}

fn table(desk: &Desk, name: &str) -> String {
    let target = rusqlite::Connection::open(desk.path("target.db")).unwrap();
    let query = format!("SELECT group_concat(n) FROM {name}");
    target.query_row(&query, [], |row| row.get(0)).unwrap()
}

#[test]
fn a_job_without_once_reports_the_line_in_flight_and_does_not_repeat_it() {
    for release in RELEASES {
        let (server, desk) = restored(release);
        desk.run("run plain.txt --job plain --report r", 3);
        assert_eq!(desk.letters("r"), "CCUNNN", "{release}");
        desk.run("run plain.txt --job plain --unknown skip", 0);
        has_each_line_once(&server, "plain");
    }
}

#[test]
fn a_job_with_once_settles_the_line_in_flight() {
    // The first release knows a job only from its state file.
    for (release, state) in [(0, "state.db"), (1, "state.db"), (1, "new.db")] {
        let (server, desk) = restored(RELEASES[release]);
        let mut jobs = vec![("once", "once.txt")];
        if release > 0 {
            jobs.push(("rows", "rows.csv --command 'RPUSH rows {{ref}}'"));
            jobs.push(("named", "named.csv --command 'RPUSH named {{ref}}' --id '{{ref}}'"));
        }
        for (job, file) in jobs {
            for state in [state, "third.db"] {
                desk.run(&format!("run {file} --job {job} --once --state {state} --report r"), 0);
                assert_eq!(desk.letters("r"), "CCCCCC");
                has_each_line_once(&server, job);
            }
        }
    }
}

#[test]
fn ids_stay_applied_or_blocked() {
    for release in RELEASES {
        let (server, desk) = restored(release);
        let receipt = desk.run("receipt ids-3", 0).rows().remove(0);
        assert!(receipt["state"] == "applied" && receipt["replies"][0] == 3, "{receipt}");
        assert_eq!(desk.count_after("run ids.jsonl --once", 0, "duplicates"), 3);
        has_each_line_once(&server, "ids");

        desk.run("update limit --once raise -- tr 2 3", 0);
        assert_eq!(desk.run("receipt blocked", 0).rows()[0]["state"], "voided");
        for id in ["blocked", "ids-1"] {
            desk.write("other.jsonl", format!(r#"{{"op": "{id}", "command": ["INCR", "limit"]}}"#));
            assert_ne!(desk.try_run("run other.jsonl --once").code, Some(0));
        }
        assert_eq!(server.number("limit"), 2);
    }
}

/// The fourth entry repeats the first one's event.
#[test]
fn replays_go_on_from_their_checkpoints_and_know_the_events_that_they_saw() {
    for release in RELEASES {
        for state in ["state.db", "new.db"] {
            let (server, desk) = restored(release);
            let replay = format!("replay s --key-field n --state {state}");
            desk.run(&format!("{replay} --job stream --to-stream copy"), 0);
            assert_eq!(server.entry_numbers("copy"), [1, 2, 3, 4, 5]);
            let sql = "--db target.db --sql 'INSERT INTO replayed VALUES (:n)'";
            desk.run(&format!("{replay} --job sql {sql}"), 0);
            assert_eq!(table(&desk, "replayed"), "1,2,3,4,5");
        }
    }
}

#[test]
fn an_export_ends_with_the_bytes_of_an_uninterrupted_one() {
    for release in RELEASES {
        let (_server, desk) = restored(release);
        assert_eq!(desk.count_after("replay s --job out --out out.jsonl", 0, "delivered"), 3);
        assert_eq!(desk.read("out.jsonl"), desk.run("replay s", 0).stdout);
    }
}

#[test]
fn merged_replays_go_on_under_one_checkpoint_or_one_per_slot() {
    for state in ["state.db", "new.db"] {
        let (server, desk) = restored(RELEASES[1]);
        let replay = |flags: &str| desk.run(&format!("replay a b --state {state} {flags}"), 0);
        replay("--job merged --command 'RPUSH merged {{n}}'");
        replay("--job slots --sharded --command 'RPUSH slot:{{_stream}} {{n}}'");
        let lists = ["merged", "slot:a", "slot:b"].map(|key| list(&server, key));
        assert_eq!(lists, ["1,2,3,4,5,6", "1,3,5", "2,4,6"]);
    }
}

/// The second entry went to the dead letters, and a killed consumer left the fourth pending.
#[test]
fn groups_take_up_pending_entries_and_skip_what_their_tallies_have() {
    for is_set_back in [false, true] {
        let (server, desk) = restored(RELEASES[1]);
        for (group, sink) in [
            ("redis", "--command 'RPUSH consumed {{n}}'"),
            ("sql", "--db target.db --sql 'INSERT INTO consumed VALUES (:n)'"),
        ] {
            if is_set_back {
                server.run(&format!("XGROUP SETID work {group} 0"));
            }
            desk.run(&format!("consume work --group {group} --drain --claim-after 0 {sink}"), 0);
        }
        assert_eq!([list(&server, "consumed"), table(&desk, "consumed")], ["1,3,4,5,6"; 2]);
        for letters in ["dead", "--from dead.jsonl"] {
            desk.run(&format!("replay {letters} --command 'RPUSH again {{{{_key}}}}'"), 0);
        }
        assert_eq!(list(&server, "again"), "work/2-0,work/2-0");
    }
}

#[test]
fn the_commands_of_the_last_releases_manual_still_run() {
    let (server, desk) = direct();
    let payload = r#"{"user":"ann","cents":5,"type":"void","currency":"EUR","event":"e"}"#;
    for stream in ["verdis-demo:orders", "verdis-demo:orders:eu", "orders:eu"] {
        server.try_query::<()>(cmd(&format!("XADD {stream} 1-0 payload")).arg(payload)).unwrap();
    }
    server.run("SET verdis-demo:config 1");
    desk.write("changes.txt", "INCR n\nLPUSH list 1");
    desk.write("corrections.csv", "ref,user,amount\nfix-1,ann,250\nfix-2,bob,-40\n");
    desk.write("dead.jsonl", "");
    desk.write("app", r#""$VERDIS" run changes.txt || "$VERDIS" run changes.txt"#);
    let tables = "CREATE TABLE orders (id, user, cents); CREATE TABLE users (name, cents)";
    rusqlite::Connection::open(desk.path("shop.db")).unwrap().execute_batch(tables).unwrap();

    let commands = include_str!("../fixtures/second-release-commands.txt");
    for row in commands.lines().filter(|row| !row.starts_with('#')) {
        let row = row.replace("SERVER", &format!("127.0.0.1:{}", server.port()));
        let (expected, line) = row.split_once(": verdis ").unwrap();
        if let Ok(code) = expected.parse() {
            desk.run(line, code);
            continue;
        }
        let mut service = desk.spawn(line);
        wait_until(line, || {
            assert!(!service.has_ended(), "verdis {line}\n{}", desk.read("stderr"));
            desk.read("stderr").contains(expected)
        });
    }
    assert_eq!(server.query::<i64>("HGET balance:ann cents"), 250);
    assert_eq!(server.query::<i64>("HGET verdis-demo:balance:{ann} cents"), 5);
}
