//! What all the clones of one client share.

mod leased;
pub(crate) mod lost_state;
pub(crate) mod pop;

use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use leased::LeasedConversation;
use lost_state::LostState;

use crate::connection::{Budget, lock};
use crate::process::{Ids, PerProcess};
use crate::receipt::{Audit, Receipts, Scripts};
use crate::session::Rules;
use crate::session::driver::Sessions;
use crate::stats::Counters;
use crate::topology::Topology;
use crate::verdict::{Cause, Error, Redactor};

/// Leads to the client's [`State`] for the current process. A forked child gets a new one, since it
/// must share neither sockets nor ids with its parent.
pub(crate) struct Context {
    state: PerProcess<State>,
    make: Arc<MakeState>,
    database: i64,
}

type MakeState = dyn Fn(i64, Arc<Counters>) -> State + Send + Sync;

impl Context {
    /// `make` takes the default database.
    pub(crate) fn new(
        database: i64,
        make: impl Fn(i64, Arc<Counters>) -> State + Send + Sync + 'static,
    ) -> Self {
        Self {
            state: PerProcess::new(make(database, Arc::default())),
            make: Arc::new(make),
            database,
        }
    }

    /// The same settings with another default database, for handles that have sent SELECT.
    pub(crate) async fn in_database(self: &Arc<Self>, database: i64) -> Result<Arc<Self>, Error> {
        let among = |all: &[Arc<Self>]| all.iter().find(|one| one.database == database).cloned();
        let known = among(std::slice::from_ref(self)).or_else(|| among(&lock(&self.selected)));
        if let Some(known) = known {
            return Ok(known);
        }
        let made = (self.make)(database, self.counters.clone());
        let state = State { scripts: self.scripts.clone(), ..made };
        let new =
            Arc::new(Self { state: PerProcess::new(state), make: self.make.clone(), database });
        self.persist(|| new.topology.routes()).await?;
        let mut selected = lock(&self.selected);
        Ok(among(&selected).unwrap_or_else(|| selected.push_mut(new).clone()))
    }

    /// The same settings with no connection shared, for a thread that has its own runtime.
    pub(crate) fn with_own_connections(&self) -> State {
        (self.make)(self.database, Arc::default())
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
    pub(crate) session_rules: OnceLock<Arc<Rules>>,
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
                    self.topology.distrust_routes();
                }
                result => return result,
            }
        }
    }

    pub(crate) fn known_rules(&self) -> Option<&Arc<Rules>> {
        self.session_rules.get()
    }

    pub(crate) async fn rules(&self) -> Result<&Arc<Rules>, Error> {
        if let Some(rules) = self.known_rules() {
            return Ok(rules);
        }
        let routes = self.topology.routes().await?;
        let table = match self.persist(|| self.topology.table()).await {
            Err(error) if error.cause() == Cause::Denied => None,
            table => Some(table?),
        };
        let rules = Rules {
            prefix: self.receipts.prefix.clone(),
            retry: self.topology.retry(),
            is_cluster: routes.is_cluster(),
            fails_over: routes.fails_over(),
            allows_at_most_once: self.allows_at_most_once,
            guards_writes: self.exactly_once,
            table: table.map_or_else(OnceLock::new, OnceLock::from),
            scripts: self.scripts.clone(),
            ..Rules::default()
        };
        Ok(self.session_rules.get_or_init(|| Arc::new(rules)))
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
