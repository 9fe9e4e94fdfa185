//! Servers that are silent, full or trimmed, and entries that another program has released.

use std::time::{Duration, Instant};

use testkit::{cmd, wait_until};

use super::{ids, pending, with_group};
use crate::support::direct;

#[test]
fn a_released_entry_is_claimed_at_once() {
    let (server, desk) = with_group(3);
    server.run("XREADGROUP GROUP g other STREAMS s >");
    for (mode, id) in [("SILENT", "1-0"), ("FAIL", "2-0"), ("FATAL", "3-0")] {
        if let Err(error) = server.try_query::<u64>(&cmd(&format!("XNACK s g {mode} IDS 1 {id}"))) {
            return assert!(error.to_string().contains("unknown command"), "{error}");
        }
    }
    let drain = desk.spawn("consume s --group g --drain --claim-after 1h --to-stream copy");
    wait_until("none is pending", || server.query::<u64>("XLEN copy") == 3);
    assert_eq!((drain.wait(), pending(&server)), (Some(0), vec![]));
}

#[test]
fn a_silent_server_is_an_outage_after_one_timeout() {
    for line in ["consume s --group g", "replay s --follow --job j"] {
        let (server, desk) = with_group(1);
        // Only a run that does not spend this budget in silence is in time.
        let running = desk.spawn(&format!("{line} --to-stream copy --timeout 1s --retry-for 1h"));
        wait_until("it runs", || {
            server.query::<u64>("XLEN copy") == 1 && server.info("blocked_clients") == "1"
        });
        server.signal("STOP");
        wait_until("it says so", || desk.read("stderr").contains(" again"));
        server.signal("CONT");
        server.add_entries("s", 2..=2);
        wait_until("it goes on", || desk.read("stderr").contains("the outage is over"));
        wait_until("it has the entry", || server.entry_numbers("copy") == [1, 2]);
        running.signal("TERM");
        assert_eq!(running.wait(), Some(0));
    }
}

#[test]
fn a_silent_target_is_an_outage_after_one_timeout() {
    for line in ["consume s --group g", "replay s --follow --job j"] {
        let ((server, desk), target) = (with_group(1), testkit::Server::start());
        let sink = format!("--to-stream copy --to-url {}", target.url());
        let running = desk.spawn(&format!("{line} {sink} --timeout 1s --retry-for 1h"));
        wait_until("it runs", || target.query::<u64>("XLEN copy") == 1);
        target.signal("STOP");
        server.add_entries("s", 2..=3);
        wait_until("it says so", || desk.read("stderr").contains(" again"));
        target.signal("CONT");
        wait_until("it goes on", || {
            desk.read("stderr").contains("the outage is over")
                && target.query::<u64>("XLEN copy") >= 3
        });
        running.signal("TERM");
        assert_eq!((running.wait(), target.entry_numbers("copy")), (Some(0), vec![1, 2, 3]));
    }
}

#[test]
fn a_silent_node_of_a_followers_target_is_an_outage_after_one_timeout() {
    let ((server, desk), cluster) = (with_group(1), testkit::Cluster::start());
    let sink = format!("--command 'RPUSH list:{{{{n}}}} x' --to-url {}", cluster.url());
    let running =
        desk.spawn(&format!("replay s --follow --job j {sink} --timeout 1s --retry-for 1h"));
    wait_until("it runs", || cluster.query::<u64>("LLEN list:1") == 1);
    let silent = &cluster.nodes[cluster.first_owner("list:2")];
    silent.signal("STOP");
    server.add_entries("s", 2..=2);
    wait_until("it says so", || desk.read("stderr").contains(" again"));
    silent.signal("CONT");
    wait_until("it goes on", || desk.read("stderr").contains("the outage is over"));
    running.signal("TERM");
    assert_eq!((running.wait(), cluster.query::<u64>("LLEN list:2")), (Some(0), 1));
}

#[test]
fn a_full_server_is_read_and_as_a_target_is_given_up_in_time() {
    let (server, desk) = with_group(4);
    server.run("CONFIG SET maxmemory 1");
    let line = "consume s --group g --drain --give-up-after 1s --retry-for 1h";
    assert_eq!(ids(desk.run(&format!("{line} --out - --limit 2"), 0).rows()), "1-0 2-0");
    let started = Instant::now();
    desk.run(&format!("{line} --to-stream copy"), 4).says("OOM");
    assert!(started.elapsed() < Duration::from_secs(15));
    server.run("CONFIG SET maxmemory 0");
    desk.run(&format!("{line} --to-stream copy"), 0);
    assert_eq!((server.entry_numbers("copy"), pending(&server)), (vec![3, 4], vec![]));
}

#[test]
fn one_trim_is_one_gap_with_its_clock_times() {
    const START: u64 = 1_798_102_800_000;
    let (server, desk) = direct();
    server.add_entries("s", START..=START + 3000);
    server.run("XGROUP CREATE s g 0");
    server.run("XREADGROUP GROUP g dead COUNT 2500 STREAMS s >");
    server.run("XTRIM s MAXLEN 1");
    let line = "consume s --group g --drain --claim-after 0 --out - --summary sum";
    for (flag, end) in [("--dry-run", "02.499"), ("", "03.000")] {
        let times = format!("(2026-12-24 09:00:00.000+00:00 to 2026-12-24 09:00:{end}+00:00)");
        let said = desk.run(&format!("{line} {flag}"), 5).says(&times).stderr;
        assert!(said.matches(" gap ").count() == 1 && !said.contains("18446744"), "{said}");
        assert_eq!(desk.json("sum")["gaps"].as_array().unwrap().len(), 1);
    }
    desk.run(&format!("replay s --since {START}"), 5).says("to 2026-12-24 09:00:03.000+00:00)");
}
