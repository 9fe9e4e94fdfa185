//! A job that this process holds: its file, its row in the state file and its journal.

use std::cell::Cell;
use std::time::SystemTime;

use verdis::Verdict;
use verdis::internal::CursorStore;

use crate::file::{Chunk, DEFAULT_WINDOW, JobOptions, MAX_CHUNK_BYTES, Run};
use crate::journal::{JobProgress, Journal, RunSpec};
use crate::report::{Row, Rows, Totals, failed_without_effect};
use crate::server::{EarlierRun, ReplicationWatch};
use crate::state::{Job, JobKind, State};
use crate::{Error, Result};

const LINES_PER_COMMIT: usize = 128 << 10;
const CLUSTER_CHUNK: (usize, usize) = (64 << 10, 3 << 20);

/// A run that keeps a journal, so that another process can resume it.
pub struct RunJob<'a> {
    pub(crate) run: &'a Run,
    pub(crate) options: &'a JobOptions,
    pub(crate) job: Job,
    pub(crate) spec: RunSpec,
    pub(crate) is_cluster: bool,
    /// What the state file has, while the corrected file is not yet the job's own.
    pub(crate) uncorrected: Option<RunSpec>,
    /// Whether the journal had lines as sent when this run began.
    pub(crate) has_sent: bool,
    /// Set if a process with another journal may have sent lines. It is the message for those that stay
    /// unknown.
    pub(crate) others: Option<String>,
    /// What the server's record says against sending.
    pub(crate) earlier_run: Option<EarlierRun>,
    /// When the record has the file as finished.
    pub(crate) applied_at: Option<SystemTime>,
    /// Why a job without scripts does without a record.
    pub(crate) unrecorded: Option<Error>,
    /// The caller was told that only the journal knows some lines, since their cursors are gone.
    pub(crate) has_expired_cursors: Cell<bool>,
    /// This run has seen a restart, failover or flush, or a cursor that is not where it should be.
    pub(crate) has_seen_loss: Cell<bool>,
    pub(crate) replication: ReplicationWatch,
}

/// One chunk of the file, and its rows.
pub(crate) struct JobChunk {
    pub(crate) number: u64,
    pub(crate) chunk: Chunk,
    pub(crate) rows: Rows,
    /// If not, its rows are all unsent.
    pub(crate) is_journaled: bool,
}

impl<'a> RunJob<'a> {
    /// Takes the job, and refuses it if it was started with other commands or another server.
    pub fn open(run: &'a Run, options: &'a JobOptions) -> Result<Self> {
        Self::of(run, options, State::open(&options.state)?.take(&options.name, JobKind::Run)?)
    }

    pub(crate) fn of(run: &'a Run, options: &'a JobOptions, job: Job) -> Result<Self> {
        let mut spec = RunSpec::new(run, options)?;
        let mut uncorrected = None;
        if let Some(old) = job.spec::<RunSpec>()? {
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
            earlier_run: None,
            applied_at: None,
            unrecorded: None,
            has_expired_cursors: Cell::default(),
            has_seen_loss: Cell::default(),
            replication: ReplicationWatch::default(),
        };
        if let Some(old) = &opened.uncorrected {
            let checked = opened.check_correction();
            checked.map_err(|error| {
                old.refuse_corrected_bad_lines(&opened.spec, &options.name).unwrap_or(error)
            })?;
        }
        Ok(opened)
    }

    pub(crate) fn journal(&self) -> Journal<'_> {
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
    pub(crate) fn chunks(
        &self,
        store: Option<&CursorStore>,
    ) -> Result<impl Iterator<Item = Result<JobChunk>> + use<'_, 'a>> {
        let mut chunker = self.run.chunker()?;
        let size = self.chunk_size(store);
        let mut is_journaled = true;
        let mut next = move |number| {
            let rows = if is_journaled { self.journal().read(number)? } else { None };
            is_journaled = rows.is_some();
            let (lines, bytes) = rows.as_ref().map_or(size, |rows| (rows.rows.len(), usize::MAX));
            let chunk = chunker.read_within(lines, bytes)?;
            if is_journaled && chunk.as_ref().map(|chunk| chunk.lines.len()) != Some(lines) {
                return Err(Error::refused("the file has changed while the job ran"));
            }
            let Some(chunk) = chunk else { return Ok(None) };
            let rows = rows.unwrap_or_else(|| Rows::unsent(&chunk));
            Ok(Some(JobChunk { number, chunk, rows, is_journaled }))
        };
        Ok((0..).map_while(move |number| next(number).transpose()))
    }

    pub(crate) fn progress(&self) -> Result<JobProgress> {
        JobProgress::load(&self.job, self.run.options.once)
    }

    /// Lets `change` correct the rows of each chunk, until it returns false. Its last argument says whether
    /// the journal has the chunk. Chunks that the journal lacks are added.
    pub(crate) async fn revise(
        &self,
        mut change: impl AsyncFnMut(&Chunk, &mut [Row], bool) -> Result<bool>,
    ) -> Result<()> {
        let mut changed = Vec::new();
        let mut unsaved_lines = 0;
        let save = |changed: &mut Vec<(u64, Rows)>| {
            let mut chunks = changed.drain(..);
            self.job.atomically(|| {
                chunks.try_for_each(|(number, rows)| self.journal().write(number, &rows))
            })
        };
        for next in self.chunks(None)? {
            let JobChunk { number, chunk, mut rows, is_journaled } = next?;
            let before = is_journaled.then(|| rows.rows.clone());
            match change(&chunk, &mut rows.rows, is_journaled).await {
                Ok(true) => {}
                Ok(false) => break,
                // The earlier chunks may have shown a loss.
                Err(error) => return save(&mut changed).and(Err(error)),
            }
            if before.as_ref() != Some(&rows.rows) {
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
    pub(crate) async fn doubt_through(&self, reached: u64, lacks_retries: bool) -> Result<()> {
        let doubt = async |chunk: &Chunk, rows: &mut [Row], _| {
            for lines in chunk.units().filter(|_| lacks_retries) {
                if failed_without_effect(chunk, &lines, rows) {
                    rows[lines].fill(Row { retried: true, ..Row::unsent() });
                }
            }
            for (index, row) in (chunk.first_index..).zip(rows) {
                if row.open && index < reached {
                    row.replace(Row::in_flight(row.attempts.max(1)));
                }
            }
            Ok(chunk.first_index < reached)
        };
        self.revise(doubt).await
    }

    pub(crate) fn totals(&self) -> Result<Totals> {
        let mut totals = Totals::default();
        self.journal().for_each(|row| totals.add(row))?;
        totals.fill_up(self.run.file.lines);
        Ok(totals)
    }

    /// Whether the journal has every line as settled.
    pub(crate) fn is_finished(&self) -> Result<bool> {
        Ok(self.job.id().is_some() && self.totals()?.settled() == self.run.file.lines)
    }

    /// Whether there are lines of which only the user can say if they are to be sent again.
    pub(crate) fn awaits_choice(&self) -> Result<bool> {
        self.has_row(if self.run.options.once { Row::is_beyond_proof } else { Row::is_in_doubt })
    }

    /// Lines that were retried count too.
    pub(crate) fn has_failed_lines(&self) -> Result<bool> {
        self.has_row(|row| row.retried || row.verdict == Verdict::Failed)
    }

    pub(crate) fn has_row(&self, test: impl Fn(&Row) -> bool) -> Result<bool> {
        let mut has_one = false;
        self.journal().for_each(|row| has_one |= test(row))?;
        Ok(has_one)
    }

    pub(crate) fn cursor_name(&self) -> String {
        self.spec.cursor_name(&self.options.name)
    }
}
