//! Files that share ids with an earlier one, after its receipts have expired.

use testkit::Cluster;

use super::records::{BRIEF, STOP, TABLE, WAYS, expire, named_command};
use crate::support::{Desk, direct, lines};

/// Each row adds 1 to the key that is also its id.
fn write(desk: &Desk, keys: &str) {
    desk.write(
        "f.csv",
        format!("ref,key\n{}", String::from_iter(keys.chars().map(|key| format!("{key},{key}\n")))),
    );
}

#[test]
fn a_sorted_shorter_or_longer_file_is_refused_with_the_lines_that_are_new() {
    for way in &WAYS[1..] {
        let (server, desk) = direct();
        write(&desk, "abc");
        desk.run(&format!("{TABLE} {way} {BRIEF}"), 0);
        expire(&server);
        let line = format!("{TABLE} {}", WAYS[1]);
        desk.run(&format!("{line} --lines 3-"), 2).says("f.csv:3-4: these ids");
        write(&desk, "cba");
        desk.run(&line, 2).says("no other rows to send");
        write(&desk, "dbe");
        for flags in ["", "--job k", "--check"] {
            desk.run(&format!("{line} {flags}"), 2).says("f.csv:3: these").says("--lines 2,4");
        }
        desk.run(&format!("{line} --lines 2,4"), 0);
        assert_eq!(["a", "b", "c", "d", "e"].map(|key| server.number(key)), [1; 5]);

        let said = desk.run(&line, 2).stderr;
        desk.run(&format!("{} --state new.db", named_command(&said)), 0);
        desk.run(&line, 0);
        assert_eq!(["b", "d"].map(|key| server.number(key)), [2, 1]);
    }
}

#[test]
fn a_row_that_failed_can_come_again_until_it_has_applied() {
    for way in &WAYS[1..] {
        let (server, desk) = direct();
        server.run("SADD b x");
        write(&desk, "ab");
        desk.run(&format!("{TABLE} {way} {BRIEF}"), 1);
        expire(&server);
        server.run("DEL b");
        let line = format!("{TABLE} {} {BRIEF}", WAYS[1]);
        write(&desk, "b");
        desk.run(&line, 0);
        expire(&server);
        write(&desk, "cb");
        desk.run(&line, 2).says("use --lines 2");
        assert_eq!(["a", "b", "c"].map(|key| server.number(key)), [1, 1, 0]);
    }
}

#[test]
fn a_row_that_was_retried_beside_new_ones_is_remembered() {
    let (server, desk) = direct();
    let line = format!("{TABLE} {} {BRIEF}", WAYS[1]);
    server.run("SADD b x");
    write(&desk, "ab");
    desk.run(&line, 1);
    server.run("DEL b");
    write(&desk, "abc");
    desk.try_run(&format!("{line} --retry-failed"));
    expire(&server);
    desk.run(&line, 3);
    write(&desk, "bd");
    desk.run(&line, 2).says("f.csv:2: these ids");
    assert_eq!(server.number("b"), 1);
}

#[test]
fn a_job_does_not_resume_or_retry_rows_that_another_file_has_applied() {
    for (first, code, then, rows) in [("", 1, "--retry-failed", "b"), (STOP, 4, "", "c")] {
        let (server, desk) = direct();
        let line = format!("{TABLE} {} {BRIEF}", WAYS[1]);
        server.run("SADD b x");
        write(&desk, "abc");
        desk.run(&format!("{line} --job j {first}"), code);
        server.run("DEL b");
        write(&desk, rows);
        desk.run(&format!("{line} {then}"), 0);
        expire(&server);
        write(&desk, "abc");
        desk.run(&format!("{line} --job j {then}"), 2).says("these ids");
        assert_eq!(server.number(rows), 1);
    }
}

#[test]
fn the_rows_of_an_unfinished_file_can_come_again_while_its_receipts_last() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    let line = format!("{TABLE} {}", WAYS[1]);
    desk.write("wrong", "SADD b x");
    desk.run("run wrong", 0);
    write(&desk, "abc");
    desk.run(&format!("{line} {STOP}"), 4);
    write(&desk, "ca");
    desk.run(&format!("{line} --summary s"), 0);
    assert_eq!(desk.counts("s", ["new", "duplicates"]), [1, 1]);
}

#[test]
fn a_file_with_more_ids_than_are_remembered_is_known_by_a_sample() {
    let (server, desk) = direct();
    let line = format!("{TABLE} {}", WAYS[1]);
    let rows = |count| format!("ref,key\n{}", lines(count, |n| format!("r{n},n")));
    desk.write("f.csv", rows(50_010));
    desk.run(&format!("{line} {BRIEF}"), 0);
    expire(&server);
    desk.write("f.csv", rows(50_020));
    desk.run(&line, 2).says("--lines 50012-");
    desk.run(&format!("{line} --lines 100-"), 2).says("Other lines may repeat too");
    assert_eq!(server.number("n"), 50_010);
}
