//! redis-rs's connection trait, so that its commands, pipelines, scripts and generic code work on a client.

use std::sync::Arc;

use bytes::Bytes;
use redis::aio::ConnectionLike;
use redis::{Cmd, ErrorKind, Pipeline, RedisError, RedisFuture, RedisResult, Value};
use tokio::sync::Mutex;

use super::Client;
use crate::batch::{Batch, Operation, Report};
use crate::connection::Purpose;
use crate::courier::LeasedConversation;
use crate::resp::{Arguments, Frames, Reply, integer, uppercase};
use crate::topology::Lease;
use crate::verdict::{Error, Nature, Verdict, refusal};

/// What one handle has done through the trait that a connection would remember.
#[derive(Clone, Default)]
pub(crate) struct HandleState {
    /// As SELECT set it.
    database: Option<i64>,
    /// Its own connection, from WATCH or MULTI until EXEC, and then empty. Clones made meanwhile share it,
    /// since redis-rs's `transaction_async` gives its closure a clone.
    line: Option<Arc<Mutex<Option<LeasedConversation>>>>,
}

impl HandleState {
    fn is_in_transaction(&mut self) -> bool {
        self.line.take_if(|line| line.try_lock().is_ok_and(|line| line.is_none()));
        self.line.is_some()
    }
}

/// A client whose next calls apply once under an id. Get it from [`Client::once`].
///
/// It works with redis-rs's traits as the client does. A pipeline applies as one group.
#[derive(Clone, Debug)]
#[must_use = "it sends nothing until a command is called on it"]
pub struct Once {
    pub(super) client: Client,
    pub(super) id: Arc<str>,
}

impl Client {
    /// Runs the commands, and gives a value for each: with MULTI and EXEC, one value for the whole block.
    async fn query(&mut self, mut batch: Batch, is_atomic: bool) -> RedisResult<Vec<Value>> {
        let is_in_transaction = self.handle.is_in_transaction();
        let name = |index| batch.command(index).next().unwrap_or_default().to_ascii_uppercase();
        let is_stateful = |index: usize| batch.ops[index].class.nature == Nature::Refused;
        if batch.needs_check
            && (0..batch.len()).any(is_stateful)
            && name(0) == b"SELECT"
            && batch.len() == 1
            && !is_in_transaction
        {
            let database = batch.command(0).get(1).and_then(integer);
            let database =
                database.ok_or_else(|| Error::invalid("SELECT takes a database number"))?;
            self.check_database(database).await?;
            self.handle.database = Some(database);
            return Ok(vec![Value::Okay]);
        }
        if is_in_transaction || (batch.needs_check && (0..batch.len()).any(is_stateful)) {
            return Box::pin(self.query_on_own_connection(&batch, is_atomic)).await;
        }
        if batch.has_scripts
            && batch.len() == 1
            && name(0) == b"SCRIPT"
            && self.is_cluster().await?
        {
            let reports = Box::pin(self.run_on_masters(batch)).await?;
            let mut values = reports
                .iter()
                .map(|(_, report)| values_of(report, false))
                .collect::<RedisResult<Vec<_>>>()?;
            return Ok(values.swap_remove(0));
        }
        batch.database = self.handle.database;
        values_of(&self.run(batch).await, is_atomic)
    }

    async fn query_on_own_connection(
        &mut self,
        batch: &Batch,
        is_atomic: bool,
    ) -> RedisResult<Vec<Value>> {
        let commands = || (0..batch.len()).map(|index| batch.command(index));
        if let Some(reason) =
            commands().filter(|command| !is_transaction_step(command)).find_map(refusal)
        {
            return Err(Error::invalid(format_args!("the command cannot be sent: {reason}")).into());
        }
        if self.context.actor.is_some() {
            return Err(Error::invalid(
                "with an actor, use Client::transaction in place of WATCH and MULTI",
            )
            .into());
        }
        if self.handle.line.is_none() && commands().all(|command| is_named(&command, b"UNWATCH")) {
            return Ok(vec![Value::Okay; batch.len()]);
        }
        let mut held = self.handle.line.get_or_insert_default().clone().lock_owned().await;
        let line = match &mut *held {
            Some(line) => line,
            None => held.insert(self.open_line(batch).await?),
        };
        let bracket = |text: &'static [u8]| is_atomic.then_some(Bytes::from_static(text));
        let own =
            (0..batch.len()).map(|index| Bytes::copy_from_slice(batch.encoded(index..index + 1)));
        let all = bracket(b"*1\r\n$5\r\nMULTI\r\n")
            .into_iter()
            .chain(own)
            .chain(bracket(b"*1\r\n$4\r\nEXEC\r\n"));
        let (replies, failure) = line.exchange(all).await;
        let may_have_written = line.conversation.take_may_have_written();
        if !line.conversation.is_in_transaction() {
            held.take()
                .and_then(LeasedConversation::into_lease)
                .into_iter()
                .for_each(Lease::release);
            self.handle.line = None;
        }
        if let Some(failure) = failure {
            let verdict = if failure.is_write_in_doubt || failure.is_pop_in_doubt {
                Verdict::Unknown
            } else {
                Verdict::NotRun
            };
            return Err(failure
                .error
                .with_verdict(verdict)
                .beside_effects(may_have_written)
                .into());
        }
        let mut values: Vec<_> = Frames::new(&replies).map(Reply::to_value).collect();
        match values.pop() {
            Some(Value::ServerError(error)) if is_atomic => Err(error.into()),
            Some(exec) if is_atomic => Ok(vec![exec]),
            last => Ok(values.into_iter().chain(last).collect()),
        }
    }

    /// On a Cluster, the first key chooses the node.
    async fn open_line(&self, batch: &Batch) -> Result<LeasedConversation, Error> {
        let topology = &self.context.topology;
        let routes = topology.routes().await?;
        let key = (0..batch.len()).find_map(|index| batch.command(index).get(1));
        if key.is_none() && routes.is_cluster() {
            return Err(Error::invalid(
                "on a Cluster, start with WATCH or send the block as an atomic pipeline",
            ));
        }
        let (slot, database) =
            (key.map_or(0, |key| routes.slot(key)), ConnectionLike::get_db(self));
        let lease = routes.owner(slot).lease(Purpose::database(database)).await?;
        LeasedConversation::over(self.context.clone(), lease, slot).await
    }
}

fn is_named(command: &Arguments<'_>, name: &[u8]) -> bool {
    command.get(0).is_some_and(|own| own.eq_ignore_ascii_case(name))
}

fn is_transaction_step(command: &Arguments<'_>) -> bool {
    let mut buffer = [0; 48];
    matches!(
        uppercase(command.get(0).unwrap_or_default(), &mut buffer),
        b"WATCH" | b"UNWATCH" | b"MULTI" | b"EXEC" | b"DISCARD"
    )
}

/// As redis-rs does, it gives the server's errors as values, and fails only for lack of an answer.
fn values_of(report: &Report, is_atomic: bool) -> RedisResult<Vec<Value>> {
    let is_refused =
        is_atomic && report.get(0).and_then(Operation::group_verdict) == Some(Verdict::Failed);
    if let Some(error) =
        report.first_error(|verdict| !matches!(verdict, Verdict::Unknown | Verdict::NotRun))
        && !is_refused
    {
        return Err(error.into());
    }
    if is_refused {
        let culprit = report
            .iter()
            .find_map(Operation::failure)
            .map(|failure| failure.message().into_owned());
        let reason =
            culprit.or_else(|| Some(report.get(0)?.to_error()?.to_string())).unwrap_or_default();
        return Err(Error::server_error(&format!(
            "EXECABORT Transaction discarded because of: {reason}"
        )));
    }
    let mut values = Vec::with_capacity(report.len());
    for op in report {
        values.push(match (op.reply(), op.failure()) {
            (Some(reply), _) => reply.to_value(),
            (None, Some(failure)) => Error::server_value(&failure.message()),
            (None, None) => {
                return Err(op
                    .to_error()
                    .map_or_else(|| (ErrorKind::Client, "no reply").into(), RedisError::from));
            }
        });
    }
    Ok(if is_atomic { vec![Value::Array(values)] } else { values })
}

impl ConnectionLike for Client {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(
            async move { Ok(self.query(command.into(), false).await?.pop().unwrap_or(Value::Nil)) },
        )
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        _offset: usize,
        _count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        Box::pin(self.query(pipeline.into(), pipeline.is_transaction()))
    }

    fn get_db(&self) -> i64 {
        self.handle.database.unwrap_or_else(|| self.context.topology.default_database())
    }
}

impl Once {
    async fn query(&mut self, mut batch: Batch, is_atomic: bool) -> RedisResult<Vec<Value>> {
        // redis-rs's `Script` loads its source through the same connection, and then calls it again.
        if batch.len() == 1 && batch.ops[0].class.nature == Nature::Scripting {
            return self.client.query(batch, false).await;
        }
        if self.client.handle.is_in_transaction() {
            let message =
                "an id cannot be used between WATCH and EXEC; use Client::transaction with once";
            return Err(Error::invalid(message).into());
        }
        batch.give_id(&self.id);
        batch.database = self.client.handle.database;
        values_of(&self.client.run(batch).await, is_atomic)
    }
}

impl ConnectionLike for Once {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(
            async move { Ok(self.query(command.into(), false).await?.pop().unwrap_or(Value::Nil)) },
        )
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        _offset: usize,
        _count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        Box::pin(self.query(pipeline.into(), pipeline.is_transaction()))
    }

    fn get_db(&self) -> i64 {
        self.client.get_db()
    }
}
