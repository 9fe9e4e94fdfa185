//! A job that this process holds: its file, its row in the state file and its journal.

use serde::{Deserialize, Serialize};

use super::journal::Journal;
use crate::run::check::Run;
use crate::run::chunk::Chunk;
use crate::run::input::Format;
use crate::run::options::JobOptions;
use crate::run::row::{Row, Rows};
use crate::run::totals::Totals;
use crate::state::{Job, JobKind, State};
use crate::{Error, Target};

/// What must not change while a job lives.
#[derive(Serialize, Deserialize)]
pub(super) struct Spec {
    pub(super) digest: String,
    pub(super) format: Option<Format>,
    pub(super) target: Target,
    /// The receipt prefix, if it runs with `--once`.
    pub(super) once: Option<String>,
}

/// A run that keeps a journal, so that another process can resume it.
pub struct RunJob<'a> {
    pub(super) run: &'a Run,
    pub(super) options: &'a JobOptions,
    pub(super) job: Job,
    pub(super) spec: Spec,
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
        let spec = Spec {
            digest: run.source.digest()?,
            format: run.source.format,
            target: options.target.clone(),
            once: run.options.once.then(|| options.receipt_prefix.clone()),
        };
        match job.spec::<Spec>()?.and_then(|old| old.difference(&spec, &run.source.name)) {
            Some(difference) => Err(job.changed(difference)),
            None => Ok(Self { run, options, job, spec }),
        }
    }

    pub(super) fn journal(&self) -> Journal<'_> {
        Journal(&self.job)
    }

    /// The file's chunks, cut as the journal has them, and as `size` says after that.
    pub(super) fn steps(
        &self,
        size: usize,
    ) -> Result<impl Iterator<Item = Result<Step, Error>>, Error> {
        let mut chunker = self.run.chunker()?;
        let mut is_journaled = true;
        let mut step = move |number| {
            let rows = if is_journaled { self.journal().read(number)? } else { None };
            is_journaled = rows.is_some();
            let chunk = chunker
                .next(rows.as_ref().map_or(size, |rows| rows.rows.len()))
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

    pub(super) fn totals(&self) -> Result<Totals, Error> {
        let mut totals = Totals::default();
        self.journal().for_each(|row| totals.add(row))?;
        totals.fill_up(self.run.lines);
        Ok(totals)
    }

    /// Whether the journal has every line as settled.
    pub fn is_finished(&self) -> Result<bool, Error> {
        Ok(self.job.id().is_some() && self.totals()?.settled() == self.run.lines)
    }

    /// Whether only the user can say what to do with this row.
    pub(super) fn needs_choice(&self, row: &Row) -> bool {
        if self.run.options.once { row.is_beyond_proof() } else { row.is_in_doubt() }
    }
}

impl Spec {
    /// What the job was started with, where that differs from `new`.
    fn difference(&self, new: &Self, file: &str) -> Option<String> {
        Some(match (&self.once, &new.once) {
            _ if (&self.digest, self.format) != (&new.digest, new.format) => {
                format!("other contents than {file} has now")
            }
            _ if !self.target.is_same(&new.target) => format!("another target, {}", self.target),
            (None, Some(_)) => "no --once".to_owned(),
            (Some(_), None) => "--once".to_owned(),
            (Some(prefix), Some(other)) if prefix != other => format!("--receipt-prefix {prefix}"),
            _ => return None,
        })
    }
}
