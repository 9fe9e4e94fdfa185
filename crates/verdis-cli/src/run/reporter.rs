//! Tells what became of the lines: on the terminal, and in the report files.

use std::path::Path;

use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::Value;
use verdis::{Redactor, Verdict};
use verdis_tools::run::input::Format;
use verdis_tools::run::{Chunk, Event, Line, LineSet, Outcome, Role, Row, Rows, Run, StoredCause};

use super::args::Args;
use super::failed_out::FailedOut;
use super::wording;
use crate::exit::{Exit, Failure};
use crate::json;
use crate::output::{Output, plural, printable, say, write_summary};

#[derive(Serialize)]
struct ReportLine<'a> {
    index: u64,
    line: u64,
    batch: &'a str,
    op: Option<&'a str>,
    command: String,
    key_id: Option<String>,
    verdict: &'static str,
    attempts: u32,
    error: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<&'a StoredCause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    effects_possible: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    duplicate: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    durable: Option<bool>,
    #[serde(flatten)]
    values: Option<Values<'a>>,
}

#[derive(Serialize)]
struct Values<'a> {
    key: Option<Value>,
    reply: Option<&'a Value>,
    message: Option<&'a str>,
}

pub(super) struct Reporter {
    file_name: String,
    is_strict: bool,
    shows_values: bool,
    redactor: Redactor,
    report: Option<Output>,
    /// Without a report, `--show-values` prints the replies.
    replies: Option<Output>,
    failed_out: Option<FailedOut>,
    summary: Option<Output>,
    bar: ProgressBar,
    /// The number of lines told so far.
    index: u64,
    pub(super) in_doubt: LineSet,
    pub(super) open: LineSet,
    skipped: LineSet,
    not_durable: LineSet,
    /// Lines that ran, and whose verdicts were not kept.
    forgotten: LineSet,
    /// Why the first line in doubt is so, and why the first open one was not sent.
    reasons: [String; 2],
}

impl Reporter {
    pub(super) fn new(args: &Args, run: &Run, redactor: Redactor) -> Result<Self, Failure> {
        let source = &run.source;
        let is_json =
            |path: &Path| Format::of_extension(path).or(source.format) == Some(Format::Jsonl);
        Ok(Self {
            file_name: source.name.clone(),
            is_strict: args.strict,
            shows_values: args.show_values,
            redactor,
            report: Output::optional(args.report.as_deref())?,
            replies: Output::optional(
                (args.show_values && args.report.is_none()).then_some(Path::new("-")),
            )?,
            failed_out: args
                .failed_out
                .as_deref()
                .map(|path| FailedOut::create(path, is_json(path)))
                .transpose()?,
            summary: Output::optional(args.summary.as_deref())?,
            bar: crate::progress::bar(run.lines),
            index: 0,
            in_doubt: LineSet::default(),
            open: LineSet::default(),
            skipped: LineSet::default(),
            forgotten: LineSet::default(),
            not_durable: LineSet::default(),
            reasons: Default::default(),
        })
    }

    pub(super) fn has_failed(&self) -> bool {
        let failed_out = self.failed_out.as_ref().map(|file| &file.output);
        [self.report.as_ref(), self.replies.as_ref(), failed_out]
            .into_iter()
            .flatten()
            .any(Output::has_failed)
    }

    pub(super) fn tell(&mut self, event: Event<'_>) {
        match event {
            Event::Lines(chunk, rows) => self.add(chunk, rows),
            Event::Progress(lines) => self.bar.set_position(lines),
            Event::Notice(notice) => {
                self.bar.suspend(|| say(wording::notice(&notice, &self.file_name)))
            }
        }
    }

    fn add(&mut self, chunk: &Chunk, rows: &Rows) {
        let mut complaints = Vec::new();
        for (line, row) in chunk.lines.iter().zip(&rows.rows) {
            if self.report.is_some() || self.replies.is_some() {
                self.write(chunk, line, row, &rows.batch);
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
    }

    /// Adds the line to the ranges that are listed at the end, and returns what to say of it now.
    fn note(&mut self, line: &Line, row: &Row) -> Option<String> {
        let index = self.index;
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
                (if is_interrupted {
                    "the process ended while they were in flight"
                } else {
                    row.text()
                })
                .clone_into(reason);
            }
        }
        let detail = row.detail.as_deref();
        let what = match row.verdict {
            Verdict::Failed => {
                let text = detail
                    .and_then(|detail| detail.message.as_deref())
                    .filter(|_| self.shows_values)
                    .unwrap_or(row.text());
                let caution = if detail.is_some_and(|detail| detail.effects_possible) {
                    " (it may have changed data first)"
                } else {
                    ""
                };
                format!(
                    "failed{}: {text}{caution}",
                    if row.duplicate { " before, and was not run again" } else { "" }
                )
            }
            Verdict::NotRun if !row.open => format!("not run: {}", row.text()),
            Verdict::Unmet if self.is_strict => "unmet: the condition was not met".to_owned(),
            _ => return None,
        };
        Some(format!("{}:{}: {what}", self.file_name, line.number))
    }

    fn write(&mut self, chunk: &Chunk, line: &Line, row: &Row, batch: &str) {
        let detail = row.detail.as_deref();
        let reply = detail.and_then(|detail| Some(&detail.reply.as_ref()?[0]));
        if let (Some(replies), Some(reply)) = (&mut self.replies, reply) {
            let text = printable(&format!("{}:{}: {reply}", self.file_name, line.number));
            replies.line(|writer| std::io::Write::write_all(writer, text.as_bytes()));
        }
        let (Some(report), redactor) = (&mut self.report, &self.redactor) else { return };
        let arguments = chunk.batch.arguments(line.index).filter(|_| line.role == Role::Command);
        let key = arguments.as_ref().and_then(|arguments| redactor.key(arguments));
        report.json(&ReportLine {
            index: self.index,
            line: line.number,
            batch,
            op: line.op.as_deref(),
            command: arguments.map_or_else(
                || line.role.name().to_owned(),
                |arguments| redactor.command(&arguments),
            ),
            key_id: key.map(|key| redactor.key_id(key)),
            verdict: row.verdict.as_str(),
            attempts: row.attempts,
            error: detail.and_then(|detail| detail.error.as_deref()),
            cause: row.cause(),
            effects_possible: detail
                .filter(|detail| row.verdict == Verdict::Failed || detail.effects_possible)
                .map(|detail| detail.effects_possible),
            duplicate: row.duplicate.then_some(true),
            durable: row.durable,
            values: self.shows_values.then(|| Values {
                key: key.map(json::bytes),
                reply,
                message: detail.and_then(|detail| detail.message.as_deref()),
            }),
        });
    }

    /// Prints the ranges and the totals, and closes the files.
    pub(super) fn finish(&mut self, Outcome { totals, halt, .. }: &Outcome) -> Exit {
        let halt = match halt {
            Some(_) if self.has_failed() => Some("an output file cannot be written"),
            halt => halt.as_ref().map(wording::halt),
        };
        self.bar.finish_and_clear();
        let mut exit = wording::exit(totals, self.is_strict);
        for output in [
            self.report.take(),
            self.replies.take(),
            self.failed_out.take().map(|file| file.output),
        ]
        .into_iter()
        .flatten()
        {
            exit = exit.and(output.finish());
        }
        let ranges = [
            (&self.in_doubt, "unknown", self.reasons[0].as_str()),
            (&self.skipped, "unknown", "skipped on request"),
            (&self.forgotten, "unknown", "they ran, but their verdicts were not kept"),
            (&self.open, "not run", halt.unwrap_or(&self.reasons[1])),
            (&self.not_durable, "written, but not as durably as asked", ""),
        ];
        for (lines, what, why) in ranges.into_iter().filter(|(lines, ..)| !lines.is_empty()) {
            say(format_args!(
                "{}:{lines}: {what}{}{why}",
                self.file_name,
                if why.is_empty() { "" } else { ": " }
            ));
        }
        for (count, what) in [
            (
                totals.duplicates - totals.failed_before,
                "had been applied before, and changed nothing now",
            ),
            (
                totals.failed_before,
                "had failed before, and did not run again; a corrected line needs a new op id",
            ),
        ] {
            if count > 0 {
                say(format_args!("{} {what}", plural(count, "line")));
            }
        }
        if totals.troubles.failed && totals.failed + totals.not_run == 0 {
            say("at least one of the unknown lines failed");
        }
        say(wording::totals(totals));
        exit.and(write_summary(self.summary.take(), &wording::summary(totals)))
    }
}
