//! What became of a batch.

use std::fmt;

use redis::{FromRedisValue, Value};

use super::{Batch, Ledger, Operation};
use crate::verdict::{Cause, Error, Verdict};

/// One verdict per operation, in the batch's order.
///
/// `Debug` shows no keys or values.
#[derive(Clone)]
#[must_use = "operations may have failed or be unknown"]
pub struct Report {
    id: u64,
    pub(super) batch: Batch,
    pub(super) ledger: Ledger,
}

impl Report {
    pub(crate) fn new(id: u64, batch: Batch, ledger: Ledger) -> Self {
        Self { id, batch, ledger }
    }

    pub(crate) fn settle_again(mut self, settle: impl FnOnce(&Batch, &mut Ledger)) -> Self {
        settle(&self.batch, &mut self.ledger);
        self
    }

    /// The batch's id in log records.
    #[must_use]
    pub fn id(&self) -> String {
        format!("{:016x}", self.id)
    }

    /// The number of operations.
    #[must_use]
    pub fn len(&self) -> usize {
        self.batch.len()
    }

    /// Whether there are no operations.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.batch.is_empty()
    }

    /// The operation at `index`.
    #[must_use]
    pub fn get(&self, index: usize) -> Option<Operation<'_>> {
        (index < self.len()).then_some(Operation { report: self, index })
    }

    /// The operations, in order.
    pub fn iter(&self) -> Operations<'_> {
        Operations { report: self, indexes: 0..self.len() }
    }

    /// How many operations have this verdict.
    #[must_use]
    pub fn count(&self, verdict: Verdict) -> usize {
        self.ledger.lines.iter().filter(|line| line.ruling.verdict == verdict).count()
    }

    /// `Ok` if every operation is `Confirmed`.
    ///
    /// # Errors
    /// For the first `Unknown` operation if there is one, since that matters most; otherwise for
    /// the first that is not confirmed. Operations around it may have applied.
    pub fn to_result(&self) -> Result<(), Error> {
        self.first_error(|verdict| verdict == Verdict::Confirmed).map_or(Ok(()), Err)
    }

    /// Converts all replies as redis-rs's `query` would: into a tuple or list, or for a batch made
    /// from one `Cmd`, into that reply. An `Unmet` reply is a value here, such as `None`.
    ///
    /// ```no_run
    /// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
    /// let report = client.run(verdis::redis::pipe().incr("visits", 1).get("name")).await;
    /// let (visits, name): (i64, Option<String>) = report.decode()?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As [`to_result`](Self::to_result) for operations without a normal reply, and if the
    /// replies do not fit `T`.
    pub fn decode<T: FromRedisValue>(&self) -> Result<T, Error> {
        if let Some(error) =
            self.first_error(|verdict| matches!(verdict, Verdict::Confirmed | Verdict::Unmet))
        {
            return Err(error);
        }
        if self.batch.is_lone_command {
            return Operation { report: self, index: 0 }.decode();
        }
        let mut values = Vec::with_capacity(self.len());
        for op in self {
            match op.reply() {
                // Only an aggregate can hold an error.
                Some(reply) if !reply.is_aggregate() => values.push(reply.to_value()),
                _ => values.push(op.decode()?),
            }
        }
        T::from_redis_value(Value::Array(values)).map_err(|_| mismatch::<T>())
    }

    pub(crate) fn first_error(&self, is_fine: impl Fn(Verdict) -> bool) -> Option<Error> {
        let first = self.ledger.lines.iter().position(|line| !is_fine(line.ruling.verdict))?;
        let rest = || self.iter().skip(first).filter(|op| !is_fine(op.verdict()));
        // An operation that was aborted because of another does not say what went wrong.
        let unknown = rest().find(|op| op.verdict() == Verdict::Unknown);
        let at_fault = unknown.or_else(|| rest().find(|op| op.cause() != Some(Cause::Aborted)));
        let error = at_fault.or_else(|| rest().next())?.to_error()?;
        Some(error.beside_effects(self.iter().any(Operation::effects_possible)))
    }
}

/// redis-rs's own message quotes the value.
pub(super) fn mismatch<T>() -> Error {
    Error::invalid(format_args!("the reply does not convert to {}", std::any::type_name::<T>()))
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self).finish()
    }
}

impl<'a> IntoIterator for &'a Report {
    type Item = Operation<'a>;
    type IntoIter = Operations<'a>;

    fn into_iter(self) -> Operations<'a> {
        self.iter()
    }
}

/// The operations of a [`Report`], in order.
#[derive(Clone, Debug)]
#[must_use]
pub struct Operations<'a> {
    report: &'a Report,
    indexes: std::ops::Range<usize>,
}

impl<'a> Iterator for Operations<'a> {
    type Item = Operation<'a>;

    fn next(&mut self) -> Option<Operation<'a>> {
        self.nth(0)
    }

    fn nth(&mut self, skipped: usize) -> Option<Operation<'a>> {
        Some(Operation { report: self.report, index: self.indexes.nth(skipped)? })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.indexes.size_hint()
    }
}

impl ExactSizeIterator for Operations<'_> {}
