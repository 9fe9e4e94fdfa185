//! The PostgreSQL sink for a consumer group: the tally stands where a job's checkpoint would.

use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::{Postgres, Typed, in_time, plain};
use crate::consume::spans::Spans;
use crate::consume::tally::{Place, Tallies, Tally};
use crate::receipt::millis;
use crate::replay::sink::{sql, tally_sql};
use crate::replay::{Page, SinkError};

/// A page does not pause between statements, so a consumer that is silent for so long has stalled.
const SHORTEST_STALL: Duration = Duration::from_secs(2);
const LONGEST_STALL: Duration = Duration::from_secs(30);

pub(super) async fn create_tables(client: &Client) -> Result<(), SinkError> {
    let query = "SELECT to_regclass('verdis_tallies') IS NOT NULL AND to_regclass('verdis_tally_keys') IS NOT NULL";
    if client.query_typed_one(query, &[]).await.and_then(|row| row.try_get(0)).map_err(plain)? {
        return Ok(());
    }
    let lock = "SELECT pg_advisory_xact_lock(hashtext('verdis_replay_jobs'))";
    client
        .batch_execute(&format!("{lock}; {}; {}", sql::KEYS, tally_sql::TABLES))
        .await
        .map_err(plain)
}

/// Makes the group's transactions take turns, since pages that write the same rows would deadlock.
/// The server ends the transaction of a consumer that stalls, or it would hold up all others.
pub(super) async fn take_turn(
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

/// Adds the page's finished entries to its tally.
pub(super) async fn save(client: &Client, job: &str, page: &mut Page<'_>) -> Result<(), SinkError> {
    let name = page.turn()?.0.tally_name.clone();
    let update = page.tally_before(Some(&lock(client, &name).await?), 0)?;
    store(client, &name, &update.text).await?;
    if page.has_key_fields() {
        let remember =
            "INSERT INTO verdis_tally_keys SELECT $1, unnest($2), $3 ON CONFLICT DO NOTHING";
        let values: [Typed<'_>; 3] = [
            (&job, Type::TEXT),
            (&update.keys, Type::TEXT_ARRAY),
            (&update.now_millis, Type::INT8),
        ];
        client.execute_typed(remember, &values).await.map_err(plain)?;
        for forget in tally_sql::FORGET_KEYS {
            let values: [Typed<'_>; 2] =
                [(&job, Type::TEXT), (&update.forget_before_millis, Type::INT8)];
            client.execute_typed(forget, &values).await.map_err(plain)?;
        }
    }
    Ok(())
}

/// Reads a tally and locks its row, which it makes if need be.
async fn lock(client: &Client, name: &str) -> Result<String, SinkError> {
    let query = "INSERT INTO verdis_tallies AS own (name, tally) VALUES ($1, '')
        ON CONFLICT (name) DO UPDATE SET tally = own.tally RETURNING tally";
    client
        .query_typed_one(query, &[(&name, Type::TEXT)])
        .await
        .and_then(|row| row.try_get(0))
        .map_err(plain)
}

async fn store(client: &Client, name: &str, text: &str) -> Result<(), SinkError> {
    let values: [Typed<'_>; 2] = [(&name, Type::TEXT), (&text, Type::TEXT)];
    client.execute_typed(tally_sql::SAVE, &values).await.map(drop).map_err(plain)
}

impl Postgres {
    async fn fill_tally(&mut self, name: &str, spans: &Spans) -> Result<Tally, SinkError> {
        let job = self.job.clone();
        let client = self.connect().await?;
        if spans.is_empty() {
            let row = client.query_typed_opt(tally_sql::LOAD, &[(&name, Type::TEXT)]).await;
            let text = row.and_then(|row| row.map(|row| row.try_get::<_, String>(0)).transpose());
            return Ok(Tally::parse(text.map_err(plain)?.as_deref())?);
        }
        let transaction = client.transaction().await.map_err(plain)?;
        take_turn(transaction.client(), &job, SHORTEST_STALL).await?;
        let tally = Tally::parse(Some(&lock(transaction.client(), name).await?))?.filled(spans);
        store(transaction.client(), name, &tally.to_string()).await?;
        transaction.commit().await.map_err(plain)?;
        Ok(tally)
    }
}

#[doc(hidden)]
impl Tallies for Postgres {
    fn fill<'a>(
        &'a mut self,
        name: &'a str,
        _: Place,
        spans: &'a Spans,
    ) -> BoxFuture<'a, Result<Tally, SinkError>> {
        Box::pin(async move {
            let tally = in_time(self.timeout, self.fill_tally(name, spans)).await;
            self.client.take_if(|_| tally.is_err());
            tally
        })
    }
}
