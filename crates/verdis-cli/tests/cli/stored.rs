//! Work that was stopped half-way in the formats of tables, merged streams and consumers. Every later
//! release must finish it. `fixtures/half-way` has the files, and in `server.jsonl` the server's keys.

use testkit::Server;

use crate::support::{Desk, direct};

fn half_way() -> (Server, Desk) {
    restored("half-way")
}

/// A desk with the files of this folder of fixtures, and a server with its keys.
pub(crate) fn restored(fixture: &str) -> (Server, Desk) {
    let (server, desk) = direct();
    let folder = format!("{}/tests/fixtures/{fixture}", env!("CARGO_MANIFEST_DIR"));
    for file in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
        desk.write(file.file_name().to_str().unwrap(), std::fs::read(file.path()).unwrap());
    }
    let state = rusqlite::Connection::open(desk.path("state.db")).unwrap();
    let moved = "UPDATE jobs SET spec = replace(spec, '127.0.0.1:37051', ?)";
    state.execute(moved, [format!("127.0.0.1:{}", server.port())]).unwrap();
    let moved = "UPDATE jobs SET spec = replace(spec, 'FOLDER', ?)";
    state.execute(moved, [desk.path("").canonicalize().unwrap().to_str()]).unwrap();
    desk.run("run server.jsonl", 0);
    (server, desk)
}

#[test]
fn jobs_finish_with_their_state_file_and_without_it() {
    for state in ["state.db", "new.db"] {
        let (server, desk) = half_way();
        let run = |line: &str, code| desk.run(&format!("{line} --state {state}"), code);
        run("run lines.txt --job lines --once --report r", 1);
        assert_eq!(desk.letters("r"), "CFCCCC");
        assert_eq!(server.query::<Vec<i64>>("LRANGE lines 0 -1"), [1, 2, 3, 4, 5]);
        run("run rows.csv --command 'INCRBY rows {{n}}' --id '{{ref}}' --job rows --once", 1);
        run("replay a b --job merged --command 'INCRBY merged {{n}}'", 0);
        run("replay a b --job slots --sharded --command 'INCRBY slot:{{_stream}} {{n}}'", 0);
        run("replay --from export.jsonl --job file --command 'INCRBY file {{n}}'", 0);
        let sums = ["rows", "merged", "slot:a", "slot:b", "file"].map(|key| server.number(key));
        assert_eq!(sums, [1111, 110, 10, 100, 110]);
    }
}

#[test]
fn a_job_record_still_knows_its_file() {
    let (_server, desk) = half_way();
    desk.write("lines.txt", "RPUSH lines other");
    desk.run("run lines.txt --job lines --state new.db", 2).says("is unfinished");
}

#[test]
fn a_tally_in_sqlite_skips_what_has_applied() {
    let (server, desk) = half_way();
    server.run("XGROUP CREATE a sql 0");
    server.run("XADD a 9-0 n 1");
    let target = rusqlite::Connection::open(desk.path("target.db")).unwrap();
    // Keys are forgotten after a day, so they are moved from the fixture's second to this one.
    let moved = "UPDATE verdis_tally_keys SET millis = millis + (unixepoch() - 1798589768) * 1000";
    target.execute(moved, []).unwrap();
    let sink = "--db target.db --sql 'INSERT INTO seen VALUES (:n)' --key-field n";
    desk.run(&format!("consume a --group sql --drain {sink}"), 0).says("3 duplicates");
    let seen = target.query_row("SELECT group_concat(n) FROM seen", [], |row| row.get(0));
    assert_eq!(seen, Ok("1,2,3,4".to_owned()));
}

#[test]
fn dead_letters_keep_their_keys_and_marks() {
    let (server, desk) = half_way();
    desk.run("replay --from dead.jsonl --command 'INCR parts'", 1).says("would double");
    desk.run("replay dead --command 'SET key {{_key}}'", 0);
    assert_eq!((server.number("parts"), server.query("GET key")), (1, "b/2-0".to_owned()));
}

#[test]
fn a_transactions_receipt_keeps_its_verdicts_and_its_request() {
    use verdis::{Outcome, Verdict};
    let (server, _desk) = half_way();
    let client = verdis::blocking::Client::connect(server.url()).unwrap();
    let again =
        |request| client.transaction(["paid"]).once("commit").fingerprint(request).run(|_| Ok(()));
    let Outcome::AlreadyCommitted { receipt, .. } = again("request") else {
        panic!("it ran again")
    };
    assert!(receipt.verdicts().eq([Some(Verdict::Confirmed), Some(Verdict::Unmet)]));
    assert_eq!(again("another").into_result().unwrap_err().code(), Some("IDCONFLICT"));
}

#[test]
fn the_gaps_of_a_merged_archive_name_their_stream() {
    let (server, desk) = half_way();
    server.run("DEL a b");
    desk.write("export.jsonl.gaps", include_str!("../fixtures/archive-v2.gaps"));
    desk.run("replay a b --archive export.jsonl", 5).says("a certain gap between 3-0 and 5-0");
}
