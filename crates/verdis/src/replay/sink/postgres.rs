//! PostgreSQL as a sink.

mod placeholders;

use std::borrow::Cow;
use std::collections::HashSet;
use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::future::join_all;
use tokio_postgres::types::{Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Config, Statement, Transaction};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::contract::{new_owner, taken_over};
use super::sql::{self, Parameters};
use crate::connection::{Pem, client_config};
use crate::replay::{Checkpoint, Opening, Page, Sink, SinkError};
use crate::verdict::{Cause, Error};

/// Applies each entry to a PostgreSQL database exactly once: a page's effects, duplicate check and
/// checkpoint are one transaction. A failing entry is rolled back alone.
///
/// A lost connection ends the replay, and resuming the job settles the page that was in flight.
pub struct Postgres {
    config: Config,
    pem: Pem,
    timeout: Duration,
    text: String,
    parameters: Parameters,
    session: Option<(Client, Statement)>,
    job: String,
    owner: String,
}

/// One entry's turn in a page.
struct BoundEntry<'a> {
    index: usize,
    key: Option<String>,
    values: Vec<Value<'a>>,
}

impl Postgres {
    /// Runs one statement per entry. `:name` is bound to that field, or to NULL if the entry lacks it,
    /// and the server converts it to the type it needs. `:_id`, `:_ms`, `:_key` and `:_json` are the
    /// entry's id, time, idempotency key and whole line. It connects when the replay starts.
    ///
    /// # Errors
    /// If `url` is no `postgres://` URL or connection string.
    pub fn statement(url: &str, statement: &str) -> Result<Self, Error> {
        // The parser's words can quote the password.
        let config = url.parse().map_err(|_| {
            Error::invalid("the database URL cannot be used; write it as postgres://user:password@host:port/database?sslmode=require")
        })?;
        let (text, names) = placeholders::number(statement);
        let (job, owner, pem) = Default::default();
        Ok(Self {
            config,
            pem,
            timeout: Duration::from_secs(60),
            text,
            parameters: Parameters::new(names),
            session: None,
            job,
            owner,
        })
    }

    /// The password, unless the URL has one.
    #[must_use]
    pub fn default_password(mut self, password: impl AsRef<[u8]>) -> Self {
        if self.config.get_password().is_none() {
            self.config.password(password);
        }
        self
    }

    /// Trusts these PEM certificates in place of the system's. Certificates are always verified.
    #[must_use]
    pub fn ca_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.pem.authority = Some(pem.into());
        self
    }

    /// The longest time for connecting, and for one page. Default: 60 s.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The statement's parameters that were NULL in every entry so far, as a misspelt one is.
    pub fn never_bound(&self) -> impl Iterator<Item = &str> {
        self.parameters.never_bound()
    }

    async fn connect(&self) -> Result<Client, SinkError> {
        let tls = MakeRustlsConnect::new(client_config(&self.pem)?);
        let (client, connection) =
            self.config.connect(tls).await.map_err(|error| describe(&error, &[]))?;
        tokio::spawn(connection);
        Ok(client)
    }

    async fn take_over(&mut self) -> Result<Option<Checkpoint>, SinkError> {
        let client = self.connect().await?;
        let statement = client.prepare(&self.text).await.map_err(|error| describe(&error, &[]))?;
        if statement.params().len() != self.parameters.names.len()
            || !placeholders::is_data_change(&self.text)
        {
            return Err(SinkError::new(
                "the statement must be an INSERT, UPDATE, DELETE, MERGE, CALL, SELECT or WITH, with each parameter written as :name",
            ));
        }
        let opened = async {
            // Creating needs a right that using does not.
            let exists = "SELECT to_regclass('verdis_replay_jobs') IS NOT NULL AND to_regclass('verdis_replay_keys') IS NOT NULL";
            if !client.query_one(exists, &[]).await?.try_get::<_, bool>(0)? {
                let lock = "SELECT pg_advisory_xact_lock(hashtext('verdis_replay_jobs'))";
                client.batch_execute(&format!("{lock}; {}; {}", sql::JOBS, sql::KEYS)).await?;
            }
            client
                .query_one(sql::TAKE_OVER, &[&self.job, &self.owner])
                .await?
                .try_get::<_, Option<String>>(0)
        };
        let text = opened.await.map_err(|error| describe(&error, &[]))?;
        self.session = Some((client, statement));
        Ok(text.map(|text| text.parse()).transpose()?)
    }

    async fn commit(
        &mut self,
        page: &mut Page<'_>,
        is_committing: &mut bool,
    ) -> Result<(), SinkError> {
        let (client, statement) =
            self.session.as_mut().ok_or_else(|| SinkError::new("the database is not open"))?;
        let plain = |error| describe(&error, &[]);
        let rows: Vec<_> = (page.entries())
            .map(|(index, entry)| BoundEntry {
                index,
                key: page.has_key_fields().then(|| entry.idempotency_key()),
                values: self.parameters.values(entry).into_iter().map(Value).collect(),
            })
            .collect();
        let transaction = client.transaction().await.map_err(plain)?;
        let keys: Vec<_> = rows.iter().filter_map(|row| row.key.as_deref()).collect();
        let mut seen = HashSet::new();
        if !keys.is_empty() {
            let query = "SELECT key FROM verdis_replay_keys WHERE job = $1 AND key = ANY($2)";
            let found = transaction.query(query, &[&self.job, &keys]).await.map_err(plain)?;
            seen.extend(found.iter().filter_map(|row| row.try_get::<_, String>(0).ok()));
        }
        let new_keys = apply(&transaction, statement, &rows, seen, page).await?;
        if !new_keys.is_empty() {
            let insert = "INSERT INTO verdis_replay_keys SELECT $1, unnest($2::text[])";
            transaction.execute(insert, &[&self.job, &new_keys]).await.map_err(plain)?;
        }
        let checkpoint = page.checkpoint().to_string();
        if transaction
            .execute(sql::SAVE, &[&checkpoint, &self.job, &self.owner])
            .await
            .map_err(plain)?
            == 0
        {
            return Err(taken_over());
        }
        *is_committing = !rows.is_empty();
        transaction.commit().await.map_err(|error| {
            *is_committing &= error.as_db_error().is_none();
            plain(error)
        })
    }
}

/// Pipelines the rows' statements. After a failure it goes back, and repeats those before it.
/// Returns the keys of the rows that applied.
async fn apply(
    transaction: &Transaction<'_>,
    statement: &Statement,
    mut rows: &[BoundEntry<'_>],
    mut seen: HashSet<String>,
    page: &mut Page<'_>,
) -> Result<Vec<String>, SinkError> {
    let run = async |sql: &str| {
        transaction.batch_execute(sql).await.map_err(|error| describe(&error, &[]))
    };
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
        let mut statements = Vec::new();
        for &place in &fresh {
            statements.push(transaction.execute_raw(statement, tried[place].values.as_slice()));
        }
        let results = join_all(statements).await;
        let Some((place, error)) =
            fresh.into_iter().zip(results).find_map(|(place, result)| Some((place, result.err()?)))
        else {
            run("RELEASE entries").await?;
            for (row, is_new) in tried.iter().zip(is_new) {
                if is_new { page.delivered(row.index) } else { page.duplicate(row.index) }
            }
            new_keys.extend(keys.iter().map(|&key| key.clone()));
            seen.extend(keys.into_iter().cloned());
            (rows, len) = (&rows[tried.len()..], len * 2);
            continue;
        };
        let failure = describe(&error, &tried[place].values);
        run("ROLLBACK TO entries; RELEASE entries").await.map_err(|_| failure.clone())?;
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

/// The error without the values that the server quotes. Only one about the data is the entry's own.
fn describe(error: &tokio_postgres::Error, values: &[Value<'_>]) -> SinkError {
    let Some(refusal) = error.as_db_error() else {
        let reason = error.source().map(|source| format!(": {source}")).unwrap_or_default();
        return SinkError::from(Error::new(
            Cause::Unreachable,
            format_args!("PostgreSQL: {error}{reason}"),
        ))
        .fatal();
    };
    let quoted = values
        .iter()
        .filter_map(|value| Some(format!("\"{}\"", str::from_utf8(value.0.as_deref()?).ok()?)));
    let message = quoted
        .fold(refusal.message().to_owned(), |message, value| message.replace(&value, "\"...\""));
    let code = refusal.code().code();
    let error = SinkError::new(format_args!("PostgreSQL: {message} (SQLSTATE {code})"));
    let is_about_the_server = ["08", "25", "28", "40", "42", "53", "55", "57", "58", "XX"]
        .iter()
        .any(|class| code.starts_with(class));
    if is_about_the_server { error.fatal() } else { error }
}

async fn in_time<T>(
    timeout: Duration,
    step: impl Future<Output = Result<T, SinkError>>,
) -> Result<T, SinkError> {
    let late = |_| {
        Err(Error::new(
            Cause::Timeout,
            format_args!("PostgreSQL did not answer within {timeout:?}"),
        )
        .into())
    };
    tokio::time::timeout(timeout, step).await.unwrap_or_else(late)
}

impl Sink for Postgres {
    fn keeps_checkpoint(&self) -> bool {
        true
    }

    fn target(&self) -> Option<&[u8]> {
        Some(self.text.trim().as_bytes())
    }

    async fn open(&mut self, opening: &Opening<'_>) -> Result<Option<Checkpoint>, SinkError> {
        (self.job, self.owner) = (opening.job().to_owned(), new_owner()?);
        in_time(self.timeout, self.take_over()).await
    }

    async fn deliver(&mut self, page: &mut Page<'_>) -> Result<(), SinkError> {
        let mut is_committing = false;
        let result = in_time(self.timeout, self.commit(page, &mut is_committing)).await;
        result.map_err(|error| if is_committing { error.in_doubt() } else { error })
    }

    async fn forget(&mut self, job: &str) -> Result<(), SinkError> {
        let forget = async {
            let mut client = self.connect().await?;
            let delete = async {
                let transaction = client.transaction().await?;
                for delete in sql::FORGET {
                    transaction.execute(delete, &[&job]).await?;
                }
                transaction.commit().await
            };
            match delete.await {
                Err(error)
                    if error.code() != Some(&tokio_postgres::error::SqlState::UNDEFINED_TABLE) =>
                {
                    Err(describe(&error, &[]))
                }
                _ => Ok(()),
            }
        };
        in_time(self.timeout, forget).await
    }
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Postgres").field("job", &self.job).finish_non_exhaustive()
    }
}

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
