//! Plain batches under faults.

use std::time::Duration;

use testkit::{cmd, pipe};
use verdis::drill::Fault;
use verdis::redis::{self, Cmd};
use verdis::{Batch, Cause, Verdict};

use crate::support::{Rig, code, letters, until};

#[tokio::test]
async fn a_reply_held_past_the_timeout_is_unknown_for_every_caller() {
    let rig = Rig::with(|builder| builder.timeout(Duration::from_millis(400))).await;
    rig.server.run("SET x 1");
    rig.drill.inject(Fault::stall("INCR"));
    let (first, second) = tokio::join!(rig.client.run(cmd("INCR x")), rig.client.run(cmd("GET x")));
    assert_eq!((letters(&first) + &letters(&second)).as_str(), "UU");
    assert_eq!(first.get(0).unwrap().cause(), Some(Cause::Timeout));
    rig.settle(1).await;
    assert_eq!((rig.server.number("x"), rig.server.calls("incr")), (2, 1));
    assert_eq!(letters(&rig.client.run(cmd("GET x")).await), "C");
}

#[tokio::test]
async fn a_cut_leaves_at_most_a_window_unknown_and_sends_no_more() {
    let rig = Rig::with(|builder| builder.window(2)).await;
    rig.drill.inject(Fault::lose_reply("INCR"));
    let report = rig.client.run(pipe(&["INCR n"; 10])).await;
    rig.settle(1).await;
    assert_eq!((letters(&report).as_str(), rig.server.number("n")), ("UUNNNNNNNN", 2));
}

#[tokio::test]
async fn a_cut_ends_a_blocking_command_at_once() {
    let rig = Rig::start().await;
    let waiting = tokio::spawn(rig.client.run(cmd("BLPOP q 0")));
    until("it blocks", || rig.server.info("blocked_clients") == "1").await;
    rig.server.run("CLIENT KILL TYPE normal");
    assert_eq!(letters(&waiting.await.unwrap()), "U");
}

#[tokio::test]
async fn replies_before_a_cut_are_kept() {
    let rig = Rig::with(|builder| builder.window(5000)).await;
    rig.server.run("SET h16 text");
    let mut batch = Batch::new();
    (0..5000).for_each(|index| _ = batch.push(Cmd::hset(format!("h{index}"), "f", 1)));
    rig.drill.inject(Fault::lose_reply("HSET").after(4783));
    let report = rig.client.run(batch).await;
    rig.settle(1).await;
    assert_eq!(
        [Verdict::Confirmed, Verdict::Failed, Verdict::Unknown]
            .map(|verdict| report.count(verdict)),
        [4782, 1, 217]
    );
    assert_eq!(code(&report, 16), "WRONGTYPE");
    assert_eq!(report.to_result().unwrap_err().verdict(), Some(Verdict::Unknown));
}

#[tokio::test]
async fn a_dropped_future_never_hands_its_reply_to_another_caller() {
    let rig = Rig::start().await;
    rig.server.run("MSET foo 1 bar 2");
    for polls in 0..30 {
        let mut dropped = Box::pin(rig.client.run(cmd("GET foo")));
        for _ in 0..polls % 6 {
            tokio::select! { biased; _ = &mut dropped => break, () = tokio::task::yield_now() => {} }
        }
        drop(dropped);
        assert_eq!(rig.client.run(cmd("GET bar")).await.decode::<i64>().unwrap(), 2);
    }
    assert!(rig.server.calls("get") > 30, "some dropped GET was written");
}

#[tokio::test]
async fn a_dropped_future_finishes_its_half_written_group_and_withdraws_the_rest() {
    let rig = Rig::start().await;
    let client =
        verdis::Client::builder(rig.server.url()).window_bytes(1 << 30).connect().await.unwrap();
    assert_eq!(letters(&client.run(pipe(&["PING"]).atomic()).await), "C");
    let mut batch = Batch::new();
    batch.push_group(redis::pipe().set("big", vec![0_u8; 48 << 20]).incr("inside", 1));
    batch.push(cmd("INCR behind"));
    rig.server.signal("STOP");
    assert!(tokio::time::timeout(Duration::from_millis(100), client.run(batch)).await.is_err());
    rig.server.signal("CONT");
    let held: (Option<i64>, Option<i64>) =
        client.run(pipe(&["GET inside", "GET behind"])).await.decode().unwrap();
    assert_eq!(held, (Some(1), None));
}

/// Every operation bumps a counter of its own, so the server shows how often each ran.
fn mixed_batch() -> Batch {
    let mut batch = Batch::from(pipe(&["INCR c0", "LPUSH text x", "SETNX text x"]));
    batch.push_group(pipe(&["INCR c3", "INCR c4"]));
    batch.push_group(pipe(&["INCR c5", "GET"]));
    batch.push(cmd("INCR c7"));
    batch
}

#[tokio::test]
async fn a_cut_at_any_byte_never_gives_a_wrong_verdict() {
    for window in [2, 4096] {
        let rig = Rig::with(|builder| builder.window(window)).await;
        for fault in [Fault::cut_after_request_bytes, Fault::cut_after_reply_bytes] {
            for offset in 0.. {
                rig.server.run("FLUSHALL");
                rig.server.run("SET text x");
                // This opens the connection and probes MULTI, so that offsets count from the batch.
                until_connected(&rig).await;
                let fired = rig.drill.fired();
                rig.drill.inject(if offset % 2 == 0 {
                    fault(offset)
                } else {
                    fault(offset).reset()
                });
                let report = rig.client.run(mixed_batch()).await;
                rig.drill.disarm();
                rig.drill.settle().await;
                for (op, calm) in report.iter().zip("CFMCCNFC".chars()) {
                    let (count, letter) = (
                        rig.server.number(&format!("c{}", op.index())),
                        letters(&report).as_bytes()[op.index()] as char,
                    );
                    let is_true = match letter {
                        'U' => count <= 1,
                        'N' => count == 0,
                        _ => letter == calm && count == i64::from(letter == 'C'),
                    };
                    assert!(is_true, "window {window}, offset {offset}: {report:?}");
                }
                assert_eq!(rig.server.number("c3"), rig.server.number("c4"));
                if rig.drill.fired() == fired {
                    assert!(offset > 150 && letters(&report) == "CFMCCNFC");
                    break;
                }
            }
        }
    }
}

pub(crate) async fn until_connected(rig: &Rig) {
    while letters(&rig.client.run(pipe(&["PING"]).atomic()).await) != "C" {}
}

#[tokio::test]
async fn sliced_writes_change_nothing() {
    let rig = Rig::start().await;
    rig.server.run("SET text x");
    rig.drill.inject(Fault::slice_writes(1));
    assert_eq!(letters(&rig.client.run(mixed_batch()).await), "CFMCCNFC");
    assert!(rig.drill.unfired().is_empty());
}

#[tokio::test]
async fn only_what_the_caller_marks_is_resent_and_doubt_stays() {
    let rig = Rig::start().await;
    let mut batch = Batch::new();
    batch.push(cmd("SET a 1")).safe_to_resend();
    batch.push(cmd("SETNX b 1")).safe_to_resend();
    batch.push(cmd("SET c 1"));
    rig.drill.inject(Fault::lose_reply("SET"));
    let report = rig.client.run(batch).await;
    rig.settle(1).await;
    assert_eq!(letters(&report), "CUU");
    assert_eq!(report.iter().map(verdis::Operation::attempts).collect::<Vec<_>>(), [2, 2, 1]);
    assert_eq!(report.get(1).unwrap().cause(), Some(Cause::EarlierAttempt));
}

#[tokio::test]
async fn a_follow_up_carries_labels_attempts_and_doubt() {
    let rig = Rig::with(|builder| builder.window(1)).await;
    let mut batch = Batch::from(cmd("INCR n"));
    batch.push(cmd("SETNX lock 1")).label("lock-1");
    batch.push_group(pipe(&["INCR n", "INCR n"])).label("pair");
    rig.drill.inject(Fault::lose_reply("SETNX"));
    let report = rig.client.run(batch).await;
    rig.settle(1).await;
    assert_eq!(letters(&report), "CUNN");
    assert_eq!(
        report.follow_up(|op| op.verdict() != Verdict::Confirmed).unwrap_err().index(),
        Some(1)
    );
    assert_eq!(report.follow_up(|op| op.index() == 3).unwrap().len(), 2);

    let next = rig
        .client
        .run(report.follow_up_including_unknown(|op| op.verdict() != Verdict::Confirmed))
        .await;
    assert_eq!((letters(&next).as_str(), rig.server.number("n")), ("UCC", 3));
    let carried: Vec<_> = next.iter().map(|op| (op.op_id().unwrap(), op.attempts())).collect();
    assert_eq!(carried, [("lock-1", 2), ("pair", 1), ("pair", 1)]);
}
