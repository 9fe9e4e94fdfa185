//! The SQLite sink for a consumer group: the tally stands where a job's checkpoint would.

use async_trait::async_trait;
use rusqlite::TransactionBehavior::{Deferred, Immediate};

use super::Sqlite;
use super::store::{create_tables, load, write};
use crate::streams::entry::SinkError;
use crate::streams::sink::tables::{self, Database, Tables, Write};
use crate::streams::sink::tally::{Place, Spans, Tallies, Tally};

#[async_trait]
impl Tallies for Sqlite {
    async fn open_group(&mut self, job: &str) -> Result<(), SinkError> {
        self.store.recorder.begin(job)?;
        let database = &mut self.store.database;
        // A consumer that holds the write lock must not keep another from starting.
        if database.prepare(&Tables::Tallies.exist(Database::Sqlite))?.exists([])? {
            return Ok(());
        }
        let transaction = database.transaction_with_behavior(Immediate)?;
        create_tables(&transaction, Tables::Tallies)?;
        Ok(transaction.commit()?)
    }

    async fn fill(&mut self, name: &str, _: Place, spans: &Spans) -> Result<Tally, SinkError> {
        let lock = if spans.is_empty() { Deferred } else { Immediate };
        let transaction = self.store.database.transaction_with_behavior(lock)?;
        let stored = load(&transaction, tables::LOAD_TALLY, name)?;
        let tally = Tally::parse(stored.as_deref())?.filled(spans);
        if !spans.is_empty() {
            write(&transaction, Write::tally(name, &tally))?;
        }
        transaction.commit()?;
        Ok(tally)
    }
}
