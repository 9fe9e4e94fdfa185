//! `--retry-failed` in a job.

use testkit::{Cluster, wait_until};
use verdis::drill::Fault;

use super::{AT_MOST_ONCE, deny_scripts};
use crate::support::{Desk, Rig, direct, lines};

#[test]
fn only_lines_that_failed_without_effect_run_again() {
    for flags in ["--job j", &format!("--job j {AT_MOST_ONCE}")] {
        let (server, desk) = direct();
        deny_scripts(&server);
        // The file's own script runs, and those on Verdis's keys do not.
        server.run("ACL SETUSER plain +@scripting resetkeys ~[^v]*");
        server.run("SADD wrong x");
        let script = r#"EVAL "redis.call('INCR','script') error()" 0"#;
        let blocks = "MULTI\nINCR half\nINCR wrong\nEXEC\nMULTI\nINCR block\nINCRBY block\nEXEC";
        let file =
            format!("INCR good\nINCR wrong\nINCRBY typo x\nSETNX good 5\n{script}\n{blocks}");
        let line = format!("run f {flags} --report r");
        desk.write("f", &file);
        desk.run(&line, 1);
        server.run("DEL wrong");
        desk.run(&line, 1);
        assert_eq!(server.number("wrong"), 0);

        let corrected = file.replace("typo x", "typo 1").replace("INCRBY block", "INCR block");
        desk.write("f", corrected.replace("INCR good", "INCR other"));
        desk.run(&format!("{line} --retry-failed"), 2).says("in more than the lines that failed");
        desk.write("f", corrected);
        desk.run(&line, 2).says("add --retry-failed");
        for flags in ["--retry-failed", "--retry-failed", ""] {
            desk.run(&format!("{line} {flags}"), 1);
            assert_eq!(desk.letters("r"), "CCCMFCCFCCCCC");
            let keys = ["good", "wrong", "typo", "script", "half", "block", "other"];
            assert_eq!(keys.map(|key| server.number(key)), [1, 1, 1, 1, 1, 2, 0]);
        }
    }
}

#[test]
fn a_job_that_nothing_knows_of_retries_nothing() {
    let (server, desk) = direct();
    desk.write("f", "INCR n\nINCRBY m x");
    desk.run("run f --job j", 1);
    desk.write("f", "INCR n\nINCRBY m 1");
    desk.run("run f --job j --retry-failed --state lost.db", 2).says("the job's state file");
    desk.run("run f --job k --retry-failed", 2).says("nothing shows");
    assert_eq!((server.number("n"), server.number("m")), (1, 0));
}

#[test]
fn a_retry_applies_once_between_machines() {
    let (server, desk) = direct();
    server.run("SADD m x");
    desk.write("f", "INCR n\nINCR m\nINCR n");
    desk.run("run f --job j --once --state a.db", 1);
    desk.run("run f --job j --once --state b.db", 1);
    server.run("DEL m");
    for flags in
        ["c.db --retry-failed", "a.db --retry-failed", "b.db", "d.db", "e.db --retry-failed"]
    {
        desk.run(&format!("run f --job j --once --state {flags}"), 0);
        assert_eq!((server.number("n"), server.number("m")), (2, 1));
    }
    desk.run("jobs j --forget --state a.db", 0);
    assert_eq!(server.query::<Vec<String>>("KEYS verdis:sequence:*"), [""; 0]);
}

#[test]
fn a_retry_applies_once_through_cuts_kills_and_lost_state() {
    let table = "--command 'INCRBY {{key}} 1'";
    for ids in ["", "--id '{{n}}'"] {
        let rig = Rig::start();
        let Rig { desk, server, drill, .. } = &rig;
        server.run("SADD typo wrong-type");
        let write = |has_typos: bool| {
            let row =
                |n| if has_typos && n % 2 == 1 { format!("{n},typo") } else { format!("{n},k{n}") };
            desk.write("f.csv", "n,key\n".to_owned() + &lines(2400, row));
        };
        let line = format!("run f.csv {table} {ids} --job j --once --window 200");
        write(true);
        desk.run(&format!("{line} --state a.db"), 1);
        write(false);
        for (round, state) in (1..).zip(["a", "a", "b", "a"]) {
            drill.inject(Fault::lose_reply("INCRBY").after(20));
            let _running =
                desk.spawn(&format!("{line} --retry-failed --state {state}.db --rate 200"));
            wait_until("it has come far enough", || {
                drill.fired() == round && server.number(&format!("k{}", round * 200 + 1)) > 0
            });
        }
        for state in ["b", "a", "c"] {
            desk.run(&format!("{line} --retry-failed --state {state}.db --summary s"), 0);
            assert_eq!(desk.json("s")["confirmed"], 2400);
        }
        rig.settle(4);
        let keys: String = (0..2400).map(|n| format!(" k{n}")).collect();
        assert!(server.query::<Vec<i64>>(&format!("MGET{keys}")) == [1; 2400]);
    }
}

#[test]
fn a_line_can_be_corrected_to_a_key_in_another_slot() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    assert_eq!(cluster.query::<i64>("SADD wrong x"), 1);
    desk.write("f", "INCR a\nINCR wrong\nINCR b\nINCR a");
    desk.run("run f --job j --once", 1);
    desk.write("f", "INCR a\nINCR b\nINCR b\nINCR a");
    for flags in ["--retry-failed", "--retry-failed --state lost.db"] {
        desk.run(&format!("run f --job j --once {flags}"), 0);
        assert_eq!(["GET a", "GET b"].map(|line| cluster.query::<i64>(line)), [2, 2]);
    }
}
