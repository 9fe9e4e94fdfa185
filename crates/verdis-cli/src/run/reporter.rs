//! Tells what became of the lines: on the terminal, and in the report files.

use std::collections::BTreeMap;
use std::time::SystemTime;

use indicatif::ProgressBar;
use verdis::{Redactor, Verdict};
use verdis_jobs::{Chunk, Line, LineSet, Outcome, Remedy, Row, Rows, Run, RunEvent, StoredCause};

use super::args::Args;
use super::complaints::Complaints;
use super::failed_out::FailedOut;
use super::report_file::ReportFile;
use super::summary::RunSummary;
use super::wording;
use crate::exit::{Exit, Failure};
use crate::output::{plural, say};
use crate::{json, progress};

/// Why a line is listed at the end of a run. They are listed in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Listed {
    InDoubt,
    Skipped,
    VerdictNotKept,
    Open,
    NotDurable,
}

pub(super) struct Reporter<'a> {
    run: &'a Run,
    is_strict: bool,
    report: Option<ReportFile<'a>>,
    failed_out: Option<FailedOut<'a>>,
    summary: RunSummary,
    complaints: Complaints,
    bar: ProgressBar,
    log: Option<progress::Log>,
    /// The number of lines told so far.
    index: u64,
    /// The lines that are listed at the end, each kind with the first reason that any of them gave.
    listed: BTreeMap<Listed, (LineSet, String)>,
    /// Whether the server could not keep one of the lines in doubt from applying twice.
    pub(super) is_risky_to_resend: bool,
    /// The failed lines, by what can be done about them.
    remedies: BTreeMap<Remedy, LineSet>,
}

impl<'a> Reporter<'a> {
    pub(super) fn new(
        args: &Args,
        run: &'a Run,
        redactor: Redactor,
        started: SystemTime,
    ) -> Result<Self, Failure> {
        let bar = progress::bar(run.file.lines);
        let counter = bar.clone();
        let lines = run.file.lines;
        let failed_out = args.failed_out.as_deref();
        Ok(Self {
            run,
            is_strict: args.strict,
            report: ReportFile::create(args.report.as_deref(), run, redactor)?,
            failed_out: failed_out.map(|path| FailedOut::create(path, run)).transpose()?,
            summary: RunSummary::new(args, run, started)?,
            complaints: Complaints::default(),
            bar,
            log: Some(progress::log(move || format!("{} of {lines} lines", counter.position()))),
            index: 0,
            listed: BTreeMap::new(),
            is_risky_to_resend: !run.options.once,
            remedies: BTreeMap::new(),
        })
    }

    pub(super) fn has_failed(&self) -> bool {
        self.report.as_ref().is_some_and(|file| file.output.has_failed())
            || self.failed_out.as_ref().is_some_and(|file| file.output.has_failed())
    }

    pub(super) fn lines(&self, kind: Listed) -> Option<&LineSet> {
        Some(&self.listed.get(&kind)?.0)
    }

    pub(super) fn tell(&mut self, event: RunEvent<'_>) {
        match event {
            RunEvent::Lines(chunk, rows) => self.add(chunk, rows),
            RunEvent::Progress(lines) => self.bar.set_position(lines),
            RunEvent::Notice(notice) => {
                self.bar.suspend(|| say(wording::notice(&notice, self.run)))
            }
        }
    }

    fn add(&mut self, chunk: &Chunk, rows: &Rows) {
        let mut complaints = Vec::new();
        for (line, row) in chunk.lines.iter().zip(&rows.rows) {
            if let Some(report) = &mut self.report {
                report.add(self.index, chunk, line, row, &rows.batch);
            }
            if row.verdict != Verdict::Confirmed || row.durable == Some(false) {
                complaints.extend(self.note(line, row));
            }
            self.index += 1;
        }
        if !complaints.is_empty() {
            self.bar.suspend(|| complaints.iter().for_each(say));
        }
        if let Some(failed_out) = &mut self.failed_out {
            failed_out.add(chunk, &rows.rows);
        }
        if rows.rows.iter().any(|row| row.verdict == Verdict::Failed) {
            self.note_remedies(chunk, &rows.rows);
        }
    }

    fn note_remedies(&mut self, chunk: &Chunk, rows: &[Row]) {
        let start = self.index - rows.len() as u64;
        for lines in chunk.units() {
            if let Some(remedy) = self.run.remedy(chunk, &lines, rows) {
                let set = self.remedies.entry(remedy).or_default();
                lines.for_each(|place| set.push(start + place as u64, chunk.lines[place].number));
            }
        }
    }

    /// Adds the line to the ranges that are listed at the end, and returns what to say of it now.
    fn note(&mut self, line: &Line, row: &Row) -> Option<String> {
        self.is_risky_to_resend |= row.is_risky_to_resend();
        let mut list = |kind, why: &str| {
            let (lines, reason) = self.listed.entry(kind).or_default();
            lines.push(self.index, line.number);
            if reason.is_empty() {
                reason.push_str(why);
            }
        };
        if row.is_in_doubt() && row.detail.is_none() {
            list(Listed::InDoubt, "the process ended while they were in flight");
        } else if row.is_in_doubt() {
            list(Listed::InDoubt, row.text());
        } else if row.skipped && row.cause() == Some(&StoredCause::ReplyNotKept) {
            list(Listed::VerdictNotKept, "they ran, but their verdicts were not kept");
        } else if row.skipped {
            list(Listed::Skipped, "skipped on request");
        } else if row.open {
            list(Listed::Open, row.text());
        }
        if row.durable == Some(false) {
            list(Listed::NotDurable, "");
        }
        let what = match row.verdict {
            Verdict::Failed if row.duplicate => "failed before, and was not run again",
            Verdict::Failed => "failed",
            Verdict::NotRun if !row.open => "not run",
            Verdict::Unmet if self.is_strict => "unmet",
            _ => return None,
        };
        self.complaints.add(self.run, line.number, what, row)
    }

    /// Prints the ranges and the totals, and closes the files.
    pub(super) fn finish(&mut self, outcome: &Outcome) -> Exit {
        let Outcome { totals, halt, .. } = outcome;
        let file = &self.run.source.name;
        let bad_lines = &self.run.file.bad_lines;
        let halt = match halt {
            Some(_) if self.has_failed() => Some("an output file cannot be written"),
            halt => halt.as_ref().map(wording::halt),
        };
        self.bar.finish_and_clear();
        self.log = None;
        self.complaints.finish(file);
        let exit = wording::exit(totals, self.is_strict, bad_lines.count > 0)
            .and(self.report.take().map_or(Ok(()), |report| report.finish(&outcome.revoked)))
            .and(self.failed_out.take().map_or(Ok(()), FailedOut::finish));
        for (kind, (lines, why)) in &self.listed {
            let (what, why) = match kind {
                Listed::Open => ("not run", halt.unwrap_or(why)),
                Listed::NotDurable => ("written, but not as durably as asked", ""),
                _ => ("unknown", why.as_str()),
            };
            let colon = if why.is_empty() { "" } else { ": " };
            say(format_args!("{file}:{lines}: {what}{colon}{why}"));
        }
        if let Some(lost) = &outcome.lost {
            say(format_args!("{file}:{}: unknown: {}", lost.lines, wording::lost(lost.evidence)));
        }
        self.tell_of_ids(outcome);
        if totals.troubles.failed && totals.failed + totals.not_run == 0 {
            say("at least one of the unknown lines failed");
        }
        if bad_lines.count > 0 {
            let lines = bad_lines.skipped_lines();
            say(format_args!("{file}:{lines}: skipped as bad, or as part of a bad block or value"));
        }
        if let Some(time) = outcome.applied_at.and_then(json::time) {
            let what = if totals.confirmed + totals.unmet > 0 { "applied" } else { "sent" };
            say(format_args!("{file} was {what} at {time}"));
        }
        self.summary.tell(file);
        say(wording::totals(totals));
        exit.and(self.summary.write(self.run, outcome))
    }

    fn tell_of_ids(&self, Outcome { totals, remembered_until, revoked, .. }: &Outcome) {
        let options = &self.run.options;
        let applied_before = totals.duplicates - totals.failed_before;
        // A row of a table can have several commands, and each counts.
        let noun = if options.table.is_some() { "command" } else { "line" };
        if applied_before > 0 {
            let lines = plural(applied_before, noun);
            let new = if options.uses_receipts() { &format!("; {} new", totals.new) } else { "" };
            say(format_args!("{lines} had been applied before, and changed nothing now{new}"));
        }
        if totals.failed_before > 0 && !options.retries_failed {
            let lines = plural(totals.failed_before, noun);
            say(format_args!("{lines} had failed before, and did not run again"));
        }
        // The server may have lost failures too, so their advice waits for the run that restores the lines.
        if (options.once || options.job.is_some()) && revoked.is_empty() {
            let is_finished = totals.settled() == totals.lines();
            for (remedy, lines) in &self.remedies {
                say(wording::remedy(*remedy, lines, is_finished, self.run));
            }
        }
        if let Some(time) = remembered_until.and_then(json::time) {
            say(format_args!(
                "the ids are remembered until {time}; after that, a file that repeats them is refused; a rerun with a longer --receipt-ttl extends the time"
            ));
        }
    }
}
