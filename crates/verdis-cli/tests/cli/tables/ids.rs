//! `--id` with `--once`: each row applies once, across files, jobs and machines.

use testkit::{Cluster, Server, wait_until};
use verdis::drill::Fault;

use super::{CREDIT, credits};
use crate::support::{Desk, Rig, Running, direct};

#[track_caller]
fn assert_once(server: &Server, rows: usize) {
    let keys: String = (0..rows).map(|n| format!(" u{n}")).collect();
    let counts: Vec<Option<i64>> = server.query(&format!("MGET{keys}"));
    assert_eq!(counts.iter().position(|count| *count != Some(1)), None);
}

#[test]
fn an_id_applies_once_across_files_with_or_without_a_job() {
    for (first, second) in [("", ""), ("--job a", ""), ("", "--job b"), ("--job a", "--job b")] {
        let (server, desk) = direct();
        desk.write("may.csv", credits(0..2000));
        desk.write("june.csv", credits(1500..3000));
        desk.run(&format!("run may.csv {CREDIT} --once {first}"), 0);
        desk.run(&format!("run june.csv {CREDIT} --once {second} --summary s --state other.db"), 0)
            .says("500 commands had been applied before, and changed nothing now; 1000 new")
            .says("remembered until");
        assert_eq!(desk.counts("s", ["confirmed", "new", "duplicates"]), [1500, 1000, 500]);
        desk.write("other.csv", "ref,user,amount\nr7,u7,5\n");
        for flags in ["", "--retry-failed"] {
            desk.run(&format!("run other.csv {CREDIT} --once {flags}"), 1).says("a new id");
        }
        assert_once(&server, 3000);
    }
}

#[test]
fn ids_that_are_only_labels_get_a_warning() {
    let (server, desk) = direct();
    desk.write("f", r#"{"op": "id", "command": ["INCR", "u0"]}"#);
    desk.run("run f --job j --once", 0).says("only labels").says("use --once without --job");
    assert_eq!(server.number("u0"), 1);
}

#[test]
fn a_row_that_is_repeated_exactly_applies_once() {
    let (server, desk) = direct();
    desk.write("f.csv", credits(0..3) + "r1,u1,1\n");
    desk.run(&format!("run f.csv {CREDIT} --once"), 0).says("f.csv:5: this row repeats line 3");
    assert_once(&server, 3);
}

#[test]
fn a_rerun_extends_the_receipts_and_never_shortens_them() {
    for job in ["", "--job j"] {
        let (server, desk) = direct();
        desk.write("f.csv", credits(0..300));
        let mut remembered = Vec::new();
        for (asked, hours) in [(1, 1), (100, 100), (2, 100)] {
            desk.run(
                &format!("run f.csv {CREDIT} --once {job} --receipt-ttl {asked}h --summary s"),
                0,
            );
            for id in ["r0", "r299"] {
                let left: i64 = server.query(&format!("TTL verdis:receipt:{id}"));
                assert_eq!((left + 1800) / 3600, hours);
            }
            remembered.push(desk.json("s")["remembered_until"].as_str().unwrap().to_owned());
        }
        assert!(remembered[1..].iter().all(|later| later[..10] > remembered[0][..10]));
        assert_once(&server, 300);
    }
}

#[test]
fn rows_apply_once_through_cuts_kills_races_and_lost_state() {
    let rig = Rig::start();
    let Rig { desk, server, drill, .. } = &rig;
    desk.write("f.csv", credits(0..20_000));
    let line = format!("run f.csv {CREDIT} --once --window 400");
    for (round, state) in (1..).zip(["a", "a", "b", "a", "c"]) {
        drill.inject(Fault::lose_reply("INCRBY").after(50));
        let _running = desk.spawn(&format!("{line} --job j --state {state}.db --rate 10000"));
        wait_until("it has come far enough", || {
            drill.fired() == round && server.calls("incrby") > round * 2500
        });
    }
    let racers = ["--job j --state a.db --summary s", ""]
        .map(|flags| desk.spawn(&format!("{line} {flags}")));
    assert_eq!(racers.map(Running::wait), [Some(0); 2], "{}", desk.read("stderr"));
    rig.settle(5);
    assert_eq!(desk.json("s")["confirmed"], 20_000);
    assert_once(server, 20_000);
}

#[test]
fn a_job_finds_the_rows_that_the_server_has_lost() {
    let (mut server, desk) = direct();
    desk.write("first.csv", credits(0..4));
    desk.write("f.csv", credits(0..10));
    desk.run(&format!("run first.csv {CREDIT} --once"), 0);
    server.run("SAVE");
    let line = format!("run f.csv {CREDIT} --once --job j");
    desk.run(&line, 0);
    server.restart();
    desk.run(&format!("{line} --report r"), 3);
    assert_eq!(desk.unknown_lines("r"), Vec::from_iter(6..=11));
    assert_eq!(server.number("u4"), 0);
    desk.run(&format!("{line} --unknown resend"), 0);
    assert_once(&server, 10);
}

#[test]
fn a_row_in_doubt_is_not_resent_once_its_receipt_may_have_expired() {
    let rig = Rig::start();
    let Rig { desk, server, .. } = &rig;
    desk.write("f.csv", credits(0..2));
    let line =
        format!("run f.csv {CREDIT} --once --job j --window 1 --retry-for 0 --receipt-ttl 1s");
    rig.drill.inject(Fault::lose_reply("INCRBY"));
    desk.run(&line, 3);
    rig.settle(1);
    wait_until("the receipt expires", || {
        server.query::<Vec<String>>("KEYS verdis:receipt*").is_empty()
    });
    desk.run("receipt r0 --void", 0);
    for _ in 0..2 {
        desk.run(&format!("{line} --report r"), 3).says("may have expired");
        assert_eq!(desk.unknown_lines("r"), [2]);
    }
    desk.run(&format!("{line} --unknown skip"), 0);
    assert_once(server, 2);
}

#[test]
fn a_row_in_doubt_that_was_voided_in_time_has_not_run() {
    let rig = Rig::start();
    let Rig { desk, server, .. } = &rig;
    desk.write("f.csv", credits(0..2));
    let line = format!("run f.csv {CREDIT} --once --job j --window 1 --retry-for 0 --report r");
    rig.drill.inject(Fault::cut_before("INCRBY"));
    desk.run(&line, 3);
    rig.settle(1);
    desk.run("receipt r0 --void", 0);
    desk.run(&line, 1);
    assert_eq!((desk.letters("r").as_str(), server.number("u0")), ("NC", 0));
}

#[test]
fn a_row_in_doubt_that_fails_without_a_receipt_is_settled() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    desk.write("f.csv", "ref,from,to\nr1,a,b\n");
    assert_eq!(cluster.query::<i64>("INCR a"), 1);
    let line = "run f.csv --command 'RENAME {{from}} {{to}}' --id '{{ref}}' --once --job j";
    desk.run(line, 1);
    let state = rusqlite::Connection::open(desk.path("state.db")).unwrap();
    let in_flight = r#"{"batch": "", "runs": [[1, {"verdict": "unknown", "attempts": 1}]]}"#;
    assert_eq!(state.execute("UPDATE chunks SET rows = ?", [in_flight]), Ok(1));
    desk.run(&format!("{line} --report r"), 1);
    assert_eq!(desk.rows("r")[0]["verdict"], "failed");
    assert_eq!(cluster.query::<i64>("GET a"), 1);
}

#[test]
fn a_retry_finds_one_failed_id_among_many_that_were_never_sent() {
    for (job, code) in [("", 1), ("--job j", 4)] {
        let (server, desk) = direct();
        desk.write("one.csv", credits(1500..1501));
        desk.run(&format!("run one.csv {} --once", CREDIT.replace("INCRBY", "INCRBYY")), 1);
        desk.write("all.csv", credits(0..5000));
        desk.run(&format!("run all.csv {CREDIT} --once {job} --retry-failed --summary s"), code);
        assert_eq!(desk.counts("s", ["confirmed", "not_run"]), [1, 4999]);
        assert_eq!((server.number("u1500"), server.calls("incrby")), (1, 1));
    }
}

#[test]
fn a_retry_runs_only_the_ids_that_failed() {
    for job in ["", "--job j"] {
        let (server, desk) = direct();
        server.run("SADD u1 wrong-type");
        server.run("SADD typo wrong-type");
        desk.write("f.csv", credits(0..4).replace("u2,1", "typo,1"));
        let line = format!("run f.csv {CREDIT} --once {job} --report r");
        desk.run(&line, 1).says("--retry-failed");
        server.run("DEL u1");
        desk.run(&line, 1);
        assert_eq!((desk.letters("r").as_str(), server.number("u1")), ("CFFC", 0));
        desk.run(&format!("{line} --retry-failed"), 1);
        assert_eq!(desk.letters("r"), "CCFC");
        desk.write("f.csv", credits(0..4));
        for flags in ["--retry-failed", "--retry-failed", "", "--retry-failed --state lost.db"] {
            desk.run(&format!("{line} {flags}"), 0);
        }
        assert_once(&server, 4);

        // It applied, and its receipt has expired since.
        server.run("DEL verdis:receipt:r0");
        desk.write("more.csv", credits(0..5));
        desk.run(&format!("run more.csv {CREDIT} --once --retry-failed --report r"), 1)
            .says("no receipt");
        assert_eq!((desk.letters("r").as_str(), server.number("u4")), ("NCCCN", 0));
        assert_once(&server, 4);
    }
}
