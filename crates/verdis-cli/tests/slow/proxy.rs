//! `verdis proxy` and `drill --baseline` under real clients with their default settings.

use std::fs::File;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::json;
use testkit::{Sentinels, Server, wait_until};
use verdis::drill::Fault;

use crate::proxy_support::Proxy;
use crate::support::{Rig, direct, lines};

const COUNTERS: [&str; 5] = ["single", "scripted", "piped", "block", "watched"];
/// A stall is short, and no write is given up on a loaded machine.
const FLAGS: &str = "--timeout 300ms --retry-for 30s";

/// The words that run one of the programs in `clients`.
fn program(line: &str) -> Vec<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (tools, folder) = (folder.join("../../.tools"), folder.join("tests/slow/clients"));
    assert!(
        tools.join("queues").exists(),
        "this test needs Celery and BullMQ; run scripts/test --matrix"
    );
    let (name, argument) = line.split_once(' ').unwrap();
    let tools = tools.display();
    let (runner, modules) = match name {
        "counting.py" => ("python", "PYTHONPATH=".to_owned()),
        "tasks.py" => ("python", format!("PYTHONPATH={tools}/queues/python")),
        _ => ("node", format!("NODE_PATH={tools}/queues/node/node_modules")),
    };
    let (runner, file) =
        (format!("{tools}/clients/bin/{runner}"), folder.join(name).display().to_string());
    vec!["env".to_owned(), modules, runner, file, argument.to_owned()]
}

/// A client's process, which is killed when dropped.
struct Application(Child);

impl Application {
    fn start(url: &str, line: &str) -> Self {
        let words = program(line);
        let mut command = Command::new(&words[0]);
        Self(command.args(&words[1..]).env("REDIS_URL", url).stdout(Stdio::null()).spawn().unwrap())
    }

    #[track_caller]
    fn finish(mut self) {
        wait_until("the client has ended", || self.0.try_wait().unwrap().is_some());
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// A proxy whose way to the server has random cuts and a stall.
fn shaky(stalls_at: &str, one_in: u32) -> (Rig, Proxy) {
    let rig = Rig::start();
    let proxy = Proxy::start(&rig.drill.url(), FLAGS);
    rig.drill.inject(Fault::stall(stalls_at).after(3));
    rig.drill.inject(Fault::lose_reply(stalls_at).after(5).times(3));
    rig.drill.inject(Fault::random_cuts(1, one_in));
    (rig, proxy)
}

#[track_caller]
fn has_saved_writes(rig: &Rig, proxy: &Proxy) {
    assert_eq!(rig.drill.unfired(), []);
    assert!(proxy.metric("saved_writes_total") > 0);
}

#[test]
fn redis_py_and_ioredis_count_right_through_cuts_and_stalls() {
    for client in ["counting.py", "counting.mjs"] {
        let (rig, proxy) = shaky("INCR", 40);
        Application::start(&proxy.url(), &format!("{client} 50")).finish();
        assert_eq!(COUNTERS.map(|key| rig.server.number(key)), [50; 5], "{client}");
        has_saved_writes(&rig, &proxy);
    }
}

#[test]
fn redis_cli_counts_right_line_by_line_and_with_pipe() {
    let server = std::env::var("VERDIS_TEST_SERVER").expect("run scripts/test --matrix");
    let (rig, proxy) = shaky("INCR", 60);
    let (host, port) = proxy.address.split_once(':').unwrap();
    for (flags, count) in [(&[][..], 200), (&["--pipe"], 20)] {
        proxy.desk.write("commands", lines(count, |_| "INCR n".to_owned()));
        let mut cli = Command::new(Path::new(&server).with_file_name("redis-cli"));
        cli.args(["-h", host, "-p", port])
            .args(flags)
            .stdin(File::open(proxy.desk.path("commands")).unwrap());
        assert!(cli.output().unwrap().status.success());
    }
    assert_eq!(rig.server.number("n"), 220);
    has_saved_writes(&rig, &proxy);
}

#[test]
fn celery_queues_each_task_once_and_its_worker_outlives_a_cut() {
    let (rig, proxy) = shaky("LPUSH", 12);
    Application::start(&proxy.url(), "tasks.py 30").finish();
    assert_eq!(rig.server.query::<usize>("LLEN celery"), 30);
    has_saved_writes(&rig, &proxy);

    // A pop whose reply is lost takes its task along, with or without the proxy. So none is lost here.
    rig.drill.disarm();
    rig.drill.inject(Fault::cut_before("BRPOP").after(10));
    rig.drill.inject(Fault::lose_reply("RPUSH").after(5).times(3));
    let _worker = Application::start(&proxy.url(), "tasks.py work");
    wait_until("every task has run", || rig.server.query::<usize>("LLEN done") >= 30);
    assert_eq!(done(&rig.server), Vec::from_iter(0..30));
    assert!(rig.drill.unfired().is_empty());
}

fn done(server: &Server) -> Vec<usize> {
    let mut numbers: Vec<usize> = server.query("LRANGE done 0 -1");
    numbers.sort_unstable();
    numbers
}

#[test]
fn bullmq_adds_and_runs_each_job_once() {
    let (rig, proxy) = shaky("RPUSH", 40);
    Application::start(&proxy.url(), "jobs.mjs 40").finish();
    assert_eq!(
        (done(&rig.server), rig.server.number("bull:orders:id")),
        (Vec::from_iter(0..40), 40)
    );
    has_saved_writes(&rig, &proxy);
}

/// Has redis-py, ioredis, Celery and BullMQ work in a database each, and calls `disturb` once all have begun.
/// That returns the server that must hold their work in the end.
fn all_clients_through(
    url: &str,
    flags: &str,
    first: Server,
    disturb: impl FnOnce(Server) -> Server,
) {
    const ROUNDS: i64 = 200;
    let clients = [
        ("counting.py", "GET single"),
        ("counting.mjs", "GET single"),
        ("tasks.py", "LLEN celery"),
        ("jobs.mjs", "GET bull:orders:id"),
    ];
    let ask = |server: &Server, database: usize, line: &str| {
        server.run(&format!("SELECT {database}"));
        server.query::<Option<i64>>(line).unwrap_or(0)
    };
    let proxies = clients.map(|_| Proxy::start(url, &format!("{FLAGS} {flags}")));
    // Each proxy is paused once its client is under way, so that none ends before the last has begun.
    let mut running = Vec::new();
    for (database, ((name, progress), proxy)) in clients.iter().zip(&proxies).enumerate().rev() {
        running.push(Application::start(
            &format!("{}/{database}", proxy.url()),
            &format!("{name} {ROUNDS}"),
        ));
        wait_until("it has begun", || ask(&first, database, progress) > 5);
        proxy.running.signal("STOP");
    }
    proxies.iter().for_each(|proxy| proxy.running.signal("CONT"));
    let last = disturb(first);
    running.into_iter().for_each(Application::finish);
    for (database, ((name, progress), proxy)) in clients.iter().zip(&proxies).enumerate() {
        assert_eq!(ask(&last, database, progress), ROUNDS, "{name}");
        // redis-py is closed when its WATCH is lost, and then connects again by itself.
        let has_reconnected = proxy.metric("reconnects_total") > 0;
        let has_lost_watch = proxy.desk.read("stderr").contains("and its WATCH with it");
        assert!(has_reconnected || has_lost_watch, "{name} ended too soon");
    }
    for database in [0, 1] {
        assert_eq!(COUNTERS.map(|key| ask(&last, database, &format!("GET {key}"))), [ROUNDS; 5]);
    }
    assert_eq!(ask(&last, 3, "LLEN done"), ROUNDS);
}

#[test]
fn every_client_rides_out_a_restart() {
    let server = Server::with(&["appendonly yes"]);
    all_clients_through(&server.url(), "", server, |mut server| {
        server.restart();
        wait_until("it has loaded its data", || server.info("loading") == "0");
        server
    });
}

#[test]
fn every_client_rides_out_a_sentinel_failover() {
    let Sentinels { master, replica, sentinels } = Sentinels::with(&[], &[]);
    let flag = |sentinel: &Server| format!("--sentinel 127.0.0.1:{} ", sentinel.port());
    let flags = sentinels.iter().map(flag).collect::<String>() + "--master main";
    let mut old = None;
    all_clients_through("", &flags, master, |master| {
        // What the replica lacks would be lost in any failover. Paused, the master still takes connections.
        master.run("CLIENT PAUSE 60000 WRITE");
        let offset: u64 = master.info("master_repl_offset").parse().unwrap();
        wait_until("the replica has all", || {
            replica.info("slave_repl_offset").parse().is_ok_and(|own: u64| own >= offset)
        });
        master.signal("STOP");
        old = Some(master);
        wait_until("the replica has taken over", || replica.info("role") == "master");
        replica
    });
}

#[test]
fn a_baseline_catches_celery_queueing_a_task_twice() {
    let program = shlex::try_join(program("tasks.py 3").iter().map(String::as_str)).unwrap();
    let (server, desk) = direct();
    desk.run(&format!("drill --fault lose-reply:LPUSH -- {program}"), 0).says("--baseline");
    assert_eq!(server.query::<usize>("LLEN celery"), 4);
    desk.run(&format!("drill --baseline --fault lose-reply:LPUSH --summary s -- {program}"), 1)
        .says("verdis.install()");
    let doubled =
        json!({"kind": "extra_writes", "command": "LPUSH", "count": 1, "certainty": "likely"});
    assert!(desk.json("s")["findings"].as_array().unwrap().contains(&doubled));
    // It declares its queue again after the cut, which is no double.
    desk.run(&format!("drill --baseline --fault cut-before:LPUSH -- {program}"), 0);
    // Its retry has other bytes, and is no loss.
    desk.run(&format!("drill --fault cut-before:LPUSH -- {program}"), 0);
}
