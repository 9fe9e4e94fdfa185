//! A follower of two streams that are written meanwhile, to Redis exactly once.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use testkit::cmd;
use tokio::time::sleep;
use verdis::replay::{Incomplete, StreamId};
use verdis::{Cause, Client, Verdict};

use crate::caller::Caller;
use crate::history::{Claim, Effect, Incident, Source, Word};

const PAUSE: Duration = Duration::from_millis(10);
/// After a failover, the follower may wait for entries that are gone. It gets so long to finish.
const PATIENCE: Duration = Duration::from_secs(3);

/// Each entry has an id of its own choosing, so sending it again adds nothing.
async fn produce(client: &Client, keys: &[String; 2], first: Effect, count: u64) {
    for (effect, place) in (first..).zip(0..count * 2) {
        let add = format!("XADD {} {}-0 n {effect}", keys[place as usize % 2], place / 2 + 1);
        loop {
            let report = client.run(cmd(&add)).await;
            let op = report.get(0).unwrap();
            let is_there = op.failure().is_some_and(|failure| failure.code() == "ERR");
            if op.verdict() == Verdict::Confirmed || is_there {
                break;
            }
            sleep(PAUSE).await;
        }
    }
}

impl Caller {
    pub(crate) async fn follow(&mut self) {
        let (began, count, target) = (self.progress().now(), self.random.u64(1..20), self.place(0));
        let effects = self.progress().take(count as i64 * 2);
        let job = format!("follow-{}", effects.start);
        let keys = ["a", "b"].map(|name| format!("{{tag{}}}:{job}:{name}", self.place(0).tag));
        let is_produced = Arc::new(AtomicBool::new(false));
        let (client, other, shared) =
            (self.client.clone(), self.other.clone(), self.shared.clone());
        let producer = async {
            produce(&other, &keys, effects.start, count).await;
            is_produced.store(true, SeqCst);
        };
        let follow = || {
            let (shared, is_produced) = (shared.clone(), is_produced.clone());
            let give_up = async move {
                while !(is_produced.load(SeqCst) && shared.progress.has_failed_over_since(began)) {
                    sleep(PAUSE).await;
                }
                sleep(PATIENCE).await;
            };
            let sink = client.commands_sink(target.list(0), move |entry, batch| {
                Ok(_ = batch.push(target.write(entry.text("n").unwrap().parse()?)))
            });
            let replay = client.replay_streams(&keys, ..=StreamId::new(count, 0));
            replay.job(&job).follow(true).stop_on(give_up).run(sink)
        };
        // An outage ends it only before its first page and after its last.
        let is_at_an_end = |early: &Incomplete| {
            let is_midway = |summary: &verdis::replay::Summary| {
                summary.delivered() > 0 && summary.position().millis() < count
            };
            early.error().cause() != Cause::Gap && !early.summary().is_some_and(is_midway)
        };
        let follower = async {
            loop {
                match follow().await {
                    Err(early)
                        if is_at_an_end(&early)
                            && !shared.progress.has_failed_over_since(began) =>
                    {
                        sleep(PAUSE).await;
                    }
                    result => break result,
                }
            }
        };
        let ((), result) = tokio::join!(producer, follower);
        let is_whole = !self.progress().has_failed_over_since(began);
        if is_whole && !result.as_ref().is_ok_and(|summary| summary.is_finished()) {
            self.history.incidents.push(Incident::BadExit(format!("a follower ended: {result:?}")));
        }
        let word = if is_whole { Word::Confirmed } else { Word::Unknown };
        self.history.claims.extend(effects.clone().map(|e| Claim::new(e, Source::RedisSink, word)));
        for stream in 0..2 {
            let own: Vec<_> = effects.clone().skip(stream).step_by(2).collect();
            self.history.chains.extend(is_whole.then(|| own.clone()));
            self.history.orders.push(own);
        }
    }
}
