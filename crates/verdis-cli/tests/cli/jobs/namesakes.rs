//! A job's name on a second machine, with another file or other flags.

use testkit::{Cluster, Server};

use super::{list, pushes};
use crate::support::{Desk, direct};

const RUN: &str = "run f.csv --command 'INCRBY {{user}} {{amount}}'";
const ID: &str = "--id '{{ref}}'";
const STOP: &str = "--window 1 --max-errors 1";
/// Only the server can know that it is too much.
const OVERFLOW: &str = "9223372036854775807";

fn table(amount: &str) -> String {
    format!("ref,user,amount\nr1,ann,1\nr2,bob,{amount}\nr3,cy,1\n")
}

#[test]
fn a_forgotten_flag_or_a_mended_cell_repeats_nothing() {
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
        run(&format!("--job a --once {STOP}"), 4);
        run(&format!("--job b --once {ID} {STOP}"), 4);
        for (flags, words) in [
            ("--job a", "with --once"),
            (&format!("--job a --once {ID}"), "no --id"),
            ("--job b --once", "with --id and --once"),
            (&format!("--job b {ID}"), "with --id and --once"),
        ] {
            run(&format!("{flags} --state new.db"), 2).says(words).says("applies in full");
        }
        desk.write("f.csv", table("1"));
        for flags in ["--job a --once", "--job a", "--job b --once"] {
            run(&format!("{flags} --state new.db"), 2).says("is unfinished");
        }
        // The ids protect the rows that have applied.
        run(&format!("--job b --once {ID} --state new.db"), 1).says("add --retry-failed");
        assert_eq!(ann(), 2);

        desk.write("f.csv", table(OVERFLOW));
        run("--job a --once --state other.db", 1);
        desk.write("f.csv", table("1"));
        run("--job a --once --state new.db", 2).says("a corrected copy");
        assert_eq!(ann(), 2);

        desk.run("jobs a --forget --state new.db", 0);
        run("--job a --state new.db", 0);
        assert_eq!(ann(), 3);
    }
}

#[test]
fn a_name_can_be_used_again_for_another_file() {
    let (server, desk) = direct();
    let run = |file: &str, flags: &str, code| {
        desk.write("f", file);
        let ended = desk.run(&format!("run f --job j {flags}"), code);
        std::fs::remove_file(desk.path("state.db")).unwrap();
        ended
    };
    assert!(!run("INCR a", "--once", 0).stderr.contains("warning"));
    run("INCR a", "", 2).says("with --once");
    run("INCR a", "-n 1", 0);
    run("INCR b\nGET\nINCR c", &format!("--once {STOP}"), 4).says("a finished job of this name");
    run("INCR b\nGET b\nINCR c", "--once", 2).says("is unfinished");
    run("INCR d", "--once", 0).says("an unfinished job of this name");
    run("INCR a", "--once", 0).says("already finished");
    assert_eq!(["a", "b", "c", "d"].map(|key| server.number(key)), [1, 1, 0, 1]);
}

#[test]
fn a_job_without_once_needs_no_rights_on_verdis_keys_and_writes_none() {
    let (server, desk) = direct();
    server.run("ACL SETUSER app on >pw ~list +@all -@scripting");
    desk.write("f", pushes(3));
    desk.run("run f --job j --user app -a pw", 0);
    desk.run("run f --job k", 0);
    assert_eq!((list(&server).len(), server.query::<i64>("DBSIZE")), (6, 1));
}

#[test]
fn forgetting_a_name_spares_its_job_in_another_database() {
    let (server, desk) = direct();
    desk.write("f", "INCR n");
    let run = |database, state| {
        desk.run(&format!("run f --job j --once -n {database} --state {state}"), 0)
    };
    _ = (run(0, "a"), run(1, "b"));
    desk.run("jobs j --forget -n 1 --state c", 0);
    _ = (run(0, "d"), run(1, "e"));
    assert_eq!(server.number("n"), 1);
    server.run("SELECT 1");
    assert_eq!(server.number("n"), 2);
}
