//! The PostgreSQL sink.

use testkit::{Postgres, cmd, wait_until};

use crate::support::direct;

#[test]
fn each_row_arrives_once_through_twenty_kills() {
    let ((server, desk), database) = (direct(), Postgres::start());
    server.add_entries("s", 1..=200_000);
    database.sql("CREATE TABLE t (n integer)");
    let command =
        format!("replay s --job j --db {} --sql 'INSERT INTO t VALUES (:n)'", database.url());
    desk.kill_often(&command, 200_000, || database.sql("SELECT count(*) FROM t").parse().unwrap());
    assert_eq!(
        database.sql("SELECT count(*), count(DISTINCT n), max(n) FROM t"),
        "200000|200000|200000"
    );
}

#[test]
fn fields_stay_data_and_a_failing_row_is_rolled_back_alone() {
    let ((server, desk), database) = (direct(), Postgres::start());
    database.sql(
        "CREATE TABLE t (id text, n integer CHECK (n != 4), note text, raw bytea, line jsonb)",
    );
    let mut first = cmd("XADD s 1-0 n 1 event 0 note");
    server.try_query::<()>(first.arg("'); DROP TABLE t; --").arg("raw").arg(b"\xff\0")).unwrap();
    server.add_entries("s", 2..=7);
    server.run("XADD s 8-0 n secret event 9");
    let insert = "INSERT INTO t VALUES (:_id, :n, :note || ':n'::text, :raw, :_json)";
    let command =
        format!("replay s --job j --key-field event --db {} --sql \"{insert}\"", database.url());
    desk.run(&command, 1).says("entry 4-0 failed");
    assert_eq!(
        database.sql("SELECT id, note, raw FROM t"),
        "1-0|'); DROP TABLE t; --:n|\\xff00\n2-0||"
    );

    let ended = desk.run(&format!("{command} --dead-letter dead --summary s"), 0);
    assert!(!ended.stderr.contains("secret"));
    assert_eq!(
        database.sql("SELECT string_agg(line->>'id', ' ' ORDER BY n) FROM t"),
        "1-0 2-0 5-0 6-0"
    );
    assert_eq!((desk.rows("dead").len(), &desk.json("s")["duplicates"]), (2, &1.into()));

    desk.run("jobs j --forget", 0);
    assert_eq!(database.sql("SELECT count(*) FROM verdis_replay_keys"), "0");
    desk.run(
        &format!("replay s --db {} --sql 'INSERT INTO absent VALUES (:n)'", database.url()),
        2,
    );
}

#[test]
fn a_job_resumes_exactly_after_its_connection_is_ended() {
    let ((server, desk), database) = (direct(), Postgres::start());
    server.add_entries("s", 1..=20_000);
    database.sql("CREATE TABLE t (n integer)");
    let command =
        format!("replay s --job j --db {} --sql 'INSERT INTO t VALUES (:n)'", database.url());
    let running = desk.spawn(&format!("{command} --rate 500"));
    wait_until("it has begun", || database.sql("SELECT count(*) FROM t") != "0");
    database.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
         WHERE backend_type = 'client backend' AND pid != pg_backend_pid()",
    );
    assert!(matches!(running.wait(), Some(3 | 4)), "{}", desk.read("stderr"));
    desk.run(&command, 0);
    assert_eq!(database.sql("SELECT count(*), count(DISTINCT n) FROM t"), "20000|20000");
}
