//! Tells what the check of a file has found, before anything is sent.

use std::path::Path;

use serde_json::{Value, json};
use verdis_jobs::input::quote;
use verdis_jobs::{BadLines, FileStatus, LineState, Run};

use super::args::Args;
use super::failed_out::FailedOut;
use crate::exit::{Exit, Failure};
use crate::json::time;
use crate::output::{Output, plural, print, printable, say, write_summary};

/// How many of a table's commands `--check` shows, and how much of each.
const SHOWN_COMMANDS: usize = 5;
const SHOWN_CHARACTERS: usize = 500;

/// Each state's name, and what to say of its lines.
const STATES: [(LineState, &str, &str); 5] = [
    (LineState::Applied, "applied", "applied"),
    (LineState::Failed, "failed", "failed before, or the id has run with other values"),
    (LineState::New, "new", "new"),
    (LineState::Lost, "lost", "lost: the server confirmed these lines, and no longer holds them"),
    (LineState::Unknown, "unknown", "unknown: the server cannot tell whether it holds these lines"),
];

/// Refuses a file with bad lines unless they are to be skipped.
pub(super) fn before_sending(run: &Run, failed_out: Option<&Path>) -> Result<(), Failure> {
    warn(run);
    if !run.options.skips_bad_lines {
        write_bad_rows(run, failed_out)?;
    }
    refuse_bad_lines(run)
}

/// `--check`, which sends nothing.
pub(super) async fn check_only(run: &Run, args: &Args) -> Result<Exit, Failure> {
    let file = &run.source.name;
    let failed_out = args.failed_out.as_deref();
    if run.options.table.is_some() && !args.json {
        let chunk = run.first_commands(SHOWN_COMMANDS)?;
        for line in &chunk.lines {
            let command = chunk.batch.arguments(line.index).map(quote).unwrap_or_default();
            let more = if command.chars().nth(SHOWN_CHARACTERS).is_some() { "..." } else { "" };
            let id = line.op.as_ref().map(|id| format!("  (id {id})")).unwrap_or_default();
            print(printable(&format!(
                "{file}:{}: {command:.SHOWN_CHARACTERS$}{more}{id}",
                line.number
            )))?;
        }
    }
    warn(run);
    if let count @ 1.. = run.file.table.empty_values {
        say(format_args!("note: {file}: {} would be sent as empty", plural(count, "empty cell")));
    }
    write_bad_rows(run, failed_out)?;
    if args.report.is_some() {
        say("note: --check writes no --report; --summary FILE records what it finds");
    }
    let mut found = None;
    let mut can_run = Ok(());
    match run.check_feasible().await? {
        Ok(refused) if refused.count > 0 => {
            list(run, &refused);
            let lines = plural(refused.count, "line");
            return Err(Failure::usage(format_args!(
                "{file}: this server would never take {lines}; nothing was sent"
            )));
        }
        Ok(_) => {
            can_run = crate::doctor::check_run(run).await;
            found = ask_status(run).await?;
        }
        Err(error) => {
            say(format_args!("note: the file was not checked against the server: {error}"))
        }
    }
    let json = status_json(run, found.as_ref());
    write_summary(Output::optional(args.summary.as_deref())?, &json)?;
    if args.json {
        print(json)?;
    }
    refuse_bad_lines(run)?;
    if let Some(found) = &found {
        tell_status(run, found);
    }
    // A read-only login may ask what became of a file, so missing rights count only for a file that is all new.
    if found.as_ref().is_none_or(FileStatus::is_all_new) {
        can_run?;
    }
    let commands = plural(run.file.lines, "command");
    let has_bad_lines = run.file.bad_lines.count > 0;
    if has_bad_lines {
        let skipped = run.file.skipped;
        say(format_args!(
            "{file}: {commands} would be sent, and {skipped} skipped; nothing was sent"
        ));
    } else {
        say(format_args!("{file}: {commands}, all well formed; nothing was sent"));
    }
    Ok(match found {
        Some(found) if found.count(LineState::Lost) + found.count(LineState::Unknown) > 0 => {
            Exit::Unknown
        }
        _ if has_bad_lines => Exit::Failed,
        _ => Exit::Done,
    })
}

async fn ask_status(run: &Run) -> Result<Option<FileStatus>, Failure> {
    // Without its bad lines the file has other commands, which nobody has asked about.
    if run.file.bad_lines.count > 0 && !run.options.skips_bad_lines {
        return Ok(None);
    }
    match run.status().await {
        Err(error) if !error.is_own_refusal() => {
            say(format_args!("note: it is not known what has applied: {error}"));
            Ok(None)
        }
        status => Ok(status?),
    }
}

/// For a run that sends nothing. One that goes on writes them at its end, with the rows that fail.
fn write_bad_rows(run: &Run, failed_out: Option<&Path>) -> Result<(), Failure> {
    let has_bad_rows = run.options.table.is_some() && run.file.bad_lines.count > 0;
    let Some(path) = failed_out.filter(|_| has_bad_rows) else { return Ok(()) };
    FailedOut::create(path, run)?.finish()?;
    say(format_args!("{} has the bad rows; the others have not been sent either", path.display()));
    Ok(())
}

fn refuse_bad_lines(run: &Run) -> Result<(), Failure> {
    if run.file.bad_lines.count == 0 || run.options.skips_bad_lines {
        return Ok(());
    }
    let file = &run.source.name;
    let lines = plural(run.file.bad_lines.count, "bad line");
    let advice = if run.file.lines > 0 { ", or add --skip-bad-lines to send the rest" } else { "" };
    Err(Failure::usage(format_args!(
        "{file} has {lines}, so nothing was sent; correct the file{advice}"
    )))
}

fn list(run: &Run, bad: &BadLines) {
    let file = &run.source.name;
    bad.listed.iter().for_each(|error| say(run.source.explain(error)));
    if let more @ 1.. = bad.count - bad.listed.len() as u64 {
        say(format_args!("{file}: and {}", plural(more, "more bad line")));
    }
}

/// Gives the warnings, and lists the bad lines.
fn warn(run: &Run) {
    let file = &run.source.name;
    let options = &run.options;
    let contents = &run.file;
    for warning in &contents.table.warnings {
        say(format_args!("warning: {}", run.source.explain(warning)));
    }
    if contents.has_ids && options.uses_cursors() {
        say(
            "warning: with --job, this file applies once as a whole and its op ids are only labels, so the same id in another file or job applies again; to apply each id once, use --once without --job",
        );
    } else if contents.has_ids && !options.once && options.table.is_some() {
        say("warning: this job runs at most once, so its ids are only labels");
    }
    if let count @ 1.. = contents.table.idle_commands {
        let commands = plural(count, "command");
        say(format_args!(
            "note: {file}: {commands} left out, as an empty array gives nothing to send"
        ));
    }
    if let Some((count, line)) = contents.expired {
        let commands = plural(count, "command");
        say(format_args!(
            "warning: {file}:{line}: an expiry time has passed ({commands} in all), so the key is removed at once, and later lines find it missing"
        ));
    }
    if let Some(line) = run.file.unscriptable.lines().next() {
        let count = run.file.unscriptable.lines().count();
        say(format_args!(
            "note: {file}:{line}: no script can run this line ({count} such in all), so it is sent alone, at most once"
        ));
    }
    list(run, &contents.bad_lines);
}

fn tell_status(run: &Run, status: &FileStatus) {
    let file = &run.source.name;
    for (state, _, words) in STATES.into_iter().filter(|_| !status.is_all_new()) {
        if let Some((_, lines)) = status.states.get(&state).filter(|(_, it)| !it.is_empty()) {
            say(format_args!("{file}:{lines}: {words}"));
        }
    }
    if let Some(time) = status.applied_at.and_then(time) {
        say(format_args!("{file} had finished at {time}"));
    }
    let counts = STATES.map(|(state, name, _)| format!("{} {name}", status.count(state)));
    say(format_args!("on the server: {}", counts.join(", ")));
}

/// The counts are null if the server was not asked, or keeps nothing of the file.
fn status_json(run: &Run, status: Option<&FileStatus>) -> Value {
    let mut all = json!({
        "file": run.source.name,
        "commands": run.file.lines,
        "bad": run.file.bad_lines.count,
        "applied_at": status.and_then(|status| time(status.applied_at?)),
        "lines": {},
    });
    for (state, name, _) in STATES {
        all[name] = status.map(|status| status.count(state)).into();
        let lines = status.and_then(|status| status.states.get(&state));
        if let Some((_, lines)) = lines.filter(|(_, lines)| !lines.is_empty()) {
            all["lines"][name] = lines.to_string().into();
        }
    }
    all
}
