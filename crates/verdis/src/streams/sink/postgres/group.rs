//! The PostgreSQL sink for a consumer group: the tally stands where a job's checkpoint would.

use std::time::Duration;

use async_trait::async_trait;
use tokio_postgres::Client;

use super::{Postgres, in_time, load, plain, write};
use crate::receipt::millis;
use crate::streams::entry::SinkError;
use crate::streams::sink::tables::{self, Tables, Write};
use crate::streams::sink::tally::{Place, Spans, Tallies, Tally};

/// A page does not pause between statements, so a consumer that is silent for so long has stalled.
const SHORTEST_STALL: Duration = Duration::from_secs(2);
const LONGEST_STALL: Duration = Duration::from_secs(30);

/// Lets only one of the group's transactions run at a time, since pages that write the same rows would deadlock.
/// The server ends the transaction of a consumer that stalls, or it would hold up all others.
pub(super) async fn lock_group(
    client: &Client,
    job: &str,
    stall: Duration,
) -> Result<(), SinkError> {
    let stall = millis(stall.clamp(SHORTEST_STALL, LONGEST_STALL));
    let digest = blake3::hash(job.as_bytes());
    let number =
        digest.as_bytes().first_chunk().map_or(0, |bytes| i64::from_be_bytes(*bytes) & i64::MAX);
    let begin = format!(
        "SET LOCAL idle_in_transaction_session_timeout = {stall}; SELECT pg_advisory_xact_lock({number})"
    );
    client.batch_execute(&begin).await.map_err(plain)
}

/// Reads a tally and locks its row.
pub(super) async fn lock_tally(client: &Client, name: &str) -> Result<Option<String>, SinkError> {
    load(client, &format!("{} RETURNING tally", tables::LOCK_TALLY), &[name]).await
}

impl Postgres {
    async fn fill_tally(&mut self, name: &str, spans: &Spans) -> Result<Tally, SinkError> {
        let job = self.recorder.job.clone();
        let client = self.connect().await?;
        if spans.is_empty() {
            return Ok(Tally::parse(load(client, tables::LOAD_TALLY, &[name]).await?.as_deref())?);
        }
        let transaction = client.transaction().await.map_err(plain)?;
        lock_group(transaction.client(), &job, SHORTEST_STALL).await?;
        let stored = lock_tally(transaction.client(), name).await?;
        let tally = Tally::parse(stored.as_deref())?.filled(spans);
        write(transaction.client(), Write::tally(name, &tally)).await?;
        transaction.commit().await.map_err(plain)?;
        Ok(tally)
    }
}

#[async_trait]
impl Tallies for Postgres {
    async fn open_group(&mut self, job: &str) -> Result<(), SinkError> {
        in_time(self.timeout, async {
            let (transaction, _) = self.prepare(job, Tables::Tallies).await?;
            transaction.commit().await.map_err(plain)
        })
        .await
    }

    async fn fill(&mut self, name: &str, _: Place, spans: &Spans) -> Result<Tally, SinkError> {
        let tally = in_time(self.timeout, self.fill_tally(name, spans)).await;
        if tally.is_err() {
            self.client = None;
        }
        tally
    }
}
