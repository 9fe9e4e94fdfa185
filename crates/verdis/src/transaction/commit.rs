//! The commit of one attempt: MULTI, the writes and EXEC, and what their replies mean.

use std::sync::Arc;

use bytes::Bytes;

use super::fault_limit::within;
use super::pinned::push_with_keys;
use super::tx::{Interruption, Tx};
use crate::batch::{
    Batch, DeliveryReader, Ending, ExecReply, FirstSend, Judge, Ledger, Operation, Ops, Origin,
    Queued, Report, Scripted, check_on,
};
use crate::connection::{Delivery, Request};
use crate::receipt::{Baseline, Mode, ReceiptAnswer, ServerSnapshot, Unit};
use crate::resp::Reply;
use crate::topology::KeyMap;
use crate::verdict::{Cause, Error, Refusal, State, Verdict, command_name};

/// A commit that has run, or may have.
pub(super) enum Commit {
    Done(Report),
    /// With a baseline, its receipt can tell whether it ran.
    InDoubt(Report, Error, Option<Arc<Baseline>>),
}

/// What EXEC's reply says of the writes.
enum ExecResult {
    Ran,
    Rejected,
    InDoubt(Error),
}

/// What the commit's request holds besides the writes.
struct CommitExtras {
    /// Set if the writes run in the receipt script.
    snapshot: Option<Arc<ServerSnapshot>>,
    /// EXISTS on the watched keys leads the group.
    checks_keys: bool,
    is_asking: bool,
    /// The keys whose lifetimes are read before the commit.
    explained: Vec<Vec<u8>>,
    /// Commands before the wait for durability.
    commands: usize,
    baseline: Option<Arc<Baseline>>,
}

impl Tx {
    pub(super) async fn commit(&mut self) -> Result<Commit, Interruption> {
        let writes = self.take_writes();
        let (request, extras) = self.prepare(&writes).await?;
        let delivery = if self.context().exactly_once && extras.snapshot.is_none() {
            let (limit, explanation) = (self.plan.transaction.fault_limit, self.explanation());
            let commit = Box::pin(self.commit_in_session(&writes, extras.checks_keys, explanation));
            match within(limit, commit).await {
                Some(delivery) => delivery.map_err(|error| self.failed(error))?,
                None => Delivery::unanswered(Delivery::ALL_SENT, Cause::Timeout),
            }
        } else {
            let closed = || Interruption::Fatal(Cause::Closed.into());
            self.connection().ok_or_else(closed)?.send(request).await
        };
        self.judge(writes, extras, &delivery)
    }

    /// The queued writes as one group, with all that a follow-up of their report must know.
    fn take_writes(&mut self) -> Batch {
        let (mut writes, transaction) = (std::mem::take(&mut self.writes), &self.plan.transaction);
        let queued = transaction.label.iter().fold(writes.group_from(0), Queued::label);
        transaction.once.iter().fold(queued, Queued::once);
        for note in writes.ops.iter_mut().flat_map(|op| &mut op.note) {
            note.is_id_private = transaction.is_id_private;
        }
        writes.database = Some(transaction.database);
        writes.durability = transaction.durability;
        writes.actor = transaction.actor.clone();
        let caller = (self.plan.call.clone(), self.plan.number);
        writes.origin = Origin::Transaction { caller, is_watched: !self.watched.is_empty() };
        writes.resolve_scripts(&transaction.context.scripts);
        writes
    }

    /// Nothing has left when this fails.
    async fn prepare(&mut self, writes: &Batch) -> Result<(Request, CommitExtras), Interruption> {
        let transaction = self.plan.transaction.clone();
        let (is_cluster, has_actor) = (self.plan.routes.is_cluster(), transaction.actor.is_some());
        writes.check().map_err(Interruption::Fatal)?;
        let keys = self.key_map(writes).await?;
        check_on(writes, &keys, is_cluster, has_actor).map_err(Interruption::Fatal)?;
        if is_cluster {
            self.pin(&writes.keys(&keys)).await?;
        }
        let mut extras = CommitExtras {
            snapshot: None,
            checks_keys: is_cluster && !self.watched.is_empty(),
            is_asking: self.is_asking(),
            explained: self.explained_keys().to_vec(),
            commands: 0,
            baseline: self.plan.earlier.clone(),
        };
        let is_audited = has_actor && !writes.is_empty() && writes.unit_writes(0, &keys);
        if is_audited || transaction.once.is_some() {
            (0..writes.len()).try_for_each(|index| check_well_formed(writes, index, &keys))?;
            if let Some(connection) = self.connection() {
                let snapshot = connection.snapshot().await.map_err(|error| self.failed(error))?;
                if transaction.once.is_some() && extras.baseline.is_none() {
                    let receipts = transaction.context.receipts_for(transaction.is_id_private);
                    let baseline = Baseline::new(&receipts, [&*snapshot].into_iter());
                    extras.baseline = Some(Arc::new(baseline));
                }
                extras.snapshot = Some(snapshot);
            }
        }
        let mut request = self.encode(writes, &keys, &extras);
        extras.commands = request.commands;
        if let Some(durability) = transaction.durability {
            durability.push(&mut request, false);
        }
        Ok((request, extras))
    }

    fn encode(&self, writes: &Batch, keys: &KeyMap, extras: &CommitExtras) -> Request {
        let (mut request, after) = self.explanation();
        let Some(pinned) = &self.pinned else { return request };
        let (transaction, tag) = (&self.plan.transaction, self.plan.routes.tag(pinned.slot));
        if pinned.is_asking {
            request.push(["ASKING"]);
        }
        request.push(["MULTI"]);
        // While a slot migrates, a watched key can be created on the other node without breaking the
        // watch here. Naming the keys inside the group has the server redirect it instead.
        if extras.checks_keys {
            push_with_keys(&mut request, "EXISTS", &self.watched);
        }
        if let Some(snapshot) = &extras.snapshot {
            let mode = if transaction.once.is_some() { Mode::Once } else { Mode::Audit };
            let mut call = self.plan.call(mode, pinned.slot);
            call.baseline = extras.baseline.as_deref();
            call.has_all_keys = snapshot.has_all_keys;
            call.steps.min_replicas = snapshot.min_replicas;
            let (ops, mut unit) =
                (Ops::Run(0..writes.len()), Unit::sent_by(&self.plan.call, self.plan.number));
            unit.conditions = writes.conditions(&ops, &transaction.request).encode();
            let audit =
                transaction.actor.as_deref().map(|actor| (&transaction.context.audit, actor));
            Scripted { batch: writes, keys: Some(keys), slot: tag, audit }
                .pack(&ops, unit, &mut call);
            call.encode(pinned.lease.connection.has_script(), &mut request);
        } else {
            request.push_encoded(writes.encoded(0..writes.len()), writes.len());
        }
        request.push(["EXEC"]);
        request.push_encoded(&after.wire, after.commands);
        request
    }

    /// The commands before and after the commit that tell who broke it.
    fn explanation(&self) -> (Request, Request) {
        let (mut before, mut after) = <(Request, Request)>::default();
        // A key that expired unseen is invalidated only when something looks at it.
        self.explained_keys().iter().for_each(|key| before.push([b"PTTL", key.as_slice()]));
        let tag = self.plan.routes.tag(self.slot.unwrap_or(0));
        for key in self.explained_keys() {
            if let Some(last) = self.evidence.trail_end(key) {
                let trail = self.context().audit.key(tag, key);
                after.push([b"XRANGE", trail.as_slice(), last, b"+", b"COUNT", b"101"]);
            }
        }
        (before, after)
    }

    fn explained_keys(&self) -> &[Vec<u8>] {
        if self.explains() { &self.watched } else { &[] }
    }

    fn judge(
        &mut self,
        writes: Batch,
        extras: CommitExtras,
        delivery: &Delivery,
    ) -> Result<Commit, Interruption> {
        let mut reader = DeliveryReader::new(delivery);
        extras.explained.iter().for_each(|key| self.evidence.check(key, reader.reply()));
        if extras.is_asking {
            reader.next();
        }
        let waited = writes.durability.map(|wait| wait.is_met(delivery.replies(), extras.commands));
        let (ops, is_scripted) = (Ops::Run(0..writes.len()), extras.snapshot.is_some());
        let mut ledger = Ledger::new(&writes);
        let mut judge = Judge::new(&writes, &mut ledger, &delivery.bytes);
        judge.is_durable = waited.map(|met| met == Some(true));
        let exec = judge.exec(&ops, is_scripted, usize::from(extras.checks_keys), &mut reader);
        let is_clean = delivery.error.is_none()
            && matches!(exec, ExecReply::Ran(_) | ExecReply::Other(Ending::Conflict));

        let result = match exec {
            ExecReply::Ran(replies) if !is_scripted => {
                judge.elements(0..writes.len(), replies);
                Ok(ExecResult::Ran)
            }
            // The wait was lost, perhaps with the master and the commit. The receipt can tell.
            ExecReply::Ran(_) if waited == Some(None) && extras.baseline.is_some() => {
                Ok(ExecResult::InDoubt(reader.error()))
            }
            ExecReply::Ran(mut replies) => match replies.next() {
                Some(reply) => self.judge_script(&mut judge, &ops, &extras, reply, &delivery.bytes),
                None => Ok(ExecResult::InDoubt(Error::unexpected("EXEC"))),
            },
            ExecReply::Other(Ending::Conflict) => {
                self.evidence.listen(delivery, 0..reader.offset());
                for key in self.explained_keys().to_vec() {
                    if self.evidence.trail_end(&key).is_some() {
                        self.evidence.read_trail(&key, reader.reply());
                    }
                }
                Err(Interruption::Conflict)
            }
            ExecReply::Other(Ending::Unsent(error)) => Err(self.failed(error)),
            ExecReply::Other(Ending::Lost(error) | Ending::Irregular(error)) => {
                self.plan.routes.mark_stale();
                Ok(ExecResult::InDoubt(error))
            }
            ExecReply::Other(Ending::Refused(refusal)) => self.judge_refusal(&refusal),
            ExecReply::Other(_) => Ok(ExecResult::Rejected),
        };
        if is_clean && let Some(pinned) = self.pinned.take() {
            pinned.lease.release();
        }
        if let Ok(ExecResult::InDoubt(error)) = &result {
            let unsettled: Vec<_> =
                ops.iter().filter(|&index| ledger.lines[index].ruling.group.is_none()).collect();
            ledger.settle_all(unsettled.into_iter(), Verdict::Unknown, error.clone());
            let doubt = |baseline| (0, FirstSend { call: self.plan.call.clone(), baseline });
            ledger.doubts.extend(extras.baseline.clone().map(doubt));
        }
        let report = Report::new(self.context().ids.next(), writes, ledger);
        let is_refused = report.get(0).and_then(Operation::group_verdict) == Some(Verdict::Failed);
        match result? {
            ExecResult::InDoubt(error) => Ok(Commit::InDoubt(report, error, extras.baseline)),
            ExecResult::Ran if !is_refused => Ok(Commit::Done(report)),
            ExecResult::Ran | ExecResult::Rejected => {
                Err(Interruption::Rejected(rejection(&report)))
            }
        }
    }

    fn judge_refusal(&self, refusal: &Refusal) -> Result<ExecResult, Interruption> {
        let message = match refusal {
            Refusal::NotMaster => "the commit went to a replica (READONLY)",
            _ => "the commit was redirected",
        };
        match self.redirected(refusal, Error::new(Cause::Unreachable, message)) {
            Interruption::Fatal(_) => Ok(ExecResult::Rejected),
            retry => Err(retry),
        }
    }

    fn judge_script(
        &self,
        judge: &mut Judge<'_>,
        ops: &Ops,
        extras: &CommitExtras,
        reply: Reply<'_>,
        bytes: &Bytes,
    ) -> Result<ExecResult, Interruption> {
        let retry_with_new_snapshot = |error| {
            if let Some(connection) = self.connection() {
                connection.forget_snapshot();
            }
            Err(Interruption::Retry(error, None))
        };
        let min_replicas = extras.snapshot.as_ref().and_then(|snapshot| snapshot.min_replicas);
        match ReceiptAnswer::parse(reply) {
            ReceiptAnswer::Ran(replies) => {
                self.note_script(true);
                judge.stored_replies(ops, replies, false);
                Ok(ExecResult::Ran)
            }
            // `min-replicas-to-write` has been switched on since it was read, and may well be met.
            ReceiptAnswer::Refused(line)
                if State::of(line) == Some(State::NoReplicas) && min_replicas == Some(0) =>
            {
                retry_with_new_snapshot(Error::refused("the receipt script", line))
            }
            ReceiptAnswer::Refused(line) => match self.refused("the receipt script", line) {
                Interruption::Fatal(error) => Err(Interruption::Rejected(error)),
                retry => Err(retry),
            },
            ReceiptAnswer::Unproven(cause) if self.plan.earlier.is_none() => {
                retry_with_new_snapshot(cause.into())
            }
            ReceiptAnswer::Obscure(error) => Ok(ExecResult::InDoubt(error)),
            _ => Err(Interruption::Receipt(bytes.slice_ref(reply.raw()))),
        }
    }
}

/// Inside the script, a malformed command would fail alone and leave the others applied.
fn check_well_formed(writes: &Batch, index: usize, keys: &KeyMap) -> Result<(), Interruption> {
    let arguments = writes.command(index);
    let (code, reason) = match keys.table.queue_error(&arguments) {
        _ if writes.lacks_source(index) => {
            ("NOSCRIPT", "NOSCRIPT this client has not seen the script's source")
        }
        Some(reason) => ("ERR", reason),
        None => return Ok(()),
    };
    Err(Interruption::Rejected(rejected(index, arguments.get(0), reason).with_code(code)))
}

fn rejection(report: &Report) -> Error {
    if let Some((op, failure)) = report.iter().find_map(|op| Some((op, op.failure()?))) {
        return rejected(op.index(), op.arguments().next(), failure).with_code(failure.code());
    }
    let error = report.get(0).and_then(Operation::to_error);
    error.unwrap_or_else(|| Error::new(Cause::Aborted, "the server refused EXEC"))
}

fn rejected(index: usize, name: Option<&[u8]>, reason: impl std::fmt::Display) -> Error {
    let name = command_name(name.unwrap_or_default());
    let message = format!("the transaction was rejected for its command {index}, {name}: {reason}");
    Error::new(Cause::Aborted, message).at(index)
}
