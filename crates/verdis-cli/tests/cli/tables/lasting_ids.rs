//! Ids under memory pressure, and with a key that has been corrected.

use testkit::{Cluster, Server, wait_until};

use super::{CREDIT, credits};
use crate::support::Desk;

#[test]
fn receipts_and_tallies_stay_while_a_cache_fills_the_server() {
    let server = Server::with(&["maxmemory 20mb", "maxmemory-policy volatile-lru"]);
    let desk = Desk::new(server.url());
    let fill = || {
        let evicted = server.info("evicted_keys");
        for number in 0..600 {
            server.run(&format!("SET cached{number} {} EX 1000", "x".repeat(50_000)));
        }
        wait_until("it has evicted", || server.info("evicted_keys") != evicted);
    };
    server.add_entries("s", 1..=100);
    server.run("XGROUP CREATE s g 0");
    // The second file overlaps the first, so only the receipts can hold its rows back.
    for rows in [1000..3000, 0..3000] {
        desk.write("f.csv", credits(rows));
        desk.run(&format!("run f.csv {CREDIT}"), 0);
        desk.run("consume s --group g --drain --command 'INCR consumed'", 0);
        fill();
        assert_eq!(server.query::<i64>("EXISTS verdis:tally:g/s"), 1);
    }
    assert!((0..3000).all(|user| server.number(&format!("u{user}")) == 1));
    assert_eq!(server.number("consumed"), 100);
}

#[test]
fn a_tally_is_refused_where_any_key_can_be_evicted() {
    let server = Server::with(&["maxmemory 1gb", "maxmemory-policy allkeys-lru"]);
    let desk = Desk::new(server.url());
    server.add_entries("s", 1..=3);
    server.run("XGROUP CREATE s g 0");
    let line = "consume s --group g --drain --command 'INCR n'";
    desk.run(line, 2).says("--assume-no-eviction");
    assert_eq!(server.number("n"), 0);
    desk.run(&format!("{line} --assume-no-eviction"), 0);
    assert_eq!(server.number("n"), 3);
}

#[test]
fn on_a_cluster_an_id_holds_when_its_key_is_corrected() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    cluster.query::<()>("SET typo text");
    let line = format!("run f.csv {CREDIT}");
    desk.write("f.csv", "ref,user,amount\nr1,ann,1\nr2,typo,1\n");
    desk.run(&line, 1);
    desk.write("f.csv", "ref,user,amount\nr1,anne,1\nr2,bob,1\n");
    desk.run(&format!("{line} --check --summary s"), 0);
    assert_eq!(desk.counts("s", ["applied", "failed"]), [0, 2]);
    desk.run(&line, 1).says("IDCONFLICT");
    desk.run(&format!("{line} --retry-failed"), 1).says("IDCONFLICT");
    let held =
        ["ann", "anne", "bob"].map(|key| cluster.query::<Option<i64>>(&format!("GET {key}")));
    assert_eq!(held, [Some(1), None, Some(1)]);
}
