//! One of the tasks that use Verdis and write down what it tells them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};
use verdis::redis::Cmd;
use verdis::{Cause, Client, Durability, Operation, Verdict};

use crate::history::{Claim, Effect, History, Incident, Source, Word};
use crate::layout::{self, COUNTERS, Place, TAGS};
use crate::progress::Progress;
use crate::servers::{Addresses, Topology};
use crate::totals::{Table, Totals};
use crate::workloads::{Job, PYTHON, Proxy, Python, Session};

/// Far above every timeout and retry budget.
pub(crate) const HANG: Duration = Duration::from_secs(55);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Workload {
    PlainBatch,
    OnceBatch,
    MixedBatch,
    Replacement,
    Transaction,
    Sequence,
    SessionBatch,
    SessionTraits,
    SessionTransaction,
    SessionWatch,
    Proxy,
    ImpatientProxy,
    Python,
    AsyncPython,
    ImpatientPython,
    ReplayToRedis,
    ReplayToClosure,
    Follow,
    Job,
    OnceJob,
    ReplayToStream,
    ReplayToSql,
    ConsumeToStream,
    ConsumeToSql,
    /// Not Verdis, but what it replaces.
    BlindResend,
}

impl Workload {
    const OF_LIBRARY: &[(Self, usize)] = &[
        (Self::PlainBatch, 22),
        (Self::OnceBatch, 10),
        (Self::MixedBatch, 8),
        (Self::Replacement, 6),
        (Self::Transaction, 30),
        (Self::Sequence, 4),
        (Self::SessionBatch, 14),
        (Self::SessionTraits, 14),
        (Self::SessionTransaction, 6),
        (Self::SessionWatch, 6),
        (Self::Proxy, 5),
        (Self::ImpatientProxy, 8),
        (Self::ReplayToRedis, 2),
        (Self::ReplayToClosure, 1),
        (Self::Follow, 1),
    ];
    const OF_PROGRAM: &[(Self, usize)] = &[
        (Self::OnceJob, 6),
        (Self::Job, 2),
        (Self::ReplayToStream, 1),
        (Self::ReplayToSql, 1),
        (Self::ConsumeToStream, 1),
        (Self::ConsumeToSql, 1),
    ];
    /// Each has a caller of its own.
    const OF_PYTHON: &[Self] = &[Self::Python, Self::AsyncPython, Self::ImpatientPython];

    pub(crate) fn all() -> Vec<Self> {
        let of_rust = Self::OF_LIBRARY.iter().chain(Self::OF_PROGRAM).map(|(workload, _)| workload);
        let has_python = std::env::var_os(PYTHON).is_some();
        of_rust.chain(Self::OF_PYTHON.iter().filter(|_| has_python)).copied().collect()
    }

    pub(crate) fn fits(self, topology: Topology) -> bool {
        !matches!(self, Self::Proxy | Self::ImpatientProxy) || topology != Topology::Cluster
    }

    /// What one caller draws from, starting with the first. Only a few callers run the program, which
    /// takes a thousand times as long as a call.
    pub(crate) fn share_of(chosen: &[Self], caller: usize) -> Vec<Self> {
        let python =
            caller.checked_sub(Self::OF_PROGRAM.len()).and_then(|n| Self::OF_PYTHON.get(n));
        if let Some(python) = python.filter(|python| chosen.contains(python)) {
            return vec![*python];
        }
        let table =
            if caller < Self::OF_PROGRAM.len() { Self::OF_PROGRAM } else { Self::OF_LIBRARY };
        let mut weights: Vec<_> = table.iter().filter(|(one, _)| chosen.contains(one)).collect();
        if weights.is_empty() {
            let is_program = |one: &Self| Self::OF_PROGRAM.iter().any(|(own, _)| own == one);
            let is_light = |one: &Self| !is_program(one) && !Self::OF_PYTHON.contains(one);
            return chosen.iter().copied().filter(is_light).collect();
        }
        let turn = caller % weights.len();
        weights.rotate_left(turn);
        weights.iter().flat_map(|&&(workload, count)| vec![workload; count]).collect()
    }
}

pub(crate) struct Shared {
    pub(crate) addresses: Addresses,
    pub(crate) progress: Progress,
    /// The effect that impatient callers send again and again, each time as a new write.
    pub(crate) repeated: Effect,
    pub(crate) proxy: Option<Proxy>,
    pub(crate) default_proxy: Option<Proxy>,
}

/// Several callers share these, and so their connections.
#[derive(Clone)]
pub(crate) struct Clients {
    pub(crate) plain: Client,
    pub(crate) session: Session,
}

pub(crate) struct Caller {
    pub(crate) client: Client,
    /// Stands for another process, which sends duplicates and takes over.
    pub(crate) other: Client,
    pub(crate) session: Session,
    pub(crate) shared: Arc<Shared>,
    pub(crate) random: Rng,
    pub(crate) history: History,
    pub(crate) totals: Totals,
    /// A list that exists, for the next replacement.
    pub(crate) prepared: Option<(Place, String)>,
    /// They are judged at the end, when no failover can take their lines any more.
    pub(crate) finished_jobs: Vec<Job>,
    pub(crate) python: Option<Python>,
    dropped_futures: Arc<AtomicU64>,
}

impl Caller {
    pub(crate) fn new(own: Clients, other: Client, shared: Arc<Shared>, random: Rng) -> Self {
        Self {
            client: own.plain,
            session: own.session,
            other,
            shared,
            random,
            history: History::default(),
            totals: Totals::default(),
            prepared: None,
            finished_jobs: Vec::new(),
            python: None,
            dropped_futures: Arc::default(),
        }
    }

    pub(crate) async fn work(mut self, workloads: Vec<Workload>) -> (History, Totals) {
        let mut next = workloads.first().copied();
        while let Some(workload) = next {
            let known = self.history.claims.len();
            self.totals.add(Table::Calls, format!("{workload:?}"), 1);
            self.call(workload).await;
            // Otherwise most operations would be spent on a server that is down.
            if self.history.claims[known..].iter().all(|claim| claim.word > Word::Duplicate) {
                sleep(Duration::from_millis(30)).await;
            }
            next = self.random.choice(&workloads).copied().filter(|_| !self.progress().is_over());
        }
        self.close_jobs().await;
        self.history.orders.push(std::mem::take(&mut self.session.order));
        // The client must find every master again, and so sends whatever it still holds.
        if timeout(HANG, self.wait_for_servers()).await.is_err() {
            self.history.incidents.push(Incident::Hung("reconnecting".into()));
        }
        self.totals.add(Table::Faults, "DroppedFuture", self.dropped_futures.load(Relaxed));
        (self.history, self.totals)
    }

    async fn call(&mut self, workload: Workload) {
        let ended = match workload {
            Workload::PlainBatch => timeout(HANG, self.batch(0)).await,
            Workload::OnceBatch => timeout(HANG, self.batch(100)).await,
            Workload::MixedBatch => timeout(HANG, self.batch(60)).await,
            Workload::Replacement => timeout(HANG, self.replace()).await,
            Workload::Transaction => timeout(HANG, self.transaction(false)).await,
            Workload::SessionBatch => timeout(HANG, self.session_batch()).await,
            Workload::SessionWatch => timeout(HANG, self.session_watch()).await,
            Workload::SessionTraits => timeout(HANG, self.session_traits()).await,
            Workload::SessionTransaction => timeout(HANG, self.transaction(true)).await,
            Workload::Proxy => timeout(HANG, self.through_proxy()).await,
            Workload::ImpatientProxy => timeout(HANG, self.impatiently_through_proxy()).await,
            Workload::ImpatientPython => timeout(HANG, self.impatient_python_call()).await,
            Workload::Python => timeout(HANG, self.python_call(false)).await,
            Workload::AsyncPython => timeout(HANG, self.python_call(true)).await,
            Workload::Sequence => timeout(HANG, self.sequence()).await,
            Workload::ReplayToRedis => timeout(HANG, self.replay_to_redis()).await,
            Workload::ReplayToClosure => timeout(HANG, self.replay_to_closure()).await,
            Workload::Follow => timeout(HANG, self.follow()).await,
            Workload::BlindResend => timeout(HANG, self.resend_blindly()).await,
            // Each run of the program has a limit of its own.
            Workload::Job => Ok(self.job(false).await),
            Workload::OnceJob => Ok(self.job(true).await),
            Workload::ReplayToStream => Ok(self.replay_to_stream().await),
            Workload::ReplayToSql => Ok(self.replay_to_sql().await),
            Workload::ConsumeToStream => Ok(self.consume_to_stream().await),
            Workload::ConsumeToSql => Ok(self.consume_to_sql().await),
        };
        self.history.incidents.extend(ended.err().map(|_| Incident::Hung(format!("{workload:?}"))));
    }

    async fn wait_for_servers(&self) {
        for tag in 0..TAGS {
            while self.client.run(Cmd::exists(layout::counter(tag))).await.to_result().is_err() {
                sleep(Duration::from_millis(10)).await;
            }
        }
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.shared.progress
    }

    pub(crate) fn topology(&self) -> Topology {
        self.shared.addresses.topology
    }

    pub(crate) fn one_in(&mut self, times: u32) -> bool {
        self.random.u32(..times) == 0
    }

    pub(crate) fn database(&mut self) -> i64 {
        *self.random.choice(layout::databases(self.topology())).unwrap()
    }

    pub(crate) fn place(&mut self, database: i64) -> Place {
        Place { tag: self.random.usize(..TAGS), database }
    }

    /// The tag of one of the counters in that database.
    pub(crate) fn counter_in(&mut self, database: i64) -> usize {
        let topology = self.topology();
        let tags = (0..COUNTERS).filter(|&tag| layout::counter_database(topology, tag) == database);
        self.random.choice(Vec::from_iter(tags)).unwrap()
    }

    /// Now and then, where there is a replica. It is the one that a failover promotes.
    pub(crate) fn durability(&mut self) -> Option<Durability> {
        let is_asked = self.one_in(8) && self.topology() != Topology::Standalone;
        is_asked.then(|| Durability::replicas(1).timeout(Duration::from_millis(50)))
    }

    /// Now and then drops the future before it ends, and gives `None`.
    pub(crate) fn may_drop<F: Future>(
        &mut self,
        future: F,
    ) -> impl Future<Output = Option<F::Output>> + use<F> {
        let (drops, dropped) = (self.one_in(30), self.dropped_futures.clone());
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
                    dropped.fetch_add(1, Relaxed);
                    None
                }
            }
        }
    }
}

/// The effect that an operation names last.
pub(crate) fn effect_of(op: Operation<'_>) -> Option<Effect> {
    str::from_utf8(op.arguments().last()?).ok()?.parse().ok()
}

pub(crate) fn reported(source: Source, op: Operation<'_>) -> Claim {
    let word = match op.verdict() {
        Verdict::Confirmed if op.is_duplicate() => Word::Duplicate,
        Verdict::Confirmed => Word::Confirmed,
        Verdict::Failed if op.failure().unwrap().effects_possible() => Word::FailedWithEffects,
        Verdict::Failed => Word::Failed,
        Verdict::NotRun if op.cause() == Some(Cause::Voided) => Word::Voided,
        Verdict::NotRun => Word::NotRun,
        Verdict::Unknown => Word::Unknown,
        Verdict::Unmet => panic!("{op:?} has no condition"),
    };
    Claim {
        reply: op.reply().and_then(verdis::Reply::as_int),
        must_survive: op.is_durable() == Some(true),
        note: (word != Word::Confirmed || op.attempts() > 1)
            .then(|| format!("{op:?}, {} attempts", op.attempts()).into()),
        ..Claim::new(effect_of(op).unwrap(), source, word)
    }
}
