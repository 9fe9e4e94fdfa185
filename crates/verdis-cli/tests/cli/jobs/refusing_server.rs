//! Jobs on a server that is full, busy or loading.

use testkit::{Server, cmd, wait_until};

use super::{list, pushes};
use crate::support::{Desk, direct, lines};

#[test]
fn a_job_stops_at_a_server_that_turns_it_away_and_resumes() {
    let (server, desk) = direct();
    desk.write("f", format!("MULTI\nINCR n\nEXEC\n{}", pushes(10_000)));
    let stops_at = |code: &str| {
        desk.run("run f --job j --retry-for 0", 4).says(code).says("0 failed, 0 unknown");
    };
    server.run("CONFIG SET maxmemory 1");
    stops_at("OOM");
    server.run("CONFIG SET maxmemory 0");

    // The snapshot cannot take the place of a folder.
    std::fs::create_dir_all(server.folder().join("dump.rdb/x")).unwrap();
    server.try_query::<()>(cmd("CONFIG SET save").arg("3600 1")).unwrap();
    server.run("BGSAVE");
    wait_until("the snapshot fails", || server.info("rdb_last_bgsave_status") == "err");
    stops_at("MISCONF");
    server.run("CONFIG SET stop-writes-on-bgsave-error no");

    desk.run("run f --job j", 0);
    assert!(server.number("n") == 1 && list(&server).into_iter().eq(0..10_000));
}

#[test]
fn a_job_that_meets_a_busy_script_fails_no_line() {
    let (server, desk) = direct();
    server.run("CONFIG SET lua-time-limit 10");
    desk.write("f", lines(20_000, |index| format!("INCR k{index}")));
    let running = desk.spawn("run f --job j --rate 5000");
    wait_until("it is under way", || server.calls("incr") > 0);
    let mut spinning = server.connect().unwrap();
    spinning
        .send_packed_command(&cmd("EVAL").arg("while true do end").arg(0).get_packed_command())
        .unwrap();
    assert_eq!(running.wait(), Some(4));
    assert!(desk.read("stderr").contains("not run: BUSY"), "{}", desk.read("stderr"));
    server.run("SCRIPT KILL");
    wait_until("the script has ended", || server.try_query::<i64>(&cmd("DBSIZE")).is_ok());
    desk.run("run f --job j", 0);
    assert_eq!((server.calls("incr"), server.query::<u64>("DBSIZE")), (20_000, 20_000));
}

#[test]
fn a_job_that_meets_a_loading_server_fails_no_line() {
    let mut config = vec!["key-load-delay 1000", "rdbcompression no"];
    config.extend(Server::start().is_at_least(7, 0).then_some("enable-debug-command yes"));
    let server = Server::with(&config);
    // A server that loads answers its clients after every 2 MB.
    (0..20).for_each(|index| server.run(&format!("SETRANGE large{index} 2200000 x")));
    let desk = Desk::new(server.url());
    desk.write("f", lines(20_000, |index| format!("INCR key-number-{index}")));
    let running = desk.spawn("run f --job j --rate 5000");
    wait_until("there is enough to load", || server.calls("incr") > 1000);
    server.run("DEBUG RELOAD");
    assert_eq!(running.wait(), Some(4));
    assert!(desk.read("stderr").contains("not run: LOADING"), "{}", desk.read("stderr"));
    desk.run("run f --job j", 0);
    assert_eq!((server.calls("incr"), server.query::<u64>("DBSIZE")), (20_000, 20_020));
}

#[test]
fn a_line_that_was_turned_away_never_applies_after_a_later_one_on_its_key() {
    let (server, desk) = direct();
    desk.write("f", "MSET a 1 b 1\nSET c 1\nDEL x b");
    server.run("CONFIG SET maxmemory 1");
    desk.run("run f --job j", 4);
    server.run("CONFIG SET maxmemory 0");
    desk.run("run f --job j --report r", 1).says("f:1: failed: OOM");
    assert_eq!(
        (desk.letters("r").as_str(), ["b", "c"].map(|key| server.number(key))),
        ("FCC", [0, 1])
    );
}

#[test]
fn a_once_job_stays_near_maxmemory_and_can_free_a_full_server() {
    let (server, desk) = direct();
    server.run("CONFIG SET maxmemory 8mb");
    desk.write("f", lines(60, |index| format!("SETRANGE k{index} 2000000 x")));
    desk.run("run f --job fill --once --retry-for 0", 4).says("OOM");
    assert!(server.info("used_memory").parse::<u64>().unwrap() < 13 << 20);
    server.run("CONFIG SET maxmemory 4mb");
    desk.write("g", lines(60, |index| format!("DEL k{index}")) + "INCR n");
    desk.run("run g --job free --once", 0);
    assert_eq!((server.number("n"), server.query::<i64>("EXISTS k0")), (1, 0));
}
