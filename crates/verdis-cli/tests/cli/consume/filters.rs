//! What a filter leaves out is acknowledged, so a wrong one is refused first.

use testkit::{Server, wait_until};

use super::{ids, pending, with_group};
use crate::support::direct;

const COPY: &str = "consume s --group g --to-stream copy";

fn copied(server: &Server, entries: u64) {
    wait_until("they are copied", || server.query::<u64>("XLEN copy") == entries);
}

fn has_group(server: &Server) -> bool {
    !server.query::<Vec<verdis::redis::Value>>("XINFO GROUPS s").is_empty()
}

#[test]
fn without_a_sink_nothing_is_acknowledged() {
    let (_server, desk) = with_group(2);
    desk.run("consume s --group g --drain", 2).says("--out -");
    assert_eq!(ids(desk.run("consume s --group g --drain --out -", 0).rows()), "1-0 2-0");
}

#[test]
fn a_second_filter_is_refused_unless_it_is_to_replace_the_first() {
    let (server, desk) = with_group(3);
    let first = desk.spawn(&format!("{COPY} --where event=1"));
    copied(&server, 2);
    desk.run(&format!("{COPY} --drain --where event=2"), 2).says("another filter");
    desk.run(&format!("{COPY} --drain --filter '.event == 2'"), 2).says("--change-filter");
    desk.run(&format!("{COPY} --drain"), 2).says("this consumer has none");
    desk.run(&format!("{COPY} --drain --where event=1"), 0);
    desk.run(&format!("{COPY} --drain --where evnet=2 --change-filter --dry-run"), 0);

    desk.run(&format!("{COPY} --drain --where event=2 --change-filter"), 0);
    server.add_entries("s", 4..=6);
    assert_eq!(first.wait(), Some(4));
    desk.run(&format!("{COPY} --drain --where event=2"), 0);
    assert_eq!((server.entry_numbers("copy"), pending(&server)), (vec![2, 3, 4, 5], vec![]));
}

#[test]
fn a_group_without_a_filter_takes_none_until_it_is_destroyed() {
    let (server, desk) = with_group(1);
    desk.run(&format!("{COPY} --drain"), 0);
    server.add_entries("s", 2..=4);
    desk.run(&format!("{COPY} --drain --where event=2"), 2).says("the group has no filter");
    server.run("XGROUP DESTROY s g");
    desk.run(&format!("{COPY} --drain --where event=2"), 0);
    desk.run(&format!("{COPY} --drain"), 2);
    assert_eq!(server.entry_numbers("copy"), [1, 4]);

    server.run("HSET verdis:tally-filter:g/s format 2");
    desk.run(&format!("{COPY} --drain --change-filter"), 2).says("newer Verdis");
}

#[test]
fn a_field_that_no_entry_has_is_refused_and_a_rare_one_is_not() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=900);
    for filter in ["--where evnet=1", "--filter '.n == 1 or .evnet == 1'"] {
        desk.run(&format!("{COPY} --drain {filter}"), 2).says("no entry has a field evnet");
    }
    assert!(!has_group(&server) && server.query::<u64>("DBSIZE") == 1);
    desk.run("consume s --group other --drain --out - --where rare=1 --optional rare", 0);

    server.run("XADD s 901-0 n 901 rare 1");
    desk.run(&format!("{COPY} --drain --where rare=1"), 0);
    // The group remembers that the field exists.
    server.run("XDEL s 901-0");
    server.add_entries("s", 902..=903);
    desk.run(&format!("{COPY} --drain --where rare=1 --allow-gap"), 0);
    assert_eq!((server.entry_numbers("copy"), pending(&server)), (vec![901], vec![]));
}

#[test]
fn on_an_empty_stream_a_misspelt_field_ends_the_consumer_at_the_first_entry() {
    let (server, desk) = direct();
    let misspelt = desk.spawn(&format!("{COPY} --where evnet=1"));
    wait_until("it has joined", || desk.read("stderr").contains("created the group"));
    server.add_entries("s", 1..=3);
    assert_eq!(misspelt.wait(), Some(2));
    desk.run(&format!("{COPY} --drain --where event=1"), 0);
    assert_eq!(server.entry_numbers("copy"), [2, 3]);
}

#[test]
fn a_user_who_may_not_read_the_record_is_refused_a_filter() {
    let (server, desk) = with_group(3);
    server.run("ACL SETUSER reader on >secret ~s +@all");
    let line = "consume s --group g --drain --out - --user reader -a secret";
    desk.run(&format!("{line} --where event=1"), 2).says("allow HMGET, HSET and HDEL");
    assert_eq!(ids(desk.run(line, 0).rows()), "1-0 2-0 3-0");
}
