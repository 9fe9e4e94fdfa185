//! The `verdis` command, for programs that bring it along. **This library promises no stable API.**

mod audit;
mod blame;
mod consume;
mod doctor;
mod drill;
mod exit;
mod jobs;
mod log;
mod metrics;
mod next_step;
mod output;
mod progress;
mod proxy;
mod receipt;
mod replay;
mod run;
mod secrets;
mod server;
mod state;
mod stop;
mod streams;
mod terminal;
mod update;
mod values;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;
use verdis_jobs::json;

use crate::exit::{Exit, Failure};

const EXIT_CODES: &str = "\
Exit codes (3 wins over all, then 4):
  0  done
  1  some command, program or sink failed; drill or doctor found a fault
  2  bad usage, input, credentials or key; nothing was written
  3  some outcome is unknown, or the server has lost confirmed writes
  4  stopped early or server unreachable; nothing is in doubt
  5  entries of the window or the group may be missing from the stream
  6  conflicts used up the retry budget
  7  all was written, but not as durably as asked";

/// Redis and Valkey operations with a verdict that can be trusted
#[derive(Parser)]
#[command(name = "verdis", version, after_help = EXIT_CODES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Send a command file or a table, with a verdict per command
    Run(run::Args),
    /// Read, change and write a value under WATCH
    Update(update::Args),
    /// Replay a time window of streams, and follow them
    Replay(Box<replay::Args>),
    /// Handle a consumer group's entries, with each Redis or SQL effect once
    Consume(Box<consume::Args>),
    /// Show or forget resumable jobs
    Jobs(jobs::Args),
    /// Show whether an operation applied, and with what reply
    Receipt(receipt::Args),
    /// Show who wrote a key, from the audit trail
    Audit(audit::Args),
    /// Show live who is breaking whose WATCH, for any client
    Blame(blame::Args),
    /// Cut connections under any client, and catch the writes that it doubles or loses
    Drill(drill::Args),
    /// Apply any client's writes once, by changing its URL
    Proxy(proxy::Args),
    /// Say which guarantees hold on a server, and what to change; it only reads
    Doctor(doctor::Args),
    /// Print a completion script for a shell
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
}

/// Runs the command, and returns its exit code. The first argument is the program's name.
///
/// It takes over the process's signals and logging, so the process should do nothing else.
#[must_use]
pub fn main(arguments: Vec<OsString>) -> u8 {
    let cli = Cli::parse_from(with_bare_help(arguments));
    let level = std::env::var("VERDIS_LOG").ok().and_then(|level| level.parse().ok());
    let level = level.unwrap_or(LevelFilter::WARN);
    match &cli.command {
        Command::Proxy(args) => log::start(args.log_format, level),
        _ => {
            _ = tracing_subscriber::fmt()
                .with_max_level(level)
                .with_writer(std::io::stderr)
                .try_init()
        }
    }
    // One thread: the server is the bottleneck, and often shares the machine.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(Failure::usage).and_then(|runtime| {
        let result = runtime.block_on(dispatch(cli.command));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(Failure::report) as u8
}

async fn dispatch(command: Command) -> Result<Exit, Failure> {
    // With a listener, a write past `ulimit -f` is an error that can be told, and does not end the process.
    #[cfg(unix)]
    let _listener = tokio::signal::unix::signal(libc::SIGXFSZ.into());
    match command {
        Command::Run(args) => run::main(args).await,
        Command::Update(args) => update::main(args).await,
        Command::Replay(args) => replay::main(*args).await,
        Command::Consume(args) => consume::main(*args).await,
        Command::Jobs(args) => jobs::main(&args).await,
        Command::Receipt(args) => receipt::main(args).await,
        Command::Audit(args) => audit::main(args).await,
        Command::Blame(args) => blame::main(args).await,
        Command::Drill(args) => drill::main(args).await,
        Command::Proxy(args) => proxy::main(args).await,
        Command::Doctor(args) => doctor::main(args).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "verdis", &mut script);
            output::print(String::from_utf8_lossy(&script).trim_end())?;
            Ok(Exit::Done)
        }
    }
}

/// `-h` names the host, as in redis-cli. With no value behind it, it asks for help.
fn with_bare_help(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let own = arguments.iter().position(|argument| argument == "--").unwrap_or(arguments.len());
    for index in 1..own {
        if arguments[index] == "-h"
            && arguments.get(index + 1).is_none_or(|next| next.as_encoded_bytes().starts_with(b"-"))
        {
            arguments[index] = "--help".into();
        }
    }
    arguments
}
