//! `verdis blame`.

mod board;
mod names;
mod windows;

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use glob::Pattern;
use tokio::time::Instant;
use verdis::monitor::{Monitor, SeenCommand, Sighting};

use self::board::{Board, Parties};
use self::names::Names;
use self::windows::{Command, Windows};
use crate::exit::{Exit, Failure};
use crate::output::{plural, say};
use crate::server::ServerArgs;
use crate::values::positive_duration;
use verdis_tools::Stop;

/// The server buffers all that has not been read, so this bounds what the watch costs it.
const MAX_LAG: Duration = Duration::from_secs(3);

const BLIND_SPOTS: &str = "\
Blind spots:
  An empty or refused transaction looks like an aborted one, and shows as unattributed.
  So does an expiry that aborts EXEC before its event, and without events any expiry or eviction.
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
    /// Turn keyspace events on while watching, which tells real changes from no-ops, and restore them
    #[arg(long)]
    enable_events: bool,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,
}

/// Redis's patterns differ from the shell's in `[^a]`, `\x` and `**`.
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
    let mut monitors = args.server.builder()?.connect().await?.monitors().await?;
    // A closed terminal must not leave the server's setting changed.
    let stop = crate::stop::on_signals_and(args.enable_events)?;
    let result = watch_all(&args, &mut monitors, &stop).await;
    let mut exit = result.unwrap_or_else(Failure::report);
    for monitor in monitors {
        exit = exit.and(monitor.close().await.map_err(Failure::from));
    }
    Ok(exit)
}

async fn watch_all(args: &Args, monitors: &mut [Monitor], stop: &Stop) -> Result<Exit, Failure> {
    let mut watches = Vec::new();
    for monitor in monitors {
        if args.enable_events {
            monitor.enable_events().await?;
        }
        monitor.start().await?;
        let mut watch = Watch {
            windows: Windows::default(),
            names: Names::default(),
            least_delay: None,
            monitor,
        };
        watch.windows.has_events = watch.monitor.has_events();
        watch.names.list(watch.monitor).await;
        watches.push(watch);
    }
    say("MONITOR costs a busy server up to two thirds of its pipelined throughput");
    if watches.iter().any(|watch| !watch.windows.has_events) {
        say(
            "keyspace events are off or partial, so writers are only likely, and expiry does not show; --enable-events mends that",
        );
    }
    let nodes: Vec<_> = watches.iter().map(|watch| watch.monitor.to_string()).collect();
    say(format_args!(
        "watching {} for {:?}; Ctrl-C ends it sooner",
        nodes.join(", "),
        args.duration
    ));

    let board = RefCell::new(Board::default());
    board.borrow_mut().prints_json = args.json;
    let result = try_join_all(watches.iter_mut().map(|watch| watch.run(args, &board, stop))).await;
    board.borrow().rank();
    let total = |count: fn(&Windows) -> u64| {
        Some(watches.iter().map(|watch| count(&watch.windows)).sum()).filter(|&sum| sum > 0)
    };
    if let Some(count) = total(|windows| windows.socket_watches) {
        say(format_args!(
            "not followed: {} from a Unix socket, whose clients share one address",
            plural(count, "WATCH command")
        ));
    }
    if let Some(count) = total(|windows| windows.dropped) {
        say(format_args!(
            "not followed: {} that stayed open while too many others were",
            plural(count, "window")
        ));
    }
    result.map(|_| Exit::Done)
}

struct Watch<'a> {
    monitor: &'a mut Monitor,
    windows: Windows,
    names: Names,
    /// The least that a line has taken to get here, in seconds. It takes in the clocks' difference.
    least_delay: Option<f64>,
}

impl Watch<'_> {
    async fn run(
        &mut self,
        args: &Args,
        board: &RefCell<Board>,
        stop: &Stop,
    ) -> Result<(), Failure> {
        let mut timer = std::pin::pin!(tokio::time::sleep(args.duration));
        let mut stopped = std::pin::pin!(stop.requested());
        let mut is_finishing = false;
        while !board.borrow().has_lost_its_reader {
            let sighting = tokio::select! {
                biased;
                () = &mut stopped, if !is_finishing => None,
                () = &mut timer => None,
                sighting = self.monitor.next() => Some(sighting?),
            };
            match sighting {
                Some(Some(Sighting::Command(command))) => self.take(&command, args, board).await?,
                Some(Some(Sighting::Event(event))) => {
                    self.windows.event(event.database(), event.key(), event.name())
                }
                Some(Some(_)) => {}
                None if !is_finishing => {
                    is_finishing = true;
                    timer.as_mut().reset(Instant::now() + MAX_LAG);
                    self.monitor.finish().await?;
                }
                Some(None) | None => break,
            }
        }
        Ok(())
    }

    async fn take(
        &mut self,
        seen: &SeenCommand,
        args: &Args,
        board: &RefCell<Board>,
    ) -> Result<(), Failure> {
        self.check_lag(seen.time())?;
        let name = String::from_utf8_lossy(seen.arguments().next().unwrap_or_default())
            .to_ascii_lowercase();
        if matches!(name.as_str(), "client" | "hello") {
            self.names.note(seen.client(), seen.arguments());
        }
        let written = if self.windows.wants_written_keys(&name) {
            self.monitor.written_keys(seen).await?
        } else {
            Vec::new()
        };
        let command = Command {
            client: seen.client(),
            database: seen.database(),
            name: &name,
            arguments: seen.arguments(),
            written: &written,
        };
        let is_wanted = |key: &[u8]| {
            args.patterns.is_empty()
                || args
                    .patterns
                    .iter()
                    .any(|pattern| pattern.matches(&String::from_utf8_lossy(key)))
        };
        let Some(exec) = self.windows.command(&command, is_wanted) else { return Ok(()) };
        let mut names =
            Parties { victim: self.names.of(&exec.client, self.monitor).await, writer: None };
        if let Some(writer) = exec.conflict.as_ref().and_then(|conflict| conflict.1.writer.as_ref())
        {
            names.writer = self.names.of(&writer.address, self.monitor).await;
        }
        board.borrow_mut().add(&exec, &names, seen.time());
        Ok(())
    }

    fn check_lag(&mut self, ran: SystemTime) -> Result<(), Failure> {
        let delay = ran
            .elapsed()
            .map_or_else(|ahead| -ahead.duration().as_secs_f64(), |delay| delay.as_secs_f64());
        let least =
            *self.least_delay.insert(self.least_delay.map_or(delay, |least| least.min(delay)));
        if delay - least > MAX_LAG.as_secs_f64() {
            let message = format!(
                "stopped, having fallen {MAX_LAG:?} behind {}; try when it is less busy",
                self.monitor
            );
            return Err(Failure::new(Exit::Stopped, message));
        }
        Ok(())
    }
}
