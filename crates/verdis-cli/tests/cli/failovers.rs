//! A master is killed while its replica lags. Nothing is lost, or else the loss is reported.

use testkit::{Hosted, wait_until};

use crate::support::{Desk, Running, lines};

const COUNT: usize = 600;
const RUN: &str = "run f.csv --command 'RPUSH list {{n}}' --report r";
const PUSH: &str = "--command 'RPUSH list {{n}}'";

struct Scene {
    hosted: Hosted,
    desk: Desk,
}

impl Scene {
    fn new() -> Self {
        let hosted = Hosted::start();
        let desk = Desk::new(hosted.endpoint.url());
        desk.write("f.csv", format!("n\n{}", lines(COUNT, |n| (n + 1).to_string())));
        hosted.old.add_entries("s", 1..=COUNT as u64);
        for server in [&hosted.old, &hosted.new] {
            server.run("ACL SETUSER plain on >pw ~* +@all -@scripting");
            server.run("ACL SETUSER hasty on >pw ~* +@all -wait");
        }
        Self { hosted, desk }
    }

    /// Starts `line`, and stops it at a moment when the master has writes that the replica will never get.
    fn get_ahead(&self, line: &str) -> Running {
        let Hosted { old, new, .. } = &self.hosted;
        let mut running = self.desk.spawn(&format!("{line} --rate 400"));
        wait_until("the replica has some", || {
            assert!(!running.has_ended(), "{}", self.desk.read("stderr"));
            !self.held().is_empty()
        });
        running.signal("STOP");
        new.run("CONFIG SET masterauth wrong");
        old.run("CLIENT KILL TYPE replica");
        let writes = || old.calls("rpush") + old.calls("xadd");
        let (before, waits) = (writes(), old.calls("wait"));
        running.signal("CONT");
        wait_until("it has gone on, or keeps waiting", || {
            writes() > before + 60 || old.calls("wait") > waits + 1
        });
        running.signal("STOP");
        running
    }

    fn fail_over(&mut self, line: &str) -> Option<i32> {
        let running = self.get_ahead(line);
        self.hosted.old.kill();
        self.promote();
        running.signal("CONT");
        running.wait()
    }

    fn promote(&self) {
        self.hosted.new.run("REPLICAOF NO ONE");
        self.hosted.endpoint.move_to(&self.hosted.new);
    }

    fn held(&self) -> Vec<u64> {
        let mut held: Vec<u64> = self.hosted.new.query("LRANGE list 0 -1");
        held.extend(self.hosted.new.entry_numbers("copy"));
        held
    }

    #[track_caller]
    fn assert_complete(&self) {
        let mut held = self.held();
        held.sort_unstable();
        assert!(held.into_iter().eq(1..=COUNT as u64), "{}", self.desk.read("stderr"));
    }

    /// Returns how many lines the report has as unknown.
    #[track_caller]
    fn assert_true_report(&self) -> usize {
        let (held, letters) = (self.held(), self.desk.letters("r"));
        assert_eq!(letters.len(), COUNT);
        for (number, letter) in (1..).zip(letters.chars()).filter(|line| line.1 != 'U') {
            let said = self.desk.read("stderr");
            assert_eq!(held.contains(&number), letter == 'C', "{number} in {letters}\n{said}");
        }
        let unknown = letters.matches('U').count();
        assert!(self.desk.read("stderr").contains(&format!(" {unknown} unknown,")));
        unknown
    }

    /// On a slow machine, the replica can be away for long enough that Verdis goes on without it.
    fn has_fallen_back(&self) -> bool {
        self.desk.read("stderr").contains("without a replica")
    }
}

#[test]
fn by_default_a_run_loses_nothing() {
    for flags in ["", "--id {{n}}", "--job j"] {
        let mut scene = Scene::new();
        let code = scene.fail_over(&format!("{RUN} {flags}"));
        scene.assert_true_report();
        if !scene.has_fallen_back() {
            let said = scene.desk.read("stderr");
            assert!(!said.contains("were not known to have them"), "{said}");
            if !flags.is_empty() {
                assert_eq!(code, Some(0), "{said}");
                scene.assert_complete();
            }
        }
    }
}

#[test]
fn by_default_the_redis_sinks_lose_nothing() {
    let source = testkit::Server::start();
    source.add_entries("s", 1..=COUNT as u64);
    for line in ["replay s --to-stream copy", "consume s --group g --drain --to-stream copy"] {
        let mut scene = Scene::new();
        let servers = format!("-u {} --to-url {}", source.url(), scene.hosted.endpoint.url());
        let code = scene.fail_over(&format!("{line} {servers}"));
        if !scene.has_fallen_back() {
            let said = scene.desk.read("stderr");
            assert!(code == Some(0) && !said.contains("checkpoint is at"), "{said}");
            scene.assert_complete();
        }
    }
}

#[test]
fn without_waiting_lost_lines_are_unknown_in_the_report() {
    let at_most_once = "--job j --allow-at-most-once --user plain -a pw --wait-replicas 0";
    for flags in ["--wait-replicas 0", "--user hasty -a pw", at_most_once] {
        let mut scene = Scene::new();
        assert_eq!(scene.fail_over(&format!("{RUN} {flags}")), Some(3), "{flags}");
        assert!(scene.assert_true_report() > 0);
    }
}

#[test]
fn without_waiting_receipts_and_cursors_name_the_lost_lines() {
    for (flags, again) in [("--id {{n}}", ""), ("--job j", "--unknown resend")] {
        let (mut scene, line) = (Scene::new(), format!("{RUN} --wait-replicas 0 {flags}"));
        assert_eq!(scene.fail_over(&line), Some(3));
        assert!(scene.assert_true_report() > 0);
        scene.desk.run(&format!("{line} {again}"), 0);
        scene.assert_complete();
    }
}

#[test]
fn a_run_that_ends_before_the_failover_vouches_for_no_unreplicated_line() {
    for flags in ["", "--id {{n}}", "--job j"] {
        let mut scene = Scene::new();
        let running = scene.get_ahead(&format!("{RUN} --wait-replicas 0 --retry-for 0 {flags}"));
        scene.hosted.old.kill();
        running.signal("CONT");
        assert_eq!(running.wait(), Some(3), "{}", scene.desk.read("stderr"));
        scene.assert_true_report();
    }
}

#[test]
fn a_job_resumed_after_its_proof_has_expired_still_doubts_its_unreplicated_lines() {
    for flags in ["", "--id {{n}}"] {
        let mut scene = Scene::new();
        let line =
            format!("{RUN} --job j --wait-replicas 0 --retry-for 0 --receipt-ttl 2s {flags}");
        let running = scene.get_ahead(&line);
        // The job is left with no line in flight, which would make it ask the user anyway.
        scene.hosted.old.run("ACL SETUSER default -@scripting");
        scene.hosted.old.run("ACL SETUSER default -info");
        running.signal("CONT");
        assert_eq!(running.wait(), Some(3), "{}", scene.desk.read("stderr"));
        scene.hosted.old.kill();
        scene.desk.run(&line, 3);
        scene.promote();
        let keyspace = || scene.hosted.new.query::<String>("INFO keyspace");
        wait_until("the cursors and receipts have expired", || keyspace().contains("expires=0"));
        scene.desk.run(&line, 3).says("may have lost");
        scene.assert_true_report();
    }
}

#[test]
fn lines_that_the_replica_has_had_for_a_while_stay_confirmed() {
    let mut scene = Scene::new();
    let running = scene.desk.spawn(&format!("{RUN} --wait-replicas 0 --rate 20"));
    // One look a second notes an offset, and a later one finds that the replica has reported it.
    wait_until("it has looked often enough", || scene.held().len() > 120);
    running.signal("STOP");
    scene.hosted.old.kill();
    scene.promote();
    running.signal("INT");
    running.signal("CONT");
    assert_eq!(running.wait(), Some(3));
    scene.assert_true_report();
    assert!(scene.desk.letters("r").starts_with('C'));
}

#[test]
fn without_waiting_a_replay_delivers_the_lost_entries_again() {
    for sink in ["--to-stream copy --job j", PUSH] {
        let mut scene = Scene::new();
        let code = scene.fail_over(&format!("replay s {sink} --wait-replicas 0 --summary s"));
        let said = scene.desk.read("stderr");
        assert!(code == Some(0) && said.contains("checkpoint is at"), "{said}");
        assert_eq!(scene.desk.counts("s", ["delivered"]), [COUNT as u64]);
        scene.assert_complete();
    }
}
