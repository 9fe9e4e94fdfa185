//! A target loses a job's checkpoint before the job has had any entry confirmed.

use std::time::Duration;

use testkit::cmd;
use verdis::drill::Fault;
use verdis::replay::{Incomplete, Replay, Summary};
use verdis::{Client, Retry, Verdict};

use crate::replays::Memory;
use crate::support::{NO_RETRY, Rig, until};

const EVICT: &str = "DEL verdis:replay:j";

async fn rig(retry: Retry) -> Rig {
    let rig = Rig::with(|builder| builder.retry(retry)).await;
    rig.server.add_entries("s", 1..=30);
    rig
}

fn job(rig: &Rig) -> Replay {
    rig.direct.replay("s", ..).job("j").page_entries(10)
}

#[track_caller]
fn assert_refused_after_one_page(rig: &Rig, end: Result<Summary, Incomplete>) {
    assert_eq!(rig.server.entry_numbers("copy"), Vec::from_iter(1..=10));
    let end = end.unwrap_err();
    assert!(end.to_string().contains("lost this job's checkpoint"), "{end}");
}

#[tokio::test]
async fn a_run_does_not_repeat_a_first_page_whose_reply_was_lost() {
    let rig = rig(Retry::new().attempts(u32::MAX).deadline(Duration::from_secs(60))).await;
    rig.drill.inject(Fault::lose_reply("XADD"));
    // No resend gets through before the checkpoint is gone.
    rig.drill.inject(Fault::cut_before("XADD").times(u64::MAX));
    let running = tokio::spawn(job(&rig).run(rig.client.stream_sink("copy")));
    until("a resend is cut", || rig.drill.fired() >= 2).await;
    rig.server.run(EVICT);
    rig.drill.disarm();
    assert_refused_after_one_page(&rig, running.await.unwrap());
}

#[tokio::test]
async fn a_follower_does_not_repeat_it_after_an_outage() {
    let rig = rig(NO_RETRY).await;
    rig.drill.inject(Fault::lose_reply("XADD"));
    let direct = verdis::redis::Client::open(rig.server.url()).unwrap();
    let mut direct = Some(direct.get_connection().unwrap());
    let follower = job(&rig).follow(true).limit(30).on_progress(move |summary| {
        if let Some(mut direct) = direct.take_if(|_| summary.outage().is_some()) {
            cmd(EVICT).exec(&mut direct).unwrap();
        }
    });
    assert_refused_after_one_page(&rig, follower.run(rig.client.stream_sink("copy")).await);
}

#[tokio::test]
async fn the_next_run_does_not_repeat_it() {
    let (rig, store) = (rig(NO_RETRY).await, Memory::default());
    let run = || job(&rig).store(store.clone()).run(rig.client.stream_sink("copy"));
    rig.drill.inject(Fault::lose_reply("XADD"));
    assert_eq!(run().await.unwrap_err().error().verdict(), Some(Verdict::Unknown));
    rig.settle(1).await;
    rig.server.run(EVICT);
    for _ in 0..2 {
        assert_refused_after_one_page(&rig, run().await);
    }
}

#[tokio::test]
async fn the_run_after_a_crash_does_not_repeat_it() {
    let (rig, store) = (rig(NO_RETRY).await, Memory::default());
    let run = |to: &Client| job(&rig).store(store.clone()).run(to.stream_sink("copy"));
    rig.drill.inject(Fault::stall("XADD"));
    tokio::select! {
        end = run(&rig.client) => panic!("it ended without its reply: {end:?}"),
        () = until("the page has applied", || rig.server.query::<u64>("XLEN copy") > 0) => {}
    }
    rig.server.run(EVICT);
    assert_refused_after_one_page(&rig, run(&rig.direct).await);
}

#[tokio::test]
async fn a_job_whose_first_entry_failed_goes_on_with_an_emptied_target() {
    let (rig, store) = (rig(NO_RETRY).await, Memory::default());
    let run = || job(&rig).store(store.clone()).run(rig.client.stream_sink("copy"));
    rig.server.run("SET copy text");
    assert!(run().await.unwrap_err().to_string().contains("WRONGTYPE"));
    rig.server.run(&format!("{EVICT} copy"));
    run().await.unwrap();
    assert_eq!(rig.server.entry_numbers("copy"), Vec::from_iter(1..=30));
}
