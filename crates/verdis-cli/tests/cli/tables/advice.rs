//! What a run says of rows that did not apply, followed to the letter.

use testkit::cmd;

use super::{CREDIT, credits};
use crate::support::{direct, lines};

#[test]
fn a_skipped_row_is_sent_alone_and_its_job_refuses_the_mended_file() {
    let (server, desk) = direct();
    let flags = "--command 'INCRBY {{user}} {{amount}}' --once";
    desk.write("f.csv", credits(0..3).replace("u1,1", "u1,"));
    desk.run(&format!("run f.csv {flags} --job j --skip-bad-lines"), 1).says("a file of their own");
    desk.write("f.csv", credits(0..3));
    for more in ["", "--retry-failed", "--retry-failed --skip-bad-lines"] {
        desk.run(&format!("run f.csv {flags} --job j {more}"), 2)
            .says("has skipped lines as bad (3)")
            .says("would apply everything again");
    }
    desk.write("g.csv", credits(1..2));
    desk.run(&format!("run g.csv {flags} --job k"), 0);
    desk.run(&format!("run f.csv {flags} --job k"), 2).says("applies everything again");
    desk.run(&format!("run f.csv {flags} --job k --retry-failed"), 2).says("no line of the job");
    assert_eq!(["u0", "u1", "u2"].map(|key| server.number(key)), [1; 3]);
}

#[test]
fn a_row_whose_id_has_applied_with_other_values_is_not_offered_again() {
    let (server, desk) = direct();
    desk.write("f.csv", credits(0..1));
    desk.run(&format!("run f.csv {CREDIT} --once"), 0);
    desk.write("f.csv", credits(0..1).replace("u0,1", "u0,5"));
    // A job's second run reports from its journal.
    for job in ["", "--job j", "--job j"] {
        let ended = desk.run(&format!("run f.csv {CREDIT} --once {job} --failed-out o.csv"), 1);
        assert!(!ended.says("leaves out 1 row whose id").stderr.contains("--retry-failed"));
        assert!(!desk.read("o.csv").contains("r0"));
    }
    desk.write("f.jsonl", r#"{"op": "r0", "command": ["INCRBY", "u0", "5"]}"#);
    desk.run("run f.jsonl --once --failed-out o.jsonl", 1);
    assert!(desk.read("o.jsonl").lines().all(|line| line.starts_with('#')));
    assert_eq!(server.number("u0"), 1);

    // An id that has only failed can still be corrected.
    server.run("SADD u1 wrong-type");
    for amount in ["2", "3"] {
        desk.write("f.csv", credits(1..2).replace("u1,1", &format!("u1,{amount}")));
        desk.run(&format!("run f.csv {CREDIT} --once --failed-out o.csv"), 1)
            .says("--retry-failed");
        assert!(desk.read("o.csv").contains("r1"));
    }
}

#[test]
fn only_rows_that_a_retry_would_send_are_advised_one() {
    let (server, desk) = direct();
    desk.write("f.csv", credits(0..1));
    let line = format!("run f.csv {CREDIT} --once --retry-for 0");
    server.run("CONFIG SET maxmemory 1");
    let full = desk.run(&line, 1).says("OOM").says("run the same command again");
    server.run("CONFIG SET maxmemory 0");
    desk.run(&line, 0);
    assert_eq!(server.number("u0"), 1);

    desk.write("f.csv", credits(1..2));
    let half = desk.run(&format!("{line} --command 'RPUSH {{{{user}}}} x'"), 1);
    for ended in [full, half.says("f.csv:2: may have applied in part")] {
        assert!(!ended.stderr.contains("with --retry-failed"), "{}", ended.stderr);
    }
}

#[test]
fn exactly_the_numbers_that_the_server_refuses_are_bad() {
    let (server, desk) = direct();
    let cells = "1|-40|0|-0|+1|007|1.50|.5|5.|1E+05|1e|1,000|#REF!|####|\u{2212}40| 1|1 |inf|-Infinity|nan|1_0|9223372036854775807|9223372036854775808";
    let cells = Vec::from_iter(cells.split('|'));
    desk.write(
        "f.tsv",
        "n\tx\n".to_owned() + &lines(cells.len(), |n| format!("{n}\t{}", cells[n])),
    );
    for command in [
        "HINCRBY k{{n}} f {{x}}",
        "INCRBYFLOAT k{{n}} {{x}}",
        "ZADD k{{n}} NX CH 1 a {{x}} b",
        "EXPIRE k{{n}} {{x}}",
        "GEOADD k{{n}} {{x}} 1 a",
        "SETBIT k{{n}} 1 {{x}}",
        "SET k{{n}} EX EX {{x}}",
    ] {
        server.run("FLUSHDB");
        let checked = desk.run(&format!("run f.tsv --command '{command}' --dry-run"), 2);
        assert_eq!(server.query::<i64>("DBSIZE"), 0);
        let mut refused = 0;
        for (n, cell) in cells.iter().enumerate() {
            let (name, rest) = command.split_once(' ').unwrap();
            let fill = |word: &str| word.replace("{{n}}", &n.to_string()).replace("{{x}}", cell);
            let words = Vec::from_iter(rest.split(' ').map(fill));
            let fails = server.try_query::<()>(cmd(name).arg(words)).is_err();
            // Redis 6.2 lets such a lifetime overflow, and deletes the key.
            let fails = fails || (command.starts_with("EXPIRE") && cell.ends_with("807"));
            let complaint = format!("f.tsv:{}: `x`", n + 2);
            assert_eq!(checked.stderr.contains(&complaint), fails, "{command}: {cell:?}");
            refused += usize::from(fails);
        }
        checked.says(&format!("has {refused} bad lines"));
    }
}
