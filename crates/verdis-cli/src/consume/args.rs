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
  With --order-by, a stream's entries with the same value apply in id order, through failures,
  crashes and any number of consumers. Without it, an entry that fails or is claimed comes after
  later ones, and no order holds between consumers. No order holds between streams.

Examples:
  verdis consume orders --group totals --command 'HINCRBY totals {{payload.user}} {{payload.cents}}'
  verdis consume orders --group copy --to-stream orders:eu --dead-letter-stream orders:dead
  verdis consume orders --group mail --post https://mail.example/send --drain --claim-after 5m";

#[derive(clap::Args)]
#[command(after_help = AFTER)]
#[command(mut_args(|flag| match flag.get_help_heading() {
    Some(heading) if heading.starts_with("Sink") => flag.help_heading("Sink (one is required)"),
    _ => flag,
}))]
#[command(mut_arg("out", |out| out.help("Append JSON Lines to FILE, at least once; - is stdout")))]
#[command(mut_arg("wait_replicas", |wait| wait.help(
    "Acknowledge an entry only when N replicas have its writes. Fewer replicas are an outage, \
    which ends with exit 4 after --give-up-after; 0 turns the waiting off [default: all that keep up]"
)))]
#[command(mut_arg("exec", |exec| exec.help(
    "Run this shell command per entry, at least once, with the entry on stdin and VERDIS_ID, \
    VERDIS_STREAM, VERDIS_KEY (the idempotency key) and VERDIS_DELIVERIES in its environment. Exit 69 \
    or 75 reports an outage, which uses up no delivery"
)))]
pub(crate) struct Args {
    /// The streams
    #[arg(value_name = "KEY", required = true)]
    pub(super) keys: Vec<OsString>,
    /// The consumer group. One that is missing is created, and starts at the first entry
    #[arg(long, value_name = "NAME")]
    pub(super) group: String,
    /// This consumer's name. Under the same name, a restart takes up its pending entries at once
    /// [default: a random one]
    #[arg(long, value_name = "NAME")]
    pub(super) consumer: Option<String>,
    /// Claim entries that have been pending and idle for this long
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = duration)]
    pub(super) claim_after: Duration,
    /// Handle what is pending or waiting now, and exit
    #[arg(long)]
    pub(super) drain: bool,
    /// Count the entries that are pending or waiting, and try the filters and templates on them; change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Exit 0 although entries were trimmed or deleted before they were handled
    #[arg(long)]
    pub(super) allow_gap: bool,
    /// Serve Prometheus metrics on this HOST:PORT, or PORT of the loopback address
    #[arg(long, value_name = "ADDR", value_parser = address)]
    pub(super) metrics: Option<SocketAddr>,
    /// Also write the summary to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    pub(super) summary: Option<PathBuf>,
    #[command(flatten)]
    pub(super) filter: FilterArgs,
    /// Make these filters the group's, in place of those that it had. Consumers with the old ones end
    #[arg(long, help_heading = "Filters")]
    pub(super) change_filter: bool,
    #[command(flatten)]
    pub(super) sink: SinkArgs,
    #[command(flatten)]
    pub(super) failures: FailureArgs,
    #[command(flatten)]
    pub(super) delivery: DeliveryArgs,
    #[command(flatten, next_help_heading = "Delivery")]
    pub(super) prefix: PrefixArgs,
    /// Declare that a Redis target never fills up; needed if it has an allkeys-* policy
    #[arg(long, help_heading = "Delivery")]
    pub(super) assume_no_eviction: bool,
    #[command(flatten)]
    pub(super) durability: DurabilityArgs,
    #[command(flatten)]
    pub(super) server: ServerArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Failures")]
pub(super) struct FailureArgs {
    /// After N deliveries an entry goes to the dead letter, or without one stays pending. An outage of
    /// the sink uses up none
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = positive)]
    pub(super) max_deliveries: u64,
    /// Append entries that have used up their deliveries to FILE
    #[arg(long, value_name = "FILE")]
    pub(super) dead_letter: Option<PathBuf>,
    /// Append them to this stream, on the server that is read
    #[arg(long, value_name = "KEY", conflicts_with = "dead_letter")]
    pub(super) dead_letter_stream: Option<OsString>,
    /// Take it for an outage when N entries in a row fail in a way that could be the sink's fault, such
    /// as HTTP 500 or exit 1 [default: 5 for --post and timeouts, 100 for --exec]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) outage_after: Option<u64>,
    /// Exit once the server or the sink has been down for this long [default: never; with --drain 30s,
    /// or --retry-for if that is longer]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) give_up_after: Option<Duration>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Delivery")]
pub(super) struct DeliveryArgs {
    /// What idempotency keys start with [default: the stream's key]. Give one to tell apart streams of
    /// the same key and group that share a target
    #[arg(long, value_name = "NAME")]
    pub(super) source: Option<String>,
    /// Identify events by this field and not by id, and skip an event that comes again; repeatable
    #[arg(long, value_name = "FIELD")]
    pub(super) key_field: Vec<String>,
    /// How long a Redis or SQL target remembers an event's key fields [default: 24h]
    #[arg(long, value_name = "DURATION", requires = "key_field", value_parser = positive_duration)]
    pub(super) remember_keys: Option<Duration>,
    /// How many entries may be in progress at once, for --post and --exec
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(super) concurrency: u16,
    /// Apply entries with the same value of this field in id order. One that fails holds back its own
    /// value only. Each stream then has one active consumer at a time
    #[arg(long, value_name = "FIELD")]
    pub(super) order_by: Option<String>,
    /// Make this --order-by, or the lack of one, the group's. Consumers with the old one end
    #[arg(long)]
    pub(super) change_order: bool,
    /// The most entries per second
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) rate: Option<u64>,
    /// Exit after N entries were delivered or have failed for good
    #[arg(long, value_name = "N")]
    pub(super) limit: Option<u64>,
    /// The most entries to take at a time; fewer if they are large or the sink is slow. To end after N, use --limit
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = positive)]
    pub(super) count: u64,
}
