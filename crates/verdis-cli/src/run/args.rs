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

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  verdis run changes.txt --report report.jsonl\n  verdis run changes.txt --job june-import\n  verdis run fixes.csv --command 'INCRBY balance:{{user}} {{cents}}' --id '{{ref}}'"
)]
pub(crate) struct Args {
    /// The command file, table or append-only folder, or - for standard input
    pub(super) file: PathBuf,
    /// The file's format [default: by its extension or first byte]
    #[arg(
        long,
        ignore_case = true,
        hide_possible_values = true,
        value_name = "text|resp|jsonl|csv|tsv"
    )]
    format: Option<FormatFlag>,
    /// List the file's bad lines, and with --job or ids what has applied, is new or is lost; write nothing
    #[arg(long, visible_alias = "dry-run")]
    pub(super) check: bool,
    /// Print what --check finds as JSON
    #[arg(long, requires = "check")]
    pub(super) json: bool,
    /// Leave out the bad lines, with their blocks, and send the rest (exit 1 if there are any)
    #[arg(long)]
    skip_bad_lines: bool,
    /// Send only these lines, as in 4,10-20,50-
    #[arg(long, value_name = "RANGES")]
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

    /// The file is a table; send this for each row, with {{column}}, {{array.*}} or the whole row as {{*}} filled in. Repeat it for a group
    #[arg(long, value_name = "TEMPLATE", help_heading = "Tables")]
    command: Vec<String>,
    /// Each row's id, such as {{ref}}; each id applies once, across files and machines
    #[arg(long, value_name = "TEMPLATE", requires = "command", help_heading = "Tables")]
    id: Option<String>,
    /// The first row is data; write the columns as {{1}}, {{2}} and so on
    #[arg(long, requires = "command", help_heading = "Tables")]
    no_header: bool,
    /// What separates the cells [default: a comma, semicolon, tab or |, as the file shows]
    #[arg(long, value_name = "CHAR", requires = "command", value_parser = separator, help_heading = "Tables")]
    separator: Option<u8>,
    /// The sheet of an .xlsx workbook that has several
    #[arg(long, value_name = "NAME", requires = "command", help_heading = "Tables")]
    pub(super) sheet: Option<String>,

    /// Write a verdict per command to FILE, as JSON Lines
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub(super) report: Option<PathBuf>,
    /// Also write the summary to FILE, as JSON
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub(super) summary: Option<PathBuf>,
    /// Write the lines that failed and changed nothing to FILE, to be corrected and sent
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub(super) failed_out: Option<PathBuf>,
    /// Show commands, replies, times and whole error messages; without --report, print the replies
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

    /// Apply the file once under this name; the same command resumes it
    #[arg(long, value_name = "NAME", help_heading = "Jobs", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(super) job: Option<String>,
    /// Apply each op id of JSON Lines once; --job and --id need no such flag
    #[arg(long, help_heading = "Jobs")]
    once: bool,
    /// Run a job even if scripts are denied; a cut then leaves lines unknown
    #[arg(long, requires = "job", help_heading = "Jobs")]
    allow_at_most_once: bool,
    /// Send only the ids or job lines that failed without effect; they may have been corrected
    #[arg(long, help_heading = "Jobs")]
    pub(super) retry_failed: bool,
    /// Leave a job's unknown lines as they are, or send them again; the job says whether that is safe
    #[arg(
        long,
        ignore_case = true,
        hide_possible_values = true,
        value_name = "skip|resend",
        requires = "job",
        help_heading = "Jobs"
    )]
    unknown: Option<UnknownFlag>,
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
