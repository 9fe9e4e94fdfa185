//! Commands that are running when their master is demoted behind one address.

use testkit::{Hosted, wait_until};

use crate::support::{Desk, lines};

fn hosted() -> (Hosted, Desk) {
    let hosted = Hosted::start();
    let desk = Desk::new(hosted.endpoint.url());
    (hosted, desk)
}

#[test]
fn a_file_applies_once_and_in_order() {
    for flags in ["", "--job j", "--id {{n}} --once", "--job j --once"] {
        let (hosted, desk) = hosted();
        desk.write("f.csv", format!("n\n{}", lines(3000, |number| number.to_string())));
        let line = "run f.csv --command 'RPUSH list {{n}}' --rate 1500";
        let mut running = desk.spawn(&format!("{line} {flags}"));
        wait_until("it has begun", || {
            assert!(!running.has_ended(), "{flags}: {}", desk.read("stderr"));
            hosted.old.query::<u32>("LLEN list") > 0
        });
        running.signal("STOP");
        wait_until("no write waits", || hosted.old.info("blocked_clients") == "0");
        hosted.fail_over();
        running.signal("CONT");
        let (code, said) = (running.wait(), desk.read("stderr"));
        if flags.is_empty() && code == Some(3) {
            // A plain write was still waiting for the replica, or has gone on without it.
            assert!(
                said.contains("the wait for its replicas") || said.contains("without a replica"),
                "{said}"
            );
            continue;
        }
        assert_eq!(code, Some(0), "{flags}: {said}");
        assert!(hosted.old.query::<u32>("LLEN list") < 3000, "{flags}");
        assert!(hosted.new.query::<Vec<u32>>("LRANGE list 0 -1") == Vec::from_iter(0..3000));
    }
}

#[test]
fn an_update_reads_the_value_again_on_the_new_master() {
    let (hosted, desk) = hosted();
    hosted.old.run("SET k a");
    let script = "touch started; until test -e go; do sleep 0.01; done; cat; printf c";
    let running = desk.spawn(&format!("update k -- sh -c '{script}'"));
    wait_until("it has read the value", || desk.path("started").exists());
    hosted.fail_over();
    hosted.new.run("APPEND k b");
    desk.write("go", "");
    assert_eq!(running.wait(), Some(0), "{}", desk.read("stderr"));
    assert_eq!(hosted.new.query::<String>("GET k"), "abc");
}

#[test]
fn a_consumer_and_a_follower_wait_for_the_address_to_move() {
    for line in [
        "consume s --group g --to-stream copy",
        "consume s --group g --out f",
        "replay s --follow --job j --to-stream copy",
        "replay s --follow --job j --out f",
    ] {
        let (hosted, desk) = hosted();
        hosted.old.add_entries("s", 1..=3);
        hosted.old.run("XGROUP CREATE s g 0");
        let count = || desk.read("f").lines().count() + hosted.new.entry_numbers("copy").len();
        let running = desk.spawn(&format!("{line} --metrics 0"));
        wait_until("it waits", || count() == 3 && hosted.old.info("blocked_clients") == "1");
        hosted.demote(false);
        hosted.new.add_entries("s", 4..=6);
        wait_until("it says so", || desk.metrics().contains("\nverdis_outages_total 1\n"));
        wait_until("its lag is unknown", || !desk.metrics().contains("\nverdis_lag_entries 0"));
        let says = |words| desk.read("stderr").contains(words);
        wait_until("it logs the cause", || says("READONLY") || says("no longer a master"));
        hosted.endpoint.move_to(&hosted.new);
        wait_until("it has caught up", || count() >= 6);
        wait_until("it waits there", || hosted.new.info("blocked_clients") == "1");
        assert!(desk.metrics().contains("\nverdis_outages_total 1\n"), "{line}");
        running.signal("TERM");
        assert_eq!((running.wait(), count()), (Some(0), 6), "{line}: {}", desk.read("stderr"));
    }
}

#[test]
fn a_followers_outage_ends_without_a_new_entry() {
    let (hosted, desk) = hosted();
    hosted.old.add_entries("s", 1..=3);
    let _running = desk.spawn("replay s --follow --job j --out f");
    wait_until("it waits", || hosted.old.info("blocked_clients") == "1");
    hosted.demote(false);
    wait_until("it says so", || desk.read("stderr").contains("has no link to the new one"));
    hosted.endpoint.move_to(&hosted.new);
    wait_until("it says so", || desk.read("stderr").contains("the outage is over"));
}

#[test]
fn a_follower_reads_on_while_the_old_master_replicates_and_leaves_it_when_it_can() {
    let (hosted, desk) = hosted();
    hosted.old.add_entries("s", 1..=3);
    let _running = desk.spawn("replay s --follow --job j --out f");
    wait_until("it waits", || hosted.old.info("blocked_clients") == "1");
    hosted.demote(true);
    hosted.new.add_entries("s", 4..=6);
    wait_until("it reads on", || desk.read("f").lines().count() == 6);
    hosted.endpoint.move_to(&hosted.new);
    wait_until("it has left", || hosted.old.info("connected_clients") == "2");
    hosted.new.add_entries("s", 7..=7);
    wait_until("it reads on", || desk.read("f").lines().count() == 7);
}
