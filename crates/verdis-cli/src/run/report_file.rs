//! A line of output per command: `--report`, or the replies that `--show-values` prints without it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use serde_json::Value;
use verdis::{Redactor, Verdict};
use verdis_jobs::input::quote;
use verdis_jobs::{Chunk, Line, LineMask, Role, Row, Run, StoredCause};

use crate::exit::{Exit, Failure};
use crate::json;
use crate::output::{Output, printable, say};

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
    /// Of `--report`, which is in JSON.
    path: Option<PathBuf>,
    redactor: Redactor,
}

impl<'a> ReportFile<'a> {
    pub(super) fn create(
        path: Option<&Path>,
        run: &'a Run,
        redactor: Redactor,
    ) -> Result<Option<Self>, Failure> {
        let output = Output::optional(path.or(run.options.keeps_values.then_some(Path::new("-"))))?;
        Ok(output.map(|output| Self { output, run, path: path.map(Path::to_owned), redactor }))
    }

    /// Closes it, with the lines at these indexes as unknown.
    pub(super) fn finish(self, revoked: &LineMask) -> Result<(), Failure> {
        self.output.finish()?;
        let Some(path) = self.path.filter(|_| !revoked.is_empty()) else { return Ok(()) };
        if path == Path::new("-") || !path.symlink_metadata().is_ok_and(|file| file.is_file()) {
            say(
                "warning: the report is no plain file, so it keeps the first verdicts of lines that are unknown now",
            );
            return Ok(());
        }
        revoke(&path, revoked).map_err(|error| {
            let path = path.display();
            let problem = "keeps the first verdicts of lines that are unknown now";
            Failure::new(
                Exit::Failed,
                format_args!("cannot rewrite {path}, which {problem}: {error}"),
            )
        })
    }

    pub(super) fn add(&mut self, index: u64, chunk: &Chunk, line: &Line, row: &Row, batch: &str) {
        let detail = row.detail.as_deref();
        let redactor = &self.redactor;
        let reply = detail.and_then(|detail| Some(&detail.reply.as_ref()?[0]));
        let applied =
            || json::time(UNIX_EPOCH.checked_add(Duration::from_millis(detail?.applied?))?);
        let arguments = chunk.batch.arguments(line.index).filter(|_| line.role == Role::Command);
        if self.path.is_none() {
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

/// Replaces the report in one step, so that a full disk leaves it whole.
fn revoke(path: &Path, revoked: &LineMask) -> io::Result<()> {
    let old = File::open(path)?;
    let mut new = BufWriter::new(tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?);
    new.get_ref().as_file().set_permissions(old.metadata()?.permissions())?;
    for (index, line) in (0..).zip(BufReader::new(old).lines()) {
        let mut line = line?;
        if revoked.contains(index) {
            let mut row: Value = serde_json::from_str(&line)?;
            if row["verdict"] == "confirmed" || row["verdict"] == "unmet" {
                row["verdict"] = Verdict::Unknown.as_str().into();
                row["cause"] = serde_json::to_value(StoredCause::RolledBack)?;
                line = row.to_string();
            }
        }
        writeln!(new, "{line}")?;
    }
    new.into_inner()?.persist(path)?;
    Ok(())
}
