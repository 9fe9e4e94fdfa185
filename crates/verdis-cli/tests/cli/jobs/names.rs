//! A job is known by its name and its commands, on every machine.

use serde_json::json;
use testkit::{Cluster, Server};

use super::{list, pushes};
use crate::support::{Desk, Running, direct, lines};

const RUN: &str = "run f.csv --command 'INCRBY {{user}} {{amount}}'";
const ID: &str = "--id '{{ref}}'";
const STOP: &str = "--window 1 --max-errors 1";
/// Only the server can know that it is too much.
const OVERFLOW: &str = "9223372036854775807";

fn table(amount: &str) -> String {
    format!("ref,user,amount\nr1,ann,1\nr2,bob,{amount}\nr3,cy,1\n")
}

#[test]
fn a_job_or_ids_apply_once_without_another_flag() {
    for flags in ["--job j", ID, &format!("{ID} --job j")] {
        let (server, desk) = direct();
        desk.write("f.csv", table("1"));
        for state in ["a.db", "a.db", "b.db"] {
            desk.run(&format!("{RUN} {flags} --state {state}"), 0);
        }
        desk.run(&format!("{RUN} {flags} --once --summary s"), 0);
        assert!(desk.json("s")["applied_at"].is_string());
        assert_eq!(["ann", "bob", "cy"].map(|key| server.number(key)), [1; 3]);
    }
}

#[test]
fn the_same_commands_are_the_same_job_however_they_are_saved() {
    let commands = [["INCRBY", "n", "1"], ["INCRBY", "wrong", "1"], ["INCRBY", "n", "10"]];
    let each = |line: &dyn Fn([&str; 3]) -> String| commands.map(line).concat();
    let resp = |word: &str| format!("${}\r\n{word}\r\n", word.len());
    let table = "--command 'INCRBY {{key}} {{n}}'";
    let copies = [
        ("", "\u{feff}".to_owned() + &each(&|words| words.join(" ") + "\r\n\r\n")),
        ("", each(&|[_, key, n]| format!("# a comment\nincrby\t\"{key}\" '{n}'\n")) + "quit"),
        ("", each(&|words| json!(words).to_string() + "\n")),
        ("", each(&|words| format!("*3\r\n{}", words.map(resp).concat()))),
        (table, "key,n\n".to_owned() + &each(&|[_, key, n]| format!("{key},{n}\n"))),
        (table, "N;Key\r\n".to_owned() + &each(&|[_, key, n]| format!("\"{n}\";{key}\r\n;\r\n"))),
        (table, json!(commands.map(|[_, key, n]| json!({"key": key, "n": n}))).to_string()),
    ];
    for (flags, copy) in copies {
        for state in ["state.db", "other.db"] {
            let (server, desk) = direct();
            server.run("SADD wrong x");
            desk.write("f", each(&|words| words.join(" ") + "\n"));
            desk.run(&format!("run f --job j {STOP}"), 4);
            desk.write("copy", &copy);
            for line in [&format!("copy {flags} --state {state}"), "f", "f --state third.db"] {
                desk.run(&format!("run {line} --job j --report r"), 1);
                assert_eq!((desk.letters("r").as_str(), server.number("n")), ("CFC", 11), "{copy}");
            }
        }
    }
}

#[test]
fn other_commands_under_its_name_are_refused() {
    let (server, cluster) = (Server::start(), Cluster::start());
    for (url, ann) in [
        (server.url(), &(|| server.number("ann")) as &dyn Fn() -> i64),
        (cluster.url(), &|| cluster.query("GET ann")),
    ] {
        let desk = Desk::new(url);
        let run = |flags: &str, code| desk.run(&format!("{RUN} {flags}"), code);
        desk.write("start", "SET bob 1");
        desk.run("run start", 0);
        desk.write("f.csv", table(OVERFLOW));
        run(&format!("--job a {STOP}"), 4);
        run(&format!("--job b {ID} {STOP}"), 4);
        for state in ["state.db", "new.db"] {
            desk.write("f.csv", table(OVERFLOW));
            for flags in [&format!("--job a {ID}"), "--job b"] {
                run(&format!("{flags} --state {state}"), 2).says("other commands");
            }
            desk.write("f.csv", table("1"));
            for flags in ["--job a", &format!("--job b {ID}")] {
                run(&format!("{flags} --state {state}"), 2).says("is unfinished");
            }
        }
        run(&format!("--job b {ID} --retry-failed --state new.db"), 4);
        run(&format!("--job b {ID} --state new.db"), 0);

        desk.write("f.csv", table(OVERFLOW));
        run("--job a --state other.db", 1);
        desk.write("f.csv", table("1"));
        run("--job a --state new.db", 2).says("has finished").says("add --retry-failed");
        assert_eq!(ann(), 2);

        desk.run("jobs a --forget --state new.db", 0);
        run("--job a --state new.db", 0);
        assert_eq!(ann(), 3);
    }
}

#[test]
fn a_file_that_has_grown_is_refused_with_its_new_lines() {
    for (ids, state) in [("", "state.db"), ("", "new.db"), (ID, "state.db"), (ID, "new.db")] {
        let (server, desk) = direct();
        desk.write("f.csv", table("1"));
        desk.run(&format!("{RUN} {ids} --job j"), 0);
        desk.write("f.csv", table("1").replace('\n', "\r\n") + "\r\nr4,dee,1\r\n");
        let line = format!("{RUN} {ids} --state {state}");
        desk.run(&format!("{line} --job j"), 2).says("under another name, with --lines 6-");
        assert_eq!(server.number("dee"), 0);
        for flags in ["--job k --lines 6-", "--job k --lines 6-", "--job j --lines 1-5"] {
            desk.run(&format!("{line} {flags}"), 0);
        }
        assert_eq!(["ann", "bob", "cy", "dee"].map(|key| server.number(key)), [1; 4]);
    }
}

#[test]
fn of_two_files_that_race_for_a_name_only_one_applies() {
    let (server, desk) = direct();
    for round in 0..10 {
        let keys = ["a", "b"].map(|file| format!("{file}{round}"));
        let racers = keys.each_ref().map(|key| {
            desk.write(key, lines(50, |_| format!("INCR {key}")));
            desk.spawn(&format!("run {key} --job j{round} --state {key}.db"))
        });
        let mut ends = racers
            .map(Running::wait)
            .into_iter()
            .zip(&keys)
            .map(|(code, key)| (code, server.number(key)))
            .collect::<Vec<_>>();
        ends.sort_unstable();
        assert_eq!(ends, [(Some(0), 50), (Some(2), 0)], "{}", desk.read("stderr"));
    }
}

#[test]
fn forgetting_a_name_spares_its_job_in_another_database() {
    let (server, desk) = direct();
    desk.write("f", pushes(1));
    let run =
        |database, state| desk.run(&format!("run f --job j -n {database} --state {state}"), 0);
    _ = (run(0, "a"), run(1, "b"));
    desk.run("jobs j --forget -n 1 --state c", 0);
    _ = (run(0, "d"), run(1, "e"));
    assert_eq!(list(&server), [0]);
    server.run("SELECT 1");
    assert_eq!(list(&server), [0, 0]);
}
