//! SQLite as a sink.

mod store;

use std::collections::HashSet;
use std::path::Path;

use async_trait::async_trait;
use rusqlite::TransactionBehavior::{Deferred, Immediate};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode};

use self::store::{add_key, create_tables, has_seen, load, write};
use super::sql::comparisons::{self, Binding};
use super::sql::{self, Dialect, Statements};
use super::tables::{self, Database, Tables, Write};
use super::tally::{Place, Spans, Tallies, Tally};
use super::{Checkpoint, Opening, Page, Sink, Store};
use crate::streams::brief_debug;
use crate::streams::entry::path::MILLIS;
use crate::streams::entry::{Entry, SinkError};
use crate::verdict::Error;

pub use self::store::SqliteStore;

/// SQLite allows no dot in a parameter's name, so a private-use character stands in for it.
const DOT: &str = "\u{e000}";

type Closure = Box<dyn FnMut(&Connection, &Entry) -> Result<(), SinkError> + Send>;

enum Effect {
    /// The text as it was given, and how each of the parameters is bound.
    Statement(String, Statements, Vec<Binding>),
    Closure(Closure),
}

/// A sink that applies each entry to an SQLite database exactly once: a page's effects, duplicate check
/// and checkpoint are one transaction. A failing entry is rolled back alone. It blocks the replay's task.
///
/// ```no_run
/// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
/// use verdis::replay::sink::Sqlite;
///
/// let sink = Sqlite::statement("shop.db", "INSERT INTO orders VALUES (:_id, :customer, :cents)")?;
/// client.replay("verdis-demo:orders", ..).job("orders").run(sink).await?;
/// # Ok(()) }
/// ```
pub struct Sqlite {
    store: SqliteStore,
    effect: Effect,
}

impl Sqlite {
    /// Runs a statement per entry, or several with `;` between them, which apply together or not at all.
    /// `:name` is bound to that field or [path](Entry::lookup), which the entry must have unless it is
    /// [optional](Self::optional). `:_id`, `:_ms`, `:_key`, `:_stream` and `:_json` are its id, time,
    /// idempotency key, stream and whole line.
    ///
    /// `:_ms` is an integer. Fields are text, except where the statement compares one with a number,
    /// as in `:amount > 100`.
    ///
    /// # Errors
    /// If the file does not exist, or a statement does not compile or writes nothing.
    pub fn statement(path: impl AsRef<Path>, statement: &str) -> Result<Self, Error> {
        let path = path.as_ref();
        if !path.is_file() {
            return Err(Error::invalid(format_args!(
                "there is no database {}; create it and its table first",
                path.display()
            )));
        }
        let store = SqliteStore::open(path)?;
        let (texts, mut statements) = (Dialect::Sqlite.split(statement), Statements::default());
        if texts.is_empty() {
            return Err(Error::invalid("the statement cannot be used: it is empty"));
        }
        let mut bindings = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            let text = comparisons::mark(text, DOT);
            let names = parameters_of(&store.database, &text).map_err(|why| {
                let which = sql::which(index, texts.len());
                let why = comparisons::unmarked(&why).replace(DOT, ".");
                Error::invalid(format_args!("{which} cannot be used: {why}"))
            })?;
            bindings.extend(names.iter().map(|name| Binding::of(name).0));
            statements.push(text, names.iter().map(|name| Binding::of(name).1.into()).collect());
        }
        store.database.set_prepared_statement_cache_capacity(texts.len() + 16);
        Ok(Self { store, effect: Effect::Statement(statement.to_owned(), statements, bindings) })
    }

    /// Calls `apply` for each entry, inside the page's transaction, which it must leave open.
    ///
    /// # Errors
    /// If the file cannot be opened or created.
    pub fn with(
        path: impl AsRef<Path>,
        apply: impl FnMut(&Connection, &Entry) -> Result<(), SinkError> + Send + 'static,
    ) -> Result<Self, Error> {
        Ok(Self { store: SqliteStore::open(path)?, effect: Effect::Closure(Box::new(apply)) })
    }

    /// The connection, for making tables before the replay and reading them after it.
    #[must_use]
    pub fn connection(&self) -> &Connection {
        &self.store.database
    }

    /// Binds NULL to this parameter where an entry lacks it. Without that, the entry fails.
    #[must_use]
    pub fn optional(mut self, name: impl Into<String>) -> Self {
        if let Effect::Statement(_, statements, _) = &mut self.effect {
            statements.optional.push(name.into());
        }
        self
    }

    /// The [optional](Self::optional) parameters that were NULL in every entry so far, as a misspelt one is.
    pub fn never_bound(&self) -> impl Iterator<Item = &str> {
        match &self.effect {
            Effect::Statement(_, statements, _) => Some(statements.never_bound()),
            Effect::Closure(_) => None,
        }
        .into_iter()
        .flatten()
    }

    /// Commits the page's entries up to the first that stops it, and then reports that one.
    fn commit(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        page.end_before_dead_letters();
        let entries: Vec<_> = page.entries().collect();
        let (mut len, mut failure) = (entries.len(), None);
        // A group's page goes on after a failure, so that its tally is not rewritten for each.
        let mut passed = HashSet::new();
        let are_new = loop {
            let transaction = self.store.database.transaction_with_behavior(Immediate)?;
            let mut are_new = Vec::with_capacity(len);
            for &(index, entry) in &entries[..len] {
                if !passed.is_empty() && passed.contains(&index) {
                    are_new.push(false);
                    continue;
                }
                let key = page.has_key_fields().then(|| entry.idempotency_key());
                let job = &self.store.recorder.job;
                if key.as_ref().map_or(Ok(false), |key| has_seen(&transaction, job, key))? {
                    are_new.push(false);
                    continue;
                }
                match self.effect.apply_alone(&transaction, entry)? {
                    Ok(()) => {
                        key.map_or(Ok(()), |key| add_key(&transaction, job, &key))?;
                        are_new.push(true);
                    }
                    Err(error) if !page.takes_failures_early() => {
                        failure = Some(error);
                        break;
                    }
                    Err(error) if page.failed(index, &error) => {
                        passed.insert(index);
                        are_new.push(false);
                    }
                    Err(_) => break,
                }
            }
            len = are_new.len();
            let end = entries.get(len).map_or(usize::MAX, |next| next.0);
            let stored =
                tables::tally_of(page).map(|name| load(&transaction, tables::LOAD_TALLY, name));
            let stored = stored.transpose()?.flatten();
            for record in self.store.recorder.writes(page, stored.as_deref(), Some(end))? {
                write(&transaction, record)?;
            }
            match transaction.commit() {
                // A deferred foreign key fails only here, and names no row. Halving finds it.
                Err(error)
                    if len > 0
                        && error.sqlite_error_code() == Some(ErrorCode::ConstraintViolation) =>
                {
                    failure = (len == 1).then(|| error.into());
                    len /= 2;
                }
                committed => break committed.map(|()| are_new)?,
            }
        };
        for (&(index, _), is_new) in entries.iter().zip(are_new) {
            // The page keeps the failure of an entry that was passed.
            if is_new { page.delivered(index) } else { page.duplicate(index) }
        }
        if let Some(error) = failure {
            _ = page.failed(entries[len].0, &error);
        }
        Ok(())
    }
}

/// The names of a statement's parameters, or why it cannot run for each entry.
fn parameters_of(database: &Connection, statement: &str) -> Result<Vec<String>, String> {
    if Dialect::Sqlite.starts_with_any(statement, &sql::TRANSACTION_VERBS) {
        return Err(sql::IN_A_TRANSACTION.to_owned());
    }
    let prepared = database.prepare(statement).map_err(|error| error.to_string())?;
    let name =
        |index| Some(prepared.parameter_name(index)?.strip_prefix([':', '@'])?.replace(DOT, "."));
    let names = (1..=prepared.parameter_count()).map(name).collect::<Option<_>>();
    let names = names.ok_or("write each parameter as :name, for the field of that name")?;
    if prepared.readonly() {
        return Err("it writes nothing".to_owned());
    }
    Ok(names)
}

impl Effect {
    /// Rolls the entry back if it fails, which is the inner error. The outer one ends the page.
    fn apply_alone(
        &mut self,
        database: &Connection,
        entry: &Entry,
    ) -> Result<Result<(), SinkError>, SinkError> {
        let run = |sql| database.prepare_cached(sql)?.execute([]);
        run("SAVEPOINT entry")?;
        let applied = self.apply(database, entry);
        if database.is_autocommit() {
            let why = applied.err().map(|error| format!(": {error}")).unwrap_or_default();
            let id = entry.id();
            return Err(SinkError::new(format!("entry {id} ended the page's transaction{why}")));
        }
        if applied.is_err() {
            run("ROLLBACK TO entry")?;
        }
        run("RELEASE entry")?;
        Ok(applied)
    }

    fn apply(&mut self, database: &Connection, entry: &Entry) -> Result<(), SinkError> {
        let (statements, bindings) = match self {
            Self::Closure(apply) => return apply(database, entry),
            Self::Statement(_, statements, bindings) => (statements, bindings),
        };
        let values = statements.values(entry)?;
        let bind = |place: usize| match values[place].as_deref() {
            None => Ok(ValueRef::Null),
            Some(_) if statements.names[place] == MILLIS => {
                let millis = entry.id().millis();
                Ok(i64::try_from(millis).map_or(ValueRef::Real(millis as f64), ValueRef::Integer))
            }
            Some(value) => bindings[place].bind(&statements.names[place], value),
        };
        for (text, parameters) in &statements.list {
            let mut statement = database.prepare_cached(text)?;
            for (index, place) in parameters.clone().enumerate() {
                statement.raw_bind_parameter(index + 1, bind(place)?)?;
            }
            let mut rows = statement.raw_query();
            while rows.next()?.is_some() {}
        }
        Ok(())
    }
}

impl Sink for Sqlite {
    fn keeps_checkpoint(&self) -> bool {
        true
    }

    fn tallies(&mut self) -> Option<&mut dyn Tallies> {
        Some(self)
    }

    fn target(&self) -> Option<&[u8]> {
        match &self.effect {
            Effect::Statement(text, ..) => Some(text.trim().as_bytes()),
            Effect::Closure(_) => None,
        }
    }

    fn preview(&self, entry: &Entry) -> Result<(), SinkError> {
        let Effect::Statement(_, statements, bindings) = &self.effect else { return Ok(()) };
        for (name, binding) in statements.names.iter().zip(bindings) {
            if let Some(value) = statements.value(entry, name)? {
                // A dry run counts such entries, and does not end at the first.
                binding.bind(name, &value).map_err(SinkError::new)?;
            }
        }
        Ok(())
    }

    async fn peek(&mut self, job: &str) -> Result<Option<Checkpoint>, SinkError> {
        self.store.peek(job)
    }

    async fn peek_keys(&mut self, job: &str, keys: &[String]) -> Result<Vec<String>, SinkError> {
        let seen = |key: &String| {
            self.store.has_seen(job, key).map(|seen| seen.then(|| key.clone())).transpose()
        };
        keys.iter().filter_map(seen).collect()
    }

    async fn open(&mut self, opening: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        Store::open(&mut self.store, opening.job())
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        self.commit(page)
    }

    async fn forget(&mut self, job: &str) -> Result<(), SinkError> {
        Ok(self.store.forget(job)?)
    }
}

brief_debug!(Sqlite, this => store: this.store);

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
