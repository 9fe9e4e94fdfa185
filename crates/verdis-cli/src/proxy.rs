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
The hop between the application and the proxy is not protected, so run them on one machine.
A client that times out and sends the same commands again gets their first replies.
A write that can never be settled gets -UNKNOWN.

Example:
  verdis proxy --listen 127.0.0.1:6380 -u rediss://redis.example.com:6390";

#[derive(clap::Args)]
#[command(
    after_help = NOTES,
    mut_arg("timeout", |flag| flag.default_value("1s").help("How long a connection may stay silent before a second one is tried")),
    mut_arg("retry_for", |flag| flag.value_parser(positive_duration).help("Answer a write with an error after this long [default: wait for as long as its client does]")),
    mut_arg("resp3", |flag| flag.help("No effect: each client chooses its protocol")),
)]
pub(crate) struct Args {
    /// Listen on this HOST:PORT, PORT of the loopback address, or path of a Unix socket
    #[arg(long, value_name = "ADDR|SOCKET", default_value = "127.0.0.1:6380", value_parser = place)]
    listen: ListenAddress,
    /// Share the addresses with the proxy that this one replaces, and with the next
    #[arg(long)]
    reuse_port: bool,
    /// Let callers on an interface other than loopback use the proxy's own login or certificate
    #[arg(long)]
    lend_credentials: bool,
    /// Where the server denies scripts, send writes unguarded and never again, in place of failing them
    #[arg(long)]
    allow_at_most_once: bool,
    /// Confirm a write once N replicas have it; 0 turns the waiting off [default: all replicas]
    #[arg(long, value_name = "N")]
    wait_replicas: Option<u32>,
    /// Serve /metrics, /healthz and /readyz on this HOST:PORT, or PORT of the loopback address
    #[arg(long, value_name = "ADDR", value_parser = address)]
    metrics: Option<SocketAddr>,
    /// How to write the lines on stderr
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: log::Format,
    /// The most clients at once
    #[arg(long, value_name = "N", default_value = "10000", value_parser = positive)]
    max_clients: u64,
    /// The largest command or MULTI block
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = bytes)]
    max_request: usize,
    /// The most that is kept, in each direction, for a client that sends and does not read
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = bytes)]
    max_buffer: usize,
    #[command(flatten)]
    prefix: PrefixArgs,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    passwords: PasswordFiles,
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
