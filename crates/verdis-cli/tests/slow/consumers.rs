//! Consumers through failovers, and into PostgreSQL.

use testkit::{Cluster, Postgres, Sentinels, Server, wait_until};

use crate::support::{Desk, direct};

#[test]
fn each_row_arrives_once_in_postgres_through_kills_stalls_and_cut_connections() {
    let ((server, desk), mut database) = (direct(), Postgres::start());
    server.add_entries("s", 1..=20_000);
    server.run("XGROUP CREATE s g 0");
    database.sql("CREATE TABLE t (n integer CHECK (n != 7))");
    let line = format!(
        "consume s --group g --claim-after 200ms --key-field n --db {} --sql 'INSERT INTO t VALUES (:n)'",
        database.pool()
    );
    let count = || database.sql("SELECT count(*) FROM t").parse::<u64>().unwrap();
    let start = || desk.spawn(&format!("{line} --count 50 --rate 2000"));
    let move_on = || {
        let before = count();
        wait_until("the group has moved", || count() > before.min(19_000) + 100);
    };
    let (stalled, survivor) = (start(), start());
    for _ in 0..3 {
        let killed = start();
        move_on();
        drop(killed);
        stalled.signal("STOP");
        move_on();
        stalled.signal("CONT");
        database.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid != pg_backend_pid() AND backend_type = 'client backend'");
    }
    move_on();
    drop((stalled, survivor));
    // The consumers that were killed may have used up deliveries of good entries.
    desk.run(&format!("{line} --drain --max-deliveries 1"), 1).says("entry 7-0 keeps failing");
    assert_eq!(database.sql("SELECT count(*), count(DISTINCT n) FROM t"), "19999|19999");
    desk.run(&format!("{line} --drain --max-deliveries 1 --dead-letter dead"), 0);
    assert_eq!(desk.rows("dead").len(), 1);
}

#[test]
fn postgres_gets_each_event_in_order_through_failures_kills_and_stalls() {
    let ((server, desk), database) = (direct(), Postgres::start());
    server.add_entries("s", 1..=6000);
    // Every seventh insert fails, whichever row it has.
    database.sql("CREATE TABLE t (place serial CHECK (place % 7 != 0), n integer, event integer)");
    let line = format!(
        "consume s --group g --order-by event --claim-after 200ms --max-deliveries 9999 --db {} --sql 'INSERT INTO t (n, event) VALUES (:n, :event)'",
        database.url()
    );
    let count = || database.sql("SELECT count(*) FROM t").parse::<u64>().unwrap();
    let start = || desk.spawn(&format!("{line} --count 50 --rate 1000"));
    let move_on = || {
        let before = count();
        wait_until("the group has moved", || count() > before.min(5000) + 100);
    };
    let stalled = start();
    move_on();
    let killed = start();
    stalled.signal("STOP");
    move_on();
    stalled.signal("CONT");
    drop(killed);
    move_on();
    desk.run(&format!("{line} --drain"), 0);
    let swapped =
        "SELECT count(*) FROM t a JOIN t b USING (event) WHERE a.n < b.n AND a.place > b.place";
    assert_eq!(database.sql(swapped), "0");
    assert_eq!(database.sql("SELECT count(*), count(DISTINCT n) FROM t"), "6000|6000");
}

fn assert_copied_once(server: &Server, key: &str) {
    let mut copied = server.entry_numbers(key);
    copied.sort_unstable();
    assert!(copied.into_iter().eq(1..=10_000));
}

#[test]
fn a_failover_that_loses_effects_and_acknowledgements_doubles_and_loses_nothing() {
    let in_order = "--order-by none --optional none";
    for (is_remote, order) in [(false, ""), (true, ""), (false, in_order), (true, in_order)] {
        let (mut setup, remote) = (Sentinels::with(&[], &[]), Server::start());
        let desk = Desk::new("redis://main".into());
        setup.master.add_entries("s", 1..=10_000);
        let url = if is_remote { format!("--to-url {}", remote.url()) } else { String::new() };
        let flags = crate::failover::sentinel_flags(&setup);
        let running = desk.spawn(&format!(
            "consume s --group g --drain --claim-after 1s --rate 2000 --to-stream copy {url} {order} {flags} --wait-replicas 0"
        ));
        let copies =
            |master: &Server| (if is_remote { &remote } else { master }).query::<u64>("XLEN copy");
        wait_until("the replica has the group", || {
            setup.replica.try_query::<()>(&testkit::cmd("XPENDING s g")).is_ok()
        });
        // The replica cannot log in again, and so falls behind.
        setup.replica.run("CONFIG SET masterauth wrong");
        setup.master.run("CLIENT KILL TYPE replica");
        let before = copies(&setup.master);
        wait_until("the master is ahead", || copies(&setup.master) > before + 500);
        setup.master.kill();
        assert_eq!(running.wait(), Some(0), "{}", desk.read("stderr"));
        let target = if is_remote { &remote } else { &setup.replica };
        assert_copied_once(target, "copy");
        assert!(order.is_empty() || target.entry_numbers("copy").is_sorted());
    }
}

#[test]
fn a_target_in_another_slot_loses_nothing_in_a_failover_if_replicas_are_awaited() {
    let mut cluster = Cluster::with_replicas();
    let desk = Desk::new(cluster.url());
    let source = cluster.first_owner("s");
    let key =
        (0..).map(|n| format!("copy{n}")).find(|key| cluster.first_owner(key) != source).unwrap();
    let target = cluster.first_owner(&key);
    cluster.nodes[source].add_entries("s", 1..=10_000);
    let line = format!("consume s --group g --drain --to-stream {key} --claim-after 0");
    let running = desk.spawn(&format!("{line} --rate 2000 --wait-replicas 1 --wait-timeout 100ms"));
    wait_until("it has begun", || cluster.query::<u64>(&format!("XLEN {key}")) > 500);
    cluster.nodes[target + 3].run("CONFIG SET masterauth wrong");
    cluster.nodes[target].run("CLIENT KILL TYPE replica");
    wait_until("it holds back", || desk.read("stderr").contains("not as durable"));
    cluster.nodes[target].kill();
    drop(running);
    desk.run(&format!("{line} -u {}", cluster.nodes[source].url()), 0);
    assert_copied_once(&cluster.nodes[target + 3], &key);
}
