//! The PostgreSQL sink.

use testkit::{Certificates, Postgres, cmd, wait_until};

use crate::support::{Ended, direct};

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
    let command = format!(
        "replay s --job j --key-field event --optional note --optional raw --db {} --sql \"{insert}\"",
        database.url()
    );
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

#[test]
fn a_connection_that_is_ended_with_a_message_counts_as_a_lost_one() {
    let ((server, desk), database) = (direct(), Postgres::start());
    server.add_entries("s", 1..=5);
    database.sql(
        "CREATE TABLE t (n integer); CREATE SEQUENCE calls;
         CREATE FUNCTION keep(n integer) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
             IF nextval('calls') = 3 THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF;
             INSERT INTO t VALUES (n);
         END $$",
    );
    let command = format!(
        "replay s --job j --dead-letter dead --db {} --sql 'SELECT keep(:n)'",
        database.url()
    );
    desk.run(&command, 4).says("57P01");
    desk.run(&command, 0);
    assert_eq!(database.sql("SELECT count(*), count(DISTINCT n) FROM t"), "5|5");
}

#[test]
fn a_pooler_in_transaction_mode_serves_one_run_after_another() {
    let ((server, desk), mut database) = (direct(), Postgres::start());
    server.add_entries("s", 1..=600);
    database
        .sql("CREATE DOMAIN allowed AS integer CHECK (VALUE != 77); CREATE TABLE t (n allowed)");
    let command = format!(
        "replay s --job j --key-field n --count 20 --dead-letter dead --db {} --sql 'INSERT INTO t VALUES (:n)'",
        database.pool()
    );
    (0..5).for_each(|_| _ = desk.run(&format!("{command} --limit 100"), 0));
    desk.run(&format!("{command} --dry-run --state lost"), 0)
        .says("100 entries would be delivered");
    desk.run(&format!("{command} --state lost"), 0).says("100 entries delivered");
    assert_eq!(database.sql("SELECT count(*), count(DISTINCT n) FROM t"), "599|599");
    assert_eq!(desk.rows("dead").len(), 1);
    desk.run("jobs j --forget", 0);
    assert_eq!(database.sql("SELECT count(*) FROM verdis_replay_jobs"), "0");
}

#[test]
fn the_environment_names_the_server_and_the_time_is_a_big_number() {
    let ((server, desk), database) = (direct(), Postgres::start());
    server.run("XADD s 1798102800000-0 n 1");
    database.sql("CREATE TABLE t (seconds bigint, millis text)");
    let mut command =
        desk.command("replay s --db postgres:// --sql 'INSERT INTO t VALUES (:_ms / 1000, :_ms)'");
    command.envs([("PGHOST", "127.0.0.1"), ("PGUSER", "postgres"), ("PGDATABASE", "postgres")]);
    Ended::from(command.env("PGPORT", database.port().to_string()).output().unwrap())
        .says("1 entry delivered");
    assert_eq!(database.sql("SELECT * FROM t"), "1798102800|1798102800000");
}

#[test]
fn certificates_are_verified_and_the_message_says_how_to_trust_one() {
    let ((server, desk), database, signed) =
        (direct(), Postgres::start(), Certificates::generate());
    server.add_entries("s", 1..=1);
    database.sql("CREATE TABLE t (n integer)");
    let replay = |url: &str, flags: &str, exit| {
        desk.run(&format!("replay s --sql 'INSERT INTO t VALUES (:n)' --db '{url}' {flags}"), exit)
    };
    let url = database.url() + "?sslmode=verify-full";
    replay(&url, "", 4).says("does not support TLS");

    // This is how PostgreSQL's manual makes a self-signed certificate, which marks it as an authority.
    let mut openssl = database.openssl();
    openssl.args(["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=db"]);
    openssl.args(["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:TRUE"]);
    openssl.args(["-keyout", "own.key", "-out", "own.pem"]).current_dir(desk.path(""));
    assert!(openssl.output().unwrap().status.success());
    desk.write("ca.pem", signed.pem("ca"));
    for (certificate, key, trusted, other) in [
        (signed.pem("cert"), signed.pem("key"), "ca.pem", "own.pem"),
        (desk.read("own.pem").into(), desk.read("own.key").into(), "own.pem", "ca.pem"),
    ] {
        database.use_tls(&certificate, &key);
        replay(&database.url(), "", 2).says("--sink-cacert");
        replay(&url, &format!("--sink-cacert {other}"), 2).says("certificate");
        let misnamed = url.replace("127.0.0.1", "db.invalid") + "&hostaddr=127.0.0.1";
        replay(&misnamed, &format!("--sink-cacert {trusted}"), 2).says("not valid for name");
        replay(&url, &format!("--sink-cacert {trusted}"), 0);
        replay(&format!("{url}&sslrootcert={trusted}"), "", 0);
    }
    assert_eq!(database.sql("SELECT count(*) FROM t"), "4");
}

#[test]
fn a_fault_of_the_database_is_no_dead_letter_and_a_second_replay_is_refused_alone() {
    let ((server, desk), database) = (direct(), Postgres::start());
    server.add_entries("s", 1..=2000);
    server.add_entries("other", 1..=5);
    database.sql("CREATE TABLE t (n integer)");
    let flags = format!(
        "--job j --dead-letter dead --db {} --sql 'INSERT INTO t VALUES (:n)'",
        database.url()
    );
    let count = || database.sql("SELECT count(*) FROM t").parse::<u64>().unwrap();
    let running = desk.spawn(&format!("replay s {flags} --rate 10"));
    wait_until("it has begun", || count() > 0);
    desk.run(&format!("replay other {flags} --state elsewhere"), 2).says("another stream key");
    let before = count();
    wait_until("it goes on", || count() > before + 1);
    database.sql("ALTER TABLE t RENAME TO away");
    assert_eq!(running.wait(), Some(1), "{}", desk.read("stderr"));
    database.sql("ALTER TABLE away RENAME TO t");
    desk.run(&format!("replay s {flags}"), 0);
    assert_eq!((count(), desk.read("dead").as_str()), (2000, ""));
}

#[test]
fn a_database_that_was_restored_gets_the_rows_that_it_lost() {
    let ((server, desk), database) = (direct(), Postgres::start());
    server.add_entries("s", 1..=30);
    database.sql("CREATE TABLE t (n integer)");
    let command =
        format!("replay s --job j --db {} --sql 'INSERT INTO t VALUES (:n)'", database.url());
    desk.run(&format!("{command} --limit 10"), 0);
    database.sql("CREATE TABLE backup AS TABLE verdis_replay_jobs");
    desk.run(&command, 0);
    database.sql("DELETE FROM t WHERE n > 10; DELETE FROM verdis_replay_jobs; INSERT INTO verdis_replay_jobs TABLE backup");
    desk.run(&command, 0).says("had come to 30-0");
    assert_eq!(database.sql("SELECT count(*), count(DISTINCT n) FROM t"), "30|30");
}

#[test]
fn an_entrys_statements_take_paths_and_apply_together_or_not_at_all() {
    let ((server, desk), database) = (direct(), Postgres::start());
    database
        .sql("CREATE TABLE t (n numeric, note text); CREATE TABLE u (n numeric CHECK (n != 2))");
    let big = r#"{"n":12345678901234567890.50,"note":"'); --"}"#;
    for payload in [r#"{"n":1}"#, r#"{"n":2}"#, r#"{"n":3"#, big] {
        server.try_query::<()>(cmd("XADD s * payload").arg(payload)).unwrap();
    }
    let sql = "INSERT INTO t VALUES (:payload.n, :payload.note || ';'); INSERT INTO u VALUES (:payload.n);";
    let job = format!("replay s --job j --db {}", database.url());
    desk.run(&format!("{job} --sql \"{sql}\""), 1).says("no value for payload.note");
    let job = format!("{job} --optional payload.note");
    desk.run(&format!("{job} --sql \"{sql}\""), 1).says("check constraint");
    desk.run(&format!("{job} --sql \"{sql}\" --dead-letter dead"), 0);
    assert_eq!(database.sql("SELECT * FROM t"), "1|\n12345678901234567890.50|'); --;");
    assert_eq!(database.sql("SELECT count(*) FROM u"), "2");
    assert!(desk.rows("dead")[1]["error"].as_str().unwrap().contains("not valid JSON"));

    let changed = sql.replace("payload.note", "payload.other");
    desk.run(&format!("{job} --state other.db --sql \"{changed}\""), 2).says("another target");
    desk.run(&format!("replay s --db {} --sql 'DELETE FROM t; COMMIT'", database.url()), 2)
        .says("leave out BEGIN, COMMIT");
}
