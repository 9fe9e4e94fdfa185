//! The flags of `verdis run`.

use std::path::{Path, PathBuf};

use verdis::Client;
use verdis_jobs::table::{Layout, Table};
use verdis_jobs::{self as run, JobOptions, LineSet, Options, input};

use crate::exit::Failure;
use crate::server::{ServerArgs, WriteArgs};
use crate::state::StateArgs;
use crate::values::{positive, size};

#[derive(Clone, Copy, clap::ValueEnum)]
enum FormatFlag {
    Text,
    Resp,
    #[value(alias = "json", alias = "ndjson")]
    Jsonl,
    Csv,
    Tsv,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum UnknownFlag {
    Skip,
    Resend,
}

const NOTES: &str = "\
Without --job, --id or --once, running a file again sends all of it again.
A line is `unknown` if Verdis could not find out whether it was applied.

Examples:
  verdis run changes.txt --check
  verdis run changes.txt --job june-import --report report.jsonl
  verdis run fixes.csv --command 'INCRBY balance:{{user}} {{cents}}' --id '{{ref}}'";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Args {
    /// A file of Redis commands, a table (with --command), an append-only (AOF) folder, or - for
    /// stdin
    pub(super) file: PathBuf,
    /// List the file's invalid lines, and write nothing. With --job or ids, also show which lines
    /// are applied, new, or lost by the server
    #[arg(long, visible_alias = "dry-run")]
    pub(super) check: bool,
    /// Apply the file exactly once, as a job with this name. If it is interrupted, run the same
    /// command again to resume
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(super) job: Option<String>,
    /// Write each command's result to FILE, as JSON Lines
    #[arg(long, value_name = "FILE")]
    pub(super) report: Option<PathBuf>,
    /// Save the lines that failed and wrote nothing to FILE, so that you can correct and
    /// resend them
    #[arg(long, value_name = "FILE")]
    pub(super) failed_out: Option<PathBuf>,
    /// Send at most N commands per second
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) rate: Option<u64>,
    /// Read FILE as a table, and send this command for each row. {{column}} is a cell, {{column.*}}
    /// the items of a JSON array, and {{*}} every column's name and value. Repeat it to send
    /// several commands per row, as in MULTI
    #[arg(long, value_name = "TEMPLATE", help_heading = "Tables")]
    command: Vec<String>,
    /// Give each row an id, such as {{ref}}. A row is skipped if its id was applied within
    /// --receipt-ttl, even from another file or machine
    #[arg(long, value_name = "TEMPLATE", requires = "command", help_heading = "Tables")]
    id: Option<String>,
    /// The table has no header row. Refer to its columns as {{1}}, {{2}} and so on
    #[arg(long, requires = "command", help_heading = "Tables")]
    no_header: bool,
    /// The character between cells [default: detect a comma, semicolon, tab or |]
    #[arg(long, value_name = "CHAR", requires = "command", value_parser = separator, help_heading = "Tables")]
    separator: Option<u8>,
    /// The sheet to read, if an .xlsx workbook has several
    #[arg(long, value_name = "NAME", requires = "command", help_heading = "Tables")]
    pub(super) sheet: Option<String>,
    /// Skip invalid lines and any MULTI block that has one, and send the rest. Exit 1 if any were
    /// skipped
    #[arg(long, help_heading = "Failures")]
    skip_bad_lines: bool,
    /// Stop sending after N failures. Commands that were already sent still run; use --window 1 to
    /// stop at once
    #[arg(long, value_name = "N", value_parser = positive, help_heading = "Failures")]
    pub(super) max_errors: Option<u64>,
    /// Exit 1 if a command's condition was not met, as when SET NX finds the key
    #[arg(long, help_heading = "Failures")]
    pub(super) strict: bool,
    /// With --job, --id or --once, send only the lines that failed earlier and wrote nothing.
    /// You can correct them first
    #[arg(long, help_heading = "Failures")]
    pub(super) retry_failed: bool,
    /// Resume a job that has unknown or lost lines, by skipping or resending them. The job's
    /// message says whether resending is safe
    #[arg(
        long,
        ignore_case = true,
        hide_possible_values = true,
        value_name = "skip|resend",
        requires = "job",
        help_heading = "Failures"
    )]
    unknown: Option<UnknownFlag>,
    /// Keep at most N commands waiting for a reply. A broken connection can leave that many unknown
    #[arg(long, value_name = "N", default_value_t = run::DEFAULT_WINDOW as u64, value_parser = positive, help_heading = "Failures")]
    pub(super) window: u64,
    /// Send only these lines, such as 4,10-20,50-
    #[arg(long, value_name = "RANGES", help_heading = "Input")]
    pub(super) lines: Option<LineSet>,
    /// The file's format [default: detect it from the extension or first byte]
    #[arg(
        long,
        ignore_case = true,
        hide_possible_values = true,
        value_name = "text|resp|jsonl|csv|tsv",
        help_heading = "Input"
    )]
    format: Option<FormatFlag>,
    /// Apply each "op" id in a JSON Lines file only once. Not needed with --job or --id
    #[arg(long, help_heading = "Input")]
    once: bool,
    /// Write the final summary to FILE too, as JSON
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub(super) summary: Option<PathBuf>,
    /// Include arguments, replies, times and full error messages in the output. Without --report,
    /// print the replies
    #[arg(long, help_heading = "Output")]
    pub(super) show_values: bool,
    /// Print the result of --check as JSON
    #[arg(long, requires = "check", help_heading = "Output")]
    pub(super) json: bool,
    /// The report shows keys as hashes. Salt them with this secret, so that the keys cannot be
    /// guessed
    #[arg(
        long,
        value_name = "SALT",
        env = "VERDIS_KEY_SALT",
        hide_env_values = true,
        help_heading = "Output"
    )]
    pub(super) key_salt: Option<String>,
    /// Run a job even if the server denies Lua scripts. A broken connection then leaves lines
    /// unknown
    #[arg(long, requires = "job", help_heading = "More options for jobs")]
    allow_at_most_once: bool,
    #[command(flatten, next_help_heading = "More options for jobs")]
    pub(super) state: StateArgs,
    #[command(flatten)]
    pub(super) write: WriteArgs,
    #[command(flatten)]
    pub(super) server: ServerArgs,
}

impl Args {
    pub(super) fn format(&self) -> Option<input::Format> {
        self.format.map(|format| match format {
            FormatFlag::Text => input::Format::Text,
            FormatFlag::Resp => input::Format::Resp,
            FormatFlag::Jsonl => input::Format::Jsonl,
            FormatFlag::Csv => input::Format::Csv,
            FormatFlag::Tsv => input::Format::Tsv,
        })
    }

    fn applies_once(&self) -> bool {
        self.once || self.job.is_some() || self.id.is_some()
    }

    /// The table's templates. It also refuses the flags that make no sense together.
    pub(super) fn table(&self) -> Result<Option<Table>, Failure> {
        let is_table = !self.command.is_empty();
        let has_job = self.job.is_some();
        let complaint = match self.format {
            Some(FormatFlag::Csv | FormatFlag::Tsv) if !is_table => {
                "a table needs --command, which says what to send for each row"
            }
            _ if is_table && self.once && !has_job && self.id.is_none() => {
                "--once needs --id TEMPLATE, to apply each row once, or --job NAME, to apply the whole file once"
            }
            _ if self.retry_failed && !self.applies_once() => {
                "--retry-failed needs the --job, --id or --once of the run that failed; without those, send the file that --failed-out wrote"
            }
            _ if is_table && self.failed_out.as_deref().is_some_and(is_named_workbook) => {
                "--failed-out writes the rows of a workbook as CSV; give it a name that ends in .csv"
            }
            _ if !is_table => return Ok(None),
            _ => {
                let layout = Layout { has_no_header: self.no_header, separator: self.separator };
                let table = Table::new(&self.command, self.id.as_deref())?;
                return Ok(Some(table.with_layout(layout)?));
            }
        };
        Err(Failure::usage(complaint))
    }

    pub(super) fn options(
        &self,
        client: &Client,
        table: Option<Table>,
    ) -> Result<Options, Failure> {
        let job = |name: &String| {
            Ok::<_, Failure>(JobOptions {
                name: name.clone(),
                state: self.state.path()?,
                target: self.server.target(client)?,
                receipt_prefix: self.write.receipts.prefix.receipt_prefix.clone(),
                unknown: self.unknown.map(|unknown| match unknown {
                    UnknownFlag::Skip => run::Unknown::Skip,
                    UnknownFlag::Resend => run::Unknown::Resend,
                }),
            })
        };
        let reports_every_line = self.report.is_some() || self.show_values;
        Ok(Options {
            table,
            skips_bad_lines: self.skip_bad_lines,
            retries_failed: self.retry_failed,
            database: self.server.info()?.redis_settings().db(),
            receipt_ttl: self.write.receipts.receipt_ttl,
            lines: self.lines.clone(),
            window: size(self.window),
            rate: self.rate,
            max_errors: self.max_errors,
            once: self.applies_once(),
            allows_at_most_once: self.allow_at_most_once,
            job: self.job.as_ref().map(job).transpose()?,
            wait_replicas: self.write.durability.wait_replicas,
            durability: self.write.durability.durability(),
            is_audited: self.write.actor.is_some(),
            keeps_values: self.show_values,
            reports_every_line,
            reports_commands: reports_every_line || self.failed_out.is_some(),
        })
    }
}

fn is_named_workbook(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("xlsx"))
}

fn separator(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        br"\t" | b"tab" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("write one ASCII character, such as ';', or `tab`"),
    }
}
