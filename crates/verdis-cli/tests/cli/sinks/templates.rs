//! `--command`, on one server and on a Cluster.

use testkit::{Cluster, Server};

use super::payloads::add_payloads;
use crate::support::{Desk, direct};

#[test]
fn a_value_stays_one_argument() {
    let (server, desk) = direct();
    add_payloads(
        &server,
        &[r#"{"user":"a b","note":"x\r\nFLUSHALL \"{{payload.user}}","n":1.50}"#],
    );
    let command =
        "--command 'RPUSH l:{{{payload.user}}} {{payload.note}} \"n {{payload.n}}\" {{_id}}'";
    desk.run(&format!("replay s {command}"), 0);
    let list: Vec<String> =
        server.try_query(testkit::cmd("LRANGE").arg("l:{a b}").arg(0).arg(-1)).unwrap();
    assert_eq!(list, ["x\r\nFLUSHALL \"{{payload.user}}", "n 1.50", "1-0"]);
}

#[test]
fn a_template_that_would_fail_every_entry_is_refused_before_any_effect() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=3);
    for (template, cause) in [
        ("INCR {{n", "never closed"),
        ("{{n}} a", "written out"),
        ("HINCRBY a {{n}}", "wrong number of arguments"),
        ("INCREMENT a", "no such command"),
        ("GET {{n}}", "only reads"),
        ("SELECT 1", "SELECT cannot"),
    ] {
        let flags = format!("--job j --dead-letter dead --command 'INCR n' --command '{template}'");
        desk.run(&format!("replay s {flags}"), 2).says(cause);
    }
    assert_eq!(server.query::<Vec<String>>("KEYS *"), ["s"]);
}

#[test]
fn an_entry_that_fails_at_its_first_command_or_lacks_a_value_has_no_effect() {
    let (server, desk) = direct();
    add_payloads(
        &server,
        &[r#"{"a":1,"b":1}"#, r#"{"a":2.5,"b":2}"#, r#"{"a":4}"#, r#"{"a":8,"b":8}"#],
    );
    let command =
        "replay s --job j --command 'INCRBY a {{payload.a}}' --command 'INCRBY b {{payload.b}}'";
    assert_eq!(desk.count_after(&format!("{command} --dry-run"), 0, "failed"), 1);
    desk.run(command, 1).says("entry 2-0 failed: the target answered ERR: a value is no integer");
    desk.run(&format!("{command} --dead-letter dead"), 0);
    assert_eq!(desk.rows("dead")[1]["error"], "it has no value for payload.b");
    assert_eq!([server.number("a"), server.number("b")], [9, 9]);
}

#[test]
fn a_job_resumes_from_the_target_alone_and_refuses_other_templates() {
    let ((source, desk), target) = (direct(), Server::start());
    source.add_entries("s", 1..=4);
    let job = format!("replay s --job j --to-url {}", target.url());
    desk.run(&format!("{job} --command 'INCRBY n {{{{n}}}}' --limit 2"), 0);
    for state in ["state.db", "other.db"] {
        desk.run(&format!("{job} --state {state} --command 'INCRBY n {{{{event}}}}'"), 2)
            .says("another target");
    }
    desk.run(&format!("{job} --state other.db --command 'INCRBY  \"n\" {{{{ n }}}}'"), 0);
    assert_eq!(target.number("n"), 10);
    desk.run("jobs j --forget", 0);
    assert_eq!(target.query::<Vec<String>>("KEYS *"), ["n"]);
}

fn on_a_cluster(entries: u64) -> (Cluster, Desk) {
    let cluster = Cluster::start();
    cluster.nodes[cluster.first_owner("s")].add_entries("s", 1..=entries);
    let desk = Desk::new(cluster.url());
    (cluster, desk)
}

fn keys(cluster: &Cluster, pattern: &str) -> Vec<String> {
    let line = format!("KEYS {pattern}");
    cluster.nodes.iter().flat_map(|node| node.query::<Vec<String>>(&line)).collect()
}

/// The lists `l:{0}` and up, with commas between them.
fn lists(cluster: &Cluster, count: u64) -> String {
    let list =
        |event| cluster.query::<Vec<String>>(&format!("LRANGE l:{{{event}}} 0 -1")).join(" ");
    (0..count).map(list).collect::<Vec<_>>().join(",")
}

const PUSH: &str = "--command 'RPUSH l:{{{event}}} {{n}}'";

#[test]
fn a_cluster_gets_each_entry_once_through_twenty_kills() {
    let (cluster, desk) = on_a_cluster(0);
    let (source, entries) = (Server::start(), 20_000);
    let add =
        "for n = 1, ARGV[1] + 0 do redis.call('XADD', 's', n .. '-0', 'n', n, 'event', n % 40) end";
    source.try_query::<()>(testkit::cmd("EVAL").arg(add).arg(0).arg(entries)).unwrap();
    let count = "--command 'INCR n:{{{event}}}'";
    let command =
        format!("replay s -u {} --to-url {} --job j {PUSH} {count}", source.url(), cluster.url());
    desk.kill_often(&command, entries, || cluster.query::<u64>("LLEN l:{7}") * 40);
    for event in 0..40 {
        let list: Vec<u64> = cluster.query(&format!("LRANGE l:{{{event}}} 0 -1"));
        assert!(list.into_iter().eq((1..=entries).filter(|n| n % 40 == event)), "list {event}");
        assert_eq!(cluster.query::<u64>(&format!("GET n:{{{event}}}")), entries / 40);
    }
    desk.run("jobs j --forget", 0);
    assert_eq!(keys(&cluster, "verdis:*"), [""; 0]);
}

#[test]
fn on_a_cluster_a_failing_entry_holds_back_its_slot_and_nothing_repeats() {
    let (cluster, desk) = on_a_cluster(7);
    desk.run(&format!("replay s {PUSH} --command 'INCR total'"), 2).says("same hash tag");
    cluster.query::<()>("SET l:{1} text");
    let command = format!("replay s --job j {PUSH}");
    for _ in 0..2 {
        desk.run(&command, 1).says("entry 2-0 failed: the target answered WRONGTYPE");
    }
    desk.run(&format!("{command} --dry-run"), 0).says("4 later entries have applied already");
    cluster.query::<()>("DEL l:{1}");
    assert_eq!(desk.count_after(&command, 0, "delivered"), 6);
    assert_eq!(lists(&cluster, 4), "1,2 3,4 5,6 7");

    // Without a job, going on from the failed entry would repeat those in other slots.
    cluster.query::<()>("SET l:{1} text");
    let own_keys = keys(&cluster, "verdis:*").len();
    let ended = desk.run(&format!("replay s {PUSH} --summary sum"), 1);
    assert!(!ended.says("would repeat the 5 entries").stderr.contains("  verdis replay"));
    assert_eq!(desk.counts("sum", ["delivered", "applied_ahead"]), [1, 4]);
    assert_eq!(keys(&cluster, "verdis:*").len(), own_keys);
}

#[test]
fn on_a_cluster_repeats_are_skipped_and_failures_go_to_the_dead_letter() {
    let (cluster, desk) = on_a_cluster(0);
    let entries =
        ["a 0 x", "a 0 1", "a 0 2", "b 1 4", "b 2 8", "c 0 16", "d 1 x", "d 2 32", "c 2 64"];
    for entry in entries {
        let [event, user, cents] = entry.split(' ').collect::<Vec<_>>()[..] else { panic!() };
        cluster.query::<()>(&format!("XADD s * event {event} user {user} cents {cents}"));
    }
    let flags = "--key-field event --dead-letter dead --command 'INCRBY n:{{user}} {{cents}}'";
    desk.run(&format!("replay s --job j {flags}"), 0).says("4 entries delivered, 3 duplicates");
    assert_eq!([0, 1, 2].map(|user| cluster.query::<u64>(&format!("GET n:{user}"))), [17, 4, 32]);
    assert_eq!(desk.rows("dead").len(), 2);
}

#[test]
fn on_a_cluster_an_entry_that_applied_in_part_never_runs_again() {
    let (cluster, desk) = on_a_cluster(5);
    for event in 1..=2 {
        cluster.query::<()>(&format!("SET n:{{{event}}} text"));
    }
    let command = format!("replay s --job j {PUSH} --command 'INCR n:{{{{{{event}}}}}}'");
    for id in 2..=5 {
        desk.run(&command, 1).says(&format!("entry {id}-0 failed: some of its commands applied"));
    }
    desk.run(&command, 0);
    assert_eq!(lists(&cluster, 3), "1,2 3,4 5");
}

#[test]
fn on_a_cluster_what_the_target_has_lost_is_never_passed_over() {
    let (cluster, desk) = on_a_cluster(7);
    let command = format!("replay s --job j {PUSH}");
    desk.run(&format!("{command} --limit 4"), 0);
    let holds_two = |marks: &String| cluster.query::<u64>(&format!("HGET {marks} count")) == 2;
    let marks = keys(&cluster, "verdis:replay-slot:*").into_iter().find(holds_two).unwrap();
    cluster.query::<()>(&format!("HSET {marks} count 1 last:s {:020}-{:020}", 2, 0));
    cluster.query::<()>("RPOP l:{1}");
    desk.run(&format!("{command} --limit 1"), 0).says("delivered 1 entry again");
    assert_eq!(lists(&cluster, 3), "1,2 3,4 5");

    // Evicted marks say nothing about the data.
    cluster.query::<()>(&format!("DEL {marks}"));
    for node in &cluster.nodes {
        node.run("CONFIG SET maxmemory 1gb");
        node.run("CONFIG SET maxmemory-policy allkeys-lru");
    }
    let loss = format!("at least 2 in slot {}", cluster.slot("1"));
    let ended = desk.run(&command, 3).says(&loss).says("verdis jobs j --forget");
    assert!(!ended.stderr.contains("  verdis replay"));

    // The slots' marks are of a job whose checkpoint and state file are gone.
    cluster.query::<()>(&format!("DEL {}", keys(&cluster, "verdis:replay:*")[0]));
    desk.run(&format!("{command} --state other.db"), 3).says("its checkpoint is gone");
    desk.run("jobs j --forget", 0);
    keys(&cluster, "l:*").iter().for_each(|key| cluster.query::<()>(&format!("DEL {key}")));
    desk.run(&command, 0);
    assert_eq!(lists(&cluster, 4), "1,2 3,4 5,6 7");
}

#[test]
fn a_slots_marks_of_format_one_open_and_newer_ones_are_refused() {
    let (cluster, desk) = on_a_cluster(5);
    let command = "replay s --job j --command 'RPUSH l:{0} {{n}}'";
    desk.run(&format!("{command} --limit 1"), 0);
    let marks = keys(&cluster, "verdis:replay-slot:*").remove(0);
    let stored = "count 3 last:s 00000000000000000003-00000000000000000000";
    cluster.query::<()>(&format!("HSET {marks} format 2 {stored}"));
    desk.run(command, 3).says("newer format");
    cluster.query::<()>(&format!("HSET {marks} format 1"));
    desk.run(command, 0);
    assert_eq!(lists(&cluster, 1), "1 4 5");
}
