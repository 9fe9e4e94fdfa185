//! A job that this process holds: its file, its row in the state file and its journal.

use std::time::SystemTime;

use verdis::Verdict;
use verdis::internal::CursorStore;

use super::journal::Journal;
use super::progress::Progress;
use super::spec::Spec;
use crate::Error;
use crate::check::Run;
use crate::chunk::Chunk;
use crate::chunker::MAX_CHUNK_BYTES;
use crate::options::{DEFAULT_WINDOW, JobOptions};
use crate::past::Past;
use crate::remedy::failed_without_effect;
use crate::row::{Row, Rows};
use crate::state::{Job, JobKind, State};
use crate::totals::Totals;

const LINES_PER_COMMIT: usize = 128 << 10;
const CLUSTER_CHUNK: (usize, usize) = (64 << 10, 3 << 20);

/// A run that keeps a journal, so that another process can resume it.
pub struct RunJob<'a> {
    pub(super) run: &'a Run,
    pub(super) options: &'a JobOptions,
    pub(super) job: Job,
    pub(super) spec: Spec,
    pub(super) is_cluster: bool,
    /// What the state file has, while the corrected file is not yet the job's own.
    pub(super) uncorrected: Option<Spec>,
    /// Whether the journal had lines as sent when this run began.
    pub(super) has_sent: bool,
    /// If processes with other journals may have sent lines: what to say of those that nothing settles.
    pub(super) others: Option<String>,
    /// What the server's record says against sending.
    pub(super) past: Option<Past>,
    /// When the record has the file as finished.
    pub(super) applied_at: Option<SystemTime>,
    /// Why a job without scripts does without a record.
    pub(super) unrecorded: Option<Error>,
}

/// One chunk of the file, and its rows if the journal has them.
pub(super) struct Step {
    pub(super) number: u64,
    pub(super) chunk: Chunk,
    pub(super) rows: Option<Rows>,
}

impl<'a> RunJob<'a> {
    /// Takes the job, and refuses it if it was started with other commands or another server.
    pub fn open(run: &'a Run, options: &'a JobOptions) -> Result<Self, Error> {
        Self::of(run, options, State::open(&options.state)?.take(&options.name, JobKind::Run)?)
    }

    pub(super) fn of(run: &'a Run, options: &'a JobOptions, job: Job) -> Result<Self, Error> {
        let (mut spec, mut uncorrected) = (Spec::new(run, options)?, None);
        if let Some(old) = job.spec::<Spec>()? {
            if let Some(difference) = old.difference(&spec) {
                return Err(job.changed(difference));
            } else if old.has_commands_of(&spec) {
                spec = old.resumed_as(spec, &job.name);
            } else if run.options.retries_failed {
                spec = old.corrected_to(spec);
                uncorrected = Some(old);
            } else {
                return Err(old.refuse_other_commands(&spec, run, &job));
            }
        }
        let opened = Self {
            run,
            options,
            job,
            spec,
            is_cluster: false,
            uncorrected,
            has_sent: false,
            others: None,
            past: None,
            applied_at: None,
            unrecorded: None,
        };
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
    fn chunk_size(&self, store: Option<&CursorStore>) -> (usize, usize) {
        let options = &self.run.options;
        let is_paced = options.rate.is_some() || options.max_errors.is_some();
        let is_safe = store.is_some_and(|store| !store.server_evicts());
        if self.is_cluster && is_safe && !is_paced && options.window >= DEFAULT_WINDOW {
            CLUSTER_CHUNK
        } else {
            (options.chunk_size(), MAX_CHUNK_BYTES)
        }
    }

    /// The file's chunks, cut as the journal has them, and after that to suit the cursors of `store`.
    pub(super) fn steps(
        &self,
        store: Option<&CursorStore>,
    ) -> Result<impl Iterator<Item = Result<Step, Error>> + use<'_, 'a>, Error> {
        let (mut chunker, size) = (self.run.chunker()?, self.chunk_size(store));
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
