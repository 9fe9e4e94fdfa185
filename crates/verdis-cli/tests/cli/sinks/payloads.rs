//! Paths into JSON payloads, `--filter`, `--body`, several statements and `--keep-ids`.

use testkit::{Server, cmd};

use super::{endpoint, select, table};
use crate::support::{Desk, Ended, direct};

/// The entries `1-0`, `2-0` and so on, with these payloads.
pub(crate) fn add_payloads(server: &Server, payloads: &[&str]) {
    for (index, payload) in payloads.iter().enumerate() {
        let mut add = cmd(&format!("XADD s {}-0 payload", index + 1));
        server.try_query::<()>(add.arg(payload)).unwrap();
    }
}

fn orders() -> (Server, Desk) {
    let (server, desk) = direct();
    let payloads = [
        r#"{"type": "order", "user": {"id": 12345678901234567890}, "cents": 1.50, "at": 1}"#,
        r#"{"type": "refund", "user": {"id": 12345678901234567891}, "cents": 900, "at": 2}"#,
        r#"{"type": "order", "user": {"id": 12345678901234567890}, "note": "x'); --\r\n", "at": 3}"#,
    ];
    add_payloads(&server, &payloads);
    (server, desk)
}

fn ids(ended: &Ended) -> String {
    let ids: Vec<_> =
        ended.rows().iter().map(|row| row["id"].as_str().unwrap().to_owned()).collect();
    ids.join(" ")
}

#[test]
fn a_path_works_wherever_a_field_is_named() {
    let (server, desk) = orders();
    server.run(r#"XADD s 4-0 payload.type refund payload {"type":"order","user":{"id":1},"at":3}"#);
    for (flags, expected) in [
        ("--where payload.type=refund", "2-0 4-0"),
        ("--where payload.user.id=12345678901234567891", "2-0"),
        ("--key-field payload.user.id", "1-0 2-0 4-0"),
        ("--event-time payload.at --since 3-0 --until 4-0 --lateness 1s", "3-0 4-0"),
        ("--filter '.payload.cents > 100 or .payload.note' --where payload.at=3", "3-0"),
        ("--filter '.payload | has(\"cents\")' --filter '.payload.cents < 2'", "1-0"),
    ] {
        let ended = desk.run(&format!("replay s {flags}"), 0);
        assert_eq!(ids(&ended), expected, "{flags}");
        assert!(!ended.stderr.contains("no entry had"), "{}", ended.stderr);
    }
    // Out of order, the later entry of the user would not find the file of the earlier one.
    let command = "case $VERDIS_ID in 1-0) sleep 0.2; touch $VERDIS_STREAM;; 3-0) test -e s;; esac";
    desk.run(&format!("replay s --concurrency 4 --order-by payload.user.id --exec '{command}'"), 0);
}

#[test]
fn a_field_that_no_entry_had_gets_a_warning() {
    let (_server, desk) = orders();
    for flags in [
        "--where payload.typo=a",
        "--filter '.payload.typo == 1 or .payload.cents'",
        "--order-by payload.typo",
        "--event-time payload.typo",
    ] {
        let ended = desk.run(&format!("replay s {flags}"), 0);
        assert_eq!(
            ended.says("no entry had a field payload.typo").stderr.matches("no entry had").count(),
            1
        );
    }
}

#[test]
fn bad_json_fails_its_entry_and_nothing_is_lost() {
    let (server, desk) = direct();
    add_payloads(&server, &[r#"{"n":1}"#, r#"{"n":2,"secret"#, r#"{"n":3}"#]);
    let database = table(&desk, "n");
    let uses = [
        "--where payload.n=3",
        "--filter '.payload.n == 3' --to-stream copy",
        "--key-field payload.n",
        "--event-time payload.n",
        "--order-by payload.n",
        "--command 'RPUSH list {{payload.n}}'",
        "--db db --sql 'INSERT INTO t VALUES (:payload.n)'",
    ];
    for (job, flags) in uses.iter().enumerate() {
        let command = format!("replay s --job j{job} {flags}");
        assert_eq!(desk.count_after(&format!("{command} --dry-run"), 0, "failed"), 1);
        let ended =
            desk.run(&command, 1).says("entry 2-0 failed: its field payload is not valid JSON");
        assert!(!ended.stderr.contains("secret"));
        desk.run(&format!("{command} --dead-letter dead{job}"), 0).says("the last is 3-0");
        assert_eq!(desk.rows(&format!("dead{job}")).len(), 1, "{flags}");
    }
    assert_eq!(server.query::<Vec<u64>>("LRANGE list 0 -1"), [1, 3]);
    assert_eq!(select(&database, "SELECT group_concat(n) FROM t"), "1,3");
    // A condition that leaves the entry out decides, wherever it stands.
    desk.run("replay s --where payload.n=3 --where kind=order", 0);
    assert_eq!(ids(&desk.run("replay s --filter '.payload.n? == 3'", 0)), "3-0");
}

#[test]
fn a_job_refuses_another_filter_body_or_kind_of_id() {
    let (_server, desk) = orders();
    let (url, _) = endpoint(&["200 OK"]);
    let post = format!("--post {url} --body payload");
    for (job, first, second, what) in [
        ("a", "--filter .payload.cents", "--filter .payload.at", "filter"),
        ("b", "--filter .payload.cents", "", "filter"),
        ("c", &post, &format!("--post {url}"), "target"),
        ("d", "--to-stream copy", "--to-stream copy --keep-ids", "target"),
    ] {
        desk.run(&format!("replay s --job {job} --limit 1 {first}"), 0);
        desk.run(&format!("replay s --job {job} {second}"), 2).says(&format!("another {what}"));
    }
    desk.run("replay s --filter '.payload.type = \"refund\"'", 2).says("write ==");
}

#[test]
fn the_body_is_the_payload_as_it_was_written() {
    let (server, desk) = direct();
    let payload = r#"{ "id" : "a\r\nX: y", "n":1.50,"big":12345678901234567890 }"#;
    add_payloads(&server, &[payload]);
    server.run(r#"XADD s 2-0 other {"id":2}"#);
    let (url, requests) = endpoint(&["200 OK", "200 OK"]);
    let command = format!("replay s --post {url} --body payload");
    desk.run(&command, 1).says("entry 2-0 failed: it has no value for payload");
    desk.run(&format!("{command} --key-field payload.id --limit 1"), 0);
    let requests = requests.lock().unwrap();
    assert!(requests[0].ends_with(&format!("\r\n\r\n{payload}")), "{}", requests[0]);
    assert!(requests[1].contains("idempotency-key: s/a%0d%0ax:%20y\r\n"), "{}", requests[1]);
    desk.run("replay s --body payload", 2);
    desk.run("replay s --body payload --out f", 2);
}

#[test]
fn an_entrys_statements_apply_together_or_not_at_all() {
    let (_server, desk) = orders();
    let database = table(&desk, "id, note");
    database.execute_batch("CREATE TABLE u (cents CHECK (cents IS NOT '900'))").unwrap();
    let first = "INSERT INTO t VALUES (:payload.user.id, :payload.note || ';' || :_stream) -- why";
    let second = "INSERT INTO u VALUES (:payload.cents); DELETE FROM u WHERE cents IS NULL;";
    let command = format!(
        "replay s --job j --optional payload.note --optional payload.cents --db db --sql \"{first}\" --sql '{second}'"
    );
    assert_eq!(desk.count_after(&format!("{command} --dead-letter dead"), 0, "failed"), 1);
    assert_eq!(
        select(&database, "SELECT group_concat(id || coalesce(note, '')) FROM t"),
        "12345678901234567890,12345678901234567890x'); --\r\n;s"
    );
    assert_eq!(select(&database, "SELECT group_concat(coalesce(cents, 'null')) FROM u"), "1.50");
    desk.run("replay s --db db --sql 'DELETE FROM t; COMMIT'", 2)
        .says("statement 2 cannot be used");
    desk.run("replay s --db db --sql 'BEGIN IMMEDIATE; DELETE FROM t'", 2).says("leave out BEGIN");
}

#[test]
fn a_copy_keeps_its_ids_and_stops_at_one_that_is_taken() {
    let (server, desk) = orders();
    let command = "replay s --to-stream copy --keep-ids";
    desk.run(&format!("{command} --job j --limit 1"), 0);
    desk.run(&format!("{command} --job j"), 0);
    desk.run(&format!("{command} --dead-letter dead"), 1).says("id or a higher one");
    assert_eq!(desk.run("replay copy", 0).stdout, desk.run("replay s", 0).stdout);
    assert_eq!((server.query::<u64>("XLEN copy"), desk.read("dead").as_str()), (3, ""));
    desk.run("replay s --keep-ids", 2);
    desk.run("replay s --keep-ids --command 'INCR n'", 2);
}
