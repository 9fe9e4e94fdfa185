//! The flags that name a sink.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use verdis::internal::TemplateParts;
use verdis::template::CommandTemplate;

use super::FilterArgs;
use crate::exit::Failure;
use crate::server::DurabilityArgs;
use crate::values::positive_duration;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Sink (where entries go; by default to stdout as JSON Lines, at least once)"
)]
#[command(group = clap::ArgGroup::new("sink"))]
#[command(group = clap::ArgGroup::new("exactly_once").args(["out", "to_stream", "command", "sql"]))]
#[command(group = clap::ArgGroup::new("redis_sink").args(["to_stream", "command"]))]
pub(crate) struct SinkArgs {
    /// Write JSON Lines to FILE, exactly once
    #[arg(long, value_name = "FILE", group = "sink", display_order = 0)]
    pub(crate) out: Option<PathBuf>,
    /// Run this Redis command for each entry, exactly once, such as 'HINCRBY totals {{user}}
    /// {{payload.cents}}'. Repeat it to run several commands together
    #[arg(long, value_name = "TEMPLATE", group = "sink")]
    pub(crate) command: Vec<CommandTemplate>,
    /// Append the entries to this stream, exactly once
    #[arg(long, value_name = "KEY", group = "sink")]
    pub(crate) to_stream: Option<OsString>,
    /// With --to-stream, keep each entry's original id
    #[arg(long, requires = "to_stream", conflicts_with_all = ["out", "command", "sql", "post", "exec"])]
    pub(crate) keep_ids: bool,
    /// The server that --to-stream or --command writes to [default: the server that has the
    /// streams]
    #[arg(long, value_name = "URL", requires = "redis_sink", conflicts_with_all = ["out", "sql", "post", "exec"])]
    pub(crate) to_url: Option<String>,
    /// Run this statement for each entry, exactly once. To run several in one transaction, repeat
    /// it or separate them with semicolons. :name is a field or path, and an entry without it fails
    /// unless you give --optional. You can also use :_id, :_stream, :_ms (the time in
    /// milliseconds), :_key (the idempotency key) and :_json (the whole entry)
    #[arg(long, value_name = "STATEMENT", group = "sink", requires = "db")]
    pub(crate) sql: Vec<String>,
    /// The database for --sql: an SQLite file, or a postgres:// URL [env: PGHOST, PGPORT, PGUSER,
    /// PGPASSWORD, PGDATABASE, PGSSLMODE, PGSSLROOTCERT]
    #[arg(long, value_name = "FILE|URL", requires = "sql", conflicts_with_all = ["out", "redis_sink", "post", "exec"])]
    pub(crate) db: Option<String>,
    /// POST each entry as JSON, at least once, with an Idempotency-Key header
    #[arg(long, value_name = "URL", group = "sink")]
    pub(crate) post: Option<String>,
    /// Add this header to each POST; repeatable
    #[arg(long, value_name = "NAME: VALUE", requires = "post", conflicts_with_all = ["exactly_once", "exec"])]
    pub(crate) header: Vec<String>,
    /// POST only this field's value, unchanged, instead of the whole entry
    #[arg(long, value_name = "FIELD", requires = "post", conflicts_with_all = ["exactly_once", "exec"])]
    pub(crate) body: Option<String>,
    /// Run this shell command for each entry, at least once. It gets the entry on stdin, and the
    /// variables VERDIS_ID, VERDIS_STREAM and VERDIS_KEY (the idempotency key). It should exit 65
    /// for a bad entry, and 69 or 75 if its service is down, which stops the replay or pauses
    /// --follow
    #[arg(long, value_name = "COMMAND", group = "sink")]
    pub(crate) exec: Option<String>,
    /// Time limit for one POST, one batch of PostgreSQL writes or one --exec command [default: 60s;
    /// 1h for --exec]
    #[arg(long, value_name = "DURATION", value_parser = positive_duration)]
    pub(crate) sink_timeout: Option<Duration>,
    /// For --post and PostgreSQL, trust this CA certificate (PEM) instead of the system's
    /// certificates
    #[arg(long, value_name = "FILE")]
    pub(crate) sink_cacert: Option<PathBuf>,
}

impl SinkArgs {
    /// Whether the entries, or a command's output, can appear on stdout.
    pub(crate) fn writes_to_stdout(&self) -> bool {
        !self.is_exactly_once() && self.post.is_none()
    }

    /// Whether the entries themselves go to stdout.
    pub(crate) fn prints(&self) -> bool {
        let is_unnamed = self.writes_to_stdout() && self.exec.is_none();
        is_unnamed || (self.out.is_some() && self.file().is_none())
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        self.out.as_deref().filter(|path| *path != Path::new("-"))
    }

    /// The line break ends a comment, which would otherwise take the semicolon in.
    pub(crate) fn statement(&self) -> String {
        self.sql.join("\n;")
    }

    /// The streams that the sink is known to append to.
    pub(crate) fn streams_written(&self) -> Vec<Vec<u8>> {
        let copy = self.to_stream.iter().map(|key| key.as_encoded_bytes());
        let keys = copy.chain(self.command.iter().filter_map(CommandTemplate::appends_to));
        keys.map(<[u8]>::to_vec).collect()
    }

    fn is_exactly_once(&self) -> bool {
        self.out.is_some() || self.is_redis() || !self.sql.is_empty()
    }

    fn is_redis(&self) -> bool {
        self.to_stream.is_some() || !self.command.is_empty()
    }

    /// Refuses other flags that do not work with this sink.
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
}
