//! redis-rs's connection trait, so that its commands, pipelines, scripts and generic code work on a client.

use std::sync::Arc;

use redis::aio::ConnectionLike;
use redis::{Cmd, ErrorKind, Pipeline, RedisError, RedisFuture, RedisResult, Value};

use super::Client;
use super::watching::SharedLine;
use crate::batch::{Batch, Operation, Report};
use crate::context::Context;
use crate::resp::integer;
use crate::verdict::{Cause, Error, Nature, Verdict};

/// What one handle has done through the trait that a connection would remember.
#[derive(Clone, Default)]
pub(crate) struct HandleState {
    /// The client's first context, once SELECT has given the handle another.
    home: Option<Arc<Context>>,
    pub(super) line: SharedLine,
}

/// Sends one command or pipeline under an id. Get it from [`Client::once`].
///
/// It works with redis-rs's traits as the client does, and a pipeline applies as one group. An id stands
/// for one call: the same call again gets the first one's reply, and another call gets IDCONFLICT.
#[derive(Clone, Debug)]
#[must_use = "it sends nothing until a command is called on it"]
pub struct Once {
    pub(super) client: Client,
    pub(super) id: Arc<str>,
}

impl Client {
    /// Runs the commands, and gives a value for each: with MULTI and EXEC, one value for the whole block.
    async fn query(&mut self, batch: Batch, is_atomic: bool) -> RedisResult<Vec<Value>> {
        self.refuse_lost_state(&batch, is_atomic)?;
        let is_in_transaction = self.handle.line.is_open();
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
            let home = self.handle.home.get_or_insert_with(|| self.context.clone());
            self.context = Box::pin(home.in_database(database)).await?;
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
        values_of(&self.run(batch).await, is_atomic)
    }
}

/// As redis-rs does, it gives the server's errors as values, and fails only for lack of an answer.
fn values_of(report: &Report, is_atomic: bool) -> RedisResult<Vec<Value>> {
    let is_refused =
        is_atomic && report.get(0).and_then(Operation::group_verdict) == Some(Verdict::Failed);
    if let Some(error) =
        report.first_error(|verdict| !matches!(verdict, Verdict::Unknown | Verdict::NotRun))
        && !is_refused
    {
        // A pipeline with an id is a group, and the command that it was refused for says why.
        let culprit = report.iter().find(|op| op.failure().is_some()).and_then(Operation::to_error);
        let is_for_culprit = error.cause() == Cause::Aborted && !error.is_beside_effects();
        return Err(culprit.filter(|_| is_for_culprit).unwrap_or(error).into());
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
        self.context.topology.default_database()
    }
}

impl Once {
    async fn query(&mut self, mut batch: Batch, is_atomic: bool) -> RedisResult<Vec<Value>> {
        // redis-rs's `Script` loads its source through the same connection, and then calls it again.
        if batch.len() == 1 && batch.ops[0].class.nature == Nature::Scripting {
            return self.client.query(batch, false).await;
        }
        if self.client.handle.line.is_open() {
            let message =
                "an id cannot be used between WATCH and EXEC; use Client::transaction with once";
            return Err(Error::invalid(message).into());
        }
        self.client.refuse_lost_state(&batch, is_atomic)?;
        batch.give_id(&self.id);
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
