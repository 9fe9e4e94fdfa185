//! What a job is known by, in the state file and on the server.

use serde::{Deserialize, Serialize};

use crate::file::{JobOptions, Run};
use crate::input::Format;
use crate::state::{Job, JobKind, State};
use crate::{Error, Result, Target};

/// What must not change while a job lives.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunSpec {
    /// The digest of its commands, their number, and how many of them its cursors count. A job of an
    /// earlier release gets these at its next run.
    pub(crate) commands: Option<String>,
    #[serde(default)]
    pub(crate) lines: u64,
    #[serde(default)]
    pub(crate) operations: u64,
    /// The name of its cursors, which its lines with ids do without.
    pub(crate) cursors: Option<String>,
    #[serde(default)]
    pub(crate) has_ids: bool,
    pub(crate) target: Target,
    /// The receipt prefix, unless the job runs at most once.
    pub(crate) once: Option<String>,
    /// The same for every job, since one without scripts has a record too.
    pub(crate) prefix: Option<String>,
    /// Earlier releases knew a job by these three: the digest of the file's bytes, its format, and a digest
    /// of the templates and of the lines that are left out, if there are any.
    pub(crate) digest: String,
    format: Option<Format>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) reading: Option<String>,
    /// The lines that are left out as bad, for messages.
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped: Option<String>,
    /// What the job's witness calls it. It stays the same when failed lines are corrected.
    #[serde(skip_serializing_if = "Option::is_none")]
    first_digest: Option<String>,
    /// If failed lines were corrected: the earlier commands, and the names of their cursors.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) corrects: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) earlier_cursors: Vec<String>,
}

impl RunSpec {
    pub(crate) fn new(run: &Run, options: &JobOptions) -> Result<Self> {
        let commands = &run.file.identity.commands;
        let start = cursor_prefix(&options.name);
        let database = options.target.database;
        Ok(Self {
            commands: Some(commands.clone()),
            lines: run.file.lines,
            operations: run.file.operations,
            cursors: Some(format!("{start}{commands}-in-{database}")),
            has_ids: run.options.uses_receipts(),
            target: options.target.clone(),
            once: run.options.once.then(|| options.receipt_prefix.clone()),
            prefix: Some(options.receipt_prefix.clone()),
            digest: run.source.digest()?,
            format: run.source.format,
            reading: reading(run),
            skipped: (run.file.bad_lines.count > 0)
                .then(|| run.file.bad_lines.skipped_lines().to_string()),
            first_digest: Some(commands.clone()),
            corrects: Vec::new(),
            earlier_cursors: Vec::new(),
        })
    }

    pub(crate) fn has_commands_of(&self, new: &Self) -> bool {
        match self.commands {
            Some(_) => self.commands == new.commands,
            None => self.contents() == new.contents(),
        }
    }

    /// Adds what an earlier release did not store.
    pub(crate) fn resumed_as(self, new: Self, job: &str) -> Self {
        let Self { commands, lines, operations, has_ids, prefix, .. } = new;
        let cursors = Some(self.cursor_name(job));
        Self { commands, lines, operations, has_ids, prefix, cursors, ..self }
    }

    pub(crate) fn corrected_to(&self, new: Self) -> Self {
        Self {
            target: self.target.clone(),
            first_digest: Some(self.first_digest().to_owned()),
            corrects: self.corrects.iter().chain(&self.commands).cloned().collect(),
            earlier_cursors: self.earlier_cursors.clone(),
            ..new
        }
    }

    /// `None` for a job that an earlier release ran at most once.
    pub(crate) fn receipt_prefix(&self) -> Option<&String> {
        self.prefix.as_ref().or(self.once.as_ref())
    }

    pub(crate) fn cursor_name(&self, job: &str) -> String {
        self.cursors.clone().unwrap_or_else(|| self.old_cursor_name(job))
    }

    /// The name that earlier releases gave the cursors of this file.
    pub(crate) fn old_cursor_name(&self, job: &str) -> String {
        let content = match (self.contents(), self.target.database) {
            ((digest, format, None), database) => serde_json::json!([digest, format, database]),
            (contents, database) => serde_json::json!([contents, database]),
        };
        cursor_prefix(job) + &blake3::hash(content.to_string().as_bytes()).to_hex()[..32]
    }

    pub(crate) fn first_digest(&self) -> &str {
        self.first_digest.as_ref().unwrap_or(&self.digest)
    }

    /// The names that its witness may have. An earlier release used the second, and its spec may be lost.
    pub(crate) fn witness_digests(&self) -> [&str; 2] {
        [self.first_digest(), &self.digest]
    }

    /// Whether release 0.1 began this job. It sent `exit` like any other line, so the journal has a row for it.
    pub(crate) fn sends_exit(&self) -> bool {
        // A digest of commands is shorter than one of a file's bytes, so its length shows which the job
        // began with.
        self.reading.is_none() && self.first_digest().len() >= self.digest.len()
    }

    fn contents(&self) -> (&str, Option<Format>, Option<&str>) {
        (&self.digest, self.format, self.reading.as_deref())
    }

    pub(crate) fn refuse_other_commands(&self, new: &Self, run: &Run, job: &Job) -> Error {
        let grown = self.commands.as_ref().and_then(|own| run.line_after_commands(own, self.lines));
        if let Some(refusal) =
            self.refuse_corrected_bad_lines(new, &job.name).filter(|_| grown.is_none())
        {
            return refusal;
        }
        let refusal = run.refuse_other_commands(&job.name, job.is_finished(), grown);
        match self.commands {
            Some(_) => refusal,
            None => needs_same_bytes(&refusal),
        }
    }

    /// The refusal of a file in which lines that the job has left out are no longer bad. The journal and
    /// the cursors count the lines that are sent, so none can be added between them.
    pub(crate) fn refuse_corrected_bad_lines(&self, new: &Self, job: &str) -> Option<Error> {
        let is_corrected = self.digest != new.digest && self.skipped != new.skipped;
        let lines = self.skipped.as_ref().filter(|_| is_corrected)?;
        Some(Error::refused(format_args!(
            "the job {job} has skipped lines as bad ({lines}), and cannot take them in later; send only those, corrected, from a file of their own as a new job. The job itself goes on only with those lines as they were, and --skip-bad-lines. The whole file under another name would apply everything again, except ids that still have receipts"
        )))
    }

    /// What the job was started with, where that differs from `new` in more than its commands.
    pub(crate) fn difference(&self, new: &Self) -> Option<String> {
        if !self.target.is_same(&new.target) {
            return Some(format!("another target, {}", self.target));
        }
        let prefix = self.receipt_prefix()?;
        (Some(prefix) != new.prefix.as_ref()).then(|| format!("--receipt-prefix {prefix}"))
    }
}

pub(crate) fn needs_same_bytes(refusal: &Error) -> Error {
    Error::refused(format_args!(
        "{refusal}. An earlier release began this job, and knew it by its file's bytes, so the file must not have been saved again"
    ))
}

/// What decides, besides the file, which commands a run sends.
fn reading(run: &Run) -> Option<String> {
    let templates =
        run.options.table.as_ref().map(|table| table.canonical(run.options.uses_receipts()));
    let mut left_out =
        run.ignored.iter().copied().chain(run.file.bad_lines.skipped.lines()).peekable();
    if templates.is_none() && left_out.peek().is_none() && run.options.lines.is_none() {
        return None;
    }
    let mut hasher = blake3::Hasher::new();
    hasher.update(serde_json::json!(templates).to_string().as_bytes());
    left_out.for_each(|line| _ = hasher.update(&line.to_le_bytes()));
    if let Some(lines) = &run.options.lines {
        hasher.update(format!("lines {lines}").as_bytes());
    }
    Some(hasher.finalize().to_string())
}

/// What the state file has of this job. It takes no lock and writes nothing.
pub(crate) fn stored_spec(job: &JobOptions) -> Option<RunSpec> {
    State::peek(&job.state, &job.name, JobKind::Run).ok()?.spec().ok()?
}

/// What the names of a job's cursors start with, whatever its file.
pub(crate) fn cursor_prefix(job: &str) -> String {
    format!("job-{}-", &blake3::hash(job.as_bytes()).to_hex()[..16])
}

/// The database in a cursor's name. Names of earlier releases have none.
pub(crate) fn database_of_cursors(name: &str) -> Option<i64> {
    name.split_once("-in-")?.1.split('-').next()?.parse().ok()
}

/// The name of the key that holds what the ids of a job's retries start with.
pub(crate) fn retries_name(cursor_name: &str) -> String {
    format!("{cursor_name}-retries")
}

/// Earlier releases kept a record of a name's latest job, with a lifetime, like a cursor of this name.
pub(crate) fn old_record_name(job: &str, database: i64) -> String {
    format!("{}{database}", old_record_prefix(job))
}

pub(crate) fn old_record_prefix(job: &str) -> String {
    format!("{}latest-", cursor_prefix(job))
}
