//! The blocking API, on plain threads and inside runtimes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use testkit::{Server, cmd, pipe};
use verdis::blocking::Client;
use verdis::redis::{Cmd, Commands};
use verdis::{Batch, Outcome, ReceiptState, Verdict};

fn increment(client: &Client) -> Outcome<i64> {
    client.transaction(["n"]).run(|tx| {
        let old = tx.get::<_, Option<i64>>("n")?.unwrap_or(0);
        tx.queue(Cmd::set("n", old + 1));
        Ok(old)
    })
}

fn use_everything() {
    let server = Server::start();
    let client = Client::connect(server.url()).unwrap();
    let report = client.run(pipe(&["INCR n", "LPUSH n x"]));
    let verdicts: Vec<_> = report.iter().map(|operation| operation.verdict()).collect();
    assert_eq!(verdicts, [Verdict::Confirmed, Verdict::Failed]);

    let mut batch = Batch::new();
    batch.push(cmd("INCR n")).once("pay");
    let is_duplicate = || client.run(batch.clone()).get(0).unwrap().is_duplicate();
    assert_eq!([is_duplicate(), is_duplicate()], [false, true]);
    assert_eq!(client.receipt("pay").unwrap().unwrap().state(), ReceiptState::Applied);
    assert_eq!(increment(&client).into_result().unwrap(), 2);

    let mut stream = client.stream();
    let mut reports: Vec<_> = (0..5000).filter_map(|_| stream.send(cmd("INCR m"))).collect();
    reports.extend(stream);
    assert_eq!((reports.len(), server.number("m")), (5000, 5000));

    server.add_entries("s", 1..=300);
    let summary = client.replay("s", ..).page_entries(7).for_each(|entry| {
        client.run(Cmd::rpush("seen", entry.get("n"))).to_result()?;
        Ok(())
    });
    assert_eq!(summary.unwrap().delivered(), 300);
    assert!(server.query::<Vec<u64>>("LRANGE seen 0 -1").into_iter().eq(1..=300));
    client.replay("s", ..).job("copy").run(client.stream_sink("copy")).unwrap();
    assert!(server.entry_numbers("copy").into_iter().eq(1..=300));
}

#[test]
fn it_works_on_a_plain_thread() {
    use_everything();
}

#[tokio::test]
async fn it_works_inside_a_single_threaded_runtime() {
    use_everything();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn it_works_inside_a_task() {
    tokio::spawn(async { use_everything() }).await.unwrap();
}

#[test]
fn threads_share_a_client_and_lose_no_update() {
    let server = Server::start();
    let client = Client::connect(server.url()).unwrap();
    let commits = |client: &Client| {
        (0..50).filter(|_| matches!(increment(client), Outcome::Committed { .. })).count()
    };
    let total: usize = std::thread::scope(|scope| {
        [(); 6].map(|()| scope.spawn(|| commits(&client))).map(|thread| thread.join().unwrap())
    })
    .iter()
    .sum();
    assert!(total > 0 && server.number("n") == total as i64);
}

#[test]
fn reads_in_pipelines_are_watched_and_a_panic_frees_the_connection() {
    let server = Server::start();
    let client = Client::builder(server.url()).pool_size(1).connect_blocking().unwrap();
    server.run("MSET a 1 b 2");
    let outcome = client.transaction(["sum"]).run(|tx| {
        let plain: (i64, i64) = pipe(&["GET a", "GET b"]).query(tx)?;
        let atomic: (i64, i64) = pipe(&["GET b", "GET a"]).atomic().query(tx)?;
        if tx.attempt() == 1 {
            server.run("SET b 5");
        }
        tx.queue(Cmd::set("sum", plain.0 + plain.1));
        Ok((plain, atomic))
    });
    assert_eq!(outcome.attempts().len(), 2);
    assert_eq!((outcome.into_result().unwrap(), server.number("sum")), (((1, 5), (5, 1)), 6));

    let broken = || client.transaction(["n"]).run::<()>(|_| panic!("in the closure"));
    assert!(catch_unwind(AssertUnwindSafe(broken)).is_err());
    assert_eq!(increment(&client).into_result().unwrap(), 0);
}

#[test]
fn a_replay_stops_when_asked() {
    let server = Server::start();
    server.add_entries("s", 1..=100_000);
    let stop = Arc::new(AtomicBool::new(false));
    let asked = stop.clone();
    let replay = Client::connect(server.url()).unwrap().replay("s", ..).rate(100);
    let summary = replay.stop_when(move || asked.load(Ordering::Relaxed)).for_each(|_| {
        stop.store(true, Ordering::Relaxed);
        Ok(())
    });
    let summary = summary.unwrap();
    assert!(!summary.is_finished() && summary.delivered() > 0);
}

#[tokio::test]
async fn a_call_from_async_code_stays_on_its_thread() {
    let server = Server::start();
    server.add_entries("s", 1..=300);
    let (client, caller) = (Client::connect(server.url()).unwrap(), std::thread::current().id());
    let outer = client.replay("s", ..).limit(2).for_each(|_| {
        let inner = client.replay("s", ..).for_each(|_| {
            assert_eq!(std::thread::current().id(), caller);
            Ok(client.run(cmd("INCR n")).to_result()?)
        });
        assert_eq!(inner.unwrap().delivered(), 300);
        Ok(())
    });
    assert_eq!((outer.unwrap().delivered(), server.number("n")), (2, 600));
}
