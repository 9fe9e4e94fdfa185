//! `--order-by`: each user's entries apply in id order.

use std::collections::{BTreeSet, HashMap};

use rusqlite::Connection;
use testkit::{Server, cmd, wait_until};

use super::pending;
use crate::support::{Desk, Running, direct};

const ROUNDS: u64 = 8;
const PER_ROUND: u64 = 400;
const USERS: u64 = 10;
const ORDERED: &str = "--group g --order-by user";
/// An entry fails while its user's gate holds no number.
const PUSH: &str = "--command 'INCR gate:{{user}}' --command 'RPUSH {{_stream}}:{{user}} {{n}}'";

/// Adds the entries `<n>-0`, of the user `n % users`.
fn add(server: &Server, key: &str, numbers: std::ops::RangeInclusive<u64>, users: u64) {
    let script = "for n = ARGV[1] + 0, ARGV[2] + 0 do
        redis.call('XADD', KEYS[1], n .. '-0', 'n', n, 'user', n % ARGV[3])
    end";
    let mut command = cmd("EVAL");
    command.arg(script).arg(1).arg(key).arg(numbers.start()).arg(numbers.end()).arg(users);
    server.try_query::<()>(&command).unwrap();
}

fn applied(target: &Server, key: &str, user: u64) -> Vec<u64> {
    target.query(&format!("LRANGE {key}:{user} 0 -1"))
}

fn of_user(numbers: impl IntoIterator<Item = u64>, user: u64, users: u64) -> Vec<u64> {
    numbers.into_iter().filter(|n| n % users == user).collect()
}

fn owner(server: &Server, key: &str) -> Option<String> {
    let lease = format!("verdis:tally-lease:g/{key}");
    let [owner, name]: [Option<String>; 2] = server.query(&format!("HMGET {lease} owner consumer"));
    owner.and(name)
}

/// Consumers come, go, die and stall while entries are added and users fail. Then two drains race.
fn stress(seed: u64, server: &Server, desk: &Desk, sink: &str, target: &mut impl Target) {
    let (mut random, streams) = (fastrand::Rng::with_seed(seed), ["a", "b", "c"]);
    let line = format!("consume a b c {ORDERED} --claim-after 200ms --max-deliveries 9999 {sink}");
    let (mut running, mut stalled) = (Vec::<Running>::new(), Vec::<Running>::new());
    for round in 0..ROUNDS {
        while running.len() < 3 {
            running.push(desk.spawn(&format!("{line} --count {} --rate 1500", random.u32(1..60))));
        }
        let before = target.count();
        let numbers = round * PER_ROUND + 1..=(round + 1) * PER_ROUND;
        streams.iter().for_each(|key| add(server, key, numbers.clone(), USERS));
        target.set_failing(&[random.u64(..USERS), random.u64(..USERS)]);
        wait_until("the group has moved", || target.count() > before + PER_ROUND / 2);
        let victim = running.swap_remove(random.usize(..running.len()));
        running.append(&mut stalled);
        running.iter().for_each(|consumer| consumer.signal("CONT"));
        match random.u8(..4) {
            0 => {
                victim.signal("TERM");
                assert!(matches!(victim.wait(), Some(0) | None), "seed {seed}");
            }
            1 | 2 if target.allows_stalls() => {
                victim.signal("STOP");
                streams.iter().for_each(|key| {
                    wait_until("it is replaced", || is_shared_by(server, key, running.len()))
                });
                stalled.push(victim);
            }
            _ => drop(victim),
        }
    }
    target.set_failing(&[]);
    let drains = [(); 2].map(|()| desk.spawn(&format!("{line} --drain")));
    assert_eq!(drains.map(Running::wait), [Some(0); 2], "seed {seed}: {}", desk.read("stderr"));
    for consumer in stalled.into_iter().chain(running) {
        consumer.signal("CONT");
        consumer.signal("TERM");
        assert!(matches!(consumer.wait(), Some(0) | None), "seed {seed}");
    }
    for (key, user) in streams.iter().flat_map(|key| (0..USERS).map(move |user| (key, user))) {
        let expected = of_user(1..=ROUNDS * PER_ROUND, user, USERS);
        assert_eq!(target.applied(key, user), expected, "seed {seed}, stream {key}");
    }
}

fn is_shared_by(server: &Server, key: &str, most: usize) -> bool {
    let fields: Vec<String> = server.query(&format!("HKEYS verdis:tally-lease:g/{key}"));
    fields.iter().filter(|field| field.starts_with("member:")).count() <= most
}

trait Target {
    fn count(&self) -> u64;
    fn set_failing(&mut self, users: &[u64]);
    fn applied(&self, key: &str, user: u64) -> Vec<u64>;
    fn allows_stalls(&self) -> bool;
}

impl Target for &Server {
    fn count(&self) -> u64 {
        let lists: Vec<String> = self.query("KEYS [abc]:*");
        lists.iter().map(|key| self.query::<u64>(&format!("LLEN {key}"))).sum()
    }

    fn set_failing(&mut self, users: &[u64]) {
        for user in 0..USERS {
            self.run(&format!("SET gate:{user} {}", if users.contains(&user) { "x" } else { "0" }));
        }
    }

    fn applied(&self, key: &str, user: u64) -> Vec<u64> {
        applied(self, key, user)
    }

    fn allows_stalls(&self) -> bool {
        true
    }
}

impl Target for Connection {
    fn count(&self) -> u64 {
        self.query_row("SELECT count(*) FROM t", [], |row| row.get::<_, u32>(0)).unwrap().into()
    }

    fn set_failing(&mut self, users: &[u64]) {
        let users = Vec::from_iter(users.iter().map(u64::to_string)).join(", ");
        self.execute_batch(&format!(
            "BEGIN IMMEDIATE; DROP TRIGGER IF EXISTS gate; CREATE TRIGGER gate BEFORE INSERT ON t
            WHEN new.user IN ({users}) BEGIN SELECT raise(ABORT, 'closed'); END; COMMIT"
        ))
        .unwrap();
    }

    fn applied(&self, key: &str, user: u64) -> Vec<u64> {
        let query = format!("SELECT n FROM t WHERE s = '{key}' AND user = {user} ORDER BY rowid");
        let mut rows = self.prepare(&query).unwrap();
        let rows = rows.query_map([], |row| row.get::<_, u32>(0)).unwrap();
        rows.map(|n| n.unwrap().into()).collect()
    }

    /// A consumer that stalls can hold SQLite's lock.
    fn allows_stalls(&self) -> bool {
        false
    }
}

#[test]
fn redis_gets_each_user_in_order_through_failures_kills_and_stalls() {
    let (server, desk) = direct();
    stress(1, &server, &desk, PUSH, &mut &server);
}

#[test]
fn another_server_gets_each_user_in_order_through_failures_kills_and_stalls() {
    let ((server, desk), target) = (direct(), Server::start());
    stress(2, &server, &desk, &format!("{PUSH} --to-url {}", target.url()), &mut &target);
}

#[test]
fn sqlite_gets_each_user_in_order_through_failures_and_kills() {
    let (server, desk) = direct();
    let mut database = Connection::open(desk.path("db")).unwrap();
    database.busy_timeout(std::time::Duration::from_secs(60)).unwrap();
    database
        .execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE t (s, user INT, n INT)")
        .unwrap();
    let sink = "--db db --sql 'INSERT INTO t VALUES (:_stream, :user, :n)'";
    stress(3, &server, &desk, sink, &mut database);
}

#[test]
fn a_command_that_fails_once_holds_back_its_user_and_reads_its_deliveries() {
    let (server, desk) = direct();
    add(&server, "s", 1..=6, 2);
    let command =
        "[ $VERDIS_ID/$VERDIS_DELIVERIES != 2-0/1 ] && echo $VERDIS_ID/$VERDIS_DELIVERIES >> log";
    desk.run(&format!("consume s {ORDERED} --drain --concurrency 4 --exec '{command}'"), 0);
    let log = desk.read("log");
    let lines =
        |digits: &str| Vec::from_iter(log.lines().filter(|line| digits.contains(&line[..1])));
    assert_eq!(lines("135"), ["1-0/1", "3-0/1", "5-0/1"]);
    assert_eq!(lines("246"), ["2-0/2", "4-0/1", "6-0/1"]);
}

#[test]
fn an_entry_that_keeps_failing_holds_back_only_its_user_however_many_wait() {
    let (server, desk) = direct();
    add(&server, "s", 1..=30_000, 2);
    server.run("SET gate:0 x");
    let line = format!("consume s {ORDERED} --drain --max-deliveries 2 {PUSH}");
    let drains = [(); 2].map(|()| desk.spawn(&line));
    assert_eq!(drains.map(Running::wait), [Some(1); 2], "{}", desk.read("stderr"));
    assert_eq!(
        (applied(&server, "s", 0), applied(&server, "s", 1)),
        (vec![], of_user(1..=30_000, 1, 2))
    );
    // Those that were held back have used up no delivery.
    assert!(pending(&server)[1..].iter().all(|entry| entry.2 == 0));
    server.run("DEL gate:0");
    desk.run(&line, 0);
    assert_eq!((applied(&server, "s", 0), pending(&server)), (of_user(1..=30_000, 0, 2), vec![]));
    assert_eq!(server.query::<u64>("EXISTS verdis:tally-lease:g/s"), 0);
}

#[test]
fn a_user_goes_on_once_its_entry_is_in_the_dead_letter() {
    let (server, desk) = direct();
    add(&server, "s", 1..=2, 1);
    server.run("XADD s 3-0 user 0");
    add(&server, "s", 4..=5, 1);
    desk.run(
        &format!("consume s {ORDERED} --drain --max-deliveries 2 --dead-letter dead {PUSH}"),
        0,
    );
    assert_eq!((applied(&server, "s", 0), desk.rows("dead").len()), (vec![1, 2, 4, 5], 1));
}

#[test]
fn streams_are_shared_out_and_taken_over_long_before_claim_after() {
    let (server, desk) = direct();
    let start = |name: &str| {
        desk.spawn(&format!(
            "consume a b {ORDERED} --claim-after 1h --consumer {name} --rate 200 {PUSH}"
        ))
    };
    let owners = || BTreeSet::from_iter(["a", "b"].iter().filter_map(|key| owner(&server, key)));
    let (first, second) = (start("first"), start("second"));
    wait_until("each has a stream", || owners().len() == 2);
    ["a", "b"].iter().for_each(|key| add(&server, key, 1..=300, 1));
    wait_until("they are busy", || applied(&server, "a", 0).len() > 10);
    drop(first);
    let is_done =
        |last| ["a", "b"].iter().all(|key| applied(&server, key, 0).into_iter().eq(1..=last));
    wait_until("the other has done all", || is_done(300));
    let third = start("third");
    wait_until("each has a stream again", || owners().len() == 2);
    assert_eq!(server.query::<i64>("PTTL verdis:tally-lease:g/a"), -1);
    second.signal("TERM");
    assert_eq!(second.wait(), Some(0));
    ["a", "b"].iter().for_each(|key| add(&server, key, 301..=310, 1));
    wait_until("the last has done all", || is_done(310));
    third.signal("TERM");
    assert_eq!((third.wait(), server.query::<Vec<String>>("KEYS *lease*")), (Some(0), vec![]));
}

#[test]
fn a_command_is_not_started_by_a_consumer_that_wakes_after_a_takeover() {
    let (server, desk) = direct();
    add(&server, "s", 1..=40, 1);
    let line = format!("consume s {ORDERED} --claim-after 200ms");
    let wait =
        "echo $VERDIS_ID >> log; [ $VERDIS_ID != 10-0 ] || until [ -e go ]; do sleep 0.02; done";
    let stalled = desk.spawn(&format!("{line} --exec '{wait}'"));
    wait_until("it is in the middle of a page", || desk.read("log").contains("10-0"));
    stalled.signal("STOP");
    desk.write("go", "");
    desk.run(&format!("{line} --drain --exec 'echo $VERDIS_ID >> log'"), 0);
    let before = desk.read("log");
    stalled.signal("CONT");
    add(&server, "s", 41..=41, 1);
    wait_until("it goes on", || desk.read("log").contains("41-0"));
    assert!(before.ends_with("39-0\n40-0\n") && desk.read("log") == before + "41-0\n");
}

#[test]
fn a_consumer_with_another_order_or_none_is_refused_unless_it_is_to_change_it() {
    let (server, desk) = direct();
    add(&server, "s", 1..=4, 2);
    let line = format!("consume s --group g {PUSH}");
    desk.run(&format!("{line} --limit 1"), 0);
    desk.run(&format!("{line} --order-by user"), 2).says("runs without an order");
    let mut service = desk.spawn(&format!("{line} --order-by user --change-order"));
    wait_until("it has done all", || applied(&server, "s", 0) == [2, 4]);
    desk.run(&format!("{line} --drain"), 2).says("ordered by user, and this consumer is not");
    desk.run(&format!("{line} --drain --order-by n --change-filter"), 2).says("--change-order");
    desk.run(&format!("{line} --drain --change-order"), 0);
    let mut last = 4;
    wait_until("the service has ended", || {
        last += 1;
        add(&server, "s", last..=last, 2);
        service.has_ended()
    });
    assert_eq!(service.wait(), Some(4));
}

#[test]
fn entries_that_another_program_holds_come_before_later_ones() {
    let (server, desk) = direct();
    add(&server, "s", 1..=2, 1);
    let running = desk.spawn(&format!("consume s {ORDERED} --claim-after 1s {PUSH}"));
    wait_until("it is up to date", || applied(&server, "s", 0) == [1, 2]);
    let read =
        ["XADD s 3-0 n 3 user 0", "XREADGROUP GROUP g other STREAMS s >", "XADD s 4-0 n 4 user 0"];
    testkit::pipe(&read).atomic().exec(&mut server.connect().unwrap()).unwrap();
    wait_until("it has all", || applied(&server, "s", 0).len() == 4);
    assert_eq!(applied(&server, "s", 0), [1, 2, 3, 4]);
    assert!(desk.read("stderr").contains("out of order"));
    drop(running);
}

#[test]
fn effects_that_the_server_loses_with_their_acknowledgements_come_again_in_order() {
    let (mut server, desk) = direct();
    add(&server, "s", 1..=2, 1);
    server.run("SET gate:0 x");
    let running = desk.spawn(&format!("consume s {ORDERED} --max-deliveries 9999 {PUSH}"));
    wait_until("both are pending", || {
        server
            .try_query::<Vec<verdis::redis::Value>>(&cmd("XPENDING s g - + 9"))
            .is_ok_and(|list| list.len() == 2)
    });
    testkit::pipe(&["SET gate:0 0", "SAVE"]).exec(&mut server.connect().unwrap()).unwrap();
    wait_until("both have applied", || applied(&server, "s", 0) == [1, 2]);
    running.signal("STOP");
    server.restart();
    add(&server, "s", 3..=3, 1);
    running.signal("CONT");
    wait_until("it has all", || applied(&server, "s", 0).len() == 3);
    assert_eq!(applied(&server, "s", 0), [1, 2, 3]);
}

#[test]
fn the_rights_in_the_manual_are_enough_also_on_a_full_server() {
    let server = Server::start();
    add(&server, "s", 1..=3, 1);
    server.run("XGROUP CREATE s g 0");
    let rights = |features: &[&str]| {
        Vec::from_iter(features.iter().copied().map(crate::contract::rights)).join(" ")
    };
    let desk = Desk::new(format!("redis://app:pw@127.0.0.1:{}", server.port()));
    let line = format!("consume s {ORDERED} --drain --out -");
    server.run(&format!("ACL SETUSER app reset on >pw ~s {}", rights(&["Batches", "Consume"])));
    desk.run(&line, 2).says("NOPERM");
    server.run(&format!("ACL SETUSER app {}", rights(&["`consume --order-by`"])));
    server.run("ACL LOG RESET");
    server.run("CONFIG SET maxmemory 1");
    assert_eq!(desk.run(&line, 0).rows().len(), 3);
    assert_eq!(server.query::<Vec<HashMap<String, verdis::redis::Value>>>("ACL LOG"), []);
    server.run("CONFIG SET maxmemory 0");
    server.run("HSET verdis:tally-lease:g/s format 2");
    desk.run(&line, 2).says("newer Verdis");
}
