//! What a job remembers of its sink.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use verdis::Receipts;
use verdis::replay::{Sink, SqliteStore};
use verdis_jobs::{Error, Target};

use super::Args;
use crate::secrets::{without_login, without_password};
use crate::server::ServerArgs;
use crate::streams::destination::{postgres, sqlite_path};
use crate::streams::{Server, reach};

/// A sink as the state file holds it. Statements, commands and URLs can hold secrets, so they are digests.
#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum SinkRecord {
    Stdout,
    File {
        path: String,
    },
    Stream {
        key: Vec<u8>,
        server: Target,
        prefix: String,
    },
    /// The checkpoint holds the digest of the templates.
    Commands {
        server: Target,
        prefix: String,
    },
    Sqlite {
        path: String,
        statement: String,
    },
    Postgres {
        url: String,
        statement: String,
    },
    Post {
        url: String,
    },
    Exec {
        command: String,
    },
}

impl SinkRecord {
    /// `redis` is the server of a Redis sink.
    pub(super) async fn of(args: &Args, redis: &Server, is_first_run: bool) -> Result<Self, Error> {
        let digest = |text: &str| blake3::hash(text.trim().as_bytes()).to_hex()[..32].to_owned();
        let (sink, prefix) = (&args.sink, args.prefix.receipt_prefix.clone());
        Ok(if let Some(path) = sink.file() {
            Self::File { path: resolved(path) }
        } else if let Some(key) = sink.to_stream.clone().map(OsString::into_encoded_bytes) {
            Self::Stream { key, server: redis.describe(is_first_run).await?, prefix }
        } else if !sink.command.is_empty() {
            Self::Commands { server: redis.describe(is_first_run).await?, prefix }
        } else if let Some(path) = sink.db.as_deref().and_then(sqlite_path) {
            Self::Sqlite { path: resolved(path), statement: digest(&sink.statement()) }
        } else if let Some(url) = &sink.db {
            Self::Postgres { url: without_password(url), statement: digest(&sink.statement()) }
        } else if let Some(url) = &sink.post {
            Self::Post { url: digest(&without_login(url)) }
        } else if let Some(command) = &sink.exec {
            Self::Exec { command: digest(command) }
        } else {
            Self::Stdout
        })
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Stream { key, .. }, Self::Stream { key: other_key, .. }) => {
                key == other_key && self.is_same_place(other)
            }
            (Self::Commands { .. }, _) => self.is_same_place(other),
            _ => serde_json::to_value(self).ok() == serde_json::to_value(other).ok(),
        }
    }

    /// Whether both keep their checkpoints in one place.
    pub(super) fn is_same_place(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Stream { server, prefix, .. },
                Self::Stream { server: other, prefix: other_prefix, .. },
            )
            | (
                Self::Commands { server, prefix },
                Self::Commands { server: other, prefix: other_prefix },
            ) => server.is_same(other) && prefix == other_prefix,
            (Self::Sqlite { path: one, .. }, Self::Sqlite { path: other, .. })
            | (Self::Postgres { url: one, .. }, Self::Postgres { url: other, .. }) => one == other,
            _ => false,
        }
    }

    /// Removes the checkpoint and the keys seen from the target, if it keeps them.
    pub(super) async fn forget(&self, job: &str, flags: &ServerArgs) -> Result<(), Error> {
        let connect = async |server, prefix| {
            Ok::<_, Error>(
                reach(flags, server)?.receipts(Receipts::new().prefix(prefix)).connect().await?,
            )
        };
        let forgotten = match self {
            Self::Stream { key, server, prefix } => {
                connect(server, prefix).await?.stream_sink(key).forget(job).await
            }
            Self::Commands { server, prefix } => {
                connect(server, prefix).await?.template_sink([]).forget(job).await
            }
            Self::Sqlite { path, .. } if Path::new(path).exists() => {
                Ok(SqliteStore::open(path)?.forget(job)?)
            }
            Self::Postgres { url, .. } => {
                // The stored URL has no password, so it must come from the environment.
                let hidden = ["&password=***", "password=***&", "password=***"];
                let url = hidden
                    .iter()
                    .fold(url.replace(":***@", "@"), |url, part| url.replace(part, ""));
                postgres(&url, "")?.timeout(Duration::from_secs(10)).forget(job).await
            }
            _ => Ok(()),
        };
        forgotten.map_err(Error::refused)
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

impl std::fmt::Display for SinkRecord {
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
            Self::Commands { server, .. } => write!(f, "its --command at {server}"),
            Self::Post { .. } => f.write_str("its --post URL"),
            Self::Exec { .. } => f.write_str("its --exec command"),
        }
    }
}
