//! Transactions whose closure runs on the calling thread.

use redis::{RedisError, RedisResult};

use super::forward_setters;
use super::runtime::Runtime;
use crate::transaction::Attempts;
use crate::{Batch, Durability, Outcome, Retry};

/// The blocking form of [`verdis::Transaction`](crate::Transaction).
#[derive(Clone, Debug)]
#[must_use = "nothing happens until it is run"]
pub struct Transaction {
    pub(super) inner: crate::Transaction,
    pub(super) runtime: Runtime,
}

impl Transaction {
    forward_setters! { "Transaction":
        fn retry(retry: Retry);
        fn once(id: impl AsRef<str>);
        fn fingerprint(request: impl AsRef<[u8]>);
        fn label(id: impl AsRef<str>);
        fn actor(actor: impl AsRef<str>);
        fn database(database: i64);
        fn durability(durability: Durability);
        fn explain(explain: bool);
    }

    /// Runs `body`, and commits what it queued if no watched key was touched meanwhile.
    ///
    /// After a conflict, or a connection lost before EXEC left, `body` runs again, so it must have no
    /// side effects. If it returns an error or panics, nothing is written.
    pub fn run<T: Send>(self, body: impl FnMut(&mut Tx) -> Result<T, RedisError>) -> Outcome<T> {
        self.try_run(body)
    }

    /// As [`run`](Self::run), for a body with its own error type.
    pub fn try_run<T: Send, E: Send>(
        self,
        mut body: impl FnMut(&mut Tx) -> Result<T, E>,
    ) -> Outcome<T, E> {
        let Self { inner, runtime } = self;
        let mut attempts = Attempts::new(inner);
        loop {
            let mut tx = match runtime.wait(attempts.begin()) {
                Ok(inner) => Tx { inner, runtime },
                Err(error) => return runtime.wait(attempts.not_run(error)),
            };
            let result = (!tx.inner.is_interrupted()).then(|| body(&mut tx));
            if let Some(outcome) = runtime.wait(attempts.end(tx.inner, result)) {
                return outcome;
            }
        }
    }
}

/// The blocking form of [`verdis::Tx`](crate::Tx). redis-rs's `Commands`, `TypedCommands` and `query`
/// work on it.
#[derive(Debug)]
pub struct Tx {
    pub(super) inner: crate::Tx,
    pub(super) runtime: Runtime,
}

impl Tx {
    /// Queues a `Cmd`, or the commands of a `Pipeline` or [`Batch`], for the commit.
    pub fn queue(&mut self, commands: impl Into<Batch>) {
        self.inner.queue(commands);
    }

    /// Watches more keys. When it returns, they and all keys before them are being watched.
    ///
    /// # Errors
    /// If the attempt cannot commit any more. Pass the error on; the outcome gives the cause.
    pub fn watch(&mut self, keys: impl IntoIterator<Item: AsRef<[u8]>>) -> RedisResult<()> {
        let keys: Vec<_> = keys.into_iter().map(|key| key.as_ref().to_vec()).collect();
        self.runtime.wait(self.inner.watch(keys))
    }

    /// With `false`, later reads do not watch their keys, so a change to them causes no conflict.
    pub fn watch_reads(&mut self, watch: bool) {
        self.inner.watch_reads(watch);
    }

    /// Which attempt this is, from 1.
    #[must_use]
    pub fn attempt(&self) -> u32 {
        self.inner.attempt()
    }
}
