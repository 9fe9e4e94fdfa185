//! `verdis blame`, which finds out from MONITOR who breaks whose WATCH.

mod names;
mod node;
mod ranking;
mod watches;
#[cfg(test)]
mod watches_tests;
mod wording;

use std::cell::RefCell;
use std::io::Write;
use std::time::Duration;

use futures_util::future::try_join_all;
use glob::Pattern;
use verdis::internal::{self, Monitor, Stop};

use self::node::{Conflict, NodeWatcher};
use self::ranking::Ranking;
use self::watches::Key;
use crate::exit::{Exit, Failure};
use crate::output::say;
use crate::server::ServerArgs;
use crate::values::positive_duration;

const BLIND_SPOTS: &str = "\
Limits:
  These show as `unattributed`, which means that no writer was found:
    an empty or refused transaction, since it looks like an aborted one
    a key that expired, if its event arrives after EXEC
    any expiry or eviction, if keyspace events are off
  Clients on a Unix socket share one address. Their writes are seen, but their own aborts are not.
  A WATCH that was sent before blame started is not seen.

Example:
  verdis blame 'cart:*' --for 1m --enable-events";

#[derive(clap::Args)]
#[command(after_help = BLIND_SPOTS)]
pub(crate) struct Args {
    /// Report only watched keys that match one of these patterns, written as for KEYS
    #[arg(value_name = "PATTERN", value_parser = pattern)]
    patterns: Vec<Pattern>,
    /// How long to watch. It uses MONITOR, which can cut a busy server's pipelined throughput by up
    /// to two thirds
    #[arg(long = "for", value_name = "DURATION", default_value = "30s", value_parser = positive_duration)]
    duration: Duration,
    /// Turn on keyspace events while watching, to tell real changes from writes that changed
    /// nothing
    #[arg(long)]
    enable_events: bool,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,
}

/// Reads a pattern as KEYS does. That differs from the shell in `[^a]`, `\x` and `**`.
fn pattern(text: &str) -> Result<Pattern, String> {
    let (mut characters, mut translated) = (text.chars(), String::new());
    while let Some(character) = characters.next() {
        match character {
            '\\' => translated += &Pattern::escape(&characters.next().unwrap_or('\\').to_string()),
            '^' if translated.ends_with('[') => translated.push('!'),
            '*' if translated.ends_with('*') => {}
            other => translated.push(other),
        }
    }
    Pattern::new(&translated).map_err(|error| error.msg.to_owned())
}

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    let client = args.server.builder()?.connect().await?;
    // A closed terminal must not leave the server's setting changed.
    let stop = crate::stop::on_signals_and(args.enable_events)?;
    let mut monitors = internal::monitors(&client).await?;
    let mut exit =
        watch(&mut monitors, &args, &stop).await.map_or_else(Failure::report, |()| Exit::Done);
    for monitor in monitors {
        exit = exit.and(monitor.close().await.map_err(Failure::from));
    }
    Ok(exit)
}

/// Watches every master until the time is up or `stop` is requested, and shows what it finds.
async fn watch(monitors: &mut [Monitor], args: &Args, stop: &Stop) -> Result<(), Failure> {
    let nodes = Vec::from_iter(monitors.iter().map(Monitor::to_string)).join(", ");
    let mut watchers = Vec::new();
    for monitor in monitors {
        watchers.push(NodeWatcher::start(monitor, args).await?);
    }
    say("MONITOR costs a busy server up to two thirds of its pipelined throughput");
    if !watchers.iter().all(|node| node.watches.has_events) {
        say(
            "keyspace events are off or partial, so writers are only likely, and expiry does not show; use --enable-events to turn them on",
        );
    }
    say(format_args!("watching {nodes} for {:?}; Ctrl-C ends it sooner", args.duration));

    let ranking = RefCell::new(Ranking::default());
    let line = if args.json { wording::json_line } else { wording::text_line };
    let record = |client: &str, keys: &[Key], conflict: Option<Conflict>| {
        ranking.borrow_mut().add(client, keys, conflict.as_ref());
        if let Some(conflict) = conflict
            && writeln!(std::io::stdout(), "{}", line(&conflict)).is_err()
        {
            stop.request();
        }
    };
    let result = try_join_all(watchers.iter_mut().map(|node| node.run(stop, &record))).await;
    let socket_watches = watchers.iter().map(|node| node.watches.socket_watches).sum();
    let dropped = watchers.iter().map(|node| node.watches.dropped).sum();
    wording::summarise(&ranking.borrow(), socket_watches, dropped);
    result.map(drop)
}
