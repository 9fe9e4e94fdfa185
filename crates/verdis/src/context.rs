//! What all the clones of one client share.

use std::hash::{BuildHasher, RandomState};
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::SystemTime;

use crate::audit::Audit;
use crate::client::LostState;
use crate::connection::{Budget, lock};
use crate::courier::Sessions;
use crate::receipt::Receipts;
use crate::stats::Counters;
use crate::topology::Topology;
use crate::verdict::{Cause, Error, Redactor, Scripts};

/// Leads to the client's [`State`] for the current process. A forked child gets a new one, since it
/// must share neither sockets nor ids with its parent.
pub(crate) struct Context {
    state: PerProcess<State>,
    make: Arc<MakeState>,
    database: i64,
}

type MakeState = dyn Fn(i64) -> State + Send + Sync;

impl Context {
    /// `make` takes the default database.
    pub(crate) fn new(database: i64, make: impl Fn(i64) -> State + Send + Sync + 'static) -> Self {
        Self { state: PerProcess::new(make(database)), make: Arc::new(make), database }
    }

    /// The same settings with another default database, for handles that have sent SELECT.
    pub(crate) async fn in_database(self: &Arc<Self>, database: i64) -> Result<Arc<Self>, Error> {
        let among = |all: &[Arc<Self>]| all.iter().find(|one| one.database == database).cloned();
        let known = among(std::slice::from_ref(self)).or_else(|| among(&lock(&self.selected)));
        if let Some(known) = known {
            return Ok(known);
        }
        let (scripts, counters) = (self.scripts.clone(), self.counters.clone());
        let state = State { scripts, counters, ..(self.make)(database) };
        let new =
            Arc::new(Self { state: PerProcess::new(state), make: self.make.clone(), database });
        self.persist(|| new.topology.routes()).await?;
        let mut selected = lock(&self.selected);
        Ok(among(&selected).unwrap_or_else(|| selected.push_mut(new).clone()))
    }

    /// The same settings with no connection shared, for a thread that has its own runtime.
    pub(crate) fn with_own_connections(&self) -> State {
        (self.make)(self.database)
    }
}

impl Deref for Context {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.state.get(&|| self.with_own_connections())
    }
}

pub(crate) struct State {
    pub(crate) topology: Arc<Topology>,
    pub(crate) receipts: Receipts,
    pub(crate) audit: Audit,
    pub(crate) actor: Option<Arc<str>>,
    pub(crate) redactor: Redactor,
    pub(crate) ids: Ids,
    pub(crate) scripts: Arc<Mutex<Scripts>>,
    pub(crate) sessions: Sessions,
    pub(crate) counters: Arc<Counters>,
    pub(crate) exactly_once: bool,
    pub(crate) allows_at_most_once: bool,
    pub(crate) lost_state: LostState,
    /// One for each other database that a handle has selected.
    pub(crate) selected: Mutex<Vec<Arc<Context>>>,
}

impl State {
    /// Runs a step that writes nothing. With sessions, it rides out a fault as a write would.
    pub(crate) async fn persist<T, F: Future<Output = Result<T, Error>>>(
        &self,
        step: impl Fn() -> F,
    ) -> Result<T, Error> {
        let mut budget = Budget::start(self.topology.retry());
        loop {
            match step().await {
                Err(error)
                    if self.exactly_once
                        && error.cause().is_transient()
                        && budget.pause().await =>
                {
                    self.topology.current_routes().inspect(|routes| routes.mark_stale());
                }
                result => return result,
            }
        }
    }

    /// The receipts of ids that a session made up need only outlast its retries.
    pub(crate) fn receipts_for(&self, are_ids_private: bool) -> Receipts {
        let brief = self
            .topology
            .retry()
            .longest()
            .saturating_mul(4)
            .max(std::time::Duration::from_secs(300));
        let ttl = if are_ids_private { self.receipts.ttl.min(brief) } else { self.receipts.ttl };
        self.receipts.clone().ttl(ttl)
    }

    /// A redactor that uses the command table if it is loaded by now.
    pub(crate) fn redactor(&self) -> Redactor {
        self.redactor.with_table(self.topology.loaded_table())
    }
}

/// Numbers that differ between calls, also across processes: a receipt records which call wrote it.
pub(crate) struct Ids(AtomicU64);

impl Ids {
    pub(crate) fn new() -> Result<Self, Error> {
        let start = getrandom::u64().map_err(|error| {
            Error::new(Cause::Unsupported, format_args!("no randomness: {error}"))
        })?;
        Ok(Self(AtomicU64::new(start)))
    }

    /// Another run of numbers, far from this one and different in every process.
    pub(crate) fn for_this_process(&self) -> Self {
        let source = (self.next(), std::process::id(), SystemTime::now());
        Self(AtomicU64::new(RandomState::new().hash_one(source)))
    }

    pub(crate) fn next(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }
}

/// A value that a forked child replaces with its own. It takes no lock, because a lock that another
/// thread holds during a fork stays locked in the child for ever.
pub(crate) struct PerProcess<T> {
    maker: forkguard::Guard,
    /// `None` only while it is being dropped.
    value: Option<T>,
    in_child: OnceLock<Box<Self>>,
}

impl<T> PerProcess<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { maker: forkguard::new(), value: Some(value), in_child: OnceLock::new() }
    }

    #[inline]
    pub(crate) fn get(&self, make: &impl Fn() -> T) -> &T {
        match &self.value {
            Some(value) if !self.maker.clone().detected_fork() => value,
            _ => self.in_child.get_or_init(|| Box::new(Self::new(make()))).get(make),
        }
    }
}

impl<T> Drop for PerProcess<T> {
    /// A child leaks its parent's value: dropping it would call into a runtime that has no threads.
    fn drop(&mut self) {
        if self.maker.detected_fork() {
            std::mem::forget(self.value.take());
        }
    }
}
