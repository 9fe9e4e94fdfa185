//! The flags of `verdis replay`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;

use super::source::Streams;
use crate::output::printable_bytes;
use crate::server::{DurabilityArgs, PrefixArgs, ServerArgs, address};
use crate::state::StateArgs;
use crate::streams::{FilterArgs, SinkArgs};
use crate::values::{duration, positive};

const TIMES: &str = "\
Times:
  2026-12-24T09:00:00Z   '2026-12-24 09:00'   2026/12/24   'yesterday 09:00'   15m   '2h ago'   now-1h
  1798102800000 (milliseconds)   @1798102800 (seconds)   1798102800000-0 (an id)
  and the forms of the Redis log, nginx and HTTP

Examples:
  verdis replay orders --since 'yesterday 09:00' --until 'yesterday 10:00' --tz Europe/Paris
  verdis replay orders --job archive --out orders.jsonl --catch-up
  verdis replay --match 'orders:*' --job notify --follow --post https://example.com/hook
  verdis replay --from dead.jsonl --post https://example.com/hook";

#[derive(clap::Args)]
#[command(after_help = TIMES)]
#[command(mut_arg("command", |command| command.help(
    "Run this Redis command per entry, such as 'HINCRBY balance:{{user}} cents {{payload.cents}}'; \
    repeatable, and an entry's commands run as one group. Exactly once in a run, and with --job \
    also when it is run again"
)))]
pub(crate) struct Args {
    /// The stream. Several are merged in id order, and their lines name their stream
    #[arg(value_name = "KEY", required_unless_present_any = ["pattern", "from"])]
    pub(super) keys: Vec<OsString>,
    /// Merge all streams whose keys match this pattern, such as 'orders:*', but no dead-letter stream
    #[arg(long = "match", value_name = "PATTERN", conflicts_with_all = ["keys", "from"])]
    pub(super) pattern: Option<OsString>,
    /// Deliver only the entries in FILE (- for stdin): an export, or dead letters, which keep their
    /// idempotency keys
    #[arg(long, value_name = "FILE", conflicts_with_all = ["archive", "follow"])]
    pub(super) from: Option<PathBuf>,
    /// Go on from the window into the live streams, and wait out outages of the server and the sink
    #[arg(long)]
    pub(super) follow: bool,
    /// Serve Prometheus metrics on this HOST:PORT, or PORT of the loopback address
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub(super) metrics: Option<SocketAddr>,
    /// Also write the summary to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    pub(super) summary: Option<PathBuf>,
    /// Show the window and count the entries that would be delivered; change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    // `run` has this flag, so it is tried here too.
    #[arg(long, hide = true)]
    pub(super) once: bool,
    #[command(flatten)]
    pub(super) window: WindowArgs,
    #[command(flatten)]
    pub(super) filter: FilterArgs,
    #[command(flatten)]
    pub(super) sink: SinkArgs,
    /// Replace what the file of --out holds. A job that resumes still goes on where it stopped
    #[arg(long, requires = "out", conflicts_with_all = ["redis_sink", "sql", "post", "exec"])]
    pub(super) overwrite: bool,
    #[command(flatten)]
    pub(super) delivery: DeliveryArgs,

    /// Keep a checkpoint under this name, so that the same command resumes
    #[arg(long, value_name = "NAME", help_heading = "Jobs", value_parser = NonEmptyStringValueParser::new())]
    pub(super) job: Option<String>,
    /// Extend the job to the streams' present end, or to --until
    #[arg(long, requires = "job", help_heading = "Jobs")]
    pub(super) catch_up: bool,
    #[command(flatten, next_help_heading = "Jobs")]
    pub(super) state: StateArgs,
    #[command(flatten, next_help_heading = "Jobs")]
    pub(super) prefix: PrefixArgs,
    #[command(flatten)]
    pub(super) durability: DurabilityArgs,
    #[command(flatten)]
    pub(super) server: ServerArgs,
}

impl Args {
    pub(super) fn streams(&self) -> Streams {
        let bytes = |text: &OsString| text.as_encoded_bytes().to_vec();
        let keys = || Streams::Keys(self.keys.iter().map(bytes).collect());
        self.pattern.as_ref().map(bytes).map_or_else(keys, Streams::Matching)
    }

    /// A dry run does not follow.
    pub(super) fn follows(&self) -> bool {
        self.follow && !self.dry_run
    }

    /// Whether it reads several streams, and so names the stream of each entry and gap.
    pub(super) fn merges(&self) -> bool {
        self.from.is_none() && self.keys.len() != 1
    }

    /// What is replayed, in a few words.
    pub(super) fn subject(&self) -> String {
        const SHOWN: usize = 4;
        let names = self.from.iter().map(|path| path.as_os_str());
        let names = names.chain(self.pattern.as_deref()).chain(self.keys.iter().map(|key| &**key));
        let names = names.take(SHOWN).map(|name| printable_bytes(name.as_encoded_bytes()));
        let names = names.collect::<Vec<_>>().join(" ");
        match (self.keys.len() + usize::from(self.from.is_some())).saturating_sub(SHOWN) {
            0 => names,
            more => format!("{names} and {more} more"),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Window")]
pub(super) struct WindowArgs {
    /// Start at this time, which is included [default: the first entry]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub(super) since: Option<String>,
    /// End before this time [default: with the last entry there is now]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub(super) until: Option<String>,
    /// End at this time or id, which is included
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, conflicts_with = "until")]
    pub(super) through: Option<String>,
    /// The time zone for times that name none, such as Asia/Tokyo or +09:00 [default: the system's]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    pub(super) tz: Option<String>,
    /// Choose entries by the time in this field, and not by when they were added
    #[arg(long, value_name = "FIELD")]
    pub(super) event_time: Option<String>,
    /// How long after (or before) its event an entry may have been added [default: 0]
    #[arg(long, value_name = "DURATION", requires = "event_time", value_parser = duration)]
    pub(super) lateness: Option<Duration>,
    /// Also read this file, written earlier with --out, for entries that the stream no longer has
    #[arg(long, value_name = "FILE")]
    pub(super) archive: Option<PathBuf>,
    /// Go on past entries that were trimmed or deleted, and exit 0
    #[arg(long)]
    pub(super) allow_gap: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Delivery")]
pub(super) struct DeliveryArgs {
    /// What idempotency keys start with [default: the stream's key]
    #[arg(long, value_name = "NAME")]
    pub(super) source: Option<String>,
    /// Identify events by this field and not by id, and skip an event that comes again; repeatable
    #[arg(long, value_name = "FIELD")]
    pub(super) key_field: Vec<String>,
    /// Append entries that fail by their own fault to FILE, and go on. An outage of the sink still stops the replay, or pauses --follow
    #[arg(long, value_name = "FILE")]
    pub(super) dead_letter: Option<PathBuf>,
    /// Stop after N failures in a row that could be the sink's fault, such as HTTP 500 or exit 1, and
    /// keep them out of the dead letter [default: 5 for --post and timeouts, 100 for --exec]
    #[arg(long, value_name = "N", requires = "dead_letter", value_parser = positive)]
    pub(super) outage_after: Option<u64>,
    /// How many entries may be in progress at once, for --post and --exec
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) concurrency: u16,
    /// With --concurrency, keep entries that have the same value of this field in order
    #[arg(long, value_name = "FIELD")]
    pub(super) order_by: Option<String>,
    /// The most entries per second
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) rate: Option<u64>,
    /// End this run after N entries were delivered or went to --dead-letter
    #[arg(long, value_name = "N")]
    pub(super) limit: Option<u64>,
    /// The most entries to read at a time; fewer if they are large. To end after N, use --limit
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = positive)]
    pub(super) count: u64,
}
