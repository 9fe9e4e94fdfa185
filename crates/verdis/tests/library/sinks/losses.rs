//! Targets that lose what they confirmed, or move, and names that are used twice.

use std::sync::Arc;

use testkit::{Cluster, Sentinels, Server, cmd, wait_until};
use verdis::replay::sink::Sqlite;
use verdis::replay::{Sink, SqliteStore, StreamId};
use verdis::{Cause, Client};

use crate::replays::{Memory, stream_of};

async fn connect(url: String) -> Client {
    Client::connect(url).await.unwrap()
}

#[tokio::test]
async fn a_target_that_restarts_from_an_older_snapshot_is_noticed_and_repaired() {
    let (_source, client) = stream_of(30).await;
    // In mid-run, after the last page, and after the run.
    for lost_at in [20, 30, 31] {
        let (target, store) = (Server::start(), Memory::default());
        let to = connect(target.url()).await;
        let target = Arc::new(std::sync::Mutex::new(target));
        let (server, mut last) = (target.clone(), 0);
        let job = || client.replay("s", ..).job("j").store(store.clone()).page_entries(10);
        let first = job().on_progress(move |summary| match summary.delivered() {
            count if count <= last => {}
            count => {
                last = count;
                if count == 10 {
                    server.lock().unwrap().run("SAVE");
                } else if count == lost_at {
                    server.lock().unwrap().restart();
                }
            }
        });
        let mut summary = first.run(to.stream_sink("copy")).await.unwrap();
        assert_eq!(summary.delivered(), 30);
        if lost_at > 30 {
            target.lock().unwrap().restart();
            summary = job().run(to.stream_sink("copy")).await.unwrap();
            assert_eq!(summary.delivered(), 20);
        }
        let went_back_from = verdis::internal::ReplayDetails::of(&summary).went_back_from;
        assert_eq!(went_back_from, Some(StreamId::new(lost_at.min(30), 0)));
        assert!(target.lock().unwrap().entry_numbers("copy").into_iter().eq(1..=30));
    }
}

#[tokio::test]
async fn a_promoted_replica_that_lagged_gets_the_pages_that_it_lacks() {
    let ((_source, client), master) = (stream_of(30).await, Server::start());
    let replica = master.replica(&[]);
    let job = || client.replay("s", ..).job("j").key_field("n");
    let to = connect(master.url()).await;
    job().limit(10).run(to.stream_sink("copy")).await.unwrap();
    crate::support::until("it is in step", || replica.query::<u64>("XLEN copy") == 10).await;
    replica.run("REPLICAOF NO ONE");
    job().run(to.stream_sink("copy")).await.unwrap();
    job().run(connect(replica.url()).await.stream_sink("copy")).await.unwrap();
    assert!(replica.entry_numbers("copy").into_iter().eq(1..=30));
}

#[tokio::test]
async fn a_run_does_not_end_well_on_a_master_that_sentinel_has_replaced() {
    let ((_source, client), servers) = (stream_of(20).await, Arc::new(Sentinels::with(&[], &[])));
    let sentinel = verdis::Sentinel::new("main").address(servers.sentinels[0].url());
    let to = Client::builder(servers.master.url()).sentinel(sentinel).connect().await.unwrap();
    let mut waiting = Some(servers.clone());
    let job = || client.replay("s", ..).job("j").page_entries(10);
    // This blocks the only thread, so the client has had no chance to hear of the switch.
    let first = job().on_progress(move |summary| {
        let Some(servers) = waiting.take_if(|_| summary.delivered() == 10) else { return };
        let sentinel = &servers.sentinels[0];
        wait_until("the replica is in step", || servers.replica.query::<u64>("XLEN copy") == 10);
        wait_until("it starts", || {
            sentinel.try_query::<()>(&cmd("SENTINEL FAILOVER main")).is_ok()
        });
        wait_until("the replica is the master", || {
            sentinel.query::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main").1
                == servers.replica.port()
        });
    });
    first.run(to.stream_sink("copy")).await.unwrap();
    assert!(servers.replica.entry_numbers("copy").into_iter().eq(1..=20));
}

#[tokio::test]
async fn a_job_whose_keys_were_evicted_repeats_no_event() {
    let (server, client) = stream_of(9).await;
    let job = || client.replay("s", ..).job("j").key_field("event");
    job().limit(2).run(client.stream_sink("copy")).await.unwrap();
    server.run("DEL verdis:replay-keys:j");
    let end = job().run(client.stream_sink("copy")).await.unwrap_err();
    assert!(end.to_string().contains("lost the keys"), "{end}");
    assert_eq!(server.entry_numbers("copy"), [1, 2]);
}

fn move_every_key(from: &Server, to: &[Server]) {
    for key in from.query::<Vec<String>>("KEYS *") {
        let mut restore = cmd(&format!("RESTORE {key} 0"));
        restore.arg(from.query::<Vec<u8>>(&format!("DUMP {key}")));
        assert!(to.iter().any(|node| node.try_query::<()>(&restore).is_ok()));
    }
    from.run("FLUSHALL");
}

#[tokio::test]
async fn a_job_goes_on_after_its_keys_move_to_a_cluster_and_back() {
    let ((source, client), single, cluster) =
        (stream_of(0).await, Server::start(), Cluster::start());
    (1..=30).for_each(|n| source.run(&format!("XADD s {n}-0 event {}", n % 20)));
    let (to_single, to_cluster) = (connect(single.url()).await, connect(cluster.url()).await);
    let job = || client.replay("s", ..).job("j").key_field("event");
    job().limit(5).run(to_single.stream_sink("copy")).await.unwrap();

    move_every_key(&single, &cluster.nodes);
    assert_eq!(job().dry_run_for(to_cluster.stream_sink("copy")).await.unwrap().delivered(), 15);
    cluster.nodes.iter().for_each(|node| node.run("ACL SETUSER default -restore"));
    let refusal = job().run(to_cluster.stream_sink("copy")).await.unwrap_err();
    assert!(refusal.to_string().contains("move verdis:replay:j to verdis:replay:{"), "{refusal}");
    cluster.nodes.iter().for_each(|node| node.run("ACL SETUSER default +restore"));
    job().limit(5).run(to_cluster.stream_sink("copy")).await.unwrap();

    cluster.nodes.iter().for_each(|node| move_every_key(node, std::slice::from_ref(&single)));
    assert_eq!(job().run(to_single.stream_sink("copy")).await.unwrap().duplicates(), 10);
    assert!(single.entry_numbers("copy").into_iter().eq((1..20).chain([0])));

    move_every_key(&single, &cluster.nodes);
    to_cluster.stream_sink("copy").forget("j").await.unwrap();
    assert_eq!(cluster.nodes.iter().map(|node| node.query::<u64>("DBSIZE")).sum::<u64>(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_replay_that_reuses_a_jobs_name_is_refused_and_the_job_runs_on() {
    let ((server, client), other) = (stream_of(20).await, Server::start());
    server.add_entries("t", 1..=20);
    (1..=20).for_each(|n| other.run(&format!("XADD s {n}-0 other contents")));
    let folder = tempfile::tempdir().unwrap();
    let (url, path) = (server.url(), folder.path().join("db"));
    let sqlite = || Sqlite::with(&path, |_, _| Ok(())).unwrap();
    for place in ["redis", "sqlite", "store"] {
        let run = |replay: verdis::blocking::Replay| match place {
            "redis" => replay.run(client.stream_sink("copy")),
            "sqlite" => replay.run(sqlite()),
            _ => replay.store(SqliteStore::open(&path).unwrap()).for_each(|_| Ok(())),
        };
        let job = |url: &str, key| {
            verdis::blocking::Client::connect(url).unwrap().replay(key, ..).job(place)
        };
        let ((reached, is_halfway), (go_on, may_go_on)) =
            (std::sync::mpsc::channel(), std::sync::mpsc::channel());
        let healthy = job(&url, "s").page_entries(10).on_progress(move |summary| {
            if summary.delivered() == 10 && reached.send(()).is_ok() {
                may_go_on.recv().unwrap_or(());
            }
        });
        let mut intruders = vec![(job(&url, "t"), Cause::Invalid)];
        intruders.extend((place != "store").then(|| (job(&other.url(), "s"), Cause::Gap)));
        tokio::task::block_in_place(|| {
            std::thread::scope(|scope| {
                let healthy = scope.spawn(|| run(healthy));
                is_halfway.recv().unwrap();
                let causes: Vec<_> = (intruders.into_iter())
                    .map(|(intruder, cause)| {
                        (run(intruder).err().map(|end| end.error().cause()), cause)
                    })
                    .collect();
                drop(go_on);
                assert!(
                    causes.iter().all(|(found, cause)| *found == Some(*cause)),
                    "{place}: {causes:?}"
                );
                assert_eq!(healthy.join().unwrap().unwrap().delivered(), 20, "{place}");
            });
        });
    }
}
