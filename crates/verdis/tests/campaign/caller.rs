//! One of the tasks that use the library and write down what it tells them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::time::Duration;

use fastrand::Rng;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};
use verdis::{Cause, Client, Operation, Verdict};

use crate::history::{Claim, Effect, History, Source, Word};

/// Far above every timeout and retry budget, and below the minute that a fault may take to fire.
const HANG: Duration = Duration::from_secs(50);

/// What the tasks of an epoch share.
#[derive(Default)]
pub(crate) struct Progress {
    effects: AtomicI64,
    pub(crate) dropped_futures: AtomicU64,
    pub(crate) is_over: AtomicBool,
}

impl Progress {
    pub(crate) fn effects(&self) -> i64 {
        self.effects.load(Relaxed)
    }

    /// Effects that nobody has used. None is 0, which would leave no trace of a second run.
    pub(crate) fn take(&self, count: i64) -> Range<Effect> {
        let first = self.effects.fetch_add(count, Relaxed) + 1;
        first..first + count
    }
}

pub(crate) struct Caller {
    pub(crate) client: Client,
    /// Stands for another process, which sends duplicates and takes over.
    pub(crate) other: Client,
    pub(crate) url: String,
    pub(crate) progress: Arc<Progress>,
    pub(crate) random: Rng,
    pub(crate) history: History,
}

impl Caller {
    pub(crate) async fn work(mut self) -> History {
        while !self.progress.is_over.load(Relaxed) {
            let known = self.history.claims.len();
            let (what, ended) = match self.random.u8(..100) {
                0..20 => ("a plain batch", timeout(HANG, self.batch(0)).await),
                20..32 => ("a once batch", timeout(HANG, self.batch(100)).await),
                32..40 => ("a mixed batch", timeout(HANG, self.batch(60)).await),
                40..95 => ("a transaction", timeout(HANG, self.transaction()).await),
                95..98 => ("a replay to Redis", timeout(HANG, self.replay_to_redis()).await),
                _ => ("a replay to a closure", timeout(HANG, self.replay_to_closure()).await),
            };
            self.history.hung.extend(ended.err().map(|_| what));
            // Otherwise most operations would be spent on a server that is down.
            if self.history.claims[known..].iter().all(|claim| claim.word != Word::Confirmed) {
                self.wait_for_server().await;
            }
        }
        // Whatever the client still holds gets its chance to run before the truth is read.
        self.wait_for_server().await;
        self.history
    }

    pub(crate) async fn wait_for_server(&mut self) {
        let answered = async {
            while self.client.run(redis::cmd("DBSIZE")).await.to_result().is_err() {
                sleep(Duration::from_millis(5)).await;
            }
        };
        self.history.hung.extend(timeout(HANG, answered).await.err().map(|_| "reconnecting"));
    }

    pub(crate) fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    /// Now and then drops the future before it ends, and gives `None`.
    pub(crate) fn may_drop<F: Future>(
        &mut self,
        future: F,
    ) -> impl Future<Output = Option<F::Output>> + use<F> {
        let (drops, progress) = (self.one_in(30), self.progress.clone());
        let (turns, millis) = (self.random.u8(..6), self.random.u64(..60).saturating_sub(30));
        let patience = async move {
            for _ in 0..turns {
                yield_now().await;
            }
            if millis > 0 {
                sleep(Duration::from_millis(millis)).await;
            }
        };
        async move {
            tokio::select! {
                biased;
                output = future => Some(output),
                () = patience, if drops => {
                    progress.dropped_futures.fetch_add(1, Relaxed);
                    None
                }
            }
        }
    }
}

pub(crate) fn told(effect: Effect, source: Source, word: Word) -> Claim {
    Claim { effect, source, word, reply: None }
}

pub(crate) fn reported(effect: Effect, source: Source, op: Operation<'_>) -> Claim {
    let word = match op.verdict() {
        Verdict::Confirmed if op.is_duplicate() => Word::Duplicate,
        Verdict::Confirmed => Word::Confirmed,
        Verdict::Failed if op.failure().unwrap().effects_possible() => Word::FailedWithEffects,
        Verdict::Failed => Word::Failed,
        Verdict::NotRun if op.cause() == Some(Cause::Voided) => Word::Voided,
        Verdict::NotRun => Word::NotRun,
        Verdict::Unknown => Word::Unknown,
        Verdict::Unmet => panic!("effect {effect} has no condition, and is {op:?}"),
    };
    Claim { effect, source, word, reply: op.reply().and_then(verdis::Reply::as_int) }
}
