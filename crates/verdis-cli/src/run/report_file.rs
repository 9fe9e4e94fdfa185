//! A line of output per command: `--report`, or the replies that `--show-values` prints without it.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use serde_json::Value;
use verdis::{Redactor, Verdict};
use verdis_jobs::input::quote;
use verdis_jobs::{Chunk, Line, Role, Row, Run, StoredCause};

use crate::exit::Failure;
use crate::json;
use crate::output::{Output, printable};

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
    values: Option<ShownValues<'a>>,
}

#[derive(Serialize)]
struct ShownValues<'a> {
    key: Option<Value>,
    reply: Option<&'a Value>,
    message: Option<&'a str>,
    arguments: Option<Value>,
    applied: Option<String>,
}

pub(super) struct ReportFile<'a> {
    pub(super) output: Output,
    run: &'a Run,
    is_json: bool,
    redactor: Redactor,
}

impl<'a> ReportFile<'a> {
    pub(super) fn create(
        path: Option<&Path>,
        run: &'a Run,
        redactor: Redactor,
    ) -> Result<Option<Self>, Failure> {
        let output = Output::optional(path.or(run.options.keeps_values.then_some(Path::new("-"))))?;
        Ok(output.map(|output| Self { output, run, is_json: path.is_some(), redactor }))
    }

    pub(super) fn add(&mut self, index: u64, chunk: &Chunk, line: &Line, row: &Row, batch: &str) {
        let detail = row.detail.as_deref();
        let redactor = &self.redactor;
        let reply = detail.and_then(|detail| Some(&detail.reply.as_ref()?[0]));
        let applied =
            || json::time(UNIX_EPOCH.checked_add(Duration::from_millis(detail?.applied?))?);
        let arguments = chunk.batch.arguments(line.index).filter(|_| line.role == Role::Command);
        if !self.is_json {
            // A table's commands are not in its file, so each is shown, also if it has no reply.
            let arguments = arguments.filter(|_| self.run.options.table.is_some());
            let verdict = || arguments.is_some().then(|| row.verdict.to_string());
            let Some(result) = reply.map(Value::to_string).or_else(verdict) else { return };
            let mut text = format!("{}:{}: {result}", self.run.source.name, line.number);
            if let Some(arguments) = arguments {
                text += &format!(" from {}", quote(arguments));
                text.extend(applied().map(|time| format!(" at {time}")));
            }
            return self.output.line(|writer| writer.write_all(printable(&text).as_bytes()));
        }
        let key = arguments.as_ref().and_then(|arguments| redactor.key(arguments));
        self.output.json(&ReportLine {
            index,
            line: line.number,
            batch,
            op: line.op.as_deref(),
            command: arguments.as_ref().map_or_else(
                || line.role.name().to_owned(),
                |arguments| redactor.command(arguments),
            ),
            key_id: key.map(|key| redactor.key_id(key)),
            verdict: row.verdict.as_str(),
            attempts: row.attempts,
            error: row.error(),
            cause: row.cause(),
            effects_possible: detail
                .filter(|detail| row.verdict == Verdict::Failed || detail.effects_possible)
                .map(|detail| detail.effects_possible),
            duplicate: row.duplicate.then_some(true),
            durable: row.durable,
            values: self.run.options.keeps_values.then(|| ShownValues {
                key: key.map(json::bytes),
                reply,
                message: detail.and_then(|detail| detail.message.as_deref()),
                arguments: arguments.map(|arguments| arguments.map(json::bytes).collect()),
                applied: applied(),
            }),
        });
    }
}
