//! redis-rs's connection trait, so that its commands, pipelines, scripts and generic code work on a client.

use std::sync::Arc;

use redis::{RedisResult, Value};

use super::Client;
use super::watching::{SharedConnection, is_named};
use crate::batch::{Batch, Operation, Report};
use crate::context::Context;
use crate::resp::integer;
use crate::verdict::{Cause, Error, Nature, Verdict};

/// What one handle has done through the trait that a connection would remember.
#[derive(Clone, Default)]
pub(crate) struct HandleState {
    /// The client's first context, once SELECT has given the handle another.
    home: Option<Arc<Context>>,
    pub(super) own: SharedConnection,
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
    pub(super) fn database(&self) -> i64 {
        self.context.topology.default_database()
    }

    /// Runs the commands, and gives a value for each: with MULTI and EXEC, one value for the whole block.
    async fn query(&mut self, batch: Batch, is_atomic: bool) -> RedisResult<Vec<Value>> {
        self.refuse_lost_state(&batch, is_atomic)?;
        let is_in_transaction = self.handle.own.is_open();
        let is_only = |name| batch.len() == 1 && is_named(&batch.command(0), name);
        let is_stateful =
            batch.needs_check && batch.ops.iter().any(|op| op.class.nature == Nature::Refused);
        if is_stateful && is_only("SELECT") && !is_in_transaction {
            let database = batch.command(0).get(1).and_then(integer);
            let database =
                database.ok_or_else(|| Error::invalid("SELECT takes a database number"))?;
            let home = self.handle.home.get_or_insert_with(|| self.context.clone());
            self.context = Box::pin(home.in_database(database)).await?;
            return Ok(vec![Value::Okay]);
        }
        if is_in_transaction || is_stateful {
            return Box::pin(self.query_on_own_connection(&batch, is_atomic)).await;
        }
        if batch.has_scripts && is_only("SCRIPT") && self.is_cluster().await? {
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
    let failed = || report.iter().find(|op| op.failure().is_some());
    if is_refused {
        let reason = match failed().and_then(Operation::failure) {
            Some(failure) => Some(failure.message().into_owned()),
            None => report.get(0).and_then(Operation::to_error).map(|error| error.to_string()),
        };
        let reason = reason.unwrap_or_default();
        let line = format!("EXECABORT Transaction discarded because of: {reason}");
        return Err(Error::server_error(&line));
    }
    let is_answered = |verdict| !matches!(verdict, Verdict::Unknown | Verdict::NotRun);
    if let Some(error) = report.first_error(is_answered) {
        // A pipeline with an id is a group. If that was refused, the command that failed says why.
        let is_aborted = error.cause() == Cause::Aborted && !error.is_beside_effects();
        let reason = failed().and_then(Operation::to_error).filter(|_| is_aborted);
        return Err(reason.unwrap_or(error).into());
    }
    let mut values = Vec::with_capacity(report.len());
    for op in report {
        values.push(match (op.reply(), op.failure()) {
            (Some(reply), _) => reply.to_value(),
            (None, Some(failure)) => Error::server_value(&failure.message()),
            (None, None) => return Err(op.to_error().unwrap_or(Cause::ReplyNotKept.into()).into()),
        });
    }
    Ok(if is_atomic { vec![Value::Array(values)] } else { values })
}

async_connection_like!(Client);

impl Once {
    fn database(&self) -> i64 {
        self.client.database()
    }

    async fn query(&mut self, mut batch: Batch, is_atomic: bool) -> RedisResult<Vec<Value>> {
        // redis-rs's `Script` loads its source through the same connection, and then calls it again.
        if batch.len() == 1 && batch.ops[0].class.nature == Nature::Scripting {
            return self.client.query(batch, false).await;
        }
        if self.client.handle.own.is_open() {
            let message =
                "an id cannot be used between WATCH and EXEC; use Client::transaction with once";
            return Err(Error::invalid(message).into());
        }
        self.client.refuse_lost_state(&batch, is_atomic)?;
        batch.give_id(&self.id);
        values_of(&self.client.run(batch).await, is_atomic)
    }
}

async_connection_like!(Once);
