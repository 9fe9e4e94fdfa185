//! Makes the sink that the options name.

use std::path::{Path, PathBuf};
use std::time::Duration;

use verdis::replay::sink::{self, BoxSink, Commands, JsonFile, Post, Postgres, Sqlite};
use verdis::template::CommandTemplate;
use verdis::{Client, Durability};

use super::exec::Exec;
use verdis::internal::Stop;
use verdis::internal::{Stdout, TemplateParts, with_postgres_environment};
use verdis_jobs::{Error, Target};

pub(crate) struct SinkOptions {
    pub(crate) choice: SinkChoice,
    /// The longest time for a POST, a PostgreSQL page or a command.
    pub(crate) timeout: Option<Duration>,
    /// The PEM certificates that a POST or PostgreSQL trusts in place of the system's.
    pub(crate) authority: Option<Vec<u8>>,
}

pub(crate) enum SinkChoice {
    Stdout,
    File {
        path: PathBuf,
        overwrites: bool,
    },
    /// `prefix` is the receipt prefix of the server's client.
    Stream {
        key: Vec<u8>,
        server: Server,
        prefix: String,
        durability: Option<Durability>,
        keeps_ids: bool,
    },
    /// `templates` are those of commands.
    Commands {
        templates: Vec<String>,
        server: Server,
        prefix: String,
        durability: Option<Durability>,
    },
    /// `database` is an SQLite file, or a PostgreSQL URL or connection string.
    Sql {
        database: SecretUrl,
        statement: String,
        /// The parameters that are NULL where an entry lacks them.
        optional: Vec<String>,
    },
    Post {
        url: SecretUrl,
        headers: Vec<(String, String)>,
        /// The field to post in place of the entry's line.
        body: Option<String>,
    },
    Exec(String),
}

/// An address, and the same with `***` for its login, which is all that a job stores.
pub(crate) struct SecretUrl {
    pub(crate) whole: String,
    pub(crate) redacted: String,
}

/// A server, and how a job remembers it.
pub(crate) struct Server {
    pub(crate) client: Client,
    /// A job's first run calls this after connecting, when a Cluster's other nodes are known.
    pub(crate) target: Box<DescribeServer>,
}

type DescribeServer = dyn Fn(&Client) -> Result<Target, Error> + Send + Sync;

impl Server {
    pub(super) async fn describe(&self, is_first_run: bool) -> Result<Target, Error> {
        if is_first_run {
            self.client.is_cluster().await?;
        }
        (self.target)(&self.client)
    }

    pub(crate) async fn is_same(&self, other: &Self) -> Result<bool, Error> {
        let (here, there) = (self.describe(true).await?, other.describe(true).await?);
        if here.is_same(&there) || here.database != there.database {
            return Ok(here.is_same(&there));
        }
        // One server can have several addresses, as behind a proxy.
        let (own, others) = tokio::join!(self.run_ids(), other.run_ids());
        Ok(own.iter().any(|id| others.contains(id)))
    }

    /// There are none for a user who may not ask.
    async fn run_ids(&self) -> Vec<String> {
        let texts =
            verdis::internal::ask_masters(&self.client, &[&["INFO", "server"]]).await.concat();
        let lines = texts.iter().flat_map(|text| text.lines());
        lines.filter_map(|line| line.strip_prefix("run_id:")).map(str::to_owned).collect()
    }
}

impl SinkChoice {
    /// The streams that it is known to append to, and their server.
    pub(crate) fn streams_written(&self) -> Option<(Vec<Vec<u8>>, &Server)> {
        match self {
            Self::Stream { key, server, .. } => Some((vec![key.clone()], server)),
            Self::Commands { templates, server, .. } => {
                let key =
                    |text: &String| Some(CommandTemplate::parse(text).ok()?.appends_to()?.into());
                Some((templates.iter().filter_map(key).collect(), server))
            }
            _ => None,
        }
    }
}

/// The SQL sinks keep their types, since they are asked about their parameters afterwards.
pub(crate) enum Destination {
    Sqlite(Box<Sqlite>),
    Postgres(Box<Postgres>),
    Other(BoxSink<'static>),
}

impl Destination {
    pub(crate) fn new(options: &SinkOptions, stop: Stop) -> Result<Self, Error> {
        let (timeout, authority) = (options.timeout.into_iter(), options.authority.iter().cloned());
        Ok(Self::Other(match &options.choice {
            SinkChoice::Stdout => BoxSink::new(Stdout::default()),
            SinkChoice::File { path, overwrites } => {
                BoxSink::new(JsonFile::new(path).overwrite(*overwrites))
            }
            SinkChoice::Stream { key, server, durability, keeps_ids, .. } => {
                let sink = server.client.stream_sink(key).keep_ids(*keeps_ids);
                BoxSink::new(durability.iter().copied().fold(sink, Commands::durability))
            }
            SinkChoice::Commands { templates, server, durability, .. } => {
                let templates = templates.iter().map(|text| text.parse());
                let sink = server.client.template_sink(templates.collect::<Result<Vec<_>, _>>()?);
                BoxSink::new(durability.iter().copied().fold(sink, Commands::durability))
            }
            SinkChoice::Sql { database, statement, optional } => {
                if let Some(path) = sqlite_path(&database.whole) {
                    let sink = Sqlite::statement(path, statement)?;
                    return Ok(Self::Sqlite(optional.iter().fold(sink, Sqlite::optional).into()));
                }
                let sink = timeout.fold(postgres(&database.whole, statement)?, Postgres::timeout);
                let sink = optional.iter().fold(sink, Postgres::optional);
                return Ok(Self::Postgres(authority.fold(sink, Postgres::ca_certificate).into()));
            }
            SinkChoice::Post { url, headers, body } => {
                let mut sink = timeout.fold(Post::new(&url.whole)?, Post::timeout);
                sink = body.iter().fold(sink, Post::body);
                sink = headers
                    .iter()
                    .try_fold(sink, |sink, (name, value)| sink.header(name, value))?;
                BoxSink::new(authority.fold(sink, Post::ca_certificate))
            }
            SinkChoice::Exec(command) => {
                let timeout = options.timeout.unwrap_or(Duration::from_secs(3600));
                let exec = Exec { command: command.clone(), timeout, stop };
                BoxSink::new(sink::each(move |entry| exec.clone().handle(entry)))
            }
        }))
    }

    pub(crate) fn sink(&mut self) -> BoxSink<'_> {
        match self {
            Self::Sqlite(sink) => BoxSink::new(&mut **sink),
            Self::Postgres(sink) => BoxSink::new(&mut **sink),
            Self::Other(sink) => BoxSink::new(sink),
        }
    }

    pub(crate) fn never_bound(&self) -> Vec<String> {
        match self {
            Self::Sqlite(sink) => sink.never_bound().map(str::to_owned).collect(),
            Self::Postgres(sink) => sink.never_bound().map(str::to_owned).collect(),
            Self::Other(_) => Vec::new(),
        }
    }
}

/// `None` if `database` names a PostgreSQL server.
pub(super) fn sqlite_path(database: &str) -> Option<&Path> {
    let is_setting = |word: &str| {
        ["host=", "dbname=", "user=", "password="].iter().any(|name| word.starts_with(name))
    };
    let is_postgres = (database.contains("://") && !database.starts_with("sqlite:"))
        || database.split(' ').any(is_setting);
    (!is_postgres).then(|| Path::new(database.strip_prefix("sqlite://").unwrap_or(database)))
}

pub(super) fn postgres(url: &str, statement: &str) -> Result<Postgres, Error> {
    Ok(with_postgres_environment(Postgres::statement(url, statement)?)?)
}
