//! The commit of one attempt: MULTI, the writes and EXEC, and what their replies mean.

use std::sync::Arc;

use bytes::Bytes;

use super::fault_limit::within;
use super::pinned::push_with_keys;
use super::tx::{Interruption, Tx};
use crate::batch::{
    Batch, DeliveryReader, Ending, ExecReply, FirstSend, Judge, Ledger, Ops, Origin, Queued,
    Report, Scripted, check_on,
};
use crate::connection::{Delivery, Request};
use crate::receipt::ServerSnapshot;
use crate::receipt::{Baseline, Mode, ReceiptAnswer, Unit};
use crate::topology::KeyMap;
use crate::verdict::{Cause, Error, Refusal, State, Verdict, command_name};

/// How a commit ended.
pub(super) enum Commit {
    Done(Report),
    Conflict,
    Rejected(Error),
    /// It may have run. With a baseline, its receipt can tell.
    InDoubt(Report, Error, Option<Arc<Baseline>>),
    Interrupted(Interruption),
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
    pub(super) async fn commit(&mut self) -> Commit {
        let mut writes = std::mem::take(&mut self.writes);
        let transaction = self.plan.transaction.clone();
        let queued = writes.group_from(0);
        let queued = transaction.label.iter().fold(queued, Queued::label);
        transaction.once.iter().fold(queued, Queued::once);
        writes
            .ops
            .iter_mut()
            .flat_map(|op| &mut op.note)
            .for_each(|note| note.is_id_private = transaction.is_id_private);
        // A follow-up of the report must know all this.
        (writes.database, writes.durability, writes.actor) =
            (Some(transaction.database), transaction.durability, transaction.actor.clone());
        let caller = (self.plan.call.clone(), self.plan.number);
        writes.origin = Origin::Transaction { caller, is_watched: !self.watched.is_empty() };
        writes.resolve_scripts(&transaction.context.scripts);
        let (request, layout) = match self.prepare(&writes).await {
            Ok(prepared) => prepared,
            Err(commit) => return commit,
        };
        if transaction.context.exactly_once && layout.snapshot.is_none() {
            let explanation = self.explanation();
            let commit = Box::pin(self.commit_in_session(&writes, layout.checks_keys, explanation));
            let unanswered = || Delivery {
                bytes: Bytes::new(),
                sent: Delivery::ALL_SENT,
                pushes: Vec::new(),
                error: Some(Cause::Timeout.into()),
            };
            let delivery = within(transaction.fault_limit, commit).await;
            return match delivery.unwrap_or_else(|| Ok(unanswered())) {
                Ok(delivery) => self.judge(writes, &layout, &delivery),
                Err(error) => Commit::Interrupted(self.failed(error)),
            };
        }
        let Some(connection) = self.connection() else {
            return Commit::Interrupted(Interruption::Fatal(Cause::Closed.into()));
        };
        let delivery = connection.send(request).await;
        self.judge(writes, &layout, &delivery)
    }

    /// Nothing has left when this fails.
    async fn prepare(&mut self, writes: &Batch) -> Result<(Request, CommitExtras), Commit> {
        let (transaction, routes) = (self.plan.transaction.clone(), self.plan.routes.clone());
        let fatal = |error| Commit::Interrupted(Interruption::Fatal(error));
        writes.check().map_err(fatal)?;
        let keys = self.key_map(writes).await.map_err(Commit::Interrupted)?;
        check_on(writes, &keys, routes.is_cluster(), transaction.actor.is_some()).map_err(fatal)?;
        if routes.is_cluster() {
            let written: Vec<_> = (0..writes.len())
                .flat_map(|index| keys.keys(index, &writes.command(index)))
                .collect();
            self.pin(&written).await.map_err(Commit::Interrupted)?;
        }
        let is_audited =
            transaction.actor.is_some() && !writes.is_empty() && writes.unit_writes(0, &keys);
        let is_scripted = is_audited || transaction.once.is_some();
        if is_scripted
            && let Some(error) = (0..writes.len()).find_map(|index| malformed(writes, index, &keys))
        {
            return Err(Commit::Rejected(error));
        }
        let snapshot = match self.connection().filter(|_| is_scripted) {
            Some(connection) => Some(
                connection
                    .snapshot()
                    .await
                    .map_err(|error| Commit::Interrupted(self.failed(error)))?,
            ),
            None => None,
        };
        let new_baseline = |snapshot: &Arc<ServerSnapshot>| {
            Arc::new(Baseline::new(
                &transaction.context.receipts_for(transaction.is_id_private),
                [&**snapshot].into_iter(),
            ))
        };
        let baseline =
            self.plan.earlier.clone().or_else(|| {
                snapshot.as_ref().filter(|_| transaction.once.is_some()).map(new_baseline)
            });
        let mut layout = CommitExtras {
            snapshot,
            checks_keys: routes.is_cluster() && !self.watched.is_empty(),
            is_asking: self.pinned.as_ref().is_some_and(|pinned| pinned.is_asking),
            explained: self.explained_keys(),
            commands: 0,
            baseline,
        };
        let mut request = self.encode(writes, &keys, &layout);
        layout.commands = request.commands;
        if let Some(durability) = transaction.durability {
            durability.push(&mut request, false);
        }
        Ok((request, layout))
    }

    fn encode(&self, writes: &Batch, keys: &KeyMap, layout: &CommitExtras) -> Request {
        let (mut request, after) = self.explanation();
        let Some(pinned) = &self.pinned else { return request };
        let (transaction, tag) = (&self.plan.transaction, self.plan.routes.tag(pinned.slot));
        if pinned.is_asking {
            request.push(["ASKING"]);
        }
        request.push(["MULTI"]);
        // While a slot migrates, a watched key can be created on the other node without breaking the
        // watch here. Naming the keys inside the group has the server redirect it instead.
        if layout.checks_keys {
            push_with_keys(&mut request, "EXISTS", &self.watched);
        }
        if let Some(snapshot) = &layout.snapshot {
            let mode = if transaction.once.is_some() { Mode::Once } else { Mode::Audit };
            let mut call = self.plan.call(mode, pinned.slot);
            call.baseline = layout.baseline.as_deref();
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
        for (key, last) in self.trail_ends() {
            let trail = self.plan.transaction.context.audit.key(tag, &key);
            after.push([b"XRANGE", trail.as_slice(), &last, b"+", b"COUNT", b"101"]);
        }
        (before, after)
    }

    fn explained_keys(&self) -> Vec<Vec<u8>> {
        if self.explains() { self.watched.clone() } else { Vec::new() }
    }

    fn trail_ends(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let end =
            |key: Vec<u8>| self.evidence.keys.get(&key)?.trail_end.clone().map(|last| (key, last));
        self.explained_keys().into_iter().filter_map(end).collect()
    }

    fn judge(&mut self, writes: Batch, layout: &CommitExtras, delivery: &Delivery) -> Commit {
        let mut reader = DeliveryReader::new(delivery);
        layout.explained.iter().for_each(|key| self.evidence.check(key, reader.reply()));
        if layout.is_asking {
            reader.next();
        }
        let waited = self
            .plan
            .transaction
            .durability
            .map(|durability| durability.is_met(delivery.replies(), layout.commands));
        let ops = Ops::Run(0..writes.len());
        let mut ledger = Ledger::new(&writes);
        let mut judge = Judge::new(&writes, &mut ledger, &delivery.bytes);
        judge.is_durable = waited.map(|met| met == Some(true));
        let exec = judge.exec(
            &ops,
            layout.snapshot.is_some(),
            usize::from(layout.checks_keys),
            &mut reader,
        );
        let is_clean = delivery.error.is_none()
            && matches!(exec, ExecReply::Ran(_) | ExecReply::Other(Ending::Conflict));

        let mut step = match exec {
            ExecReply::Ran(replies) if layout.snapshot.is_none() => {
                judge.elements(0..writes.len(), replies);
                CommitResult::Ran
            }
            // If the wait went down with the master, so may the commit have. Its receipt can tell.
            ExecReply::Ran(_) if waited == Some(None) && layout.baseline.is_some() => {
                CommitResult::InDoubt(reader.error())
            }
            ExecReply::Ran(mut replies) => {
                self.judge_script(&mut judge, &ops, layout, replies.next(), &delivery.bytes)
            }
            ExecReply::Other(Ending::Conflict) => {
                self.evidence.listen(delivery, 0..reader.offset());
                self.trail_ends()
                    .iter()
                    .for_each(|(key, _)| self.evidence.read_trail(key, reader.reply()));
                CommitResult::End(Commit::Conflict)
            }
            ExecReply::Other(Ending::Unsent(error)) => {
                CommitResult::End(Commit::Interrupted(self.failed(error)))
            }
            ExecReply::Other(Ending::Lost(error) | Ending::Irregular(error)) => {
                self.plan.routes.mark_stale();
                CommitResult::InDoubt(error)
            }
            ExecReply::Other(Ending::Refused(refusal)) => self.judge_refusal(&refusal),
            ExecReply::Other(_) => CommitResult::Rejected,
        };
        if let CommitResult::InDoubt(error) = &step {
            let unsettled: Vec<_> =
                ops.iter().filter(|&index| ledger.lines[index].ruling.group.is_none()).collect();
            ledger.settle_all(unsettled.into_iter(), Verdict::Unknown, error.clone());
            let doubt = |baseline| (0, FirstSend { call: self.plan.call.clone(), baseline });
            ledger.doubts.extend(layout.baseline.clone().map(doubt));
        }
        if is_clean && let Some(pinned) = self.pinned.take() {
            pinned.lease.release();
        }
        let report = Report::new(self.plan.transaction.context.ids.next(), writes, ledger);
        if matches!(step, CommitResult::Ran)
            && report.get(0).is_some_and(|first| first.group_verdict() == Some(Verdict::Failed))
        {
            step = CommitResult::Rejected;
        }
        match step {
            CommitResult::Ran => Commit::Done(report),
            CommitResult::Rejected => Commit::Rejected(rejection(&report)),
            CommitResult::InDoubt(error) => Commit::InDoubt(report, error, layout.baseline.clone()),
            CommitResult::End(commit) => commit,
        }
    }

    fn judge_refusal(&self, refusal: &Refusal) -> CommitResult {
        let message = match refusal {
            Refusal::NotMaster => "the commit went to a replica (READONLY)",
            _ => "the commit was redirected",
        };
        match self.redirected(refusal, Error::new(Cause::Unreachable, message)) {
            Interruption::Fatal(_) => CommitResult::Rejected,
            retry => CommitResult::End(Commit::Interrupted(retry)),
        }
    }

    fn judge_script(
        &self,
        judge: &mut Judge<'_>,
        ops: &Ops,
        layout: &CommitExtras,
        reply: Option<crate::Reply<'_>>,
        bytes: &Bytes,
    ) -> CommitResult {
        let Some(reply) = reply else { return CommitResult::InDoubt(Error::unexpected("EXEC")) };
        match ReceiptAnswer::parse(reply) {
            ReceiptAnswer::Ran(replies) => {
                if let Some(connection) = self.connection() {
                    connection.note_script(true);
                }
                judge.stored_replies(ops, replies, false);
                CommitResult::Ran
            }
            // `min-replicas-to-write` has been switched on since it was read, and may well be met.
            ReceiptAnswer::Refused(line)
                if State::of(line) == Some(State::NoReplicas)
                    && layout
                        .snapshot
                        .as_ref()
                        .is_some_and(|read| read.min_replicas == Some(0)) =>
            {
                if let Some(connection) = self.connection() {
                    connection.forget_snapshot();
                }
                let error = Error::refused("the receipt script", line);
                CommitResult::End(Commit::Interrupted(Interruption::Retry(error, None)))
            }
            ReceiptAnswer::Refused(line) => {
                CommitResult::End(match self.refused("the receipt script", line) {
                    Interruption::Fatal(error) => Commit::Rejected(error),
                    retry => Commit::Interrupted(retry),
                })
            }
            ReceiptAnswer::Unproven(cause) if self.plan.earlier.is_none() => {
                if let Some(connection) = self.connection() {
                    connection.forget_snapshot();
                }
                CommitResult::End(Commit::Interrupted(Interruption::Retry(cause.into(), None)))
            }
            ReceiptAnswer::Obscure(error) => CommitResult::InDoubt(error),
            _ => CommitResult::End(Commit::Interrupted(Interruption::Receipt(
                bytes.slice_ref(reply.raw()),
            ))),
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "a local that lives for a few lines")]
enum CommitResult {
    Ran,
    Rejected,
    InDoubt(Error),
    End(Commit),
}

/// Inside the script, a malformed command would fail alone and leave the others applied.
fn malformed(writes: &Batch, index: usize, keys: &KeyMap) -> Option<Error> {
    let arguments = writes.command(index);
    if writes.lacks_source(index) {
        let reason = "NOSCRIPT this client has not seen the script's source";
        return Some(rejected(index, arguments.get(0), reason).with_code("NOSCRIPT"));
    }
    let reason = keys.table.queue_error(&arguments)?;
    Some(rejected(index, arguments.get(0), reason).with_code("ERR"))
}

fn rejection(report: &Report) -> Error {
    match report.iter().find_map(|op| Some((op, op.failure()?))) {
        Some((op, failure)) => {
            rejected(op.index(), op.arguments().next(), failure).with_code(failure.code())
        }
        None => report
            .get(0)
            .and_then(crate::Operation::to_error)
            .unwrap_or_else(|| Error::new(Cause::Aborted, "the server refused EXEC")),
    }
}

fn rejected(index: usize, name: Option<&[u8]>, reason: impl std::fmt::Display) -> Error {
    let name = command_name(name.unwrap_or_default());
    Error::new(
        Cause::Aborted,
        format_args!("the transaction was rejected for its command {index}, {name}: {reason}"),
    )
    .at(index)
}
