//! Consumers with paths, filters and templates, and the sinks that take them.

use testkit::{Cluster, wait_until};

use super::{consume_under_faults, ids, pending, with_group};
use crate::sinks::payloads::add_payloads;
use crate::sinks::{endpoint, select, table};
use crate::support::{Desk, direct};

const QUICK: &str = "consume s --group g --drain --claim-after 50ms --max-deliveries 2";

#[test]
fn commands_apply_once_through_kills_and_stalls() {
    let (server, desk) = with_group(30_000);
    let sink = "--command 'INCR count' --command 'INCRBY sum {{n}}'";
    consume_under_faults(&desk, sink, true, || server.number("count") as u64);
    assert_eq!([server.number("count"), server.number("sum")], [30_000, 30_000 * 30_001 / 2]);
}

#[test]
fn a_bad_payload_has_no_effect_and_comes_back_from_the_dead_letter_with_its_key() {
    let (server, desk) = direct();
    let payloads = [
        r#"{"event":"a","cents":1}"#,
        r#"{"event":"b","cents":2.5}"#,
        r#"{"event":"c","#,
        r#"{"event":"d","cents":4,"is_test":true}"#,
        r#"{"event":"a","cents":1}"#,
        r#"{"event":"e"}"#,
        r#"{"event":"f","cents":8}"#,
    ];
    add_payloads(&server, &payloads);
    let flags = "--filter '.payload.is_test | not' --key-field payload.event --dead-letter dead";
    let sink = "--command 'INCRBY sum {{payload.cents}}' --command 'RPUSH ids {{_id}}'";
    desk.run(&format!("{QUICK} {flags} {sink}"), 0)
        .says("entry 2-0 went to the dead letter: the target answered ERR: a value is no integer")
        .says("entry 3-0 went to the dead letter: its field payload is not valid JSON")
        .says("entry 6-0 went to the dead letter: it has no value for payload.cents")
        .says("2 entries delivered, 1 duplicate, 1 filtered, 3 failed");
    assert_eq!(server.query::<Vec<String>>("LRANGE ids 0 -1"), ["1-0", "7-0"]);
    assert_eq!((server.number("sum"), pending(&server)), (9, vec![]));

    desk.run("replay --from dead --command 'SADD keys {{_key}}'", 0);
    assert_eq!(server.query::<Vec<String>>("SORT keys ALPHA"), ["s/3-0", "s/b", "s/e"]);
}

#[test]
fn a_misspelt_field_is_told_while_the_service_runs() {
    for line in [
        "consume s --group g --out - --order-by evnet",
        "replay s --follow --job j --where evnet=1",
    ] {
        let (_server, desk) = with_group(3);
        let running = desk.spawn(line);
        wait_until("it warns", || desk.read("stderr").contains("no entry had a field evnet"));
        running.signal("TERM");
        assert_eq!(running.wait(), Some(0));
    }
}

#[test]
fn a_payload_is_posted_as_it_is_and_its_statements_apply_together() {
    let (server, desk) = direct();
    add_payloads(&server, &[r#"{ "n": 1.50 }"#, r#"{"n":2}"#]);
    let (url, requests) = endpoint(&["200 OK"]);
    desk.run(&format!("consume s --group post --limit 1 --post {url} --body payload"), 0);
    assert!(requests.lock().unwrap()[0].ends_with("\r\n\r\n{ \"n\": 1.50 }"));

    let database = table(&desk, "n CHECK (n != '2')");
    let sql = "--sql 'INSERT INTO t VALUES (:_id)' --sql 'INSERT INTO t VALUES (:payload.n)'";
    desk.run("consume s --group post --drain --out -", 0);
    desk.run(&format!("{QUICK} --db db {sql}"), 1).says("entry 2-0 keeps failing");
    assert_eq!(select(&database, "SELECT group_concat(n) FROM t"), "1-0,1.50");
}

#[test]
fn an_id_that_comes_too_late_to_be_kept_goes_to_the_dead_letter() {
    let (server, desk) = with_group(3);
    server.run("XREADGROUP GROUP g dead COUNT 1 STREAMS s >");
    let sink = "--to-stream copy --keep-ids --dead-letter dead";
    desk.run(&format!("consume s --group g --limit 2 {sink}"), 0);
    desk.run(&format!("{QUICK} {sink}"), 0).says("its id cannot be kept");
    assert_eq!(ids(desk.run("replay copy", 0).rows()), "2-0 3-0");
    assert_eq!((ids(desk.rows("dead")), pending(&server)), ("1-0".to_owned(), vec![]));
}

#[test]
fn on_a_cluster_commands_apply_once_in_each_slot_although_the_group_is_set_back() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    cluster.nodes[cluster.first_owner("s")].add_entries("s", 1..=39);
    let line = format!("{QUICK} --command 'INCRBY n:{{{{event}}}} {{{{n}}}}'");
    desk.run(&format!("{line} --command 'INCR total'"), 2).says("same hash tag");
    assert_eq!(desk.count_after(&line, 0, "delivered"), 39);
    cluster.nodes[cluster.first_owner("s")].run("XGROUP SETID s g 0");
    assert_eq!(desk.count_after(&line, 0, "duplicates"), 39);
    for event in 0..20 {
        assert_eq!(cluster.query::<u64>(&format!("GET n:{event}")), event * 4 + 1);
    }
}
