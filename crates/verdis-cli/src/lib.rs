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
Run `verdis COMMAND --help` for a command's options and examples.

Exit codes (if several apply, 3 takes priority, then 4):
  0  done
  1  a command, program or delivery failed, or drill or doctor found a problem
  2  bad options, input, login, certificate or Redis key; nothing was written
  3  it is unknown whether some writes applied, or the server has lost confirmed writes
  4  stopped early, or the server is unreachable; no write has an unknown outcome
  5  stream entries may be missing, as when they were trimmed before they were read
  6  a transaction kept conflicting until its retries ran out
  7  everything was written, but not as durably as you asked";

/// Write to Redis or Valkey, replay streams, and know what was applied
#[derive(Parser)]
#[command(name = "verdis", version, after_help = EXIT_CODES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Send a file of commands or a table (CSV, Excel, JSON), and report each result
    Run(run::Args),
    /// Change a value by piping it through a program, under WATCH
    Update(update::Args),
    /// Send a time range of stream entries to a file, Redis, SQL, HTTP or a program
    Replay(Box<replay::Args>),
    /// Process streams in a consumer group; writes to Redis or SQL apply exactly once
    Consume(Box<consume::Args>),
    /// List the jobs that run and replay have saved, or forget one
    Jobs(jobs::Args),
    /// Show whether the write with a given id was applied, and its replies
    Receipt(receipt::Args),
    /// Show who wrote a key, for writes that were made with --actor
    Audit(audit::Args),
    /// Show live which clients' writes make other clients' WATCH transactions abort
    Blame(blame::Args),
    /// Test whether a program doubles or loses writes when its connections break
    Drill(drill::Args),
    /// Run a local proxy that applies each write once, even if the server connection breaks
    Proxy(proxy::Args),
    /// Check which Verdis guarantees hold on a server and suggest fixes; writes nothing
    Doctor(doctor::Args),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(verdis completions bash)")]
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
