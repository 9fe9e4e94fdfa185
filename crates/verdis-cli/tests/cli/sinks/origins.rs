//! Merged streams, followers and files, into the sinks that keep their own checkpoint.

use testkit::{Cluster, wait_until};

use super::payloads::add_payloads;
use super::{select, table};
use crate::support::{Desk, direct};

#[test]
fn a_follower_of_merged_streams_fills_templates_once_through_kills_on_a_cluster() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    let line =
        "replay --match in:* --follow --job j --command 'RPUSH l:{{event}} {{_stream}}/{{n}}'";
    let list = |event: u64| cluster.query::<Vec<String>>(&format!("LRANGE l:{event} 0 -1"));
    for event in 1..=3 {
        for key in ["in:a", "in:b"] {
            cluster.nodes[cluster.first_owner(key)].add_entries(key, event * 2..=event * 2);
        }
        let _killed = desk.spawn(&format!("{line} --state {event}.db"));
        wait_until("it has caught up", || list(event).len() >= 2);
        cluster.query::<()>(&format!("XADD in:b {}-0 n live event {event}", event * 2 + 1));
        wait_until("it has followed", || list(event).len() >= 3);
    }
    for event in 1..=3 {
        let n = event * 2;
        assert_eq!(list(event), [format!("in:a/{n}"), format!("in:b/{n}"), "in:b/live".into()]);
    }
}

#[test]
fn a_follower_of_merged_streams_writes_each_row_once_through_kills() {
    let (server, desk) = direct();
    let database = table(&desk, "name");
    let line = "replay a b --follow --job j --db db --sql 'INSERT INTO t VALUES (:_stream || :n)'";
    for n in 1..=3 {
        let _killed = desk.spawn(&format!("{line} --state {n}.db"));
        for (key, rows) in [("a", n * 2 - 1), ("b", n * 2)] {
            server.add_entries(key, n..=n);
            let count = || select(&database, "SELECT count(*) FROM t").parse::<u64>().unwrap();
            wait_until("it has followed", || count() >= rows);
        }
    }
    assert_eq!(select(&database, "SELECT group_concat(name) FROM t"), "a1,b1,a2,b2,a3,b3");
}

#[test]
fn an_export_restores_its_stream_with_the_same_ids() {
    let (server, desk) = direct();
    add_payloads(&server, &["{}", "not JSON", "\u{e9}"]);
    desk.run("replay s --out export", 0);
    server.run("DEL s");
    let restore = "replay --from export --job j --to-stream s --keep-ids";
    desk.run(&format!("{restore} --limit 1"), 0);
    desk.run(restore, 0);
    assert_eq!(desk.run("replay s", 0).stdout, desk.read("export"));
}

#[test]
fn a_file_in_any_order_fills_templates_once_on_a_cluster() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    let line = |n: u64| format!(r#"{{"id":"{n}-0","fields":{{"n":"{n}","user":"{}"}}}}"#, n % 2);
    desk.write("f", [9, 4, 1, 2, 9].map(line).join("\n"));
    cluster.query::<()>("SET l:0 text");
    let job = "replay --from f --job j --command 'RPUSH l:{{user}} {{n}}'";
    desk.run(job, 1).says("entry 4-0 failed");
    cluster.query::<()>("DEL l:0");
    desk.run(job, 0);
    let list = |user| cluster.query::<Vec<u64>>(&format!("LRANGE l:{user} 0 -1"));
    assert_eq!([list(0), list(1)], [[4, 2], [9, 1]]);
}
