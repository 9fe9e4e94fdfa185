//! The attempts of one transaction: the budget, the history, and the doubt that they leave.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;

use super::commit::Commit;
use super::fault_limit::{FaultTime, within};
use super::tx::{AttemptSettings, Interruption, Tx};
use super::{Attempt, AttemptResult, Outcome, Transaction};
use crate::batch::{Judge, Ledger, Ops, Report, conclude};
use crate::connection::{Budget, Request};
use crate::receipt::{Baseline, Mode, Receipt, ReceiptAnswer, check_id};
use crate::resp::{Frames, Reply};
use crate::topology::{Redirect, Routes};
use crate::verdict::{Cause, Error, Failure, Refusal};

const TARGET: &str = "verdis::transaction";

/// Why no further attempt is made. It is the outcome only if no attempt is in doubt.
enum StopReason<E> {
    Conflict,
    Rejected(Error),
    Abandoned(E),
    NotRun(Error),
}

/// An attempt whose EXEC got no answer.
struct Unsettled<T> {
    value: T,
    report: Report,
    plan: AttemptSettings,
    slot: u16,
}

pub(crate) struct Attempts<T> {
    transaction: Arc<Transaction>,
    call: Arc<str>,
    budget: Option<Budget>,
    /// Set while the attempts fail by faults, if the transaction has a limit for those.
    fault_time: Option<FaultTime>,
    attempts: Vec<Attempt>,
    started: Instant,
    redirect: Option<Redirect>,
    earlier: Option<Arc<Baseline>>,
    unsettled: Vec<Unsettled<T>>,
    /// The outcome to log if the future is dropped now; `None` once it has ended.
    if_dropped: Option<&'static str>,
}

impl<T> Attempts<T> {
    pub(crate) fn new(mut transaction: Transaction) -> Self {
        // A session knows nothing of audit trails and waits for durability, so there a receipt stands in.
        let needs_receipt = transaction.actor.is_some() || transaction.durability.is_some();
        if transaction.context.exactly_once && needs_receipt && transaction.once.is_none() {
            let id = format!("session-{:016x}", transaction.context.ids.next());
            transaction.once = Some(id.into());
            transaction.is_id_private = true;
        }
        Self {
            call: format!("{:016x}", transaction.context.ids.next()).into(),
            transaction: Arc::new(transaction),
            budget: None,
            fault_time: None,
            attempts: Vec::new(),
            started: Instant::now(),
            redirect: None,
            earlier: None,
            unsettled: Vec::new(),
            if_dropped: Some("not_run"),
        }
    }

    pub(crate) async fn begin(&mut self) -> Result<Tx, Error> {
        let transaction = self.transaction.clone();
        let topology = &transaction.context.topology;
        transaction.once.as_deref().map_or(Ok(()), check_id)?;
        let routes = topology.routes().await?;
        transaction.durability.map_or(Ok(()), |durability| durability.check(&routes))?;
        warn_of_old_server(&routes);
        topology.first_seed().expect_writes();
        self.budget.get_or_insert_with(|| {
            Budget::start(transaction.retry.unwrap_or_else(|| topology.retry()))
        });
        self.started = Instant::now();
        let number = u32::try_from(self.attempts.len() + 1).unwrap_or(u32::MAX);
        let (call, redirect, earlier) =
            (self.call.clone(), self.redirect.take(), self.earlier.clone());
        Ok(Tx::begin(AttemptSettings { transaction, routes, call, number, redirect, earlier })
            .await)
    }

    /// Ends an attempt whose closure gave `result`, if it ran. `None` asks for another attempt.
    pub(crate) async fn end<E>(
        &mut self,
        mut tx: Tx,
        result: Option<Result<T, E>>,
    ) -> Option<Outcome<T, E>> {
        tx.settle().await;
        let value = match (tx.interruption.take(), result) {
            (None, Some(Ok(value))) => value,
            (None, Some(Err(error))) => {
                self.close(tx, AttemptResult::Abandoned).await;
                return Some(self.give_up(StopReason::Abandoned(error)).await);
            }
            (interruption, _) => {
                let cancelled = || Interruption::Fatal(Cause::Cancelled.into());
                return self.interrupted(tx, interruption.unwrap_or_else(cancelled)).await;
            }
        };
        self.if_dropped = Some("unknown");
        let commit = tx.commit().await;
        self.if_dropped = Some(if self.unsettled.is_empty() { "not_run" } else { "unknown" });
        match commit {
            Err(interruption) => self.interrupted(tx, interruption).await,
            Ok(Commit::Done(report)) => {
                self.close(tx, AttemptResult::Committed).await;
                Some(self.finish(|attempts| Outcome::Committed { value, report, attempts }))
            }
            Ok(Commit::InDoubt(report, error, baseline)) => {
                self.if_dropped = Some("unknown");
                let (plan, slot) = (tx.plan.clone(), tx.slot.unwrap_or(0));
                tx.pinned = None;
                self.close(tx, AttemptResult::Unknown(error.cause())).await;
                let Some(baseline) = baseline else {
                    let unknown = |attempts| Outcome::Unknown { error, report, attempts };
                    return Some(self.finish(unknown));
                };
                if let Some(moment) = self.earlier.get_or_insert(baseline).resend_from() {
                    tokio::time::sleep_until(moment.into()).await;
                }
                self.unsettled.push(Unsettled { value, report, plan, slot });
                self.retry_or(StopReason::NotRun(error)).await
            }
        }
    }

    async fn interrupted<E>(
        &mut self,
        tx: Tx,
        interruption: Interruption,
    ) -> Option<Outcome<T, E>> {
        match interruption {
            Interruption::Retry(error, redirect) => {
                self.close(tx, AttemptResult::NotRun(error.cause())).await;
                self.redirect = redirect;
                self.retry_or(StopReason::NotRun(error)).await
            }
            Interruption::Fatal(error) => {
                self.close(tx, AttemptResult::NotRun(error.cause())).await;
                Some(self.give_up(StopReason::NotRun(error)).await)
            }
            Interruption::Conflict => {
                self.close(tx, AttemptResult::Conflict).await;
                self.retry_or(StopReason::Conflict).await
            }
            Interruption::Rejected(error) => {
                self.close(tx, AttemptResult::Rejected).await;
                Some(self.give_up(StopReason::Rejected(error)).await)
            }
            Interruption::Receipt(answer) => {
                // The lookup touched the receipt on this connection, which is what WAIT counts.
                let mut is_durable = self.transaction.durability.map(|_| false);
                if let Some((durability, open)) = self.transaction.durability.zip(tx.connection()) {
                    let mut wait = Request::default();
                    durability.push(&mut wait, false);
                    let waited = open.send(wait).await;
                    is_durable = Some(durability.is_met(waited.replies(), 0) == Some(true));
                }
                self.close(tx, AttemptResult::FoundReceipt).await;
                Some(self.conclude(&answer, is_durable, StopReason::NotRun(Cause::Voided.into())))
            }
        }
    }

    async fn retry_or<E>(&mut self, last: StopReason<E>) -> Option<Outcome<T, E>> {
        let Some(pause) = self.pause_after(&last) else { return Some(self.give_up(last).await) };
        tokio::time::sleep(pause).await;
        None
    }

    /// `None` if no further attempt is allowed.
    fn pause_after<E>(&mut self, last: &StopReason<E>) -> Option<Duration> {
        let (budget, transaction) = (self.budget.as_mut()?, &self.transaction);
        let (StopReason::NotRun(error), Some(limit)) = (last, transaction.fault_limit) else {
            self.fault_time = None;
            return budget.spend();
        };
        let (topology, now) = (&transaction.context.topology, Instant::now());
        let is_timeout = error.cause() == Cause::Timeout;
        let waited = if is_timeout { topology.settings.timeout } else { Duration::ZERO };
        let start = || FaultTime::start(limit, topology.retry(), waited, now);
        let pause = self.fault_time.get_or_insert_with(start).spend(waited, now)?;
        let has_attempt = if transaction.is_deadline_for_faults {
            budget.spend().is_some()
        } else {
            budget.count_attempt()
        };
        has_attempt.then_some(pause)
    }

    /// The outcome when no attempt could begin.
    pub(crate) async fn not_run<E>(&mut self, error: Error) -> Outcome<T, E> {
        self.give_up(StopReason::NotRun(error)).await
    }

    /// Before it stops, it makes sure that no attempt in doubt can still commit.
    async fn give_up<E>(&mut self, last: StopReason<E>) -> Outcome<T, E> {
        let Some(unsettled) = self.unsettled.last() else { return self.stop(last) };
        let plan = AttemptSettings { earlier: self.earlier.clone(), ..unsettled.plan.clone() };
        let mut request = Request::default();
        plan.call(Mode::Fence, unsettled.slot).encode(false, &mut request);
        let (topology, database) = (&plan.transaction.context.topology, plan.transaction.database);
        let (slot, mut budget) = (unsettled.slot, Budget::start(topology.retry()));
        loop {
            // After any other ending than a fault, the server has just answered.
            let left = match (&last, &self.fault_time) {
                (StopReason::NotRun(_), Some(time)) => Some(time.left(Instant::now())),
                _ => self.transaction.fault_limit,
            };
            let fence = topology.ask(slot, database, &request, topology.retry()).boxed();
            let delivery = match within(left, fence).await {
                Some(Ok(delivery)) => delivery,
                Some(Err(error)) => return self.unsettled_or(&error, last),
                None => return self.unsettled_or(&Cause::Timeout.into(), last),
            };
            let answer =
                delivery.replies().next().map(|reply| delivery.bytes.slice_ref(reply.raw()));
            let answer = answer.unwrap_or_default();
            // The fence is a write, which a server that is full takes only once it has room again.
            let is_overloaded = matches!(ReceiptAnswer::parse(Reply::new(&answer)), ReceiptAnswer::Refused(line)
                if Failure::of_own_step(line).refusal() == Some(Refusal::NotReady));
            if !(is_overloaded && budget.pause().await) {
                return self.conclude(&answer, self.transaction.durability.map(|_| false), last);
            }
        }
    }

    /// The outcome that the receipt script's `answer` gives. `last` stands if the id is blocked.
    fn conclude<E>(
        &mut self,
        answer: &Bytes,
        is_durable: Option<bool>,
        last: StopReason<E>,
    ) -> Outcome<T, E> {
        let error = match ReceiptAnswer::parse(Reply::new(answer)) {
            ReceiptAnswer::Void => return self.stop(last),
            ReceiptAnswer::Found { conditions, .. }
                if conditions.conflicts_with(&self.transaction.request) =>
            {
                // The receipt is another call's, so none of our attempts can commit any more.
                self.unsettled.clear();
                Error::invalid("the id was already used for another request; choose another id")
                    .with_code("IDCONFLICT")
            }
            ReceiptAnswer::Found { replies, conditions, call, attempt } => {
                let is_own = |own: &Unsettled<T>| *call == *self.call && own.plan.number == attempt;
                let Some(own) = self.unsettled.iter().position(is_own) else {
                    let receipt = Receipt::of_replies(replies, conditions);
                    let found =
                        |attempts| Outcome::AlreadyCommitted { receipt, is_durable, attempts };
                    return self.finish(found);
                };
                let Unsettled { value, report, .. } = self.unsettled.swap_remove(own);
                let report = report.settle_again(|batch, ledger: &mut Ledger| {
                    let mut judge = Judge::new(batch, ledger, answer);
                    judge.is_durable = is_durable;
                    judge.stored_replies(&Ops::Run(0..batch.len()), replies, false);
                });
                return self.finish(|attempts| Outcome::Committed { value, report, attempts });
            }
            ReceiptAnswer::Mismatch => Error::invalid(
                "the id belongs to a batch, or to an operation that failed; choose another",
            )
            .with_code("IDCONFLICT"),
            ReceiptAnswer::Unproven(cause) => cause.into(),
            ReceiptAnswer::Refused(line) => Error::refused("the receipt script", line),
            ReceiptAnswer::Unreadable(error) | ReceiptAnswer::Obscure(error) => error,
            _ => Error::unexpected("the receipt script"),
        };
        self.unsettled_or(&error.clone(), StopReason::NotRun(error))
    }

    fn unsettled_or<E>(&mut self, why: &Error, last: StopReason<E>) -> Outcome<T, E> {
        let Some(Unsettled { report, .. }) = self.unsettled.pop() else { return self.stop(last) };
        let what = "the reply to EXEC was lost, and its receipt does not settle it";
        let error = Error::new(why.cause(), format_args!("{what}: {why}"));
        self.finish(|attempts| Outcome::Unknown { error, report, attempts })
    }

    fn stop<E>(&mut self, last: StopReason<E>) -> Outcome<T, E> {
        self.finish(|attempts| match last {
            StopReason::Conflict => Outcome::Conflict { attempts },
            StopReason::Rejected(error) => Outcome::Rejected { error, attempts },
            StopReason::Abandoned(error) => Outcome::Abandoned { error, attempts },
            StopReason::NotRun(error) => Outcome::NotRun { error, attempts },
        })
    }

    fn finish<E>(&mut self, outcome: impl FnOnce(Vec<Attempt>) -> Outcome<T, E>) -> Outcome<T, E> {
        let mut outcome = outcome(std::mem::take(&mut self.attempts));
        if let Outcome::Committed { report, .. } | Outcome::Unknown { report, .. } = &mut outcome {
            conclude(&self.transaction.context, report);
        }
        self.if_dropped = None;
        self.log_end(outcome.as_str(), outcome.attempts().len());
        outcome
    }

    /// Frees the attempt's connection, and adds it to the history.
    async fn close(&mut self, mut tx: Tx, result: AttemptResult) {
        tx.unwatch().await;
        let redactor = &self.transaction.context.redactor;
        let reads = tx.reads.iter().flat_map(|replies| Frames::new(replies).map(Reply::raw));
        let attempt = Attempt {
            read_digest: redactor.digest(reads),
            conflict: (result == AttemptResult::Conflict)
                .then(|| tx.evidence.conclude(&tx.watched)),
            watched: tx.watched,
            result,
            elapsed: self.started.elapsed(),
        };
        let ids = |keys: &mut dyn Iterator<Item = &[u8]>| {
            keys.map(|key| redactor.key_id(key)).collect::<Vec<_>>().join(",")
        };
        tracing::debug!(
            target: TARGET,
            transaction = &*self.call,
            op = self.op_id(),
            attempt = self.attempts.len() + 1,
            result = result.as_str(),
            watched = ids(&mut attempt.watched_keys()),
            read_digest = attempt.read_digest(),
            touched = attempt.conflict().map(|conflict| ids(&mut conflict.keys().iter().map(super::TouchedKey::key))),
            writers = attempt.conflict().map(ToString::to_string),
            elapsed = ?attempt.elapsed,
        );
        self.attempts.push(attempt);
    }

    fn op_id(&self) -> Option<&str> {
        self.transaction.user_id().or(self.transaction.label.as_deref())
    }

    fn log_end(&self, outcome: &str, attempts: usize) {
        let (transaction, op) = (&*self.call, self.op_id());
        if outcome == "committed" {
            tracing::debug!(target: TARGET, transaction, op, outcome, attempts);
        } else {
            tracing::info!(target: TARGET, transaction, op, outcome, attempts);
        }
    }
}

impl<T> Drop for Attempts<T> {
    fn drop(&mut self) {
        if let Some(outcome) = self.if_dropped {
            self.log_end(outcome, self.attempts.len() + 1);
        }
    }
}

fn warn_of_old_server(routes: &Routes) {
    static WARNED: AtomicBool = AtomicBool::new(false);
    if routes.is_older_than([6, 0, 9]) && !WARNED.swap(true, Ordering::Relaxed) {
        tracing::warn!(target: TARGET, "before Redis 6.0.9, a watched key that expires does not abort the transaction");
    }
}
