//! Jobs on a server that denies scripts.

use testkit::{Server, cmd, wait_until};
use verdis::drill::Fault;

use super::{AT_MOST_ONCE, deny_scripts, list, pushes};
use crate::support::{Desk, Rig, data_keys, direct, lines};

const JOB: &str = "run f --job j --allow-at-most-once --user plain -a pw";

fn desk() -> (Server, Desk) {
    let (server, desk) = direct();
    deny_scripts(&server);
    (server, desk)
}

fn rig() -> Rig {
    let rig = Rig::start();
    deny_scripts(&rig.server);
    rig
}

#[test]
fn it_needs_the_flag_which_changes_nothing_where_scripts_run() {
    let renamed = Server::with(&["rename-command EVAL \"\"", "rename-command EVALSHA \"\""]);
    for (server, login) in [(Server::start(), "--user plain -a pw"), (renamed, "")] {
        deny_scripts(&server);
        let desk = Desk::new(server.url());
        desk.write("f", pushes(3));
        desk.run(&format!("run f --job j {login}"), 2).says("--allow-at-most-once");
        assert_eq!(server.query::<i64>("DBSIZE"), 0);
        for state in ["state.db", "state.db", "lost.db"] {
            desk.run(&format!("run f --job j {login} --allow-at-most-once --state {state}"), 0);
        }
        assert_eq!(list(&server), [0, 1, 2]);
    }
    let rig = Rig::start();
    rig.desk.write("f", pushes(3));
    rig.drill.inject(Fault::lose_reply("RPUSH"));
    rig.desk.run("run f --job j --allow-at-most-once", 0);
    rig.settle(1);
    assert_eq!(list(&rig.server), [0, 1, 2]);
}

#[test]
fn without_its_state_file_it_does_not_start_from_the_top() {
    let (server, desk) = desk();
    desk.write("f", "INCR n\nGET\nINCR n");
    desk.run(&format!("{JOB} --window 1 --max-errors 1"), 4);
    desk.run(&format!("{JOB} --state a.db --report r"), 3);
    assert_eq!(desk.unknown_lines("r"), [1, 2, 3]);
    desk.run("run f --job j --state b.db --report r", 3);
    assert_eq!(desk.unknown_lines("r"), [1, 2, 3]);
    desk.run(&format!("{JOB} --check --summary s"), 0);
    assert_eq!(desk.counts("s", ["applied", "failed", "new"]), [1, 1, 1]);
    desk.run(JOB, 1);
    assert_eq!(server.number("n"), 2);
}

#[test]
fn it_runs_without_rights_on_verdis_keys_and_says_what_that_costs() {
    let (server, desk) = desk();
    server.run("ACL SETUSER plain resetkeys ~list");
    desk.write("f", pushes(3));
    desk.run(&format!("run f --job j {AT_MOST_ONCE}"), 0).says("only the state file knows");
    assert_eq!((list(&server).len(), server.query::<i64>("DBSIZE")), (3, 1));
}

#[test]
fn a_job_in_doubt_sends_nothing_until_it_is_told_what_to_do() {
    for (choice, letters, sent) in [("skip", "CCCUUCCCCC", 5), ("resend", "CCCCCCCCCC", 7)] {
        let rig = rig();
        let Rig { desk, server, .. } = &rig;
        desk.write("f", pushes(10));
        rig.drill.inject(Fault::lose_reply("RPUSH").after(3));
        desk.run(&format!("{JOB} --window 2 --report r"), 3);
        assert_eq!(desk.unknown_lines("r"), [4, 5]);
        rig.settle(1);
        // On a busy machine, the cut can come before line 5 has reached the server.
        let pushed = list(server).len();
        assert!(matches!(pushed, 4 | 5));
        desk.run(&format!("{JOB} --report r"), 3).says("--unknown skip");
        assert_eq!(desk.unknown_lines("r"), [4, 5]);
        assert_eq!(list(server).len(), pushed);
        assert_eq!(desk.run("jobs --json", 0).rows()[0]["state"], "in_doubt");
        for flags in [format!("--unknown {choice}"), String::new()] {
            desk.run(&format!("{JOB} --report r {flags}"), 0);
            assert_eq!((desk.letters("r").as_str(), list(server).len()), (letters, pushed + sent));
        }
    }
}

#[test]
fn a_killed_job_repeats_nothing() {
    let (server, desk) = desk();
    desk.write("f", lines(100_000, |index| format!("INCR k{index}")));
    let running = desk.spawn(&format!("{JOB} --rate 50000"));
    wait_until("it is under way", || server.calls("incr") > 5000);
    desk.run(JOB, 2).says("running in another process");
    desk.run("jobs j --forget", 2);
    drop(running);
    assert!(desk.run("jobs", 0).stdout.contains("interrupted"));
    desk.run(&format!("{JOB} --unknown skip --summary s"), 0);
    let summary = desk.json("s");
    let (confirmed, unknown) =
        (summary["confirmed"].as_u64().unwrap(), summary["unknown"].as_u64().unwrap());
    assert!(confirmed + unknown == 100_000 && unknown <= 4096);
    assert!(server.calls("incr") == data_keys(&server) && server.calls("incr") >= confirmed);
}

#[test]
fn a_block_is_resent_once() {
    let rig = rig();
    let Rig { desk, server, .. } = &rig;
    desk.write("f", "MULTI\nINCR n\nLPUSH n x\nEXEC");
    rig.drill.inject(Fault::lose_reply("INCR"));
    desk.run(JOB, 3);
    rig.settle(1);
    for _ in 0..2 {
        desk.run(&format!("{JOB} --unknown resend --report r"), 0);
    }
    assert_eq!((desk.letters("r").as_str(), server.number("n")), ("CCUC", 2));
}

#[test]
fn it_warns_after_a_restart() {
    let (mut server, desk) = desk();
    desk.write("f", "INCR n\nGET\nINCR n");
    desk.run(&format!("{JOB} --window 1 --max-errors 1"), 4);
    server.restart();
    deny_scripts(&server);
    desk.run(JOB, 1).says("has restarted or failed over");
}

#[test]
fn a_job_stops_at_a_server_that_turns_it_away_and_resumes() {
    let (server, desk) = desk();
    desk.write("f", format!("MULTI\nINCR n\nEXEC\n{}", pushes(10_000)));
    let stops_at = |code: &str| {
        desk.run(&format!("{JOB} --retry-for 0 --summary s"), 4).says(code);
        assert_eq!(desk.counts("s", ["failed", "unknown"]), [0, 0]);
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

    desk.run(JOB, 0);
    assert!(server.number("n") == 1 && list(&server).into_iter().eq(0..10_000));
}

#[test]
fn a_job_that_meets_a_busy_script_fails_no_line() {
    let (server, desk) = desk();
    server.run("CONFIG SET lua-time-limit 10");
    desk.write("f", lines(20_000, |index| format!("INCR k{index}")));
    let running = desk.spawn(&format!("{JOB} --rate 5000"));
    wait_until("it is under way", || server.calls("incr") > 0);
    let mut spinning = server.connect().unwrap();
    spinning
        .send_packed_command(&cmd("EVAL").arg("while true do end").arg(0).get_packed_command())
        .unwrap();
    assert_eq!(running.wait(), Some(4));
    assert!(desk.read("stderr").contains("not run: BUSY"), "{}", desk.read("stderr"));
    server.run("SCRIPT KILL");
    wait_until("the script has ended", || server.try_query::<i64>(&cmd("DBSIZE")).is_ok());
    desk.run(JOB, 0);
    assert_eq!((server.calls("incr"), data_keys(&server)), (20_000, 20_000));
}

#[test]
fn a_job_that_meets_a_loading_server_fails_no_line() {
    let mut config = vec!["key-load-delay 1000", "rdbcompression no"];
    config.extend(Server::start().is_at_least(7, 0).then_some("enable-debug-command yes"));
    let server = Server::with(&config);
    // A server that loads answers its clients after every 2 MB.
    (0..20).for_each(|index| server.run(&format!("SETRANGE large{index} 2200000 x")));
    deny_scripts(&server);
    let desk = Desk::new(server.url());
    desk.write("f", lines(20_000, |index| format!("INCR key-number-{index}")));
    let running = desk.spawn(&format!("{JOB} --rate 5000"));
    wait_until("there is enough to load", || server.calls("incr") > 1000);
    server.run("DEBUG RELOAD");
    assert_eq!(running.wait(), Some(4));
    assert!(desk.read("stderr").contains("not run: LOADING"), "{}", desk.read("stderr"));
    desk.run(JOB, 0);
    assert_eq!((server.calls("incr"), data_keys(&server)), (20_000, 20_020));
}

#[test]
fn a_line_that_was_turned_away_never_applies_after_a_later_one_on_its_key() {
    let (server, desk) = desk();
    desk.write("f", "MSET a 1 b 1\nSET c 1\nDEL x b");
    server.run("CONFIG SET maxmemory 1");
    desk.run(JOB, 4);
    server.run("CONFIG SET maxmemory 0");
    desk.run(&format!("{JOB} --report r"), 1).says("f:1: failed: OOM");
    assert_eq!(
        (desk.letters("r").as_str(), ["b", "c"].map(|key| server.number(key))),
        ("FCC", [0, 1])
    );
}

#[test]
fn a_cut_retry_is_unknown_and_is_not_repeated() {
    let rig = rig();
    let Rig { desk, server, .. } = &rig;
    desk.write("f", "INCR n\nINCRBY m x");
    desk.run(JOB, 1);
    desk.write("f", "INCR n\nINCRBY m 1");
    rig.drill.inject(Fault::lose_reply("INCRBY"));
    for _ in 0..2 {
        desk.run(&format!("{JOB} --retry-failed --report r"), 3);
        assert_eq!(desk.unknown_lines("r"), [2]);
        rig.settle(1);
    }
    desk.run(&format!("{JOB} --unknown skip"), 0);
    assert_eq!((server.number("n"), server.number("m")), (1, 1));
}
