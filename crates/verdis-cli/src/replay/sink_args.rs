//! The flags that name a sink.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::streams::{SecretUrl, SinkChoice, SinkOptions};
use verdis::Client;
use verdis::template::CommandTemplate;

use super::{FilterArgs, server};
use crate::exit::Failure;
use crate::secrets::{without_login, without_password};
use crate::server::{DurabilityArgs, PrefixArgs, ServerArgs, read_file};
use crate::values::positive_duration;

#[derive(clap::Args)]
#[command(next_help_heading = "Sink (default: JSON Lines on stdout, at least once)")]
#[command(group = clap::ArgGroup::new("sink"))]
#[command(group = clap::ArgGroup::new("exactly_once").args(["out", "to_stream", "command", "sql"]))]
#[command(group = clap::ArgGroup::new("redis_sink").args(["to_stream", "command"]))]
pub(crate) struct SinkArgs {
    /// Write JSON Lines to FILE, exactly once
    #[arg(long, value_name = "FILE", group = "sink")]
    pub(crate) out: Option<PathBuf>,
    /// Append the entries to this stream, exactly once
    #[arg(long, value_name = "KEY", group = "sink")]
    pub(crate) to_stream: Option<OsString>,
    /// With --to-stream, give each entry the id that it had
    #[arg(long, requires = "to_stream", conflicts_with_all = ["out", "command", "sql", "post", "exec"])]
    pub(crate) keep_ids: bool,
    /// Run this Redis command per entry, exactly once, such as 'HINCRBY balance:{{user}} cents
    /// {{payload.cents}}'; repeatable, and an entry's commands run as one group
    #[arg(long, value_name = "TEMPLATE", group = "sink", value_parser = template)]
    pub(crate) command: Vec<String>,
    /// The server for --to-stream or --command [default: the one that is read]
    #[arg(long, value_name = "URL", requires = "redis_sink", conflicts_with_all = ["out", "sql", "post", "exec"])]
    pub(crate) to_url: Option<String>,
    /// Run this statement per entry, exactly once; repeat it, or use ;, for several in one transaction.
    /// :name is a field or path; :_id, :_ms, :_key, :_stream and :_json are the entry's id, time in
    /// milliseconds, idempotency key, stream and JSON line. An entry that lacks a value fails, unless
    /// the name is --optional
    #[arg(long, value_name = "STATEMENT", group = "sink", requires = "db")]
    pub(crate) sql: Vec<String>,
    /// The database for --sql: an SQLite file, or a postgres:// URL [env: PGHOST, PGPORT, PGUSER,
    /// PGPASSWORD, PGDATABASE, PGSSLMODE, PGSSLROOTCERT]
    #[arg(long, value_name = "FILE|URL", requires = "sql", conflicts_with_all = ["out", "redis_sink", "post", "exec"])]
    pub(crate) db: Option<String>,
    /// POST each entry as JSON, with an Idempotency-Key, at least once
    #[arg(long, value_name = "URL", group = "sink")]
    pub(crate) post: Option<String>,
    /// Add this header to each POST; repeatable
    #[arg(long, value_name = "NAME: VALUE", requires = "post", conflicts_with_all = ["exactly_once", "exec"])]
    pub(crate) header: Vec<String>,
    /// POST this field as it was written, in place of the entry's JSON line
    #[arg(long, value_name = "FIELD", requires = "post", conflicts_with_all = ["exactly_once", "exec"])]
    pub(crate) body: Option<String>,
    /// Run this shell command per entry, at least once, with the entry on stdin and VERDIS_ID,
    /// VERDIS_STREAM and VERDIS_KEY (the idempotency key) in its environment. Exit 65 blames the entry; exit 69 or 75
    /// reports an outage, which stops the replay
    #[arg(long, value_name = "COMMAND", group = "sink")]
    pub(crate) exec: Option<String>,
    /// The longest time for a POST, a PostgreSQL page or a command [default: 60s; 1h for --exec]
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    pub(crate) sink_timeout: Option<Duration>,
    /// For --post and PostgreSQL, trust this PEM certificate in place of the system's
    #[arg(long, value_name = "FILE")]
    pub(crate) sink_cacert: Option<PathBuf>,
}

fn template(text: &str) -> Result<String, verdis::Error> {
    CommandTemplate::parse(text).map(|_| text.to_owned())
}

impl SinkArgs {
    /// Whether the entries, or a command's output, can appear on stdout.
    pub(crate) fn writes_to_stdout(&self) -> bool {
        !self.is_exactly_once() && self.post.is_none()
    }

    fn is_exactly_once(&self) -> bool {
        self.out.is_some() || self.is_redis() || !self.sql.is_empty()
    }

    fn is_redis(&self) -> bool {
        self.to_stream.is_some() || !self.command.is_empty()
    }

    /// Refuses other flags that this sink cannot heed.
    pub(crate) fn check(
        &self,
        concurrency: u16,
        durability: &DurabilityArgs,
        filter: &FilterArgs,
    ) -> Result<(), Failure> {
        if !filter.optional.is_empty() && !self.command.is_empty() && !filter.chooses() {
            return Err(Failure::usage(
                "--optional is for --sql and filters; a template needs each of its values, so leave out the entries that lack one with --filter",
            ));
        }
        if concurrency > 1 && self.is_exactly_once() {
            return Err(Failure::usage(
                "--concurrency is for --post and --exec; an exactly-once sink commits a page at a time",
            ));
        }
        if durability.durability().is_some() && !self.is_redis() {
            return Err(Failure::usage(
                "--wait-replicas and --wait-aof are for --to-stream and --command",
            ));
        }
        Ok(())
    }

    /// `source` is the client that reads, and `flags` are those that it was made from.
    pub(crate) fn options(
        &self,
        flags: &ServerArgs,
        (prefix, receipts): (&PrefixArgs, verdis::Receipts),
        durability: &DurabilityArgs,
        source: &Client,
        optional: &[String],
    ) -> Result<SinkOptions, Failure> {
        let choice = if self.is_redis() {
            let server = match self.to_url.as_ref().map(|url| flags.for_url(url)) {
                Some(other) => server(other.clone(), other.builder()?.receipts(receipts).build()?),
                None => server(flags.clone(), source.clone()),
            };
            let (prefix, durability) = (prefix.receipt_prefix.clone(), durability.durability());
            match self.to_stream.clone().map(OsString::into_encoded_bytes) {
                Some(key) => {
                    SinkChoice::Stream { key, server, prefix, durability, keeps_ids: self.keep_ids }
                }
                None => SinkChoice::Commands {
                    templates: self.command.clone(),
                    server,
                    prefix,
                    durability,
                },
            }
        } else {
            self.choose_outside_redis(optional)?
        };
        let authority = self.sink_cacert.as_deref().map(read_file).transpose()?;
        Ok(SinkOptions { choice, timeout: self.sink_timeout, authority })
    }

    fn choose_outside_redis(&self, optional: &[String]) -> Result<SinkChoice, Failure> {
        let secret = |url: &str, redact: fn(&str) -> String| SecretUrl {
            whole: url.to_owned(),
            redacted: redact(url),
        };
        Ok(if let Some(path) = self.out.clone().filter(|path| path != "-") {
            SinkChoice::File { path, overwrites: false }
        } else if let Some(database) = &self.db {
            // The line break ends a comment, which would otherwise take the semicolon in.
            let statement = self.sql.join("\n;");
            SinkChoice::Sql {
                database: secret(database, without_password),
                statement,
                optional: optional.to_vec(),
            }
        } else if let Some(url) = &self.post {
            let pairs = self.header.iter().map(|header| header.split_once(':'));
            let headers = pairs
                .map(|pair| pair.map(|(name, value)| (name.trim().into(), value.trim().into())));
            let headers = headers
                .collect::<Option<_>>()
                .ok_or_else(|| Failure::usage("write each --header as 'Name: value'"))?;
            SinkChoice::Post { url: secret(url, without_login), headers, body: self.body.clone() }
        } else {
            self.exec.clone().map_or(SinkChoice::Stdout, SinkChoice::Exec)
        })
    }
}
