//! What keeps a mistake from costing a group its entries: the dry run, and refusals.

use testkit::wait_until;

use super::{pending, with_group};

#[test]
fn a_dry_run_counts_and_previews_and_changes_nothing() {
    let (server, desk) = with_group(600);
    server.run("XREADGROUP GROUP g other COUNT 300 STREAMS s >");
    server.run("XDEL s 2-0");
    let state = || (server.info("rdb_changes_since_last_save"), pending(&server));
    let (before, line) = (state(), "consume s --dry-run --dead-letter dead --summary sum");
    desk.run(&format!("{line} --group g --command 'INCR {{{{usr}}}}'"), 5)
        .says("a certain gap at 2-0")
        .says("599 entries would fail; the first: entry 1-0 failed: it has no value for usr");
    desk.run(&format!("{line} --group g --allow-gap --where event=1 --out out"), 0);
    let fields = ["pending", "waiting", "would_deliver", "filtered", "delivered"];
    assert_eq!(desk.counts("sum", fields), [300, 300, 1, 598, 0]);
    let ended = desk.run(&format!("{line} --group new --limit 7"), 0);
    assert!(ended.says("0 pending and 599 waiting: 7 entries would be").stdout.is_empty());
    desk.run(&format!("{line} --group new --where typ=a"), 0).says("no entry had a field typ");
    desk.run(&format!("{line} --group new --drain"), 2).says("no such group");
    assert!(state() == before && !desk.path("out").exists() && !desk.path("dead").exists());
}

#[test]
fn a_sink_that_feeds_its_own_source_is_refused() {
    let (server, desk) = with_group(1);
    let proxy = format!("127.0.0.1:{}", testkit::free_port());
    let _running = desk.spawn(&format!("proxy --listen {proxy}"));
    wait_until("it listens", || desk.read("stderr").contains("listening on"));
    for sink in
        ["--to-stream s", "--command 'xadd s * n {{n}}'", "--command 'XADD {{_stream}} * n 1'"]
    {
        for url in [String::new(), format!("--to-url redis://{proxy}")] {
            desk.run(&format!("consume s --group g --drain {sink} {url}"), 2).says("for ever");
            desk.run(&format!("replay s --follow --limit 2 {sink} {url}"), 2).says("without end");
        }
    }
    desk.run(&format!("consume s --group g --drain --to-stream s --to-url redis://{proxy}/1"), 0);
    assert_eq!(server.entry_numbers("s"), [1]);
}
