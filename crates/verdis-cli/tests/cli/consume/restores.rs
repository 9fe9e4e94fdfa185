//! Sources and targets that go back to an older snapshot.

use rusqlite::Connection;
use testkit::{Server, wait_until};

use super::{pending, with_group};
use crate::support::direct;

#[test]
fn a_target_that_was_restored_between_two_runs_is_exit_three() {
    let ((server, desk), mut target) = (with_group(100), Server::start());
    let line = format!("consume s --group g --drain --to-stream copy --to-url {}", target.url());
    desk.run(&line, 0);
    target.run("SAVE");
    server.add_entries("s", 101..=200);
    desk.run(&line, 0);
    target.restart();
    server.add_entries("s", 201..=210);
    for _ in 0..2 {
        desk.run(&line, 3).says("entries after 100-0 through 200-0").says("back to 100-0");
    }
    assert_eq!((target.query::<u64>("XLEN copy"), pending(&server)), (100, vec![]));
    server.run("XGROUP SETID s g 100-0");
    desk.run(&line, 0);
    desk.run(&line, 0);
    assert!(target.entry_numbers("copy").into_iter().eq(1..=210));
}

#[test]
fn a_database_that_was_restored_is_exit_three_until_the_loss_is_accepted() {
    let (server, desk) = with_group(5);
    let open = || Connection::open(desk.path("db")).unwrap();
    open().execute_batch("CREATE TABLE t (n INTEGER)").unwrap();
    let line = "consume s --group g --drain --db db --sql 'INSERT INTO t VALUES (:n)'";
    desk.run(line, 0);
    std::fs::copy(desk.path("db"), desk.path("backup")).unwrap();
    server.add_entries("s", 6..=9);
    desk.run(line, 0);
    std::fs::copy(desk.path("backup"), desk.path("db")).unwrap();
    server.add_entries("s", 10..=10);
    desk.run(line, 3).says("after 5-0 through 9-0").says("delete the key verdis:tally-pages:g/s");
    assert_eq!(server.query::<i64>("PTTL verdis:tally-pages:g/s"), -1);
    server.run("HSET verdis:tally-pages:g/s format 2");
    desk.run(line, 2).says("newer Verdis");
    server.run("DEL verdis:tally-pages:g/s");
    desk.run(line, 0);
    let rows = open().query_row("SELECT group_concat(n) FROM t", [], |row| row.get::<_, String>(0));
    assert_eq!(rows.unwrap(), "1,2,3,4,5,10");
}

#[test]
fn a_followers_source_that_goes_back_and_uses_ids_again_is_a_gap() {
    for last in [150, 170] {
        let (mut server, desk) = direct();
        server.add_entries("s", 1..=100);
        server.run("SAVE");
        server.add_entries("s", 101..=150);
        let running = desk.spawn("replay s --follow");
        wait_until("it has all", || desk.read("stdout").lines().count() == 150);
        // It must not see the stream while that is shorter.
        running.signal("STOP");
        server.restart();
        (101..=last).for_each(|n| server.run(&format!("XADD s {n}-0 other {n}")));
        running.signal("CONT");
        assert_eq!(running.wait(), Some(5), "{}", desk.read("stderr"));
        assert!(desk.read("stderr").contains("gap"));
    }
}

#[test]
fn claimed_entries_are_skipped_only_once_the_targets_replica_has_their_tally() {
    let ((server, desk), target) = (with_group(3), Server::start());
    let replica = target.replica(&[]);
    replica.signal("STOP");
    let line = format!("consume s --group g --drain --to-stream copy --to-url {}", target.url());
    desk.run(&format!("{line} --wait-replicas 0"), 0);
    server.run("XGROUP SETID s g 0");
    server.run("XREADGROUP GROUP g other STREAMS s >");
    let ended = desk.run(&format!("{line} --claim-after 0"), 0);
    ended.says("going on without a replica").says("3 duplicates");
    replica.signal("CONT");
}
