//! WATCH and MULTI as redis-rs code sends them, on a connection that the handle leases until EXEC.

use std::sync::Arc;

use bytes::Bytes;
use redis::{RedisResult, Value};
use tokio::sync::Mutex;

use super::Client;
use crate::batch::Batch;
use crate::connection::Purpose;
use crate::context::LeasedConversation;
use crate::context::lost_state::{Caller, Loss, LossGuard, Step};
use crate::resp::{Arguments, Frames, Reply};
use crate::verdict::{Error, Verdict, refusal};

/// A handle's own connection, from WATCH or MULTI until EXEC, and then empty. Clones made meanwhile
/// share it, since redis-rs's `transaction_async` gives its closure a clone.
#[derive(Clone, Default)]
pub(super) struct SharedConnection(Option<Arc<Mutex<Option<OwnConnection>>>>);

struct OwnConnection {
    leased: LeasedConversation,
    /// Set after the first call, until a second one shows that the caller has kept its handle.
    if_dropped: LossGuard,
}

impl SharedConnection {
    pub(super) fn is_open(&mut self) -> bool {
        self.0.take_if(|own| own.try_lock().is_ok_and(|own| own.is_none()));
        self.0.is_some()
    }

    /// Whether it has a WATCH or MULTI that no commit has used up.
    fn is_in_transaction(&self) -> bool {
        let held = self.0.as_ref().and_then(|own| own.try_lock().ok());
        held.is_some_and(|own| own.iter().any(|own| own.leased.conversation.is_in_transaction()))
    }
}

impl Client {
    pub(super) fn refuse_lost_state(&self, batch: &Batch, is_atomic: bool) -> Result<(), Error> {
        if self.context.lost_state.is_empty() || self.handle.own.is_in_transaction() {
            return Ok(());
        }
        let step = match () {
            () if is_atomic => Step::Block,
            () if has_any(batch, &["WATCH", "UNWATCH", "DISCARD"]) => Step::FreshStart,
            () if has_any(batch, &["MULTI"]) => Step::Block,
            () => Step::Other,
        };
        self.context.lost_state.check(Caller::current(), step, batch.encoded(0..batch.len()))
    }

    pub(super) async fn query_on_own_connection(
        &mut self,
        batch: &Batch,
        is_atomic: bool,
    ) -> RedisResult<Vec<Value>> {
        self.check_for_own_connection(batch)?;
        let is_unwatch = |command| is_named(&command, "UNWATCH");
        if self.handle.own.0.is_none() && batch.commands().all(is_unwatch) {
            return Ok(vec![Value::Okay; batch.len()]);
        }
        let mut held = self.handle.own.0.get_or_insert_default().clone().lock_owned().await;
        let is_first = held.is_none();
        let own = match &mut *held {
            Some(own) => own,
            None => held.insert(self.open_own_connection(batch).await?),
        };
        // If this commit fails or is dropped, the same commands would go without a WATCH next time.
        let commits = !is_first && (is_atomic || has_any(batch, &["EXEC"]));
        let digest = commits.then(|| blake3::hash(batch.encoded(0..batch.len())));
        let mut if_broken_off = LossGuard::new(self.context.clone(), digest.map(Loss::Call));
        own.if_dropped.loss = None;

        let (replies, failure) = own.leased.exchange(commands_of(batch, is_atomic)).await;
        let may_have_written = own.leased.conversation.take_may_have_written();
        if !own.leased.conversation.is_in_transaction() {
            if let Some(lease) = held.take().and_then(|own| own.leased.into_lease()) {
                lease.release();
            }
            self.handle.own.0 = None;
        } else if is_first && failure.is_none() {
            let is_in_block = has_any(batch, &["MULTI"]);
            own.if_dropped.loss = Some(if is_in_block { Loss::Multi } else { Loss::Watch });
        }
        if let Some(failure) = failure {
            let is_in_doubt = failure.is_write_in_doubt || failure.is_pop_in_doubt;
            let verdict = if is_in_doubt { Verdict::Unknown } else { Verdict::NotRun };
            // No retry layer may send a commit again by itself.
            let error = failure.error.with_verdict(verdict);
            return Err(error.beside_effects(may_have_written || commits).into());
        }
        if_broken_off.loss = None;
        let mut values: Vec<_> = Frames::new(&replies).map(Reply::to_value).collect();
        match values.pop() {
            Some(Value::ServerError(error)) if is_atomic => Err(error.into()),
            Some(exec) if is_atomic => Ok(vec![exec]),
            last => Ok(values.into_iter().chain(last).collect()),
        }
    }

    fn check_for_own_connection(&self, batch: &Batch) -> Result<(), Error> {
        for command in batch.commands() {
            let steps = ["WATCH", "UNWATCH", "MULTI", "EXEC", "DISCARD"];
            if !steps.iter().any(|step| is_named(&command, step))
                && let Some(reason) = refusal(command.clone())
            {
                let name = command.get(0).unwrap_or_default().to_ascii_uppercase();
                let name = name.escape_ascii();
                return Err(Error::invalid(format_args!("{name} cannot be sent: {reason}")));
            }
        }
        match self.context.actor {
            Some(_) => Err(Error::invalid(
                "with an actor, use Client::transaction in place of WATCH and MULTI",
            )),
            None => Ok(()),
        }
    }

    /// On a Cluster, the first key chooses the node.
    async fn open_own_connection(&self, batch: &Batch) -> Result<OwnConnection, Error> {
        let (context, topology) = (&self.context, &self.context.topology);
        let routes = topology.routes().await?;
        let key = batch.commands().find_map(|command| command.get(1));
        if key.is_none() && routes.is_cluster() {
            return Err(Error::invalid(
                "on a Cluster, start with WATCH or send the block as an atomic pipeline",
            ));
        }
        let slot = key.map_or(0, |key| routes.slot(key));
        let purpose = Purpose::database(topology.default_database());
        topology.first_seed().expect_writes();
        let lease = || async { topology.routes().await?.owner(slot).lease(purpose).await };
        let lease = context.persist(lease).await?;
        let leased = LeasedConversation::over(context.clone(), lease, slot).await?;
        Ok(OwnConnection { leased, if_dropped: LossGuard::new(context.clone(), None) })
    }
}

fn commands_of(batch: &Batch, is_atomic: bool) -> impl Iterator<Item = Bytes> {
    let bracket = |text: &'static [u8]| is_atomic.then_some(Bytes::from_static(text));
    let commands =
        (0..batch.len()).map(|index| Bytes::copy_from_slice(batch.encoded(index..index + 1)));
    let multi = bracket(b"*1\r\n$5\r\nMULTI\r\n");
    multi.into_iter().chain(commands).chain(bracket(b"*1\r\n$4\r\nEXEC\r\n"))
}

pub(super) fn is_named(command: &Arguments<'_>, name: &str) -> bool {
    command.get(0).is_some_and(|own| own.eq_ignore_ascii_case(name.as_bytes()))
}

fn has_any(batch: &Batch, names: &[&str]) -> bool {
    batch.commands().any(|command| names.iter().any(|name| is_named(&command, name)))
}
