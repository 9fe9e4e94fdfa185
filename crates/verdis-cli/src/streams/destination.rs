//! Makes the sink that the flags name.

use std::path::Path;
use std::time::Duration;

use verdis::internal::{Stdout, Stop, with_postgres_environment};
use verdis::replay::sink::{self, BoxSink, Commands, Post, Postgres, Sqlite};
use verdis::{Client, Durability};
use verdis_jobs::Error;

use super::SinkArgs;
use super::exec::Exec;
use crate::exit::Failure;
use crate::output::{printable_bytes, say};
use crate::server::read_file;

/// The SQL sinks keep their types, since they are asked about their parameters afterwards.
pub(crate) enum Destination {
    Sqlite(Box<Sqlite>),
    Postgres(Box<Postgres>),
    Other(BoxSink<'static>),
}

impl Destination {
    /// `redis` is the server of a Redis sink, and `file` makes the sink for `--out FILE`.
    pub(crate) fn new(
        args: &SinkArgs,
        (redis, durability): (&Client, Option<Durability>),
        optional: &[String],
        file: impl FnOnce(&Path) -> Result<BoxSink<'static>, Error>,
        stop: Stop,
    ) -> Result<Self, Failure> {
        let authority = args.sink_cacert.as_deref().map(read_file).transpose()?.into_iter();
        let timeout = args.sink_timeout.into_iter();
        let durable = |sink| BoxSink::new(durability.into_iter().fold(sink, Commands::durability));
        Ok(Self::Other(if let Some(path) = args.file() {
            file(path)?
        } else if let Some(key) = &args.to_stream {
            durable(redis.stream_sink(key.as_encoded_bytes()).keep_ids(args.keep_ids))
        } else if !args.command.is_empty() {
            durable(redis.template_sink(args.command.clone()))
        } else if let Some(path) = args.db.as_deref().and_then(sqlite_path) {
            let sink = Sqlite::statement(path, &args.statement())?;
            return Ok(Self::Sqlite(optional.iter().fold(sink, Sqlite::optional).into()));
        } else if let Some(url) = &args.db {
            let sink = timeout.fold(postgres(url, &args.statement())?, Postgres::timeout);
            let sink = optional.iter().fold(sink, Postgres::optional);
            return Ok(Self::Postgres(authority.fold(sink, Postgres::ca_certificate).into()));
        } else if let Some(url) = &args.post {
            let mut sink = args.body.iter().fold(Post::new(url)?, Post::body);
            for header in &args.header {
                let malformed = || Failure::usage("write each --header as 'Name: value'");
                let (name, value) = header.split_once(':').ok_or_else(malformed)?;
                sink = sink.header(name.trim(), value.trim())?;
            }
            BoxSink::new(authority.fold(timeout.fold(sink, Post::timeout), Post::ca_certificate))
        } else if let Some(command) = args.exec.clone() {
            let timeout = args.sink_timeout.unwrap_or(Duration::from_secs(3600));
            let exec = Exec { command, timeout, stop };
            BoxSink::new(sink::each(move |entry| exec.clone().handle(entry)))
        } else {
            BoxSink::new(Stdout::default())
        }))
    }

    pub(crate) fn sink(&mut self) -> BoxSink<'_> {
        match self {
            Self::Sqlite(sink) => BoxSink::new(&mut **sink),
            Self::Postgres(sink) => BoxSink::new(&mut **sink),
            Self::Other(sink) => BoxSink::new(sink),
        }
    }

    /// Warns of SQL parameters and `absent` fields that no entry had, as with a misspelt one.
    pub(crate) fn warn_of_absent<'a>(&self, absent: impl Iterator<Item = &'a [u8]>) {
        let never_bound: Vec<_> = match self {
            Self::Sqlite(sink) => sink.never_bound().collect(),
            Self::Postgres(sink) => sink.never_bound().collect(),
            Self::Other(_) => Vec::new(),
        };
        for name in never_bound {
            say(format_args!("warning: no entry had a field {name}, so :{name} was always NULL"));
        }
        for name in absent.map(printable_bytes) {
            say(format_args!("warning: no entry had a field {name}"));
        }
    }
}

/// `None` if `database` names a PostgreSQL server.
pub(crate) fn sqlite_path(database: &str) -> Option<&Path> {
    let is_setting = |word: &str| {
        ["host=", "dbname=", "user=", "password="].iter().any(|name| word.starts_with(name))
    };
    let is_postgres = (database.contains("://") && !database.starts_with("sqlite:"))
        || database.split(' ').any(is_setting);
    (!is_postgres).then(|| Path::new(database.strip_prefix("sqlite://").unwrap_or(database)))
}

pub(crate) fn postgres(url: &str, statement: &str) -> Result<Postgres, Error> {
    Ok(with_postgres_environment(Postgres::statement(url, statement)?)?)
}
