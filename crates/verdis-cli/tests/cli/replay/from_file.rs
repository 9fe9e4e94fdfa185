//! `verdis replay --from`: exports and dead letters.

use std::process::Stdio;

use super::numbers;
use crate::support::{Desk, direct};

const RECORD: &str = r#"--exec 'echo "$VERDIS_KEY $(cat)" >> got'"#;

fn line(number: u64) -> String {
    format!(r#"{{"id":"{number}-0","fields":{{"n":"{number}"}}}}"#)
}

#[test]
fn dead_letters_come_again_once_with_their_keys_and_bodies() {
    let (server, desk) = direct();
    server.add_entries("a", 1..=2);
    server.add_entries("b", 1..=2);
    let fail = r#"--exec 'echo "$VERDIS_KEY $(cat)" >> failed; exit 65' --dead-letter dead"#;
    desk.run(&format!("replay a --source shop --key-field n {fail}"), 0);
    desk.run(&format!("replay b --since 2-0 {fail}"), 0);
    desk.run(&format!("replay --match b --until 2-0 {fail}"), 0);
    // A crash can leave a letter twice.
    desk.write("dead", desk.read("dead").repeat(2));
    drop(server);
    assert_eq!(
        desk.count_after(&format!("replay --from dead --job redo {RECORD}"), 0, "duplicates"),
        4
    );
    assert_eq!(desk.read("got"), desk.read("failed"));
    assert!(desk.read("got").starts_with("shop/1 {") && desk.read("got").contains("\nb/2-0 {"));
    assert_eq!(numbers(&desk.run("replay b --from dead", 0)), [2, 1]);
    desk.run("replay c --from dead", 2).says("other streams");
    desk.run("replay --from dead --dead-letter dead", 2).says("same file");
}

#[test]
fn dead_letters_are_no_archive() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=3);
    desk.write("dead", r#"{"id":"2-0","fields":{"n":"2"},"error":"as release 0.1 wrote it"}"#);
    assert!(desk.run("replay s --archive dead", 2).says("--from").stdout.is_empty());
    desk.run(&format!("replay --from dead {RECORD}"), 0).says("does not name its stream");
    desk.run(&format!("replay s --from dead {RECORD}"), 0);
    let keys = Vec::from_iter(
        desk.read("got").lines().map(|line| line[..line.find(' ').unwrap()].to_owned()),
    );
    assert_eq!(keys, ["dead/2-0", "s/2-0"]);
}

#[test]
fn a_job_takes_later_lines_that_were_mended_or_added_and_refuses_another_file() {
    let (server, desk) = direct();
    let job = "replay --from f --job j --to-stream copy";
    desk.write("f", [line(5), line(1), line(9)].join("\n"));
    desk.run(&format!("{job} --limit 2"), 0);
    desk.write(
        "f",
        format!("\u{feff}{}\r\n\r\n", [line(5), line(1), line(3), line(4)].join("\r\n")),
    );
    desk.run(job, 0);
    desk.run(job, 0).says("already passed");
    std::fs::remove_file(desk.path("state.db")).unwrap();
    desk.write("f", desk.read("f") + &line(2));
    desk.run(job, 0);
    desk.write("f", [line(6), line(7)].join("\n"));
    desk.run(job, 2).says("does not start with the 5 entries");
    assert_eq!(server.entry_numbers("copy"), [5, 1, 3, 4, 2]);
}

#[test]
fn an_export_is_read_from_a_pipe_and_through_a_window() {
    let desk = Desk::new(format!("redis://127.0.0.1:{}", testkit::free_port()));
    let mut child = desk
        .command("replay --from - --since 2-0 --until 4-0")
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = Vec::from_iter((1..=5).map(line)).join("\n");
    std::io::Write::write_all(&mut child.stdin.take().unwrap(), lines.as_bytes()).unwrap();
    assert_eq!(numbers(&child.wait_with_output().unwrap().into()), [2, 3]);
}

#[test]
fn a_bad_file_is_refused_before_any_entry_is_delivered() {
    let (_server, desk) = direct();
    for (rest, cause) in [
        ("{\n  \"id\": \"2-0\"\n}", "jq -c"),
        (r#"{"id":"2-0","fields":{"n":2}}"#, "every value in quotes"),
        (r#"{"id":"2-0","fields":{"n":"#, "cut off"),
        (r#"{"id":"1-0","fields":{"n":"other"}}"#, "other fields"),
        (r#"{"id":"2-0","fields":{"n":"2"},"error":"","key":"a\r\nb"}"#, "printable"),
    ] {
        desk.write("f", format!("{}\n{rest}", line(1)));
        assert!(desk.run("replay --from f", 2).says("f:2: ").says(cause).stdout.is_empty());
    }
}
