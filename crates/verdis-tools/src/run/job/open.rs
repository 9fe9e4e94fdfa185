//! A job that this process holds: its file, its row in the state file and its journal.

use serde::{Deserialize, Serialize};
use verdis::{Sequence, Verdict};

use super::journal::Journal;
use super::progress::Progress;
use crate::run::check::Run;
use crate::run::chunk::Chunk;
use crate::run::chunker::MAX_CHUNK_BYTES;
use crate::run::input::Format;
use crate::run::options::{DEFAULT_WINDOW, JobOptions, Options};
use crate::run::outcome::Namesake;
use crate::run::remedy::failed_without_effect;
use crate::run::row::{Row, Rows};
use crate::run::totals::Totals;
use crate::state::{Job, JobKind, State};
use crate::{Error, Target};

const LINES_PER_COMMIT: usize = 128 << 10;
const CLUSTER_CHUNK: (usize, usize) = (64 << 10, 3 << 20);

/// What must not change while a job lives.
#[derive(Serialize, Deserialize)]
pub(super) struct Spec {
    pub(super) digest: String,
    pub(super) format: Option<Format>,
    pub(super) target: Target,
    /// The receipt prefix, if it runs with `--once`.
    pub(super) once: Option<String>,
    /// A digest of the templates and of the lines that are left out, if there are any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) reading: Option<String>,
    /// The lines that are left out as bad, for messages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    skipped: Option<String>,
    /// If failed lines were corrected: the first file's digest, and the names of earlier files' cursors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    first_digest: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) earlier_cursors: Vec<String>,
}

/// A run that keeps a journal, so that another process can resume it.
pub struct RunJob<'a> {
    pub(super) run: &'a Run,
    pub(super) options: &'a JobOptions,
    pub(super) job: Job,
    pub(super) spec: Spec,
    pub(super) is_cluster: bool,
    /// What the state file has, while the corrected file is not yet the job's own.
    pub(super) uncorrected: Option<Spec>,
    /// What to warn of before the first line is sent.
    pub(super) namesake: Option<Namesake>,
}

/// One chunk of the file, and its rows if the journal has them.
pub(super) struct Step {
    pub(super) number: u64,
    pub(super) chunk: Chunk,
    pub(super) rows: Option<Rows>,
}

impl<'a> RunJob<'a> {
    /// Takes the job, and refuses it if it was started with another file, server or mode.
    pub fn open(run: &'a Run, options: &'a JobOptions) -> Result<Self, Error> {
        let job = State::open(&options.state)?.take(&options.name, JobKind::Run)?;
        let mut spec = Spec::new(run, options)?;
        let mut old = job.spec::<Spec>()?;
        if let Some(old) = &old {
            if let Some(difference) = old.difference(&spec, run) {
                let refusal = old.refuse_mended(&spec, &job.name);
                return Err(refusal.unwrap_or_else(|| job.changed(difference)));
            }
            spec.target = old.target.clone();
            spec.first_digest =
                Some(old.first_digest().to_owned()).filter(|first| *first != spec.digest);
            spec.earlier_cursors.clone_from(&old.earlier_cursors);
        }
        let uncorrected = old.take_if(|old| old.contents() != spec.contents());
        let opened =
            Self { run, options, job, spec, is_cluster: false, uncorrected, namesake: None };
        if let Some(old) = &opened.uncorrected {
            let checked = opened.check_correction();
            checked
                .map_err(|error| old.refuse_mended(&opened.spec, &options.name).unwrap_or(error))?;
        }
        Ok(opened)
    }

    pub(super) fn journal(&self) -> Journal<'_> {
        Journal(&self.job)
    }

    /// The most lines and bytes of a new chunk.
    ///
    /// A Cluster takes a script call for each slot of a chunk, so there a chunk has several lines per
    /// slot. It stays small if the user has asked for small steps, or if a cursor can be evicted, which
    /// would leave its lines of the chunk unknown.
    fn chunk_size(&self, sequence: Option<&Sequence>) -> (usize, usize) {
        let options = &self.run.options;
        let is_paced = options.rate.is_some() || options.max_errors.is_some();
        let is_safe = sequence.is_some_and(|sequence| !sequence.server_evicts());
        if self.is_cluster && is_safe && !is_paced && options.window >= DEFAULT_WINDOW {
            CLUSTER_CHUNK
        } else {
            (options.chunk_size(), MAX_CHUNK_BYTES)
        }
    }

    /// The file's chunks, cut as the journal has them, and after that to suit the cursors of `sequence`.
    pub(super) fn steps(
        &self,
        sequence: Option<&Sequence>,
    ) -> Result<impl Iterator<Item = Result<Step, Error>> + use<'_, 'a>, Error> {
        let (mut chunker, size) = (self.run.chunker()?, self.chunk_size(sequence));
        let mut is_journaled = true;
        let mut step = move |number| {
            let rows = if is_journaled { self.journal().read(number)? } else { None };
            is_journaled = rows.is_some();
            let (lines, bytes) = rows.as_ref().map_or(size, |rows| (rows.rows.len(), usize::MAX));
            let chunk = chunker
                .next_within(lines, bytes)
                .map_err(|error| self.run.source.explain(&error))?;
            if rows.as_ref().is_some_and(|rows| {
                Some(rows.rows.len()) != chunk.as_ref().map(|chunk| chunk.lines.len())
            }) {
                return Err(Error::refused("the file has changed while the job ran"));
            }
            Ok(chunk.map(|chunk| Step { number, chunk, rows }))
        };
        Ok((0..).map_while(move |number| step(number).transpose()))
    }

    pub(super) fn progress(&self) -> Result<Progress, Error> {
        Progress::load(&self.job, self.run.options.once)
    }

    /// Lets `change` correct each chunk's rows, and tells it whether the journal has them; if not, they
    /// are added. It returns false for the first chunk that is of no interest.
    pub(super) async fn revise(
        &self,
        mut change: impl AsyncFnMut(&Chunk, &mut [Row], bool) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let (mut changed, mut unsaved_lines) = (Vec::new(), 0);
        let save = |changed: &mut Vec<(u64, Rows)>| {
            let mut chunks = changed.drain(..);
            self.job.atomically(|| {
                chunks.try_for_each(|(number, rows)| self.journal().write(number, &rows))
            })
        };
        for step in self.steps(None)? {
            let Step { number, chunk, rows: before } = step?;
            let mut rows = before.clone().unwrap_or_else(|| Rows::unsent(&chunk));
            if !change(&chunk, &mut rows.rows, before.is_some()).await? {
                break;
            }
            if before.is_none_or(|before| before.rows != rows.rows) {
                unsaved_lines += rows.rows.len();
                changed.push((number, rows));
            }
            if unsaved_lines >= LINES_PER_COMMIT {
                unsaved_lines = 0;
                save(&mut changed)?;
            }
        }
        save(&mut changed)
    }

    /// Marks as unknown the lines before the index `reached` that the journal has as unsent, and if
    /// it `lacks_retries`, those that it has as failed.
    pub(super) async fn doubt_through(
        &self,
        reached: u64,
        lacks_retries: bool,
    ) -> Result<(), Error> {
        let mut index = 0;
        let doubt = async |chunk: &Chunk, rows: &mut [Row], _| {
            let is_reached = index < reached;
            for lines in chunk.units().filter(|_| lacks_retries) {
                if failed_without_effect(chunk, &lines, rows) {
                    rows[lines].fill(Row { retried: true, ..Row::unsent() });
                }
            }
            for row in rows {
                if row.open && index < reached {
                    row.replace(Row::new(Verdict::Unknown, row.attempts.max(1), None));
                }
                index += 1;
            }
            Ok(is_reached)
        };
        self.revise(doubt).await
    }

    pub(super) fn totals(&self) -> Result<Totals, Error> {
        let mut totals = Totals::default();
        self.journal().for_each(|row| totals.add(row))?;
        totals.fill_up(self.run.lines);
        Ok(totals)
    }

    /// Whether the journal has every line as settled.
    pub(super) fn is_finished(&self) -> Result<bool, Error> {
        Ok(self.job.id().is_some() && self.totals()?.settled() == self.run.lines)
    }

    pub(super) fn awaits_choice(&self) -> Result<bool, Error> {
        self.has_row(|row| self.needs_choice(row))
    }

    pub(super) fn has_row(&self, test: impl Fn(&Row) -> bool) -> Result<bool, Error> {
        let mut has_one = false;
        self.journal().for_each(|row| has_one |= test(row))?;
        Ok(has_one)
    }

    /// Whether only the user can say what to do with this row.
    fn needs_choice(&self, row: &Row) -> bool {
        if self.run.options.once { row.is_beyond_proof() } else { row.is_in_doubt() }
    }
}

/// What decides, besides the file, which commands a run sends.
fn reading(run: &Run) -> Option<String> {
    let templates =
        run.options.table.as_ref().map(|table| table.canonical(run.options.uses_receipts()));
    let mut left_out = run.ignored.iter().copied().chain(run.bad_lines.skipped.lines()).peekable();
    if templates.is_none() && left_out.peek().is_none() {
        return None;
    }
    let mut hasher = blake3::Hasher::new();
    hasher.update(serde_json::json!(templates).to_string().as_bytes());
    left_out.for_each(|line| _ = hasher.update(&line.to_le_bytes()));
    Some(hasher.finalize().to_string())
}

/// Whether release 0.1 began this job. It sent `exit` like any other line, so the journal has a row for it.
pub(in crate::run) fn took_exit_for_a_command(options: &Options) -> bool {
    let Some(job) = options.job.as_ref().filter(|job| job.state.exists()) else { return false };
    let specs = State::open(&job.state).and_then(|state| state.specs::<Spec>(JobKind::Run));
    specs.is_ok_and(|specs| {
        specs.iter().any(|(name, spec)| *name == job.name && spec.reading.is_none())
    })
}

/// What the names of a job's cursors start with, whatever its file.
pub(super) fn cursor_prefix(job: &str) -> String {
    format!("job-{}-", &blake3::hash(job.as_bytes()).to_hex()[..16])
}

impl Spec {
    pub(super) fn new(run: &Run, options: &JobOptions) -> Result<Self, Error> {
        Ok(Self {
            digest: run.source.digest()?,
            format: run.source.format,
            target: options.target.clone(),
            once: run.options.once.then(|| options.receipt_prefix.clone()),
            reading: reading(run),
            skipped: (run.bad_lines.count > 0).then(|| run.bad_lines.skipped_lines().to_string()),
            first_digest: None,
            earlier_cursors: Vec::new(),
        })
    }

    /// The server knows a job by its name, its file and the database that the file starts in.
    pub(super) fn cursor_name(&self, job: &str) -> String {
        let content = match (self.contents(), self.target.database) {
            ((digest, format, None), database) => serde_json::json!([digest, format, database]),
            (contents, database) => serde_json::json!([contents, database]),
        };
        cursor_prefix(job) + &blake3::hash(content.to_string().as_bytes()).to_hex()[..32]
    }

    /// It stays the same when failed lines are corrected.
    pub(super) fn first_digest(&self) -> &str {
        self.first_digest.as_ref().unwrap_or(&self.digest)
    }

    fn contents(&self) -> (&str, Option<Format>, Option<&str>) {
        (&self.digest, self.format, self.reading.as_deref())
    }

    /// The refusal of a file in which lines that the job has left out are no longer bad. The journal and
    /// the cursors count the lines that are sent, so none can be added between them.
    fn refuse_mended(&self, new: &Self, job: &str) -> Option<Error> {
        let is_mended = self.digest != new.digest && self.skipped != new.skipped;
        let lines = self.skipped.as_ref().filter(|_| is_mended)?;
        Some(Error::refused(format_args!(
            "the job {job} has skipped lines as bad ({lines}), and cannot take them in later; send only those, corrected, from a file of their own as a new job. The job itself goes on only with those lines as they were, and --skip-bad-lines. The whole file under another name would apply everything again, except ids that have applied under --once"
        )))
    }

    /// What the job was started with, where that differs from `new` in more than a correction may.
    fn difference(&self, new: &Self, run: &Run) -> Option<String> {
        let is_changed = self.contents() != new.contents() && !run.options.retries_failed;
        Some(match (&self.once, &new.once) {
            _ if is_changed && self.digest != new.digest => format!(
                "other contents than {} has now (if only failed lines were corrected, add --retry-failed)",
                run.source.name
            ),
            _ if is_changed => "another --command, --id or --format".to_owned(),
            _ if !self.target.is_same(&new.target) => format!("another target, {}", self.target),
            (None, Some(_)) => "no --once".to_owned(),
            (Some(_), None) => "--once".to_owned(),
            (Some(prefix), Some(other)) if prefix != other => format!("--receipt-prefix {prefix}"),
            _ => return None,
        })
    }
}
