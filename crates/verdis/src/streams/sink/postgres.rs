//! PostgreSQL as a sink.

mod address;
mod group;
mod statements;

use std::borrow::Cow;
use std::collections::HashSet;
use std::error::Error as StdError;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Statement, Transaction};
use tokio_postgres_rustls::MakeRustlsConnect;

use self::address::Address;
use super::sql::Statements;
use super::tables::{self, Database, Parameter, Recorder, Tables, Write};
use super::{Checkpoint, Opening, Page, Sink, tls};
use crate::streams::brief_debug;
use crate::streams::entry::{Entry, FailureKind, SinkError};
use crate::verdict::{Cause, Error};

/// A sink that applies each entry to a PostgreSQL database exactly once: a page's effects, duplicate
/// check and checkpoint are one transaction. A failing entry is rolled back alone.
///
/// A lost connection ends the replay, and resuming the job settles the page that was in flight.
/// Nothing outlives a transaction, so it works through PgBouncer in transaction mode.
pub struct Postgres {
    address: Address,
    authority: Option<Vec<u8>>,
    timeout: Duration,
    /// What must not change while a job lives.
    target: String,
    statements: Statements,
    /// The types of each statement's parameters, as the server inferred them.
    types: Vec<Vec<Type>>,
    client: Option<Client>,
    recorder: Recorder,
}

/// An entry with the values for the statements' parameters.
struct BoundEntry<'a> {
    index: usize,
    key: Option<String>,
    values: Result<Vec<Value<'a>>, SinkError>,
}

impl Postgres {
    /// Runs a statement per entry, or several with `;` between them, which apply together or not at all.
    /// `:name` is bound to that field or [path](crate::replay::Entry::lookup), which the entry must
    /// have unless it is [optional](Self::optional), and the server converts it to the type it needs.
    /// `:_id`, `:_ms`, `:_key`, `:_stream` and `:_json` are the entry's id, time, idempotency key, stream
    /// and whole line. It connects when the replay starts.
    ///
    /// # Errors
    /// If `url` is no `postgres://` URL or connection string.
    pub fn statement(url: &str, statement: &str) -> Result<Self, Error> {
        Ok(Self {
            address: Address::parse(url)?,
            authority: None,
            timeout: Duration::from_secs(60),
            target: statements::identity(statement),
            statements: statements::number_all(statement),
            types: Vec::new(),
            client: None,
            recorder: Recorder::new(Database::Postgres),
        })
    }

    /// Trusts these PEM certificates in place of the system's. Certificates are always verified.
    #[must_use]
    pub fn ca_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.authority = Some(pem.into());
        self
    }

    /// The longest time for connecting, and for one page. Default: 60 s.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Binds NULL to this parameter where an entry lacks it. Without that, the entry fails.
    #[must_use]
    pub fn optional(mut self, name: impl Into<String>) -> Self {
        self.statements.optional.push(name.into());
        self
    }

    /// The [optional](Self::optional) parameters that were NULL in every entry so far, as a misspelt one is.
    pub fn never_bound(&self) -> impl Iterator<Item = &str> {
        self.statements.never_bound()
    }

    /// The connection, which is made anew unless it is open.
    async fn connect(&mut self) -> Result<&mut Client, SinkError> {
        if let Some(client) = self.client.take().filter(|client| !client.is_closed()) {
            return Ok(self.client.insert(client));
        }
        if let (None, Some(path)) = (&self.authority, &self.address.authority_file) {
            let cannot =
                |error| Error::invalid(format_args!("cannot read {}: {error}", path.display()));
            self.authority = Some(std::fs::read(path).map_err(cannot)?);
        }
        let tls = MakeRustlsConnect::new(tls::config(self.authority.as_deref())?);
        let (client, connection) = self.address.config.connect(tls).await.map_err(plain)?;
        tokio::spawn(connection);
        Ok(self.client.insert(client))
    }

    /// Checks the statements and makes the tables, in a transaction that the caller commits.
    async fn prepare(
        &mut self,
        job: &str,
        tables: Tables,
    ) -> Result<(Transaction<'_>, &Recorder), SinkError> {
        self.recorder.begin(job)?;
        self.connect().await?;
        let client = self.client.as_mut().ok_or_else(not_open)?;
        let transaction = client.transaction().await.map_err(plain)?;
        self.types = statements::infer_types(&transaction, &self.statements).await?;
        // Looking up a user's types leaves prepared statements behind, on a connection that a pooler
        // hands to others.
        transaction.batch_execute("DEALLOCATE ALL").await.map_err(plain)?;
        if !has_tables(transaction.client(), tables).await? {
            let create = tables.create(Database::Postgres).join("; ");
            transaction.batch_execute(&create).await.map_err(plain)?;
        }
        Ok((transaction, &self.recorder))
    }

    async fn commit(
        &mut self,
        page: &mut Page<'_>,
        is_committing: &mut bool,
    ) -> Result<(), SinkError> {
        let client = self.client.as_mut().ok_or_else(not_open)?;
        page.end_before_dead_letters();
        let bind = |(index, entry)| BoundEntry {
            index,
            values: self.statements.values(entry).map(|all| all.into_iter().map(Value).collect()),
            key: page.has_key_fields().then(|| entry.idempotency_key()),
        };
        let rows: Vec<_> = page.entries().map(bind).collect();
        let transaction = client.transaction().await.map_err(plain)?;
        if let Some(claim_after) = page.group().map(|group| group.claim_after) {
            group::lock_group(transaction.client(), &self.recorder.job, claim_after).await?;
        }
        let keys: Vec<_> = rows.iter().filter_map(|row| row.key.clone()).collect();
        let seen = seen_among(transaction.client(), &self.recorder.job, &keys).await?;
        // A pooler may give each transaction another connection, so the statements live in this one only.
        let mut prepared = Vec::new();
        for ((text, parameters), types) in self.statements.list.iter().zip(&self.types) {
            let statement = transaction.prepare_typed(text, types).await.map_err(plain)?;
            prepared.push((statement, parameters.clone()));
        }
        let new_keys =
            apply(&transaction, &prepared, &rows, HashSet::from_iter(seen), page).await?;
        // Dropping closes them. After the commit, a pooler could send that to another connection.
        drop(prepared);
        if !new_keys.is_empty() {
            let insert = "INSERT INTO verdis_replay_keys SELECT $1, unnest($2)";
            let values: [Typed<'_>; 2] =
                [(&self.recorder.job, Type::TEXT), (&new_keys, Type::TEXT_ARRAY)];
            transaction.execute_typed(insert, &values).await.map_err(plain)?;
        }
        let stored = match tables::tally_of(page) {
            Some(name) => group::lock_tally(transaction.client(), name).await?,
            None => None,
        };
        for record in self.recorder.writes(page, stored.as_deref(), None)? {
            write(transaction.client(), record).await?;
        }
        *is_committing = !rows.is_empty();
        transaction.commit().await.map_err(|error| {
            // An error that ends the connection can come after the commit, from the server or a pooler.
            *is_committing &= error.as_db_error().is_none_or(|refusal| {
                refusal.parsed_severity() != Some(Severity::Error)
                    || refusal.code().code().starts_with("08")
            });
            plain(error)
        })
    }
}

/// Takes what the sink's URL leaves out from `PGHOST` and the other variables that `psql` reads.
///
/// # Errors
/// If one of them has a value that cannot be used.
pub fn with_postgres_environment(mut sink: Postgres) -> Result<Postgres, Error> {
    sink.address.fill(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))?;
    Ok(sink)
}

type Typed<'a> = (&'a (dyn ToSql + Sync), Type);

fn not_open() -> SinkError {
    SinkError::new("the database is not open")
}

async fn has_tables(client: &Client, tables: Tables) -> Result<bool, SinkError> {
    Ok(load(client, &tables.exist(Database::Postgres), &[]).await?.is_some())
}

/// The text in the query's only row, if there is one.
async fn load(client: &Client, query: &str, values: &[&str]) -> Result<Option<String>, SinkError> {
    let values: Vec<Typed<'_>> = values.iter().map(|value| (value as _, Type::TEXT)).collect();
    let row = client.query_typed_opt(query, &values).await.map_err(plain)?;
    row.map_or(Ok(None), |row| row.try_get(0)).map_err(plain)
}

async fn write(client: &Client, write: Write) -> Result<(), SinkError> {
    let values: Vec<Typed<'_>> = (write.values.iter())
        .map(|value| match value {
            Parameter::Text(text) => (text as _, Type::TEXT),
            Parameter::Integer(number) => (number as _, Type::INT8),
            Parameter::Texts(texts) => (texts as _, Type::TEXT_ARRAY),
        })
        .collect();
    match client.execute_typed(write.sql, &values).await.map_err(plain)? {
        0 => write.if_unchanged.map_or(Ok(()), Err),
        _ => Ok(()),
    }
}

async fn seen_among(client: &Client, job: &str, keys: &[String]) -> Result<Vec<String>, SinkError> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let query = "SELECT key FROM verdis_replay_keys WHERE job = $1 AND key = ANY($2)";
    let found = client.query_typed(query, &[(&job, Type::TEXT), (&keys, Type::TEXT_ARRAY)]).await;
    found.and_then(|rows| rows.iter().map(|row| row.try_get(0)).collect()).map_err(plain)
}

/// Pipelines the rows' statements. A failure rolls them all back, so those before it run again.
/// Returns the keys of the rows that applied.
async fn apply(
    transaction: &Transaction<'_>,
    statements: &[(Statement, std::ops::Range<usize>)],
    mut rows: &[BoundEntry<'_>],
    mut seen: HashSet<String>,
    page: &mut Page<'_>,
) -> Result<Vec<String>, SinkError> {
    let run = async |sql: &str| transaction.batch_execute(sql).await.map_err(plain);
    run("SET CONSTRAINTS ALL IMMEDIATE").await?;
    let (mut new_keys, mut len) = (Vec::new(), rows.len());
    while !rows.is_empty() {
        let (mut keys, tried) = (HashSet::new(), &rows[..len.min(rows.len())]);
        let is_new: Vec<_> = tried
            .iter()
            .map(|row| row.key.as_ref().is_none_or(|key| !seen.contains(key) && keys.insert(key)))
            .collect();
        let fresh: Vec<_> = (0..tried.len()).filter(|&place| is_new[place]).collect();
        run("SAVEPOINT entries").await?;
        let (mut sent, mut unbound) = (Vec::new(), None);
        for place in fresh {
            let values = match &tried[place].values {
                Ok(values) => values.as_slice(),
                Err(error) => {
                    unbound = Some((place, error.clone()));
                    break;
                }
            };
            for (statement, parameters) in statements {
                let result = transaction.execute_raw(statement, &values[parameters.clone()]);
                sent.push(result.map(move |result| Some((place, result.err()?, values))));
            }
        }
        let refused = join_all(sent).await.into_iter().flatten().next();
        let refused = refused.map(|(place, error, values)| (place, describe(&error, values)));
        let Some((place, failure)) = refused.or(unbound) else {
            run("RELEASE entries").await?;
            for (row, is_new) in tried.iter().zip(is_new) {
                if is_new { page.delivered(row.index) } else { page.duplicate(row.index) }
            }
            new_keys.extend(keys.iter().map(|&key| key.clone()));
            seen.extend(keys.into_iter().cloned());
            rows = &rows[tried.len()..];
            len *= 2;
            continue;
        };
        if let Err(lost) = run("ROLLBACK TO entries; RELEASE entries").await {
            // The connection has ended. That must count as an outage, also right after a bad row.
            return Err(if failure.may_pass() { failure } else { lost });
        }
        len = place.max(1);
        if place == 0 {
            if !page.failed(rows[0].index, &failure) {
                break;
            }
            rows = &rows[1..];
        }
    }
    Ok(new_keys)
}

fn plain(error: tokio_postgres::Error) -> SinkError {
    describe(&error, &[])
}

/// The error without the values that the server quotes. Only one about the data is the entry's own.
fn describe(error: &tokio_postgres::Error, values: &[Value<'_>]) -> SinkError {
    let Some(refusal) = error.as_db_error() else {
        let reason = error.source().map(|source| format!(": {source}")).unwrap_or_default();
        let advice = tls::advice(error);
        let cause = if advice.is_some() { Cause::Credentials } else { Cause::Unreachable };
        let message = format!("PostgreSQL: {error}{reason}{}", advice.unwrap_or_default());
        return SinkError::from(Error::new(cause, message)).fatal();
    };
    let quoted = values
        .iter()
        .filter_map(|value| Some(format!("\"{}\"", str::from_utf8(value.0.as_deref()?).ok()?)));
    let message = quoted
        .fold(refusal.message().to_owned(), |message, value| message.replace(&value, "\"...\""));
    let code = refusal.code().code();
    // It is chance whether a server's last words arrive, so they must count as the closing itself does.
    let is_closing = matches!(code, "25P03" | "25P04" | "57P01" | "57P02" | "57P03" | "57P05");
    let cause = if is_closing { Cause::Unreachable } else { Cause::Sink };
    SinkError::from(Error::new(cause, format_args!("PostgreSQL: {message} (SQLSTATE {code})")))
        .with_kind(FailureKind::of_sqlstate(code))
}

async fn in_time<T>(
    timeout: Duration,
    step: impl Future<Output = Result<T, SinkError>>,
) -> Result<T, SinkError> {
    let problem = || format!("PostgreSQL did not answer within {timeout:?}");
    let late = |_| Err(Error::new(Cause::Timeout, problem()).into());
    tokio::time::timeout(timeout, step).await.unwrap_or_else(late)
}

impl Sink for Postgres {
    fn keeps_checkpoint(&self) -> bool {
        true
    }

    fn tallies(&mut self) -> Option<&mut dyn super::tally::Tallies> {
        Some(self)
    }

    fn target(&self) -> Option<&[u8]> {
        Some(self.target.as_bytes())
    }

    fn preview(&self, entry: &Entry) -> Result<(), SinkError> {
        self.statements.preview(entry)
    }

    async fn peek(&mut self, job: &str) -> Result<Option<Checkpoint>, SinkError> {
        in_time(self.timeout, async {
            let client = self.connect().await?;
            if !has_tables(client, Tables::Checkpoints).await? {
                return Ok(None);
            }
            let text = load(client, tables::LOAD_CHECKPOINT, &[job]).await?;
            Ok(text.map(|text| text.parse()).transpose()?)
        })
        .await
    }

    async fn peek_keys(&mut self, job: &str, keys: &[String]) -> Result<Vec<String>, SinkError> {
        in_time(self.timeout, async { seen_among(self.connect().await?, job, keys).await }).await
    }

    async fn open(&mut self, opening: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        in_time(self.timeout, async {
            let (transaction, run) = self.prepare(opening.job(), Tables::Checkpoints).await?;
            let query = format!("{} RETURNING checkpoint", tables::TAKE_OVER);
            let text = load(transaction.client(), &query, &[&run.job, &run.owner]).await?;
            let checkpoint = text.map(|text| text.parse()).transpose()?;
            transaction.commit().await.map_err(plain)?;
            Ok(checkpoint)
        })
        .await
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let mut is_committing = false;
        let result = in_time(self.timeout, self.commit(page, &mut is_committing)).await;
        // A connection that timed out would hold up the next run with this sink.
        if result.is_err() {
            self.client = None;
        }
        result.map_err(|error| if is_committing { error.in_doubt() } else { error })
    }

    async fn forget(&mut self, job: &str) -> Result<(), SinkError> {
        in_time(self.timeout, async {
            let client = self.connect().await?;
            let delete = async {
                let transaction = client.transaction().await?;
                for delete in tables::FORGET_JOB {
                    transaction.execute_typed(delete, &[(&job, Type::TEXT)]).await?;
                }
                transaction.commit().await
            };
            match delete.await {
                Err(error) if error.code() != Some(&SqlState::UNDEFINED_TABLE) => Err(plain(error)),
                _ => Ok(()),
            }
        })
        .await
    }
}

brief_debug!(Postgres, this => job: this.recorder.job);

/// A field, sent as text for the server to convert, or as it is for `bytea`.
#[derive(Debug)]
struct Value<'a>(Option<Cow<'a, [u8]>>);

impl ToSql for Value<'_> {
    fn to_sql(
        &self,
        _: &Type,
        out: &mut BytesMut,
    ) -> Result<IsNull, Box<dyn StdError + Sync + Send>> {
        Ok(self.0.as_deref().map_or(IsNull::Yes, |bytes| {
            out.extend_from_slice(bytes);
            IsNull::No
        }))
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, column: &Type) -> Format {
        if *column == Type::BYTEA { Format::Binary } else { Format::Text }
    }

    to_sql_checked!();
}
