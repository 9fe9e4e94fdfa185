//! Sinks that are down, files that are cut short, and state that is lost.

use std::process::{Command, Stdio};

use testkit::{Server, wait_until};
use verdis::drill::Fault;

use super::{endpoint, select, table};
use crate::support::{Desk, Ended, Rig, direct};

const BUSY: &str = "503 Busy";

#[test]
fn an_endpoint_that_is_down_or_asks_to_wait_stops_the_replay() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=3);
    let (url, requests) = endpoint(&[
        "200 OK",
        "429 Slow\r\nretry-after: 3600",
        "503 Busy\r\nretry-after: Fri, 31 Dec 2060 23:59:59 GMT",
        "503 Busy\r\nretry-after: Friday, 31-Dec-60 23:59:59 GMT",
        "503 Busy\r\nretry-after: Sun Dec  5 23:59:59 2060",
        BUSY,
        BUSY,
        BUSY,
        BUSY,
        BUSY,
        BUSY,
        "200 OK",
        "200 OK",
    ]);
    let command = format!("replay s --job j --post {url} --dead-letter dead");
    for sent in [2, 3, 4, 5, 11] {
        desk.run(&command, 1).says("entry 2-0 failed");
        assert_eq!(requests.lock().unwrap().len(), sent);
    }
    assert_eq!(desk.count_after(&command, 0, "delivered"), 2);
    assert_eq!(desk.read("dead"), "");
}

#[test]
fn a_conflict_is_retried_only_after_a_request_that_got_no_answer() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=2);
    let (url, requests) = endpoint(&["", "409 In Progress", "200 OK", "409 Conflict"]);
    assert_eq!(
        desk.count_after(&format!("replay s --post {url} --dead-letter dead"), 0, "delivered"),
        1
    );
    assert_eq!((requests.lock().unwrap().len(), &desk.rows("dead")[0]["id"]), (4, &"2-0".into()));
}

#[test]
fn a_run_of_unclear_answers_is_an_outage_unless_the_user_says_otherwise() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=7);
    let (url, _) = endpoint(&["404 Not Found"; 12]);
    let command = format!("replay s --job j --post {url} --dead-letter dead");
    desk.run(&command, 1).says("5 entries failed in a row from 1-0").says("--outage-after");
    assert_eq!(desk.read("dead"), "");
    desk.run(&format!("{command} --outage-after 8"), 1).says("7 went to the dead letter");
    assert_eq!(desk.rows("dead").len(), 7);
}

#[test]
fn a_commands_exit_code_says_whose_fault_it_is() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=110);
    for (code, dead) in [(75, 0), (69, 0), (1, 0), (65, 110)] {
        desk.run(&format!("replay s --exec 'exit {code}' --dead-letter dead{code}"), 1);
        assert_eq!(desk.rows(&format!("dead{code}")).len(), dead);
    }
}

#[test]
fn a_full_target_leaves_nothing_in_doubt() {
    let ((server, desk), target) = (direct(), Server::start());
    server.add_entries("s", 1..=2000);
    let command =
        format!("replay s --job j --to-stream copy --to-url {} --dead-letter dead", target.url());
    let running = desk.spawn(&format!("{command} --rate 10 --retry-for 50ms"));
    wait_until("it has begun", || target.query::<u64>("XLEN copy") > 0);
    target.run("CONFIG SET maxmemory 1");
    assert!(
        running.wait() == Some(4) && desk.read("stderr").contains("OOM"),
        "{}",
        desk.read("stderr")
    );
    target.run("CONFIG SET maxmemory 0");
    desk.run(&command, 0);
    assert!(target.entry_numbers("copy").into_iter().eq(1..=2000) && desk.read("dead").is_empty());
}

#[test]
fn a_copy_without_a_job_that_loses_pages_offers_no_range_that_skips_them() {
    let ((server, desk), mut target) = (direct(), Server::start());
    server.add_entries("s", 1..=2000);
    let running =
        desk.spawn(&format!("replay s --to-stream copy --to-url {} --rate 10", target.url()));
    wait_until("it has begun", || target.query::<u64>("XLEN copy") > 0);
    target.restart();
    assert_eq!(running.wait(), Some(3));
    assert!(desk.read("stderr").contains("cannot be resumed"));
}

#[test]
fn a_copy_whose_target_restarts_before_the_first_reply_ends_in_doubt() {
    let ((server, desk), mut target) = (direct(), Rig::start());
    server.add_entries("s", 1..=30);
    target.drill.inject(Fault::lose_reply("XADD"));
    // No resend gets through before the restart.
    target.drill.inject(Fault::cut_before("XADD").times(u64::MAX));
    let url = target.drill.url();
    let running = desk.spawn(&format!("replay s --to-stream copy --to-url {url} --count 10"));
    wait_until("a resend is cut", || target.drill.fired() >= 2);
    assert_eq!(target.server.query::<u64>("XLEN copy"), 10);
    target.server.restart();
    target.drill.disarm();
    assert_eq!(running.wait(), Some(3));
    assert!(desk.read("stderr").contains("cannot be resumed"));
}

#[test]
fn a_job_that_is_killed_during_its_first_page_needs_its_checkpoint() {
    let Rig { server, drill, desk, .. } = &Rig::start();
    server.add_entries("s", 1..=30);
    let command = "replay s --job j --to-stream copy --count 10";
    drill.inject(Fault::stall("XADD"));
    let running = desk.spawn(command);
    wait_until("the page has applied", || server.query::<u64>("XLEN copy") > 0);
    running.signal("KILL");
    assert_eq!(running.wait(), None);
    server.run("DEL verdis:replay:j");
    desk.run(command, 2).says("lost this job's checkpoint");
    assert!(server.entry_numbers("copy").into_iter().eq(1..=10));
}

/// Runs it from a shell, after `setup`.
fn in_shell(desk: &Desk, setup: &str, line: &str) -> Ended {
    let verdis = desk.command(line);
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &format!(r#"{setup}; exec "$0" "$@""#)])
        .arg(verdis.get_program())
        .args(verdis.get_args());
    shell.envs(verdis.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.current_dir(desk.path("")).output().unwrap().into()
}

#[test]
fn files_that_cannot_grow_hold_whole_records_and_are_completed_by_resuming() {
    let (server, desk) = direct();
    (1..=300).for_each(|n| server.run(&format!("XADD s {n}-0 n {n} text {}", "x".repeat(9000))));
    let database = table(&desk, "n, text");
    for (job, flags, file) in [
        ("a", "--out f", Some("f")),
        ("b", "--key-field absent --dead-letter dead", Some("dead")),
        ("c", "--db db --sql 'INSERT INTO t VALUES (:n, :text)' --dead-letter none", None),
    ] {
        let command = format!("replay s --job {job} --count 7 {flags}");
        let ended = in_shell(&desk, "trap '' XFSZ; ulimit -f 2001", &command).says("verdis: ");
        assert_eq!(ended.code, Some(1), "{}", ended.stderr);
        assert!(file.iter().all(|file| (1..300).contains(&desk.rows(file).len())));
        desk.run(&command, i32::from(file == Some("dead")));
        assert!(file.iter().all(|file| desk.rows(file).len() == 300));
    }
    assert_eq!(select(&database, "SELECT count(*) || ' ' || count(DISTINCT n) FROM t"), "300 300");
    assert_eq!(desk.read("none"), "");
}

#[test]
fn a_dead_letter_that_a_crash_cut_short_is_mended_and_other_text_is_kept() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=1);
    let long = format!("{{}}\n{{\"id\":\"1-0\",\"fields\":{{\"n\":\"{}", "x".repeat(200_000));
    for (before, kept) in [
        (long.as_str(), "{}\n"),
        ("{\"i", ""),
        (r#"{"id":"1-0"}"#, "{\"id\":\"1-0\"}\n"),
        ("note", "note\n"),
    ] {
        desk.write("dead", before);
        desk.run("replay s --exec false --dead-letter dead", 1);
        let added: serde_json::Value =
            desk.read("dead").strip_prefix(kept).unwrap().parse().unwrap();
        assert_eq!(added["fields"]["n"], "1");
    }
}

#[test]
fn a_job_delivers_nothing_to_a_closed_stdout() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=5);
    assert_eq!(
        in_shell(&desk, "exec >&-", "replay s --job j").says("stdout is closed").code,
        Some(4)
    );
    assert_eq!(in_shell(&desk, "exec >/dev/null", "replay s --job j --limit 2").code, Some(0));
    assert_eq!(desk.run("replay s --job j", 0).rows().len(), 3);
}

#[test]
fn a_signal_ends_a_replay_whose_reader_takes_nothing() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=20_000);
    let mut command = desk.command("replay s --job j --summary s");
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    let mut pipe = child.stdout.take().unwrap();
    std::io::Read::read_exact(&mut pipe, &mut [0]).unwrap();
    let kill = ["-c", r#"kill "$0""#, &child.id().to_string()];
    assert!(Command::new("sh").args(kill).status().unwrap().success());
    wait_until("it has ended", || child.try_wait().unwrap().is_some());
    assert_eq!((child.wait().unwrap().code(), &desk.json("s")["delivered"]), (Some(4), &0.into()));
    assert_eq!(desk.run("replay s --job j", 0).rows().len(), 20_000);
}

#[test]
fn without_its_state_file_a_job_resumes_from_its_target_or_is_refused() {
    let (server, desk) = direct();
    server.add_entries("s", 1..=10);
    let database = table(&desk, "n");
    for (job, flags, exit) in [
        ("a", "--to-stream copy", 0),
        ("b", "--db db --sql 'INSERT INTO t VALUES (:n)'", 0),
        ("c", "--out f", 2),
        ("d", "", 0),
    ] {
        let command = format!("replay s --job {job} {flags}");
        desk.run(&format!("{command} --limit 4"), 0);
        assert_eq!(desk.count_after(&format!("{command} --dry-run"), 0, "would_deliver"), 6);
        let ended = desk.run(&format!("{command} --state new"), exit);
        assert_eq!(ended.rows().len(), if flags.is_empty() { 10 } else { 0 });
    }
    assert!(server.entry_numbers("copy").into_iter().eq(1..=10) && desk.rows("f").len() == 4);
    assert_eq!(select(&database, "SELECT group_concat(n, '') FROM t"), "12345678910");
    desk.run("replay s --job d --state new --catch-up --dry-run", 0)
        .says("0 entries would be delivered");
}
