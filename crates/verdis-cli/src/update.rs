//! `verdis update`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use verdis::internal::Stop;
use verdis::redis::{self, AsyncCommands};
use verdis::{Attempt, Client, Conflict, Outcome, ReceiptId, Report, Retry, Touch, Tx};

use crate::exit::{Exit, Failure};
use crate::next_step::suggest;
use crate::output::{Output, plural, print, printable_bytes, say, write_summary};
use crate::server::{ServerArgs, WriteArgs};
use crate::values::positive_duration;
use crate::{audit, json};

/// The server's own limit for a string.
const MAX_VALUE_BYTES: u64 = 512 << 20;

const NOTES: &str = "\
Examples:
  verdis update config -- jq -c '.limit += 1'
  verdis update user:7 --field visits --dry-run -- jq '. + 1'";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub(crate) struct Args {
    /// The key to change. Its TTL is kept
    key: OsString,
    /// A program that reads the old value on stdin and prints the new one. If another client
    /// changes the key meanwhile, the program runs again
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
    /// Change this field of a hash instead of a string value. The field's TTL is kept
    #[arg(long, value_name = "FIELD")]
    field: Option<OsString>,
    /// Run the program and show the old and new values, but write nothing
    #[arg(long)]
    dry_run: bool,
    /// Create the key or field if it is missing. The program then gets empty input
    #[arg(long)]
    create: bool,
    /// Apply the update only once under this id, even if you run it again within --receipt-ttl. If
    /// the reply is lost, Verdis uses the id to find out what happened
    #[arg(long, value_name = "ID")]
    once: Option<String>,
    /// WATCH this key too, and start again if it changes; repeatable
    #[arg(long, value_name = "KEY", help_heading = "Conflicts")]
    watch: Vec<OsString>,
    /// Give up after N attempts
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Conflicts")]
    attempts: u32,
    /// Do not start another attempt after this long
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = positive_duration, help_heading = "Conflicts")]
    deadline: Duration,
    /// Always drop the final newline of the program's output. By default it is kept if the old
    /// value ends with one, or the output is binary
    #[arg(long, help_heading = "Output")]
    trim: bool,
    /// Store the program's output even if it is empty, or if it replaces a JSON value with null
    #[arg(long, help_heading = "Output")]
    allow_empty: bool,
    /// Write the final summary to FILE too, as JSON
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    summary: Option<PathBuf>,
    #[command(flatten)]
    write: WriteArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub(crate) async fn main(args: Args) -> Result<Exit, Failure> {
    crate::output::check_program(args.summary.as_deref(), &args.program)?;
    let client = args.write.apply(args.server.builder()?).build()?;
    let summary_file = Output::optional(args.summary.as_deref())?;
    let stop = crate::stop::on_signals()?;
    if args.dry_run {
        let exit = dry_run(&client, &args, &stop).await?;
        let summary =
            json!({ "outcome": "dry_run", "duplicate": false, "attempts": 0, "conflicts": [] });
        return Ok(exit.and(write_summary(summary_file, &summary)));
    }
    let keys = [&args.key].into_iter().chain(&args.watch).map(|key| key.as_encoded_bytes());
    let retry = Retry::new()
        .attempts(args.attempts)
        .deadline(args.deadline)
        .backoff(Duration::from_millis(10), Duration::from_secs(1));
    let mut transaction = client.transaction(keys).explain(true).retry(retry);
    transaction = transaction.fingerprint(args.fingerprint()?);
    if let Some(id) = &args.once {
        transaction = transaction.once(id);
    }
    if let Some(durability) = args.write.durability.durability() {
        transaction = transaction.durability(durability);
    }
    let outcome = transaction.try_run(async |tx| change(tx, &args, &stop).await).await;

    let conflicts: Vec<_> = outcome.attempts().iter().filter_map(Attempt::conflict).collect();
    for (number, attempt) in (1..).zip(outcome.attempts()) {
        if let Some(conflict) = attempt.conflict() {
            say(format_args!("attempt {number}: {}; {conflict}", touched(conflict)));
        }
    }
    let exit = conclude(&outcome, args.once.is_some());
    let is_duplicate = matches!(outcome, Outcome::AlreadyCommitted { .. });
    let summary = json!({
        "outcome": if is_duplicate { "committed" } else { outcome.as_str() },
        "duplicate": is_duplicate,
        "attempts": outcome.attempts().len(),
        "conflicts": conflicts.into_iter().map(conflict_json).collect::<Vec<_>>(),
    });
    Ok(exit.and(write_summary(summary_file, &summary)))
}

impl Args {
    /// The id stands for a change of this key or field, so that using it for another is noticed.
    fn fingerprint(&self) -> Result<Vec<u8>, Failure> {
        let (database, key) =
            (self.server.info()?.redis_settings().db(), self.key.as_encoded_bytes());
        Ok(match self.field() {
            None => [format!("{database} ").as_bytes(), key].concat(),
            Some(field) => [format!("{database}:{} ", key.len()).as_bytes(), key, field].concat(),
        })
    }

    fn field(&self) -> Option<&[u8]> {
        self.field.as_ref().map(|field| field.as_encoded_bytes())
    }

    /// The key or field, for messages.
    fn name(&self) -> String {
        let field = self.field().map(|field| format!("the field {} of ", printable_bytes(field)));
        field.unwrap_or_default() + &printable_bytes(self.key.as_encoded_bytes())
    }
}

async fn dry_run(client: &Client, args: &Args, stop: &Stop) -> Result<Exit, Failure> {
    client.is_cluster().await?;
    let old = read(&mut client.clone(), args).await?;
    let new = compute(old.as_deref(), args, stop).await?;
    for (sign, value) in [('-', old.as_deref()), ('+', Some(&new))] {
        value.map_or(Ok(()), |value| print(format_args!("{sign} {}", shown(value))))?;
    }
    if let Some(id) = &args.once
        && let Some(receipt) =
            client.receipt(ReceiptId::new(id).for_key(args.key.as_encoded_bytes())).await?
    {
        say(format_args!(
            "note: this id has a receipt already ({}), so the update may not run",
            receipt.state().as_str()
        ));
    }
    let result = if old.as_ref() == Some(&new) { "would stay the same" } else { "would change" };
    say(format_args!("dry run: {} {result}; nothing was written", args.name()));
    Ok(Exit::Done)
}

/// A value on one line, so that a newline at its end can be seen.
fn shown(value: &[u8]) -> String {
    printable_bytes(&value.split(|byte| *byte == b'\\').collect::<Vec<_>>().join(&br"\\"[..]))
}

async fn change(tx: &mut Tx, args: &Args, stop: &Stop) -> Result<(), Failure> {
    let key = args.key.as_encoded_bytes();
    let old = read(tx, args).await?;
    let expiry = field_expiry(tx, args).await?;
    let new = compute(old.as_deref(), args, stop).await?;
    match args.field() {
        None => tx.queue(redis::cmd("SET").arg(key).arg(new).arg("KEEPTTL")),
        Some(field) => tx.queue(redis::cmd("HSET").arg(key).arg(field).arg(new)),
    }
    if let Some(time) = expiry {
        tx.queue(redis::cmd("HPEXPIREAT").arg((key, time, "FIELDS", 1, args.field())));
    }
    Ok(())
}

async fn read(server: &mut impl AsyncCommands, args: &Args) -> Result<Option<Vec<u8>>, Failure> {
    let key = args.key.as_encoded_bytes();
    let old: Result<Option<Vec<u8>>, _> = match args.field() {
        None => server.get(key).await,
        Some(field) => server.hget(key, field).await,
    };
    let old = old.map_err(|error| unreadable(&error, args))?;
    if old.is_none() && !args.create {
        let name = args.name();
        return Err(Failure::usage(format_args!("{name} does not exist; add --create to make it")));
    }
    Ok(old)
}

/// When the field expires, if it does. HSET would make it last for ever.
async fn field_expiry(tx: &mut Tx, args: &Args) -> Result<Option<i64>, Failure> {
    let Some(field) = args.field() else { return Ok(None) };
    let mut command = redis::cmd("HPEXPIRETIME");
    command.arg(args.key.as_encoded_bytes()).arg("FIELDS").arg(1).arg(field);
    match command.query_async::<Vec<i64>>(tx).await {
        Ok(times) => Ok(times.into_iter().find(|time| *time > 0)),
        // This server's fields have no time to live.
        Err(error)
            if error.code() == Some("ERR") && error.to_string().contains("unknown command") =>
        {
            Ok(None)
        }
        Err(error) => Err(unreadable(&error, args)),
    }
}

fn unreadable(error: &redis::RedisError, args: &Args) -> Failure {
    let key = printable_bytes(args.key.as_encoded_bytes());
    match (error.code(), &args.field) {
        (Some("WRONGTYPE"), None) => {
            Failure::usage(format_args!("{key} does not hold a string; for a hash, add --field"))
        }
        (Some("WRONGTYPE"), Some(_)) => Failure::usage(format_args!("{key} does not hold a hash")),
        (code, _) => Failure::new(
            if code == Some("NOPERM") { Exit::Usage } else { Exit::Stopped },
            format_args!("cannot read {}: {error}", args.name()),
        ),
    }
}

/// jq prints `null` for a path that does not exist.
fn replaces_json_with_null(old: Option<&[u8]>, new: &[u8]) -> bool {
    let is_json = |value: &[u8]| serde_json::from_slice::<serde::de::IgnoredAny>(value).is_ok();
    new.trim_ascii() == b"null"
        && old.is_some_and(|old| old.trim_ascii() != b"null" && is_json(old))
}

/// What the program makes of the old value.
async fn compute(old: Option<&[u8]>, args: &Args, stop: &Stop) -> Result<Vec<u8>, Failure> {
    let piped = tokio::select! {
        biased;
        () = stop.requested() => None,
        piped = pipe_through(&args.program, old.unwrap_or_default()) => Some(piped),
    };
    let new = piped
        .filter(|_| !stop.is_requested())
        .ok_or_else(|| Failure::new(Exit::Stopped, "stopped by a signal"))?;
    let mut new = new.map_err(|why| {
        Failure::new(Exit::Failed, format_args!("{}: {why}", args.program[0].display()))
    })?;
    // Most programs end their output with a newline, which would break INCR and comparisons. In binary
    // output that byte is data.
    let is_text = |value: &[u8]| !value.contains(&0) && str::from_utf8(value).is_ok();
    let has_gained_newline = !old.is_some_and(|old| old.ends_with(b"\n")) && is_text(&new);
    if (args.trim || has_gained_newline) && new.pop_if(|byte| *byte == b'\n').is_some() {
        new.pop_if(|byte| *byte == b'\r');
    }
    let printed = match () {
        () if args.allow_empty => return Ok(new),
        () if new.is_empty() => "nothing",
        () if replaces_json_with_null(old, &new) => {
            "null in place of JSON, as jq does for a path that does not exist"
        }
        () => return Ok(new),
    };
    let message = format!("the program printed {printed}; add --allow-empty to store that");
    Err(Failure::new(Exit::Failed, message))
}

async fn pipe_through(program: &[OsString], input: &[u8]) -> io::Result<Vec<u8>> {
    let mut command = tokio::process::Command::new(&program[0]);
    command.args(&program[1..]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn()?;
    let (mut stdin, stdout) =
        child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    let mut output = Vec::new();
    // A program need not read its input.
    let write = async move { Ok(drop(stdin.write_all(input).await)) };
    let read = async {
        let bytes = stdout.take(MAX_VALUE_BYTES + 1).read_to_end(&mut output).await?;
        if bytes as u64 > MAX_VALUE_BYTES {
            Err(io::Error::other("it printed more than 512 MiB"))
        } else {
            Ok(())
        }
    };
    tokio::try_join!(write, read)?;
    let status = child.wait().await?;
    if status.success() {
        Ok(output)
    } else {
        Err(io::Error::other(format!("it failed with {status}")))
    }
}

fn conclude(outcome: &Outcome<(), Failure>, has_id: bool) -> Exit {
    let attempts = plural(outcome.attempts().len() as u64, "attempt");
    let (exit, text) = match outcome {
        Outcome::Committed { report, .. } => committed(report, &attempts),
        Outcome::AlreadyCommitted { receipt, .. } if let Err(error) = receipt.to_result() => {
            (Exit::Failed, format!("this id has run before, and {error}; nothing was written now"))
        }
        Outcome::AlreadyCommitted { is_durable: Some(false), .. } => (
            Exit::NotDurable,
            "already committed under this id, but not as durably as asked".to_owned(),
        ),
        Outcome::AlreadyCommitted { .. } => {
            (Exit::Done, "already committed under this id; nothing was written now".to_owned())
        }
        Outcome::Conflict { .. } => {
            (Exit::Conflict, format!("conflict: gave up after {attempts}; nothing was written"))
        }
        Outcome::Rejected { error, .. } => {
            (Exit::Failed, format!("rejected: {error}; nothing was written"))
        }
        Outcome::Abandoned { error, .. } => {
            (error.exit, format!("abandoned: {}; nothing was written", error.message))
        }
        Outcome::Unknown { error, .. } => {
            (Exit::Unknown, format!("unknown: {error}; the update may have committed"))
        }
        Outcome::NotRun { error, .. } if error.code() == Some("IDCONFLICT") => (
            Exit::of(error),
            format!(
                "not run: IDCONFLICT {error}; nothing was written, so give this change an id of its own"
            ),
        ),
        Outcome::NotRun { error, .. } => {
            (Exit::of(error), format!("not run: {error}; nothing was written"))
        }
    };
    say(text);
    match exit {
        Exit::Unknown if has_id => suggest("its id makes it safe to run again", &[], &[]),
        Exit::Unknown => suggest(
            "look at the value, and only if it did not change, run again with an id that makes repeats safe",
            &[],
            &["--once", &format!("update-{:08x}", fastrand::u32(..))],
        ),
        Exit::Conflict => suggest(
            "to try longer",
            &["--attempts", "--deadline"],
            &["--attempts", "1000", "--deadline", "5m"],
        ),
        Exit::Stopped => suggest("to try again", &[], &[]),
        _ => {}
    }
    exit
}

fn committed(report: &Report, attempts: &str) -> (Exit, String) {
    match report.iter().find_map(verdis::Operation::failure) {
        Some(failure) => {
            // Only KEEPTTL can be a syntax error.
            let hint = match failure.message().contains("syntax error") {
                true => "; keeping the time to live needs Redis 6.0",
                false => "",
            };
            (Exit::Failed, format!("EXEC ran, but the write failed: {failure}{hint}"))
        }
        None if report.iter().any(|op| op.is_durable() == Some(false)) => {
            (Exit::NotDurable, format!("committed after {attempts}, but not as durably as asked"))
        }
        None => (Exit::Done, format!("committed after {attempts}")),
    }
}

fn touched(conflict: &Conflict) -> String {
    let describe = |key: &verdis::TouchedKey| {
        let what = match key.touch() {
            Touch::Expired => "expired",
            Touch::Flushed => "was flushed",
            _ => "was touched",
        };
        format!("{} {what}", printable_bytes(key.key()))
    };
    let keys: Vec<_> = conflict.keys().iter().map(describe).collect();
    if keys.is_empty() { "a watched key was touched".to_owned() } else { keys.join(", ") }
}

fn conflict_json(conflict: &Conflict) -> Value {
    let keys = |wanted: fn(Touch) -> bool| {
        let keys = conflict.keys().iter().filter(|key| wanted(key.touch()));
        keys.map(|key| json::bytes(key.key())).collect::<Value>()
    };
    json!({
        "keys": keys(|_| true),
        "expired": keys(|touch| touch == Touch::Expired),
        "writers": conflict.writers().iter().map(audit::to_json).collect::<Value>(),
    })
}
