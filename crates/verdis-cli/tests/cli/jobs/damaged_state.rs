//! Jobs whose state file is lost, damaged or cannot grow.

use std::fs;

use testkit::{Cluster, Server, wait_until};

use super::{AT_MOST_ONCE, cursors, deny_scripts, evict_cursors, list, pushes};
use crate::support::{Desk, direct, lines};

fn length(server: &Server) -> usize {
    server.query("LLEN list")
}

#[test]
fn a_once_job_goes_on_from_a_new_disk_under_other_flags_with_true_verdicts() {
    let (server, desk) = direct();
    server.run("SET text x");
    // Failed, unmet, and blocks that run and that are refused, between the pushes.
    let rare = [
        ("INCR text", "F"),
        ("SETNX text y", "M"),
        ("MULTI\nGET text\nLPOP text\nEXEC", "CCFC"),
        ("MULTI\nGET\nEXEC", "CFF"),
        ("LRANGE list 0 1", "C"),
        ("SELECT 0", "C"),
    ];
    let extra = |index: usize| rare.get(index % 997);
    desk.write(
        "f",
        lines(30_000, |index| {
            format!("RPUSH list {index}\n{}", extra(index).map_or("", |extra| extra.0))
        }),
    );
    let expected: String =
        (0..30_000).flat_map(|index| ["C", extra(index).map_or("", |extra| extra.1)]).collect();
    for (disk, flags) in
        (1..).zip(["--rate 9000", "--rate 7001 --window 333", "--window 50 --rate 5000"])
    {
        let _running = desk.spawn(&format!("run f --job j --once --state {disk}.db {flags}"));
        wait_until("it has come far enough", || length(&server) > disk * 4000);
    }
    desk.run("run f --job j --once --report r --state 4.db", 1)
        .says("the server knows this job, with");
    assert!(desk.letters("r") == expected && list(&server).into_iter().eq(0..30_000));
    // A journal that is merely old is brought up to date too.
    for (state, words) in [("5.db", "already finished"), ("1.db", "f:2: failed")] {
        desk.run(&format!("run f --job j --once --report r --window 7 --state {state}"), 1)
            .says(words);
        assert!(desk.letters("r") == expected && length(&server) == 30_000);
    }
    assert_eq!(cursors(&server).len(), 1);
}

#[test]
fn the_server_knows_a_job_by_name_and_content_until_it_is_forgotten() {
    let cluster = Cluster::start();
    let server = Server::start();
    for (url, read) in [
        (server.url(), &(|| server.number("n")) as &dyn Fn() -> i64),
        (cluster.url(), &|| cluster.query("GET n")),
    ] {
        let desk = Desk::new(url);
        desk.write("f", "INCR n\nINCR other");
        desk.write("g", "INCRBY n 10");
        let run = |line: &str, expected| {
            desk.run(&format!("run {line} --once --receipt-prefix p*:"), 0);
            assert_eq!(read(), expected, "{line}");
        };
        run("f --job j --state 1.db", 1);
        run("f --job j --state 2.db", 1);
        desk.run("run g --job j --state 3.db --receipt-prefix p*:", 2);
        run("g --job i --state 3.db", 11);
        run("f --job k --state 4.db", 12);
        desk.run("jobs j --forget --state 1.db", 0);
        run("f --job j --state 1.db", 13);
        desk.run("jobs j --forget --state none.db", 2);
        desk.run("jobs j --forget --state none.db --receipt-prefix p*:", 0).says("on the server");
        run("f --job j --state 5.db", 14);
        run("f --job k --state 6.db", 14);
    }
}

#[test]
fn processes_that_race_apply_the_file_once() {
    let (server, desk) = direct();
    desk.write("f", pushes(20_000));
    let racer = |window| {
        desk.spawn(&format!("run f --job j --once --rate 30000 --window {window} --state {window}.db --report r{window}"))
    };
    for (window, running) in [100, 777, 4096].map(|window| (window, racer(window))) {
        assert_eq!(running.wait(), Some(0), "{}", desk.read("stderr"));
        assert!(desk.letters(&format!("r{window}")) == "C".repeat(20_000));
    }
    assert!(list(&server).into_iter().eq(0..20_000));
}

#[test]
fn verdicts_that_outgrow_the_cursor_become_unknown_and_keep_the_exit_code() {
    let (server, desk) = direct();
    let line = |index| match index {
        25_000 => "GET",
        _ if index % 2 == 0 => "INCR n",
        _ => "SETNX n 0",
    };
    desk.write("f", lines(40_000, |index| line(index).to_owned()));
    desk.run("run f --job j --once --report first", 1);
    desk.run("run f --job j --once --report r --state new.db", 1)
        .says("at least one of the unknown lines failed");
    let (first, again) = (desk.letters("first"), desk.letters("r"));
    assert!(first.chars().zip(again.chars()).all(|(first, again)| again == first || again == 'U'));
    assert!(again.starts_with(&"CM".repeat(2000)) && server.number("n") == 19_999);
    let key = &cursors(&server)[0];
    assert!(server.query::<usize>(&format!("HSTRLEN {key} notes")) < 66 << 10);
}

#[test]
fn a_once_job_that_loses_both_its_log_and_its_cursor_asks_before_it_resends() {
    let (server, desk) = direct();
    desk.write("f", pushes(5000));
    let running = desk.spawn("run f --job j --once --rate 1000");
    wait_until("it is under way", || length(&server) > 500);
    drop(running);
    wait_until("the server has seen it go", || server.info("connected_clients") == "1");
    for name in ["state.db-wal", "state.db-shm"] {
        fs::remove_file(desk.path(name)).unwrap();
    }
    server.run(&format!("DEL {}", server.query::<Vec<String>>("KEYS verdis:*").join(" ")));
    let before = length(&server);
    for _ in 0..2 {
        desk.run("run f --job j --once", 3).says("--unknown skip");
        assert_eq!(length(&server), before);
    }
    desk.run("run f --job j --once --unknown skip", 0);
    assert!(list(&server).is_sorted_by(|one, next| one < next) && length(&server) > 3500);
}

#[test]
fn a_once_job_that_loses_its_log_and_one_nodes_cursors_repeats_no_line() {
    // The first key's node also holds the job's record.
    let keys = ["b", "c", "a"];
    for evicted in [0, 2] {
        let cluster = Cluster::start();
        let desk = Desk::new(cluster.url());
        desk.write("f", lines(6000, |index| format!("RPUSH {} {index}", keys[index % 3])));
        let lists = || keys.map(|key| cluster.query::<Vec<usize>>(&format!("LRANGE {key} 0 -1")));
        let running = desk.spawn("run f --job j --once --rate 1000");
        wait_until("it is under way", || lists().iter().all(|list| list.len() > 100));
        drop(running);
        let has_left = |node: &Server| node.info("connected_clients") == "1";
        wait_until("the nodes have seen it go", || cluster.nodes.iter().all(has_left));
        for name in ["state.db-wal", "state.db-shm"] {
            fs::remove_file(desk.path(name)).unwrap();
        }
        evict_cursors(&cluster.nodes[cluster.first_owner(keys[evicted])]);
        let before = lists();
        desk.run("run f --job j --once", 3).says("--unknown skip");
        assert_eq!(lists(), before);
        desk.run("run f --job j --once --unknown skip", 0);
        for (place, list) in lists().into_iter().enumerate() {
            assert!(list.is_sorted_by(|one, next| one < next));
            assert!(place == evicted || list.len() == 2000);
        }
    }
}

#[test]
fn a_lost_or_damaged_log_repeats_no_line() {
    for (flags, is_lost) in [(AT_MOST_ONCE, false), (AT_MOST_ONCE, true), ("", false), ("", true)] {
        let (server, desk) = direct();
        deny_scripts(&server);
        desk.write("f", pushes(5000));
        let command = format!("run f --job j {flags}");
        let running = desk.spawn(&format!("{command} --rate 2000"));
        wait_until("it is under way", || length(&server) > 1000);
        drop(running);
        let mut log = fs::read(desk.path("state.db-wal")).unwrap();
        let middle = log.len() / 2;
        log[middle] ^= 1;
        desk.write("state.db-wal", if is_lost { &[][..] } else { &log });
        fs::remove_file(desk.path("state.db-shm")).unwrap();
        if flags == AT_MOST_ONCE {
            // The mended journal can be lost as well.
            let damaged =
                ["state.db", "state.db-wal"].map(|name| (name, fs::read(desk.path(name)).unwrap()));
            for _ in 0..2 {
                damaged.iter().for_each(|(name, bytes)| desk.write(name, bytes));
                desk.run(&command, 3).says("the state file is damaged");
            }
            desk.run(&format!("{command} --unknown skip"), 0);
            assert!(list(&server).is_sorted_by(|one, next| one < next) && length(&server) > 4500);
        } else {
            desk.run(&command, 0);
            assert!(list(&server).into_iter().eq(0..5000));
        }
    }
}

#[test]
fn a_state_file_that_cannot_grow_stops_the_job_and_it_resumes() {
    let (server, desk) = direct();
    desk.write("f", pushes(5000));
    let ended = desk.run_limited("-f 400", "run f --job j --once --window 40").says("size limit");
    assert!(matches!(ended.code, Some(3 | 4)) && (1..5000).contains(&length(&server)));
    desk.run("run f --job j --once", 0);
    assert!(list(&server).into_iter().eq(0..5000));
}
