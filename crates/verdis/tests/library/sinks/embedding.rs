//! Replays inside another program: its own sinks, stopping, and dry runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use verdis::drill::Fault;
use verdis::replay::sink::{self, BoxSink, Sqlite};
use verdis::replay::{Page, Replay, Sink, SinkError, Store};
use verdis::{Cause, Client, Verdict};

use super::number;
use crate::replays::{Memory, stream_of};
use crate::support::{Rig, until};

/// Loses the answer to its first commit of entries.
struct LosesItsAnswer;

impl Sink for LosesItsAnswer {
    fn keeps_checkpoint(&self) -> bool {
        true
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        page.entries().next().map_or(Ok(()), |_| Err(SinkError::new("no answer").in_doubt()))
    }
}

#[tokio::test]
async fn sinks_can_be_boxed_and_one_can_report_a_commit_in_doubt() {
    let (server, client) = stream_of(3).await;
    let mut verdicts = Vec::new();
    for sink in [BoxSink::new(client.stream_sink("copy")), BoxSink::new(LosesItsAnswer)] {
        let end = tokio::spawn(client.replay("s", ..).job("j").run(sink)).await.unwrap();
        verdicts.push(end.err().map(|end| end.error().verdict()));
    }
    assert_eq!(
        (verdicts, server.entry_numbers("copy")),
        (vec![None, Some(Some(Verdict::Unknown))], vec![1, 2, 3])
    );
}

fn stoppable(replay: Replay) -> (Replay, Arc<Notify>) {
    let stop = Arc::new(Notify::new());
    let signal = stop.clone().notified_owned();
    (replay.stop_on(signal).stop_grace(Duration::from_millis(20)), stop)
}

#[tokio::test]
async fn a_stalled_handler_does_not_keep_a_stopped_replay_from_its_summary() {
    let ((_server, client), store) = (stream_of(10).await, Memory::default());
    let job = || client.replay("s", ..).job("j").store(store.clone());
    let (replay, stop) = stoppable(job());
    let handle = async |entry| {
        if number(&entry) == 4 {
            stop.notify_one();
            std::future::pending::<()>().await;
        }
        Ok(())
    };
    let end = replay.run(sink::each(&handle)).await.unwrap_err();
    assert_eq!((end.error().cause(), end.error().verdict()), (Cause::Cancelled, None));
    assert_eq!(end.summary().unwrap().delivered(), 3);
    assert_eq!(job().for_each(|_| Ok(())).await.unwrap().delivered(), 7);
}

#[tokio::test]
async fn a_stalled_server_does_not_keep_a_stopped_replay_from_its_summary() {
    for (command, skipped, verdict) in [("XADD", 10, Some(Verdict::Unknown)), ("XRANGE", 1, None)] {
        let rig = Rig::with(|builder| builder.timeout(Duration::from_secs(3600))).await;
        rig.server.add_entries("s", 1..=30);
        rig.drill.inject(Fault::stall(command).after(skipped));
        let job = |client: &Client| client.replay("s", ..).job("j").page_entries(10);
        let (replay, stop) = stoppable(job(&rig.client));
        let running = tokio::spawn(replay.run(rig.client.stream_sink("copy")));
        until("it stalls", || rig.drill.fired() == 1 && rig.server.query::<u64>("XLEN copy") >= 10)
            .await;
        stop.notify_one();
        match running.await.unwrap() {
            Ok(summary) => assert_eq!((summary.delivered(), verdict), (10, None)),
            // On a loaded machine, the grace can also run out on a page that was not stalled.
            Err(end) => {
                assert!(verdict.is_none() || end.error().verdict() == verdict);
                assert!(end.error().cause() == Cause::Cancelled && end.summary().is_some());
            }
        }
        job(&rig.direct).run(rig.direct.stream_sink("copy")).await.unwrap();
        assert!(rig.server.entry_numbers("copy").into_iter().eq(1..=30));
    }
}

#[test]
fn a_slow_closure_saves_and_stops_between_entries() {
    let (server, mut store) = (testkit::Server::start(), Memory::default());
    server.add_entries("s", 1..=500);
    let client = verdis::blocking::Client::connect(server.url()).unwrap();
    let is_saved = Arc::new(AtomicBool::new(false));
    let should_stop = is_saved.clone();
    let replay = client.replay("s", ..).job("j").store(store.clone());
    let summary = replay.stop_when(move || should_stop.load(Ordering::Relaxed)).for_each(|entry| {
        if number(entry) > 130 {
            std::thread::sleep(Duration::from_millis(110));
        }
        Ok(is_saved.store(store.peek("j")?.unwrap().position().millis() > 130, Ordering::Relaxed))
    });
    assert!((131..160).contains(&summary.unwrap().delivered()));
}

#[tokio::test]
async fn a_dry_run_counts_what_the_job_would_deliver_wherever_its_checkpoint_is() {
    let folder = tempfile::tempdir().unwrap();
    let (server, client) = stream_of(0).await;
    let add = |numbers: std::ops::RangeInclusive<u64>| {
        numbers.for_each(|n| server.run(&format!("XADD s {n}-0 event {}", n % 12)));
    };
    let sinks = [
        BoxSink::new(sink::each(|_| async { Ok(()) })),
        BoxSink::new(client.stream_sink("copy")),
        BoxSink::new(Sqlite::with(folder.path().join("db"), |_, _| Ok(())).unwrap()),
    ];
    for mut sink in sinks {
        server.run("DEL s");
        add(1..=10);
        let store = (!sink.keeps_checkpoint()).then(Memory::default);
        let job = || {
            let replay = client.replay("s", ..).job("j").key_field("event").catch_up(true);
            store.clone().into_iter().fold(replay, Replay::store)
        };
        assert_eq!(job().dry_run_for(&mut sink).await.unwrap().delivered(), 10);
        assert_eq!(job().run(&mut sink).await.unwrap().delivered(), 10);
        assert_eq!(job().dry_run_for(&mut sink).await.unwrap().delivered(), 0);
        add(11..=20);
        let (dry, real) =
            (job().dry_run_for(&mut sink).await.unwrap(), job().run(&mut sink).await.unwrap());
        assert_eq!(
            [dry, real].map(|summary| (summary.delivered(), summary.duplicates())),
            [(2, 8); 2]
        );
    }
}

/// While the runtime's only thread for blocking work is taken, the archive cannot be read, unless it is
/// read on the thread that serves connections.
#[test]
fn an_archive_is_not_read_on_the_thread_that_serves_connections() {
    let (server, folder) = (testkit::Server::start(), tempfile::tempdir().unwrap());
    server.add_entries("s", 1..=10);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().max_blocking_threads(1).build().unwrap().block_on(async {
        let (client, path) =
            (Client::connect(server.url()).await.unwrap(), folder.path().join("a"));
        client.replay("s", ..).run(sink::JsonFile::new(&path)).await.unwrap();
        let (release, released) = std::sync::mpsc::channel::<()>();
        let mut released = Some(released);
        // The first report comes after the file was checked, and before its first page is read.
        let replay = client.replay("s", ..).archive(path).on_progress(move |_| {
            _ = released
                .take()
                .map(|released| tokio::task::spawn_blocking(move || released.recv()));
        });
        let mut running = tokio::spawn(replay.for_each(|_| Ok(())));
        assert!(tokio::time::timeout(Duration::from_millis(300), &mut running).await.is_err());
        drop(release);
        assert_eq!(running.await.unwrap().unwrap().delivered(), 10);
    });
}
