//! Tells what became of the lines: on the terminal, and in the report files.

use std::collections::BTreeMap;

use indicatif::ProgressBar;
use verdis::{Redactor, Verdict};
use verdis_jobs::{Chunk, Event, Line, LineSet, Outcome, Remedy, Row, Rows, Run, StoredCause};

use super::args::Args;
use super::complaints::Complaints;
use super::failed_out::FailedOut;
use super::report::Report;
use super::summary::SummaryFile;
use super::wording;
use crate::exit::{Exit, Failure};
use crate::output::{Output, plural, say, write_summary};
use crate::{json, progress};

pub(super) struct Reporter<'a> {
    run: &'a Run,
    is_strict: bool,
    report: Option<Report<'a>>,
    failed_out: Option<FailedOut<'a>>,
    summary: Option<Output>,
    record: SummaryFile,
    complaints: Complaints,
    bar: ProgressBar,
    log: Option<progress::Log>,
    /// The number of lines told so far.
    index: u64,
    pub(super) in_doubt: LineSet,
    pub(super) open: LineSet,
    /// Whether the server could not keep one of the lines in doubt from applying twice.
    pub(super) is_risky_to_resend: bool,
    /// The failed lines, by what can be done about them.
    remedies: BTreeMap<Remedy, LineSet>,
    skipped: LineSet,
    not_durable: LineSet,
    /// Lines that ran, and whose verdicts were not kept.
    forgotten: LineSet,
    /// Why the first line in doubt is so, and why the first open one was not sent.
    reasons: [String; 2],
}

impl<'a> Reporter<'a> {
    pub(super) fn new(
        args: &Args,
        run: &'a Run,
        redactor: Redactor,
        record: SummaryFile,
    ) -> Result<Self, Failure> {
        let bar = progress::bar(run.file.lines);
        let counter = bar.clone();
        let lines = run.file.lines;
        Ok(Self {
            run,
            is_strict: args.strict,
            report: Report::create(args.report.as_deref(), run, redactor)?,
            failed_out: args
                .failed_out
                .as_deref()
                .map(|path| FailedOut::create(path, run))
                .transpose()?,
            summary: Output::optional(args.summary.as_deref())?,
            record,
            complaints: Complaints::default(),
            bar,
            log: Some(progress::log(move || format!("{} of {lines} lines", counter.position()))),
            index: 0,
            in_doubt: LineSet::default(),
            open: LineSet::default(),
            is_risky_to_resend: !run.options.once,
            remedies: BTreeMap::new(),
            skipped: LineSet::default(),
            forgotten: LineSet::default(),
            not_durable: LineSet::default(),
            reasons: Default::default(),
        })
    }

    pub(super) fn has_failed(&self) -> bool {
        let failed_out = self.failed_out.as_ref().map(|file| &file.output);
        [self.report.as_ref().map(|report| &report.output), failed_out]
            .into_iter()
            .flatten()
            .any(Output::has_failed)
    }

    pub(super) fn tell(&mut self, event: Event<'_>) {
        match event {
            Event::Lines(chunk, rows) => self.add(chunk, rows),
            Event::Progress(lines) => self.bar.set_position(lines),
            Event::Notice(notice) => self.bar.suspend(|| say(wording::notice(&notice, self.run))),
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
        let index = self.index;
        self.is_risky_to_resend |= row.is_risky_to_resend();
        let is_forgotten = row.cause() == Some(&StoredCause::ReplyNotKept);
        let sets = [
            (&mut self.in_doubt, row.is_in_doubt()),
            (&mut self.open, row.open),
            (&mut self.skipped, row.skipped && !is_forgotten),
            (&mut self.forgotten, row.skipped && is_forgotten),
            (&mut self.not_durable, row.durable == Some(false)),
        ];
        sets.into_iter()
            .filter(|(_, applies)| *applies)
            .for_each(|(set, _)| set.push(index, line.number));
        for (reason, applies) in self.reasons.iter_mut().zip([row.is_in_doubt(), row.open]) {
            if applies && reason.is_empty() {
                let is_interrupted = row.is_in_doubt() && row.detail.is_none();
                let interrupted = "the process ended while they were in flight";
                *reason = if is_interrupted { interrupted } else { row.text() }.to_owned();
            }
        }
        let what = match row.verdict {
            Verdict::Failed if row.duplicate => "failed before, and was not run again",
            Verdict::Failed => "failed",
            Verdict::NotRun if !row.open => "not run",
            Verdict::Unmet if self.is_strict => "unmet",
            _ => return None,
        };
        self.complaints.add(
            &self.run.source.name,
            line.number,
            what,
            row,
            self.run.options.keeps_values,
        )
    }

    /// Prints the ranges and the totals, and closes the files.
    pub(super) fn finish(&mut self, outcome: &Outcome) -> Exit {
        let Outcome { totals, halt, .. } = outcome;
        let file = &self.run.source.name;
        let halt = match halt {
            Some(_) if self.has_failed() => Some("an output file cannot be written"),
            halt => halt.as_ref().map(wording::halt),
        };
        self.bar.finish_and_clear();
        self.log = None;
        self.complaints.finish(file);
        let exit = wording::exit(totals, self.is_strict, self.run.file.bad_lines.count > 0)
            .and(self.report.take().map_or(Ok(()), |report| report.output.finish()))
            .and(self.failed_out.take().map_or(Ok(()), FailedOut::finish));
        let ranges = [
            (&self.in_doubt, "unknown", self.reasons[0].as_str()),
            (&self.skipped, "unknown", "skipped on request"),
            (&self.forgotten, "unknown", "they ran, but their verdicts were not kept"),
            (&self.open, "not run", halt.unwrap_or(&self.reasons[1])),
            (&self.not_durable, "written, but not as durably as asked", ""),
        ];
        for (lines, what, why) in ranges.into_iter().filter(|(lines, ..)| !lines.is_empty()) {
            say(format_args!(
                "{file}:{lines}: {what}{}{why}",
                if why.is_empty() { "" } else { ": " }
            ));
        }
        if let Some(lost) = &outcome.lost {
            say(format_args!("{file}:{}: unknown: {}", lost.lines, wording::lost(lost, self.run)));
        }
        self.tell_of_ids(outcome);
        if totals.troubles.failed && totals.failed + totals.not_run == 0 {
            say("at least one of the unknown lines failed");
        }
        super::checked::tell_of_skipped(self.run);
        if let Some(time) = outcome.applied_at.and_then(json::time) {
            let what = if totals.confirmed + totals.unmet > 0 { "applied" } else { "sent" };
            say(format_args!("{file} was {what} at {time}"));
        }
        self.record.tell(file);
        say(wording::totals(totals));
        exit.and(write_summary(self.summary.take(), &self.record.summary(self.run, outcome)))
    }

    fn tell_of_ids(&self, Outcome { totals, remembered_until, lost, .. }: &Outcome) {
        let options = &self.run.options;
        let applied_before = totals.duplicates - totals.failed_before;
        // A row of a table can have several commands, and each counts.
        let noun = if options.table.is_some() { "command" } else { "line" };
        if applied_before > 0 {
            let lines = plural(applied_before, noun);
            let new = options.uses_receipts().then(|| format!("; {} new", totals.new));
            say(format_args!(
                "{lines} had been applied before, and changed nothing now{}",
                new.unwrap_or_default()
            ));
        }
        if totals.failed_before > 0 && !options.retries_failed {
            let lines = plural(totals.failed_before, noun);
            say(format_args!("{lines} had failed before, and did not run again"));
        }
        // The server may have lost failures too, so their advice waits for the run that restores the lines.
        if (options.once || options.job.is_some()) && lost.is_none() {
            let is_finished = totals.settled() == totals.lines();
            for (remedy, lines) in &self.remedies {
                say(wording::remedy(*remedy, lines, is_finished, self.run));
            }
        }
        if let Some(time) = remembered_until.and_then(json::time) {
            say(format_args!(
                "the ids are remembered until {time}; after that, another file can apply them again; a rerun with a longer --receipt-ttl extends the time"
            ));
        }
    }
}
