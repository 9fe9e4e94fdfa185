//! `verdis blame`.

mod names;
mod node;
mod observe;
mod ranking;
mod watches;
#[cfg(test)]
mod watches_tests;
mod wording;

use std::io::Write;
use std::time::Duration;

use crate::blame::observe::{Event, Options, Pattern, blame, pattern};

use crate::exit::{Exit, Failure};
use crate::output::say;
use crate::server::ServerArgs;
use crate::values::positive_duration;

const BLIND_SPOTS: &str = "\
Blind spots:
  An empty or refused transaction looks like an aborted one, and shows as unattributed.
  So does an expiry whose event comes after EXEC. Without events, so does any expiry or eviction.
  Clients of a Unix socket share one address: they can be named as writers, but not as victims.
  A WATCH from before the start is not seen.

Example:
  verdis blame 'cart:*' --for 1m --enable-events";

#[derive(clap::Args)]
#[command(after_help = BLIND_SPOTS)]
pub(crate) struct Args {
    /// Report only watched keys that match one of these, as in KEYS
    #[arg(value_name = "PATTERN", value_parser = pattern)]
    patterns: Vec<Pattern>,
    /// How long to watch; MONITOR costs a busy server up to two thirds of its pipelined throughput
    #[arg(long = "for", value_name = "DURATION", default_value = "30s", value_parser = positive_duration)]
    duration: Duration,
    /// Turn keyspace events on while watching, to tell real changes from writes that changed nothing
    #[arg(long)]
    enable_events: bool,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,
}

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    let Args { patterns, duration, enable_events, json, server } = args;
    let client = server.builder()?.connect().await?;
    // A closed terminal must not leave the server's setting changed.
    let stop = crate::stop::on_signals_and(enable_events)?;
    let show = |event: Event<'_>| match event {
        Event::Started { nodes, has_events } => {
            say("MONITOR costs a busy server up to two thirds of its pipelined throughput");
            if !has_events {
                say(
                    "keyspace events are off or partial, so writers are only likely, and expiry does not show; use --enable-events to turn them on",
                );
            }
            say(format_args!(
                "watching {} for {duration:?}; Ctrl-C ends it sooner",
                nodes.join(", ")
            ));
        }
        Event::Conflict(conflict) => {
            let line =
                if json { wording::json_line(conflict) } else { wording::text_line(conflict) };
            if writeln!(std::io::stdout(), "{line}").is_err() {
                stop.request();
            }
        }
    };
    let outcome =
        blame(&client, &Options { patterns, duration, enable_events }, &stop, show).await?;
    wording::summarise(&outcome);
    let exit = outcome.error.map_or(Exit::Done, |error| Failure::from(error).report());
    Ok(outcome.unrestored.into_iter().fold(exit, |exit, error| exit.and(Err(error.into()))))
}
