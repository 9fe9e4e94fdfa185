//! Optimistic transactions: watch, read, decide, and commit if nothing changed.

mod attempts;
mod commit;
mod evidence;
mod fault_limit;
mod in_session;
mod outcome;
mod pinned;
mod tx;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use attempts::Attempts;
pub use evidence::{Conflict, Touch, TouchedKey};
pub use fault_limit::limit_faults;
pub use outcome::{Attempt, AttemptResult, Outcome};
use redis::RedisError;
pub use tx::Tx;

use crate::batch::Durability;
use crate::connection::Retry;
use crate::context::Context;

/// The settings of one transaction. Get it from [`Client::transaction`], and end with [`run`](Self::run).
///
/// ```no_run
/// # async fn example(client: verdis::Client) {
/// use verdis::{Outcome, redis::{AsyncCommands, Cmd}};
///
/// let outcome = client.transaction(["verdis-demo:limit"]).run(async |tx| {
///     let old: Option<i64> = tx.get("verdis-demo:limit").await?;
///     tx.queue(Cmd::set("verdis-demo:limit", old.unwrap_or(1) * 2));
///     Ok(old)
/// }).await;
/// if let Outcome::Committed { value, .. } = outcome {
///     println!("it was {value:?}");
/// }
/// # }
/// ```
///
/// [`Client::transaction`]: crate::Client::transaction
#[derive(Clone)]
#[must_use = "nothing happens until it is run"]
pub struct Transaction {
    context: Arc<Context>,
    keys: Vec<Vec<u8>>,
    database: i64,
    retry: Option<Retry>,
    fault_limit: Option<Duration>,
    is_deadline_for_faults: bool,
    once: Option<Arc<str>>,
    /// Its id was made up by a session.
    is_id_private: bool,
    /// The digest of its request, or nothing.
    request: String,
    label: Option<Arc<str>>,
    actor: Option<Arc<str>>,
    durability: Option<Durability>,
    explains: bool,
}

impl Transaction {
    pub(crate) fn new(context: Arc<Context>, keys: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        Self {
            keys: keys.into_iter().map(|key| key.as_ref().to_vec()).collect(),
            database: context.topology.default_database(),
            retry: None,
            fault_limit: None,
            is_deadline_for_faults: true,
            once: None,
            is_id_private: false,
            request: String::new(),
            label: None,
            actor: context.actor.clone(),
            durability: None,
            explains: false,
            context,
        }
    }

    /// The budget for attempts, in place of the client's.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.retry = Some(retry);
        self
    }

    /// Its `once` id, unless a session made that up.
    fn user_id(&self) -> Option<&str> {
        self.once.as_deref().filter(|_| !self.is_id_private)
    }

    /// Commits at most once under `id`, for as long as its receipt lasts, and settles a lost reply to
    /// EXEC. The writes then have the restrictions of [`Queued::once`](crate::Queued::once).
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// use verdis::redis::{AsyncCommands, Cmd};
    ///
    /// let payment = client.transaction(["balance"]).once("payment-8841").fingerprint("debit 25");
    /// let outcome = payment.run(async |tx| {
    ///     let balance: i64 = tx.get("balance").await?;
    ///     tx.queue(Cmd::set("balance", balance - 25));
    ///     Ok(())
    /// }).await;
    /// let is_repeat = matches!(outcome, verdis::Outcome::AlreadyCommitted { .. });
    /// # Ok(()) }
    /// ```
    pub fn once(mut self, id: impl AsRef<str>) -> Self {
        self.once = Some(id.as_ref().into());
        self
    }

    /// Says which request the [`once`](Self::once) id stands for, such as a payment's parties and amount.
    /// The same id with another request then ends as [`Outcome::NotRun`], with the code `IDCONFLICT`.
    ///
    /// Without this the id alone decides, since another attempt may rightly queue other commands.
    /// Only a digest is stored.
    pub fn fingerprint(mut self, request: impl AsRef<[u8]>) -> Self {
        self.request = blake3::hash(request.as_ref()).to_hex()[..32].to_owned();
        self
    }

    /// Gives it a business id that reports, logs and the audit trail show.
    pub fn label(mut self, id: impl AsRef<str>) -> Self {
        self.label = Some(id.as_ref().into());
        self
    }

    /// Records its writes in the audit trail under this name, in place of the client's.
    pub fn actor(mut self, actor: impl AsRef<str>) -> Self {
        self.actor = Some(actor.as_ref().into());
        self
    }

    /// Runs in this database and not in the client's.
    pub fn database(mut self, database: i64) -> Self {
        self.database = database;
        self
    }

    /// Waits for replicas or the append-only file after the commit.
    pub fn durability(mut self, durability: Durability) -> Self {
        self.durability = Some(durability);
        self
    }

    /// Has each [`Conflict`] name the touched keys and the audited writers. It adds a few cheap
    /// commands per watched key, and no round trip. Reads are then answered in RESP3.
    pub fn explain(mut self, explain: bool) -> Self {
        self.explains = explain;
        self
    }

    /// Runs `body`, and commits what it queued if no watched key was touched meanwhile.
    ///
    /// After a conflict, or a connection lost before EXEC left, a fresh clone of `body` runs again, so
    /// it must have no side effects. If it returns an error, nothing is written.
    ///
    /// The transaction's keys are watched before `body` starts, and any other key when it is read through
    /// the [`Tx`]. To read one of those anywhere else, await [`Tx::watch`] first.
    ///
    /// Dropping the future closes the connection. Nothing is written unless the commit had started to
    /// leave; then it may or may not apply, and only [`once`](Self::once) can tell.
    pub async fn run<T>(
        self,
        body: impl AsyncFnOnce(&mut Tx) -> Result<T, RedisError> + Clone,
    ) -> Outcome<T> {
        self.try_run(body).await
    }

    /// As [`run`](Self::run), for a body with its own error type.
    pub async fn try_run<T, E>(
        self,
        body: impl AsyncFnOnce(&mut Tx) -> Result<T, E> + Clone,
    ) -> Outcome<T, E> {
        let mut attempts = Attempts::new(self);
        loop {
            let mut tx = match attempts.begin().await {
                Ok(tx) => tx,
                Err(error) => return attempts.not_run(error).await,
            };
            let result = if tx.is_interrupted() { None } else { Some(body.clone()(&mut tx).await) };
            if let Some(outcome) = attempts.end(tx, result).await {
                return outcome;
            }
        }
    }
}

redacted_debug!(Transaction, once);
