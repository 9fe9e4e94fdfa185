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
  A date       2026-12-24T09:00:00Z   '2026-12-24 09:00'   2026/12/24
  Before now   15m   '2h ago'   now-1h   'yesterday 09:00'
  Unix time    1798102800000 (milliseconds)   @1798102800 (seconds)
  An entry id  1798102800000-0
  You can also paste a timestamp from a Redis log, an nginx log or an HTTP header.

Examples:
  verdis replay orders --since 'yesterday 09:00' --until 'yesterday 10:00' --tz Europe/Paris
  verdis replay orders --job archive --out orders.jsonl --catch-up
  verdis replay --match 'orders:*' --job notify --follow --post https://example.com/hook
  verdis replay --from dead.jsonl --post https://example.com/hook";

#[derive(clap::Args)]
// The first places are for --since, --until and --tz.
#[command(after_help = TIMES, next_display_order = 3)]
#[command(mut_arg("command", |command| command.help(
    "Run this Redis command for each entry, such as 'HINCRBY totals {{user}} {{payload.cents}}'. \
    Repeat it to run several commands together. Each entry applies exactly once per run, or \
    across runs with --job"
)))]
pub(crate) struct Args {
    /// The streams to read. Several streams are merged in id order, and each output line then names
    /// its stream
    #[arg(value_name = "KEY", required_unless_present_any = ["pattern", "from"])]
    pub(super) keys: Vec<OsString>,
    /// Keep running and deliver new entries as they arrive. If the server or the sink is down, wait
    /// for it
    #[arg(long)]
    pub(super) follow: bool,
    /// Save progress under this name. If the replay is interrupted, run the same command again to
    /// resume
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub(super) job: Option<String>,
    /// Show the time range and count the entries that would be delivered, but change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Read all streams whose keys match this pattern, such as 'orders:*'. Dead-letter streams are
    /// left out
    #[arg(long = "match", value_name = "PATTERN", conflicts_with_all = ["keys", "from"])]
    pub(super) pattern: Option<OsString>,
    /// Read entries from FILE (- for stdin) instead of a stream. It takes a file from --out or
    /// --dead-letter. Dead letters keep their idempotency keys
    #[arg(long, value_name = "FILE", conflicts_with_all = ["archive", "follow"])]
    pub(super) from: Option<PathBuf>,
    // `run` has this flag, so it is tried here too.
    #[arg(long, hide = true)]
    pub(super) once: bool,
    #[command(flatten)]
    pub(super) sink: SinkArgs,
    /// Let --out replace a file that is not empty. A resumed job still continues where it stopped
    #[arg(long, requires = "out", conflicts_with_all = ["redis_sink", "sql", "post", "exec"], display_order = 1)]
    pub(super) overwrite: bool,
    #[command(flatten)]
    pub(super) filter: FilterArgs,
    #[command(flatten)]
    pub(super) window: WindowArgs,
    #[command(flatten)]
    pub(super) delivery: DeliveryArgs,
    /// Also read the entries that were added since the job's last run, up to now or to --until
    #[arg(long, requires = "job", help_heading = "More options for jobs")]
    pub(super) catch_up: bool,
    #[command(flatten, next_help_heading = "More options for jobs")]
    pub(super) state: StateArgs,
    #[command(flatten, next_help_heading = "More options for jobs")]
    pub(super) prefix: PrefixArgs,
    /// Write the final summary to FILE too, as JSON
    #[arg(long, value_name = "FILE", help_heading = "Monitoring")]
    pub(super) summary: Option<PathBuf>,
    /// Serve Prometheus metrics on HOST:PORT. A port alone means 127.0.0.1
    #[arg(long, value_name = "ADDR", value_parser = address, help_heading = "Monitoring")]
    pub(super) metrics: Option<SocketAddr>,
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
#[command(next_help_heading = "Time range and missing entries")]
pub(super) struct WindowArgs {
    /// Start at this time, inclusive; see Times below [default: the first entry]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = None::<&str>, display_order = 0)]
    pub(super) since: Option<String>,
    /// Stop before this time [default: read to the stream's current end]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = None::<&str>, display_order = 1)]
    pub(super) until: Option<String>,
    /// Time zone for times written without one, such as Asia/Tokyo or +09:00 [default: the system's
    /// zone]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true, help_heading = None::<&str>, display_order = 2)]
    pub(super) tz: Option<String>,
    /// Stop at this time or id, inclusive. Use it instead of --until
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, conflicts_with = "until")]
    pub(super) through: Option<String>,
    /// Choose entries by the time in this field, instead of the time in their id
    #[arg(long, value_name = "FIELD")]
    pub(super) event_time: Option<String>,
    /// With --event-time, how far that time can be from the time in the id, in either direction
    /// [default: 0]
    #[arg(long, value_name = "DURATION", requires = "event_time", value_parser = duration)]
    pub(super) lateness: Option<Duration>,
    /// Read entries that the stream no longer has from this file, which an earlier --out wrote
    #[arg(long, value_name = "FILE")]
    pub(super) archive: Option<PathBuf>,
    /// Continue if entries were trimmed or deleted, and exit 0 instead of 5
    #[arg(long)]
    pub(super) allow_gap: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Speed and order")]
pub(super) struct DeliveryArgs {
    /// Append entries that the sink rejects to FILE, and continue. If the sink itself is down, the
    /// replay still stops, or waits with --follow
    #[arg(long, value_name = "FILE", help_heading = "Failures")]
    pub(super) dead_letter: Option<PathBuf>,
    /// Treat the sink as down after N unclear failures in a row, such as HTTP 500 or exit 1. Those
    /// entries do not go to --dead-letter [default: 5 for --post and timeouts, 100 for --exec]
    #[arg(long, value_name = "N", requires = "dead_letter", value_parser = positive, help_heading = "Failures")]
    pub(super) outage_after: Option<u64>,
    /// Identify each event by this field instead of its entry id, and skip duplicates; repeatable
    #[arg(long, value_name = "FIELD", help_heading = "Duplicates")]
    pub(super) key_field: Vec<String>,
    /// Use NAME instead of the stream's key in each entry's idempotency key, which is STREAM/ID
    #[arg(long, value_name = "NAME", help_heading = "Duplicates")]
    pub(super) source: Option<String>,
    /// Deliver at most N entries per second
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) rate: Option<u64>,
    /// Stop this run after N entries, counting those that go to --dead-letter
    #[arg(long, value_name = "N")]
    pub(super) limit: Option<u64>,
    /// With --post or --exec, deliver up to N entries at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) concurrency: u16,
    /// With --concurrency, keep entries in order if they have the same value in this field
    #[arg(long, value_name = "FIELD")]
    pub(super) order_by: Option<String>,
    /// Read at most N entries per request, or fewer if they are large. To stop after N entries, use
    /// --limit
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = positive)]
    pub(super) count: u64,
}
