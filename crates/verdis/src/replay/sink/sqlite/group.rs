//! The SQLite sink for a consumer group: the tally stands where a job's checkpoint would.

use futures_util::future::BoxFuture;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};

use super::{Sqlite, create_tables};
use crate::consume::spans::Spans;
use crate::consume::tally::{Place, Tallies, Tally};
use crate::replay::sink::tally_sql as sql;
use crate::replay::{Page, SinkError};

/// Adds the page's entries before `index` to its tally, in a transaction that holds the write lock.
pub(super) fn save(
    database: &Connection,
    job: &str,
    page: &mut Page<'_>,
    index: usize,
) -> Result<(), SinkError> {
    let name = page.turn()?.0.tally_name.clone();
    let update = page.tally_before(load(database, &name)?.as_deref(), index)?;
    database.prepare_cached(sql::SAVE)?.execute([&name, &update.text])?;
    for key in &update.keys {
        let remember = "INSERT INTO verdis_tally_keys VALUES (?, ?, ?) ON CONFLICT DO NOTHING";
        database.prepare_cached(remember)?.execute(params![job, key, update.now_millis])?;
    }
    for forget in sql::FORGET_KEYS.iter().filter(|_| page.has_key_fields()) {
        database.prepare_cached(forget)?.execute(params![job, update.forget_before_millis])?;
    }
    Ok(())
}

fn load(database: &Connection, name: &str) -> rusqlite::Result<Option<String>> {
    database.prepare_cached(sql::LOAD)?.query_row([name], |row| row.get(0)).optional()
}

impl Sqlite {
    pub(super) fn open_for_group(&mut self) -> Result<(), SinkError> {
        // A consumer that holds the write lock must not keep another from starting.
        if self.store.database.table_exists(None, "verdis_tally_keys")? {
            return Ok(());
        }
        let transaction =
            self.store.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        create_tables(&transaction)?;
        transaction.execute_batch(sql::TABLES)?;
        Ok(transaction.commit()?)
    }

    fn fill_tally(&mut self, name: &str, spans: &Spans) -> Result<Tally, SinkError> {
        let lock = if spans.is_empty() {
            TransactionBehavior::Deferred
        } else {
            TransactionBehavior::Immediate
        };
        let transaction = self.store.database.transaction_with_behavior(lock)?;
        let tally = Tally::parse(load(&transaction, name)?.as_deref())?.filled(spans);
        if !spans.is_empty() {
            transaction.execute(sql::SAVE, [name, &tally.to_string()])?;
        }
        transaction.commit()?;
        Ok(tally)
    }
}

#[doc(hidden)]
impl Tallies for Sqlite {
    fn fill<'a>(
        &'a mut self,
        name: &'a str,
        _: Place,
        spans: &'a Spans,
    ) -> BoxFuture<'a, Result<Tally, SinkError>> {
        Box::pin(async move { self.fill_tally(name, spans) })
    }
}
