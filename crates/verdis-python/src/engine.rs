//! The Rust client, for receipts, audit trails, transactions, replays and consumers.

use std::time::Duration;

use bytes::Bytes;
use pyo3::prelude::*;
use verdis::{Batch, Client, Receipts, Retry, Sentinel, internal};

use crate::codec::Codec;
use crate::delivery::Stop;
use crate::task::{self, Started};
use crate::{consume, invalid, replay, report, seconds, setting, transaction};

#[pyclass(frozen, module = "verdis._core")]
pub struct Engine {
    pub client: Client,
    /// The time for one call. Without one nothing is tried again, and only the timeout counts.
    limit: Option<Duration>,
}

#[pymethods]
impl Engine {
    /// `target` is a `verdis._engine.Target`. Nothing connects yet.
    #[new]
    fn new(target: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (settings, urls) =
            (target.getattr("settings")?, setting!(target, "urls" as Vec<String>));
        let receipts = Receipts::new()
            .prefix(setting!(settings, "receipt_prefix" as String))
            .assume_no_eviction(setting!(settings, "assume_no_eviction" as bool))
            .ttl(seconds(setting!(settings, "receipt_ttl" as f64))?);
        let (deadline, attempts) = setting!(target, "limit" as (f64, u32));
        let deadline = seconds(deadline)?;
        let mut builder = Client::builder(urls.first().map_or("", String::as_str))
            .retry(Retry::new().attempts(attempts).deadline(deadline))
            .receipts(receipts)
            .key_salt(setting!(settings, "key_salt" as Vec<u8>))
            .sharded(setting!(settings, "sharded" as bool))
            .exactly_once(true)
            .allow_at_most_once(setting!(settings, "allow_at_most_once" as bool));
        if let Some(replicas) = setting!(settings, "wait_replicas" as Option<u32>) {
            builder = builder.wait_replicas(replicas);
        }
        builder = urls.iter().skip(1).fold(builder, |builder, url| builder.seed(url.as_str()));
        if let Some((name, urls)) = setting!(target, "sentinel" as Option<(String, Vec<String>)>) {
            let add = |sentinel: Sentinel, url: &String| sentinel.address(url.as_str());
            builder = builder.sentinel(urls.iter().fold(Sentinel::new(name), add));
        }
        if let Some(timeout) = setting!(target, "timeout" as Option<f64>) {
            builder = builder.timeout(seconds(timeout)?);
        }
        if let Some(pem) = setting!(target, "ca_certificate" as Option<Vec<u8>>) {
            builder = builder.ca_certificate(pem);
        }
        if let Some((chain, key)) =
            setting!(target, "client_certificate" as Option<(Vec<u8>, Vec<u8>)>)
        {
            builder = builder.client_certificate(chain, key);
        }
        let _entered = task::runtime()?.enter();
        let limit = Some(deadline).filter(|deadline| !deadline.is_zero());
        Ok(Self { client: internal::count_for_process(builder).build().map_err(invalid)?, limit })
    }

    fn run(
        &self,
        packed: &[u8],
        is_atomic: bool,
        once: Option<&str>,
        actor: Option<&str>,
    ) -> PyResult<Started> {
        let packed = internal::with_sources(Bytes::copy_from_slice(packed)).map_err(invalid)?;
        let mut batch = internal::batch(packed, is_atomic && once.is_none()).map_err(invalid)?;
        if let Some(id) = once {
            batch = Batch::with_id(id, batch);
        }
        if let Some(actor) = actor {
            batch.actor(actor);
        }
        let (client, limit) = (self.client.clone(), self.limit);
        task::start(|link| async move {
            let report = match limit {
                Some(limit) => internal::run_within(client.run(batch), limit).await,
                None => client.run(batch).await,
            };
            link.tell("end", report::of_report(&report, &client.redactor()));
        })
    }

    fn audit_trail(&self, key: Vec<u8>) -> PyResult<Started> {
        let client = self.client.clone();
        task::start(|link| async move {
            match client.audit_trail(key).await {
                Ok(records) => {
                    link.tell("end", records.iter().map(report::of_writer).collect::<Vec<_>>())
                }
                Err(error) => link.tell("error", report::of_error(&error)),
            }
        })
    }

    fn doctor(&self) -> PyResult<Started> {
        let client = self.client.clone();
        task::start(|link| async move {
            match client.doctor().await {
                Ok(findings) => {
                    link.tell("end", findings.iter().map(report::of_finding).collect::<Vec<_>>())
                }
                Err(error) => link.tell("error", report::of_error(&error)),
            }
        })
    }

    fn transact(&self, plan: &Bound<'_, PyAny>) -> PyResult<Started> {
        transaction::start(&self.client, plan, self.limit)
    }

    fn replay(&self, plan: &Bound<'_, PyAny>, codec: Py<Codec>, stop: Stop) -> PyResult<Started> {
        replay::start(&self.client, plan, codec, stop)
    }

    fn consume(&self, plan: &Bound<'_, PyAny>, codec: Py<Codec>, stop: Stop) -> PyResult<Started> {
        consume::start(&self.client, plan, codec, stop)
    }
}

/// What the engines have counted and not yet logged: each server, counter, number of writes and text.
#[pyfunction]
pub fn take_backlog() -> Vec<(String, &'static str, u64, String)> {
    let events = internal::counters().take_backlog().into_iter();
    events.map(|(server, it)| (server, it.counter(), it.writes(), it.to_string())).collect()
}
