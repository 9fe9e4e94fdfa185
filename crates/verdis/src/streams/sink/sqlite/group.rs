//! The SQLite sink for a consumer group: the tally stands where a job's checkpoint would.

use futures_util::future::BoxFuture;
use rusqlite::TransactionBehavior;

use super::Sqlite;
use super::store::{create_tables, load, write};
use crate::streams::entry::SinkError;
use crate::streams::sink::tables::{self, Database, Tables, Write};
use crate::streams::sink::tally::{Place, Spans, Tallies, Tally};

impl Sqlite {
    fn open_for_group(&mut self, job: &str) -> Result<(), SinkError> {
        self.store.recorder.begin(job)?;
        let database = &mut self.store.database;
        // A consumer that holds the write lock must not keep another from starting.
        if database.prepare(&Tables::Tallies.exist(Database::Sqlite))?.exists([])? {
            return Ok(());
        }
        let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        create_tables(&transaction, Tables::Tallies)?;
        Ok(transaction.commit()?)
    }

    fn fill_tally(&mut self, name: &str, spans: &Spans) -> Result<Tally, SinkError> {
        let lock = if spans.is_empty() {
            TransactionBehavior::Deferred
        } else {
            TransactionBehavior::Immediate
        };
        let transaction = self.store.database.transaction_with_behavior(lock)?;
        let tally =
            Tally::parse(load(&transaction, tables::LOAD_TALLY, name)?.as_deref())?.filled(spans);
        if !spans.is_empty() {
            write(&transaction, Write::tally(name, &tally))?;
        }
        transaction.commit()?;
        Ok(tally)
    }
}

impl Tallies for Sqlite {
    fn open_group<'a>(&'a mut self, job: &'a str) -> BoxFuture<'a, Result<(), SinkError>> {
        Box::pin(async move { self.open_for_group(job) })
    }

    fn fill<'a>(
        &'a mut self,
        name: &'a str,
        _: Place,
        spans: &'a Spans,
    ) -> BoxFuture<'a, Result<Tally, SinkError>> {
        Box::pin(async move { self.fill_tally(name, spans) })
    }
}
