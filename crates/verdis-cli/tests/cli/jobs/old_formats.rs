//! Jobs that earlier releases began. Their binaries wrote the fixtures.

use std::collections::BTreeMap;

use serde_json::json;
use testkit::{Server, cmd};

use super::list;
use crate::stored::restored;
use crate::support::{Desk, direct, lines};

fn retarget(desk: &Desk, server: &Server) -> rusqlite::Connection {
    let state = rusqlite::Connection::open(desk.path("state.db")).unwrap();
    let address = json!([format!("127.0.0.1:{}", server.port())]).to_string();
    state
        .execute("UPDATE jobs SET spec = json_set(spec, '$.target.addresses', json(?))", [address])
        .unwrap();
    state
}

#[test]
fn a_state_file_of_format_one_opens_and_a_newer_one_is_refused() {
    let (server, desk) = direct();
    desk.write("state.db", include_bytes!("../../fixtures/state-v1.sqlite"));
    let state = retarget(&desk, &server);
    desk.write("f", "INCR n\nLPUSH n x\nINCRBY n 10\nINCRBY n 100\n");
    desk.run("run f --job plain --report r", 3);
    assert_eq!(desk.letters("r"), "CFUN");
    desk.run("run f --job plain --unknown skip", 1);
    assert_eq!(server.number("n"), 100);
    server.run("HSET verdis:sequence:47296846c1c5f44f format 1 position 4");
    desk.run("run f --job once --once --report r", 1);
    assert_eq!(desk.letters("r"), "CFCC");

    server.add_entries("s", 1..=10);
    let resumed = desk.run("replay s --job replay --key-field event", 0).rows();
    assert_eq!(resumed.iter().map(|row| &row["id"]).collect::<Vec<_>>(), ["6-0", "8-0", "10-0"]);

    state.pragma_update(None, "user_version", 2).unwrap();
    desk.run("jobs", 2).says("format version 2");
    desk.write("other.db", "not a database, and not to be overwritten");
    desk.run("run f --job j --state other.db", 2);
    assert!(desk.read("other.db").starts_with("not a database"));
}

/// The journal has batches 1 and 2 as settled, and 3 to 6 as in flight. Each has two lines.
#[test]
fn a_once_job_under_a_cursor_of_format_one_resumes_exactly_once() {
    let is_wrong = |index: &usize| [1, 7].contains(index);
    let pushed = |lines: usize| Vec::from_iter((0..lines).filter(|index| !is_wrong(index)));
    for applied in [6, 4, 2, 1] {
        let (server, desk) = direct();
        desk.write(
            "f",
            lines(
                20,
                |index| if is_wrong(&index) { "GET".into() } else { format!("RPUSH list {index}") },
            ),
        );
        desk.write("state.db", include_bytes!("../../fixtures/state-v1-in-flight.sqlite"));
        drop(retarget(&desk, &server));
        let mut cursor: BTreeMap<String, String> =
            serde_json::from_str(include_str!("../../fixtures/cursor-v1.json")).unwrap();
        cursor.retain(|field, _| field.parse().map_or(true, |batch: usize| batch <= applied));
        cursor.insert("position".into(), applied.to_string());
        server.try_query::<()>(cmd("HSET verdis:sequence:ec212785ccae8a2c").arg(&cursor)).unwrap();
        server.try_query::<()>(cmd("RPUSH list").arg(pushed(applied * 2))).unwrap();

        if applied == 1 {
            desk.run("run f --job j --once --report r", 3);
            assert_eq!(desk.unknown_lines("r"), Vec::from_iter(3..=12));
            desk.run("run f --job j --once --unknown resend", 1);
        }
        for state in ["state.db", "another.db"] {
            desk.run(&format!("run f --job j --once --report r --state {state}"), 1);
            assert_eq!(
                (desk.letters("r"), list(&server)),
                (format!("CFCCCCCF{}", "C".repeat(12)), pushed(20))
            );
        }
    }
}

#[test]
fn its_failed_lines_can_be_corrected_and_retried() {
    for flags in ["--job plain", "--job once --once"] {
        let (server, desk) = direct();
        desk.write("state.db", include_bytes!("../../fixtures/state-v1.sqlite"));
        drop(retarget(&desk, &server));
        server.run("HSET verdis:sequence:47296846c1c5f44f format 1 position 4");
        desk.write("f", "INCR n\nLPUSH n x\nINCRBY n 10\nINCRBY n 100\n");
        desk.run(&format!("run f {flags} --unknown skip"), 1);
        let before = server.number("n");
        desk.write("f", "INCR n\nLPUSH list 7\nINCRBY n 10\nINCRBY n 100\n");
        for _ in 0..2 {
            desk.run(&format!("run f {flags} --retry-failed"), 0);
        }
        assert_eq!((server.number("n"), list(&server)), (before, vec![7]));
    }
}

/// Release 0.1 sent `exit` to the server, which refused it as it does any unknown command.
#[test]
fn a_last_exit_keeps_its_row_in_a_journal_that_has_one() {
    let (server, desk) = direct();
    desk.write("f", "INCR n\nexit");
    desk.run("run f --job new", 0);
    desk.write("stand-in", "INCR n\nunknown");
    desk.run("run stand-in --job old", 1);
    let digest = "SELECT spec ->> 'digest' FROM jobs WHERE name = 'new'";
    let update = format!(
        "UPDATE jobs SET spec = json_remove(json_set(spec, '$.digest', ({digest})), '$.commands', '$.first_digest')"
    );
    retarget(&desk, &server).execute(&update, []).unwrap();
    desk.run("run f --job old --report r", 1);
    assert_eq!(desk.letters("r"), "CF");
    assert_eq!(server.number("n"), 2);
}

#[test]
fn jobs_that_were_known_by_their_bytes_finish_and_are_then_known_by_their_commands() {
    let table = "--command 'INCRBY {{key}} {{n}}' --id '{{ref}}'";
    let (labels, ids) = (format!("labels.csv {table} --job labels"), format!("ids.csv {table}"));
    for (line, code, state) in [
        ("plain.txt --job plain", 1, "state.db"),
        (&labels, 1, "state.db"),
        ("once.txt --job once", 1, "state.db"),
        ("once.txt --job once", 1, "new.db"),
        ("done.txt --job done", 0, "state.db"),
        ("done.txt --job done", 0, "new.db"),
        (&ids, 1, "new.db"),
    ] {
        let (server, desk) = restored("known-by-bytes");
        let (file, key) = (line.split(' ').next().unwrap(), line.split('.').next().unwrap());
        let run = |flags: &str, code| desk.run(&format!("run {line} {flags}"), code);
        let (original, own) = (desk.read(file), format!("--state {state}"));
        let copy = original.replace('\n', "\r\n");
        if line.contains("--job") {
            desk.write(file, &copy);
            run(&own, 2).says("by its file's bytes");
            desk.write(file, &original);
        }
        run(&format!("{own} --check --summary s"), 0);
        assert_eq!(desk.counts("s", ["applied"]), [1]);
        run(&own, code);
        assert_eq!(server.number(key), 111, "{line}");
        desk.write(file, &copy);
        run(&own, code);
        // Without scripts, the ids were labels, and nothing shows what the move to this server has lost.
        let elsewhere = match key {
            "labels" => 2,
            "plain" => 3,
            _ => code,
        };
        run("--state third.db", elsewhere);
        assert_eq!(server.number(key), 111, "{line}");
    }
}

#[test]
fn an_old_record_that_has_outlasted_its_cursor_keeps_the_job_from_starting_again() {
    let (server, desk) = restored("known-by-bytes");
    for key in super::cursors(&server).iter().filter(|key| !key.contains("-latest-")) {
        server.run(&format!("DEL {key}"));
    }
    desk.run("run done.txt --job done --state new.db", 3);
    assert_eq!(server.number("done"), 111);
}
