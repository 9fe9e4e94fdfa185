//! A misspelt name, a wrong file or a short outage costs nothing, and is not exit 0.

use super::{select, table};
use crate::support::direct;

#[test]
fn a_missing_parameter_fails_its_entry_unless_it_is_optional() {
    for line in ["replay s", "consume s --group g --drain --max-deliveries 1"] {
        let (server, desk) = direct();
        server.add_entries("s", 1..=2);
        let database = table(&desk, "n");
        database.execute("INSERT INTO t VALUES (10)", []).unwrap();
        let line = format!("{line} --db db --sql 'UPDATE t SET n = n + coalesce(:tip, 1)'");
        assert_eq!(desk.count_after(&format!("{line} --dry-run"), 0, "failed"), 2);
        desk.run(&format!("{line} --optional top"), 1).says("no value for tip");
        assert_eq!(select(&database, "SELECT n FROM t"), "10");
        desk.run(&format!("{line} --optional tip"), 0).says(":tip was always NULL");
        assert_eq!(select(&database, "SELECT n FROM t"), "12");
        desk.run("replay s --command 'SET k {{tip}}' --optional tip", 2).says("template");
    }
}

#[test]
fn sqlite_compares_a_field_with_a_number_as_a_number() {
    let (server, desk) = direct();
    server.run(r#"XADD s 1-0 amount 5 most 40 code 007 day 2026-01-02 p {"a":2.5}"#);
    let database = table(&desk, "n");
    database
        .execute_batch(
            "CREATE TABLE u (code TEXT, cents INTEGER); INSERT INTO u VALUES ('007', 40)",
        )
        .unwrap();
    let line =
        |value: &str| format!("replay s --db db --sql \"INSERT INTO t SELECT {value} FROM u\"");
    let holding = [
        "NOT :amount > 100",
        "100 >= :amount",
        "(:amount) /* why */ < 1e2",
        "@amount < 100",
        ":p.a < 3 AND :p.a > -1",
        ":amount = 5 AND 5 IS :amount AND NOT :amount <> 5",
        ":amount BETWEEN 1 AND 10 AND 7 BETWEEN :amount AND :most",
        ":amount IN (4, 5) AND :most NOT IN (4, 5) AND 5 IN (:amount, :most)",
        ":amount < :most AND :amount < :_ms * 10",
        ":amount < cents AND :amount < cents + 1 AND u.cents - 1 > :amount",
        ":amount < (SELECT sum(cents) FROM u) AND :amount < abs(cents)",
        "coalesce(:amount, 0) < 100 AND max(:amount, 100) = 100 AND nullif(:amount, 5) IS NULL",
        "CASE :amount WHEN 5 THEN 1 END",
        "CAST(:amount AS NUMERIC) < 100",
        ":code = code AND :code = '007' AND :code < '1' AND :code = 7 AND :day != 1",
        ":day > '2026-01-01' AND :day > date('2025-01-01') AND max(:day, code) = :day",
        ":p ->> 'a' = 2.5",
    ];
    let all = holding.map(|condition| format!("coalesce(({condition}), 0)")).join(" || ");
    desk.run(&line(&format!("{all} || :code")), 0);
    assert_eq!(select(&database, "SELECT n FROM t"), "1".repeat(holding.len()) + "007");

    desk.run(&line(":day > 100"), 1).says("is compared with a number, and is none");
    desk.run(&format!("{} --dead-letter dead", line("max(cents, :amount)")), 1)
        .says("CAST(:amount AS NUMERIC)");
    assert_eq!(
        (select(&database, "SELECT count(*) FROM t"), desk.read("dead")),
        ("1".into(), "".into())
    );
}

#[test]
fn a_file_is_replaced_only_on_purpose() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=2);
    for line in ["replay s --out f", "replay s --out f --job j"] {
        desk.write("f", "precious\n");
        desk.run(line, 2).says("not empty");
        assert_eq!(desk.read("f"), "precious\n");
        desk.run(&format!("{line} --overwrite"), 0);
        assert_eq!(desk.rows("f").len(), 2);
    }
    server.add_entries("s", 3..=3);
    assert_eq!(
        desk.count_after("replay s --out f --job j --overwrite --catch-up", 0, "delivered"),
        1
    );
    desk.run("replay s --out f --overwrite", 2).says("belongs to the job");
    assert_eq!(desk.rows("f").len(), 3);
}

#[test]
fn no_output_replaces_an_input_or_a_state_file() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=2);
    desk.run("replay s --job j --out f", 0);
    desk.run("replay s --job j --out g --state other.db", 0);
    drop(table(&desk, "n"));
    desk.write("ca.pem", "-----BEGIN CERTIFICATE-----\n");
    desk.write("commands", "SET k 1\n");
    desk.write("copy", desk.read("f"));
    let contents = || {
        ["state.db", "other.db", "db", "ca.pem", "commands", "copy"]
            .map(|name| std::fs::read(desk.path(name)).unwrap())
    };
    let before = contents();
    for output in [
        "replay s --overwrite --out @",
        "replay s --summary @",
        "replay s --dead-letter @",
        "consume s --group g --drain --out @",
        "consume s --group g --drain --out - --summary @",
        "consume s --group g --drain --out - --dead-letter @",
        "run commands --report @",
        "update k --create --summary @ -- echo 1",
    ] {
        for file in ["state.db", "state.db-wal", "other.db", "ca.pem"] {
            desk.run(&output.replace('@', file), 2);
        }
    }
    for line in [
        "replay s --summary db",
        "consume s --group g --drain --out db",
        "replay s --archive copy --out copy --overwrite",
        "replay s --archive copy --summary copy.gaps",
        "update k --summary commands -- cat commands",
    ] {
        desk.run(line, 2);
    }
    let mut piped = desk.command("replay --from - --out copy --overwrite");
    let piped = piped.stdin(std::fs::File::open(desk.path("copy")).unwrap()).output().unwrap();
    assert_eq!(piped.status.code(), Some(2));
    assert!(contents() == before && server.query::<u64>("EXISTS k") == 0);
}

#[test]
fn a_run_that_ends_in_dead_letters_is_not_exit_0() {
    for line in ["replay s", "consume s --group g --drain --max-deliveries 1"] {
        for (program, code, dead) in [
            ("exit 1", 1, 9),
            ("exit 65", 1, 9),
            ("[ ${VERDIS_ID%-0} -lt 3 ]", 1, 7),
            ("[ ${VERDIS_ID%-0} -lt 9 ]", 0, 1),
            ("[ ${VERDIS_ID%-0} -gt 7 ]", 0, 7),
        ] {
            let (server, desk) = direct();
            server.add_entries("s", 1..=9);
            desk.run(&format!("{line} --dead-letter dead --exec '{program}'"), code);
            assert_eq!(desk.rows("dead").len(), dead);
        }
    }
}
