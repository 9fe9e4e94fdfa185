//! Lines of a job's file that no script can run.

use testkit::Cluster;
use verdis::drill::Fault;

use crate::support::{Desk, Rig, direct};

fn long_push() -> String {
    "RPUSH long".to_owned() + &" x".repeat(10_000)
}

#[test]
fn they_run_in_their_place_and_once() {
    for (flush, database) in [("FLUSHDB", 0), ("FLUSHALL", 3), ("FLUSHDB ASYNC", 3)] {
        let (server, desk) = direct();
        let function = if server.is_at_least(7, 0) {
            r##"FUNCTION LOAD "#!lua name=l\nredis.register_function('f', function() return redis.call('INCR','n') end)""##.to_owned() + "\nFCALL f 0"
        } else {
            "INCR n".to_owned()
        };
        let long = long_push();
        desk.write(
            "f",
            format!("SELECT {database}\nINCR old\nGET\n{flush}\nINCR n\nACL SETUSER app on\n{function}\n{long}\nRPUSH long end"),
        );
        for state in ["state.db", "state.db", "lost.db"] {
            desk.run(&format!("run f --job j --once --state {state} --summary s"), 1)
                .says("at most once");
            assert_eq!(desk.counts("s", ["failed", "unknown", "not_run"]), [1, 0, 0]);
        }
        server.run(&format!("SELECT {database}"));
        assert_eq!((server.number("old"), server.number("n")), (0, 2));
        assert_eq!(server.query::<Vec<String>>("LRANGE long 9999 -1"), ["x", "end"]);
        assert_eq!(server.query::<Vec<String>>("ACL USERS"), ["app", "default"]);
    }
}

#[test]
fn one_whose_reply_is_lost_is_unknown_on_every_machine_and_is_not_sent_again() {
    for (line, name) in [("FLUSHDB".to_owned(), "flushdb"), (long_push(), "rpush")] {
        let rig = Rig::start();
        let Rig { desk, server, .. } = &rig;
        desk.write("f", format!("INCR before\n{line}\nINCR after"));
        rig.drill.inject(Fault::lose_reply(&name.to_uppercase()));
        for state in ["state.db", "state.db", "lost.db"] {
            desk.run(&format!("run f --job j --once --state {state} --report r"), 3);
            assert_eq!(desk.unknown_lines("r"), [2]);
            rig.settle(1);
        }
        assert_eq!(server.number("after"), 0);
        desk.run("run f --job j --once --unknown skip", 0);
        assert_eq!((server.calls(name), server.calls("incr"), server.number("after")), (1, 2, 1));
    }
}

#[test]
fn processes_that_race_send_it_once_between_them() {
    let (server, desk) = direct();
    desk.write("f", format!("INCR n\n{}\n", long_push()).repeat(20));
    let line = |state| format!("run f --job j --once --state {state}.db");
    for racer in ["a", "b"].map(|state| desk.spawn(&line(state))) {
        assert!(matches!(racer.wait(), Some(0 | 3 | 4)));
    }
    desk.run(&line("c"), 0);
    assert_eq!((server.number("n"), server.query("LLEN long")), (20, 200_000));
}

#[test]
fn one_that_failed_is_not_retried_and_the_way_on_is_named() {
    let (server, desk) = direct();
    server.run("SET long text");
    desk.write("f", long_push());
    desk.run("run f --job j --once", 1);
    server.run("DEL long");
    desk.run("run f --job j --once --retry-failed", 1).says("f:1: not retried");
    assert_eq!(server.query::<i64>("LLEN long"), 0);
}

#[test]
fn a_long_command_runs_once_on_a_cluster() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    desk.write("f", format!("INCR n\nRPUSH long first\n{}\nRPUSH long end", long_push()));
    for state in ["state.db", "lost.db"] {
        desk.run(&format!("run f --job j --once --state {state}"), 0);
    }
    assert_eq!(cluster.query::<Vec<String>>("LRANGE long 10000 -1"), ["x", "end"]);
}

#[test]
fn what_a_script_cannot_do_still_works_in_a_job() {
    let (server, desk) = direct();
    let digest = "e0e1f9fabfc9d4800c877a703b823ac0578ff8db";
    let rest = "PUBLISH c m\nKEYS q\nCONFIG GET port\nINFO cpu\nCLIENT ID\nSAVE\nSWAPDB 5 6";
    let script = format!("SCRIPT LOAD 'return 1'\nEVALSHA {digest} 0");
    desk.write("f", format!("FLUSHDB\nRPUSH q 1 2\nBLPOP q 1\nWAIT 0 0\n{script}\n{rest}"));
    for state in ["a.db", "b.db"] {
        let mut command =
            desk.command(&format!("run - --job j --rate 100 --report r --state {state}"));
        let ended = command.stdin(std::fs::File::open(desk.path("f")).unwrap()).output().unwrap();
        assert_eq!((ended.status.code(), desk.letters("r")), (Some(0), "C".repeat(13)));
        assert_eq!(server.query::<Vec<i64>>("LRANGE q 0 -1"), [2]);
    }
}
