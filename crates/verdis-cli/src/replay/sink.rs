//! The sink that the flags name, and what a job remembers of it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use verdis::replay::sink::{self, Commands, JsonFile, JsonLines, Post, Postgres, Sqlite};
use verdis::replay::{Incomplete, Replay, Sink, SinkError, SqliteStore, Summary};
use verdis::{Client, Receipts};

use super::Args;
use super::exec::Exec;
use crate::exit::Failure;
use crate::output::say;
use crate::secrets::{without_login, without_password};
use crate::server::{ServerArgs, read_file};
use verdis_tools::Stop;
use verdis_tools::Target;

pub(super) enum Destination {
    Stdout,
    File(JsonFile),
    Stream(Commands, Client),
    Sqlite(Sqlite),
    Postgres(Box<Postgres>),
    Post(Box<Post>),
    Exec(Exec),
}

/// A sink as the state file holds it. Statements, commands and URLs can hold secrets, so they are digests.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum SinkSpec {
    Stdout,
    File { path: String },
    Stream { key: Vec<u8>, server: Target, prefix: String },
    Sqlite { path: String, statement: String },
    Postgres { url: String, statement: String },
    Post { url: String },
    Exec { command: String },
}

fn is_postgres(database: &str) -> bool {
    let is_setting = |word: &str| {
        ["host=", "dbname=", "user=", "password="].iter().any(|name| word.starts_with(name))
    };
    (database.contains("://") && !database.starts_with("sqlite:"))
        || database.split(' ').any(is_setting)
}

fn sqlite_path(database: &str) -> &Path {
    Path::new(database.strip_prefix("sqlite://").unwrap_or(database))
}

fn postgres(url: &str, statement: &str) -> Result<Postgres, Failure> {
    Ok(std::env::var("PGPASSWORD")
        .into_iter()
        .fold(Postgres::statement(url, statement)?, Postgres::default_password))
}

impl Destination {
    pub(super) fn new(args: &Args, client: &Client, stop: Stop) -> Result<Self, Failure> {
        let flags = &args.sink;
        let authority = flags.sink_cacert.as_deref().map(read_file).transpose()?;
        Ok(if let Some(path) = flags.out.as_ref().filter(|path| *path != "-") {
            Self::File(JsonFile::new(path))
        } else if let Some(key) = &flags.to_stream {
            let target = match &flags.to_url {
                Some(url) => {
                    args.server.for_url(url).builder()?.receipts(args.prefix.receipts()).build()?
                }
                None => client.clone(),
            };
            let sink = target.stream_sink(key.as_encoded_bytes());
            Self::Stream(
                args.durability.durability().into_iter().fold(sink, Commands::durability),
                target,
            )
        } else if let Some((statement, database)) = flags.sql.as_ref().zip(flags.db.as_ref()) {
            if !is_postgres(database) {
                return Ok(Self::Sqlite(Sqlite::statement(sqlite_path(database), statement)?));
            }
            let sink = flags
                .sink_timeout
                .into_iter()
                .fold(postgres(database, statement)?, Postgres::timeout);
            Self::Postgres(Box::new(authority.into_iter().fold(sink, Postgres::ca_certificate)))
        } else if let Some(url) = &flags.post {
            let mut sink = flags.sink_timeout.into_iter().fold(Post::new(url)?, Post::timeout);
            for header in &flags.header {
                let (name, value) = header
                    .split_once(':')
                    .ok_or_else(|| Failure::usage("write each --header as 'Name: value'"))?;
                sink = sink.header(name.trim(), value.trim())?;
            }
            Self::Post(Box::new(authority.into_iter().fold(sink, Post::ca_certificate)))
        } else if let Some(command) = flags.exec.clone() {
            Self::Exec(Exec {
                command,
                timeout: flags.sink_timeout.unwrap_or(Duration::from_secs(3600)),
                stop,
            })
        } else {
            Self::Stdout
        })
    }

    /// Learns a Cluster's other nodes, any of which may stand for it later.
    pub(super) async fn connect(&self) -> Result<(), Failure> {
        if let Self::Stream(_, client) = self {
            client.is_cluster().await?;
        }
        Ok(())
    }

    pub(super) fn spec(&self, args: &Args) -> Result<SinkSpec, Failure> {
        let flags = &args.sink;
        let digest = |text: &str| blake3::hash(text.trim().as_bytes()).to_hex()[..32].to_owned();
        let [statement, database, url] =
            [&flags.sql, &flags.db, &flags.post].map(|text| text.as_deref().unwrap_or_default());
        Ok(match self {
            Self::Stdout => SinkSpec::Stdout,
            Self::File(_) => {
                SinkSpec::File { path: resolved(&flags.out.clone().unwrap_or_default()) }
            }
            Self::Stream(_, client) => SinkSpec::Stream {
                key: flags.to_stream.clone().unwrap_or_default().into_encoded_bytes(),
                server: flags
                    .to_url
                    .as_ref()
                    .map_or_else(|| args.server.clone(), |url| args.server.for_url(url))
                    .target(client)?,
                prefix: args.prefix.receipt_prefix.clone(),
            },
            Self::Sqlite(_) => SinkSpec::Sqlite {
                path: resolved(sqlite_path(database)),
                statement: digest(statement),
            },
            Self::Postgres(_) => {
                SinkSpec::Postgres { url: without_password(database), statement: digest(statement) }
            }
            Self::Post(_) => SinkSpec::Post { url: digest(&without_login(url)) },
            Self::Exec(exec) => SinkSpec::Exec { command: digest(&exec.command) },
        })
    }

    pub(super) async fn forget(&mut self, job: &str) -> Result<(), SinkError> {
        match self {
            Self::Stream(sink, _) => sink.forget(job).await,
            Self::Sqlite(sink) => sink.forget(job).await,
            Self::Postgres(sink) => sink.forget(job).await,
            _ => Ok(()),
        }
    }

    pub(super) async fn run(self, replay: Replay) -> Result<Summary, Incomplete> {
        let warn = |name: &str| {
            say(format_args!("warning: no entry had a field {name}, so :{name} was always NULL"))
        };
        match self {
            Self::Stdout => replay.run(JsonLines::new(std::io::stdout())).await,
            Self::File(sink) => replay.run(sink).await,
            Self::Stream(sink, _) => replay.run(sink).await,
            Self::Post(sink) => replay.run(*sink).await,
            Self::Exec(exec) => replay.run(sink::each(|entry| exec.handle(entry))).await,
            Self::Sqlite(mut sink) => {
                let result = replay.run(&mut sink).await;
                sink.never_bound().for_each(warn);
                result
            }
            Self::Postgres(mut sink) => {
                let result = replay.run(&mut *sink).await;
                sink.never_bound().for_each(warn);
                result
            }
        }
    }
}

/// The same text for one file, whether or not it exists yet and wherever it is named from.
fn resolved(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let folder = path.parent().and_then(|folder| folder.canonicalize().ok());
    let full: Option<PathBuf> =
        folder.zip(path.file_name()).map(|(folder, name)| folder.join(name));
    full.unwrap_or(path).to_string_lossy().into_owned()
}

impl SinkSpec {
    pub(super) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Stream { key, .. }, Self::Stream { key: other_key, .. }) => {
                key == other_key && self.is_same_place(other)
            }
            _ => serde_json::to_value(self).ok() == serde_json::to_value(other).ok(),
        }
    }

    /// Whether both keep their checkpoints in one place.
    pub(super) fn is_same_place(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Stream { server, prefix, .. },
                Self::Stream { server: other, prefix: other_prefix, .. },
            ) => server.is_same(other) && prefix == other_prefix,
            (Self::Sqlite { path: one, .. }, Self::Sqlite { path: other, .. })
            | (Self::Postgres { url: one, .. }, Self::Postgres { url: other, .. }) => one == other,
            _ => false,
        }
    }

    /// Whether the target holds the checkpoint and the keys seen.
    pub(super) fn keeps_checkpoint(&self) -> bool {
        matches!(self, Self::Stream { .. } | Self::Sqlite { .. } | Self::Postgres { .. })
    }

    /// Removes them, with the credentials that `flags` and the environment have.
    pub(super) async fn forget(&self, job: &str, flags: &ServerArgs) -> Result<(), Failure> {
        let forgotten = match self {
            Self::Stream { key, server, prefix } => {
                let is_named = flags.target(&flags.builder()?.build()?)?.is_same(server);
                let flags = if is_named { flags.clone() } else { flags.for_url(&server.url()) };
                let client =
                    flags.builder()?.receipts(Receipts::new().prefix(prefix)).connect().await?;
                client.stream_sink(key).forget(job).await
            }
            Self::Sqlite { path, .. } if Path::new(path).exists() => {
                Ok(SqliteStore::open(path)?.forget(job)?)
            }
            Self::Postgres { url, .. } => {
                postgres(
                    &url.replace(":***@", "@")
                        .replace("&password=***", "")
                        .replace("password=***&", "")
                        .replace("password=***", ""),
                    "",
                )?
                .timeout(Duration::from_secs(10))
                .forget(job)
                .await
            }
            _ => Ok(()),
        };
        forgotten.map_err(Failure::usage)
    }
}

impl std::fmt::Display for SinkSpec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Stdout => f.write_str("stdout"),
            Self::File { path } => write!(f, "--out {path}"),
            Self::Stream { key, server, .. } => {
                write!(f, "--to-stream {} at {server}", key.escape_ascii())
            }
            Self::Sqlite { path: database, .. } | Self::Postgres { url: database, .. } => {
                write!(f, "its --sql for {database}")
            }
            Self::Post { .. } => f.write_str("its --post URL"),
            Self::Exec { .. } => f.write_str("its --exec command"),
        }
    }
}
