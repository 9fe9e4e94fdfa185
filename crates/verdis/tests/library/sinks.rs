//! What each sink of a replay guarantees.

mod embedding;
mod first_page;
mod guards;
mod losses;
mod outages;
mod templates;

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use testkit::{Cluster, Server, cmd};
use verdis::drill::Fault;
use verdis::replay::sink::{self, Sqlite};
use verdis::replay::{Entry, Sink, SinkError};
use verdis::{Cause, Client, Verdict};

use crate::replays::Memory;
use crate::support::{NO_RETRY, Rig, as_user, until};

fn number(entry: &Entry) -> u64 {
    entry.id().millis()
}

#[tokio::test]
async fn a_copied_stream_is_exact_through_cuts_and_late_pages() {
    let rig = Rig::start().await;
    rig.server.add_entries("s", 1..=2000);
    rig.drill.inject(Fault::lose_reply("XADD").after(200));
    rig.drill.inject(Fault::cut_before("XADD").after(700));
    rig.drill.inject(Fault::hold("XADD").after(1200));
    let replay = rig.direct.replay("s", ..).job("j").page_entries(100);
    let copy = tokio::spawn(replay.run(rig.client.stream_sink("copy")));
    assert_eq!(copy.await.unwrap().unwrap().delivered(), 2000);
    rig.drill.release();
    rig.settle(3).await;
    assert!(rig.server.entry_numbers("copy").into_iter().eq(1..=2000));
}

#[tokio::test]
async fn a_page_in_doubt_is_settled_by_resuming_and_its_late_copy_is_fenced_out() {
    for fault in [Fault::lose_reply("XADD"), Fault::hold("XADD")] {
        let rig = Rig::with(|builder| builder.retry(NO_RETRY)).await;
        rig.server.add_entries("s", 1..=30);
        let job = || {
            rig.direct.replay("s", ..).job("j").page_entries(10).run(rig.client.stream_sink("copy"))
        };
        rig.drill.inject(fault.after(15));
        assert_eq!(job().await.unwrap_err().error().verdict(), Some(Verdict::Unknown));
        assert!(job().await.unwrap().is_finished());
        rig.drill.release();
        rig.settle(1).await;
        assert!(rig.server.entry_numbers("copy").into_iter().eq(1..=30));
    }
}

#[tokio::test]
async fn a_late_opening_does_not_take_the_job_from_a_later_run() {
    let rig = Rig::with(|builder| builder.retry(NO_RETRY)).await;
    rig.server.add_entries("s", 1..=10);
    let job = || rig.direct.replay("s", ..).job("j").run(rig.client.stream_sink("copy"));
    let owner = || rig.server.query::<String>("HGET verdis:replay:j owner");
    rig.drill.inject(Fault::hold("EVAL"));
    job().await.unwrap_err();
    assert!(job().await.unwrap().is_finished());
    let (later, calls) = (owner(), rig.server.calls("eval"));
    rig.drill.release();
    until("the late copy has run", || rig.server.calls("eval") > calls).await;
    assert_eq!(owner(), later);
}

#[tokio::test]
async fn a_page_stays_in_doubt_when_its_resend_is_refused() {
    let server = Server::start();
    let login = as_user(&server, "+@all");
    let rig = Rig::on(server, login).await;
    rig.server.add_entries("s", 1..=10);
    rig.drill.inject(Fault::stall("XADD"));
    let job = || rig.direct.replay("s", ..).job("j").run(rig.client.stream_sink("copy"));
    let copy = tokio::spawn(job());
    until("the page applies", || rig.server.query::<u64>("XLEN copy") == 10).await;
    rig.server.run("ACL SETUSER app -@scripting");
    rig.server.run("CLIENT KILL USER app");
    assert_eq!(copy.await.unwrap().unwrap_err().error().verdict(), Some(Verdict::Unknown));

    rig.server.run("ACL SETUSER app +@scripting");
    assert!(job().await.unwrap().is_finished());
    assert!(rig.server.entry_numbers("copy").into_iter().eq(1..=10));
}

#[tokio::test]
async fn a_partly_failed_entry_never_runs_again_and_a_wholly_failed_one_does() {
    let rig = Rig::start().await;
    let Rig { server, client, .. } = &rig;
    server.add_entries("s", 1..=6);
    ["SET list2 text", "SET list4 text", "SADD n4 x"].iter().for_each(|line| server.run(line));
    let mut sink = client.commands_sink("any", |entry, batch| {
        batch.push(cmd(&format!("INCR n{}", number(entry))));
        batch.push(cmd(&format!("RPUSH list{} x", number(entry))));
        Ok(())
    });
    for (words, failed) in [
        ("entry 2-0 failed: some of its commands applied", 1),
        ("entry 4-0 failed", 0),
        ("entry 4-0 failed", 0),
    ] {
        let error = client.replay("s", ..).job("j").run(&mut sink).await.unwrap_err();
        assert!(
            error.to_string().contains(words) && error.to_string().contains("WRONGTYPE"),
            "{error}"
        );
        assert_eq!(
            (error.error().cause(), error.summary().unwrap().failed()),
            (Cause::Sink, failed)
        );
    }
    server.run("DEL list4 n4");
    assert_eq!(client.replay("s", ..).job("j").run(&mut sink).await.unwrap().delivered(), 3);
    assert_eq!(server.query::<Vec<i64>>("MGET n1 n2 n3 n4 n5 n6"), [1; 6]);
    assert_eq!(sink.partly_failed("j").await.unwrap(), ["2-0".parse().unwrap()]);
    sink.forget("j").await.unwrap();
    assert!(server.query::<Vec<String>>("KEYS verdis:*").is_empty());
}

#[tokio::test]
async fn entries_that_a_script_cannot_run_go_to_the_dead_letter_in_order() {
    let Rig { server, client, .. } = &Rig::start().await;
    server.add_entries("s", 1..=5);
    server.run("XADD s 6-0 other 1");
    server.add_entries("s", 7..=9);
    let sink = client.commands_sink("any", |entry, batch| {
        batch.push(cmd(&format!("RPUSH list {}", number(entry))));
        match number(entry) {
            2 => _ = batch.push(cmd("FLUSHALL")),
            4 => return Err(SinkError::new("not this one")),
            _ => {}
        }
        Ok(())
    });
    let dead = Arc::new(Mutex::new(Vec::new()));
    let kept = dead.clone();
    let replay = client
        .replay("s", ..)
        .key_field("event")
        .dead_letter(move |entry, _| Ok(kept.lock().unwrap().push(number(entry))));
    let summary = replay.run(sink).await.unwrap();
    assert_eq!((summary.delivered(), summary.duplicates(), summary.failed()), (5, 1, 3));
    assert_eq!(
        (server.query("LRANGE list 0 -1"), dead.lock().unwrap().clone()),
        (vec![1, 3, 5, 7, 8], vec![2, 4, 6])
    );
    assert!(server.query::<Vec<String>>("KEYS verdis:*").is_empty());
}

#[tokio::test]
async fn a_target_that_lost_its_checkpoint_is_not_started_over() {
    let Rig { server, client, .. } = &Rig::start().await;
    server.add_entries("s", 1..=10);
    let store = Memory::default();
    let job = || client.replay("s", ..).job("j").store(store.clone());
    job().limit(4).run(client.stream_sink("copy")).await.unwrap();
    server.run("DEL verdis:replay:j");
    let error = job().run(client.stream_sink("copy")).await.unwrap_err();
    assert!(
        error.to_string().contains("lost this job's checkpoint")
            && server.entry_numbers("copy").len() == 4
    );
}

#[tokio::test]
async fn on_a_cluster_the_checkpoint_moves_with_its_target() {
    let (source, cluster) = (Server::start(), Cluster::start());
    source.add_entries("s", 1..=40);
    let (from, to) = (
        Client::connect(source.url()).await.unwrap(),
        Client::connect(cluster.url()).await.unwrap(),
    );
    let (key, job) = ("co}py{", || from.replay("s", ..).job("j").key_field("n"));
    let (slot, owner) = (cluster.slot(key), cluster.first_owner(key));
    job().limit(10).run(to.stream_sink(key)).await.unwrap();
    let other = (owner + 1) % 3;
    cluster.begin_migration(slot, owner, other);
    cluster.move_keys(&[key], owner, other);
    let copy = tokio::spawn(job().run(to.stream_sink(key)));
    let refusals = || cluster.nodes.iter().any(|node| !node.info("errorstat_TRYAGAIN").is_empty());
    crate::support::until("the page is refused", refusals).await;
    cluster.finish_migration(slot, owner, other);
    assert_eq!(copy.await.unwrap().unwrap().delivered(), 30);
    assert!(cluster.nodes[other].entry_numbers(key).into_iter().eq(1..=40));
    assert_eq!(cluster.nodes[other].query::<i64>("DBSIZE"), 3);
}

#[tokio::test]
async fn sqlite_rolls_a_failing_entry_back_alone() {
    let Rig { server, client, .. } = &Rig::start().await;
    server.add_entries("s", 1..=9);
    let folder = tempfile::tempdir().unwrap();
    let open = |refused: u64| {
        let sink = Sqlite::with(folder.path().join("db"), move |database, entry| {
            database.execute("INSERT INTO t VALUES (?)", [entry.text("n")])?;
            if number(entry) == refused { Err(SinkError::new("no")) } else { Ok(()) }
        });
        sink.inspect(|sink| {
            sink.connection().execute_batch("CREATE TABLE IF NOT EXISTS t (n)").unwrap()
        })
        .unwrap()
    };
    let rows = || {
        open(0)
            .connection()
            .query_row("SELECT group_concat(n) FROM t", [], |row| row.get::<_, String>(0))
            .unwrap()
    };
    let job = || client.replay("s", ..).job("j").key_field("event");
    assert_eq!(job().run(open(6)).await.unwrap_err().summary().unwrap().position().millis(), 5);
    assert_eq!(rows(), "1,2,4");
    assert_eq!(job().run(open(0)).await.unwrap().duplicates(), 2);
    assert_eq!(rows(), "1,2,4,6,8");
}

#[tokio::test]
async fn a_second_process_fences_the_first_out() {
    let Rig { server, client, .. } = &Rig::start().await;
    server.add_entries("s", 1..=20);
    let owner = server.url();
    let replay = client.replay("s", ..).job("j").page_entries(10).on_progress(move |summary| {
        if summary.delivered() == 10 {
            let mut connection =
                verdis::redis::Client::open(owner.as_str()).unwrap().get_connection().unwrap();
            cmd("HSET verdis:replay:j owner another").exec(&mut connection).unwrap();
        }
    });
    let error = replay.run(client.stream_sink("copy")).await.unwrap_err();
    assert!(
        error.to_string().contains("taken this job over")
            && server.entry_numbers("copy").len() == 10
    );
}

#[tokio::test]
async fn concurrency_keeps_lanes_in_order_and_checkpoints_the_finished_prefix() {
    let Rig { server, client, .. } = &Rig::start().await;
    (1..=200).for_each(|n| server.run(&format!("XADD s {n}-0 lane {}", n % 5)));
    let (running, widest, lanes) =
        (AtomicUsize::new(0), AtomicUsize::new(0), Mutex::new(HashMap::<_, Vec<_>>::new()));
    let handle = async |entry: Entry, refused: u64| {
        widest.fetch_max(running.fetch_add(1, Ordering::Relaxed) + 1, Ordering::Relaxed);
        for _ in 0..number(&entry) * 7 % 11 {
            tokio::task::yield_now().await;
        }
        running.fetch_sub(1, Ordering::Relaxed);
        if number(&entry) == refused {
            return Err(SinkError::new("no"));
        }
        Ok(lanes.lock().unwrap().entry(number(&entry) % 5).or_default().push(number(&entry)))
    };
    let store = Memory::default();
    let job =
        || client.replay("s", ..).job("j").store(store.clone()).concurrency(4).order_by("lane");
    let error = job().run(sink::each(|entry| handle(entry, 100))).await.unwrap_err();
    let position = error.summary().unwrap().position().millis();
    let first_run = std::mem::take(&mut *lanes.lock().unwrap());
    assert!(
        position < 100
            && (1..=position).all(|n| first_run[&(n % 5)].contains(&n))
            && first_run[&0].last() == Some(&95)
    );
    assert_eq!(
        job().run(sink::each(|entry| handle(entry, 0))).await.unwrap().delivered(),
        200 - position
    );
    assert!(first_run.values().chain(lanes.lock().unwrap().values()).all(|lane| lane.is_sorted()));
    assert_eq!(widest.load(Ordering::Relaxed), 4);
}

#[tokio::test]
async fn an_event_whose_first_entry_failed_is_not_a_duplicate() {
    let Rig { server, client, .. } = &Rig::start().await;
    server.add_entries("s", 2..=7);
    server.run("XADD s 8-0 event a/b");
    let mut keys = Vec::new();
    let replay =
        client.replay("s", ..).source("shop eu").key_field("event").dead_letter(|_, _| Ok(()));
    let summary = replay.for_each(|entry| match number(entry) {
        4 => Err(SinkError::new("no")),
        n => Ok(keys.push(format!("{n} {}", entry.idempotency_key()))),
    });
    assert_eq!(summary.await.unwrap().duplicates(), 2);
    assert_eq!(keys, ["2 shop%20eu/1", "5 shop%20eu/2", "6 shop%20eu/3", "8 shop%20eu/a%2Fb"]);
}
