//! What a job remembers of its sink.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use verdis::replay::{Sink, SqliteStore};
use verdis::{ClientBuilder, Receipts};

use super::destination::{SinkChoice, postgres, sqlite_path};
use verdis_jobs::{Error, Target};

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
    pub(super) async fn of(choice: &SinkChoice, is_first_run: bool) -> Result<Self, Error> {
        let digest = |text: &str| blake3::hash(text.trim().as_bytes()).to_hex()[..32].to_owned();
        Ok(match choice {
            SinkChoice::Stdout => Self::Stdout,
            SinkChoice::File { path, .. } => Self::File { path: resolved(path) },
            SinkChoice::Stream { key, server, prefix, .. } => Self::Stream {
                key: key.clone(),
                server: server.describe(is_first_run).await?,
                prefix: prefix.clone(),
            },
            SinkChoice::Commands { server, prefix, .. } => Self::Commands {
                server: server.describe(is_first_run).await?,
                prefix: prefix.clone(),
            },
            SinkChoice::Sql { database, statement, .. } => match sqlite_path(&database.whole) {
                Some(path) => Self::Sqlite { path: resolved(path), statement: digest(statement) },
                None => {
                    Self::Postgres { url: database.redacted.clone(), statement: digest(statement) }
                }
            },
            SinkChoice::Post { url, .. } => Self::Post { url: digest(&url.redacted) },
            SinkChoice::Exec(command) => Self::Exec { command: digest(command) },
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
    pub(super) async fn forget(
        &self,
        job: &str,
        reach: impl FnOnce(&Target) -> Result<ClientBuilder, Error>,
    ) -> Result<(), Error> {
        let forgotten = match self {
            Self::Stream { key, server, prefix } => {
                let client =
                    reach(server)?.receipts(Receipts::new().prefix(prefix)).connect().await?;
                client.stream_sink(key).forget(job).await
            }
            Self::Commands { server, prefix } => {
                let client =
                    reach(server)?.receipts(Receipts::new().prefix(prefix)).connect().await?;
                client.template_sink([]).forget(job).await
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
