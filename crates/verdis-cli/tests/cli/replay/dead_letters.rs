//! Dead letters that are delivered again, from their file or their stream.

use testkit::{Cluster, Server};

use crate::support::{Desk, direct};

const ADD: &str = "--command 'INCRBY n:{{user}} {{cents}}'";
const BOTH: &str = "--command 'INCR n' --command 'RPUSH l:{{n}} x'";
const DRAIN: &str = "consume s --group g --drain --claim-after 0 --max-deliveries 1";

/// Writes the file `f`, from entries such as `id user cents`.
fn write_entries(desk: &Desk, entries: &str) {
    let line = |entry: &str| {
        let [id, user, cents] = entry.split(' ').collect::<Vec<_>>()[..] else { panic!() };
        format!(r#"{{"id":"{id}-0","fields":{{"user":"{user}","cents":"{cents}"}}}}"#)
    };
    desk.write("f", Vec::from_iter(entries.split(", ").map(line)).join("\n"));
}

fn take_sums(cluster: &Cluster) -> [u64; 3] {
    let take = |user| cluster.query::<Option<u64>>(&format!("GETDEL n:{user}"));
    ["a", "b", "c"].map(|user| take(user).unwrap_or(0))
}

#[test]
fn on_a_cluster_lines_from_a_failed_one_on_can_be_changed() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    for (job, mended, sums) in [
        ("removed", "1 a 1, 3 c 4, 4 c 8", [1, 0, 12]),
        ("inserted", "1 a 1, 2 b 2, 5 b 16, 3 c 4, 4 c 8", [1, 18, 12]),
        ("moved", "1 a 1, 2 c 2, 3 b 4, 4 a 8", [9, 4, 2]),
    ] {
        let line = format!("replay --from f --job {job} {ADD}");
        write_entries(&desk, "1 a 1, 2 b x, 3 c 4, 4 c x");
        desk.run(&line, 1).says("entry 2-0 failed");
        write_entries(&desk, mended);
        desk.run(&line, 0);
        assert_eq!(take_sums(&cluster), sums, "{job}");
    }

    // One slot refuses its call, so the run ends with others ahead of its checkpoint.
    let line = format!("replay --from f --job cut {ADD}");
    write_entries(&desk, "1 a 1, 2 b 2, 3 c 4, 4 c x");
    let home = &cluster.nodes[cluster.first_owner("verdis")];
    let refuser = ["n:a", "n:b", "n:c"].map(|key| &cluster.nodes[cluster.first_owner(key)]);
    let refuser = refuser.into_iter().find(|node| node.port() != home.port()).unwrap();
    refuser.run("ACL SETUSER default -evalsha -eval");
    desk.run(&format!("{line} --dead-letter dead"), 3);
    refuser.run("ACL SETUSER default +@all");
    write_entries(&desk, "2 b 2, 3 c 4, 4 c x");
    desk.run(&format!("{line} --state other.db"), 2).says("4 entries that the job has sent");
    write_entries(&desk, "1 a 1, 2 b 2, 3 c 4, 4 c x, 5 a 8");
    desk.run(&format!("{line} --dead-letter dead"), 0);
    assert_eq!((take_sums(&cluster), desk.rows("dead").len()), ([9, 2, 4], 1));
}

/// Entry 1 will apply in part.
fn with_a_blocked_list() -> (Server, Desk) {
    let (server, desk) = direct();
    server.add_entries("s", 1..=2);
    server.run("SET l:1 text");
    (server, desk)
}

#[test]
fn what_applied_in_part_is_not_run_again_from_a_file() {
    for first in ["replay s", DRAIN] {
        let (server, desk) = with_a_blocked_list();
        desk.run(&format!("{first} {BOTH} --dead-letter dead"), 0).says("by hand");
        server.run("DEL l:1");
        let (redo, marked) = (format!("replay --from dead {BOTH}"), desk.read("dead"));
        assert_eq!(desk.count_after(&format!("{redo} --dry-run"), 0, "failed"), 1);
        desk.run(&redo, 1).says("would double them");
        desk.run("replay --from dead --to-stream s", 1);
        assert_eq!(desk.count_after(&format!("{redo} --dead-letter again"), 0, "failed"), 1);
        assert_eq!(desk.rows("again")[0]["effects_possible"], true);

        let unmarked = marked.replace(r#","effects_possible":true"#, "");
        desk.write("dead", unmarked.clone() + &marked);
        desk.run(&redo, 1);
        assert_eq!(server.number("n"), 2);
        server.run("DECR n");
        desk.write("dead", unmarked);
        desk.run(&redo, 0);
        assert_eq!((server.number("n"), server.query("LLEN l:1")), (2, 1));
    }
}

#[test]
fn a_job_reminds_of_what_applied_in_part() {
    let (server, desk) = with_a_blocked_list();
    let stopped = desk.run(&format!("replay s --job j {BOTH}"), 1).says("command 2 is missing");
    assert!(!stopped.stderr.contains("once the cause is fixed"));
    desk.run(stopped.suggestion(), 0).says("entry 1-0 applied only in part");
    assert_eq!(server.number("n"), 2);
}

#[test]
fn a_dead_letter_stream_comes_again_once_with_its_keys_and_marks() {
    let (server, desk) = with_a_blocked_list();
    desk.run(&format!("{DRAIN} {BOTH} --limit 1 --dead-letter-stream dead"), 0);
    let typo = "--command 'INCR {{absent}}' --dead-letter-stream dead";
    desk.run(&format!("{DRAIN} {typo}"), 0);
    // As after a crash between the dead letter and the XACK.
    server.run("XADD dead * n 2 verdis:stream s verdis:key s/2-0 verdis:error again");
    server.run("DEL l:1");
    let redo = format!("replay dead --job redo {BOTH} --command 'RPUSH keys {{{{_key}}}}'");
    desk.run(&redo, 1).says("would double them");
    assert_eq!(desk.count_after(&format!("{redo} --dead-letter rest"), 0, "duplicates"), 1);
    assert_eq!(server.query::<Vec<String>>("LRANGE keys 0 -1"), ["s/2-0"]);
    assert_eq!((server.number("n"), desk.rows("rest")[0]["key"].as_str()), (2, Some("s/1-0")));
}

#[test]
fn a_pattern_leaves_out_dead_letters() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=2);
    server.run("XGROUP CREATE s:late g 0 MKSTREAM");
    desk.run(&format!("{DRAIN} --exec 'exit 65' --dead-letter-stream s:dead"), 0);
    let line = "replay --match 's*' --job j --catch-up --command 'INCR n'";
    desk.run(line, 0).says("left out the dead letters in s:dead").says("matching: s s:late\n");
    desk.run("consume s --group h --drain --max-deliveries 1 --exec 'exit 65' --dead-letter-stream s:late", 0);
    // Before Redis 7.0, a stream that was empty may have been trimmed since.
    desk.run(&format!("{line} --allow-gap"), 0).says("left out the dead letters in s:late");
    assert_eq!(server.number("n"), 2);
    desk.run("replay --match '*dead'", 2).says("only dead-letter streams");
}

#[test]
fn flags_that_are_mistaken_for_others_point_to_those() {
    let desk = Desk::new(format!("redis://127.0.0.1:{}", testkit::free_port()));
    desk.run("replay s --from 2h", 2).says("--since");
    desk.run("replay s --once", 2).says("--job");
}
