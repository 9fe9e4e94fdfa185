//! Replays that go on into the live stream.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use testkit::{Cluster, Server};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use verdis::drill::Fault;
use verdis::redis::ProtocolVersion::{RESP2, RESP3};
use verdis::replay::{Entry, Incomplete, Replay, Sink, SinkError, Summary, sink};
use verdis::{Cause, Client};

use super::merged::{add, name};
use super::{Memory, id, stream_of};
use crate::support::{NO_RETRY, Rig, until};

struct Follower {
    seen: Arc<Mutex<Vec<String>>>,
    latest: Arc<Mutex<Summary>>,
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<Summary, Incomplete>>,
}

impl Follower {
    fn start(replay: Replay) -> Self {
        Self::checking(replay, |_| Ok(()))
    }

    fn checking(
        replay: Replay,
        check: impl Fn(&Entry) -> Result<(), SinkError> + Send + 'static,
    ) -> Self {
        let seen = Arc::<Mutex<Vec<String>>>::default();
        let shared = seen.clone();
        let sink = sink::each(move |entry| {
            std::future::ready(check(&entry).map(|()| shared.lock().unwrap().push(name(&entry))))
        });
        Self { seen, ..Self::into(replay, sink) }
    }

    fn into(replay: Replay, sink: impl Sink + 'static) -> Self {
        let ((stop, stopped), latest) = (oneshot::channel(), Arc::<Mutex<Summary>>::default());
        let shared = latest.clone();
        let replay = replay.follow(true).stop_on(async { _ = stopped.await });
        let replay = replay.on_progress(move |summary| *shared.lock().unwrap() = summary.clone());
        Self { seen: Arc::default(), latest, stop, task: tokio::spawn(replay.run(sink)) }
    }

    async fn has_seen(&self, names: &str) {
        let count = names.split(' ').count();
        let has_enough = || self.seen.lock().unwrap().len() >= count;
        until(names, || has_enough() || self.task.is_finished()).await;
        assert_eq!(self.seen.lock().unwrap().join(" "), names);
    }

    async fn reports(&self, what: &str, holds: impl Fn(&Summary) -> bool) {
        until(what, || holds(&self.latest.lock().unwrap()) || self.task.is_finished()).await;
        assert!(holds(&self.latest.lock().unwrap()), "{what}: {:?}", self.latest);
    }

    async fn stop(self) -> Summary {
        _ = self.stop.send(());
        self.task.await.unwrap().unwrap()
    }
}

async fn is_waited_on(server: &Server) {
    until("a client is blocked", || server.info("blocked_clients") != "0").await;
}

#[tokio::test]
async fn it_goes_on_from_the_window_and_waits_on_the_server() {
    for protocol in [RESP2, RESP3] {
        let server = Server::start();
        let client = Client::builder(server.url()).protocol(protocol).connect().await.unwrap();
        add(&server, "s1 s2 s3");
        let store = Memory::default();
        let job = || client.replay("s", id(2)..).job("j").store(store.clone());
        let follower = Follower::start(job());
        follower.has_seen("s2 s3").await;
        is_waited_on(&server).await;
        add(&server, "s4");
        follower.has_seen("s2 s3 s4").await;
        let is_saved = || store.0.lock().unwrap().0.as_ref().unwrap().contains(r#""cursor":"4-0""#);
        until("the idle follower has saved its checkpoint", is_saved).await;
        assert!(server.calls("xread") < 8, "{}", server.calls("xread"));
        assert!(!follower.stop().await.is_finished());
        until("its wait has ended", || server.info("blocked_clients") == "0").await;
        add(&server, "s5");
        Follower::start(job()).has_seen("s5").await;
    }
}

#[tokio::test]
async fn a_stream_that_is_written_and_trimmed_meanwhile_has_no_seam_and_no_false_gap() {
    let (server, client) = stream_of(500).await;
    let follower = Follower::start(client.replay("s", ..).page_entries(7));
    for last in (510..=1500).step_by(10) {
        server.add_entries("s", last - 9..=last);
        server.run(&format!("XTRIM s MINID {}", follower.seen.lock().unwrap().len()));
        tokio::task::yield_now().await;
    }
    follower.has_seen(&Vec::from_iter((1..=1500).map(|n| format!("s{n}"))).join(" ")).await;
    assert_eq!(follower.stop().await.gaps(), []);
}

#[tokio::test]
async fn entries_that_are_trimmed_before_they_are_read_are_a_gap() {
    let (server, client) = stream_of(2).await;
    let follower = Follower::start(client.replay("s", ..));
    follower.has_seen("s1 s2").await;
    testkit::pipe(&["MULTI", "XADD s 3-0 n 3", "XADD s MAXLEN 1 4-0 n 4", "EXEC"])
        .exec(&mut server.connect().unwrap())
        .unwrap();
    let stopped = follower.task.await.unwrap().unwrap_err();
    let gap = stopped.summary().unwrap().gaps()[0];
    assert_eq!((stopped.error().cause(), gap.after(), gap.before()), (Cause::Gap, id(2), id(4)));
}

#[tokio::test]
async fn it_waits_for_missing_streams_takes_up_new_ones_and_keeps_them_in_order() {
    let (server, client) = stream_of(0).await;
    let listed = Follower::start(client.replay_streams(["a", "b"], ..));
    let matching = Follower::start(client.replay_matching("?", ..));
    is_waited_on(&server).await;
    let burst = ["MULTI", "XADD b 1-0 n 1", "XADD a 2-0 n 2", "XADD b 3-0 n 3", "EXEC"];
    testkit::pipe(&burst).exec(&mut server.connect().unwrap()).unwrap();
    listed.has_seen("b1 a2 b3").await;
    matching.has_seen("b1 a2 b3").await;
    add(&server, "a4");
    matching.has_seen("b1 a2 b3 a4").await;
    assert_eq!((listed.stop().await.gaps(), matching.stop().await.gaps()), (&[][..], &[][..]));
}

#[tokio::test]
async fn it_ends_when_the_end_of_its_window_is_reached_or_has_passed() {
    let (server, client) = stream_of(1).await;
    let follower = Follower::start(client.replay("s", ..=id(3)));
    is_waited_on(&server).await;
    add(&server, "s2 s4");
    follower.has_seen("s1 s2").await;
    assert!(follower.task.await.unwrap().unwrap().is_finished());
    let soon = SystemTime::now() + Duration::from_millis(300);
    let summary = Follower::start(client.replay("s", ..soon)).task.await.unwrap().unwrap();
    assert!(summary.is_finished() && summary.delivered() == 3 && SystemTime::now() >= soon);
}

#[tokio::test]
async fn it_rides_out_a_restart_of_the_server_and_of_a_redis_target() {
    let durable = || Server::with(&["appendonly yes", "appendfsync always"]);
    let mut servers = [durable(), durable()];
    let [source, target] = servers
        .each_ref()
        .map(|server| Client::builder(server.url()).retry(NO_RETRY).build().unwrap());
    servers[0].add_entries("s", 1..=2);
    let follower = Follower::into(source.replay("s", ..).job("j"), target.stream_sink("copy"));
    follower.reports("the window is copied", |summary| summary.delivered() == 2).await;
    servers[0].kill();
    follower.reports("the server is missed", |summary| summary.outage().is_some()).await;
    servers[0].restart();
    follower.reports("the server is back", |summary| summary.outage().is_none()).await;
    servers[1].kill();
    servers[0].add_entries("s", 3..=4);
    follower.reports("the target is missed", |summary| summary.outage().is_some()).await;
    servers[1].restart();
    follower.reports("all is copied", |summary| summary.delivered() == 4).await;
    assert_eq!(follower.stop().await.gaps(), []);
    assert_eq!(servers[1].entry_numbers("copy"), [1, 2, 3, 4]);
}

#[tokio::test]
async fn a_page_in_doubt_is_settled_and_a_takeover_ends_it() {
    let rig = Rig::with(|builder| builder.retry(NO_RETRY)).await;
    rig.server.add_entries("s", 1..=1);
    let job = || rig.direct.replay("s", ..).job("j");
    let follower = Follower::into(job(), rig.client.stream_sink("copy"));
    follower.reports("the window is copied", |summary| summary.delivered() == 1).await;
    rig.drill.inject(Fault::lose_reply("EVAL"));
    rig.server.add_entries("s", 2..=2);
    let is_settled = |summary: &Summary| summary.outages() == 1 && summary.outage().is_none();
    follower.reports("the page is settled", is_settled).await;
    job().catch_up(true).run(rig.direct.stream_sink("copy")).await.unwrap();
    rig.server.add_entries("s", 3..=3);
    assert!(follower.task.await.unwrap().unwrap_err().to_string().contains("another process"));
    assert_eq!(rig.server.entry_numbers("copy"), [1, 2]);
}

#[tokio::test]
async fn an_outage_of_the_sink_costs_no_entry_and_a_fatal_error_ends_it() {
    let failures: [fn() -> SinkError; 2] =
        [|| SinkError::new("down").outage(), || std::fmt::Error.into()];
    for failure in failures {
        let (server, client) = stream_of(2).await;
        let is_down = Arc::new(AtomicBool::new(true));
        let shared = is_down.clone();
        let replay = client.replay("s", ..).dead_letter(|entry, _| panic!("{entry:?}"));
        let follower = Follower::checking(replay, move |entry| match entry.id().millis() {
            3 => Err(SinkError::new("wrong").fatal()),
            _ if shared.load(SeqCst) => Err(failure()),
            _ => Ok(()),
        });
        follower.reports("the sink is missed", |summary| summary.outage().is_some()).await;
        is_down.store(false, SeqCst);
        follower.has_seen("s1 s2").await;
        add(&server, "s3");
        assert_eq!(follower.task.await.unwrap().unwrap_err().error().cause(), Cause::Sink);
    }
}

#[tokio::test]
async fn on_a_cluster_it_waits_on_each_master_and_follows_a_stream_that_moves() {
    let cluster = Cluster::start();
    let client = Client::connect(cluster.url()).await.unwrap();
    let follower = Follower::start(client.replay_streams(["a", "b", "c"], ..));
    for node in &cluster.nodes {
        is_waited_on(node).await;
    }
    let mut names = Vec::new();
    for (number, key) in (1..).zip(["c", "a", "b", "a", "a"]) {
        if number == 4 {
            let owner = cluster.first_owner("a");
            cluster.migrate(cluster.slot("a"), owner, (owner + 1) % 3);
        }
        client.run(testkit::cmd(&format!("XADD {key} {number}-0 n 1"))).await.to_result().unwrap();
        names.push(format!("{key}{number}"));
        follower.has_seen(&names.join(" ")).await;
    }
    assert_eq!(follower.stop().await.gaps(), []);
}

#[tokio::test]
async fn a_follower_without_a_store_remembers_only_its_latest_keys() {
    let server = testkit::Server::start();
    for first in (1..220_000).step_by(20_000) {
        server.add_entries("s", first..=first + 19_999);
    }
    server.run("XADD s 300000-0 n 120000");
    server.run("XADD s 300001-0 n 1");
    let client = verdis::Client::connect(server.url()).await.unwrap();
    let follower = client.replay("s", ..).key_field("n").follow(true).limit(220_001);
    let summary = follower.for_each(|_| Ok(())).await.unwrap();
    assert_eq!((summary.duplicates(), summary.last_id().unwrap().millis()), (1, 300_001));
}
