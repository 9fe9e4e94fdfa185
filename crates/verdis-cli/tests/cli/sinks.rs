//! The sinks of `verdis replay`.

mod origins;
mod outages;
pub(crate) mod payloads;
mod slips;
mod templates;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use rusqlite::Connection;
use testkit::{Server, cmd};

use crate::support::{Desk, direct};

const ENTRIES: u64 = 200_000;

fn long_stream() -> (Server, Desk) {
    let (server, desk) = direct();
    server.add_entries("s", 1..=ENTRIES);
    (server, desk)
}

pub(crate) fn table(desk: &Desk, columns: &str) -> Connection {
    let database = Connection::open(desk.path("db")).unwrap();
    database
        .execute_batch(&format!("PRAGMA journal_mode = WAL; CREATE TABLE t ({columns})"))
        .unwrap();
    database
}

pub(crate) fn select(database: &Connection, sql: &str) -> String {
    database.query_row(&format!("SELECT CAST(({sql}) AS TEXT)"), [], |row| row.get(0)).unwrap()
}

#[test]
fn a_file_is_the_same_after_twenty_kills() {
    let (_server, desk) = long_stream();
    desk.run("replay s --out whole --key-field event", 0);
    let len = |name| desk.path(name).metadata().map_or(0, |file| file.len());
    desk.kill_often("replay s --job j --out f --key-field event", len("whole"), || len("f"));
    assert!(
        desk.read("f") == desk.read("whole")
            && desk.read("f").lines().count() as u64 == ENTRIES / 2 + 1
    );
}

#[test]
fn a_stream_is_copied_once_through_twenty_kills() {
    let ((_source, desk), target) = (long_stream(), Server::start());
    let command = format!("replay s --job j --to-stream copy --to-url {}", target.url());
    desk.kill_often(&command, ENTRIES, || target.query("XLEN copy"));
    assert!(target.entry_numbers("copy").into_iter().eq(1..=ENTRIES));
    assert_eq!(desk.run("jobs --json", 0).rows()[0]["done"], ENTRIES);
}

#[test]
fn sqlite_gets_each_row_once_through_twenty_kills() {
    let (_server, desk) = long_stream();
    let database = table(&desk, "n INTEGER");
    let rows = || select(&database, "SELECT coalesce(max(rowid), 0) FROM t").parse().unwrap();
    desk.kill_often("replay s --job j --db db --sql 'INSERT INTO t VALUES (:n)'", ENTRIES, rows);
    assert_eq!(desk.run("jobs --json", 0).rows()[0]["done"], ENTRIES);
    assert_eq!(
        (rows(), select(&database, "SELECT count(*) FROM t WHERE n != rowid")),
        (ENTRIES, "0".to_owned())
    );
}

#[test]
fn sql_binds_fields_as_data_and_stops_at_a_failing_row() {
    let (server, desk) = direct();
    let database = table(&desk, "id, n INTEGER CHECK (n != 2), note");
    server.try_query::<()>(cmd("XADD s 1-0 n 1 note").arg("'); DROP TABLE t; --")).unwrap();
    server.add_entries("s", 2..=3);
    let command = "replay s --job j --db db --sql 'INSERT INTO t VALUES (:_id, :n, coalesce(:note, :typo))' --optional note --optional typo";
    for _ in 0..2 {
        desk.run(command, 1).says("entry 2-0 failed: CHECK").says("no entry had a field typo");
    }
    desk.run(&format!("{command} --dead-letter dead --summary s"), 0).says("1 entry failed");
    assert_eq!(
        select(&database, "SELECT group_concat(id || coalesce(note, '')) FROM t"),
        "1-0'); DROP TABLE t; --,3-0"
    );
    assert_eq!(
        (&desk.rows("dead")[0]["fields"]["n"], &desk.json("s")["failed"]),
        (&"2".into(), &1.into())
    );
    for statement in ["SELECT :n", "INSERT INTO t VALUES (?, ?, ?)", " ; ", "nonsense"] {
        desk.run(&format!("replay s --db db --sql '{statement}'"), 2)
            .says("statement cannot be used");
    }
}

#[test]
fn keys_are_kept_until_the_job_is_forgotten_wherever_they_live() {
    let (server, desk) = direct();
    server.add_entries("s", 2..=5);
    let database = table(&desk, "n");
    let sinks =
        [("", "a"), ("--to-stream copy", "b"), ("--db db --sql 'INSERT INTO t VALUES (:n)'", "c")];
    let counts = |sink: &str, job: &str, flags: &str| {
        desk.run(&format!("replay s --key-field event --job {job} --summary s {sink} {flags}"), 0);
        ["delivered", "duplicates"].map(|field| desk.json("s")[field].as_u64().unwrap())
    };
    for (sink, job) in sinks {
        assert_eq!([counts(sink, job, "--limit 1"), counts(sink, job, "")], [[1, 0], [1, 2]]);
        desk.run(&format!("jobs {job} --forget"), 0);
    }
    assert!(server.query::<Vec<String>>("KEYS verdis:*").is_empty());
    assert_eq!(select(&database, "SELECT count(*) FROM verdis_replay_keys"), "0");
    assert_eq!(sinks.map(|(sink, job)| counts(sink, job, "")), [[2, 2]; 3]);

    server.run("ACL SETUSER default -unlink");
    desk.run("jobs b --forget", 0).says("stays on its target");
    server.run("ACL SETUSER default +unlink");
    assert_eq!(counts("--to-stream copy", "b", ""), [2, 2]);
    server.run("XADD s 6-0 other 1");
    desk.run("replay s --key-field event", 1)
        .says("entry 6-0 failed: it lacks the key field event");
}

#[test]
fn a_command_gets_the_entry_as_data() {
    let (server, desk) = direct();
    server.try_query::<()>(cmd("XADD s 1-0 event").arg("$(touch hacked)\n")).unwrap();
    server.add_entries("s", 2..=3);
    let command = r#"replay s --job j --key-field event --exec 'test -e ok -o $VERDIS_ID = 1-0 && echo "$VERDIS_ID $VERDIS_KEY $(wc -l)"'"#;
    let words = |stdout: String| stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(
        words(desk.run(command, 1).says("entry 2-0 failed").stdout),
        "1-0 s/$(touch%20hacked)%0A 1"
    );
    desk.write("ok", "");
    assert_eq!(words(desk.run(command, 0).stdout), "2-0 s/1 1");
    assert!(!desk.path("hacked").exists());
    desk.run("replay s --exec no-such-program --dead-letter dead", 1);
}

#[test]
fn a_late_command_is_killed_with_what_it_started() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=3);
    // A survivor would hold stdout open until it has spoken.
    let command = "--exec '(sleep 60; echo survived); true' --sink-timeout 500ms";
    let ended = desk.run(&format!("replay s {command} --concurrency 3 --dead-letter dead"), 1);
    assert_eq!(ended.stdout, "");
    assert!(desk.rows("dead").len() == 3 && desk.read("dead").contains("ran longer"));
}

/// Answers requests with these statuses in turn, and keeps their heads in lower case and their bodies.
pub(crate) fn endpoint(answers: &'static [&'static str]) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, requests) = (
        format!("http://{}/hook", listener.local_addr().unwrap()),
        Arc::<Mutex<Vec<_>>>::default(),
    );
    let kept = requests.clone();
    std::thread::spawn(move || {
        for (answer, socket) in answers.iter().zip(listener.incoming()) {
            let mut socket = BufReader::new(socket.unwrap());
            let mut request = String::new();
            while socket.read_line(&mut request).unwrap() > 2 {}
            request.make_ascii_lowercase();
            let len = request
                .lines()
                .find_map(|line| line.strip_prefix("content-length: "))
                .unwrap()
                .parse()
                .unwrap();
            socket.by_ref().take(len).read_to_string(&mut request).unwrap();
            kept.lock().unwrap().push(request);
            if !answer.is_empty() {
                write!(
                    socket.get_mut(),
                    "HTTP/1.1 {answer}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
                )
                .unwrap();
            }
        }
    });
    (url, requests)
}

#[test]
fn wrong_credentials_do_not_send_the_window_to_the_dead_letter() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=2);
    let (url, requests) = endpoint(&["401 Unauthorized", "200 OK", "200 OK"]);
    let command = format!("replay s --job j --post {url} --dead-letter dead");
    desk.run(&command, 1).says("401").says("once the cause is fixed, go on");
    assert_eq!(
        desk.count_after(&format!("{command} --header 'Authorization: x'"), 0, "delivered"),
        2
    );
    assert_eq!((requests.lock().unwrap().len(), desk.read("dead").as_str()), (3, ""));
}

#[test]
fn the_limit_counts_entries_that_fail() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=9);
    for (flags, file, code) in [("--exec false", "a", 1), ("--key-field missing", "b", 0)] {
        desk.run(&format!("replay s {flags} --limit 2 --dead-letter {file}"), code);
        assert_eq!(desk.rows(file).len(), 2);
    }
}

#[test]
fn posts_are_retried_under_one_key() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=4);
    let (url, requests) = endpoint(&[
        "",
        "503 Busy\r\nretry-after: 0",
        "200 OK",
        "302 Found\r\nlocation: /",
        "422 Invalid",
        "204 Done",
    ]);
    let command =
        format!("replay s --post {url} --header 'Authorization: Bearer secret' --dead-letter dead");
    let ended = desk.run(&command, 0).says("2 entries delivered");
    let requests = requests.lock().unwrap();
    let key = |request: &String| {
        request.lines().find_map(|line| line.strip_prefix("idempotency-key: ")).unwrap().to_owned()
    };
    assert_eq!(
        requests.iter().map(key).collect::<Vec<_>>(),
        ["s/1-0", "s/1-0", "s/1-0", "s/2-0", "s/3-0", "s/4-0"]
    );
    assert!(
        requests[0].contains("authorization: bearer secret")
            && requests[0].ends_with(r#""fields":{"n":"1","event":"0"}}"#)
    );
    assert!(
        desk.read("dead").contains("302")
            && desk.read("dead").contains("422")
            && !ended.stderr.contains("secret")
    );
    desk.run(&format!("replay s --post {url} --header 'A: b\r\nC: d'"), 2)
        .says("HTTP does not allow");
}
