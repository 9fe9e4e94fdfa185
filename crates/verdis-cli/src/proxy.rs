//! `verdis proxy`.

mod credentials;

use std::net::SocketAddr;

use tokio::task::JoinSet;
use verdis::ClientBuilder;
use verdis_proxy::{Limits, ListenAddress, Options, Proxy};

use self::credentials::{Hangups, PasswordFiles};
use crate::exit::{Exit, Failure};
use crate::log;
use crate::metrics::{self, Exporter};
use crate::output::{plural, say};
use crate::server::{PrefixArgs, ServerArgs, address};
use crate::values::{positive, positive_duration, size};

const NOTES: &str = "\
Point your application's Redis URL at the proxy, and run both on one machine. If the connection
between the two breaks, a write can still apply twice.

If a client times out, reconnects and sends the same commands within 30s, no write is doubled.
If the proxy cannot find out whether a write applied, the client gets the error -UNKNOWN.

Example:
  verdis proxy --listen 127.0.0.1:6380 -u rediss://redis.example.com:6390
  REDIS_URL=redis://127.0.0.1:6380 node app.js";

#[derive(clap::Args)]
#[command(
    after_help = NOTES,
    mut_arg("timeout", |flag| flag.default_value("1s").help("If the server sends nothing for this long, try a second connection to it")),
    mut_arg("retry_for", |flag| flag.value_parser(positive_duration).help("Stop retrying a write after this long, and give the client an error [default: retry for as long as the client waits]")),
    mut_arg("resp3", |flag| flag.help("Ignored, since each client chooses its own protocol")),
)]
pub(crate) struct Args {
    /// Where clients connect: HOST:PORT, a port on 127.0.0.1, or the path of a Unix socket
    #[arg(long, value_name = "ADDR|SOCKET", default_value = "127.0.0.1:6380", value_parser = place)]
    listen: ListenAddress,
    /// Serve /metrics, /healthz and /readyz on HOST:PORT. A port alone means 127.0.0.1
    #[arg(long, value_name = "ADDR", value_parser = address)]
    metrics: Option<SocketAddr>,
    /// Format of the log on stderr
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: log::Format,
    /// Let an old and a new proxy share their addresses during an upgrade. Both need this option
    #[arg(long)]
    reuse_port: bool,
    /// Before replying to a write, wait up to 2s for N replicas to have it. 0 turns waiting off
    /// [default: all replicas, except those that are down or lagging]
    #[arg(long, value_name = "N", help_heading = "Writes")]
    wait_replicas: Option<u32>,
    /// If the server denies Lua scripts, send each write once and never retry it. By default such
    /// writes fail
    #[arg(long, help_heading = "Writes")]
    allow_at_most_once: bool,
    #[command(flatten, next_help_heading = "Writes")]
    prefix: PrefixArgs,
    /// Accept at most N clients at once
    #[arg(long, value_name = "N", default_value = "10000", value_parser = positive, help_heading = "Limits")]
    max_clients: u64,
    /// The largest command or MULTI block to accept
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = bytes, help_heading = "Limits")]
    max_request: usize,
    /// How much to buffer, per client and direction, when a client sends commands without reading
    /// the replies
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = bytes, help_heading = "Limits")]
    max_buffer: usize,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    passwords: PasswordFiles,
    /// Allow a --listen address other than loopback when the proxy has its own login or
    /// certificate. Anyone who can connect then uses them
    #[arg(long, help_heading = "Credentials")]
    lend_credentials: bool,
}

fn place(text: &str) -> Result<ListenAddress, String> {
    match text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
        Some(path) => Ok(ListenAddress::Socket(path.into())),
        None if text.contains("://") => Err("write HOST:PORT or a path, not a URL".to_owned()),
        None if text.contains('/') || text.ends_with(".sock") => {
            Ok(ListenAddress::Socket(text.into()))
        }
        None => address(text).map(ListenAddress::Tcp),
    }
}

fn bytes(text: &str) -> Result<usize, String> {
    let bytes = parse_size::parse_size(text.trim()).ok().filter(|&bytes| bytes >= 1024);
    bytes.map(size).ok_or_else(|| "write a size of at least 1KiB, such as 64MiB".to_owned())
}

/// Checks what the flags lay open, and returns how many files the clients may have open.
fn prepare(args: &Args, server: &ServerArgs) -> Result<usize, Failure> {
    if !args.listen.is_local() {
        if server.has_credentials()? && !args.lend_credentials {
            return Err(Failure::usage(format_args!(
                "anyone who reaches {} could use the proxy's own credentials; listen on loopback, leave the credentials to the clients, or pass --lend-credentials",
                args.listen
            )));
        }
        say(
            "warning: callers from other machines come without TLS, and a cut on their way can still double a write",
        );
    }
    // Each client takes a descriptor, and one more for each master. How many those are can change.
    let files =
        rlimit::increase_nofile_limit(u64::MAX).map_or(u64::MAX, |all| all.saturating_sub(32));
    let room = files / 2;
    if room < args.max_clients {
        say(format_args!(
            "warning: the limit on open files leaves room for {}",
            plural(room, "client")
        ));
    }
    Ok(size(files))
}

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    let hangups = Hangups::listen()?;
    let server = args.passwords.apply(&args.server)?;
    let max_files = prepare(&args, &server)?;
    let options = Options {
        listen: args.listen,
        reuses_port: args.reuse_port,
        prefix: args.prefix.receipt_prefix,
        allows_at_most_once: args.allow_at_most_once,
        max_clients: size(args.max_clients),
        max_files,
        limits: Limits {
            silence: args.server.timeout,
            answer_within: args.server.retry_for,
            request_bytes: args.max_request,
            buffer_bytes: args.max_buffer,
        },
    };
    let builder =
        args.wait_replicas.into_iter().fold(server.builder()?, ClientBuilder::wait_replicas);
    let client = builder.build()?;
    // Before the proxy listens, so that it never takes over and then fails to start.
    let scrapes = match args.metrics {
        Some(address) => Some(Exporter::bind(address, args.reuse_port).await?),
        None => None,
    };
    let proxy = Proxy::bind(&client, options).await?;
    let stop = crate::stop::on_signals()?;
    let mut background = JoinSet::new();
    background.spawn(log::report_repeats());
    background.spawn(hangups.reload(proxy.upstream(), args.server, args.passwords));
    let mut exporter = scrapes.map(|listener| {
        let (counters, upstream) = (proxy.counters(), proxy.upstream());
        background.spawn(async move { counters.health.watch(upstream).await });
        let counters = proxy.counters();
        Exporter::serve(listener, move |path, page| metrics::proxy::answer(&counters, path, page))
    });
    if let Some(exporter) = &exporter {
        say(format_args!("metrics on {}", exporter.address));
    }
    say(format_args!("listening on {}", proxy.place()));
    // After a handover, scrapes and health checks must all reach the new proxy.
    let handed_over = exporter.take_if(|_| args.reuse_port).map(|exporter| {
        let stop = stop.clone();
        tokio::spawn(async move {
            stop.requested().await;
            exporter.close().await;
        })
    });
    let left = proxy.serve(&stop).await;
    if let Some(closing) = handed_over.filter(|_| stop.is_requested()) {
        _ = closing.await;
    }
    log::finish();
    match left? {
        0 => Ok(Exit::Done),
        left => Err(Failure::new(
            Exit::Unknown,
            format_args!(
                "{} had not finished; what was in flight is unknown",
                plural(left, "client")
            ),
        )),
    }
}
