//! Jobs and replays through resharding and failover.

use std::collections::HashSet;

use testkit::{Cluster, Sentinels, Server, wait_until};

use crate::support::{Desk, Running, lines};

const LISTS: usize = 20;

/// Line `n` pushes `n` on one of the lists, so the server shows what ran, how often and in what order.
fn pushes(count: usize) -> String {
    lines(count, |n| format!("RPUSH list:{} {n}", n % LISTS))
}

fn list_on(cluster: &Cluster, node: usize) -> String {
    (0..LISTS).map(|n| format!("list:{n}")).find(|key| cluster.first_owner(key) == node).unwrap()
}

/// Every line that the server holds. None may be there twice or out of order.
fn held(read: impl Fn(&str) -> Vec<usize>) -> HashSet<usize> {
    let lists: Vec<_> = (0..LISTS).map(|n| read(&format!("LRANGE list:{n} 0 -1"))).collect();
    assert!(lists.iter().all(|list| list.is_sorted_by(|a, b| a < b)), "doubled or reordered");
    lists.into_iter().flatten().collect()
}

/// Judges the report `r`. Only a line that was not durable may be confirmed and yet be gone.
fn judge(desk: &Desk, held: &HashSet<usize>, count: usize) {
    let rows = desk.rows("r");
    assert_eq!(rows.len(), count);
    for (n, row) in rows.iter().enumerate() {
        match row["verdict"].as_str().unwrap() {
            "confirmed" => assert!(held.contains(&n) || row["durable"] != true, "lost: {row}"),
            "failed" | "not_run" => assert!(!held.contains(&n), "it ran: {row}"),
            other => assert_eq!(other, "unknown"),
        }
    }
}

pub(crate) fn sentinel_flags(setup: &Sentinels) -> String {
    let flag = |sentinel: &Server| format!("--sentinel 127.0.0.1:{} ", sentinel.port());
    setup.sentinels.iter().map(flag).collect::<String>() + "--master main"
}

#[test]
fn a_file_lands_once_during_live_resharding() {
    let cluster = Cluster::start();
    let desk = Desk::new(cluster.url());
    let line = |n: usize| match n % 5 {
        0 => format!("INCR {{list:{}}}:{n}", n / 5 % LISTS),
        _ => format!("RPUSH list:{} {n}", n / 5 % LISTS),
    };
    desk.write("f", lines(100_000, line));
    let mut running = desk.spawn("run f --job j --once --rate 15000 --report r");
    let mut owners: Vec<_> =
        (0..LISTS).map(|n| cluster.first_owner(&format!("list:{n}"))).collect();
    wait_until("it has begun", || cluster.query::<usize>("LLEN list:0") > 0);
    let mut moves = 0;
    while !running.has_ended() {
        let (list, from) = (moves % LISTS, owners[moves % LISTS]);
        owners[list] = (from + 1) % 3;
        cluster.migrate(cluster.slot(&format!("list:{list}")), from, owners[list]);
        moves += 1;
    }
    assert_eq!(running.wait(), Some(0), "{}", desk.read("stderr"));
    assert!(moves > 0 && desk.letters("r") == "C".repeat(100_000));
    assert_eq!(held(|line| cluster.query(line)).len(), 80_000);
    for list in 0..LISTS {
        let keys = (list * 5..100_000).step_by(LISTS * 5).map(|n| format!(" {{list:{list}}}:{n}"));
        let counters: Vec<i64> = cluster.query(&format!("MGET{}", keys.collect::<String>()));
        assert_eq!(counters, [1; 1000]);
    }
}

const JOB_LINES: usize = 12_000;

/// Kills a master of a Cluster during a job, and judges its report. Returns the exit code, how many lines
/// the Cluster holds, and what the job said.
fn kill_a_cluster_master(flags: &str) -> (Option<i32>, usize, String) {
    let mut cluster = Cluster::with(true, &["user plain on >pw ~* +@all -@scripting"]);
    let desk = Desk::new(cluster.url());
    desk.write("f", pushes(JOB_LINES));
    let running = desk.spawn(&format!("run f --job j --rate 4000 --report r {flags}"));
    let length = format!("LLEN {}", list_on(&cluster, 1));
    wait_until("it is under way", || cluster.query::<usize>(&length) > 220);
    cluster.nodes[1].kill();
    let code = running.wait();
    let held = held(|line| cluster.query(line));
    judge(&desk, &held, JOB_LINES);
    (code, held.len(), desk.read("stderr"))
}

#[test]
fn killing_a_cluster_master_leaves_no_wrong_verdict() {
    let (code, held, said) = kill_a_cluster_master("");
    assert!(code != Some(0) || held == JOB_LINES, "{said}");
}

#[test]
fn killing_a_cluster_master_loses_no_line_that_a_replica_confirmed() {
    let (code, held, said) = kill_a_cluster_master("--wait-replicas 1 --wait-timeout 200ms");
    // The new master has no replica, so the later writes fall short.
    assert_eq!((code, held), (Some(7), JOB_LINES), "{said}");
}

#[test]
fn killing_a_cluster_master_leaves_no_wrong_verdict_without_scripts() {
    kill_a_cluster_master("--allow-at-most-once --user plain -a pw");
}

#[test]
fn a_job_follows_a_sentinel_failover() {
    let mut setup = Sentinels::with(&[], &[]);
    let desk = Desk::new("redis://main".into());
    desk.write("f", pushes(12_000));
    let flags = "--once --rate 4000 --wait-replicas 1 --wait-timeout 200ms --report r";
    let running = desk.spawn(&format!("run f --job j {flags} {}", sentinel_flags(&setup)));
    wait_until("it is under way", || setup.master.query::<usize>("LLEN list:0") > 220);
    setup.master.kill();
    assert_eq!(running.wait(), Some(7), "{}", desk.read("stderr"));
    let held = held(|line| setup.replica.query(line));
    judge(&desk, &held, 12_000);
    assert_eq!(held.len(), 12_000);

    desk.run(&format!("update k --create {} -- echo new", sentinel_flags(&setup)), 0);
    assert_eq!(setup.replica.query::<String>("GET k"), "new");
}

#[test]
fn a_job_notices_that_the_new_master_lacks_confirmed_writes() {
    let mut setup = Sentinels::with(&[], &[]);
    let desk = Desk::new("redis://main".into());
    desk.write("f", pushes(12_000));
    let command = format!("run f --job j --once --window 100 {}", sentinel_flags(&setup));
    let running = desk.spawn(&format!("{command} --rate 1000 --wait-replicas 0"));
    let length = |server: &Server| server.query::<usize>("LLEN list:0");
    wait_until("the replica has some", || length(&setup.replica) > 0);
    // The replica cannot log in again, and so falls behind.
    setup.replica.run("CONFIG SET masterauth wrong");
    setup.master.run("CLIENT KILL TYPE replica");
    wait_until("the master is ahead", || length(&setup.master) > length(&setup.replica) + 30);
    drop(running);
    setup.master.kill();
    let names_replica = |sentinel: &Server| {
        let (_, port): (String, u16) = sentinel.query("SENTINEL GET-MASTER-ADDR-BY-NAME main");
        port == setup.replica.port()
    };
    wait_until("the replica has taken over", || setup.sentinels.iter().all(names_replica));
    let before = held(|line| setup.replica.query(line));
    desk.run(&command, 3).says("no longer holds");
    assert_eq!(held(|line| setup.replica.query(line)), before);
    desk.run(&format!("{command} --unknown resend"), 0);
    assert_eq!(held(|line| setup.replica.query(line)).len(), 12_000);
}

#[test]
fn lines_that_the_old_master_took_during_a_sentinel_switch_are_found_and_restored() {
    let setup = Sentinels::with(&[], &[]);
    let desk = Desk::new("redis://main".into());
    desk.write("f", pushes(20_000));
    let command = format!("run f --job j --once --report r {}", sentinel_flags(&setup));
    let running = desk.spawn(&format!("{command} --rate 2000 --wait-replicas 0"));
    wait_until("the replica has some", || setup.replica.query::<usize>("LLEN list:0") > 0);
    let switch = testkit::cmd("SENTINEL FAILOVER main");
    wait_until("the switch begins", || setup.sentinels[0].try_query::<()>(&switch).is_ok());
    let code = running.wait();
    let held_now = || held(|line| setup.replica.query(line));
    let before = held_now();
    let is_true = |(n, letter)| letter != 'C' || before.contains(&n);
    assert!(desk.letters("r").chars().enumerate().all(is_true), "{}", desk.read("stderr"));
    assert_eq!(code, Some(if before.len() == 20_000 { 0 } else { 3 }), "{}", desk.read("stderr"));
    desk.run(&format!("{command} --unknown resend"), 0);
    assert_eq!(held_now().len(), 20_000);
}

const BY_ID: &str = "--command 'RPUSH list:{{list}} {{n}}' --id '{{n}}' --once --job j";

/// The commands of [`pushes`], as a table.
fn table(count: usize) -> String {
    "n,list\n".to_owned() + &lines(count, |n| format!("{n},{}", n % LISTS))
}

#[test]
fn rows_with_ids_that_a_sentinel_switch_loses_are_found_and_restored() {
    let setup = Sentinels::with(&[], &[]);
    let desk = Desk::new("redis://main".into());
    desk.write("f", table(10_000));
    let command = format!("run f {BY_ID} {}", sentinel_flags(&setup));
    let running = desk.spawn(&format!("{command} --rate 1000 --wait-replicas 0"));
    wait_until("the replica has some", || setup.replica.query::<usize>("LLEN list:0") > 0);
    let switch = testkit::cmd("SENTINEL FAILOVER main");
    wait_until("the switch begins", || setup.sentinels[0].try_query::<()>(&switch).is_ok());
    let code = running.wait();
    let read = |n| setup.replica.query::<Vec<usize>>(&format!("LRANGE list:{n} 0 -1"));
    let count = (0..LISTS).flat_map(read).count();
    assert_eq!(code, Some(if count == 10_000 { 0 } else { 3 }), "{}", desk.read("stderr"));
    desk.run(&format!("{command} --unknown resend"), 0);
    let mut all = Vec::from_iter((0..LISTS).flat_map(read));
    all.sort_unstable();
    assert!(all.into_iter().eq(0..10_000));
}

#[test]
fn rows_that_a_failover_loses_are_found_without_a_job() {
    let mut setup = Sentinels::with(&[], &[]);
    let desk = Desk::new("redis://main".into());
    desk.write("f", table(1000));
    let command = format!("run f {} {}", BY_ID.replace("--job j", ""), sentinel_flags(&setup));
    let running = desk.spawn(&format!("{command} --rate 500 --wait-replicas 0"));
    wait_until("the replica has some", || setup.replica.query::<usize>("LLEN list:0") > 0);
    setup.replica.run("CONFIG SET masterauth wrong");
    setup.master.run("CLIENT KILL TYPE replica");
    let copied = setup.master.calls("rpush");
    wait_until("the master is ahead", || setup.master.calls("rpush") > copied + 50);
    setup.master.kill();
    assert_eq!(running.wait(), Some(3), "{}", desk.read("stderr"));
    desk.run(&command, 0);
    let read = |n| setup.replica.query::<Vec<usize>>(&format!("LRANGE list:{n} 0 -1"));
    let mut all = Vec::from_iter((0..LISTS).flat_map(read));
    all.sort_unstable();
    assert!(all.into_iter().eq(0..1000));
}

/// Finishes a job, kills a master whose replica lacks its writes, and runs the job again at once.
fn rerun_during_a_cluster_failover(file: String, flags: &str) {
    let mut cluster = Cluster::with_replicas();
    let desk = Desk::new(cluster.url());
    desk.write("f", file);
    cluster.nodes[4].run("CONFIG SET masterauth wrong");
    cluster.nodes[1].run("CLIENT KILL TYPE replica");
    desk.run(&format!("run f {flags} --wait-replicas 0"), 0);
    cluster.nodes[1].kill();
    desk.run(&format!("run f {flags}"), 3).says("no longer holds");
    desk.run(&format!("run f {flags} --unknown resend"), 0);
    assert_eq!(held(|line| cluster.query(line)).len(), 1000);
}

#[test]
fn rows_with_ids_that_a_cluster_master_takes_with_it_are_found_and_restored() {
    rerun_during_a_cluster_failover(table(1000), BY_ID);
}

#[test]
fn lines_that_a_cluster_master_takes_with_it_are_found_and_restored() {
    rerun_during_a_cluster_failover(pushes(1000), "--job j --once");
}

#[test]
fn a_cluster_master_that_dies_ahead_of_its_replica_is_found_at_the_end() {
    let mut cluster = Cluster::with_replicas();
    let desk = Desk::new(cluster.url());
    let (lost, busy) = (list_on(&cluster, 1), list_on(&cluster, 0));
    desk.write(
        "f",
        lines(10_000, |n| format!("RPUSH {} {n}", if n < 100 { &lost } else { &busy })),
    );
    cluster.nodes[4].run("CONFIG SET masterauth wrong");
    cluster.nodes[1].run("CLIENT KILL TYPE replica");
    let running = desk.spawn("run f --job j --once --rate 4000 --wait-replicas 0");
    wait_until("it is past them", || cluster.query::<usize>(&format!("LLEN {busy}")) > 1000);
    running.signal("STOP");
    cluster.nodes[1].kill();
    running.signal("CONT");
    assert_eq!(running.wait(), Some(3), "{}", desk.read("stderr"));
    desk.run("run f --job j --once", 3).says("f:1-100: unknown");
    desk.run("run f --job j --once --unknown resend", 0);
    assert_eq!(held(|line| cluster.query(line)).len(), 10_000);
}

#[test]
fn a_replay_follows_its_stream_through_migration_and_failover() {
    let mut cluster = Cluster::with_replicas();
    let desk = Desk::new(cluster.url());
    let (first, slot) = (cluster.first_owner("s"), cluster.slot("s"));
    let second = (first + 1) % 3;
    cluster.nodes[first].add_entries("s", 1..=20_000);
    let running = desk.spawn("replay s --job j --out f --rate 3000 --count 200");
    let delivered = || desk.read("f").lines().count();
    wait_until("it has begun", || delivered() > 0);
    cluster.migrate(slot, first, second);
    assert_eq!(cluster.nodes[second].query::<i64>("WAIT 1 30000"), 1);
    let moved = delivered();
    wait_until("it reads from the second master", || delivered() > moved + 600);
    cluster.nodes[second].kill();
    assert!(delivered() < 19_000);
    assert_eq!(running.wait(), Some(0), "{}", desk.read("stderr"));
    let ids = desk.rows("f").into_iter().map(|row| row["id"].as_str().unwrap().to_owned());
    assert!(ids.eq((1..=20_000).map(|n| format!("{n}-0"))));
}

#[test]
fn without_waiting_a_cluster_failover_leaves_a_true_report_and_a_finished_replay() {
    let (mut cluster, source) = (Cluster::with_replicas(), Server::start());
    let [run, replay] = [cluster.url(), source.url()].map(Desk::new);
    let lost = (cluster.first_owner("verdis") + 1) % 3;
    run.write("f", pushes(6000));
    source.add_entries("s", 1..=2000);
    let sink = format!("--command 'RPUSH l:{{{{event}}}} {{{{n}}}}' --to-url {}", cluster.url());
    let running = [
        run.spawn("run f --report r --rate 1500 --wait-replicas 0"),
        replay.spawn(&format!("replay s --job j {sink} --rate 500 --wait-replicas 0")),
    ];
    let keys = |node: usize| cluster.nodes[node].query::<Vec<String>>("KEYS l:*").len();
    wait_until("the replica has some", || keys(lost + 3) > 0);
    cluster.nodes[lost + 3].run("CONFIG SET masterauth wrong");
    cluster.nodes[lost].run("CLIENT KILL TYPE replica");
    wait_until("the master is ahead", || keys(lost) > keys(lost + 3) + 50);
    cluster.nodes[lost].kill();
    let codes = running.map(Running::wait);
    assert_eq!(codes, [Some(3), Some(0)], "{}{}", run.read("stderr"), replay.read("stderr"));

    let held = held(|line| cluster.query(line));
    for (n, letter) in run.letters("r").chars().enumerate() {
        assert!(letter == 'U' || held.contains(&n) == (letter == 'C'), "{n} is {letter}");
    }
    let is_spared = |list: &usize| cluster.first_owner(&format!("list:{list}")) != lost;
    let spared = Vec::from_iter((0..LISTS).filter(is_spared));
    assert!(
        run.unknown_lines("r").iter().all(|line| !spared.contains(&((*line as usize - 1) % LISTS)))
    );
    let list = |event| cluster.query::<Vec<u64>>(&format!("LRANGE l:{event} 0 -1"));
    assert!((0..=1000).flat_map(list).eq(1..=2000));
}
