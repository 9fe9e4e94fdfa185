//! One of the tasks that use Verdis and write down what it tells them.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};
use verdis::redis::Cmd;
use verdis::{Cause, Client, Durability, Operation, Verdict};

use crate::fleet::{CLIENTS, Clients, Fleet, Fleets, TIME_TO_SAY};
use crate::history::{Claim, Effect, History, Incident, Source, Word};
use crate::layout::{self, COUNTERS, Place, TAGS};
use crate::progress::Progress;
use crate::promises::{Promises, Teller};
use crate::servers::{Addresses, Topology};
use crate::totals::{Table, Totals};
use crate::workloads::{Job, PYTHON, Python, Session};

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
    SessionMulti,
    SessionPop,
    Proxy,
    ProxyPop,
    ImpatientProxy,
    Python,
    AsyncPython,
    ImpatientPython,
    PythonPop,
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
        (Self::SessionMulti, 4),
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
    const OF_PYTHON: &[Self] =
        &[Self::Python, Self::AsyncPython, Self::ImpatientPython, Self::PythonPop];
    /// Callers that do nothing else, since they mostly wait.
    const WORKERS: &[Self] = &[Self::SessionPop, Self::ProxyPop];
    const WORKERS_OF_EACH: usize = 4;
    pub(crate) const CALLERS: usize = 33 + Self::WORKERS.len() * Self::WORKERS_OF_EACH;

    pub(crate) fn all() -> Vec<Self> {
        let of_rust = Self::OF_LIBRARY.iter().chain(Self::OF_PROGRAM).map(|(workload, _)| workload);
        let has_python = std::env::var_os(PYTHON).is_some();
        of_rust
            .chain(Self::WORKERS)
            .chain(Self::OF_PYTHON.iter().filter(|_| has_python))
            .copied()
            .collect()
    }

    /// What one caller draws from, starting with the first. Only a few callers run the program, which
    /// takes a thousand times as long as a call.
    pub(crate) fn share_of(chosen: &[Self], caller: usize) -> Vec<Self> {
        let workers =
            Self::WORKERS.iter().cycle().take(Self::WORKERS.len() * Self::WORKERS_OF_EACH);
        let mut specialists = Self::OF_PYTHON.iter().chain(workers);
        let own = caller.checked_sub(Self::OF_PROGRAM.len()).and_then(|n| specialists.nth(n));
        if let Some(own) = own.filter(|own| chosen.contains(own)) {
            return vec![*own];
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
    pub(crate) fleets: Fleets,
}

impl Shared {
    /// Only the time after the faults counts. Until then, a loaded machine can hold a call up for long.
    pub(crate) async fn unless_hung<F: Future>(&self, future: F) -> Option<F::Output> {
        let limit = async {
            while !self.progress.is_over() {
                sleep(Duration::from_secs(1)).await;
            }
            sleep(HANG).await;
        };
        tokio::select! {
            biased;
            output = future => Some(output),
            () = limit => None,
        }
    }
}

pub(crate) struct Caller {
    number: usize,
    pub(crate) fleet: Arc<Fleet>,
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
    /// Replaced ones live on, since they may still have work to settle.
    pub(crate) retired_pythons: Vec<Python>,
    /// Effects of an FCALL, or of a block that has one.
    pub(crate) with_function: HashSet<Effect>,
    promises: Promises,
    dropped_futures: Arc<AtomicU64>,
}

impl Caller {
    pub(crate) fn new(number: usize, shared: Arc<Shared>, random: Rng) -> Self {
        let fleet = shared.fleets.newest();
        let [own, other] = clients_of(&fleet, number);
        Self {
            number,
            client: own.plain.clone(),
            session: Session::new(own, shared.progress.now()),
            other: other.plain.clone(),
            fleet,
            shared,
            random,
            history: History::default(),
            totals: Totals::default(),
            prepared: None,
            finished_jobs: Vec::new(),
            python: None,
            retired_pythons: Vec::new(),
            with_function: HashSet::new(),
            promises: Promises::default(),
            dropped_futures: Arc::default(),
        }
    }

    pub(crate) async fn work(mut self, workloads: Vec<Workload>) -> Self {
        let mut next = workloads.first().copied();
        while let Some(workload) = next {
            let known = self.history.claims.len();
            self.totals.add(Table::Calls, format!("{workload:?}"), 1);
            self.join_newest_fleet();
            self.call(workload).await;
            self.attribute(self.teller_of(workload));
            // Otherwise most operations would be spent on a server that is down.
            if !self.history.claims[known..].iter().any(|claim| claim.word.says_it_ran()) {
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
        if self.shared.addresses.waits && self.shared.addresses.replicas > 0 {
            sleep(TIME_TO_SAY).await;
            std::mem::take(&mut self.promises).mark(&mut self.history);
        }
        self
    }

    fn join_newest_fleet(&mut self) {
        let fleet = self.shared.fleets.newest();
        let [own, other] = clients_of(&fleet, self.number);
        if !std::ptr::eq(own, self.clients()) {
            let old =
                std::mem::replace(&mut self.session, Session::new(own, self.shared.progress.now()));
            self.history.orders.push(old.order);
        }
        self.client = own.plain.clone();
        self.other = other.plain.clone();
        self.fleet = fleet;
    }

    pub(crate) fn clients(&self) -> &Clients {
        clients_of(&self.fleet, self.number)[0]
    }

    /// All verdicts since the last call of this came from `teller`.
    pub(crate) fn attribute(&mut self, teller: Teller) {
        self.promises.attribute(&self.history, teller);
    }

    /// A workload that runs a process has named that already.
    fn teller_of(&self, workload: Workload) -> Teller {
        let [own, other] = clients_of(&self.fleet, self.number);
        let watched = match workload {
            Workload::SessionBatch
            | Workload::SessionTraits
            | Workload::SessionTransaction
            | Workload::SessionWatch
            | Workload::SessionMulti
            | Workload::SessionPop => vec![&own.session_fallbacks],
            Workload::Proxy => Vec::from_iter(self.fleet.proxy.iter().map(|one| &one.fallbacks)),
            Workload::ImpatientProxy => {
                Vec::from_iter(self.fleet.default_proxy.iter().map(|one| &one.fallbacks))
            }
            _ => vec![&own.plain_fallbacks, &other.plain_fallbacks],
        };
        Teller::Watched(watched.into_iter().cloned().collect())
    }

    async fn call(&mut self, workload: Workload) {
        let shared = self.shared.clone();
        let ended = match workload {
            Workload::PlainBatch => shared.unless_hung(self.batch(0)).await,
            Workload::OnceBatch => shared.unless_hung(self.batch(100)).await,
            Workload::MixedBatch => shared.unless_hung(self.batch(60)).await,
            Workload::Replacement => shared.unless_hung(self.replace()).await,
            Workload::Transaction => shared.unless_hung(self.transaction(false)).await,
            Workload::SessionBatch => shared.unless_hung(self.session_batch()).await,
            Workload::SessionWatch => shared.unless_hung(self.session_watch()).await,
            Workload::SessionTraits => shared.unless_hung(self.session_traits()).await,
            Workload::SessionTransaction => shared.unless_hung(self.transaction(true)).await,
            Workload::SessionMulti => shared.unless_hung(self.session_multi()).await,
            Workload::SessionPop => shared.unless_hung(self.session_pop()).await,
            Workload::ProxyPop => shared.unless_hung(self.proxy_pop()).await,
            Workload::PythonPop => shared.unless_hung(self.python_pop()).await,
            Workload::Proxy => shared.unless_hung(self.through_proxy()).await,
            Workload::ImpatientProxy => shared.unless_hung(self.impatiently_through_proxy()).await,
            Workload::ImpatientPython => shared.unless_hung(self.impatient_python_call()).await,
            Workload::Python => shared.unless_hung(self.python_call(false)).await,
            Workload::AsyncPython => shared.unless_hung(self.python_call(true)).await,
            Workload::Sequence => shared.unless_hung(self.sequence()).await,
            Workload::ReplayToRedis => shared.unless_hung(self.replay_to_redis()).await,
            Workload::ReplayToClosure => shared.unless_hung(self.replay_to_closure()).await,
            Workload::Follow => shared.unless_hung(self.follow()).await,
            Workload::BlindResend => shared.unless_hung(self.resend_blindly()).await,
            // Each run of the program has a limit of its own.
            Workload::Job => Some(self.job(false).await),
            Workload::OnceJob => Some(self.job(true).await),
            Workload::ReplayToStream => Some(self.replay_to_stream().await),
            Workload::ReplayToSql => Some(self.replay_to_sql().await),
            Workload::ConsumeToStream => Some(self.consume_to_stream().await),
            Workload::ConsumeToSql => Some(self.consume_to_sql().await),
        };
        self.history
            .incidents
            .extend(ended.is_none().then(|| Incident::Hung(format!("{workload:?}"))));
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

    /// Now and then, where there are replicas. It names them all, since any can be promoted.
    pub(crate) fn durability(&mut self) -> Option<Durability> {
        let replicas = self.shared.addresses.replicas as u32;
        let is_asked = self.one_in(8) && replicas > 0;
        is_asked.then(|| Durability::replicas(replicas).timeout(Duration::from_millis(50)))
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

/// A caller's own clients, and those that stand for another process.
fn clients_of(fleet: &Fleet, caller: usize) -> [&Clients; 2] {
    [caller, caller + 1 + caller / CLIENTS].map(|number| &*fleet.clients[number % CLIENTS])
}

/// The effect that an operation names last.
pub(crate) fn effect_of(op: Operation<'_>) -> Option<Effect> {
    str::from_utf8(op.arguments().last()?).ok()?.trim().parse().ok()
}

pub(crate) fn reported(source: Source, op: Operation<'_>) -> Claim {
    let word = match op.verdict() {
        Verdict::Confirmed if op.is_duplicate() => Word::Duplicate,
        Verdict::Confirmed => Word::Confirmed,
        Verdict::Failed if op.failure().unwrap().effects_possible() => Word::FailedWithEffects,
        Verdict::Failed => Word::Failed,
        Verdict::NotRun if op.cause() == Some(Cause::Voided) => Word::Voided,
        Verdict::NotRun => Word::NotRun,
        Verdict::Unknown
            if source == Source::Session && op.cause() == Some(Cause::ReplyNotKept) =>
        {
            Word::RanWithoutReply
        }
        Verdict::Unknown => Word::Unknown,
        Verdict::Unmet => panic!("{op:?} has no condition"),
    };
    Claim {
        reply: op.reply().and_then(verdis::Reply::as_int),
        must_survive: op.is_durable() == Some(true),
        is_told_fragile: op.is_durable() == Some(false),
        note: (word != Word::Confirmed || op.attempts() > 1)
            .then(|| format!("{op:?}, {} attempts", op.attempts()).into()),
        ..Claim::new(effect_of(op).unwrap(), source, word)
    }
}
