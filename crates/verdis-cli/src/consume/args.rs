//! The flags of `verdis consume`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::server::{DurabilityArgs, PrefixArgs, ServerArgs, address};
use crate::streams::{FilterArgs, SinkArgs};
use crate::values::{duration, positive, positive_duration};

const AFTER: &str = "\
Order:
  With --order-by, entries of one stream that have the same value apply in id order, even after
  failures and crashes, and with any number of consumers. Without it, an entry that is retried or
  claimed applies after later ones, and consumers do not wait for each other. Entries of different
  streams can always apply in any order.

Examples:
  verdis consume orders --group totals --command 'HINCRBY totals {{payload.user}} {{payload.cents}}'
  verdis consume orders --group copy --to-stream orders:eu --dead-letter-stream orders:dead
  verdis consume orders --group mail --post https://mail.example/send --drain --claim-after 5m";

#[derive(clap::Args)]
#[command(after_help = AFTER)]
#[command(mut_args(|flag| match flag.get_help_heading() {
    Some(heading) if heading.starts_with("Sink") => flag.help_heading("Sink (where entries go; one is required)"),
    _ => flag,
}))]
#[command(mut_arg("out", |out| out.help("Append JSON Lines to FILE, at least once. Use - for stdout")))]
#[command(mut_arg("wait_replicas", |wait| wait.help(
    "Acknowledge an entry only when N replicas have its writes. With fewer, wait until \
    --give-up-after and then exit 4. 0 turns waiting off [default: all replicas, except those \
    that are down or lagging]"
)))]
#[command(mut_arg("exec", |exec| exec.help(
    "Run this shell command for each entry, at least once. It gets the entry on stdin, and the \
    variables VERDIS_ID, VERDIS_STREAM, VERDIS_KEY (the idempotency key) and VERDIS_DELIVERIES. \
    It should exit 69 or 75 if its service is down, which does not count toward --max-deliveries"
)))]
pub(crate) struct Args {
    /// The streams to read
    #[arg(value_name = "KEY", required = true)]
    pub(super) keys: Vec<OsString>,
    /// The consumer group. If it does not exist, it is created and starts at the first entry
    #[arg(long, value_name = "NAME")]
    pub(super) group: String,
    /// This consumer's name. If you restart it with the same name, it resumes its pending entries
    /// at once [default: a random name]
    #[arg(long, value_name = "NAME")]
    pub(super) consumer: Option<String>,
    /// Process the entries that are pending or unread now, and then exit
    #[arg(long)]
    pub(super) drain: bool,
    /// Count the pending and unread entries, and test the filters and templates on them, but change
    /// nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Take over pending entries that have been idle for this long
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    pub(super) claim_after: Duration,
    #[command(flatten)]
    pub(super) sink: SinkArgs,
    #[command(flatten)]
    pub(super) filter: FilterArgs,
    /// Replace the filters that the group remembers with the ones given now. Consumers that still
    /// use the old filters exit
    #[arg(long, help_heading = "Filters")]
    pub(super) change_filter: bool,
    #[command(flatten)]
    pub(super) failures: FailureArgs,
    /// Exit 0 instead of 5 if entries were trimmed or deleted before they were processed
    #[arg(long, help_heading = "Failures")]
    pub(super) allow_gap: bool,
    #[command(flatten)]
    pub(super) delivery: DeliveryArgs,
    #[command(flatten, next_help_heading = "Duplicates")]
    pub(super) prefix: PrefixArgs,
    /// Promise that the Redis server you write to never fills up. Needed if it has an allkeys-*
    /// policy
    #[arg(long, help_heading = "Duplicates")]
    pub(super) assume_no_eviction: bool,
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

#[derive(clap::Args)]
#[command(next_help_heading = "Failures")]
pub(super) struct FailureArgs {
    /// Try an entry N times, and then move it to the dead-letter file or stream. If you gave
    /// neither, it stays pending. Tries while the sink is down do not count
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = positive)]
    pub(super) max_deliveries: u64,
    /// Append entries that reach --max-deliveries to FILE
    #[arg(long, value_name = "FILE")]
    pub(super) dead_letter: Option<PathBuf>,
    /// Append entries that reach --max-deliveries to this stream, on the server that you read from
    #[arg(long, value_name = "KEY", conflicts_with = "dead_letter")]
    pub(super) dead_letter_stream: Option<OsString>,
    /// Treat the sink as down after N entries in a row fail for an unclear reason, such as HTTP 500
    /// or exit 1 [default: 5 for --post and timeouts, 100 for --exec]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) outage_after: Option<u64>,
    /// Exit when the server or the sink has been down for this long [default: never; with --drain,
    /// the longer of 30s and --retry-for]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) give_up_after: Option<Duration>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Speed and order")]
pub(super) struct DeliveryArgs {
    /// Deliver at most N entries per second
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) rate: Option<u64>,
    /// Exit after N entries were delivered or failed their last try
    #[arg(long, value_name = "N")]
    pub(super) limit: Option<u64>,
    /// With --post or --exec, deliver up to N entries at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) concurrency: u16,
    /// Apply entries in id order if they have the same value in this field. A failing entry delays
    /// only entries with that value. Each stream then has one active consumer at a time
    #[arg(long, value_name = "FIELD")]
    pub(super) order_by: Option<String>,
    /// Replace the --order-by that the group remembers with the one given now, or with none.
    /// Consumers that still use the old setting exit
    #[arg(long)]
    pub(super) change_order: bool,
    /// Read at most N entries per request, or fewer if they are large or the sink is slow. To stop
    /// after N entries, use --limit
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = positive)]
    pub(super) count: u64,
    /// Identify each event by this field instead of its entry id; repeatable. Redis and SQL sinks
    /// then skip duplicates
    #[arg(long, value_name = "FIELD", help_heading = "Duplicates")]
    pub(super) key_field: Vec<String>,
    /// How long a Redis or SQL sink remembers --key-field values [default: 24h]
    #[arg(long, value_name = "DURATION", requires = "key_field", value_parser = positive_duration, help_heading = "Duplicates")]
    pub(super) remember_keys: Option<Duration>,
    /// Use NAME instead of the stream's key in each entry's idempotency key, which is STREAM/ID.
    /// Needed if two servers have a stream and group of the same name, and share a target
    #[arg(long, value_name = "NAME", help_heading = "Duplicates")]
    pub(super) source: Option<String>,
}
