//! A Rust transaction whose body runs in Python.

use std::time::Duration;

use bytes::Bytes;
use pyo3::prelude::*;
use verdis::redis::{self, Value};
use verdis::{Attempt, AttemptResult, Client, Outcome, Redactor, Retry, Tx, Verdict, internal};

use crate::report::{self, ErrorData, ReportData, WriterData};
use crate::task::{self, Link, Started};
use crate::{codec, seconds, setting};

#[derive(Default, IntoPyObject)]
struct OutcomeData {
    kind: &'static str,
    /// The attempt whose body's value counts.
    committed: Option<u32>,
    report: Option<ReportData>,
    error: Option<ErrorData>,
    /// The frames and verdicts of an earlier call's commit.
    receipt: Vec<(Option<Vec<u8>>, Option<&'static str>)>,
    attempts: Vec<AttemptData>,
}

#[derive(IntoPyObject)]
struct AttemptData {
    result: &'static str,
    cause: Option<&'static str>,
    watched: Vec<Vec<u8>>,
    touched: Vec<Vec<u8>>,
    writers: Vec<WriterData>,
    read_digest: String,
    elapsed: f64,
}

/// `plan` is a `verdis._transaction.Plan`, and `limit` the time for a fault.
pub fn start(
    client: &Client,
    plan: &Bound<'_, PyAny>,
    limit: Option<Duration>,
) -> PyResult<Started> {
    let retry = Retry::new()
        .attempts(setting!(plan, "attempts" as u32))
        .deadline(seconds(setting!(plan, "deadline" as f64))?);
    let keys = setting!(plan, "keys" as Vec<Vec<u8>>);
    let mut transaction =
        client.transaction(keys).retry(retry).explain(setting!(plan, "explain" as bool));
    if let Some(limit) = limit {
        transaction =
            internal::limit_faults(transaction, limit, setting!(plan, "is_deadline_given" as bool));
    }
    if let Some(id) = setting!(plan, "once" as Option<String>) {
        transaction = transaction.once(id);
    }
    if let Some(request) = setting!(plan, "fingerprint" as Option<Vec<u8>>) {
        transaction = transaction.fingerprint(request);
    }
    if let Some(actor) = setting!(plan, "actor" as Option<String>) {
        transaction = transaction.actor(actor);
    }
    let client = client.clone();
    task::start(|link| async move {
        let own = link.clone();
        let outcome = transaction.try_run(async move |tx: &mut Tx| body(own, tx).await).await;
        link.tell("end", of_outcome(outcome, &client.redactor()));
    })
}

/// Serves Python's reads until it commits or gives up. Returns the attempt's number.
async fn body(link: Link, tx: &mut Tx) -> Result<u32, ()> {
    let mut answer = link.ask("attempt", tx.attempt()).await;
    loop {
        let packed = internal::with_sources(Bytes::from(answer.bytes)).map_err(drop)?;
        let commands = internal::batch(packed, false).map_err(drop)?;
        let words = || commands.arguments(0).into_iter().flatten();
        let result = match answer.kind.as_str() {
            "commit" => {
                if !commands.is_empty() {
                    tx.queue(commands);
                }
                return Ok(tx.attempt());
            }
            "watch" => tx
                .watch(words().skip(1).map(<[u8]>::to_vec).collect::<Vec<_>>())
                .await
                .map(|()| Value::Okay),
            "read" => {
                let mut command = redis::Cmd::new();
                words().for_each(|word| _ = command.arg(word));
                redis::aio::ConnectionLike::req_packed_command(tx, &command).await
            }
            _ => return Err(()),
        };
        answer = match result {
            Ok(value) => {
                let mut frame = Vec::new();
                codec::unparse(&value, &mut frame);
                link.ask("reply", frame).await
            }
            Err(error) => link.ask("over", error.to_string()).await,
        };
    }
}

fn of_outcome(outcome: Outcome<u32, ()>, redactor: &Redactor) -> OutcomeData {
    let attempts = outcome.attempts().iter().map(of_attempt).collect();
    let mut data = OutcomeData { kind: outcome.as_str(), attempts, ..OutcomeData::default() };
    if let Outcome::Committed { report, .. } | Outcome::Unknown { report, .. } = &outcome {
        data.report = Some(report::of_report(report, redactor));
    }
    match &outcome {
        Outcome::Committed { value, .. } => data.committed = Some(*value),
        Outcome::AlreadyCommitted { receipt, .. } => {
            let frames =
                receipt.replies().map(|reply| reply.map(|reply| internal::raw(reply).to_vec()));
            let verdicts = receipt.verdicts().map(|verdict| verdict.map(Verdict::as_str));
            data.receipt = frames.zip(verdicts).collect();
        }
        _ => {}
    }
    data.error = outcome.into_result().err().as_ref().map(report::of_error);
    data
}

fn of_attempt(attempt: &Attempt) -> AttemptData {
    let conflict = attempt.conflict().cloned().unwrap_or_default();
    AttemptData {
        result: attempt.result().as_str(),
        cause: match attempt.result() {
            AttemptResult::Unknown(cause) | AttemptResult::NotRun(cause) => Some(cause.as_str()),
            _ => None,
        },
        watched: attempt.watched_keys().map(<[u8]>::to_vec).collect(),
        touched: conflict.keys().iter().map(|key| key.key().to_vec()).collect(),
        writers: conflict.writers().iter().map(report::of_writer).collect(),
        read_digest: attempt.read_digest().to_owned(),
        elapsed: attempt.elapsed().as_secs_f64(),
    }
}
