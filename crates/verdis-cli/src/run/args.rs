//! The flags of `verdis run`.

use std::path::PathBuf;

use verdis::Client;
use verdis_tools::run::{self, JobOptions, LineSet, Options, input};

use crate::exit::Failure;
use crate::server::{ServerArgs, WriteArgs};
use crate::state::StateArgs;
use crate::values::{positive, size};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Resp,
    #[value(alias = "json", alias = "ndjson")]
    Jsonl,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Unknown {
    Skip,
    Resend,
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  verdis run changes.txt --report report.jsonl\n  verdis run changes.txt --job june-import --once"
)]
pub(crate) struct Args {
    /// The command file, or - for standard input
    pub(super) file: PathBuf,
    /// The file's format [default: by its extension or first byte]
    #[arg(long, ignore_case = true, hide_possible_values = true, value_name = "text|resp|jsonl")]
    format: Option<Format>,
    /// Check the file, and send nothing
    #[arg(long)]
    pub(super) check: bool,
    /// Send only these lines, as in 4,10-20,50-
    #[arg(long, value_name = "RANGES", conflicts_with = "job")]
    pub(super) lines: Option<LineSet>,
    /// The most commands in flight, and so the most that a cut leaves unknown
    #[arg(long, value_name = "N", default_value_t = run::DEFAULT_WINDOW as u64, value_parser = positive)]
    pub(super) window: u64,
    /// The most commands per second
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) rate: Option<u64>,
    /// Send nothing new after N failures; lines in flight still run, unless --window is 1
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) max_errors: Option<u64>,
    /// Exit 1 if a line is unmet, such as SET NX on a key that exists
    #[arg(long)]
    pub(super) strict: bool,

    /// Write a verdict per command to FILE, as JSON Lines
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub(super) report: Option<PathBuf>,
    /// Also write the summary to FILE, as JSON
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub(super) summary: Option<PathBuf>,
    /// Write the failed lines to FILE, with whatever may have had an effect commented out
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub(super) failed_out: Option<PathBuf>,
    /// Show keys, replies and whole error messages; without --report, print the replies
    #[arg(long, help_heading = "Output")]
    pub(super) show_values: bool,
    /// A secret that keeps keys from being guessed from the report's key ids
    #[arg(
        long,
        value_name = "SALT",
        env = "VERDIS_KEY_SALT",
        hide_env_values = true,
        help_heading = "Output"
    )]
    pub(super) key_salt: Option<String>,

    /// Keep a journal under this name, so that the same command resumes
    #[arg(long, value_name = "NAME", help_heading = "Jobs", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(super) job: Option<String>,
    /// With --job, apply the file exactly once and in order; without, apply each line's op id once
    #[arg(long, help_heading = "Jobs")]
    pub(super) once: bool,
    /// Leave a job's unknown lines as they are, or send them again, which may apply them twice
    #[arg(
        long,
        ignore_case = true,
        hide_possible_values = true,
        value_name = "skip|resend",
        requires = "job",
        help_heading = "Jobs"
    )]
    unknown: Option<Unknown>,
    #[command(flatten, next_help_heading = "Jobs")]
    pub(super) state: StateArgs,
    #[command(flatten)]
    pub(super) write: WriteArgs,
    #[command(flatten)]
    pub(super) server: ServerArgs,
}

impl Args {
    pub(super) fn format(&self) -> Option<input::Format> {
        self.format.map(|format| match format {
            Format::Text => input::Format::Text,
            Format::Resp => input::Format::Resp,
            Format::Jsonl => input::Format::Jsonl,
        })
    }

    pub(super) fn options(&self, client: &Client) -> Result<Options, Failure> {
        let job = |name: &String| {
            Ok::<_, Failure>(JobOptions {
                name: name.clone(),
                state: self.state.path()?,
                target: self.server.target(client)?,
                receipt_prefix: self.write.receipts.prefix.receipt_prefix.clone(),
                unknown: self.unknown.map(|unknown| match unknown {
                    Unknown::Skip => run::Unknown::Skip,
                    Unknown::Resend => run::Unknown::Resend,
                }),
            })
        };
        Ok(Options {
            lines: self.lines.clone(),
            window: size(self.window),
            rate: self.rate,
            max_errors: self.max_errors,
            once: self.once,
            job: self.job.as_ref().map(job).transpose()?,
            durability: self.write.durability.durability(),
            is_audited: self.write.actor.is_some(),
            keeps_values: self.show_values,
            reports_every_line: self.report.is_some() || self.show_values,
            reports_commands: self.report.is_some() || self.failed_out.is_some(),
        })
    }
}
