//! `verdis replay` with several streams, and as a service.

use serde_json::{Value, json};
use testkit::wait_until;

use crate::support::{Desk, direct};

fn scrape(desk: &Desk) -> String {
    wait_until("it serves metrics", || desk.read("stderr").contains("window of"));
    desk.metrics()
}

fn standing(desk: &Desk) -> Value {
    let job = &desk.run("jobs --json", 0).rows()[0];
    json!([job["state"], job["lag"], job["progress"]])
}

#[test]
fn merged_streams_are_written_exactly_once_through_kills() {
    let (server, desk) = direct();
    ["a", "b", "c"].iter().for_each(|key| server.add_entries(key, 1..=7000));
    let whole = desk.run("replay c a b", 0).says("(3 streams)").stdout;
    let size = || desk.read("f").len() as u64;
    desk.kill_often("replay --match ? --job j --out f", whole.len() as u64, size);
    assert!(desk.read("f") == whole);
}

#[test]
fn gaps_and_mistakes_name_their_stream() {
    let (server, desk) = direct();
    ["a", "b"].iter().for_each(|key| server.add_entries(key, 1..=5));
    server.run("XTRIM b MINID 4");
    desk.run("replay a b --since 2-0 --summary s", 5).says("b: a possible gap").says("as a job");
    assert_eq!(desk.json("s")["gaps"][0]["stream"], "b");
    desk.run("replay a typo", 2).says("no such key typo");
    desk.run("replay a*", 2).says("--match");
    desk.run("replay a --follow --to-stream a", 2).says("without end");
    for _ in 0..2 {
        desk.run("replay --match * --job j --catch-up --to-stream copy", 0);
    }
    assert_eq!(server.entry_numbers("copy"), [1, 2, 3, 4, 4, 5, 5]);
}

#[test]
fn a_follower_ends_cleanly_and_resumes_from_its_target_alone() {
    let (server, desk) = direct();
    for last in [3, 6] {
        server.add_entries("s", last - 2..=last - 1);
        let running = desk.spawn("replay s --follow --job j --to-stream copy --summary s");
        wait_until("it waits", || server.info("blocked_clients") == "1");
        server.add_entries("s", last..=last);
        wait_until("all is copied", || server.entry_numbers("copy").len() as u64 >= last);
        running.signal("TERM");
        assert_eq!((running.wait(), &desk.json("s")["delivered"]), (Some(0), &json!(3)));
        std::fs::remove_file(desk.path("state.db")).unwrap();
        wait_until("its wait has ended", || server.info("blocked_clients") == "0");
    }
    assert_eq!(server.entry_numbers("copy"), [1, 2, 3, 4, 5, 6]);
}

#[test]
fn an_outage_shows_in_the_log_the_metrics_and_the_list_of_jobs() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=4);
    let sink = r#"--exec 'test "$VERDIS_ID" = 1-0 || test -e up || exit 75' --dead-letter dead"#;
    let running = desk.spawn(&format!("replay s --follow --job j --metrics 0 {sink}"));
    wait_until("it logs its progress", || desk.read("stderr").contains("progress: 1 delivered"));
    let page = scrape(&desk);
    for line in ["delivered_total 1", "failed_total 0", "gaps_total 0", "outages_total 1"] {
        assert!(page.contains(&format!("\nverdis_{line}\n")), "{page}");
    }
    assert!(!page.contains("\nverdis_lag_seconds 0.000\n"), "{page}");
    assert_eq!(desk.run("jobs --json", 0).rows()[0]["lag"], 3);
    desk.write("up", "");
    wait_until("it has caught up", || scrape(&desk).contains("\nverdis_lag_seconds 0.000\n"));
    running.signal("TERM");
    assert_eq!((running.wait(), desk.read("dead")), (Some(0), String::new()));
    assert_eq!(desk.read("stderr").matches("waiting to try again").count(), 1);
}

#[test]
fn a_job_that_keeps_up_is_behind_once_its_stream_has_grown() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=6);
    desk.run("replay s --job j --out f", 0);
    server.add_entries("s", 7..=8);
    assert_eq!(standing(&desk), json!(["finished", 2, 1.0]));
    desk.run("replay s --job j --out f --catch-up", 0);
    assert_eq!(standing(&desk), json!(["finished", 0, 1.0]));
    server.add_entries("s", 9..=10);
    assert_eq!(standing(&desk), json!(["behind", 2, 0.8]));
    drop(server);
    assert_eq!(desk.run("jobs --json", 0).says("may be behind").rows()[0]["lag"], Value::Null);
}
